//! Capture's part of a removal: taking off the source what is no longer needed there.

use millrace_model::{Id, Result};
use millrace_postgres::source::{Outcome, Source, Step};
use millrace_store::{Lease, Node, Save};

use crate::{
    connect,
    publication::{LOCK_RETRY, Wanted, pending, release},
    routed::Routed,
    state::{Capture, Checkpoint},
};

pub(crate) async fn run(node: Node, lease: Lease) -> Result<()> {
    match Capture::new(node, lease) {
        Some(capture) => finish(&capture).await,
        None => Ok(()),
    }
}

/// Clears the source for all ending streams, without reading its log.
pub(crate) async fn finish(capture: &Capture) -> Result<()> {
    let Capture { node, lease, plan: own, .. } = capture;
    let plan = node.plan();
    let streams = pending(&plan, &own.id);
    if streams.is_empty() {
        return Ok(());
    }
    // Without a checkpoint nothing was ever created, and the URL may never have worked.
    if own.settings.url.is_kafka() || lease.checkpoint::<Checkpoint>().await?.is_none() {
        return node.store.mark_source_cleared(&streams).await;
    }
    let mut source = connect(&own.settings, &node.secrets, &capture.objects(), lease.epoch).await?;
    loop {
        let busy = if own.ending {
            uninstall(capture, &mut source, &streams).await?
        } else {
            let mut steps = source.layout(&Wanted::of(&plan, &own.id).subscriptions).await?.steps;
            steps.retain(|step| matches!(step, Step::Unpublish(_)));
            let mut routed: Routed = lease.tables().await?.unwrap_or_default();
            for step in &steps {
                routed.tables.remove(&step.table().id);
                routed.entries.remove(&step.table().id);
            }
            lease.save(Save::default().tables(Some(&routed))).await?;
            release(capture, &mut source, &plan, &steps).await?
        };
        if busy.is_none() {
            return Ok(());
        }
        capture.report(|report| report.awaited_lock = busy).await?;
        tokio::time::sleep(LOCK_RETRY).await;
    }
}

async fn uninstall(capture: &Capture, source: &mut Source, streams: &[Id]) -> Result<Option<String>> {
    // A site whose subscription is defined again sends once more whatever it has no verdict on.
    for (copy, received) in source.upload_counts().await? {
        capture.node.store.record_upload(&copy, received, None).await?;
    }
    let mut notes = Vec::new();
    // After a switchover, the way back may be wanted.
    let is_switched_over =
        capture.node.plan().switchovers.iter().any(|own| streams.contains(&own.stream) && own.has_retired());
    if let Outcome::Busy(lock) = source.uninstall(&mut notes, is_switched_over).await? {
        return Ok(Some(lock));
    }
    for note in notes {
        capture.node.store.note_leftover(streams, &note).await?;
    }
    tracing::info!("source {}: removed the slot, publication and signal table", capture.plan.source);
    capture.node.store.mark_source_cleared(streams).await.map(|()| None)
}
