//! What a stream has been told of the source's tables, and what their parts are called at the destination. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use millrace_format::Type;
use millrace_model::{
    Fault, Result, Shape, ShapeColumn, TableName, TableRef,
    schema::{self, BaseType, Detail, Dropped, Key, Kind, Meaning, Object},
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Form {
    pub table: TableRef,
    pub at: String,
    /// A restored source may give its id to another table.
    pub incarnation: u32,
    /// Changes when the source rewrites it.
    pub file: u32,
    /// It is a view of its partitions.
    pub is_partitioned: bool,
    pub ancestors: Vec<u32>,
    pub columns: Vec<ColumnForm>,
    pub key: Option<IndexForm>,
    pub indexes: Vec<IndexForm>,
    /// They wait for a load's rows.
    pub lacks_indexes: bool,
    /// Dropped at the source or no longer selected, and still at the destination.
    pub is_kept: bool,
    /// It has rows or columns that the source has dropped.
    pub holds_more: bool,
    /// Those of `money` at the source, unless they are the usual ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fraction_digits: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ColumnForm {
    pub number: i32,
    pub name: String,
    /// `None` if the destination was not to get it.
    pub at: Option<String>,
    pub type_id: u32,
    pub type_modifier: i32,
    pub base: BaseType,
    pub meaning: Meaning,
    pub not_null: bool,
    pub generated: bool,
    /// What rows that are older than the column have in it.
    pub fill: Option<String>,
    pub version: u32,
    /// Those of its enum, each with its id.
    pub labels: Vec<(u32, String)>,
    /// The source has dropped it.
    pub is_kept: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct IndexForm {
    pub key: Key,
    pub name: String,
    /// `None` in a table that the destination had, and that was taken as it was.
    pub at: Option<String>,
    pub columns: Vec<i32>,
    pub unique: bool,
}

impl ColumnForm {
    fn of(object: &Object, column: &schema::Column, labels: Vec<(u32, String)>) -> Self {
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
            labels,
            is_kept: false,
        }
    }

    pub(crate) fn is_sent(&self) -> bool {
        !(self.generated || self.is_kept)
    }
}

/// What an occasion says of objects.
pub(crate) struct Told<'a> {
    parts: BTreeMap<u32, Vec<&'a Object>>,
    pub labels: BTreeMap<u32, &'a Vec<(u32, String)>>,
    /// `None` for a description, which leaves nothing out.
    pub dropped: Option<&'a [Dropped]>,
    fraction_digits: Option<u8>,
}

impl<'a> Told<'a> {
    pub(crate) fn new(objects: &'a [Object], dropped: Option<&'a [Dropped]>) -> Self {
        let fraction_digits = objects.iter().find_map(|object| object.table()?.fraction_digits);
        let mut told = Self { parts: BTreeMap::new(), labels: BTreeMap::new(), dropped, fraction_digits };
        // Under a snapshot from before another's change, the catalog shows two versions of a row.
        let mut objects: Vec<&Object> = objects.iter().collect();
        objects.sort_by_key(|object| object.changed);
        for object in objects {
            if let Some(Detail::Labels(labels)) = &object.detail {
                told.labels.insert(object.key.1, labels);
            }
            object
                .whole
                .and_then(Key::as_relation)
                .into_iter()
                .for_each(|id| told.parts.entry(id).or_default().push(object));
        }
        told
    }

    /// A command is trusted only for what its transaction wrote or dropped.
    fn is_gone(&self, key: Key, parts: &[&Object]) -> bool {
        match self.dropped {
            Some(dropped) => dropped.iter().any(|own| own.key == key),
            None => parts.iter().all(|part| part.key != key),
        }
    }

    /// REINDEX CONCURRENTLY gives an index another id without a word.
    fn drops_index(&self, form: &Form, index: &IndexForm, parts: &[&Object]) -> bool {
        let is_it = |name: &TableName| name.name == index.name && name.schema == form.table.name.schema;
        let by_name =
            self.dropped.iter().copied().flatten().any(|own| own.original && own.index.as_ref().is_some_and(is_it));
        by_name || self.is_gone(index.key, parts)
    }

    pub(crate) fn touches(&self, form: &Form) -> bool {
        let drops = |dropped: &Dropped| dropped.key.1 == form.table.id;
        self.dropped.is_some_and(|dropped| {
            dropped.iter().any(drops)
                || form.key.iter().chain(&form.indexes).any(|index| self.drops_index(form, index, &[]))
        })
    }

    /// The form with its parts as the source has them now. Each keeps its name at the destination; a new one has none.
    pub(crate) fn update(&self, mut form: Form) -> Form {
        let (id, parts) = (form.table.id, self.parts.get(&form.table.id).map_or(&[][..], Vec::as_slice));
        if !parts.is_empty() {
            form.fraction_digits = self.fraction_digits;
        }
        let is_trusted = |object: &Object| self.dropped.is_none() || object.changed;
        let column_key = |number: i32| Key(Key::relation(id).0, id, number);
        form.columns.iter_mut().for_each(|column| column.is_kept |= self.is_gone(column_key(column.number), parts));
        for (object, column) in parts.iter().filter_map(|object| Some((*object, object.column()?))) {
            let new =
                ColumnForm::of(object, column, self.labels.get(&column.base.id).copied().cloned().unwrap_or_default());
            match form.columns.iter_mut().find(|own| own.number == new.number) {
                Some(own) if is_trusted(object) => *own = ColumnForm { at: own.at.take(), ..new },
                Some(_) => {}
                None => form.columns.push(new),
            }
        }
        form.columns.sort_by_key(|column| column.number);

        let earlier = form.clone();
        form.key.take_if(|key| self.is_gone(key.key, parts));
        form.indexes.retain(|index| !self.drops_index(&earlier, index, parts));
        for (index, is_primary) in parts.iter().filter_map(|object| earlier.index_of(object)) {
            if is_primary {
                form.key = Some(index);
                continue;
            }
            // Retyping a column gives its indexes new ids.
            let is_it =
                |own: &IndexForm| (own.key == index.key || own.name == index.name) && own.columns == index.columns;
            let at = earlier
                .indexes
                .iter()
                .find(|own| is_it(own) && own.unique == index.unique)
                .and_then(|own| own.at.clone());
            form.indexes.retain(|own| own.key != index.key && own.name != index.name);
            form.indexes.push(IndexForm { at, ..index });
        }
        let is_sent = |number: &i32| earlier.sent().any(|column| column.number == *number);
        form.key.take_if(|key| !key.columns.iter().all(is_sent));
        form.indexes.retain(|index| index.columns.iter().all(is_sent));
        form.indexes.sort_by_key(|index| index.key);
        form
    }
}

/// The type of a column's values in the log. Without event triggers, its form may be behind.
pub(crate) fn sent_type(form: Option<&Form>, sent: &ShapeColumn) -> BaseType {
    let is_current = |own: &&ColumnForm| {
        own.type_id == sent.type_id
            || sent.type_modifier == ShapeColumn::GUESSED
            || own.type_id.max(sent.type_id) >= ShapeColumn::FIRST_LOCAL_TYPE
    };
    match form.and_then(|form| form.column(&sent.name)).filter(is_current) {
        Some(known) => known.base.clone(),
        None => Type::of_sent(sent, form.and_then(|form| form.fraction_digits)).base,
    }
}

impl Form {
    /// It has no parts yet.
    pub(crate) fn new(table: TableRef, at: String, incarnation: u32) -> Self {
        let (file, is_partitioned, ancestors, columns, key, indexes, lacks_indexes, is_kept, holds_more) =
            Default::default();
        Self {
            table,
            at,
            incarnation,
            file,
            is_partitioned,
            ancestors,
            columns,
            key,
            indexes,
            lacks_indexes,
            is_kept,
            holds_more,
            fraction_digits: None,
        }
    }

    /// The columns whose values come from the source.
    pub(crate) fn sent(&self) -> impl Iterator<Item = &ColumnForm> {
        self.columns.iter().filter(|column| column.is_sent())
    }

    pub(crate) fn column(&self, name: &str) -> Option<&ColumnForm> {
        self.columns.iter().find(|column| column.name == name && !column.is_kept)
    }

    pub(crate) fn numbered(&self, number: i32) -> Option<&ColumnForm> {
        self.columns.iter().find(|column| column.number == number)
    }

    /// These databases take no notice of the case of a column's name.
    pub(crate) fn check_case(&self) -> Result<()> {
        let mut seen = BTreeMap::new();
        let Some((one, other)) =
            self.sent().find_map(|own| Some((seen.insert(own.name.to_lowercase(), &own.name)?, &own.name)))
        else {
            return Ok(());
        };
        let cause =
            format!("the destination takes the column names {one} and {other} of {} for the same", self.table.name);
        Err(Fault::blocked(cause, "Give one of them a `rename` in a rule."))
    }

    pub(crate) fn key_columns(&self) -> &[i32] {
        self.key.as_ref().map_or(&[], |key| &key.columns)
    }

    /// Also whether it is the primary key. One that is checked late would refuse the source's rows if it were unique.
    fn index_of(&self, object: &Object) -> Option<(IndexForm, bool)> {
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
            columns.extend((!columns.contains(&number)).then_some(number));
        }
        Some((IndexForm { key: object.key, name: object.name.clone(), at: None, columns, unique }, is_primary))
    }

    /// That of whole rows with these columns.
    pub(crate) fn shape(&self, columns: &[String]) -> Arc<Shape> {
        let column = |name: &String| {
            let (type_id, type_modifier) = self.column(name).map_or((0, -1), |own| (own.type_id, own.type_modifier));
            ShapeColumn { name: name.clone(), type_id, type_modifier, identifies: true }
        };
        let (name, columns) = (self.table.target(), columns.iter().map(column).collect());
        Arc::new(Shape { table: self.table.id, name, full_identity: true, omissions: Default::default(), columns })
    }

    /// Whether changes of this shape are of the table as it has been described.
    pub(crate) fn fits(&self, shape: &Shape) -> bool {
        let is_known = |sent: &ShapeColumn| {
            self.column(&sent.name).is_some_and(|own| {
                sent.type_id >= ShapeColumn::FIRST_LOCAL_TYPE
                    || (own.type_id, own.type_modifier) == (sent.type_id, sent.type_modifier)
            })
        };
        self.table.target() == shape.name
            && shape.columns.iter().all(is_known)
            && self.sent().all(|own| shape.columns.iter().any(|sent| sent.name == own.name))
    }
}

/// One stream's, by their tables' ids.
#[derive(Default)]
pub(crate) struct Forms(BTreeMap<u32, Form>);

impl FromIterator<Form> for Forms {
    fn from_iter<I: IntoIterator<Item = Form>>(forms: I) -> Self {
        Self(forms.into_iter().map(|form| (form.table.id, form)).collect())
    }
}

impl Forms {
    pub(crate) fn get(&self, id: u32) -> Option<&Form> {
        self.0.get(&id)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Form> {
        self.0.values()
    }

    pub(crate) fn named(&self, target: &TableName) -> Option<&Form> {
        self.all().find(|form| !form.is_kept && form.table.target() == *target)
    }

    pub(crate) fn set(&mut self, id: u32, form: Option<Form>) {
        match form {
            Some(form) => self.0.insert(id, form),
            None => self.0.remove(&id),
        };
    }
}
