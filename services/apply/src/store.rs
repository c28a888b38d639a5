//! What one stream's delivery needs of the store. The simulation has an implementation in memory.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use async_trait::async_trait;
use millrace_api::{PassthroughOutcome, State};
use millrace_config::NamedLoad;
use millrace_model::{
    ConflictRecord, Result,
    compare::{Ask, Compared, Comparison, Ranges},
    report::{StreamReport, TableReport},
};
use millrace_store::{Lease, Plan, Save, Store, StreamPlan};

/// An entry for operators to read. Writing one again does no harm.
pub enum Record<'a> {
    Conflicts(&'a [ConflictRecord]),
    Skip(&'a ConflictRecord),
    /// The stream has passed this transaction, whose conflict had stopped it.
    ConflictPassed(u64),
    /// A passthrough's outcome, with its number.
    Passthrough(u64, &'a PassthroughOutcome),
    /// The stream's new state, with its cause.
    State(State, &'a str),
    /// These transactions have reached this phase of the audit log.
    Phase(&'static str, RangeInclusive<u64>),
}

#[async_trait]
pub trait StreamStore: Send + Sync {
    /// What the last worker has reported.
    async fn report(&self) -> Result<StreamReport>;
    /// `tables` stay as they are if they are not given. It fails if another worker has the lease.
    async fn save_report(&self, report: &StreamReport, tables: Option<&[TableReport]>) -> Result<()>;
    /// Withdraws the fault that ended the last worker.
    async fn mark_recovered(&self) -> Result<()>;
    async fn record(&self, record: Record<'_>) -> Result<()>;
    /// The transaction whose recorded conflict still says that it has stopped the stream.
    async fn open_conflict(&self) -> Result<Option<u64>>;

    /// The last transaction that the router has numbered for the stream.
    async fn routed_sequence(&self) -> Result<u64>;
    /// Has capture signal the routes again.
    async fn request_routes(&self) -> Result<()>;
    /// Has capture serve the tables that the report says await rows.
    async fn request_rows(&self, request: u64) -> Result<()>;

    /// The comparisons that have not ended, oldest first, with their numbers.
    async fn pending_comparisons(&self) -> Result<Vec<(u64, Comparison)>>;
    async fn add_comparison(&self, comparison: &Comparison) -> Result<()>;
    /// `remaining` is the number of differing rows, if all tables were compared.
    async fn end_comparison(&self, number: u64, outcome: &Result<Compared>, remaining: Option<u64>) -> Result<()>;
    /// How long ago all tables were last compared.
    async fn last_diff_age(&self) -> Result<Option<Duration>>;
    /// Asks capture for its half of a comparison. Returns the number of that round.
    async fn open_exchange(&self, ask: &Ask) -> Result<u64>;
    /// Tells capture how far its messages have been read and, once that is known, which ranges differ.
    async fn answer(&self, round: u64, offset: u64, differing: Option<&BTreeMap<u32, Ranges>>) -> Result<()>;
    async fn close_exchange(&self) -> Result<()>;

    /// The plan as the store has it now, which may be ahead of what this process has heard.
    async fn current_plan(&self) -> Result<Plan>;
    async fn named_load(&self, name: &str) -> Result<Option<NamedLoad>>;
}

pub(crate) struct LeasedStore {
    pub store: Store,
    pub lease: Lease,
    pub stream: StreamPlan,
}

#[async_trait]
impl StreamStore for LeasedStore {
    async fn report(&self) -> Result<StreamReport> {
        Ok(self.lease.report().await?.unwrap_or_default())
    }

    async fn save_report(&self, report: &StreamReport, tables: Option<&[TableReport]>) -> Result<()> {
        self.lease.save(Save::default().report(report).tables(tables.as_ref())).await
    }

    async fn mark_recovered(&self) -> Result<()> {
        self.lease.recovered().await
    }

    async fn record(&self, record: Record<'_>) -> Result<()> {
        let id = &self.stream.id;
        match record {
            Record::Conflicts(conflicts) => self.store.record_conflicts(id, conflicts).await,
            Record::Skip(skip) => self.store.record_skip(id, skip).await,
            Record::ConflictPassed(sequence) => self.store.record_repaired(id, sequence).await,
            Record::Passthrough(number, outcome) => self.store.record_passthrough(id, number, outcome).await,
            Record::State(state, cause) => self.lease.record_state(state, cause).await,
            Record::Phase(phase, sequences) => self.store.record_phase(&self.stream, phase, sequences).await,
        }
    }

    async fn open_conflict(&self) -> Result<Option<u64>> {
        self.store.open_conflict(&self.stream.id).await
    }

    async fn routed_sequence(&self) -> Result<u64> {
        self.store.routed_sequence(&self.stream).await
    }

    async fn request_routes(&self) -> Result<()> {
        self.store.ask_for_routes(&self.stream.capture).await
    }

    async fn request_rows(&self, request: u64) -> Result<()> {
        self.lease.request_rows(&self.stream.id, request).await
    }

    async fn pending_comparisons(&self) -> Result<Vec<(u64, Comparison)>> {
        self.store.pending_comparisons(&self.stream.id).await
    }

    async fn add_comparison(&self, comparison: &Comparison) -> Result<()> {
        self.store.add_comparison(&self.stream.id, comparison).await
    }

    async fn end_comparison(&self, number: u64, outcome: &Result<Compared>, remaining: Option<u64>) -> Result<()> {
        self.store.end_comparison(number, outcome, remaining).await
    }

    async fn last_diff_age(&self) -> Result<Option<Duration>> {
        Ok(self.store.last_diff(&self.stream.id).await?.map(|last| last.age))
    }

    async fn open_exchange(&self, ask: &Ask) -> Result<u64> {
        self.store.open_exchange(&self.stream.id, ask).await
    }

    async fn answer(&self, round: u64, offset: u64, differing: Option<&BTreeMap<u32, Ranges>>) -> Result<()> {
        self.store.answer(round, offset, differing).await
    }

    async fn close_exchange(&self) -> Result<()> {
        self.store.close_exchange(&self.stream.id).await
    }

    async fn current_plan(&self) -> Result<Plan> {
        self.store.plan().await
    }

    async fn named_load(&self, name: &str) -> Result<Option<NamedLoad>> {
        Ok(self.store.definitions().await?.loads.remove(name))
    }
}
