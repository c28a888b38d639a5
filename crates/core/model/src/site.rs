//! What a head office and a remote site know of each other.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Id;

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
