//! Values between their text and their meaning.

use std::{borrow::Cow, cmp::Ordering};

use super::{
    number::{Failure, Numeric, OUT_OF_RANGE, compare_floats, show_float, to_single},
    time::{DAY, INFINITY, parse_moment, parse_time, show_moment, show_time},
};
use crate::data_type::DataType;

impl DataType {
    pub fn integer(self, value: i64) -> Result<Datum<'static>, Failure> {
        let fits = match self {
            Self::Int2 => i16::try_from(value).is_ok(),
            Self::Int4 => i32::try_from(value).is_ok(),
            _ => true,
        };
        if fits { Ok(Datum::Integer(value)) } else { Err(OUT_OF_RANGE) }
    }

    pub fn read(self, text: &str) -> Option<Datum<'_>> {
        let float =
            |value: f64| (value.is_finite() || text.ends_with(char::is_alphabetic)).then_some(Datum::Float(value));
        match self {
            Self::Int2 | Self::Int4 | Self::Int8 => self.integer(text.parse().ok()?).ok(),
            Self::Numeric => Numeric::parse(text).map(Datum::Numeric),
            Self::Float4 => float(text.parse::<f32>().ok()?.into()),
            Self::Float8 => float(text.parse().ok()?),
            Self::Date => parse_moment(text).map(|(date, ..)| Datum::Moment(date)),
            Self::Timestamp => parse_moment(text).map(|(date, time, _)| Datum::Moment(date + time)),
            Self::Timestamptz => parse_moment(text).map(|(date, time, offset)| Datum::Moment(date + time - offset)),
            Self::Time => parse_time(text).map(Datum::Moment),
            Self::Boolean if ["t", "true"].iter().any(|word| word.eq_ignore_ascii_case(text)) => {
                Some(Datum::Boolean(true))
            }
            Self::Boolean => {
                ["f", "false"].iter().any(|word| word.eq_ignore_ascii_case(text)).then_some(Datum::Boolean(false))
            }
            _ => Some(Datum::Text(text.into())),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Datum<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Numeric(Numeric),
    Float(f64),
    /// A date, a timestamp or a time of day, in microseconds.
    Moment(i128),
    Text(Cow<'a, str>),
}

impl<'a> Datum<'a> {
    pub fn borrowed(&self) -> Datum<'_> {
        if let Datum::Text(text) = self { Datum::Text(Cow::Borrowed(text)) } else { self.clone() }
    }

    pub fn into_owned(self) -> Datum<'static> {
        match self {
            Datum::Null => Datum::Null,
            Datum::Boolean(value) => Datum::Boolean(value),
            Datum::Integer(value) => Datum::Integer(value),
            Datum::Numeric(value) => Datum::Numeric(value),
            Datum::Float(value) => Datum::Float(value),
            Datum::Moment(value) => Datum::Moment(value),
            Datum::Text(text) => Datum::Text(text.into_owned().into()),
        }
    }

    /// `None` if either is null. Both are of one type.
    pub fn compare(&self, other: &Datum<'_>) -> Option<Ordering> {
        Some(match (self, other) {
            (Datum::Boolean(a), Datum::Boolean(b)) => a.cmp(b),
            (Datum::Integer(a), Datum::Integer(b)) => a.cmp(b),
            (Datum::Numeric(a), Datum::Numeric(b)) => a.compare(b),
            (Datum::Float(a), Datum::Float(b)) => compare_floats(*a, *b),
            (Datum::Moment(a), Datum::Moment(b)) => a.cmp(b),
            (Datum::Text(a), Datum::Text(b)) => a.as_ref().cmp(b.as_ref()),
            _ => return None,
        })
    }

    /// As PostgreSQL writes a value of this type.
    pub fn text(self, data_type: DataType) -> Option<Cow<'a, str>> {
        Some(match (self, data_type) {
            (Datum::Null, _) => return None,
            (Datum::Text(text), _) => text,
            (Datum::Boolean(value), _) => if value { "t" } else { "f" }.into(),
            (Datum::Integer(value), _) => value.to_string().into(),
            (Datum::Numeric(value), _) => value.to_string().into(),
            (Datum::Float(value), _) => show_float(value, data_type == DataType::Float4).into(),
            (Datum::Moment(value), DataType::Time) => show_time(value).into(),
            (Datum::Moment(value), DataType::Date) => show_moment(value, None).into(),
            (Datum::Moment(value), _) => {
                show_moment(value, Some(if data_type == DataType::Timestamp { "" } else { "+00" })).into()
            }
        })
    }

    pub fn convert(self, from: DataType, to: DataType) -> Result<Self, Failure> {
        Ok(match (self, to) {
            (Datum::Integer(value), DataType::Int2 | DataType::Int4 | DataType::Int8) => to.integer(value)?,
            (Datum::Integer(value), DataType::Numeric) => Datum::Numeric(Numeric::of(value)),
            (Datum::Integer(value), DataType::Float4) => Datum::Float((value as f32).into()),
            (Datum::Integer(value), DataType::Float8) => Datum::Float(value as f64),
            (Datum::Numeric(value), DataType::Float4 | DataType::Float8) => match to.read(&value.to_string()) {
                Some(Datum::Float(float)) if float != 0.0 || value.compare(&Numeric::of(0)).is_eq() => {
                    Datum::Float(float)
                }
                _ => return Err(OUT_OF_RANGE),
            },
            (Datum::Float(value), DataType::Float4) => Datum::Float(to_single(value)?),
            (Datum::Moment(value), DataType::Date) if value.abs() != INFINITY => {
                Datum::Moment(value - value.rem_euclid(DAY))
            }
            (Datum::Boolean(value), DataType::Text) => Datum::Text(if value { "true" } else { "false" }.into()),
            (Datum::Text(Cow::Borrowed(text)), DataType::Text) if from == DataType::Char => {
                Datum::Text(text.trim_end_matches(' ').into())
            }
            (Datum::Text(text), DataType::Text) if from == DataType::Char => {
                Datum::Text(text.trim_end_matches(' ').to_owned().into())
            }
            (other, DataType::Text) => other.text(from).map_or(Datum::Null, Datum::Text),
            (other, _) => other,
        })
    }
}
