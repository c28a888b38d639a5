//! The worker of one source.

use std::sync::Arc;

use millrace_connector::{Connectors, Subscriptions};
use millrace_model::{Fault, FaultCode, Result};
use millrace_queue::Queues;
use millrace_store::{Lease, Node};

use crate::{
    host::Capture,
    load,
    pump::{Pump, STORE_RETRY},
    removal, routes,
    subscriptions::subscriptions_of,
};

pub(crate) async fn run(node: Node, queues: Arc<dyn Queues>, connectors: Connectors, lease: Lease) -> Result<()> {
    let Some(capture) = Capture::new(node, connectors, Some(queues.clone()), lease) else { return Ok(()) };
    if capture.plan.ending {
        return removal::clear_source(&capture).await;
    }
    capture.start_report().await?;
    let outcome = capture_source(&capture, queues).await;
    // A source that cannot be read must not hold up the removal of a subscription.
    let _ = removal::clear_source(&capture).await;
    outcome
}

/// Tells the streams that the log cannot be opened after the checkpoint, and names the commands that go on from there.
async fn declare_gap(capture: &Capture, subscriptions: &Subscriptions, fault: Fault) -> Result<Fault> {
    capture.announce_loss(Some(&fault.cause)).await?;
    let loads: Vec<_> =
        subscriptions.requests.iter().map(|request| format!("`millrace load {}`", request.subscription)).collect();
    Ok(fault.with_remedy(format!(
        "Run {} to copy the tables anew, or end the subscriptions with millrace remove.",
        loads.join(" and ")
    )))
}

async fn capture_source(capture: &Arc<Capture>, queues: Arc<dyn Queues>) -> Result<()> {
    let source: Arc<dyn millrace_connector::Source> = capture.open_source().await?.into();
    let subscriptions = subscriptions_of(capture, &capture.node.plan());
    let (reader, checkpoint) = match source.open_log(capture.lease.checkpoint().await?, &subscriptions).await {
        Err(fault) if fault.code == FaultCode::SourceGap && fault.remedy.is_empty() => {
            return Err(declare_gap(capture, &subscriptions, fault).await?);
        }
        opened => opened?,
    };
    let pump = Pump {
        source: &capture.plan.source,
        epoch: capture.lease.epoch,
        queues: capture.queues().await?,
        queue: &capture.log_queue(),
        store: &**capture,
        queued: &capture.queued,
    };
    let routing = async {
        let outcome = routes::follow(capture, &*source).await;
        // No successor could start while the store is down, and the log goes on without this.
        while queues.is_exclusive() && capture.lease.is_superseded().await.is_err() {
            tokio::time::sleep(STORE_RETRY).await;
        }
        outcome
    };
    tokio::select! {
        Err(fault) = pump.run(reader, checkpoint) => Err(fault),
        outcome = routing => outcome,
        Err(fault) = removal::clear_at_once(capture) => Err(fault),
        never = load::serve(capture.clone(), queues.clone(), source.clone()) => match never {},
    }
}
