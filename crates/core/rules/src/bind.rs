//! Binds a subscription's rules to one table.

use std::{collections::BTreeMap, sync::Arc};

use millrace_model::{
    TableRef,
    binding::{Binding, BoundColumn, RowRules},
    hold::Hold,
    rule::Rule,
    schema::{Key, Object},
};

use crate::without_key;

/// Notes the names by which rules reach the table now, so that no later rename or detach lifts a mask.
fn remember_names(row_rules: &RowRules, binding: &mut Binding, present: &TableRef) {
    let is_new_rule = |binding: &Binding, name| {
        let mut patterns = row_rules.rules.keys().filter(|pattern| pattern.matches_name(name));
        patterns.any(|pattern| !binding.former_selves().any(|former| pattern.reaches(&former)))
    };
    for parent in present.parents() {
        if is_new_rule(binding, parent) {
            binding.bound_as.inherits.push(parent.clone());
        }
    }
    if is_new_rule(binding, &present.name) {
        binding.later_names.push(present.name.clone());
    }
}

/// Where rules for several of a table's names differ, the more exact one counts, and then that for the older name.
fn rule_by_any_name(row_rules: &RowRules, names: impl Iterator<Item = TableRef>) -> Option<Rule> {
    let rules = names.map(|table| (row_rules.exactness(&table), Rule { ddl: None, ..row_rules.rule_for(&table) }));
    let merged = rules.filter(|(_, rule)| *rule != Rule::default()).reduce(|(exactness, old), (new_exactness, new)| {
        if new_exactness > exactness { (new_exactness, old.under(&new)) } else { (exactness, new.under(&old)) }
    });
    merged.map(|(_, rule)| rule)
}

/// `None` if the table goes through untouched. `earlier` is how it was bound until now.
pub fn bind(
    row_rules: &RowRules,
    table: &TableRef,
    columns: Vec<BoundColumn>,
    earlier: Option<&Binding>,
) -> Option<Arc<Binding>> {
    let present = TableRef { binding: None, ..table.clone() };
    let mut binding = earlier.cloned().unwrap_or_else(|| Binding {
        rule: Rule::default(),
        origin: None,
        mask_key: None,
        bound_as: present.clone(),
        later_names: Vec::new(),
        columns: Vec::new(),
        hold: Hold::Nothing,
    });
    remember_names(row_rules, &mut binding, &present);
    let rule = rule_by_any_name(row_rules, binding.former_selves().chain([present]));
    // A child table may have a rule by a name that its parent once had, which only the router knows.
    let may_inherit = table.parents().next().is_some() && row_rules.touches_rows();
    if rule.is_none() && !row_rules.binds_all() && !may_inherit {
        return None;
    }
    binding.rule = rule.unwrap_or_default();
    binding.mask_key = row_rules.mask_key.clone().filter(|_| !binding.rule.mask.is_empty());
    binding.origin.clone_from(&row_rules.origin);
    if !row_rules.holds_new_objects() {
        binding.hold = Hold::Nothing;
    }
    let mut binding = rebind(&binding, columns);
    // The columns that it has when holding begins are not new.
    if row_rules.holds_new_objects() && binding.hold == Hold::Nothing {
        Arc::make_mut(&mut binding).hold = Hold::NewColumns;
    }
    Some(binding)
}

/// The same rule over the columns as they are now. Each keeps the name by which the rule knows it.
pub fn rebind(binding: &Binding, mut columns: Vec<BoundColumn>) -> Arc<Binding> {
    for column in &mut columns {
        let earlier = binding.columns.iter().find(|earlier| earlier.number == column.number);
        column.known_as = earlier.map(|earlier| earlier.rule_name().to_owned()).filter(|known| *known != column.name);
        column.is_held = binding.hold != Hold::Nothing && earlier.is_none_or(|earlier| earlier.is_held);
    }
    Arc::new(Binding { columns, ..binding.clone() })
}

/// Gives each child table the old names by which rules know its parents and their columns. Without that, a
/// partition that is created after its parent has been renamed would escape the parent's rule.
pub(crate) fn inherit_old_names(row_rules: &RowRules, tables: &mut [TableRef]) {
    let has_old_names = |table: &TableRef, binding: &Binding| {
        let known_as = &binding.bound_as;
        known_as.name != table.name
            || !binding.later_names.is_empty()
            || known_as.parents().any(|name| table.parents().all(|now| now != name))
            || binding.columns.iter().any(|column| column.known_as.is_some())
    };
    let renamed = tables.iter().filter_map(|table| Some((table, table.binding.clone()?)));
    let renamed: BTreeMap<_, _> = renamed
        .filter(|(table, binding)| has_old_names(table, binding))
        .map(|(table, binding)| (table.name.clone(), binding))
        .collect();
    for table in tables {
        let parents: Vec<_> = table.parents().filter_map(|name| renamed.get(name)).collect();
        for parent in parents {
            let Some(mut child) = table.binding.as_deref().cloned() else { continue };
            for name in parent.bound_as.parents().chain([&parent.bound_as.name]).chain(&parent.later_names) {
                if child.bound_as.parents().all(|known| known != name) {
                    child.bound_as.inherits.push(name.clone());
                }
            }
            for column in child.columns.iter_mut().filter(|column| column.known_as.is_none()) {
                column.known_as = parent
                    .columns
                    .iter()
                    .find(|inherited| inherited.name == column.name)
                    .and_then(|inherited| inherited.known_as.clone());
            }
            table.binding = bind(row_rules, table, child.columns.clone(), Some(&child));
        }
    }
}

/// A table's columns among `objects`, in order.
pub fn described_columns(objects: &[Object], table: u32) -> Vec<BoundColumn> {
    let parts = objects.iter().filter(|object| object.whole == Some(Key::relation(table)));
    let bound = |object: &Object| {
        let column = object.column()?;
        Some(BoundColumn {
            number: object.key.2,
            name: object.name.clone(),

            meaning: column.meaning,
            type_id: column.type_id,
            type_modifier: column.type_modifier,
            ..BoundColumn::default()
        })
    };
    let mut columns: Vec<BoundColumn> = parts.filter_map(bound).collect();
    columns.sort_by_key(|column| column.number);
    columns.dedup_by_key(|column| column.number);
    columns
}

/// Whether the table's binding is what these rules make of it. `row_rules` has its mask key.
pub fn is_current(row_rules: &RowRules, table: &TableRef) -> bool {
    let columns = table.binding.as_ref().map(|binding| binding.columns.clone()).unwrap_or_default();
    let binding = bind(&without_key(row_rules), table, columns, table.binding.as_deref());
    table.delivers_as(&TableRef { binding, ..table.clone() })
}
