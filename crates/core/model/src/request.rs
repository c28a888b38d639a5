//! What a consumer, or an operator, can ask of a stream that goes to topics or files.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use crate::{Pattern, spelling::explain};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Asking {
    #[default]
    Status,
    Load,
    Resend,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Request {
    /// A string or a number, which the reply repeats.
    #[schemars(default)]
    pub id: Json,
    pub request: Asking,
    /// `SUBSCRIPTION/DESTINATION` or `SUBSCRIPTION`, where several streams share a topic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stream: Option<String>,
    /// The tables to load; all if empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<Pattern>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<Vec<Json>>,
    #[serde(default, rename = "where", skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    #[serde(default, alias = "name", skip_serializing_if = "Option::is_none")]
    pub named: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sequence: Option<u64>,
}

impl Request {
    const LARGEST: usize = 64 << 10;
    const LONGEST_ID: usize = 200;

    /// The error has the id, if one can be read.
    pub fn parse(message: &[u8]) -> Result<Self, (Json, String)> {
        #[derive(Deserialize)]
        struct Identified {
            id: Json,
        }
        let is_id = |id: &Json| (id.is_string() || id.is_number()) && id.to_string().len() <= Self::LONGEST_ID;
        let id = serde_json::from_slice(message).map(|Identified { id }| id).ok().filter(is_id);
        let refusal = |why: &str| (id.clone().unwrap_or_default(), why.chars().take(500).collect());
        if message.len() > Self::LARGEST {
            return Err(refusal(&format!("a request has at most {} bytes; ask for less at a time", Self::LARGEST)));
        }
        let request: Self = serde_json::from_slice(message).map_err(|error| {
            refusal(&format!(
                "it is not a request such as {{\"id\":\"r1\",\"request\":\"status\"}}: {}",
                explain(&error.to_string())
            ))
        })?;
        let chooses_rows = !request.tables.is_empty() || request.keys.is_some() || request.filter.is_some();
        Err(refusal(match request.request {
            _ if id.is_none() => "give it an id: a string or a number of at most 200 bytes",
            kind if (kind == Asking::Resend) != request.sequence.is_some() => {
                "a resend needs a sequence, and no other request takes one"
            }
            Asking::Status | Asking::Resend if chooses_rows || request.named.is_some() => {
                "only a load takes tables, keys, where or named"
            }
            _ if request.named.is_some() && chooses_rows => {
                "a named load has its own tables and condition; leave these out"
            }
            _ if request.keys.as_ref().is_some_and(Vec::is_empty) => {
                "the list of keys is empty; leave it out to get every row"
            }
            _ => return Ok(request),
        }))
    }

    pub fn is_partial(&self) -> bool {
        self.keys.is_some() || self.filter.is_some()
    }
}

/// The keys of the only rows that a load need read, as the source writes them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Keys {
    /// Each column with the built-in type of its values here, or with none if they are the column's own.
    pub columns: Vec<(String, String)>,
    pub rows: Vec<Vec<String>>,
}

/// A message that takes no number, with its fields.
pub enum Notice {
    Status(Map<String, Json>),
    Heartbeat(Map<String, Json>),
    Reply(Map<String, Json>),
}
