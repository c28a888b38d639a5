//! One of the sessions that read rows under a snapshot.

use std::ops::Range;

use millrace_model::{Fault, Result, TableName, compare::Hashing, quote_identifier, schema::LoadedTable};

use super::SourceTable;
use crate::{
    Explain, Server,
    compare::{WATCH_CLIENT, read_sums, sums_sql},
    connect::Session,
    error::{DIVISION_BY_ZERO, DbError, UNDEFINED_COLUMN},
    sql::{list, literal},
};

/// Gives up the locks taken since the snapshot began.
pub(super) const UNLOCK: &str = "ROLLBACK TO unlocked";

pub struct Reader {
    session: Session,
    /// The table that it holds a lock on.
    locked: Option<u32>,
    pub pid: i32,
}

pub(super) fn join_snapshot(name: &str) -> String {
    format!(
        "SET lock_timeout = '1s'; BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}",
        literal(name)
    )
}

/// No lock keeps a schema from being renamed, so each query divides by zero if the name has passed to another table.
fn own_rows(table: &LoadedTable) -> String {
    let name = table.name.sql();
    format!("ONLY {name} WHERE 1 / ({}::regclass = {}::oid)::int = 1", literal(&name), table.id)
}

fn altered(table: &TableName) -> Fault {
    Fault::passing(format!("{table} was altered after the load's snapshot; the load starts again"))
}

fn reading<T>(table: &TableName, outcome: Result<T, DbError>) -> Result<T> {
    match outcome {
        Err(error) if error.is_missing_table() || error.is(UNDEFINED_COLUMN) || error.is(DIVISION_BY_ZERO) => {
            Err(altered(table))
        }
        outcome => outcome.doing(&format!("read {table}")),
    }
}

impl Reader {
    pub(super) async fn open(server: &Server, application: &str, snapshot: &str) -> Result<Self> {
        let mut session = server.session(application).await?;
        let sql = format!(
            "{WATCH_CLIENT}; SET max_parallel_workers_per_gather = 0; COMMIT; {}; SAVEPOINT unlocked; SELECT pg_backend_pid()",
            join_snapshot(snapshot)
        );
        let rows = session.query(&sql).await.doing("open the load's snapshot")?;
        let pid = rows.concat().into_iter().flatten().find_map(|pid| pid.parse().ok()).unwrap_or_default();
        Ok(Self { session, locked: None, pid })
    }

    /// Fails if a privilege lacks, or row-level security would hide rows. A table rewritten since the snapshot
    /// would read as empty, without any error.
    pub async fn lock(&mut self, table: &LoadedTable) -> Result<()> {
        if self.locked.replace(table.id) == Some(table.id) {
            return Ok(());
        }
        // The catalog's tables answer as of the snapshot; these functions, as of now.
        let sql = format!(
            "{UNLOCK}; SELECT * FROM ONLY {name} LIMIT 0;
             SELECT c.oid = {}::regclass AND c.relfilenode = pg_relation_filenode(c.oid) AND NOT EXISTS (
                 SELECT FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped AND a.attname::text
                 IS DISTINCT FROM (pg_identify_object_as_address('pg_class'::regclass, c.oid, a.attnum)).object_names[3])
             FROM pg_class c WHERE c.oid = {}",
            literal(&table.name.sql()),
            table.id,
            name = table.name.sql()
        );
        let is_same = reading(&table.name, self.session.query(&sql).await)?.concat() == [Some("t".into())];
        is_same.then_some(()).ok_or_else(|| altered(&table.name))
    }

    pub async fn unlock(&mut self) -> Result<()> {
        self.locked = None;
        self.session.query(UNLOCK).await.map(drop).doing("release locks at the source")
    }

    pub async fn sums(&mut self, table: &SourceTable, columns: &[String], hashing: &Hashing) -> Result<Vec<u64>> {
        let (condition, table) = (table.users_rows(), &table.loaded);
        self.lock(table).await?;
        let sql =
            sums_sql(&format!("{} AND {}", own_rows(table), condition.as_deref().unwrap_or("true")), columns, hashing);
        let rows = reading(&table.name, self.session.query(&sql).await)?;
        let sums = read_sums(rows.iter().map(|row| [0, 1].map(|at| row[at].as_deref().unwrap_or_default())), hashing);
        sums.ok_or_else(|| Fault::passing("the source gave an unexpected reply"))
    }

    /// Begins to read the rows in these blocks that meet `condition`.
    pub async fn start(&mut self, table: &LoadedTable, blocks: &Range<u32>, condition: Option<&str>) -> Result<()> {
        self.lock(table).await?;
        let columns = list(table.columns.iter().flatten().map(|name| quote_identifier(name)), ", ");
        let tests = [
            (blocks.start > 0).then(|| format!("ctid >= '({},0)'", blocks.start)),
            (blocks.end < u32::MAX).then(|| format!("ctid < '({},0)'", blocks.end)),
            condition.map(|condition| format!("({condition})")),
        ];
        let rows = list([own_rows(table)].into_iter().chain(tests.into_iter().flatten()), " AND ");
        // Otherwise each range could be found by a scan of the whole table.
        let sql = format!("SET LOCAL enable_seqscan = off; COPY (SELECT {columns} FROM {rows}) TO STDOUT");
        reading(&table.name, self.session.query(&sql).await).map(drop)
    }

    /// Begins to read the versions that a member of a peer group has of this table's keys.
    pub async fn start_versions(&mut self, table: &LoadedTable) -> Result<()> {
        self.lock(table).await?;
        let sql = format!(
            "COPY (SELECT key, stamp, version, lower(state::text), born, base, kept, noted FROM millrace.peer_versions WHERE relation = {}) TO STDOUT",
            table.id
        );
        reading(&table.name, self.session.query(&sql).await).map(drop)
    }

    /// Hands out the next rows in COPY's text format, one at a time. False once they have ended.
    pub async fn read(&mut self, table: &TableName, take: impl FnMut(&[u8])) -> Result<bool> {
        reading(table, self.session.copy_out(take).await)
    }
}
