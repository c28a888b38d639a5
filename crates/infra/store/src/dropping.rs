//! Removing a store that nothing uses any more.

use millrace_model::{Fault, FaultCode, Result};
use millrace_postgres_client::sql::{DROP_SCHEMA_IF_EMPTY, LOCK_SCHEMA};
use sqlx::AssertSqlSafe;

use crate::{Store, link::InTime};

/// All that the migrations create. The schema may also hold a source's or a destination's tables.
const DROP_TABLES: &str = "
    DROP VIEW live_instances;
    DROP TABLE installation, definitions, captures, streams, instances, leases, conflicts, jobs, inquiries, passthroughs,
        comparisons, exchanges, switchovers, audit, monitor, samples, held_logs, webhook_calls, keepings, kept_rows,
        mailboxes, mailbox_parts, site_numbers, site_uploads, _sqlx_migrations";

impl Store {
    /// Completes "... it is empty, " with a command that can be pasted.
    pub fn how_to_drop(&self) -> &str {
        &self.how_to_drop
    }

    /// Refuses while the store has streams, or while a service runs on it.
    pub async fn drop_tables(&self) -> Result<()> {
        const DOING: &str = "drop the store";
        let mut transaction = self.change_plan().await?;
        let query = sqlx::query_as(
            "SELECT (SELECT string_agg(DISTINCT subscription, ', ') FROM streams), EXISTS (SELECT FROM live_instances)",
        );
        let (subscriptions, is_in_use): (Option<String>, bool) =
            query.fetch_one(&mut *transaction).in_time(self, DOING).await?;
        if let Some(names) = subscriptions {
            return Err(Fault::new(
                FaultCode::StoreInUse,
                format!("the store is not empty: it has {names}"),
                "End each with `millrace remove` first.",
            ));
        } else if is_in_use {
            return Err(Fault::new(FaultCode::StoreInUse, "Millrace is running on this store", "Stop it first."));
        }
        let sql = format!("{LOCK_SCHEMA}; {DROP_TABLES}; {DROP_SCHEMA_IF_EMPTY}");
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *transaction).in_time(self, DOING).await?;
        transaction.commit().in_time(self, DOING).await
    }
}
