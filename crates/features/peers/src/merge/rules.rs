//! The conflict rules.

use std::cmp::{Ordering, Reverse};

use millrace_model::{RowWriter, peer::Winner};

use super::{Amounts, Version};

/// The insert from which a row's counters count.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Birth {
    pub version: Version,
    pub amounts: Amounts,
}

/// What one transaction has done to one key.
#[derive(Clone, Debug, Default)]
pub struct Write {
    pub version: Version,
    /// The row of this very version has lost a clash. The removal beats that version, and loses to any later one.
    pub is_removal: bool,
    /// `None` if there is no row afterwards.
    pub row: Option<RowWriter>,
    pub birth: Birth,
    pub increments: Amounts,
}

/// What a member has under one key.
#[derive(Clone, Debug, Default)]
pub struct Held {
    pub version: Version,
    pub is_removed: bool,
    pub row: Option<RowWriter>,
    pub birth: Birth,
    /// The counters of a row that is gone, which a concurrent update may bring back.
    pub kept: Amounts,
}

/// The row that a write has met, and that its writer had not seen.
#[derive(Debug)]
pub struct Rival {
    pub row: Option<RowWriter>,
    pub has_won: bool,
}

#[derive(Clone, Copy)]
pub struct ConflictRules<'a> {
    pub winner: Winner,
    pub floor: i64,
    /// The counter columns' names, and their indexes in a row.
    pub counters: &'a [(String, usize)],
}

impl ConflictRules<'_> {
    fn compare(&self, one: &Version, other: &Version) -> Ordering {
        one.compare(other, self.winner, self.floor)
    }

    fn amounts(&self, row: &Option<RowWriter>) -> Option<Amounts> {
        Amounts::of(row.as_ref()?.row().values(), self.counters)
    }

    /// Merges a write into what the member holds. Each write must be merged only once.
    pub fn merge(&self, held: &mut Held, write: &Write) -> Option<Rival> {
        let order = self.compare(&write.version, &held.version).then(write.is_removal.cmp(&held.is_removed));
        let is_concurrent = !write.is_removal
            && !write.version.descends_from(&held.version, self.floor)
            && !held.version.descends_from(&write.version, self.floor);
        let rival = (is_concurrent && !self.differ_in_counters_alone(held, write))
            .then(|| Rival { row: held.row.clone(), has_won: order.is_le() });
        let total = self.count(held, write);
        if order.is_gt() {
            held.version = write.version.clone();
            held.is_removed = write.is_removal;
            held.row = write.row.clone();
        }
        match &mut held.row {
            Some(_) if total.is_empty() => {}
            Some(row) => (*row, held.kept) = (total.put_into(row.row(), self.counters), Amounts::default()),
            None => held.kept = total,
        }
        rival
    }

    /// The counters after this write, whichever row wins. Only the increments of the winning insert count.
    fn count(&self, held: &mut Held, write: &Write) -> Amounts {
        if self.counters.is_empty() {
            return Amounts::default();
        }
        let mut total = self.amounts(&held.row).unwrap_or_else(|| held.kept.clone());
        match self.compare(&write.birth.version, &held.birth.version) {
            _ if write.is_removal => return total,
            Ordering::Less => return total,
            Ordering::Greater => (total, held.birth) = (write.birth.amounts.clone(), write.birth.clone()),
            Ordering::Equal => {}
        }
        // There is no base to add the increments to if the row is older than the counter's declaration.
        if total.is_empty() {
            return self.amounts(&write.row).unwrap_or_default();
        }
        total.add(&write.increments);
        total
    }

    fn differ_in_counters_alone(&self, held: &Held, write: &Write) -> bool {
        let (Some(held_row), Some(written_row), false) = (&held.row, &write.row, self.counters.is_empty()) else {
            return false;
        };
        let is_counter = |column: usize| self.counters.iter().any(|(_, index)| *index == column);
        let mut pairs = held_row.row().values().zip(written_row.row().values()).enumerate();
        self.compare(&write.birth.version, &held.birth.version).is_eq()
            && pairs.all(|(column, (held_value, written_value))| held_value == written_value || is_counter(column))
    }

    /// Of two rows with one unique value, whether the one that is there stays.
    pub fn stays(&self, there: &Version, coming: &Version) -> bool {
        let rank = |version: &Version| {
            let precedence = if self.winner == Winner::Primary { version.writer() } else { 0 };
            (version.stamp() > self.floor).then(|| (Reverse(precedence), version.stamp(), Reverse(version.writer())))
        };
        rank(there) > rank(coming)
    }

    /// The write by which every member loses this row.
    pub fn removal(held: &Held) -> Write {
        Write { version: held.version.clone(), is_removal: true, ..Write::default() }
    }
}
