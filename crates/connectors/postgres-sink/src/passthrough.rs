//! An operator's own SQL.

use millrace_model::Result;
use millrace_postgres_client::{
    Explain,
    sql::{PIN_SETTINGS, literal},
};

use super::schema::statement_fault;
use crate::{
    connection::Connection,
    schema::{begin_schema_work, end_schema_work},
};

/// Runs `sql` as an application's would, with triggers and foreign keys, but unable to end the transaction.
pub(super) async fn pass_through(connection: &mut Connection, sql: &str) -> Result<()> {
    const DOING: &str = "set up a session at the destination";
    begin_schema_work(connection).await?;
    let role =
        |role: &str| if connection.replica { format!("SET session_replication_role = {role}") } else { String::new() };
    let before = format!("SET search_path TO DEFAULT; SET LOCAL check_function_bodies = on; {}", role("origin"));
    connection.client.batch_execute(&before).await.doing(DOING)?;
    let block =
        format!("DO {}; SET CONSTRAINTS ALL IMMEDIATE", literal(&format!("BEGIN EXECUTE {}; END", literal(sql))));
    let remedy = "Correct what this error names at the destination; the SQL cannot begin or end a transaction.";
    connection.client.batch_execute(&block).await.map_err(|error| statement_fault(&error.into(), sql, remedy))?;
    // The operator's SQL may have changed any setting.
    let after = format!(
        "RESET SESSION AUTHORIZATION; RESET ROLE; RESET ALL; {PIN_SETTINGS}; {}; {}",
        connection.settings(),
        role("replica")
    );
    connection.client.batch_execute(&after).await.doing(DOING)?;
    end_schema_work(connection).await
}
