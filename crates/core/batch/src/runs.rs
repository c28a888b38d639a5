//! Cuts changes into runs that a database can write in one go.

use std::sync::Arc;

use foldhash::HashMap;
use millrace_model::{Change, Op, RowSchema};

/// One table among some changes, all of one row schema.
pub struct TableRun<'a> {
    pub schema: &'a Arc<RowSchema>,
    pub first_change: usize,
    pub count: usize,
}

/// The tables of the changes from the first on, for as long as `goes_on` and each keeps its row schema.
pub fn tables_of<'a>(changes: &[Change<'a>], goes_on: impl Fn(&Change<'a>) -> bool) -> Vec<TableRun<'a>> {
    let mut numbers = HashMap::default();
    let mut tables = Vec::new();
    for (index, change) in changes.iter().enumerate().take_while(|(_, change)| goes_on(change)) {
        let number = *numbers.entry(change.schema.table).or_insert(tables.len());
        if number == tables.len() {
            tables.push(TableRun { schema: change.schema, first_change: index, count: 0 });
        }
        if tables[number].schema != change.schema {
            break;
        }
        tables[number].count += 1;
    }
    tables
}

/// A run is all truncates, or has none.
pub struct Run<'c, 'a> {
    /// The index of its first change.
    pub start: usize,
    pub changes: &'c [Change<'a>],
    pub tables: Vec<TableRun<'a>>,
}

pub fn runs<'c, 'a>(changes: &'c [Change<'a>]) -> impl Iterator<Item = Run<'c, 'a>> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next;
        let truncates = changes.get(next)?.op == Op::Truncate;
        let tables = tables_of(&changes[start..], |change| (change.op == Op::Truncate) == truncates);
        next += tables.iter().map(|table| table.count).sum::<usize>();
        Some(Run { start, changes: &changes[start..next], tables })
    })
}

impl<'a> Run<'_, 'a> {
    /// Each table's changes, in the order of `tables`.
    pub fn by_table(&self) -> Vec<Vec<Change<'a>>> {
        let numbers: HashMap<u32, usize> = self.tables.iter().map(|table| table.schema.table).zip(0..).collect();
        let mut by_table: Vec<_> = self.tables.iter().map(|table| Vec::with_capacity(table.count)).collect();
        for change in self.changes {
            by_table[numbers[&change.schema.table]].push(*change);
        }
        by_table
    }
}
