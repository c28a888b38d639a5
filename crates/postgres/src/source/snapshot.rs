//! Reading rows as of one position in the log.

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use millrace_model::{
    Fault, Lsn, Result, Selection, quote_identifier,
    request::Keys,
    schema::{Description, LoadedTable},
};

use super::{Connector, Source, schema};
use crate::{
    Explain,
    error::DbError,
    sql::{column_list, list, literal, oids, rows, run},
};

/// A transaction that sees exactly what was committed up to `lsn`.
pub struct Snapshot {
    source: Source,
    pub lsn: Lsn,
    /// Its backend, which holds a lock on the table that is being read.
    pub pid: i32,
}

/// Gives up the locks taken since the snapshot began.
const UNLOCK: &str = "ROLLBACK TO unlocked";

impl Connector {
    /// Waits for the transactions that are writing now. `attempt` tells its temporary slot from others.
    pub async fn snapshot(&self, attempt: u64) -> Result<Snapshot> {
        let (mut source, slot) = (self.connect().await?, format!("{}_{attempt}", self.objects));
        let pid = source.scalar("SELECT pg_backend_pid()", "set up a session at the source").await?;
        let mut replication = source.replication().await?;
        let exported = replication.export_snapshot(&slot).await?;
        let sql = format!(
            "SET lock_timeout = '1s'; BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
             SET TRANSACTION SNAPSHOT {}; SAVEPOINT unlocked",
            literal(&exported.name)
        );
        run(&mut source.connection, &sql).await.doing("open the load's snapshot")?;
        replication.release(&slot).await?;
        Ok(Snapshot { source, lsn: exported.lsn, pid })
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

    /// Those of these tables that it has.
    pub async fn tables(&mut self, ids: &[u32]) -> Result<Vec<LoadedTable>> {
        let query = format!(
            "SELECT c.oid::int8 AS id, json_build_object('schema', nspname, 'name', relname) AS name,
                CASE relkind WHEN 'r' THEN ARRAY(SELECT attname FROM pg_attribute
                    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum) END AS columns,
                CASE relkind WHEN 'r' THEN greatest(reltuples, pg_stat_get_live_tuples(c.oid), 0)::int8 ELSE 0 END AS estimated_rows
             FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY ({}) ORDER BY nspname, relname",
            oids(ids.iter().copied())
        );
        rows(&mut self.source.connection, &query).await.doing("list the tables to load")
    }

    /// Fails before any work is done if a privilege lacks, or row-level security would hide rows.
    pub async fn check_readable(&mut self, tables: &[LoadedTable]) -> Result<()> {
        for table in tables.iter().filter(|table| table.columns.is_some()) {
            self.lock(table).await?;
        }
        run(&mut self.source.connection, UNLOCK).await.doing("release locks at the source")
    }

    /// The table's rows in COPY's text format, one item each.
    pub async fn rows(
        &mut self,
        table: &LoadedTable,
        keys: Option<&Keys>,
    ) -> Result<impl Stream<Item = Result<Bytes>> + Unpin> {
        self.lock(table).await?;
        let doing = format!("read {}", table.name);
        let (name, columns) = (table.name.sql(), table.columns.iter().flatten());
        let copy = match keys.filter(|keys| keys.columns.iter().all(|(own, _)| columns.clone().any(|name| name == own)))
        {
            None => format!("COPY {name}{} TO STDOUT", column_list(columns)),
            Some(Keys { columns: key, rows }) => {
                let value = |(text, (_, kind)): (&String, &(String, String))| {
                    format!("{}::pg_catalog.{}", literal(text), quote_identifier(kind))
                };
                let rows =
                    list(rows.iter().map(|row| format!("({})", list(row.iter().zip(key).map(value), ", "))), ", ");
                let (columns, key) = (
                    list(columns.map(|name| quote_identifier(name)), ", "),
                    column_list(key.iter().map(|(name, _)| name)),
                );
                format!("COPY (SELECT {columns} FROM ONLY {name} WHERE {key} IN (VALUES {rows})) TO STDOUT")
            }
        };
        let rows = self.source.connection.copy_out_raw(&copy).await.doing(&doing)?;
        Ok(rows.map(move |row| row.doing(&doing)))
    }

    /// A table rewritten since the snapshot would read as empty, without any error.
    async fn lock(&mut self, table: &LoadedTable) -> Result<()> {
        let changed =
            || Fault::passing(format!("{} was altered after the load's snapshot; the load starts again", table.name));
        let (name, doing) = (table.name.sql(), format!("read {}", table.name));
        let lock = format!("{UNLOCK}; SELECT * FROM ONLY {name} LIMIT 0");
        match run(&mut self.source.connection, &lock).await.map_err(DbError::from) {
            Err(error) if error.is_missing_table() => return Err(changed()),
            result => result.doing(&doing)?,
        }
        // The catalog's tables answer as of the snapshot; these functions, as of now.
        let query = format!(
            "SELECT coalesce(c.oid = {}::regclass AND c.relfilenode = pg_relation_filenode(c.oid) AND NOT EXISTS (
                 SELECT FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped AND a.attname::text
                 IS DISTINCT FROM (pg_identify_object_as_address('pg_class'::regclass, c.oid, a.attnum)).object_names[3]), false)
             FROM pg_class c WHERE c.oid = {}",
            literal(&name),
            table.id
        );
        if self.source.scalar(&query, &doing).await? { Ok(()) } else { Err(changed()) }
    }
}
