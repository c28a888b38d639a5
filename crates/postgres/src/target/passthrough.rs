//! An operator's own SQL.

use millrace_model::Result;

use super::{Target, schema::statement_fault};
use crate::{
    Explain,
    sql::{PIN_SETTINGS, literal},
};

impl Target {
    /// Runs it as an application's would, with triggers and foreign keys, but unable to end the transaction.
    pub(super) async fn pass_through(&mut self, sql: &str) -> Result<()> {
        const DOING: &str = "set up a session at the destination";
        self.begin_schema_work().await?;
        let role =
            |role: &str| if self.replica { format!("SET session_replication_role = {role}") } else { String::new() };
        let before = format!("SET search_path TO DEFAULT; SET LOCAL check_function_bodies = on; {}", role("origin"));
        self.client.batch_execute(&before).await.doing(DOING)?;
        let block =
            format!("DO {}; SET CONSTRAINTS ALL IMMEDIATE", literal(&format!("BEGIN EXECUTE {}; END", literal(sql))));
        let remedy = "Remove that cause at the destination; the SQL cannot begin or end a transaction.";
        self.client.batch_execute(&block).await.map_err(|error| statement_fault(&error.into(), sql, remedy))?;
        // It may have changed any setting.
        let after = format!(
            "RESET SESSION AUTHORIZATION; RESET ROLE; RESET ALL; {PIN_SETTINGS}; {}; {}",
            super::session(&self.stream),
            role("replica")
        );
        self.client.batch_execute(&after).await.doing(DOING)?;
        self.end_schema_work().await
    }
}
