//! Serves apply's requests for rows and for comparisons, stream by stream. A load's faults stop no other stream.

mod attempt;
mod comparison;
mod filling;
mod in_log;
mod reading;
mod rules;
mod window;

use std::{collections::HashMap, convert::Infallible, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use millrace_connector::{Loads, SnapshotSource};
use millrace_model::{Fault, FaultCode, Id, Result};
use millrace_queue::Queues;
use millrace_store::{Plan, StreamPlan};
use tokio::{
    sync::{Mutex, Semaphore},
    task::{AbortHandle, JoinSet},
};

use crate::host::Capture;

/// How many loads read one source at a time.
const AT_ONCE: usize = 2;
const RETRY: Duration = Duration::from_secs(2);

struct SnapshotServer {
    capture: Arc<Capture>,
    queues: Arc<dyn Queues>,
    source: Arc<dyn millrace_connector::Source>,
    turns: Semaphore,
    /// Join states are filled one at a time.
    filling: Mutex<()>,
    pacer: reading::Pacer,
}

pub(crate) fn wants_rows(stream: &StreamPlan) -> bool {
    stream.load_request > stream.load_served && !stream.orders.paused && !stream.ending
}

pub(crate) async fn serve(
    capture: Arc<Capture>,
    queues: Arc<dyn Queues>,
    source: Arc<dyn millrace_connector::Source>,
) -> Infallible {
    if let Loads::InLog(requester) = source.loads() {
        return in_log::serve(&capture, requester).await;
    }
    let server = Arc::new(SnapshotServer {
        pacer: reading::Pacer::new(capture.plan.settings.load_rate),
        capture,
        queues,
        source,
        turns: Semaphore::new(AT_ONCE),
        filling: Mutex::new(()),
    });
    let Capture { node, plan: capture_plan, .. } = &*server.capture;
    let mut tasks = JoinSet::new();
    let mut running: HashMap<Id, AbortHandle> = HashMap::new();
    let mut rounds: HashMap<u64, AbortHandle> = HashMap::new();
    let mut plan = node.plan();
    loop {
        let current = |id: &Id| plan.stream(id).is_some_and(|stream| !stream.ending && !stream.orders.paused);
        for (_, task) in running.extract_if(|id, _| !current(id)) {
            task.abort();
        }
        while tasks.try_join_next().is_some() {}
        for stream in plan.streams_of(&capture_plan.id).filter(|stream| wants_rows(stream)) {
            running
                .entry(stream.id.clone())
                .or_insert_with(|| tasks.spawn(server.clone().serve_stream(stream.id.clone())));
        }
        let asked: Vec<_> = plan.exchanges.iter().filter(|(id, _)| current(id)).collect();
        for (_, task) in rounds.extract_if(|round, _| asked.iter().all(|(_, asked_round)| asked_round != round)) {
            task.abort();
        }
        for (id, round) in asked {
            if let Some(stream) = plan.stream(id).filter(|stream| stream.capture == capture_plan.id) {
                rounds.entry(*round).or_insert_with(|| tasks.spawn(server.clone().serve_round(stream.clone(), *round)));
            }
        }
        plan = node.plans.after(&plan).await;
    }
}

/// Nobody awaits a load's task, so its stream would otherwise wait for ever.
async fn without_panic(work: impl Future<Output = Result<()>>) -> Result<()> {
    let bug = |_| {
        Err(Fault::new(
            FaultCode::LoadBug,
            "capture met a bug, which the log describes",
            "Please report it; it is tried again meanwhile.",
        ))
    };
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(bug)
}

/// `revoked` is that of the snapshot which the work reads.
async fn unless_revoked<T>(revoked: impl Future<Output = Fault>, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        fault = revoked => Err(fault),
        outcome = work => outcome,
    }
}

impl SnapshotServer {
    fn source(&self) -> Result<&dyn SnapshotSource> {
        match self.source.loads() {
            Loads::Snapshots(source) => Ok(source),
            Loads::InLog(_) => Err(FaultCode::Unsupported.fault("the source takes no snapshots")),
        }
    }

    async fn serve_round(self: Arc<Self>, stream: StreamPlan, round: u64) {
        while let Err(fault) = without_panic(comparison::compare(&self, &stream, round)).await {
            tracing::warn!("the comparison of {} cannot go on for now: {fault}", stream.name());
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn serve_stream(self: Arc<Self>, id: Id) {
        let node = &self.capture.node;
        let mut logged: Option<Fault> = None;
        loop {
            let plan = node.plans.until(|plan| plan.stream(&id).is_some_and(wants_rows)).await;
            let Some(stream) = plan.stream(&id) else { continue };
            let changed = |plan: &Plan| {
                plan.stream(&id).is_none_or(|now| {
                    (now.revision, now.load_request, now.load_served)
                        != (stream.revision, stream.load_request, stream.load_served)
                })
            };
            // The attempt may be reading a table that has just been left out.
            let reselected = |plan: &Plan| {
                plan.stream(&id)
                    .is_none_or(|now| (&now.selection, &now.row_rules) != (&stream.selection, &stream.row_rules))
            };
            let fault = tokio::select! {
                outcome = without_panic(attempt::attempt(&self, stream)) => outcome.err(),
                _ = node.plans.until(reselected) => continue,
            };
            if let Some(fault) = &fault {
                if logged.as_ref() != Some(fault) {
                    tracing::warn!("the load of {} cannot go on for now: {fault}", stream.name());
                }
                // If the store fails too, the next attempt reports again.
                let _ = node.store.set_load_fault(&id, Some(fault)).await;
            }
            logged = fault;
            let _ = tokio::time::timeout(RETRY, node.plans.until(changed)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn a_panic_becomes_a_fault_that_stops_the_stream() {
        let fault = super::without_panic(async { panic!("a bug") }).await.unwrap_err();
        assert!(millrace_api::State::from(fault.severity).needs_operator());
    }
}
