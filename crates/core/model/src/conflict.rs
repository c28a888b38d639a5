//! Rows that were there, or missing, against expectation.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use crate::{Change, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConflictKind {
    RowMissing,
    RowExists,
    /// Two members of a peer group have changed the row concurrently.
    RowChanged,
    /// Two members have given one unique value to different rows.
    UniqueClash,
    /// One member has written a row while another has taken its parent away.
    ParentMissing,
    /// The source does not take a site's change.
    Refused,
}

/// A remote site's change that the source has not taken as it was.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Uploading {
    pub reason: String,
    /// The SQL that makes the change at the source.
    pub sql: String,
    /// Each site database numbers its changes from 1.
    pub site_database: String,
}

/// The two sides of a conflict between members of a peer group. A row that has been deleted is null.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Contest {
    /// Whether the stream's row has won.
    pub incoming_wins: bool,
    pub incoming: Option<Map<String, Json>>,
    pub local: Option<Map<String, Json>>,
    /// More rows that were in the incoming row's way, in other unique indexes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_rows: Vec<Map<String, Json>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Conflict {
    pub table: String,
    pub op: String,
    pub kind: ConflictKind,
    pub key: Map<String, Json>,
    #[serde(flatten)]
    pub contest: Option<Box<Contest>>,
    #[serde(flatten)]
    pub uploading: Option<Box<Uploading>>,
}

/// A value for people and scripts to read, cut after `longest` bytes.
pub fn shown(value: Value<'_>, type_id: u32, longest: usize) -> Json {
    const BOOLEAN: u32 = 16;
    const INTEGERS: [u32; 3] = [20, 21, 23];
    let Some(bytes) = value.text() else { return Json::Null };
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(longest)]);
    match text.parse::<i64>() {
        Ok(number) if INTEGERS.contains(&type_id) => number.into(),
        _ if type_id == BOOLEAN => (text == "t").into(),
        _ if bytes.len() > longest => format!("{text}…").into(),
        _ => text.into(),
    }
}

pub fn key_text(key: &Map<String, Json>) -> String {
    key.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(", ")
}

impl Conflict {
    const LONGEST_VALUE: usize = 200;

    /// `key` lists the columns that identify the row.
    pub fn new(change: &Change<'_>, key: &[usize], kind: ConflictKind) -> Self {
        let values: Vec<Value<'_>> = change.identity().values().collect();
        let key = key.iter().map(|&index| {
            let column = &change.schema.columns[index];
            (column.name.clone(), shown(values[index], column.type_id, Self::LONGEST_VALUE))
        });
        Self {
            table: change.schema.name.to_string(),
            op: change.op.name().to_owned(),
            kind,
            key: key.collect(),
            contest: None,
            uploading: None,
        }
    }

    pub fn key_text(&self) -> String {
        key_text(&self.key)
    }

    pub fn describe(&self) -> String {
        let Self { table, op, .. } = self;
        let key = self.key_text();
        match self.kind {
            _ if let Some(uploading) = &self.uploading => {
                format!("the site's {op} in {table} with key ({key}): {}", uploading.reason)
            }
            ConflictKind::Refused => format!("the {op} in {table} with key ({key}) is refused"),
            ConflictKind::RowMissing => {
                format!("the row to {op} in {table} with key ({key}) is missing at the destination")
            }
            ConflictKind::RowExists => {
                format!("the {op} in {table} with key ({key}) meets a row that already exists at the destination")
            }
            ConflictKind::RowChanged => {
                format!("the row to {op} in {table} with key ({key}) has also been changed at another member")
            }
            ConflictKind::ParentMissing => {
                format!("the row of {table} with key ({key}) has lost its parent to another member's change")
            }
            ConflictKind::UniqueClash => {
                format!("the {op} in {table} with key ({key}) takes a unique value that another member has given away")
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Resolution {
    Stopped,
    Forced,
    Ignored,
    Skipped,
    /// The conflict stopped the stream, and a manual fix or a load got past it.
    Mended,
    /// By a peer group's rule, the stream's change has won.
    Applied,
    /// By that rule, the stream's change has lost.
    Discarded,
    /// A site's change has been undone at the site, and is kept for a retry.
    Rejected,
}

/// An entry of a stream's conflict history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ConflictRecord {
    pub sequence: u64,
    /// The number of the change within its transaction, from 0.
    pub change: u64,
    pub position: String,
    pub resolution: Resolution,
    /// Absent for a transaction that was skipped without having met a conflict.
    #[serde(flatten)]
    pub conflict: Option<Conflict>,
}
