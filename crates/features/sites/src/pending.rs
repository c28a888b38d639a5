//! The site's own changes, until the source has settled them. No I/O.
//!
//! Invariant: for each row that they touch, `office` is what the stream alone would have made of it. The table shows
//! the site's row meanwhile, and the head office's once the last change of it is settled. So a rejection, a conflict
//! and a reload need no correction from the source.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    change::{Image, SiteChange},
    table::SiteTable,
};

pub(crate) type RowKey = (u32, Image);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Held {
    pub key: RowKey,
    office: Option<Image>,
    mine: Option<Image>,
    /// What the table has.
    shown: Option<Image>,
    /// The number of the row's last change.
    last: u64,
    /// The site's row has been in the way of the head office's rows.
    is_yielded: bool,
}

/// What to do to a table.
#[derive(Debug, PartialEq)]
pub(crate) struct Edit {
    pub table: u32,
    pub old: Option<Image>,
    pub new: Option<Image>,
}

#[derive(Default)]
pub(crate) struct Pending {
    pub changes: BTreeMap<u64, SiteChange>,
    pub held: BTreeMap<RowKey, Held>,
    /// What has come, changed or gone since it was saved.
    pub unsaved_changes: BTreeSet<u64>,
    pub unsaved_rows: BTreeSet<RowKey>,
    /// The rows for which the table may not show the right image.
    unshown: BTreeSet<RowKey>,
}

impl Pending {
    pub(crate) fn new(changes: Vec<SiteChange>, held: Vec<Held>) -> Self {
        let changes = changes.into_iter().map(|change| (change.number, change)).collect();
        Self { changes, held: held.into_iter().map(|row| (row.key.clone(), row)).collect(), ..Self::default() }
    }

    /// Queues a change to be sent.
    pub(crate) fn add(&mut self, change: SiteChange) {
        self.unsaved_changes.insert(change.number);
        self.changes.insert(change.number, change);
    }

    /// Holds the rows that an application's change has touched.
    pub(crate) fn hold(&mut self, site_table: &SiteTable, change: &SiteChange) {
        let steps = change
            .old
            .iter()
            .map(|old| (old, Some(old), None))
            .chain(change.new.iter().map(|new| (new, None, Some(new))));
        for (image, before, after) in steps {
            let key = (change.table, site_table.key_of(image));
            let office = self.held.remove(&key).map_or(before.cloned(), |held| held.office);
            let mine = after.cloned();
            let shown = after.cloned();
            self.held.insert(
                key.clone(),
                Held { key: key.clone(), office, mine, shown, last: change.number, is_yielded: false },
            );
            self.unsaved_rows.insert(key);
        }
    }

    pub(crate) fn holds_any(&self, table: u32) -> bool {
        self.held.range((table, Image::new())..).next().is_some_and(|(key, _)| key.0 == table)
    }

    pub(crate) fn holds(&self, site_table: &SiteTable, image: &Image) -> bool {
        self.held.contains_key(&(site_table.table.id, site_table.key_of(image)))
    }

    fn edit(&mut self, key: RowKey) -> Option<&mut Held> {
        let held = self.held.get_mut(&key)?;
        self.unsaved_rows.insert(key.clone());
        self.unshown.insert(key);
        Some(held)
    }

    /// Takes in a change from the head office. Returns what is left of it for rows that are not held.
    pub(crate) fn take(
        &mut self,
        site_table: &SiteTable,
        mut old: Option<Image>,
        mut new: Option<Image>,
    ) -> Option<Edit> {
        let table = site_table.table.id;
        if let Some(held) = old.as_ref().and_then(|old| self.edit((table, site_table.key_of(old)))) {
            // An unchanged TOAST value is not sent again.
            let before = held.office.take();
            old = None;
            new = new.map(|new| before.into_iter().flatten().chain(new).collect());
        }
        if let Some(held) = new.as_ref().and_then(|new| self.edit((table, site_table.key_of(new)))) {
            held.office = new.take();
        }
        (old.is_some() || new.is_some()).then_some(Edit { table, old, new })
    }

    /// The head office has emptied the table.
    pub(crate) fn cleared(&mut self, table: u32) {
        for key in self.held.keys().filter(|key| key.0 == table).cloned().collect::<Vec<_>>() {
            if let Some(held) = self.edit(key) {
                held.office = None;
                held.shown = None;
            }
        }
    }

    /// Shows the head office's rows from now on. The site's come back if the source takes them.
    pub(crate) fn yield_all(&mut self) -> Vec<Edit> {
        for key in self.held.keys().cloned().collect::<Vec<_>>() {
            if let Some(held) = self.edit(key) {
                held.is_yielded = true;
            }
        }
        apart(self.show(0))
    }

    /// Returns the edits that bring the tables up to date, and forgets all changes up to number `settled`.
    pub(crate) fn show(&mut self, settled: u64) -> Vec<Edit> {
        if self.changes.first_key_value().is_some_and(|(first, _)| *first <= settled) {
            self.unsaved_changes.extend(self.changes.extract_if(..=settled, |_, _| true).map(|(number, _)| number));
            self.unshown.extend(self.held.values().filter(|held| held.last <= settled).map(|held| held.key.clone()));
        }
        let mut edits = Vec::new();
        for key in std::mem::take(&mut self.unshown) {
            let Some(held) = self.held.get_mut(&key) else { continue };
            let due = if held.is_yielded || held.last <= settled { &held.office } else { &held.mine };
            if *due != held.shown {
                edits.push(Edit {
                    table: key.0,
                    old: std::mem::replace(&mut held.shown, due.clone()),
                    new: due.clone(),
                });
            }
            if held.last <= settled {
                self.held.remove(&key);
            }
            self.unsaved_rows.insert(key);
        }
        edits.sort_by_key(|edit| (edit.new.is_some(), edit.old.is_none()));
        edits
    }
}

/// All deletes and then all inserts, so that rows can swap unique values.
pub(crate) fn apart(edits: Vec<Edit>) -> Vec<Edit> {
    let halves = edits
        .into_iter()
        .map(|Edit { table, old, new }| (Edit { table, old, new: None }, Edit { table, old: None, new }));
    let (deletes, inserts): (Vec<_>, Vec<_>) = halves.unzip();
    deletes.into_iter().chain(inserts).filter(|edit| edit.old.is_some() || edit.new.is_some()).collect()
}
