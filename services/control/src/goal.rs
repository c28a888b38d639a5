//! What a command sets out to reach, and how far a stream is from that goal.

use millrace_api::State;
use millrace_model::{Finding, Id, Pattern, hold::Held};
use serde::{Deserialize, Serialize};

use crate::status::View;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Goal {
    /// Each stream is live and has passed its marker.
    CaughtUp(Vec<(Id, u64)>),
    /// The same, and then this many more times with new markers. In a peer group, delivering makes changes of its own.
    CaughtUpAndAgain(Vec<(Id, u64)>, u8),
    /// Apply has taken up the streams' present orders.
    Obeyed(Vec<Id>),
    /// Each stream has carried out its load order.
    Loading(Vec<(Id, u64)>),
    /// Each stream has run the passthrough with this number.
    PassedThrough(Vec<Id>, u64),
    /// Each stream has taken up its request.
    Answered(Vec<(Id, u64)>),
    /// The snapshot for this manual load is held.
    Exported(Id, u64),
    /// Each stream's comparison has ended.
    Compared {
        numbers: Vec<(Id, u64)>,
        #[serde(rename = "mends")]
        repairs: bool,
        /// All tables if empty.
        #[serde(default)]
        tables: Vec<Pattern>,
        /// False for a load of some rows.
        #[serde(default)]
        is_whole: bool,
        /// The named streams that have no copy to compare.
        #[serde(default)]
        passed_over: Vec<String>,
    },
    /// The comparison for a switchover's dry run has ended. The finding is a blocker whatever the comparison shows.
    Assessed(Id, u64, Option<Finding>),
    /// The switchover with this guard has ended.
    SwitchedOver(String),
    Removed(Vec<Id>),
    /// The stream's subscription no longer holds back these tables and columns.
    Accepted(Id, Vec<Held>),
}

/// One stream's progress towards a goal.
pub(crate) enum GoalState {
    Reached(Option<String>),
    Pending(String),
    Stopped(String),
    Failed(String),
}

pub(crate) fn described(view: &View<'_>) -> String {
    let progress = view.apply.report.load.as_ref().filter(|_| view.state() == State::Loading).map(ToString::to_string);
    let why = view
        .fault()
        .map(|fault| fault.to_string())
        .or(view.waiting_for().map(|what| format!("waiting for {what}")))
        .or(progress);
    format!("{} is {}{}", view.stream.name(), view.state(), why.map(|why| format!(": {why}")).unwrap_or_default())
}
