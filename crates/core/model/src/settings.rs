//! Values of definitions that travel through the pipeline.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::Error};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnConflict {
    #[default]
    Stop,
    Force,
    Ignore,
}

/// How a stream comes by the rows that were there before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LoadMode {
    #[default]
    Auto,
    /// An operator copies its first tables.
    Manual,
    /// The destination has them, or does not need them.
    None,
}

/// What the audit log says of each transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AuditLevel {
    #[default]
    Off,
    /// That it was assigned to a stream, delivered and completed.
    Delivery,
    /// Also that it was captured, and what rules filtered out.
    All,
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Bytes, as a number or with a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Size(pub u64);

/// The text of a string, a number or a boolean.
pub fn scalar(value: serde_json::Value) -> Option<String> {
    match value {
        serde_json::Value::String(text) => Some(text),
        other => (other.is_number() || other.is_boolean()).then(|| other.to_string()),
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let size = scalar(Deserialize::deserialize(deserializer)?)
            .and_then(|text| text.trim().parse::<bytesize::ByteSize>().ok());
        size.map(|size| Self(size.0))
            .ok_or_else(|| D::Error::custom("write a number of bytes, or a size such as \"1 MB\""))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bytesize::ByteSize(self.0).display().si().fmt(f)
    }
}
