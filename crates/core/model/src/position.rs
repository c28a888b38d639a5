use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// An offset in a source's log, written as PostgreSQL writes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let half = |half| u32::from_str_radix(half, 16).ok().map(u64::from);
        text.split_once('/')
            .and_then(|(high, low)| Some(Lsn(half(high)? << 32 | half(low)?)))
            .ok_or_else(|| format!("{text:?} is not a log position"))
    }
}

/// A place in a source's log. A restored source reuses offsets, so each new slot starts an incarnation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub incarnation: u32,
    pub lsn: Lsn,
}

impl Position {
    pub fn new(incarnation: u32, lsn: Lsn) -> Self {
        Self { incarnation, lsn }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lsn.fmt(f)
    }
}

/// All that the reader of a queue needs to go on where it left off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// The first message that may hold something new.
    pub offset: u64,
    /// Everything up to here has been consumed.
    pub at: Position,
    /// The newest writer seen.
    pub epoch: u64,
}

/// The point up to which a destination has had its changes by other means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct After {
    pub commit: Lsn,
    /// The last change that the destination has of the next transaction, if any.
    pub change: Option<Lsn>,
}

/// Also reads a number, and the pair of them in Debezium's `source.sequence`.
impl FromStr for After {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_wrapping = |c: char| "[]\"\\".contains(c) || c.is_whitespace();
        let read = |part: &str| part.parse().ok().or_else(|| part.parse().ok().map(Lsn));
        match text.split(',').map(|part| read(part.trim_matches(is_wrapping))).collect::<Vec<_>>()[..] {
            [Some(commit)] => Ok(Self { commit, change: None }),
            [Some(commit), change @ Some(_)] => Ok(Self { commit, change }),
            _ => Err("write a position as 0/16B3748, as a number, or as the two numbers of Debezium's source.sequence"
                .into()),
        }
    }
}

impl TryFrom<String> for After {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<After> for String {
    fn from(after: After) -> String {
        after.change.map_or(after.commit.to_string(), |change| format!("{},{change}", after.commit))
    }
}
