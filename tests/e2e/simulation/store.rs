//! What the store has of one stream, and an operator's orders.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use async_trait::async_trait;
use millrace_apply::{Record, StreamStore};
use millrace_config::{Destination as Settings, NamedLoad};
use millrace_connector::superseded;
use millrace_model::{
    Fault, FaultCode, Id, Installation, Result, Selection,
    compare::{Ask, Compared, Comparison, Ranges},
    report::{LoadAction, LoadOrder, StreamReport, TableReport},
};
use millrace_store::{Pending, Plan, PlanWatch, StreamPlan};
use tokio::sync::watch;

use super::{destination::Destination, luck::Luck};
use crate::conformance::url;

pub(crate) fn installation() -> Installation {
    Installation(Id::from_stored("simulation".into()))
}

pub(crate) struct State {
    pub plan: StreamPlan,
    pub report: StreamReport,
    pub tables: Vec<TableReport>,
    /// The round and the question that capture is to answer.
    pub exchange: Option<(u64, Ask)>,
    /// The newest of the workers that serve loads, and comparisons.
    pub capture_epochs: [u64; 2],
    epoch: u64,
    /// Orders, comparisons, rounds and attempts are all numbered by it.
    counter: u64,
    comparisons: Vec<(u64, Comparison)>,
    has_failed_repair: bool,
    last_fault: Option<Fault>,
    /// Each worker has its own, since the order in which one wakes several tasks is not fixed.
    watches: Vec<watch::Sender<Arc<Plan>>>,
}

impl State {
    pub(crate) fn next_number(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    fn whole_plan(&mut self) -> Plan {
        let pending =
            |(number, _): &(u64, Comparison)| Pending { number: *number, stream: self.plan.id.clone(), repairs: true };
        let comparisons = self.comparisons.iter().map(pending).collect();
        Plan { revision: self.next_number(), streams: vec![self.plan.clone()], comparisons, ..Plan::default() }
    }

    fn announce(&mut self) {
        let plan = Arc::new(self.whole_plan());
        self.watches.retain(|watch| watch.send(plan.clone()).is_ok());
    }

    fn add_comparison(&mut self, comparison: Comparison) {
        let number = self.next_number();
        self.comparisons.push((number, comparison));
        self.announce();
    }
}

#[derive(Clone)]
pub(crate) struct MemoryStore {
    state: Arc<Mutex<State>>,
    luck: Luck,
    destination: Destination,
    /// That of the worker which calls.
    epoch: u64,
}

impl MemoryStore {
    pub(crate) fn new(name: &str, table: Option<&str>, luck: Luck, destination: Destination) -> Self {
        let selection = Selection { tables: table.map(|table| vec![table.parse().unwrap()]), exclude: Vec::new() };
        let plan = StreamPlan::new(
            Id::from_stored("capture".into()),
            name,
            "copy",
            selection,
            Settings::new(url("memory://copy")),
        );
        let state = State {
            plan: StreamPlan { id: Id::from_stored(name.into()), ..plan },
            report: StreamReport::default(),
            tables: Vec::new(),
            exchange: None,
            capture_epochs: [0; 2],
            epoch: 0,
            counter: 0,
            comparisons: Vec::new(),
            has_failed_repair: false,
            last_fault: None,
            watches: Vec::new(),
        };
        Self { state: Arc::new(Mutex::new(state)), luck, destination, epoch: 0 }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn lease(&self, epoch: u64) -> (Self, PlanWatch) {
        let mut state = self.state();
        let (sender, plans) = watch::channel(Arc::new(state.whole_plan()));
        state.epoch = state.epoch.max(epoch);
        state.watches.push(sender);
        (Self { epoch, ..self.clone() }, PlanWatch(plans))
    }

    pub(crate) fn plan(&self) -> StreamPlan {
        self.state().plan.clone()
    }

    pub(crate) fn last_report(&self) -> StreamReport {
        self.state().report.clone()
    }

    pub(crate) fn last_order(&self) -> u64 {
        self.state().plan.orders.loads.last().map_or(0, |order| order.number)
    }

    pub(crate) fn is_repairing(&self) -> bool {
        !self.state().comparisons.is_empty()
    }

    pub(crate) fn has_failed_repair(&self) -> bool {
        self.state().has_failed_repair
    }

    pub(crate) fn order_load(&self, tables: Option<Vec<u32>>) {
        let mut state = self.state();
        let number = state.next_number();
        state.plan.orders.loads.push(LoadOrder { number, tables, action: LoadAction::Copy });
        state.plan.revision += 1;
        state.announce();
    }

    pub(crate) fn order_repair(&self) {
        self.state().add_comparison(Comparison { repairs: true, ..Comparison::default() });
    }

    /// No fault may need a person, but for a conflict with damage whose repair the worker had not heard of.
    pub(crate) fn note_fault(&self, fault: &Fault) {
        let mut state = self.state();
        let is_from_damage = fault.code == FaultCode::RowConflict && self.destination.may_be_damaged();
        assert!(fault.is_transient() || is_from_damage, "{fault}");
        state.last_fault = Some(fault.clone());
    }

    pub(crate) fn describe(&self) -> String {
        let State { plan, comparisons, exchange, last_fault, report, .. } = &*self.state();
        format!(
            "served {} of {}, offset {}, {comparisons:?}, {:?}, {last_fault:?}",
            plan.load_served,
            plan.load_request,
            report.load_offset,
            exchange.as_ref().map(|(round, _)| round)
        )
    }

    /// A write that names no lease. Its reply may be lost.
    async fn write_unfenced<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T> {
        self.luck.travel().await?;
        let outcome = change(&mut self.state());
        self.luck.travel().await.map(|()| outcome)
    }

    async fn write<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T> {
        self.write_unfenced(|state| (state.epoch == self.epoch).then(|| change(state))).await?.ok_or_else(superseded)
    }
}

#[async_trait]
impl StreamStore for MemoryStore {
    async fn report(&self) -> Result<StreamReport> {
        Ok(self.last_report())
    }

    async fn save_report(&self, report: &StreamReport, tables: Option<&[TableReport]>) -> Result<()> {
        self.write(|state| {
            state.report = report.clone();
            if let Some(tables) = tables {
                state.tables = tables.into();
            }
        })
        .await
    }

    async fn mark_recovered(&self) -> Result<()> {
        Ok(())
    }

    async fn record(&self, _: Record<'_>) -> Result<()> {
        Ok(())
    }

    async fn open_conflict(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    async fn routed_sequence(&self) -> Result<u64> {
        Ok(0)
    }

    /// Only a gap makes apply ask, and only a superseded worker may find one.
    async fn request_routes(&self) -> Result<()> {
        assert_ne!(self.state().epoch, self.epoch, "the stream queue has a gap");
        Err(superseded())
    }

    async fn request_rows(&self, request: u64) -> Result<()> {
        self.write(|State { plan, .. }| {
            if std::mem::replace(&mut plan.load_request, request) != request {
                plan.load_served = plan.load_served.min(request.saturating_sub(1));
            }
        })
        .await
    }

    async fn pending_comparisons(&self) -> Result<Vec<(u64, Comparison)>> {
        self.luck.travel().await?;
        Ok(self.state().comparisons.clone())
    }

    async fn add_comparison(&self, comparison: &Comparison) -> Result<()> {
        self.write(|state| state.add_comparison(comparison.clone())).await
    }

    /// The operator orders a repair that has failed again.
    async fn end_comparison(&self, number: u64, outcome: &Result<Compared>, _: Option<u64>) -> Result<()> {
        self.write(|state| {
            state.comparisons.retain(|(pending, _)| *pending != number);
            if outcome.is_err() {
                state.has_failed_repair = true;
                state.add_comparison(Comparison { repairs: true, ..Comparison::default() });
            } else if state.comparisons.is_empty() {
                self.destination.mark_repaired();
            }
            state.announce();
        })
        .await
    }

    async fn last_diff_age(&self) -> Result<Option<Duration>> {
        Ok(None)
    }

    async fn open_exchange(&self, ask: &Ask) -> Result<u64> {
        self.write_unfenced(|state| {
            let round = state.next_number();
            state.exchange = Some((round, ask.clone()));
            round
        })
        .await
    }

    async fn answer(&self, round: u64, _: u64, _: Option<&BTreeMap<u32, Ranges>>) -> Result<()> {
        let is_open = self.state().exchange.as_ref().is_some_and(|(open, _)| *open == round);
        if is_open { Ok(()) } else { Err(FaultCode::ComparisonInterrupted.fault("the round is over")) }
    }

    async fn close_exchange(&self) -> Result<()> {
        self.write_unfenced(|state| state.exchange = None).await
    }

    async fn current_plan(&self) -> Result<Plan> {
        Ok(self.state().whole_plan())
    }

    async fn named_load(&self, _: &str) -> Result<Option<NamedLoad>> {
        Ok(None)
    }
}
