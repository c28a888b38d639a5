//! How far a stream has read its queue.
//!
//! While a table loads, its changes are passed over, and `held` keeps them in the queue. Once its rows are in, the
//! queue is replayed from there. The replay touches only the loaded tables until it is back at `done`, so it always
//! gets there, however busy the source. Reading twice side by side would keep live tables moving meanwhile, but might
//! never converge.

use millrace_model::{Cursor, Position, report::Delivered, settings::is_default};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogPosition {
    pub sequence: u64,
    pub done: Cursor,
    /// When the source committed that transaction, in microseconds since 1970.
    pub committed_at: i64,
    pub marker: u64,
    /// The last passthrough run or skipped.
    pub passthrough: u64,
    /// How many transactions an operator has had passed over.
    #[serde(skip_serializing_if = "is_default")]
    pub skipped: u64,
    /// Where the changes of the tables that are being loaded begin.
    held: Option<Cursor>,
    /// The last transaction that those tables have had. It is kept until they have caught up.
    #[serde(skip_serializing_if = "Option::is_none")]
    lagging: Option<Delivered>,
    /// How far the replay has come.
    replay: Option<Cursor>,
    /// No change after this position is missing.
    pub(crate) intact_from: Position,
    /// After a gap, the next sequence is not known.
    pub(crate) renumbered: bool,
    /// The next transaction, and how many of its items a destination has had to commit ahead of the rest.
    #[serde(rename = "begun", skip_serializing_if = "Option::is_none")]
    pub(crate) partly_committed: Option<(Position, u64)>,
}

impl LogPosition {
    /// Where reading goes on.
    pub fn cursor(&self) -> Cursor {
        self.replay.unwrap_or(self.done)
    }

    /// Every table has the transactions up to here.
    pub fn complete_to(&self) -> Position {
        self.held.unwrap_or(self.cursor()).at
    }

    /// Set while some tables lack transactions that the others have.
    pub fn lagging(&self) -> Option<Delivered> {
        self.lagging.filter(|lagging| lagging.sequence < self.sequence)
    }

    /// Whether the queue keeps changes for a table that is still to get rows or indexes.
    pub fn holds_changes(&self) -> bool {
        self.held.is_some()
    }

    pub fn is_replaying(&self) -> bool {
        self.replay.is_some()
    }

    /// The first message of the queue that is still needed.
    pub fn needed_from(&self) -> u64 {
        self.held.map_or(u64::MAX, |held| held.offset).min(self.cursor().offset)
    }

    /// False for a transaction that only the replay can meet.
    pub fn is_new(&self, position: Position) -> bool {
        position > self.done.at
    }

    /// Whether no table is still to get this transaction.
    pub fn has_passed(&self, sequence: u64) -> bool {
        self.sequence >= sequence && !self.is_replaying()
    }

    /// The number that the next new transaction must have, if that is known.
    pub fn next_sequence(&self) -> Option<u64> {
        (!self.renumbered).then_some(self.sequence + 1)
    }

    /// How many of this transaction's items the destination has.
    pub fn committed_items(&self, position: Position) -> u64 {
        self.partly_committed.filter(|(begun, _)| *begun == position).map_or(0, |(_, items)| items)
    }

    /// Notes that the first `items` of the next transaction are about to be committed without the others.
    pub fn commit_partly(&mut self, position: Position, items: u64) {
        self.partly_committed = Some((position, items));
    }

    /// Notes that everything up to `cursor` is dealt with. `sequence` is 0 if no transaction ends there.
    pub fn pass(&mut self, cursor: Cursor, sequence: u64, committed_at: i64) {
        if let Some(lagging) = self.lagging.as_mut().filter(|lagging| sequence > lagging.sequence) {
            match self.replay {
                Some(_) => *lagging = Delivered { sequence, position: cursor.at, waiting_since: committed_at },
                None if lagging.waiting_since == 0 => lagging.waiting_since = committed_at,
                None => {}
            }
        }
        if cursor.at < self.done.at {
            self.replay = Some(cursor);
            return;
        }
        if sequence > 0 && cursor.at > self.done.at {
            self.sequence = sequence;
            self.committed_at = committed_at;
            self.renumbered = false;
        }
        self.done = cursor;
        self.replay = None;
        self.partly_committed.take_if(|(position, _)| *position <= cursor.at);
    }

    /// Notes that no transaction is left up to `position`.
    pub fn reach(&mut self, position: Position) {
        self.pass(Cursor { at: position.max(self.done.at), ..self.done }, 0, 0);
    }

    /// False if the passthrough with this number has been met before.
    pub fn meet_passthrough(&mut self, number: u64) -> bool {
        let is_new = number > self.passthrough;
        self.passthrough = self.passthrough.max(number);
        is_new
    }

    /// Keeps the transactions from here on in the queue, for tables that cannot take them yet.
    pub(crate) fn hold_changes(&mut self) {
        self.held.get_or_insert(self.done);
        self.lagging.get_or_insert(Delivered { sequence: self.sequence, position: self.done.at, waiting_since: 0 });
    }

    /// Ends the holding. With `replays`, reading goes back to where it began.
    pub(crate) fn release_changes(&mut self, replays: bool) {
        if let Some(held) = self.held.take().filter(|_| replays) {
            self.replay = Some(held);
        }
    }

    /// Notes that the tables that were replayed have come to `done`.
    pub(crate) fn caught_up(&mut self) {
        if self.held.is_none() {
            self.lagging = None;
        }
    }
}
