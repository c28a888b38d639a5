//! The monitor's samples and alerts.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::state::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Threshold {
    Lag,
    HeldLog,
    Stopped,
    Conflicts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Alert {
    pub alert: Threshold,
    /// A stream, or `source NAME`.
    pub subject: String,
    /// What is wrong, and what to do.
    pub message: String,
    pub since: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HistoryQuery {
    /// `SUBSCRIPTION/DESTINATION` or `SUBSCRIPTION`; all streams if absent.
    pub stream: Option<String>,
    /// A time, or how long ago: `1h` by default.
    pub since: Option<String>,
    /// Samples are merged so that a stream has about this many at most: 240 by default, and at most 2,000.
    #[schemars(range(min = 1, max = 2000))]
    pub points: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct History {
    /// By stream, and then oldest first.
    pub samples: Vec<Sample>,
}

/// Rates and latencies are means over the sample's interval, and lag and sizes are the largest.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Sample {
    pub stream: String,
    /// The end of the interval.
    pub at: String,
    pub seconds: f64,
    /// The stream's state at the end of the interval.
    pub state: State,
    pub lag_seconds: Option<f64>,
    pub backlog_bytes: u64,
    #[serde(rename = "held_log_bytes")]
    pub retained_wal_bytes: Option<u64>,
    pub transactions_per_second: f64,
    pub changes_per_second: f64,
    pub loaded_rows_per_second: f64,
    /// From the commit until capture has read it. Absent if nothing was delivered.
    pub capture_seconds: Option<f64>,
    /// From then, through both queues and the router, until apply takes it up.
    pub queue_seconds: Option<f64>,
    /// From then until the destination has committed it.
    pub apply_seconds: Option<f64>,
}
