//! The definitions as a JSON Schema, with the forms of the values that are read by hand.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings, json_schema};

use super::{Agents, Definitions, Interval, KafkaOptions, MaxBacklog, ResendWindow, Secret, Size, Subscriber, Topic};
use crate::{After, ColumnPattern, Pattern, Target, Url};

/// For editors and linters of the definitions file, most of which read draft 7.
pub fn json_schema() -> Schema {
    SchemaSettings::draft07().into_generator().into_root_schema_for::<Definitions>()
}

macro_rules! written_as {
    ($($($kind:ty),+ => $schema:tt)+) => {$($(
        impl JsonSchema for $kind {
            fn schema_name() -> Cow<'static, str> {
                stringify!($kind).into()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )+)+};
}

written_as! {
    Url => { "type": "string", "minLength": 1, "description": "postgres://, mysql://, sqlite:, kafka://, file:, mailbox: or null:" }
    Pattern => { "type": "string", "minLength": 1, "description": "schema.table, with * and ?" }
    ColumnPattern => { "type": "string", "minLength": 3, "description": "schema.table.column, with * and ?" }
    Target => { "type": "string", "minLength": 1, "description": "A table's or a procedure's name at the destination" }
    Topic => { "type": "string", "pattern": "^[A-Za-z0-9._-]{1,200}$" }
    Secret => { "type": "string", "minLength": 1, "description": "${secret:NAME}, or the value itself" }
    After => { "type": "string", "minLength": 1, "description": "A position such as 0/16B3748" }
    Interval, ResendWindow => { "type": "string", "minLength": 1, "description": "A duration such as 30s or 2h" }
    Size, MaxBacklog => { "type": ["integer", "string"], "minimum": 0, "description": "Bytes, or a size such as 1 MB" }
    Subscriber => { "type": ["string", "integer", "array"], "description": "A value of subscribe_by, or a list" }
    Agents => { "type": "integer", "minimum": 1, "maximum": Agents::MOST }
    KafkaOptions => { "type": "object", "description": "librdkafka's properties" }
}
