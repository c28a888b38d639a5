//! Puts back what Millrace has changed in the application's tables and sequences, from its records at the source.

use millrace_model::{Result, TableName};
use millrace_postgres_catalog::originals::{
    ORIGINAL_IDENTITY, OURS, needs_no_full_identity, original_is_usable, restore_increment_sql,
};
use millrace_postgres_client::{Explain, rows, run, sql::literal};
use serde::Deserialize;

use super::{
    Outcome, SourceSession,
    layout::{HAS_VIRTUAL_COLUMN, IS_PUBLISHED_IN_PART},
};
use crate::publication::{alter_now, alter_table};

pub(super) const CREATE_TABLES: &str = "
    DO $$ BEGIN
        IF pg_catalog.to_regclass('millrace.replica_identities') IS NULL THEN
            CREATE TABLE millrace.replica_identities (relation regclass PRIMARY KEY, identity text NOT NULL, index_name text);
        END IF;
        IF pg_catalog.to_regclass('millrace.increments') IS NULL THEN
            CREATE TABLE millrace.increments (sequence regclass PRIMARY KEY, increment bigint NOT NULL);
        END IF;
    END $$";

/// An SQL condition: that someone's publication refuses the updates of the table `c` only because Millrace has set its
/// identity, as the record `r` says.
pub(super) fn must_give_way() -> String {
    format!(
        "CASE WHEN EXISTS (SELECT FROM pg_publication WHERE pubname !~ {OURS})
         THEN ({HAS_VIRTUAL_COLUMN} OR {IS_PUBLISHED_IN_PART}) AND {} ELSE false END",
        original_is_usable()
    )
}

async fn has_table(session: &mut SourceSession, name: &str) -> Result<bool> {
    session.scalar(&format!("SELECT to_regclass({}) IS NOT NULL", literal(name)), "look for Millrace's records").await
}

/// Puts back the identities that nothing needs any more, and those under which the application cannot update.
pub(crate) async fn restore_identities(session: &mut SourceSession) -> Result<Outcome> {
    #[derive(Deserialize)]
    struct Recorded {
        id: u32,
        table: Option<TableName>,
        /// `None` if someone else has changed the identity since.
        identity: Option<String>,
    }
    if !has_table(session, "millrace.replica_identities").await? {
        return Ok(Outcome::Done);
    }
    let due = format!(
        "FROM millrace.replica_identities r
         LEFT JOIN pg_class c ON c.oid = r.relation LEFT JOIN pg_namespace n ON n.oid = c.relnamespace
         WHERE (c.oid IS NULL OR {} OR {})",
        needs_no_full_identity(),
        must_give_way()
    );
    let query = format!(
        "SELECT r.relation::oid::int8 AS id,
            CASE WHEN c.oid IS NOT NULL THEN json_build_object('schema', n.nspname, 'name', c.relname) END AS table,
            CASE WHEN c.relreplident = 'f' THEN {ORIGINAL_IDENTITY} END AS identity {due}"
    );
    let recorded: Vec<Recorded> = rows(&mut session.connection, &query).await.doing("read the recorded identities")?;
    for Recorded { id, table, identity } in recorded {
        let forget = format!("DELETE FROM millrace.replica_identities WHERE relation = {id}::oid");
        let Some((table, identity)) = table.zip(identity) else {
            run(&mut session.connection, &forget).await.doing("forget a recorded identity")?;
            continue;
        };
        // Another installation may have published the table meanwhile.
        let block = format!(
            "BEGIN IF EXISTS (SELECT {due} AND r.relation = {id}::oid)
             THEN {forget}; ALTER TABLE ONLY {} REPLICA IDENTITY {identity}; END IF; END",
            table.sql()
        );
        let doing = format!("put back the replica identity of {table}");
        if let busy @ Outcome::Busy(_) =
            alter_table(session, &table, &format!("DO {}", literal(&block)), &doing).await?
        {
            return Ok(busy);
        }
    }
    Ok(Outcome::Done)
}

/// Puts back the increments of sequences, unless the source is a member of a peer group.
pub async fn restore_increments(session: &mut SourceSession) -> Result<Outcome> {
    #[derive(Deserialize)]
    struct Recorded {
        #[serde(flatten)]
        sequence: TableName,
        increment: i64,
    }
    if !has_table(session, "millrace.increments").await? || has_table(session, "millrace.peer").await? {
        return Ok(Outcome::Done);
    }
    let query = "SELECT nspname AS schema, relname AS name, increment
        FROM millrace.increments JOIN pg_class c ON c.oid = sequence JOIN pg_namespace n ON n.oid = relnamespace";
    let recorded: Vec<Recorded> = rows(&mut session.connection, query).await.doing("read the recorded increments")?;
    for Recorded { sequence, increment } in recorded {
        let name = sequence.sql();
        let forget = format!("DELETE FROM millrace.increments WHERE sequence = {}::regclass", literal(&name));
        let sql = format!("{forget}; {}", restore_increment_sql(&name, increment));
        let doing = format!("put back the increment of {sequence}");
        if let busy @ Outcome::Busy(_) = alter_now(session, &sequence, &sql, &doing).await? {
            return Ok(busy);
        }
    }
    Ok(Outcome::Done)
}
