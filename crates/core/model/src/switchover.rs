//! Making a stream's destination the database to write to.
//!
//! Invariant: the source takes writes again only from [`SwitchoverStage::Undoing`], and no step from
//! [`SwitchoverStage::Opening`] on leads there. So never do both take writes.

use serde::{Deserialize, Serialize};

use crate::{Finding, Id};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switchover {
    pub subscription: String,
    pub destination: String,
    /// The stream that ends with the switchover.
    pub stream: Id,
    /// The function at the source that refuses writes.
    pub guard: String,
    /// The opposite stream's subscription and destination, if one is wanted.
    pub reverse: Option<(String, String)>,
    pub step: SwitchoverStage,
    /// The marker that this step waits for.
    pub marker: u64,
    /// These three are in microseconds since 1970.
    pub deadline: i64,
    pub blocked_at: Option<i64>,
    pub ended_at: Option<i64>,
    /// Why the switchover is undone.
    pub why: Option<String>,
    /// The comparison that this step waits for.
    #[serde(default)]
    pub comparison: u64,
    /// The switchover goes ahead despite findings.
    #[serde(default)]
    pub is_forced: bool,
    /// The findings for which it was undone, or which it has been forced past.
    #[serde(default)]
    pub obstacles: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SwitchoverStage {
    Undone,
    Undoing,
    /// Done, and then made the opposite stream of another switchover.
    Revived,
    CatchingUp,
    /// The objects of the two databases are compared.
    Comparing,
    /// The opposite stream gets its slot and its publication.
    Preparing,
    /// The source's tables get their guard, which does nothing yet.
    Arming,
    Blocking,
    Draining,
    /// The rows of unlogged tables are copied.
    Copying,
    /// The opposite stream begins to collect changes.
    Waking,
    /// An earlier switchover's guard is taken off the destination.
    Opening,
    Retiring,
    Reversing,
    Done,
}

/// What capture is to do with the guard of the source's tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guarding {
    Arm,
    Close,
    KeepClosed,
    Lift,
}

impl Switchover {
    pub fn name(&self) -> String {
        format!("{}/{}", self.subscription, self.destination)
    }

    pub fn is_of(&self, subscription: &str, destination: &str) -> bool {
        (&*self.subscription, &*self.destination) == (subscription, destination)
    }

    pub fn is_under_way(&self) -> bool {
        !matches!(self.step, SwitchoverStage::Undone | SwitchoverStage::Revived | SwitchoverStage::Done)
    }

    pub fn can_be_undone(&self) -> bool {
        (SwitchoverStage::CatchingUp..SwitchoverStage::Opening).contains(&self.step)
    }

    /// Whether its definitions no longer call for a stream.
    pub fn has_retired(&self) -> bool {
        self.step >= SwitchoverStage::Retiring
    }

    pub fn guarding(&self) -> Option<Guarding> {
        match self.step {
            SwitchoverStage::Arming => Some(Guarding::Arm),
            SwitchoverStage::Blocking => Some(Guarding::Close),
            SwitchoverStage::Draining
            | SwitchoverStage::Copying
            | SwitchoverStage::Waking
            | SwitchoverStage::Opening => Some(Guarding::KeepClosed),
            SwitchoverStage::Undoing => Some(Guarding::Lift),
            _ => None,
        }
    }

    pub fn blocked_seconds(&self) -> Option<f64> {
        self.blocked_at.zip(self.ended_at).map(|(from, to)| ((to - from) / 1000) as f64 / 1e3)
    }
}

/// The start of each guard's name.
pub const GUARD: &str = "millrace_switched_";
