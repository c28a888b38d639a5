//! Which tables a DDL command or a load concerns, and what they are to be called.

use std::collections::{BTreeMap, BTreeSet};

use millrace_checkpoint::{Stage, TableEntry};
use millrace_connector::Treatment;
use millrace_model::{
    Code, Fault, FaultCode, Result, TableRef,
    rule::Ddl,
    schema::{Key, Object, Table},
};

use super::{Move, Occasion, Planner, step};
use crate::{
    catalog::{DONE, flat_name},
    schema::{
        TableRecord,
        edit::{Edit, EditSteps},
        parts::numbered_name,
        record::Told,
    },
};

impl Planner<'_> {
    fn folded(&self, name: &str) -> String {
        if self.dialect.syntax().folds_names { name.to_lowercase() } else { name.into() }
    }

    fn is_dropped(&self, id: u32, is_described: bool) -> bool {
        match self.occasion {
            Occasion::Command { change, .. } => change.dropped.iter().any(|dropped| dropped.key == Key::relation(id)),
            Occasion::Load(description) => !is_described && !description.others.contains(&Key::relation(id)),
        }
    }

    /// The tables that the occasion concerns, each with its parts as they are to be but its old name.
    pub(super) fn moves(&self, told: &Told<'_>) -> BTreeMap<u32, Move> {
        let described: BTreeMap<u32, &Table> =
            self.occasion.objects().iter().filter_map(Object::table).map(|table| (table.table.id, table)).collect();
        let is_touched = |record: &&TableRecord| {
            let uses_enum =
                record.sent().any(|column| told.labels.get(&column.base.id).is_some_and(|now| **now != column.labels));
            self.occasion.change().is_none() || told.touches(record) || uses_enum || self.is_respelled(record, told)
        };
        let ids: BTreeSet<u32> = self
            .records
            .all()
            .filter(is_touched)
            .map(|record| record.table.id)
            .chain(described.keys().copied())
            .collect();
        let mut moves = BTreeMap::new();
        for id in ids {
            let is_void = |record: &&TableRecord| {
                self.occasion.change().is_none() && record.incarnation != self.position.incarnation
            };
            let before = self.records.get(id).filter(|record| !is_void(record));
            let entry = self.entry(id);
            let table = described.get(&id);
            let (after, table_ref) = match (before, entry, table) {
                (_, Some(entry), _) if entry.stage == Stage::Aside => continue,
                (Some(record), None, _) if record.is_kept && !self.stream.selection.selects(&record.table) => continue,
                (Some(record), ..) if self.is_dropped(id, table.is_some()) => {
                    let follows_drop =
                        self.stream.selection.selects(&record.table) && self.rule(&record.table) != Ddl::Keep;
                    let is_gone = follows_drop && self.treatment(&record.table) != Treatment::Ignore;
                    (Some(TableRecord { is_kept: true, ..record.clone() }).filter(|_| !is_gone), &record.table)
                }
                // The table still gets the command that takes it out of the stream, so that its name becomes free.
                (Some(record), None, _) => {
                    let name = table
                        .filter(|_| !record.is_kept && self.occasion.change().is_some())
                        .map_or(&record.table, |source_table| &source_table.table)
                        .name
                        .clone();
                    (
                        Some(TableRecord {
                            is_kept: true,
                            table: TableRef { name, ..record.table.clone() },
                            ..record.clone()
                        }),
                        &record.table,
                    )
                }
                (None, None, _) | (None, _, None) if self.records.get(id).is_none() => continue,
                (None, None, _) | (None, _, None) => (None, &self.records.get(id).expect("it is void").table),
                (before, Some(entry), table) => {
                    (Some(self.described_record(before, entry, table.copied(), told)), &entry.table)
                }
            };
            // Whatever the rule, a load creates what it needs.
            let is_needed = self.occasion.change().is_none() && before.is_none();
            let treatment = if is_needed { Treatment::Make } else { self.treatment(table_ref) };
            moves.insert(id, Move { before: before.cloned(), after, treatment });
        }
        moves
    }

    fn described_record(
        &self,
        before: Option<&TableRecord>,
        entry: &TableEntry,
        table: Option<&Table>,
        told: &Told<'_>,
    ) -> TableRecord {
        let new = || TableRecord::new(entry.table.clone(), flat_name(&entry.table.target()), self.position.incarnation);
        let mut record =
            TableRecord { table: entry.table.clone(), is_kept: false, ..before.cloned().unwrap_or_else(new) };
        if let Some(table) = table {
            // Unannounced, a rename has not reached the checkpoint.
            record.table.name = table.table.name.clone();
            record.file = table.file;
            record.is_partitioned = table.partition_by.is_some();
            let parents = table
                .table
                .ancestors
                .iter()
                .filter_map(|name| self.checkpoint.tables.iter().find(|parent| parent.table.name == *name));
            record.ancestors = parents.map(|parent| parent.table.id).collect();
        }
        for column in &mut record.columns {
            if let Some(labels) = told.labels.get(&column.base.id) {
                column.labels.clone_from(labels);
            }
            if let Some(attributes) = told.attributes.get(&column.base.id) {
                column.attributes.clone_from(attributes);
            }
        }
        told.update(record)
    }

    /// Gives each table its new name. A table whose name another needs is renamed out of the way first.
    pub(super) fn rename(&self, moves: &mut BTreeMap<u32, Move>, steps: &mut EditSteps) -> Result<()> {
        let wanted = |table_move: &Move| {
            let after = table_move.after.as_ref()?;
            let has_left = table_move.before.as_ref().is_some_and(|before| before.table.name != after.table.name);
            let follows = table_move.treatment != Treatment::Ignore || table_move.before.is_none();
            (follows && (!after.is_kept || has_left)).then(|| flat_name(&after.table.target()))
        };
        let mut takers: BTreeMap<String, TableRef> = BTreeMap::new();
        let staying = self.records.all().filter(|record| !moves.contains_key(&record.table.id));
        let staying = staying
            .filter(|record| !record.is_kept && self.entry(record.table.id).is_some())
            .map(|record| (record.at.clone(), record));
        for (name, record) in
            moves.values().filter_map(|table_move| wanted(table_move).zip(table_move.after.as_ref())).chain(staying)
        {
            let other = takers.insert(self.folded(&name), record.table.clone()).map(|other| other.name.to_string());
            if let Some(other) = other.or(self.folded(&name).starts_with(DONE).then(|| "Millrace".into())) {
                let cause = format!(
                    "both {other} and {} would fill {name} at the destination, which has no schemas",
                    record.table.name
                );
                return Err(Fault::new(FaultCode::NameClash, cause, "Exclude one of them, or give it another target."));
            }
        }
        let is_in_the_way = |record: &TableRecord| {
            takers.get(&self.folded(&record.at)).is_some_and(|taker| taker.id != record.table.id)
        };
        for record in self.records.all().filter(|record| is_in_the_way(record) && self.stream.origin.is_none()) {
            let treatment = moves[&takers[&self.folded(&record.at)].id].treatment;
            let kept = Move {
                before: Some(record.clone()),
                after: Some(TableRecord { is_kept: true, ..record.clone() }),
                treatment,
            };
            let Some(after) = &mut moves.entry(record.table.id).or_insert(kept).after else { continue };
            let to = numbered_name(&record.at, "kept_", record.table.id);
            let note = Code::DestinationOnly.finding(format!(
                "the kept table {} is now called {to}, as the source has used its name again.",
                record.at
            ));
            if after.is_kept && !after.is_partitioned {
                steps.altered.notes.push(note);
            }
            if !after.is_partitioned {
                steps.steps.push(step(record, treatment, Edit::Rename { to: to.clone() }));
            }
            after.at = to;
        }
        for table_move in moves.values_mut() {
            if let (Some(to), Some(after)) = (wanted(table_move), &mut table_move.after) {
                let rename = Edit::Rename { to: to.clone() };
                if to != after.at && !after.is_partitioned {
                    steps.steps.push(step(after, table_move.treatment, rename));
                }
                after.at = to;
            } else if let (Some(before), Some(after)) = (&table_move.before, &table_move.after) {
                let to = flat_name(&after.table.target());
                let is_ignored =
                    table_move.treatment == Treatment::Ignore && before.table.target() != after.table.target();
                if is_ignored {
                    steps.steps.push(step(after, table_move.treatment, Edit::Rename { to }));
                }
            }
        }
        Ok(())
    }
}
