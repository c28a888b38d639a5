//! Taking in the load queue. Each entry is harmless when repeated, so its offset may be saved late.

use bytes::Bytes;
use futures_util::FutureExt;
use millrace_model::{Fault, Position, Reservation, Result, Severity, TableName};
use millrace_queue::{Message, Messages};
use millrace_rules::is_current;
use millrace_schedule::{Chunk, Copying, Ledger, LoadedRows, Stage, TableEntry};
use millrace_wire::{LoadEntry, LoadReader, LoadStart};

use super::Delivery;

/// Entries for each commit: each has up to a megabyte of rows, and may lock another table.
const ENTRIES_PER_COMMIT: usize = 24;
const ENTRY_BYTES: usize = 1 << 20;

pub struct Intake {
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
    pub fn next(&mut self) -> Option<impl Future<Output = Result<Message>>> {
        self.waiting.is_none().then(|| self.messages.next())
    }
}

/// Chunks of one table that go into one COPY.
#[derive(Default)]
struct Gathered {
    table: u32,
    chunks: Vec<Bytes>,
}

impl Delivery<'_> {
    /// The snapshot that the stream is to come to, and not pass.
    pub(super) fn awaited_snapshot(&self) -> Option<Position> {
        let (_, start, _) = self.intake.as_ref()?.waiting.as_ref()?;
        self.ledger.loads_in_place().then_some(start.snapshot)
    }

    /// Whether transactions wait for a load, or for a description.
    pub(super) fn is_held(&self) -> bool {
        let waits = self.ledger.needs_description_first()
            || self.ledger.loads_in_place() && self.ledger.awaits_load() && self.ledger.awaits_rows();
        // A load in turn waits for the stream to come to a changed rule.
        waits
            && self.intake.as_ref().is_none_or(|intake| intake.waiting.is_none())
            && self.ledger.tables().all(|entry| is_current(&self.stream.shaping, &entry.table))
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
        self.copy(&mut gathered).await?;
        self.commit().await
    }

    async fn take_entry(&mut self, attempt: u64, entry: LoadEntry, gathered: &mut Gathered) -> Result<()> {
        if !matches!(entry, LoadEntry::Rows { table, .. } if table == gathered.table) {
            self.copy(gathered).await?;
        }
        match entry {
            LoadEntry::Start(_) => unreachable!("a start waits for the stream"),
            LoadEntry::End { request } => self.ledger.served(request),
            LoadEntry::Rows { table, before, count, last, data } => {
                let Chunk::Take { clear } = self.ledger.chunk(table, attempt, before, count) else { return Ok(()) };
                if let (Some(replace), Some((name, _))) = (clear, copying(&self.ledger, table)) {
                    self.sink.clear(&name, replace).await?;
                }
                if self.ledger.terms.journal {
                    self.publish_rows(table, &data, clear.is_some(), last).await?;
                } else {
                    gathered.table = table;
                    gathered.chunks.extend((count > 0).then_some(data));
                }
                self.counters.rows.add(count);
                if self.stream.shaping.dry_run {
                    self.ledger.counts().loaded_rows += count;
                }
                if last {
                    self.copy(gathered).await?;
                    self.ledger.copied(table);
                }
            }
        }
        Ok(())
    }

    pub(super) async fn start_attempt_if_due(&mut self) -> Result<()> {
        let Some(waiting) = self.intake.as_mut().map(|intake| &mut intake.waiting).filter(|waiting| waiting.is_some())
        else {
            return Ok(());
        };
        let (done, is_urgent) = (self.ledger.progress().done.at, self.ledger.needs_description_first());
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
        let LoadStart { request, snapshot, slot, loaded, description } = start;
        let offered: Vec<u32> = loaded.iter().map(|table| table.id).collect();
        // Rows have their place only where the stream stands.
        let is_misplaced = self.ledger.loads_in_place() && *snapshot != self.ledger.progress().done.at;
        let takers = self.ledger.takers(attempt, *request, *snapshot, if is_misplaced { &[] } else { &offered });
        let taken: Vec<u32> = takers.iter().map(|entry| entry.table.id).collect();
        self.sink.identify(slot).await?;
        if self.ledger.needs_description() {
            if !self.ledger.can_use(description, *snapshot, *request) {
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
            self.ledger.start_copy(table, attempt, *snapshot);
        }
        let takers: Vec<_> = taken.iter().filter_map(|id| self.ledger.table(*id)).collect();
        if !takers.is_empty() {
            self.sink.prepare(&takers, description, *snapshot).await?;
        }
        Ok(())
    }

    async fn copy(&mut self, gathered: &mut Gathered) -> Result<()> {
        let Gathered { table, chunks } = std::mem::take(gathered);
        match copying(&self.ledger, table) {
            Some((name, columns)) if !chunks.is_empty() => self.sink.copy(&name, columns, chunks).await,
            _ => Ok(()),
        }
    }
}

/// The name and columns of a table that is taking rows of its own.
fn copying(ledger: &Ledger, table: u32) -> Option<(TableName, &[String])> {
    let entry = ledger.table(table)?;
    let Stage::Copying(Copying { columns: Some(columns), .. }) = &entry.stage else { return None };
    Some((entry.table.target(), columns))
}
