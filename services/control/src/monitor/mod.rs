//! Looks at all streams each second: for gauges, samples, alerts, and the states that no worker knows of.

mod judge;
mod webhook;

use std::{convert::Infallible, time::Duration};

use millrace_model::{Result, api::State, monitor::Alert};
use millrace_telemetry::{Gauge, Reading, set_gauges};

pub use judge::Thresholds;
pub use webhook::Webhook;

use crate::{Control, status::View};
use judge::{CONFLICT_WINDOW, Memory, Seen, Sight};

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct Monitoring {
    /// Between samples.
    pub interval: Duration,
    pub keep: Duration,
    pub thresholds: Thresholds,
    pub webhook: Option<Webhook>,
}

fn readings(sight: &Sight) -> Vec<Reading> {
    let mut readings = Vec::new();
    for seen in &sight.streams {
        let label = ("stream", &*seen.name);
        let state =
            |state: State| Gauge::State.reads((state == seen.state).into(), &[label, ("state", &state.to_string())]);
        readings.extend(State::ALL.map(state));
        readings.extend(seen.lag_seconds.map(|lag| Gauge::Lag.reads(lag, &[label])));
        readings.push(Gauge::Backlog.reads(seen.backlog_bytes as f64, &[label]));
    }
    for own in &sight.sources {
        readings.extend(own.held_log_bytes.map(|bytes| Gauge::HeldLog.reads(bytes as f64, &[("source", &own.source)])));
    }
    readings
}

/// The store's outages are logged where they matter, so a failed try is just made again.
async fn repeat<F: Future<Output = Result<()>>>(pause: Duration, work: impl Fn() -> F) -> Infallible {
    loop {
        if let Err(fault) = work().await {
            tracing::debug!("monitor: {fault}");
        }
        tokio::time::sleep(pause).await;
    }
}

impl Control {
    pub(crate) async fn alerts(&self) -> Result<Vec<Alert>> {
        Ok(self.store.monitor_memory::<Memory>().await?.1.alerts)
    }

    async fn look(&self, settings: &Monitoring) -> Result<()> {
        let (turn, memory) = self.store.monitor_memory::<Memory>().await?;
        let overview = self.store.overview().await?;
        self.end_drained_streams(&overview).await?;
        let is_due = memory.is_due(overview.now, settings.interval);
        let seen = |view: View<'_>| Seen {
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
        let sight = Sight {
            now: overview.now,
            streams: streams.map(|stream| seen(View::new(&overview, stream))).collect(),
            sources: self.sources(&overview).await?,
            conflicts: if is_due { Some(self.store.recent_conflicts(CONFLICT_WINDOW).await?) } else { None },
        };
        set_gauges(readings(&sight));
        let (next, mut round) = memory.after(&sight, is_due, &settings.thresholds);
        round.calls.retain(|_| settings.webhook.is_some());
        if next != memory {
            self.store.record_round(turn, &next, &round).await?;
        }
        Ok(())
    }

    /// Several controls may run this at once.
    pub(crate) async fn monitor(self, settings: Monitoring) -> Infallible {
        // Gauges that stood still would say that all is well.
        let look = async || self.look(&settings).await.inspect_err(|_| set_gauges(Vec::new()));
        let prune_every = (settings.keep / 4).clamp(LOOK_EVERY, Duration::from_secs(60));
        let call = async || match &settings.webhook {
            Some(webhook) => webhook.call_all(&self.store).await,
            None => std::future::pending().await,
        };
        tokio::select! {
            never = repeat(LOOK_EVERY, look) => never,
            never = repeat(LOOK_EVERY / 2, call) => never,
            never = repeat(prune_every, || self.store.prune(settings.keep)) => never,
        }
    }
}
