//! Control's changes to definitions and to the plan: all or nothing.

use millrace_api::audit::AuditEvent;
use millrace_config::{Definitions, Kind};
use millrace_model::Result;
use sqlx::{PgExecutor, Postgres, Transaction};

use crate::{Act, InTime, Plan, Store, audit, decode, encode};

/// Nobody else changes the plan while this is open. Dropping it changes nothing.
pub struct Edit {
    pub definitions: Definitions,
    /// Captures and streams may be changed and added here; the router removes them.
    pub plan: Plan,
    before: (Definitions, Plan),
    act: Act,
    pub(crate) store: Store,
    pub(crate) transaction: Transaction<'static, Postgres>,
}

async fn read_definitions(store: &Store, session: impl PgExecutor<'_>) -> Result<Definitions> {
    let json: String = sqlx::query_scalar(
        "SELECT coalesce(json_object_agg(collection, members), '{}')::text
         FROM (SELECT collection, json_object_agg(name, body) AS members FROM definitions GROUP BY collection) AS found",
    )
    .fetch_one(session)
    .in_time(store, "read the store").await?;
    decode(&json)
}

impl Store {
    pub async fn definitions(&self) -> Result<Definitions> {
        read_definitions(self, &self.pool()).await
    }

    pub async fn edit(&self, act: Act) -> Result<Edit> {
        let mut transaction = self.change_plan().await?;
        let definitions = read_definitions(self, &mut *transaction).await?;
        let plan = Plan::read(self, &mut *transaction).await?;
        Ok(Edit {
            before: (definitions.clone(), plan.clone()),
            definitions,
            plan,
            act,
            store: self.clone(),
            transaction,
        })
    }
}

impl Edit {
    /// Writes the event to the audit log, in this edit's transaction.
    pub async fn record(&mut self, event: &AuditEvent) -> Result<()> {
        audit::record(&self.store, &mut *self.transaction, [(None, event)]).await
    }

    pub async fn commit(self) -> Result<()> {
        let Edit { definitions, plan, before: (old_definitions, old_plan), act, store, mut transaction } = self;
        let mut queries = Vec::new();
        if definitions != old_definitions {
            queries.push(sqlx::query("DELETE FROM definitions"));
            queries.extend(Kind::ALL.map(|kind| {
                sqlx::query("INSERT INTO definitions SELECT $1, key, value FROM jsonb_each($2::jsonb)")
                    .bind(kind.collection())
                    .bind(encode(&definitions.collection(kind)))
            }));
        }
        for capture in plan.captures.iter().filter(|capture| old_plan.capture(&capture.id) != Some(capture)) {
            let query = sqlx::query(
                "INSERT INTO captures SELECT * FROM jsonb_populate_record(NULL::captures, $1::jsonb)
                 ON CONFLICT (id) DO UPDATE SET settings = excluded.settings, revision = excluded.revision,
                     marker = excluded.marker, reroutes = excluded.reroutes, renewals = excluded.renewals, ending = excluded.ending",
            );
            queries.push(query.bind(encode(capture)));
        }
        for stream in plan.streams.iter().filter(|stream| old_plan.stream(&stream.id) != Some(stream)) {
            let query = sqlx::query(
                "INSERT INTO streams SELECT * FROM jsonb_populate_record(NULL::streams, $1::jsonb || '{\"load_attempt\": 0}')
                 ON CONFLICT (id) DO UPDATE SET selection = excluded.selection, shaping = excluded.shaping, settings = excluded.settings,
                     orders = excluded.orders, revision = excluded.revision, load_fault = excluded.load_fault,
                     ending = excluded.ending, source_cleared = excluded.source_cleared, target_cleared = excluded.target_cleared",
            );
            queries.push(query.bind(encode(stream)));
        }
        if plan.switchovers != old_plan.switchovers {
            queries.push(sqlx::query("DELETE FROM switchovers"));
            queries.push(
                sqlx::query("INSERT INTO switchovers SELECT jsonb_array_elements($1::jsonb)")
                    .bind(encode(&plan.switchovers)),
            );
        }
        for query in queries {
            query.execute(&mut *transaction).in_time(&store, "write to the store").await?;
        }
        let events = act.events(&old_definitions, &definitions);
        audit::record(&store, &mut *transaction, events.iter().map(|event| (None, event))).await?;
        transaction.commit().in_time(&store, "write to the store").await
    }
}
