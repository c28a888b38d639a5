//! The one classification of types.

use crate::{oid, value::money::USUAL_DIGITS};

/// What a value's text means. Among numbers and among moments, each converts to the later ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DataType {
    Int2,
    Int4,
    Int8,
    Numeric,
    Float4,
    Float8,
    Date,
    Timestamp,
    Timestamptz,
    Varchar,
    Text,
    /// `char(n)`, whose trailing spaces do not count.
    Char,
    Boolean,
    Time,
    Uuid,
    /// An unsigned integer of 32 bits.
    Oid,
    /// With the fraction digits of its currency.
    Money(u8),
    Bytes,
    Json,
    Jsonb,
    /// With its id at the source.
    Enum(u32),
    Composite,
    /// Only its native type says more. Its values are passed on as text.
    Other,
}

/// Each type with its id, and its name in standard SQL.
const BUILT_IN: [(DataType, u32, &str); 20] = [
    (DataType::Boolean, oid::BOOL, "boolean"),
    (DataType::Int8, oid::INT8, "bigint"),
    (DataType::Int2, oid::INT2, "smallint"),
    (DataType::Int4, oid::INT4, "integer"),
    (DataType::Text, oid::TEXT, "text"),
    (DataType::Float4, oid::FLOAT4, "real"),
    (DataType::Float8, oid::FLOAT8, "double precision"),
    (DataType::Char, oid::BPCHAR, "bpchar"),
    (DataType::Varchar, oid::VARCHAR, "character varying"),
    (DataType::Date, oid::DATE, "date"),
    (DataType::Time, oid::TIME, "time without time zone"),
    (DataType::Timestamp, oid::TIMESTAMP, "timestamp without time zone"),
    (DataType::Timestamptz, oid::TIMESTAMPTZ, "timestamp with time zone"),
    (DataType::Numeric, oid::NUMERIC, "numeric"),
    (DataType::Uuid, oid::UUID, "uuid"),
    (DataType::Oid, oid::OID, "oid"),
    (DataType::Money(USUAL_DIGITS), oid::MONEY, "money"),
    (DataType::Bytes, oid::BYTEA, "bytea"),
    (DataType::Json, oid::JSON, "json"),
    (DataType::Jsonb, oid::JSONB, "jsonb"),
];

impl DataType {
    pub fn of_id(id: u32) -> Self {
        BUILT_IN.iter().find(|(_, known, _)| *known == id).map_or(Self::Other, |(data_type, ..)| *data_type)
    }

    /// The id and the name of the built-in type that takes its values.
    pub fn column_type(self) -> (u32, &'static str) {
        let found = BUILT_IN.iter().find(|(known, ..)| std::mem::discriminant(known) == std::mem::discriminant(&self));
        found.map_or((oid::TEXT, "text"), |(_, id, name)| (*id, name))
    }

    pub fn is_integer(self) -> bool {
        self <= Self::Int8
    }

    /// An integer or a decimal.
    pub fn is_exact_number(self) -> bool {
        self <= Self::Numeric
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Float4 | Self::Float8)
    }

    pub fn is_number(self) -> bool {
        self <= Self::Float8
    }

    pub fn is_moment(self) -> bool {
        (Self::Date..=Self::Timestamptz).contains(&self)
    }

    pub fn is_text(self) -> bool {
        (Self::Varchar..=Self::Char).contains(&self)
    }

    pub fn is_json(self) -> bool {
        matches!(self, Self::Json | Self::Jsonb)
    }

    /// Whether both are exact numbers, and the other has all of this one's values and more.
    pub fn is_narrower_than(self, other: Self) -> bool {
        self < other && other.is_exact_number()
    }
}
