//! A trigger that fires for applied rows writes within the sender's transaction, which goes to no other member.

use std::collections::BTreeMap;

use millrace_connector::{ResolvedConflict, WriteError};
use millrace_model::{Fault, FaultCode, Result, settings::OnConflict};
use millrace_postgres_client::{Explain, sql::oids};

use super::merger::{DOING, Merger, TableChanges, Work};

/// For each of the group's tables but these, how many rows the open transaction has written.
async fn writes_beside(merger: &Merger<'_>, tables: impl Iterator<Item = u32>) -> Result<Vec<Vec<String>>> {
    let query = format!(
        "SELECT tgrelid::regclass, pg_stat_get_xact_tuples_inserted(tgrelid) + pg_stat_get_xact_tuples_updated(tgrelid) + pg_stat_get_xact_tuples_deleted(tgrelid)
         FROM pg_trigger WHERE tgname = '_millrace_peer_truncate' AND tgrelid <> ALL ({})",
        oids(tables.map(|table| merger.writer.plans[&table].plan.id))
    );
    merger.writer.connection.text_rows(&query).await.doing(DOING)
}

/// Merges tables that have such triggers or rules, and fails if those write to another of the group's tables.
pub(super) async fn merge_triggered(
    merger: &mut Merger<'_>,
    by_table: &BTreeMap<u32, TableChanges<'_>>,
    work: &Work<'_, '_>,
    on_conflict: OnConflict,
) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
    let Some(first) = by_table.keys().next() else { return Ok(Vec::new()) };
    let before = writes_beside(merger, by_table.keys().copied()).await?;
    let settled = merger.merge_tables(by_table, work, on_conflict).await?;
    let after = writes_beside(merger, by_table.keys().copied()).await?;
    let Some(written) = after.iter().find(|now| before.iter().any(|was| was[0] == now[0] && was[1] != now[1])) else {
        return Ok(settled);
    };
    let table = &merger.writer.plans[first].plan.table;
    Err(Fault::new(
        FaultCode::PeerDiverged,
        format!(
            "a trigger or rule on {table} fires for applied rows and writes to {}, which only this member would have",
            written[0]
        ),
        "Make it an ordinary one, with ALTER TABLE ... ENABLE TRIGGER or ENABLE RULE.",
    )
    .into())
}
