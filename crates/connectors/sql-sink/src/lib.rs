//! The sink for databases other than PostgreSQL. A [`Driver`] and its [`Dialect`] are all that it needs of each.
//!
//! Invariant: rows and the checkpoint commit together, on condition that the checkpoint still has this epoch
//! and the sequence that this sink last saw.
//! No value is left for the database to convert. Each is checked against its column's type in the catalog,
//! since these databases round, truncate and fold case without an error.

mod catalog;
mod check;
mod checkpoint;
mod compare;
mod driver;
mod load;
mod modes;
mod schema;
mod session;
mod value;
mod write;

use std::sync::Arc;

use async_trait::async_trait;
pub use catalog::{Column, Index, Table, flat_name};
use check::{check_empty, check_tables};
pub use driver::{DbError, Dialect, Driver, Problem, Rows, Sql, Syntax};
use foldhash::HashMap;
use load::{clear_for_load, copy_for_load, prepare_tables};
use millrace_checkpoint::{Checkpoint, TableEntry};
use millrace_connector::{
    AlterOutcome, Build, DdlDecision, Durability, Interface, LastRow, LoadSink, ModeSink, Preflight, ResolvedConflict,
    SchemaSink, Sink, SinkContext, SinkInspector, SqlSession, TableRows, TableSink, TableVerifier, VerifySink,
    WriteError, WriteMode, nothing_to_build,
};
use millrace_model::{
    Change, Finding, Position, Result, RowSchema, TableName, TableRef,
    compare::Comparison,
    schema::{Description, SchemaChange, SequenceValues},
    settings::OnConflict,
};
use modes::{call_procedures, overwrite_rows, procedure_parameters, read_last_row};
pub use schema::{Declared, Wanted};
use schema::{Occasion, TableRecords};
use session::Session;
pub use value::{Cell, Holds, SentType};

pub struct SqlSink {
    session: Session,
    stream: SinkContext,
    epoch: u64,
    records: TableRecords,
    plans: HashMap<u32, Arc<write::WritePlan>>,
}

impl SqlSink {
    pub fn new(driver: Box<dyn Driver>, stream: SinkContext, epoch: u64) -> Self {
        Self {
            session: Session::new(driver),
            stream,
            epoch,
            records: TableRecords::default(),
            plans: HashMap::default(),
        }
    }
}

#[async_trait]
impl Sink for SqlSink {
    async fn claim(&mut self) -> Result<Checkpoint> {
        self.claim_checkpoint().await
    }

    async fn write(
        &mut self,
        changes: &[Change<'_>],
        on_conflict: OnConflict,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        self.write_changes(changes, on_conflict).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, _: Durability) -> Result<()> {
        self.commit_with_checkpoint(checkpoint).await
    }

    async fn roll_back(&mut self) -> Result<()> {
        self.session.roll_back().await
    }

    async fn release(&mut self) -> Result<Vec<String>> {
        self.delete_checkpoint().await.map(|()| Vec::new())
    }

    fn interface(&mut self) -> Interface<'_> {
        Interface::Tables(self)
    }
}

#[async_trait]
impl SchemaSink for SqlSink {
    async fn alter(
        &mut self,
        change: &SchemaChange,
        checkpoint: &Checkpoint,
        position: Position,
        arrived: &[u32],
        decision: DdlDecision,
    ) -> Result<AlterOutcome> {
        self.follow(Occasion::Command { change, decision, arrived }, checkpoint, position).await
    }

    fn commits_to_alter(
        &self,
        change: &SchemaChange,
        checkpoint: &Checkpoint,
        position: Position,
        decision: DdlDecision,
    ) -> bool {
        self.would_commit(change, checkpoint, position, decision)
    }

    async fn reconcile(
        &mut self,
        description: &Description,
        checkpoint: &Checkpoint,
        position: Position,
    ) -> Result<AlterOutcome> {
        self.follow(Occasion::Load(description), checkpoint, position).await
    }
}

#[async_trait]
impl LoadSink for SqlSink {
    async fn check_is_not_source(&mut self, _: &str) -> Result<()> {
        // These databases are never sources.
        Ok(())
    }

    async fn prepare(&mut self, tables: &[&TableEntry], _: &Description, _: Position) -> Result<()> {
        prepare_tables(self, tables).await
    }

    async fn clear(&mut self, table: &TableName, replace: bool) -> Result<()> {
        clear_for_load(self, table, replace).await
    }

    async fn copy(&mut self, rows: Vec<TableRows>, _: bool) -> Result<()> {
        copy_for_load(self, rows).await
    }

    fn build(&mut self, _: &TableRef, _: Position) -> Build {
        // `finish` creates the indexes.
        nothing_to_build()
    }

    async fn drop_foreign_keys(&mut self, _: &[&TableRef], _: Position) -> Result<()> {
        // The session turns foreign keys off while any table is loading.
        Ok(())
    }

    async fn finish(&mut self, checkpoint: &Checkpoint) -> Result<Vec<Finding>> {
        self.create_indexes(checkpoint).await
    }
}

#[async_trait]
impl TableSink for SqlSink {
    async fn set_sequences(&mut self, _: &SequenceValues) -> Result<Vec<Finding>> {
        // The tables that this sink creates have no sequences.
        Ok(Vec::new())
    }

    async fn run(&mut self, sql: &str) -> Result<()> {
        self.plans.clear();
        self.session.pass_through(sql).await
    }

    fn write_mode(&mut self) -> WriteMode<'_> {
        WriteMode::Serial
    }

    fn modes(&mut self) -> Option<&mut dyn ModeSink> {
        Some(self)
    }

    fn verification(&mut self) -> Option<&mut dyn VerifySink> {
        Some(self)
    }
}

#[async_trait]
impl ModeSink for SqlSink {
    async fn call(&mut self, calls: &[Change<'_>]) -> Result<(), Box<WriteError>> {
        call_procedures(self, calls).await
    }

    async fn last_row(&mut self, table: &TableName, columns: [&str; 2], from: Option<i128>) -> Result<Option<LastRow>> {
        read_last_row(self, table, columns, from).await
    }

    async fn overwrite(&mut self, schema: &Arc<RowSchema>, values: &[(&str, &str)]) -> Result<()> {
        overwrite_rows(self, schema, values).await
    }
}

#[async_trait]
impl VerifySink for SqlSink {
    fn compares_objects(&self) -> bool {
        false
    }

    async fn open_verifier(&mut self, tables: &[&TableRef], asked: &Comparison) -> Result<Box<dyn TableVerifier>> {
        let mut sink = Self::new(self.session.driver.connect_again().await?, self.stream.clone(), self.epoch);
        sink.records = tables.iter().filter_map(|table| self.records.get(table.id)).cloned().collect();
        Ok(Box::new(compare::Comparer::open(sink, asked).await?))
    }
}

#[async_trait]
impl SinkInspector for SqlSink {
    async fn preflight(&mut self, planned: &Preflight) -> Result<Vec<Finding>> {
        check_empty(self, planned).await
    }

    async fn check(&mut self, tables: &[TableRef]) -> Result<Vec<Finding>> {
        check_tables(self, tables).await
    }

    async fn check_procedure(&mut self, schema: &RowSchema) -> Result<()> {
        procedure_parameters(self, schema).await.map(drop)
    }
}

#[async_trait]
impl SqlSession for SqlSink {
    async fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.session.begin().await?;
        self.session.text_rows(sql).await.map_err(|error| error.fault("run a query at the destination"))
    }
}
