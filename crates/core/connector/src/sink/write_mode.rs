//! The ways of writing that go beyond one batch after another.

use std::{pin::Pin, sync::Arc};

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use millrace_batch::dependencies::Orders;
use millrace_checkpoint::{Checkpoint, Policy, TableEntry};
use millrace_model::{Change, Fault, Position, Result, Signal, schema::SchemaChange, settings::OnConflict};
use serde_json::Value as Json;

use super::{ResolvedConflict, Sink, WriteError};

pub enum WriteMode<'a> {
    /// One batch after another, through [`super::Sink::write`].
    Serial,
    Parallel(&'a mut dyn ParallelSink),
    Merged(&'a mut dyn MergeSink),
    Forwarded(&'a mut dyn ForwardingSink),
}

/// Opens another sink for the same stream and epoch, which needs no claim of its own.
pub type SinkFactory = Arc<dyn Fn() -> Pin<Box<dyn Future<Output = Result<Box<dyn Sink>>> + Send>> + Send + Sync>;

/// A destination at which later batches can be begun before earlier ones have committed.
#[async_trait]
pub trait ParallelSink: Send {
    fn factory(&self) -> SinkFactory;

    /// What the tables of these changes must stay in order with.
    async fn orders(&mut self, changes: &[Change<'_>]) -> Result<Orders>;

    /// Begins a transaction as `write` would, but returns false on any conflict or error, and on a lock that is not
    /// soon free.
    async fn write_ahead(&mut self, changes: &[Change<'_>]) -> bool;

    /// Whether any session waits for the open transaction.
    async fn blocks_another(&mut self) -> Result<bool>;
}

/// Which transactions some changes are of.
pub struct Transactions {
    /// Each transaction's first change, and its position.
    pub starts: Vec<(usize, Position)>,
    /// The changes are only some of a large transaction's.
    pub is_part: bool,
    /// That transaction ends with these changes.
    pub is_last: bool,
}

impl Transactions {
    pub fn position(&self, change: usize) -> Position {
        self.starts[self.starts.partition_point(|(start, _)| *start <= change) - 1].1
    }
}

/// What a change in a merged stream is about.
#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Row,
    /// The change is the sink's own bookkeeping about a row of this table.
    AboutTable(u32),
    /// The change is the sink's own bookkeeping about no table.
    AboutStream,
}

/// A destination that takes writes of its own, and merges the stream's with them. A transient fault means: roll back,
/// and try again.
#[async_trait]
pub trait MergeSink: Send {
    /// Says which loads the stream is to make.
    fn adjust(&self, policy: &mut Policy);

    /// What an operator must know before following a remedy at this destination.
    fn caution(&self) -> &'static str;

    fn subject(&self, change: &Change<'_>) -> Subject;

    /// Takes the place of [`super::Sink::write`]. `on_conflict` is for tables without a key.
    async fn merge(
        &mut self,
        changes: &[Change<'_>],
        transactions: &Transactions,
        on_conflict: OnConflict,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>>;

    /// Whether this schema change has reached the destination in another way.
    async fn has_applied(&mut self, change: &SchemaChange, position: Position, checkpoint: &Checkpoint)
    -> Result<bool>;

    /// Takes the annex of a load's snapshot. `is_described` says whether its description has been used.
    async fn begin_load(&mut self, annex: &Json, tables: &[&TableEntry], is_described: bool) -> Result<()>;

    /// Hears each signal that apply has no use for, among its transaction's changes.
    async fn signal(&mut self, signal: &Signal) -> Result<()>;
}

/// A destination that is reached later, through messages.
#[async_trait]
pub trait ForwardingSink: Send {
    /// Sends and takes messages beside the stream. Returns only with a fault.
    fn exchange_messages(&self) -> BoxFuture<'static, Fault>;

    /// Hears each signal that apply has no use for, among its transaction's changes.
    async fn signal(&mut self, signal: &Signal) -> Result<()>;
}
