//! Polls all streams each second: for gauges, samples, alerts, and the states that no worker knows of.

mod judge;
mod webhook;

use std::{convert::Infallible, time::Duration};

pub use judge::Thresholds;
use judge::{CONFLICT_WINDOW, Memory, Observation, ObservedStream};
use millrace_api::{State, monitor::Alert};
use millrace_model::Result;
use millrace_telemetry::{Gauge, Reading, set_gauges};
pub use webhook::Webhook;

use crate::{
    Control,
    peers::end_drained_streams,
    status::{View, source_statuses},
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Monitoring {
    /// The time between samples.
    pub interval: Duration,
    pub keep: Duration,
    pub thresholds: Thresholds,
    pub webhook: Option<Webhook>,
}

fn readings(observation: &Observation) -> Vec<Reading> {
    let mut readings = Vec::new();
    for observed in &observation.streams {
        let label = ("stream", &*observed.name);
        let state = |state: State| {
            Gauge::State.reads((state == observed.state).into(), &[label, ("state", &state.to_string())])
        };
        readings.extend(State::ALL.map(state));
        readings.extend(observed.lag_seconds.map(|lag| Gauge::Lag.reads(lag, &[label])));
        readings.push(Gauge::Backlog.reads(observed.backlog_bytes as f64, &[label]));
    }
    for status in &observation.sources {
        readings.extend(
            status.retained_wal_bytes.map(|bytes| Gauge::HeldLog.reads(bytes as f64, &[("source", &status.source)])),
        );
    }
    readings
}

/// The store's outages are logged where they matter, so a failed attempt is just retried.
async fn repeat<F: Future<Output = Result<()>>>(pause: Duration, work: impl Fn() -> F) -> Infallible {
    loop {
        if let Err(fault) = work().await {
            tracing::debug!("monitor: {fault}");
        }
        tokio::time::sleep(pause).await;
    }
}

pub(crate) async fn active_alerts(control: &Control) -> Result<Vec<Alert>> {
    Ok(control.store.monitor_memory::<Memory>().await?.1.alerts)
}

async fn sample_streams(control: &Control, settings: &Monitoring) -> Result<()> {
    let (turn, memory) = control.store.monitor_memory::<Memory>().await?;
    let overview = control.store.overview().await?;
    end_drained_streams(control, &overview).await?;
    let is_due = memory.is_due(overview.now, settings.interval);
    let observe = |view: View<'_>| ObservedStream {
        id: view.stream.id.clone(),
        name: view.stream.name(),
        source: view.source.source.clone(),
        state: view.state(),
        apply_state: view.apply_state(),
        cause: view
            .fault()
            .map(|fault| fault.to_string())
            .or(view.waiting_for().map(|what| format!("waiting for {what}"))),
        lag_seconds: view.lag_seconds(),
        backlog_bytes: view.backlog_bytes(),
        totals: view.apply.report.totals,
    };
    let streams = overview.plan.streams.iter().filter(|stream| !stream.ending);
    let observation = Observation {
        now: overview.now,
        streams: streams.map(|stream| observe(View::new(&overview, stream))).collect(),
        sources: source_statuses(control, &overview).await?,
        conflicts: if is_due { Some(control.store.recent_conflicts(CONFLICT_WINDOW).await?) } else { None },
    };
    set_gauges(readings(&observation));
    let (next, mut round) = memory.after(&observation, is_due, &settings.thresholds);
    round.calls.retain(|_| settings.webhook.is_some());
    if next != memory {
        control.store.record_round(turn, &next, &round).await?;
    }
    Ok(())
}

/// Several controls may run this at once.
pub(crate) async fn run_monitor(control: Control, settings: Monitoring) -> Infallible {
    // Stale gauges would say that all is well.
    let poll = async || sample_streams(&control, &settings).await.inspect_err(|_| set_gauges(Vec::new()));
    let prune_every = (settings.keep / 4).clamp(POLL_INTERVAL, Duration::from_secs(60));
    let call = async || match &settings.webhook {
        Some(webhook) => webhook.call_all(&control.store).await,
        None => std::future::pending().await,
    };
    tokio::select! {
        never = repeat(POLL_INTERVAL, poll) => never,
        never = repeat(POLL_INTERVAL / 2, call) => never,
        never = repeat(prune_every, || control.store.prune(settings.keep)) => never,
    }
}
