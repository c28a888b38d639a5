//! A destination in memory, with loads and schema changes. It shows how little a connector needs.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use async_trait::async_trait;
use millrace_checkpoint::{Checkpoint, DestinationKind, TableEntry};
use millrace_config::Destination;
use millrace_connector::*;
use millrace_model::{copy::LineReader, report::Phase, schema::*, settings::OnConflict, *};

use super::memory_source::{Row, Tables};

type Written = Result<Vec<ResolvedConflict>, Box<WriteError>>;

#[derive(Clone, Default)]
pub(crate) struct Contents {
    pub epoch: u64,
    pub tables: Tables,
    pub checkpoint: Checkpoint,
}

#[derive(Clone, Default)]
pub(crate) struct MemoryDatabase(Arc<Mutex<Contents>>);

impl MemoryDatabase {
    pub(crate) fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap()
    }
}

/// One step of an open transaction.
pub(crate) enum Effect {
    Define(TableSchema),
    Drop(u32),
    Clear(u32),
    /// With the row's table and key.
    Set(u32, String, Option<Row>),
}

impl Effect {
    fn put(table: u32, row: Row) -> Self {
        Effect::Set(table, row[0].clone().unwrap(), Some(row))
    }

    fn apply(&self, tables: &mut Tables) {
        match self {
            Effect::Define(schema) => {
                let (before, mut rows) = tables.remove(&schema.table.id).unwrap_or((schema.clone(), BTreeMap::new()));
                for row in rows.values_mut() {
                    let place = |new: &ColumnDefinition| before.columns.iter().position(|old| old.number == new.number);
                    let value = |new: &ColumnDefinition| place(new).map_or(new.fill.clone(), |at| row[at].clone());
                    *row = schema.columns.iter().map(value).collect();
                }
                tables.insert(schema.table.id, (schema.clone(), rows));
            }
            Effect::Drop(table) => drop(tables.remove(table)),
            Effect::Clear(table) => tables.get_mut(table).unwrap().1.clear(),
            Effect::Set(table, key, Some(row)) => {
                drop(tables.get_mut(table).unwrap().1.insert(key.clone(), row.clone()))
            }
            Effect::Set(table, key, None) => drop(tables.get_mut(table).unwrap().1.remove(key)),
        }
    }
}

fn missing(table: &TableName) -> Fault {
    FaultCode::TableMissing.fault(format!("there is no table {table}"))
}

fn read_row<'a>(values: impl Iterator<Item = Value<'a>>) -> Row {
    values.map(|value| value.text().map(|text| String::from_utf8_lossy(text).into())).collect()
}

/// The rows of a load or a comparison.
pub(crate) fn read_lines(lines: &[u8], columns: usize) -> Vec<Row> {
    let mut reader = LineReader::default();
    let lines = lines.split_inclusive(|byte| *byte == b'\n');
    lines.map(|line| read_row(reader.read(line, columns).unwrap().values())).collect()
}

pub(crate) struct MemorySink {
    pub database: MemoryDatabase,
    pub stream: String,
    pub epoch: u64,
    pub open: Vec<Effect>,
}

impl MemorySink {
    /// What is committed, with what is open.
    fn view(&self) -> Tables {
        let mut tables = self.database.contents().tables.clone();
        for effect in &self.open {
            effect.apply(&mut tables);
        }
        tables
    }

    fn table_named(&self, name: &TableName) -> Result<(u32, bool)> {
        let found = self.view().into_iter().find(|(_, (schema, _))| schema.table.name == *name);
        found.map(|(id, (_, rows))| (id, rows.is_empty())).ok_or_else(|| missing(name))
    }
}

#[async_trait]
impl SinkConnector for MemoryDatabase {
    fn kind(&self) -> DestinationKind {
        DestinationKind::Tables
    }

    fn memory(&self, usual: usize) -> usize {
        usual
    }

    async fn open(&self, _: &Destination, context: SinkContext, epoch: u64) -> Result<Box<dyn Sink>> {
        Ok(Box::new(MemorySink { database: self.clone(), stream: context.name, epoch, open: Vec::new() }))
    }

    async fn inspect(&self, _: &Destination, _: SinkContext) -> Result<Option<Box<dyn SinkInspector>>> {
        Ok(None)
    }

    fn switchover_sql(&self, _: SwitchoverTask, _: &Id) -> Option<String> {
        None
    }
}

#[async_trait]
impl Sink for MemorySink {
    async fn claim(&mut self) -> Result<Checkpoint> {
        let mut contents = self.database.contents();
        if contents.epoch > self.epoch {
            return Err(superseded());
        }
        contents.epoch = self.epoch;
        Ok(Checkpoint::new(contents.checkpoint.progress.clone(), contents.checkpoint.tables.iter().cloned()))
    }

    async fn write(&mut self, changes: &[Change<'_>], on_conflict: OnConflict) -> Written {
        let mut tables = self.view();
        let mut resolved = Vec::new();
        for (index, change) in changes.iter().enumerate() {
            let table = change.schema.table;
            let rows = &tables.get(&table).ok_or_else(|| missing(&change.schema.name))?.1;
            let key = read_row(change.identity().values()).into_iter().next().flatten().unwrap_or_default();
            let conflict = match (change.op, rows.contains_key(&key)) {
                (Op::Insert, true) => Some(ConflictKind::RowExists),
                (Op::Update | Op::Delete, false) => Some(ConflictKind::RowMissing),
                _ => None,
            };
            if let Some(kind) = conflict {
                let rule = conflicts::treatment(change, on_conflict);
                let settled = conflicts::settle(change, Conflict::new(change, &[0], kind), rule, &self.stream);
                let conflict = settled.map_err(|error| WriteError { change: Some(index), ..*error })?;
                resolved.push(ResolvedConflict { change: index, conflict });
                if rule == OnConflict::Ignore {
                    continue;
                }
            }
            let removal = if change.op == Op::Truncate { Effect::Clear(table) } else { Effect::Set(table, key, None) };
            let new = change.new.map(|_| Effect::put(table, read_row(change.new_values())));
            for effect in [removal].into_iter().chain(new) {
                effect.apply(&mut tables);
                self.open.push(effect);
            }
        }
        Ok(resolved)
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, _: Durability) -> Result<()> {
        let mut contents = self.database.contents();
        if contents.epoch != self.epoch || contents.checkpoint.sequence() != checkpoint.saved_sequence() {
            return Err(superseded());
        }
        for effect in self.open.drain(..) {
            effect.apply(&mut contents.tables);
        }
        contents.checkpoint = checkpoint.clone();
        Ok(())
    }

    async fn roll_back(&mut self) -> Result<()> {
        self.open.clear();
        Ok(())
    }

    async fn release(&mut self) -> Result<Vec<String>> {
        self.database.contents().checkpoint = Checkpoint::default();
        Ok(Vec::new())
    }

    fn interface(&mut self) -> Interface<'_> {
        Interface::Tables(self)
    }
}

#[async_trait]
impl SchemaSink for MemorySink {
    async fn alter(
        &mut self,
        change: &SchemaChange,
        checkpoint: &Checkpoint,
        _: Position,
        _: &[u32],
        _: DdlDecision,
    ) -> Result<AlterOutcome> {
        self.open.extend(change.dropped.iter().filter_map(|dropped| dropped.key.as_relation()).map(Effect::Drop));
        let schemas = TableSchema::all_in(&change.objects)
            .into_iter()
            .filter(|schema| checkpoint.tables.get(schema.table.id).is_some());
        let is_loading = |id| checkpoint.tables.get(id).is_some_and(|entry| entry.stage.phase() == Phase::Loading);
        let mut outcome = AlterOutcome::default();
        for schema in schemas {
            // The rows that are on their way have the old columns.
            if is_loading(schema.table.id) {
                outcome.reloads.restart.push(schema.table.id);
            }
            self.open.push(Effect::Define(schema));
        }
        Ok(outcome)
    }

    fn commits_to_alter(&self, _: &SchemaChange, _: &Checkpoint, _: Position, _: DdlDecision) -> bool {
        false
    }

    async fn reconcile(&mut self, description: &Description, _: &Checkpoint, _: Position) -> Result<AlterOutcome> {
        self.open.extend(TableSchema::all_in(&description.objects).into_iter().map(Effect::Define));
        Ok(AlterOutcome::default())
    }
}

#[async_trait]
impl LoadSink for MemorySink {
    async fn check_is_not_source(&mut self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn prepare(&mut self, _: &[&TableEntry], _: &Description, _: Position) -> Result<()> {
        Ok(())
    }

    async fn clear(&mut self, table: &TableName, replace: bool) -> Result<()> {
        let (id, is_empty) = self.table_named(table)?;
        if !is_empty && !replace {
            return Err(has_rows_fault(&self.stream, &[table.to_string()]));
        }
        self.open.push(Effect::Clear(id));
        Ok(())
    }

    async fn copy(&mut self, rows: Vec<TableRows>, _: bool) -> Result<()> {
        for TableRows { table, columns, chunks, .. } in rows {
            let (id, _) = self.table_named(&table)?;
            let rows = read_lines(&chunks.concat(), columns.len()).into_iter();
            self.open.extend(rows.map(|row| Effect::put(id, row)));
        }
        Ok(())
    }

    fn build(&mut self, _: &TableRef, _: Position) -> Build {
        nothing_to_build()
    }

    async fn drop_foreign_keys(&mut self, _: &[&TableRef], _: Position) -> Result<()> {
        Ok(())
    }

    async fn finish(&mut self, _: &Checkpoint) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }
}

#[async_trait]
impl TableSink for MemorySink {
    async fn set_sequences(&mut self, _: &SequenceValues) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    async fn run(&mut self, _: &str) -> Result<()> {
        Err(FaultCode::Unsupported.fault("this destination runs no SQL"))
    }

    fn write_mode(&mut self) -> WriteMode<'_> {
        WriteMode::Serial
    }

    fn modes(&mut self) -> Option<&mut dyn ModeSink> {
        None
    }

    fn verification(&mut self) -> Option<&mut dyn VerifySink> {
        None
    }
}
