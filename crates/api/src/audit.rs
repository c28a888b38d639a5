//! The audit log: who did what, and what became of streams and transactions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AuditKind {
    #[default]
    State,
    Definition,
    Command,
    Alert,
    Transaction,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEvent {
    pub kind: AuditKind,
    /// A service, or an operator as their client names them, with their address.
    pub actor: String,
    /// The new state, the command, the transaction's phase, or what happened to a definition or an alert.
    pub action: String,
    /// `SUBSCRIPTION/DESTINATION`, `SUBSCRIPTION`, or a kind of definition and its name, such as `source shop`.
    pub subject: String,
    pub detail: String,
    /// The transaction's position at the source.
    pub position: Option<String>,
    pub sequence: Option<u64>,
    /// A command's request, or a definition before and after.
    pub data: Option<Json>,
}

impl AuditEvent {
    pub fn new(kind: AuditKind, actor: &str, action: impl ToString, subject: &str, detail: impl Into<String>) -> Self {
        let actor = actor.into();
        let action = action.to_string();
        let subject = subject.into();
        Self { kind, actor, action, subject, detail: detail.into(), ..Self::default() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub id: u64,
    pub at: String,
    #[serde(flatten)]
    pub event: AuditEvent,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditQuery {
    /// A stream, or the name of a subscription, a source or a destination, also of one that has been removed.
    pub subject: Option<String>,
    pub kind: Option<AuditKind>,
    /// A time such as `2026-12-25T09:30:00Z`, or how long ago, such as `2h`.
    pub since: Option<String>,
    /// Only entries with a lower id.
    pub before: Option<u64>,
    /// How many of the newest entries to return: 200 by default, and at most 10,000.
    #[schemars(range(min = 1, max = 10000))]
    pub limit: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Audit {
    /// Oldest first.
    pub entries: Vec<AuditEntry>,
    /// Whether there are older entries.
    pub more: bool,
}
