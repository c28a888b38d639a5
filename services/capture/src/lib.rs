//! The only service that reads a source: its log into the log queue, and its rows into load queues.
//!
//! For each source, a worker runs three things side by side: the `pump` of its log, the `routes` loop that keeps its
//! tables in step with the subscriptions, and the server of its streams' `load`s.

mod host;
mod inspect;
mod load;
mod pump;
mod queue_tail;
mod removal;
mod retention;
mod routes;
mod subscriptions;
mod worker;

use std::{convert::Infallible, sync::Arc};

pub use inspect::{inspect, is_another_source};
use millrace_connector::Connectors;
use millrace_queue::Queues;
use millrace_store::{CapturePlan, Node, Plan, Service, Work, supervise};
pub use pump::{CheckpointStore, Pump};

/// The frames that wait for the queue, the ones being made and sent, what has been read, and the chunks of loads.
const SOURCE_BYTES: usize = 12 << 20;

pub async fn serve(node: Node, queues: Arc<dyn Queues>, connectors: Connectors) -> Infallible {
    let list = |plan: &Plan| -> Vec<Work> {
        plan.captures.iter().filter(|capture| node.scope.has_source(&capture.source)).map(work).collect()
    };
    let run = {
        let node = node.clone();
        let queues = queues.clone();
        let connectors = connectors.clone();
        move |lease| worker::run(node.clone(), queues.clone(), connectors.clone(), lease)
    };
    tokio::select! {
        never = inspect::answer_preflights(node.clone(), queues.clone(), connectors.clone()) => never,
        never = retention::watch(&node, &connectors) => never,
        never = node.keep_memory(|plan| SOURCE_BYTES * list(plan).len()) => never,
        never = supervise(node.clone(), Service::Capture, &list, run) => never,
    }
}

/// Does only capture's part of removals.
pub async fn serve_removals(node: Node, connectors: Connectors) -> Infallible {
    let list = |plan: &Plan| {
        plan.captures
            .iter()
            .filter(|capture| !removal::ending_streams(plan, &capture.id).is_empty())
            .map(work)
            .collect()
    };
    supervise(node.clone(), Service::Capture, list, move |lease| removal::run(node.clone(), connectors.clone(), lease))
        .await
}

fn work(capture: &CapturePlan) -> Work {
    Work {
        id: capture.id.clone(),
        label: format!("source {}", capture.source),
        revision: capture.revision,
        end: capture.source.clone(),
    }
}
