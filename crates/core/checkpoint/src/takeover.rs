//! `resume --after`: the destination has had the changes up to a point from another replicator.

use millrace_model::{After, Change, Position};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Takeover {
    /// The number of the last such order that has been carried out.
    #[serde(rename = "after_order")]
    pub(crate) order: u64,
    #[serde(rename = "after")]
    pub(crate) point: Option<After>,
    /// The incarnation that the point is of. A restored source uses the same LSNs for other transactions.
    #[serde(rename = "after_incarnation", skip_serializing_if = "Option::is_none")]
    pub(crate) incarnation: Option<u32>,
}

impl Takeover {
    /// The takeover point, which is set until a change beyond it has been written.
    pub fn point(&self) -> Option<After> {
        self.point
    }

    fn point_for(&self, position: Position) -> Option<After> {
        self.point.filter(|_| self.incarnation.is_none_or(|incarnation| incarnation == position.incarnation))
    }

    /// Whether the destination has had this whole transaction.
    pub fn covers(&self, position: Position) -> bool {
        self.point_for(position).is_some_and(|point| position.lsn <= point.commit)
    }

    pub fn covers_change(&self, change: &Change<'_>, position: Position) -> bool {
        let last_change = self.point_for(position).and_then(|point| point.change);
        self.covers(position) || last_change.is_some_and(|last| (1..=last.0).contains(&change.lsn.0))
    }

    /// Notes that a transaction with changes has been written.
    pub fn wrote(&mut self, position: Position) {
        if !self.covers(position) {
            self.point = None;
        }
    }
}
