//! The sink together with the checkpoint. Every step of a delivery ends in one commit of both.

use std::ops::{Deref, DerefMut};

use millrace_checkpoint::Checkpoint;
use millrace_connector::{Durability, Sink};
use millrace_model::{FaultCode, Result, report::Phase, schema::SequenceValues};
use millrace_rules::is_current;
use tokio::sync::watch;

use crate::{
    consumers::tell_news,
    delivery::Stream,
    modes::AppendEnds,
    report::{Meters, Reporter},
    store::Record,
};

/// The connection whose turn it is to commit. There is none while the turn passes from one worker to the next.
pub(crate) struct ActiveSink(pub Option<Box<dyn Sink>>);

impl Deref for ActiveSink {
    type Target = Box<dyn Sink>;

    fn deref(&self) -> &Box<dyn Sink> {
        self.0.as_ref().expect("a worker has the turn")
    }
}

impl DerefMut for ActiveSink {
    fn deref_mut(&mut self) -> &mut Box<dyn Sink> {
        self.0.as_mut().expect("a worker has the turn")
    }
}

pub(crate) struct Committer<'a> {
    pub stream: &'a Stream,
    pub reporter: &'a Reporter,
    pub meters: Meters<'a>,
    pub sink: ActiveSink,
    pub checkpoint: Checkpoint,
    /// The first message of the load queue that has not been taken in. It is reported with each commit.
    pub load_offset: u64,
    /// Reading has to start again from the checkpoint's cursor.
    pub needs_rewind: bool,
    /// The schema has changed, which other connections to the destination would not know.
    pub has_altered: bool,
    /// This cache is cleared whenever rows come or go in another way than by the stream's appends.
    pub append_ends: AppendEnds,
    /// The last commit is not known to be durable.
    is_unsynced: bool,
    /// The transaction whose recorded conflict still says that it has stopped the stream.
    open_conflict: Option<u64>,
    needed: watch::Sender<u64>,
}

impl<'a> Committer<'a> {
    pub(crate) async fn new(
        stream: &'a Stream,
        reporter: &'a Reporter,
        sink: Box<dyn Sink>,
        checkpoint: Checkpoint,
    ) -> Result<Self> {
        let load_offset = *reporter.load_offset().borrow();
        Ok(Self {
            stream,
            reporter,
            meters: Meters::new(stream.name(), reporter),
            sink: ActiveSink(Some(sink)),
            needed: watch::Sender::new(checkpoint.progress.log.needed_from()),
            checkpoint,
            load_offset,
            needs_rewind: false,
            has_altered: false,
            append_ends: AppendEnds::new(),
            is_unsynced: false,
            open_conflict: stream.store.open_conflict().await?,
        })
    }

    /// The first message of the stream queue that a durable checkpoint still needs.
    pub(crate) fn needed(&self) -> watch::Receiver<u64> {
        self.needed.subscribe()
    }

    pub(crate) fn is_unsynced(&self) -> bool {
        self.is_unsynced
    }

    /// Whether nobody waits for the next commit to be durable.
    pub(crate) fn is_routine(&self) -> bool {
        self.checkpoint.phase() == Phase::Live && self.open_conflict.is_none()
    }

    /// Whether no table's rule has been changed further on in the stream.
    pub(crate) fn has_current_rules(&self) -> bool {
        self.checkpoint.tables.iter().all(|entry| is_current(&self.stream.plan.row_rules, &entry.table))
    }

    /// Whether this table's rule has been changed further on in the stream, which will load it again. That may be the
    /// very remedy for what the destination refuses now.
    pub(crate) fn has_outdated_rule(&self, table: u32) -> bool {
        self.checkpoint.tables.get(table).is_some_and(|entry| !is_current(&self.stream.plan.row_rules, &entry.table))
    }

    /// Whether this table's mode is `history` or `procedure`.
    pub(crate) fn records_changes(&self, table: u32) -> bool {
        self.checkpoint.tables.get(table).is_some_and(|entry| self.checkpoint.policy.records_changes(&entry.table))
    }

    pub(crate) async fn set_sequences(&mut self, values: &SequenceValues) -> Result<()> {
        if let Some(tables) = self.sink.tables() {
            self.reporter.add_notes(tables.set_sequences(values).await?);
        }
        Ok(())
    }

    /// Commits durably.
    pub(crate) async fn commit(&mut self) -> Result<()> {
        self.commit_with(Durability::Now).await
    }

    /// Carries out new load orders, moves loaded tables on, and commits.
    pub(crate) async fn commit_with(&mut self, durability: Durability) -> Result<()> {
        self.obey_load_orders().await?;
        self.needs_rewind |= self.checkpoint.load().advance_stages();
        if let Some(consumers) = self.sink.consumers() {
            tell_news(consumers, self.stream, &mut self.checkpoint);
        }
        self.save(durability).await
    }

    async fn obey_load_orders(&mut self) -> Result<()> {
        let orders = &self.stream.plan.orders.loads;
        let obeyed = self.checkpoint.progress.load.order;
        let aside = self.checkpoint.load().obey(orders);
        if !aside.is_empty()
            && let Some(sink) = self.sink.tables()
        {
            let tables: Vec<_> =
                aside.iter().filter_map(|id| self.checkpoint.tables.get(*id)).map(|entry| &entry.table).collect();
            sink.drop_foreign_keys(&tables, self.checkpoint.position()).await?;
        }
        if self.checkpoint.progress.load.order > obeyed && orders.iter().any(|order| order.tables.is_none()) {
            self.reporter.forget_notes();
        }
        Ok(())
    }

    /// Commits the checkpoint just as it is. The queue keeps what a crash of the destination could undo.
    pub(crate) async fn save(&mut self, durability: Durability) -> Result<()> {
        self.sink.commit(&self.checkpoint, durability).await?;
        self.is_unsynced = durability == Durability::Later;
        let log = &self.checkpoint.progress.log;
        if let Some(sequence) = self.open_conflict.take_if(|sequence| log.has_passed(*sequence)) {
            self.stream.store.record(Record::ConflictPassed(sequence)).await?;
        }
        self.reporter.committed(&self.checkpoint, self.load_offset, durability);
        if !self.is_unsynced {
            self.needed.send_replace(log.needed_from());
        }
        self.checkpoint.mark_saved();
        Ok(())
    }

    /// Rolls back, and goes back to the checkpoint that the destination has.
    pub(crate) async fn start_over(&mut self) -> Result<()> {
        self.sink.roll_back().await?;
        self.append_ends.clear();
        let claimed = self.sink.claim().await?;
        let before = std::mem::replace(&mut self.checkpoint, claimed);
        self.checkpoint.policy = before.policy;
        // Going on from here would step over what a crash of the destination has undone.
        if self.checkpoint.saved_sequence() != before.saved_sequence() {
            return Err(FaultCode::DestinationRewound.fault("the destination has gone back to an earlier transaction"));
        }
        Ok(())
    }
}
