//! What schema changes mean for a stream's tables, and when it needs the whole schema described.
//!
//! A description is of one position. It is of use only if the stream has come that far and has met no
//! schema change since; otherwise another is asked for.

use std::collections::BTreeSet;

use millrace_model::{
    Code, Finding, Position, Selection,
    definitions::Mode,
    hold::Hold,
    schema::{Description, Key, SchemaChange, SequenceValues},
};

use super::Ledger;
use crate::{Altered, Stage, TableEntry};

/// How a command has changed which tables a stream has.
#[derive(Debug, Default)]
pub struct Membership {
    pub arrived: Vec<u32>,
    pub notes: Vec<Finding>,
}

impl Ledger {
    /// False while the destination's schema is not known to stand where the stream does.
    pub fn follows_schema(&self) -> bool {
        self.progress.described || self.terms.relayed
    }

    pub fn needs_description(&self) -> bool {
        self.progress.stale
    }

    /// Asks for a description from `position` or later.
    pub(crate) fn describe_again(&mut self, position: Position) {
        let progress = &mut self.progress;
        progress.schema_at = progress.schema_at.max(position);
        if progress.routed && !self.terms.relayed && !std::mem::replace(&mut progress.stale, true) {
            (progress.request, progress.unfinished) = (progress.request + 1, true);
            progress.schema_request = progress.request;
        }
    }

    /// Passes over schema changes until a description from `position` or later has come.
    pub fn lose_track_of_schema(&mut self, position: Position) {
        self.progress.described = false;
        self.describe_again(position);
    }

    /// Capture shapes a description by the bindings that it has been told with a request.
    pub(super) fn note_bindings(&mut self, new_tables: &[u32], any_changed: bool) {
        let is_bound = |id: &u32| self.table(*id).is_some_and(|entry| entry.table.binding.is_some());
        if self.progress.stale && (any_changed || new_tables.iter().any(is_bound)) {
            self.progress.request += 1;
            self.progress.schema_request = self.progress.request;
        }
    }

    /// For a stream that was loaded without a record of its objects.
    pub fn describe_if_never(&mut self) {
        if !self.progress.described && self.progress.lost.is_none() {
            self.describe_again(self.progress.done.at);
        }
    }

    /// Takes in the tables that a command has brought, renamed or taken away.
    pub fn follow_tables(&mut self, change: &SchemaChange, position: Position, selection: &Selection) -> Membership {
        self.follow(change, position, selection, true)
    }

    /// The same for a command that the destination has had by another way, with all its rows.
    pub fn follow_echo(&mut self, change: &SchemaChange, position: Position, selection: &Selection) -> Membership {
        self.follow(change, position, selection, false)
    }

    fn follow(&mut self, change: &SchemaChange, position: Position, selection: &Selection, loads: bool) -> Membership {
        let mut membership = Membership::default();
        if !self.progress.routed {
            return membership;
        }
        self.progress.schema_at = position;
        let (mut wanted, mut left, mut reruled) = (Vec::new(), Vec::new(), Vec::new());
        // Capture holds back every column that it has not been told of.
        let mut holds_otherwise = false;
        for (id, table) in change.tables(selection) {
            match (self.tables.get(&id), table) {
                (Some(entry), Some(table)) if entry.table != table.table => {
                    reruled.extend((!entry.table.delivers_as(&table.table)).then_some(id));
                    holds_otherwise |= table.table.binding.as_ref().is_some_and(|it| it.hold != Hold::Nothing);
                    self.edit(id).table = table.table.clone();
                }
                (None, Some(table)) => {
                    let is_new = change.joined.contains(&id) && change.empty.contains(&id)
                        || table.partition_by.is_some() && change.command.starts_with("CREATE");
                    let has_history = is_new && table.table.is_full_history();
                    self.tables
                        .insert(id, TableEntry { has_history, ..TableEntry::new(table.table.clone(), Stage::Live) });
                    self.unsaved.insert(id);
                    wanted.extend(
                        (!(is_new || self.terms.relayed && self.terms.unloaded) || !self.follows_schema())
                            .then_some(id),
                    );
                    membership.arrived.push(id);
                }
                (Some(entry), None) => {
                    // A table that is still selected has a finding at the source, for as long as that holds.
                    let mut described = change.objects.iter().filter_map(|object| object.table());
                    if described.any(|it| it.table.id == id && !selection.selects(&it.table)) {
                        let name = &entry.table.name;
                        let note = Code::DestinationOnly.finding(format!(
                            "{name} has been renamed or moved, and is no longer replicated. Its rows stay at the destination."
                        ));
                        membership.notes.push(note);
                    }
                    left.push(id);
                }
                _ => {}
            }
        }
        if !left.is_empty() {
            self.keep_tables(|table| !left.contains(&table.id));
        }
        if !loads {
            return membership;
        }
        self.allow_replacing_own(&reruled);
        wanted.extend(&reruled);
        // What refers to a table that was there before is in no signal about it.
        if change.undescribed.is_some() || !wanted.is_empty() {
            self.describe_again(position);
        }
        self.want(wanted);
        self.note_bindings(&membership.arrived, holds_otherwise || !reruled.is_empty());
        // No sink sees to these.
        let is_unseen = |entry: &TableEntry| {
            !self.follows_schema() || entry.table.mode() == Mode::Procedure && !change.empty.contains(&entry.table.id)
        };
        let live = change
            .rewritten
            .iter()
            .filter(|id| self.table(**id).is_some_and(|entry| entry.stage == Stage::Live && is_unseen(entry)));
        self.altered(&Altered { replace: live.copied().collect(), ..Altered::default() }, position);
        membership
    }

    /// Takes in what the sink made of a change or a description at `position`.
    pub fn altered(&mut self, altered: &Altered, position: Position) {
        let own = |ledger: &Self, ids: &[u32]| {
            ids.iter().copied().filter(|id| ledger.table(*id).is_some()).collect::<Vec<_>>()
        };
        self.allow_replacing(&altered.replace);
        self.reload(own(self, &[&altered.replace[..], &altered.restart].concat()));
        own(self, &altered.aside).into_iter().for_each(|id| self.edit(id).stage = Stage::Aside);
        if altered.needs_description {
            self.describe_again(position);
        }
    }

    /// Only for those whose rows at the destination the stream has brought.
    pub(super) fn allow_replacing_own(&mut self, tables: &[u32]) {
        self.allow_replacing(&self.ids(|entry| tables.contains(&entry.table.id) && !entry.stage.awaits_rows()));
    }

    pub fn allow_replacing(&mut self, tables: &[u32]) {
        self.ids(|entry| tables.contains(&entry.table.id)).into_iter().for_each(|id| self.edit(id).replace = true);
    }

    /// Whether this description, as of `snapshot`, can stand for the schema where the stream is.
    pub fn can_use(&self, description: &Description, snapshot: Position, request: u64) -> bool {
        let described: BTreeSet<Key> = description.objects.iter().map(|object| object.key).collect();
        let has = |entry: &TableEntry| described.contains(&Key::relation(entry.table.id));
        description.exact
            && request >= self.progress.schema_request
            && snapshot >= self.progress.schema_at.max(self.progress.intact_from)
            && self.tables().filter(|entry| entry.stage.awaits_rows()).all(has)
    }

    /// Returns the sequence values that have waited for their sequences.
    pub fn described(&mut self) -> SequenceValues {
        (self.progress.described, self.progress.stale, self.progress.lacks_forms) = (true, false, false);
        std::mem::take(&mut self.progress.sequence_values)
    }

    /// Keeps them for after the description, if one is due.
    pub fn hold_sequence_values(&mut self, values: &SequenceValues) {
        if self.progress.stale {
            self.progress.sequence_values.extend(values);
        }
    }
}
