//! The work for one source.

use std::sync::Arc;

use millrace_model::{Result, report::SourceReport};
use millrace_queue::Queues;
use millrace_store::{Lease, Node, Save};

use crate::{
    checkpoints::STORE_RETRY, clear, connect, guards, load, peers, routes, slot, state::Capture, stream, topic,
};

pub(crate) async fn run(node: Node, queues: Arc<dyn Queues>, lease: Lease) -> Result<()> {
    let Some(capture) = Capture::new(node, lease).map(Arc::new) else { return Ok(()) };
    if capture.plan.ending {
        return clear::finish(&capture).await;
    }
    // Of the last worker's report, only this outlasts it.
    let fingerprint = capture.lease.report::<SourceReport>().await?.and_then(|last| last.schema_fingerprint);
    capture.note(|report| report.schema_fingerprint = fingerprint);
    capture.lease.save(Save::default().report(&capture.latest_report())).await?;
    let outcome = match capture.plan.settings.url.is_kafka() {
        true => topic::run(&capture, &*queues).await,
        false => capture_source(&capture, queues).await,
    };
    // A source that cannot be read must not hold up the removal of a subscription.
    let _ = clear::finish(&capture).await;
    outcome
}

async fn capture_source(capture: &Arc<Capture>, queues: Arc<dyn Queues>) -> Result<()> {
    let Capture { node, lease, plan, .. } = &**capture;
    let log_queue = plan.log_queue(&node.store.installation);
    let mut source = connect(&plan.settings, &node.secrets, &capture.objects(), lease.epoch).await?;
    source.end_earlier_sessions().await?;
    guards::lift(capture, &mut source, &node.plan()).await?;
    queues.create(&log_queue).await?;
    let start = slot::open(capture, &mut source, &*queues, &log_queue).await?;
    let incarnation = start.incarnation;
    let loads = load::serve(capture.clone(), queues.clone(), source.connector(), incarnation);
    let rides_out_the_store = queues.is_exclusive();
    let log = stream::run(capture.clone(), queues, log_queue, start, source.connector());
    let settling = peers::settling::run(capture, source.connector());
    let following = async {
        let fault = routes::follow(capture, source).await;
        // No successor could start meanwhile, and the log goes on without this.
        while rides_out_the_store && lease.is_superseded().await.is_err() {
            tokio::time::sleep(STORE_RETRY).await;
        }
        fault
    };
    tokio::select! {
        never = settling => match never {},
        fault = log => fault,
        fault = following => fault,
        never = loads => match never {},
    }
}
