//! What the monitor remembers, its samples, and the calls that it owes the webhook.

use std::{collections::HashMap, time::Duration};

use millrace_api::{State, audit::AuditEvent, monitor::History};
use millrace_model::{Id, Result, report::Totals};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value as Json;
use sqlx::AssertSqlSafe;

use crate::{InTime, Store, audit, decode, encode, rfc3339};

const READING: &str = "read the store";
const WRITING: &str = "write to the store";

#[derive(Debug, Serialize)]
pub struct NewSample {
    pub stream: Id,
    pub seconds: f64,
    pub state: State,
    pub lag_seconds: Option<f64>,
    pub backlog_bytes: u64,
    #[serde(rename = "held_log_bytes")]
    pub retained_wal_bytes: Option<u64>,
    pub totals: Totals,
}

/// The last round, and the last state in the audit log, when a look began.
#[derive(Clone, Copy)]
pub struct Turn(i64, i64);

/// What one look has found.
#[derive(Debug, Default)]
pub struct Round {
    pub samples: Vec<NewSample>,
    /// A state comes with its stream.
    pub events: Vec<(Option<Id>, AuditEvent)>,
    pub calls: Vec<Json>,
}

impl Store {
    pub async fn monitor_memory<M: DeserializeOwned>(&self) -> Result<(Turn, M)> {
        let query = sqlx::query_as(
            "SELECT round, (SELECT coalesce(max(id), 0) FROM audit WHERE kind = 'state'), memory::text FROM monitor",
        );
        let (round, state, memory): (i64, i64, String) = query.fetch_one(&self.pool()).in_time(self, READING).await?;
        Ok((Turn(round, state), decode(&memory)?))
    }

    /// Does nothing if the look is outdated: by another control's round, or by a state that a worker has recorded.
    pub async fn record_round(&self, turn: Turn, memory: &impl Serialize, round: &Round) -> Result<()> {
        let mut transaction = self.pool().begin().in_time(self, WRITING).await?;
        let query = sqlx::query_scalar(
            "WITH turn AS (UPDATE monitor SET round = round + 1, memory = $2::jsonb WHERE round = $1
                 AND NOT EXISTS (SELECT FROM audit WHERE kind = 'state' AND id > $5) RETURNING round),
             sampled AS (INSERT INTO samples SELECT stream, now(), seconds, state, lag_seconds, backlog_bytes, held_log_bytes, totals
                 FROM turn, jsonb_populate_recordset(NULL::samples, $3::jsonb) JOIN streams ON id = stream),
             owed AS (INSERT INTO webhook_calls (body) SELECT value FROM turn, jsonb_array_elements($4::jsonb))
             SELECT EXISTS (SELECT FROM turn)",
        );
        let query = query.bind(turn.0).bind(encode(memory)).bind(encode(&round.samples)).bind(encode(&round.calls));
        if query.bind(turn.1).fetch_one(&mut *transaction).in_time(self, WRITING).await? {
            let events = round.events.iter().map(|(work, event)| (work.as_ref().map(Id::as_str), event));
            audit::record(self, &mut *transaction, events).await?;
        }
        transaction.commit().in_time(self, WRITING).await
    }

    /// Takes the oldest call if it is due, and keeps others from it for a while.
    pub async fn take_call(&self, keep: Duration) -> Result<Option<(i64, Json)>> {
        let query = sqlx::query_as(
            "UPDATE webhook_calls SET due_at = now() + $1 * interval '1 second'
             WHERE id = (SELECT min(id) FROM webhook_calls) AND due_at <= now() RETURNING id, body::text",
        );
        let call: Option<(i64, String)> =
            query.bind(keep.as_secs_f64()).fetch_optional(&self.pool()).in_time(self, WRITING).await?;
        call.map(|(id, body)| Ok((id, decode(&body)?))).transpose()
    }

    /// A call that has failed is due again after a tenth of its age, within bounds.
    pub async fn end_call(&self, id: i64, is_done: bool) -> Result<()> {
        let query = sqlx::query(match is_done {
            true => "DELETE FROM webhook_calls WHERE id = $1",
            false => {
                "UPDATE webhook_calls SET due_at = now() + least(greatest((now() - at) / 10, '1 s'), '1 min') WHERE id = $1"
            }
        });
        query.bind(id).execute(&self.pool()).in_time(self, WRITING).await.map(drop)
    }

    pub async fn record_retained_wal(&self, capture: &Id, bytes: u64) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO held_logs SELECT id, $2 FROM captures WHERE id = $1
             ON CONFLICT (capture) DO UPDATE SET bytes = $2, at = now()",
        );
        query.bind(capture.as_str()).bind(bytes as i64).execute(&self.pool()).in_time(self, WRITING).await.map(drop)
    }

    /// The bytes of retained WAL by capture, where that has been measured within a minute.
    pub async fn retained_wals(&self) -> Result<HashMap<Id, u64>> {
        self.counts(sqlx::query_as("SELECT capture, bytes FROM held_logs WHERE at > now() - interval '1 minute'")).await
    }

    /// The number of recent conflicts, by stream.
    pub async fn recent_conflicts(&self, within: Duration) -> Result<HashMap<Id, u64>> {
        let query = sqlx::query_as(
            "SELECT stream, count(*) FROM conflicts WHERE recorded_at > now() - $1 * interval '1 second'
                 AND record ? 'table' GROUP BY stream",
        );
        self.counts(query.bind(within.as_secs_f64())).await
    }

    async fn counts(
        &self,
        query: sqlx::query::QueryAs<'_, sqlx::Postgres, (String, i64), sqlx::postgres::PgArguments>,
    ) -> Result<HashMap<Id, u64>> {
        let rows = query.fetch_all(&self.pool()).in_time(self, READING).await?;
        Ok(rows.into_iter().map(|(id, count)| (Id::from_stored(id), count as u64)).collect())
    }

    /// The samples from `since` on, in microseconds since 1970, merged within each `step`.
    pub async fn history(&self, streams: &[Id], since: i64, step: Duration) -> Result<History> {
        let sum = |path: &str| format!("sum((totals #> '{{{path}}}')::float8)");
        let rates = ["transactions", "changes", "loaded_rows"]
            .map(|key| format!("{} / sum(seconds) AS {key}_per_second", sum(key)));
        let latencies = ["capture", "queue", "apply"].map(|key| {
            format!("{} / nullif({}, 0) / 1e6 AS {key}_seconds", sum(&format!("latency,{key}")), sum("timed"))
        });
        let sql = format!(
            "SELECT json_build_object('samples', ARRAY(SELECT to_json(merged) FROM (
                 SELECT subscription || '/' || destination AS stream, {} AS at, sum(seconds) AS seconds,
                     (array_agg(state ORDER BY at DESC))[1] AS state, max(lag_seconds) AS lag_seconds,
                     max(backlog_bytes) AS backlog_bytes, max(held_log_bytes) AS held_log_bytes, {}, {}
                 FROM samples JOIN streams ON id = stream WHERE id = ANY ($1) AND at >= to_timestamp($2 / 1e6)
                 GROUP BY id, floor(extract(epoch FROM at) / $3) ORDER BY 1, 2) AS merged))::text",
            rfc3339("max(at)"),
            rates.join(", "),
            latencies.join(", ")
        );
        let query = sqlx::query_scalar(AssertSqlSafe(sql)).bind(streams.iter().map(Id::as_str).collect::<Vec<_>>());
        let json: String =
            query.bind(since).bind(step.as_secs_f64()).fetch_one(&self.pool()).in_time(self, READING).await?;
        decode(&json)
    }
}
