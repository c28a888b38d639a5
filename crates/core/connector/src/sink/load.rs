//! Loads into a destination's tables, in the order of the calls.

use std::pin::Pin;

use async_trait::async_trait;
use bytes::Bytes;
use millrace_checkpoint::{Checkpoint, TableEntry};
use millrace_model::{Finding, Position, Result, TableName, TableRef, schema::Description};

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

#[async_trait]
pub trait LoadSink: Send {
    /// Fails if the destination is the source itself, which is the only database that has `source_marker`.
    async fn check_is_not_source(&mut self, source_marker: &str) -> Result<()>;

    /// Checks that `tables` can take rows as they are described, and sets aside what would refuse them.
    async fn prepare(&mut self, tables: &[&TableEntry], description: &Description, snapshot: Position) -> Result<()>;

    /// Empties a table before its first rows. Without `replace`, it refuses one that has rows.
    async fn clear(&mut self, table: &TableName, replace: bool) -> Result<()>;

    /// With `may_commit`, the rows may be committed before the checkpoint. Nothing that is open then concerns their tables.
    async fn copy(&mut self, rows: Vec<TableRows>, may_commit: bool) -> Result<()>;

    /// Adds the indexes and constraints that a loaded table had at its snapshot.
    fn build(&mut self, table: &TableRef, snapshot: Position) -> Build;

    /// Drops, until `finish`, the foreign keys that would act between these tables and others while these stand still.
    async fn drop_foreign_keys(&mut self, tables: &[&TableRef], position: Position) -> Result<()>;

    /// Adds what spans tables, once all stand at one position. Safe to repeat. Returns notes.
    async fn finish(&mut self, checkpoint: &Checkpoint) -> Result<Vec<Finding>>;
}
