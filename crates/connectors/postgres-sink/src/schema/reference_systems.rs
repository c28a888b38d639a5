//! PostGIS creates a column `geography(Point, SRID)` only if it has that reference system, and a load creates tables
//! before it brings rows. So the destination is lent those that it lacks, within the transaction that creates the tables.

use millrace_checkpoint::Checkpoint;
use millrace_model::{Result, schema::Description};
use millrace_postgres_catalog::extension::REFERENCE_SYSTEMS;
use millrace_postgres_client::{
    Explain,
    sql::{list, literal},
};

use super::run::{MANUAL_REMEDY, statement_fault};
use crate::connection::Connection;

const DOING: &str = "give the destination the source's reference systems";

/// Returns the statement that takes them back, which is empty if no load is going to bring them.
pub(super) async fn lend(
    connection: &Connection,
    description: Option<&Description>,
    checkpoint: &Checkpoint,
) -> Result<String> {
    let Some(rows) = description.map(|description| &description.reference_systems).filter(|rows| !rows.is_empty())
    else {
        return Ok(String::new());
    };
    let Some(table) = connection.text_rows(REFERENCE_SYSTEMS).await.doing(DOING)?.concat().pop() else {
        return Ok(String::new());
    };
    let lacking = format!(
        "FROM json_populate_recordset(NULL::{table}, {}) own WHERE NOT EXISTS (SELECT FROM {table} WHERE srid = own.srid)",
        literal(&serde_json::json!(rows).to_string())
    );
    let srids = connection.text_rows(&format!("SELECT srid {lacking}")).await.doing(DOING)?.concat();
    if srids.is_empty() {
        return Ok(String::new());
    }
    let insert = format!("INSERT INTO {table} SELECT * {lacking}");
    connection.text_rows(&insert).await.map_err(|error| statement_fault(&error, &insert, MANUAL_REMEDY))?;
    let is_loaded =
        checkpoint.tables.iter().any(|entry| entry.table.name.name == "spatial_ref_sys" && entry.stage.awaits_rows());
    Ok(if is_loaded { format!("DELETE FROM {table} WHERE srid IN ({})", list(srids, ", ")) } else { String::new() })
}
