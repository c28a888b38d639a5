//! Saves how far the log queue has the log, which is as far as the source may discard it.
//!
//! With a queue that other processes could write to, only the store can tell whether readers accept this writer's
//! frames. The embedded queue has no other writer, so capture can do without the store for a while: a successor that
//! finds the source ahead of its checkpoint reads the queue to its end. That does not bring back a resume token, so
//! none may be unsaved meanwhile.

use std::{convert::Infallible, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_connector::{KnownCommit, LogCheckpoint, ResumeToken};
use millrace_model::{Fault, FaultCode, Position, Result, settings::Size};
use millrace_wire::Sealed;
use serde_json::Value as Json;
use tokio::sync::{Notify, watch};

use super::Pump;

const CHECKPOINT_EVERY: Duration = Duration::from_millis(250);
pub(crate) const STORE_RETRY: Duration = Duration::from_millis(500);

#[async_trait]
pub trait CheckpointStore: Send + Sync {
    /// Fails with [`FaultCode::Superseded`] if a newer epoch has begun. `behind` is the source's lag.
    async fn save_checkpoint(&self, checkpoint: &LogCheckpoint, catalog: Option<&Json>, behind: Duration)
    -> Result<()>;

    /// How much may be queued while the store is unreachable.
    fn outage_allowance(&self) -> Size;
}

/// The checkpoint that the log queue makes safe to save.
#[derive(Clone)]
pub(super) struct Queued {
    pub checkpoint: LogCheckpoint,
    /// Rises with each frame and each token.
    pub serial: u64,
    /// The serial of the last token.
    token_serial: u64,
    /// The source's catalog as of that token, with the serial at which it changed.
    catalog: Option<(u64, Arc<Json>)>,
    /// The bytes that this worker has queued.
    bytes: u64,
    pub behind: Duration,
}

impl Queued {
    pub(super) fn at(checkpoint: LogCheckpoint) -> Self {
        Self { checkpoint, serial: 0, token_serial: 0, catalog: None, bytes: 0, behind: Duration::ZERO }
    }

    /// `end` is the offset after the frame.
    pub(super) fn add_frame(&mut self, sealed: &Sealed, end: u64, epoch: u64, behind: Duration) {
        let checkpoint = &mut self.checkpoint;
        checkpoint.durable = sealed.durable;
        checkpoint.epoch = epoch;
        checkpoint.last = sealed.last.map(KnownCommit::of).or(checkpoint.last);
        // Never within a large transaction: read from there, an unfinished one would look like a gap to step over.
        if sealed.upto == sealed.durable {
            checkpoint.offset = end;
        }
        self.serial += 1;
        self.bytes += sealed.bytes;
        self.behind = behind;
    }

    pub(super) fn set_token(&mut self, token: ResumeToken) {
        self.serial += 1;
        self.token_serial = self.serial;
        self.checkpoint.token = token.state;
        if let Some(catalog) = token.catalog {
            self.catalog = Some((self.serial, catalog.into()));
        }
    }

    fn as_saved(&self) -> Saved {
        Saved { position: self.checkpoint.durable, serial: self.serial }
    }
}

/// What may be confirmed to the source.
#[derive(Clone, Copy)]
pub(super) struct Saved {
    pub position: Position,
    pub serial: u64,
}

pub(super) struct Checkpointer<'p, 'a> {
    pub pump: &'p Pump<'a>,
    pub queued: watch::Receiver<Queued>,
    pub saved: &'p watch::Sender<Saved>,
    /// Has the next checkpoint saved at once.
    pub hurry: &'p Notify,
}

fn allow(saved: &watch::Sender<Saved>, newer: Saved) {
    saved.send_modify(|saved| {
        if newer.serial > saved.serial {
            *saved = newer;
        }
    });
}

impl Checkpointer<'_, '_> {
    /// Returns only with a fault.
    pub(super) async fn run(mut self) -> Result<Infallible> {
        loop {
            self.queued.changed().await.map_err(Fault::interrupted)?;
            match self.save().await {
                Err(fault) if self.pump.queues.is_exclusive() && fault.code != FaultCode::Superseded => {
                    self.ride_out(fault).await?
                }
                outcome => outcome?,
            }
            let _ = tokio::time::timeout(CHECKPOINT_EVERY, self.hurry.notified()).await;
        }
    }

    async fn save(&mut self) -> Result<()> {
        let queued = self.queued.borrow_and_update().clone();
        let saved_serial = self.saved.borrow().serial;
        let catalog =
            queued.catalog.as_ref().filter(|(serial, _)| *serial > saved_serial).map(|(_, catalog)| &**catalog);
        self.pump.store.save_checkpoint(&queued.checkpoint, catalog, queued.behind).await?;
        allow(self.saved, queued.as_saved());
        Ok(())
    }

    /// Lets the source discard what is in the queue, until the store takes a checkpoint again.
    async fn ride_out(&mut self, outage: Fault) -> Result<()> {
        let saved = self.saved;
        let mut queued = self.queued.clone();
        let stored_serial = saved.borrow().serial;
        let has_unsaved_token = |queued: &Queued| queued.token_serial > stored_serial;
        if has_unsaved_token(&queued.borrow()) {
            return Err(outage);
        }
        let allowance = self.pump.store.outage_allowance();
        tracing::warn!(
            "source {}: {}. Capture goes on, for up to max_backlog ({allowance}).",
            self.pump.source,
            outage.cause
        );
        let start = queued.borrow().bytes;
        let queueing = async {
            loop {
                let latest = queued.borrow_and_update().clone();
                if has_unsaved_token(&latest) {
                    return Err(outage);
                }
                allow(saved, latest.as_saved());
                if latest.bytes - start > allowance.0 {
                    let cause = format!(
                        "it has queued max_backlog ({allowance}) without the store, and the source retains its log until that is back"
                    );
                    return Err(FaultCode::StoreUnavailable.fault(cause));
                }
                queued.changed().await.map_err(Fault::interrupted)?;
            }
        };
        let retrying = async {
            loop {
                tokio::time::sleep(STORE_RETRY).await;
                match self.save().await {
                    Err(fault) if fault.code != FaultCode::Superseded => {}
                    outcome => return outcome,
                }
            }
        };
        tokio::select! {
            biased;
            fault = queueing => fault,
            outcome = retrying => outcome,
        }
    }
}
