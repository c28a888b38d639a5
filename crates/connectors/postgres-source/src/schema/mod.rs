//! Reads the source's schema. One query serves for a load's description and for the event triggers.

mod sequences;
mod stamps;
mod triggers;

use millrace_model::{
    Selection,
    schema::{Description, Key},
};
use millrace_postgres_catalog::{
    describe::{Standalone, describe_sql, roots_sql, standalone_sql},
    extension::REFERENCE_SYSTEMS,
};
use millrace_postgres_client::{
    DbError, Session, rows, scalar,
    sql::{from_json, oids},
};
pub(crate) use sequences::{sample_sequences, unreadable_sequences};
pub(crate) use stamps::{Stamp, Stamps, catalog_writes, schema_fingerprint, schema_stamps};
pub(super) use triggers::{ROUTES_LOCK, drop_triggers_sql};
pub(crate) use triggers::{
    has_outdated_triggers, has_triggers, install_triggers, is_served_by_triggers, set_selections,
};
pub use triggers::{has_triggers_for_peers, triggers_sql};

async fn text(connection: &mut Session, query: &str) -> Result<String, DbError> {
    scalar(connection, query).await
}

/// What `selection` selects, and the tables `carried`. Returns also the schema's fingerprint.
pub(super) async fn describe(
    connection: &mut Session,
    selection: &Selection,
    carried: &[u32],
) -> Result<(Description, String), DbError> {
    let query = standalone_sql();
    let standalone: Vec<Standalone> = rows(connection, &query).await?;
    let selected = standalone.iter().filter(|object| object.is_selected(selection)).map(|object| object.key);
    let roots: Vec<Key> = selected.chain(carried.iter().copied().map(Key::relation)).collect();
    let roots = roots_sql(&roots);
    let large_objects = "SELECT EXISTS (SELECT FROM pg_largeobject_metadata)::text";
    let mut description = Description {
        objects: from_json(&text(connection, &format!("SELECT ({})::text", describe_sql(&roots, None))).await?)?,
        others: standalone.iter().map(|object| object.key).collect(),
        has_large_objects: text(connection, large_objects).await? == "true",
        database: text(connection, "SELECT current_database()::text").await?,
        exact: false,
        reference_systems: Vec::new(),
        roles: scalar(connection, "SELECT to_json(ARRAY(SELECT rolname::text FROM pg_roles ORDER BY 1))").await?,
    };
    description.reference_systems = reference_systems(connection, &description).await?;
    // A large object belongs to whichever row has its id.
    const OID: u32 = 26;
    let may_refer = description.objects.iter().filter_map(|object| object.column()).any(|column| column.base.id == OID);
    description.has_large_objects &= may_refer || selection.covers_database();
    Ok((description, stamps::fingerprint(connection).await?))
}

async fn reference_systems(
    connection: &mut Session,
    description: &Description,
) -> Result<Vec<serde_json::Value>, DbError> {
    let types = description.objects.iter().filter_map(|object| Some(&object.column()?.base));
    // The modifier has the SRID in these bits.
    let srids: Vec<u32> = types
        .filter(|base_type| base_type.name == "geography" && base_type.modifier > 0)
        .map(|base_type| (base_type.modifier as u32 >> 8) & 0xf_ffff)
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
