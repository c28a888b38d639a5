//! Checks a value that another program has written, and spells it as a PostgreSQL source would.
//!
//! All that lies behind a source relies on that spelling: binary COPY, rules, and the formats' writers.

use serde_json::{Value, value::RawValue};

use super::{
    array,
    array::MOST_DIMENSIONS,
    json, money,
    time::{INFINITY, is_date, parse_moment, parse_time, show_moment, show_time},
};
use crate::{data_type::DataType, native::ColumnType};

/// The error says what was expected.
pub fn checked(kind: &ColumnType, text: String) -> Result<String, &'static str> {
    if text.contains('\0') {
        Err("text without NUL characters")
    } else if kind.base.is_array {
        checked_array(kind, text)
    } else {
        scalar(kind, text)
    }
}

pub fn scalar(kind: &ColumnType, text: String) -> Result<String, &'static str> {
    let trimmed = text.trim();
    let (canonical, expected) = match kind.base.data_type() {
        DataType::Boolean => (boolean(trimmed), "true or false"),
        DataType::Int2 => {
            (trimmed.parse::<i16>().ok().map(|value| value.to_string()), "an integer from -32768 to 32767")
        }
        DataType::Int4 => (trimmed.parse::<i32>().ok().map(|value| value.to_string()), "an integer of 32 bits"),
        DataType::Int8 => (trimmed.parse::<i64>().ok().map(|value| value.to_string()), "an integer of 64 bits"),
        DataType::Oid => {
            (trimmed.parse::<u32>().ok().map(|value| value.to_string()), "an integer from 0 to 4294967295")
        }
        DataType::Float4 | DataType::Float8 | DataType::Numeric => (number(trimmed), "a number"),
        DataType::Json | DataType::Jsonb => {
            return serde_json::from_str::<&RawValue>(&text).is_ok().then_some(text).ok_or("JSON");
        }
        DataType::Bytes => return json::unhex(text.as_bytes()).map(|_| text).ok_or("\\x and hexadecimal digits"),
        DataType::Date => (moment(trimmed, None), "a date of the calendar, such as 2024-02-29"),
        DataType::Timestamp => (moment(trimmed, Some("")), "a time of the calendar, such as 2024-02-29T12:30:00"),
        DataType::Timestamptz => (moment(trimmed, Some("+00")), "a time of the calendar, such as 2024-02-29T12:30:00Z"),
        DataType::Time => (time(trimmed), "a time of day, such as 12:30:00"),
        DataType::Uuid => (uuid::Uuid::try_parse(trimmed).ok().map(|value| value.to_string()), "a UUID"),
        DataType::Money(_) => {
            (money::pinned(trimmed, kind.base.money_digits()), "an amount with its currency's digits")
        }
        _ => return Ok(text),
    };
    canonical.ok_or(expected)
}

fn boolean(text: &str) -> Option<String> {
    match text.to_ascii_lowercase().as_str() {
        "t" | "true" | "y" | "yes" | "on" | "1" => Some("t".into()),
        "f" | "false" | "n" | "no" | "off" | "0" => Some("f".into()),
        _ => None,
    }
}

fn number(text: &str) -> Option<String> {
    let value: f64 = text.parse().ok()?;
    Some(match value {
        _ if text.contains(|c: char| c.is_ascii_digit()) => text.trim_start_matches('+').into(),
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ => "NaN".into(),
    })
}

/// The text without digits beyond microseconds, and the microsecond that they round to.
fn in_microseconds(text: &str) -> (String, i128) {
    let Some((whole, rest)) = text.split_once('.') else { return (text.into(), 0) };
    let (fraction, zone) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
    let (kept, lost) = fraction.split_at(fraction.len().min(6));
    (format!("{whole}.{kept}{zone}"), (lost >= "5").into())
}

fn time(text: &str) -> Option<String> {
    let (text, rounding) = in_microseconds(text);
    parse_time(&text).map(|time| show_time(time + rounding))
}

/// `zone` is as for [`show_moment`]. As in PostgreSQL, only a type with a zone heeds an offset.
fn moment(text: &str, zone: Option<&str>) -> Option<String> {
    let is_infinite = text.trim_start_matches('-').eq_ignore_ascii_case("infinity");
    let (mut text, rounding) = in_microseconds(&if is_infinite { text.to_lowercase() } else { text.to_uppercase() });
    // An offset may lack its colon.
    if let [_, _, _, _, _, _, _, _, _, _, .., b'+' | b'-', b'0'..=b'9', b'0'..=b'9', b'0'..=b'9', b'0'..=b'9'] =
        text.as_bytes()
    {
        text.insert(text.len() - 2, ':');
    }
    let moment = match (parse_moment(&text)?, zone) {
        ((date, ..), _) if date.abs() == INFINITY => return Some(text),
        ((date, ..), None) => date,
        ((date, time, _), Some("")) => date + time + rounding,
        ((date, time, offset), Some(_)) => date + time + rounding - offset,
    };
    is_date(moment).then(|| show_moment(moment, zone))
}

fn checked_array(kind: &ColumnType, text: String) -> Result<String, &'static str> {
    const EXPECTED: &str = "an array of at most 6 dimensions";
    let mut list = Vec::new();
    let mut is_respelled = false;
    let mut failure = None;
    let mut element = |element: &[u8], out: &mut Vec<u8>| {
        let canonical =
            scalar(kind, String::from_utf8_lossy(element).into()).map_err(|expected| failure = Some(expected));
        is_respelled |= canonical.as_ref().is_ok_and(|canonical| canonical.as_bytes() != element);
        json::string(canonical.unwrap_or_default().as_bytes(), out);
    };
    array::to_json(text.as_bytes(), kind.delimiter(), &mut list, &mut element).ok_or(EXPECTED)?;
    failure.map_or(Ok(()), Err)?;
    let list: Value = serde_json::from_slice(&list).map_err(|_| EXPECTED)?;
    let canonical = spell(&list, &char::from(kind.delimiter()).to_string(), MOST_DIMENSIONS).ok_or(EXPECTED)?;
    Ok(if is_respelled { format!("{}{canonical}", &text[..text.find('{').unwrap_or(0)]) } else { text })
}

fn spell(value: &Value, delimiter: &str, dimensions: usize) -> Option<String> {
    Some(match value {
        Value::Array(items) => {
            let left = dimensions.checked_sub(1)?;
            let items = items.iter().map(|item| spell(item, delimiter, left)).collect::<Option<Vec<_>>>()?;
            format!("{{{}}}", items.join(delimiter))
        }
        Value::String(text) => array::quote_element(text),
        _ => "NULL".into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(kind: &str, text: &str) -> Option<String> {
        checked(&ColumnType::parse(kind).unwrap(), text.into()).ok()
    }

    #[test]
    fn other_spellings_become_the_sources() {
        for (kind, text, canonical) in [
            ("boolean", "true", "t"),
            ("integer", " +007", "7"),
            ("float8", "-inf", "-Infinity"),
            ("date", "2024-2-9", "2024-02-09"),
            ("date", "0044-03-15 BC", "0044-03-15 BC"),
            ("timestamp", "2024-02-29T12:00:00+02:00", "2024-02-29 12:00:00"),
            ("timestamptz", "2024-02-29t23:59:59.999999600z", "2024-03-01 00:00:00+00"),
            ("timestamptz", "2024-02-29 12:00:00.5+0130", "2024-02-29 10:30:00.5+00"),
            ("timestamptz", "-Infinity", "-infinity"),
            ("time", "24:00", "24:00:00"),
            ("uuid", "A0EEBC999C0B4EF8BB6D6BB9BD380A11", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
            ("money", "1234.5", "$1,234.50"),
            ("integer[]", "[0:1]={1,NULL}", "[0:1]={1,NULL}"),
            ("boolean[]", "[0:1]={true,NULL}", r#"[0:1]={"t",NULL}"#),
        ] {
            assert_eq!(check(kind, text).as_deref(), Some(canonical), "{kind} {text}");
        }
    }

    #[test]
    fn what_is_no_value_of_its_type_is_refused() {
        for (kind, text) in [
            ("boolean", "maybe"),
            ("smallint", "40000"),
            ("integer", "1,\"x\":2"),
            ("numeric", "1 2"),
            ("jsonb", "{\"a\":"),
            ("json", "1 2"),
            ("bytea", "\\xZZ"),
            ("date", "2024-02-31"),
            ("date", "2024-13-01"),
            ("timestamp", "2024-02-29 25:61:00"),
            ("timestamptz", "now"),
            ("timestamptz", "2024-02-29 12:00:00.é"),
            ("text", "a\0"),
            ("integer[]", "{{1}"),
            ("integer[]", "{1}}"),
            ("integer[]", "{1},{2}"),
            ("date[]", "{2023-02-29}"),
            ("text[]", "{{{{{{{a}}}}}}}"),
        ] {
            assert_eq!(check(kind, text), None, "{kind} {text}");
        }
    }
}
