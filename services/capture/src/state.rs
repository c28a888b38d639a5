//! What a capture keeps: in its lease, and shared among its parts.

use std::sync::atomic::AtomicBool;

use millrace_model::{Header, Lsn, Position, Result, report::SourceReport};
use millrace_postgres::replication::System;
use millrace_store::{CapturePlan, Lease, Node, Save};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

/// Exists from before the first object is created at the source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub system: System,
    /// The log queue durably has everything up to here.
    pub durable: Position,
    /// The last of the plan's renewals that has been acted on.
    pub renewals: u64,
    /// Set from when a slot is to be made until its first frame is durable.
    pub new_slot: Option<NewSlot>,
    /// Where the log queue goes on, and whose frame lies before that.
    #[serde(default)]
    pub offset: u64,
    #[serde(default)]
    pub epoch: u64,
    /// The last transaction up to `durable`, if that is known.
    pub last: Option<Witness>,
    /// When the server was started whose log this was last held against.
    pub started_at: Option<String>,
}

impl Checkpoint {
    pub(crate) fn first(system: System, renewals: u64) -> Self {
        let (durable, offset, epoch, last, started_at) = Default::default();
        let new_slot = Some(NewSlot { incarnation: 1, replaces: None });
        Self { system, durable, renewals, new_slot, offset, epoch, last, started_at }
    }
}

/// A transaction that only one history of the source has.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Witness {
    pub lsn: Lsn,
    xid: u32,
    committed_at: i64,
}

impl Witness {
    pub(crate) fn new(lsn: Lsn, xid: u32, committed_at: i64) -> Self {
        // A message outside any transaction has only the time at which it was read.
        Self { lsn, xid, committed_at: if xid == 0 { 0 } else { committed_at } }
    }

    pub(crate) fn of(header: Header) -> Self {
        Self::new(header.position.lsn, header.xid, header.committed_at)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct NewSlot {
    pub incarnation: u32,
    /// Why the old slot was given up, unless this is the first.
    pub replaces: Option<String>,
}

/// What the parts of a capture share.
pub(crate) struct Capture {
    pub node: Node,
    pub lease: Lease,
    pub plan: CapturePlan,
    /// A schema change has been read, by which the router may have changed its routes.
    pub schema_seen: AtomicBool,
    pub drift: crate::drift::Drift,
    /// Held from reading sequences until their signal, so that older values never come after newer ones.
    pub sampling: Mutex<()>,
    /// The log queue durably has everything up to here.
    pub queued: watch::Sender<Position>,
    report: watch::Sender<SourceReport>,
}

impl Capture {
    /// `None` if the capture has been removed meanwhile.
    pub(crate) fn new(node: Node, lease: Lease) -> Option<Self> {
        let plan = node.plan().capture(&lease.work)?.clone();
        let (schema_seen, drift, sampling, queued, report) = Default::default();
        Some(Self { node, lease, plan, schema_seen, drift, sampling, queued, report })
    }

    pub(crate) fn objects(&self) -> String {
        self.node.store.installation.source_objects(&self.plan.id)
    }

    /// Lets apply tell consumers that the log cannot be read on, or that it can.
    pub(crate) async fn announce_loss(&self, why: Option<&str>) -> Result<()> {
        match self.node.plan().capture(&self.plan.id).is_some_and(|own| own.lost.as_deref() != why) {
            true => self.node.store.set_source_loss(&self.plan.id, why).await,
            false => Ok(()),
        }
    }

    /// The fault may have been the queue's, so it stands until that has taken a frame, or none has been due.
    pub(crate) async fn recovered(&self) -> Result<()> {
        if self.lease.is_faulted() {
            let mut queued = self.queued.subscribe();
            let has_taken = queued.wait_for(|position| *position > Position::default());
            let _ = tokio::time::timeout(std::time::Duration::from_secs(3), has_taken).await;
        }
        self.lease.recovered().await
    }

    pub(crate) fn latest_report(&self) -> SourceReport {
        self.report.borrow().clone()
    }

    /// Changes the report, to be saved with the next checkpoint. Returns whether it differs.
    pub(crate) fn note(&self, change: impl FnOnce(&mut SourceReport)) -> bool {
        let before = self.latest_report();
        self.report.send_modify(change);
        before != *self.report.borrow()
    }

    /// Changes the report and saves it now.
    pub(crate) async fn report(&self, change: impl FnOnce(&mut SourceReport)) -> Result<()> {
        let waited_for = self.latest_report().waiting_for();
        if !self.note(change) {
            return Ok(());
        }
        let report = self.latest_report();
        if let Some(what) = report.waiting_for().filter(|_| waited_for.is_none()) {
            tracing::info!("source {} is waiting for {what}", self.plan.source);
        }
        self.lease.save(Save::default().report(&report)).await
    }

    /// Awaits the creation of a slot, and explains the wait if it is long.
    pub(crate) async fn behind_open_transactions<T>(&self, creating: impl Future<Output = Result<T>>) -> Result<T> {
        let mut creating = std::pin::pin!(creating);
        if let Ok(created) = tokio::time::timeout(std::time::Duration::from_secs(2), &mut creating).await {
            return created;
        }
        self.report(|report| report.awaits_transactions = true).await?;
        let created = creating.await;
        self.report(|report| report.awaits_transactions = false).await?;
        created
    }
}
