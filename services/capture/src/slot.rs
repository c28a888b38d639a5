//! Finds the place from which the log can be read without a gap, or tells the streams that there is none.

use millrace_model::{Fault, Lsn, Result, Severity};
use millrace_postgres::{
    replication::{Backlog, Replication, is_backlog},
    source::Source,
};
use millrace_queue::Queues;
use millrace_store::Save;

use crate::{
    continuity::Inquest,
    publication::Wanted,
    routed::Routed,
    state::{Capture, Checkpoint, NewSlot},
};

pub(crate) struct Start {
    pub replication: Replication,
    /// If the source's log has run far ahead.
    pub backlog: Option<Backlog>,
    pub checkpoint: Checkpoint,
    pub incarnation: u32,
    /// Where the slot begins, if it is new.
    pub from: Lsn,
}

pub(crate) async fn open(
    capture: &Capture,
    source: &mut Source,
    queues: &(dyn Queues + 'static),
    queue: &str,
) -> Result<Start> {
    let saved: Option<Checkpoint> = capture.lease.checkpoint().await?;
    let allow_all_tables = capture.plan.settings.allow_all_tables_publication;
    if saved.is_none() {
        source.check_for_install(allow_all_tables).await?;
    }
    // After pg_upgrade the application may need this, whatever else is wrong.
    let upgraded = source.upgrade_objects().await;
    source.check().await.and(upgraded)?;
    let mut replication = source.replication().await?;
    let (system, log_end) = replication.identify().await?;
    let (renewals, started_at) = (capture.plan.renewals, source.started_at().await?);
    let inquest = Inquest { capture, queues, queue, system: &system, log_end, started_at: &started_at };
    let mut checkpoint = saved.unwrap_or_else(|| Checkpoint::first(system.clone(), renewals));
    if checkpoint.new_slot.is_some() {
        // Even a first slot may have been read before, by a capture whose store has been restored.
        let is_whole = inquest.catch_up(&mut checkpoint).await?;
        if let Some(new_slot) = checkpoint.new_slot.as_mut().filter(|_| !is_whole || checkpoint.last.is_some()) {
            new_slot.replaces.get_or_insert_with(|| "the store was restored from a backup".into());
        }
    } else if let Some(why) = inquest.loss(source, &mut replication, &mut checkpoint).await? {
        if renewals <= checkpoint.renewals {
            return Err(declare(capture, format!("changes after {} are missing: {why}", checkpoint.durable)).await?);
        }
        source.check_for_install(allow_all_tables).await?;
        checkpoint.new_slot = Some(NewSlot { incarnation: checkpoint.durable.incarnation, replaces: Some(why) });
    } else if source.slot().await?.is_some_and(|slot| slot.lacks_failover) {
        replication.enable_failover(source.objects()).await?;
    }
    capture.announce_loss(None).await?;
    checkpoint = Checkpoint { system, renewals, started_at: Some(started_at), ..checkpoint };
    let (mut incarnation, mut from) = (checkpoint.durable.incarnation, checkpoint.durable.lsn);
    if let Some(new_slot) = &mut checkpoint.new_slot {
        // An earlier try may have queued frames from a slot that is about to be dropped. Epochs follow the
        // store's clock, so this also exceeds the incarnations that a restored store has forgotten.
        if new_slot.replaces.is_some() || incarnation > 0 {
            new_slot.incarnation = (new_slot.incarnation.max(incarnation) + 1).max((capture.lease.epoch / 1000) as u32);
        }
        incarnation = new_slot.incarnation;
    }
    let nothing_routed = checkpoint.new_slot.is_some().then(Routed::default);
    capture.lease.save(Save::default().checkpoint(&checkpoint).tables(nothing_routed.as_ref())).await?;
    if checkpoint.new_slot.is_some() {
        source.drop_slots().await?;
        source.install().await?;
        from = capture.behind_open_transactions(replication.create_slot(source.objects())).await?;
        tracing::info!(
            "source {}: created the slot, publication and signal table {}",
            capture.plan.source,
            source.objects()
        );
    }
    let backlog = is_backlog(log_end.0.saturating_sub(from.0)).then(|| source.backlog());
    Ok(Start { replication, backlog, checkpoint, incarnation, from })
}

/// Returns the fault. Nothing is written to the log, since the right server may yet come back.
async fn declare(capture: &Capture, why: String) -> Result<Fault> {
    let wanted = Wanted::of(&capture.node.plan(), &capture.plan.id).subscriptions;
    let loads: Vec<String> = wanted.iter().map(|wish| format!("`millrace load {}`", wish.subscription)).collect();
    let remedy =
        format!("Run {} to copy the tables anew, or end the subscriptions with millrace remove.", loads.join(" and "));
    capture.announce_loss(Some(&why)).await?;
    Ok(Fault::new(Severity::Lost, why, remedy))
}
