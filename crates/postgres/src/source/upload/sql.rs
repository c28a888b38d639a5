//! The statements by which a site's changes are made at the source. No I/O.

use std::collections::BTreeMap;

use millrace_model::{
    TableRef,
    definitions::Upload,
    money, quote_identifier,
    site::{Image, SiteChange},
};
use millrace_rules::{
    Outline, OutlineColumn,
    slice::{Plans, filter_condition, slice_condition},
};

use crate::sql::{list, literal};

/// A table that a site may change.
pub struct Writable {
    pub outline: Outline,
    /// Holds for the rows of its slice.
    slice: String,
    /// By number.
    pub(super) catalog: BTreeMap<i32, Catalogued>,
    pub(super) is_forbidden: bool,
}

/// A column as the source's catalog has it.
pub(super) struct Catalogued {
    pub kind: String,
    /// And takes no nulls, so a null stands for the default.
    pub has_default: bool,
    /// `GENERATED ALWAYS AS IDENTITY`. Only a key's numbers have a range at the site.
    pub is_always_numbered: bool,
    /// Set for `money` that has not the usual ones.
    pub money_digits: Option<u8>,
}

fn value(text: Option<&Option<String>>) -> String {
    text.and_then(Option::as_deref).map_or("NULL".into(), literal)
}

fn name(column: &OutlineColumn) -> String {
    quote_identifier(column.source.as_ref().map_or(&column.name, |own| &own.name))
}

impl Writable {
    pub fn all(tables: &[TableRef], upload: &Upload, subscribers: &[String]) -> BTreeMap<u32, Self> {
        let plans = Plans::new(tables);
        let writable = |table: &TableRef| {
            let filter = table.rule()?.filter.as_ref().map(|text| filter_condition(table, text));
            let tests = slice_condition(&plans, table.id, subscribers).ok()?.into_iter().chain(filter);
            let slice = format!("({}) IS TRUE", list(tests.chain(["true".into()]), " AND "));
            Some((
                table.id,
                Self { outline: Outline::of(table)?, slice, catalog: BTreeMap::new(), is_forbidden: false },
            ))
        };
        tables.iter().filter(|table| upload.takes(table)).filter_map(writable).collect()
    }

    pub(super) fn table(&self) -> String {
        self.outline.table.name.sql()
    }

    fn has_key(&self, image: &Image) -> String {
        list(self.outline.key().map(|own| format!("{} = {}", name(own), value(image.get(&own.number)))), " AND ")
    }

    /// The source's columns that have other values in `new`.
    fn changed<'a>(&'a self, old: Option<&'a Image>, new: &'a Image) -> impl Iterator<Item = &'a OutlineColumn> {
        let differs = move |own: &&OutlineColumn| {
            new.get(&own.number).is_some_and(|new| old.is_none_or(|old| old.get(&own.number) != Some(new)))
        };
        self.outline.columns.iter().filter(|own| own.source.is_some()).filter(differs)
    }

    /// A SQLite site has amounts where the source has pinned text.
    pub(super) fn pin_money(&self, change: &SiteChange) -> SiteChange {
        let mut change = change.clone();
        for (number, value) in [&mut change.old, &mut change.new].into_iter().flatten().flatten() {
            if let Some((digits, text)) = self.catalog.get(number).and_then(|own| own.money_digits).zip(value.as_mut())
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
            |own: &&OutlineColumn| old.is_some() || new.as_ref().is_some_and(|new| new[&own.number].is_some());
        let mut masked =
            new.iter().flat_map(|new| self.changed(old.as_ref(), new)).filter(|own| own.is_masked).filter(is_given);
        let has_nul =
            [old, new].into_iter().flatten().flat_map(|image| image.values().flatten()).any(|text| text.contains('\0'));
        let is_no_amount = |own: &&OutlineColumn| {
            let text = new.as_ref().and_then(|new| new.get(&own.number)?.as_ref());
            let is_money = self.catalog.get(&own.number).is_some_and(|own| own.money_digits.is_some());
            is_money && text.is_some_and(|text| !text.contains(['$', '{']))
        };
        let unfit = self.outline.columns.iter().find(is_no_amount);
        masked
            .next()
            .map(|own| format!("the column {} is masked", own.name))
            .or(unfit.map(|own| format!("the column {} takes an amount with its currency's digits", own.name)))
            .or(has_nul.then(|| "a value has a NUL".into()))
    }

    /// Whether the row with this key is in the slice, and whether what the site changes is still as it had it.
    pub(super) fn look(&self, key: &Image, change: Option<(&Image, &Image)>) -> String {
        let compared = change.into_iter().flat_map(|(old, new)| {
            self.changed(Some(old), new).filter_map(move |own| {
                let kind = &self.catalog.get(&own.number)?.kind;
                let is = |image: &Image| {
                    format!("{}::text IS NOT DISTINCT FROM {}::{kind}::text", name(own), value(image.get(&own.number)))
                };
                old.contains_key(&own.number).then(|| format!("({} OR {})", is(old), is(new)))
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
            let takes_default = |own: &&OutlineColumn| {
                self.catalog.get(&own.number).is_some_and(|it| {
                    it.has_default && new[&own.number].is_none() || it.is_always_numbered && !own.is_key
                })
            };
            let given: Vec<_> = self.changed(None, new).filter(|own| !own.is_masked && !takes_default(own)).collect();
            let (names, values) =
                (given.iter().map(|own| name(own)), given.iter().map(|own| value(new.get(&own.number))));
            return Some(format!(
                "INSERT INTO {table} ({}) OVERRIDING SYSTEM VALUE VALUES ({})",
                list(names, ", "),
                list(values, ", ")
            ));
        };
        let is_set =
            |own: &&OutlineColumn| !(own.is_masked || own.is_key && found.get(&own.number) == new.get(&own.number));
        let set = list(
            self.changed(old, new).filter(is_set).map(|own| format!("{} = {}", name(own), value(new.get(&own.number)))),
            ", ",
        );
        (!set.is_empty()).then(|| format!("UPDATE ONLY {table} SET {set} WHERE {}", self.has_key(found)))
    }

    /// Whether the written row is in the slice, and its key.
    pub(super) fn returning(&self) -> String {
        format!(" RETURNING {}, {}", self.slice, list(self.outline.key().map(name), ", "))
    }

    pub(super) fn greatest_key(&self, first: i64, last: i64) -> Option<String> {
        let key = name(self.outline.single_key()?);
        Some(format!("SELECT max({key}) FROM {} WHERE {key} BETWEEN {first} AND {last}", self.table()))
    }
}
