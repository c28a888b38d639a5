//! Values between the source's text form and JSON.

use base64::{Engine, prelude::BASE64_STANDARD};
use millrace_types::{
    ColumnType, DataType, oid,
    value::{array, array::MOST_DIMENSIONS, json},
};
use serde_json::value::RawValue;

/// A timestamp in RFC 3339 format; `None` if that format cannot express it.
pub(super) fn timestamp(text: &[u8]) -> Option<Vec<u8>> {
    if text.get(4) != Some(&b'-') || text.get(10) != Some(&b' ') || text.ends_with(b"BC") {
        return None;
    }
    let mut rfc3339 = text.strip_suffix(b"+00").map_or(text.to_vec(), |text| [text, b"Z"].concat());
    rfc3339[10] = b'T';
    Some(rfc3339)
}

fn scalar(data_type: DataType, text: &[u8], out: &mut Vec<u8>) {
    let is_number =
        |text: &[u8]| text.last().is_some_and(u8::is_ascii_digit) && serde_json::from_slice::<f64>(text).is_ok();
    match data_type {
        DataType::Boolean => out.extend_from_slice(if text == b"t" { b"true" } else { b"false" }),
        DataType::Int2 | DataType::Int4 | DataType::Int8 => out.extend_from_slice(text),
        DataType::Float4 | DataType::Float8 if is_number(text) => out.extend_from_slice(text),
        // A line break in JSON is only ever white space.
        DataType::Json | DataType::Jsonb => {
            out.extend(text.trim_ascii().iter().map(|byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { *byte }))
        }
        DataType::Bytes if let Some(bytes) = json::unhex(text) => json::base64(&bytes, out),
        DataType::Timestamp | DataType::Timestamptz if let Some(rfc3339) = timestamp(text) => {
            json::string(&rfc3339, out)
        }
        _ => json::string(text, out),
    }
}

/// Returns whether the text form can be recovered from the JSON.
pub fn to_json(kind: &ColumnType, text: &[u8], out: &mut Vec<u8>) -> bool {
    let data_type = kind.base.data_type();
    let start = out.len();
    if !kind.base.is_array {
        scalar(data_type, text, out);
        return !data_type.is_json() || out[start..] == *text && text != b"null";
    }
    if array::to_json(text, kind.delimiter(), out, &mut |element, out| scalar(data_type, element, out)).is_none() {
        out.truncate(start);
        json::string(text, out);
    }
    !data_type.is_json() && kind.is_built_in() && !text.starts_with(b"[")
}

/// The text that a database accepts for a JSON value; `None` for null. The error says what was expected.
pub fn from_json(kind: &ColumnType, value: &RawValue) -> Result<Option<String>, &'static str> {
    read(kind, value.get(), if kind.base.is_array { MOST_DIMENSIONS } else { 0 }, true)
}

fn read(kind: &ColumnType, json: &str, dimensions: usize, is_whole: bool) -> Result<Option<String>, &'static str> {
    let is_list = kind.base.is_array && json.starts_with('[') && (is_whole || !kind.base.data_type().is_json());
    if json == "null" {
        return Ok(None);
    } else if is_list {
        let left = dimensions.checked_sub(1).ok_or("an array of at most 6 dimensions")?;
        let elements =
            serde_json::from_str::<Vec<&RawValue>>(json).map_err(|_| "an array")?.into_iter().map(|element| {
                let is_inner = element.get().starts_with('[') && !kind.base.data_type().is_json();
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
    let text = match (kind.base.data_type(), string) {
        (DataType::Json | DataType::Jsonb, _) => return Ok(Some(json.into())),
        (_, Some(None)) => return Err("text without NUL characters"),
        (DataType::Boolean, _) => if json.parse().map_err(|_| "true or false")? { "t" } else { "f" }.into(),

        (DataType::Bytes, text) => format!(
            "\\x{}",
            hex::encode(text.flatten().and_then(|text| BASE64_STANDARD.decode(text).ok()).ok_or("base64")?)
        ),

        (_, Some(Some(text))) => text,
        (_, None) => json.into(),
    };
    millrace_types::value::canonical::scalar(kind, text).map(Some)
}

/// The type of a column that nobody has declared, by one of its values.
pub fn guess_type(value: &RawValue, is_key: bool) -> Option<ColumnType> {
    let id = match value.get().bytes().next()? {
        b'n' => return None,
        b't' | b'f' => oid::BOOL,
        b'"' => oid::TEXT,
        b'[' | b'{' => oid::JSONB,
        _ if is_key && value.get().parse::<i64>().is_ok() => oid::INT8,
        _ => oid::NUMERIC,
    };
    Some(ColumnType::of_id(id, millrace_model::ColumnSchema::GUESSED))
}

/// The text for a column of the type `wanted`, if that is not the text of a value whose type was `guessed`.
pub fn reinterpret(guessed: u32, text: &[u8], wanted: &str) -> Result<Option<String>, &'static str> {
    let guessed = ColumnType::of_id(guessed, -1);
    let text = String::from_utf8_lossy(text);
    let wanted = ColumnType::parse(wanted).or_else(|| ColumnType::parse("text[]").filter(|_| wanted.ends_with("[]")));
    let Some(wanted) = wanted.filter(|wanted| {
        wanted.base.is_array || matches!(wanted.base.data_type(), DataType::Bytes | DataType::Json | DataType::Jsonb)
    }) else {
        return Ok(None);
    };
    let json = match guessed.base.data_type() {
        DataType::Boolean => (text == "t").to_string(),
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
            let kind = ColumnType::parse(kind).unwrap();
            let mut out = Vec::new();
            let is_exact = to_json(&kind, text.as_bytes(), &mut out);
            assert_eq!(str::from_utf8(&out), Ok(json));
            assert_eq!(
                from_json(&kind, serde_json::from_str(json).unwrap()).unwrap().filter(|_| is_exact).as_deref(),
                back
            );
        }
    }
}
