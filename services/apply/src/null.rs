//! The destination `null:`, which takes everything and keeps nothing. Its checkpoint is in the store.

use async_trait::async_trait;
use millrace_checkpoint::{Checkpoint, Progress, TableEntry};
use millrace_connector::{Durability, Interface, ResolvedConflict, Sink, WriteError};
use millrace_model::{Change, Result, settings::OnConflict};
use millrace_store::{Lease, Save};

pub struct Null(Lease);

impl Null {
    pub fn new(lease: Lease) -> Self {
        Self(lease)
    }
}

#[async_trait]
impl Sink for Null {
    async fn claim(&mut self) -> Result<Checkpoint> {
        let (progress, tables): (Progress, Vec<TableEntry>) = self.0.checkpoint().await?.unwrap_or_default();
        Ok(Checkpoint::new(progress, tables))
    }

    async fn write(&mut self, _: &[Change<'_>], _: OnConflict) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        Ok(Vec::new())
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, _: Durability) -> Result<()> {
        let tables: Vec<&TableEntry> = checkpoint.tables.iter().collect();
        self.0.save(Save::default().checkpoint(&(&checkpoint.progress, tables))).await
    }

    async fn roll_back(&mut self) -> Result<()> {
        Ok(())
    }

    async fn release(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn interface(&mut self) -> Interface<'_> {
        Interface::Nothing
    }
}
