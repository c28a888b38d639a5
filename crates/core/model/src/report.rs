//! What operators ask of the services, and what the services say back, through the store.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    After, Backlog, Finding, Id, Latency, Op, Position, TableRef,
    hold::ColumnId,
    peer::Peer,
    request::{Keys, Request},
};

/// An operator's stored instructions for one stream.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Orders {
    pub paused: bool,
    /// The transaction to apply as `on_conflict = "force"` would.
    pub force: Option<u64>,
    /// The transaction that `ddl = "stop"` held back, and whose schema changes have been handled manually.
    pub resumed: Option<u64>,
    pub skip: Vec<u64>,
    pub loads: Vec<LoadOrder>,
    /// Each of these has a number, as a load order has.
    pub after: Option<(u64, After)>,
    pub requests: Vec<(u64, Request)>,
    /// The incarnation of the source that `after` is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after_incarnation: Option<u32>,
    /// The stream is a switchover's reverse stream. Its source is set up, and it gets nothing until the writes are
    /// about to move there.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_dormant: bool,
    #[serde(rename = "by_hand")]
    pub manual: Option<ManualLoad>,
    /// The destination has the rows of its first tables, since it was their source until now.
    pub reverses: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer: Option<Peer>,
    /// The number of the last order to start a site afresh.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reset: Option<u64>,
    /// The last load that a site has asked for: its database, and its number for that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wanted: Option<(Id, u64)>,
    /// The held tables and columns that are to be sent.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub accepted: BTreeSet<ColumnId>,
}

/// A manual load, from `load --begin` on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ManualLoad {
    /// The number of its load order.
    pub number: u64,
    /// The marker that `load --done` has asked for.
    pub done: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoadAction {
    #[default]
    Copy,
    #[serde(rename = "await_hand")]
    AwaitManualCopy,
    SetAside,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoadOrder {
    /// Rises with each order, so that one is carried out once.
    pub number: u64,
    /// `None` stands for all.
    pub tables: Option<Vec<u32>>,
    #[serde(default)]
    pub action: LoadAction,
}

/// Where a stream stands, as committed at its destination.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StreamReport {
    /// The revision of the orders under which this was written.
    pub revision: u64,
    pub phase: Phase,
    pub sequence: u64,
    pub position: Position,
    /// When the source committed the last delivered transaction, in microseconds since 1970.
    pub committed_at: i64,
    pub marker: u64,
    /// The last passthrough run or skipped.
    pub passthrough: u64,
    /// The last load order carried out.
    pub load_order: u64,
    /// The first message of the load queue that has not been consumed.
    pub load_offset: u64,
    /// Rises while a large transaction keeps apply from its load queue.
    pub parts: u64,
    /// For tables that are being copied, the blocks at the source whose rows are in.
    pub blocks_done: BTreeMap<u32, u32>,
    /// The name of the snapshot under which an operator is to copy tables, with its load order.
    pub exported: Option<(u64, String)>,
    #[serde(rename = "awaits_hand")]
    pub awaits_manual_copy: bool,
    /// The tables that are set aside, without their bindings.
    pub aside: Vec<TableRef>,
    pub lost: Option<String>,
    pub load: Option<LoadProgress>,
    /// What the stream has met on its way, oldest first.
    #[serde(deserialize_with = "crate::finding::stored_findings")]
    pub notes: Vec<Finding>,
    pub verified: Verified,
    pub counts: Option<Counts>,
    /// The newest requests among the orders, by number, each with why it was refused if it was.
    pub answers: Vec<(u64, Option<String>)>,
    pub totals: Totals,
    /// The last transaction that no crash of the destination can undo.
    pub completed: u64,
    /// The point of `resume --after`, until a change beyond it has been delivered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<After>,
    /// What the stream's next transaction waits for at the destination.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub awaits: Option<String>,
    /// Set while tables that are being loaded or repaired lack transactions that the others have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held: Option<Delivered>,
    /// The transactions that an operator has skipped.
    pub skipped: u64,
}

/// What comparisons have found, and no repair or load has fixed since.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Verified {
    /// The number of differing rows, by the table's name at the destination.
    pub rows: BTreeMap<String, u64>,
    /// From the last comparison of all objects.
    pub objects: Vec<Finding>,
}

/// What a stream has delivered in its whole life. A crash may lose the last moment's counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub transactions: u64,
    pub changes: u64,
    pub loaded_rows: u64,
    /// The transactions whose latencies have been added up. The sums wrap around.
    pub timed: u64,
    pub latency: Latency,
}

impl Totals {
    /// What has come since `earlier`.
    pub fn since(self, earlier: Totals) -> Totals {
        let timed = self.timed.saturating_sub(earlier.timed);
        Totals {
            transactions: self.transactions.saturating_sub(earlier.transactions),
            changes: self.changes.saturating_sub(earlier.changes),
            loaded_rows: self.loaded_rows.saturating_sub(earlier.loaded_rows),
            timed,
            latency: if timed > 0 {
                self.latency.combined(earlier.latency, u64::wrapping_sub)
            } else {
                Latency::default()
            },
        }
    }
}

/// The last transaction that all of a stream's tables have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delivered {
    pub sequence: u64,
    pub position: Position,
    /// When the source committed the next one, in microseconds since 1970. 0 until that has come.
    pub waiting_since: i64,
}

/// What a dry run would have delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub loaded_rows: u64,
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
    pub truncates: u64,
}

impl Counts {
    pub fn add(&mut self, op: Op) {
        *match op {
            Op::Insert => &mut self.inserts,
            Op::Update => &mut self.updates,
            Op::Delete => &mut self.deletes,
            Op::Truncate => &mut self.truncates,
        } += 1;
    }
}

impl std::fmt::Display for Counts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { loaded_rows, inserts, updates, deletes, truncates } = self;
        write!(
            f,
            "dry run: {loaded_rows} loaded rows, {inserts} inserts, {updates} updates, {deletes} deletes, {truncates} truncates"
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The stream has not yet learned its tables.
    #[default]
    Starting,
    Loading,
    Live,
    Lost,
    /// A table that takes no changes until it is loaded.
    Aside,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableReport {
    pub table: TableRef,
    pub phase: Phase,
    /// The load request under which the table awaits rows, if it does.
    pub awaits: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<Keys>,
    /// An operator copies the table's rows manually.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "by_hand")]
    pub manual: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LoadProgress {
    pub step: String,
    pub tables_done: usize,
    pub tables: usize,
    pub rows: u64,
    pub estimated_rows: u64,
    pub rows_per_second: u64,
    pub seconds_left: Option<u64>,
}

impl std::fmt::Display for LoadProgress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { step, tables_done, tables, rows, estimated_rows, rows_per_second, .. } = self;
        write!(f, "{step}: {tables_done} of {tables} tables, {rows} of about {estimated_rows} rows")?;
        write!(f, ", {rows_per_second} rows/s")?;
        match self.seconds_left.map(std::time::Duration::from_secs) {
            Some(left) => write!(f, ", {} left", humantime::format_duration(left)),
            None => Ok(()),
        }
    }
}

/// What capture has to say about a source.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceReport {
    /// The lock that a change at the source waits for.
    pub awaited_lock: Option<String>,
    /// A slot cannot be made before some long transaction ends.
    pub awaits_transactions: bool,
    pub findings: Vec<SubscriptionFinding>,
    /// The findings were made after this marker had been asked for.
    pub findings_marker: u64,
    /// The source's schema, when its streams had been told of every change to it.
    pub schema_fingerprint: Option<String>,
    /// How old the transaction last read was when the source sent it.
    pub behind_seconds: f64,
    /// The last marker written.
    pub marker: u64,
    /// Whether each switchover's guard blocks all of its tables, or none.
    pub guards: BTreeMap<String, bool>,
    /// When the last of them began to block, in microseconds since 1970.
    pub blocked_at: Option<i64>,
    /// The selected tables that capture has yet to publish.
    pub unpublished_tables: usize,
    /// A peer group's member has committed every write that it stamps at or before this.
    pub promised: i64,
    /// The member has row versions that are not settled.
    pub is_unsettled: bool,
}

impl SourceReport {
    pub fn waiting_for(&self) -> Option<String> {
        const TRANSACTIONS: &str =
            "transactions that are writing on the source's server to end (see pg_stat_activity and pg_prepared_xacts)";
        self.awaited_lock.clone().or_else(|| self.awaits_transactions.then(|| TRANSACTIONS.into()))
    }
}

/// How far the router has numbered each stream.
pub type RouterReport = BTreeMap<Id, Routed>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Routed {
    pub sequence: u64,
    /// No transaction that awaits delivery was committed before this, in microseconds since 1970.
    pub waiting_since: i64,
    #[serde(default)]
    pub backlog: Backlog,
}

/// Something that a subscription asks for and does not get.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SubscriptionFinding {
    pub subscription: String,
    #[serde(flatten)]
    pub finding: Finding,
    /// The subscription gets nothing at all.
    pub fatal: bool,
    /// The table that is not replicated, if the finding is about one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub table: Option<TableRef>,
}
