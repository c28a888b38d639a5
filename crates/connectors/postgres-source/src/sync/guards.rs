//! Capture's part of switchovers: blocking the source's writes, and letting them in again.

use millrace_connector::{SourceContext, Subscriptions, WriteGuard};
use millrace_model::{Code, Result, TableRef, switchover::Guarding, time};

use crate::{
    guard::{allow_writes, arm_guard, await_writers, close_guard, open_guard},
    layout::read_layout,
    publication::Outcome,
    session::SourceSession,
};

/// Lifting a guard needs neither the slot nor the queue, whose failure may be why a switchover is undone.
pub(crate) async fn lift_guards(
    context: &SourceContext,
    session: &mut SourceSession,
    subscriptions: &Subscriptions,
) -> Result<()> {
    for WriteGuard { name: guard, .. } in subscriptions.guards.iter().filter(|guard| guard.guarding == Guarding::Lift) {
        allow_writes(session, Some(guard)).await?;
        context.host.update(|report| _ = report.guards.insert(guard.clone(), false)).await?;
    }
    Ok(())
}

/// Returns what this waits for, if anything.
pub(crate) async fn set_guards(
    context: &SourceContext,
    session: &mut SourceSession,
    subscriptions: &Subscriptions,
) -> Result<Option<String>> {
    for switchover in subscriptions.guards.iter().filter(|guard| guard.guarding != Guarding::Lift) {
        let guarding = switchover.guarding;
        let layout = read_layout(session, &subscriptions.requests).await?;
        let unlogged = layout
            .findings
            .into_iter()
            .filter(|found| found.subscription == switchover.subscription && found.finding.code == Code::TableUnlogged);
        let subscribed = subscriptions.requests.iter().zip(layout.tables);
        let subscribed = subscribed.filter(|(request, _)| request.subscription == switchover.subscription);
        let guard = &switchover.name;
        let tables: Vec<TableRef> =
            subscribed.flat_map(|(_, tables)| tables).chain(unlogged.filter_map(|found| found.table)).collect();
        let is_closed = context.host.report().guards.get(guard) == Some(&true);
        let outcome = match arm_guard(session, guard, &tables).await? {
            Outcome::Done if guarding != Guarding::Arm && !is_closed => {
                close(context, session, guard, &tables, guarding).await?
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
    context: &SourceContext,
    session: &mut SourceSession,
    guard: &str,
    tables: &[TableRef],
    guarding: Guarding,
) -> Result<Outcome> {
    let may_open = guarding == Guarding::Close;
    if may_open && let busy @ Outcome::Busy(_) = await_writers(session, tables).await? {
        // An earlier worker may have died with the guard closed.
        return open_guard(session, guard).await.map(|()| busy);
    }
    let closed_at = time::now();
    let outcome = close_guard(session, guard, tables).await?;
    match outcome {
        Outcome::Done => {
            let note = |report: &mut millrace_model::report::SourceReport| {
                report.guards.insert(guard.to_owned(), true);
                report.blocked_at = Some(closed_at);
            };
            context.host.update(note).await?
        }
        Outcome::Busy(_) if may_open => open_guard(session, guard).await?,
        Outcome::Busy(_) => {}
    }
    Ok(outcome)
}
