//! A queue's items as people read them. No I/O.

use millrace_api::log::LoggedChange;
use millrace_model::{
    Change, ColumnSchema, Op, Pattern, Signal, TableName, Value, printable, quote_identifier, schema::SchemaChange,
    shown,
};
use millrace_wire::Item;

#[derive(Clone, Copy)]
pub(crate) struct Style {
    pub sql: bool,
    /// In bytes.
    pub longest_value: usize,
}

fn changed_tables(change: &SchemaChange) -> impl Iterator<Item = &TableName> {
    let described = change.objects.iter().filter_map(|object| Some(&object.table()?.table.name));
    described.chain(change.dropped.iter().filter_map(|dropped| dropped.table.as_ref()))
}

/// Markers, routes and the like are internal to Millrace, and are not shown.
pub(crate) fn is_wanted(item: &Item<'_>, tables: &[Pattern]) -> bool {
    let takes = |name: &TableName| tables.is_empty() || tables.iter().any(|pattern| pattern.matches_name(name));
    match item {
        Item::Change(change) if change.message().is_none() => takes(&change.schema.name),
        Item::Signal(Signal::Schema(change)) => tables.is_empty() || changed_tables(change).any(takes),
        Item::Signal(Signal::Failure(failure)) => takes(&failure.table.name),
        Item::Change(_) | Item::Signal(Signal::Passthrough(_)) => tables.is_empty(),
        Item::Signal(signal) => matches!(signal, Signal::Break(_) | Signal::Gap(..)),
    }
}

/// An entry for anything but a row change. As SQL it is a comment.
pub(crate) fn note(op: &str, text: String, style: Style) -> LoggedChange {
    let text = text[..text.floor_char_boundary(style.longest_value)].to_owned();
    let sql = style.sql.then(|| format!("-- {op}: {}", printable(&text)));
    LoggedChange { op: op.into(), text: Some(text), sql, ..LoggedChange::default() }
}

pub(crate) fn show(item: &Item<'_>, style: Style) -> LoggedChange {
    match item {
        Item::Change(change) => match change.message() {
            Some((prefix, content)) => {
                note("message", [prefix, content].map(String::from_utf8_lossy).join(": "), style)
            }
            None => show_row(change, style),
        },
        Item::Signal(Signal::Schema(change)) => {
            let mut tables: Vec<String> = changed_tables(change).map(ToString::to_string).collect();
            tables.dedup();
            note("schema", format!("{} {}", change.command, tables.join(", ")).trim().into(), style)
        }
        Item::Signal(Signal::Passthrough(passthrough)) => note("passthrough", passthrough.sql.clone(), style),
        Item::Signal(Signal::Failure(failure)) => {
            note("failure", format!("the rule for {}: {}", failure.table.name, failure.cause), style)
        }
        Item::Signal(Signal::Break(why) | Signal::Gap(_, why)) => note("gap", why.clone(), style),
        Item::Signal(_) => LoggedChange::default(),
    }
}

type Cell<'a> = (&'a ColumnSchema, Value<'a>);
type Cells<'a> = Vec<Cell<'a>>;

fn show_row(change: &Change<'_>, style: Style) -> LoggedChange {
    let columns = &change.schema.columns;
    let is_key = |(column, value): &Cell<'_>| column.identifies && *value != Value::Unchanged;
    let key: Cells<'_> = columns.iter().zip(change.identity().values()).filter(is_key).collect();
    let (unchanged, after): (Cells<'_>, Cells<'_>) =
        columns.iter().zip(change.new_values()).partition(|(_, value)| *value == Value::Unchanged);
    let as_map = |cells: &Cells<'_>| {
        cells
            .iter()
            .map(|(column, value)| (column.name.clone(), shown(*value, column.type_id, style.longest_value)))
            .collect()
    };
    LoggedChange {
        op: change.op.name().into(),
        table: Some(change.schema.name.to_string()),
        position: (change.lsn.0 > 0).then(|| change.lsn.to_string()),
        key: (!key.is_empty()).then(|| as_map(&key)),
        after: change.new.map(|_| as_map(&after)),
        unchanged: unchanged.iter().map(|(column, _)| column.name.clone()).collect(),
        sql: style.sql.then(|| statement(change, &key, &after, style)),
        ..LoggedChange::default()
    }
}

/// Writes control characters as Unicode escapes, so that a statement is one line and cannot control a terminal.
fn escaped(quoted: String) -> String {
    if !quoted.contains(char::is_control) {
        return quoted;
    }
    let escape = |c: char| if c.is_control() || c == '\\' { format!("\\{:04X}", c as u32) } else { c.into() };
    format!("U&{}", quoted.chars().map(escape).collect::<String>())
}

fn identifier(name: &str) -> String {
    escaped(quote_identifier(name))
}

fn literal((column, value): &Cell<'_>, style: Style) -> String {
    match shown(*value, column.type_id, style.longest_value) {
        serde_json::Value::String(text) => escaped(millrace_model::quote_literal(&text)),
        plain => plain.to_string().to_uppercase(),
    }
}

fn comparison(cell @ (column, value): &Cell<'_>, style: Style) -> String {
    /// json, xml, point and polygon, and their arrays.
    const WITHOUT_EQUALITY: [u32; 8] = [114, 142, 600, 604, 199, 143, 1017, 1027];
    let cast = if WITHOUT_EQUALITY.contains(&column.type_id) { "::text" } else { "" };
    format!(
        "{}{cast} {} {}",
        identifier(&column.name),
        if *value == Value::Null { "IS" } else { "=" },
        literal(cell, style)
    )
}

fn statement(change: &Change<'_>, key: &[Cell<'_>], after: &[Cell<'_>], style: Style) -> String {
    let join = |cells: &[Cell<'_>], glue: &str, each: &dyn Fn(&Cell<'_>) -> String| {
        cells.iter().map(each).collect::<Vec<_>>().join(glue)
    };
    let table = format!("{}.{}", identifier(&change.schema.name.schema), identifier(&change.schema.name.name));
    let matching = join(key, " AND ", &|cell| comparison(cell, style));
    let condition = match change.schema.full_identity {
        // The change affects only one of several equal rows.
        true => format!("ctid = (SELECT ctid FROM {table} WHERE {matching} LIMIT 1)"),
        false => matching,
    };
    let statement = match change.op {
        Op::Insert if after.is_empty() => format!("INSERT INTO {table} DEFAULT VALUES;"),
        Op::Insert => {
            let names = join(after, ", ", &|(column, _)| identifier(&column.name));
            let values = join(after, ", ", &|cell| literal(cell, style));
            format!("INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE VALUES ({values});")
        }
        Op::Update => {
            // An identity column may not be set, not even to itself.
            let changed: Vec<Cell<'_>> = after.iter().filter(|cell| !key.contains(cell)).copied().collect();
            match join(&changed, ", ", &|cell| format!("{} = {}", identifier(&cell.0.name), literal(cell, style))) {
                none if none.is_empty() => format!("-- an update has changed nothing in {table} WHERE {condition}"),
                settings => format!("UPDATE {table} SET {settings} WHERE {condition};"),
            }
        }
        Op::Delete => format!("DELETE FROM {table} WHERE {condition};"),
        Op::Truncate => format!("TRUNCATE ONLY {table};"),
    };
    let is_cut =
        key.iter().chain(after).any(|(_, value)| value.text().is_some_and(|text| text.len() > style.longest_value));
    if is_cut { format!("-- long values are cut: {statement}") } else { statement }
}
