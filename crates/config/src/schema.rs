//! The definitions as a JSON Schema, including the types that have custom deserializers.

use schemars::{Schema, generate::SchemaSettings};

use crate::{Agents, Definitions, Interval, KafkaOptions, MaxBacklog, ResendWindow, Subscriber};

/// For editors and linters of the definitions file, most of which read draft 7.
pub fn json_schema() -> Schema {
    SchemaSettings::draft07().into_generator().into_root_schema_for::<Definitions>()
}

millrace_model::written_as! {
    Interval, ResendWindow => { "type": "string", "minLength": 1, "description": "A duration such as 30s or 2h" }
    MaxBacklog => { "type": ["integer", "string"], "minimum": 0, "description": "Bytes, or a size such as 1 MB" }
    Subscriber => { "type": ["string", "integer", "array"], "description": "A value of subscribe_by, or a list" }
    Agents => { "type": "integer", "minimum": 1, "maximum": Agents::MOST }
    KafkaOptions => { "type": "object", "description": "librdkafka's properties" }
}
