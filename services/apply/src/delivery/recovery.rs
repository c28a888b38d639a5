//! When the fault that ended the last worker counts as gone.

use std::time::Duration;

use millrace_checkpoint::Checkpoint;
use millrace_model::{Result, report::Phase};
use tokio::time::Instant;

use super::timer::sleep_until;
use crate::committer::Committer;

/// With nothing to do for this long, the fault that ended the last worker counts as gone.
const QUIET: Duration = Duration::from_secs(1);

/// How far a stream has come: the rows and the tables that its load has brought, and its last transaction.
#[derive(Clone, Copy)]
pub(super) struct Headway {
    rows: u64,
    tables: usize,
    sequence: u64,
}

impl Headway {
    fn of(checkpoint: &Checkpoint) -> Self {
        Self {
            rows: checkpoint.tables.iter().map(|entry| entry.rows).sum(),
            tables: checkpoint.tables.iter().filter(|entry| !entry.stage.awaits_rows()).count(),
            sequence: checkpoint.sequence(),
        }
    }
}

/// What shows that the fault that ended the last worker is gone.
pub(super) enum Recovery {
    /// Any step that succeeds, or a quiet moment.
    AnyStep {
        quiet_at: Option<Instant>,
    },
    /// What stopped that worker may lie just ahead, so the stream must get further, or have nothing ahead.
    Headway {
        quiet_at: Option<Instant>,
        start: Headway,
        routed_sequence: u64,
    },
    Recovered,
}

impl Recovery {
    pub(crate) async fn new(committer: &mut Committer<'_>) -> Result<Self> {
        let quiet_at = Some(Instant::now() + QUIET);
        if !committer.stream.was_stopped {
            return Ok(Self::AnyStep { quiet_at });
        }
        let routed_sequence = committer.stream.store.routed_sequence().await?;
        Ok(Self::Headway { quiet_at, start: Headway::of(&committer.checkpoint), routed_sequence })
    }

    pub(crate) async fn until_quiet(&self) {
        match self {
            Self::AnyStep { quiet_at } | Self::Headway { quiet_at, .. } => sleep_until(*quiet_at).await,
            Self::Recovered => std::future::pending().await,
        }
    }

    /// Called after each step. Returns true only once.
    pub(crate) fn has_recovered(&mut self, checkpoint: &Checkpoint) -> bool {
        let has_recovered = match self {
            Self::AnyStep { .. } => true,
            Self::Headway { quiet_at, start, routed_sequence } => {
                *quiet_at = None;
                let now = Headway::of(checkpoint);
                // Transactions pass a table by while it is loading, and so prove nothing.
                let has_delivered = now.sequence > start.sequence && !checkpoint.awaits_snapshot();
                let has_nothing_ahead = checkpoint.phase() != Phase::Loading && now.sequence >= *routed_sequence;
                now.rows > start.rows || now.tables > start.tables || has_delivered || has_nothing_ahead
            }
            Self::Recovered => false,
        };
        if has_recovered {
            *self = Self::Recovered;
        }
        has_recovered
    }
}
