//! A large transaction's rows wait for their versions in a temporary table, so that memory stays bounded.

use foldhash::HashMap;
use millrace_model::{Result, Row, RowWriter};
use millrace_postgres_client::Explain;
use tokio_postgres::types::Type;

use super::merger::{DOING, Merger};
use crate::merge::{Amounts, Image};

const CREATE: &str = "
    CREATE TEMP TABLE millrace_images (table_id oid, key bytea, image bytea, increments text, is_inserted boolean,
        PRIMARY KEY (table_id, key)) ON COMMIT DROP";
const KEEP: &str = "
    INSERT INTO pg_temp.millrace_images
    SELECT $1, pg_catalog.unnest($2), pg_catalog.unnest($3), pg_catalog.unnest($4), pg_catalog.unnest($5)
    ON CONFLICT (table_id, key) DO UPDATE SET image = excluded.image, increments = excluded.increments, is_inserted = excluded.is_inserted";
const READ: &str = "
    SELECT found.* FROM pg_catalog.unnest($2) asked, LATERAL (
        SELECT key, image, increments, is_inserted FROM pg_temp.millrace_images WHERE table_id = $1 AND key = asked OFFSET 0) found";

pub(super) async fn earlier_images(
    merger: &Merger<'_>,
    table: u32,
    keys: Vec<Vec<u8>>,
) -> Result<HashMap<Vec<u8>, Image>> {
    if !merger.state.open.has_parts || keys.is_empty() {
        return Ok(HashMap::default());
    }
    let rows = merger
        .writer
        .connection
        .client
        .query_typed(READ, &[(&table, Type::OID), (&keys, Type::BYTEA_ARRAY)])
        .await
        .doing(DOING)?;
    let image = |found: &tokio_postgres::Row| {
        let row = found.get::<_, Option<&[u8]>>(1).map(|bytes| Row(bytes).values().collect::<RowWriter>());
        let increments = Amounts::parse(found.get::<_, Option<&str>>(2).map(str::as_bytes));
        (found.get(0), Image::earlier(row, increments, found.get(3)))
    };
    Ok(rows.iter().map(image).collect())
}

pub(super) async fn keep_images(merger: &mut Merger<'_>, table: u32, images: &HashMap<Vec<u8>, Image>) -> Result<()> {
    if !std::mem::replace(&mut merger.state.open.has_parts, true) {
        merger.writer.connection.client.batch_execute(CREATE).await.doing(DOING)?;
    }
    let keys: Vec<&[u8]> = images.keys().map(Vec::as_slice).collect();
    let rows: Vec<Option<&[u8]>> = images.values().map(|image| image.row.as_ref().map(|row| row.row().0)).collect();
    let increments: Vec<Option<String>> = images.values().map(|image| image.increments.json()).collect();
    let are_inserted: Vec<bool> = images.values().map(|image| image.is_inserted).collect();
    let parameters = [
        (&table as _, Type::OID),
        (&keys as _, Type::BYTEA_ARRAY),
        (&rows as _, Type::BYTEA_ARRAY),
        (&increments as _, Type::TEXT_ARRAY),
        (&are_inserted as _, Type::BOOL_ARRAY),
    ];
    merger.writer.connection.client.execute_typed(KEEP, &parameters).await.map(drop).doing(DOING)
}
