//! The steps by which a table comes to be live.

use millrace_model::{
    Position, TableRef,
    report::{Phase, TableReport},
    request::Keys,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableEntry {
    pub table: TableRef,
    pub stage: Stage,
    /// Only an attempt that serves this request, or a later one, may load it.
    pub request: u64,
    /// Its rows at the destination may be removed: they are a load's own, or an operator said so.
    pub replace: bool,
    /// Rows of the present load; 0 once it is over.
    pub rows: u64,
    pub estimated_rows: u64,
    /// Consumers, a history or a procedure have had its rows, so its changes go on to them up to the load.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub flows: bool,
    /// The load is only of the rows that a request asks for, which may be found by these keys.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<Keys>,
    /// The source's blocks whose rows are in. Another attempt goes on from there.
    #[serde(default)]
    pub blocks_done: u32,
    /// Its rows may be of several moments, there twice or missing, so it must be mended once they are in.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mixed: bool,
    /// An operator is to copy it, or has done so and may have used another snapshot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_hand: bool,
    /// The destination has a history of it that this stream has written.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_history: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Wanted,
    Copying(Copying),
    /// Its rows are in, and a comparison has yet to bring them to one snapshot.
    Mixed,
    /// It was live, and stays at this position while it is repaired.
    Mending(Position),
    /// The rows as of this snapshot are in; indexes are not.
    Building(Position),
    Built(Position),
    /// Takes the changes after this snapshot, from a second reading of the queue.
    CatchingUp(Position),
    Live,
    /// May have missed changes.
    Lost,
    /// The destination does not have it, or an operator has paused it. It takes no changes until an operator has it loaded.
    Aside,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Copying {
    pub attempt: u64,
    pub snapshot: Position,
    /// `None` for a partitioned table, which has no rows of its own.
    pub columns: Option<Vec<String>>,
    /// Earlier rows have been removed.
    pub cleared: bool,
    /// Those that earlier attempts have brought.
    #[serde(default)]
    pub earlier_rows: u64,
    /// In a history, the sequence and the order that its rows follow.
    #[serde(default)]
    pub after: (u64, u64),
}

impl Stage {
    pub(crate) fn snapshot(&self) -> Option<Position> {
        match self {
            Stage::Copying(Copying { snapshot, .. })
            | Stage::Mending(snapshot)
            | Stage::Building(snapshot)
            | Stage::Built(snapshot)
            | Stage::CatchingUp(snapshot) => Some(*snapshot),
            Stage::Wanted | Stage::Mixed | Stage::Live | Stage::Lost | Stage::Aside => None,
        }
    }

    pub fn loads_after(&self) -> (u64, u64) {
        if let Stage::Copying(copying) = self { copying.after } else { (0, 0) }
    }

    pub fn awaits_rows(&self) -> bool {
        matches!(self, Stage::Wanted | Stage::Copying(_))
    }

    pub fn phase(&self) -> Phase {
        match self {
            Stage::Live => Phase::Live,
            Stage::Lost => Phase::Lost,
            Stage::Aside => Phase::Aside,
            _ => Phase::Loading,
        }
    }
}

impl TableEntry {
    pub(crate) fn new(table: TableRef, stage: Stage) -> Self {
        Self {
            table,
            stage,
            request: 0,
            replace: false,
            rows: 0,
            estimated_rows: 0,
            flows: false,
            partial: false,
            keys: None,
            blocks_done: 0,
            mixed: false,
            by_hand: false,
            has_history: false,
        }
    }

    /// Whether a load adds to its rows at the destination, and never removes one.
    pub fn keeps_history(&self) -> bool {
        self.has_history && self.table.is_full_history()
    }

    /// Its rows at the destination are all there from now on.
    pub(crate) fn note_history(&mut self) {
        self.has_history = self.table.is_full_history();
    }

    pub fn report(&self) -> TableReport {
        TableReport {
            table: self.table.clone(),
            phase: self.stage.phase(),
            awaits: self.stage.awaits_rows().then_some(self.request),
            keys: self.keys.clone(),
            by_hand: self.by_hand,
        }
    }
}
