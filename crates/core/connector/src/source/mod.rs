//! The contract between capture and a kind of source.

mod log;
mod snapshot;
mod subscriptions;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
pub use log::{KnownCommit, Lag, LogCheckpoint, LogEvent, LogReader, Need, ResumeToken, read_stored};
use millrace_model::{Id, Lsn, Pattern, Result, Signal, SourceCapabilities, TableName, report::SourceReport};
use serde_json::Value as Json;
pub use snapshot::{
    HashRanges, Lines, ObjectSnapshot, Purpose, Scan, Scanner, Snapshot, SnapshotRequest, SnapshotSource, SnapshotTable,
};
pub use subscriptions::{RoutedStream, Subscriptions, WriteGuard};

use crate::preflight::{Inspection, SourcePreflight};

/// One kind of source.
#[async_trait]
pub trait SourceConnector: Send + Sync {
    fn capabilities(&self) -> SourceCapabilities;

    /// What capturing these subscriptions would change at the source, or why it cannot be done. It changes nothing.
    async fn inspect(&self, preflight: &SourcePreflight) -> Result<Inspection>;

    /// Opens the source, which need not connect yet.
    async fn open(&self, context: SourceContext) -> Result<Box<dyn Source>>;

    /// The bytes of log that the source retains for the capture whose objects have this name, if it retains any.
    async fn retained_log(&self, settings: &millrace_config::Source, objects: &str) -> Result<Option<u64>>;

    /// Whether `settings` are known to lead to another source than the one that `checkpoint` is of.
    async fn is_another(
        &self,
        settings: &millrace_config::Source,
        objects: &str,
        checkpoint: &LogCheckpoint,
    ) -> Result<bool>;
}

/// Which capture a source serves.
#[derive(Clone)]
pub struct SourceContext {
    pub capture: Id,
    /// The source's name in the definitions.
    pub name: String,
    /// The name for whatever the connector creates at the source.
    pub objects: String,
    pub settings: millrace_config::Source,
    /// Rises with each worker. Whatever an earlier one still holds at the source may be taken from it.
    pub epoch: u64,
    /// Rises when an operator agrees to go on after a gap.
    pub renewals: u64,
    pub host: Arc<dyn CaptureHost>,
}

/// What capture does for a source.
#[async_trait]
pub trait CaptureHost: Send + Sync {
    fn report(&self) -> SourceReport;

    /// Changes the report, and saves it if it differs.
    async fn change_report<'c>(&self, change: ReportChange<'c>) -> Result<()>;

    /// What the source has last saved about its tables.
    async fn catalog(&self) -> Result<Option<Json>>;

    /// Saves whichever are given, together.
    async fn save(&self, checkpoint: Option<&LogCheckpoint>, catalog: Option<&Json>) -> Result<()>;

    /// By subscription, the patterns of the rules that have matched a table.
    async fn save_matched_rules(&self, matched: BTreeMap<String, BTreeSet<Pattern>>) -> Result<()>;

    /// The offset after the log queue's last message.
    async fn queue_end(&self) -> Result<u64>;

    /// Moves the checkpoint to the end of what the log queue's readers accept, which may be more than was saved.
    /// Returns whether the queue still had all that follows the checkpoint.
    async fn read_queue_to_end(&self, checkpoint: &mut LogCheckpoint) -> Result<bool>;

    /// Waits until the log queue durably has the log up to here.
    async fn until_queued(&self, lsn: Lsn);
}

impl dyn CaptureHost {
    pub async fn update(&self, change: impl FnOnce(&mut SourceReport) + Send) -> Result<()> {
        self.change_report(Box::new(change)).await
    }
}

pub enum Routes {
    /// The log has had the routes before.
    Unchanged,
    Emitted,
    /// The routes are still to be emitted, so no marker may be. This completes "waiting for ...".
    Waiting(String),
}

/// What has come of [`Source::sync_tables`].
pub struct Synced {
    pub routes: Routes,
    /// What keeps the source from taking in or giving up some table. This completes "waiting for ...".
    pub awaited_lock: Option<String>,
    /// The source has given up all that no subscription needs.
    pub is_released: bool,
}

#[derive(Clone, Copy)]
pub enum Removal<'a> {
    /// Whatever these subscriptions do not need.
    Unused(&'a Subscriptions),
    /// A source that `may_return` keeps what Millrace's role could not create again.
    All { may_return: bool },
}

pub enum Teardown {
    /// With notes on what has to stay.
    Done(Vec<String>),
    /// The teardown is to be tried again. This completes "waiting for ...".
    Waiting(String),
}

/// How a source's tables are loaded. It agrees with [`SourceCapabilities::snapshots`].
pub enum Loads<'a> {
    Snapshots(&'a dyn SnapshotSource),
    InLog(&'a dyn LoadRequester),
}

#[async_trait]
pub trait LoadRequester: Send + Sync {
    /// Has these tables' rows come in the log, each after a [`Signal::Refill`]. `id` is the same when it is repeated.
    async fn request_rows(&self, id: &str, tables: &[TableName]) -> Result<()>;
}

/// One worker's hold on a source. It may be dropped at any point. Once the log is open, the other methods are called
/// while it is being read.
#[async_trait]
pub trait Source: Send + Sync {
    /// Opens the log after `saved`, or at its present end. Returns the checkpoint that it goes on from. It fails with
    /// [`FaultCode::SourceGap`] rather than step over anything.
    async fn open_log(
        &self,
        saved: Option<LogCheckpoint>,
        subscriptions: &Subscriptions,
    ) -> Result<(Box<dyn LogReader>, LogCheckpoint)>;

    /// Has the log carry the tables of these subscriptions, and then emits their [`Signal::Routes`].
    async fn sync_tables(&self, subscriptions: &Subscriptions) -> Result<Synced>;

    /// Emits what the log does not show by itself, such as sequence values. With `is_for_marker` it leaves nothing
    /// out, or else returns what it is waiting for.
    async fn emit_unlogged(&self, subscriptions: &Subscriptions, is_for_marker: bool) -> Result<Option<String>>;

    /// Gives a signal a place in the log, after every transaction that has been committed by now.
    async fn emit(&self, signal: &Signal) -> Result<()>;

    fn loads(&self) -> Loads<'_>;

    /// Takes off the source what Millrace has put there. It needs no open log, and is safe to repeat.
    async fn teardown(&self, removal: Removal<'_>) -> Result<Teardown>;
}

pub type ReportChange<'c> = Box<dyn FnOnce(&mut SourceReport) + Send + 'c>;
