//! How loads move tables through their stages.

use millrace_model::{
    Position, TableRef,
    definitions::Rule,
    report::{LoadAction, LoadOrder, Phase},
    schema::LoadedTable,
};

use super::Ledger;
use crate::{Copying, Stage, TableEntry};

/// What to do with a chunk of rows.
#[derive(Debug, PartialEq)]
pub enum Chunk {
    /// Empty the table first if `clear`, saying whether rows may be there; then copy.
    Take { clear: Option<bool> },
    /// It is a repeat, or belongs to an attempt that has been given up.
    Drop,
}

impl Ledger {
    /// All their rows, with no changes before those.
    pub(super) fn want(&mut self, ids: Vec<u32>) {
        for id in &ids {
            let entry = self.edit(*id);
            (entry.flows, entry.partial, entry.keys) = (false, false, None);
            (entry.blocks_done, entry.mixed, entry.by_hand) = (0, false, false);
        }
        self.ask_for(ids);
    }

    /// The same for tables that are sound, whose consumers, histories and procedures must miss no change meanwhile.
    pub(super) fn reload(&mut self, ids: Vec<u32>) {
        let sound = self.ids(|entry| {
            let needs_each_change = self.terms.journal || self.terms.has_tables && !entry.table.mode().is_copy();
            needs_each_change && (entry.flows || entry.stage == Stage::Live) && ids.contains(&entry.table.id)
        });
        self.want(ids);
        sound.into_iter().for_each(|id| self.edit(id).flows = true);
    }

    /// The same for a table whose changes cannot be written any more.
    pub fn give_up(&mut self, table: u32, position: Position) {
        self.allow_replacing(&[table]);
        self.want(vec![table]);
        self.describe_again(position);
    }

    /// The log lacks some of these tables' changes. A load mends a plain copy. Whoever must have each change, or would lose
    /// rows by a load, is told that the stream is lost.
    pub(super) fn fill_gap(&mut self, tables: &[u32], reason: String) {
        let ids =
            self.ids(|entry| tables.contains(&entry.table.id) && !matches!(entry.stage, Stage::Aside | Stage::Lost));
        let is_plain = |table: &TableRef| table.mode().is_copy() && table.rule().and_then(Rule::keeper).is_none();
        let can_load = !(self.terms.journal || self.terms.is_member || self.terms.unloaded || self.terms.keeps);
        if can_load && ids.iter().filter_map(|id| self.table(*id)).all(|entry| is_plain(&entry.table)) {
            self.allow_replacing_own(&ids);
            self.want(ids);
        } else if !ids.is_empty() {
            self.lose(self.progress.done.at, reason);
        }
    }

    /// Whether the stream must stand exactly at the next load's snapshot.
    pub fn stops_at_snapshot(&self) -> bool {
        self.loads_in_place() || self.awaits_load() && self.tables().any(|entry| entry.flows)
    }

    fn ask_for(&mut self, ids: Vec<u32>) {
        if ids.is_empty() {
            return;
        }
        self.progress.request += 1;
        self.progress.unfinished = true;
        // The snapshot is taken after this commits, so it lies at or beyond `done`.
        if !self.terms.journal && !self.terms.relayed {
            self.hold_changes();
        }
        let request = self.progress.request;
        for id in ids {
            let entry = self.edit(id);
            (entry.stage, entry.request) = (Stage::Wanted, request);
            entry.rows = if entry.blocks_done > 0 { entry.rows } else { 0 };
        }
    }

    /// Orders up to this one were meant for whatever database the destination was before.
    pub fn disregard_orders(&mut self, upto: u64) {
        if !self.progress.routed {
            self.progress.load_order = self.progress.load_order.max(upto);
        }
    }

    /// Carries out the orders that are new, once the tables are known. Returns the tables that they set aside.
    pub fn obey(&mut self, orders: &[LoadOrder]) -> Vec<u32> {
        let mut aside = Vec::new();
        for order in orders {
            if !self.progress.routed || order.number <= self.progress.load_order {
                continue;
            }
            let ids = self.ids(|entry| order.tables.as_ref().is_none_or(|ids| ids.contains(&entry.table.id)));
            if order.action == LoadAction::SetAside {
                self.want_nothing(&ids);
                aside.extend(ids);
            } else {
                // Of changes from before the load's snapshot, none counts anyway.
                self.progress.after.take_if(|_| order.tables.is_none() && order.number > self.progress.after_order);
                self.reload(ids.clone());
                for id in ids {
                    let entry = self.edit(id);
                    (entry.replace, entry.by_hand) = (true, order.action == LoadAction::AwaitHand);
                }
                self.describe_again(Position::default());
                // One that is on its way shows the source as it was before the order.
                self.progress.schema_request = self.progress.request;
            }
            self.progress.load_order = order.number;
            self.forget_mended_loss();
        }
        aside
    }

    fn want_nothing(&mut self, ids: &[u32]) {
        for id in ids {
            let entry = self.edit(*id);
            *entry = TableEntry {
                replace: entry.replace,
                has_history: entry.has_history,
                ..TableEntry::new(entry.table.clone(), Stage::Aside)
            };
        }
    }

    /// Whether it wants rows, or a description.
    pub fn awaits_load(&self) -> bool {
        !self.terms.relayed && self.progress.unfinished && (self.progress.stale || self.awaits_rows())
    }

    pub fn awaits_rows(&self) -> bool {
        self.any(Stage::awaits_rows)
    }

    /// Those of the `offered` tables that this attempt is to load.
    pub fn takers(&self, attempt: u64, request: u64, snapshot: Position, offered: &[LoadedTable]) -> Vec<&TableEntry> {
        let takes = |entry: &&TableEntry| match &entry.stage {
            Stage::Wanted => entry.request <= request,
            Stage::Copying(copying) => copying.attempt < attempt,
            _ => false,
        };
        let usable = offered.iter().filter(|_| snapshot >= self.progress.intact_from);
        let fitting = |table: &LoadedTable| {
            self.table(table.id).filter(|entry| [0, entry.blocks_done].contains(&table.from_block))
        };
        usable.filter_map(fitting).filter(takes).collect()
    }

    pub fn start_copy(&mut self, table: &LoadedTable, attempt: u64, snapshot: Position) {
        let is_journal = self.terms.journal;
        let (columns, goes_on, entry) = (table.columns.clone(), table.from_block > 0, self.edit(table.id));
        // Its later changes are held, and follow its rows.
        entry.flows &= is_journal;
        let earlier_rows = if goes_on { entry.rows } else { 0 };
        entry.stage =
            Stage::Copying(Copying { attempt, snapshot, columns, cleared: goes_on, earlier_rows, after: (0, 0) });
        entry.table.name = table.name.clone();
        (entry.rows, entry.estimated_rows) = (earlier_rows, table.estimated_rows);
        (entry.blocks_done, entry.mixed) = (table.from_block, goes_on);
    }

    /// Counts a chunk that follows `before` rows. After a hole, the table is asked for again.
    pub fn chunk(&mut self, table: u32, attempt: u64, before: u64, count: u64, blocks_done: u32) -> Chunk {
        let may_mix = self.may_mix();
        let Some(entry) = self.tables.get_mut(&table) else { return Chunk::Drop };
        let Stage::Copying(copying) = &mut entry.stage else { return Chunk::Drop };
        let due = entry.rows - copying.earlier_rows;
        if copying.attempt != attempt || before < due {
            return Chunk::Drop;
        }
        if before > due {
            self.ask_for(vec![table]);
            return Chunk::Drop;
        }
        let clear = (!copying.cleared).then_some(entry.replace);
        (copying.cleared, entry.replace, entry.rows) = (true, true, entry.rows.saturating_add(count));
        entry.blocks_done = if may_mix && entry.table.mode().is_copy() { blocks_done } else { 0 };
        entry.has_history = entry.keeps_history();
        self.unsaved.insert(table);
        Chunk::Take { clear }
    }

    /// The rows that are coming follow this sequence and order in the table's history.
    pub fn load_after(&mut self, table: u32, after: (u64, u64)) {
        if let Stage::Copying(copying) = &mut self.edit(table).stage {
            copying.after = after;
        }
    }

    /// All of the table's rows are in.
    pub fn copied(&mut self, table: u32) {
        if let Some(Stage::Copying(Copying { snapshot, .. })) = self.table(table).map(|entry| entry.stage.clone()) {
            let stage = if self.loads_in_place() { Stage::Live } else { Stage::Building(snapshot) };
            let entry = self.edit(table);
            (entry.stage, entry.estimated_rows) = (if entry.mixed { Stage::Mixed } else { stage }, entry.rows);
            entry.blocks_done = 0;
            entry.note_history();
            (entry.flows, entry.partial, entry.keys) = (false, false, None);
        }
    }

    /// Nothing more will come for requests up to this one, so what is unfinished is asked for again.
    pub fn served(&mut self, request: u64) {
        if self.progress.stale && self.progress.request <= request {
            self.progress.request += 1;
        }
        self.ask_for(self.ids(|entry| entry.stage.awaits_rows() && entry.request <= request));
    }

    /// With their snapshots.
    pub fn to_build(&self) -> impl Iterator<Item = (&TableEntry, Position)> {
        let unfinished = self.progress.unfinished.then(|| self.tables()).into_iter().flatten();
        unfinished.filter_map(
            |entry| if let Stage::Building(snapshot) = entry.stage { Some((entry, snapshot)) } else { None },
        )
    }

    pub fn built(&mut self, table: u32, snapshot: Position) {
        if self.table(table).is_some_and(|entry| entry.stage == Stage::Building(snapshot)) {
            self.edit(table).stage = Stage::Built(snapshot);
        }
    }

    /// Moves loaded tables on as far as they can go. Returns whether reading must go back to
    /// [`Ledger::cursor`].
    pub fn settle(&mut self) -> bool {
        // A table that turned live now would lack the items that have been committed ahead.
        if !self.progress.unfinished || self.progress.begun.is_some() {
            return false;
        }
        self.turn_live();
        self.trust_copies();
        let busy = self.any(|stage| stage.phase() == Phase::Loading && !matches!(stage, Stage::Built(_)));
        let Some(held) = self.progress.held.take_if(|_| !busy) else { return false };
        for id in self.ids(|entry| matches!(entry.stage, Stage::Built(_))) {
            let entry = self.edit(id);
            entry.stage = Stage::CatchingUp(entry.stage.snapshot().expect("a built table has a snapshot"));
        }
        let done = self.progress.done.at;
        let missed = self.any(|stage| stage.snapshot().is_some_and(|snapshot| snapshot < done));
        if missed {
            self.progress.replay = Some(held);
        }
        self.turn_live();
        self.trust_copies();
        missed
    }

    /// Tables turn live together, when they and the stream stand at one position.
    fn turn_live(&mut self) {
        let done = self.progress.done.at;
        let ahead = |stage: &Stage| matches!(stage, Stage::CatchingUp(snapshot) if *snapshot > done);
        if self.progress.replay.is_none() && !self.any(ahead) {
            for id in self.ids(|entry| matches!(entry.stage, Stage::CatchingUp(_))) {
                self.edit(id).stage = Stage::Live;
            }
            self.progress.lagging.take_if(|_| self.progress.held.is_none());
        }
    }

    /// Whether the sink can now tie the loaded tables together.
    pub fn ready_to_finish(&self) -> bool {
        self.progress.unfinished
            && !self.progress.stale
            && self.tables().all(|entry| matches!(entry.stage, Stage::Live | Stage::Aside) && !entry.by_hand)
    }

    pub fn finished(&mut self) {
        self.progress.unfinished = false;
        for id in self.ids(|entry| entry.rows > 0 || entry.estimated_rows > 0) {
            let entry = self.edit(id);
            (entry.rows, entry.estimated_rows) = (0, 0);
        }
    }
}
