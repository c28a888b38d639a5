//! The rows that users have put into those of extensions' tables that are not replicated.

use millrace_connector::TableRequest;
use millrace_model::{Code, Result, TableName, TableRef, report::SubscriptionFinding};
use millrace_postgres_catalog::extension::{OF_ONE_SERVER, enclosed, users_rows};
use millrace_postgres_client::{Explain, INSUFFICIENT_PRIVILEGE, rows, scalar};
use serde::Deserialize;

use super::SourceSession;

/// Whether the table has rows that meet the condition. False also if this role may not read it.
pub(super) async fn has_rows(session: &mut SourceSession, table: &TableName, condition: &str) -> Result<bool> {
    let query = format!("SELECT EXISTS (SELECT FROM {} WHERE {})", table.sql(), enclosed(condition));
    match scalar(&mut session.connection, &query).await {
        Err(error) if error.is(INSUFFICIENT_PRIVILEGE) || error.is_missing_table() => Ok(false),
        outcome => outcome.doing(&format!("read {table}")),
    }
}

/// A finding for each selected configuration table that has rows and belongs to its server alone.
pub(super) async fn server_bound_tables(
    session: &mut SourceSession,
    requests: &[TableRequest],
) -> Result<Vec<SubscriptionFinding>> {
    #[derive(Deserialize)]
    struct Found {
        #[serde(flatten)]
        table: TableRef,
        extension: String,
        users_rows: String,
    }
    let query = format!(
        "SELECT c.oid::int8 AS id, json_build_object('schema', nspname, 'name', relname) AS name, extname AS extension, {} AS users_rows
         FROM pg_extension e JOIN pg_class c ON c.oid = ANY (extconfig) JOIN pg_namespace n ON n.oid = relnamespace
         WHERE extname = ANY ({OF_ONE_SERVER}) AND relkind = 'r'",
        users_rows("c.oid")
    );
    let mut findings = Vec::new();
    for Found { table, extension, users_rows } in
        rows(&mut session.connection, &query).await.doing("list the source's extensions")?
    {
        let selecting: Vec<&TableRequest> =
            requests.iter().filter(|request| request.selection.selects(&table)).collect();
        if selecting.is_empty() || !has_rows(session, &table.name, &users_rows).await? {
            continue;
        }
        let finding = Code::NotCopied.finding(format!(
            "the rows of {} are not copied, since {extension} would act on them at the destination too. Set that up there manually when it takes over, and add the table to the subscription's exclude.",
            table.name
        ));
        findings.extend(selecting.into_iter().map(|request| SubscriptionFinding {
            subscription: request.subscription.clone(),
            finding: finding.clone(),
            fatal: false,
            table: Some(table.clone()),
        }));
    }
    Ok(findings)
}
