//! Which tables an occasion concerns, and what they are to be called.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{
    Code, Fault, Result, TableRef,
    definitions::Ddl,
    schema::{Key, Object, Table},
};
use millrace_schedule::{Stage, TableEntry, Treatment};

use super::{Move, Occasion, Planner, step};
use crate::{
    catalog::{DONE, flat_name},
    schema::{
        edit::{Edit, Steps},
        form::{Form, Told},
        parts::numbered_name,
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
            self.occasion.objects().iter().filter_map(Object::table).map(|own| (own.table.id, own)).collect();
        let is_touched = |form: &&Form| {
            let uses_enum =
                form.sent().any(|column| told.labels.get(&column.base.id).is_some_and(|now| **now != column.labels));
            self.occasion.change().is_none() || told.touches(form) || uses_enum || self.is_respelled(form, told)
        };
        let ids: BTreeSet<u32> =
            self.forms.all().filter(is_touched).map(|form| form.table.id).chain(described.keys().copied()).collect();
        let mut moves = BTreeMap::new();
        for id in ids {
            let is_void =
                |form: &&Form| self.occasion.change().is_none() && form.incarnation != self.position.incarnation;
            let (before, entry, table) =
                (self.forms.get(id).filter(|form| !is_void(form)), self.entry(id), described.get(&id));
            let (after, own) = match (before, entry, table) {
                (_, Some(entry), _) if entry.stage == Stage::Aside => continue,
                (Some(form), None, _) if form.is_kept && !self.stream.selection.selects(&form.table) => continue,
                (Some(form), ..) if self.is_dropped(id, table.is_some()) => {
                    let is_own = self.stream.selection.selects(&form.table) && self.rule(&form.table) != Ddl::Keep;
                    let is_gone = is_own && self.treatment(&form.table) != Treatment::Ignore;
                    (Some(Form { is_kept: true, ..form.clone() }).filter(|_| !is_gone), &form.table)
                }
                // It still gets the command that takes it out of the stream, so that its name becomes free.
                (Some(form), None, _) => {
                    let name = table
                        .filter(|_| !form.is_kept && self.occasion.change().is_some())
                        .map_or(&form.table, |own| &own.table)
                        .name
                        .clone();
                    (
                        Some(Form { is_kept: true, table: TableRef { name, ..form.table.clone() }, ..form.clone() }),
                        &form.table,
                    )
                }
                (None, None, _) | (None, _, None) if self.forms.get(id).is_none() => continue,
                (None, None, _) | (None, _, None) => (None, &self.forms.get(id).expect("it is void").table),
                (before, Some(entry), table) => {
                    (Some(self.described_form(before, entry, table.copied(), told)), &entry.table)
                }
            };
            // Whatever the rule, a load creates what it needs.
            let is_needed = self.occasion.change().is_none() && before.is_none();
            let treatment = if is_needed { Treatment::Make } else { self.treatment(own) };
            moves.insert(id, Move { before: before.cloned(), after, treatment });
        }
        moves
    }

    fn described_form(
        &self,
        before: Option<&Form>,
        entry: &TableEntry,
        table: Option<&Table>,
        told: &Told<'_>,
    ) -> Form {
        let new = || Form::new(entry.table.clone(), flat_name(&entry.table.target()), self.position.incarnation);
        let mut form = Form { table: entry.table.clone(), is_kept: false, ..before.cloned().unwrap_or_else(new) };
        if let Some(table) = table {
            // Unannounced, a rename has not reached the ledger.
            (form.table.name, form.file, form.is_partitioned) =
                (table.table.name.clone(), table.file, table.partition_by.is_some());
            let parents = table
                .table
                .ancestors
                .iter()
                .filter_map(|name| self.ledger.tables().find(|own| own.table.name == *name));
            form.ancestors = parents.map(|parent| parent.table.id).collect();
        }
        for column in &mut form.columns {
            told.labels.get(&column.base.id).into_iter().for_each(|labels| column.labels.clone_from(labels));
        }
        told.update(form)
    }

    /// Gives each its new name. A table whose name another needs goes aside first.
    pub(super) fn rename(&self, moves: &mut BTreeMap<u32, Move>, steps: &mut Steps) -> Result<()> {
        let wanted = |own: &Move| {
            let after = own.after.as_ref()?;
            let has_left = own.before.as_ref().is_some_and(|before| before.table.name != after.table.name);
            let follows = own.treatment != Treatment::Ignore || own.before.is_none();
            (follows && (!after.is_kept || has_left)).then(|| flat_name(&after.table.target()))
        };
        let mut takers: BTreeMap<String, TableRef> = BTreeMap::new();
        let staying = self.forms.all().filter(|form| !moves.contains_key(&form.table.id));
        let staying = staying
            .filter(|form| !form.is_kept && self.entry(form.table.id).is_some())
            .map(|form| (form.at.clone(), form));
        for (name, form) in moves.values().filter_map(|own| wanted(own).zip(own.after.as_ref())).chain(staying) {
            let other = takers.insert(self.folded(&name), form.table.clone()).map(|other| other.name.to_string());
            if let Some(other) = other.or(self.folded(&name).starts_with(DONE).then(|| "Millrace".into())) {
                let cause = format!(
                    "both {other} and {} would fill {name} at the destination, which has no schemas",
                    form.table.name
                );
                return Err(Fault::blocked(cause, "Exclude one of them, or give it another target."));
            }
        }
        let is_in_the_way =
            |form: &Form| takers.get(&self.folded(&form.at)).is_some_and(|taker| taker.id != form.table.id);
        for form in self.forms.all().filter(|form| is_in_the_way(form) && self.stream.origin.is_none()) {
            let treatment = moves[&takers[&self.folded(&form.at)].id].treatment;
            let kept =
                Move { before: Some(form.clone()), after: Some(Form { is_kept: true, ..form.clone() }), treatment };
            let Some(after) = &mut moves.entry(form.table.id).or_insert(kept).after else { continue };
            let to = numbered_name(&form.at, "kept_", form.table.id);
            let note = Code::DestinationOnly.finding(format!(
                "the kept table {} is now called {to}, as the source has used its name again.",
                form.at
            ));
            steps.altered.notes.extend((after.is_kept && !after.is_partitioned).then_some(note));
            steps.steps.extend((!after.is_partitioned).then(|| step(form, treatment, Edit::Rename { to: to.clone() })));
            after.at = to;
        }
        for own in moves.values_mut() {
            if let (Some(to), Some(after)) = (wanted(own), &mut own.after) {
                let rename = Edit::Rename { to: to.clone() };
                steps
                    .steps
                    .extend((to != after.at && !after.is_partitioned).then(|| step(after, own.treatment, rename)));
                after.at = to;
            } else if let (Some(before), Some(after)) = (&own.before, &own.after) {
                let to = flat_name(&after.table.target());
                let is_ignored = own.treatment == Treatment::Ignore && before.table.target() != after.table.target();
                steps.steps.extend(is_ignored.then(|| step(after, own.treatment, Edit::Rename { to })));
            }
        }
        Ok(())
    }
}
