//! The edits for one table's columns, key and indexes. No I/O.

use millrace_model::{rule::history, schema::number_for};

use super::{
    TableRecord,
    edit::{Declared, Edit, Wanted},
    record::ColumnRecord,
};
use crate::{Dialect, SentType};

/// How one table is to be treated.
pub(crate) struct Terms<'a> {
    pub dialect: &'a dyn Dialect,
    /// Nothing is dropped.
    pub keeps: bool,
    /// Other sources fill the table too, and may not have made this change.
    pub is_shared: bool,
    pub is_loading: bool,
}

/// The name with a number that keeps it apart from others, in at most 64 characters.
pub(crate) fn numbered_name(name: &str, word: &str, number: u32) -> String {
    format!("{name:.44}_{word}{number}")
}

/// The number and definition of each column that is sent.
pub(crate) fn declare(dialect: &dyn Dialect, record: &TableRecord) -> Vec<(i32, Declared)> {
    let is_key = |column: &ColumnRecord| record.key_columns().contains(&column.number);
    let wanted: Vec<_> =
        record.sent().map(|column| Wanted { base: column.base.clone(), is_key: is_key(column) }).collect();
    let declared = |(column, kind): (&ColumnRecord, String)| {
        let not_null = (column.not_null || is_key(column)) && dialect.declares_not_null(is_key(column));
        (column.number, Declared { name: column.name.clone(), kind: Some(kind), not_null })
    };
    record.sent().zip(dialect.types(&wanted)).map(declared).collect()
}

pub(crate) fn key_names(record: &TableRecord) -> Vec<String> {
    record.key_columns().iter().filter_map(|number| Some(record.numbered(*number)?.name.clone())).collect()
}

fn is_retyped(before: &ColumnRecord, after: &ColumnRecord) -> bool {
    before.base != after.base
}

/// How a table's columns differ from those on record.
#[derive(Default)]
pub(crate) struct Differences {
    pub added: bool,
    pub added_with_value: bool,
    pub dropped: bool,
    pub renamed: bool,
    pub altered: bool,
    /// Rows of the old table schema may not fit the new one.
    pub reshaped: bool,
    /// The destination lacks values that the source's rows have, or stores them in another representation.
    pub lacks_values: bool,
}

pub(crate) fn differences(before: &TableRecord, after: &TableRecord) -> Differences {
    let mut found = Differences::default();
    for now in &after.columns {
        match before.numbered(now.number) {
            None => {
                found.added |= now.is_sent();
                found.added_with_value |= now.is_sent() && now.fill.is_some();
            }
            Some(was) if !now.is_sent() => found.dropped |= was.is_sent(),
            Some(was) => {
                found.renamed |= was.name != now.name;
                found.altered |= was.version != now.version;
                found.reshaped |= is_retyped(was, now) || was.not_null != now.not_null;
                found.lacks_values |= !was.is_sent()
                    || was.at.is_none()
                    || !SentType::of(&was.base).is_stored_as(SentType::of(&now.base));
            }
        }
    }
    found.reshaped |= found.added || found.dropped || found.renamed || before.key_columns() != after.key_columns();
    found
}

/// A history's old rows stay as they are, so a column that narrows gives way to a new one.
fn keep_old_types(before: &TableRecord, after: &mut TableRecord) -> Vec<Edit> {
    let mut edits = Vec::new();
    let is_history = before.table.is_full_history() && after.table.is_full_history();
    for now in after.columns.iter_mut().filter(|now| is_history && now.is_sent()) {
        if let Some(was) = before.numbered(now.number).filter(|was| !was.base.widens_to(&now.base)) {
            let to = history::kept(&was.name, was.version);
            edits.extend(now.at.take().filter(|from| *from != to).map(|from| Edit::RenameColumn {
                number: now.number,
                from,
                to,
            }));
            now.fill = None;
        }
    }
    edits
}

impl Terms<'_> {
    /// Gives a new record's columns and indexes their names at the destination, as if they had been created.
    pub(crate) fn name_parts(&self, record: &mut TableRecord) {
        record.columns.retain(|column| !column.is_kept || self.keeps && column.at.is_some());
        for column in record.columns.iter_mut().filter(|column| column.is_sent()) {
            column.at = Some(column.name.clone());
        }
        let earlier = record.clone();
        for index in &mut record.indexes {
            // Names of indexes may have to be unique in the database, and sources that share a table share them.
            let identity = match self.is_shared {
                true => format!(
                    "{} {:?}",
                    earlier.at,
                    index.columns.iter().map(|at| earlier.numbered(*at).map(|column| &column.name)).collect::<Vec<_>>()
                ),
                false => format!("{} {} {:?} {}", earlier.table.id, index.key, index.columns, index.unique),
            };
            index.at.get_or_insert_with(|| {
                numbered_name(if self.is_shared { &earlier.at } else { &index.name }, "", number_for(&identity))
            });
        }
    }

    fn drop_columns(&self, before: &TableRecord, after: &mut TableRecord) -> Vec<Edit> {
        let mut edits = Vec::new();
        for was in
            before.sent().filter(|was| after.numbered(was.number).is_some_and(|now| !now.is_sent())).collect::<Vec<_>>()
        {
            let Some(name) = was.at.clone() else { continue };
            after.holds_more |= self.keeps;
            edits.push(match self.keeps {
                true => Edit::Reshape { columns: vec![Declared { name, kind: None, not_null: false }], key: None },
                false => Edit::DropColumn { name },
            });
        }
        edits
    }

    fn rename_columns(&self, after: &mut TableRecord) -> Vec<Edit> {
        let mut edits = Vec::new();
        let wanted: Vec<String> = after.sent().map(|column| column.name.to_lowercase()).collect();
        let mut rename = |column: &mut ColumnRecord, to: String| {
            if let Some(from) = column.at.replace(to.clone()).filter(|from| *from != to) {
                edits.push(Edit::RenameColumn { number: column.number, from, to });
            }
        };
        for column in after.columns.iter_mut().filter(|column| column.is_sent() || self.keeps) {
            let Some(at) = column.at.clone() else { continue };
            if wanted.contains(&at.to_lowercase()) && !(column.is_sent() && at == column.name) {
                rename(column, numbered_name(&at, "kept_", column.number as u32));
            }
        }
        for column in after.columns.iter_mut().filter(|column| column.is_sent() && column.at.is_some()) {
            rename(column, column.name.clone());
        }
        edits
    }

    /// The edits that lead from `before` to `after`, which gets its names at the destination on the way.
    pub(crate) fn edits(&self, before: &TableRecord, after: &mut TableRecord) -> Vec<Edit> {
        let declared = declare(self.dialect, after);
        let key = key_names(after);
        let is_rekeyed = before.key_columns() != after.key_columns();
        let is_changed = |number: &i32| {
            before.numbered(*number).zip(after.numbered(*number)).is_some_and(|(was, now)| is_retyped(was, now))
        };
        // The columns of a key share its bytes.
        let is_key_changed = is_rekeyed || after.key_columns().iter().any(is_changed);
        let needs_type = |number: i32| {
            let is_key = before.key_columns().contains(&number) || after.key_columns().contains(&number);
            !self.is_shared && (is_changed(&number) || is_key_changed && is_key)
        };
        let retyped: Vec<i32> =
            declared.iter().map(|(number, _)| *number).filter(|number| needs_type(*number)).collect();
        let is_rebuilt = |columns: &[i32]| columns.iter().any(|number| retyped.contains(number));

        let mut edits = Vec::new();
        for index in before.indexes.iter().filter(|_| !self.is_shared) {
            let stays = after.indexes.iter().any(|remaining| remaining.at == index.at) || self.keeps && !index.unique;
            edits.extend(
                index.at.clone().filter(|_| !stays || is_rebuilt(&index.columns)).map(|name| Edit::DropIndex { name }),
            );
        }
        let loses_column =
            before.key_columns().iter().any(|number| after.numbered(*number).is_none_or(|now| !now.is_sent()));
        if loses_column && !self.is_shared {
            edits.push(Edit::Reshape { columns: Vec::new(), key: Some(Vec::new()) });
        }
        edits.extend(self.drop_columns(before, after));
        let mut copies = Vec::new();
        if self.is_shared {
            for column in after.columns.iter_mut().filter(|column| column.is_sent()) {
                let from = column.at.take_if(|at| *at != column.name);
                copies.extend(from.map(|from| Edit::CopyColumn { from, to: column.name.clone() }));
            }
        } else {
            edits.extend(keep_old_types(before, after));
            edits.extend(self.rename_columns(after));
        }

        let mut reshaped = Vec::new();
        for (number, column) in declared {
            let now = after.numbered(number).expect("it has been declared");
            if now.at.is_none() {
                let fill = now.fill.clone().map(|text| (SentType::of(&now.base), text));
                let (fill, own_fill) = if self.is_shared { (None, fill) } else { (fill, None) };
                let own_fill = own_fill.filter(|_| before.numbered(number).is_none());
                copies.extend(own_fill.map(|fill| Edit::FillColumn { name: column.name.clone(), fill }));
                // Without a value for the rows that are there, it must take nulls until they have gone.
                let added = Declared { not_null: column.not_null && fill.is_some(), ..column.clone() };
                edits.push(Edit::AddColumn { column: added, fill });
            }
            let was_not_null = before.numbered(number).filter(|was| was.at.is_some()).map(|was| was.not_null);
            if retyped.contains(&number) || was_not_null.map_or(column.not_null, |was| was != now.not_null) {
                let not_null = column.not_null && (key.contains(&column.name) || !(after.holds_more || self.is_shared));
                reshaped.push(Declared { kind: column.kind.filter(|_| retyped.contains(&number)), not_null, ..column });
            }
        }
        edits.extend(copies);
        let key = Some(key).filter(|key| is_rekeyed && !(self.is_shared && key.is_empty()));
        if key.is_some() || !reshaped.is_empty() {
            edits.push(Edit::Reshape { columns: reshaped, key });
        }

        // The indexes of a table that was adopted as it was stay without a name.
        let was_there = |key| before.indexes.iter().any(|index| index.key == key && index.at.is_none());
        let is_due = |index: &&super::record::IndexRecord| {
            if index.at.is_some() { is_rebuilt(&index.columns) } else { !was_there(index.key) }
        };
        let due: Vec<_> = after.indexes.iter().filter(is_due).map(|index| index.key).collect();
        self.name_parts(after);
        for index in after.indexes.iter_mut().filter(|index| was_there(index.key)) {
            index.at = None;
        }
        after.lacks_indexes |= self.is_loading && !due.is_empty();
        let due = after.indexes.iter().filter(|index| due.contains(&index.key) && !after.lacks_indexes);
        edits.extend(due.filter_map(|index| Edit::create_index(after, index)));
        edits
    }
}
