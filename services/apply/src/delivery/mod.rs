//! One stream's loop: transactions, load entries and finished index builds, one at a time.
//!
//! Each step ends in one commit of rows and ledger, and the loop never waits with a transaction
//! open, except briefly for the next part of a large one. Batches that agents have begun are always
//! next in line. Creating a slot waits for every open
//! transaction on its server, and the destination may share that server.

mod batch;
mod comparisons;
mod crew;
mod feed;
mod intake;
mod meters;
mod modes;
mod patience;
mod refusals;
mod requests;
mod resend;
mod signals;
mod transactions;
mod writing;

use std::{
    collections::BTreeSet,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use futures_util::future::OptionFuture;
use millrace_kafka::{Read, Reading};
use millrace_model::{
    Budget, Fault, Finding, Position, Result, Secrets, definitions::Mode, report::Phase, request::Request,
};
use millrace_queue::{Follower, Message, Queues};
use millrace_schedule::{Durability, Ledger, Ticket, nothing_to_build};
use millrace_store::{Node, Plan, Store, StreamPlan};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, Interval},
};

use crate::reporter::Reporter;
use comparisons::{Comparisons, News};
use crew::{Agent, Crew};
use feed::{Feed, Next};
use intake::Intake;
use meters::Meters;
use modes::Modes;

/// With nothing to do for this long, the fault that ended the last worker counts as gone.
const QUIET: Duration = Duration::from_secs(1);
/// How soon commits are made durable, and how long agents without work keep their connections.
const TIDY_AFTER: Duration = Duration::from_secs(3);
/// An idle stream commits too, and so finds a database that is down or has been restored.
const VERIFY_EVERY: Duration = Duration::from_secs(10);
/// A frame that is being read, and a connection's buffers.
pub(crate) const STREAM_BYTES: usize = 2 << 20;

/// The agent whose turn it is. There is none while the turn passes from one to the next.
struct Lead(Option<Agent>);

impl Deref for Lead {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        self.0.as_ref().expect("an agent has the turn")
    }
}

impl DerefMut for Lead {
    fn deref_mut(&mut self) -> &mut Agent {
        self.0.as_mut().expect("an agent has the turn")
    }
}

pub(crate) struct Delivery<'a> {
    node: &'a Node,
    store: &'a Store,
    memory: &'a Budget,
    secrets: &'a Arc<dyn Secrets>,
    queues: &'a dyn Queues,
    shared_queues: &'a Arc<dyn Queues>,
    stream: &'a StreamPlan,
    reporter: &'a Reporter,
    sink: Lead,
    ledger: Ledger,
    /// Reading has to start again from the ledger's cursor.
    rewind: bool,
    /// The last commit is not known to be durable.
    unsynced: bool,
    /// A large transaction was rolled back because its parts stopped coming.
    stalled: bool,
    /// The open transaction has changed the schema, or the ledger beyond its progress.
    has_altered: bool,
    /// The destination has refused a schema change, and a changed rule lies ahead that may be the remedy.
    has_refused_outdated: bool,
    /// Before the last try of a transaction that has to wait.
    pause: Duration,
    intake: Option<Intake>,
    load_offset: u64,
    builds: JoinSet<Result<(u32, Position, Vec<Finding>)>>,
    /// Their tables.
    building: BTreeSet<u32>,
    comparisons: Comparisons,
    modes: Modes,
    /// The transaction whose recorded conflict still says that it stopped the stream.
    open_conflict: Option<u64>,
    /// A request that has been read, and waits for its turn.
    deferred: Option<(Ticket, Request)>,
    needed: watch::Sender<u64>,
    meters: Meters<'a>,
}

enum Input {
    Stream(Next),
    Load(Message),
    Built((u32, Position, Vec<Finding>)),
    Comparison(News),
    /// An operator has asked for a comparison.
    Asked,
    Request(Read),
    Heartbeat,
    Quiet,
    Tidy,
}

impl<'a> Delivery<'a> {
    /// Carries out new load orders, and reports where the stream stands.
    pub(crate) async fn new(
        node: &'a Node,
        queues: &'a Arc<dyn Queues>,
        stream: &'a StreamPlan,
        sink: Agent,
        ledger: Ledger,
        reporter: &'a Reporter,
    ) -> Result<Self> {
        let load_offset = *reporter.load_offset().borrow();
        let mut delivery = Self {
            store: &node.store,
            memory: &node.memory,
            secrets: &node.secrets,
            deferred: None,
            node,
            queues: &**queues,
            shared_queues: queues,
            stream,
            reporter,
            sink: Lead(Some(sink)),
            needed: watch::Sender::new(ledger.needed_from()),
            ledger,
            rewind: false,
            unsynced: false,
            stalled: false,
            has_altered: false,
            has_refused_outdated: false,
            pause: Duration::ZERO,
            intake: None,
            load_offset,
            builds: JoinSet::new(),
            building: BTreeSet::new(),
            comparisons: Comparisons::default(),
            modes: Modes::default(),
            open_conflict: node.store.open_conflict(&stream.id).await?,
            meters: Meters::new(stream.name(), reporter),
        };
        delivery.commit().await?;
        Ok(delivery)
    }

    /// The first message of the stream queue that the committed ledger still needs.
    pub(crate) fn needed(&self) -> watch::Receiver<u64> {
        self.needed.subscribe()
    }

    /// Returns only with a fault.
    pub(crate) async fn run(&mut self) -> Result<()> {
        let queue = self.stream.stream_queue(&self.store.installation);
        self.queues.create(&queue).await?;
        self.look_for_missing_end(&queue).await?;
        let mut verify = tokio::time::interval_at(Instant::now() + VERIFY_EVERY, VERIFY_EVERY);
        let (mut quiet_at, mut tidy_at) = (Some(Instant::now() + QUIET), None);
        let mut feed = self.open_feed(&queue).await?;
        let (requests, mut heartbeat) = (self.open_requests().await?, self.heartbeat());
        self.read_comparisons().await?;
        self.schedule_diffs().await?;
        let (node, id, mut heard) = (self.node, &self.stream.id, 0);
        let source = &self.stream.capture;
        let is_source_lost = |plan: &Plan| plan.capture(source).is_some_and(|own| own.lost.is_some());
        let mut was_source_lost = false;
        let mut given_up = None;
        let mut stopped_at = match self.reporter.was_stopped() {
            true => Some((self.headway(), self.store.routed_sequence(self.stream).await?)),
            false => None,
        };
        loop {
            self.advance_load(&mut feed.crew).await?;
            self.advance_comparisons().await?;
            if self.answer_requests().await? {
                continue;
            }
            if self.rewind {
                feed = self.open_feed(&queue).await?;
            }
            if self.unsynced || feed.crew.has_idle_agents() {
                tidy_at.get_or_insert_with(|| Instant::now() + TIDY_AFTER);
            }
            let (is_held, request) = (
                self.is_held() || self.comparisons.holds_stream(),
                requests.as_ref().filter(|_| self.deferred.is_none()).map(Reading::next),
            );
            feed.limit = self.awaited_snapshot().or(self.comparisons.limit());
            heard = self.comparisons.last_number().max(heard);
            let newest = |plan: &Plan| plan.comparisons_of(id).map(|pending| pending.number).max().unwrap_or(0);

            let awaited = self.comparisons.pending_number().filter(|number| given_up != Some(*number));
            let is_wanted = |plan: &Plan| plan.comparisons_of(id).any(|pending| Some(pending.number) == awaited);
            let input = tokio::select! {
                next = feed.next(), if !is_held => Input::Stream(next?),
                Some(read) = OptionFuture::from(request) => read?.map_or(Input::Quiet, Input::Request),
                Some(_) = OptionFuture::from(heartbeat.as_mut().map(Interval::tick)) => Input::Heartbeat,
                Some(message) = OptionFuture::from(self.intake.as_mut().and_then(Intake::next)) => Input::Load(message?),
                Some(built) = self.builds.join_next() => Input::Built(built.map_err(Fault::passing)??),
                news = self.comparisons.next() => Input::Comparison(news),
                plan = node.plan_where(|plan| newest(plan) > heard) => { heard = newest(&plan); Input::Asked }
                _ = node.plan_where(|plan| !is_wanted(plan)), if awaited.is_some() => {
                    given_up = awaited;
                    Input::Asked
                }
                _ = node.plan_where(|plan| is_source_lost(plan) != was_source_lost) => {
                    was_source_lost = !was_source_lost;
                    // That it can be read again is told with what comes next, which may be the gap.
                    if was_source_lost { Input::Tidy } else { Input::Quiet }
                }
                Some(()) = OptionFuture::from(quiet_at.map(tokio::time::sleep_until)) => Input::Quiet,
                Some(()) = OptionFuture::from(tidy_at.map(tokio::time::sleep_until)) => Input::Tidy,
                _ = verify.tick(), if self.ledger.terms.has_tables && tidy_at.is_none() => { verify.reset(); Input::Tidy }
            };
            match input {
                Input::Stream(_) if self.stalled => self.rewind = true,
                Input::Stream(next) => self.take(next, &mut feed).await?,
                Input::Load(message) => self.take_load(message).await?,
                Input::Comparison(news) => self.take_news(news).await?,
                Input::Asked => self.read_comparisons().await?,
                Input::Built((table, snapshot, notes)) => {
                    self.building.remove(&table);
                    self.reporter.add_notes(notes);
                    self.ledger.built(table, snapshot);
                    self.commit().await?;
                }
                Input::Request(read) => self.take_request(read).await?,
                Input::Heartbeat => self.beat().await?,
                Input::Quiet => {}
                Input::Tidy => {
                    tidy_at = None;
                    feed.crew.dismiss_unneeded();
                    self.commit().await?;
                }
            }
            let is_due = quiet_at.take().is_some() && stopped_at.is_none();
            // What has stopped the last worker may lie just ahead.
            let has_nothing_ahead =
                |routed: u64| self.ledger.phase() != Phase::Loading && self.ledger.progress().sequence >= routed;
            if stopped_at.take_if(|(headway, routed)| self.is_beyond(*headway) || has_nothing_ahead(*routed)).is_some()
                || is_due
            {
                self.reporter.recovered();
            }
        }
    }

    /// The rows and the tables that its load has brought, and its last transaction.
    fn headway(&self) -> (u64, usize, u64) {
        let tables = || self.ledger.tables();
        let loaded = tables().filter(|entry| !entry.stage.awaits_rows()).count();
        (tables().map(|entry| entry.rows).sum(), loaded, self.ledger.progress().sequence)
    }

    /// Transactions pass a table by while it is loading, and so prove nothing.
    fn is_beyond(&self, (rows, tables, sequence): (u64, usize, u64)) -> bool {
        let now = self.headway();
        now.0 > rows || now.1 > tables || now.2 > sequence && !self.ledger.awaits_load()
    }

    /// A gap shows only with the next entry, so one is asked for if the queue ends too early.
    async fn look_for_missing_end(&mut self, queue: &str) -> Result<()> {
        if self.store.routed_sequence(self.stream).await? > self.ledger.progress().sequence {
            let offsets = self.queues.offsets(queue).await?;
            if self.ledger.cursor().offset.max(offsets.start) >= offsets.end {
                self.store.ask_for_routes(&self.stream.capture).await?;
            }
        }
        Ok(())
    }

    async fn open_feed(&mut self, queue: &str) -> Result<Feed<'a>> {
        (self.rewind, self.stalled) = (false, false);
        let (follower, agents) =
            (Follower::open(self.queues, queue, self.ledger.cursor()).await?, self.stream.settings.agents.get());
        let crew = Crew::new(self.stream.name(), agents, self.sink.recruit());
        let feed = Feed::new(follower, &self.stream.orders, self.memory, agents, crew);
        Ok(if self.ledger.terms.journal { feed.in_few_batches() } else { feed })
    }

    /// Starts whatever the load is ready for.
    async fn advance_load(&mut self, crew: &mut Crew) -> Result<()> {
        self.start_attempt_if_due().await?;
        if std::mem::take(&mut self.has_altered) || self.ledger.phase() == Phase::Loading {
            // They would not see what has been created.
            crew.dismiss();
        }
        if self.ledger.ready_to_finish() {
            self.reporter.add_notes(self.sink.finish(&self.ledger).await?);
            self.ledger.finished();
            self.commit().await?;
        }
        for (entry, snapshot) in self.ledger.to_build() {
            if self.building.len() < self.stream.settings.agents.get() && self.building.insert(entry.table.id) {
                let build = match entry.table.mode() {
                    Mode::Procedure => nothing_to_build(),
                    _ => self.sink.build(&entry.table, snapshot),
                };
                let table = entry.table.id;
                self.builds.spawn(async move { build.await.map(|notes| (table, snapshot, notes)) });
            }
        }
        self.open_or_close_intake().await
    }

    /// Commits the sink's open transaction together with the ledger.
    async fn commit(&mut self) -> Result<()> {
        self.commit_with(Durability::Now).await
    }

    /// The queue keeps what a crash of the destination could undo.
    async fn commit_with(&mut self, durability: Durability) -> Result<()> {
        let obeyed = self.ledger.progress().load_order;
        let aside = self.ledger.obey(&self.stream.orders.loads);
        if !aside.is_empty() {
            let tables: Vec<_> =
                aside.iter().filter_map(|id| self.ledger.table(*id)).map(|entry| &entry.table).collect();
            self.sink.untie(&tables, self.ledger.progress().done.at).await?;
        }
        if self.ledger.progress().load_order > obeyed
            && self.stream.orders.loads.iter().any(|order| order.tables.is_none())
        {
            self.reporter.forget_notes();
        }
        self.rewind |= self.ledger.settle();
        self.tell_news();
        self.save(durability).await
    }

    /// Commits the ledger just as it is.
    async fn save(&mut self, durability: Durability) -> Result<()> {
        self.sink.commit(&self.ledger, durability).await?;
        (self.unsynced, self.pause) = (durability == Durability::Later, Duration::ZERO);
        if let Some(sequence) = self.open_conflict.take_if(|sequence| self.ledger.has_passed(*sequence)) {
            self.store.record_mended(&self.stream.id, sequence).await?;
        }
        self.reporter.committed(&self.ledger, self.load_offset, durability);
        self.ledger.saved();
        if !self.unsynced {
            self.needed.send_replace(self.ledger.needed_from());
        }
        Ok(())
    }
}
