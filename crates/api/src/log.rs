//! What is in a queue, for people to read.

use millrace_model::Pattern;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogQuery {
    /// A source, or `SUBSCRIPTION/DESTINATION`.
    pub queue: String,
    /// `start` (the default), `end`, a position, a stream's sequence number, a time, or how long ago, such as `5m`.
    pub from: Option<String>,
    /// Where to stop, written as for `from`. Both ends are included.
    pub to: Option<String>,
    /// A reply's `next`, in place of `from`.
    pub after: Option<String>,
    /// Only changes to these tables. Repeat the parameter for several.
    #[serde(default, rename = "table")]
    pub tables: Vec<Pattern>,
    /// The most transactions in a reply: 1,000 by default and at most.
    #[schemars(range(min = 1, max = 1000))]
    pub limit: Option<u64>,
    /// Only a few changes of each transaction, with short values. Without `from`, it skips to the newest.
    #[serde(default)]
    pub glance: bool,
    /// Each change also comes as SQL.
    #[serde(default)]
    pub sql: bool,
    /// How many seconds to wait at the end of the queue, up to 30.
    #[serde(default)]
    pub wait: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LogPage {
    pub transactions: Vec<LoggedTransaction>,
    /// The cursor for the next page. Absent once `to` has been passed.
    pub next: Option<String>,
    /// Whether this page reaches the current end of the queue.
    pub at_end: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LoggedTransaction {
    pub queue: String,
    pub position: String,
    /// The sequence number, in a stream's queue.
    pub sequence: Option<u64>,
    pub committed_at: Option<String>,
    pub xid: Option<u32>,
    /// The streams that have part of the transaction.
    pub streams: Vec<Recipient>,
    /// The streams whose queues cannot tell: the transaction is not routed yet, they lack that range, or it
    /// is too large there.
    pub unknown: Vec<String>,
    pub changes: Vec<LoggedChange>,
    /// How many more changes the transaction has than a reply can hold.
    pub omitted: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Recipient {
    pub subscription: String,
    pub destination: String,
    pub sequence: u64,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Waiting,
    Delivered,
    /// By `skip` or `resume --after`, or in a dry run.
    Skipped,
    /// The stream is past the transaction and is lost, so the transaction may lie on either side of the gap.
    Uncertain,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct LoggedChange {
    /// `insert`, `update`, `delete`, `truncate`, `message`, `schema`, `passthrough`, `failure` or `gap`.
    pub op: String,
    pub table: Option<String>,
    /// Where the source logged the change.
    pub position: Option<String>,
    /// What identifies the row before the change.
    pub key: Option<Map<String, Json>>,
    pub after: Option<Map<String, Json>>,
    /// Large values that the source did not log again.
    pub unchanged: Vec<String>,
    /// A description, for anything but a row change.
    pub text: Option<String>,
    pub sql: Option<String>,
    /// The streams that got the change.
    pub to: Vec<String>,
}
