//! The statements by which a site's changes are made at the source. No I/O.

use std::collections::BTreeMap;

use millrace_config::Upload;
use millrace_model::{TableRef, quote_identifier};
use millrace_postgres_client::sql::{list, literal};
use millrace_rules::slice::{Plans, filter_condition, slice_condition};
use millrace_types::value::money;

use crate::{
    change::{Image, SiteChange},
    table::{SiteColumn, SiteTable},
};

/// A table that a site may change.
pub(crate) struct Writable {
    pub site_table: SiteTable,
    /// The SQL condition that holds for the rows of the site's slice.
    slice: String,
    /// The source's columns, by number.
    pub(super) catalog: BTreeMap<i32, Catalogued>,
    pub(super) is_forbidden: bool,
}

/// A column as the source's catalog has it.
pub(super) struct Catalogued {
    pub kind: String,
    /// The column has a default and is `NOT NULL`, so a null stands for the default.
    pub has_default: bool,
    /// `GENERATED ALWAYS AS IDENTITY`. Only a key's numbers have a range at the site.
    pub is_always_numbered: bool,
    /// The fractional digits of a `money` column, if they are not the usual two.
    pub money_digits: Option<u8>,
}

fn value(text: Option<&Option<String>>) -> String {
    text.and_then(Option::as_deref).map_or("NULL".into(), literal)
}

fn name(column: &SiteColumn) -> String {
    quote_identifier(column.source.as_ref().map_or(&column.name, |source| &source.name))
}

impl Writable {
    pub(crate) fn all(tables: &[TableRef], upload: &Upload, subscribers: &[String]) -> BTreeMap<u32, Self> {
        let plans = Plans::new(tables);
        let writable = |table: &TableRef| {
            let filter = table.rule()?.filter.as_ref().map(|text| filter_condition(table, text));
            let tests = slice_condition(&plans, table.id, subscribers).ok()?.into_iter().chain(filter);
            let slice = format!("({}) IS TRUE", list(tests.chain(["true".into()]), " AND "));
            Some((
                table.id,
                Self { site_table: SiteTable::of(table)?, slice, catalog: BTreeMap::new(), is_forbidden: false },
            ))
        };
        tables.iter().filter(|table| upload.takes(table)).filter_map(writable).collect()
    }

    pub(super) fn table(&self) -> String {
        self.site_table.table.name.sql()
    }

    fn has_key(&self, image: &Image) -> String {
        list(
            self.site_table.key().map(|column| format!("{} = {}", name(column), value(image.get(&column.number)))),
            " AND ",
        )
    }

    /// The source's columns that have other values in `new`.
    fn changed<'a>(&'a self, old: Option<&'a Image>, new: &'a Image) -> impl Iterator<Item = &'a SiteColumn> {
        let differs = move |column: &&SiteColumn| {
            new.get(&column.number).is_some_and(|new| old.is_none_or(|old| old.get(&column.number) != Some(new)))
        };
        self.site_table.columns.iter().filter(|column| column.source.is_some()).filter(differs)
    }

    /// A SQLite site has amounts where the source has pinned text.
    pub(super) fn pin_money(&self, change: &SiteChange) -> SiteChange {
        let mut change = change.clone();
        for (number, value) in [&mut change.old, &mut change.new].into_iter().flatten().flatten() {
            if let Some((digits, text)) =
                self.catalog.get(number).and_then(|catalogued| catalogued.money_digits).zip(value.as_mut())
                && !text.contains('$')
            {
                *text = money::pinned_all(text, digits);
            }
        }
        change
    }

    /// Why no rule lets the change through.
    pub(super) fn flaw(&self, SiteChange { old, new, .. }: &SiteChange) -> Option<String> {
        let is_given =
            |column: &&SiteColumn| old.is_some() || new.as_ref().is_some_and(|new| new[&column.number].is_some());
        let mut masked = new
            .iter()
            .flat_map(|new| self.changed(old.as_ref(), new))
            .filter(|column| column.is_masked)
            .filter(is_given);
        let has_nul =
            [old, new].into_iter().flatten().flat_map(|image| image.values().flatten()).any(|text| text.contains('\0'));
        let is_no_amount = |column: &&SiteColumn| {
            let text = new.as_ref().and_then(|new| new.get(&column.number)?.as_ref());
            let is_money = self.catalog.get(&column.number).is_some_and(|catalogued| catalogued.money_digits.is_some());
            is_money && text.is_some_and(|text| !text.contains(['$', '{']))
        };
        let unfit = self.site_table.columns.iter().find(is_no_amount);
        masked
            .next()
            .map(|column| format!("the column {} is masked", column.name))
            .or(unfit.map(|column| format!("the column {} takes an amount with its currency's digits", column.name)))
            .or(has_nul.then(|| "a value has a NUL".into()))
    }

    /// A query for whether the row with this key is in the slice, and whether the columns that the site changes are
    /// still as the site had them.
    pub(super) fn look(&self, key: &Image, change: Option<(&Image, &Image)>) -> String {
        let compared = change.into_iter().flat_map(|(old, new)| {
            self.changed(Some(old), new).filter_map(move |column| {
                let kind = &self.catalog.get(&column.number)?.kind;
                let is = |image: &Image| {
                    format!(
                        "{}::text IS NOT DISTINCT FROM {}::{kind}::text",
                        name(column),
                        value(image.get(&column.number))
                    )
                };
                old.contains_key(&column.number).then(|| format!("({} OR {})", is(old), is(new)))
            })
        });
        let same = list(compared.chain(["true".into()]), " AND ");
        format!("SELECT {}, {same} FROM ONLY {} WHERE {}", self.slice, self.table(), self.has_key(key))
    }

    /// Makes the row with the key of `found` into `new`. Only the columns in which that differs from `old` are set.
    pub(super) fn write(&self, found: Option<&Image>, old: Option<&Image>, new: Option<&Image>) -> Option<String> {
        let table = self.table();
        let Some(new) = new else { return Some(format!("DELETE FROM ONLY {table} WHERE {}", self.has_key(found?))) };
        let Some(found) = found else {
            let takes_default = |column: &&SiteColumn| {
                self.catalog.get(&column.number).is_some_and(|catalogued| {
                    catalogued.has_default && new[&column.number].is_none()
                        || catalogued.is_always_numbered && !column.is_key
                })
            };
            let given: Vec<_> =
                self.changed(None, new).filter(|column| !column.is_masked && !takes_default(column)).collect();
            let names = given.iter().map(|column| name(column));
            let values = given.iter().map(|column| value(new.get(&column.number)));
            return Some(format!(
                "INSERT INTO {table} ({}) OVERRIDING SYSTEM VALUE VALUES ({})",
                list(names, ", "),
                list(values, ", ")
            ));
        };
        let is_set = |column: &&SiteColumn| {
            !(column.is_masked || column.is_key && found.get(&column.number) == new.get(&column.number))
        };
        let set = list(
            self.changed(old, new)
                .filter(is_set)
                .map(|column| format!("{} = {}", name(column), value(new.get(&column.number)))),
            ", ",
        );
        (!set.is_empty()).then(|| format!("UPDATE ONLY {table} SET {set} WHERE {}", self.has_key(found)))
    }

    /// A `RETURNING` clause for whether the written row is in the slice, and its key.
    pub(super) fn returning(&self) -> String {
        format!(" RETURNING {}, {}", self.slice, list(self.site_table.key().map(name), ", "))
    }

    pub(super) fn greatest_key(&self, first: i64, last: i64) -> Option<String> {
        let key = name(self.site_table.single_key()?);
        Some(format!("SELECT max({key}) FROM {} WHERE {key} BETWEEN {first} AND {last}", self.table()))
    }
}
