//! An expression, and the values of a row to hold it against.

use millrace_model::{
    Value,
    schema::{ColumnTraits, Order},
};
use millrace_rules::Expression;

use crate::{APART, pieces};

/// Each with its type's id.
const COLUMNS: [(&str, u32); 10] = [
    ("i", 23),
    ("t", 25),
    ("n", 1700),
    ("f", 701),
    ("b", 16),
    ("d", 1082),
    ("s", 1114),
    ("z", 1184),
    ("u", 2950),
    ("l", 20),
];

pub(crate) fn run(input: &[u8]) -> bool {
    let mut pieces = pieces(input);
    let Some(Ok(text)) = pieces.next().map(str::from_utf8) else { return false };
    let row: Vec<Value<'_>> =
        pieces.map(Value::Text).chain(std::iter::repeat(Value::Null)).take(COLUMNS.len()).collect();
    let mut find = |name: &str| {
        let at = COLUMNS.iter().position(|(column, _)| *column == name).ok_or("there is no such column")?;
        Ok((at, ColumnTraits { base_type: COLUMNS[at].1, class: 'b', order: Order::Bytes, ..ColumnTraits::default() }))
    };
    let holds = Expression::compile(text, true, &mut find).is_ok_and(|filter| filter.holds(&row).is_ok());
    holds | Expression::compile(text, false, &mut find).is_ok_and(|computed| computed.text(&row).is_ok())
}

pub(crate) fn examples() -> Vec<Vec<u8>> {
    let row = "7|Zoë|19.90|1.5e10|t|2026-12-25|2026-12-25 09:30:00|2026-12-25 09:30:00.5+00|00000000-0000-0000-0000-000000000001|-9";
    let expressions = [
        "i > 0 and not (t like 'Z_%' or t is null)",
        "n * 1.2 - i / 3 + l % 2",
        "f between 1e3 and 2e20 and b",
        "d < '2027-01-01' and s >= '2026-01-01 00:00' and z <> '2026-01-01T00:00:00Z'",
        "coalesce(t, 'x') || '!'",
        "u in ('00000000-0000-0000-0000-000000000001') or i not in (1, 2)",
    ];
    let example =
        |text: &str| [text].into_iter().chain(row.split('|')).map(str::as_bytes).collect::<Vec<_>>().join(&APART);
    expressions.map(example).into()
}
