//! The join state, which is the router's copy of joined tables: where a row is kept, and when it must be rebuilt.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use millrace_model::{
    ColumnSchema, Row, RowWriter, TableRef, Value,
    binding::BoundColumn,
    hold::ColumnId,
    schema::{Key, SchemaChange},
    slice::{Bucket, JoinState, JoinedColumn, JoinedTable, KeptAs, Spot},
};
use millrace_types::oid;
use sha2::{Digest, Sha256};

use super::{Plans, plan::stored_columns};
use crate::{Layout, Masker};

/// A bucket's rows, by the hashes of their keys.
pub type Rows = Arc<BTreeMap<u128, Bytes>>;

pub trait JoinStore {
    fn rows(&mut self, bucket: Bucket) -> Rows;

    /// `None` takes the row away. Until the join state `is_filled`, it must also keep capture from bringing it.
    fn put(&mut self, spot: Spot, row: Option<Bytes>, is_filled: bool);
}

/// All in memory.
impl JoinStore for BTreeMap<Bucket, Rows> {
    fn rows(&mut self, bucket: Bucket) -> Rows {
        self.get(&bucket).cloned().unwrap_or_default()
    }

    fn put(&mut self, (bucket, key): Spot, row: Option<Bytes>, _: bool) {
        let rows = Arc::make_mut(self.entry(bucket).or_default());
        match row {
            Some(row) => rows.insert(key, row),
            None => rows.remove(&key),
        };
    }
}

/// The normalized text, which is the same for all equal values.
pub(crate) fn normal(text: &[u8], base_type: u32) -> &[u8] {
    let without = |unwanted: u8| &text[..text.iter().rposition(|byte| *byte != unwanted).map_or(0, |last| last + 1)];
    match base_type {
        16 if text == b"t" => b"true",
        16 => b"false",
        oid::BPCHAR => without(b' '),
        oid::NUMERIC if text.contains(&b'.') => without(b'0').strip_suffix(b".").unwrap_or(without(b'0')),
        _ => text,
    }
}

/// `None` if a value is null, which equals nothing.
fn hash<'a>(table: u32, numbers: &[i32], values: impl Iterator<Item = Option<&'a [u8]>>) -> Option<u128> {
    let mut hash = Sha256::new().chain_update(table.to_be_bytes());
    for (number, value) in numbers.iter().zip(values) {
        hash = hash
            .chain_update(number.to_be_bytes())
            .chain_update((value?.len() as u32).to_be_bytes())
            .chain_update(value?);
    }
    hash.finalize().first_chunk().map(|bytes| u128::from_be_bytes(*bytes))
}

/// The values must have been through [`normal`].
pub(crate) fn bucket<'a>(
    join_state: i64,
    table: u32,
    index: &[i32],
    values: impl Iterator<Item = Option<&'a [u8]>>,
) -> Option<Bucket> {
    hash(table, index, values).map(|hash| Bucket { join_state, hash })
}

/// Where a row in the stored form belongs.
pub fn spots(join_state: i64, table: u32, kept: &JoinedTable, row: Row<'_>) -> Vec<Spot> {
    let values: Vec<_> = row.values().collect();
    let of = |number: &i32| {
        let (column, value) = kept.columns.iter().zip(&values).find(|(column, _)| column.number == *number)?;
        Some(normal(value.text()?, column.base_type))
    };
    let key = hash(table, &kept.key, kept.key.iter().map(of));
    kept.indexes.iter().filter_map(|index| bucket(join_state, table, index, index.iter().map(of)).zip(key)).collect()
}

/// A row of the table's present columns, with only so much of each value as is kept.
pub fn conceal(kept: &JoinedTable, row: Row<'_>, masker: Option<&Masker>) -> Bytes {
    let mut concealed = RowWriter::default();
    for (column, value) in kept.columns.iter().filter(|column| column.name.is_some()).zip(row.values()) {
        match (column.kept_as, value.text().zip(masker)) {
            (KeptAs::Value, _) => concealed.push(value),
            (KeptAs::Mask, Some((text, masker))) => concealed.push(Value::Text(&masker.mask(text))),
            (KeptAs::Mask | KeptAs::Null, _) => concealed.push(Value::Null),
        }
    }
    Bytes::copy_from_slice(concealed.row().0)
}

/// The stored form of a row of the table's present columns, which are masked already.
pub(crate) fn to_stored(kept: &JoinedTable, row: Row<'_>) -> Bytes {
    let mut values = row.values();
    let value = |column: &JoinedColumn| {
        let value = column.name.as_ref().and_then(|_| values.next());
        value.filter(|_| column.kept_as != KeptAs::Null).unwrap_or(Value::Null)
    };
    Bytes::copy_from_slice(kept.columns.iter().map(value).collect::<RowWriter>().row().0)
}

pub(crate) fn from_stored(kept: &JoinedTable, row: &Bytes) -> Bytes {
    if kept.columns.iter().all(|column| column.name.is_some()) && Row(row).has_columns(kept.columns.len()) {
        return row.clone();
    }
    let mut values = Row(row).values();
    let mut present = RowWriter::default();
    for column in &kept.columns {
        let value = values.next().or(column.fill.as_ref().map(|fill| Value::Text(fill.as_bytes())));
        if column.name.is_some() {
            present.push(value.unwrap_or(Value::Null));
        }
    }
    Bytes::copy_from_slice(present.row().0)
}

/// Joins need their own columns and the key. Only a table whose rows they move, and so send, needs any other.
fn kept_columns(table: &TableRef, read: &BTreeSet<ColumnId>, is_moved: bool) -> Vec<JoinedColumn> {
    const BOOLEAN: u32 = 16;
    let columns = stored_columns(table);
    let layout = table.binding.as_ref().and_then(|binding| Layout::new(binding, &columns).ok());
    let kept = |(index, column): (usize, &BoundColumn)| {
        let needed = layout.as_ref().map_or(KeptAs::Null, |layout| layout.needs(index));
        let kept_as = match needed {
            _ if read.contains(&(table.id, column.number)) => KeptAs::Value,
            // A mask tells rows apart as well as its value does, unless `normal` respells it.
            KeptAs::Mask if column.meaning.in_key && column.meaning.base_type != BOOLEAN => needed,
            _ if column.meaning.in_key => KeptAs::Value,
            _ if is_moved => needed,
            _ => KeptAs::Null,
        };
        let number = column.number;
        let name = Some(column.name.clone());
        let type_id = column.type_id;
        JoinedColumn { number, name, type_id, base_type: column.meaning.base_type, fill: None, kept_as }
    };
    columns.iter().enumerate().map(kept).collect()
}

/// The table as it is `now`, if the rows that have been kept are still good for that.
fn carried(id: u32, earlier: &JoinedTable, now: &JoinedTable, change: Option<&SchemaChange>) -> Option<JoinedTable> {
    let mut columns = earlier.columns.clone();
    for column in &mut columns {
        let current = now.columns.iter().find(|current| current.number == column.number);
        let is_compatible = current.is_none_or(|current| {
            (current.base_type, current.kept_as) == (column.base_type, column.kept_as) && column.name.is_some()
        });
        if !is_compatible {
            return None;
        }
        (column.name, column.type_id) = current.map_or((None, 0), |current| (current.name.clone(), current.type_id));
    }
    for added in now.columns.iter().filter(|current| earlier.columns.iter().all(|had| had.number != current.number)) {
        if columns.last().is_some_and(|last| last.number >= added.number) {
            return None;
        }
        let object = change?.objects.iter().find(|object| object.key == Key(Key::relation(id).0, id, added.number))?;
        let fill = object.column()?.missing.clone().filter(|_| added.kept_as != KeptAs::Null);
        if fill.is_some() && added.kept_as != KeptAs::Value {
            return None;
        }
        columns.push(JoinedColumn { fill, ..added.clone() });
    }
    let is_respelled = |change: &SchemaChange| {
        change.rewritten.contains(&id)
            || change.undescribed.is_some()
            || change.command == "ALTER TYPE"
                && now.columns.iter().any(|column| column.base_type >= ColumnSchema::FIRST_LOCAL_TYPE)
    };
    let is_good = earlier.key == now.key && earlier.indexes == now.indexes && !change.is_some_and(is_respelled);
    is_good.then(|| JoinedTable { columns, ..now.clone() })
}

/// Whether any masks in the join state are this key's.
pub fn is_masked_by(join_state: &JoinState, masker: Option<&Masker>) -> bool {
    !join_state.has_masks() || join_state.mask_check == masker.map(Masker::check)
}

/// The join state that these tables call for. It has the id `fresh` if it must be rebuilt.
pub fn review(
    earlier: Option<&JoinState>,
    tables: &[TableRef],
    plans: &Plans,
    change: Option<&SchemaChange>,
    fresh: i64,
    masker: Option<&Masker>,
) -> Option<JoinState> {
    let mut indexes = plans.indexes();
    let read = plans.columns_read();
    let moved = plans.joined();
    let kept = |table: &TableRef| {
        let indexes = indexes.remove(&table.id)?;
        let columns = stored_columns(table);
        let key = columns.iter().filter(|column| column.meaning.in_key).map(|column| column.number).collect();
        let columns = kept_columns(table, &read, moved.contains(&table.id));
        Some((table.id, JoinedTable { name: table.name.clone(), columns, key, indexes }))
    };
    let wanted: BTreeMap<u32, JoinedTable> = tables.iter().filter_map(kept).collect();
    let go_on = |earlier: &JoinState| {
        let is_reusable = earlier.tables.keys().all(|id| wanted.contains_key(id)) && is_masked_by(earlier, masker);
        if !is_reusable {
            return None;
        }
        let is_new = |id: &u32| change.is_some_and(|change| change.joined.contains(id) && change.empty.contains(id));
        let table = |(id, now): (&u32, &JoinedTable)| match earlier.tables.get(id) {
            Some(stored) => Some((*id, carried(*id, stored, now, change)?)),
            None => is_new(id).then(|| (*id, now.clone())),
        };
        let next = JoinState {
            mask_check: masker.map(Masker::check),
            tables: wanted.iter().map(table).collect::<Option<_>>()?,
            ..earlier.clone()
        };
        // Capture reads by the names that it was given.
        (earlier.is_filled || next.tables == earlier.tables).then_some(next)
    };
    let next = earlier.and_then(go_on);
    (!wanted.is_empty()).then(|| {
        next.unwrap_or(JoinState { id: fresh, is_filled: false, tables: wanted, mask_check: masker.map(Masker::check) })
    })
}
