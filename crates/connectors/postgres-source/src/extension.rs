//! Where a feature that has objects of its own at a source takes part in its capture.

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use millrace_connector::{SnapshotRequest, SourceContext, Subscriptions};
use millrace_model::{Change, Result, Signal, report::SubscriptionFinding};
use serde_json::Value as Json;

use crate::{
    publication::Outcome,
    session::{SessionPool, SourceSession},
};

/// How far an extension has set a source up.
#[derive(Default)]
pub struct Setup {
    /// The subscription that must get nothing new yet.
    pub pending: Option<String>,
    /// The subscription whose source has yet to be loaded itself.
    pub unseeded: Option<String>,
    pub awaited_lock: Option<String>,
    pub findings: Vec<SubscriptionFinding>,
}

/// Leaves changes out of the log that no stream has a use for.
pub trait LogFilter: Send {
    fn begin(&mut self);
    fn signal(&mut self, signal: &Signal);
    fn drops(&self, change: &Change<'_>) -> bool;
}

/// What an extension adds to a load.
pub struct LoadAnnex {
    /// Data that is passed to the sink.
    pub annex: Json,
    /// The query for the lines that come before a table's rows, given its id.
    pub extra_lines: fn(u32) -> String,
    /// Each of those lines starts with this.
    pub prefix: &'static [u8],
}

/// An extension implements the steps that concern it.
#[async_trait]
pub trait Extension: Send + Sync {
    /// Runs beside the log, for as long as that is open.
    fn background(&self, _context: &SourceContext, _sessions: &SessionPool) -> Option<BoxFuture<'static, ()>> {
        None
    }

    fn log_filter(&self) -> Option<Box<dyn LogFilter>> {
        None
    }

    /// Comes before each look at the source's tables.
    async fn set_up(&self, _session: &mut SourceSession, _subscriptions: &Subscriptions) -> Result<Setup> {
        Ok(Setup::default())
    }

    /// Takes off what these subscriptions do not need.
    async fn release(&self, _session: &mut SourceSession, _subscriptions: &Subscriptions) -> Result<Outcome> {
        Ok(Outcome::Done)
    }

    /// Comes once the slot is gone, and before the publication and the signal table go.
    async fn uninstall(&self, _session: &mut SourceSession) -> Result<Outcome> {
        Ok(Outcome::Done)
    }

    async fn before_snapshot(&self, _request: SnapshotRequest<'_>) -> Result<()> {
        Ok(())
    }

    /// `session` is in the snapshot's transaction.
    async fn after_snapshot(
        &self,
        _session: &mut SourceSession,
        _request: SnapshotRequest<'_>,
    ) -> Result<Option<LoadAnnex>> {
        Ok(None)
    }
}
