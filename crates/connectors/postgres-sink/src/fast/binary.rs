//! The binary forms of common types, made from the source's text.
//!
//! The server reads text with parsers that must accept every spelling, which takes a quarter of a
//! COPY's time. The source writes one spelling only, since its output settings are pinned.

use std::str::FromStr;

use bytes::BufMut;
use millrace_types::{
    DataType,
    value::time::{DAY, parse_moment},
};

fn number<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// PostgreSQL counts from 2000.
const EPOCH: i128 = 10_957 * DAY;

/// The form for a value of the source's type that goes into a column of the destination's, if it has a binary one.
pub(crate) fn binary_type(source_type: u32, target_type: u32) -> Option<DataType> {
    use millrace_types::DataType::*;
    match DataType::of_id(target_type) {
        Text | Varchar | Char | Json => Some(Text),
        same @ (Jsonb | Boolean | Int2 | Int4 | Int8 | Uuid | Date | Timestamp | Timestamptz)
            if source_type == target_type =>
        {
            Some(same)
        }
        _ => None,
    }
}

/// `None` if the text is no such value.
pub(crate) fn put_binary(data_type: DataType, out: &mut Vec<u8>, text: &[u8]) -> Option<()> {
    match (data_type, text) {
        (DataType::Text, _) => out.put_slice(text),
        (DataType::Jsonb, _) => {
            out.put_u8(1);
            out.put_slice(text);
        }
        (DataType::Boolean, b"t" | b"f") => out.put_u8((text == b"t").into()),
        (DataType::Int2, _) => out.put_i16(number(text)?),
        (DataType::Int4, _) => out.put_i32(number(text)?),
        (DataType::Int8, _) => out.put_i64(number(text)?),
        (DataType::Uuid, _) => out.put_slice(uuid::Uuid::try_parse_ascii(text).ok()?.as_bytes()),
        (DataType::Date, b"infinity") => out.put_i32(i32::MAX),
        (DataType::Date, b"-infinity") => out.put_i32(i32::MIN),
        (DataType::Date, _) => out.put_i32(((parse_moment(text)?.0 - EPOCH) / DAY).try_into().ok()?),
        (DataType::Timestamp | DataType::Timestamptz, b"infinity") => out.put_i64(i64::MAX),
        (DataType::Timestamp | DataType::Timestamptz, b"-infinity") => out.put_i64(i64::MIN),
        (DataType::Timestamp | DataType::Timestamptz, _) => {
            let (date, time, offset) = parse_moment(text)?;
            let offset = if data_type == DataType::Timestamptz { offset } else { 0 };
            out.put_i64((date + time - offset - EPOCH).try_into().ok()?);
        }
        _ => return None,
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timestamp_counts_microseconds_from_2000() {
        let microseconds = |text: &str| {
            let mut out = Vec::new();
            put_binary(DataType::Timestamptz, &mut out, text.as_bytes())
                .map(|()| i64::from_be_bytes(out.try_into().unwrap()))
        };
        assert_eq!(microseconds("2000-01-01 00:00:01.5+00"), Some(1_500_000));
        assert_eq!(microseconds("1999-12-31 23:59:59"), Some(-1_000_000));
        assert_eq!(microseconds("2000-01-01 00:00:00+01"), Some(-3_600_000_000));
        for other in ["2000-01-01 00:00:00.1234567", "2001-02-29 00:00:00", "9999999-01-01 00:00:00", "now", ""] {
            assert_eq!(microseconds(other), None, "{other}");
        }
    }
}
