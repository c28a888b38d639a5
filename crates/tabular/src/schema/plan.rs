//! Works out the steps that bring a destination from what it was last told to what the source has. No I/O.
//!
//! Tables that have gone come first, then those that get other names, and then each table's parts.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{
    Fault, Position, Result, ShapeColumn, TableRef,
    definitions::{Ddl, Mode, Rule},
    schema::{Description, Key, Kind, Object, SchemaChange, Table},
};
use millrace_schedule::{Consent, Ledger, Stage, TableEntry, TargetStream, Treatment, would_lose_rows};

use super::{
    edit::{Edit, Step, Steps},
    form::{Form, Forms, Told},
    parts::{Differences, Terms, differences, numbered_name},
};
use crate::{Dialect, catalog::flat_name, done::DONE};

#[derive(Clone, Copy)]
pub enum Occasion<'a> {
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

    pub fn consent(self) -> Option<Consent> {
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

pub struct Planner<'a> {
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

    fn folded(&self, name: &str) -> String {
        if self.dialect.syntax().folds_names { name.to_lowercase() } else { name.into() }
    }

    /// Those whose values have another text now, although no row was written.
    fn is_respelled(&self, form: &Form, told: &Told<'_>) -> bool {
        let is_recomposed = |id: u32| {
            let change = self.occasion.change().filter(|change| change.command == "ALTER TYPE");
            change.is_some_and(|change| {
                let is_attribute =
                    |object: &Object| object.kind == Kind::Column && object.whole.is_some_and(|whole| whole.1 == id);
                let mut attributes = change.objects.iter().filter(|object| is_attribute(object));
                attributes.any(|own| own.changed || change.dropped.iter().any(|dropped| dropped.key.1 == own.key.1))
            })
        };
        form.sent().any(|column| {
            let now = told.labels.get(&column.base.id);
            now.is_some_and(|now| {
                column.labels.iter().any(|(id, was)| now.iter().any(|own| own.0 == *id && own.1 != *was))
            }) || is_recomposed(column.base.id)
        })
    }

    fn is_dropped(&self, id: u32, is_described: bool) -> bool {
        match self.occasion {
            Occasion::Command { change, .. } => change.dropped.iter().any(|dropped| dropped.key == Key::relation(id)),
            Occasion::Load(description) => !is_described && !description.others.contains(&Key::relation(id)),
        }
    }

    /// The tables that the occasion concerns, each with its parts as they are to be but its old name.
    fn moves(&self, told: &Told<'_>) -> BTreeMap<u32, Move> {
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
    fn rename(&self, moves: &mut BTreeMap<u32, Move>, steps: &mut Steps) -> Result<()> {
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
            let note = format!("the kept table {} is now called {to}, as the source has used its name again.", form.at);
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

    /// Whether the source has changed the table's rows without logging them.
    fn has_unlogged_rows(&self, before: &Form, after: &Form, found: &Differences) -> bool {
        let id = after.table.id;
        match self.occasion {
            Occasion::Command { change, .. } => {
                change.rewritten.contains(&id) && !change.empty.contains(&id)
                    || change.joined.contains(&id)
                    || self.occasion.brings(id)
            }
            // Changes that came unannounced may have put values in the wrong column, too.
            Occasion::Load(_) => {
                found.renamed
                    || found.added_with_value
                    || found.added && found.dropped
                    || before.file != after.file && (found.added || found.altered)
            }
        }
    }

    /// Decides whether it is loaded again. Returns whether it is emptied first.
    fn give_up_rows(
        &self,
        (before, after): (&Form, &mut Form),
        entry: &TableEntry,
        own: Treatment,
        told: &Told<'_>,
        steps: &mut Steps,
    ) -> Result<bool> {
        let (id, found, is_loading) = (after.table.id, differences(before, after), entry.stage != Stage::Live);
        let is_stale = own == Treatment::Make && found.lacks_values || self.is_respelled(before, told);
        let may_empty = own == Treatment::Make && !entry.keeps_history();
        if !(is_stale || self.has_unlogged_rows(before, after, &found)) {
            let restarts = is_loading && (found.reshaped || before.table.target() != after.table.target());
            steps.altered.restart.extend(restarts.then_some(id));
            return Ok(restarts && found.reshaped && entry.replace && may_empty);
        }
        if own == Treatment::Ignore && !is_loading {
            let note = format!(
                "the source has rewritten {}, and it has not been loaded again. Once its columns match, run `millrace load`.",
                after.table.name
            );
            steps.altered.notes.push(note);
            return Ok(false);
        }
        let is_allowed = is_loading && entry.replace || self.occasion.consent() == Some(Consent::Forced);
        let keeper = after.table.rule().and_then(Rule::keeper).filter(|_| !self.occasion.brings(id));
        let is_kept = before.holds_more && self.rule(&after.table) == Ddl::Keep && !entry.keeps_history();
        if let Some(keeper) = keeper.or(is_kept.then_some("ddl = \"keep\"")).filter(|_| !is_allowed) {
            return Err(would_lose_rows(&after.table.name, keeper));
        }
        after.holds_more = false;
        steps.altered.replace.push(id);
        Ok(may_empty)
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
            steps.altered.notes.extend(
                generated
                    .map(|name| format!("the column {name} of {} is generated, and is not copied.", after.table.name)),
            );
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

    /// A partitioned table is a view of its partitions, which is made anew whenever one of them changes.
    fn remake_views(&self, moves: &BTreeMap<u32, Move>, steps: &mut Steps) {
        let now = |id: u32| moves.get(&id).map_or(self.forms.get(id), |own| own.after.as_ref());
        let has_steps: BTreeSet<u32> = steps.steps.iter().map(|step| step.id).collect();
        let outline = |form: &Option<Form>| {
            form.as_ref().map(|own| {
                (
                    own.at.clone(),
                    own.ancestors.clone(),
                    own.is_kept,
                    own.sent().map(|it| it.name.clone()).collect::<Vec<_>>(),
                )
            })
        };
        let changed =
            moves.iter().filter(|(id, own)| has_steps.contains(id) || outline(&own.before) != outline(&own.after));
        let forms = changed.flat_map(|(_, own)| own.before.iter().chain(&own.after));
        let parents: BTreeSet<u32> = forms
            .flat_map(|form| form.ancestors.iter().copied().chain(form.is_partitioned.then_some(form.table.id)))
            .collect();
        let all: BTreeSet<u32> = self.forms.all().map(|form| form.table.id).chain(moves.keys().copied()).collect();
        for id in parents {
            let (was, is) = (self.forms.get(id), now(id));
            let Some(form) = is.or(was).filter(|form| self.treatment(&form.table) == Treatment::Make || was.is_none())
            else {
                continue;
            };
            let parts = all
                .iter()
                .filter_map(|own| now(*own))
                .filter(|own| own.ancestors.contains(&id) && !own.is_partitioned && !own.is_kept);
            let parts: Vec<String> = parts.map(|own| own.at.clone()).collect();
            let is_replaced = is.is_some_and(|is| was.is_some_and(|was| was.at == is.at)) && !parts.is_empty();
            // Where the two do not commit together, readers would miss it in between.
            if let Some(was) = was.filter(|_| !is_replaced || self.dialect.syntax().alters_in_transaction) {
                steps.steps.insert(0, step(was, Treatment::Make, Edit::DropView));
            }
            let columns = form.sent().map(|column| column.name.clone()).collect();
            steps.steps.extend(
                is.filter(|_| !parts.is_empty()).map(|is| step(is, Treatment::Make, Edit::View { columns, parts })),
            );
        }
    }

    pub fn plan(&self) -> Result<Steps> {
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
