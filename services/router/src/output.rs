//! One stream's end of the router: its numbers, its frames, and the cap on its backlog. No I/O.
//!
//! Leaving a transaction out changes no number, and shows as a gap. So it need not repeat on a replay.

use millrace_model::{Backlog, Header, Id, Position, Signal, TraceStamp, settings::Size};
use millrace_rules::Masker;
use millrace_wire::{Framer, Sealed};
use serde::{Deserialize, Serialize};

/// What the router is told of a stream.
pub struct Recipient {
    pub id: Id,
    pub masker: Option<Masker>,
    pub cap: Size,
}

/// The last entry of a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Numbered {
    pub sequence: u64,
    pub position: Position,
    /// The numbers that transactions in a gap of the log may have had. None is given twice.
    #[serde(default)]
    pub reserved: u64,
}

pub struct Output {
    pub recipient: Recipient,
    pub sequence: u64,
    /// The commit time of the first transaction numbered since this was last taken, and how many there are.
    pub first_committed_at: Option<i64>,
    pub transactions: u64,
    /// The last transaction left out.
    pub dropped: Option<Position>,
    /// The trace stamp for the next transaction that takes a number.
    pub trace_stamp: Option<TraceStamp>,
    pub(crate) framer: Framer,
    pub(crate) reserved: u64,
    /// The open transaction takes a number here.
    numbered: bool,
    /// How many bytes the framer may come to.
    allowance: u64,
    /// How many of its bytes have been counted for a round.
    counted: u64,
}

impl Output {
    pub(crate) fn new(recipient: Recipient, epoch: u64, Numbered { sequence, position, reserved }: Numbered) -> Self {
        let framer = Framer::relaying(epoch, position);
        let allowance = recipient.cap.0;
        Self {
            recipient,
            sequence,
            first_committed_at: None,
            transactions: 0,
            dropped: None,
            trace_stamp: None,
            framer,
            reserved,
            numbered: false,
            allowance,
            counted: 0,
        }
    }

    pub(crate) fn last(&self) -> Numbered {
        Numbered { sequence: self.sequence, position: self.framer.position(), reserved: self.reserved }
    }

    /// So many of the bytes that have been taken from this output await delivery.
    pub fn set_backlog(&mut self, bytes: u64) {
        self.allowance = self.framer.bytes().saturating_add(self.recipient.cap.0.saturating_sub(bytes));
    }

    pub(crate) fn take_growth(&mut self) -> u64 {
        self.framer.bytes().saturating_sub(std::mem::replace(&mut self.counted, self.framer.bytes()))
    }

    /// Seals all whole transactions, and takes what is to be written.
    pub fn take_sealed(&mut self) -> Vec<Sealed> {
        self.framer.flush();
        std::iter::from_fn(|| self.framer.take()).collect()
    }

    pub(crate) fn begin(&mut self, header: Header, numbered: bool) {
        self.numbered = numbered;
        self.framer.begin(Header { sequence: if numbered { self.sequence + self.reserved + 1 } else { 0 }, ..header });
        if numbered && let Some(trace_stamp) = self.trace_stamp.take() {
            self.framer.stamp(trace_stamp);
        }
    }

    /// The number that the open transaction takes here, if it is to be delivered.
    pub(crate) fn open_number(&self) -> Option<u64> {
        (self.framer.is_open() && self.numbered && !self.framer.is_discarding())
            .then(|| self.sequence + self.reserved + 1)
    }

    /// What takes no number is small, and is how a load repairs the stream.
    pub(crate) fn keep_to_cap(&mut self) {
        if self.numbered && self.framer.bytes() > self.allowance {
            self.framer.discard();
        }
    }

    pub(crate) fn commit(&mut self, header: Header) {
        self.keep_to_cap();
        // The first to be left out makes way for the reason. The others show with the next entry.
        if self.framer.is_discarding() && self.dropped.replace(header.position) != Some(self.framer.position()) {
            self.framer.abandon();
            self.framer.begin(Header { sequence: 0, ..header });
            self.framer.signal(&Signal::Break(Backlog::overflow(self.recipient.cap)));
        }
        self.framer.commit();
        if self.numbered {
            self.sequence += std::mem::take(&mut self.reserved) + 1;
            self.transactions += 1;
            self.first_committed_at.get_or_insert(header.committed_at);
        }
    }
}
