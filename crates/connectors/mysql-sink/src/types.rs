//! The type map, and what each of MySQL's types holds. No I/O.

use millrace_sql_sink::{Holds, SentType, Wanted};
use millrace_types::{DataType, oid};

/// The most bytes in an index's key, at four to a character.
pub(crate) const KEY_BYTES: usize = 3072;
/// No number, date or time takes more.
pub(crate) const FIXED_BYTES: usize = 32;
/// What the columns of limited length may take of a row's 65,535 bytes, and of the 8,126 that must stay on its page.
const ROW_BYTES: usize = 40_000;
const PAGE_BYTES: usize = 4000;
const LONGEST_VARCHAR: usize = 2000;

/// The fixed-size type, for all but text and bytes.
fn fixed(wanted: &Wanted) -> Option<String> {
    let digits = if wanted.base.modifier < 0 { 6 } else { wanted.base.modifier };
    Some(match SentType::of(&wanted.base).data_type {
        DataType::Boolean => "tinyint(1)".into(),
        DataType::Int2 => "smallint".into(),
        DataType::Int4 => "int".into(),
        DataType::Int8 | DataType::Oid => "bigint".into(),
        DataType::Float4 | DataType::Float8 => "double".into(),
        DataType::Money(digits) => format!("decimal(19,{digits})"),
        DataType::Numeric => {
            let (precision, scale) = wanted.precision_and_scale().unwrap_or((65, 30));
            let (precision, scale) = (precision.max(scale) - scale.min(0), scale.max(0));
            return (precision <= 65 && scale <= 30).then(|| format!("decimal({precision},{scale})"));
        }
        DataType::Date => "date".into(),
        DataType::Time => format!("time({digits})"),
        DataType::Timestamp | DataType::Timestamptz => format!("datetime({digits})"),
        _ => return None,
    })
}

/// The most characters that a value has.
fn length(wanted: &Wanted) -> Option<usize> {
    match SentType::of(&wanted.base).data_type {
        DataType::Uuid => Some(36),
        DataType::Varchar | DataType::Char => usize::try_from(wanted.base.modifier - 4).ok(),
        _ => None,
    }
}

/// The columns' types, without their collation.
pub(crate) fn types(columns: &[Wanted]) -> Vec<String> {
    let key = || columns.iter().filter(|column| column.is_key);
    let is_short = |column: &Wanted| length(column).is_some_and(|length| length <= 64);
    let taken: usize = key()
        .map(|column| {
            if fixed(column).is_some() {
                FIXED_BYTES
            } else {
                4 * length(column).filter(|_| is_short(column)).unwrap_or(0)
            }
        })
        .sum();
    let share = KEY_BYTES.saturating_sub(taken)
        / key().filter(|column| fixed(column).is_none() && !is_short(column)).count().max(1);
    let mut row = 0;
    let mut page = 0;
    let kind = |column: &Wanted| {
        let source = SentType::of(&column.base);
        let limited = |length: usize| match length {
            ..=255 if source.data_type == DataType::Char || column.base.id == oid::UUID => format!("char({length})"),
            _ => format!("varchar({length})"),
        };
        match (fixed(column), length(column)) {
            (Some(kind), _) => kind,
            _ if source.data_type == DataType::Bytes => {
                if column.is_key {
                    format!("varbinary({share})")
                } else {
                    "longblob".into()
                }
            }
            (_, Some(length)) if column.is_key && (is_short(column) || length <= share / 4) => limited(length),
            _ if column.is_key => format!("varchar({})", share / 4),
            (_, Some(length @ ..=LONGEST_VARCHAR)) => {
                // InnoDB can move only longer values off the page.
                row += 4 * length;
                if length < 64 {
                    page += 4 * length;
                }
                if row <= ROW_BYTES && page <= PAGE_BYTES { limited(length) } else { "longtext".into() }
            }
            _ => "longtext".into(),
        }
    };
    columns.iter().map(kind).collect()
}

/// `declared` is as the information schema has it.
pub(crate) fn holds(declared: &str) -> Holds {
    let name = declared.split(['(', ' ']).next().unwrap_or_default();
    let inside = declared.split_once('(').and_then(|(_, rest)| rest.rsplit_once(')')).map_or("", |(inside, _)| inside);
    let numbers: Vec<usize> = inside.split(',').filter_map(|number| number.parse().ok()).collect();
    let first = numbers.first().copied().unwrap_or(0);
    let scale = numbers.get(1).map(|scale| *scale as i64);
    let integer = |bits: usize, is_signed: bool| {
        let least = if is_signed { -(1 << (bits - 1)) } else { 0 };
        Holds::Integer { least, most: least + (1 << bits) - 1 }
    };
    let signed = |bits| integer(bits, !declared.contains("unsigned"));
    let large = |prefix: &str| {
        [("tiny", 8), ("medium", 24), ("long", 32)]
            .iter()
            .find(|(size, _)| *size == prefix)
            .map_or(16, |(_, bits)| *bits)
    };
    let text = |characters, bytes, trims| Holds::Text { characters, bytes, trims };
    match name {
        "tinyint" => signed(8),
        "smallint" => signed(16),
        "mediumint" => signed(24),
        "int" => signed(32),
        "bigint" => signed(64),
        "bit" => integer(first.clamp(1, 64), false),
        "decimal" => Holds::Decimal { precision: first as i64, scale: scale.unwrap_or(0) },
        "float" | "double" => Holds::Float { single: name == "float", scale, infinite: false },
        "char" | "varchar" => text(first, usize::MAX, name == "char"),
        "uuid" => text(36, 36, false),
        "enum" => {
            let labels =
                inside.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')).unwrap_or_default().split("','");
            Holds::Labels(labels.map(|label| label.replace("''", "'").replace(r"\\", r"\")).collect())
        }
        "binary" | "varbinary" => Holds::Bytes { most: first, fixed: name == "binary" },
        "date" => Holds::Date,
        "time" => Holds::Time(first),
        "datetime" | "timestamp" => Holds::Moment(first),
        _ if let Some(prefix) = name.strip_suffix("text") => text(usize::MAX, (1 << large(prefix)) - 1, false),
        _ if let Some(prefix) = name.strip_suffix("blob") => {
            Holds::Bytes { most: (1 << large(prefix)) - 1, fixed: false }
        }
        _ => Holds::Unknown,
    }
}
