//! A slice as a condition in the source's SQL, for loads, comparisons and uploads. Each is on a table that is
//! named in full, without an alias.

use millrace_model::{TableRef, binding::BoundColumn, quote_identifier};
use millrace_types::oid;

use super::{
    Plans,
    plan::{Join, Slot, stored_columns},
};

fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\\").replace('\'', "''"))
}

/// The columns under each name that a rule may have for them.
fn named(table: &TableRef, before: &str) -> String {
    let columns = stored_columns(table);
    let is_free = |column: &&BoundColumn| columns.iter().all(|other| other.rule_name() != column.name);
    let names = columns
        .iter()
        .map(|column| (column, column.rule_name()))
        .chain(columns.iter().filter(is_free).map(|column| (column, &*column.name)));
    let list: Vec<_> = names
        .map(|(column, name)| format!("{before}{} AS {}", quote_identifier(&column.name), quote_identifier(name)))
        .collect();
    list.join(", ")
}

/// An expression of a rule, on the row that the statement is at.
pub fn filter_condition(table: &TableRef, text: &str) -> String {
    format!("(SELECT ({text}\n) FROM (SELECT {}) AS own)", named(table, &format!("{}.", table.name.sql())))
}

fn join_condition(join: &Join, subscribers: &str) -> String {
    let root = &join.atoms[0];
    let column = |(atom, slot): Slot| match &join.atoms[atom].slots[slot] {
        column if atom == 0 => format!("{}.{}", root.table.name.sql(), quote_identifier(&column.name)),
        column => format!("a{atom}.{}", quote_identifier(column.rule_name())),
    };
    let is_numeric = join.atoms[join.output.0].slots[join.output.1].meaning.base_type == oid::NUMERIC;
    let output = if is_numeric { format!("trim_scale({})", column(join.output)) } else { column(join.output) };
    let mut tests: Vec<String> =
        join.equalities.iter().map(|[a, b]| format!("{} = {}", column(*a), column(*b))).collect();
    tests.push(format!("{output}::text COLLATE \"C\" IN ({subscribers})"));
    let tables = join.atoms.iter().enumerate().skip(1).map(|(at, atom)| {
        let only = if atom.members.len() > 1 { "" } else { "ONLY " };
        let conditions: String = atom.conditions.iter().map(|text| format!(" AND ({text})")).collect();
        let rows = format!("SELECT {} FROM {only}{}", named(&atom.table, ""), atom.table.name.sql());
        format!("(SELECT * FROM ({rows}) AS own WHERE true{conditions}) AS a{at}")
    });
    let joined = match tables.collect::<Vec<_>>().join(", ") {
        tables if tables.is_empty() => tests.join(" AND "),
        tables => format!("EXISTS (SELECT FROM {tables} WHERE {})", tests.join(" AND ")),
    };
    root.conditions.iter().fold(joined, |all, text| format!("{all} AND {}", filter_condition(&root.table, text)))
}

/// `None` if the table goes to everybody.
pub fn slice_condition(plans: &Plans, table: u32, subscribers: &[String]) -> Result<Option<String>, String> {
    let Some(plan) = plans.0.get(&table) else { return Ok(None) };
    let subscribers: String = subscribers.iter().map(|subscriber| format!(", {}", literal(subscriber))).collect();
    let subscribers = subscribers.strip_prefix(", ").unwrap_or("NULL");
    let joins: Vec<_> =
        plan.as_ref().map_err(Clone::clone)?.iter().map(|join| join_condition(join, subscribers)).collect();
    Ok(Some(format!("({})", joins.join(" OR "))))
}
