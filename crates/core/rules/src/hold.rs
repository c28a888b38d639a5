//! Decides which new tables and columns flow, for a subscription with `new_objects = "hold"`.
//!
//! Invariant: a column flows only if the subscription began with it, an operator accepted it, a rule names it, or it
//! is the namesake of one that flows in its table's parent or predecessor. The marks lie in the router's bindings,
//! which go by id, so neither a rename nor a restart changes them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use millrace_model::{
    Route, TableName, TableRef,
    binding::{Binding, BoundColumn},
    hold::{Held, Hold, WHOLE_TABLE},
    schema::{Key, Object},
};

use crate::{bind, bind::inherit_old_names, layout::find};

/// Marks a table that the route has not had before.
pub fn hold_new_table(route: &Route, table: &mut TableRef) {
    let holds = route.row_rules.holds_new_objects() && route.holding.has_baseline;
    if let Some(binding) = table.binding.as_mut().filter(|_| holds).map(Arc::make_mut) {
        binding.hold = Hold::Table;
        for column in &mut binding.columns {
            column.is_held = true;
        }
    }
}

/// Whether the route's rules hide less of `table` than the `earlier` route's did only because a rule is gone that knew
/// it by a former name or parent. Whoever renames the rule of a renamed table does not think of its old copies.
pub fn has_lost_its_rule(route: &Route, earlier: &Route, table: &TableRef, was: &Binding) -> bool {
    let is_gone = |pattern| !route.row_rules.rules.contains_key(pattern);
    let mut gone = earlier.row_rules.rules.keys().filter(|pattern| is_gone(pattern) && !pattern.reaches(table));
    table.rule().is_some_and(|rule| !rule.hides_as_much_as(&was.rule))
        && gone.any(|pattern| was.former_selves().any(|former| pattern.reaches(&former)))
}

fn hold_of(table: &TableRef) -> Hold {
    table.binding.as_ref().map_or(Hold::Nothing, |binding| binding.hold)
}

fn columns_of(table: &TableRef) -> impl Iterator<Item = &BoundColumn> {
    table.binding.iter().flat_map(|binding| &binding.columns)
}

fn flowing_names(table: &TableRef) -> BTreeSet<String> {
    columns_of(table).filter(|column| !column.is_held).map(|column| column.name.clone()).collect()
}

/// The numbers of the columns that its rule names. A name stands for the column that had it first, but a mask covers
/// whichever column has it.
fn named_by_rule(Binding { rule, columns, .. }: &Binding) -> BTreeSet<i32> {
    let listed = rule.columns.iter().chain(&rule.key).flatten().chain(rule.rename.keys()).chain(&rule.mask);
    let found = listed.filter_map(|name| find(columns, name).ok()).map(|index| &columns[index]);
    found.chain(columns.iter().filter(|column| rule.mask.contains(&column.name))).map(|column| column.number).collect()
}

/// Whether the table has a column that is masked by a rule which has matched no table so far, and so may be mistyped.
fn may_be_meant_by_unmatched_rule(route: &Route, table: &TableRef) -> bool {
    let is_unmasked = |name: &String| {
        columns_of(table).any(|column| column.name == *name)
            && table.rule().is_none_or(|rule| !rule.mask.contains(name))
    };
    let mut rules = route.row_rules.rules.iter().filter(|(_, rule)| rule.mask.iter().any(is_unmasked));
    rules.any(|(pattern, _)| !route.tables.iter().any(|table| pattern.matches(table)))
}

/// The table with all marks lifted that may be. `None` if none may.
fn released(route: &Route, table: &TableRef, by_name: &BTreeMap<&TableName, &TableRef>) -> Option<TableRef> {
    let mut binding = Binding::clone(table.binding.as_ref()?);
    let is_accepted = |number: i32| route.holding.accepted.contains(&(table.id, number));
    let parents = table.parents().filter_map(|name| by_name.get(name)).filter(|parent| hold_of(parent) != Hold::Table);
    let mut namesakes: Option<BTreeSet<String>> = parents.map(|parent| flowing_names(parent)).reduce(|a, b| &a | &b);
    if binding.hold == Hold::Table {
        let all = || binding.columns.iter().map(|column| column.name.clone()).collect();
        if route.holding.is_open_ended && !may_be_meant_by_unmatched_rule(route, table) {
            namesakes = Some(all());
        } else if let Some(pattern) = route.row_rules.rules.keys().find(|pattern| pattern.names(&table.name)) {
            let known = route.holding.named_columns.get(pattern).cloned().unwrap_or_else(all);
            namesakes.get_or_insert_default().extend(known);
        }
        if namesakes.is_none() && !is_accepted(WHOLE_TABLE) {
            return None;
        }
        // Its rule goes by the names that it has now.
        binding = Arc::unwrap_or_clone(bind(&route.row_rules, table, binding.columns, None)?);
        for column in &mut binding.columns {
            column.is_held = true;
        }
    }
    let named = named_by_rule(&binding);
    let namesakes = namesakes.unwrap_or_default();
    for column in &mut binding.columns {
        column.is_held &=
            !(is_accepted(column.number) || named.contains(&column.number) || namesakes.contains(&column.name));
    }
    Some(TableRef { binding: Some(binding.into()), ..table.clone() }).filter(|released| released != table)
}

/// Without its key, no change of a table could find its row.
fn flows(table: &TableRef) -> bool {
    let has_rule_key = table.rule().is_some_and(|rule| rule.key.is_some());
    hold_of(table) != Hold::Table
        && (has_rule_key || columns_of(table).all(|column| !(column.is_held && column.meaning.in_key)))
}

/// `route.tables` has all selected tables. Lifts the marks that may be lifted, passes parents' rules on to children,
/// and moves the tables that do not flow to `route.holding`.
pub fn sort_out_held(route: &mut Route) {
    let is_marked = |table: &TableRef| hold_of(table) == Hold::Table || columns_of(table).any(|column| column.is_held);
    // What is released in a parent reaches its children in the next round.
    while route.tables.iter().any(is_marked) {
        let by_name = route.tables.iter().map(|table| (&table.name, table)).collect();
        let marked = route.tables.iter().enumerate().filter(|(_, table)| is_marked(table));
        let changes: Vec<_> = marked.filter_map(|(at, table)| Some((at, released(route, table, &by_name)?))).collect();
        if changes.is_empty() {
            break;
        }
        for (at, table) in changes {
            route.tables[at] = table;
        }
    }
    inherit_old_names(&route.row_rules, &mut route.tables);
    route.holding.tables = route.tables.extract_if(.., |table| !flows(table)).collect();

    let Route { row_rules, holding, tables, .. } = route;
    holding.named_columns.retain(|pattern, _| row_rules.holds_new_objects() && row_rules.rules.contains_key(pattern));
    for pattern in row_rules.rules.keys().filter(|_| row_rules.holds_new_objects()) {
        if let Some(table) = tables.iter().find(|table| pattern.names(&table.name)) {
            holding.named_columns.insert(pattern.clone(), flowing_names(table));
        }
    }
}

/// What the route holds back. A partitioned table stands for its partitions.
pub fn held_objects(route: &Route) -> Vec<Held> {
    let mut all = Vec::new();
    for table in route.holding.tables.iter().chain(&route.tables) {
        let held = |column: Option<String>, numbers: Vec<i32>| Held {
            table: TableRef { binding: None, ..table.clone() },
            column,
            ids: numbers.into_iter().map(|number| (table.id, number)).collect(),
            stops_table: !flows(table),
        };
        if hold_of(table) == Hold::Table {
            all.push(held(None, columns_of(table).map(|column| column.number).chain([WHOLE_TABLE]).collect()));
        } else if table.rule().is_none_or(|rule| rule.columns.is_none()) || !flows(table) {
            let columns = columns_of(table).filter(|column| column.is_held);
            all.extend(columns.map(|column| held(Some(column.name.clone()), vec![column.number])));
        }
    }
    let names: BTreeSet<_> = all.iter().map(|held| (held.table.name.clone(), held.column.clone())).collect();
    all.retain(|held| held.table.ancestors.iter().all(|name| !names.contains(&(name.clone(), held.column.clone()))));
    all
}

/// Takes these tables, with their parts, out of a description.
pub fn withhold_tables(objects: &mut Vec<Object>, tables: impl Iterator<Item = u32>) {
    let mut gone: BTreeSet<Key> = tables.map(Key::relation).collect();
    while !gone.is_empty() {
        let is_gone =
            |object: &mut Object| gone.contains(&object.key) || object.whole.is_some_and(|whole| gone.contains(&whole));
        gone = objects.extract_if(.., is_gone).map(|object| object.key).collect();
    }
}
