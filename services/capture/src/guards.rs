//! Capture's part of switchovers: blocking the source's writes, and letting them in again.

use millrace_model::{
    Code, Id, Result, TableRef,
    switchover::{Guarding, Switchover},
    time,
};
use millrace_postgres::source::{Outcome, Source};
use millrace_store::Plan;

use crate::{publication::Wanted, state::Capture};

/// This capture's, each with what it is to do.
pub(crate) fn guards<'p>(plan: &'p Plan, capture: &'p Id) -> impl Iterator<Item = (&'p Switchover, Guarding)> {
    let is_own = move |own: &&Switchover| plan.stream(&own.stream).is_some_and(|stream| stream.capture == *capture);
    plan.switchovers.iter().filter(is_own).filter_map(|own| Some((own, own.guarding()?)))
}

/// It needs neither the slot nor the queue, whose failure may be why a switchover is undone.
pub(crate) async fn lift(capture: &Capture, source: &mut Source, plan: &Plan) -> Result<()> {
    for (Switchover { guard, .. }, _) in guards(plan, &capture.plan.id).filter(|(_, it)| *it == Guarding::Lift) {
        source.allow_writes(Some(guard)).await?;
        capture.report(|report| _ = report.guards.insert(guard.clone(), false)).await?;
    }
    Ok(())
}

/// Returns what this waits for, if anything.
pub(crate) async fn set(
    capture: &Capture,
    source: &mut Source,
    plan: &Plan,
    wanted: &Wanted,
) -> Result<Option<String>> {
    for (switchover, guarding) in guards(plan, &capture.plan.id).filter(|(_, it)| *it != Guarding::Lift) {
        let layout = source.layout(&wanted.subscriptions).await?;
        let unlogged = layout
            .findings
            .into_iter()
            .filter(|it| it.subscription == switchover.subscription && it.finding.code == Code::TableUnlogged);
        let own = wanted.subscriptions.iter().zip(layout.tables);
        let own = own.filter(|(wish, _)| wish.subscription == switchover.subscription);
        let (guard, tables): (_, Vec<TableRef>) =
            (&switchover.guard, own.flat_map(|(_, tables)| tables).chain(unlogged.filter_map(|it| it.table)).collect());
        let is_closed = capture.latest_report().guards.get(guard) == Some(&true);
        let outcome = match source.arm_guard(guard, &tables).await? {
            Outcome::Done if guarding != Guarding::Arm && !is_closed => {
                close(capture, source, guard, &tables, guarding).await?
            }
            outcome => outcome,
        };
        if let Outcome::Busy(awaited) = outcome {
            return Ok(Some(awaited));
        }
    }
    Ok(None)
}

/// No write is refused for a long transaction's sake: one that is open is waited for beforehand, and one that begins
/// at the last moment has the guard opened again.
async fn close(
    capture: &Capture,
    source: &mut Source,
    guard: &str,
    tables: &[TableRef],
    guarding: Guarding,
) -> Result<Outcome> {
    let may_open = guarding == Guarding::Close;
    if may_open && let busy @ Outcome::Busy(_) = source.await_writers(tables).await? {
        // An earlier worker may have died with it closed.
        return source.open_guard(guard).await.map(|()| busy);
    }
    let closed_at = time::now();
    let outcome = source.close_guard(guard, tables).await?;
    match outcome {
        Outcome::Done => {
            let note = |report: &mut millrace_model::report::SourceReport| {
                report.guards.insert(guard.to_owned(), true);
                report.blocked_at = Some(closed_at);
            };
            capture.report(note).await?
        }
        Outcome::Busy(_) if may_open => source.open_guard(guard).await?,
        Outcome::Busy(_) => {}
    }
    Ok(outcome)
}
