//! Turns each change into the changes that each subscriber needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
};

use bytes::Bytes;
use foldhash::HashMap;
use millrace_model::{
    Change, ColumnSchema, Op, Row, RowSchema, RowWriter, TableRef, Value,
    slice::{JoinState, JoinedTable, KeptAs, Slicing},
};

use super::{
    JoinStore, Plans,
    join_state::{bucket, conceal, from_stored, is_masked_by, normal, spots, to_stored},
    plan::{Atom, Join, JoinStep, Member, stored_columns},
};
use crate::Masker;

/// Why a change could not be sliced.
#[derive(Debug, PartialEq)]
pub enum Unsliced {
    /// The source has emptied or altered the table, or does not log its old rows yet. A load repairs that.
    Stale,
    Failed(u32, String),
}

struct Table {
    table: TableRef,
    /// All the table's changes are given this row schema, as the rows that move are.
    schema: Arc<RowSchema>,
    /// Parents have lower ranks.
    rank: usize,
    /// The row schema that the source last sent, and which of its columns count.
    sent: Option<(Arc<RowSchema>, Vec<bool>)>,
    /// Where the table is joined: the table of the rule, which of its joins, and the atom.
    uses: Vec<(u32, usize, usize)>,
    /// Set if its changes are concealed as its kept rows are, so that both can be compared and sent alike.
    concealed_as: Option<JoinedTable>,
}

/// The values of an atom's slots in one row.
type Values = Vec<Option<Vec<u8>>>;
/// The recipients of a row, in ascending order.
type Takers = Rc<Vec<usize>>;

/// A row that a change may move, with those who had it before.
struct Moved {
    table: u32,
    row: Bytes,
    before: Takers,
}

pub struct Slicer {
    plans: Plans,
    join_state: Option<JoinState>,
    tables: HashMap<u32, Table>,
    /// The takers of each subscriber's rows.
    takers: HashMap<Vec<u8>, Vec<usize>>,
    everybody: Vec<usize>,
    masker: Option<Masker>,
    /// The kept rows have been masked under another key.
    has_stale_masks: bool,
}

/// How many generations of parents each table has. A circle is cut somewhere.
fn ranks(parents: &BTreeMap<u32, Vec<u32>>) -> HashMap<u32, usize> {
    let mut ranks = HashMap::default();
    let mut left = parents.keys().copied().collect::<BTreeSet<u32>>();
    for rank in 1..=parents.len() {
        let is_due = |id: &u32| parents[id].iter().all(|parent| parent == id || !left.contains(parent));
        let due: Vec<u32> = left.iter().copied().filter(is_due).collect();
        for id in if due.is_empty() { left.first().copied().into_iter().collect() } else { due } {
            left.remove(&id);
            ranks.insert(id, rank);
        }
    }
    ranks
}

/// `None` if the row does not pass.
fn values(atom: &Atom, member: &Member, row: &[u8]) -> Result<Option<Values>, &'static str> {
    let row: Vec<Value<'_>> = Row(row).values().collect();
    for filter in &member.filters {
        if !filter.holds(&row)? {
            return Ok(None);
        }
    }
    let slots = member.slots.iter().zip(&atom.slots);
    Ok(Some(
        slots.map(|((at, _), column)| Some(normal(row.get(*at)?.text()?, column.meaning.base_type).to_vec())).collect(),
    ))
}

/// One change's lookups. What they have found holds until the join state is written to.
struct Search<'a> {
    slicer: &'a Slicer,
    joins: &'a mut dyn JoinStore,
    known: HashMap<(u32, usize, Values), Takers>,
}

impl Search<'_> {
    /// Each row with the hash of its key.
    fn take(
        &mut self,
        join: &Join,
        step: &JoinStep,
        from: &Values,
    ) -> Result<Vec<(u128, Bytes, Values)>, &'static str> {
        let Some(join_state) = &self.slicer.join_state else { return Ok(Vec::new()) };
        let atom = &join.atoms[step.atom];
        let mut found = Vec::new();
        for member in &atom.members {
            let probes = step.probes.iter().map(|(_, slot)| from[*slot].as_deref());
            let Some(bucket) = bucket(join_state.id, member.table, &member.index(step), probes) else { break };
            for (key, stored) in self.joins.rows(bucket).iter() {
                let row = from_stored(&join_state.tables[&member.table], stored);
                found.extend(values(atom, member, &row)?.map(|values| (*key, row, values)));
            }
        }
        Ok(found)
    }

    /// `bound` has the first atom, and those of the steps before `next`.
    fn outward(
        &mut self,
        join: &Join,
        next: usize,
        bound: &mut [Values],
        out: &mut Vec<usize>,
    ) -> Result<(), &'static str> {
        let value = |(atom, slot): (usize, usize)| bound[atom][slot].as_ref();
        let Some(step) = join.outward.get(next) else {
            if join.equalities.iter().all(|[a, b]| value(*a).is_some() && value(*a) == value(*b)) {
                out.extend(
                    value(join.output).and_then(|subscriber| self.slicer.takers.get(subscriber)).into_iter().flatten(),
                );
            }
            return Ok(());
        };
        for (.., values) in self.take(join, step, &bound[step.from])? {
            bound[step.atom] = values;
            self.outward(join, next + 1, bound, out)?;
        }
        Ok(())
    }

    fn takers(&mut self, table: u32, row: Option<&Bytes>) -> Result<Takers, Unsliced> {
        let slicer = self.slicer;
        let failed = |why: &str| Unsliced::Failed(table, format!("subscribe_by fails on a row: {why}"));
        let (Some(row), Some(Ok(joins))) = (row, slicer.plans.0.get(&table)) else { return Ok(Takers::default()) };
        let mut all = Takers::default();
        for (at, join) in joins.iter().enumerate() {
            let Some(slot_values) = values(&join.atoms[0], &join.atoms[0].members[0], row).map_err(failed)? else {
                continue;
            };
            let key = (table, at, slot_values);
            let found = match self.known.get(&key) {
                Some(found) => found.clone(),
                None => {
                    let mut bound = vec![Values::new(); join.atoms.len()];
                    let mut found = Vec::new();
                    bound[0].clone_from(&key.2);
                    self.outward(join, 0, &mut bound, &mut found).map_err(failed)?;
                    self.known.entry(key).or_insert(sorted(found)).clone()
                }
            };
            all = if all.is_empty() { found } else { sorted([&all[..], &found].concat()) };
        }
        Ok(all)
    }

    /// The rows of the rule's table to which these values of an atom lead.
    fn inward(
        &mut self,
        join: &Join,
        mut atom: usize,
        start: BTreeSet<Values>,
    ) -> Result<Vec<(u128, Bytes)>, &'static str> {
        let mut reached = start;
        let mut rows = Vec::new();
        while let Some(step) = join.inward.iter().find(|step| step.from == atom) {
            let probed = |values: Values| (step.probes.iter().map(|(_, slot)| values[*slot].clone()).collect(), values);
            let distinct: BTreeMap<Values, Values> = std::mem::take(&mut reached).into_iter().map(probed).collect();
            for from in distinct.values() {
                for (key, row, values) in self.take(join, step, from)? {
                    if step.atom == 0 { rows.push((key, row)) } else { _ = reached.insert(values) }
                }
            }
            atom = step.atom;
        }
        Ok(rows)
    }

    fn moved(&mut self, table: u32, rows: &[Option<Bytes>; 2]) -> Result<Vec<Moved>, Unsliced> {
        let slicer = self.slicer;
        let mut found = BTreeMap::new();
        for &(subject, at, atom) in &slicer.tables[&table].uses {
            let Some(Ok(joins)) = slicer.plans.0.get(&subject) else { continue };
            let join = &joins[at];
            let failed = |why| Unsliced::Failed(subject, format!("subscribe_by fails on a row: {why}"));
            let Some(member) = join.atoms[atom].members.iter().find(|member| member.table == table) else { continue };
            let [old, new] =
                rows.each_ref().map(|row| row.as_ref().map_or(Ok(None), |row| values(&join.atoms[atom], member, row)));
            let old = old.map_err(failed)?;
            let new = new.map_err(failed)?;
            if old != new {
                let reached = self.inward(join, atom, old.into_iter().chain(new).collect()).map_err(failed)?;
                found.extend(reached.into_iter().map(|(key, row)| ((subject, key), row)));
            }
        }
        found.retain(|(subject, _), row| *subject != table || rows[0].as_ref() != Some(row));
        let with_takers = |((table, _), row)| Ok(Moved { table, before: self.takers(table, Some(&row))?, row });
        found.into_iter().map(with_takers).collect()
    }
}

fn sorted(mut takers: Vec<usize>) -> Takers {
    takers.sort_unstable();
    takers.dedup();
    takers.into()
}

/// Those of the first that are among the others, or are not.
fn among(takers: &[usize], others: &[usize], is_there: bool) -> Vec<usize> {
    takers.iter().copied().filter(|taker| others.binary_search(taker).is_ok() == is_there).collect()
}

/// So that what is kept as a mask is not masked again.
fn with_masks_noted(table: &TableRef, kept: Option<&JoinedTable>) -> TableRef {
    let mut table = table.clone();
    for column in table.binding.iter_mut().flat_map(|binding| &mut Arc::make_mut(binding).columns) {
        let mut kept = kept.iter().flat_map(|kept| &kept.columns);
        column.is_masked_already = kept.any(|kept| kept.number == column.number && kept.kept_as == KeptAs::Mask);
    }
    table
}

impl Slicer {
    /// Each taker comes with its subscribers.
    pub fn new<'a>(
        tables: &[TableRef],
        slicing: &Slicing,
        masker: Option<&Masker>,
        takers: impl Iterator<Item = (usize, &'a [String])>,
    ) -> Self {
        let plans = Plans::new(tables);
        let ranks = ranks(&slicing.parents);
        let moved = plans.joined();
        let table = |table: &TableRef| {
            let kept = slicing.join_state.as_ref().and_then(|join_state| join_state.tables.get(&table.id));
            let has_masks = |kept: &JoinedTable| kept.columns.iter().any(|column| column.kept_as == KeptAs::Mask);
            let hides = |kept: &JoinedTable| kept.columns.iter().any(|column| column.kept_as != KeptAs::Value);
            let concealed_as = kept.filter(|kept| has_masks(kept) || hides(kept) && moved.contains(&table.id)).cloned();
            let column = |bound: millrace_model::binding::BoundColumn| ColumnSchema {
                name: bound.name,
                type_id: bound.type_id,
                type_modifier: bound.type_modifier,
                identifies: true,
            };
            let name = table.name.clone();
            let columns = stored_columns(table).into_iter().map(column).collect();
            let schema =
                RowSchema { table: table.id, name, full_identity: true, omissions: Default::default(), columns }.into();
            let rank = ranks.get(&table.id).copied().unwrap_or(0);
            (
                table.id,
                Table {
                    table: with_masks_noted(table, kept),
                    schema,
                    rank,
                    sent: None,
                    uses: Vec::new(),
                    concealed_as,
                },
            )
        };
        let kept = plans.indexes();
        let involved =
            tables.iter().filter(|candidate| plans.0.contains_key(&candidate.id) || kept.contains_key(&candidate.id));
        let mut tables: HashMap<u32, Table> = involved.map(table).collect();
        for (subject, at, join) in plans.joins() {
            for (atom, member) in (0..)
                .zip(&join.atoms)
                .skip(1)
                .flat_map(|(index, atom)| atom.members.iter().map(move |member| (index, member)))
            {
                tables.entry(member.table).and_modify(|joined| joined.uses.push((subject, at, atom)));
            }
        }
        let mut slicer = Self {
            plans,
            join_state: slicing.join_state.clone(),
            tables,
            takers: HashMap::default(),
            everybody: Vec::new(),
            masker: masker.cloned(),
            has_stale_masks: slicing.join_state.as_ref().is_some_and(|join_state| !is_masked_by(join_state, masker)),
        };
        for (taker, subscribers) in takers {
            for subscriber in subscribers {
                slicer.takers.entry(subscriber.clone().into()).or_default().push(taker);
            }
            slicer.everybody.push(taker);
        }
        slicer.everybody.sort_unstable();
        slicer
    }

    pub fn plans(&self) -> &Plans {
        &self.plans
    }

    pub fn involves(&self, table: u32) -> bool {
        self.tables.contains_key(&table)
    }

    pub fn keeps(&self, table: u32) -> bool {
        self.join_state.as_ref().is_some_and(|join_state| join_state.tables.contains_key(&table))
    }

    /// The change's old and new row, in the table's own row schema.
    fn rows(&mut self, change: &Change<'_>) -> Option<[Option<Bytes>; 2]> {
        let table = self.tables.get_mut(&change.schema.table)?;
        if table.sent.as_ref().is_none_or(|(schema, _)| !Arc::ptr_eq(schema, change.schema)) {
            let bound = &table.table.binding.as_ref()?.columns;
            let counts =
                |sent: &ColumnSchema| bound.iter().all(|column| column.name != sent.name || !column.meaning.generated);
            let sent = change.schema.columns.iter().filter(|sent| counts(sent)).map(|sent| (&sent.name, sent.type_id));
            let is_same = sent.eq(table.schema.columns.iter().map(|column| (&column.name, column.type_id)));
            if !is_same || change.schema.name != table.schema.name {
                return None;
            }
            table.sent = Some((change.schema.clone(), change.schema.columns.iter().map(counts).collect()));
        }
        let (_, counts) = table.sent.as_ref()?;
        let row = |values: &mut dyn Iterator<Item = Value<'_>>| {
            let row: RowWriter = values.zip(counts).filter(|(_, counts)| **counts).map(|(value, _)| value).collect();
            match &table.concealed_as {
                Some(kept) => conceal(kept, row.row(), self.masker.as_ref()),
                None => Bytes::copy_from_slice(row.row().0),
            }
        };
        let has_whole_rows = change.op == Op::Insert || change.schema.full_identity && change.old.is_some();
        if !has_whole_rows {
            return None;
        }
        Some([change.old.map(|old| row(&mut old.values())), change.new.map(|_| row(&mut change.new_values()))])
    }

    fn is_filled(&self) -> bool {
        self.join_state.as_ref().is_none_or(|join_state| join_state.is_filled)
    }

    /// Asks the join store for what the change is likely to need, and changes nothing.
    pub fn foresee(&mut self, change: &Change<'_>, joins: &mut dyn JoinStore) {
        let table = change.schema.table;
        if self.keeps(table)
            && self.is_filled()
            && let Some(rows) = self.rows(change)
        {
            let mut search = Search { slicer: self, joins, known: HashMap::default() };
            for row in &rows {
                _ = search.takers(table, row.as_ref());
            }
            _ = search.moved(table, &rows);
        }
    }

    fn keep(&self, table: u32, [old, new]: &[Option<Bytes>; 2], joins: &mut dyn JoinStore) {
        let Some((join_state, kept)) =
            self.join_state.as_ref().and_then(|state| Some((state, state.tables.get(&table)?)))
        else {
            return;
        };
        let [old, new] = [old, new].map(|row| row.as_ref().map(|row| to_stored(kept, Row(row))));
        let [left, taken] =
            [&old, &new].map(|row| row.as_ref().map_or(Vec::new(), |row| spots(join_state.id, table, kept, Row(row))));
        for spot in left {
            if !taken.contains(&spot) {
                joins.put(spot, None, join_state.is_filled);
            }
        }
        for spot in taken {
            joins.put(spot, new.clone(), join_state.is_filled);
        }
    }

    /// Slices a change to a table that the slicer involves. Rows arrive parents first and leave children first.
    pub fn slice(
        &mut self,
        change: &Change<'_>,
        joins: &mut dyn JoinStore,
        emit: &mut dyn FnMut(&TableRef, &Change<'_>, &[usize]),
    ) -> Result<(), Unsliced> {
        let table = change.schema.table;
        if change.op == Op::Truncate {
            emit(&self.tables[&table].table, change, &self.everybody);
            return if self.keeps(table) { Err(Unsliced::Stale) } else { Ok(()) };
        }
        if self.has_stale_masks && self.keeps(table) {
            return Err(Unsliced::Stale);
        }
        let rows = self.rows(change).ok_or(Unsliced::Stale)?;
        let changed_table = &self.tables[&table];
        let plan = self.plans.0.get(&table);
        let mut search = Search { slicer: self, joins, known: HashMap::default() };
        // Until then, the tables that are joined are being loaded anyway.
        let is_known =
            self.is_filled() || plan.is_some_and(|plan| plan.iter().flatten().all(|join| join.atoms.len() == 1));
        let takers = |search: &mut Search<'_>, row: &Option<Bytes>| match plan {
            None => Ok(Rc::new(row.as_ref().map_or(Vec::new(), |_| self.everybody.clone()))),
            Some(Ok(_)) => search.takers(table, row.as_ref().filter(|_| is_known)),
            Some(Err(why)) => Err(Unsliced::Failed(table, why.clone())),
        };
        let found =
            (takers(&mut search, &rows[0]), if self.is_filled() { search.moved(table, &rows) } else { Ok(Vec::new()) });
        self.keep(table, &rows, search.joins);
        search.known.clear();
        let before = found.0?;
        let moved = found.1?;
        let after = takers(&mut search, &rows[1])?;

        let [old, new] = rows.each_ref().map(|row| row.as_deref().map(Row));
        let mut due = vec![
            (changed_table, Op::Insert, None, new, among(&after, &before, false)),
            (changed_table, Op::Update, old, new, among(&after, &before, true)),
            (changed_table, Op::Delete, old, None, among(&before, &after, false)),
        ];
        for Moved { table, row, before } in &moved {
            let moved_table = &self.tables[table];
            let after = search.takers(*table, Some(row))?;
            let row = Some(Row(row));
            let gaining = among(&after, before, false);
            let losing = among(before, &after, false);
            if !gaining.is_empty() {
                due.push((moved_table, Op::Insert, None, row, gaining));
            }
            if !losing.is_empty() {
                due.push((moved_table, Op::Delete, row, None, losing));
            }
        }
        due.sort_by_key(|(target, op, ..)| {
            (*op as u8, if *op == Op::Delete { usize::MAX - target.rank } else { target.rank })
        });
        for (target, op, old, new, takers) in due.into_iter().filter(|(.., takers)| !takers.is_empty()) {
            emit(&target.table, &Change { schema: &target.schema, op, old, new, lsn: change.lsn }, &takers);
        }
        Ok(())
    }
}
