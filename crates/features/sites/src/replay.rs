//! Replays the head office's calls on the site's own sink, around the rows that the site has changed.

use bytes::Bytes;
use millrace_checkpoint::TableEntry;
use millrace_connector::{AlterOutcome, TableRows};
use millrace_mailbox::Call;
use millrace_model::{
    Change, ColumnSchema, Fault, FaultCode, Op, Result, RowSchema, RowWriter, TableName, Value, copy::LineReader,
    settings::OnConflict, site::Verdict,
};

use crate::{
    change::SiteChange,
    connection::SiteConnection,
    pending::{Edit, apart},
    records::Records,
    triggers::Engine,
};

/// Why a call was not made. The transaction is then rolled back.
pub(crate) enum ReplayError {
    Fault(Fault),
    /// A load of this table repairs the fault, if the site's own rows are not to blame.
    Table(u32, Fault),
}

impl From<Fault> for ReplayError {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

pub(crate) fn garbled() -> Fault {
    Fault::new(
        FaultCode::NewerFormat,
        "a message has what this version cannot read",
        "Run the same version of Millrace as the head office.",
    )
}

pub(crate) struct Replay {
    pub connection: SiteConnection,
    pub records: Records,
    pub notes: Vec<String>,
    /// The triggers are to be made before the commit.
    pub lacks_triggers: bool,
    /// All of the site's rows have made way in this transaction.
    has_yielded: bool,
}

impl Replay {
    pub(crate) async fn new(mut connection: SiteConnection) -> Result<Self> {
        let records = Records::read(&mut connection).await?;
        Ok(Self { connection, records, notes: Vec::new(), lacks_triggers: false, has_yielded: false })
    }

    pub(crate) async fn begin(&mut self) -> Result<()> {
        if self.connection.begin().await? {
            self.records.seal(&mut self.connection, &mut self.notes).await?;
        }
        Ok(())
    }

    pub(crate) async fn roll_back(&mut self) -> Result<()> {
        self.connection.roll_back().await?;
        self.records = Records::read(&mut self.connection).await?;
        self.lacks_triggers = false;
        Ok(())
    }

    pub(crate) async fn commit(&mut self) -> Result<()> {
        if std::mem::take(&mut self.lacks_triggers) {
            self.make_triggers().await?;
        }
        self.records.save(&mut self.connection).await?;
        self.connection.commit().await
    }

    async fn drop_triggers(&mut self) -> Result<()> {
        for statement in
            self.connection.sink.query(&self.connection.engine.find_triggers(&self.connection.stream)).await?.concat()
        {
            self.connection.sink.query(&statement).await?;
        }
        Ok(())
    }

    /// SQLite's triggers name each column, and so would block a schema change. They also slow a load down.
    async fn lift_triggers(&mut self, changes_schema: bool) -> Result<()> {
        let is_sqlite = self.connection.engine == Engine::Sqlite;
        if is_sqlite && !self.lacks_triggers {
            self.drop_triggers().await?;
        }
        self.lacks_triggers |= is_sqlite || changes_schema;
        Ok(())
    }

    async fn make_triggers(&mut self) -> Result<()> {
        self.drop_triggers().await?;
        let SiteConnection { sink, checkpoint, engine, stream, .. } = &mut self.connection;
        let Records { state, site_tables, .. } = &self.records;
        for site_table in site_tables.values().filter(|site_table| state.terms.upload.takes(&site_table.table)) {
            let present = sink.query(&engine.find_columns(site_table)).await?.concat();
            if site_table.key().all(|column| present.contains(&column.name)) {
                let is_partitioned =
                    checkpoint.tables.iter().any(|entry| entry.table.ancestors.contains(&site_table.table.name));
                sink.query(&engine.triggers(stream, site_table, &present, is_partitioned)).await?;
                let range = state.ranges.iter().find(|range| range.table == site_table.table.id);
                if let Some(sql) = range.and_then(|range| engine.set_range(site_table, range)) {
                    sink.query(&sql).await?;
                }
            }
        }
        Ok(())
    }

    fn takes(&self, table: u32) -> bool {
        !self.records.state.wanted.contains(&table) && !self.records.state.aside.contains(&table)
    }

    fn id_of(&self, name: &TableName) -> u32 {
        self.connection
            .checkpoint
            .tables
            .iter()
            .find(|entry| entry.table.target() == *name)
            .map_or(0, |entry| entry.table.id)
    }

    /// The head office's rows count, whatever has been done to a table that is not uploaded.
    async fn write(&mut self, changes: &[Change<'_>]) -> Result<(), ReplayError> {
        if changes.is_empty() {
            return Ok(());
        }
        self.connection.sink.write(changes, OnConflict::Force).await.map(drop).map_err(|refusal| {
            let blamed = refusal.change.filter(|_| refusal.conflict.is_some()).map(|at| changes[at].schema.table);
            match refusal.schema_drift.or(blamed) {
                Some(table) => ReplayError::Table(table, refusal.fault),
                None => ReplayError::Fault(refusal.fault),
            }
        })
    }

    async fn edit(&mut self, edits: Vec<Edit>) -> Result<(), ReplayError> {
        let rows = edits.iter().filter(|edit| self.takes(edit.table)).filter_map(|Edit { table, old, new }| {
            let site_table = self.records.site_tables.get(table)?;
            let absent = if old.is_some() { Value::Unchanged } else { Value::Null };
            let key = old.as_ref().map(|old| site_table.row(&site_table.key_of(old), Value::Null));
            Some((site_table.schema.clone(), key, new.as_ref().map(|new| site_table.row(new, absent))))
        });
        let rows: Vec<_> = rows.collect();
        let changes = rows.iter().map(|(schema, old, new)| {
            Change::new(
                schema,
                Op::between(old, new),
                old.as_ref().map(RowWriter::row),
                new.as_ref().map(RowWriter::row),
            )
        });
        self.write(&changes.collect::<Vec<_>>()).await
    }

    /// A row that was kept from before a column was added cannot be put back.
    fn want_for_partial(&mut self, edits: &[Edit]) {
        let Records { state, site_tables, .. } = &mut self.records;
        let is_partial = |Edit { table, old, new }: &&Edit| {
            let inserted = new.as_ref().filter(|_| old.is_none()).zip(site_tables.get(table));
            inserted.is_some_and(|(new, site_table)| {
                site_table.columns.iter().any(|column| !new.contains_key(&column.number))
            })
        };
        state.wanted.extend(edits.iter().filter(is_partial).map(|edit| edit.table));
    }

    fn due_edits(&mut self) -> Vec<Edit> {
        let edits = self.records.pending.show(self.records.state.settled);
        if self.has_yielded { apart(edits) } else { edits }
    }

    async fn show(&mut self) -> Result<(), ReplayError> {
        let edits = self.due_edits();
        self.edit(edits).await
    }

    pub(crate) async fn yield_all(&mut self) -> Result<(), ReplayError> {
        let edits = self.records.pending.yield_all();
        self.has_yielded = true;
        self.want_for_partial(&edits);
        self.edit(edits).await
    }

    async fn take_changes(&mut self, changes: impl Iterator<Item = Change<'_>>) -> Result<(), ReplayError> {
        let mut direct = Vec::new();
        for change in changes {
            let table = change.schema.table;
            let is_taken = self.takes(table);
            let Records { pending, site_tables, .. } = &mut self.records;
            let Some(site_table) = site_tables.get(&table).filter(|_| is_taken && pending.holds_any(table)) else {
                direct.extend(is_taken.then_some(change));
                continue;
            };
            let old = matches!(change.op, Op::Update | Op::Delete)
                .then(|| site_table.image(change.schema, change.identity().values()));
            let new = change.new.map(|_| site_table.image(change.schema, change.new_values()));
            let mut edits = Vec::new();
            if change.op == Op::Truncate {
                pending.cleared(table);
                direct.push(change);
            } else if old.iter().chain(&new).any(|image| pending.holds(site_table, image)) {
                edits.extend(pending.take(site_table, old, new));
            } else {
                direct.push(change);
            }
            edits.extend(pending.show(0));
            if !edits.is_empty() {
                self.write(&std::mem::take(&mut direct)).await?;
                self.edit(edits).await?;
            }
        }
        self.write(&direct).await
    }

    async fn take_own(&mut self, echoes: Vec<(u32, u64)>) -> Result<(), ReplayError> {
        let Records { state, pending, site_tables } = &mut self.records;
        let mut edits = Vec::new();
        for (table, number) in echoes {
            match site_tables
                .get(&table)
                .zip(pending.changes.get(&number).filter(|change| change.table == table).cloned())
            {
                Some((site_table, SiteChange { old, new, .. })) => edits.extend(pending.take(site_table, old, new)),
                None => _ = state.wanted.insert(table),
            }
            edits.extend(pending.show(0));
        }
        self.edit(edits).await
    }

    async fn take_verdict(&mut self, Verdict { copy, upto, rejections }: Verdict) -> Result<(), ReplayError> {
        if self.records.state.copy != Some(copy) {
            return Ok(());
        }
        for rejection in rejections.iter().filter(|rejection| rejection.changes.0 <= rejection.changes.1) {
            let changes = self
                .records
                .pending
                .changes
                .range(rejection.changes.0..=rejection.changes.1)
                .map(|(_, change)| change.clone())
                .collect();
            self.notes.extend(self.records.reject(&mut self.connection, changes, &rejection.reason).await?);
        }
        let state = &mut self.records.state;
        state.settled = state.settled.max(upto.min(state.track.sent));
        state.track.confirmed = state.track.confirmed.max((state.settled, 0));
        state.track.posted = state.track.posted.max(state.track.confirmed);
        let edits = self.due_edits();
        self.want_for_partial(&edits);
        self.edit(edits).await
    }

    async fn copy(&mut self, name: TableName, columns: Vec<String>, mut rows: Bytes) -> Result<(), ReplayError> {
        let table = self.id_of(&name);
        if !self.takes(table) {
            return Ok(());
        }
        self.lift_triggers(false).await?;
        let Records { pending, site_tables, .. } = &mut self.records;
        if let Some(site_table) = site_tables.get(&table).filter(|_| pending.holds_any(table)) {
            let column =
                |name: &String| ColumnSchema { name: name.clone(), type_id: 0, type_modifier: -1, identifies: false };
            let schema = RowSchema { columns: columns.iter().map(column).collect(), ..(*site_table.schema).clone() };
            let mut reader = LineReader::default();
            let mut others = Vec::new();
            for line in rows.split_inclusive(|byte| *byte == b'\n') {
                let image = site_table.image(&schema, reader.read(line, columns.len()).ok_or_else(garbled)?.values());
                others.extend(pending.take(site_table, None, Some(image)).map_or(&[][..], |_| line));
            }
            rows = others.into();
        }
        let rows = TableRows { table: name, columns, may_repeat: false, chunks: vec![rows] };
        self.connection.sink.copy(vec![rows], false).await?;
        self.show().await
    }

    fn altered(&mut self, altered: AlterOutcome) {
        let state = &mut self.records.state;
        state.wanted.extend(altered.reloads.replace.into_iter().chain(altered.reloads.restart));
        state.aside.extend(altered.reloads.aside);
        state.wants.0 += u64::from(altered.reloads.needs_description);
        self.notes.extend(altered.notes.iter().map(ToString::to_string));
    }

    pub(crate) async fn call(&mut self, call: Call, payload: Bytes) -> Result<(), ReplayError> {
        if matches!(call, Call::Alter { .. } | Call::Reconcile(..) | Call::Run(_) | Call::Keys(_) | Call::Finish) {
            self.lift_triggers(true).await?;
        }
        let SiteConnection { sink, checkpoint, .. } = &mut self.connection;
        match call {
            Call::Checkpoint { progress, tables, is_whole } => {
                let has_tables = is_whole || !tables.is_empty();
                checkpoint.replicate(*progress, tables, is_whole);
                if has_tables {
                    self.records.site_table(&self.connection);
                }
            }
            Call::Write => {
                for piece in Call::pieces(&payload).ok_or_else(garbled)? {
                    self.take_changes(piece.changes()).await?;
                }
            }
            Call::Own(echoes) => self.take_own(echoes).await?,
            Call::Verdict(verdict) => self.take_verdict(verdict).await?,
            Call::Keys(ranges) => self.records.state.ranges = ranges,
            Call::Alter { change, position, arrived, decision } => {
                let altered = sink.alter(&change, checkpoint, position, &arrived, decision).await?;
                self.altered(altered);
            }
            Call::Reconcile(description, position) => {
                let altered = sink.reconcile(&description, checkpoint, position).await?;
                self.altered(altered);
            }
            Call::Prepare(mut tables, description, snapshot) => {
                for entry in &mut tables {
                    entry.replace |= self.records.state.earlier.contains(&entry.table.target());
                }
                sink.prepare(&tables.iter().collect::<Vec<&TableEntry>>(), &description, snapshot).await?;
            }
            Call::Run(sql) => sink.run(&sql).await?,
            Call::Clear(name, replace) => {
                sink.clear(&name, self.records.state.earlier.remove(&name) || replace).await?;
                let table = self.id_of(&name);
                let Records { state, pending, .. } = &mut self.records;
                state.wanted.remove(&table);
                state.aside.remove(&table);
                pending.cleared(table);
                self.show().await?;
            }
            Call::Copy(name, columns) => self.copy(name, columns, payload).await?,
            Call::DropForeignKeys(tables, position) => {
                sink.drop_foreign_keys(&tables.iter().collect::<Vec<_>>(), position).await?
            }
            Call::Build(table, snapshot) => {
                // A build has a connection of its own, and is the first call of its commit.
                let build = sink.build(&table, snapshot);
                self.notes.extend(build.await?.iter().map(ToString::to_string));
            }
            Call::Finish => self.notes.extend(sink.finish(checkpoint).await?.iter().map(ToString::to_string)),
        }
        Ok(())
    }
}
