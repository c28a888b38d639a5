//! Works out the steps that bring a destination from what it was last told to what the source has. No I/O.
//!
//! Tables that have gone come first, then those that get other names, and then each table's parts.

mod rows;
mod tables;
mod views;

use millrace_model::{
    Code, Fault, Position, Result, ShapeColumn, TableRef,
    definitions::{Ddl, Mode},
    schema::{Description, Object, SchemaChange},
};
use millrace_schedule::{Consent, Ledger, Stage, TableEntry, TargetStream, Treatment};

use super::{
    edit::{Edit, Step, Steps},
    form::{Form, Forms, Told},
    parts::Terms,
};
use crate::Dialect;

#[derive(Clone, Copy)]
pub(crate) enum Occasion<'a> {
    Command { change: &'a SchemaChange, consent: Consent, arrived: &'a [u32] },
    Load(&'a Description),
}

impl<'a> Occasion<'a> {
    fn change(self) -> Option<&'a SchemaChange> {
        if let Occasion::Command { change, .. } = self { Some(change) } else { None }
    }

    fn objects(self) -> &'a [Object] {
        match self {
            Occasion::Command { change, .. } => &change.objects,
            Occasion::Load(description) => &description.objects,
        }
    }

    pub(crate) fn consent(self) -> Option<Consent> {
        if let Occasion::Command { consent, .. } = self { Some(consent) } else { None }
    }

    fn brings(self, table: u32) -> bool {
        matches!(self, Occasion::Command { arrived, .. } if arrived.contains(&table))
    }
}

/// One table's way. Without `after`, it is forgotten.
struct Move {
    before: Option<Form>,
    after: Option<Form>,
    treatment: Treatment,
}

pub(crate) struct Planner<'a> {
    pub occasion: Occasion<'a>,
    pub forms: &'a Forms,
    pub ledger: &'a Ledger,
    pub stream: &'a TargetStream,
    pub dialect: &'a dyn Dialect,
    pub position: Position,
}

fn step(form: &Form, treatment: Treatment, edit: Edit) -> Step {
    Step { id: form.table.id, table: form.at.clone(), treatment, edit }
}

impl Planner<'_> {
    fn rule(&self, table: &TableRef) -> Ddl {
        self.stream.rules.of_table(table).unwrap_or(self.stream.rules.default)
    }

    fn treatment(&self, table: &TableRef) -> Treatment {
        Treatment::of(self.rule(table), self.occasion.consent())
    }

    fn entry(&self, id: u32) -> Option<&TableEntry> {
        self.ledger.table(id).filter(|entry| entry.table.mode() != Mode::Procedure)
    }

    fn make(&self, own: &mut Move, told: &Told<'_>, steps: &mut Steps) -> Result<()> {
        let Move { before, after: Some(after), treatment } = own else { return Ok(()) };
        let (id, treatment, is_shared) = (after.table.id, *treatment, self.stream.origin.is_some());
        let Some(entry) = self.entry(id).filter(|_| !after.is_kept) else { return Ok(()) };
        let keeps = is_shared || self.rule(&after.table) == Ddl::Keep;
        let mut terms = Terms { dialect: self.dialect, keeps, is_shared, is_loading: entry.stage != Stage::Live };
        if after.is_partitioned {
            terms.name_parts(after);
            return Ok(());
        }
        if treatment == Treatment::Make {
            after.check_case()?;
        }
        let mut edits = Vec::new();
        if let Some(before) = before {
            edits.extend(self.give_up_rows((before, after), entry, treatment, told, steps)?.then_some(Edit::Empty));
            terms.is_loading |= steps.altered.replace.contains(&id);
            let mut made = after.clone();
            edits.extend(terms.edits(before, &mut made));
            match treatment {
                Treatment::Ignore => after.columns.retain(|column| !column.is_kept || column.at.is_some()),
                _ => *after = made,
            }
        } else {
            terms.name_parts(after);
            after.lacks_indexes = terms.is_loading;
            let generated = after.columns.iter().filter(|column| column.generated).map(|column| &column.name);
            steps.altered.notes.extend(generated.map(|name| {
                Code::NotCopied
                    .finding(format!("the column {name} of {} is generated, and is not copied.", after.table.name))
            }));
        }
        // Its table may be missing: a crash came between the two, or an operator has dropped it.
        let is_missable = self.occasion.brings(id) || self.occasion.change().is_none() && entry.stage.awaits_rows();
        if before.is_none() || is_missable {
            if after.sent().next().is_none() {
                let cause =
                    format!("{} has no columns to copy, and the destination takes no such table", after.table.name);
                return Err(Fault::blocked(cause, "Exclude it from the subscription."));
            }
            let is_guessed = after.sent().any(|column| column.type_modifier == ShapeColumn::GUESSED);
            let is_unloaded = self.stream.relayed && self.ledger.terms.unloaded || is_guessed;
            let must_be_empty = before.is_none() && self.occasion.brings(id) && !is_unloaded;
            let mut form = Box::new(Form { lacks_indexes: terms.is_loading, ..after.clone() });
            terms.name_parts(&mut form);
            let how = if self.occasion.change().is_none() { Treatment::Make } else { treatment };
            steps.steps.push(step(after, how, Edit::Create { form, must_be_empty }));
            steps.altered.aside.extend((how == Treatment::Ignore && before.is_none()).then_some(id));
            let indexes = after.indexes.iter().filter(|_| !terms.is_loading);
            edits.extend(indexes.filter_map(|index| Edit::create_index(after, index)));
        }
        steps.steps.extend(edits.into_iter().map(|edit| step(after, treatment, edit)));
        Ok(())
    }

    pub(crate) fn plan(&self) -> Result<Steps> {
        let told = Told::new(self.occasion.objects(), self.occasion.change().map(|change| &change.dropped[..]));
        let (mut moves, mut steps) = (self.moves(&told), Steps::default());
        for own in moves.values().filter(|own| own.after.is_none()) {
            let edit = if self.stream.origin.is_some() { Edit::Empty } else { Edit::Drop };
            steps.steps.extend(
                own.before
                    .iter()
                    .filter(|form| !form.is_partitioned)
                    .map(|form| step(form, own.treatment, edit.clone())),
            );
        }
        self.rename(&mut moves, &mut steps)?;
        for own in moves.values_mut() {
            self.make(own, &told, &mut steps)?;
        }
        moves.retain(|id, _| !steps.altered.aside.contains(id));
        self.remake_views(&moves, &mut steps);
        let changed = moves.into_iter().filter(|(id, own)| self.forms.get(*id) != own.after.as_ref());
        steps.forms = changed.map(|(id, own)| (id, own.after)).collect();
        Ok(steps)
    }
}
