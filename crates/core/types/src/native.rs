//! A column's type as its source has it.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::{data_type::DataType, oid, value::money};

/// Each type with its id, its array's id, its name in the catalog and its name in SQL.
#[rustfmt::skip]
const BUILT_IN: [(u32, u32, &str, &str); 47] = [
    (16, 1000, "bool", "boolean"), (17, 1001, "bytea", "bytea"), (19, 1003, "name", "name"), (20, 1016, "int8", "bigint"),
    (21, 1005, "int2", "smallint"), (23, 1007, "int4", "integer"), (oid::TEXT, 1009, "text", "text"), (26, 1028, "oid", "oid"),
    (114, 199, "json", "json"), (142, 143, "xml", "xml"), (600, 1017, "point", "point"), (601, 1018, "lseg", "lseg"),
    (602, 1019, "path", "path"), (603, 1020, "box", "box"), (604, 1027, "polygon", "polygon"), (628, 629, "line", "line"),
    (650, 651, "cidr", "cidr"), (700, 1021, "float4", "real"), (701, 1022, "float8", "double precision"),
    (718, 719, "circle", "circle"), (774, 775, "macaddr8", "macaddr8"), (790, 791, "money", "money"),
    (829, 1040, "macaddr", "macaddr"), (869, 1041, "inet", "inet"), (1042, 1014, "bpchar", "character"),
    (1043, 1015, "varchar", "character varying"), (1082, 1182, "date", "date"), (1083, 1183, "time", "time"),
    (1114, 1115, "timestamp", "timestamp"), (1184, 1185, "timestamptz", "timestamptz"), (1186, 1187, "interval", "interval"),
    (1266, 1270, "timetz", "timetz"), (1560, 1561, "bit", "bit"), (1562, 1563, "varbit", "bit varying"),
    (1700, 1231, "numeric", "numeric"), (2950, 2951, "uuid", "uuid"), (3220, 3221, "pg_lsn", "pg_lsn"),
    (3614, 3643, "tsvector", "tsvector"), (3615, 3645, "tsquery", "tsquery"), (3802, 3807, "jsonb", "jsonb"),
    (3904, 3905, "int4range", "int4range"), (3906, 3907, "numrange", "numrange"), (3908, 3909, "tsrange", "tsrange"),
    (3910, 3911, "tstzrange", "tstzrange"), (3912, 3913, "daterange", "daterange"), (3926, 3927, "int8range", "int8range"),
    (4072, 4073, "jsonpath", "jsonpath"),
];

/// A length or a precision is kept as a modifier this much greater.
const HEADER: i32 = 4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnType {
    #[serde(flatten)]
    pub base: NativeType,
    /// Set for an enum.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Vec<String>>,
}

impl ColumnType {
    /// A type that is not built in counts as text.
    pub fn of_id(id: u32, modifier: i32) -> Self {
        let (element_id, array, name, _) =
            BUILT_IN.into_iter().find(|entry| entry.0 == id || entry.1 == id).unwrap_or((oid::TEXT, 1009, "text", ""));
        Self {
            base: NativeType {
                id: element_id,
                name: name.into(),
                modifier,
                is_array: id == array,
                fraction_digits: None,
            },
            labels: None,
        }
    }

    /// Reads what [`ColumnType::sql`] writes, and the catalog's names. No text of it reaches a database.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase().replace(" without time zone", "");
        let (text, is_array) = text.strip_suffix("[]").map_or((&*text, false), |text| (text, true));
        let (name, numbers) = text.strip_suffix(')').map_or(Some((text, "")), |text| text.split_once('('))?;
        let name = match name.trim() {
            "int" => "integer",
            "decimal" => "numeric",
            "timestamp with time zone" => "timestamptz",
            other => other,
        };
        let (id, _, name, _) = BUILT_IN.into_iter().find(|entry| entry.2 == name || entry.3 == name)?;
        let numbers = numbers
            .split_terminator(',')
            .map(|number| number.trim().parse::<i32>().ok().filter(|number| number.abs() <= 10_485_760));
        let modifier = match (name, &numbers.collect::<Option<Vec<_>>>()?[..]) {
            (_, []) => -1,
            ("bpchar" | "varchar", [length @ 1..=i32::MAX]) => length + HEADER,
            ("numeric", [precision @ 1..=1000]) => (precision << 16) + HEADER,
            ("numeric", [precision @ 1..=1000, scale @ -1000..=1000]) => (precision << 16 | scale & 0x7ff) + HEADER,
            ("bit" | "varbit", [modifier @ 1..=i32::MAX])
            | ("time" | "timetz" | "timestamp" | "timestamptz", [modifier @ 0..=6]) => *modifier,
            _ => return None,
        };
        Some(Self {
            base: NativeType { id, name: name.into(), modifier, is_array, fraction_digits: None },
            labels: None,
        })
    }

    fn built_in(&self) -> (u32, u32, &'static str, &'static str) {
        BUILT_IN.into_iter().find(|entry| entry.0 == self.base.id).unwrap_or((oid::TEXT, 1009, "text", "text"))
    }

    pub fn is_built_in(&self) -> bool {
        self.built_in().0 == self.base.id
    }

    /// The id of the built-in type which takes its values.
    pub fn id(&self) -> u32 {
        let (element_id, array, ..) = self.built_in();
        if self.base.is_array { array } else { element_id }
    }

    /// `None` unless the modifier has them, as that of `numeric(p,s)` does.
    pub fn precision_and_scale(&self) -> Option<(i32, i32)> {
        let modifier = Some(self.base.modifier - HEADER).filter(|modifier| *modifier >= 0)?;
        Some((modifier >> 16, ((modifier & 0x7ff) ^ 1024) - 1024))
    }

    /// The built-in type which takes its values.
    pub fn sql(&self) -> String {
        let (.., name, sql) = self.built_in();
        let modifier = self.base.modifier;
        let element_sql = match (name, self.precision_and_scale()) {
            ("numeric", Some((precision, scale))) => format!("{sql}({precision},{scale})"),
            // Their usual names mean a length of one.
            ("bpchar", _) if modifier < 0 => name.into(),
            ("bit", _) if modifier < 0 => "bit varying".into(),
            ("bpchar" | "varchar", _) if modifier >= 0 => format!("{sql}({})", modifier - HEADER),
            ("bit" | "varbit" | "time" | "timetz" | "timestamp" | "timestamptz", _) if modifier >= 0 => {
                format!("{sql}({modifier})")
            }
            _ => sql.into(),
        };
        if self.base.is_array { element_sql + "[]" } else { element_sql }
    }

    /// The text as consumers get it: with the amounts of `money` that its pinned text would misstate.
    pub fn shown<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        match self.base.fraction_digits {
            Some(digits) => money::amounts(&String::from_utf8_lossy(text), digits).into_owned().into_bytes().into(),
            None => text.into(),
        }
    }

    /// What stands between the values of its arrays.
    pub fn delimiter(&self) -> u8 {
        if self.base.name == "box" { b';' } else { b',' }
    }
}

/// A column's type without domains; for an array, that of its elements.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NativeType {
    pub id: u32,
    /// As in `pg_type.typname`, by which an extension's types are known.
    pub name: String,
    pub modifier: i32,
    pub is_array: bool,
    /// Set for `money` whose currency has not the usual two.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fraction_digits: Option<u8>,
}

impl NativeType {
    /// For an array, the data type of its elements.
    pub fn data_type(&self) -> DataType {
        match DataType::of_id(self.id) {
            DataType::Money(_) => DataType::Money(self.money_digits()),
            other => other,
        }
    }

    pub fn money_digits(&self) -> u8 {
        self.fraction_digits.unwrap_or(money::USUAL_DIGITS)
    }

    /// Whether each of its values is one of the other's, too.
    pub fn widens_to(&self, other: &Self) -> bool {
        let is_limitless = other.modifier < 0;
        // The lower half of a numeric's modifier is its scale, and an interval's has no order.
        let is_comparable = if self.id == oid::NUMERIC {
            self.modifier as u16 == other.modifier as u16
        } else {
            self.name != "interval"
        };
        let is_longer = is_comparable && (0..=other.modifier).contains(&self.modifier);
        let is_wider = is_limitless && DataType::of_id(self.id).is_narrower_than(DataType::of_id(other.id));
        self == other
            || other.id == oid::TEXT && !other.is_array
            || self.is_array == other.is_array && (is_wider || self.id == other.id && (is_limitless || is_longer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_reads_back_and_nothing_else_is_a_type() {
        for name in [
            "numeric(10,2)",
            "numeric(3,-2)[]",
            "character varying(5)",
            "bpchar",
            "timestamptz(0)",
            "bit(9)",
            "double precision[]",
        ] {
            assert_eq!(ColumnType::parse(name).unwrap().sql(), name);
        }
        for name in ["int; DROP TABLE x", "text(5)", "numeric(99999999999)", "mood", "varchar(0)", "int)"] {
            assert_eq!(ColumnType::parse(name), None, "{name}");
        }
    }
}
