//! Delivers each stream to its destination, exactly once and in order.

mod audit;
mod delivery;
mod exchange;
mod inspect;
mod mailbox;
mod null;
mod progress;
mod reporter;
mod sinks;
mod verified;
mod worker;

pub use inspect::preflight;

use std::{convert::Infallible, sync::Arc};

use millrace_queue::Queues;
use millrace_store::{Node, Plan, Service, StreamPlan, Work, supervise};

pub async fn serve(node: Node, queues: Arc<dyn Queues>) -> Infallible {
    let (scope, worker_node) = (node.scope.clone(), node.clone());
    let list = move |plan: &Plan| -> Vec<Work> {
        let own =
            plan.streams.iter().filter(|stream| !stream.target_cleared && scope.has_destination(stream.far_end()));
        own.map(work).collect()
    };
    let each = delivery::STREAM_BYTES + queues.bytes_per_reader();
    let needed = |stream: &StreamPlan| match (stream.orders.paused, stream.settings.url.is_kafka()) {
        (true, _) => 0,
        // Sites come by the hundred, and share what their source sends.
        _ if stream.settings.url.is_mailbox() => each / 32,
        (false, true) => each + millrace_publish::STREAM_BYTES,
        (false, false) => each,
    };
    let inquiries = inspect::answer_inquiries(node.clone(), queues.clone());
    let run = move |lease| worker::run(worker_node.clone(), queues.clone(), lease);
    tokio::select! {
        never = inquiries => never,
        never = node.keep_memory(|plan| list(plan).iter().filter_map(|work| plan.stream(&work.id)).map(needed).sum()) => never,
        never = supervise(node.clone(), Service::Apply, &list, run) => never,
    }
}

/// Does only apply's part of removals.
pub async fn serve_removals(node: Node) -> Infallible {
    let list =
        |plan: &Plan| plan.streams.iter().filter(|stream| stream.ending && !stream.target_cleared).map(work).collect();
    let worker_node = node.clone();
    supervise(node, Service::Apply, list, move |lease| worker::clear(worker_node.clone(), lease)).await
}

fn work(stream: &StreamPlan) -> Work {
    Work { id: stream.id.clone(), label: stream.name(), revision: stream.revision, end: stream.far_end().into() }
}
