//! What a command sets out to reach, and how a stream stands towards that.

use millrace_model::{Finding, Id, Pattern, api::State, hold::Held};
use serde::{Deserialize, Serialize};

use crate::status::View;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Goal {
    /// Each stream is live and has passed its marker.
    CaughtUp(Vec<(Id, u64)>),
    /// The same, and then so many times more with new markers. In a peer group, delivering makes changes of its own.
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
        mends: bool,
        /// All if empty.
        #[serde(default)]
        tables: Vec<Pattern>,
        /// False for a load of some rows.
        #[serde(default)]
        is_whole: bool,
        /// The named streams that have no copy to compare.
        #[serde(default)]
        passed_over: Vec<String>,
    },
    /// The comparison for a switchover's dry run has ended. The finding stands in the way whatever that shows.
    Assessed(Id, u64, Option<Finding>),
    /// The switchover with this guard has ended.
    SwitchedOver(String),
    Removed(Vec<Id>),
    /// The stream's subscription no longer holds these back.
    Accepted(Id, Vec<Held>),
}

/// How one stream stands towards a goal.
pub(crate) enum Standing {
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
