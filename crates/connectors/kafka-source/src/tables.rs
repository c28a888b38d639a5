//! The tables of a topic, as its messages have declared or shown them. No I/O.
//!
//! Only names, built-in types and values come from the topic, so whoever writes to it cannot run SQL.

use std::collections::{BTreeMap, BTreeSet};

use millrace_formats::transaction::{Entry, TableHeader, guess_type};
use millrace_model::{
    TableName, TableRef, Target,
    schema::{ColumnDefinition, SchemaChange, TableSchema},
};
use millrace_types::{
    ColumnType, oid,
    value::{canonical::checked, money},
};
use serde::{Deserialize, Serialize};

/// PostgreSQL's own limit.
const MOST_COLUMNS: usize = 1600;
const MOST_TABLES: usize = 20_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KnownColumn {
    number: i32,
    /// The writer's number for the column, by which a rename is followed.
    their_number: Option<i32>,
    pub name: String,
    pub kind: ColumnType,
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
    let is_user_table = |name: &TableName| {
        !name.name.is_empty() && !name.schema.starts_with("pg_") && name.schema != "information_schema"
    };
    let shown: String = text.chars().take(150).collect();
    name.ok()
        .filter(is_user_table)
        .ok_or(format!("{shown:?} is not a user table's name such as public.orders or public.\"Order Lines\""))
}

impl Known {
    pub(crate) fn schema(&self) -> TableSchema {
        let column = |known: &KnownColumn| ColumnDefinition {
            fill: known.fill.clone(),
            ..ColumnDefinition::new(known.number, &known.name, known.kind.clone())
        };
        TableSchema::new(self.table.clone(), self.columns.iter().map(column).collect(), self.key.clone())
    }

    /// The schema change that turns `before` into this table. A new table that `is_empty` needs no load.
    pub(crate) fn change_from(&self, before: Option<&Known>, is_empty: bool) -> SchemaChange {
        match before {
            Some(before) => self.schema().change_from(&before.schema()),
            None => self.schema().creation(is_empty),
        }
    }

    fn add(&mut self, name: &str, kind: ColumnType, their_number: Option<i32>) -> &mut KnownColumn {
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
        let table = &self.table.name;
        let mut names = BTreeSet::new();
        let is_name = |name: &str| (1..=63).contains(&name.len()) && !name.contains('\0');
        if self.columns.len() > MOST_COLUMNS
            || !self.columns.iter().all(|column| is_name(&column.name) && names.insert(&column.name))
        {
            return Err(format!(
                "{table} needs at most {MOST_COLUMNS} columns, each with its own name of 1 to 63 bytes"
            ));
        }
        let has_key = self.key.iter().all(|name| names.remove(name));
        if !has_key {
            return Err(format!("the key of {table} must name its columns once each"));
        }
        Ok(())
    }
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
        for known in self.known.values_mut() {
            known.their_id = None;
        }
    }

    fn fresh(&self, name: TableName) -> Result<Known, String> {
        let known = Known {
            table: TableRef::named(self.last_id + 1, name),
            their_id: None,
            columns: Vec::new(),
            key: Vec::new(),
            last_number: 0,
        };
        if self.known.len() >= MOST_TABLES {
            return Err(format!("a topic has at most {MOST_TABLES} tables"));
        }
        Ok(known)
    }

    /// The table as a message declares it.
    pub fn declared(
        &self,
        name: TableName,
        former_name: Option<TableName>,
        entry: &TableHeader<'_>,
    ) -> Result<Known, String> {
        let by_id = self.all().find(|known| known.their_id.is_some() && known.their_id == entry.id);
        let earlier = by_id.or_else(|| self.named(former_name.as_ref().unwrap_or(&name))).cloned();
        let mut known = earlier.map_or_else(|| self.fresh(name.clone()), Ok)?;
        let mut before = std::mem::take(&mut known.columns);
        known.table.name = name;
        known.their_id = entry.id;
        known.key = entry.key.to_vec();
        for column in entry.columns.iter().take(MOST_COLUMNS + 1) {
            let unknown = || {
                format!(
                    "the column {:?} needs a built-in type of PostgreSQL's, such as text or numeric(10,2)",
                    column.name.chars().take(63).collect::<String>()
                )
            };
            let mut kind = ColumnType::parse(&column.kind).ok_or_else(unknown)?;
            if kind.base.id == oid::MONEY {
                kind.base.fraction_digits = column.fraction_digits.filter(|digits| *digits != money::USUAL_DIGITS);
            }
            let fill = column.fill.clone().map(|fill| checked(&kind, fill)).transpose();
            let fill =
                fill.map_err(|expected| format!("the fill of the column {:.63} must be {expected}", column.name))?;
            let is_same_column =
                |old: &KnownColumn| match old.their_number.zip(column.number).filter(|_| by_id.is_some()) {
                    Some((was, now)) => was == now,
                    None => old.name == column.name,
                };
            match before.iter().position(is_same_column).map(|index| before.swap_remove(index)) {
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
                grown.add(
                    name,
                    kind.unwrap_or_else(|| ColumnType::of_id(oid::TEXT, millrace_model::ColumnSchema::GUESSED)),
                    None,
                );
            }
        }
        grown.check().map(|()| Some(grown))
    }
}
