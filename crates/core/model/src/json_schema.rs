//! The JSON Schemas of values that have a parser of their own.

use crate::{
    name::{ColumnPattern, Pattern, Target, Topic},
    position::After,
    secret::Secret,
    settings::Size,
    url::Url,
};

/// Gives each type before `=>` the schema after it.
#[macro_export]
macro_rules! written_as {
    ($($($kind:ty),+ => $schema:tt)+) => {$($(
        impl schemars::JsonSchema for $kind {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($kind).into()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    )+)+};
}

written_as! {
    Topic => { "type": "string", "pattern": "^[A-Za-z0-9._-]{1,200}$" }
    Url => { "type": "string", "minLength": 1, "description": "postgres://, mysql://, sqlite:, kafka://, file:, mailbox: or null:" }
    Pattern => { "type": "string", "minLength": 1, "description": "schema.table, with * and ?" }
    ColumnPattern => { "type": "string", "minLength": 3, "description": "schema.table.column, with * and ?" }
    Target => { "type": "string", "minLength": 1, "description": "A table's or a procedure's name at the destination" }
    Secret => { "type": "string", "minLength": 1, "description": "${secret:NAME}, or the value itself" }
    After => { "type": "string", "minLength": 1, "description": "A position such as 0/16B3748" }
    Size => { "type": ["integer", "string"], "minimum": 0, "description": "Bytes, or a size such as 1 MB" }
}
