//! Whether the source's log still goes on from what the log queue has.
//!
//! PostgreSQL silently skips ahead when asked to start before a slot's confirmed position, and a
//! restored or promoted server reuses positions. Streams may have had more than the checkpoint covers,
//! so it is first brought up to the end of the queue.

use std::time::Duration;

use millrace_model::{Cursor, Fault, Lsn, Position, Result};
use millrace_postgres::{
    replication::{Logged, Replication, System},
    source::{Slot, Source},
};
use millrace_queue::Queues;
use millrace_wire::{Event, Framer, Reader};

use crate::state::{Capture, Checkpoint, Witness};

const RESTORED: &str = "the source has been restored or promoted from an earlier point";
const PING_EVERY: Duration = Duration::from_millis(500);
const QUEUE_PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Inquest<'a> {
    pub capture: &'a Capture,
    pub queues: &'a (dyn Queues + 'static),
    pub queue: &'a str,
    pub system: &'a System,
    pub log_end: Lsn,
    pub started_at: &'a str,
}

impl Inquest<'_> {
    /// Moves the checkpoint to the end of what readers accept. Returns whether the queue still had all that follows it.
    pub(crate) async fn catch_up(&self, checkpoint: &mut Checkpoint) -> Result<bool> {
        let Self { capture, queues, queue, .. } = *self;
        if queues.offsets(queue).await?.end == 0 && checkpoint.durable == Position::default() {
            return Ok(true);
        }
        let mut framer = Framer::new(capture.lease.epoch, checkpoint.durable);
        framer.fence();
        queues.append_all(queue, &framer.take().expect("a fence is a frame").messages).await?;
        let offsets = queues.offsets(queue).await?;
        let is_whole = offsets.start <= checkpoint.offset;
        let mut messages = queues.read(queue, checkpoint.offset).await?;
        let mut reader =
            Reader::new(Cursor { offset: checkpoint.offset, at: checkpoint.durable, epoch: checkpoint.epoch });
        let mut read = 0;
        while read < offsets.end {
            let message = tokio::time::timeout(QUEUE_PATIENCE, messages.next()).await;
            let message = message.map_err(|_| Fault::passing("the log queue could not be read to its end"))??;
            reader
                .push(message.offset, &message.payload)
                .or_else(|unreadable| unreadable.fault().map_or(Ok(()), Err))?;
            while let Some(event) = reader.pop() {
                (checkpoint.durable, checkpoint.last) = match event {
                    Event::Piece(piece) if piece.last => (piece.header.position, Some(Witness::of(piece.header))),
                    Event::Progress(cursor) => (cursor.at, checkpoint.last),
                    Event::Gap { resume, .. } => (resume.at, None),
                    Event::Piece(_) | Event::Abandon => continue,
                };
            }
            read = message.offset + 1;
        }
        (checkpoint.offset, checkpoint.epoch) = (offsets.end, capture.lease.epoch);
        let routed = capture.node.store.routed_position(&capture.plan.id).await?;
        if routed > checkpoint.durable {
            (checkpoint.durable, checkpoint.last) = (routed, None);
        }
        Ok(is_whole)
    }

    /// Why the log cannot be read on from the checkpoint, if so.
    pub(crate) async fn loss(
        &self,
        source: &mut Source,
        replication: &mut Replication,
        saved: &mut Checkpoint,
    ) -> Result<Option<String>> {
        let (slot, is_installed) = (idle_slot(source).await?, source.is_installed().await?);
        let confirmed = slot.as_ref().filter(|slot| !slot.invalidated).and_then(|slot| slot.confirmed);
        let (checkpointed, was) = (Some(saved.durable.lsn), saved.system.clone());
        // The server has kept running, and has forgotten nothing that it was told.
        let is_same_run =
            saved.started_at.as_deref() == Some(self.started_at) && was == *self.system && confirmed >= checkpointed;
        let is_at_end = is_same_run && self.queues.offsets(self.queue).await?.end == saved.offset;
        let is_whole = is_at_end || self.catch_up(saved).await?;
        let durable = saved.durable.lsn;
        if !was.is_same_database(self.system) && is_installed {
            return Ok(Some("the source has been upgraded with pg_upgrade, or restored from a dump".into()));
        } else if !was.is_same_database(self.system) {
            return Ok(Some(format!(
                "the URL no longer leads to the database {} of the server with system id {}",
                was.database, was.id
            )));
        }
        let shared_history = match was.timeline == self.system.timeline {
            true => Some(self.log_end),
            false => replication.fork_point(self.system.timeline, was.timeline).await?,
        };
        let why = match (slot, confirmed) {
            _ if shared_history.is_none_or(|end| end < durable) => RESTORED,
            (None, _) => "its replication slot is gone",
            (_, None) => {
                "the source has invalidated its slot (see max_slot_wal_keep_size and idle_replication_slot_timeout)"
            }
            (_, Some(moved_to)) if confirmed > checkpointed && !is_whole => {
                // The router must see this gap, and so give none of its numbers again.
                (saved.durable.lsn, saved.last) = (durable.max(moved_to), None);
                "the store was restored from a backup that is older than resend_window, or something else has moved its slot on"
            }
            (_, Some(confirmed)) if confirmed > durable => "something else has moved its slot on",
            _ if !is_installed => "its publication or its signal table is gone",
            (_, Some(confirmed)) if !is_same_run && !has_history(source, saved, confirmed).await? => RESTORED,
            _ => return Ok(None),
        };
        Ok(Some(why.into()))
    }
}

/// A predecessor's session takes a moment to end.
async fn idle_slot(source: &mut Source) -> Result<Option<Slot>> {
    let mut slot = source.slot().await?;
    for _ in 0..50 {
        if slot.as_ref().is_some_and(|slot| slot.active) {
            tokio::time::sleep(Duration::from_millis(10)).await;
            slot = source.slot().await?;
        }
    }
    Ok(slot)
}

/// A copy of the server's disk keeps its timeline and its slot, and may since have written past the checkpoint.
/// Its slot is then behind, and what lies between does not end with the transaction that was read there.
async fn has_history(source: &mut Source, saved: &Checkpoint, confirmed: Lsn) -> Result<bool> {
    let durable = saved.durable.lsn;
    let Some(known) = saved.last.filter(|_| confirmed < durable) else { return Ok(true) };
    let mut log = source.replication().await?.stream(source.objects(), confirmed).await?;
    let (mut open, mut found, mut has_ended) = (None, None, false);
    while !has_ended {
        match tokio::time::timeout(PING_EVERY, log.read()).await {
            Ok(read) => read?,
            Err(_) => log.reply(None, true).await?,
        }
        log.drain(|logged| match logged {
            _ if has_ended => {}
            Logged::Begin { position, committed_at, xid } => {
                (open, has_ended) = (Some(Witness::new(position, xid, committed_at)), position > durable)
            }
            Logged::Passed(lsn) => has_ended = lsn >= durable,
            Logged::Commit => {}
            Logged::Change(_) | Logged::Loose(_) | Logged::Signal(_) => found = open,
        })?;
        if log.reply_wanted() {
            log.reply(None, false).await?;
        }
    }
    log.close().await;
    idle_slot(source).await?;
    Ok(found == Some(known).filter(|known| known.lsn > confirmed))
}
