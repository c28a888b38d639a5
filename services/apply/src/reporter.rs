//! Tells the store and the log where a stream stands, without holding up delivery.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use millrace_model::{
    Finding, Result, TableRef,
    api::State,
    compare::{Compared, Comparison},
    report::{Phase, StreamReport, TableReport, Totals},
};
use millrace_schedule::{Durability, Ledger, TableEntry};
use millrace_store::{Lease, Save, Store, StreamPlan};
use tokio::sync::watch;

use crate::{audit::Owed, progress::Meter};

const SAVE_EVERY: Duration = Duration::from_millis(250);
const MOST_NOTES: usize = 50;
const LOG_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
struct Standing {
    report: StreamReport,
    tables: Option<Arc<Vec<TableReport>>>,
    /// The newest request for rows.
    request: u64,
    recovered: bool,
    owed: Owed,
}

impl Standing {
    /// Someone is waiting for a change in these.
    fn milestones(&self) -> (u64, u64, Phase, u64, bool) {
        (self.report.marker, self.report.passthrough, self.report.phase, self.request, self.recovered)
    }
}

pub(crate) struct Reporter {
    store: Store,
    lease: Lease,
    stream: StreamPlan,
    name: String,
    latest: watch::Sender<Standing>,
    saved: Mutex<Standing>,
    meter: Mutex<Meter>,
    load_offset: watch::Sender<u64>,
}

impl Reporter {
    /// `last` is what an earlier worker reported.
    pub(crate) fn new(store: Store, lease: Lease, stream: &StreamPlan, last: StreamReport) -> Self {
        let saved = Standing {
            report: last.clone(),
            tables: None,
            request: stream.load_request,
            recovered: false,
            owed: Owed::after(&last),
        };
        Self {
            store,
            lease,
            stream: stream.clone(),
            name: stream.name(),
            load_offset: watch::Sender::new(last.load_offset),
            latest: watch::Sender::new(Standing {
                report: StreamReport { revision: stream.revision, ..last },
                ..saved.clone()
            }),
            saved: Mutex::new(saved),
            meter: Mutex::default(),
        }
    }

    /// The load queue's offset as saved, behind which it may be trimmed.
    pub(crate) fn load_offset(&self) -> watch::Receiver<u64> {
        self.load_offset.subscribe()
    }

    /// Withdraws the fault that ended the last worker, with the next report.
    pub(crate) fn recovered(&self) {
        self.latest.send_modify(|standing| {
            standing.recovered = true;
            standing.owed.note_state(standing.report.phase.into(), standing.report.lost.as_ref());
        });
    }

    pub(crate) fn count(&self, add: impl FnOnce(&mut Totals)) {
        self.latest.send_modify(|standing| add(&mut standing.report.totals));
    }

    /// Shows that the stream is moving, which keeps a load from giving up meanwhile.
    pub(crate) fn wrote_parts(&self) {
        self.latest.send_modify(|standing| standing.report.parts += 1);
    }

    /// Until the next commit.
    pub(crate) fn awaits(&self, what: &str) {
        self.latest.send_if_modified(|standing| standing.report.awaits.replace(what.into()).as_deref() != Some(what));
    }

    pub(crate) fn exported(&self, order: u64, snapshot: &str) {
        let exported = Some((order, snapshot.to_owned()));
        self.latest.send_if_modified(|standing| {
            std::mem::replace(&mut standing.report.exported, exported.clone()) != exported
        });
    }

    /// Takes in a ledger that has just been committed.
    pub(crate) fn committed(&self, ledger: &Ledger, load_offset: u64, durability: Durability) {
        let progress = ledger.progress();
        let load = self.meter.lock().unwrap_or_else(PoisonError::into_inner).read(ledger, Instant::now());
        let loading = || (ledger.phase() != Phase::Live).then(|| ledger.tables()).into_iter().flatten();
        let awaits_hand = ledger.phase() != Phase::Live && ledger.awaits_hand();
        self.latest.send_modify(|standing| {
            if standing.tables.is_none() || ledger.unsaved().next().is_some() {
                let tables: Vec<TableReport> = ledger.tables().map(TableEntry::report).collect();
                let aside = tables.iter().filter(|table| table.phase == Phase::Aside);
                standing.report.aside = aside.map(|own| TableRef { binding: None, ..own.table.clone() }).collect();
                // A load replaces the rows that have differed.
                let keeps_rows = |name: &String| {
                    tables.iter().any(|own| own.awaits.is_none() && own.table.target().to_string() == *name)
                };
                standing.report.verified.rows.retain(|name, _| keeps_rows(name));
                if standing.tables.as_deref() != Some(&tables) {
                    standing.tables = Some(tables.into());
                }
            }
            let report = &mut standing.report;
            match (report.phase == ledger.phase(), ledger.phase(), &progress.lost) {
                (false, Phase::Lost, Some(why)) => {
                    tracing::error!("{} is lost: {why}. Run `millrace load {0}`.", self.name)
                }
                (false, Phase::Loading, _) => tracing::info!("{} is loading", self.name),
                (false, Phase::Live, _) => tracing::info!("{} is live", self.name),
                _ => {}
            }
            if self.stream.orders.paused {
                standing.owed.note_state(State::Paused, None);
            } else if report.phase != ledger.phase() {
                standing.owed.note_state(ledger.phase().into(), progress.lost.as_ref());
            }
            let mut next = StreamReport {
                revision: report.revision,
                phase: ledger.phase(),
                sequence: progress.sequence,
                position: progress.done.at,
                committed_at: progress.committed_at,
                marker: progress.marker,
                passthrough: progress.passthrough,
                load_order: progress.load_order,
                load_offset,
                parts: report.parts,
                blocks_done: loading()
                    .filter(|entry| entry.blocks_done > 0)
                    .map(|entry| (entry.table.id, entry.blocks_done))
                    .collect(),
                exported: report.exported.take().filter(|_| awaits_hand),
                awaits_hand,
                aside: std::mem::take(&mut report.aside),
                verified: std::mem::take(&mut report.verified),
                held: ledger.lagging(),
                skipped: progress.skipped,
                lost: progress.lost.clone(),
                load,
                counts: progress.counts,
                answers: progress.dialogue.answers.clone(),
                notes: std::mem::take(&mut report.notes),
                totals: report.totals,
                completed: 0,
                awaits: None,
                after: ledger.after(),
            };
            standing.owed.note_step(report, &mut next, durability);
            *report = next;
            standing.request = progress.request;
        });
    }

    /// Keeps the newest, each once.
    pub(crate) fn add_notes(&self, notes: Vec<Finding>) {
        for note in notes {
            self.latest.send_if_modified(|standing| {
                let kept = &mut standing.report.notes;
                let is_new = !kept.contains(&note);
                if is_new {
                    tracing::warn!("{}: {note}", self.name);
                    kept.push(note);
                    kept.drain(..kept.len().saturating_sub(MOST_NOTES));
                }
                is_new
            });
        }
    }

    pub(crate) fn forget_notes(&self) {
        self.latest.send_modify(|standing| {
            standing.report.notes.clear();
            standing.report.verified.objects.clear();
        });
    }

    /// `tables` are those whose rows it has compared.
    pub(crate) fn compared(&self, asked: &Comparison, tables: &[&TableRef], outcome: &Result<Compared>) {
        self.latest
            .send_modify(|standing| crate::verified::take_in(&mut standing.report, &self.name, asked, tables, outcome));
    }

    /// Whether the last worker's fault needed a person.
    pub(crate) fn was_stopped(&self) -> bool {
        self.lease.was_stopped
    }

    pub(crate) async fn flush(&self) -> Result<()> {
        let latest = self.latest.borrow().clone();
        let saved = self.saved.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let new_tables = latest
            .tables
            .as_ref()
            .filter(|tables| !saved.tables.as_ref().is_some_and(|saved| Arc::ptr_eq(saved, tables)));
        if latest.recovered {
            self.lease.recovered().await?;
        }
        Owed::pay(
            (&latest.owed, &latest.report),
            (&saved.owed, &saved.report),
            (&self.store, &self.lease, &self.stream),
        )
        .await?;
        self.lease.save(Save::default().report(&latest.report).tables(new_tables)).await?;
        if latest.request != saved.request {
            self.store.request_rows(&self.stream.id, latest.request).await?;
        }
        self.load_offset.send_replace(latest.report.load_offset);
        *self.saved.lock().unwrap_or_else(PoisonError::into_inner) = latest;
        Ok(())
    }

    pub(crate) async fn run(&self) -> Infallible {
        let (mut changes, mut logged_at) = (self.latest.subscribe(), Instant::now());
        loop {
            let milestones = changes.borrow_and_update().milestones();
            while self.flush().await.is_err() {
                tokio::time::sleep(4 * SAVE_EVERY).await;
            }
            let mut watcher = self.latest.subscribe();
            let _ = tokio::time::timeout(SAVE_EVERY, watcher.wait_for(|standing| standing.milestones() != milestones))
                .await;
            let _ = changes.changed().await;
            if let Some(load) = changes.borrow().report.load.as_ref().filter(|_| logged_at.elapsed() >= LOG_EVERY) {
                tracing::info!("{} is {load}", self.name);
                logged_at = Instant::now();
            }
        }
    }
}
