//! Reads the source's schema. One query serves for a load's description and for the event triggers.

mod sequences;
mod triggers;

use millrace_model::{
    Result, Selection, TableName, TableRef,
    schema::{Description, Key},
};
use serde::Deserialize;

pub use triggers::triggers_sql;
pub(super) use triggers::{ROUTES_LOCK, drop_triggers_sql};

use super::Source;
use crate::{
    connect::{Connection, rows, scalar},
    error::DbError,
    sql::{from_json, oids},
};

pub(crate) const MEANING: &str = include_str!("meaning.sql");

#[derive(Deserialize)]
struct Standalone {
    key: Key,
    schema: Option<String>,
    name: Option<String>,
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

/// `roots` are two arrays, of catalogs and of ids. `changed` says of each object whether it has just been written.
fn describe_sql(roots: &str, changed: &str) -> String {
    include_str!("describe.sql")
        .replace(":mentioned", include_str!("mentioned.sql"))
        .replace(":meaning", MEANING)
        .replace(":inherits", &super::layout::inherits("r"))
        .replace(":roots", roots)
        .replace(":changed", changed)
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
    let standalone: Vec<Standalone> = rows(connection, include_str!("standalone.sql")).await?;
    let selected = standalone.iter().filter(|object| object.is_selected(selection)).map(|object| object.key);
    let roots: Vec<Key> = selected.chain(carried.iter().copied().map(Key::relation)).collect();
    let roots = format!("{}, {}", oids(roots.iter().map(|key| key.0)), oids(roots.iter().map(|key| key.1)));
    let large_objects = "SELECT EXISTS (SELECT FROM pg_largeobject_metadata)::text";
    let description = Description {
        objects: from_json(&text(connection, &format!("SELECT ({})::text", describe_sql(&roots, "true"))).await?)?,
        others: standalone.iter().map(|object| object.key).collect(),
        has_large_objects: selection.covers_database() && text(connection, large_objects).await? == "true",
        database: text(connection, "SELECT current_database()::text").await?,
        exact: false,
        roles: scalar(connection, "SELECT ARRAY(SELECT rolname::text FROM pg_roles ORDER BY 1)").await?,
    };
    Ok((description, text(connection, include_str!("fingerprint.sql")).await?))
}

impl Source {
    /// Differs after any schema change.
    pub async fn schema_fingerprint(&mut self) -> Result<String> {
        self.scalar(include_str!("fingerprint.sql"), "look for schema changes").await
    }
}
