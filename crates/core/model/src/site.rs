//! What a head office and a remote site know of each other.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Id, Op};

/// A site's change to one row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SiteChange {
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
pub type Image = std::collections::BTreeMap<i32, Option<String>>;

impl SiteChange {
    pub fn op(&self) -> Op {
        Op::between(&self.old, &self.new)
    }
}

/// What the source has made of a site's changes. It is the last write of their transaction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// The site's database.
    pub copy: Id,
    /// All changes up to here are settled.
    pub upto: u64,
    pub rejections: Vec<Rejection>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rejection {
    /// The numbers of a transaction's first and last change.
    pub changes: (u64, u64),
    pub reason: String,
}

/// What a transaction at the source says of the site whose changes it makes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Uploaded {
    /// The transaction's first write: each change's number and digest, by which its echo is known.
    Begun {
        generation: u64,
        digests: Vec<(u64, u64)>,
    },
    Ended(Verdict),
}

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

/// Where one end of a mailbox stands. The head office counts its commits, and a site its changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct MailboxStatus {
    pub sent: u64,
    pub confirmed: u64,
    pub received: u64,
    /// How often the other end has asked for a resend, and how often this one has.
    pub resend_count: u64,
    pub receive_resend_count: u64,
    pub last_heard_at: Option<String>,
    pub unconfirmed_bytes: u64,
    /// A problem that needs an operator.
    pub trouble: Option<String>,
}

impl std::fmt::Display for MailboxStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { sent, confirmed, received, resend_count, receive_resend_count, last_heard_at, .. } = self;
        write!(f, "sent {sent}, confirmed {confirmed}, received {received}, ")?;
        write!(f, "resend counts {resend_count} out and {receive_resend_count} in, ")?;
        match last_heard_at {
            Some(time) => write!(f, "last heard from at {time}"),
            None => write!(f, "never heard from"),
        }
    }
}
