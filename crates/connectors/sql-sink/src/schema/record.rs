//! What a stream has been told of the source's tables, and what their parts are called at the destination. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use millrace_model::{
    ColumnSchema, Fault, FaultCode, Result, RowSchema, TableName, TableRef,
    schema::{
        ColumnTraits, Detail, Dropped, Key, Kind, Object, {self},
    },
};
use millrace_types::NativeType;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TableRecord {
    pub table: TableRef,
    /// The table's name at the destination.
    pub at: String,
    /// A restored source may give its id to another table.
    pub incarnation: u32,
    /// Changes when the source rewrites the table.
    pub file: u32,
    /// At the destination, a partitioned table is a view of its partitions.
    pub is_partitioned: bool,
    pub ancestors: Vec<u32>,
    pub columns: Vec<ColumnRecord>,
    pub key: Option<IndexRecord>,
    pub indexes: Vec<IndexRecord>,
    /// The indexes are not created until a load has copied the rows.
    pub lacks_indexes: bool,
    /// Dropped at the source or no longer selected, and still at the destination.
    pub is_kept: bool,
    /// The destination's table has rows or columns that the source has dropped.
    pub holds_more: bool,
    /// The fraction digits of `money` at the source, unless they are the usual two.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fraction_digits: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ColumnRecord {
    pub number: i32,
    pub name: String,
    /// The column's name at the destination. `None` if the destination was not to get it.
    pub at: Option<String>,
    pub type_id: u32,
    pub type_modifier: i32,
    pub base: NativeType,
    pub meaning: ColumnTraits,
    pub not_null: bool,
    pub generated: bool,
    /// What rows that are older than the column have in it.
    pub fill: Option<String>,
    pub version: u32,
    /// The labels of the column's enum, each with its id.
    pub labels: Vec<(u32, String)>,
    /// The numbers of the attributes of the column's composite type.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub attributes: BTreeSet<i32>,
    /// The source has dropped the column.
    pub is_kept: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndexRecord {
    pub key: Key,
    pub name: String,
    /// The index's name at the destination. `None` in a table that existed there, and was adopted as it was.
    pub at: Option<String>,
    pub columns: Vec<i32>,
    pub unique: bool,
}

impl ColumnRecord {
    fn of(object: &Object, column: &schema::Column, told: &Told<'_>) -> Self {
        Self {
            number: object.key.2,
            name: object.name.clone(),
            at: None,
            type_id: column.type_id,
            type_modifier: column.type_modifier,
            base: column.base.clone(),
            meaning: column.meaning,
            not_null: column.not_null.is_some(),
            generated: column.generated.is_some(),
            fill: column.missing.clone(),
            version: column.version,
            labels: told.labels.get(&column.base.id).copied().cloned().unwrap_or_default(),
            attributes: told.attributes.get(&column.base.id).cloned().unwrap_or_default(),
            is_kept: false,
        }
    }

    pub(crate) fn is_sent(&self) -> bool {
        !(self.generated || self.is_kept)
    }
}

/// What a DDL command, or a load's description, says of the source's objects.
pub(crate) struct Told<'a> {
    parts: BTreeMap<u32, Vec<&'a Object>>,
    pub labels: BTreeMap<u32, &'a Vec<(u32, String)>>,
    /// By composite type.
    pub attributes: BTreeMap<u32, BTreeSet<i32>>,
    /// `None` for a description, which leaves nothing out.
    pub dropped: Option<&'a [Dropped]>,
    fraction_digits: Option<u8>,
}

impl<'a> Told<'a> {
    pub(crate) fn new(objects: &'a [Object], dropped: Option<&'a [Dropped]>) -> Self {
        let fraction_digits = objects.iter().find_map(|object| object.table()?.fraction_digits);
        let mut told = Self {
            parts: BTreeMap::new(),
            labels: BTreeMap::new(),
            attributes: BTreeMap::new(),
            dropped,
            fraction_digits,
        };
        // Under a snapshot from before another transaction's change, the catalog shows two versions of a row.
        let mut objects: Vec<&Object> = objects.iter().collect();
        objects.sort_by_key(|object| object.changed);
        for object in objects {
            if let Some(Detail::Labels(labels)) = &object.detail {
                told.labels.insert(object.key.1, labels);
            }
            if let Some(id) = object.whole.and_then(Key::as_relation) {
                told.parts.entry(id).or_default().push(object);
            } else if let (Kind::Column, Some(composite)) = (object.kind, object.whole) {
                told.attributes.entry(composite.1).or_default().insert(object.key.2);
            }
        }
        told
    }

    /// A command is trusted only for what its transaction wrote or dropped.
    fn is_gone(&self, key: Key, parts: &[&Object]) -> bool {
        match self.dropped {
            Some(dropped) => dropped.iter().any(|object| object.key == key),
            None => parts.iter().all(|part| part.key != key),
        }
    }

    /// REINDEX CONCURRENTLY gives an index another id without announcing it.
    fn drops_index(&self, record: &TableRecord, index: &IndexRecord, parts: &[&Object]) -> bool {
        let has_index_name = |name: &TableName| name.name == index.name && name.schema == record.table.name.schema;
        let by_name = self
            .dropped
            .iter()
            .copied()
            .flatten()
            .any(|object| object.original && object.index.as_ref().is_some_and(has_index_name));
        by_name || self.is_gone(index.key, parts)
    }

    pub(crate) fn touches(&self, record: &TableRecord) -> bool {
        let drops = |dropped: &Dropped| dropped.key.1 == record.table.id;
        self.dropped.is_some_and(|dropped| {
            dropped.iter().any(drops)
                || record.key.iter().chain(&record.indexes).any(|index| self.drops_index(record, index, &[]))
        })
    }

    /// The record with the source's current columns, key and indexes.
    /// Each keeps its name at the destination; a new one has none.
    pub(crate) fn update(&self, mut record: TableRecord) -> TableRecord {
        let id = record.table.id;
        let parts = self.parts.get(&id).map_or(&[][..], Vec::as_slice);
        if !parts.is_empty() {
            record.fraction_digits = self.fraction_digits;
        }
        let is_trusted = |object: &Object| self.dropped.is_none() || object.changed;
        let column_key = |number: i32| Key(Key::relation(id).0, id, number);
        for column in &mut record.columns {
            column.is_kept |= self.is_gone(column_key(column.number), parts);
        }
        for (object, column) in parts.iter().filter_map(|object| Some((*object, object.column()?))) {
            let new = ColumnRecord::of(object, column, self);
            match record.columns.iter_mut().find(|known| known.number == new.number) {
                Some(known) if is_trusted(object) => *known = ColumnRecord { at: known.at.take(), ..new },
                Some(_) => {}
                None => record.columns.push(new),
            }
        }
        record.columns.sort_by_key(|column| column.number);

        let earlier = record.clone();
        record.key.take_if(|key| self.is_gone(key.key, parts));
        record.indexes.retain(|index| !self.drops_index(&earlier, index, parts));
        for (index, is_primary) in parts.iter().filter_map(|object| earlier.index_of(object)) {
            if is_primary {
                record.key = Some(index);
                continue;
            }
            // Retyping a column gives its indexes new ids.
            let is_same_index = |known: &IndexRecord| {
                (known.key == index.key || known.name == index.name) && known.columns == index.columns
            };
            let at = earlier
                .indexes
                .iter()
                .find(|known| is_same_index(known) && known.unique == index.unique)
                .and_then(|known| known.at.clone());
            record.indexes.retain(|known| known.key != index.key && known.name != index.name);
            record.indexes.push(IndexRecord { at, ..index });
        }
        let is_sent = |number: &i32| earlier.sent().any(|column| column.number == *number);
        record.key.take_if(|key| !key.columns.iter().all(is_sent));
        record.indexes.retain(|index| index.columns.iter().all(is_sent));
        record.indexes.sort_by_key(|index| index.key);
        record
    }
}

/// The type of a column's values in the log. Without event triggers, the table's record may be out of date.
pub(crate) fn sent_type(record: Option<&TableRecord>, sent: &ColumnSchema) -> NativeType {
    let is_current = |known: &&ColumnRecord| {
        known.type_id == sent.type_id
            || sent.type_modifier == ColumnSchema::GUESSED
            || known.type_id.max(sent.type_id) >= ColumnSchema::FIRST_LOCAL_TYPE
    };
    match record.and_then(|record| record.column(&sent.name)).filter(is_current) {
        Some(known) => known.base.clone(),
        None => sent.column_type(record.and_then(|record| record.fraction_digits)).base,
    }
}

impl TableRecord {
    /// A record without columns, key or indexes yet.
    pub(crate) fn new(table: TableRef, at: String, incarnation: u32) -> Self {
        Self {
            table,
            at,
            incarnation,
            file: 0,
            is_partitioned: false,
            ancestors: Vec::new(),
            columns: Vec::new(),
            key: None,
            indexes: Vec::new(),
            lacks_indexes: false,
            is_kept: false,
            holds_more: false,
            fraction_digits: None,
        }
    }

    /// The columns whose values come from the source.
    pub(crate) fn sent(&self) -> impl Iterator<Item = &ColumnRecord> {
        self.columns.iter().filter(|column| column.is_sent())
    }

    pub(crate) fn column(&self, name: &str) -> Option<&ColumnRecord> {
        self.columns.iter().find(|column| column.name == name && !column.is_kept)
    }

    pub(crate) fn numbered(&self, number: i32) -> Option<&ColumnRecord> {
        self.columns.iter().find(|column| column.number == number)
    }

    /// These databases ignore the case of a column's name.
    pub(crate) fn check_case(&self) -> Result<()> {
        let mut seen = BTreeMap::new();
        let Some((one, other)) =
            self.sent().find_map(|column| Some((seen.insert(column.name.to_lowercase(), &column.name)?, &column.name)))
        else {
            return Ok(());
        };
        let cause =
            format!("the destination takes the column names {one} and {other} of {} for the same", self.table.name);
        Err(Fault::new(FaultCode::NameClash, cause, "Give one of them a `rename` in a rule."))
    }

    pub(crate) fn key_columns(&self) -> &[i32] {
        self.key.as_ref().map_or(&[], |key| &key.columns)
    }

    /// The object's index, and whether it is the primary key.
    /// That of a deferrable constraint would refuse the source's rows if it were unique.
    fn index_of(&self, object: &Object) -> Option<(IndexRecord, bool)> {
        let (names, unique, is_primary) = match object.detail.as_ref()? {
            Detail::Constraint { key: Some(key), columns, timing, .. } if object.kind == Kind::Constraint => {
                let is_immediate = !timing.starts_with("DEFERRABLE");
                (columns, is_immediate, is_immediate && key == "PRIMARY KEY")
            }
            Detail::Index { unique, columns: Some(columns) } if object.definition.is_some() => {
                (columns, *unique, false)
            }
            _ => return None,
        };
        let mut columns = Vec::new();
        for name in names {
            let number = self.column(name)?.number;
            if !columns.contains(&number) {
                columns.push(number);
            }
        }
        Some((IndexRecord { key: object.key, name: object.name.clone(), at: None, columns, unique }, is_primary))
    }

    /// The row schema of whole rows with these columns.
    pub(crate) fn row_schema(&self, columns: &[String]) -> Arc<RowSchema> {
        let column = |name: &String| {
            let (type_id, type_modifier) =
                self.column(name).map_or((0, -1), |known| (known.type_id, known.type_modifier));
            ColumnSchema { name: name.clone(), type_id, type_modifier, identifies: true }
        };
        let name = self.table.target();
        let columns = columns.iter().map(column).collect();
        Arc::new(RowSchema { table: self.table.id, name, full_identity: true, omissions: Default::default(), columns })
    }

    /// Whether changes of this row schema match the table as it has been described.
    pub(crate) fn fits(&self, schema: &RowSchema) -> bool {
        let is_known = |sent: &ColumnSchema| {
            self.column(&sent.name).is_some_and(|known| {
                sent.type_id >= ColumnSchema::FIRST_LOCAL_TYPE
                    || (known.type_id, known.type_modifier) == (sent.type_id, sent.type_modifier)
            })
        };
        self.table.target() == schema.name
            && !schema.has_swapped_columns(|name| Some(self.column(name)?.number))
            && schema.columns.iter().all(is_known)
            && self.sent().all(|known| schema.columns.iter().any(|sent| sent.name == known.name))
    }
}

/// One stream's table records, by their tables' ids.
#[derive(Default)]
pub(crate) struct TableRecords(BTreeMap<u32, TableRecord>);

impl FromIterator<TableRecord> for TableRecords {
    fn from_iter<I: IntoIterator<Item = TableRecord>>(records: I) -> Self {
        Self(records.into_iter().map(|record| (record.table.id, record)).collect())
    }
}

impl TableRecords {
    pub(crate) fn get(&self, id: u32) -> Option<&TableRecord> {
        self.0.get(&id)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &TableRecord> {
        self.0.values()
    }

    pub(crate) fn named(&self, target: &TableName) -> Option<&TableRecord> {
        self.all().find(|record| !record.is_kept && record.table.target() == *target)
    }

    pub(crate) fn set(&mut self, id: u32, record: Option<TableRecord>) {
        match record {
            Some(record) => self.0.insert(id, record),
            None => self.0.remove(&id),
        };
    }
}
