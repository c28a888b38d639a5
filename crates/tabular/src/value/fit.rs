//! Whether a column can hold a value, and in what form.

use std::borrow::Cow;

use millrace_model::{
    money,
    time::{DAY, parse_moment, parse_time, show_moment, show_time},
};

use super::{Cell, Digits, Holds, Source};

/// The error completes "the value".
type Fitted<'a> = Result<Cell<'a>, String>;

const OUT_OF_RANGE: &str = "is out of its range";
const ROUNDED: &str = "would be rounded";

fn number_text(source: Source, text: &str) -> Cow<'_, str> {
    match source {
        Source::Boolean => match text {
            "t" | "true" => "1".into(),
            "f" | "false" => "0".into(),
            _ => text.into(),
        },
        Source::Money(digits) => money::amounts(text, digits),
        _ => text.into(),
    }
}

fn digits(text: &str) -> Result<Digits, String> {
    Digits::parse(text).ok_or_else(|| match text {
        "NaN" | "Infinity" | "-Infinity" => format!("is {text}"),
        _ => "is no number".into(),
    })
}

fn integer(text: &str, least: i128, most: i128) -> Fitted<'static> {
    let number = match text.parse::<i64>() {
        Ok(number) => number.into(),
        Err(_) => match digits(text)? {
            digits if digits.behind_point() > 0 => return Err(ROUNDED.into()),
            digits => digits.whole().ok_or(OUT_OF_RANGE)?,
        },
    };
    (least..=most).contains(&number).then_some(()).ok_or(OUT_OF_RANGE)?;
    Ok(i64::try_from(number).map_or_else(|_| Cell::Decimal(number.to_string()), Cell::Int))
}

fn decimal(text: &str, precision: i64, scale: i64) -> Fitted<'static> {
    match digits(text)? {
        digits if digits.before_point() > precision - scale => Err(OUT_OF_RANGE.into()),
        digits if digits.behind_point() > scale => Err(ROUNDED.into()),
        digits => Ok(Cell::Decimal(digits.plain())),
    }
}

/// It is held if it reads back as the same decimal number, or is the source's own float.
fn float(source: Source, text: &str, single: bool, scale: Option<i64>) -> Fitted<'static> {
    let wanted = digits(text)?;
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite()).ok_or(OUT_OF_RANGE)?;
    let (held, shown) = match single {
        true => (f64::from(number as f32), format!("{:e}", number as f32)),
        false => (number, format!("{number:e}")),
    };
    let is_same = source == Source::Float && held == number || Digits::parse(&shown).as_ref() == Some(&wanted);
    if is_same && scale.is_none_or(|scale| wanted.behind_point() <= scale) {
        Ok(Cell::Float(held + 0.0))
    } else {
        Err(ROUNDED.into())
    }
}

/// With exactly `digits` behind its seconds, as the destination shows it.
fn time_of_day(time: i128, digits: usize) -> Result<String, String> {
    let fraction = format!("{:06}", time % 1_000_000);
    let (kept, lost) = fraction.split_at(digits.min(6));
    lost.bytes().all(|digit| digit == b'0').then_some(()).ok_or(ROUNDED)?;
    Ok(format!("{}{}{kept}", show_time(time - time % 1_000_000), if kept.is_empty() { "" } else { "." }))
}

/// In UTC. Without `digits`, only a date.
fn moment(text: &str, digits: Option<usize>) -> Fitted<'static> {
    let (date, time, offset) = parse_moment(text).ok_or("is no date")?;
    let moment = date.saturating_add(time).saturating_sub(offset);
    let day = show_moment(moment, None);
    (day.len() == "0001-01-01".len()).then_some(()).ok_or(OUT_OF_RANGE)?;
    Ok(Cell::Text(match (digits, moment.rem_euclid(DAY)) {
        (Some(digits), time) => format!("{day} {}", time_of_day(time, digits)?).into(),
        (None, 0) => day.into(),
        (None, _) => return Err("would lose its time of day".into()),
    }))
}

fn as_text(source: Source, text: &str) -> Cow<'_, str> {
    match source {
        // An offset of hours alone means nothing to SQLite's date functions.
        Source::Zoned if text.ends_with("+00") => format!("{text}:00").into(),
        Source::Money(digits) | Source::Amounts(digits) if digits != money::USUAL_DIGITS => {
            money::amounts(text, digits)
        }
        _ => text.into(),
    }
}

fn as_bytes(source: Source, text: &str) -> Cow<'_, [u8]> {
    let decoded =
        text.strip_prefix("\\x").filter(|_| source == Source::Bytes).and_then(|digits| hex::decode(digits).ok());
    decoded.map_or(text.as_bytes().into(), Cow::Owned)
}

fn anything(source: Source, text: &str, numeric: bool) -> Fitted<'_> {
    let number = number_text(source, text);
    let is_number =
        numeric && Digits::parse(number.trim_matches(|c: char| c.is_ascii_whitespace() || c == '\x0b')).is_some();
    match source {
        Source::Bytes => Ok(Cell::Bytes(as_bytes(source, text))),
        Source::Boolean | Source::Integer => integer(&number, i64::MIN.into(), i64::MAX.into()),
        Source::Float if !numeric => float(source, text, false, None),
        _ if !is_number => Ok(Cell::Text(as_text(source, text))),
        _ if source.is_number() => {
            integer(&number, i64::MIN.into(), i64::MAX.into()).or_else(|_| float(source, &number, false, None))
        }
        _ => text
            .parse()
            .ok()
            .filter(|own: &i64| own.to_string() == text)
            .map(Cell::Int)
            .ok_or("would be turned into a number".into()),
    }
}

impl Holds {
    /// The error completes "the value".
    pub(crate) fn fit<'a>(&self, source: Source, text: &'a [u8]) -> Fitted<'a> {
        let text = str::from_utf8(text).map_err(|_| "is not UTF-8")?;
        match *self {
            Holds::Integer { least, most } => integer(&number_text(source, text), least, most),
            Holds::Decimal { precision, scale } => decimal(&number_text(source, text), precision, scale),
            Holds::Float { infinite: true, .. } if text == "Infinity" => Ok(Cell::Float(f64::INFINITY)),
            Holds::Float { infinite: true, .. } if text == "-Infinity" => Ok(Cell::Float(f64::NEG_INFINITY)),
            Holds::Float { single, scale, .. } => float(source, &number_text(source, text), single, scale),
            Holds::Text { characters, bytes, trims } => {
                let text =
                    as_text(source, if trims && source == Source::Padded { text.trim_end_matches(' ') } else { text });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_held_as_it_is_or_refused() {
        let cents = Holds::Decimal { precision: 6, scale: 2 };
        let double = Holds::Float { single: false, scale: None, infinite: false };
        let single = Holds::Float { single: true, scale: None, infinite: false };
        let short = Holds::Text { characters: 2, bytes: 100, trims: true };
        let (tiny, affine) = (Holds::Integer { least: -128, most: 127 }, Holds::Anything { numeric: true });
        for (holds, source, text, wanted) in [
            (&cents, Source::Numeric, "-0012.500", Ok("-12.5")),
            (&cents, Source::Money(2), "-$1,234.05", Ok("-1234.05")),
            (&cents, Source::Float, "5e-2", Ok("0.05")),
            (&cents, Source::Numeric, "0.001", Err(ROUNDED)),
            (&cents, Source::Numeric, "10000", Err(OUT_OF_RANGE)),
            (&cents, Source::Text, "1e2000000000", Err(OUT_OF_RANGE)),
            (&cents, Source::Numeric, "NaN", Err("is NaN")),
            (&tiny, Source::Numeric, "100.00", Ok("100")),
            (&tiny, Source::Integer, "128", Err(OUT_OF_RANGE)),
            (&tiny, Source::Numeric, "1.5", Err(ROUNDED)),
            (&double, Source::Numeric, "0.1", Ok("0.1")),
            (&double, Source::Integer, "9007199254740993", Err(ROUNDED)),
            (&double, Source::Float, "-Infinity", Err("is -Infinity")),
            (&single, Source::Float, "0.1234567890123", Err(ROUNDED)),
            (&short, Source::Padded, "éé   ", Ok("éé")),
            (&short, Source::Text, "a ", Err("would lose its trailing spaces")),
            (&short, Source::Text, "abc", Err("is too long, with 3 characters")),
            (&Holds::Moment(3), Source::Zoned, "2026-01-01 00:30:00.5+01", Ok("2025-12-31 23:30:00.500")),
            (&Holds::Moment(0), Source::Timestamp, "2026-01-01 00:30:00.5", Err(ROUNDED)),
            (&Holds::Moment(6), Source::Timestamp, "-infinity", Err(OUT_OF_RANGE)),
            (&Holds::Date, Source::Date, "0001-12-31 BC", Err(OUT_OF_RANGE)),
            (&Holds::Date, Source::Date, "10000-01-01", Err(OUT_OF_RANGE)),
            (&affine, Source::Text, "007", Err("would be turned into a number")),
            (&affine, Source::Numeric, "0.12345678901234567890", Err(ROUNDED)),
            (&affine, Source::Date, "2026-01-01", Ok("2026-01-01")),
        ] {
            let found = holds.fit(source, text.as_bytes()).map(|cell| cell.show());
            assert_eq!(found.as_deref().map_err(String::as_str), wanted, "{text}");
        }
    }
}
