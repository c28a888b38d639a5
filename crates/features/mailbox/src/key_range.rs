//! Ranges of keys, so that sites can insert rows without asking each other.

use serde::{Deserialize, Serialize};

/// The keys that one site may give to new rows of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyRange {
    pub table: u32,
    pub first: i64,
    pub last: i64,
    /// The source has no keys of the range from here on.
    pub next: i64,
}

impl KeyRange {
    /// For a site with this number and a key of this type, if there is room. The source's own keys stay below all.
    pub fn of(table: u32, site: i64, base_type: u32) -> Option<Self> {
        let (start, size, end): (i64, i64, i64) = match base_type {
            23 => (1_000_000_000, 1_000_000, i32::MAX.into()),
            // JavaScript holds these exactly.
            20 => (1_000_000_000_000_000, 10_000_000_000, 1 << 53),
            _ => return None,
        };
        let first = site.checked_mul(size)?.checked_add(start).filter(|first| *first <= end - size)?;
        Some(Self { table, first, last: first + size - 1, next: first })
    }
}
