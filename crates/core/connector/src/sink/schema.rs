//! Schema changes at a destination.

use async_trait::async_trait;
use millrace_checkpoint::{Checkpoint, Reloads};
use millrace_model::{
    Finding, Position, Result,
    rule::Ddl,
    schema::{Description, SchemaChange},
};
use serde::{Deserialize, Serialize};

/// What an operator has said about a transaction's schema changes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DdlDecision {
    None,
    /// The changes that a rule held back have been made manually.
    Resumed,
    /// The changes are to be made, whatever a rule says.
    Forced,
    Skipped,
    /// A member of a peer group has had them from another.
    Had,
}

/// What becomes of a change to one object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Treatment {
    Make,
    /// The change stops the stream, unless the destination has it already.
    Stop,
    /// The change is recorded as made.
    Assume,
    Ignore,
}

impl Treatment {
    /// A description has no `decision`, and stops nothing.
    pub fn of(rule: Ddl, decision: Option<DdlDecision>) -> Self {
        match (rule, decision) {
            (_, Some(DdlDecision::Skipped | DdlDecision::Had)) | (Ddl::Stop, Some(DdlDecision::Resumed)) => {
                Treatment::Assume
            }
            (Ddl::Apply | Ddl::Keep, _) | (Ddl::Stop, Some(DdlDecision::Forced)) => Treatment::Make,
            (Ddl::Stop, Some(DdlDecision::None)) => Treatment::Stop,
            (Ddl::Stop | Ddl::Ignore, _) => Treatment::Ignore,
        }
    }
}

/// What follows from a change to a destination's schema.
#[derive(Debug, Default)]
pub struct AlterOutcome {
    pub reloads: Reloads,
    /// The statements that `ddl = "stop"` holds back. Nothing of their transaction may be committed.
    pub held: Vec<String>,
    /// For the operator.
    pub notes: Vec<Finding>,
}

#[async_trait]
pub trait SchemaSink: Send {
    /// Makes one command's changes in the open transaction. `checkpoint` already has the tables that `arrived` with it.
    async fn alter(
        &mut self,
        change: &SchemaChange,
        checkpoint: &Checkpoint,
        position: Position,
        arrived: &[u32],
        decision: DdlDecision,
    ) -> Result<AlterOutcome>;

    /// Whether `alter` would commit what is open. The caller then commits first, with a checkpoint that says how far
    /// into the transaction it is.
    fn commits_to_alter(
        &self,
        change: &SchemaChange,
        checkpoint: &Checkpoint,
        position: Position,
        decision: DdlDecision,
    ) -> bool;

    /// Brings the whole schema in line with a description. It may commit on the way, and is safe to repeat.
    async fn reconcile(
        &mut self,
        description: &Description,
        checkpoint: &Checkpoint,
        position: Position,
    ) -> Result<AlterOutcome>;
}
