//! Values on their way from PostgreSQL's text to another database's column, and back.

mod digits;
mod fit;

use std::borrow::Cow;

use millrace_model::schema::BaseType;

use digits::Digits;
use millrace_model::money;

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

/// What the source's text of a value means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Boolean,
    Integer,
    Float,
    Numeric,
    /// With its fraction digits.
    Money(u8),
    /// An array of `money` that has not the usual fraction digits.
    Amounts(u8),
    Bytes,
    /// `character(n)`, whose trailing spaces mean nothing.
    Padded,
    Date,
    Time,
    Timestamp,
    Zoned,
    Text,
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
    /// With `trims`, it loses trailing spaces.
    Text {
        characters: usize,
        bytes: usize,
        trims: bool,
    },
    Labels(Vec<String>),
    /// With `fixed`, it pads shorter values.
    Bytes {
        most: usize,
        fixed: bool,
    },
    Date,
    /// Each with this many digits behind its seconds.
    Time(usize),
    Moment(usize),
    /// Any value. With `numeric`, text that looks like a number becomes one.
    Anything {
        numeric: bool,
    },
    /// Nothing is known of what it does to a value.
    Unknown,
}

impl Source {
    pub fn of_id(type_id: u32) -> Self {
        match type_id {
            16 => Source::Boolean,
            20 | 21 | 23 | 26 => Source::Integer,
            700 | 701 => Source::Float,
            1700 => Source::Numeric,
            money::TYPE_ID => Source::Money(money::USUAL_DIGITS),
            17 => Source::Bytes,
            1042 => Source::Padded,
            1082 => Source::Date,
            1083 => Source::Time,
            1114 => Source::Timestamp,
            1184 => Source::Zoned,
            _ => Source::Text,
        }
    }

    pub fn of(base: &BaseType) -> Self {
        match (base.fraction_digits, base.is_array) {
            (Some(digits), false) => Source::Money(digits),
            (Some(digits), true) => Source::Amounts(digits),
            (None, false) => Self::of_id(base.id),
            (None, true) => Source::Text,
        }
    }

    fn is_number(self) -> bool {
        matches!(self, Source::Boolean | Source::Integer | Source::Float | Source::Numeric | Source::Money(_))
    }

    /// Text that the source takes for a destination's value.
    pub(crate) fn text_of(self, cell: &Cell<'_>) -> Option<String> {
        Some(match (self, cell) {
            (_, Cell::Null) => return None,
            (Source::Boolean, Cell::Int(number @ (0 | 1))) => if *number == 1 { "t" } else { "f" }.into(),
            (Source::Bytes, Cell::Bytes(bytes)) => format!("\\x{}", hex::encode(bytes)),
            (Source::Zoned, Cell::Text(text)) if text.contains(' ') && !text.contains('+') => format!("{text}+00"),
            (Source::Money(digits) | Source::Amounts(digits), _) if digits != money::USUAL_DIGITS => {
                money::pinned_all(&cell.show(), digits)
            }
            _ => cell.show(),
        })
    }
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

    /// Null is empty.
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

    /// The most that it takes in a statement.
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
    /// Whether it is meant for such values at all.
    pub(crate) fn suits(&self, source: Source) -> bool {
        match self {
            Holds::Integer { .. } => matches!(source, Source::Boolean | Source::Integer | Source::Numeric),
            Holds::Decimal { .. } | Holds::Float { .. } => source.is_number(),
            Holds::Date => source == Source::Date,
            Holds::Time(_) => source == Source::Time,
            Holds::Moment(_) => matches!(source, Source::Date | Source::Timestamp | Source::Zoned),
            Holds::Text { .. } | Holds::Labels(_) | Holds::Bytes { .. } | Holds::Anything { .. } => true,
            Holds::Unknown => false,
        }
    }

    /// What was written, from what a driver has read. One may give every value as bytes.
    pub(crate) fn read(&self, cell: Cell<'static>, is_untyped: bool) -> Cell<'static> {
        let text = match cell {
            Cell::Bytes(_) if is_untyped && !matches!(self, Holds::Bytes { .. }) => cell.show(),
            Cell::Float(number) => return Cell::Float(number + 0.0),
            cell => return cell,
        };
        let number = match self {
            Holds::Integer { .. } => Some(text.parse().map_or_else(|_| Cell::Decimal(text.clone()), Cell::Int)),
            Holds::Decimal { .. } => Digits::parse(&text).map(|digits| Cell::Decimal(digits.plain())),
            Holds::Float { .. } => text.parse().ok().map(|number: f64| Cell::Float(number + 0.0)),
            _ => None,
        };
        number.unwrap_or(Cell::Text(text.into()))
    }
}
