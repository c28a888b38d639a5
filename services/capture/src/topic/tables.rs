//! The tables of a topic, as its messages have declared or shown them. No I/O.
//!
//! Only names, built-in types and values come from the topic, so whoever writes to it cannot run SQL.

use std::collections::{BTreeMap, BTreeSet};

use millrace_format::{
    Type,
    transaction::{Entry, TableEntry, checked, guess_type},
};
use millrace_model::{
    TableName, TableRef, Target, money,
    schema::{Column, Detail, Dropped, Key, Kind, Meaning, Object, SchemaChange, SchemaRef, Table, number_for},
};
use serde::{Deserialize, Serialize};

/// PostgreSQL's own limit.
const MOST_COLUMNS: usize = 1600;
const MOST_TABLES: usize = 20_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownColumn {
    number: i32,
    /// The writer's number for it, by which a rename is followed.
    their_number: Option<i32>,
    pub name: String,
    pub kind: Type,
    fill: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Known {
    pub table: TableRef,
    their_id: Option<u32>,
    /// In the order of their numbers.
    pub columns: Vec<KnownColumn>,
    pub key: Vec<String>,
    last_number: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tables {
    known: BTreeMap<u32, Known>,
    last_id: u32,
}

pub(crate) fn table_name(text: Option<&str>) -> Result<TableName, String> {
    let text = text.ok_or("a change names no table")?;
    let name = Target::try_from(text.to_owned()).map(|target| target.of(&TableName::new("", "")));
    let is_users = |name: &TableName| {
        !name.name.is_empty() && !name.schema.starts_with("pg_") && name.schema != "information_schema"
    };
    let shown: String = text.chars().take(150).collect();
    name.ok()
        .filter(is_users)
        .ok_or(format!("{shown:?} is not a user table's name such as public.orders or public.\"Order Lines\""))
}

impl Known {
    fn add(&mut self, name: &str, kind: Type, their_number: Option<i32>) -> &mut KnownColumn {
        self.last_number += 1;
        self.columns.push_mut(KnownColumn {
            number: self.last_number,
            their_number,
            name: name.into(),
            kind,
            fill: None,
        })
    }

    fn check(&self) -> Result<(), String> {
        let (table, mut names) = (&self.table.name, BTreeSet::new());
        let is_name = |name: &str| (1..=63).contains(&name.len()) && !name.contains('\0');
        if self.columns.len() > MOST_COLUMNS
            || !self.columns.iter().all(|column| is_name(&column.name) && names.insert(&column.name))
        {
            return Err(format!(
                "{table} needs at most {MOST_COLUMNS} columns, each with its own name of 1 to 63 bytes"
            ));
        }
        let has_key = self.key.iter().all(|name| names.remove(name));
        has_key.then_some(()).ok_or(format!("the key of {table} must name its columns once each"))
    }

    fn key_object(&self) -> Option<Object> {
        let numbers: Vec<_> = self
            .key
            .iter()
            .filter_map(|name| self.columns.iter().find(|it| it.name == *name))
            .map(|it| it.number)
            .collect();
        (!numbers.is_empty()).then(|| {
            Object::primary_key(&self.table, number_for(&format!("{} {numbers:?}", self.table.id)), self.key.clone())
        })
    }

    /// As a source's catalog would describe it.
    pub fn objects(&self) -> Vec<Object> {
        let (whole, (schema, schema_object)) =
            (Key::relation(self.table.id), SchemaRef::made_up(&self.table.name.schema));
        let table = Table {
            table: self.table.clone(),
            partition_by: None,
            unlogged: false,
            file: 0,
            depth: 0,
            fraction_digits: None,
        };
        let mut object = Object::new(whole, Kind::Table, None, &self.table.name.name);
        (object.needs, object.schema, object.detail) = (vec![schema.key()], Some(schema), Some(Detail::Table(table)));
        let column = |KnownColumn { number, name, kind, fill, .. }: &KnownColumn| {
            let (own, in_key) = (Column::of_type((kind.id(), &kind.sql())), self.key.contains(name));
            let (meaning, not_null) =
                (Meaning { in_key, toastable: true, ..own.meaning }, in_key.then(|| "NOT NULL".into()));
            let column = Column {
                type_modifier: kind.base.modifier,
                missing: fill.clone(),
                base: kind.base.clone(),
                meaning,
                not_null,
                ..own
            };
            Object {
                detail: Some(Detail::Column(column)),
                ..Object::new(Key(whole.0, whole.1, *number), Kind::Column, Some(whole), name)
            }
        };
        [schema_object, object].into_iter().chain(self.columns.iter().map(column)).chain(self.key_object()).collect()
    }

    /// What makes it of `before`. A new table that `is_empty` needs no load.
    pub fn change_from(&self, before: Option<&Known>, is_empty: bool) -> SchemaChange {
        let (id, objects) = (self.table.id, self.objects());
        let gone = before
            .into_iter()
            .flat_map(Known::objects)
            .filter(|old| old.whole.is_some() && objects.iter().all(|new| new.key != old.key));
        let dropped = gone.map(|old| Dropped { table: Some(self.table.name.clone()), ..dropped(old.key) }).collect();
        let [joined, empty] =
            [before.is_none(), before.is_none() && is_empty].map(|holds| holds.then_some(id).into_iter().collect());
        let command = if before.is_none() { "CREATE TABLE" } else { "ALTER TABLE" }.into();
        SchemaChange { command, objects, dropped, published: vec![id], joined, empty, ..SchemaChange::default() }
    }

    pub fn drop_change(&self) -> SchemaChange {
        let dropped = vec![Dropped { table: Some(self.table.name.clone()), ..dropped(Key::relation(self.table.id)) }];
        SchemaChange { command: "DROP TABLE".into(), dropped, ..SchemaChange::default() }
    }
}

fn dropped(key: Key) -> Dropped {
    Dropped { key, original: true, index: None, table: None, signature: None }
}

impl Tables {
    pub fn all(&self) -> impl Iterator<Item = &Known> {
        self.known.values()
    }

    pub fn get(&self, id: u32) -> Option<&Known> {
        self.known.get(&id)
    }

    pub fn named(&self, name: &TableName) -> Option<&Known> {
        self.all().find(|known| known.table.name == *name)
    }

    pub fn put(&mut self, known: Known) {
        self.last_id = self.last_id.max(known.table.id);
        self.known.insert(known.table.id, known);
    }

    pub fn remove(&mut self, id: u32) {
        self.known.remove(&id);
    }

    /// The ids of another writer mean other things.
    pub fn forget_their_ids(&mut self) {
        self.known.values_mut().for_each(|known| known.their_id = None);
    }

    fn fresh(&self, name: TableName) -> Result<Known, String> {
        let known = Known {
            table: TableRef::named(self.last_id + 1, name),
            their_id: None,
            columns: Vec::new(),
            key: Vec::new(),
            last_number: 0,
        };
        (self.known.len() < MOST_TABLES).then_some(known).ok_or(format!("a topic has at most {MOST_TABLES} tables"))
    }

    /// The table as a message declares it.
    pub fn declared(
        &self,
        name: TableName,
        former_name: Option<TableName>,
        entry: &TableEntry<'_>,
    ) -> Result<Known, String> {
        let by_id = self.all().find(|known| known.their_id.is_some() && known.their_id == entry.id);
        let earlier = by_id.or_else(|| self.named(former_name.as_ref().unwrap_or(&name))).cloned();
        let mut known = earlier.map_or_else(|| self.fresh(name.clone()), Ok)?;
        let mut before = std::mem::take(&mut known.columns);
        (known.table.name, known.their_id, known.key) = (name, entry.id, entry.key.to_vec());
        for column in entry.columns.iter().take(MOST_COLUMNS + 1) {
            let unknown = || {
                format!(
                    "the column {:?} needs a built-in type of PostgreSQL's, such as text or numeric(10,2)",
                    column.name.chars().take(63).collect::<String>()
                )
            };
            let mut kind = Type::parse(&column.kind).ok_or_else(unknown)?;
            if kind.base.id == money::TYPE_ID {
                kind.base.fraction_digits = column.fraction_digits.filter(|digits| *digits != money::USUAL_DIGITS);
            }
            let fill = column.fill.clone().map(|fill| checked(&kind, fill)).transpose();
            let fill =
                fill.map_err(|expected| format!("the fill of the column {:.63} must be {expected}", column.name))?;
            let is_it = |old: &KnownColumn| match old.their_number.zip(column.number).filter(|_| by_id.is_some()) {
                Some((was, now)) => was == now,
                None => old.name == column.name,
            };
            match before.iter().position(is_it).map(|index| before.swap_remove(index)) {
                Some(old) => known.columns.push(KnownColumn {
                    their_number: column.number,
                    name: column.name.clone(),
                    kind,
                    ..old
                }),
                None => known.add(&column.name, kind, column.number).fill = fill,
            }
        }
        known.columns.sort_by_key(|column| column.number);
        known.check().map(|()| known)
    }

    /// The table with whatever this change shows of it that is not known, if anything.
    pub fn shown(&self, name: &TableName, known: Option<&Known>, entry: &Entry<'_>) -> Result<Option<Known>, String> {
        let values = || {
            [&entry.after, &entry.before, &entry.key]
                .into_iter()
                .flatten()
                .flat_map(|fields| fields.0.iter().enumerate())
        };
        let has = |known: &Known, index: usize, name: &str| {
            known.columns.get(index).into_iter().chain(&known.columns).any(|column| column.name == name)
        };
        // Inserts need name no key, so the first update or delete may be the first to.
        let shows_key = |known: &Known| {
            known.key.is_empty()
                && entry.before.is_none()
                && entry.key.as_ref().is_some_and(|key| (1..known.columns.len()).contains(&key.0.len()))
        };
        if known.is_some_and(|known| !shows_key(known) && values().all(|(index, (name, _))| has(known, index, name))) {
            return Ok(None);
        }
        let mut grown = known.cloned().map_or_else(|| self.fresh(name.clone()), Ok)?;
        if grown.columns.is_empty() || shows_key(&grown) {
            grown.key = entry.key.iter().flat_map(|key| &key.0).map(|(name, _)| name.clone()).collect();
        }
        for (index, (name, value)) in values().take(3 * MOST_COLUMNS + 1) {
            if !has(&grown, index, name) {
                let kind = guess_type(value, grown.key.contains(name));
                grown.add(name, kind.unwrap_or_else(|| Type::of_id(25, millrace_model::ShapeColumn::GUESSED)), None);
            }
        }
        grown.check().map(|()| Some(grown))
    }
}
