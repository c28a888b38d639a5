//! The query that describes objects. It serves a load, the event triggers, and the comparison of two schemas.

use millrace_model::{Selection, TableName, TableRef, schema::Key};
use millrace_postgres_client::sql::oids;
use serde::Deserialize;

use crate::{
    database::MONEY_DIGITS,
    extension::{is_scripted, was_added},
};

pub const MEANING: &str = include_str!("meaning.sql");

/// How the object `id` of the kind `kind` was before Millrace changed it.
const ORIGINAL: &str = "CASE kind
        WHEN 'table' THEN (SELECT jsonb_build_object('identity', identity, 'index_name', index_name) FROM millrace.replica_identities WHERE relation = id)
        WHEN 'sequence' THEN (SELECT jsonb_build_object('increment', increment) FROM millrace.increments WHERE sequence = id) END";

#[derive(Deserialize)]
pub struct Standalone {
    pub key: Key,
    pub schema: Option<String>,
    /// Set for a relation.
    pub name: Option<String>,
}

impl Standalone {
    pub fn is_selected(&self, selection: &Selection) -> bool {
        match (&self.schema, &self.name) {
            (Some(schema), Some(name)) => selection.selects(&TableRef::named(self.key.1, TableName::new(schema, name))),
            (Some(schema), None) => selection.covers_schema(schema),
            (None, _) => selection.covers_database(),
        }
    }
}

/// `roots` are two arrays, of catalogs and of ids. In a trigger, `changed` says of each object whether it has just been written.
pub fn describe_sql(roots: &str, changed: Option<&str>) -> String {
    fill_in(roots, changed, ORIGINAL, &is_scripted("node.class", "node.id"))
}

/// The query for a destination's standalone objects, and what makes the one that describes some of them. Every table of
/// an extension's counts there, since only the source can tell whether it has the user's rows.
pub fn destination_queries() -> (String, impl Fn(&[Key]) -> String) {
    let is_member = |class: &str, id: &str| {
        format!(
            "({class} <> 'pg_class'::regclass AND EXISTS (SELECT FROM pg_depend WHERE classid = {class} AND objid = {id} AND deptype = 'e' OFFSET 0))"
        )
    };
    let standalone = include_str!("standalone.sql").replace(":is_scripted", &is_member("class", "id"));
    (standalone, move |roots: &[Key]| {
        fill_in(&roots_sql(roots), None, "NULL::jsonb", &is_member("node.class", "node.id"))
    })
}

pub fn roots_sql(roots: &[Key]) -> String {
    format!("{}, {}", oids(roots.iter().map(|key| key.0)), oids(roots.iter().map(|key| key.1)))
}

fn fill_in(roots: &str, changed: Option<&str>, original: &str, is_left_out: &str) -> String {
    include_str!("describe.sql")
        .replace(":is_scripted", is_left_out)
        .replace(":was_added", &was_added("w"))
        .replace(":view_version", VIEW_VERSION)
        .replace(":original", original)
        .replace(":mentioned", include_str!("mentioned.sql"))
        .replace(":meaning", MEANING)
        .replace(":money_digits", MONEY_DIGITS)
        .replace(":inherits", &inherits("r"))
        .replace(":roots", roots)
        .replace(":changed", changed.unwrap_or("true"))
        .replace(":writers", changed.map_or("NULL", |_| "array_remove(writers::text[]::int8[], NULL)"))
}

/// Differs after each refresh of the materialized view `c`. One made `CONCURRENTLY` leaves no trace in the catalog, so
/// without event triggers the statistics have to tell.
pub const VIEW_VERSION: &str = "
    concat(relfilenode, CASE WHEN NOT EXISTS (SELECT FROM pg_event_trigger WHERE starts_with(evtname, '_millrace_') AND evtenabled = 'A')
        THEN ' ' || pg_stat_get_tuples_inserted(c.oid) + pg_stat_get_tuples_deleted(c.oid) END)";

/// The query for a source's objects that are no part of another.
pub fn standalone_sql() -> String {
    include_str!("standalone.sql").replace(":is_scripted", &is_scripted("class", "id"))
}

/// An array of the names of the tables that `table`, a row of `pg_class`, inherits from without being a partition.
pub fn inherits(table: &str) -> String {
    format!(
        "ARRAY(WITH RECURSIVE up (id) AS (SELECT inhparent FROM pg_inherits WHERE inhrelid = {table}.oid AND NOT {table}.relispartition
                UNION SELECT inhparent FROM up JOIN pg_inherits ON inhrelid = up.id)
            SELECT jsonb_build_object('schema', object_names[1], 'name', object_names[2])
            FROM up, pg_identify_object_as_address('pg_class'::regclass, id, 0) WHERE object_names IS NOT NULL ORDER BY id)"
    )
}
