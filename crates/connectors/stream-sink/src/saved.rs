//! A stream's checkpoint and table schemas as named entries of JSON, which an outlet keeps.

use std::collections::BTreeMap;

use millrace_checkpoint::{Checkpoint, Progress};
use millrace_formats::TableSchemas;
use millrace_model::{Fault, FaultCode, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub(crate) type Entries = BTreeMap<String, String>;
/// `None` removes an entry.
pub(crate) type Updates = Vec<(String, Option<String>)>;

/// The one entry that changes with every commit.
pub(crate) const PROGRESS: &str = "standing";
const TABLE: &str = "table.";
const TABLE_SCHEMA: &str = "form.";
const FORMAT: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SavedProgress {
    format: u32,
    pub epoch: u64,
    pub progress: Progress,
    /// The source's name for its database.
    pub database: String,
    /// How many messages the table that is being loaded has had.
    pub load_parts: u64,
    pub begun: Option<Begun>,
}

/// A transaction of which some records are committed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Begun {
    pub sequence: u64,
    pub records: usize,
    /// The size at which the transaction was cut into parts.
    pub message_bytes: usize,
}

pub(crate) fn unreadable() -> Fault {
    Fault::new(
        FaultCode::NewerFormat,
        "this stream's checkpoint at the destination was written by a newer version, or edited",
        "Run the version of Millrace that wrote it, or remove the subscription and define it again.",
    )
}

fn all<T: DeserializeOwned>(entries: &Entries, prefix: &str) -> Result<Vec<T>> {
    let matching = entries.iter().filter(|(name, _)| name.starts_with(prefix));
    matching.map(|(_, json)| serde_json::from_str(json).map_err(|_| unreadable())).collect()
}

pub(crate) fn read(entries: &Entries) -> Result<(SavedProgress, Checkpoint, TableSchemas)> {
    let saved_progress = all::<SavedProgress>(entries, PROGRESS)?.pop().unwrap_or_default();
    if saved_progress.format > FORMAT {
        return Err(unreadable());
    }
    let checkpoint = Checkpoint::new(saved_progress.progress.clone(), all(entries, TABLE)?);
    Ok((saved_progress, checkpoint, TableSchemas::new(all(entries, TABLE_SCHEMA)?)))
}

fn text(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("entries have only string and number keys")
}

impl SavedProgress {
    pub(crate) fn update(&self) -> (String, Option<String>) {
        (PROGRESS.into(), Some(text(&Self { format: FORMAT, ..self.clone() })))
    }
}

pub(crate) fn of_tables(checkpoint: &Checkpoint, table_schemas: &mut TableSchemas) -> Updates {
    let tables = checkpoint.tables.unsaved().map(|(id, entry)| (format!("{TABLE}{id}"), entry.map(text)));
    tables
        .chain(
            table_schemas
                .take_unsaved()
                .into_iter()
                .map(|(id, table_schema)| (format!("{TABLE_SCHEMA}{id}"), table_schema.map(text))),
        )
        .collect()
}

pub(crate) fn apply(entries: &mut Entries, (name, json): (String, Option<String>)) {
    match json {
        Some(json) => entries.insert(name, json),
        None => entries.remove(&name),
    };
}
