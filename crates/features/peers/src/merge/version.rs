//! A row's version: for each member, the stamp of its last write in the row's history.
//!
//! A stamp is microseconds since 1970, or one more than that of the version before if that is greater. So the
//! greatest is the writer's own.
//!
//! Versions that are settled get pruned, at each member in its own time, and the next write there starts a new
//! history. So stamps at or before the floor never count: all writes still to be compared have them in common.

use std::{
    cmp::{Ordering, Reverse},
    fmt,
};

use millrace_model::peer::{MemberNumber, Winner};

/// The default is that of a row without a record, which is older than any write.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Version(pub Vec<i64>);

impl Version {
    /// Parses the text form of an array.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let stamps = str::from_utf8(text).ok()?.strip_prefix('{')?.strip_suffix('}')?.split_terminator(',');
        stamps.map(|stamp| stamp.parse().ok()).collect::<Option<_>>().map(Self)
    }

    pub fn stamp(&self) -> i64 {
        self.0.iter().copied().max().unwrap_or(0)
    }

    pub fn writer(&self) -> MemberNumber {
        let stamp = self.stamp();
        self.0.iter().position(|member_stamp| *member_stamp == stamp).unwrap_or(0) as MemberNumber
    }

    fn of(&self, member: usize, floor: i64) -> i64 {
        self.0.get(member).copied().filter(|stamp| *stamp > floor).unwrap_or(0)
    }

    /// Whether this version's writer had seen `other`, or this version is `other`.
    pub(crate) fn descends_from(&self, other: &Self, floor: i64) -> bool {
        let writer = other.writer().into();
        self.of(writer, floor) >= other.of(writer, floor)
    }

    /// One total order, in which a version comes after all that its writer had seen. The greater wins.
    pub fn compare(&self, other: &Self, winner: Winner, floor: i64) -> Ordering {
        match winner {
            Winner::Latest => {
                let rank =
                    |version: &Self| (version.stamp() > floor).then(|| (version.stamp(), Reverse(version.writer())));
                rank(self).cmp(&rank(other))
            }
            Winner::Primary => {
                let members = 0..self.0.len().max(other.0.len());
                members.clone().map(|at| self.of(at, floor)).cmp(members.map(|at| other.of(at, floor)))
            }
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{}}}", self.0.iter().map(i64::to_string).collect::<Vec<_>>().join(","))
    }
}
