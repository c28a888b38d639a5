//! The destination's half of a comparison. It runs beside the stream, and takes in what capture sends.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use millrace_model::{
    Fault, Id, Result,
    compare::{Ask, Compared, Comparison, NotCompared, Ranges},
};
use millrace_queue::{Messages, Queues, complete};
use millrace_schedule::{Examined, Examiner, Unfit};
use millrace_store::Store;
use millrace_wire::{CompareStart, LoadEntry, LoadReader, Rows};
use tokio::sync::{oneshot, watch};

const ANSWER_EVERY: Duration = Duration::from_millis(250);

/// What the stream hands over once it has come to the snapshot.
pub(crate) type Opened = (Box<dyn Examiner>, Vec<Examined>);

pub(crate) struct Outcome {
    pub compared: Compared,
    /// The tables that the destination lacks, and that a repair is to load.
    pub missing: Vec<u32>,
}

pub(crate) struct Exchange {
    pub store: Store,
    pub queues: Arc<dyn Queues>,
    pub stream: Id,
    pub name: String,
    pub queue: String,
    pub ask: Ask,
    pub asked: Comparison,
    /// How long the stream can wait for the snapshot.
    pub patience: Duration,
    /// It fails rather than leave a table out, as a load and a switchover's copy must.
    pub must_be_whole: bool,
}

struct Inflow {
    messages: Box<dyn Messages>,
    reader: LoadReader,
    round: u64,
    offset: watch::Sender<u64>,
}

fn out_of_step() -> Fault {
    Fault::passing("capture has started the comparison again, or its queue has lost a part")
}

impl Inflow {
    async fn next(&mut self) -> Result<LoadEntry> {
        loop {
            let message = self.messages.next().await?;
            self.offset.send_replace(message.offset + 1);
            match self
                .reader
                .push(&message.payload)
                .map_err(|unreadable| unreadable.fault().unwrap_or_else(out_of_step))?
            {
                Some((_, LoadEntry::Compare { round, start: Err(fault) })) if round == self.round => return Err(fault),
                Some((_, entry)) => return Ok(entry),
                None => {}
            }
        }
    }

    async fn start(&mut self) -> Result<CompareStart> {
        loop {
            if let LoadEntry::Compare { round, start } = self.next().await?
                && round == self.round
            {
                return start;
            }
        }
    }

    /// Hands the examiner one table's rows, or passes over them.
    async fn rows(&mut self, mut examiner: Option<&mut dyn Examiner>, examined: &Examined) -> Result<()> {
        let mut due = 0;
        loop {
            match self.next().await? {
                LoadEntry::Rows(Rows { table, before, count, last, data, .. })
                    if table == examined.table.id && before == due =>
                {
                    if let Some(examiner) = &mut examiner {
                        examiner.take_rows(examined, data).await?;
                    }
                    due += count;
                    if last {
                        return Ok(());
                    }
                }
                _ => return Err(out_of_step()),
            }
        }
    }
}

impl Exchange {
    pub(crate) async fn run(
        self,
        started: oneshot::Sender<CompareStart>,
        opened: oneshot::Receiver<Opened>,
    ) -> Result<Outcome> {
        let (queues, queue) = (&*self.queues, &self.queue);
        queues.create(queue).await?;
        let end = queues.offsets(queue).await?.end;
        let messages = queues.read(queue, end).await?;
        let round = self.store.open_exchange(&self.stream, &self.ask).await?;
        let (offset, taken) = watch::channel(end);
        let mut inflow = Inflow { messages, reader: LoadReader::default(), round, offset };
        let outcome = tokio::select! {
            outcome = self.examine(&mut inflow, started, opened) => outcome,
            fault = self.keep_answering(round, taken.clone()) => fault.map(|never| match never {}),
            never = complete(queues, queue, Duration::ZERO, taken.clone()) => match never {},
        };
        self.store.close_exchange(&self.stream).await?;
        // What is left goes with the next comparison.
        let _ = queues.trim(queue, u64::MAX, Duration::ZERO).await;
        outcome
    }

    async fn keep_answering(&self, round: u64, taken: watch::Receiver<u64>) -> Result<Infallible> {
        loop {
            tokio::time::sleep(ANSWER_EVERY).await;
            let offset = *taken.borrow();
            self.store.answer(round, offset, None).await?;
        }
    }

    async fn examine(
        &self,
        inflow: &mut Inflow,
        started: oneshot::Sender<CompareStart>,
        opened: oneshot::Receiver<Opened>,
    ) -> Result<Outcome> {
        let late = |_| {
            Fault::blocked(
                format!("the source gave no snapshot within {} seconds", self.patience.as_secs()),
                "See that capture runs and that no transaction stays open on the source's server, and try again.",
            )
        };
        let _ = started.send(tokio::time::timeout(self.patience, inflow.start()).await.map_err(late)??);
        let (mut examiner, tables) =
            opened.await.map_err(|_| Fault::passing("the stream has changed since the snapshot"))?;
        let mut has_digests = self.ask.with_schema;
        while let Some(objects) = examiner.objects().filter(|_| has_digests) {
            let LoadEntry::Digests(digests) = inflow.next().await? else { return Err(out_of_step()) };
            objects.compare_digests(&digests).await?;
            has_digests = !digests.is_empty();
        }
        let (mut unfit, mut missing) = (Vec::new(), Vec::new());
        for examined in &tables {
            let Some(why) = examiner.unfit(examined).await? else { continue };
            let (id, load) = (
                examined.table.id,
                format!("`millrace load {} --table {}`", self.name, examined.table.name.shell_word()),
            );
            unfit.push(id);
            let reason = match why {
                Unfit::Missing if self.asked.mends && !self.must_be_whole => {
                    missing.push(id);
                    continue;
                }
                Unfit::Missing => format!("it does not exist at the destination. Run {load}."),
                Unfit::Columns(how) => {
                    format!("{how} at the destination. Make it match the source's, or drop it and run {load}.")
                }
            };
            let not_compared = NotCompared::new(examined.table.target(), reason);
            if self.must_be_whole {
                return Err(Fault::blocked(not_compared, ""));
            }
            examiner.found().not_compared.push(not_compared);
        }
        let mut differing = BTreeMap::new();
        for examined in tables.iter().filter(|examined| examined.compared.hashing.is_some()) {
            let is_fit = !unfit.contains(&examined.table.id);
            let ours = if is_fit { examiner.sums(examined).await? } else { None };
            match inflow.next().await? {
                LoadEntry::Sums { table, sums } if table == examined.table.id => differing
                    .extend(Ranges::differing(&sums, ours.as_deref()).filter(|_| is_fit).map(|ranges| (table, ranges))),
                _ => return Err(out_of_step()),
            }
        }
        self.store.answer(inflow.round, 0, Some(&differing)).await?;
        for examined in &tables {
            let ranges = differing.get(&examined.table.id);
            if ranges.is_none() && examined.compared.hashing.is_some() {
                continue;
            } else if unfit.contains(&examined.table.id) {
                inflow.rows(None, examined).await?;
            } else {
                inflow.rows(Some(&mut *examiner), examined).await?;
                examiner.compare(examined, ranges).await?;
            }
        }
        Ok(Outcome { compared: examiner.finish(&self.asked), missing })
    }
}
