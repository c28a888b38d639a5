//! What a site uploads.

use millrace_model::Op;
use serde::{Deserialize, Serialize};

/// A site's change to one row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SiteChange {
    /// 1, 2, 3, ... in each site's database.
    pub number: u64,
    pub table: u32,
    pub old: Option<Image>,
    pub new: Option<Image>,
    /// The next change is of the same transaction.
    pub goes_on: bool,
    /// A foreign key has made the change, as the source's own will.
    pub is_derived: bool,
    /// The digests of all changes before this one, and up to this one. They show when a restored site reuses a number.
    pub follows: u32,
    pub digest: u32,
}

/// A row's values in the source's text, by their columns' numbers there.
pub(crate) type Image = std::collections::BTreeMap<i32, Option<String>>;

impl SiteChange {
    pub(crate) fn op(&self) -> Op {
        Op::between(&self.old, &self.new)
    }
}
