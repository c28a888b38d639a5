//! The fast path: each table's net change in a few statements, with their counts checked.

use std::sync::Arc;

use millrace_model::{Change, Op, Result};
use millrace_schedule::{
    net::{self, Net, Values},
    runs::Run,
};

use super::plan::{Cells, Finder, Plan};
use crate::{Cell, DbError, Sql, Tabular};

/// So many rows are turned into statements at a time.
const ROWS_AT_ONCE: usize = 4000;

/// `None` if the table needs the exact path.
fn reduce<'a>(plan: &Plan, changes: &[Change<'a>]) -> Option<Net<'a>> {
    let (width, only_inserts) = (plan.columns.len(), changes.iter().all(|change| change.op == Op::Insert));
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

fn cells<'a>(plan: &Plan, rows: &[Values<'_, 'a>], columns: &[usize]) -> Result<Vec<Cells<'a>>, Miss> {
    rows.iter().map(|row| plan.cells(row.iter().copied(), columns).map_err(|_| Miss::Unexpected)).collect()
}

fn is_whole(plan: &Plan, row: &Cells<'_>) -> bool {
    plan.written.iter().all(|at| row[*at].is_some())
}

fn expect(found: u64, wanted: usize) -> Result<(), Miss> {
    (found == wanted as u64).then_some(()).ok_or(Miss::Unexpected)
}

impl Tabular {
    /// Returns whether all went as the changes expected. If not, the caller undoes what was written.
    pub(super) async fn write_fast(&mut self, run: &Run<'_, '_>, plans: &[Arc<Plan>]) -> Result<bool> {
        let nets: Option<Vec<_>> = plans.iter().zip(run.by_table()).map(|(plan, own)| reduce(plan, &own)).collect();
        let Some(nets) = nets else { return Ok(false) };
        for (plan, net) in plans.iter().zip(&nets) {
            match self.write_net(plan, net).await {
                Ok(()) => {}
                Err(Miss::Refused(error)) if !error.objects_to_rows() => {
                    return Err(error.rejection(&format!("write to {}", plan.table.name)));
                }
                Err(_) => return Ok(false),
            }
        }
        Ok(true)
    }

    async fn send(&mut self, statements: Vec<Sql>) -> Result<u64, Miss> {
        self.session.driver.execute(statements).await.map_err(Miss::Refused)
    }

    async fn count(&mut self, plan: &Plan, keys: &[Cells<'_>]) -> Result<u64, Miss> {
        let mut count = 0;
        for query in plan.by_keys("SELECT count(*)", keys) {
            let found = self.session.rows(query).await.map_err(Miss::Refused)?;
            count += found.concat().iter().map(Cell::show).filter_map(|text| text.parse::<u64>().ok()).sum::<u64>();
        }
        Ok(count)
    }

    async fn write_net(&mut self, plan: &Plan, net: &Net<'_>) -> Result<(), Miss> {
        for rows in net.deletes().collect::<Vec<_>>().chunks(ROWS_AT_ONCE) {
            expect(self.send(plan.deletes(&cells(plan, rows, &plan.key)?)).await?, rows.len())?;
        }
        for rows in net.absent().collect::<Vec<_>>().chunks(ROWS_AT_ONCE) {
            expect(self.count(plan, &cells(plan, rows, &plan.key)?).await?, 0)?;
        }
        let mut updates: Vec<_> = net.updates().collect();
        // In key order, neighbours share pages. Moving unique values need the source's order.
        if plan.unique_keys.len() == 1 && plan.finder == Finder::Unique {
            updates.sort_by_cached_key(|(identity, _)| identity[plan.key[0]].text().map(|text| (text.len(), text)));
        }
        for pairs in updates.chunks(ROWS_AT_ONCE) {
            let (keys, rows): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
            let (keys, rows) = (cells(plan, &keys, &plan.key)?, cells(plan, &rows, &plan.written)?);
            if plan.updates_by_insert() && rows.iter().all(|row| is_whole(plan, row)) {
                expect(self.count(plan, &keys).await?, rows.len())?;
                self.send(plan.updates(&rows)).await?;
            } else {
                let statements = keys.iter().zip(&rows).map(|(key, row)| plan.update(key, row)).collect();
                expect(self.send(statements).await?, rows.len())?;
            }
        }
        for rows in net.inserts().collect::<Vec<_>>().chunks(ROWS_AT_ONCE) {
            let rows = cells(plan, rows, &plan.written)?;
            rows.iter().all(|row| is_whole(plan, row)).then_some(()).ok_or(Miss::Unexpected)?;
            expect(self.send(plan.inserts(&rows)).await?, rows.len())?;
        }
        Ok(())
    }
}
