//! The stream's part in comparisons, which it carries out one at a time.
//!
//! For an operator's, it waits for the source's snapshot, comes to exactly there, and goes on once the
//! destination's has been opened. Tables that are to be mended stay there, and catch up afterwards.
//! Mixed tables take no changes anyway, so for them the stream only has to have passed the snapshot.

use std::{collections::BTreeSet, time::Duration};

use millrace_model::{
    Code, Conflict, Fault, Op, Position, Result, TableRef,
    compare::{Ask, ComparedTable, Comparison, SchemaDifference, Scope, SourceSchema},
    report::Phase,
    schema::{Kind, SchemaChange},
};
use millrace_schedule::{Altered, Examined, Examiner, Stage};
use millrace_wire::CompareStart;
use tokio::{sync::oneshot, task::JoinSet, time::Instant};

use super::Delivery;
use crate::exchange::{Exchange, Opened, Outcome};

const LONGEST_HOLD: Duration = Duration::from_secs(30);
/// A marker that takes longer is held up by something that a stream's verdict names.
const MARKER_PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(500);
const MOST_TRIES: u32 = 10;
/// So many looks at a schema that keeps changing are taken to show what an exact one would.
const MOST_INEXACT_LOOKS: u32 = 4;

enum Step {
    Asked(oneshot::Receiver<CompareStart>),
    Started(CompareStart),
    Examining(Position),
}

struct Running {
    /// `None` for mixed tables.
    number: Option<u64>,
    asked: Comparison,
    /// Those whose rows are compared.
    tables: Vec<u32>,
    /// All that the source has been told of.
    carried: Vec<u32>,
    step: Step,
    opened: Option<oneshot::Sender<Opened>>,
    task: JoinSet<Result<Outcome>>,
}

#[derive(Default)]
pub(crate) struct Comparisons {
    /// Operators', oldest first.
    pending: Vec<(u64, Comparison)>,
    running: Option<Running>,
    tries: u32,
    /// The objects that have differed at each look so far, while the source's schema was changing, and how many looks those were.
    suspects: (Vec<String>, u32),
    retry_at: Option<Instant>,
    scheduled_at: Option<Instant>,
    /// The next one begins then, whether its marker has come or not.
    marker_due_at: Option<Instant>,
}

pub(crate) enum News {
    Ended(Box<Result<Outcome>>),
    Scheduled,
    /// Something may be due.
    Other,
}

async fn until(moment: Option<Instant>) {
    match moment {
        Some(moment) => tokio::time::sleep_until(moment).await,
        None => std::future::pending().await,
    }
}

impl Comparisons {
    /// Cancelling it loses nothing.
    pub(crate) async fn next(&mut self) -> News {
        let Some(running) = &mut self.running else {
            return tokio::select! {
                () = until(self.retry_at) => { self.retry_at = None; News::Other }
                () = until(self.scheduled_at) => News::Scheduled,
                () = until(self.marker_due_at.filter(|due| *due > Instant::now())) => News::Other,
            };
        };
        if let Step::Asked(started) = &mut running.step
            && !started.is_terminated()
            && let Ok(start) = started.await
        {
            running.step = Step::Started(start);
            return News::Other;
        }
        News::Ended(Box::new(
            running
                .task
                .join_next()
                .await
                .expect("there is one task")
                .unwrap_or_else(|error| Err(Fault::passing(error))),
        ))
    }

    /// PostgreSQL describes an object as it is now, so one that a migration has changed since the snapshot seems to differ.
    /// Keeps the differences that every look has shown, and fails if it takes another look to trust them.
    fn clear_suspects(&mut self, differences: &mut Vec<SchemaDifference>) -> Result<()> {
        let (suspects, looks) = &mut self.suspects;
        differences.retain(|difference| *looks == 0 || suspects.contains(&difference.object));
        (*suspects, *looks) = (differences.iter().map(|difference| difference.object.clone()).collect(), *looks + 1);
        match differences.is_empty() || *looks >= MOST_INEXACT_LOOKS {
            true => Ok(()),
            false => Err(Fault::passing("the source's schema has changed while it was being read")),
        }
    }

    fn aligning(&self) -> Option<&Step> {
        self.running
            .as_ref()
            .filter(|running| running.number.is_some() && running.opened.is_some())
            .map(|running| &running.step)
    }

    pub(crate) fn holds_stream(&self) -> bool {
        matches!(self.aligning(), Some(Step::Asked(_)))
    }

    /// The snapshot that the stream is to come to, and not pass.
    pub(crate) fn limit(&self) -> Option<Position> {
        if let Some(Step::Started(start)) = self.aligning() { Some(start.snapshot) } else { None }
    }

    /// The operator's comparison that is running, or is next.
    pub(crate) fn pending_number(&self) -> Option<u64> {
        self.pending.first().map(|(number, _)| *number)
    }

    pub(crate) fn last_number(&self) -> u64 {
        self.pending.last().map_or(0, |(number, _)| *number)
    }

    /// The examiner's locks would hold such a change up, and its tables have to come to it first.
    pub(crate) fn check_untouched_by(&self, change: &SchemaChange) -> Result<()> {
        let Some(Running { tables, step: Step::Examining(_), .. }) = &self.running else { return Ok(()) };
        let keys = change.objects.iter().flat_map(|object| [Some(object.key), object.whole]).flatten();
        let touches = keys.chain(change.dropped.iter().map(|dropped| dropped.key)).any(|key| tables.contains(&key.1))
            || change.objects.iter().any(|object| matches!(object.kind, Kind::Type | Kind::Domain | Kind::Composite));
        if touches {
            Err(Fault::passing("the schema has changed during a comparison, which starts again"))
        } else {
            Ok(())
        }
    }
}

impl Delivery<'_> {
    pub(super) async fn read_comparisons(&mut self) -> Result<()> {
        let before = self.comparisons.pending_number();
        self.comparisons.pending = self.store.pending_comparisons(&self.stream.id).await?;
        // One that has been given up must not hold the stream, or a snapshot, any longer.
        if before.is_some() && before != self.comparisons.pending_number() {
            let Comparisons { running, tries, suspects, marker_due_at, .. } = &mut self.comparisons;
            (*tries, *suspects, *marker_due_at) = Default::default();
            if let Some(given_up) = running.take_if(|running| running.number == before) {
                if given_up.asked.scope == Scope::Unlogged {
                    self.ledger.owe_finish();
                }
                drop(given_up);
                self.store.close_exchange(&self.stream.id).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn schedule_diffs(&mut self) -> Result<()> {
        if let Some(every) = self.stream.settings.diff_every.filter(|_| self.ledger.terms.mends) {
            let age = self.store.last_diff(&self.stream.id).await?.map_or(every.0, |last| last.age);
            self.comparisons.scheduled_at = Instant::now().checked_add(every.0.saturating_sub(age));
        }
        Ok(())
    }

    /// Whether conflicts in this table are left to a comparison.
    pub(super) fn will_be_mended(&self, table: u32) -> bool {
        let mut mends = self.comparisons.pending.iter().filter(|(_, asked)| asked.mends_rows());
        self.ledger.table(table).is_some_and(|entry| {
            entry.by_hand
                || entry.stage == Stage::Mixed
                || self.ledger.can_mend(entry) && mends.any(|(_, asked)| asked.takes(&entry.table))
        })
    }

    pub(super) fn mends_any(&self) -> bool {
        self.comparisons.pending.iter().any(|(_, asked)| asked.mends_rows())
            || self.ledger.phase() == Phase::Loading && self.ledger.tables().any(|entry| entry.by_hand)
    }

    /// Makes sure that this row is among those that are mended.
    pub(super) async fn leave_to_mending(&mut self, table: u32, conflict: &Conflict) -> Result<()> {
        let Some(entry) = self.ledger.table(table).cloned() else { return Ok(()) };
        if entry.by_hand || entry.stage == Stage::Mixed {
            self.ledger.doubt(table);
            return Ok(());
        }
        self.ledger.owe_repair();
        let covers = |asked: &Comparison| {
            asked.mends_rows() && asked.takes(&entry.table) && (!asked.is_partial() || asked.lists(&conflict.key))
        };
        if !self.comparisons.pending.iter().any(|(_, asked)| covers(asked)) {
            let pattern = entry.table.name.to_string().parse().map_err(Fault::passing)?;
            self.store
                .add_comparison(
                    &self.stream.id,
                    &Comparison { tables: vec![pattern], mends: true, ..Comparison::default() },
                )
                .await?;
            self.reporter.add_notes(vec![Code::Adapted.finding(format!(
                "all of {} is repaired, since it met a conflict during a load of some rows.",
                entry.table.name
            ))]);
            self.read_comparisons().await?;
        }
        Ok(())
    }

    /// Begins the next that can begin, and opens the destination for one whose snapshot the stream has come to.
    pub(super) async fn advance_comparisons(&mut self) -> Result<()> {
        match &self.comparisons.running {
            None if self.comparisons.retry_at.is_none() => self.begin_comparison(),
            Some(Running { step: Step::Started(start), opened: Some(_), .. })
                if start.snapshot <= self.ledger.progress().done.at =>
            {
                return self.open_examiner(start.clone()).await;
            }
            Some(Running { step: Step::Examining(_), asked, tables, .. }) if asked.mends => {
                let stands = |id: &u32| self.ledger.table(*id).is_none_or(|entry| !entry.stage.awaits_rows());
                return tables
                    .iter()
                    .all(stands)
                    .then_some(())
                    .ok_or_else(|| Fault::passing("a table that was being mended must be loaded"));
            }
            _ => {}
        }
        Ok(())
    }

    fn begin_comparison(&mut self) {
        let mixed = if self.ledger.phase() == Phase::Live { Vec::new() } else { self.ledger.mixed() };
        let (number, asked, ids) = match self.comparisons.pending.first().filter(|_| mixed.is_empty()) {
            Some((number, asked)) => {
                let Some(mut live) = self.ledger.live_tables() else { return };
                let due = *self.comparisons.marker_due_at.get_or_insert_with(|| Instant::now() + MARKER_PATIENCE);
                if self.ledger.progress().marker < asked.marker && Instant::now() < due {
                    return;
                }
                live.retain(|id| {
                    self.ledger.table(*id).is_some_and(|entry| {
                        asked.scope.has_rows() && self.ledger.can_mend(entry) && asked.takes(&entry.table)
                    })
                });
                (Some(*number), asked.clone(), live)
            }
            None if mixed.is_empty() => return,
            None => (None, Comparison { mends: true, ..Comparison::default() }, mixed),
        };
        let compared: BTreeSet<u32> = ids.iter().copied().collect();
        let all = self.ledger.tables().map(|entry| entry.table.clone());
        let (mut tables, others): (Vec<_>, Vec<_>) = all.partition(|table| compared.contains(&table.id));
        tables.extend(asked.unlogged.clone());
        let is_postgres = self.stream.settings.url.is_postgres();
        let with_schema = is_postgres && asked.scope.has_objects();
        let with_large_objects = with_schema && asked.tables.is_empty();
        let ask = Ask {
            tables,
            others,
            keys: asked.keys.clone(),
            mends: asked.mends_rows(),
            with_generated: is_postgres && number.is_some(),
            with_schema,
            with_views: with_large_objects && asked.scope != Scope::Readiness,
            with_large_objects,
        };
        let exchange = Exchange {
            store: self.store.clone(),
            queues: self.shared_queues.clone(),
            stream: self.stream.id.clone(),
            queue: self.stream.comparison_queue(&self.store.installation),
            ask,
            name: self.stream.name(),
            must_be_whole: number.is_none() || asked.is_partial() || asked.scope == Scope::Unlogged,
            asked: asked.clone(),
            patience: if number.is_some() { LONGEST_HOLD } else { Duration::MAX },
        };
        let ((started, start), (opened, open), mut task) = (oneshot::channel(), oneshot::channel(), JoinSet::new());
        task.spawn(exchange.run(started, open));
        // Batches that agents have begun would keep a snapshot on their server waiting.
        self.rewind |= number.is_some();
        let carried = self.ledger.tables().map(|entry| entry.table.id).collect();
        self.comparisons.running =
            Some(Running { number, asked, tables: ids, carried, step: Step::Asked(start), opened: Some(opened), task });
    }

    async fn open_examiner(&mut self, CompareStart { snapshot, tables, schema }: CompareStart) -> Result<()> {
        let Some(running) = &mut self.comparisons.running else { return Ok(()) };
        let (Some(opened), is_operators, asked) =
            (running.opened.take(), running.number.is_some(), running.asked.clone())
        else {
            return Ok(());
        };
        let stage = if is_operators { Stage::Live } else { Stage::Mixed };
        let examined = |compared: ComparedTable| {
            let logged = self.ledger.table(compared.id).filter(|entry| entry.stage == stage).map(|entry| &entry.table);
            let table = logged.or(asked.unlogged.iter().find(|table| table.id == compared.id))?.clone();
            // A load has taken away what a rule had kept.
            let rule =
                table.binding.as_ref().filter(|_| is_operators).map(|binding| binding.rule.clone()).unwrap_or_default();
            Some(Examined { table, compared, omissions: rule.omissions(), takes_updates: rule.passes(Op::Update) })
        };
        let is_in_place =
            self.ledger.can_compare_at(snapshot) && (!is_operators || self.ledger.progress().done.at == snapshot);
        // A load leaves objects for later.
        let is_in_place = is_in_place && (schema.is_none() || self.ledger.phase() == Phase::Live);
        let Some(examined) = tables.into_iter().map(examined).collect::<Option<Vec<_>>>().filter(|_| is_in_place)
        else {
            return Ok(());
        };
        let (tables, ids): (Vec<_>, Vec<_>) = examined.iter().map(|it| (&it.table, it.table.id)).unzip();
        let examiner = match self.examine(&tables, &asked, schema.as_deref(), snapshot).await {
            Ok(examiner) => examiner,
            Err(fault) => {
                self.store.close_exchange(&self.stream.id).await?;
                return self.end_comparison(Err(fault)).await;
            }
        };
        if asked.mends && is_operators && !tables.is_empty() {
            self.sink.untie(&tables, snapshot).await?;
            match asked.scope {
                Scope::Unlogged => {}
                _ => self.ledger.hold_for_mending(&ids),
            }
            self.commit().await?;
        }
        self.comparisons.running.iter_mut().for_each(|running| running.step = Step::Examining(snapshot));
        let _ = opened.send((examiner, examined));
        Ok(())
    }

    /// The schemas are compared at once, while the stream stands at the snapshot.
    async fn examine(
        &mut self,
        tables: &[&TableRef],
        asked: &Comparison,
        schema: Option<&SourceSchema>,
        snapshot: Position,
    ) -> Result<Box<dyn Examiner>> {
        let mut examiner = self.sink.examine(tables, asked).await?;
        let Some((schema, objects)) = schema.zip(examiner.objects()) else { return Ok(examiner) };
        let carried = self.comparisons.running.as_ref().map_or(&[][..], |running| &running.carried);
        objects.compare_schema(schema, &self.ledger, carried, snapshot).await?;
        if !schema.description.exact {
            self.comparisons.clear_suspects(&mut examiner.found().schema)?;
        }
        Ok(examiner)
    }

    pub(super) async fn take_news(&mut self, news: News) -> Result<()> {
        match news {
            News::Ended(outcome) => self.end_comparison(*outcome).await,
            News::Scheduled => {
                let every = self.stream.settings.diff_every;
                self.comparisons.scheduled_at = every.and_then(|every| Instant::now().checked_add(every.0));
                if self.comparisons.pending.is_empty() {
                    let asked = Comparison { scope: Scope::RowsAndObjects, ..Comparison::default() };
                    self.store.add_comparison(&self.stream.id, &asked).await?;
                }
                self.read_comparisons().await
            }
            News::Other => Ok(()),
        }
    }

    async fn end_comparison(&mut self, outcome: Result<Outcome>) -> Result<()> {
        let missing = outcome.as_ref().map(|own| own.missing.clone()).unwrap_or_default();
        let mut outcome = outcome.map(|own| own.compared);
        let Some(Running { number, asked, tables, step, .. }) = self.comparisons.running.take() else { return Ok(()) };
        self.comparisons.tries += 1;
        self.modes.forget_ends();
        let goes_again = outcome
            .as_ref()
            .is_err_and(|fault| fault.is_passing() && (number.is_none() || self.comparisons.tries < MOST_TRIES));
        let mut repairs =
            self.comparisons.pending.iter().filter(|(_, asked)| asked.mends_rows()).map(|(own, _)| Some(*own));
        if number.is_some() && asked.mends_rows() && !goes_again && repairs.all(|own| own == number) {
            self.ledger.repairs_ended(outcome.as_ref().err().map(|fault| &*fault.cause));
        }
        self.ledger.release_mending();
        if asked.scope == Scope::Unlogged {
            self.ledger.owe_finish();
        }
        if let Some(found) = outcome.as_mut().ok().filter(|_| !missing.is_empty()) {
            let tables = missing.iter().filter_map(|id| self.ledger.table(*id));
            found.mended.extend(tables.map(|it| {
                SchemaDifference::new(format!("table {}", it.table.target()), "it was missing, and has been loaded")
            }));
            let at = self.ledger.progress().done.at;
            self.ledger.altered(&Altered { replace: missing, needs_description: true, ..Altered::default() }, at);
        }
        if let (None, Step::Examining(snapshot), Ok(_)) = (number, step, &outcome) {
            self.ledger.mended(&tables, snapshot);
        }
        self.commit().await?;
        match (number, &outcome) {
            (_, Err(fault)) if goes_again => {
                tracing::warn!("{}: a comparison starts again: {fault}", self.stream.name());
                self.comparisons.retry_at = Some(Instant::now() + RETRY * self.comparisons.tries.min(MOST_TRIES));
                return Ok(());
            }
            (None, Err(fault)) => {
                return Err(Fault {
                    remedy: format!("{} Then run `millrace resume {}`.", fault.remedy, self.stream.name()),
                    ..fault.clone()
                });
            }
            (None, Ok(_)) => {}
            (Some(number), _) => {
                let is_of_all = tables.len()
                    == self.ledger.tables().filter(|entry| self.ledger.can_mend(entry)).count()
                    && asked.scope.has_rows()
                    && !asked.is_partial();
                let remaining =
                    outcome.as_ref().ok().filter(|_| is_of_all).map(|found| if asked.mends { 0 } else { found.total });
                match (&outcome, remaining) {
                    (Err(fault), _) => tracing::warn!("{}: a comparison has failed: {fault}", self.stream.name()),
                    (_, Some(rows @ 1..)) => {
                        tracing::warn!("{}: a diff has found {rows} rows differing", self.stream.name())
                    }
                    _ => {}
                }
                let compared: Vec<_> =
                    tables.iter().filter_map(|id| self.ledger.table(*id)).map(|entry| &entry.table).collect();
                self.reporter.compared(&asked, &compared, &outcome);
                self.reporter.flush().await?;
                self.store.end_comparison(number, &outcome, remaining).await?;
            }
        }
        self.comparisons.tries = 0;
        self.read_comparisons().await
    }
}
