//! The syntax of the format `transaction`.

use std::borrow::Cow;

use millrace_model::{Change, Value};
use millrace_types::value::json::{separate, string};

use super::{
    value::to_json,
    write::{Fields, Syntax},
};
use crate::Table;

#[derive(Default)]
pub(crate) struct JsonSyntax;

fn name(name: &str, out: &mut Vec<u8>) {
    separate(out);
    string(name.as_bytes(), out);
    out.push(b':');
}

fn fields(fields: &Fields<'_>, out: &mut Vec<u8>) {
    for (key, value) in fields {
        name(key, out);
        serde_json::to_writer(&mut *out, value).expect("a buffer takes any JSON");
    }
}

/// Returns the values whose text form cannot be recovered from the JSON.
fn row<'a>(
    key: &str,
    table: &'a Table,
    values: Option<impl Iterator<Item = (usize, Value<'a>)>>,
    out: &mut Vec<u8>,
) -> Vec<(&'a str, Cow<'a, [u8]>)> {
    let mut inexact = Vec::new();
    name(key, out);
    let Some(values) = values else {
        out.extend(b"null");
        return inexact;
    };
    out.push(b'{');
    for (column, value) in values
        .map(|(index, value)| (&table.columns[index], value))
        .filter(|(column, value)| !column.generated && *value != Value::Unchanged)
    {
        name(&column.name, out);
        match value.text().map(|text| column.kind.shown(text)) {
            Some(text) => {
                let is_exact = to_json(&column.kind, &text, out);
                if !is_exact {
                    inexact.push((column.name.as_str(), text));
                }
            }
            None => out.extend(b"null"),
        }
    }
    out.push(b'}');
    inexact
}

impl Syntax for JsonSyntax {
    const BETWEEN: &[u8] = b",";

    fn open(kind: &str, members: &Fields<'_>, has_changes: bool, out: &mut Vec<u8>) {
        out.extend(b"{\"type\":");
        string(kind.as_bytes(), out);
        fields(members, out);
        if has_changes {
            out.extend(b",\"changes\":[");
        }
    }

    fn close(_: &str, has_changes: bool, out: &mut Vec<u8>) {
        out.extend_from_slice(if has_changes { b"]}" } else { b"}" });
    }

    fn row(table: &Table, change: &Change<'_>, out: &mut Vec<u8>) {
        out.extend(b"{\"table\":");
        string(table.shown_name.as_bytes(), out);
        name("op", out);
        string(change.op.name().as_bytes(), out);
        let identity = change
            .old
            .or(change.new)
            .map(|row| row.values().enumerate().filter(|(index, _)| table.identity.contains(index)));
        let key = row("key", table, identity, out);
        let before = row(
            "before",
            table,
            change.old.filter(|_| table.schema.full_identity).map(|old| old.values().enumerate()),
            out,
        );
        let after = row("after", table, change.new.map(|_| change.new_values().enumerate()), out);
        out.extend(b",\"unchanged\":[");
        for (column, _) in table
            .columns
            .iter()
            .zip(change.new_values())
            .filter(|(column, value)| *value == Value::Unchanged && !column.generated)
        {
            separate(out);
            string(column.name.as_bytes(), out);
        }
        out.push(b']');
        let before = if before.is_empty() && change.op != millrace_model::Op::Insert { key } else { before };
        for (field, values) in
            [("before_text", before), ("after_text", after)].into_iter().filter(|(_, values)| !values.is_empty())
        {
            name(field, out);
            out.push(b'{');
            for (column, text) in values {
                name(column, out);
                string(&text, out);
            }
            out.push(b'}');
        }
        out.push(b'}');
    }

    fn other(members: &Fields<'_>, out: &mut Vec<u8>) {
        out.push(b'{');
        fields(members, out);
        out.push(b'}');
    }
}
