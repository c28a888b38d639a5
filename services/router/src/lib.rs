//! Assigns each transaction of a source to its streams, and numbers it in each.

mod audit;
mod checkpoints;
mod clear;
mod joins;
mod output;
mod pump;
mod routing;
mod row_rules;
mod slicing;
mod worker;

use std::{
    convert::Infallible,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use millrace_model::{Secret, rule::Consolidate};
use millrace_queue::Queues;
use millrace_rules::Consolidator;
use millrace_store::{CapturePlan, Node, Plan, Service, StreamPlan, Work, supervise};
pub use output::Recipient;
pub use routing::{RouterCheckpoint, Routing};

pub async fn serve(node: Node, queues: Arc<dyn Queues>) -> Infallible {
    let scope = node.scope.clone();
    let worker_node = node.clone();
    let list = move |plan: &Plan| -> Vec<Work> {
        plan.captures
            .iter()
            .filter(|capture| scope.has_source(&capture.source))
            .map(|capture| work(plan, capture))
            .collect()
    };
    let each = pump::ROUND_BYTES + queues.bytes_per_reader();
    let of_stream = |stream: &StreamPlan| {
        // A round is shared out among slices.
        let frames = if stream.row_rules.slices() { worker::STREAM_BYTES / 32 } else { worker::STREAM_BYTES };
        frames + if stream.row_rules.consolidate == Consolidate::Off { 0 } else { Consolidator::MOST_BYTES }
    };
    let needed = |plan: &Plan| {
        let joins = |work: &Work| {
            if plan.streams_of(&work.id).any(|stream| stream.row_rules.joins()) { joins::BYTES } else { 0 }
        };
        list(plan).iter().map(|work| each + joins(work) + plan.streams_of(&work.id).map(of_stream).sum::<usize>()).sum()
    };
    let run = move |lease| worker::run(worker_node.clone(), queues.clone(), lease);
    tokio::select! {
        never = node.keep_memory(needed) => never,
        never = supervise(node.clone(), Service::Router, &list, run) => never,
    }
}

/// Does only the router's part of removals. Without `queues`, those are left as they are.
pub async fn serve_removals(node: Node, queues: Option<Arc<dyn Queues>>) -> Infallible {
    let list = |plan: &Plan| {
        let cleared = plan.captures.iter().filter(|capture| clear::cleared(plan, &capture.id).next().is_some());
        cleared.map(|capture| work(plan, capture)).collect()
    };
    let worker_node = node.clone();
    supervise(node, Service::Router, list, move |lease| {
        let node = worker_node.clone();
        let queues = queues.clone();
        async move { clear::finish(&node.store, queues.as_deref(), &node.plan(), &lease.work).await }
    })
    .await
}

/// The router starts afresh whenever a stream comes, ends, or is ready to be forgotten.
fn work(plan: &Plan, capture: &CapturePlan) -> Work {
    let mut hasher = DefaultHasher::new();
    capture.revision.hash(&mut hasher);
    for stream in plan.streams_of(&capture.id) {
        (&stream.id, stream.ending, stream.source_cleared && stream.target_cleared).hash(&mut hasher);
        stream.settings.max_backlog.0.0.hash(&mut hasher);
        stream.row_rules.mask_key.as_ref().map(Secret::as_written).hash(&mut hasher);
    }
    Work {
        id: capture.id.clone(),
        label: format!("the router of source {}", capture.source),
        revision: hasher.finish() >> 1,
        end: capture.source.clone(),
    }
}
