//! Keeps a source's tables and routes in step with the subscriptions, and emits capture's own signals.
//!
//! Invariant: routes come before any marker that was asked for under the same plan. So `wait` covers every
//! subscription that was defined before it.

use std::time::Duration;

use millrace_connector::{CaptureHost, Routes, Source, Subscriptions, Synced};
use millrace_model::{Id, Result, Signal};
use millrace_store::Plan;

use crate::{
    host::Capture,
    removal::{LOCK_RETRY, ending_streams},
    subscriptions::subscriptions_of,
};

/// How often the source is searched for tables that have come or gone, and for what its log does not show.
const LOOK_EVERY: Duration = Duration::from_secs(10);
/// How soon it first looks again when routes or a marker have had to wait.
const FIRST_RETRY: Duration = Duration::from_millis(100);

/// All that matters here of a plan.
#[derive(PartialEq)]
struct Wanted {
    subscriptions: Subscriptions,
    marker: u64,
    ending_streams: Vec<Id>,
}

impl Wanted {
    fn of(capture: &Capture, plan: &Plan) -> Option<Self> {
        let current = plan.capture(&capture.plan.id)?;
        // The last streams are cleared only once everything has been taken off the source.
        let ending_streams = if current.ending { Vec::new() } else { ending_streams(plan, &current.id) };
        Some(Self { subscriptions: subscriptions_of(capture, plan), marker: current.marker, ending_streams })
    }
}

struct RouteSync<'a> {
    capture: &'a Capture,
    source: &'a dyn Source,
    /// The last marker emitted since the routes were.
    marked: Option<u64>,
}

/// Returns once the capture has been removed.
pub(crate) async fn follow(capture: &Capture, source: &dyn Source) -> Result<()> {
    let mut sync = RouteSync { capture, source, marked: None };
    while let Some(wanted) = Wanted::of(capture, &capture.node.plan()) {
        let pause = sync.look(&wanted).await?;
        let changed = capture.node.plans.until(|plan| Wanted::of(capture, plan).as_ref() != Some(&wanted));
        let _ = tokio::time::timeout(pause, changed).await;
    }
    Ok(())
}

impl RouteSync<'_> {
    /// Returns when to look again.
    async fn look(&mut self, wanted: &Wanted) -> Result<Duration> {
        let capture = self.capture;
        let Synced { routes, awaited_lock, is_released } = self.source.sync_tables(&wanted.subscriptions).await?;
        capture.mark_recovered().await?;
        if is_released && !wanted.ending_streams.is_empty() {
            capture.node.store.mark_source_cleared(&wanted.ending_streams).await?;
        }
        if matches!(routes, Routes::Emitted) {
            self.marked = None;
        }
        let awaited = match routes {
            Routes::Waiting(what) => Some(what),
            Routes::Emitted | Routes::Unchanged => self.emit_signals(wanted).await?,
        };
        let pause = match (&awaited_lock, &awaited) {
            (Some(_), _) => LOCK_RETRY,
            (None, Some(_)) if capture.report().awaited_lock.is_some() => LOCK_RETRY / 4,
            (None, Some(_)) => FIRST_RETRY,
            (None, None) => LOOK_EVERY,
        };
        capture
            .update(|report| {
                report.awaited_lock = awaited_lock.or(awaited);
                report.findings_marker = wanted.marker;
            })
            .await?;
        Ok(pause)
    }

    /// Returns what the marker waits for, if anything.
    async fn emit_signals(&mut self, wanted: &Wanted) -> Result<Option<String>> {
        let store = &self.capture.node.store;
        let is_marker_due = self.marked != Some(wanted.marker);
        let awaited = self.source.emit_unlogged(&wanted.subscriptions, is_marker_due).await?;
        for passthrough in store.unsignalled_passthroughs(&self.capture.plan.id).await? {
            self.source.emit(&Signal::Passthrough(passthrough.clone())).await?;
            store.mark_signalled(&passthrough).await?;
        }
        if is_marker_due && awaited.is_none() {
            self.source.emit(&Signal::Marker(wanted.marker)).await?;
            self.marked = Some(wanted.marker);
            self.capture.update(|report| report.marker = wanted.marker).await?;
        }
        Ok(awaited)
    }
}
