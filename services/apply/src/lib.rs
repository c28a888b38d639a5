//! Delivers each stream to its destination, exactly once and in order.
//!
//! `delivery` is a stream's loop. It gives each input to one component: transactions to the `applier`, a load's entries
//! to the `loader`, comparisons to the `verifier`, and consumers' requests to `consumers`. All of them write through
//! the `committer`.

mod applier;
mod committer;
mod consumers;
mod delivery;
mod inspect;
mod loader;
mod modes;
mod null;
mod report;
mod store;
mod verifier;
mod worker;

use std::{convert::Infallible, sync::Arc};

pub use delivery::{Stream, deliver};
pub use inspect::preflight;
use millrace_connector::Connectors;
use millrace_queue::Queues;
use millrace_store::{Node, Plan, Service, StreamPlan, Work, supervise};
pub use null::Null;
pub use store::{Record, StreamStore};

/// A frame that is being read, and a connection's buffers.
const STREAM_BYTES: usize = 2 << 20;

pub async fn serve(node: Node, queues: Arc<dyn Queues>, connectors: Connectors) -> Infallible {
    let list = |plan: &Plan| -> Vec<Work> {
        let streams = plan.streams.iter();
        streams
            .filter(|stream| !stream.target_cleared && node.scope.has_destination(stream.far_end()))
            .map(work)
            .collect()
    };
    let usual = STREAM_BYTES + queues.bytes_per_reader();
    let memory = |stream: &StreamPlan| match connectors.sink(&stream.settings.url) {
        _ if stream.orders.paused => 0,
        Ok(connector) => connector.memory(usual),
        Err(_) => usual,
    };
    let needed = |plan: &Plan| list(plan).iter().filter_map(|work| plan.stream(&work.id)).map(memory).sum();
    let run = {
        let node = node.clone();
        let queues = queues.clone();
        let connectors = connectors.clone();
        move |lease| worker::run(node.clone(), queues.clone(), connectors.clone(), lease)
    };
    tokio::select! {
        never = inspect::answer_questions(node.clone(), queues.clone(), connectors.clone()) => never,
        never = node.keep_memory(needed) => never,
        never = supervise(node.clone(), Service::Apply, &list, run) => never,
    }
}

/// Does only apply's part of removals.
pub async fn serve_removals(node: Node, connectors: Connectors) -> Infallible {
    let list =
        |plan: &Plan| plan.streams.iter().filter(|stream| stream.ending && !stream.target_cleared).map(work).collect();
    supervise(node.clone(), Service::Apply, list, move |lease| worker::release(node.clone(), connectors.clone(), lease))
        .await
}

fn work(stream: &StreamPlan) -> Work {
    Work { id: stream.id.clone(), label: stream.name(), revision: stream.revision, end: stream.far_end().into() }
}
