//! What differs at a destination whose applications write to the stream's tables too.

use async_trait::async_trait;
use millrace_connector::DdlDecision;
use millrace_model::{
    Position, Result, TableName,
    schema::{SchemaChange, SequenceValue},
};

use crate::connection::Connection;

/// Such a destination keeps its own sequence values and triggers, and a repair leaves its newer rows alone.
#[async_trait]
pub trait LocalWrites: Send + Sync {
    /// SQL that each of the stream's sessions runs first.
    fn session_settings(&self) -> String;

    /// SQL that marks the open transaction as the stream's, at this position of its source.
    fn mark(&self, position: Position) -> String;

    /// Whether the destination gets its schema in another way than from this stream's first load.
    fn has_schema(&self) -> bool;

    /// The subscription whose streams all fill the same tables.
    fn subscription(&self) -> &str;

    /// SQL that moves a sequence past one of the source's values.
    fn advance_sequence(&self, name: &str, value: SequenceValue) -> String;

    /// Refuses if a schema change must not empty these tables. The tables are locked.
    async fn check_emptied(&self, connection: &Connection, tables: &[&TableName], decision: DdlDecision) -> Result<()>;

    /// Runs after a schema change, or with `None` after a description.
    async fn schema_changed(&self, connection: &Connection, change: Option<&SchemaChange>) -> Result<()>;

    /// The oldest transaction that was writing here when the stream's worker began.
    fn horizon(&self) -> Option<&str>;

    /// `TABLE v WHERE ...` for the record that is written with each write to the row `alias` of the table with this
    /// oid, and outlasts the row. `None` if the table's rows have no such records.
    async fn version_record(&self, connection: &Connection, table: u32, alias: &str) -> Result<Option<String>>;
}
