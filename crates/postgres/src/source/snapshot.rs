//! The source as of one position in its log.

use std::{collections::BTreeMap, ops::Range};

use millrace_model::{
    Fault, Lsn, Result, Selection, TableName,
    compare::{Container, Digest, HashedAs},
    peer::Standing,
    schema::{Description, LoadedTable},
};
use serde::Deserialize;

use super::{
    Connector, Reader, Source,
    reader::{UNLOCK, join_snapshot},
    schema::{self, MEANING},
};
use crate::{
    Explain,
    connect::{rows, run},
    digest,
    error::DIVISION_BY_ZERO,
    sql::{oids, session_name},
};

/// A transaction that sees exactly what was committed up to `lsn`.
pub struct Snapshot {
    source: Source,
    pub lsn: Lsn,
    /// By this, other sessions can share it for as long as it lasts.
    pub name: String,
    /// Its backend, which holds locks while it describes the schema.
    pub pid: i32,
}

#[derive(Clone, Deserialize)]
pub struct SourceTable {
    #[serde(flatten)]
    pub loaded: LoadedTable,
    /// Empty if it has none, or one with generated columns.
    pub key: Vec<String>,
    pub hashed_as: BTreeMap<String, HashedAs>,
    /// Its stored generated columns.
    pub generated: Vec<String>,
    /// For an extension's configuration table, the condition for the user's rows.
    users_rows: Option<String>,
    blocks: u32,
    /// With its large values.
    bytes: u64,
}

impl SourceTable {
    /// The only rows to copy or to compare, if it is an extension's configuration table.
    pub fn users_rows(&self) -> Option<String> {
        self.users_rows.as_deref().map(crate::extension::enclosed)
    }

    /// Its blocks from `from_block` on, in ranges of about `bytes`. The last has no end.
    pub fn ranges(&self, bytes: u64) -> impl Iterator<Item = Range<u32>> + use<> {
        let (first, blocks) = (self.loaded.from_block, self.blocks);
        let step = (u64::from(blocks).saturating_mul(bytes) / self.bytes.max(1)).clamp(1, u32::MAX.into()) as u32;
        let range = move |start: u32| start..start.checked_add(step).filter(|end| *end < blocks).unwrap_or(u32::MAX);
        std::iter::successors(Some(range(first)), move |last| (last.end < u32::MAX).then(|| range(last.end)))
    }

    /// Also for a table that has no statistics.
    pub fn likely_rows(&self) -> u64 {
        self.loaded.estimated_rows.max(u64::from(self.blocks) * 20)
    }
}

impl Connector {
    /// Waits for the transactions that are writing now. `attempt` tells its temporary slot from others.
    pub async fn snapshot(&self, attempt: u64) -> Result<Snapshot> {
        const DOING: &str = "open the load's snapshot";
        let (mut source, slot) = (self.connect().await?, format!("{}_{attempt}", self.objects));
        let pid = source.scalar("SELECT pg_backend_pid()", DOING).await?;
        let mut replication = source.replication().await?;
        let exported = replication.export_snapshot(&slot).await?;
        run(&mut source.connection, &join_snapshot(&exported.name)).await.doing(DOING)?;
        let name = source.scalar("SELECT pg_export_snapshot()", DOING).await?;
        run(&mut source.connection, "SAVEPOINT unlocked").await.doing(DOING)?;
        replication.release(&slot).await?;
        Ok(Snapshot { source, lsn: exported.lsn, name, pid })
    }

    pub async fn reader(&self, snapshot: &str) -> Result<Reader> {
        Reader::open(&self.server, &session_name(&self.objects, self.epoch), snapshot).await
    }
}

impl Snapshot {
    /// What `selection` selects and the tables `carried`, with the schema's fingerprint. It is exact if the
    /// source still has that afterwards: PostgreSQL's functions describe objects as they are now.
    pub async fn describe(&mut self, selection: &Selection, carried: &[u32]) -> Result<(Description, String)> {
        let connection = &mut self.source.connection;
        // It holds locks on many tables, so waiting for another could deadlock a migration.
        run(connection, "SET LOCAL lock_timeout = '50ms'").await.doing("set up a session at the source")?;
        let described = schema::describe(connection, selection, carried).await;
        let described = described
            .map_err(|error| Fault::passing(format!("could not read the source's schema: {}", error.message)))?;
        run(connection, UNLOCK).await.doing("release locks at the source")?;
        Ok(described)
    }

    /// For a member of a peer group. `None` while any of these tables is itself being loaded.
    pub async fn standing(&mut self, tables: &[u32]) -> Result<Option<Standing>> {
        super::peer::standing(&mut self.source.connection, tables).await
    }

    /// `None` if it is not populated.
    pub async fn view_digest(&mut self, view: &TableName) -> Result<Option<Digest>> {
        #[derive(Deserialize)]
        struct State {
            is_readable: bool,
        }
        let (connection, state) = (&mut self.source.connection, digest::view_state_sql(view));
        let reading = async {
            let Some(State { is_readable }) = rows(connection, &state).await?.pop() else { return Ok(None) };
            if !is_readable {
                return Ok(Some(Digest { container: Container::MaterializedView(view.clone()), size: 0, hash: None }));
            }
            let found = rows(connection, &digest::view_sql(view)).await?.pop();
            run(connection, &format!("{state}; {UNLOCK}")).await.map(|()| found)
        };
        match reading.await {
            Err(error) if error.is(DIVISION_BY_ZERO) || error.is_missing_table() => {
                Err(Fault::passing(format!("{view} was refreshed or altered after the snapshot")))
            }
            outcome => outcome.doing(&format!("read {view}")),
        }
    }

    /// The next large objects after the one with this id.
    pub async fn large_object_digests(&mut self, after: u32) -> Result<Vec<Digest>> {
        let query = digest::large_objects_sql(&format!("oid > {after}"));
        rows(&mut self.source.connection, &query).await.doing("read the source's large objects")
    }

    /// Those of these tables that it has. Extensions' configuration tables come first, since reading the others' values
    /// may need their rows.
    pub async fn tables(&mut self, ids: &[u32]) -> Result<Vec<SourceTable>> {
        let query = format!(
            "SELECT c.oid::int8 AS id, json_build_object('schema', nspname, 'name', relname) AS name,
                CASE relkind WHEN 'r' THEN coalesce(columns, '{{}}') END AS columns, coalesce(hashed_as, '{{}}') AS hashed_as,
                coalesce(generated, '{{}}') AS generated, {} AS users_rows,
                CASE WHEN is_generated THEN '{{}}' ELSE coalesce(key, '{{}}') END AS key,
                CASE relkind WHEN 'r' THEN greatest(reltuples, pg_stat_get_live_tuples(c.oid), 0)::int8 ELSE 0 END AS estimated_rows,
                coalesce(pg_relation_size(c.oid), 0) / current_setting('block_size')::int AS blocks, coalesce(pg_table_size(c.oid), 0) AS bytes
             FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, LATERAL (
                 SELECT array_agg(attname ORDER BY attnum) FILTER (WHERE attgenerated = ''), array_agg(attname ORDER BY attnum) FILTER (WHERE attgenerated = 's'),
                     json_object_agg(attname, CASE WHEN meaning ->> 'base_type' IN ('20', '21', '23') THEN 'integer'
                         WHEN meaning ->> 'base_type' = '1042' THEN 'padded' ELSE 'text' END),
                     array_agg(attname ORDER BY attnum) FILTER (WHERE (meaning -> 'in_key')::bool),
                     bool_or((meaning -> 'in_key')::bool AND attgenerated <> '')
                 FROM pg_attribute a, LATERAL ({MEANING}) AS own (meaning) WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
             ) AS listed (columns, generated, hashed_as, key, is_generated)
             WHERE c.oid = ANY ({}) ORDER BY users_rows, nspname, relname",
            crate::extension::users_rows("c.oid"),
            oids(ids.iter().copied())
        );
        rows(&mut self.source.connection, &query).await.doing("list the tables to load")
    }
}
