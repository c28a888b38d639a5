//! What the audit log is told of each transaction, for the subscriptions that ask. No I/O.

use millrace_api::audit::{AuditEvent, AuditKind};
use millrace_model::{Header, settings::AuditLevel, time::rfc3339};

/// What one subscription has had of the open transaction.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// Changes to its tables, and those of them that its rules have held back.
    pub captured: u64,
    pub filtered: u64,
}

pub struct Routed {
    pub header: Header,
    pub subscription: String,
    pub level: AuditLevel,
    pub tally: Tally,
    /// The outputs that have numbered the transaction, each with its number.
    pub assigned: Vec<(usize, u64)>,
}

impl Routed {
    /// The audit events, each with its output if it is of one. `streams` are the outputs' names.
    pub fn events(&self, streams: &[String]) -> Vec<(Option<usize>, AuditEvent)> {
        let Header { position, committed_at, xid, .. } = self.header;
        let Tally { captured, filtered } = self.tally;
        let event = |phase: &str, subject: &str, sequence, detail: String| AuditEvent {
            position: Some(position.to_string()),
            sequence,
            ..AuditEvent::new(AuditKind::Transaction, "router", phase, subject, detail)
        };
        let changes = |count: u64| format!("{count} change{}", if count == 1 { "" } else { "s" });
        let mut events = Vec::new();
        if self.level == AuditLevel::All && captured > 0 {
            let detail = format!("{}, committed at {} as xid {xid}", changes(captured), rfc3339(committed_at));
            events.push((None, event("captured", &self.subscription, None, detail)));
        }
        if self.level == AuditLevel::All && filtered > 0 {
            let detail = format!("{filtered} of {}", changes(captured));
            events.push((None, event("filtered", &self.subscription, None, detail)));
        }
        let assigned = |&(output, sequence): &(usize, u64)| {
            (Some(output), event("assigned", &streams[output], Some(sequence), changes(captured - filtered)))
        };
        events.extend(self.assigned.iter().map(assigned));
        events
    }
}
