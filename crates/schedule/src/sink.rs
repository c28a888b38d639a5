//! The contract between apply and a kind of destination.

use std::{pin::Pin, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use millrace_model::{Change, Conflict, Fault, Result, TableName, blueprint::Blueprint, definitions::OnConflict};

use crate::{Ledger, TableEntry, dependencies::Orders};

/// A conflict that `force` or `ignore` settled.
#[derive(Debug)]
pub struct Settled {
    /// Its index in the changes that were written.
    pub change: usize,
    pub conflict: Conflict,
}

/// Why changes were not written.
#[derive(Debug)]
pub struct Refusal {
    pub fault: Fault,
    /// The index of the change to blame, if known.
    pub change: Option<usize>,
    pub conflict: Option<Conflict>,
}

impl From<Fault> for Box<Refusal> {
    fn from(fault: Fault) -> Self {
        Box::new(Refusal { fault, change: None, conflict: None })
    }
}

/// Work that runs beside the stream. It may be dropped and started again.
pub type Build = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// Opens another sink for the same stream and epoch, which needs no claim of its own.
pub type Recruit = Arc<dyn Fn() -> Pin<Box<dyn Future<Output = Result<Box<dyn Sink>>> + Send>> + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Durability {
    /// This commit and all earlier ones survive a crash of the destination.
    Now,
    /// A crash may undo it, and then undoes its ledger and all later commits too.
    Later,
}

/// `write`, `clear` and `copy` join one open transaction, which only `commit` makes visible.
///
/// After an error the caller rolls back or drops the sink. Dropping it at any point, also in the
/// middle of a call, is as safe as a crash: a commit may or may not have landed, and the next
/// `claim` tells which.
#[async_trait]
pub trait Sink: Send {
    /// Shuts out every writer with an older epoch than this one's, and returns what they committed.
    async fn claim(&mut self) -> Result<Ledger>;

    /// Has the effect of making the changes one by one, in order.
    async fn write(&mut self, changes: &[Change<'_>], on_conflict: OnConflict) -> Result<Vec<Settled>, Box<Refusal>>;

    /// Commits what is open together with the ledger, unless a newer epoch has claimed the stream.
    async fn commit(&mut self, ledger: &Ledger, durability: Durability) -> Result<()>;

    async fn roll_back(&mut self) -> Result<()>;

    /// Checks that `tables` can be loaded, then creates what is lacking. Safe to repeat.
    /// `source_slot` exists only in the source database. Returns notes for the operator.
    async fn prepare(
        &mut self,
        blueprint: &Blueprint,
        tables: &[&TableEntry],
        source_slot: &str,
    ) -> Result<Vec<String>>;

    /// Empties a table before its first rows; refuses one with rows unless `replace` is set.
    async fn clear(&mut self, table: &TableName, replace: bool) -> Result<()>;

    /// Adds rows in COPY's text format.
    async fn copy(&mut self, table: &TableName, columns: &[String], rows: Vec<Bytes>) -> Result<()>;

    /// Adds a loaded table's indexes and constraints.
    fn build(&mut self, table: &TableName) -> Build;

    /// Adds what ties tables together, once all stand at one position. Safe to repeat.
    async fn finish(&mut self) -> Result<()>;

    /// Removes the stream's own records. Copied data stays.
    async fn release(&mut self) -> Result<()>;

    /// `None` if batches cannot be written side by side. The methods below are then never called.
    fn recruit(&self) -> Option<Recruit> {
        None
    }

    /// What the tables of these changes must stay in order with.
    async fn orders(&mut self, _changes: &[Change<'_>]) -> Result<Orders> {
        Ok(Orders::default())
    }

    /// Starts a transaction with `write`, but says no to any conflict or error, and to a lock that is not soon free.
    async fn write_ahead(&mut self, _changes: &[Change<'_>]) -> bool {
        false
    }

    /// Whether any session waits for the open transaction.
    async fn is_in_the_way(&mut self) -> Result<bool> {
        Ok(false)
    }
}
