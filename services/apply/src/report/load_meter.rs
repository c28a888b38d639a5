//! A load's rows, rate and time left.

use std::time::Instant;

use millrace_checkpoint::{Checkpoint, Stage};
use millrace_model::report::{LoadProgress, Phase};

/// Measures the rate from when rows began to come.
#[derive(Default)]
pub(crate) struct LoadMeter {
    start: Option<(Instant, u64)>,
    rows_per_second: u64,
}

impl LoadMeter {
    pub(crate) fn read(&mut self, checkpoint: &Checkpoint, now: Instant) -> Option<LoadProgress> {
        if checkpoint.phase() != Phase::Loading {
            *self = Self::default();
            return None;
        }
        let any = |test: fn(&Stage) -> bool| checkpoint.tables.iter().any(|entry| test(&entry.stage));
        let copying = any(|stage| matches!(stage, Stage::Copying(_)));
        let step = match () {
            () if copying => "copying",
            () if checkpoint.tables.await_manual_copy() => "waiting for a manual copy",
            () if checkpoint.awaits_snapshot() => "waiting for a snapshot",
            () if any(|stage| matches!(stage, Stage::Mixed | Stage::Repairing(_))) => "comparing and repairing",
            () if any(|stage| matches!(stage, Stage::Building(_))) => "building indexes",
            () if any(|stage| !matches!(stage, Stage::Live | Stage::Aside)) => "catching up",
            () => "adding foreign keys",
        };
        let rows: u64 = checkpoint.tables.iter().map(|entry| entry.rows).sum();
        let estimated_rows: u64 = checkpoint.tables.iter().map(|entry| entry.estimated_rows.max(entry.rows)).sum();
        // Rows go down when a table starts again.
        self.start.take_if(|(_, at_start)| rows < *at_start);
        if copying || self.start.is_some_and(|_| self.rows_per_second == 0) {
            let (since, at_start) = *self.start.get_or_insert((now, rows));
            self.rows_per_second = ((rows - at_start) as f64 / (now - since).as_secs_f64().max(0.001)) as u64;
        }
        Some(LoadProgress {
            step: step.into(),
            tables_done: checkpoint.tables.iter().filter(|entry| !entry.stage.awaits_rows()).count(),
            tables: checkpoint.tables.iter().count(),
            rows,
            estimated_rows,
            rows_per_second: self.rows_per_second,
            seconds_left: (copying && self.rows_per_second > 0)
                .then(|| (estimated_rows - rows).div_ceil(self.rows_per_second)),
        })
    }
}
