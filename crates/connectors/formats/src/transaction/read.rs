//! Reads the format `transaction`. Unknown fields are ignored.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MessageKind {
    Transaction,
    Load,
    Status,
    Reply,
}

#[derive(Deserialize)]
pub struct Message<'a> {
    #[serde(rename = "type")]
    pub kind: MessageKind,
    pub subscription: Option<String>,
    pub stream_id: Option<String>,
    pub sequence: Option<u64>,
    pub after_sequence: Option<u64>,
    pub part: Option<u64>,
    pub last: Option<bool>,
    pub committed_at: Option<String>,
    pub state: Option<String>,
    #[serde(default)]
    pub resend: bool,
    #[serde(default)]
    pub partial: bool,
    #[serde(borrow)]
    pub changes: Option<Vec<Entry<'a>>>,
    /// These four describe a load's table.
    pub table: Option<String>,
    table_id: Option<u32>,
    columns: Option<Vec<ColumnEntry>>,
    primary_key: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    Insert,
    Update,
    Delete,
    Truncate,
    Message,
    Schema,
}

#[derive(Deserialize)]
pub struct Entry<'a> {
    pub op: Operation,
    pub table: Option<String>,
    #[serde(borrow)]
    pub key: Option<Fields<'a>>,
    #[serde(borrow)]
    pub before: Option<Fields<'a>>,
    #[serde(borrow)]
    pub after: Option<Fields<'a>>,
    #[serde(default)]
    pub before_text: BTreeMap<String, String>,
    #[serde(default)]
    pub after_text: BTreeMap<String, String>,
    prefix: Option<String>,
    content: Option<String>,
    encoding: Option<String>,
    pub command: Option<String>,
    table_id: Option<u32>,
    columns: Option<Vec<ColumnEntry>>,
    primary_key: Option<Vec<String>>,
    pub former_name: Option<String>,
    #[serde(default)]
    pub dropped: bool,
    #[serde(default)]
    pub left: bool,
    #[serde(default)]
    pub reload: bool,
}

#[derive(Deserialize)]
pub struct ColumnEntry {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub number: Option<i32>,
    pub fill: Option<String>,
    pub fraction_digits: Option<u8>,
}

/// What a load or a schema change says of its table.
pub struct TableHeader<'a> {
    pub id: Option<u32>,
    pub columns: &'a [ColumnEntry],
    pub key: &'a [String],
}

fn table_entry<'a>(
    id: Option<u32>,
    columns: &'a Option<Vec<ColumnEntry>>,
    key: &'a Option<Vec<String>>,
) -> Option<TableHeader<'a>> {
    Some(TableHeader { id, columns: columns.as_ref()?, key: key.as_deref().unwrap_or_default() })
}

impl<'a> Message<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, String> {
        serde_json::from_slice(bytes).map_err(|error| {
            // The error's text could show a value that a rule is to hide.
            let text = error.to_string();
            let expected = text.split_once(", expected ").filter(|_| text.starts_with("invalid"));
            expected.map_or(text.clone(), |(_, rest)| format!("expected {rest}")).chars().take(300).collect()
        })
    }

    pub fn described(&self) -> Option<TableHeader<'_>> {
        table_entry(self.table_id, &self.columns, &self.primary_key)
    }
}

impl Entry<'_> {
    pub fn described(&self) -> Option<TableHeader<'_>> {
        table_entry(self.table_id, &self.columns, &self.primary_key)
    }

    /// The prefix and the content of an application's message.
    pub fn message(&self) -> Option<(&str, Cow<'_, [u8]>)> {
        let (prefix, content) = self.prefix.as_ref().zip(self.content.as_ref())?;
        match self.encoding.as_deref() {
            None => Some((prefix, content.as_bytes().into())),
            Some("base64") => {
                Some((prefix, base64::Engine::decode(&base64::prelude::BASE64_STANDARD, content).ok()?.into()))
            }
            Some(_) => None,
        }
    }
}

/// A row's values, in the order in which they were written.
pub struct Fields<'a>(pub Vec<(String, &'a RawValue)>);

impl<'a> Fields<'a> {
    /// `likely` is the index at which the column usually is.
    pub fn get(&self, name: &str, likely: usize) -> Option<&'a RawValue> {
        let has_name = |(column_name, _): &&(String, _)| column_name == name;
        self.0.get(likely).filter(has_name).or_else(|| self.0.iter().find(has_name)).map(|(_, value)| *value)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Fields<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct InOrder;
        impl<'de> Visitor<'de> for InOrder {
            type Value = Fields<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object of columns and their values")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Fields<'de>, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Fields)
            }
        }
        deserializer.deserialize_map(InOrder)
    }
}
