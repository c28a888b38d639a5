//! The syntax of the format `xml`. Users' names and values are only ever attribute values and text.

use base64::{Engine, prelude::BASE64_STANDARD};
use millrace_model::{Change, Value};
use millrace_types::{DataType, value::json::unhex};
use serde_json::Value as Json;

use super::{
    value::timestamp,
    write::{Fields, Syntax},
};
use crate::Table;

#[derive(Default)]
pub(crate) struct XmlSyntax;

/// XML 1.0 has no way to write other characters.
fn is_allowed(c: char) -> bool {
    matches!(c, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
}

/// Line breaks are escaped too, so the message stays on one line.
fn escaped(text: &str, out: &mut Vec<u8>) {
    for c in text.chars() {
        match c {
            '<' | '>' | '&' | '"' | '\t' | '\n' | '\r' | '\u{85}' | '\u{2028}' | '\u{2029}' => {
                out.extend(format!("&#{};", c as u32).bytes())
            }
            _ => {
                out.extend(if is_allowed(c) { c } else { char::REPLACEMENT_CHARACTER }.encode_utf8(&mut [0; 4]).bytes())
            }
        }
    }
}

fn attribute(name: &str, value: &str, out: &mut Vec<u8>) {
    out.extend([" ", name, "=\""].concat().bytes());
    escaped(value, out);
    out.push(b'"');
}

fn close(element: &str, out: &mut Vec<u8>) {
    out.extend(["</", element, ">"].concat().bytes());
}

/// Ends the open tag, and the element after this text.
fn content(element: &str, bytes: &[u8], is_binary: bool, out: &mut Vec<u8>) {
    match str::from_utf8(bytes).ok().filter(|text| !is_binary && text.chars().all(is_allowed)) {
        Some(text) => {
            out.push(b'>');
            escaped(text, out);
        }
        None => out.extend([" encoding=\"base64\">", &BASE64_STANDARD.encode(bytes)].concat().bytes()),
    }
    close(element, out);
}

/// Plain fields become attributes, and lists become elements.
fn open<'a>(element: &str, fields: impl Iterator<Item = (&'a str, &'a Json)> + Clone, out: &mut Vec<u8>) {
    out.extend(["<", element].concat().bytes());
    for (name, value) in fields.clone() {
        match value {
            Json::String(text) if name != "content" => attribute(name, text, out),
            Json::Number(_) | Json::Bool(_) => attribute(name, &value.to_string(), out),
            _ => {}
        }
    }
    out.push(b'>');
    for (name, value) in fields.filter(|(name, value)| value.is_array() || *name == "content") {
        let name = name.trim_end_matches('s');
        for item in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            if let Json::Object(object) = item {
                let members: Vec<(&str, &Json)> = object.iter().map(|(name, value)| (name.as_str(), value)).collect();
                open_listed(name, &members, out);
                close(name, out);
            } else {
                out.extend(["<", name].concat().bytes());
                content(name, item.as_str().unwrap_or_default().as_bytes(), false, out);
            }
        }
    }
}

fn open_listed(element: &str, fields: &[(&str, &Json)], out: &mut Vec<u8>) {
    open(element, fields.iter().copied(), out);
}

fn row<'a>(element: &str, table: &Table, values: impl Iterator<Item = (usize, Value<'a>)>, out: &mut Vec<u8>) {
    out.extend(["<", element, ">"].concat().bytes());
    for (column, value) in
        values.map(|(index, value)| (&table.columns[index], value)).filter(|(column, _)| !column.generated)
    {
        out.extend(b"<column");
        attribute("name", &column.name, out);
        match (value, Some(column.kind.base.data_type()).filter(|_| !column.kind.base.is_array)) {
            (Value::Null, _) => out.extend(b" null=\"true\"/>"),
            (Value::Unchanged, _) => out.extend(b" unchanged=\"true\"/>"),
            (Value::Text(text), Some(DataType::Boolean)) => {
                content("column", if text == b"t" { b"true" } else { b"false" }, false, out)
            }
            (Value::Text(text), Some(DataType::Bytes)) if let Some(bytes) = unhex(text) => {
                content("column", &bytes, true, out)
            }
            (Value::Text(text), Some(DataType::Timestamp | DataType::Timestamptz))
                if let Some(rfc3339) = timestamp(text) =>
            {
                content("column", &rfc3339, false, out)
            }
            (Value::Text(text), _) => content("column", &column.kind.shown(text), false, out),
        }
    }
    close(element, out);
}

impl Syntax for XmlSyntax {
    const BETWEEN: &[u8] = b"";

    fn open(kind: &str, fields: &Fields<'_>, _: bool, out: &mut Vec<u8>) {
        open(kind, fields.iter().map(|(name, value)| (*name, value)), out);
    }

    fn close(kind: &str, _: bool, out: &mut Vec<u8>) {
        close(kind, out);
    }

    fn row(table: &Table, change: &Change<'_>, out: &mut Vec<u8>) {
        out.extend(b"<change");
        attribute("table", &table.shown_name, out);
        attribute("op", change.op.name(), out);
        out.push(b'>');
        if let Some(identity) = change.old.or(change.new) {
            row("key", table, identity.values().enumerate().filter(|(index, _)| table.identity.contains(index)), out);
        }
        if let Some(old) = change.old.filter(|_| table.schema.full_identity) {
            row("before", table, old.values().enumerate(), out);
        }
        if change.new.is_some() {
            row("after", table, change.new_values().enumerate(), out);
        }
        close("change", out);
    }

    fn other(fields: &Fields<'_>, out: &mut Vec<u8>) {
        Self::open("change", fields, false, out);
        close("change", out);
    }
}
