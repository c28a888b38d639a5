//! PostgreSQL's text form of arrays.

use std::borrow::Cow;

use super::json::separate;

/// Writes an array as nested JSON lists, each value by `element`. Its bounds are left out.
pub fn to_json(
    text: &[u8],
    delimiter: u8,
    out: &mut Vec<u8>,
    element: &mut dyn FnMut(&[u8], &mut Vec<u8>),
) -> Option<()> {
    let mut rest = if text.starts_with(b"[") { &text[text.iter().position(|byte| *byte == b'=')? + 1..] } else { text };
    if !rest.starts_with(b"{") {
        return None;
    }
    while let Some((&first, after)) = rest.split_first() {
        if first == delimiter || first == b'}' {
            if first == b'}' {
                out.push(b']');
            }
            rest = after;
            continue;
        }
        separate(out);
        match first {
            b'{' => {
                out.push(b'[');
                rest = after;
            }
            _ => match take_element(&mut rest, delimiter)? {
                Cow::Borrowed(b"NULL") => out.extend(b"null"),
                value => element(&value, out),
            },
        }
    }
    Some(())
}

/// Takes one element off the front, which is borrowed only if it is not quoted.
pub fn take_element<'a>(rest: &mut &'a [u8], delimiter: u8) -> Option<Cow<'a, [u8]>> {
    let Some(quoted) = rest.strip_prefix(b"\"") else {
        return rest.split_off(..rest.iter().position(|byte| *byte == delimiter || *byte == b'}')?).map(Cow::Borrowed);
    };
    let mut value = Vec::new();
    let mut bytes = quoted.iter();
    loop {
        match bytes.next()? {
            b'"' => break,
            b'\\' => value.push(*bytes.next()?),
            byte => value.push(*byte),
        }
    }
    *rest = bytes.as_slice();
    Some(value.into())
}

pub fn quote_element(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))
}

/// PostgreSQL's limit on an array's dimensions.
pub const MOST_DIMENSIONS: usize = 6;
