//! The tables whose changes streams count on, and whether the publication has had them all the time. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::Signal;
use serde::{Deserialize, Serialize};

use crate::publication::PublicationState;

/// Saved with the lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored")]
pub(crate) struct Routed {
    pub tables: BTreeSet<u32>,
    /// The id of each table's row in `pg_publication_rel`.
    pub entries: BTreeMap<u32, u32>,
    pub publication: Option<PublicationState>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Stored {
    Tables(BTreeSet<u32>),
    Whole { tables: BTreeSet<u32>, entries: BTreeMap<String, u32>, publication: Option<PublicationState> },
}

impl From<Stored> for Routed {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::Tables(tables) => Self { tables, ..Self::default() },
            Stored::Whole { tables, entries, publication } => {
                let entries = entries.into_iter().filter_map(|(table, entry)| Some((table.parse().ok()?, entry)));
                Self { tables, entries: entries.collect(), publication }
            }
        }
    }
}

impl Routed {
    /// The signal for the changes that the log has lacked between this and `now`, if it has lacked any.
    pub(crate) fn gap(&self, now: &Routed) -> Option<Signal> {
        if now
            .publication
            .as_ref()
            .zip(self.publication.as_ref())
            .is_some_and(|(now, earlier)| now.has_resumed(earlier))
        {
            let why = "someone had Millrace's publication leave out some kinds of change";
            return Some(Signal::Gap(now.tables.iter().copied().collect(), why.into()));
        }
        let is_new = |(table, entry): &(&u32, &u32)| self.entries.get(table).is_some_and(|earlier| earlier != *entry);
        let tables: Vec<u32> = now.entries.iter().filter(is_new).map(|(table, _)| *table).collect();
        (!tables.is_empty())
            .then(|| Signal::Gap(tables, "someone took a table out of Millrace's publication, and put it back".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_with_another_entry_has_a_gap() {
        let earlier: Routed = serde_json::from_str("[1, 2]").unwrap();
        let routed = |entry| Routed { entries: [(1, 10), (2, entry)].into(), ..earlier.clone() };
        assert_eq!(earlier.gap(&routed(20)), None);
        assert!(matches!(routed(20).gap(&routed(21)), Some(Signal::Gap(tables, _)) if tables == [2]));
        assert_eq!(serde_json::from_value::<Routed>(serde_json::json!(routed(20))).unwrap(), routed(20));
    }
}
