//! Tables that begin without a load, since their rows reach the destination in another way.

use millrace_model::{After, Change, Position};

use super::Ledger;
use crate::Stage;

impl Ledger {
    /// Takes these tables as they are at the destination.
    pub(super) fn take_as_loaded(&mut self, ids: &[u32]) {
        for id in ids {
            let entry = self.edit(*id);
            (entry.stage, entry.by_hand) = (Stage::Live, false);
            entry.note_history();
        }
        self.progress.lacks_forms |= !ids.is_empty() && !self.terms.relayed;
        self.describe_again(self.progress.done.at);
    }

    /// Whether live tables can take no change before the next description, whatever its position.
    pub fn needs_description_first(&self) -> bool {
        self.progress.lacks_forms
    }

    /// A transaction from a topic is about to bring all of the table's rows.
    pub fn refill(&mut self, id: u32) {
        if self.table(id).is_some_and(|entry| entry.stage != Stage::Aside) {
            let entry = self.edit(id);
            (entry.stage, entry.replace, entry.flows) = (Stage::Live, true, false);
            entry.note_history();
            self.forget_mended_loss();
        }
    }

    /// Carries out `resume --after`, if this order is new.
    pub fn obey_after(&mut self, order: Option<(u64, After)>, incarnation: Option<u32>) {
        let Some((number, after)) = order.filter(|(number, _)| *number > self.progress.after_order) else { return };
        (self.progress.after_order, self.progress.after) = (number, Some(after));
        self.progress.after_incarnation = incarnation;
        let unloaded = self.ids(|entry| entry.stage == Stage::Wanted && !entry.replace);
        if !unloaded.is_empty() {
            self.take_as_loaded(&unloaded);
        }
    }

    /// Whether the destination has had this whole transaction by other means.
    pub fn has_had(&self, position: Position) -> bool {
        self.after_at(position).is_some_and(|after| position.lsn <= after.commit)
    }

    /// The point of `resume --after`, until a change beyond it has been written.
    pub fn after(&self) -> Option<After> {
        self.progress.after
    }

    /// A restored source uses the same offsets for other transactions.
    fn after_at(&self, position: Position) -> Option<After> {
        self.progress.after.filter(|_| self.progress.after_incarnation.is_none_or(|own| own == position.incarnation))
    }

    pub fn has_had_change(&self, change: &Change<'_>, position: Position) -> bool {
        self.has_had(position)
            || self
                .after_at(position)
                .and_then(|after| after.change)
                .is_some_and(|last| (1..=last.0).contains(&change.lsn.0))
    }

    /// A transaction with changes has been written.
    pub fn wrote(&mut self, position: Position) {
        if !self.has_had(position) {
            self.progress.after = None;
        }
    }
}
