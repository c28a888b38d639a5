//! One end's positions and resend counts, and how that end classifies an incoming message. No I/O.
//!
//! Invariant: confirmed <= the other end's received <= sent. A gap raises the resend count that the receiver
//! expects; the sender then starts again from what is confirmed, and all under a lower count is set aside.

use std::fmt;

use millrace_model::{Id, site::MailboxStatus, time};
use serde::{Deserialize, Serialize};

use crate::{Address, Header, Point};

/// Why a message is not applied.
#[derive(Clone, Debug, PartialEq)]
pub enum Aside {
    CutShort,
    Damaged,
    NewerFormat(u8),
    NeedsKey,
    WrongSignature,
    UnknownSender,
    OtherSite(String),
    NeverSent,
    Diverged,
    OldResend,
    BeforeReset,
    AlreadyApplied,
    AfterGap,
}

impl Aside {
    /// The reason as it appears in the name of a file that is set aside.
    pub(crate) fn word(&self) -> &'static str {
        match self {
            Aside::CutShort => "cut-short",
            Aside::Damaged => "damaged",
            Aside::NewerFormat(_) => "newer-format",
            Aside::NeedsKey | Aside::WrongSignature => "wrong-signature",
            Aside::UnknownSender => "unknown-sender",
            Aside::OtherSite(_) => "other-site",
            Aside::NeverSent => "never-sent",
            Aside::Diverged => "diverged",
            Aside::OldResend => "old-resend-count",
            Aside::BeforeReset => "before-reset",
            Aside::AlreadyApplied => "already-applied",
            Aside::AfterGap => "after-gap",
        }
    }
}

impl fmt::Display for Aside {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Aside::CutShort => write!(f, "it is cut short"),
            Aside::Damaged => write!(f, "it is damaged: its checksum is wrong"),
            Aside::NewerFormat(version) => {
                write!(f, "it has format {version}, which needs a newer version of Millrace")
            }
            Aside::NeedsKey => write!(f, "it has a signature, and there is no key to check that with"),
            Aside::WrongSignature => write!(f, "its signature is not by this site's key"),
            Aside::UnknownSender => write!(f, "it is from an unknown sender"),
            Aside::OtherSite(site) => write!(f, "it is meant for another site, {}", millrace_model::printable(site)),
            Aside::NeverSent => write!(f, "it confirms what was never sent"),
            Aside::Diverged => write!(f, "it does not follow the changes that have come before"),
            Aside::OldResend => write!(f, "it has an old resend count"),
            Aside::BeforeReset => write!(f, "it is from before the site was reset"),
            Aside::AlreadyApplied => write!(f, "it is already applied"),
            Aside::AfterGap => write!(f, "a message before it is missing, so a resend is asked for"),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Fate {
    /// The message's data from the received point on is next.
    Apply,
    /// The message has only positions.
    Noted,
    Aside(Aside),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Track {
    pub sent: u64,
    /// How far messages have been posted under the current resend count.
    pub posted: Point,
    pub confirmed: Point,
    pub resend: u64,
    pub received: Point,
    /// At the head office, the digest of the last change received, if known.
    pub received_digest: Option<u32>,
    /// The resend count that this end expects.
    pub asked: u64,
    pub heard_at: Option<i64>,
    /// The other end needs a message with this end's positions.
    pub owes_word: bool,
}

impl Track {
    /// Records the other end's positions, even from a message whose data is of no use.
    pub fn hear(&mut self, header: &Header) -> Result<(), Aside> {
        if header.confirms > (self.sent, 0) {
            return Err(Aside::NeverSent);
        }
        self.confirmed = self.confirmed.max(header.confirms);
        self.posted = if header.asks > self.resend { self.confirmed } else { self.posted.max(self.confirmed) };
        self.resend = self.resend.max(header.asks);
        self.owes_word |= header.confirms < self.posted;
        Ok(())
    }

    pub fn judge(&mut self, header: &Header) -> Fate {
        self.heard_at = Some(time::now());
        self.owes_word |= header.keeps_from < header.end.0 || header.start < header.end || header.resend < self.asked;
        if header.resend < self.asked {
            return Fate::Aside(Aside::OldResend);
        }
        self.asked = header.resend;
        match () {
            () if header.start > self.received => Fate::Aside(Aside::AfterGap),
            () if header.end > self.received => Fate::Apply,
            () if header.start == header.end => Fate::Noted,
            () => Fate::Aside(Aside::AlreadyApplied),
        }
    }

    pub fn ask_again(&mut self) {
        self.asked += 1;
        self.owes_word = true;
    }

    pub fn has_unposted(&self) -> bool {
        self.posted.0 < self.sent
    }

    pub fn awaits_confirmation(&self) -> bool {
        self.confirmed.0 < self.sent
    }

    /// The header of the next message, which then counts as posted.
    pub fn header(&mut self, address: Address, generation: u64, copy: Option<Id>, end: Point) -> Header {
        let Self { resend, confirmed, received, asked, .. } = *self;
        self.owes_word = false;
        Header {
            address,
            generation,
            copy,
            resend,
            start: std::mem::replace(&mut self.posted, end),
            end,
            keeps_from: confirmed.0,
            confirms: received,
            confirms_digest: self.received_digest,
            asks: asked,
            written_at: time::now(),
            terms: None,
            news: None,
        }
    }

    pub fn status(&self) -> MailboxStatus {
        MailboxStatus {
            sent: self.sent,
            confirmed: self.confirmed.0,
            received: self.received.0,
            resend_count: self.resend,
            receive_resend_count: self.asked,
            last_heard_at: self.heard_at.map(time::rfc3339),
            ..MailboxStatus::default()
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn address() -> Address {
        Address { installation: Id::from_stored("i".into()), destination: "d".into(), subscription: "s".into() }
    }

    #[derive(Default)]
    struct End {
        track: Track,
        inbox: Vec<Header>,
        applied: Vec<u64>,
    }

    impl End {
        fn turn(&mut self, reminds: bool) -> Vec<Header> {
            let mut inbox = std::mem::take(&mut self.inbox);
            let mut has_gap = false;
            let track = &mut self.track;
            inbox.sort_by_key(|header| (header.start, header.end));
            for header in inbox {
                track.hear(&header).unwrap();
                match track.judge(&header) {
                    Fate::Apply => {
                        self.applied.extend(std::mem::replace(&mut track.received, header.end).0..header.end.0)
                    }
                    fate => has_gap |= fate == Fate::Aside(Aside::AfterGap),
                }
            }
            if has_gap {
                track.ask_again();
            }
            track.owes_word |= reminds && track.awaits_confirmation();
            let next = || {
                (track.has_unposted() || track.owes_word)
                    .then(|| track.header(address(), 1, None, (track.sent.min(track.posted.0 + 3), 0)))
            };
            std::iter::from_fn(next).collect()
        }
    }

    #[test]
    fn both_ends_apply_everything_once_and_then_fall_silent_whatever_the_carrier_does() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut ends = [End::default(), End::default()];
            let mut late = Vec::new();
            let mut last = 0;
            for round in 0..400 {
                let sender = round % 2;
                ends[sender].track.sent += if round < 40 { rng.u64(..6) } else { 0 };
                for header in ends[sender].turn(rng.bool()) {
                    last = round;
                    late.extend((0..[0, 0, 1, 1, 1, 2][rng.usize(..6)]).map(|_| (1 - sender, header.clone())));
                }
                for (to, header) in late.extract_if(.., |_| rng.u8(..4) > 0) {
                    ends[to].inbox.push(header);
                }
            }
            for (end, other) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
                assert!(end.applied.iter().copied().eq(0..other.track.sent), "seed {seed}");
                assert!(!end.track.awaits_confirmation() && last < 380, "seed {seed}");
            }
        }
    }
}
