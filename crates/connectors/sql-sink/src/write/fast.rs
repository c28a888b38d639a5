//! The fast path: each table's net change in a few statements, with their counts checked.

use std::sync::Arc;

use millrace_batch::{
    net::{
        Net, Values, {self},
    },
    runs::Run,
};
use millrace_model::{Change, Op, Result};

use super::plan::{Cells, Finder, WritePlan};
use crate::{Cell, DbError, Sql, SqlSink};

/// So many rows are turned into statements at a time.
const ROWS_AT_ONCE: usize = 4000;

/// `None` if the table needs the exact path.
fn reduce<'a>(plan: &WritePlan, changes: &[Change<'a>]) -> Option<Net<'a>> {
    let width = plan.columns.len();
    let only_inserts = changes.iter().all(|change| change.op == Op::Insert);
    match plan.finder {
        // A row could be found under the key that an earlier statement has given it.
        Finder::Unique => net::by_key(changes, width, &plan.key).filter(|net| !net.moves_keys),
        // An update becomes a delete and an insert, which would lose the destination's own columns.
        Finder::Content if plan.extra_columns().next().is_none() => Some(net::by_content(changes, width)),
        _ => only_inserts.then(|| net::by_content(changes, width)),
    }
}

/// Why the fast path was given up.
enum Miss {
    /// The exact path finds the row to blame.
    Unexpected,
    Refused(DbError),
}

fn cells<'a>(plan: &WritePlan, rows: &[Values<'_, 'a>], columns: &[usize]) -> Result<Vec<Cells<'a>>, Miss> {
    rows.iter().map(|row| plan.cells(row.iter().copied(), columns).map_err(|_| Miss::Unexpected)).collect()
}

fn is_whole(plan: &WritePlan, row: &Cells<'_>) -> bool {
    plan.written.iter().all(|at| row[*at].is_some())
}

fn expect(found: u64, wanted: usize) -> Result<(), Miss> {
    if found == wanted as u64 { Ok(()) } else { Err(Miss::Unexpected) }
}

/// Returns whether all went as the changes expected. If not, the caller undoes what was written.
pub(super) async fn write_fast(sink: &mut SqlSink, run: &Run<'_, '_>, plans: &[Arc<WritePlan>]) -> Result<bool> {
    let nets: Option<Vec<_>> = plans.iter().zip(run.by_table()).map(|(plan, changes)| reduce(plan, &changes)).collect();
    let Some(nets) = nets else { return Ok(false) };
    for (plan, net) in plans.iter().zip(&nets) {
        match write_net(sink, plan, net).await {
            Ok(()) => {}
            Err(Miss::Refused(error)) if !error.objects_to_rows() => {
                return Err(error.rejection(&format!("write to {}", plan.table.name)));
            }
            Err(_) => return Ok(false),
        }
    }
    Ok(true)
}

async fn send(sink: &mut SqlSink, statements: Vec<Sql>) -> Result<u64, Miss> {
    sink.session.driver.execute(statements).await.map_err(Miss::Refused)
}

async fn count(sink: &mut SqlSink, plan: &WritePlan, keys: &[Cells<'_>]) -> Result<u64, Miss> {
    let mut count = 0;
    for query in plan.by_keys("SELECT count(*)", keys) {
        let found = sink.session.rows(query).await.map_err(Miss::Refused)?;
        count += found.concat().iter().map(Cell::show).filter_map(|text| text.parse::<u64>().ok()).sum::<u64>();
    }
    Ok(count)
}

async fn write_net(sink: &mut SqlSink, plan: &WritePlan, net: &Net<'_>) -> Result<(), Miss> {
    for rows in net.deletes().collect::<Vec<_>>().chunks(ROWS_AT_ONCE) {
        expect(send(sink, plan.deletes(&cells(plan, rows, &plan.key)?)).await?, rows.len())?;
    }
    for rows in net.absent().collect::<Vec<_>>().chunks(ROWS_AT_ONCE) {
        expect(count(sink, plan, &cells(plan, rows, &plan.key)?).await?, 0)?;
    }
    let mut updates: Vec<_> = net.updates().collect();
    // In key order, neighbours share pages. Moving unique values need the source's order.
    if plan.unique_keys.len() == 1 && plan.finder == Finder::Unique {
        updates.sort_by_cached_key(|(identity, _)| identity[plan.key[0]].text().map(|text| (text.len(), text)));
    }
    for pairs in updates.chunks(ROWS_AT_ONCE) {
        let (keys, rows): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        let keys = cells(plan, &keys, &plan.key)?;
        let rows = cells(plan, &rows, &plan.written)?;
        if plan.updates_by_insert() && rows.iter().all(|row| is_whole(plan, row)) {
            expect(count(sink, plan, &keys).await?, rows.len())?;
            send(sink, plan.updates(&rows)).await?;
        } else {
            let statements = keys.iter().zip(&rows).map(|(key, row)| plan.update(key, row)).collect();
            expect(send(sink, statements).await?, rows.len())?;
        }
    }
    for rows in net.inserts().collect::<Vec<_>>().chunks(ROWS_AT_ONCE) {
        let rows = cells(plan, rows, &plan.written)?;
        if !rows.iter().all(|row| is_whole(plan, row)) {
            return Err(Miss::Unexpected);
        }
        expect(send(sink, plan.inserts(&rows)).await?, rows.len())?;
    }
    Ok(())
}
