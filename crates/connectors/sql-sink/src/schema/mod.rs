//! Keeps the destination's tables, columns, keys and indexes in step with the source's.
//!
//! MySQL commits before and after each schema change. So what a transaction has written until then is first
//! committed with a checkpoint that says how far it is, and a replay starts at that change. Each edit is compared
//! with the catalog, and skipped if it has been made. Renames are recorded one by one, since the
//! catalog cannot tell a swap that is complete from one that has not begun.

mod edit;
mod parts;
mod plan;
mod record;
mod sql;

pub use edit::{Declared, Wanted};
use edit::{Edit, EditStep, EditSteps};
use millrace_checkpoint::{Checkpoint, Stage, membership};
use millrace_connector::{AlterOutcome, DdlDecision, Treatment, new_table_has_rows};
use millrace_model::{Code, Fault, FaultCode, Finding, Position, Result, printable, schema::SchemaChange};
pub(crate) use plan::Occasion;
use plan::Planner;
pub(crate) use record::{TableRecord, TableRecords, sent_type};

use crate::{
    SqlSink,
    load::{has_rows, own_rows},
};

fn shown(statement: &str) -> String {
    const LONGEST: usize = 300;
    printable(&statement.chars().take(LONGEST).collect::<String>())
}

impl SqlSink {
    fn steps(&self, occasion: Occasion<'_>, checkpoint: &Checkpoint, position: Position) -> Result<EditSteps> {
        Planner {
            occasion,
            records: &self.records,
            checkpoint,
            stream: &self.stream,
            dialect: &*self.session.dialect,
            position,
        }
        .plan()
    }

    /// Foreign keys can be switched off only between transactions, and would carry an edit over to other tables.
    pub(crate) fn would_commit(
        &self,
        change: &SchemaChange,
        checkpoint: &Checkpoint,
        position: Position,
        decision: DdlDecision,
    ) -> bool {
        if self.session.dialect.syntax().alters_in_transaction && !self.stream.fires_triggers {
            return false;
        }
        let mut checkpoint = checkpoint.clone();
        let arrived = &membership::follow(&mut checkpoint, change, position, &self.stream.selection).tables;
        let steps = self.steps(Occasion::Command { change, decision, arrived }, &checkpoint, position);
        steps.is_ok_and(|steps| steps.steps.iter().any(|step| step.treatment == Treatment::Make))
    }

    async fn statements(&mut self, EditStep { table: name, edit, .. }: &EditStep) -> Result<Vec<String>> {
        let table = self.session.describe(name).await?;
        let is_name_taken = match edit {
            Edit::Rename { to } => self.session.describe(to).await?.is_some(),
            _ => false,
        };
        let found = sql::Found { table: table.as_ref(), is_name_taken, own_rows: &own_rows(self) };
        sql::statements(&*self.session.dialect, name, edit, found)
    }

    /// Returns a note if the edit is optional and has been refused.
    async fn make(&mut self, step: &EditStep) -> Result<Option<String>> {
        for statement in self.statements(step).await? {
            tracing::debug!("{}: {}", self.stream.name, shown(&statement));
            let Err(error) = self.session.alter(&statement).await? else { continue };
            let cause = format!("the destination refused `{}`: {}", shown(&statement), error.message);
            return match error.problem {
                crate::Problem::Transient => Err(FaultCode::ServerBusy.fault(cause)),
                // Another source's stream may have made the same a moment ago.
                _ if self.stream.origin.is_some() && self.statements(step).await?.is_empty() => Ok(None),
                _ if step.edit.is_optional() => Ok(Some(printable(&format!("{cause}. No replicated row needs it.")))),
                _ => Err(Fault::new(
                    FaultCode::DdlRefused,
                    cause,
                    "Correct what this error names at the destination, or make the change there manually.",
                )
                .with_sqlstate(error.sqlstate.as_deref())),
            };
        }
        Ok(None)
    }

    /// Two streams into one table would write each row twice, and a load would wipe the other's rows.
    async fn refuse_shared(&mut self, table: &str) -> Result<()> {
        let origin = self.stream.origin.clone();
        let shares = |record: &TableRecord| {
            let theirs = record.table.binding.as_ref().and_then(|binding| binding.origin.as_ref());
            theirs
                .zip(origin.as_ref())
                .is_some_and(|(theirs, ours)| theirs.column == ours.column && theirs.source != ours.source)
        };
        match self.other_fillers(table).await?.into_iter().find(|(_, record)| !record.is_kept && !shares(record)) {
            None => Ok(()),
            Some((other, _)) => Err(Fault::new(
                FaultCode::TableShared,
                format!("the stream {other} also fills {table} at this destination"),
                "Exclude the table from one of the two subscriptions, or give two sources the same source_column.",
            )),
        }
    }

    /// Creates a table, or adopts the one that is there. Returns the record that it then has, if not the planned one.
    async fn create(
        &mut self,
        step: &EditStep,
        (record, must_be_empty): (&TableRecord, bool),
        decision: Option<DdlDecision>,
        altered: &mut AlterOutcome,
    ) -> Result<Option<TableRecord>> {
        self.refuse_shared(&step.table).await?;
        let is_known = self.records.get(step.id).is_some_and(|known| known.incarnation == record.incarnation);
        if self.session.describe(&step.table).await?.is_none() {
            // Recorded first, so that after a crash it is not taken for one of the destination's own.
            self.save_record(step.id, Some(record.clone())).await?;
            return self.make(step).await.map(|_| Some(record.clone()));
        } else if is_known {
            return Ok(None);
        }
        let mut record = record.clone();
        if self.stream.origin.is_some() {
            for (_, column) in parts::declare(&*self.session.dialect, &record) {
                let edit = Edit::AddColumn { column: Declared { not_null: false, ..column }, fill: None };
                self.make(&EditStep { edit, ..step.clone() }).await?;
            }
        } else {
            for index in &mut record.indexes {
                index.at = None;
            }
        }
        if must_be_empty && has_rows(self, &step.table).await? {
            match decision {
                Some(DdlDecision::Forced) => altered.reloads.replace.push(step.id),
                _ => return Err(new_table_has_rows(&step.table)),
            }
        }
        Ok(Some(record))
    }

    async fn record_rename(&mut self, step: &EditStep) -> Result<()> {
        let Some(mut record) = self.records.get(step.id).cloned() else { return Ok(()) };
        match &step.edit {
            Edit::Rename { to } => record.at.clone_from(to),
            Edit::RenameColumn { number, to, .. } => {
                for column in record.columns.iter_mut().filter(|column| column.number == *number) {
                    column.at = Some(to.clone());
                }
            }
            _ => return Ok(()),
        }
        self.save_record(step.id, Some(record)).await
    }

    /// A rename that the catalog shows as made must not have found another table under its new name.
    async fn check_renamed(&mut self, step: &EditStep) -> Result<()> {
        let Edit::Rename { to } = &step.edit else { return Ok(()) };
        if self.session.describe(&step.table).await?.is_none() {
            return Ok(());
        }
        Err(Fault::new(
            FaultCode::NameClash,
            format!(
                "the source has renamed {} to {to}, and the destination already has a table of that name",
                step.table
            ),
            "Rename or drop that one there.",
        ))
    }

    pub(crate) async fn follow(
        &mut self,
        occasion: Occasion<'_>,
        checkpoint: &Checkpoint,
        position: Position,
    ) -> Result<AlterOutcome> {
        let EditSteps { steps, mut records, mut altered } = self.steps(occasion, checkpoint, position)?;
        for step in steps.iter().filter(|step| matches!(step.treatment, Treatment::Stop | Treatment::Ignore)) {
            let due = self.statements(step).await?.into_iter().map(|statement| shown(&statement));
            match step.treatment {
                Treatment::Stop => altered.held.extend(due),
                _ => altered.notes.extend(due.take(1).map(|sql| {
                    Code::NotCopied
                        .finding(format!("this change of the source's was not made, as its ddl rule says: {sql}"))
                })),
            }
        }
        if !altered.held.is_empty() {
            return Ok(altered);
        }
        let mut adopted = Vec::new();
        let had_foreign_keys = self.session.wants_foreign_keys;
        for step in steps.iter().filter(|step| step.treatment == Treatment::Make) {
            self.session.wants_foreign_keys = false;
            self.session.heed_foreign_keys().await?;
            match &step.edit {
                Edit::Create { record, must_be_empty } => {
                    if let Some(made) =
                        self.create(step, (record, *must_be_empty), occasion.decision(), &mut altered).await?
                    {
                        if made.indexes.iter().all(|index| index.at.is_none()) {
                            adopted.push(step.id);
                        }
                        records.retain(|(id, _)| *id != step.id);
                        records.push((step.id, Some(made)));
                    }
                }
                Edit::CreateIndex { .. } if adopted.contains(&step.id) => {}
                _ => {
                    altered.notes.extend(self.make(step).await?.map(|note| Code::NotCopied.finding(note)));
                    self.check_renamed(step).await?;
                    self.record_rename(step).await?;
                }
            }
        }
        let is_whole =
            altered.reloads.replace.is_empty() && checkpoint.tables.iter().all(|entry| entry.stage == Stage::Live);
        if had_foreign_keys && !self.session.wants_foreign_keys && is_whole {
            self.session.commit().await?;
            self.session.wants_foreign_keys = true;
        }
        for (id, record) in records {
            self.save_record(id, record).await?;
        }
        Ok(altered)
    }

    /// Creates the indexes that have waited for a load's rows. Returns notes.
    pub(crate) async fn create_indexes(&mut self, checkpoint: &Checkpoint) -> Result<Vec<Finding>> {
        let is_due = |record: &&TableRecord| {
            record.lacks_indexes
                && checkpoint.tables.get(record.table.id).is_some_and(|entry| entry.stage == Stage::Live)
        };
        let mut notes = Vec::new();
        for record in self.records.all().filter(is_due).cloned().collect::<Vec<_>>() {
            for edit in record.indexes.iter().filter_map(|index| Edit::create_index(&record, index)) {
                notes.extend(
                    self.make(&EditStep {
                        id: record.table.id,
                        table: record.at.clone(),
                        treatment: Treatment::Make,
                        edit,
                    })
                    .await?,
                );
            }
            self.save_record(record.table.id, Some(TableRecord { lacks_indexes: false, ..record })).await?;
        }
        Ok(notes.iter().map(|note| Code::NotCopied.finding(note)).collect())
    }
}
