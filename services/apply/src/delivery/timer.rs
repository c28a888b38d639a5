//! The timers of a delivery.

use std::time::Duration;

use tokio::time::Instant;

/// How soon commits are made durable, and how long workers without work keep their connections.
const SYNC_AFTER: Duration = Duration::from_secs(3);

/// An idle stream commits too, and so finds a database that is down or has been restored.
const PROBE_EVERY: Duration = Duration::from_secs(10);

pub(crate) async fn sleep_until(moment: Option<Instant>) {
    match moment {
        Some(moment) => tokio::time::sleep_until(moment).await,
        None => std::future::pending().await,
    }
}

/// When the next durable commit is due.
pub(super) struct SyncTimer {
    sync_at: Option<Instant>,
    /// `None` for a destination that needs no probe.
    probe_at: Option<Instant>,
}

impl SyncTimer {
    pub(crate) fn new(probes: bool) -> Self {
        Self { sync_at: None, probe_at: probes.then(|| Instant::now() + PROBE_EVERY) }
    }

    pub(crate) fn sync_soon(&mut self) {
        self.sync_at.get_or_insert_with(|| Instant::now() + SYNC_AFTER);
    }

    /// Cancelling it loses nothing.
    pub(crate) async fn until_due(&mut self) {
        sleep_until(self.sync_at.or(self.probe_at)).await;
        *self = Self::new(self.probe_at.is_some());
    }
}
