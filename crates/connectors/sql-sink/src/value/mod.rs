//! Values on their way from PostgreSQL's text to another database's column, and back.

mod fit;

use std::borrow::Cow;

use millrace_types::{
    DataType, NativeType,
    value::{Numeric, money},
};

/// A value as a destination has it. Two are equal exactly if a column holds them alike.
#[derive(Clone, Debug, PartialEq)]
pub enum Cell<'a> {
    Null,
    Int(i64),
    Float(f64),
    /// In plain digits.
    Decimal(String),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
}

/// What a column keeps unchanged.
#[derive(Clone, Debug, PartialEq)]
pub enum Holds {
    Integer {
        least: i128,
        most: i128,
    },
    Decimal {
        precision: i64,
        scale: i64,
    },
    Float {
        single: bool,
        scale: Option<i64>,
        infinite: bool,
    },
    /// With `trims`, the column loses trailing spaces.
    Text {
        characters: usize,
        bytes: usize,
        trims: bool,
    },
    Labels(Vec<String>),
    /// With `fixed`, the column pads shorter values.
    Bytes {
        most: usize,
        fixed: bool,
    },
    Date,
    /// `Time` and `Moment` (a timestamp) keep this many fractional digits of a second.
    Time(usize),
    Moment(usize),
    /// Any value. With `numeric`, text that looks like a number becomes one.
    Anything {
        numeric: bool,
    },
    /// Nothing is known of what the column does to a value.
    Unknown,
}

impl<'a> Cell<'a> {
    pub fn text(text: &'a str) -> Self {
        Cell::Text(text.into())
    }

    pub fn into_owned(self) -> Cell<'static> {
        match self {
            Cell::Null => Cell::Null,
            Cell::Int(number) => Cell::Int(number),
            Cell::Float(number) => Cell::Float(number),
            Cell::Decimal(digits) => Cell::Decimal(digits),
            Cell::Text(text) => Cell::Text(text.into_owned().into()),
            Cell::Bytes(bytes) => Cell::Bytes(bytes.into_owned().into()),
        }
    }

    /// NULL becomes an empty string.
    pub fn show(&self) -> String {
        match self {
            Cell::Null => String::new(),
            Cell::Int(number) => number.to_string(),
            Cell::Float(number) => format!("{number:?}"),
            Cell::Decimal(digits) => digits.clone(),
            Cell::Text(text) => text.to_string(),
            Cell::Bytes(bytes) => String::from_utf8_lossy(bytes).into_owned(),
        }
    }

    /// The most bytes that the value takes in a statement.
    pub(crate) fn size(&self) -> usize {
        match self {
            Cell::Text(text) => text.len() + 3,
            Cell::Bytes(bytes) => 2 * bytes.len() + 4,
            Cell::Decimal(digits) => digits.len() + 1,
            Cell::Null | Cell::Int(_) | Cell::Float(_) => 12,
        }
    }
}

impl Holds {
    /// Whether the column is meant for such values at all.
    pub(crate) fn suits(&self, source: SentType) -> bool {
        match self {
            Holds::Integer { .. } => matches!(
                source.data_type,
                DataType::Boolean
                    | DataType::Int2
                    | DataType::Int4
                    | DataType::Int8
                    | DataType::Oid
                    | DataType::Numeric
            ),
            Holds::Decimal { .. } | Holds::Float { .. } => source.is_number(),
            Holds::Date => source.data_type == DataType::Date,
            Holds::Time(_) => source.data_type == DataType::Time,
            Holds::Moment(_) => {
                matches!(source.data_type, DataType::Date | DataType::Timestamp | DataType::Timestamptz)
            }
            Holds::Text { .. } | Holds::Labels(_) | Holds::Bytes { .. } | Holds::Anything { .. } => true,
            Holds::Unknown => false,
        }
    }

    /// What was written, from what a driver has read. A driver may give every value as bytes.
    pub(crate) fn read(&self, cell: Cell<'static>, is_untyped: bool) -> Cell<'static> {
        let text = match cell {
            Cell::Bytes(_) if is_untyped && !matches!(self, Holds::Bytes { .. }) => cell.show(),
            Cell::Float(number) => return Cell::Float(number + 0.0),
            cell => return cell,
        };
        let number = match self {
            Holds::Integer { .. } => Some(text.parse().map_or_else(|_| Cell::Decimal(text.clone()), Cell::Int)),
            Holds::Decimal { .. } => {
                Numeric::parse_finite(&text).map(Numeric::trimmed).map(|digits| Cell::Decimal(digits.to_string()))
            }
            Holds::Float { .. } => text.parse().ok().map(|number: f64| Cell::Float(number + 0.0)),
            _ => None,
        };
        number.unwrap_or(Cell::Text(text.into()))
    }
}

/// The type of a column's values, as far as these databases can tell types apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SentType {
    /// An array's is [`DataType::Other`].
    pub data_type: DataType,
    /// Set for `money` and its arrays, if the currency does not have the usual two fraction digits.
    fraction_digits: Option<u8>,
}

impl SentType {
    pub fn of_id(type_id: u32) -> Self {
        Self { data_type: DataType::of_id(type_id), fraction_digits: None }
    }

    pub fn of(native: &NativeType) -> Self {
        Self {
            data_type: if native.is_array { DataType::Other } else { native.data_type() },
            fraction_digits: native.fraction_digits,
        }
    }

    /// Whether a value that has been stored for the one type is also right for the other.
    pub(crate) fn is_stored_as(self, other: Self) -> bool {
        let family = |data_type: DataType| match data_type {
            DataType::Int2 | DataType::Int4 | DataType::Oid => DataType::Int8,
            DataType::Float4 => DataType::Float8,
            DataType::Varchar | DataType::Uuid | DataType::Json | DataType::Jsonb | DataType::Other => DataType::Text,
            other => other,
        };
        family(self.data_type) == family(other.data_type) && self.fraction_digits == other.fraction_digits
    }

    fn is_number(self) -> bool {
        self.data_type.is_number() || matches!(self.data_type, DataType::Boolean | DataType::Oid | DataType::Money(_))
    }

    /// Text that the source takes for a destination's value.
    pub(crate) fn text_of(self, cell: &Cell<'_>) -> Option<String> {
        Some(match (self.data_type, cell) {
            (_, Cell::Null) => return None,
            (DataType::Boolean, Cell::Int(number @ (0 | 1))) => if *number == 1 { "t" } else { "f" }.into(),
            (DataType::Bytes, Cell::Bytes(bytes)) => format!("\\x{}", hex::encode(bytes)),
            (DataType::Timestamptz, Cell::Text(text)) if text.contains(' ') && !text.contains('+') => {
                format!("{text}+00")
            }
            _ if let Some(digits) = self.fraction_digits => money::pinned_all(&cell.show(), digits),
            _ => cell.show(),
        })
    }
}
