//! Tables that are brought to a snapshot by comparing them with the source's, rather than by a copy.
//!
//! A load that was interrupted, and a copy made by hand, may have rows of several moments. Such a table
//! is `Mixed`, and takes no changes until it has been mended.

use millrace_model::Position;

use super::Ledger;
use crate::Stage;

impl Ledger {
    /// For a new worker. What the last one wrote beside the ledger is not known.
    pub fn take_up(&mut self) {
        let is_begun = |stage: &Stage| matches!(stage, Stage::Copying(copying) if copying.cleared);
        for id in self.ids(|entry| self.may_mix() && self.can_mend(entry) && is_begun(&entry.stage)) {
            self.edit(id).mixed = true;
        }
        self.release_mending();
    }

    /// Those that can be mended now.
    pub fn mixed(&self) -> Vec<u32> {
        self.ids(|entry| entry.stage == Stage::Mixed && !self.progress.stale)
    }

    /// Whether a comparison under this snapshot finds the destination's schema and misses no change.
    pub fn can_compare_at(&self, snapshot: Position) -> bool {
        snapshot >= self.progress.schema_at.max(self.progress.intact_from)
    }

    pub fn mended(&mut self, ids: &[u32], snapshot: Position) {
        let is_intact = snapshot >= self.progress.intact_from;
        for id in self.ids(|entry| is_intact && entry.stage == Stage::Mixed && ids.contains(&entry.table.id)) {
            let entry = self.edit(id);
            (entry.stage, entry.mixed, entry.by_hand) = (Stage::Building(snapshot), false, false);
        }
    }

    /// Keeps live tables as they are now, and their changes in the queue.
    pub fn hold_for_mending(&mut self, ids: &[u32]) {
        let at = self.progress.done.at;
        ids.iter().for_each(|id| self.hold(*id, Stage::Mending(at)));
    }

    /// Lets them catch up, whether they have been mended or not.
    pub fn release_mending(&mut self) {
        for id in self.ids(|entry| matches!(entry.stage, Stage::Mending(_))) {
            let entry = self.edit(id);
            entry.stage = Stage::Built(entry.stage.snapshot().expect("it stands at a position"));
        }
    }

    fn hold(&mut self, id: u32, stage: Stage) {
        self.progress.unfinished = true;
        self.hold_changes();
        self.edit(id).stage = stage;
    }

    /// What has been untied is to be tied again, although no table is loading.
    pub fn owe_finish(&mut self) {
        self.progress.unfinished = true;
    }

    pub fn owe_repair(&mut self) {
        self.progress.owes_repair = true;
    }

    /// No repair is left to come. If the last has failed, what was passed over for it is missing.
    pub fn repairs_ended(&mut self, failure: Option<&str>) {
        let is_owed = std::mem::take(&mut self.progress.owes_repair);
        if let Some(why) = failure.filter(|_| is_owed) {
            let mending = self.ids(|entry| matches!(entry.stage, Stage::Mending(_)));
            mending.into_iter().for_each(|id| self.edit(id).stage = Stage::Live);
            self.lose(
                self.progress.done.at,
                format!("conflicts were passed over for a repair, which has failed: {why}"),
            );
        }
    }

    /// The table turns out not to stand where it was taken to.
    pub fn doubt(&mut self, id: u32) {
        self.hold(id, Stage::Mixed);
    }

    /// Whether an operator has yet to copy tables.
    pub fn awaits_hand(&self) -> bool {
        self.tables().any(|entry| entry.by_hand && entry.stage == Stage::Wanted)
    }

    /// An operator has copied it, under `snapshot` or later, and before `marker`. Only conflicts can show which,
    /// so a table that could meet none has no snapshot.
    pub fn copied_by_hand(&mut self, id: u32, snapshot: Option<Position>, marker: u64) {
        self.progress.copied_before = marker;
        let stands_there = snapshot == Some(self.progress.done.at);
        let entry = self.edit(id);
        (entry.stage, entry.replace) = (if stands_there { Stage::Live } else { Stage::Mixed }, true);
    }

    /// The changes that a later copy would already have had have all been applied without conflict.
    pub(super) fn trust_copies(&mut self) {
        let has_passed = self.progress.marker >= self.progress.copied_before;
        for id in self.ids(|entry| has_passed && entry.by_hand && entry.stage == Stage::Live) {
            self.edit(id).by_hand = false;
        }
    }
}
