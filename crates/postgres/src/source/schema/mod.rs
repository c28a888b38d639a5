//! Reads the source's schema. One query serves for a load's description and for the event triggers.

mod sequences;
mod stamps;
mod triggers;

use millrace_model::{
    Selection, TableName, TableRef,
    schema::{Description, Key},
};
use serde::Deserialize;

pub use stamps::{Stamp, Stamps};
pub use triggers::triggers_sql;
pub(super) use triggers::{ROUTES_LOCK, drop_triggers_sql};

use crate::{
    connect::{Connection, rows, scalar},
    database::MONEY_DIGITS,
    error::DbError,
    extension::{REFERENCE_SYSTEMS, is_scripted, was_added},
    sql::{from_json, oids},
};

pub(crate) const MEANING: &str = include_str!("meaning.sql");

/// How the object `id` of the kind `kind` was before Millrace changed it.
const ORIGINAL: &str = "CASE kind
        WHEN 'table' THEN (SELECT jsonb_build_object('identity', identity, 'index_name', index_name) FROM millrace.replica_identities WHERE relation = id)
        WHEN 'sequence' THEN (SELECT jsonb_build_object('increment', increment) FROM millrace.increments WHERE sequence = id) END";

#[derive(Deserialize)]
pub(crate) struct Standalone {
    pub key: Key,
    pub schema: Option<String>,
    /// Set for a relation.
    pub name: Option<String>,
}

impl Standalone {
    fn is_selected(&self, selection: &Selection) -> bool {
        match (&self.schema, &self.name) {
            (Some(schema), Some(name)) => selection.selects(&TableRef::named(self.key.1, TableName::new(schema, name))),
            (Some(schema), None) => selection.covers_schema(schema),
            (None, _) => selection.covers_database(),
        }
    }
}

/// `roots` are two arrays, of catalogs and of ids. In a trigger, `changed` says of each object whether it has just been written.
fn describe_sql(roots: &str, changed: Option<&str>) -> String {
    fill_in(roots, changed, ORIGINAL, &is_scripted("node.class", "node.id"))
}

/// The query for a destination's standalone objects, and what makes the one that describes some of them. Every table of
/// an extension's counts there, since only the source can tell whether it has the user's rows.
pub(crate) fn destination_queries() -> (String, impl Fn(&[Key]) -> String) {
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

fn roots_sql(roots: &[Key]) -> String {
    format!("{}, {}", oids(roots.iter().map(|key| key.0)), oids(roots.iter().map(|key| key.1)))
}

fn fill_in(roots: &str, changed: Option<&str>, original: &str, is_left_out: &str) -> String {
    include_str!("describe.sql")
        .replace(":is_scripted", is_left_out)
        .replace(":was_added", &was_added("w"))
        .replace(":view_version", stamps::VIEW_VERSION)
        .replace(":original", original)
        .replace(":mentioned", include_str!("mentioned.sql"))
        .replace(":meaning", MEANING)
        .replace(":money_digits", MONEY_DIGITS)
        .replace(":inherits", &super::layout::inherits("r"))
        .replace(":roots", roots)
        .replace(":changed", changed.unwrap_or("true"))
        .replace(":writers", changed.map_or("NULL", |_| "array_remove(writers::text[]::int8[], NULL)"))
}

async fn text(connection: &mut Connection, query: &str) -> Result<String, DbError> {
    scalar(connection, query).await
}

/// What `selection` selects, and the tables `carried`. Returns also the schema's fingerprint.
pub(super) async fn describe(
    connection: &mut Connection,
    selection: &Selection,
    carried: &[u32],
) -> Result<(Description, String), DbError> {
    let query = include_str!("standalone.sql").replace(":is_scripted", &is_scripted("class", "id"));
    let standalone: Vec<Standalone> = rows(connection, &query).await?;
    let selected = standalone.iter().filter(|object| object.is_selected(selection)).map(|object| object.key);
    let roots: Vec<Key> = selected.chain(carried.iter().copied().map(Key::relation)).collect();
    let (roots, large_objects) = (roots_sql(&roots), "SELECT EXISTS (SELECT FROM pg_largeobject_metadata)::text");
    let mut description = Description {
        objects: from_json(&text(connection, &format!("SELECT ({})::text", describe_sql(&roots, None))).await?)?,
        others: standalone.iter().map(|object| object.key).collect(),
        has_large_objects: text(connection, large_objects).await? == "true",
        database: text(connection, "SELECT current_database()::text").await?,
        exact: false,
        reference_systems: Vec::new(),
        roles: scalar(connection, "SELECT ARRAY(SELECT rolname::text FROM pg_roles ORDER BY 1)").await?,
    };
    description.reference_systems = reference_systems(connection, &description).await?;
    // A large object belongs to whichever row has its id.
    const OID: u32 = 26;
    let may_refer = description.objects.iter().filter_map(|object| object.column()).any(|column| column.base.id == OID);
    description.has_large_objects &= may_refer || selection.covers_database();
    Ok((description, stamps::fingerprint(connection).await?))
}

async fn reference_systems(
    connection: &mut Connection,
    description: &Description,
) -> Result<Vec<serde_json::Value>, DbError> {
    let types = description.objects.iter().filter_map(|object| Some(&object.column()?.base));
    // The modifier has the SRID in these bits.
    let srids: Vec<u32> = types
        .filter(|it| it.name == "geography" && it.modifier > 0)
        .map(|it| (it.modifier as u32 >> 8) & 0xf_ffff)
        .collect();
    if srids.is_empty() {
        return Ok(Vec::new());
    }
    match scalar::<Option<String>>(connection, &format!("SELECT ({REFERENCE_SYSTEMS})")).await? {
        Some(table) => {
            rows(connection, &format!("SELECT * FROM {table} WHERE srid::oid = ANY ({})", oids(srids))).await
        }
        None => Ok(Vec::new()),
    }
}
