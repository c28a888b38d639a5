//! Turns each change into the changes that each subscriber needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
};

use bytes::Bytes;
use foldhash::HashMap;
use millrace_model::{
    Change, Op, Row, RowWriter, Shape, ShapeColumn, TableRef, Value,
    slice::{Keeping, KeptAs, KeptTable, Slicing},
};

use super::{
    Plans, Shelf,
    keeping::{bucket, conceal, from_stored, is_masked_by, normal, spots, to_stored},
    plan::{Atom, Join, Member, Step, stored_columns},
};
use crate::Masker;

/// Why a change could not be sliced.
#[derive(Debug, PartialEq)]
pub enum Unsliced {
    /// The source has emptied or altered the table, or does not log its old rows yet. A load mends that.
    Stale,
    Failed(u32, String),
}

struct Table {
    table: TableRef,
    /// All its changes are given this one, as the rows that move are.
    shape: Arc<Shape>,
    /// Parents have lower ones.
    rank: usize,
    /// The shape that the source last sent, and which of its columns count.
    sent: Option<(Arc<Shape>, Vec<bool>)>,
    /// Where it is joined: the table of the rule, which of its joins, and the atom.
    uses: Vec<(u32, usize, usize)>,
    /// Set if its changes are concealed as its kept rows are, so that both can be compared and sent alike.
    concealed_as: Option<KeptTable>,
}

/// The values of an atom's slots in one row.
type Values = Vec<Option<Vec<u8>>>;
/// Ascending.
type Takers = Rc<Vec<usize>>;

/// A row that a change may move, with those who had it before.
struct Moved {
    table: u32,
    row: Bytes,
    before: Takers,
}

pub struct Slicer {
    plans: Plans,
    keeping: Option<Keeping>,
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
    let (mut ranks, mut left) = (HashMap::default(), parents.keys().copied().collect::<BTreeSet<u32>>());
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
    Ok(Some(slots.map(|((at, _), own)| Some(normal(row.get(*at)?.text()?, own.meaning.base_type).to_vec())).collect()))
}

/// One change's lookups. What they have found holds until the shelf is written to.
struct Search<'a> {
    slicer: &'a Slicer,
    shelf: &'a mut dyn Shelf,
    known: HashMap<(u32, usize, Values), Takers>,
}

impl Search<'_> {
    /// Each row with the hash of its key.
    fn take(&mut self, join: &Join, step: &Step, from: &Values) -> Result<Vec<(u128, Bytes, Values)>, &'static str> {
        let (Some(keeping), atom, mut found) = (&self.slicer.keeping, &join.atoms[step.atom], Vec::new()) else {
            return Ok(Vec::new());
        };
        for member in &atom.members {
            let probes = step.probes.iter().map(|(_, slot)| from[*slot].as_deref());
            let Some(bucket) = bucket(keeping.id, member.table, &member.index(step), probes) else { break };
            for (key, stored) in self.shelf.rows(bucket).iter() {
                let row = from_stored(&keeping.tables[&member.table], stored);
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
                out.extend(value(join.output).and_then(|own| self.slicer.takers.get(own)).into_iter().flatten());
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
        let (slicer, failed) =
            (self.slicer, |why: &str| Unsliced::Failed(table, format!("subscribe_by fails on a row: {why}")));
        let (Some(row), Some(Ok(joins))) = (row, slicer.plans.0.get(&table)) else { return Ok(Takers::default()) };
        let mut all = Takers::default();
        for (at, join) in joins.iter().enumerate() {
            let Some(own) = values(&join.atoms[0], &join.atoms[0].members[0], row).map_err(failed)? else { continue };
            let key = (table, at, own);
            let found = match self.known.get(&key) {
                Some(found) => found.clone(),
                None => {
                    let (mut bound, mut found) = (vec![Values::new(); join.atoms.len()], Vec::new());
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
        let (mut reached, mut rows) = (start, Vec::new());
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
        let (slicer, mut found) = (self.slicer, BTreeMap::new());
        for &(subject, at, atom) in &slicer.tables[&table].uses {
            let Some(Ok(joins)) = slicer.plans.0.get(&subject) else { continue };
            let (join, failed) =
                (&joins[at], |why| Unsliced::Failed(subject, format!("subscribe_by fails on a row: {why}")));
            let Some(member) = join.atoms[atom].members.iter().find(|member| member.table == table) else { continue };
            let [old, new] =
                rows.each_ref().map(|row| row.as_ref().map_or(Ok(None), |row| values(&join.atoms[atom], member, row)));
            let (old, new) = (old.map_err(failed)?, new.map_err(failed)?);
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
fn with_masks_noted(table: &TableRef, kept: Option<&KeptTable>) -> TableRef {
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
        let (plans, ranks) = (Plans::new(tables), ranks(&slicing.parents));
        let moved = plans.joined();
        let table = |table: &TableRef| {
            let kept = slicing.keeping.as_ref().and_then(|keeping| keeping.tables.get(&table.id));
            let has_masks = |kept: &KeptTable| kept.columns.iter().any(|column| column.kept_as == KeptAs::Mask);
            let hides = |kept: &KeptTable| kept.columns.iter().any(|column| column.kept_as != KeptAs::Value);
            let concealed_as = kept.filter(|kept| has_masks(kept) || hides(kept) && moved.contains(&table.id)).cloned();
            let column = |own: millrace_model::binding::BoundColumn| ShapeColumn {
                name: own.name,
                type_id: own.type_id,
                type_modifier: own.type_modifier,
                identifies: true,
            };
            let (name, columns) = (table.name.clone(), stored_columns(table).into_iter().map(column).collect());
            let shape =
                Shape { table: table.id, name, full_identity: true, omissions: Default::default(), columns }.into();
            let rank = ranks.get(&table.id).copied().unwrap_or(0);
            (
                table.id,
                Table { table: with_masks_noted(table, kept), shape, rank, sent: None, uses: Vec::new(), concealed_as },
            )
        };
        let kept = plans.indexes();
        let involved = tables.iter().filter(|own| plans.0.contains_key(&own.id) || kept.contains_key(&own.id));
        let mut tables: HashMap<u32, Table> = involved.map(table).collect();
        for (subject, at, join) in plans.joins() {
            for (atom, member) in
                (0..).zip(&join.atoms).skip(1).flat_map(|(at, own)| own.members.iter().map(move |it| (at, it)))
            {
                tables.entry(member.table).and_modify(|own| own.uses.push((subject, at, atom)));
            }
        }
        let (by_value, everybody) = Default::default();
        let mut slicer = Self {
            plans,
            keeping: slicing.keeping.clone(),
            tables,
            takers: by_value,
            everybody,
            masker: masker.cloned(),
            has_stale_masks: slicing.keeping.as_ref().is_some_and(|keeping| !is_masked_by(keeping, masker)),
        };
        for (taker, subscribers) in takers {
            subscribers.iter().for_each(|own| slicer.takers.entry(own.clone().into()).or_default().push(taker));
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
        self.keeping.as_ref().is_some_and(|keeping| keeping.tables.contains_key(&table))
    }

    /// Its old and its new row, in the table's own shape.
    fn rows(&mut self, change: &Change<'_>) -> Option<[Option<Bytes>; 2]> {
        let own = self.tables.get_mut(&change.shape.table)?;
        if own.sent.as_ref().is_none_or(|(shape, _)| !Arc::ptr_eq(shape, change.shape)) {
            let bound = &own.table.binding.as_ref()?.columns;
            let counts = |sent: &ShapeColumn| bound.iter().all(|own| own.name != sent.name || !own.meaning.generated);
            let sent = change.shape.columns.iter().filter(|sent| counts(sent)).map(|sent| (&sent.name, sent.type_id));
            let is_same = sent.eq(own.shape.columns.iter().map(|own| (&own.name, own.type_id)));
            (is_same && change.shape.name == own.shape.name).then_some(())?;
            own.sent = Some((change.shape.clone(), change.shape.columns.iter().map(counts).collect()));
        }
        let (_, counts) = own.sent.as_ref()?;
        let row = |values: &mut dyn Iterator<Item = Value<'_>>| {
            let row: RowWriter = values.zip(counts).filter(|(_, counts)| **counts).map(|(value, _)| value).collect();
            match &own.concealed_as {
                Some(kept) => conceal(kept, row.row(), self.masker.as_ref()),
                None => Bytes::copy_from_slice(row.row().0),
            }
        };
        (change.op == Op::Insert || change.shape.full_identity && change.old.is_some()).then_some(())?;
        Some([change.old.map(|old| row(&mut old.values())), change.new.map(|_| row(&mut change.new_values()))])
    }

    fn is_filled(&self) -> bool {
        self.keeping.as_ref().is_none_or(|keeping| keeping.is_filled)
    }

    /// Asks the shelf for what the change is likely to need, and changes nothing.
    pub fn foresee(&mut self, change: &Change<'_>, shelf: &mut dyn Shelf) {
        let table = change.shape.table;
        if let Some(rows) = (self.keeps(table) && self.is_filled()).then(|| self.rows(change)).flatten() {
            let mut search = Search { slicer: self, shelf, known: HashMap::default() };
            rows.iter().for_each(|row| _ = search.takers(table, row.as_ref()));
            _ = search.moved(table, &rows);
        }
    }

    fn keep(&self, table: u32, [old, new]: &[Option<Bytes>; 2], shelf: &mut dyn Shelf) {
        let Some((keeping, kept)) = self.keeping.as_ref().and_then(|own| Some((own, own.tables.get(&table)?))) else {
            return;
        };
        let [old, new] = [old, new].map(|row| row.as_ref().map(|row| to_stored(kept, Row(row))));
        let [left, taken] =
            [&old, &new].map(|row| row.as_ref().map_or(Vec::new(), |row| spots(keeping.id, table, kept, Row(row))));
        left.into_iter().filter(|spot| !taken.contains(spot)).for_each(|spot| shelf.put(spot, None, keeping.is_filled));
        taken.into_iter().for_each(|spot| shelf.put(spot, new.clone(), keeping.is_filled));
    }

    /// For a table that it involves. Rows arrive parents first and leave children first.
    pub fn slice(
        &mut self,
        change: &Change<'_>,
        shelf: &mut dyn Shelf,
        emit: &mut dyn FnMut(&TableRef, &Change<'_>, &[usize]),
    ) -> Result<(), Unsliced> {
        let table = change.shape.table;
        if change.op == Op::Truncate {
            emit(&self.tables[&table].table, change, &self.everybody);
            return if self.keeps(table) { Err(Unsliced::Stale) } else { Ok(()) };
        }
        if self.has_stale_masks && self.keeps(table) {
            return Err(Unsliced::Stale);
        }
        let rows = self.rows(change).ok_or(Unsliced::Stale)?;
        let (own, plan) = (&self.tables[&table], self.plans.0.get(&table));
        let mut search = Search { slicer: self, shelf, known: HashMap::default() };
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
        self.keep(table, &rows, search.shelf);
        search.known.clear();
        let (before, moved, after) = (found.0?, found.1?, takers(&mut search, &rows[1])?);

        let [old, new] = rows.each_ref().map(|row| row.as_deref().map(Row));
        let mut due = vec![
            (own, Op::Insert, None, new, among(&after, &before, false)),
            (own, Op::Update, old, new, among(&after, &before, true)),
            (own, Op::Delete, old, None, among(&before, &after, false)),
        ];
        for Moved { table, row, before } in &moved {
            let (own, after, row) = (&self.tables[table], search.takers(*table, Some(row))?, Some(Row(row)));
            let (gaining, losing) = (among(&after, before, false), among(before, &after, false));
            due.extend((!gaining.is_empty()).then_some((own, Op::Insert, None, row, gaining)));
            due.extend((!losing.is_empty()).then_some((own, Op::Delete, row, None, losing)));
        }
        due.sort_by_key(|(own, op, ..)| (*op as u8, if *op == Op::Delete { usize::MAX - own.rank } else { own.rank }));
        for (own, op, old, new, takers) in due.into_iter().filter(|(.., takers)| !takers.is_empty()) {
            emit(&own.table, &Change { shape: &own.shape, op, old, new, lsn: change.lsn }, &takers);
        }
        Ok(())
    }
}
