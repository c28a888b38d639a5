//! The rows that a request asks for, filtered by the columns that consumers get. No I/O.

use std::collections::BTreeSet;

use millrace_formats::transaction::{from_json, to_json};
use millrace_model::{
    Value,
    request::{Keys, Request},
    schema::{ColumnTraits, TableSchema},
};
use millrace_rules::Expression;
use millrace_types::ColumnType;
use serde_json::Value as Json;

pub(crate) struct Choice {
    filter: Option<Expression>,
    /// The index in a row, and the type, of each key column.
    key: Vec<(usize, ColumnType)>,
    /// The keys that are wanted, each value as a message has it.
    wanted: Option<BTreeSet<Vec<Vec<u8>>>>,
    /// Those keys for the source, if it can look them up.
    pub keys: Option<Keys>,
}

fn shown(kind: &ColumnType, text: &[u8]) -> Vec<u8> {
    let mut json = Vec::new();
    to_json(kind, text, &mut json);
    json
}

/// The values of a request's key, as text.
fn read_key(table_schema: &TableSchema, kinds: &[(usize, ColumnType)], key: &Json) -> Result<Vec<String>, String> {
    let wrong =
        || format!("a key of {} is an object with just the columns {:?}", table_schema.table.name, table_schema.key);
    let values: Vec<&Json> = match key.as_object() {
        Some(named) => table_schema
            .key
            .iter()
            .map(|name| named.get(name).filter(|_| named.len() == table_schema.key.len()))
            .collect::<Option<_>>()
            .ok_or_else(wrong)?,
        None if table_schema.key.len() == 1 => vec![key],
        None => return Err(wrong()),
    };
    let read = |((value, (_, kind)), name): ((&Json, &(usize, ColumnType)), &String)| {
        let unfit = |expected: &str| format!("the key's column {name} takes {expected}");
        let raw = serde_json::value::to_raw_value(value).map_err(|_| wrong())?;
        // A number beyond its column's range is no mistake: no row has it.
        let widest =
            (kind.base.data_type().is_integer() && !kind.base.is_array).then(|| ColumnType::parse("bigint")).flatten();
        from_json(widest.as_ref().unwrap_or(kind), &raw).map_err(unfit)?.ok_or_else(|| unfit("no null"))
    };
    values.into_iter().zip(kinds).zip(&table_schema.key).map(read).collect()
}

impl Choice {
    /// `columns` are those of the rows that will be filtered.
    pub(crate) fn new(table_schema: &TableSchema, columns: &[String], request: &Request) -> Result<Self, String> {
        let find = |name: &str| {
            let found = columns
                .iter()
                .position(|column| column == name)
                .zip(table_schema.columns.iter().find(|column| column.name == name));
            found.ok_or_else(|| format!("{} is sent with no column {name:?}", table_schema.table.name))
        };
        let mut resolve = |name: &str| {
            let (index, column) = find(name)?;
            let (base_type, class) = if column.kind.labels.is_some() && !column.kind.base.is_array {
                (column.kind.base.id, 'e')
            } else {
                (column.kind.id(), 'b')
            };
            Ok((index, ColumnTraits { base_type, class, order: column.order, ..ColumnTraits::default() }))
        };
        let filter = request.filter.as_ref().map(|text| Expression::compile(text, true, &mut resolve)).transpose();
        let mut choice =
            Self { filter: filter.map_err(|why| format!("where: {why}"))?, key: Vec::new(), wanted: None, keys: None };
        let Some(keys) = &request.keys else { return Ok(choice) };
        if table_schema.key.is_empty() {
            return Err(format!("{} has no key; ask with a condition instead", table_schema.table.name));
        }
        choice.key = table_schema
            .key
            .iter()
            .map(|name| find(name).map(|(index, column)| (index, column.kind.clone())))
            .collect::<Result<_, _>>()?;
        let rows = keys.iter().map(|key| read_key(table_schema, &choice.key, key)).collect::<Result<Vec<_>, _>>()?;
        let as_shown = |row: &Vec<String>| {
            row.iter().zip(&choice.key).map(|(text, (_, kind))| shown(kind, text.as_bytes())).collect()
        };
        choice.wanted = Some(rows.iter().map(as_shown).collect());
        let is_source_key = table_schema.table.binding.as_ref().is_none_or(|binding| {
            let rule = &binding.rule;
            let is_untransformed = |name: &String| {
                !rule.rename.values().chain(&rule.mask).chain(rule.computed.keys()).any(|other| other == name)
            };
            binding.origin.is_none()
                && binding.columns.iter().all(|column| column.known_as.is_none())
                && table_schema.key.iter().all(is_untransformed)
        });
        // The source cannot refuse a value of these types.
        let is_plain = |(_, kind): &(usize, ColumnType)| {
            !kind.base.is_array
                && (kind.base.data_type().is_integer() || ["text", "varchar", "uuid"].contains(&&*kind.base.name))
        };
        let types = choice
            .key
            .iter()
            .map(|(_, kind)| if kind.base.data_type().is_integer() { "int8".into() } else { kind.base.name.clone() });
        choice.keys = (is_source_key && choice.key.iter().all(is_plain))
            .then(|| Keys { columns: table_schema.key.iter().cloned().zip(types).collect(), rows });
        Ok(choice)
    }

    pub(crate) fn takes(&self, row: &[Value<'_>]) -> Result<bool, &'static str> {
        let key = || {
            self.key.iter().map(|(index, kind)| shown(kind, row[*index].text().unwrap_or_default())).collect::<Vec<_>>()
        };
        Ok(self.wanted.as_ref().is_none_or(|wanted| wanted.contains(&key()))
            && self.filter.as_ref().map_or(Ok(true), |filter| filter.holds(row))?)
    }
}
