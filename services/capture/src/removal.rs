//! Capture's part of a removal: taking off the source what is no longer needed there.

use std::{convert::Infallible, sync::Arc, time::Duration};

use millrace_connector::{Connectors, LogCheckpoint, Removal, Teardown};
use millrace_model::{Id, Result};
use millrace_store::{Lease, Node, Plan};

use crate::{host::Capture, subscriptions::subscriptions_of};

pub(crate) const LOCK_RETRY: Duration = Duration::from_secs(1);

/// The ending streams for which the source has not been cleared yet.
pub(crate) fn ending_streams(plan: &Plan, capture: &Id) -> Vec<Id> {
    plan.streams_of(capture)
        .filter(|stream| stream.ending && !stream.source_cleared)
        .map(|stream| stream.id.clone())
        .collect()
}

pub(crate) async fn run(node: Node, connectors: Connectors, lease: Lease) -> Result<()> {
    match Capture::new(node, connectors, None, lease) {
        Some(capture) => clear_source(&capture).await,
        None => Ok(()),
    }
}

/// For a source that has nothing of Millrace's, no removal waits for its log to be read.
pub(crate) async fn clear_at_once(capture: &Capture) -> Result<Infallible> {
    let has_objects = capture.connector()?.capabilities().has_objects;
    let id = &capture.plan.id;
    loop {
        let plan = capture.node.plans.until(|plan| !has_objects && !ending_streams(plan, id).is_empty()).await;
        capture.node.store.mark_source_cleared(&ending_streams(&plan, id)).await?;
        capture.node.plans.after(&plan).await;
    }
}

/// Clears the source for all ending streams, without reading its log.
pub(crate) async fn clear_source(capture: &Arc<Capture>) -> Result<()> {
    let store = &capture.node.store;
    let plan = capture.node.plan();
    let streams = ending_streams(&plan, &capture.plan.id);
    if streams.is_empty() {
        return Ok(());
    }
    // Without a checkpoint nothing was ever created, and the URL may never have worked.
    if !capture.connector()?.capabilities().has_objects || capture.lease.checkpoint::<LogCheckpoint>().await?.is_none()
    {
        return store.mark_source_cleared(&streams).await;
    }
    let subscriptions = subscriptions_of(capture, &plan);
    let removal = if capture.plan.ending {
        // After a switchover, the way back may be wanted.
        let may_return =
            plan.switchovers.iter().any(|switchover| streams.contains(&switchover.stream) && switchover.has_retired());
        Removal::All { may_return }
    } else if plan.capture(&capture.plan.id).is_some_and(|current| !current.ending) {
        Removal::Unused(&subscriptions)
    } else {
        // The next worker takes everything off.
        return Ok(());
    };
    let source = capture.open_source().await?;
    let notes = loop {
        match source.teardown(removal).await? {
            Teardown::Done(notes) => break notes,
            Teardown::Waiting(lock) => capture.update(|report| report.awaited_lock = Some(lock)).await?,
        }
        tokio::time::sleep(LOCK_RETRY).await;
    };
    for note in notes {
        store.note_leftover(&streams, &note).await?;
    }
    if capture.plan.ending {
        tracing::info!("source {}: removed what Millrace had created there", capture.plan.source);
    }
    store.mark_source_cleared(&streams).await
}
