//! Binds `subscribe_by` to a subscription's tables, and works out the way through each join.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{
    ColumnSchema, TableName, TableRef,
    binding::BoundColumn,
    hold::ColumnId,
    schema::{ColumnTraits, Order},
    spelling::nearest,
};
use millrace_types::oid;

use super::syntax::{
    ColumnName, Condition, DOT, Joined, {self},
};
use crate::{
    expr::Expression,
    layout::{compile, find},
};

/// The columns that rows have here. Not every version logs the generated ones.
pub(crate) fn stored_columns(table: &TableRef) -> Vec<BoundColumn> {
    table
        .binding
        .iter()
        .flat_map(|binding| &binding.columns)
        .filter(|column| !column.meaning.generated)
        .cloned()
        .collect()
}

/// A table or a partition that has rows for an atom.
pub(crate) struct Member {
    pub table: u32,
    /// Each slot's place in its rows, and its number.
    pub slots: Vec<(usize, i32)>,
    pub filters: Vec<Expression>,
    /// The numbers of the columns that those read.
    pub filtered: Vec<i32>,
}

/// One table of a join. The first is the table of the rule.
pub(crate) struct Atom {
    pub table: TableRef,
    /// The columns that the join uses.
    pub slots: Vec<BoundColumn>,
    pub conditions: Vec<String>,
    pub members: Vec<Member>,
}

/// An atom, and one of its slots.
pub(crate) type Slot = (usize, usize);

/// Finds an atom's rows by their equal columns in one that has been found before.
pub(crate) struct JoinStep {
    pub atom: usize,
    pub from: usize,
    /// Its slots, each with the other's. They ascend, and none is there twice.
    pub probes: Vec<(usize, usize)>,
}

pub(crate) struct Join {
    pub atoms: Vec<Atom>,
    pub equalities: Vec<[Slot; 2]>,
    pub output: Slot,
    /// From the first atom to all others.
    pub outward: Vec<JoinStep>,
    /// Each of those steps the other way.
    pub inward: Vec<JoinStep>,
}

/// For each table with `subscribe_by`, the joins whose outputs are its subscribers, or why there are none.
pub struct Plans(pub(super) BTreeMap<u32, Result<Vec<Join>, String>>);

/// Values of one family are equal exactly if their texts are, after [`super::join_state::normal`].
fn family(meaning: &ColumnTraits) -> Option<u32> {
    match meaning.base_type {
        oid::INT8 | oid::INT2 | oid::INT4 | oid::NUMERIC => Some(oid::NUMERIC),
        oid::TEXT | oid::VARCHAR if meaning.order != Order::Loose => Some(oid::TEXT),
        oid::BPCHAR if meaning.order != Order::Loose => Some(oid::BPCHAR),
        id @ (oid::BOOL | oid::BYTEA | oid::OID | oid::DATE | oid::TIMESTAMP | oid::TIMESTAMPTZ | oid::UUID) => {
            Some(id)
        }
        id => (meaning.class == 'e' && id >= ColumnSchema::FIRST_LOCAL_TYPE).then_some(id),
    }
}

/// The table as it is called now, and as it was when the rule was bound.
fn known_as(table: &TableRef) -> impl Iterator<Item = &TableRef> {
    [table].into_iter().chain(table.binding.as_ref().map(|binding| &binding.bound_as))
}

struct Binder<'a> {
    tables: &'a [TableRef],
    branch: &'a syntax::Branch,
    atoms: Vec<Atom>,
}

impl Binder<'_> {
    fn table(&self, Joined { schema, name, .. }: &Joined) -> Result<TableRef, String> {
        let rule_schema = self.atoms[0].table.binding.as_ref().map(|binding| binding.bound_as.name.schema.as_str());
        let schemas = schema.as_deref().map_or(vec![rule_schema.unwrap_or_default(), "public"], |schema| vec![schema]);
        let found = schemas.into_iter().map(|schema| TableName::new(schema, name)).find_map(|name| {
            let by_old_name =
                |table: &&TableRef| table.binding.as_ref().is_some_and(|binding| binding.bound_as.name == name);
            self.tables.iter().find(by_old_name).or_else(|| self.tables.iter().find(|table| table.name == name))
        });
        found.cloned().ok_or_else(|| {
            let near = nearest(name, self.tables.iter().map(|table| table.name.name.as_str())).unwrap_or_default();
            format!(
                "the subscription has no table {name:?} (the nearest is {near:?}). Add it to `tables`; \
                 where = \"false\" keeps its rows from the destinations"
            )
        })
    }

    fn is_called(&self, atom: usize, name: &str) -> bool {
        match atom.checked_sub(1) {
            Some(joined) => self.branch.tables[joined].alias == name,
            None => known_as(&self.atoms[0].table)
                .flat_map(|table| [&table.name].into_iter().chain(&table.ancestors))
                .any(|table_name| table_name.name == name),
        }
    }

    /// As in SQL, an inner table hides an outer one.
    fn column(&self, ColumnName { table, column, scope }: &ColumnName) -> Result<(usize, BoundColumn), String> {
        let scope_of = |atom: usize| atom.checked_sub(1).map_or(0, |joined| self.branch.tables[joined].scope);
        let mut missing = None;
        for scope in std::iter::successors(Some(*scope), |inner| Some(self.branch.outer[inner.checked_sub(1)?])) {
            let mut found = Vec::new();
            for atom in (0..self.atoms.len()).filter(|atom| scope_of(*atom) == scope) {
                if table.as_ref().is_none_or(|name| self.is_called(atom, name)) {
                    let atom_table = &self.atoms[atom].table;
                    let columns = atom_table.binding.as_ref().map_or(&[][..], |binding| &binding.columns);
                    match find(columns, column) {
                        Ok(index) => found.push((atom, columns[index].clone())),
                        Err(why) => missing = missing.or(Some(format!("in {}, {why}", atom_table.name))),
                    }
                }
            }
            if found.len() > 1 && !self.branch.shared.contains(column) {
                return Err(format!("several tables have a column {column:?}; write its table before it"));
            } else if !found.is_empty() {
                return Ok(found.swap_remove(0));
            } else if table.is_some() && missing.is_some() {
                break;
            }
        }
        Err(missing.unwrap_or_else(|| format!("it joins no table {:?}", table.as_deref().unwrap_or_default())))
    }

    fn slot(&mut self, name: &ColumnName) -> Result<(Slot, u32), String> {
        let (atom, column) = self.column(name)?;
        let family = family(&column.meaning).ok_or_else(|| {
            format!("{} is of a type whose equal values may be written differently; use another column", column.name)
        })?;
        let slots = &mut self.atoms[atom].slots;
        let slot = slots.iter().position(|used| *used == column).unwrap_or(slots.len());
        if slot == slots.len() {
            slots.push(column);
        }
        Ok(((atom, slot), family))
    }

    fn condition(&mut self, Condition { qualified, bare, scope }: &Condition) -> Result<(), String> {
        let mut atoms = BTreeSet::new();
        let compiled = Expression::compile(qualified, true, &mut |name: &str| {
            let (table, column) =
                name.split_once(DOT).map_or((None, name), |(table, column)| (Some(table.into()), column));
            let (atom, column) = self.column(&ColumnName { table, column: column.into(), scope: *scope })?;
            atoms.insert(atom);
            Ok((0, column.meaning))
        });
        compiled.map_err(|why| why.replace(DOT, "."))?;
        if atoms.len() > 1 {
            return Err(format!("`{bare}` is about several tables; they can only be joined by equal columns"));
        }
        self.atoms[atoms.pop_first().unwrap_or(0)].conditions.push(bare.clone());
        Ok(())
    }

    fn members(&self, atom: usize) -> Result<Vec<Member>, String> {
        let joined = &self.atoms[atom];
        let member = |table: &TableRef| {
            let columns = stored_columns(table);
            let is_partitioned = || self.tables.iter().any(|other| other.ancestors.contains(&table.name));
            if self.atoms.len() > 1 && columns.iter().all(|column| !column.meaning.in_key) && !is_partitioned() {
                return Err(format!(
                    "{} has no key to tell its rows apart; give it a primary key that is not deferrable",
                    table.name
                ));
            }
            let slot = |slot: &BoundColumn| {
                let index = columns.iter().position(|column| column.name == slot.name);
                let index = index.ok_or_else(|| format!("{} lacks the column {}", table.name, slot.name))?;
                Ok((index, columns[index].number))
            };
            let compiled = joined.conditions.iter().map(|text| compile(&columns, text, true));
            let (filters, inputs): (Vec<_>, Vec<Vec<usize>>) = compiled.collect::<Result<_, _>>()?;
            let filtered = inputs.concat().into_iter().map(|index| columns[index].number).collect();
            let slots = joined.slots.iter().map(slot).collect::<Result<_, String>>()?;
            Ok(Member { table: table.id, slots, filters, filtered })
        };
        let is_member =
            |table: &&TableRef| table.id == joined.table.id || atom > 0 && table.ancestors.contains(&joined.table.name);
        self.tables.iter().filter(is_member).map(member).collect()
    }
}

fn step(equalities: &[[Slot; 2]], from: usize, atom: usize) -> JoinStep {
    let pairs = equalities.iter().flat_map(|[a, b]| [(a, b), (b, a)]);
    let probes: BTreeMap<_, _> = pairs.filter(|(a, b)| (a.0, b.0) == (atom, from)).map(|(a, b)| (a.1, b.1)).collect();
    JoinStep { atom, from, probes: probes.into_iter().collect() }
}

impl Join {
    fn new(table: &TableRef, tables: &[TableRef], branch: &syntax::Branch) -> Result<Self, String> {
        let atom = |table| Atom { table, slots: Vec::new(), conditions: Vec::new(), members: Vec::new() };
        let mut binder = Binder { tables, branch, atoms: vec![atom(table.clone())] };
        let mut equalities = Vec::new();
        for joined in &branch.tables {
            binder.atoms.push(atom(binder.table(joined)?));
        }
        for ([left, right], within_one) in &branch.equalities {
            if let Some(condition) = within_one.as_ref().filter(|_| {
                binder.column(left).ok().map(|found| found.0) == binder.column(right).ok().map(|found| found.0)
            }) {
                binder.condition(condition)?;
                continue;
            }
            let [(a, family), (b, other)] = [binder.slot(left)?, binder.slot(right)?];
            if family != other {
                return Err(format!("{} and {} are of different types", left.column, right.column));
            }
            equalities.push([a, b]);
        }
        for condition in &branch.conditions {
            binder.condition(condition)?;
        }
        let (output, _) = binder.slot(branch.output.as_ref().expect("a branch selects a column"))?;
        for atom in 0..binder.atoms.len() {
            binder.atoms[atom].members = binder.members(atom)?;
        }

        let atoms = binder.atoms;
        let mut reached = vec![0];
        let mut outward = Vec::new();
        let mut next = 0;
        while let Some(&from) = reached.get(next) {
            let steps =
                (0..atoms.len()).filter(|atom| !reached.contains(atom)).map(|atom| step(&equalities, from, atom));
            let steps: Vec<JoinStep> = steps.filter(|step| !step.probes.is_empty()).collect();
            reached.extend(steps.iter().map(|step| step.atom));
            outward.extend(steps);
            next += 1;
        }
        if let Some(loose) = (0..atoms.len()).find(|atom| !reached.contains(atom)) {
            return Err(format!(
                "nothing ties {} to the row; join them by equal columns, as in link.customer_id = {}.id",
                atoms[loose].table.name, table.name.name
            ));
        }
        let inward = outward.iter().map(|forward| step(&equalities, forward.atom, forward.from)).collect();
        Ok(Self { atoms, equalities, output, outward, inward })
    }
}

impl Member {
    /// The numbers of the columns by which a step finds its rows.
    pub(crate) fn index(&self, step: &JoinStep) -> Vec<i32> {
        step.probes.iter().map(|(slot, _)| self.slots[*slot].1).collect()
    }
}

impl Plans {
    pub fn new(tables: &[TableRef]) -> Self {
        let plan = |table: &TableRef| {
            let rule = table.rule()?;
            let joins = syntax::parse(rule.subscribe_by.as_ref()?, rule.joins())
                .and_then(|branches| branches.iter().map(|branch| Join::new(table, tables, branch)).collect());
            Some((table.id, joins.map_err(|why| format!("subscribe_by: {why}"))))
        };
        Self(tables.iter().filter_map(plan).collect())
    }

    pub fn invalid_rules(&self) -> impl Iterator<Item = (u32, &String)> {
        self.0.iter().filter_map(|(table, plan)| Some((*table, plan.as_ref().err()?)))
    }

    pub(super) fn joins(&self) -> impl Iterator<Item = (u32, usize, &Join)> {
        self.0.iter().flat_map(|(table, plan)| plan.iter().flatten().enumerate().map(|(at, join)| (*table, at, join)))
    }

    /// The tables whose subscribers depend on other rows.
    pub fn joined(&self) -> Vec<u32> {
        let all: BTreeSet<u32> =
            self.joins().filter(|(.., join)| join.atoms.len() > 1).map(|(table, ..)| table).collect();
        all.into_iter().collect()
    }

    /// The columns whose values the joins look at.
    pub(super) fn columns_read(&self) -> BTreeSet<ColumnId> {
        let members = self.joins().flat_map(|(.., join)| &join.atoms).flat_map(|atom| &atom.members);
        let read = |member: &Member| {
            let numbers = member.slots.iter().map(|(_, number)| number).chain(&member.filtered);
            numbers.map(|number| (member.table, *number)).collect::<Vec<_>>()
        };
        members.flat_map(read).collect()
    }

    /// The tables that the router must keep, each with the lists of columns by which it looks for their rows.
    pub fn indexes(&self) -> BTreeMap<u32, BTreeSet<Vec<i32>>> {
        let mut all: BTreeMap<u32, BTreeSet<_>> = BTreeMap::new();
        for (.., join) in self.joins() {
            for step in join.outward.iter().chain(&join.inward) {
                for member in &join.atoms[step.atom].members {
                    all.entry(member.table).or_default().insert(member.index(step));
                }
            }
        }
        all
    }
}
