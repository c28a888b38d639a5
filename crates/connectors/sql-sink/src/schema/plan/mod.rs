//! Works out the steps that bring a destination from what it was last told to what the source has. No I/O.
//!
//! Tables that have gone come first, then those that get other names, and then each table's parts.

mod rows;
mod tables;
mod views;

use millrace_checkpoint::{Checkpoint, Stage, TableEntry};
use millrace_connector::{DdlDecision, SinkContext, Treatment};
use millrace_model::{
    Code, ColumnSchema, Fault, FaultCode, Position, Result, TableRef,
    rule::{Ddl, Mode},
    schema::{Description, Object, SchemaChange},
};

use super::{
    TableRecord, TableRecords,
    edit::{Edit, EditStep, EditSteps},
    parts::Terms,
    record::Told,
};
use crate::Dialect;

#[derive(Clone, Copy)]
pub(crate) enum Occasion<'a> {
    Command { change: &'a SchemaChange, decision: DdlDecision, arrived: &'a [u32] },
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

    pub(crate) fn decision(self) -> Option<DdlDecision> {
        if let Occasion::Command { decision, .. } = self { Some(decision) } else { None }
    }

    fn brings(self, table: u32) -> bool {
        matches!(self, Occasion::Command { arrived, .. } if arrived.contains(&table))
    }
}

/// One table's record before and after a schema change. Without `after`, the table is forgotten.
struct Move {
    before: Option<TableRecord>,
    after: Option<TableRecord>,
    treatment: Treatment,
}

pub(crate) struct Planner<'a> {
    pub occasion: Occasion<'a>,
    pub records: &'a TableRecords,
    pub checkpoint: &'a Checkpoint,
    pub stream: &'a SinkContext,
    pub dialect: &'a dyn Dialect,
    pub position: Position,
}

fn step(record: &TableRecord, treatment: Treatment, edit: Edit) -> EditStep {
    EditStep { id: record.table.id, table: record.at.clone(), treatment, edit }
}

impl Planner<'_> {
    fn rule(&self, table: &TableRef) -> Ddl {
        self.stream.rules.of_table(table).unwrap_or(self.stream.rules.default)
    }

    fn treatment(&self, table: &TableRef) -> Treatment {
        Treatment::of(self.rule(table), self.occasion.decision())
    }

    fn entry(&self, id: u32) -> Option<&TableEntry> {
        self.checkpoint.tables.get(id).filter(|entry| entry.table.mode() != Mode::Procedure)
    }

    fn make(&self, table_move: &mut Move, told: &Told<'_>, steps: &mut EditSteps) -> Result<()> {
        let Move { before, after: Some(after), treatment } = table_move else { return Ok(()) };
        let id = after.table.id;
        let treatment = *treatment;
        let is_shared = self.stream.origin.is_some();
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
            if self.give_up_rows((before, after), entry, treatment, told, steps)? {
                edits.push(Edit::Empty);
            }
            terms.is_loading |= steps.altered.reloads.replace.contains(&id);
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
        // The table may be missing: a crash came between recording and creating it, or an operator has dropped it.
        let is_missable = self.occasion.brings(id) || self.occasion.change().is_none() && entry.stage.awaits_rows();
        if before.is_none() || is_missable {
            if after.sent().next().is_none() {
                let cause =
                    format!("{} has no columns to copy, and the destination takes no such table", after.table.name);
                return Err(Fault::new(FaultCode::DdlUnsupported, cause, "Exclude it from the subscription."));
            }
            let is_guessed = after.sent().any(|column| column.type_modifier == ColumnSchema::GUESSED);
            let is_unloaded = self.checkpoint.policy.adopts_announced_tables() || is_guessed;
            let must_be_empty = before.is_none() && self.occasion.brings(id) && !is_unloaded;
            let mut record = Box::new(TableRecord { lacks_indexes: terms.is_loading, ..after.clone() });
            terms.name_parts(&mut record);
            let how = if self.occasion.change().is_none() { Treatment::Make } else { treatment };
            steps.steps.push(step(after, how, Edit::Create { record, must_be_empty }));
            if how == Treatment::Ignore && before.is_none() {
                steps.altered.reloads.aside.push(id);
            }
            let indexes = after.indexes.iter().filter(|_| !terms.is_loading);
            edits.extend(indexes.filter_map(|index| Edit::create_index(after, index)));
        }
        steps.steps.extend(edits.into_iter().map(|edit| step(after, treatment, edit)));
        Ok(())
    }

    pub(crate) fn plan(&self) -> Result<EditSteps> {
        let told = Told::new(self.occasion.objects(), self.occasion.change().map(|change| &change.dropped[..]));
        let mut moves = self.moves(&told);
        let mut steps = EditSteps::default();
        for table_move in moves.values().filter(|table_move| table_move.after.is_none()) {
            let edit = if self.stream.origin.is_some() { Edit::Empty } else { Edit::Drop };
            steps.steps.extend(
                table_move
                    .before
                    .iter()
                    .filter(|record| !record.is_partitioned)
                    .map(|record| step(record, table_move.treatment, edit.clone())),
            );
        }
        self.rename(&mut moves, &mut steps)?;
        for table_move in moves.values_mut() {
            self.make(table_move, &told, &mut steps)?;
        }
        moves.retain(|id, _| !steps.altered.reloads.aside.contains(id));
        self.remake_views(&moves, &mut steps);
        let changed = moves.into_iter().filter(|(id, table_move)| self.records.get(*id) != table_move.after.as_ref());
        steps.records = changed.map(|(id, table_move)| (id, table_move.after)).collect();
        Ok(steps)
    }
}
