//! The exact path: change by change, in source order. It finds the change to blame.

use millrace_connector::{WriteError, is_expected, settle, treatment};
use millrace_model::{Change, Conflict, ConflictKind, Fault, FaultCode, Op, settings::OnConflict};

use super::plan::{Cells, Finder, Unfit, WritePlan};
use crate::{Cell, DbError, Problem, Sql, SqlSink};

/// One change, in the destination's values.
pub(crate) struct Row<'r, 'a> {
    pub op: Op,
    /// For an insert, the new values.
    pub identity: &'r Cells<'a>,
    pub new: &'r Cells<'a>,
}

pub(crate) enum Failure {
    Refused(DbError),
    /// This column's collation takes the new value for another row's.
    Folded(usize),
}

impl From<DbError> for Failure {
    fn from(error: DbError) -> Self {
        Failure::Refused(error)
    }
}

impl Row<'_, '_> {
    fn is_whole(&self, plan: &WritePlan) -> bool {
        plan.written.iter().all(|at| self.new[*at].is_some())
    }

    /// The unique keys in which the row has a new value that another row could have.
    fn unique_keys<'p>(&self, plan: &'p WritePlan) -> Vec<&'p Vec<usize>> {
        let has_value = |at: &usize| self.new[*at].as_ref().is_some_and(|cell| *cell != Cell::Null);
        plan.unique_keys.iter().filter(|key| key.iter().all(has_value)).collect()
    }

    /// The statement that begins with `start`, for the rows that hold this row's new value of `key`.
    fn in_the_way(&self, plan: &WritePlan, start: &str, key: &[usize], but_itself: bool) -> Sql {
        let mut sql = Sql::from(format!("{start} FROM {} WHERE ", plan.quoted));
        plan.push_match(&mut sql, key, self.new, false);
        if but_itself {
            plan.push_match(sql.push(" AND NOT "), &plan.key, self.identity, true);
        }
        sql
    }
}

impl Failure {
    pub(crate) fn fault(self, plan: &WritePlan, op: &str, key: &str) -> Fault {
        match self {
            Failure::Refused(error) => {
                error.rejection(&format!("{op} the row of {} with key ({key})", plan.schema.name))
            }
            Failure::Folded(at) => Fault::new(
                FaultCode::ValueUnfit,
                format!(
                    "the column {} of {} is {} at the destination, and its collation takes the value in the row of {} with key ({key}) for that of another row",
                    plan.column(at).column.name,
                    plan.table.name,
                    plan.column(at).column.declared,
                    plan.schema.name
                ),
                "Give that column a binary collation that does not pad.",
            ),
        }
    }
}

/// Returns the conflict that was resolved, if any.
pub(super) async fn write_exact(
    sink: &mut SqlSink,
    plan: &WritePlan,
    change: &Change<'_>,
    on_conflict: OnConflict,
) -> Result<Option<Conflict>, Box<WriteError>> {
    let unfit = |unfit: Unfit| plan.refuse(change, unfit);
    let new = plan.cells(change.new_values(), &plan.written).map_err(unfit)?;
    let identity = match plan.cells(change.identity().values(), &plan.key) {
        Ok(identity) => Some(identity),
        // The destination cannot have such a row, so it must have been skipped.
        Err(_) if change.op != Op::Insert => None,
        Err(unfit_value) => return Err(unfit(unfit_value).into()),
    };
    let how = treatment(change, on_conflict);
    let outcome = match &identity {
        Some(identity) => write_row(sink, plan, Row { op: change.op, identity, new: &new }, how).await,
        None if change.op == Op::Update
            && how == OnConflict::Force
            && plan.written.iter().all(|at| new[*at].is_some()) =>
        {
            let row = Row { op: Op::Insert, identity: &new, new: &new };
            write_row(sink, plan, row, how).await.map(|_| Some(ConflictKind::RowMissing))
        }
        None => Ok(Some(ConflictKind::RowMissing)),
    };
    match outcome {
        Ok(Some(kind)) if !is_expected(change, kind) => {
            settle(change, plan.conflict(change, kind), on_conflict, &sink.stream.name).map(Some)
        }
        Ok(_) => Ok(None),
        Err(Failure::Refused(error)) if error.problem == Problem::TooLong => {
            let size = |at: &usize| {
                identity.iter().chain([&new]).filter_map(|row| row.get(*at)?.as_ref()).map(Cell::size).max()
            };
            let column = plan.written.iter().copied().max_by_key(size).unwrap_or_default();
            let fault = unfit(Unfit { column, why: format!("is too long: {}", error.message) });
            Err(Fault { remedy: "Raise that limit, or leave the column out by a rule.".into(), ..fault }.into())
        }
        Err(failure) => {
            let key = plan.conflict(change, ConflictKind::RowExists).key_text();
            Err(failure.fault(plan, change.op.name(), &key).into())
        }
    }
}

/// Writes the row, and under `force` makes room for it. Returns the conflict that it met.
pub(crate) async fn write_row(
    sink: &mut SqlSink,
    plan: &WritePlan,
    row: Row<'_, '_>,
    how: OnConflict,
) -> Result<Option<ConflictKind>, Failure> {
    let cascades = plan.table.cascaded && sink.session.has_foreign_keys;
    let written = match row.op {
        Op::Insert => sink.session.driver.execute(plan.inserts(std::slice::from_ref(row.new))).await.map(|_| 1),
        Op::Update => match sink.session.execute(plan.update(row.identity, row.new)).await {
            // The destination's own cascade may have moved the row already.
            Ok(0) if cascades && plan.key.iter().all(|at| row.new[*at].is_some()) => {
                sink.session.execute(plan.update(row.new, row.new)).await
            }
            written => written,
        },
        Op::Delete | Op::Truncate => {
            let found = sink.session.execute(plan.delete(row.identity)).await?;
            return Ok((found == 0 && !cascades).then_some(ConflictKind::RowMissing));
        }
    };
    let kind = match written {
        Ok(0) => ConflictKind::RowMissing,
        Ok(_) => return Ok(None),
        // The duplicate may also be a trigger's, or that of an index on a part of a value.
        Err(error) if error.problem == Problem::Duplicate && meets_row(sink, plan, &row).await? => {
            ConflictKind::RowExists
        }
        Err(error) => return Err(error.into()),
    };
    let is_forced = how == OnConflict::Force && (kind == ConflictKind::RowExists || row.is_whole(plan));
    if is_forced && kind == ConflictKind::RowMissing {
        meets_row(sink, plan, &row).await?;
    }
    if is_forced {
        let may_be_there = row.op == Op::Update || plan.finder == Finder::Unique;
        let clearing =
            row.unique_keys(plan).into_iter().map(|key| row.in_the_way(plan, "DELETE", key, may_be_there)).collect();
        sink.session.driver.execute(clearing).await?;
        if !(may_be_there && sink.session.execute(plan.update(row.identity, row.new)).await? > 0) {
            sink.session.driver.execute(plan.inserts(std::slice::from_ref(row.new))).await?;
        }
    }
    Ok(Some(kind))
}

/// Whether another row has one of this row's unique values.
/// Two values that the source tells apart are no conflict to resolve.
async fn meets_row(sink: &mut SqlSink, plan: &WritePlan, row: &Row<'_, '_>) -> Result<bool, Failure> {
    let mut is_met = false;
    for key in row.unique_keys(plan) {
        for found in sink.session.rows(row.in_the_way(plan, &plan.select(key), key, row.op == Op::Update)).await? {
            let found = plan.read(key, found);
            if let Some(at) = key.iter().find(|at| found[**at] != row.new[**at]) {
                return Err(Failure::Folded(*at));
            }
            is_met = true;
        }
    }
    Ok(is_met)
}
