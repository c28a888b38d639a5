//! Saves how far the log queue has the WAL, which is as far as the source may discard it.
//!
//! With a queue that other processes could write to, only the store can tell whether readers accept this writer's
//! frames. The embedded queue has no other writer, so capture can do without the store for a while: a successor that
//! finds the slot ahead of its checkpoint reads the queue to its end.

use std::time::Duration;

use millrace_model::{Fault, Header, Lsn, Position, Result, definitions::Size};
use millrace_store::{Lease, Save};
use tokio::sync::{Notify, watch};

use crate::state::{Capture, Checkpoint, Witness};

const CHECKPOINT_EVERY: Duration = Duration::from_millis(250);
pub(crate) const STORE_RETRY: Duration = Duration::from_millis(500);

/// How far the log queue durably has the log.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sent {
    pub position: Position,
    pub last: Option<Header>,
    /// Never within a large transaction: read from there, an unfinished one would look like a gap to step over.
    pub offset: Option<u64>,
    /// All that this worker has queued.
    pub bytes: u64,
}

impl Sent {
    pub(crate) fn enter(self, checkpoint: &mut Checkpoint) {
        (checkpoint.durable, checkpoint.offset) = (self.position, self.offset.unwrap_or(checkpoint.offset));
        checkpoint.last = self.last.map(Witness::of).or(checkpoint.last);
    }

    pub(crate) fn after(self, earlier: Sent) -> Sent {
        Sent { offset: self.offset.or(earlier.offset), bytes: earlier.bytes + self.bytes, ..self }
    }
}

pub(crate) struct Checkpointer<'a> {
    pub capture: &'a Capture,
    pub checkpoint: Checkpoint,
    pub durable: watch::Receiver<Sent>,
    /// What may be confirmed to the source.
    pub confirmable: &'a watch::Sender<Lsn>,
    /// No other process can write to the queue.
    pub is_only_writer: bool,
}

impl Checkpointer<'_> {
    /// Returns only with a fault. `hurry` has the checkpoint saved at once.
    pub(crate) async fn run(mut self, hurry: &Notify) -> Result<()> {
        loop {
            self.durable.changed().await.map_err(Fault::passing)?;
            match self.save().await {
                Err(fault) if self.is_only_writer && !Lease::is_lost_by(&fault) => self.ride_out(fault).await?,
                outcome => outcome?,
            }
            allow(self.confirmable, self.checkpoint.durable.lsn);
            let _ = tokio::time::timeout(CHECKPOINT_EVERY, hurry.notified()).await;
        }
    }

    async fn save(&mut self) -> Result<()> {
        self.durable.borrow_and_update().enter(&mut self.checkpoint);
        let save = Save::default().checkpoint(&self.checkpoint).report(&self.capture.latest_report());
        self.capture.lease.save(save).await
    }

    /// Lets the source discard what is in the queue, until the store takes a checkpoint again.
    async fn ride_out(&mut self, outage: Fault) -> Result<()> {
        let (Capture { node, plan: own, .. }, confirmable) = (self.capture, self.confirmable);
        let caps = node.plan().streams_of(&own.id).map(|stream| stream.settings.max_backlog.0.0).max();
        let (cap, mut durable) = (Size(caps.unwrap_or(0)), self.durable.clone());
        tracing::warn!("source {}: {}. Capture goes on, for up to max_backlog ({cap}).", own.source, outage.cause);
        let start = durable.borrow().bytes;
        let queueing = async {
            loop {
                let sent = *durable.borrow_and_update();
                allow(confirmable, sent.position.lsn);
                if sent.bytes - start > cap.0 {
                    return Fault::passing(format!(
                        "it has queued max_backlog ({cap}) without the store, and the source retains its WAL until that is back"
                    ));
                } else if let Err(error) = durable.changed().await {
                    return Fault::passing(error);
                }
            }
        };
        let retrying = async {
            loop {
                tokio::time::sleep(STORE_RETRY).await;
                match self.save().await {
                    Err(fault) if !Lease::is_lost_by(&fault) => {}
                    outcome => return outcome,
                }
            }
        };
        tokio::select! {
            fault = queueing => Err(fault),
            outcome = retrying => outcome,
        }
    }
}

fn allow(confirmable: &watch::Sender<Lsn>, lsn: Lsn) {
    confirmable.send_modify(|known| *known = lsn.max(*known));
}
