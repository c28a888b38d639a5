//! A database that can crash, has several connections, and compares each commit with the source's history.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, atomic::Ordering::Relaxed},
};

use async_trait::async_trait;
use bytes::Bytes;
use millrace_batch::dependencies::{Order, Orders};
use millrace_checkpoint::{Checkpoint, Stage, TableEntry};
use millrace_connector::*;
use millrace_model::{
    Change, FaultCode, Finding, Position, Result, Selection, TableName, TableRef,
    compare::{Compared, Comparison, Ranges},
    report::Phase,
    schema::{Description, SchemaChange, SequenceValues},
    settings::OnConflict,
};

use super::{Coverage, history::History, luck::Luck};
use crate::conformance::{
    memory_sink::{Contents, Effect, MemoryDatabase, MemorySink, read_lines},
    memory_source::Row,
};

#[derive(Default)]
struct Disk {
    /// What a crash leaves.
    synced: Contents,
    /// A crash ends all connections.
    crashes: u64,
    /// The tables that somebody has changed behind the stream's back, until a repair has ended.
    damaged: BTreeSet<u32>,
}

#[derive(Clone)]
pub(crate) struct Destination {
    database: MemoryDatabase,
    disk: Arc<Mutex<Disk>>,
    history: History,
    luck: Luck,
    coverage: Arc<Coverage>,
}

impl Destination {
    pub(crate) fn new(history: History, luck: Luck, coverage: Arc<Coverage>) -> Self {
        Self { database: MemoryDatabase::default(), disk: Arc::default(), history, luck, coverage }
    }

    fn disk(&self) -> MutexGuard<'_, Disk> {
        self.disk.lock().unwrap()
    }

    fn open(&self, epoch: u64) -> Connection {
        let sink = MemorySink { database: self.database.clone(), stream: "stream".into(), epoch, open: Vec::new() };
        Connection { destination: self.clone(), sink, crashes: self.disk().crashes, locked: Vec::new() }
    }

    pub(crate) fn connect(&self, epoch: u64) -> Box<dyn Sink> {
        Box::new(self.open(epoch))
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        self.database.contents().checkpoint.clone()
    }

    pub(crate) fn crash(&self) {
        let mut disk = self.disk();
        let mut contents = self.database.contents();
        self.coverage
            .rewinds
            .fetch_add((disk.synced.checkpoint.sequence() < contents.checkpoint.sequence()).into(), Relaxed);
        *contents = disk.synced.clone();
        disk.crashes += 1;
    }

    /// Deletes or adds a row of the first table, if that is live, and syncs.
    pub(crate) fn damage(&self, luck: &Luck) {
        let mut disk = self.disk();
        let mut contents = self.database.contents();
        if contents.checkpoint.phase() != Phase::Live {
            return;
        }
        let (schema, rows) = contents.tables.get_mut(&1).unwrap();
        let key = luck.below(8).to_string();
        if rows.remove(&key).is_none() {
            rows.insert(key.clone(), vec![Some(key); schema.columns.len()]);
        }
        disk.damaged.insert(1);
        disk.synced = contents.clone();
    }

    pub(crate) fn may_be_damaged(&self) -> bool {
        !self.disk().damaged.is_empty()
    }

    pub(crate) fn mark_repaired(&self) {
        self.coverage.repairs.fetch_add(std::mem::take(&mut self.disk().damaged).len() as u64, Relaxed);
    }

    pub(crate) fn is_live_at(&self, marker: u64, load_order: u64) -> bool {
        let checkpoint = self.checkpoint();
        checkpoint.phase() == Phase::Live
            && checkpoint.progress.log.marker == marker
            && checkpoint.progress.load.order == load_order
    }

    /// It has all of the selected tables, as the source has them now.
    pub(crate) fn assert_complete(&self, selection: &Selection) {
        let contents = self.database.contents();
        for (id, (schema, rows)) in
            self.history.source.log().tables.iter().filter(|(_, (schema, _))| selection.selects(&schema.table))
        {
            assert_eq!(
                Some(rows),
                contents.tables.get(id).map(|(_, rows)| rows),
                "at the end, in {}",
                schema.table.name
            );
        }
    }

    /// Each live table must be as the source had it at the checkpoint's position.
    fn check_commit(&self, durability: Durability) {
        let mut disk = self.disk();
        let contents = self.database.contents();
        let checkpoint = &contents.checkpoint;
        let wanted = self.history.state_at(checkpoint.position());
        for id in checkpoint.tables.ids(|entry| entry.stage == Stage::Live && !disk.damaged.contains(&entry.table.id)) {
            assert_eq!(
                contents.tables[&id].1, wanted[&id].1,
                "the source never had this state of table {id}: {checkpoint:?}"
            );
        }
        self.coverage.replays.fetch_add(checkpoint.progress.log.is_replaying().into(), Relaxed);
        self.coverage
            .mixed_loads
            .fetch_add(checkpoint.tables.any_stage(|stage| *stage == Stage::Mixed).into(), Relaxed);
        if durability == Durability::Now {
            disk.synced = contents.clone();
        }
    }
}

struct Connection {
    destination: Destination,
    sink: MemorySink,
    crashes: u64,
    /// The rows that it has written ahead of its turn, as it found them. A database would have locked them.
    locked: Vec<(u32, String, Option<Row>)>,
}

impl Connection {
    /// A newer epoch's claim ends the connections of older ones.
    async fn travel(&self) -> Result<()> {
        self.destination.luck.travel().await?;
        if self.crashes != self.destination.disk().crashes {
            return Err(FaultCode::ConnectionLost.fault("the destination has crashed"));
        }
        if self.sink.database.contents().epoch > self.sink.epoch { Err(superseded()) } else { Ok(()) }
    }

    fn committed_row(&self, table: u32, key: &str) -> Option<Row> {
        self.sink.database.contents().tables[&table].1.get(key).cloned()
    }
}

#[async_trait]
impl Sink for Connection {
    async fn claim(&mut self) -> Result<Checkpoint> {
        self.travel().await?;
        let checkpoint = self.sink.claim().await?;
        self.destination.check_commit(Durability::Now);
        Ok(checkpoint)
    }

    async fn write(
        &mut self,
        changes: &[Change<'_>],
        on_conflict: OnConflict,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        self.travel().await?;
        self.sink.write(changes, on_conflict).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, durability: Durability) -> Result<()> {
        self.travel().await?;
        self.destination.coverage.commits_ahead.fetch_add((!self.locked.is_empty()).into(), Relaxed);
        for (table, key, found) in
            std::mem::take(&mut self.locked).into_iter().filter(|_| !self.destination.may_be_damaged())
        {
            assert_eq!(self.committed_row(table, &key), found, "a row was written ahead of an earlier change to it");
        }
        self.sink.commit(checkpoint, durability).await?;
        self.destination.check_commit(durability);
        self.travel().await
    }

    async fn roll_back(&mut self) -> Result<()> {
        self.locked.clear();
        self.sink.roll_back().await
    }

    async fn release(&mut self) -> Result<Vec<String>> {
        unreachable!("no stream ends")
    }

    fn interface(&mut self) -> Interface<'_> {
        Interface::Tables(self)
    }
}

#[async_trait]
impl SchemaSink for Connection {
    async fn alter(
        &mut self,
        change: &SchemaChange,
        checkpoint: &Checkpoint,
        position: Position,
        arrived: &[u32],
        decision: DdlDecision,
    ) -> Result<AlterOutcome> {
        self.travel().await?;
        self.sink.alter(change, checkpoint, position, arrived, decision).await
    }

    fn commits_to_alter(&self, _: &SchemaChange, _: &Checkpoint, _: Position, _: DdlDecision) -> bool {
        false
    }

    async fn reconcile(
        &mut self,
        description: &Description,
        checkpoint: &Checkpoint,
        position: Position,
    ) -> Result<AlterOutcome> {
        self.travel().await?;
        self.sink.reconcile(description, checkpoint, position).await
    }
}

#[async_trait]
impl LoadSink for Connection {
    async fn check_is_not_source(&mut self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn prepare(&mut self, _: &[&TableEntry], _: &Description, _: Position) -> Result<()> {
        self.travel().await
    }

    async fn clear(&mut self, table: &TableName, replace: bool) -> Result<()> {
        self.travel().await?;
        self.sink.clear(table, replace).await
    }

    async fn copy(&mut self, rows: Vec<TableRows>, may_commit: bool) -> Result<()> {
        self.travel().await?;
        self.sink.copy(rows, may_commit).await
    }

    fn build(&mut self, _: &TableRef, _: Position) -> Build {
        let luck = self.destination.luck.clone();
        Box::pin(async move { luck.travel().await.map(|()| Vec::new()) })
    }

    async fn drop_foreign_keys(&mut self, _: &[&TableRef], _: Position) -> Result<()> {
        self.travel().await
    }

    async fn finish(&mut self, _: &Checkpoint) -> Result<Vec<Finding>> {
        self.travel().await.map(|()| Vec::new())
    }
}

#[async_trait]
impl TableSink for Connection {
    async fn set_sequences(&mut self, _: &SequenceValues) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    async fn run(&mut self, sql: &str) -> Result<()> {
        self.sink.run(sql).await
    }

    fn write_mode(&mut self) -> WriteMode<'_> {
        WriteMode::Parallel(self)
    }

    fn modes(&mut self) -> Option<&mut dyn ModeSink> {
        None
    }

    fn verification(&mut self) -> Option<&mut dyn VerifySink> {
        Some(self)
    }
}

#[async_trait]
impl ParallelSink for Connection {
    fn factory(&self) -> SinkFactory {
        let destination = self.destination.clone();
        let epoch = self.sink.epoch;
        Arc::new(move || Box::pin(std::future::ready(Ok(destination.connect(epoch)))))
    }

    async fn orders(&mut self, changes: &[Change<'_>]) -> Result<Orders> {
        let by_key = Order::ByKey { key: vec![0], unique: Vec::new(), unique_unseen: false };
        Ok(changes.iter().map(|change| (change.schema.table, by_key.clone())).collect())
    }

    async fn write_ahead(&mut self, changes: &[Change<'_>]) -> bool {
        let is_written = self.write(changes, OnConflict::Stop).await.is_ok();
        for effect in &self.sink.open {
            if let Effect::Set(table, key, _) = effect {
                self.locked.push((*table, key.clone(), self.committed_row(*table, key)));
            }
        }
        is_written
    }

    async fn blocks_another(&mut self) -> Result<bool> {
        Ok(self.destination.luck.strikes(5))
    }
}

#[async_trait]
impl VerifySink for Connection {
    fn compares_objects(&self) -> bool {
        false
    }

    async fn open_verifier(&mut self, _: &[&TableRef], _: &Comparison) -> Result<Box<dyn TableVerifier>> {
        self.travel().await?;
        Ok(Box::new(Repairer {
            connection: self.destination.open(self.sink.epoch),
            rows: BTreeMap::new(),
            found: Compared::default(),
        }))
    }
}

/// It replaces a table's rows with the source's, and commits that beside the checkpoint.
struct Repairer {
    connection: Connection,
    rows: BTreeMap<String, Row>,
    found: Compared,
}

#[async_trait]
impl TableVerifier for Repairer {
    fn objects(&mut self) -> Option<&mut dyn ObjectVerifier> {
        None
    }

    fn found(&mut self) -> &mut Compared {
        &mut self.found
    }

    async fn unfit(&mut self, _: &VerifiedTable) -> Result<Option<Incomparable>> {
        Ok(None)
    }

    async fn sums(&mut self, _: &VerifiedTable) -> Result<Option<Vec<u64>>> {
        Ok(None)
    }

    async fn take_rows(&mut self, table: &VerifiedTable, rows: Bytes) -> Result<()> {
        let rows = read_lines(&rows, table.compared.columns.len());
        self.rows.extend(rows.into_iter().map(|row| (row[0].clone().unwrap(), row)));
        Ok(())
    }

    async fn compare(&mut self, table: &VerifiedTable, _: Option<&Ranges>) -> Result<()> {
        self.connection.travel().await?;
        self.connection.sink.database.contents().tables.get_mut(&table.table.id).unwrap().1 =
            std::mem::take(&mut self.rows);
        self.connection.travel().await
    }

    fn finish(self: Box<Self>, _: &Comparison) -> Compared {
        self.found
    }
}
