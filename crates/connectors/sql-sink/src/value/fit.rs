//! Whether a column can hold a value, and in what representation.

use std::borrow::Cow;

use millrace_types::{
    DataType,
    value::{
        Numeric, money,
        time::{DAY, parse_moment, parse_time, show_moment, show_time},
    },
};

use super::{Cell, Holds, SentType};

/// The error completes "the value".
type Fitted<'a> = Result<Cell<'a>, String>;

const OUT_OF_RANGE: &str = "is out of its range";
const ROUNDED: &str = "would be rounded";

fn number_text(source: SentType, text: &str) -> Cow<'_, str> {
    match source.data_type {
        DataType::Boolean => match text {
            "t" | "true" => "1".into(),
            "f" | "false" => "0".into(),
            _ => text.into(),
        },
        DataType::Money(digits) => money::amounts(text, digits),
        _ => text.into(),
    }
}

fn digits(text: &str) -> Result<Numeric, String> {
    Numeric::parse_finite(text).map(Numeric::trimmed).ok_or_else(|| match text {
        "NaN" | "Infinity" | "-Infinity" => format!("is {text}"),
        _ if is_numeral(text) => OUT_OF_RANGE.into(),
        _ => "is no number".into(),
    })
}

fn integer(text: &str, least: i128, most: i128) -> Fitted<'static> {
    let number = match text.parse::<i64>() {
        Ok(number) => number.into(),
        Err(_) => match digits(text)? {
            digits if digits.scale() > 0 => return Err(ROUNDED.into()),
            digits => digits.to_string().parse().map_err(|_| OUT_OF_RANGE)?,
        },
    };
    if !(least..=most).contains(&number) {
        return Err(OUT_OF_RANGE.into());
    }
    Ok(i64::try_from(number).map_or_else(|_| Cell::Decimal(number.to_string()), Cell::Int))
}

fn decimal(text: &str, precision: i64, scale: i64) -> Fitted<'static> {
    match digits(text)? {
        digits if digits.whole_digits() > precision - scale => Err(OUT_OF_RANGE.into()),
        digits if digits.scale() > scale => Err(ROUNDED.into()),
        digits => Ok(Cell::Decimal(digits.to_string())),
    }
}

/// A float column holds the value if it reads back as the same decimal number, or is the source's own float.
fn float(source: SentType, text: &str, single: bool, scale: Option<i64>) -> Fitted<'static> {
    let wanted = digits(text)?;
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite()).ok_or(OUT_OF_RANGE)?;
    let (held, shown) = match single {
        true => (f64::from(number as f32), format!("{:e}", number as f32)),
        false => (number, format!("{number:e}")),
    };
    let is_same = source.data_type.is_float() && held == number
        || Numeric::parse_finite(&shown).map(Numeric::trimmed).as_ref() == Some(&wanted);
    if is_same && scale.is_none_or(|scale| wanted.scale() <= scale) {
        Ok(Cell::Float(held + 0.0))
    } else {
        Err(ROUNDED.into())
    }
}

/// The time with exactly `digits` fractional digits, as the destination shows it.
fn time_of_day(time: i128, digits: usize) -> Result<String, String> {
    let fraction = format!("{:06}", time % 1_000_000);
    let (kept, lost) = fraction.split_at(digits.min(6));
    if lost.bytes().any(|digit| digit != b'0') {
        return Err(ROUNDED.into());
    }
    Ok(format!("{}{}{kept}", show_time(time - time % 1_000_000), if kept.is_empty() { "" } else { "." }))
}

/// The timestamp in UTC. Without `digits`, only a date.
fn moment(text: &str, digits: Option<usize>) -> Fitted<'static> {
    let (date, time, offset) = parse_moment(text).ok_or("is no date")?;
    let moment = date.saturating_add(time).saturating_sub(offset);
    let day = show_moment(moment, None);
    if day.len() != "0001-01-01".len() {
        return Err(OUT_OF_RANGE.into());
    }
    Ok(Cell::Text(match (digits, moment.rem_euclid(DAY)) {
        (Some(digits), time) => format!("{day} {}", time_of_day(time, digits)?).into(),
        (None, 0) => day.into(),
        (None, _) => return Err("would lose its time of day".into()),
    }))
}

fn as_text(source: SentType, text: &str) -> Cow<'_, str> {
    match source.data_type {
        // An offset of hours alone means nothing to SQLite's date functions.
        DataType::Timestamptz if text.ends_with("+00") => format!("{text}:00").into(),
        _ if let Some(digits) = source.fraction_digits => money::amounts(text, digits),
        _ => text.into(),
    }
}

fn as_bytes(source: SentType, text: &str) -> Cow<'_, [u8]> {
    let decoded = text
        .strip_prefix("\\x")
        .filter(|_| source.data_type == DataType::Bytes)
        .and_then(|digits| hex::decode(digits).ok());
    decoded.map_or(text.as_bytes().into(), Cow::Owned)
}

fn anything(source: SentType, text: &str, numeric: bool) -> Fitted<'_> {
    let number = number_text(source, text);
    let bare = number.trim_matches(|c: char| c.is_ascii_whitespace() || c == '\x0b');
    let is_number = numeric && is_numeral(bare);
    match source.data_type {
        DataType::Bytes => Ok(Cell::Bytes(as_bytes(source, text))),
        DataType::Boolean | DataType::Int2 | DataType::Int4 | DataType::Int8 | DataType::Oid => {
            integer(&number, i64::MIN.into(), i64::MAX.into())
        }
        DataType::Float4 | DataType::Float8 if !numeric => float(source, text, false, None),
        _ if !is_number => Ok(Cell::Text(as_text(source, text))),
        _ if source.is_number() => {
            integer(&number, i64::MIN.into(), i64::MAX.into()).or_else(|_| float(source, &number, false, None))
        }
        _ => text
            .parse()
            .ok()
            .filter(|parsed: &i64| parsed.to_string() == text)
            .map(Cell::Int)
            .ok_or("would be turned into a number".into()),
    }
}

impl Holds {
    /// The error completes "the value".
    pub(crate) fn fit<'a>(&self, source: SentType, text: &'a [u8]) -> Fitted<'a> {
        let text = str::from_utf8(text).map_err(|_| "is not UTF-8")?;
        match *self {
            Holds::Integer { least, most } => integer(&number_text(source, text), least, most),
            Holds::Decimal { precision, scale } => decimal(&number_text(source, text), precision, scale),
            Holds::Float { infinite: true, .. } if text == "Infinity" => Ok(Cell::Float(f64::INFINITY)),
            Holds::Float { infinite: true, .. } if text == "-Infinity" => Ok(Cell::Float(f64::NEG_INFINITY)),
            Holds::Float { single, scale, .. } => float(source, &number_text(source, text), single, scale),
            Holds::Text { characters, bytes, trims } => {
                let text = as_text(
                    source,
                    if trims && source.data_type == DataType::Char { text.trim_end_matches(' ') } else { text },
                );
                if text.len() > bytes || text.len() > characters && text.chars().count() > characters {
                    Err(format!("is too long, with {} characters", text.chars().count()))
                } else if trims && text.ends_with(' ') {
                    Err("would lose its trailing spaces".into())
                } else {
                    Ok(Cell::Text(text))
                }
            }
            Holds::Labels(ref labels) if labels.iter().any(|label| label == text) => Ok(Cell::text(text)),
            Holds::Labels(_) => Err("is none of its labels".into()),
            Holds::Bytes { most, fixed } => match as_bytes(source, text) {
                bytes if bytes.len() > most => Err(format!("is too long, with {} bytes", bytes.len())),
                bytes if fixed && bytes.len() < most => Err("would be padded".into()),
                bytes => Ok(Cell::Bytes(bytes)),
            },
            Holds::Date => moment(text, None),
            Holds::Moment(digits) => moment(text, Some(digits)),
            Holds::Time(digits) => {
                Ok(Cell::Text(time_of_day(parse_time(text).ok_or("is no time of day")?, digits)?.into()))
            }
            Holds::Anything { numeric } => anything(source, text, numeric),
            Holds::Unknown => Err("might be changed by that type".into()),
        }
    }
}

/// Whether the text is a number, of whatever size.
fn is_numeral(text: &str) -> bool {
    text.contains(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_held_as_it_is_or_refused() {
        let cents = Holds::Decimal { precision: 6, scale: 2 };
        let double = Holds::Float { single: false, scale: None, infinite: false };
        let single = Holds::Float { single: true, scale: None, infinite: false };
        let short = Holds::Text { characters: 2, bytes: 100, trims: true };
        let tiny = Holds::Integer { least: -128, most: 127 };
        let affine = Holds::Anything { numeric: true };
        for (holds, source, text, wanted) in [
            (&cents, DataType::Numeric, "-0012.500", Ok("-12.5")),
            (&cents, DataType::Money(2), "-$1,234.05", Ok("-1234.05")),
            (&cents, DataType::Float8, "5e-2", Ok("0.05")),
            (&cents, DataType::Numeric, "0.001", Err(ROUNDED)),
            (&cents, DataType::Numeric, "10000", Err(OUT_OF_RANGE)),
            (&cents, DataType::Text, "1e2000000000", Err(OUT_OF_RANGE)),
            (&cents, DataType::Numeric, "NaN", Err("is NaN")),
            (&tiny, DataType::Numeric, "100.00", Ok("100")),
            (&tiny, DataType::Int8, "128", Err(OUT_OF_RANGE)),
            (&tiny, DataType::Numeric, "1.5", Err(ROUNDED)),
            (&double, DataType::Numeric, "0.1", Ok("0.1")),
            (&double, DataType::Int8, "9007199254740993", Err(ROUNDED)),
            (&double, DataType::Float8, "-Infinity", Err("is -Infinity")),
            (&single, DataType::Float8, "0.1234567890123", Err(ROUNDED)),
            (&short, DataType::Char, "éé   ", Ok("éé")),
            (&short, DataType::Text, "a ", Err("would lose its trailing spaces")),
            (&short, DataType::Text, "abc", Err("is too long, with 3 characters")),
            (&Holds::Moment(3), DataType::Timestamptz, "2026-01-01 00:30:00.5+01", Ok("2025-12-31 23:30:00.500")),
            (&Holds::Moment(0), DataType::Timestamp, "2026-01-01 00:30:00.5", Err(ROUNDED)),
            (&Holds::Moment(6), DataType::Timestamp, "-infinity", Err(OUT_OF_RANGE)),
            (&Holds::Date, DataType::Date, "0001-12-31 BC", Err(OUT_OF_RANGE)),
            (&Holds::Date, DataType::Date, "10000-01-01", Err(OUT_OF_RANGE)),
            (&affine, DataType::Text, "007", Err("would be turned into a number")),
            (&affine, DataType::Numeric, "0.12345678901234567890", Err(ROUNDED)),
            (&affine, DataType::Date, "2026-01-01", Ok("2026-01-01")),
        ] {
            let found = holds
                .fit(SentType { data_type: source, fraction_digits: None }, text.as_bytes())
                .map(|cell| cell.show());
            assert_eq!(found.as_deref().map_err(String::as_str), wanted, "{text}");
        }
    }
}
