//! Finding the floor: the stamp up to which no member needs its versions and tombstones any more.
//!
//! Each member promises to stamp no more writes before a moment, and the least of those becomes the floor after
//! two barriers. After the first, every member has those writes. After the second, every member also has all that
//! others wrote without knowing of them.

use std::time::Duration;

use millrace_connector::SourceContext;
use millrace_model::{Id, Result, peer::Membership, report::SourceReport};
use millrace_postgres_source::{SessionPool, SourceSession};
use millrace_store::{Node, Overview, Plan, Store};

use super::{
    barrier::Barrier,
    promise::{Promise, has_kept, is_unsettled, prune, raise_floor},
};

const EVERY: Duration = Duration::from_secs(3);

fn membership(capture: &Id, plan: &Plan) -> Option<Membership> {
    plan.streams_of(capture).filter(|stream| !stream.ending).find_map(|stream| stream.row_rules.membership.clone())
}

/// The source's report for each stream of the group. `None` where capture has not reported yet.
fn reports<'o>(overview: &'o Overview, group: &'o Id) -> impl Iterator<Item = Option<&'o SourceReport>> {
    overview
        .plan
        .streams_in(group)
        .map(|(stream, ..)| overview.capture.get(&stream.capture).map(|worker| &worker.report))
}

fn is_any_unsettled(overview: &Overview, group: &Id) -> bool {
    reports(overview, group).flatten().any(|report| report.is_unsettled)
}

async fn promise_and_prune(
    store: &Store,
    context: &SourceContext,
    session: &mut SourceSession,
    group: &Id,
    promise: &mut Option<Promise>,
) -> Result<()> {
    prune(session).await?;
    let is_own_unsettled = is_unsettled(session).await?;
    context.host.update(|report| report.is_unsettled = is_own_unsettled).await?;
    if promise.is_none() && is_any_unsettled(&store.overview().await?, group) {
        *promise = Some(super::promise::promise(session).await?);
    }
    if let Some(kept) = *promise
        && has_kept(session, kept).await?
    {
        *promise = None;
        context.host.update(|report| report.promised = kept.stamp).await?;
    }
    Ok(())
}

async fn advance_floor(store: &Store, sessions: &SessionPool, group: &Id) -> Result<()> {
    let overview = store.overview().await?;
    let floor = reports(&overview, group).map(|report| report.map_or(0, |report| report.promised)).min().unwrap_or(0);
    if floor == 0 || !is_any_unsettled(&overview, group) {
        return Ok(());
    }
    let ids = |plan: &Plan| plan.streams_in(group).map(|(stream, ..)| stream.id.clone()).collect::<Vec<_>>();
    for _ in 0..2 {
        Barrier::raise(store, overview.plan.streams_in(group).map(|(stream, ..)| stream).collect())
            .await?
            .pass()
            .await?;
    }
    if ids(&store.plan().await?) == ids(&overview.plan) {
        let mut session = sessions.take().await?;
        raise_floor(&mut session, floor).await?;
        sessions.put_back(session);
    }
    Ok(())
}

/// Runs the pruning loops. Only the size of a table depends on them, so a failed attempt is simply retried.
pub(crate) async fn run(node: Node, context: SourceContext, sessions: SessionPool) {
    let next_turn = async || {
        tokio::time::sleep(EVERY).await;
        let plan = node.plans.until(|plan| membership(&context.capture, plan).is_some()).await;
        membership(&context.capture, &plan).expect("it has been waited for")
    };
    let note =
        |outcome: Result<()>| outcome.unwrap_or_else(|fault| tracing::debug!("source {}: {fault}", context.name));
    let as_member = async {
        let mut kept = None;
        let mut promise = None;
        loop {
            let group = next_turn().await.group;
            let step = async {
                let mut session = if let Some(session) = kept.take() { session } else { sessions.take().await? };
                promise_and_prune(&node.store, &context, &mut session, &group, &mut promise)
                    .await
                    .map(|()| kept = Some(session))
            };
            note(step.await);
        }
    };
    let as_leader = async {
        loop {
            if let Membership { leads: true, group, .. } = next_turn().await {
                note(advance_floor(&node.store, &sessions, &group).await);
            }
        }
    };
    tokio::join!(as_member, as_leader);
}
