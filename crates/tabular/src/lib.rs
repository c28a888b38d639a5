//! The sink for databases other than PostgreSQL. A [`Driver`] and its [`Dialect`] are all that it needs of each.
//!
//! Invariant: rows and the done row commit together, on condition that the done row still has this epoch
//! and the sequence that this sink last saw.
//! No value is left for the database to convert. Each is held against the column as the catalog has it,
//! since these databases round, cut and fold without an error.

mod catalog;
mod check;
mod compare;
mod done;
mod driver;
mod load;
mod modes;
mod schema;
mod session;
mod value;
mod write;

use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashMap;
use millrace_model::{
    Change, Finding, Position, Result, Shape, TableName, TableRef,
    compare::Comparison,
    definitions::OnConflict,
    schema::{Description, SchemaChange},
};
use millrace_schedule::{
    Altered, Consent, Durability, Examiner, LastRow, Ledger, Refusal, Settled, Sink, TableEntry, TableRows,
    TargetStream,
};

pub use catalog::{Column, Index, Table, flat_name};
pub use driver::{DbError, Dialect, Driver, Problem, Rows, Sql, Syntax};
pub use schema::{Declared, Wanted};
pub use value::{Cell, Holds, Source};

use millrace_model::report::Preflight;
use schema::{Forms, Occasion};
use session::Session;

pub struct Tabular {
    session: Session,
    stream: TargetStream,
    epoch: u64,
    forms: Forms,
    plans: HashMap<u32, Arc<write::Plan>>,
}

impl Tabular {
    pub fn new(driver: Box<dyn Driver>, stream: TargetStream, epoch: u64) -> Self {
        Self { session: Session::new(driver), stream, epoch, forms: Forms::default(), plans: HashMap::default() }
    }
}

#[async_trait]
impl Sink for Tabular {
    async fn claim(&mut self) -> Result<Ledger> {
        self.claim_done_row().await
    }

    async fn write(&mut self, changes: &[Change<'_>], on_conflict: OnConflict) -> Result<Vec<Settled>, Box<Refusal>> {
        self.write_changes(changes, on_conflict).await
    }

    async fn commit(&mut self, ledger: &Ledger, _: Durability) -> Result<()> {
        self.commit_with_done_row(ledger).await
    }

    async fn roll_back(&mut self) -> Result<()> {
        self.session.roll_back().await
    }

    async fn alter(
        &mut self,
        change: &SchemaChange,
        ledger: &Ledger,
        position: Position,
        arrived: &[u32],
        consent: Consent,
    ) -> Result<Altered> {
        self.follow(Occasion::Command { change, consent, arrived }, ledger, position).await
    }

    fn commits_to_alter(&self, change: &SchemaChange, ledger: &Ledger, position: Position, consent: Consent) -> bool {
        self.would_commit(change, ledger, position, consent)
    }

    async fn call(&mut self, calls: &[Change<'_>]) -> Result<(), Box<Refusal>> {
        self.call_procedures(calls).await
    }

    async fn check_procedure(&mut self, shape: &Shape) -> Result<()> {
        self.parameters(shape).await.map(drop)
    }

    async fn last_row(&mut self, table: &TableName, columns: [&str; 2], from: Option<i128>) -> Result<Option<LastRow>> {
        self.read_last_row(table, columns, from).await
    }

    async fn overwrite(&mut self, shape: &Arc<Shape>, values: &[(&str, &str)]) -> Result<()> {
        self.overwrite_rows(shape, values).await
    }

    async fn conform(&mut self, description: &Description, ledger: &Ledger, position: Position) -> Result<Altered> {
        self.follow(Occasion::Load(description), ledger, position).await
    }

    async fn prepare(&mut self, tables: &[&TableEntry], _: &Description, _: Position) -> Result<()> {
        self.prepare_tables(tables).await
    }

    async fn run(&mut self, sql: &str) -> Result<()> {
        self.plans.clear();
        self.session.pass_through(sql).await
    }

    async fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.session.begin().await?;
        self.session.text_rows(sql).await.map_err(|error| error.fault("use the site's own records"))
    }

    async fn clear(&mut self, table: &TableName, replace: bool) -> Result<()> {
        self.clear_for_load(table, replace).await
    }

    async fn copy(&mut self, rows: Vec<TableRows>, _: bool) -> Result<()> {
        self.copy_for_load(rows).await
    }

    async fn examine(&mut self, tables: &[&TableRef], asked: &Comparison) -> Result<Box<dyn Examiner>> {
        let mut own = Self::new(self.session.driver.connect_again().await?, self.stream.clone(), self.epoch);
        own.forms = tables.iter().filter_map(|table| self.forms.get(table.id)).cloned().collect();
        Ok(Box::new(compare::Comparer::open(own, asked).await?))
    }

    async fn check(&mut self, tables: &[TableRef]) -> Result<Vec<Finding>> {
        self.check_tables(tables).await
    }

    async fn preflight(&mut self, planned: &Preflight) -> Result<Vec<Finding>> {
        self.check_empty(planned).await
    }

    async fn finish(&mut self, ledger: &Ledger) -> Result<Vec<Finding>> {
        self.create_indexes(ledger).await
    }

    async fn release(&mut self) -> Result<Vec<String>> {
        self.delete_done_row().await.map(|()| Vec::new())
    }
}
