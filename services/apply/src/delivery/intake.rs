//! Taking in the load queue. Each entry is harmless when repeated, so its offset may be saved late.

use bytes::Bytes;
use futures_util::FutureExt;
use millrace_model::{Reservation, Result, TableName};
use millrace_queue::{Message, Messages};
use millrace_schedule::{Chunk, Copying, Ledger, Stage};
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
    _memory: Reservation,
}

impl Intake {
    pub async fn next(&mut self) -> Result<Message> {
        self.messages.next().await
    }
}

/// Chunks of one table that go into one COPY.
#[derive(Default)]
struct Gathered {
    table: u32,
    chunks: Vec<Bytes>,
}

impl Delivery<'_> {
    pub(super) async fn open_or_close_intake(&mut self) -> Result<()> {
        if !self.ledger.awaits_rows() {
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
            self.intake = Some(Intake { messages, reader: LoadReader::default(), in_attempt: false, _memory });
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
                self.take_entry(attempt, entry, &mut gathered).await?;
            }
            self.load_offset = message.offset + 1;
            taken += 1;
            let has_room = taken < ENTRIES_PER_COMMIT && self.memory.try_grow(&mut memory, (taken + 1) * ENTRY_BYTES);
            if let Some(intake) = self.intake.as_mut().filter(|_| has_room) {
                next = intake.next().now_or_never().transpose()?;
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
            LoadEntry::Start(start) => {
                self.commit().await?;
                self.start_attempt(attempt, start).await?;
            }
            LoadEntry::End { request } => self.ledger.served(request),
            LoadEntry::Rows { table, before, count, last, data } => {
                let Chunk::Take { clear } = self.ledger.chunk(table, attempt, before, count) else { return Ok(()) };
                if let (Some(replace), Some((name, _))) = (clear, copying(&self.ledger, table)) {
                    self.sink.clear(name, replace).await?;
                }
                gathered.table = table;
                gathered.chunks.extend((count > 0).then_some(data));
                self.counters.rows.add(count);
                if last {
                    self.copy(gathered).await?;
                    self.ledger.copied(table);
                }
            }
        }
        Ok(())
    }

    async fn start_attempt(&mut self, attempt: u64, start: LoadStart) -> Result<()> {
        let takers = self.ledger.takers(attempt, start.request, start.snapshot, &start.tables);
        if takers.is_empty() {
            return Ok(());
        }
        let taken: Vec<u32> = takers.iter().map(|entry| entry.table.id).collect();
        self.reporter.set_notes(self.sink.prepare(&start.blueprint, &takers, &start.slot).await?);
        for table in start.blueprint.tables().filter(|table| taken.contains(&table.id)) {
            self.ledger.start_copy(table, attempt, start.snapshot);
        }
        self.commit().await
    }

    async fn copy(&mut self, gathered: &mut Gathered) -> Result<()> {
        let Gathered { table, chunks } = std::mem::take(gathered);
        match copying(&self.ledger, table) {
            Some((name, columns)) if !chunks.is_empty() => self.sink.copy(name, columns, chunks).await,
            _ => Ok(()),
        }
    }
}

/// The name and columns of a table that is taking rows of its own.
fn copying(ledger: &Ledger, table: u32) -> Option<(&TableName, &[String])> {
    let entry = ledger.table(table)?;
    let Stage::Copying(Copying { columns: Some(columns), .. }) = &entry.stage else { return None };
    Some((&entry.table.name, columns))
}
