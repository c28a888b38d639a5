//! The sink that joins a format to an outlet.

use std::sync::Arc;

use async_trait::async_trait;
use millrace_format::{
    Alteration, Author, Encoder, Ends, Form, Forms, Heading, LoadHeading, Records, Table, encoder, left_out_columns,
};
use millrace_model::{
    Change, Code, Fault, Finding, Header, Op, Position, Result, TableName,
    copy::LineReader,
    definitions::{Format, OnConflict},
    request::{Keys, Notice, Request},
    schema::{Description, Key, SchemaChange},
};
use millrace_schedule::{
    Altered, Consent, Durability, Journal, Ledger, LoadedRows, Refusal, Settled, Showing, Sink, Stage, TableRows,
};

use crate::{
    Outlet,
    choice::Choice,
    saved::{self, Begun, Entries, Standing, Updates},
};

/// Records are handed on in lots of about this size.
const LOT_BYTES: usize = 256 << 10;

/// The transaction that is being published.
#[derive(Clone, Copy)]
struct Open {
    sequence: u64,
    showing: Showing,
    /// How many records it has made, and how many of its first ones are committed already.
    made: usize,
    committed: usize,
    /// Nothing else is uncommitted, so it can be committed in its middle.
    is_alone: bool,
}

pub(crate) struct Publisher {
    author: Author,
    epoch: u64,
    outlet: Box<dyn Outlet>,
    /// As committed. `None` before the claim.
    entries: Option<Entries>,
    standing: Standing,
    forms: Forms,
    encoder: Box<dyn Encoder>,
    records: Records,
    open: Option<Open>,
    is_dirty: bool,
    notes: Vec<Finding>,
}

impl Publisher {
    pub(crate) fn new(author: Author, epoch: u64, outlet: Box<dyn Outlet>) -> Self {
        let (entries, standing, forms, records, open, is_dirty, notes) = Default::default();
        Self {
            encoder: encoder(author.clone(), Position::default()),
            author,
            epoch,
            outlet,
            entries,
            standing,
            forms,
            records,
            open,
            is_dirty,
            notes,
        }
    }

    /// Counts the records made since there were `before`, and drops those that are committed.
    fn count_from(&mut self, before: usize) {
        if let Some(open) = &mut self.open {
            let made = self.records.iter().len() - before;
            self.records.remove(before..before + made.min(open.committed.saturating_sub(open.made)));
            open.made += made;
        }
    }

    fn encode(&mut self, work: impl FnOnce(&mut dyn Encoder, &mut Forms, &mut Records) -> Result<()>) -> Result<()> {
        let before = self.records.iter().len();
        self.is_dirty = true;
        work(&mut *self.encoder, &mut self.forms, &mut self.records)?;
        self.count_from(before);
        Ok(())
    }

    async fn hand_on(&mut self) -> Result<()> {
        self.outlet.send(&self.records).await?;
        self.records.clear();
        Ok(())
    }

    /// Hands on a full lot. A transaction that would outlast Kafka's is committed as far as it has come.
    async fn keep_up(&mut self) -> Result<()> {
        self.hand_on().await?;
        if self.open.is_some_and(|open| open.showing == Showing::Resend) && self.outlet.is_pressing() {
            return Err(Fault::blocked(
                "it is too large to be resent within Kafka's transaction.timeout.ms; ask for a load instead",
                "",
            ));
        }
        if let Some(Open { sequence, made, .. }) = self.open.filter(|open| open.is_alone && self.outlet.is_pressing()) {
            self.standing.begun = Some(Begun { sequence, records: made, message_bytes: self.author.message_bytes() });
            self.save(Vec::new()).await?;
        }
        Ok(())
    }

    async fn save(&mut self, mut updates: Updates) -> Result<()> {
        updates.push(self.standing.update());
        let entries = self.entries.get_or_insert_default();
        updates.retain(|(name, json)| entries.get(name) != json.as_ref());
        if updates.is_empty() && !self.is_dirty {
            return Ok(());
        }
        updates.iter().cloned().for_each(|update| saved::apply(entries, update));
        self.outlet.commit(&updates, entries).await
    }

    fn left_out<'a>(&self, forms: impl Iterator<Item = &'a Form>) -> Vec<Finding> {
        forms.filter(|_| self.author.settings.format == Format::Debezium).filter_map(left_out_columns).collect()
    }

    /// Debezium's consumers expect no load that nobody has asked for.
    fn reloads(&self) -> bool {
        self.author.settings.format != Format::Debezium
    }
}

fn is_live(ledger: &Ledger, id: u32) -> bool {
    ledger.table(id).is_some_and(|entry| entry.stage == Stage::Live)
}

#[async_trait]
impl Sink for Publisher {
    async fn claim(&mut self) -> Result<Ledger> {
        if self.entries.is_none() {
            self.entries = Some(self.outlet.claim().await?);
        }
        let ledger;
        (self.standing, ledger, self.forms) = saved::read(self.entries.get_or_insert_default())?;
        if self.standing.epoch > self.epoch {
            return Err(Fault::passing("another process has taken over this stream"));
        }
        (self.standing.epoch, self.encoder) = (self.epoch, encoder(self.author.clone(), ledger.progress().done.at));
        Ok(ledger)
    }

    async fn write(&mut self, changes: &[Change<'_>], _: OnConflict) -> Result<Vec<Settled>, Box<Refusal>> {
        for (index, change) in changes.iter().enumerate() {
            let encoded = self.encode(|encoder, forms, out| encoder.change(forms.table(change.shape), change, out));
            match encoded {
                // Any role at the source can write one, so it must not stop the tables' rows.
                Err(fault) if change.message().is_some() => {
                    let sequence = self.open.map_or(0, |open| open.sequence);
                    self.notes.push(Code::NotCopied.finding(format!(
                        "transaction {sequence} has been published without a part: {}.",
                        fault.cause
                    )));
                }
                encoded => {
                    encoded.map_err(|fault| Refusal { fault, change: Some(index), conflict: None, misfit: None })?
                }
            }
            if self.records.size() >= LOT_BYTES {
                self.keep_up().await?;
            }
        }
        Ok(Vec::new())
    }

    async fn commit(&mut self, ledger: &Ledger, _: Durability) -> Result<()> {
        self.hand_on().await?;
        ledger.unsaved().filter(|(_, entry)| entry.is_none()).for_each(|(id, _)| _ = self.forms.set(id, None));
        self.standing.progress = ledger.progress().clone();
        self.standing.begun.take_if(|begun| begun.sequence <= ledger.progress().sequence);
        let updates = saved::of_tables(ledger, &mut self.forms);
        self.save(updates).await?;
        self.is_dirty = false;
        Ok(())
    }

    async fn roll_back(&mut self) -> Result<()> {
        (self.open, self.is_dirty) = (None, false);
        self.records.clear();
        self.outlet.roll_back().await
    }

    async fn alter(
        &mut self,
        change: &SchemaChange,
        ledger: &Ledger,
        _: Position,
        _: &[u32],
        _: Consent,
    ) -> Result<Altered> {
        let (reloads, mut scratch) =
            (self.reloads(), self.open.filter(|open| open.showing == Showing::Resend).map(|_| self.forms.clone()));
        let database = self.standing.database.clone();
        let forms = scratch.as_mut().unwrap_or(&mut self.forms);
        let altered = |form: Form| Alteration { form, former_name: None, dropped: false, left: false, reload: false };
        let dropped = change
            .dropped
            .iter()
            .filter_map(|dropped| Key::as_relation(dropped.key))
            .filter_map(|id| forms.set(id, None));
        let mut alterations: Vec<Alteration> =
            dropped.map(|form| Alteration { dropped: true, ..altered(form) }).collect();
        let carried: Vec<u32> = change
            .objects
            .iter()
            .map(|it| it.key.1)
            .filter(|id| ledger.table(*id).is_some() || forms.get(*id).is_some())
            .collect();
        for (before, form) in forms.learn(&change.objects, &database, |id| carried.contains(&id)) {
            let id = form.table.id;
            let is_rewritten =
                change.rewritten.contains(&id) && !change.empty.contains(&id) && ledger.table(id).is_some();
            let former_name = before.map(|before| before.table.name).filter(|name| *name != form.table.name);
            alterations.push(Alteration {
                former_name,
                left: ledger.table(id).is_none(),
                reload: reloads && is_rewritten,
                ..altered(form)
            });
        }
        if self.open.is_some_and(|open| open.showing != Showing::Skipped) {
            self.encode(|encoder, _, out| encoder.schema(&change.command, &alterations, out))?;
        }
        Ok(Altered {
            replace: alterations.iter().filter(|it| it.reload).map(|it| it.form.table.id).collect(),
            notes: self.left_out(alterations.iter().filter(|it| !it.dropped && !it.left).map(|it| &it.form)),
            ..Altered::default()
        })
    }

    async fn conform(&mut self, description: &Description, ledger: &Ledger, _: Position) -> Result<Altered> {
        self.standing.database.clone_from(&description.database);
        let learned = self.forms.learn(&description.objects, &description.database, |id| ledger.table(id).is_some());
        let outline = |form: &Form| {
            (
                form.table.name.clone(),
                form.columns.iter().map(|it| (it.name.clone(), it.kind.sql())).collect::<Vec<_>>(),
            )
        };
        // Nothing has announced these changes, and a load does.
        let changed = learned
            .iter()
            .filter(|(before, now)| before.as_ref().is_some_and(|before| outline(before) != outline(now)));
        let replace = changed.map(|(_, form)| form.table.id).filter(|id| self.reloads() && is_live(ledger, *id));
        let notes = self.left_out(learned.iter().map(|(_, form)| form));
        Ok(Altered { replace: replace.collect(), notes, ..Altered::default() })
    }

    async fn clear(&mut self, _: &TableName, _: bool) -> Result<()> {
        Ok(())
    }

    async fn copy(&mut self, _: Vec<TableRows>, _: bool) -> Result<()> {
        unreachable!("a journal takes a load's rows by its own call")
    }

    async fn finish(&mut self, _: &Ledger) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    async fn release(&mut self) -> Result<Vec<String>> {
        self.outlet.release().await.map(|()| Vec::new())
    }

    fn journal(&mut self) -> Option<&mut dyn Journal> {
        Some(self)
    }
}

#[async_trait]
impl Journal for Publisher {
    fn begin(&mut self, header: Header, showing: Showing) {
        let is_cut_alike = |begun: &Begun| {
            begun.message_bytes == self.author.message_bytes() || self.author.settings.format == Format::Debezium
        };
        let begun = self
            .standing
            .begun
            .filter(|begun| begun.sequence == header.sequence && showing == Showing::First)
            .filter(is_cut_alike);
        let (committed, is_alone) =
            (begun.map_or(0, |begun| begun.records), !self.is_dirty && showing == Showing::First);
        self.open = Some(Open { sequence: header.sequence, showing, made: 0, committed, is_alone });
        self.encoder.begin(Heading::Transaction {
            header,
            resend: showing == Showing::Resend,
            skipped: showing == Showing::Skipped,
        });
    }

    fn take_notes(&mut self) -> Vec<Finding> {
        std::mem::take(&mut self.notes)
    }

    fn end(&mut self) -> Result<()> {
        self.encode(|encoder, _, out| encoder.end(out))?;
        self.open = None;
        Ok(())
    }

    async fn load(&mut self, loaded: LoadedRows<'_>) -> Result<Option<String>> {
        let LoadedRows { entry, copying, data, after_sequence, request, .. } = loaded;
        let (Some(columns), Some(form)) = (&copying.columns, self.forms.get(entry.table.id).cloned()) else {
            return Ok(None);
        };
        let (mut lines, mut failure) = (LineReader::default(), None);
        let mut rows: Vec<&[u8]> = data.split_inclusive(|byte| *byte == b'\n').collect();
        if let Some(request) = request.filter(|_| entry.partial) {
            let choice = Choice::new(&form, columns, request);
            let mut takes = |line: &[u8]| {
                let values: Vec<_> = lines.read(line, columns.len()).ok_or("a row lacks columns")?.values().collect();
                choice.as_ref()?.takes(&values).map_err(|why| format!("the condition fails on a row: {why}"))
            };
            rows.retain(|line| takes(line).map_err(|why: String| failure = Some(why)) == Ok(true));
        }
        if loaded.first {
            self.standing.load_parts = 0;
        }
        if rows.is_empty() && !loaded.first && !loaded.last {
            return Ok(failure);
        }
        let shape = Arc::new(form.shape(columns));
        let table = Arc::new(Table::new(&shape, Some(&form), ""));
        let (of_table, of_load) = (
            Ends { first: loaded.first, last: loaded.last },
            Ends { first: loaded.first_table, last: loaded.last_table },
        );
        let (snapshot, attempt, parts, partial) =
            (copying.snapshot, copying.attempt, self.standing.load_parts, entry.partial);
        let request = request.map(|request| request.id.clone());
        self.encoder.begin(Heading::Load(
            LoadHeading {
                form,
                snapshot,
                attempt,
                after_sequence,
                request,
                partial,
                parts,
                rows: rows.len(),
                of_table,
                of_load,
            }
            .into(),
        ));
        if loaded.first && !partial {
            self.encode(|encoder, _, out| encoder.change(&table, &Change::new(&shape, Op::Truncate, None, None), out))?;
        }
        for line in rows {
            let row = lines.read(line, columns.len()).ok_or_else(|| Fault::passing("a loaded row lacks columns"))?;
            self.encode(|encoder, _, out| {
                encoder.change(&table, &Change::new(&shape, Op::Insert, None, Some(row)), out)
            })?;
            if self.records.size() >= LOT_BYTES {
                self.hand_on().await?;
            }
        }
        self.encode(|encoder, _, out| encoder.end(out))?;
        self.standing.load_parts = self.encoder.parts();
        Ok(failure)
    }

    fn tell(&mut self, notice: &Notice) {
        self.is_dirty = true;
        self.encoder.tell(notice, &mut self.records);
    }

    fn choose(&self, table: u32, request: &Request) -> Result<Option<Keys>, String> {
        let Some(form) = self.forms.get(table) else { return Ok(None) };
        let columns: Vec<String> =
            form.columns.iter().filter(|column| !column.generated).map(|column| column.name.clone()).collect();
        Choice::new(form, &columns, request).map(|choice| choice.keys)
    }
}
