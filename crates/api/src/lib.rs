//! The bodies of the REST API, shared by control and the command line.

pub mod audit;
pub mod log;
pub mod monitor;
mod state;

use millrace_config::{Destination, Difference, Invalid, Source};
use millrace_model::{
    After, Code, ColumnPattern, ConflictRecord, FaultCode, Finding, Pattern,
    compare::Compared,
    report::{Counts, LoadProgress},
    site::MailboxStatus,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::monitor::Alert;
pub use crate::state::State;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub streams: Vec<StreamStatus>,
    /// Streams that are being removed, with what each still waits for.
    pub removing: Vec<String>,
    #[serde(default)]
    pub sources: Vec<SourceStatus>,
    /// The thresholds that are currently exceeded.
    #[serde(default)]
    pub alerts: Vec<Alert>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SourceStatus {
    pub source: String,
    /// The WAL that the source retains for Millrace. Unknown while no capture can reach it, and for a topic.
    #[serde(rename = "held_log_bytes")]
    pub retained_wal_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct StreamStatus {
    pub subscription: String,
    pub destination: String,
    pub source: String,
    pub state: State,
    /// The last transaction that all of the stream's tables have. Those that an operator has skipped count too.
    pub sequence: u64,
    /// How many of those were skipped.
    #[serde(default)]
    pub skipped: u64,
    /// The last transaction that the router has numbered.
    pub routed_sequence: u64,
    /// The transaction that stopped the stream.
    pub blocked_sequence: Option<u64>,
    /// Whether `resume --force` could get past that transaction.
    #[serde(default)]
    pub can_force: bool,
    pub position: String,
    /// Unknown while the source is not being read.
    pub lag_seconds: Option<f64>,
    /// What awaits delivery, before compression.
    #[serde(default)]
    pub backlog_bytes: u64,
    pub error: Option<String>,
    /// The stable code of `error`.
    #[serde(default)]
    pub error_code: Option<FaultCode>,
    /// Set if a database has reported that error.
    #[serde(default)]
    pub sqlstate: Option<String>,
    pub waiting_for: Option<String>,
    pub load: Option<LoadProgress>,
    pub tables: Vec<TableStatus>,
    /// The stream is live, and nothing is known to be missing from its copy.
    #[serde(default)]
    pub complete: bool,
    #[serde(default)]
    pub findings: Vec<Finding>,
    /// The messages of those findings that are not notes.
    pub warnings: Vec<String>,
    /// New tables and columns that wait for `accept`.
    #[serde(default)]
    pub held: Vec<HeldStatus>,
    /// The position of `resume --after`, until a change beyond it has been delivered.
    #[serde(default)]
    pub after: Option<String>,
    /// What the stream would have delivered, if it is a dry run.
    #[serde(default)]
    pub dry_run: Option<Counts>,
    /// The rows that diffs have found differing, and that have not been repaired since. Absent before the first diff.
    #[serde(default)]
    pub differences: Option<u64>,
    /// Set for a remote site.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mailbox: Option<MailboxStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct HeldStatus {
    pub table: String,
    /// Absent if the whole table is new.
    pub column: Option<String>,
}

/// With neither tables nor columns, the request covers all that is held back.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Accept {
    pub stream: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<Pattern>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<ColumnPattern>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reset {
    pub stream: String,
}

impl StreamStatus {
    pub fn name(&self) -> String {
        format!("{}/{}", self.subscription, self.destination)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TableStatus {
    pub table: String,
    pub state: State,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DefineOptions {
    pub dry_run: bool,
    pub prune: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DeleteOptions {
    pub dry_run: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Defined {
    pub changes: Vec<Difference>,
    /// What capture will change at the sources.
    pub source_changes: Vec<String>,
    /// The slots and queues that go.
    #[serde(default)]
    pub removals: Vec<String>,
    pub findings: Vec<String>,
    pub notes: Vec<String>,
    /// The removal of the streams that this ended.
    pub job: Option<Uuid>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Streams {
    /// `SUBSCRIPTION/DESTINATION` or `SUBSCRIPTION`; all streams if absent.
    pub stream: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pause {
    pub stream: String,
    /// The whole stream if empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<Pattern>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Resume {
    pub stream: String,
    #[serde(default)]
    pub force: bool,
    /// With `force`: the request is refused unless this is the blocking transaction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sequence: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<After>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<Pattern>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Numbered {
    pub stream: String,
    pub sequence: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Load {
    pub stream: String,
    /// All if empty.
    #[serde(default)]
    pub tables: Vec<Pattern>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<Vec<serde_json::Value>>,
    #[serde(default, rename = "where", skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub named: Option<String>,
    /// Starts a manual load, which `done` finishes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub begin: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub done: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    pub stream: String,
    /// All if empty.
    #[serde(default)]
    pub tables: Vec<Pattern>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Repair {
    pub stream: String,
    #[serde(default)]
    pub tables: Vec<Pattern>,
    #[serde(default)]
    pub dry_run: bool,
    /// The dry run's SQL repairs the source.
    #[serde(default)]
    pub source: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SwitchOver {
    pub stream: String,
    #[serde(default)]
    pub reverse: bool,
    /// Only list what blocks the switchover.
    #[serde(default)]
    pub dry_run: bool,
    /// Go ahead despite findings, and record them.
    #[serde(default)]
    pub force: bool,
    /// Seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Remove {
    pub subscription: String,
    /// Forget it without cleaning the source.
    #[serde(default)]
    pub force: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PassThrough {
    pub stream: String,
    pub sql: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Passthroughs {
    pub passthroughs: Vec<PassthroughEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PassthroughEntry {
    pub subscription: String,
    pub destination: String,
    pub requested_at: String,
    pub sql: String,
    /// Null until the SQL has been run or skipped.
    pub outcome: Option<PassthroughOutcome>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PassthroughOutcome {
    pub sequence: u64,
    pub position: String,
    pub skipped: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Checked {
    /// The most severe first.
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckQuery {
    /// The codes of findings to leave out, with commas between.
    pub ignore: Option<String>,
}

impl CheckQuery {
    pub fn ignored(&self) -> Result<Vec<Code>, String> {
        self.ignore.iter().flat_map(|codes| codes.split_terminator(',')).map(str::parse).collect()
    }
}

/// A definition to try out. Nothing is stored or changed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Probe {
    /// Without `source` or `destination`, this names a stored source.
    pub name: String,
    pub source: Option<Source>,
    pub destination: Option<Destination>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Probed {
    /// Empty if all is well.
    pub findings: Vec<String>,
    /// A source's tables, each as a pattern for just that table.
    pub tables: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Job {
    pub id: Uuid,
    pub state: JobState,
    /// What the job waits for, why it ended as it did, or a note on its result.
    pub detail: Option<String>,
    #[serde(flatten)]
    pub result: JobResult,
}

/// What some kinds of job have to show once they are done.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct JobResult {
    #[serde(flatten)]
    pub compared: Option<Compared>,
    /// For `pg_dump --snapshot`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    /// How long no database took writes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked_seconds: Option<f64>,
    /// What blocks a switchover, or what it has been forced past.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub obstacles: Vec<Finding>,
    /// The stream in the reverse direction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reverse: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Running,
    Done,
    /// A stream is stopped or lost, or there is none.
    Stopped,
    /// The job could not be carried out.
    Failed,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConflictsQuery {
    /// `SUBSCRIPTION/DESTINATION` or `SUBSCRIPTION`; all streams if absent.
    pub stream: Option<String>,
    /// How many of the newest conflicts to return: 10,000 by default and at most.
    #[schemars(range(min = 1, max = 10000))]
    pub limit: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Conflicts {
    pub conflicts: Vec<ConflictEntry>,
    /// How many there are, including those too old to be listed.
    pub total: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ConflictEntry {
    pub subscription: String,
    pub destination: String,
    pub recorded_at: String,
    #[serde(flatten)]
    pub record: ConflictRecord,
}

/// An error reply, as in RFC 9457.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    #[serde(rename = "type")]
    pub kind: String,
    pub title: String,
    pub status: u16,
    pub detail: String,
    /// The definition at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub invalid: Option<Invalid>,
}
