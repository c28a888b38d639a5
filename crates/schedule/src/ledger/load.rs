//! How loads move tables through their stages.

use millrace_model::{
    Position,
    report::{LoadOrder, Phase},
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
        }
        self.ask_for(ids);
    }

    /// The same for tables that are sound, whose consumers must miss no change meanwhile.
    pub(super) fn reload(&mut self, ids: Vec<u32>) {
        let sound = self.ids(|entry| {
            self.terms.journal && (entry.flows || entry.stage == Stage::Live) && ids.contains(&entry.table.id)
        });
        self.want(ids);
        sound.into_iter().for_each(|id| self.edit(id).flows = true);
    }

    fn ask_for(&mut self, ids: Vec<u32>) {
        if ids.is_empty() {
            return;
        }
        self.progress.request += 1;
        self.progress.unfinished = true;
        // The snapshot is taken after this commits, so it lies at or beyond `done`.
        if !self.terms.journal && !self.terms.relayed {
            self.progress.held.get_or_insert(self.progress.done);
        }
        let request = self.progress.request;
        for id in ids {
            let entry = self.edit(id);
            (entry.stage, entry.request, entry.rows) = (Stage::Wanted, request, 0);
        }
    }

    /// Orders up to this one were meant for whatever database the destination was before.
    pub fn disregard_orders(&mut self, upto: u64) {
        if !self.progress.routed {
            self.progress.load_order = self.progress.load_order.max(upto);
        }
    }

    /// Carries out the orders that are new, once the tables are known.
    pub fn obey(&mut self, orders: &[LoadOrder]) {
        for order in orders {
            if !self.progress.routed || order.number <= self.progress.load_order {
                continue;
            }
            let ids = self.ids(|entry| order.tables.as_ref().is_none_or(|ids| ids.contains(&entry.table.id)));
            ids.iter().for_each(|id| self.edit(*id).replace = true);
            self.reload(ids);
            self.describe_again(Position::default());
            self.progress.load_order = order.number;
            self.forget_mended_loss();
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
    pub fn takers(&self, attempt: u64, request: u64, snapshot: Position, offered: &[u32]) -> Vec<&TableEntry> {
        let takes = |entry: &&TableEntry| match &entry.stage {
            Stage::Wanted => entry.request <= request,
            Stage::Copying(copying) => copying.attempt < attempt,
            _ => false,
        };
        let usable = offered.iter().filter(|_| snapshot >= self.progress.intact_from);
        usable.filter_map(|id| self.table(*id)).filter(takes).collect()
    }

    pub fn start_copy(&mut self, table: &LoadedTable, attempt: u64, snapshot: Position) {
        let columns = table.columns.clone();
        let entry = self.edit(table.id);
        entry.stage = Stage::Copying(Copying { attempt, snapshot, columns, cleared: false });
        entry.table.name = table.name.clone();
        (entry.rows, entry.estimated_rows) = (0, table.estimated_rows);
    }

    /// Counts a chunk that follows `before` rows. After a hole, the table is asked for again.
    pub fn chunk(&mut self, table: u32, attempt: u64, before: u64, count: u64) -> Chunk {
        let Some(TableEntry { stage: Stage::Copying(copying), rows, replace, .. }) = self.tables.get_mut(&table) else {
            return Chunk::Drop;
        };
        if copying.attempt != attempt || before < *rows {
            return Chunk::Drop;
        }
        if before > *rows {
            self.ask_for(vec![table]);
            return Chunk::Drop;
        }
        let clear = (!copying.cleared).then_some(*replace);
        (copying.cleared, *replace, *rows) = (true, true, rows.saturating_add(count));
        self.unsaved.insert(table);
        Chunk::Take { clear }
    }

    /// All of the table's rows are in.
    pub fn copied(&mut self, table: u32) {
        if let Some(Stage::Copying(Copying { snapshot, .. })) = self.table(table).map(|entry| entry.stage.clone()) {
            let stage = if self.loads_in_place() { Stage::Live } else { Stage::Building(snapshot) };
            let entry = self.edit(table);
            (entry.stage, entry.estimated_rows) = (stage, entry.rows);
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

    /// With its snapshot.
    pub fn next_to_build(&self) -> Option<(&TableEntry, Position)> {
        let building = |entry| {
            if let &TableEntry { stage: Stage::Building(snapshot), .. } = entry {
                Some((entry, snapshot))
            } else {
                None
            }
        };
        self.progress.unfinished.then(|| self.tables().find_map(building))?
    }

    pub fn built(&mut self, table: u32) {
        if let Some(&Stage::Building(snapshot)) = self.table(table).map(|entry| &entry.stage) {
            self.edit(table).stage = Stage::Built(snapshot);
        }
    }

    /// Moves loaded tables on as far as they can go. Returns whether reading must go back to
    /// [`Ledger::cursor`].
    pub fn settle(&mut self) -> bool {
        if !self.progress.unfinished {
            return false;
        }
        self.turn_live();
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
        }
    }

    /// Whether the sink can now tie the loaded tables together.
    pub fn ready_to_finish(&self) -> bool {
        self.progress.unfinished
            && !self.progress.stale
            && !self.any(|stage| !matches!(stage, Stage::Live | Stage::Aside))
    }

    pub fn finished(&mut self) {
        self.progress.unfinished = false;
        for id in self.ids(|entry| entry.rows > 0 || entry.estimated_rows > 0) {
            let entry = self.edit(id);
            (entry.rows, entry.estimated_rows) = (0, 0);
        }
    }
}
