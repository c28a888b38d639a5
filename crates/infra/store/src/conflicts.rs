//! The history of conflicts and skips.
//!
//! Records are written before the destination commits and keyed by their change, so a crash can
//! neither lose one nor double it.

use millrace_api::Conflicts;
use millrace_model::{ConflictRecord, Id, Result};

use crate::{InTime, Store, decode, encode};

impl Store {
    pub async fn record_conflicts(&self, stream: &Id, records: &[ConflictRecord]) -> Result<()> {
        for records in records.chunks(1000) {
            sqlx::query(
                "INSERT INTO conflicts (stream, sequence, change, record)
                 -- One change can meet several conflicts, and a site's new database uses its numbers again.
                 SELECT $1, sequence, change + ((row_number() OVER (PARTITION BY sequence, change ORDER BY place) - 1) << 40)
                     + (coalesce(hashtext(value ->> 'site_database') & 65535, 0)::bigint << 46), value
                 FROM jsonb_array_elements($2::jsonb) WITH ORDINALITY AS given (value, place), jsonb_to_record(value) AS own (sequence bigint, change bigint)
                 ON CONFLICT (stream, sequence, change) DO UPDATE SET record = excluded.record",
            )
            .bind(stream.as_str())
            .bind(encode(&records))
            .execute(&self.pool())
            .in_time(self, "record a conflict in the store").await?;
        }
        Ok(())
    }

    /// Marks the conflict that stopped this transaction as skipped, or else adds `record`.
    pub async fn record_skip(&self, stream: &Id, record: &ConflictRecord) -> Result<()> {
        let marked = sqlx::query("UPDATE conflicts SET record = record || '{\"resolution\": \"skipped\"}' WHERE stream = $1 AND sequence = $2")
            .bind(stream.as_str())
            .bind(record.sequence as i64)
            .execute(&self.pool())
            .in_time(self, "record a skip in the store").await?;
        if marked.rows_affected() == 0 {
            self.record_conflicts(stream, std::slice::from_ref(record)).await?;
        }
        Ok(())
    }

    /// Marks the conflicts that stopped the stream, up to `sequence`, as repaired by other means.
    pub async fn record_repaired(&self, stream: &Id, sequence: u64) -> Result<()> {
        sqlx::query(
            "UPDATE conflicts SET record = record || '{\"resolution\": \"mended\"}'
             WHERE stream = $1 AND sequence <= $2 AND record ->> 'resolution' = 'stopped'",
        )
        .bind(stream.as_str())
        .bind(sequence as i64)
        .execute(&self.pool())
        .in_time(self, "record a conflict in the store")
        .await
        .map(drop)
    }

    /// The last transaction whose conflict has stopped this stream and is not settled yet.
    pub async fn open_conflict(&self, stream: &Id) -> Result<Option<u64>> {
        let query = sqlx::query_scalar(
            "SELECT max(sequence) FROM conflicts WHERE stream = $1 AND record ->> 'resolution' = 'stopped'",
        );
        let sequence: Option<i64> =
            query.bind(stream.as_str()).fetch_one(&self.pool()).in_time(self, "read the store").await?;
        Ok(sequence.map(|sequence| sequence as u64))
    }

    /// The transactions that `skip` has skipped.
    pub async fn skipped(&self, stream: &Id) -> Result<Vec<u64>> {
        let query = sqlx::query_scalar(
            "SELECT sequence FROM conflicts WHERE stream = $1 AND record ->> 'resolution' = 'skipped'",
        );
        let found: Vec<i64> =
            query.bind(stream.as_str()).fetch_all(&self.pool()).in_time(self, "read the store").await?;
        Ok(found.into_iter().map(|sequence| sequence as u64).collect())
    }

    /// The newest records, oldest first.
    pub async fn conflicts(&self, streams: &[Id], limit: u64) -> Result<Conflicts> {
        let json: String = sqlx::query_scalar(
            "SELECT json_build_object('total', (SELECT count(*) FROM conflicts WHERE stream = ANY ($1)), 'conflicts', ARRAY(
                 SELECT record || jsonb_build_object('subscription', subscription, 'destination', destination, 'recorded_at', recorded_at)
                 FROM (SELECT * FROM conflicts WHERE stream = ANY ($1) ORDER BY recorded_at DESC LIMIT $2) AS newest
                 JOIN streams ON id = stream ORDER BY recorded_at))::text",
        )
        .bind(streams.iter().map(Id::as_str).collect::<Vec<_>>())
        .bind(limit as i64)
        .fetch_one(&self.pool())
        .in_time(self, "read the store").await?;
        decode(&json)
    }
}
