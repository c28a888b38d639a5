//! A stream's pending audit log entries. They are written before the report that has gone past them, so a crash loses
//! none.

use std::ops::RangeInclusive;

use millrace_api::State;
use millrace_connector::Durability;
use millrace_model::{Result, report::StreamReport, settings::AuditLevel};
use millrace_store::StreamPlan;

use crate::store::{Record, StreamStore};

#[derive(Clone, Default, PartialEq)]
pub(crate) struct PendingAudit {
    /// The stream's state changes, each with its cause, oldest first.
    states: Vec<(State, String)>,
    /// Transactions by their numbers. A worker lives through few losses, so these are few.
    delivered: Vec<RangeInclusive<u64>>,
}

impl PendingAudit {
    pub(crate) fn note_state(&mut self, state: State, cause: Option<&String>) {
        if self.states.last().is_none_or(|(last, _)| *last != state) {
            self.states.push((state, cause.cloned().unwrap_or_default()));
        }
    }

    /// Takes the step from one report to the next. What a lost stream passes is not delivered.
    pub(crate) fn note_step(&mut self, before: &StreamReport, after: &mut StreamReport, durability: Durability) {
        if before.lost.is_none() && after.lost.is_none() && after.sequence > before.sequence {
            let earlier = self.delivered.pop_if(|last| *last.end() == before.sequence);
            self.delivered.push(earlier.map_or(before.sequence + 1, |earlier| *earlier.start())..=after.sequence);
        }
        after.completed = if durability == Durability::Now { after.sequence } else { before.completed };
    }

    /// For a worker whose predecessor has left this report.
    pub(crate) fn after(last: &StreamReport) -> Self {
        let uncompleted =
            (last.lost.is_none() && last.completed < last.sequence).then(|| last.completed + 1..=last.sequence);
        Self { states: Vec::new(), delivered: uncompleted.into_iter().collect() }
    }

    /// Writes what is new since `written`. Each of the two comes with its report.
    pub(crate) async fn write(
        (pending_audit, report): (&PendingAudit, &StreamReport),
        (written, saved): (&PendingAudit, &StreamReport),
        (store, stream): (&dyn StreamStore, &StreamPlan),
    ) -> Result<()> {
        for (state, cause) in pending_audit.states.iter().skip(written.states.len()) {
            store.record(Record::State(*state, cause)).await?;
        }
        let phases = [("delivered", saved.sequence, report.sequence), ("completed", saved.completed, report.completed)];
        for (phase, after, upto) in phases.into_iter().filter(|_| stream.row_rules.audit > AuditLevel::Off) {
            let new =
                pending_audit.delivered.iter().map(|range| (after + 1).max(*range.start())..=upto.min(*range.end()));
            for sequences in new.filter(|sequences| !sequences.is_empty()).collect::<Vec<_>>() {
                store.record(Record::Phase(phase, sequences)).await?;
            }
        }
        Ok(())
    }
}
