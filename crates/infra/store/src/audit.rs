//! The audit log. Its text is kept as [`encode`] writes it.

use std::ops::RangeInclusive;

use millrace_api::audit::{Audit, AuditEntry, AuditEvent, AuditKind};
use millrace_config::{Definitions, Difference};
use millrace_model::{Id, Result};
use serde::Serialize;
use serde_json::json;
use sqlx::{AssertSqlSafe, PgExecutor};

use crate::{InTime, Store, StreamPlan, decode, encode, rfc3339};

/// Who makes an edit, and by which command.
#[derive(Clone, Default)]
pub struct Act {
    pub actor: String,
    pub command: Option<AuditEvent>,
}

impl Act {
    pub fn by(actor: impl Into<String>) -> Self {
        Self { actor: actor.into(), command: None }
    }

    pub(crate) fn events(self, before: &Definitions, after: &Definitions) -> Vec<AuditEvent> {
        let differences = before.differences(after);
        let shown = [before, after].map(|all| all.clone().masked());
        let of_definition = |difference: &Difference| {
            let Difference { action, kind, name, .. } = difference;
            let [before, after] = shown.each_ref().map(|all| all.collection(*kind).remove(name));
            let action = format!("{action:?}").to_lowercase();
            let subject = format!("{} {name}", kind.word());
            let event =
                AuditEvent::new(AuditKind::Definition, &self.actor, action, &subject, difference.keys.join(", "));
            AuditEvent { data: Some(json!({ "before": before, "after": after })), ..event }
        };
        self.command.iter().cloned().chain(differences.iter().map(of_definition)).collect()
    }
}

#[derive(Serialize)]
pub struct AuditFilter {
    /// An entry must have one of these subjects, or one that has `name` in it, unless there is neither.
    pub subjects: Vec<String>,
    pub name: Option<String>,
    pub kind: Option<AuditKind>,
    /// Microseconds since 1970.
    pub since: i64,
    pub before: i64,
    pub limit: u64,
}

/// Each event may have the work that it is of. A state is left out if it is the last one recorded for that.
pub(crate) async fn record(
    store: &Store,
    session: impl PgExecutor<'_>,
    events: impl IntoIterator<Item = (Option<&str>, &AuditEvent)>,
) -> Result<()> {
    #[derive(Serialize)]
    struct Row<'a> {
        work: Option<&'a str>,
        #[serde(flatten)]
        event: &'a AuditEvent,
    }
    let rows: Vec<Row<'_>> = events.into_iter().map(|(work, event)| Row { work, event }).collect();
    if rows.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "INSERT INTO audit (kind, actor, action, subject, detail, position, sequence, data, work)
         SELECT kind, actor, action, subject, detail, position, sequence, data, work
         FROM jsonb_populate_recordset(NULL::audit, $1::jsonb) AS new
         WHERE kind <> 'state' OR (SELECT action <> new.action OR detail <> new.detail AND action IN ('stopped', 'lost')
             FROM audit WHERE kind = 'state' AND work = new.work ORDER BY id DESC LIMIT 1) IS NOT FALSE
         ON CONFLICT DO NOTHING",
    );
    query.bind(encode(&rows)).execute(session).in_time(store, "write to the audit log").await.map(drop)
}

impl Store {
    pub async fn record(&self, event: &AuditEvent) -> Result<()> {
        record(self, &self.pool(), [(None, event)]).await
    }

    /// Each event comes with the id of its stream or capture.
    pub async fn record_transactions(&self, events: &[(Id, AuditEvent)]) -> Result<()> {
        for events in events.chunks(2000) {
            record(self, &self.pool(), events.iter().map(|(work, event)| (Some(work.as_str()), event))).await?;
        }
        Ok(())
    }

    /// Records a later phase for those of these transactions that are recorded as assigned, or that one was skipped.
    pub async fn record_phase(&self, stream: &StreamPlan, phase: &str, sequences: RangeInclusive<u64>) -> Result<()> {
        const AT_ONCE: i64 = 20_000;
        let mut from = *sequences.start() as i64;
        let to = *sequences.end() as i64;
        loop {
            let query = sqlx::query_as(
                "WITH assigned AS (SELECT * FROM audit WHERE action = 'assigned' AND work = $1 AND sequence BETWEEN $3 AND $4
                                   ORDER BY sequence LIMIT $6),
                 added AS (INSERT INTO audit (kind, actor, action, subject, detail, position, sequence, work)
                     SELECT kind, 'apply', CASE WHEN sequence = ANY ($5) OR position::pg_lsn <= $7::pg_lsn OR $8 THEN 'skipped' ELSE $2 END, subject, detail, position, sequence, work
                     FROM assigned WHERE $2 = 'delivered' OR NOT EXISTS (SELECT FROM audit WHERE kind = 'transaction' AND action = 'skipped'
                         AND (work, position) = (assigned.work, assigned.position))
                     ON CONFLICT DO NOTHING)
                 SELECT count(*), coalesce(max(sequence), 0) FROM assigned",
            );
            let skipped: Vec<i64> = stream.orders.skip.iter().map(|sequence| *sequence as i64).collect();
            let query = query.bind(stream.id.as_str()).bind(phase).bind(from).bind(to).bind(skipped).bind(AT_ONCE);
            let query = query
                .bind(stream.orders.after.map(|(_, after)| after.commit.to_string()))
                .bind(stream.row_rules.dry_run);
            let (count, last): (i64, i64) =
                query.fetch_one(&self.pool()).in_time(self, "write to the audit log").await?;
            if count < AT_ONCE {
                return Ok(());
            }
            from = last + 1;
        }
    }

    pub async fn audit(&self, filter: &AuditFilter) -> Result<Audit> {
        // Said outright, this lets the index without transactions serve.
        let kinds = if filter.kind.is_some_and(|kind| kind != AuditKind::Transaction) {
            "kind <> 'transaction'"
        } else {
            "true"
        };
        let sql = format!(
            "SELECT to_json(ARRAY(SELECT to_jsonb(audit) || jsonb_build_object('at', {}) FROM audit
             WHERE {kinds} AND kind = coalesce($1::jsonb ->> 'kind', kind) AND id < $2 AND at >= to_timestamp($3 / 1e6)
                 AND ($1::jsonb @> '{{\"name\": null}}' AND $1::jsonb -> 'subjects' = '[]' OR $1::jsonb -> 'subjects' ? subject
                      OR $1::jsonb ->> 'name' = ANY (string_to_array(regexp_replace(subject, '^[a-z_]+ ', ''), '/')))
             ORDER BY id DESC LIMIT $4))::text",
            rfc3339("at")
        );
        let query = sqlx::query_scalar(AssertSqlSafe(sql)).persistent(false).bind(encode(filter)).bind(filter.before);
        let query = query.bind(filter.since).bind(filter.limit as i64 + 1);
        let json: String = query.fetch_one(&self.pool()).in_time(self, "read the audit log").await?;
        let mut entries: Vec<AuditEntry> = decode(&json)?;
        let more = entries.len() as u64 > filter.limit;
        entries.truncate(filter.limit as usize);
        entries.reverse();
        Ok(Audit { entries, more })
    }
}
