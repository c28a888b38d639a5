//! The contract between apply and a kind of destination.

use std::{pin::Pin, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use millrace_model::{
    Change, Conflict, Fault, Finding, Position, Result, Shape, TableName, TableRef,
    compare::Comparison,
    definitions::OnConflict,
    report::Preflight,
    schema::{Description, SchemaChange, SequenceValues},
    site::Uploaded,
};
use serde::{Deserialize, Serialize};

use crate::{Examiner, Journal, LastRow, Ledger, TableEntry, dependencies::Orders, peer::Member};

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
    /// A table whose rows show a change of form that nothing has announced. Loading it mends that.
    pub misfit: Option<u32>,
}

impl Refusal {
    pub fn of_change(fault: Fault, change: usize) -> Box<Self> {
        Box::new(Self { fault, change: Some(change), conflict: None, misfit: None })
    }
}

/// The outcome of changes that begin at `start` among others.
pub fn at_offset(written: Result<Vec<Settled>, Box<Refusal>>, start: usize) -> Result<Vec<Settled>, Box<Refusal>> {
    match written {
        Ok(settled) => Ok(settled.into_iter().map(|own| Settled { change: start + own.change, ..own }).collect()),
        Err(refusal) => Err(Box::new(Refusal { change: refusal.change.map(|change| start + change), ..*refusal })),
    }
}

/// What an operator has said about a transaction's schema changes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Consent {
    None,
    /// Those that a rule held back have been seen to by hand.
    Resumed,
    /// They are to be made, whatever a rule says.
    Forced,
    Skipped,
    /// A member of a peer group has had them from another.
    Had,
}

/// What follows from a change to a destination's schema.
#[derive(Debug, Default)]
pub struct Altered {
    /// Tables whose rows there are of no use any more.
    pub replace: Vec<u32>,
    /// Tables whose load must start again.
    pub restart: Vec<u32>,
    /// New tables that it does not have.
    pub aside: Vec<u32>,
    pub needs_description: bool,
    /// The statements that `ddl = "stop"` holds back. Nothing of their transaction may be committed.
    pub held: Vec<String>,
    /// For the operator.
    pub notes: Vec<Finding>,
}

impl From<Fault> for Box<Refusal> {
    fn from(fault: Fault) -> Self {
        Box::new(Refusal { fault, change: None, conflict: None, misfit: None })
    }
}

/// Some of a load's rows, in COPY's text format.
#[derive(Clone)]
pub struct TableRows {
    pub table: TableName,
    pub columns: Vec<String>,
    /// The table may have some of their keys already. Such a row can be left out.
    pub may_repeat: bool,
    pub chunks: Vec<Bytes>,
}

/// Work that runs beside the stream, and returns notes. It may be dropped and started again.
pub type Build = Pin<Box<dyn Future<Output = Result<Vec<Finding>>> + Send>>;

pub fn nothing_to_build() -> Build {
    Box::pin(std::future::ready(Ok(Vec::new())))
}

/// Opens another sink for the same stream and epoch, which needs no claim of its own.
pub type Recruit = Arc<dyn Fn() -> Pin<Box<dyn Future<Output = Result<Box<dyn Sink>>> + Send>> + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Durability {
    /// This commit and all earlier ones survive a crash of the destination.
    Now,
    /// A crash may undo it, and then undoes its ledger and all later commits too.
    Later,
}

/// `write`, `alter`, `clear`, `copy` and their like join one open transaction, which only `commit` makes visible.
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

    /// Makes one command's changes. `ledger` already has the tables that `arrived` with it.
    async fn alter(
        &mut self,
        _change: &SchemaChange,
        _ledger: &Ledger,
        _position: Position,
        _arrived: &[u32],
        _consent: Consent,
    ) -> Result<Altered> {
        Ok(Altered::default())
    }

    /// Whether `alter` would commit what is open. The caller then commits first, with a ledger that says how far it is.
    fn commits_to_alter(
        &self,
        _change: &SchemaChange,
        _ledger: &Ledger,
        _position: Position,
        _consent: Consent,
    ) -> bool {
        false
    }

    /// Calls the procedure that each change's shape names, with its new values.
    async fn call(&mut self, _calls: &[Change<'_>]) -> Result<(), Box<Refusal>> {
        Err(Fault::blocked("this destination has no procedures", "Change the rule's mode.").into())
    }

    /// Refuses a procedure that cannot be called with rows of this shape. It needs no claim.
    async fn check_procedure(&mut self, _shape: &Shape) -> Result<()> {
        Ok(())
    }

    /// Of the stream's own rows, as they are now. `None` if there are none.
    async fn last_row(
        &mut self,
        _table: &TableName,
        _columns: [&str; 2],
        _from: Option<i128>,
    ) -> Result<Option<LastRow>> {
        Ok(None)
    }

    /// Gives these values to each of the stream's rows that lacks the first of them.
    async fn overwrite(&mut self, _shape: &Arc<Shape>, _values: &[(&str, &str)]) -> Result<()> {
        Ok(())
    }

    /// Refuses to be the source itself, the only database that has `source_slot`.
    async fn identify(&mut self, _source_slot: &str) -> Result<()> {
        Ok(())
    }

    /// Brings the whole schema in line with a description. It may commit on the way, and is safe to repeat.
    async fn conform(&mut self, _description: &Description, _ledger: &Ledger, _position: Position) -> Result<Altered> {
        Ok(Altered::default())
    }

    /// Checks that `tables` can take rows of the form described, and sets aside what would refuse them.
    async fn prepare(
        &mut self,
        _tables: &[&TableEntry],
        _description: &Description,
        _snapshot: Position,
    ) -> Result<()> {
        Ok(())
    }

    /// Returns notes.
    async fn set_sequences(&mut self, _values: &SequenceValues) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// Runs an operator's SQL.
    async fn run(&mut self, _sql: &str) -> Result<()> {
        Ok(())
    }

    /// For a remote site's own records: runs statements in the open transaction, and returns their rows. Null is empty.
    async fn query(&mut self, _sql: &str) -> Result<Vec<Vec<String>>> {
        Err(Fault::blocked("this destination is no database", ""))
    }

    /// The transaction that is being written makes the changes of this destination's site.
    async fn uploaded(&mut self, _uploaded: Uploaded) -> Result<()> {
        Ok(())
    }

    /// Empties a table before its first rows; refuses one with rows unless `replace` is set.
    async fn clear(&mut self, table: &TableName, replace: bool) -> Result<()>;

    /// With `may_commit`, the rows may be committed before the ledger. Nothing that is open then concerns their tables.
    async fn copy(&mut self, rows: Vec<TableRows>, may_commit: bool) -> Result<()>;

    /// Takes away, until `finish`, what would tie other tables to these while they stand still.
    async fn untie(&mut self, _tables: &[&TableRef], _position: Position) -> Result<()> {
        Ok(())
    }

    /// Only for a destination whose ledger's terms say that it mends. It sees `tables` as they are committed now.
    async fn examine(&mut self, _tables: &[&TableRef], _asked: &Comparison) -> Result<Box<dyn Examiner>> {
        Err(Fault::blocked("this destination has no tables to compare", ""))
    }

    /// What would keep these tables from taking changes, each with its remedy. It needs no claim.
    async fn check(&mut self, _tables: &[TableRef]) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// What would keep a stream from starting here. It needs no claim, and changes nothing.
    async fn preflight(&mut self, _planned: &Preflight) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// Adds the indexes and constraints that a loaded table had at its snapshot.
    fn build(&mut self, _table: &TableRef, _snapshot: Position) -> Build {
        nothing_to_build()
    }

    /// Adds what ties tables together, once all stand at one position. Safe to repeat. Returns notes.
    async fn finish(&mut self, ledger: &Ledger) -> Result<Vec<Finding>>;

    /// Removes the stream's own records, and puts back what was changed for its sake. Copied data stays. Returns notes
    /// on what else does.
    async fn release(&mut self) -> Result<Vec<String>>;

    /// Set for a destination that consumers read.
    fn journal(&mut self) -> Option<&mut dyn Journal> {
        None
    }

    /// Set for a member of a peer group.
    fn member(&mut self) -> Option<&mut dyn Member> {
        None
    }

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
