//! All that a stream has done, committed at its destination together with the rows.
//!
//! Invariant: a live table holds exactly the transactions up to `done`; a loaded one, those up
//! to its snapshot and then those up to `replay`.
//!
//! While a table loads, its changes are passed over and `held` keeps them in the queue. Once the
//! load is in, the queue is read again from there. The second reading touches only the loaded
//! tables until it is back at `done`, so it always gets there, however busy the source. Reading
//! twice side by side would keep live tables moving meanwhile, but might never converge.

mod consumers;
mod load;
mod mend;
mod schema;
mod start;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{
    After, Cursor, Position, Shape, Signal, TableRef,
    definitions::{LoadMode, Mode},
    report::{Counts, Delivered, Phase},
    schema::SequenceValues,
};
use serde::{Deserialize, Serialize};

pub use consumers::Ticket;
pub use load::Chunk;
pub use schema::Membership;

use crate::{Stage, TableEntry};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub sequence: u64,
    pub done: Cursor,
    pub committed_at: i64,
    pub marker: u64,
    /// The newest request for rows.
    pub request: u64,
    /// The last load order carried out.
    pub load_order: u64,
    /// The last passthrough run or skipped.
    pub passthrough: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counts: Option<Counts>,
    /// Why tables are lost.
    pub lost: Option<String>,
    /// The stream has been told its tables.
    routed: bool,
    /// Where the changes of the tables that are being loaded begin.
    held: Option<Cursor>,
    /// The last transaction that those tables have had. It is kept until they have caught up.
    #[serde(skip_serializing_if = "Option::is_none")]
    lagging: Option<Delivered>,
    /// The transactions that an operator has had passed over.
    #[serde(skip_serializing_if = "is_zero")]
    pub skipped: u64,
    /// How far the second reading has come.
    replay: Option<Cursor>,
    /// No change after this position is missing.
    intact_from: Position,
    /// After a gap, the next sequence is not known.
    renumbered: bool,
    /// The sink has yet to tie loaded tables together.
    unfinished: bool,
    /// The sink has had a description, and every schema change since.
    described: bool,
    /// A description is due.
    stale: bool,
    /// One from before this position is of no use.
    schema_at: Position,
    /// So is one for an earlier request, which may have been shaped by other rules or precede an order to load.
    schema_request: u64,
    /// Those that came while it was due.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    sequence_values: SequenceValues,
    /// Tables are live that the sink has had no description of.
    lacks_forms: bool,
    /// The last `resume --after` carried out, and its point until that has been passed.
    after_order: u64,
    after: Option<After>,
    /// The incarnation that this point is of.
    #[serde(skip_serializing_if = "Option::is_none")]
    after_incarnation: Option<u32>,
    /// The marker by which tables that were copied by hand had been copied.
    copied_before: u64,
    /// Conflicts have been passed over for a repair that has not ended.
    owes_repair: bool,
    /// The next transaction, and how many of its items a destination has had to commit ahead of the rest.
    #[serde(skip_serializing_if = "Option::is_none")]
    begun: Option<(Position, u64)>,
    pub dialogue: consumers::Dialogue,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// What a stream's definitions mean for its loads.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// The destination is a [`crate::Journal`].
    pub journal: bool,
    /// The source is a topic, whose loads and schema come as transactions.
    pub relayed: bool,
    /// New tables begin without a load.
    pub unloaded: bool,
    /// How its first tables come by their rows.
    pub first_load: LoadMode,
    /// The destination can be compared with the source, and mended.
    pub mends: bool,
    /// The destination is a database, whose tables have modes.
    pub has_tables: bool,
    /// It is a member of a peer group, whose rows go with versions.
    pub is_member: bool,
    /// `ddl = "keep"` may have left rows there that the source has no more.
    pub keeps: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Ledger {
    pub terms: Terms,
    progress: Progress,
    tables: BTreeMap<u32, TableEntry>,
    unsaved: BTreeSet<u32>,
    saved_sequence: u64,
}

impl Ledger {
    pub fn new(progress: Progress, tables: impl IntoIterator<Item = TableEntry>) -> Self {
        let tables = tables.into_iter().map(|entry| (entry.table.id, entry)).collect();
        Self { terms: Terms::default(), saved_sequence: progress.sequence, progress, tables, unsaved: BTreeSet::new() }
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn tables(&self) -> impl Iterator<Item = &TableEntry> {
        self.tables.values()
    }

    pub fn table(&self, id: u32) -> Option<&TableEntry> {
        self.tables.get(&id)
    }

    /// The tables that changed since [`Ledger::saved`]; `None` for one that left the stream.
    pub fn unsaved(&self) -> impl Iterator<Item = (u32, Option<&TableEntry>)> {
        self.unsaved.iter().map(|id| (*id, self.tables.get(id)))
    }

    /// For a remote site, whose ledger follows the one at the head office.
    pub fn follow_other(&mut self, progress: Progress, tables: Vec<(u32, Option<TableEntry>)>, is_whole: bool) {
        if is_whole {
            self.unsaved.extend(std::mem::take(&mut self.tables).into_keys());
        }
        for (id, entry) in tables {
            self.unsaved.insert(id);
            self.tables.remove(&id);
            self.tables.extend(entry.map(|entry| (id, entry)));
        }
        self.progress = progress;
    }

    pub fn saved(&mut self) {
        self.unsaved.clear();
        self.saved_sequence = self.progress.sequence;
    }

    /// The sequence that the destination has, unless another writer has moved it.
    pub fn saved_sequence(&self) -> u64 {
        self.saved_sequence
    }

    /// Its tables in ascending order, if all of them take every new change.
    pub fn live_tables(&self) -> Option<Vec<u32>> {
        (self.phase() == Phase::Live && self.progress.replay.is_none() && self.progress.after.is_none())
            .then(|| self.ids(|entry| entry.stage == Stage::Live))
    }

    pub fn phase(&self) -> Phase {
        if self.progress.lost.is_some() {
            Phase::Lost
        } else if !self.progress.routed {
            Phase::Starting
        } else if self.progress.unfinished {
            Phase::Loading
        } else {
            Phase::Live
        }
    }

    /// Where reading goes on.
    pub fn cursor(&self) -> Cursor {
        self.progress.replay.unwrap_or(self.progress.done)
    }

    /// Every table has the transactions up to here.
    pub fn complete_to(&self) -> Position {
        self.progress.held.unwrap_or(self.cursor()).at
    }

    /// Set while some tables lack transactions that the others have.
    pub fn lagging(&self) -> Option<Delivered> {
        self.progress.lagging.filter(|lagging| lagging.sequence < self.progress.sequence)
    }

    /// Keeps the transactions from here on in the queue, for tables that cannot take them yet.
    fn hold_changes(&mut self) {
        let Progress { sequence, done, .. } = self.progress;
        self.progress.held.get_or_insert(done);
        self.progress.lagging.get_or_insert(Delivered { sequence, position: done.at, waiting_since: 0 });
    }

    /// Whether no table is still to get rows or indexes from a load.
    pub fn takes_changes_again(&self) -> bool {
        self.progress.held.is_none()
    }

    /// The first message of the queue that is still needed.
    pub fn needed_from(&self) -> u64 {
        self.progress.held.map_or(u64::MAX, |held| held.offset).min(self.cursor().offset)
    }

    /// Whether a change to this table at this position is to be written.
    pub fn admits(&self, table: u32, position: Position) -> bool {
        match self.tables.get(&table).map(|entry| if entry.flows { &Stage::Live } else { &entry.stage }) {
            None if table == Shape::MESSAGES => self.terms.journal && self.is_new(position),
            Some(Stage::Live) => self.is_new(position),
            Some(Stage::CatchingUp(snapshot)) => position > *snapshot,
            _ => false,
        }
    }

    /// False during the second reading.
    pub fn is_new(&self, position: Position) -> bool {
        position > self.progress.done.at
    }

    /// Whether no table is still to get this transaction.
    pub fn has_passed(&self, sequence: u64) -> bool {
        self.progress.sequence >= sequence && self.progress.replay.is_none()
    }

    /// The number that the next new transaction must have, if that is known.
    pub fn next_sequence(&self) -> Option<u64> {
        (!self.progress.renumbered).then_some(self.progress.sequence + 1)
    }

    /// Notes that everything up to `cursor` is dealt with. `sequence` is 0 if no transaction ends there.
    pub fn pass(&mut self, cursor: Cursor, sequence: u64, committed_at: i64) {
        let progress = &mut self.progress;
        if let Some(lagging) = progress.lagging.as_mut().filter(|lagging| sequence > lagging.sequence) {
            match progress.replay {
                Some(_) => *lagging = Delivered { sequence, position: cursor.at, waiting_since: committed_at },
                None if lagging.waiting_since == 0 => lagging.waiting_since = committed_at,
                None => {}
            }
        }
        if cursor.at < progress.done.at {
            progress.replay = Some(cursor);
            return;
        }
        if sequence > 0 && cursor.at > progress.done.at {
            (progress.sequence, progress.committed_at) = (sequence, committed_at);
            progress.renumbered = false;
        }
        (progress.done, progress.replay) = (cursor, None);
        progress.begun.take_if(|(position, _)| *position <= cursor.at);
    }

    /// Notes that the first `items` of the next transaction are about to be committed without the others.
    pub fn begin_in_part(&mut self, position: Position, items: u64) {
        (self.progress.begun, self.progress.schema_at) = (Some((position, items)), position);
    }

    /// How many of this transaction's items the destination has.
    pub fn items_had(&self, position: Position) -> u64 {
        self.progress.begun.filter(|(own, _)| *own == position).map_or(0, |(_, items)| items)
    }

    /// Whether any table's changes are more than written as they are.
    pub fn has_modes(&self) -> bool {
        self.terms.has_tables && self.tables().any(|entry| entry.table.mode() != Mode::Mirror)
    }

    /// Whether its rows can be compared with the source's.
    pub fn can_mend(&self, entry: &TableEntry) -> bool {
        self.terms.mends && entry.table.mode().is_copy()
    }

    /// Whether a load may bring rows of several moments, and have them mended.
    pub fn may_mix(&self) -> bool {
        self.terms.mends && !self.terms.is_member
    }

    /// Takes in a new signal at the position just passed.
    pub fn signal(&mut self, signal: Signal) {
        match signal {
            Signal::Tables(tables) => self.set_tables(tables),
            Signal::Marker(number) => self.progress.marker = self.progress.marker.max(number),
            Signal::Break(reason) => self.lose(self.progress.done.at, reason),
            Signal::Gap(tables, reason) => self.fill_gap(&tables, reason),
            Signal::Redescribe => self.describe_again(self.progress.done.at),
            Signal::Reload(tables) => {
                let ids = self.ids(|entry| {
                    tables.contains(&entry.table.id) && !matches!(entry.stage, Stage::Aside | Stage::Lost)
                });
                self.allow_replacing_own(&ids);
                self.want(ids);
            }
            Signal::Routes(_)
            | Signal::Filled(_)
            | Signal::Upload(..)
            | Signal::Schema(_)
            | Signal::Sequences(_)
            | Signal::Passthrough(_)
            | Signal::Failure(_)
            | Signal::Refill(_)
            | Signal::Echo(_)
            | Signal::Settled(_)
            | Signal::Loaded(_)
            | Signal::Seeded => {}
        }
    }

    pub fn count_skip(&mut self) {
        self.progress.skipped += 1;
    }

    /// For a dry run.
    pub fn counts(&mut self) -> &mut Counts {
        self.progress.counts.get_or_insert_default()
    }

    /// False if the passthrough with this number has been met before.
    pub fn pass_through(&mut self, number: u64) -> bool {
        let is_new = number > self.progress.passthrough;
        self.progress.passthrough = self.progress.passthrough.max(number);
        is_new
    }

    /// Notes that the queue lacks changes before `resume`.
    pub fn gap(&mut self, resume: Cursor, reason: String) {
        if self.is_new(resume.at) {
            self.lose(resume.at, reason);
        } else {
            self.reload_snapshots_before(resume.at);
        }
        self.pass(resume, 0, 0);
    }

    /// Notes that changes up to `upto` may be missing, so that live tables cannot be trusted.
    pub fn lose(&mut self, upto: Position, reason: String) {
        (self.progress.renumbered, self.progress.described) = (true, false);
        self.want(self.ids(|entry| entry.flows));
        let live = self.ids(|entry| entry.stage == Stage::Live);
        // Without a list of tables there is no telling what was missed.
        if !live.is_empty() || !self.progress.routed {
            self.progress.lost = Some(reason);
        }
        live.into_iter().for_each(|id| self.edit(id).stage = Stage::Lost);
        self.reload_snapshots_before(upto);
        self.describe_if_never();
    }

    fn reload_snapshots_before(&mut self, position: Position) {
        self.progress.intact_from = self.progress.intact_from.max(position);
        self.want(self.ids(|entry| entry.stage.snapshot().is_some_and(|snapshot| snapshot < position)));
    }

    /// Lets go of the other tables. One that comes back is a new table.
    pub fn keep_tables(&mut self, keep: impl Fn(&TableRef) -> bool) {
        for id in self.ids(|entry| !keep(&entry.table)) {
            self.tables.remove(&id);
            self.unsaved.insert(id);
        }
        if self.progress.routed {
            self.forget_mended_loss();
        }
    }

    fn set_tables(&mut self, tables: Vec<TableRef>) {
        let kept: BTreeSet<u32> = tables.iter().map(|table| table.id).collect();
        self.keep_tables(|table| kept.contains(&table.id));
        let (mut added, mut reruled) = (Vec::new(), Vec::new());
        for table in tables {
            match self.tables.get(&table.id) {
                Some(entry) if entry.table == table => {}
                Some(entry) => {
                    reruled.extend((!entry.table.delivers_as(&table)).then_some(table.id));
                    self.edit(table.id).table = table.clone();
                }
                None => {
                    added.push(table.id);
                    self.tables.insert(table.id, TableEntry::new(table, Stage::Wanted));
                }
            }
        }
        let is_first = !std::mem::replace(&mut self.progress.routed, true);
        let is_taken_over = is_first && (self.progress.after.is_some() || self.terms.first_load == LoadMode::None);
        self.allow_replacing_own(&reruled);
        if !added.is_empty() || !reruled.is_empty() {
            self.describe_again(self.progress.done.at);
            self.note_bindings(&added, !reruled.is_empty());
        }
        if (self.terms.unloaded || is_taken_over) && !added.is_empty() {
            self.take_as_loaded(&std::mem::take(&mut added));
        }
        self.want([&added[..], &reruled].concat());
        if is_first && self.terms.first_load == LoadMode::Manual {
            added.into_iter().for_each(|id| self.edit(id).by_hand = true);
        }
        self.forget_mended_loss();
        self.describe_if_never();
    }

    fn forget_mended_loss(&mut self) {
        if !self.any(|stage| *stage == Stage::Lost) {
            self.progress.lost = None;
        }
    }

    fn ids(&self, test: impl Fn(&TableEntry) -> bool) -> Vec<u32> {
        self.tables().filter(|entry| test(entry)).map(|entry| entry.table.id).collect()
    }

    fn any(&self, test: impl Fn(&Stage) -> bool) -> bool {
        self.tables().any(|entry| test(&entry.stage))
    }

    fn edit(&mut self, id: u32) -> &mut TableEntry {
        self.unsaved.insert(id);
        self.tables.get_mut(&id).expect("the table is in the stream")
    }
}
