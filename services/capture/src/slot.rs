//! Finds the place from which the log can be read without a gap, or says that there is none.
//!
//! PostgreSQL silently skips ahead when asked to start before a slot's confirmed position, and a
//! restored or promoted server reuses positions. So the checkpoint names the system and timeline
//! that it belongs to, and is held against the source at each start.

use std::time::Duration;

use millrace_model::{Fault, Lsn, Position, Result, Severity};
use millrace_postgres::{
    replication::{Backlog, Replication, System, is_backlog},
    source::Source,
};
use millrace_store::Save;

use crate::state::{Capture, Checkpoint, NewSlot, Routed};

pub struct Start {
    pub replication: Replication,
    /// If the source's log has run far ahead.
    pub backlog: Option<Backlog>,
    pub checkpoint: Checkpoint,
    pub incarnation: u32,
    /// Where the slot begins, if it is new.
    pub from: Lsn,
}

pub async fn open(capture: &Capture, source: &mut Source) -> Result<Start> {
    let saved: Option<Checkpoint> = capture.lease.checkpoint().await?;
    let allow_all_tables = capture.plan.settings.allow_all_tables_publication;
    if saved.is_none() {
        source.check_for_install(allow_all_tables).await?;
    }
    source.check().await?;
    let mut replication = source.replication().await?;
    let (system, log_end) = replication.identify().await?;
    let renewals = capture.plan.renewals;
    let mut checkpoint = match saved {
        None => {
            let new_slot = Some(NewSlot { incarnation: 1, replaces: None });
            Checkpoint { system: system.clone(), durable: Position::default(), renewals, new_slot }
        }
        Some(saved) if saved.new_slot.is_some() => saved,
        Some(saved) => match loss(source, &mut replication, &saved, &system, log_end).await? {
            None => saved,
            Some(why) if renewals > saved.renewals => {
                source.check_for_install(allow_all_tables).await?;
                let incarnation = saved.durable.incarnation;
                Checkpoint { new_slot: Some(NewSlot { incarnation, replaces: Some(why) }), ..saved }
            }
            Some(why) => {
                let remedy = "Run `millrace load` for each of its subscriptions to copy the tables anew, or `millrace remove` to end them.";
                return Err(Fault::new(
                    Severity::Lost,
                    format!("changes after {} are missing: {why}", saved.durable),
                    remedy,
                ));
            }
        },
    };
    (checkpoint.system, checkpoint.renewals) = (system, renewals);
    let (mut incarnation, mut from) = (checkpoint.durable.incarnation, checkpoint.durable.lsn);
    if let Some(new_slot) = &mut checkpoint.new_slot {
        // An earlier try may have queued frames from a slot that is about to be dropped.
        if new_slot.replaces.is_some() {
            new_slot.incarnation += 1;
        }
        incarnation = new_slot.incarnation;
    }
    let nothing_routed = checkpoint.new_slot.is_some().then(Routed::new);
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

/// Why the log cannot be read on from the checkpoint, if so.
async fn loss(
    source: &mut Source,
    replication: &mut Replication,
    saved: &Checkpoint,
    system: &System,
    log_end: Lsn,
) -> Result<Option<String>> {
    let (was, durable) = (&saved.system, saved.durable.lsn);
    if !was.is_same_database(system) {
        return Ok(Some(format!(
            "the URL no longer leads to the database {} of the server with system id {}",
            was.database, was.id
        )));
    }
    let shared_history = match was.timeline == system.timeline {
        true => Some(log_end),
        false => replication.fork_point(system.timeline, was.timeline).await?,
    };
    if shared_history.is_none_or(|end| end < durable) {
        return Ok(Some("the source has been restored or promoted from an earlier point".into()));
    }
    // A predecessor's session takes a moment to end.
    let mut slot = source.slot().await?;
    for _ in 0..50 {
        if slot.as_ref().is_some_and(|slot| slot.active) {
            tokio::time::sleep(Duration::from_millis(10)).await;
            slot = source.slot().await?;
        }
    }
    let why = match slot {
        None => "its replication slot is gone",
        Some(slot) if slot.invalidated => "the source has invalidated its slot (see max_slot_wal_keep_size)",
        Some(slot) if slot.confirmed > Some(durable) => {
            "something else has moved its slot on, or the store was restored from a backup"
        }
        Some(_) if !source.is_installed().await? => "its publication or its signal table is gone",
        Some(_) => return Ok(None),
    };
    Ok(Some(why.into()))
}
