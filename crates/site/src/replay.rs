//! Makes the head office's calls on the site's own sink, around the rows that the site has changed.

use bytes::Bytes;
use millrace_mailbox::Call;
use millrace_model::{
    Change, Fault, Op, Result, RowWriter, Shape, ShapeColumn, TableName, Value,
    copy::LineReader,
    definitions::OnConflict,
    site::{SiteChange, Verdict},
};
use millrace_schedule::{Altered, TableEntry, TableRows};

use crate::{
    desk::Desk,
    pending::{Edit, apart},
    records::Records,
    triggers::Engine,
};

/// Why a call was not made. The transaction is then rolled back.
pub(crate) enum Setback {
    Fault(Fault),
    /// A load of this table mends it, if the site's own rows are not to blame.
    Table(u32, Fault),
}

impl From<Fault> for Setback {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

pub(crate) fn garbled() -> Fault {
    Fault::blocked(
        "a message has what this version cannot read",
        "Run the same version of Millrace as the head office.",
    )
}

pub(crate) struct Replay {
    pub desk: Desk,
    pub records: Records,
    pub notes: Vec<String>,
    /// The triggers are to be made before the commit.
    pub lacks_triggers: bool,
    /// All of the site's rows have made way in this transaction.
    has_yielded: bool,
}

impl Replay {
    pub(crate) async fn new(mut desk: Desk) -> Result<Self> {
        let records = Records::read(&mut desk).await?;
        Ok(Self { desk, records, notes: Vec::new(), lacks_triggers: false, has_yielded: false })
    }

    pub(crate) async fn begin(&mut self) -> Result<()> {
        if self.desk.begin().await? {
            self.records.seal(&mut self.desk, &mut self.notes).await?;
        }
        Ok(())
    }

    pub(crate) async fn roll_back(&mut self) -> Result<()> {
        self.desk.roll_back().await?;
        (self.records, self.lacks_triggers) = (Records::read(&mut self.desk).await?, false);
        Ok(())
    }

    pub(crate) async fn commit(&mut self) -> Result<()> {
        if std::mem::take(&mut self.lacks_triggers) {
            self.make_triggers().await?;
        }
        self.records.save(&mut self.desk).await?;
        self.desk.commit().await
    }

    async fn drop_triggers(&mut self) -> Result<()> {
        for statement in self.desk.sink.query(&self.desk.engine.find_triggers(&self.desk.stream)).await?.concat() {
            self.desk.sink.query(&statement).await?;
        }
        Ok(())
    }

    /// SQLite's name each column, and so would stand in the way of a schema change. They also slow a load down.
    async fn lift_triggers(&mut self, is_reshaping: bool) -> Result<()> {
        let is_sqlite = self.desk.engine == Engine::Sqlite;
        if is_sqlite && !self.lacks_triggers {
            self.drop_triggers().await?;
        }
        self.lacks_triggers |= is_sqlite || is_reshaping;
        Ok(())
    }

    async fn make_triggers(&mut self) -> Result<()> {
        self.drop_triggers().await?;
        let (Desk { sink, ledger, engine, stream, .. }, Records { state, outlines, .. }) =
            (&mut self.desk, &self.records);
        for outline in outlines.values().filter(|own| state.terms.upload.takes(&own.table)) {
            let present = sink.query(&engine.find_columns(outline)).await?.concat();
            if outline.key().all(|own| present.contains(&own.name)) {
                let is_partitioned = ledger.tables().any(|own| own.table.ancestors.contains(&outline.table.name));
                sink.query(&engine.triggers(stream, outline, &present, is_partitioned)).await?;
                let range = state.ranges.iter().find(|range| range.table == outline.table.id);
                if let Some(sql) = range.and_then(|range| engine.set_range(outline, range)) {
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
        self.desk.ledger.tables().find(|own| own.table.target() == *name).map_or(0, |own| own.table.id)
    }

    /// The head office's rows count, whatever has been done to a table that is not uploaded.
    async fn write(&mut self, changes: &[Change<'_>]) -> Result<(), Setback> {
        if changes.is_empty() {
            return Ok(());
        }
        self.desk.sink.write(changes, OnConflict::Force).await.map(drop).map_err(|refusal| {
            let blamed = refusal.change.filter(|_| refusal.conflict.is_some()).map(|at| changes[at].shape.table);
            match refusal.misfit.or(blamed) {
                Some(table) => Setback::Table(table, refusal.fault),
                None => Setback::Fault(refusal.fault),
            }
        })
    }

    async fn edit(&mut self, edits: Vec<Edit>) -> Result<(), Setback> {
        let rows = edits.iter().filter(|edit| self.takes(edit.table)).filter_map(|Edit { table, old, new }| {
            let outline = self.records.outlines.get(table)?;
            let absent = if old.is_some() { Value::Unchanged } else { Value::Null };
            let key = old.as_ref().map(|old| outline.row(&outline.key_of(old), Value::Null));
            Some((outline.shape.clone(), key, new.as_ref().map(|new| outline.row(new, absent))))
        });
        let rows: Vec<_> = rows.collect();
        let changes = rows.iter().map(|(shape, old, new)| {
            Change::new(
                shape,
                Op::between(old, new),
                old.as_ref().map(RowWriter::row),
                new.as_ref().map(RowWriter::row),
            )
        });
        self.write(&changes.collect::<Vec<_>>()).await
    }

    /// A row that was kept from before a column was added cannot be put back.
    fn want_for_partial(&mut self, edits: &[Edit]) {
        let Records { state, outlines, .. } = &mut self.records;
        let is_partial = |Edit { table, old, new }: &&Edit| {
            let inserted = new.as_ref().filter(|_| old.is_none()).zip(outlines.get(table));
            inserted.is_some_and(|(new, outline)| outline.columns.iter().any(|own| !new.contains_key(&own.number)))
        };
        state.wanted.extend(edits.iter().filter(is_partial).map(|edit| edit.table));
    }

    fn due_edits(&mut self) -> Vec<Edit> {
        let edits = self.records.pending.show(self.records.state.settled);
        if self.has_yielded { apart(edits) } else { edits }
    }

    async fn show(&mut self) -> Result<(), Setback> {
        let edits = self.due_edits();
        self.edit(edits).await
    }

    pub(crate) async fn yield_all(&mut self) -> Result<(), Setback> {
        let edits = self.records.pending.yield_all();
        self.has_yielded = true;
        self.want_for_partial(&edits);
        self.edit(edits).await
    }

    async fn take_changes(&mut self, changes: impl Iterator<Item = Change<'_>>) -> Result<(), Setback> {
        let mut direct = Vec::new();
        for change in changes {
            let (table, is_taken) = (change.shape.table, self.takes(change.shape.table));
            let Records { pending, outlines, .. } = &mut self.records;
            let Some(outline) = outlines.get(&table).filter(|_| is_taken && pending.holds_any(table)) else {
                direct.extend(is_taken.then_some(change));
                continue;
            };
            let old = matches!(change.op, Op::Update | Op::Delete)
                .then(|| outline.image(change.shape, change.identity().values()));
            let new = change.new.map(|_| outline.image(change.shape, change.new_values()));
            let mut edits = Vec::new();
            if change.op == Op::Truncate {
                pending.cleared(table);
                direct.push(change);
            } else if old.iter().chain(&new).any(|image| pending.holds(outline, image)) {
                edits.extend(pending.take(outline, old, new));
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

    async fn take_own(&mut self, own: Vec<(u32, u64)>) -> Result<(), Setback> {
        let (Records { state, pending, outlines }, mut edits) = (&mut self.records, Vec::new());
        for (table, number) in own {
            match outlines.get(&table).zip(pending.changes.get(&number).filter(|own| own.table == table).cloned()) {
                Some((outline, SiteChange { old, new, .. })) => edits.extend(pending.take(outline, old, new)),
                None => _ = state.wanted.insert(table),
            }
            edits.extend(pending.show(0));
        }
        self.edit(edits).await
    }

    async fn take_verdict(&mut self, Verdict { copy, upto, rejections }: Verdict) -> Result<(), Setback> {
        if self.records.state.copy != Some(copy) {
            return Ok(());
        }
        for rejection in rejections.iter().filter(|own| own.changes.0 <= own.changes.1) {
            let changes = self
                .records
                .pending
                .changes
                .range(rejection.changes.0..=rejection.changes.1)
                .map(|(_, own)| own.clone())
                .collect();
            self.notes.extend(self.records.reject(&mut self.desk, changes, &rejection.reason).await?);
        }
        let state = &mut self.records.state;
        state.settled = state.settled.max(upto.min(state.track.sent));
        state.track.confirmed = state.track.confirmed.max((state.settled, 0));
        state.track.posted = state.track.posted.max(state.track.confirmed);
        let edits = self.due_edits();
        self.want_for_partial(&edits);
        self.edit(edits).await
    }

    async fn copy(&mut self, name: TableName, columns: Vec<String>, mut rows: Bytes) -> Result<(), Setback> {
        let table = self.id_of(&name);
        if !self.takes(table) {
            return Ok(());
        }
        self.lift_triggers(false).await?;
        let Records { pending, outlines, .. } = &mut self.records;
        if let Some(outline) = outlines.get(&table).filter(|_| pending.holds_any(table)) {
            let column =
                |name: &String| ShapeColumn { name: name.clone(), type_id: 0, type_modifier: -1, identifies: false };
            let shape = Shape { columns: columns.iter().map(column).collect(), ..(*outline.shape).clone() };
            let (mut reader, mut others) = (LineReader::default(), Vec::new());
            for line in rows.split_inclusive(|byte| *byte == b'\n') {
                let image = outline.image(&shape, reader.read(line, columns.len()).ok_or_else(garbled)?.values());
                others.extend(pending.take(outline, None, Some(image)).map_or(&[][..], |_| line));
            }
            rows = others.into();
        }
        let rows = TableRows { table: name, columns, may_repeat: false, chunks: vec![rows] };
        self.desk.sink.copy(vec![rows], false).await?;
        self.show().await
    }

    fn altered(&mut self, altered: Altered) {
        let state = &mut self.records.state;
        state.wanted.extend(altered.replace.into_iter().chain(altered.restart));
        state.aside.extend(altered.aside);
        state.wants.0 += u64::from(altered.needs_description);
        self.notes.extend(altered.notes.iter().map(ToString::to_string));
    }

    pub(crate) async fn call(&mut self, call: Call, payload: Bytes) -> Result<(), Setback> {
        if matches!(call, Call::Alter { .. } | Call::Conform(..) | Call::Run(_) | Call::Keys(_) | Call::Finish) {
            self.lift_triggers(true).await?;
        }
        let Desk { sink, ledger, .. } = &mut self.desk;
        match call {
            Call::Ledger { progress, tables, is_whole } => {
                let has_tables = is_whole || !tables.is_empty();
                ledger.follow_other(*progress, tables, is_whole);
                has_tables.then(|| self.records.outline(&self.desk));
            }
            Call::Write => {
                for piece in Call::pieces(&payload).ok_or_else(garbled)? {
                    self.take_changes(piece.changes()).await?;
                }
            }
            Call::Own(own) => self.take_own(own).await?,
            Call::Verdict(verdict) => self.take_verdict(verdict).await?,
            Call::Keys(ranges) => self.records.state.ranges = ranges,
            Call::Alter { change, position, arrived, consent } => {
                let altered = sink.alter(&change, ledger, position, &arrived, consent).await?;
                self.altered(altered);
            }
            Call::Conform(description, position) => {
                let altered = sink.conform(&description, ledger, position).await?;
                self.altered(altered);
            }
            Call::Prepare(mut tables, description, snapshot) => {
                tables
                    .iter_mut()
                    .for_each(|own| own.replace |= self.records.state.earlier.contains(&own.table.target()));
                sink.prepare(&tables.iter().collect::<Vec<&TableEntry>>(), &description, snapshot).await?;
            }
            Call::Run(sql) => sink.run(&sql).await?,
            Call::Clear(name, replace) => {
                sink.clear(&name, self.records.state.earlier.remove(&name) || replace).await?;
                let (table, Records { state, pending, .. }) = (self.id_of(&name), &mut self.records);
                [&mut state.wanted, &mut state.aside].into_iter().for_each(|all| _ = all.remove(&table));
                pending.cleared(table);
                self.show().await?;
            }
            Call::Copy(name, columns) => self.copy(name, columns, payload).await?,
            Call::Untie(tables, position) => sink.untie(&tables.iter().collect::<Vec<_>>(), position).await?,
            Call::Build(table, snapshot) => {
                // It has a connection of its own, and is the first of its commit.
                let build = sink.build(&table, snapshot);
                self.notes.extend(build.await?.iter().map(ToString::to_string));
            }
            Call::Finish => self.notes.extend(sink.finish(ledger).await?.iter().map(ToString::to_string)),
        }
        Ok(())
    }
}
