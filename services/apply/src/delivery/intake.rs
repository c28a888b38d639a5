//! Taking in the load queue. Each entry is harmless when repeated, so its offset may be saved late.

use futures_util::FutureExt;
use millrace_model::{
    Fault, Position, Reservation, Result, Severity, TableRef, definitions::Mode, schema::Description,
};
use millrace_queue::{Message, Messages};
use millrace_rules::is_current;
use millrace_schedule::{Chunk, Copying, Durability, Ledger, LoadedRows, Stage, TableEntry, TableRows};
use millrace_wire::{LoadEntry, LoadReader, LoadStart, Rows};

use super::Delivery;

/// Entries for each commit: each has up to a megabyte of rows, and may lock another table.
const ENTRIES_PER_COMMIT: usize = 32;
const ENTRY_BYTES: usize = 1 << 20;

pub(crate) struct Intake {
    messages: Box<dyn Messages>,
    reader: LoadReader,
    /// Its end is still to come.
    in_attempt: bool,
    /// An attempt that starts once the stream has come to its snapshot, with the offset behind its start.
    waiting: Option<(u64, LoadStart, u64)>,
    /// The table that the attempt begins with.
    first_table: Option<u32>,
    _memory: Reservation,
}

impl Intake {
    /// `None` while an attempt waits.
    pub(crate) fn next(&mut self) -> Option<impl Future<Output = Result<Message>>> {
        self.waiting.is_none().then(|| self.messages.next())
    }
}

/// The rows of one step.
#[derive(Default)]
struct Gathered {
    rows: Vec<TableRows>,
    /// The tables that are complete with them.
    ended: Vec<u32>,
    has_cleared: bool,
    /// Some of them could not be compared with the source's after a crash, or must be in before the others.
    needs_one_transaction: bool,
}

impl Delivery<'_> {
    /// The snapshot that the stream is to come to, and not pass.
    pub(super) fn awaited_snapshot(&self) -> Option<Position> {
        let (_, start, _) = self.intake.as_ref()?.waiting.as_ref()?;
        (self.ledger.stops_at_snapshot() || start.exported.is_some()).then_some(start.snapshot)
    }

    /// Whether transactions wait for a load, or for a description.
    pub(super) fn is_held(&self) -> bool {
        let awaits_hand = self.ledger.awaits_load() && self.ledger.awaits_hand();
        if awaits_hand && self.awaited_snapshot().is_some_and(|snapshot| snapshot <= self.ledger.progress().done.at) {
            return true;
        }
        let waits = awaits_hand
            || self.ledger.needs_description_first()
            || self.ledger.stops_at_snapshot() && self.ledger.awaits_load() && self.ledger.awaits_rows();
        // A load in turn waits for the stream to come to a changed rule.
        waits && self.intake.as_ref().is_none_or(|intake| intake.waiting.is_none()) && self.has_current_rules()
    }

    pub(super) fn has_current_rules(&self) -> bool {
        self.ledger.tables().all(|entry| is_current(&self.stream.shaping, &entry.table))
    }

    /// Whether its rule has been changed further on in the stream, which will load it again. That may be the
    /// very remedy for what the destination refuses now.
    pub(super) fn is_outdated(&self, table: u32) -> bool {
        self.ledger.table(table).is_some_and(|entry| !is_current(&self.stream.shaping, &entry.table))
    }

    async fn publish_rows(&mut self, table: u32, data: &[u8], first: bool, last: bool) -> Result<()> {
        let (Some(journal), Some(entry @ TableEntry { stage: Stage::Copying(own), .. })) =
            (self.sink.journal(), self.ledger.table(table))
        else {
            return Ok(());
        };
        let asked = self.ledger.progress().dialogue.asked.as_ref().filter(|asked| asked.tables.contains(&table));
        let rows = LoadedRows {
            entry,
            copying: own,
            data,
            first,
            last,
            first_table: self.intake.as_ref().is_some_and(|intake| intake.first_table == Some(table)),
            last_table: last
                && self
                    .ledger
                    .tables()
                    .all(|other| other.table.id == table || copying(&self.ledger, other.table.id).is_none()),
            after_sequence: self.ledger.progress().sequence,
            request: asked.map(|asked| &asked.request),
        };
        journal.load(rows).await?.into_iter().for_each(|why| self.ledger.fail_request(why));
        Ok(())
    }

    pub(super) async fn open_or_close_intake(&mut self) -> Result<()> {
        if !self.ledger.awaits_load() {
            self.intake.take_if(|intake| !intake.in_attempt);
        } else if self.intake.is_none() {
            let queue = self.stream.load_queue(&self.store.installation);
            self.queues.create(&queue).await?;
            let offsets = self.queues.offsets(&queue).await?;
            self.load_offset = self.load_offset.clamp(offsets.start, offsets.end);
            // If capture has served a request and nothing of it is left to read, it must be asked again.
            if self.load_offset == offsets.end {
                self.ledger.served(self.stream.load_served);
            }
            self.commit().await?;
            let messages = self.queues.read(&queue, self.load_offset).await?;
            let _memory = self.memory.take(self.queues.bytes_per_reader());
            self.intake = Some(Intake {
                messages,
                reader: LoadReader::default(),
                in_attempt: false,
                waiting: None,
                first_table: None,
                _memory,
            });
        }
        Ok(())
    }

    /// Takes `first` and the messages that are already behind it.
    pub(super) async fn take_load(&mut self, first: Message) -> Result<()> {
        let (mut next, mut gathered, mut taken) = (Some(first), Gathered::default(), 0);
        let mut memory = self.memory.take(ENTRY_BYTES);
        while let (Some(message), Some(intake)) = (next.take(), &mut self.intake) {
            // A damaged entry shows as a hole in its table's rows.
            let entry =
                intake.reader.push(&message.payload).or_else(|unreadable| unreadable.fault().map_or(Ok(None), Err))?;
            if let Some((attempt, entry)) = entry {
                intake.in_attempt = !matches!(entry, LoadEntry::End { .. });
                if let LoadEntry::Start(start) = entry {
                    intake.waiting = Some((attempt, start, message.offset + 1));
                    break;
                }
                self.take_entry(attempt, entry, &mut gathered).await?;
            }
            self.load_offset = message.offset + 1;
            taken += 1;
            let has_room = taken < ENTRIES_PER_COMMIT && self.memory.try_grow(&mut memory, (taken + 1) * ENTRY_BYTES);
            if let Some(intake) = self.intake.as_mut().filter(|_| has_room) {
                next = intake.next().and_then(FutureExt::now_or_never).transpose()?;
            }
        }
        let is_routine = gathered.ended.is_empty() && !gathered.rows.is_empty();
        self.copy(&mut gathered).await?;
        self.commit_with(if is_routine { Durability::Later } else { Durability::Now }).await
    }

    async fn take_entry(&mut self, attempt: u64, entry: LoadEntry, gathered: &mut Gathered) -> Result<()> {
        let Rows { table, before, count, last, blocks_done, data } = match entry {
            LoadEntry::Rows(rows) => rows,
            LoadEntry::End { request } => return self.copy(gathered).await.map(|()| self.ledger.served(request)),
            LoadEntry::Start(_) | LoadEntry::Compare { .. } | LoadEntry::Sums { .. } | LoadEntry::Digests(_) => {
                return Ok(());
            }
        };
        if self.is_outdated(table) {
            return Ok(());
        }
        let Chunk::Take { clear } = self.ledger.chunk(table, attempt, before, count, blocks_done) else {
            return Ok(());
        };
        let own = copying(&self.ledger, table).map(|(table, columns)| (table.clone(), columns.to_vec()));
        let has_tables = self.ledger.terms.has_tables;
        if let (Some(replace), Some((table, _))) = (clear, &own) {
            match has_tables {
                true => self.clear_in_mode(table, replace).await?,
                false => self.sink.clear(&table.target(), replace).await?,
            }
            gathered.has_cleared = true;
        }
        self.meters.loaded(count);
        if self.stream.shaping.dry_run {
            self.ledger.counts().loaded_rows += count;
        }
        if self.ledger.terms.journal {
            self.publish_rows(table, &data, clear.is_some(), last).await?;
            last.then(|| self.ledger.copied(table));
            return Ok(());
        }
        if let Some((table, columns)) = own.filter(|_| count > 0 && has_tables) {
            gathered.needs_one_transaction |= !table.mode().is_copy();
            // An extension's configuration comes first, and reading the other tables' values may need it.
            gathered.needs_one_transaction |=
                self.intake.as_ref().is_some_and(|intake| intake.first_table == Some(table.id)) && last && before == 0;
            match (self.rows_in_mode(&table, columns, before, data).await?, gathered.rows.last_mut()) {
                (Some(rows), Some(last)) if last.table == rows.table => last.chunks.extend(rows.chunks),
                (rows, _) => gathered.rows.extend(rows),
            }
        }
        gathered.ended.extend(last.then_some(table));
        Ok(())
    }

    pub(super) async fn start_attempt_if_due(&mut self) -> Result<()> {
        let Some(waiting) = self.intake.as_mut().map(|intake| &mut intake.waiting).filter(|waiting| waiting.is_some())
        else {
            return Ok(());
        };
        let (done, is_urgent) = (self.ledger.progress().done.at, self.ledger.needs_description_first());
        let order = self.stream.orders.by_hand;
        if let Some((attempt, start, offset)) = waiting.as_ref().filter(|(_, start, _)| start.snapshot <= done)
            && let Some(name) = &start.exported
        {
            let is_taken = !self.ledger.takers(*attempt, start.request, start.snapshot, &start.loaded).is_empty();
            if !(is_taken && self.ledger.can_use(&start.description, start.snapshot, start.request)) {
                (self.load_offset, *waiting) = (*offset, None);
                self.ledger.served(u64::MAX);
                return self.commit().await;
            } else if let Some(order) = order.filter(|order| order.done.is_none()) {
                self.reporter.exported(order.number, name);
                return Ok(());
            }
        }
        let Some((attempt, start, offset)) = waiting.take_if(|(_, start, _)| is_urgent || start.snapshot <= done)
        else {
            self.reporter.wrote_parts();
            return Ok(());
        };
        let resume = format!("Then run `millrace resume {}`.", self.stream.name());
        self.start_attempt(attempt, &start).await.map_err(|fault| match fault.severity {
            Severity::Blocked if !fault.remedy.contains("millrace resume") => {
                Fault { remedy: format!("{} {resume}", fault.remedy), ..fault }
            }
            _ => fault,
        })?;
        self.load_offset = offset;
        self.commit().await
    }

    async fn start_attempt(&mut self, attempt: u64, start: &LoadStart) -> Result<()> {
        let LoadStart { request, snapshot, slot, loaded, description, exported, standing } = start;
        // Rows have their place only where the stream stands.
        let is_misplaced = self.ledger.stops_at_snapshot() && *snapshot != self.ledger.progress().done.at;
        let takers = self.ledger.takers(attempt, *request, *snapshot, if is_misplaced { &[] } else { loaded });
        let taken: Vec<u32> = takers.iter().map(|entry| entry.table.id).collect();
        self.sink.identify(slot).await?;
        let is_described = self.ledger.needs_description();
        if is_described {
            if !(self.ledger.can_use(description, *snapshot, *request) && self.has_current_rules()) {
                self.ledger.served(u64::MAX);
                return Ok(());
            }
            let mut altered = self.sink.conform(description, &self.ledger, *snapshot).await?;
            self.ledger.allow_replacing(&altered.replace);
            [&mut altered.replace, &mut altered.restart]
                .into_iter()
                .for_each(|ids| ids.retain(|id| !taken.contains(id)));
            let values = self.ledger.described();
            self.ledger.altered(&altered, *snapshot);
            self.reporter.add_notes([altered.notes, self.sink.set_sequences(&values).await?].concat());
        }
        if is_misplaced && self.ledger.awaits_rows() {
            self.ledger.served(u64::MAX);
        }
        let first = loaded.iter().find(|table| table.columns.is_some() && taken.contains(&table.id));
        self.intake.iter_mut().for_each(|intake| intake.first_table = first.map(|table| table.id));
        for table in loaded.iter().filter(|table| taken.contains(&table.id)) {
            match self.stream.orders.by_hand.and_then(|order| order.done) {
                Some(marker) if self.ledger.table(table.id).is_some_and(|entry| entry.by_hand) => {
                    let is_provable = exported.is_some() && (table.columns.is_none() || has_key(description, table.id));
                    self.ledger.copied_by_hand(table.id, is_provable.then_some(*snapshot), marker);
                }
                _ => self.ledger.start_copy(table, attempt, *snapshot),
            }
        }
        let takers = taken.iter().filter_map(|id| self.ledger.table(*id));
        let takers: Vec<_> = takers.filter(|entry| entry.table.mode() != Mode::Procedure).collect();
        if !takers.is_empty() {
            self.sink.prepare(&takers, description, *snapshot).await?;
        }
        match self.sink.member().zip(standing.as_ref()) {
            Some((member, standing)) => member.take_standing(standing, &takers, is_described).await,
            None => Ok(()),
        }
    }

    async fn copy(&mut self, gathered: &mut Gathered) -> Result<()> {
        const WORTH_SHARING: usize = 2 << 20;
        let Gathered { rows, ended, has_cleared, needs_one_transaction } = std::mem::take(gathered);
        let bytes: usize = rows.iter().flat_map(|own| &own.chunks).map(|chunk| chunk.len()).sum();
        // Should rows and ledger then part in a crash, the table is mended.
        let may_commit = self.ledger.may_mix() && !needs_one_transaction && bytes >= WORTH_SHARING;
        if may_commit && has_cleared {
            self.commit().await?;
        }
        if !rows.is_empty() {
            self.sink.copy(rows, may_commit).await?;
        }
        ended.into_iter().for_each(|table| self.ledger.copied(table));
        Ok(())
    }
}

fn has_key(description: &Description, table: u32) -> bool {
    description
        .objects
        .iter()
        .any(|object| object.key.1 == table && object.column().is_some_and(|it| it.meaning.in_key))
}

/// A table that is taking rows of its own, and their columns.
fn copying(ledger: &Ledger, table: u32) -> Option<(&TableRef, &[String])> {
    let entry = ledger.table(table)?;
    let Stage::Copying(Copying { columns: Some(columns), .. }) = &entry.stage else { return None };
    Some((&entry.table, columns))
}
