//! Join state: the router's copies of joined tables. Its writes commit with its checkpoint; capture's never replace
//! them.

use bytes::Bytes;
use millrace_model::{
    Id, Result,
    slice::{Bucket, JoinState, Spot},
};
use sqlx::{Postgres, Transaction, postgres::PgArguments, query::Query};
use uuid::Uuid;

use crate::{InTime, Lease, Save, Store, decode, encode};

const WRITING: &str = "write the router's rows to the store";

/// Both writers go in the order of the spots, so that neither waits for the other in a circle.
fn with_rows<'q>(sql: &'static str, rows: &[(Spot, Option<Bytes>)]) -> Query<'q, Postgres, PgArguments> {
    let column = |of: fn(&Spot) -> u128| rows.iter().map(|(spot, _)| Uuid::from_u128(of(spot))).collect::<Vec<_>>();
    sqlx::query(sql)
        .bind(rows.iter().map(|((bucket, _), _)| bucket.join_state).collect::<Vec<_>>())
        .bind(column(|spot| spot.0.hash))
        .bind(column(|spot| spot.1))
        .bind(rows.iter().map(|(_, row)| row.as_deref()).collect::<Vec<_>>())
}

/// The router's access to join state. Dropping it undoes what has not been committed.
pub struct JoinedRows {
    lease: Lease,
    open: Option<Transaction<'static, Postgres>>,
}

impl JoinedRows {
    pub fn new(lease: Lease) -> Self {
        Self { lease, open: None }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    async fn execute(&mut self, query: Query<'_, Postgres, PgArguments>) -> Result<()> {
        let store = &self.lease.store;
        let open = match &mut self.open {
            Some(open) => open,
            none => none.insert(store.pool().begin().in_time(store, WRITING).await?),
        };
        query.execute(&mut **open).in_time(store, WRITING).await.map(drop)
    }

    pub async fn read(&mut self, buckets: &[Bucket]) -> Result<Vec<(Spot, Bytes)>> {
        // OFFSET keeps each bucket to one look in the index, whatever the statistics say.
        let query = sqlx::query_as(
            r#"SELECT wanted.*, key, "row" FROM unnest($1::bigint[], $2::uuid[]) AS wanted (keeping, bucket), LATERAL (
                   SELECT * FROM kept_rows WHERE keeping = wanted.keeping AND bucket = wanted.bucket OFFSET 0) AS found
               WHERE "row" IS NOT NULL"#,
        )
        .bind(buckets.iter().map(|bucket| bucket.join_state).collect::<Vec<_>>())
        .bind(buckets.iter().map(|bucket| Uuid::from_u128(bucket.hash)).collect::<Vec<_>>());
        let store = &self.lease.store;
        let doing = "read the router's rows in the store";
        let found: Vec<(i64, Uuid, Uuid, Vec<u8>)> = match &mut self.open {
            Some(open) => query.fetch_all(&mut **open).in_time(store, doing).await?,
            None => query.fetch_all(&store.pool()).in_time(store, doing).await?,
        };
        let row = |(join_state, hash, key, row): (i64, Uuid, Uuid, Vec<u8>)| {
            ((Bucket { join_state, hash: hash.as_u128() }, key.as_u128()), row.into())
        };
        Ok(found.into_iter().map(row).collect())
    }

    /// An entry of `rows` without a row is a tombstone, which keeps capture from filling that row in.
    pub async fn write(&mut self, rows: &[(Spot, Option<Bytes>)], deleted: &[(Spot, Option<Bytes>)]) -> Result<()> {
        const PUT: &str = r#"INSERT INTO kept_rows SELECT * FROM unnest($1::bigint[], $2::uuid[], $3::uuid[], $4::bytea[])
            ON CONFLICT (keeping, bucket, key) DO UPDATE SET "row" = excluded."row""#;
        const DELETE: &str = "DELETE FROM kept_rows WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM kept_rows WHERE keeping = a AND bucket = b AND key = c)
            FROM unnest($1::bigint[], $2::uuid[], $3::uuid[], $4::bytea[]) AS gone (a, b, c, d)))";
        for (sql, rows) in [(PUT, rows), (DELETE, deleted)].into_iter().filter(|(_, rows)| !rows.is_empty()) {
            self.execute(with_rows(sql, rows)).await?;
        }
        Ok(())
    }

    /// Commits the writes together with the checkpoint in `save`, and ends the `retired` join states.
    pub async fn commit(&mut self, save: Save, retired: &[i64]) -> Result<()> {
        let end = sqlx::query(
            "INSERT INTO keepings (id, capture, state) SELECT DISTINCT unnest($1::bigint[]), $2, 'ended'
             ON CONFLICT (id) DO UPDATE SET state = 'ended'",
        );
        self.execute(end.bind(retired).bind(self.lease.work.to_string())).await?;
        let mut open = self.open.take().expect("a statement has opened it");
        self.lease.save_in(save, &mut *open).await?;
        open.commit().in_time(&self.lease.store, WRITING).await
    }

    pub fn roll_back(&mut self) {
        self.open = None;
    }
}

impl Store {
    pub async fn ask_to_fill(&self, capture: &Id, subscription: &str, join_state: &JoinState) -> Result<()> {
        let query = sqlx::query("INSERT INTO keepings VALUES ($1, $2, $3, $4::jsonb, 'asked') ON CONFLICT DO NOTHING");
        let query = query.bind(join_state.id).bind(capture.as_str()).bind(subscription).bind(encode(join_state));
        query.execute(&self.pool()).in_time(self, "write to the store").await.map(drop)
    }

    /// The subscription's newest join state, unless the router has been told that it is filled.
    pub async fn unsignalled_join_state(&self, capture: &Id, subscription: &str) -> Result<Option<JoinState>> {
        let query = sqlx::query_as(
            "SELECT body::text, state = 'filled' FROM (
                 SELECT * FROM keepings WHERE capture = $1 AND subscription = $2 ORDER BY number DESC LIMIT 1) AS newest
             WHERE state IN ('asked', 'filled')",
        );
        let query = query
            .bind(capture.as_str())
            .bind(subscription)
            .fetch_optional(&self.pool())
            .in_time(self, "read the store")
            .await?;
        query.map(|(json, is_filled): (String, bool)| Ok(JoinState { is_filled, ..decode(&json)? })).transpose()
    }

    /// `rows` are in order. False, with nothing written, if the join state no longer asks for any.
    pub async fn fill_join_state(&self, join_state: i64, rows: &[(Spot, Option<Bytes>)]) -> Result<bool> {
        const FILL: &str = "WITH own AS (SELECT FROM keepings WHERE id = $5 AND state = 'asked' FOR SHARE),
            filled AS (INSERT INTO kept_rows SELECT * FROM unnest($1::bigint[], $2::uuid[], $3::uuid[], $4::bytea[])
                       WHERE EXISTS (TABLE own) ON CONFLICT DO NOTHING)
            TABLE own";
        Ok(with_rows(FILL, rows).bind(join_state).fetch_optional(&self.pool()).in_time(self, WRITING).await?.is_some())
    }

    /// Rows are refused from the first of these steps on, so none that is newer than the signal can come in.
    pub async fn advance_join_state(&self, join_state: i64, is_signalled: bool) -> Result<()> {
        let (from, to) = if is_signalled { ("filled", "signalled") } else { ("asked", "filled") };
        let query = sqlx::query("UPDATE keepings SET state = $3 WHERE id = $1 AND state = $2")
            .bind(join_state)
            .bind(from)
            .bind(to);
        query.execute(&self.pool()).in_time(self, "write to the store").await.map(drop)
    }

    /// Deletes the join states that have ended, and those of captures that are gone or `going`.
    pub async fn sweep_join_states(&self, going: &[Id]) -> Result<()> {
        let query = sqlx::query_scalar(
            "SELECT id FROM keepings WHERE state = 'ended' OR capture NOT IN (SELECT id FROM captures) OR capture = ANY ($1)",
        );
        let going: Vec<&str> = going.iter().map(Id::as_str).collect();
        let ended: Vec<i64> = query.bind(going).fetch_all(&self.pool()).in_time(self, "read the store").await?;
        for id in ended {
            for sql in [
                "DELETE FROM kept_rows WHERE ctid = ANY (ARRAY(SELECT ctid FROM kept_rows WHERE keeping = $1 LIMIT 50000))",
                "DELETE FROM keepings WHERE id = $1",
            ] {
                while sqlx::query(sql).bind(id).execute(&self.pool()).in_time(self, WRITING).await?.rows_affected() > 0
                {
                }
            }
        }
        Ok(())
    }
}
