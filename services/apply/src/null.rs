//! The destination `null:`, which takes everything and keeps nothing. Its ledger is in the store.

use async_trait::async_trait;
use millrace_model::{Change, Finding, Result, TableName, definitions::OnConflict};
use millrace_schedule::{Durability, Ledger, Progress, Refusal, Settled, Sink, TableEntry, TableRows};
use millrace_store::{Lease, Save};

pub(crate) struct Null(Lease);

impl Null {
    pub(crate) fn new(lease: Lease) -> Self {
        Self(lease)
    }
}

#[async_trait]
impl Sink for Null {
    async fn claim(&mut self) -> Result<Ledger> {
        let (progress, tables): (Progress, Vec<TableEntry>) = self.0.checkpoint().await?.unwrap_or_default();
        Ok(Ledger::new(progress, tables))
    }

    async fn write(&mut self, _: &[Change<'_>], _: OnConflict) -> Result<Vec<Settled>, Box<Refusal>> {
        Ok(Vec::new())
    }

    async fn commit(&mut self, ledger: &Ledger, _: Durability) -> Result<()> {
        let tables: Vec<&TableEntry> = ledger.tables().collect();
        self.0.save(Save::default().checkpoint(&(ledger.progress(), tables))).await
    }

    async fn roll_back(&mut self) -> Result<()> {
        Ok(())
    }

    async fn clear(&mut self, _: &TableName, _: bool) -> Result<()> {
        Ok(())
    }

    async fn copy(&mut self, _: Vec<TableRows>, _: bool) -> Result<()> {
        Ok(())
    }

    async fn finish(&mut self, _: &Ledger) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    async fn release(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}
