//! Operators' SQL on its way to the destinations, and the record of it.

use millrace_api::{PassthroughOutcome, Passthroughs};
use millrace_model::{Id, Passthrough, Result};

use crate::{Edit, InTime, Store, decode, encode};

const MOST_LISTED: i64 = 1000;

impl Edit {
    /// Returns the passthrough's number: the plan's revision, which only rises.
    pub async fn add_passthrough(&mut self, streams: &[Id], sql: &str) -> Result<u64> {
        sqlx::query("INSERT INTO passthroughs (stream, number, sql) SELECT unnest($1::text[]), $2, $3::jsonb")
            .bind(streams.iter().map(Id::as_str).collect::<Vec<_>>())
            .bind(self.plan.revision as i64)
            .bind(encode(&sql))
            .execute(&mut *self.transaction)
            .in_time(&self.store, "write to the store")
            .await?;
        Ok(self.plan.revision)
    }
}

impl Store {
    /// The passthroughs that capture has not signalled yet, oldest first.
    pub async fn unsignalled_passthroughs(&self, capture: &Id) -> Result<Vec<Passthrough>> {
        let query = sqlx::query_scalar(
            "SELECT to_json(ARRAY(SELECT json_build_object('number', number, 'sql', sql, 'streams', array_agg(stream))
                 FROM passthroughs JOIN streams ON id = stream WHERE capture = $1 AND NOT signalled
                 GROUP BY number, sql ORDER BY number))::text",
        );
        let json: String = query.bind(capture.as_str()).fetch_one(&self.pool()).in_time(self, "read the store").await?;
        decode(&json)
    }

    pub async fn mark_signalled(&self, passthrough: &Passthrough) -> Result<()> {
        let query = sqlx::query("UPDATE passthroughs SET signalled = true WHERE number = $1");
        query.bind(passthrough.number as i64).execute(&self.pool()).in_time(self, "write to the store").await.map(drop)
    }

    pub async fn record_passthrough(&self, stream: &Id, number: u64, outcome: &PassthroughOutcome) -> Result<()> {
        let query = sqlx::query("UPDATE passthroughs SET outcome = $3::jsonb WHERE stream = $1 AND number = $2");
        let query = query.bind(stream.as_str()).bind(number as i64).bind(encode(outcome));
        query.execute(&self.pool()).in_time(self, "write to the store").await.map(drop)
    }

    /// The newest records, oldest first.
    pub async fn passthroughs(&self, streams: &[Id]) -> Result<Passthroughs> {
        let query = sqlx::query_scalar(
            "SELECT json_build_object('passthroughs', ARRAY(
                 SELECT json_build_object('subscription', subscription, 'destination', destination, 'requested_at', requested_at, 'sql', sql,
                     'outcome', CASE WHEN (report -> 'passthrough')::bigint >= number THEN outcome END)
                 FROM (SELECT * FROM passthroughs WHERE stream = ANY ($1) ORDER BY number DESC LIMIT $2) AS newest
                 JOIN streams ON id = stream LEFT JOIN leases ON service = 'apply' AND work = id ORDER BY number, destination))::text",
        );
        let query = query.bind(streams.iter().map(Id::as_str).collect::<Vec<_>>()).bind(MOST_LISTED);
        let json: String = query.fetch_one(&self.pool()).in_time(self, "read the store").await?;
        decode(&json)
    }
}
