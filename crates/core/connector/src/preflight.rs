//! Questions about a source or a destination that are answered without changing it.

use std::collections::{BTreeMap, BTreeSet};

use millrace_config::{Destination, Invalid, Source};
use millrace_model::{
    Fault, Finding, Id, Lsn, Pattern, Selection, TableName,
    binding::{Origin, RowRules},
    database::DatabaseFacts,
    report::SubscriptionFinding,
};
use serde::{Deserialize, Serialize};

/// Asks capture what these subscriptions would mean for a source, changing nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourcePreflight {
    pub source: String,
    pub settings: Source,
    /// The name of the source's slot, publication and signal table, if it already has them.
    pub objects: Option<String>,
    pub subscriptions: Vec<TableRequest>,
    /// Only the source's tables are asked for, and whether it can be captured.
    #[serde(default)]
    pub lists_tables: bool,
}

/// Asks apply what stands in the way at a destination. The answer is a list of findings.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DestinationQuestion {
    pub destination: String,
    #[serde(flatten)]
    pub about: About,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum About {
    Stream(Id),
    /// Whether a destination could take a stream that is not defined yet, or is defined otherwise.
    Planned(Box<Preflight>),
}

/// What a stream would ask of its destination.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preflight {
    /// `SUBSCRIPTION/DESTINATION`.
    pub name: String,
    /// Set if the stream exists.
    pub stream: Option<Id>,
    pub settings: Destination,
    /// The stream's tables, by their names at the destination.
    pub tables: Vec<TableName>,
    /// A load fills the tables, and so needs them empty.
    pub is_loaded: bool,
    pub origin: Option<Origin>,
    pub source: Option<DatabaseFacts>,
}

impl Preflight {
    /// For a destination whose tables are not known yet.
    pub fn of_connection(name: &str, settings: Destination) -> Self {
        Self {
            name: name.into(),
            stream: None,
            settings,
            tables: Vec::new(),
            is_loaded: false,
            origin: None,
            source: None,
        }
    }
}

/// What one subscription asks of its source.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableRequest {
    pub subscription: String,
    pub selection: Selection,
    /// The row rules, with a stand-in for the mask key.
    #[serde(rename = "shaping")]
    pub row_rules: RowRules,
    /// The rules that have matched a table before, which may since have been renamed or dropped.
    #[serde(default)]
    pub matched_rules: BTreeSet<Pattern>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    /// What would be changed at the source.
    pub changes: Vec<String>,
    pub findings: Vec<SubscriptionFinding>,
    /// By subscription, the names that its tables have at a destination.
    #[serde(default)]
    pub targets: BTreeMap<String, Vec<TableName>>,
    #[serde(default)]
    pub database: Option<DatabaseFacts>,
    /// Rules that do not fit their tables.
    #[serde(default)]
    #[serde(rename = "misfits")]
    pub invalid_rules: Vec<Invalid>,
    /// Rules that hide data, and have never matched a table.
    #[serde(default)]
    pub unmatched: Vec<Invalid>,
    /// What does not follow from this source, or may stop doing so.
    #[serde(default)]
    pub risks: Vec<Finding>,
    /// Why the source cannot follow another database after a switchover, with the remedy.
    #[serde(default)]
    pub cannot_follow: Option<String>,
    /// Where the source's WAL ends.
    #[serde(default)]
    pub wal_end: Option<Lsn>,
    /// What keeps the source from being captured at all.
    pub fault: Option<Fault>,
    /// The source's tables, each as a pattern for just that table.
    #[serde(default)]
    pub tables: Vec<String>,
}
