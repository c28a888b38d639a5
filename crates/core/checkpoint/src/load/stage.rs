//! The stages by which a table comes to be live, and every transition between them.
//!
//! ```text
//! Wanted ─► Copying ─► Building ─► Built ─► CatchingUp ─► Live ─► Repairing ─► Built
//!              └► Mixed ──┘                                 └───► Lost
//! ```
//!
//! From any stage, a table can be wanted again or set aside.

use millrace_model::{Position, report::Phase};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Wanted,
    Copying(Copying),
    /// The table's rows are in, and a comparison has yet to bring them to one snapshot.
    Mixed,
    /// The table was live, and stays at this position while it is repaired.
    #[serde(rename = "mending")]
    Repairing(Position),
    /// The rows as of this snapshot are in; indexes are not.
    Building(Position),
    Built(Position),
    /// Takes the changes after this snapshot, from the replay of the queue.
    CatchingUp(Position),
    Live,
    /// The table may have missed changes.
    Lost,
    /// The destination does not have the table, or an operator has paused it. It takes no changes until an operator has
    /// it loaded.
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
    /// The rows that earlier attempts have brought.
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
            | Stage::Repairing(snapshot)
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

/// What happens to a table.
#[derive(Clone, Debug)]
pub(crate) enum Event {
    /// All the table's rows are asked for.
    Requested,
    CopyStarted(Copying),
    /// The table's last row is in, and all are of one snapshot. The stream may have gone on meanwhile.
    Copied,
    /// Like `Copied`, for a stream that has waited at the snapshot.
    CopiedInPlace,
    /// The table's rows are in, but they are not known to be those of one snapshot.
    Doubted,
    /// A comparison has brought the table to this snapshot.
    Verified(Position),
    /// The table has the indexes of this snapshot.
    IndexesBuilt(Position),
    ReplayStarted,
    CaughtUp,
    /// The table is to stay at this position, while its rows are repaired.
    RepairStarted(Position),
    RepairEnded,
    /// Conflicts were passed over for its repair, which has failed.
    RepairAbandoned,
    /// The table's rows have reached the destination in another way, and stand where the stream does.
    Adopted,
    ChangesLost,
    SetAside,
}

impl Stage {
    /// `None` if the event means nothing at this stage, as when it belongs to a load that has been given up.
    pub(crate) fn after(&self, event: Event) -> Option<Stage> {
        Some(match (self, event) {
            (_, Event::Requested) => Stage::Wanted,
            (Stage::Wanted | Stage::Copying(_) | Stage::Aside, Event::CopyStarted(copying)) => Stage::Copying(copying),
            (Stage::Copying(copying), Event::Copied) => Stage::Building(copying.snapshot),
            (Stage::Copying(_), Event::CopiedInPlace) => Stage::Live,
            (_, Event::Doubted) => Stage::Mixed,
            (Stage::Mixed, Event::Verified(snapshot)) => Stage::Building(snapshot),
            (Stage::Building(snapshot), Event::IndexesBuilt(built)) if *snapshot == built => Stage::Built(built),
            (Stage::Built(snapshot), Event::ReplayStarted) => Stage::CatchingUp(*snapshot),
            (Stage::CatchingUp(_), Event::CaughtUp) => Stage::Live,
            (Stage::Live, Event::RepairStarted(position)) => Stage::Repairing(position),
            (Stage::Repairing(position), Event::RepairEnded) => Stage::Built(*position),
            (Stage::Repairing(_), Event::RepairAbandoned) => Stage::Live,
            (_, Event::Adopted) => Stage::Live,
            (Stage::Live, Event::ChangesLost) => Stage::Lost,
            (_, Event::SetAside) => Stage::Aside,
            _ => return None,
        })
    }
}
