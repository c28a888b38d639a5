//! Keeps the destination's tables, columns, keys and indexes in step with the source's.
//!
//! MySQL commits before and after each schema change. So what a transaction has written until then is first
//! committed with a ledger that says how far it is, and a replay starts at that change. Each edit is held
//! against the catalog, and passed over if it has been made. Renames are recorded one by one, since the
//! catalog cannot tell a swap that is complete from one that has not begun.

mod edit;
mod form;
mod parts;
mod plan;
mod sql;

use millrace_model::{Code, Fault, Finding, Position, Result, printable, schema::SchemaChange};
use millrace_schedule::{Altered, Consent, Ledger, Stage, Treatment, new_table_has_rows};

pub use edit::{Declared, Wanted};
pub(crate) use form::{Form, Forms, sent_type};
pub(crate) use plan::Occasion;

use crate::Tabular;
use edit::{Edit, Step, Steps};
use plan::Planner;

fn shown(statement: &str) -> String {
    const LONGEST: usize = 300;
    printable(&statement.chars().take(LONGEST).collect::<String>())
}

impl Tabular {
    fn steps(&self, occasion: Occasion<'_>, ledger: &Ledger, position: Position) -> Result<Steps> {
        Planner {
            occasion,
            forms: &self.forms,
            ledger,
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
        ledger: &Ledger,
        position: Position,
        consent: Consent,
    ) -> bool {
        if self.session.dialect.syntax().alters_in_transaction && !self.stream.fires_triggers {
            return false;
        }
        let mut ledger = ledger.clone();
        let arrived = &ledger.follow_tables(change, position, &self.stream.selection).arrived;
        let steps = self.steps(Occasion::Command { change, consent, arrived }, &ledger, position);
        steps.is_ok_and(|steps| steps.steps.iter().any(|step| step.treatment == Treatment::Make))
    }

    async fn statements(&mut self, Step { table: name, edit, .. }: &Step) -> Result<Vec<String>> {
        let table = self.session.describe(name).await?;
        let is_name_taken = match edit {
            Edit::Rename { to } => self.session.describe(to).await?.is_some(),
            _ => false,
        };
        let found = sql::Found { table: table.as_ref(), is_name_taken, own_rows: &self.own_rows() };
        sql::statements(&*self.session.dialect, name, edit, found)
    }

    /// Returns a note if it is optional and has been refused.
    async fn make(&mut self, step: &Step) -> Result<Option<String>> {
        for statement in self.statements(step).await? {
            tracing::debug!("{}: {}", self.stream.name, shown(&statement));
            let Err(error) = self.session.alter(&statement).await? else { continue };
            let cause = format!("the destination refused `{}`: {}", shown(&statement), error.message);
            return match error.problem {
                crate::Problem::Passing => Err(Fault::passing(cause)),
                // Another source's stream may have made the same a moment ago.
                _ if self.stream.origin.is_some() && self.statements(step).await?.is_empty() => Ok(None),
                _ if step.edit.is_optional() => Ok(Some(printable(&format!("{cause}. No replicated row needs it.")))),
                _ => Err(Fault::blocked(
                    cause,
                    "Remove that cause at the destination, or make the change there by hand.",
                )),
            };
        }
        Ok(None)
    }

    /// Two streams into one table would write each row twice, and a load would wipe the other's rows.
    async fn refuse_shared(&mut self, table: &str) -> Result<()> {
        let origin = self.stream.origin.clone();
        let shares = |form: &Form| {
            let theirs = form.table.binding.as_ref().and_then(|binding| binding.origin.as_ref());
            theirs
                .zip(origin.as_ref())
                .is_some_and(|(theirs, ours)| theirs.column == ours.column && theirs.source != ours.source)
        };
        match self.other_fillers(table).await?.into_iter().find(|(_, form)| !form.is_kept && !shares(form)) {
            None => Ok(()),
            Some((other, _)) => Err(Fault::setup(
                format!("the stream {other} also fills {table} at this destination"),
                "Exclude the table from one of the two subscriptions, or give two sources the same source_column.",
            )),
        }
    }

    /// Creates a table, or takes the one that is there. Returns the form that it then has, if that is not the planned one.
    async fn create(
        &mut self,
        step: &Step,
        (form, must_be_empty): (&Form, bool),
        consent: Option<Consent>,
        altered: &mut Altered,
    ) -> Result<Option<Form>> {
        self.refuse_shared(&step.table).await?;
        let is_known = self.forms.get(step.id).is_some_and(|known| known.incarnation == form.incarnation);
        if self.session.describe(&step.table).await?.is_none() {
            // Recorded first, so that after a crash it is not taken for one of the destination's own.
            self.save_form(step.id, Some(form.clone())).await?;
            return self.make(step).await.map(|_| Some(form.clone()));
        } else if is_known {
            return Ok(None);
        }
        let mut form = form.clone();
        if self.stream.origin.is_some() {
            for (_, column) in parts::declare(&*self.session.dialect, &form) {
                let edit = Edit::AddColumn { column: Declared { not_null: false, ..column }, fill: None };
                self.make(&Step { edit, ..step.clone() }).await?;
            }
        } else {
            form.indexes.iter_mut().for_each(|index| index.at = None);
        }
        if must_be_empty && self.has_rows(&step.table).await? {
            match consent {
                Some(Consent::Forced) => altered.replace.push(step.id),
                _ => return Err(new_table_has_rows(&step.table)),
            }
        }
        Ok(Some(form))
    }

    async fn record_rename(&mut self, step: &Step) -> Result<()> {
        let Some(mut form) = self.forms.get(step.id).cloned() else { return Ok(()) };
        match &step.edit {
            Edit::Rename { to } => form.at.clone_from(to),
            Edit::RenameColumn { number, to, .. } => {
                form.columns.iter_mut().filter(|own| own.number == *number).for_each(|own| own.at = Some(to.clone()))
            }
            _ => return Ok(()),
        }
        self.save_form(step.id, Some(form)).await
    }

    /// A rename that the catalog shows as made must not have found another table under its new name.
    async fn check_renamed(&mut self, step: &Step) -> Result<()> {
        let Edit::Rename { to } = &step.edit else { return Ok(()) };
        if self.session.describe(&step.table).await?.is_none() {
            return Ok(());
        }
        Err(Fault::blocked(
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
        ledger: &Ledger,
        position: Position,
    ) -> Result<Altered> {
        let Steps { steps, mut forms, mut altered } = self.steps(occasion, ledger, position)?;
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
        let (mut adopted, had_foreign_keys) = (Vec::new(), self.session.wants_foreign_keys);
        for step in steps.iter().filter(|step| step.treatment == Treatment::Make) {
            self.session.wants_foreign_keys = false;
            self.session.heed_foreign_keys().await?;
            match &step.edit {
                Edit::Create { form, must_be_empty } => {
                    if let Some(made) =
                        self.create(step, (form, *must_be_empty), occasion.consent(), &mut altered).await?
                    {
                        adopted.extend(made.indexes.iter().all(|index| index.at.is_none()).then_some(step.id));
                        forms.retain(|(id, _)| *id != step.id);
                        forms.push((step.id, Some(made)));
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
        let is_whole = altered.replace.is_empty() && ledger.tables().all(|entry| entry.stage == Stage::Live);
        if had_foreign_keys && !self.session.wants_foreign_keys && is_whole {
            self.session.commit().await?;
            self.session.wants_foreign_keys = true;
        }
        for (id, form) in forms {
            self.save_form(id, form).await?;
        }
        Ok(altered)
    }

    /// Those that have waited for a load's rows. Returns notes.
    pub(crate) async fn create_indexes(&mut self, ledger: &Ledger) -> Result<Vec<Finding>> {
        let is_due = |form: &&Form| {
            form.lacks_indexes && ledger.table(form.table.id).is_some_and(|entry| entry.stage == Stage::Live)
        };
        let mut notes = Vec::new();
        for form in self.forms.all().filter(is_due).cloned().collect::<Vec<_>>() {
            for edit in form.indexes.iter().filter_map(|index| Edit::create_index(&form, index)) {
                notes.extend(
                    self.make(&Step { id: form.table.id, table: form.at.clone(), treatment: Treatment::Make, edit })
                        .await?,
                );
            }
            self.save_form(form.table.id, Some(Form { lacks_indexes: false, ..form })).await?;
        }
        Ok(notes.iter().map(|note| Code::NotCopied.finding(note)).collect())
    }
}
