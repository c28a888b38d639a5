//! Values between the source's text form and JSON.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::value::RawValue;

use super::checked;
use crate::{Sort, Type, array, json};

/// PostgreSQL's arrays have no more.
pub(super) const MOST_DIMENSIONS: usize = 6;

/// As RFC 3339 has it, if it can.
pub(super) fn timestamp(text: &[u8]) -> Option<Vec<u8>> {
    (text.get(4) == Some(&b'-') && text.get(10) == Some(&b' ') && !text.ends_with(b"BC")).then_some(())?;
    let mut own = text.strip_suffix(b"+00").map_or(text.to_vec(), |text| [text, b"Z"].concat());
    own[10] = b'T';
    Some(own)
}

fn scalar(sort: Sort, text: &[u8], out: &mut Vec<u8>) {
    let is_number =
        |text: &[u8]| text.last().is_some_and(u8::is_ascii_digit) && serde_json::from_slice::<f64>(text).is_ok();
    match sort {
        Sort::Boolean => out.extend_from_slice(if text == b"t" { b"true" } else { b"false" }),
        Sort::Integer => out.extend_from_slice(text),
        Sort::Float if is_number(text) => out.extend_from_slice(text),
        // A line break in JSON is only ever white space.
        Sort::Json => {
            out.extend(text.trim_ascii().iter().map(|byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { *byte }))
        }
        Sort::Bytes if let Some(bytes) = json::unhex(text) => json::base64(&bytes, out),
        Sort::Timestamp if let Some(own) = timestamp(text) => json::string(&own, out),
        _ => json::string(text, out),
    }
}

/// Returns whether the text form can be had back from it.
pub fn to_json(kind: &Type, text: &[u8], out: &mut Vec<u8>) -> bool {
    let (sort, start) = (kind.sort(), out.len());
    if !kind.base.is_array {
        scalar(sort, text, out);
        return sort != Sort::Json || out[start..] == *text && text != b"null";
    }
    if array::to_json(text, kind.delimiter(), out, &mut |element, out| scalar(sort, element, out)).is_none() {
        out.truncate(start);
        json::string(text, out);
    }
    sort != Sort::Json && kind.is_built_in() && !text.starts_with(b"[")
}

/// The text that a database takes for it; `None` for null. The error says what was expected.
pub fn from_json(kind: &Type, value: &RawValue) -> Result<Option<String>, &'static str> {
    read(kind, value.get(), if kind.base.is_array { MOST_DIMENSIONS } else { 0 }, true)
}

fn read(kind: &Type, json: &str, dimensions: usize, is_whole: bool) -> Result<Option<String>, &'static str> {
    let is_list = kind.base.is_array && json.starts_with('[') && (is_whole || kind.sort() != Sort::Json);
    if json == "null" {
        return Ok(None);
    } else if is_list {
        let left = dimensions.checked_sub(1).ok_or("an array of at most 6 dimensions")?;
        let elements =
            serde_json::from_str::<Vec<&RawValue>>(json).map_err(|_| "an array")?.into_iter().map(|element| {
                let is_inner = element.get().starts_with('[') && kind.sort() != Sort::Json;
                Ok(read(kind, element.get(), left, false)?
                    .map_or("NULL".into(), |text| if is_inner { text } else { array::quote_element(&text) }))
            });
        let delimiter = char::from(kind.delimiter()).to_string();
        return Ok(Some(format!("{{{}}}", elements.collect::<Result<Vec<_>, &str>>()?.join(&delimiter))));
    } else if kind.base.is_array && is_whole {
        return Err("an array");
    }
    let string =
        json.starts_with('"').then(|| serde_json::from_str::<String>(json).ok().filter(|text| !text.contains('\0')));
    let text = match (kind.sort(), string) {
        (Sort::Json, _) => return Ok(Some(json.into())),
        (_, Some(None)) => return Err("text without NUL characters"),
        (Sort::Boolean, _) => if json.parse().map_err(|_| "true or false")? { "t" } else { "f" }.into(),

        (Sort::Bytes, text) => format!(
            "\\x{}",
            hex::encode(text.flatten().and_then(|text| BASE64_STANDARD.decode(text).ok()).ok_or("base64")?)
        ),

        (_, Some(Some(text))) => text,
        (_, None) => json.into(),
    };
    checked::scalar(kind, text).map(Some)
}

/// The type of a column that nobody has declared, by one of its values.
pub fn guess_type(value: &RawValue, is_key: bool) -> Option<Type> {
    let id = match value.get().bytes().next()? {
        b'n' => return None,
        b't' | b'f' => 16,
        b'"' => 25,
        b'[' | b'{' => 3802,
        _ if is_key && value.get().parse::<i64>().is_ok() => 20,
        _ => 1700,
    };
    Some(Type::of_id(id, millrace_model::ShapeColumn::GUESSED))
}

/// The text for a column of the type `wanted`, if that is not the text of a value whose type was `guessed`.
pub fn reinterpret(guessed: u32, text: &[u8], wanted: &str) -> Result<Option<String>, &'static str> {
    let (guessed, text) = (Type::of_id(guessed, -1), String::from_utf8_lossy(text));
    let wanted = Type::parse(wanted).or_else(|| Type::parse("text[]").filter(|_| wanted.ends_with("[]")));
    let Some(wanted) =
        wanted.filter(|wanted| wanted.base.is_array || matches!(wanted.sort(), Sort::Bytes | Sort::Json))
    else {
        return Ok(None);
    };
    let json = match guessed.sort() {
        Sort::Boolean => (text == "t").to_string(),
        _ if guessed.base.name == "text" => json::quoted(&text),
        _ => text.into_owned(),
    };
    from_json(&wanted, serde_json::from_str(&json).map_err(|_| "JSON")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_comes_back_as_it_was_or_says_that_it_cannot() {
        for (kind, text, json, back) in [
            (
                "timestamptz",
                "2026-12-25 09:30:00.5+00",
                r#""2026-12-25T09:30:00.5Z""#,
                Some("2026-12-25 09:30:00.5+00"),
            ),
            ("timestamp", "0044-03-15 12:00:00 BC", r#""0044-03-15 12:00:00 BC""#, Some("0044-03-15 12:00:00 BC")),
            ("real", "-Infinity", r#""-Infinity""#, Some("-Infinity")),
            ("bytea", r"\x00ff", r#""AP8=""#, Some(r"\x00ff")),
            (
                "text[]",
                r#"{{a,NULL},{"NULL","\"}"}}"#,
                r#"[["a",null],["NULL","\"}"]]"#,
                Some(r#"{{"a",NULL},{"NULL","\"}"}}"#),
            ),
            ("int[]", "[0:1]={1,2}", "[1,2]", None),
            ("json", "null", "null", None),
            ("json", "{\n}", "{ }", None),
        ] {
            let (kind, mut out) = (Type::parse(kind).unwrap(), Vec::new());
            let is_exact = to_json(&kind, text.as_bytes(), &mut out);
            assert_eq!(str::from_utf8(&out), Ok(json));
            assert_eq!(
                from_json(&kind, serde_json::from_str(json).unwrap()).unwrap().filter(|_| is_exact).as_deref(),
                back
            );
        }
    }
}
