//! Runs a service's workers: one for each piece of work whose lease it can get.
//!
//! A worker is never asked to stop or to change its settings. It is dropped and started again,
//! which it must survive anyway, so that orders, faults and crashes all take one path.

use std::{
    collections::HashMap,
    convert::Infallible,
    panic::AssertUnwindSafe,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use millrace_model::{Fault, FaultCode, Id, Result, Severity};
use millrace_telemetry::count_fault;
use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::{MissedTickBehavior, sleep},
};

use crate::{
    Lease, Node, Plan, Scope, Service,
    lease::superseded,
    sharing::{Moves, choose},
};

const STANDBY: Duration = Duration::from_millis(200);
const SHORTEST_BACKOFF: Duration = Duration::from_millis(50);
const USUAL_BACKOFF: Duration = Duration::from_secs(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const LEASE_CHECK: Duration = Duration::from_secs(5);
const SHARE_EVERY: Duration = Duration::from_secs(3);
/// Another instance may have the secret or the route that this one lacks.
const OFFER_AFTER: Duration = Duration::from_secs(20);

#[derive(Clone, PartialEq)]
pub struct Work {
    pub id: Id,
    /// Starts each of its log lines.
    pub label: String,
    /// Its worker starts afresh when this changes.
    pub revision: u64,
    /// The name of its source or, for apply, of its destination.
    pub end: String,
}

impl Work {
    pub(crate) fn is_within(&self, service: Service, scope: &Scope) -> bool {
        if service == Service::Apply { scope.has_destination(&self.end) } else { scope.has_source(&self.end) }
    }
}

struct Running {
    work: Work,
    task: AbortHandle,
    /// The worker has long been failing with retryable faults.
    is_failing: watch::Receiver<bool>,
}

impl Running {
    async fn stop(self, tasks: &mut JoinSet<()>) {
        self.task.abort();
        while !self.task.is_finished() && tasks.join_next().await.is_some() {}
    }
}

/// Keeps `run` going for each piece of work that `list` finds in the plan. A worker that returns
/// `Ok` has finished its work.
pub async fn supervise<F>(
    node: Node,
    service: Service,
    list: impl Fn(&Plan) -> Vec<Work>,
    run: impl Fn(Lease) -> F + Clone + Send + Sync + 'static,
) -> Infallible
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let mut tasks = JoinSet::new();
    let mut moves = Moves::new();
    let mut running: HashMap<Id, Running> = HashMap::new();
    let mut sharing = tokio::time::interval(SHARE_EVERY);
    sharing.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let plan = node.plan();
        let wanted = list(&plan);
        for (_, unwanted) in running.extract_if(|_, worker| !wanted.contains(&worker.work)) {
            unwanted.stop(&mut tasks).await;
        }
        for work in wanted {
            running.entry(work.id.clone()).or_insert_with(|| {
                let (failing, is_failing) = watch::channel(false);
                let task = tasks.spawn(run_with_retries(node.clone(), service, work.clone(), run.clone(), failing));
                Running { work, task, is_failing }
            });
        }
        let others = tokio::select! {
            _ = node.plans.after(&plan) => continue,
            others = sharing.tick().then(|_| node.other_instances(service)) => others.unwrap_or_default(),
        };
        let movable =
            running.values().filter(|worker| plan.can_move(service, &worker.work.id) && !worker.task.is_finished());
        let movable: Vec<_> = movable.map(|worker| (&worker.work, *worker.is_failing.borrow())).collect();
        let chosen = choose(service, &node.name, &movable, &others, &moves).map(|(id, to)| (id.clone(), to.to_owned()));
        if let Some((id, to)) = chosen
            && let Some(moved) = running.remove(&id)
        {
            tracing::info!("{} moves to another instance", moved.work.label);
            moved.stop(&mut tasks).await;
            // If this fails, the work starts again here.
            if node.hand_over(service, &id, &to).await.is_ok() {
                moves.insert((id, to));
                sharing.reset_immediately();
            }
        }
    }
}

/// The backoff doubles at first, and later stays a small part of the outage.
fn next_backoff(last: Duration, outage: Duration) -> Duration {
    (2 * last).min((outage / 20).clamp(USUAL_BACKOFF, LONGEST_BACKOFF))
}

async fn run_with_retries<F>(
    node: Node,
    service: Service,
    work: Work,
    run: impl Fn(Lease) -> F,
    failing: watch::Sender<bool>,
) where
    F: Future<Output = Result<()>>,
{
    let mut logged = None;
    let mut backoff = SHORTEST_BACKOFF;
    let mut since = None;
    loop {
        // The node itself logs a store that cannot be reached.
        let Ok(Some(lease)) = Lease::acquire(&node, service, &work.id, work.revision).await else {
            since = None;
            sleep(STANDBY).await;
            continue;
        };
        let started = Instant::now();
        let fault = tokio::select! {
            outcome = AssertUnwindSafe(run(lease.clone())).catch_unwind() => match outcome {
                Ok(Ok(())) => return,
                Ok(Err(fault)) => fault,
                Err(_) => Fault::new(FaultCode::Bug, format!("{} met a bug, which the log describes", service.name()), "Please report it; resume tries again."),
            },
            () = until_superseded(&lease, &failing) => superseded(),
        };
        if started.elapsed() > 5 * USUAL_BACKOFF && !lease.is_faulted() {
            logged = None;
            backoff = SHORTEST_BACKOFF;
            since = None;
        }
        count_fault(service.name(), fault.code);
        if logged.as_ref() != Some(&fault) {
            log(&work, &fault);
        }
        let outage = since.get_or_insert_with(Instant::now).elapsed();
        let is_retryable = matches!(fault.severity, Severity::Transient | Severity::Setup);
        failing.send_replace(is_retryable && lease.is_faulted() && outage > OFFER_AFTER);
        let recorded = lease.set_fault(Some(&fault)).await.is_ok();
        match fault.severity {
            Severity::Blocked if recorded => until_superseded(&lease, &failing).await,
            Severity::Transient => sleep(backoff).await,
            _ => sleep(backoff.max(USUAL_BACKOFF)).await,
        }
        logged = Some(fault);
        backoff = next_backoff(backoff, outage);
    }
}

fn log(work: &Work, fault: &Fault) {
    match fault.severity {
        Severity::Transient => tracing::warn!("{} is retrying: {fault}", work.label),
        Severity::Setup | Severity::Blocked => tracing::error!("{} has stopped: {fault}", work.label),
        Severity::Lost => tracing::error!("{} is lost: {fault}", work.label),
    }
}

async fn until_superseded(lease: &Lease, failing: &watch::Sender<bool>) {
    loop {
        sleep(LEASE_CHECK).await;
        if lease.is_superseded().await == Ok(true) {
            return;
        }
        failing.send_modify(|failing| *failing &= lease.is_faulted());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_get_rarer_as_an_outage_lasts() {
        let mut pause = SHORTEST_BACKOFF;
        let mut outage = Duration::ZERO;
        let mut tries = Vec::new();
        while outage < Duration::from_secs(3600) {
            let next_pause = next_backoff(pause, outage);
            outage += pause;
            pause = next_pause;
            tries.push(outage.as_secs());
        }
        let within = |seconds| tries.iter().filter(|at| **at < seconds).count();
        assert_eq!((within(1), pause), (4, LONGEST_BACKOFF));
        assert!(within(40) >= 20 && within(3600) < 200, "{tries:?}");
    }
}
