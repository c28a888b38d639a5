//! The only service that reads a source: its log into the log queue, and its rows into load queues.

mod checkpoints;
mod clear;
mod confirm;
mod continuity;
mod drift;
mod guards;
mod held;
mod inspect;
mod load;
mod peers;
mod publication;
mod routed;
mod routes;
mod slot;
mod stamp;
mod state;
mod stream;
mod topic;
mod worker;

use std::{convert::Infallible, sync::Arc};

use millrace_model::{Result, Secrets, definitions};
use millrace_postgres::{Endpoint, Server, source::Source};
use millrace_queue::Queues;
use millrace_store::{CapturePlan, Node, Plan, Service, Work, supervise};

pub use inspect::{inspect, other_database};
pub use topic::Relay;

pub async fn serve(node: Node, queues: Arc<dyn Queues>) -> Infallible {
    let (scope, worker_node, inquiries) =
        (node.scope.clone(), node.clone(), inspect::answer_inquiries(node.clone(), queues.clone()));
    let list = move |plan: &Plan| -> Vec<Work> {
        plan.captures.iter().filter(|capture| scope.has_source(&capture.source)).map(work).collect()
    };
    let run = move |lease| worker::run(worker_node.clone(), queues.clone(), lease);
    tokio::select! {
        never = inquiries => never,
        never = held::watch(node.clone()) => never,
        never = node.keep_memory(|plan| stream::SOURCE_BYTES * list(plan).len()) => never,
        never = supervise(node.clone(), Service::Capture, &list, run) => never,
    }
}

/// Does only capture's part of removals.
pub async fn serve_removals(node: Node) -> Infallible {
    let list = |plan: &Plan| {
        plan.captures.iter().filter(|capture| !publication::pending(plan, &capture.id).is_empty()).map(work).collect()
    };
    let worker_node = node.clone();
    supervise(node, Service::Capture, list, move |lease| clear::run(worker_node.clone(), lease)).await
}

fn work(capture: &CapturePlan) -> Work {
    Work {
        id: capture.id.clone(),
        label: format!("source {}", capture.source),
        revision: capture.revision,
        end: capture.source.clone(),
    }
}

async fn connect(
    settings: &definitions::Source,
    secrets: &Arc<dyn Secrets>,
    objects: &str,
    epoch: u64,
) -> Result<Source> {
    let server = Server::reach(&Endpoint::new(&settings.url, secrets)?).await?;
    Source::connect(&server, objects, epoch).await
}
