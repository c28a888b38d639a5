//! Constraints that PostgreSQL checks by triggers, and so not for applied rows: which values may break them, and the
//! queries that find the rows. No I/O.

use std::{collections::BTreeSet, sync::Arc};

use millrace_model::{
    Change, Value,
    peer::{MemberNumber, state},
    quote_identifier,
};
use millrace_postgres_client::sql::{list, literal};
use millrace_postgres_sink::WritePlan;
use serde::Deserialize;

/// Beyond this many values, the whole table is searched instead.
const MOST_VALUES: usize = 100_000;

/// A foreign key, or a deferrable unique constraint.
#[derive(Deserialize)]
pub(super) struct Constraint {
    pub id: u32,
    pub name: String,
    /// The table that has the constraint, as written in a `FROM`.
    pub table: String,
    /// The SQL for the primary key of that table's row `t`, if the table has one.
    pub key: Option<String>,
    /// That table is the one which was asked about, or its root.
    is_own: bool,
    nulls_clash: bool,
    pub parent: Option<Parent>,
    columns: Vec<ConstraintColumn>,
}

#[derive(Deserialize)]
pub(super) struct Parent {
    id: u32,
    table: String,
    is_own: bool,
}

#[derive(Deserialize)]
struct ConstraintColumn {
    name: String,
    /// The parent's type, if there is one.
    kind: String,
    equals: String,
    parent_name: Option<String>,
    parent_equals: Option<String>,
}

pub(super) fn constraints_sql(relation: u32) -> String {
    include_str!("constraints.sql").replace(":relation", &relation.to_string())
}

/// The values of one constraint's columns that a transaction has brought in, or taken from a parent.
pub(super) struct Suspects {
    pub constraint: Arc<Constraint>,
    /// The table by which the constraint was found.
    pub relation: u32,
    /// `None` stands for all.
    values: Option<BTreeSet<Vec<String>>>,
    has_lost_parent: bool,
}

/// Who asks, and from when on writes can be concurrent.
pub(super) struct Asker<'a> {
    pub stream: &'a str,
    pub member: MemberNumber,
    pub floor: i64,
}

impl Suspects {
    pub(super) fn new(constraint: &Arc<Constraint>, relation: u32) -> Self {
        Self { constraint: constraint.clone(), relation, values: Some(BTreeSet::new()), has_lost_parent: false }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.values.as_ref().is_some_and(BTreeSet::is_empty)
    }

    /// `constraint` is as the plan's table sees it, and the changes are all to that table.
    pub(super) fn note(&mut self, constraint: &Constraint, plan: &WritePlan, changes: &[&Change<'_>]) {
        let places = |name: fn(&ConstraintColumn) -> Option<&String>| -> Option<Vec<usize>> {
            let place = |column| plan.columns.iter().position(|planned| planned.sql == quote_identifier(column));
            constraint.columns.iter().map(|column| place(name(column)?)).collect()
        };
        let is_parent = constraint.parent.as_ref().is_some_and(|parent| parent.is_own);
        let child_places = places(|column| Some(&column.name));
        let parent_places = places(|column| column.parent_name.as_ref());
        for change in changes {
            let old: Option<Vec<Value<'_>>> = change.old.map(|old| old.values().collect());
            let new: Option<Vec<Value<'_>>> = change.new.map(|_| change.new_values().collect());
            if constraint.is_own {
                self.add(child_places.as_deref(), new.as_deref(), old.as_deref());
            }
            if is_parent {
                self.has_lost_parent |= self.add(parent_places.as_deref(), old.as_deref(), new.as_deref());
            }
        }
    }

    /// Adds the values of `row` unless `other` has the same. Without `places`, some column is not in the log.
    fn add(&mut self, places: Option<&[usize]>, row: Option<&[Value<'_>]>, other: Option<&[Value<'_>]>) -> bool {
        let Some(row) = row else { return false };
        if places.zip(other).is_some_and(|(places, other)| places.iter().all(|at| row[*at] == other[*at])) {
            return false;
        }
        let text = |at: &usize| row[*at].text().map(|text| String::from_utf8_lossy(text).into_owned());
        match (places.map(|places| places.iter().map(text).collect::<Option<Vec<_>>>()), &mut self.values) {
            (Some(None), _) if !self.constraint.nulls_clash => return false,
            (Some(Some(tuple)), Some(values)) if values.len() < MOST_VALUES => _ = values.insert(tuple),
            _ => self.values = None,
        }
        true
    }

    /// The parameters of [`Suspects::query`]: the values, by column.
    pub(super) fn parameters(&self) -> Vec<Vec<&str>> {
        let Some(values) = &self.values else { return Vec::new() };
        (0..self.constraint.columns.len()).map(|at| values.iter().map(|tuple| &*tuple[at]).collect()).collect()
    }

    /// Each row of its result has a table's id in the stream and keys there: of orphans, or of rows with one value.
    /// Either is null for rows that have no versions.
    pub(super) fn query(&self, asker: &Asker<'_>) -> String {
        let constraint = &*self.constraint;
        let columns =
            || constraint.columns.iter().zip(1..).map(|(column, at)| (column, quote_identifier(&column.name), at));
        let key = constraint.key.as_deref().unwrap_or("NULL::text");
        let names = format!(
            "LEFT JOIN millrace.peer_names n ON (n.stream, n.relation, n.name) = ({}, t.tableoid, '')",
            literal(asker.stream)
        );
        let is_set = list(columns().map(|(_, name, _)| format!("num_nulls(t.{name}) = 0")), " AND ");
        let values = match self.values {
            Some(_) => format!(
                "SELECT {}",
                list(columns().map(|(column, _, at)| format!("unnest(${at})::{} AS c{at}", column.kind)), ", ")
            ),
            None => format!(
                "SELECT DISTINCT {} FROM {} t WHERE {is_set}",
                list(columns().map(|(_, name, at)| format!("t.{name} AS c{at}")), ", "),
                constraint.table
            ),
        };
        let has_value =
            list(columns().map(|(column, name, at)| format!("s.c{at} {} t.{name}", column.equals)), " AND ");
        // Rows that were wrong before, or at their sender, are the application's business.
        let is_local_write = format!("v.stamp > {} AND v.version[{}] = v.stamp", asker.floor, asker.member + 1);
        let row_is_local = format!(
            "EXISTS (SELECT FROM millrace.peer_versions v WHERE (v.relation, v.key) = (t.tableoid, {key} COLLATE \"C\") AND {is_local_write})"
        );

        let Some(parent) = &constraint.parent else {
            let chosen = match (&self.values, constraint.nulls_clash) {
                (Some(_), _) => format!("EXISTS (SELECT FROM ({values}) s WHERE {has_value})"),
                (None, true) => "true".into(),
                (None, false) => is_set,
            };
            return format!(
                "SELECT n.table_id, array_agg({key}) FROM {} t {names} WHERE {chosen} GROUP BY n.table_id, {}
                 HAVING count(*) > 1 AND ({} OR bool_or({row_is_local}))",
                constraint.table,
                list(columns().map(|(_, name, _)| format!("t.{name}")), ", "),
                constraint.key.is_none()
            );
        };
        let is_parent = list(
            columns().map(|(column, _, at)| {
                let equals =
                    if self.values.is_some() { column.parent_equals.as_deref() } else { Some(&*column.equals) };
                let name = quote_identifier(column.parent_name.as_deref().unwrap_or_default());
                format!("p.{name} {} s.c{at}", equals.unwrap_or_default())
            }),
            " AND ",
        );
        // The lock keeps the application from deleting a parent before it can see the new child.
        format!(
            "WITH lacking AS MATERIALIZED (
                 SELECT * FROM ({values}) s WHERE NOT EXISTS (SELECT FROM {} p WHERE {is_parent} FOR KEY SHARE))
             SELECT n.table_id, array_agg({key}) FROM lacking s JOIN {} t ON {has_value} {names}
             WHERE EXISTS (TABLE lacking) AND ({} AND ({} OR n.table_id IS NULL) OR {row_is_local}
                 OR EXISTS (SELECT FROM millrace.peer_versions v WHERE ({is_local_write} OR v.state <> '{}')
                     AND v.relation = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree({id})) || {id}::oid)))
             GROUP BY n.table_id",
            parent.table,
            constraint.table,
            self.has_lost_parent,
            constraint.key.is_none(),
            state::WRITTEN,
            id = parent.id
        )
    }
}
