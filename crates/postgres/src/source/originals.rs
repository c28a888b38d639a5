//! Puts back what Millrace has changed in the application's tables and sequences, from its records at the source.

use millrace_model::{Result, TableName, definitions::PeerGroup};
use serde::Deserialize;

use super::{
    Outcome, Source,
    layout::{HAS_VIRTUAL_COLUMN, IS_PUBLISHED_IN_PART, has_usable_key},
    teardown::OURS,
};
use crate::{
    Explain,
    connect::{rows, run},
    sql::literal,
};

pub(super) const CREATE_TABLES: &str = "
    DO $$ BEGIN
        IF pg_catalog.to_regclass('millrace.replica_identities') IS NULL THEN
            CREATE TABLE millrace.replica_identities (relation regclass PRIMARY KEY, identity text NOT NULL, index_name text);
        END IF;
        IF pg_catalog.to_regclass('millrace.increments') IS NULL THEN
            CREATE TABLE millrace.increments (sequence regclass PRIMARY KEY, increment bigint NOT NULL);
        END IF;
    END $$";

/// The clause that restores the identity which the record `r` has.
pub(crate) const ORIGINAL_IDENTITY: &str = "CASE r.identity WHEN 'n' THEN 'NOTHING' ELSE coalesce(
    (SELECT format('USING INDEX %I', x.relname) FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid
     WHERE i.indrelid = r.relation AND x.relname = r.index_name), 'DEFAULT') END";

/// That the identity which the record `r` has would let the table `c` be updated.
fn original_is_usable() -> String {
    has_usable_key(
        "CASE r.identity WHEN 'd' THEN i.indisprimary
            WHEN 'i' THEN r.index_name = (SELECT relname FROM pg_class WHERE oid = i.indexrelid) END",
    )
}

/// That someone's publication refuses the updates of the table `c` only because Millrace has set its identity, as
/// the record `r` says.
pub(super) fn must_give_way() -> String {
    format!(
        "CASE WHEN EXISTS (SELECT FROM pg_publication WHERE pubname !~ {OURS})
         THEN ({HAS_VIRTUAL_COLUMN} OR {IS_PUBLISHED_IN_PART}) AND {} ELSE false END",
        original_is_usable()
    )
}

/// That no publication needs `REPLICA IDENTITY FULL` on the table `c` in place of what the record `r` has. Others' do
/// where that is no key, and may for a row filter.
pub(crate) fn needs_no_full_identity() -> String {
    format!(
        "NOT EXISTS (SELECT FROM pg_publication p WHERE (p.pubupdate OR p.pubdelete) AND CASE WHEN p.pubname ~ {OURS}
            THEN EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = c.oid)
            ELSE EXISTS (SELECT FROM pg_get_publication_tables(p.pubname::text) t
                WHERE t.relid IN (SELECT c.oid UNION SELECT relid::oid FROM pg_partition_ancestors(c.oid))
                    AND (to_jsonb(t) ->> 'qual' IS NOT NULL OR NOT {})) END)",
        original_is_usable()
    )
}

/// Gives a sequence that still steps as a peer group's the `increment` that it had. It first moves beyond the values
/// that other members have handed out, which it would otherwise come to.
pub(crate) fn restore_increment_sql(sequence: &str, increment: i64) -> String {
    let block = format!(
        "DECLARE it record; drawer record; state record; used numeric; furthest numeric; BEGIN
            SELECT * INTO it FROM pg_sequence WHERE seqrelid = to_regclass({}) AND seqincrement = {increment}::numeric * {};
            IF NOT FOUND THEN RETURN; END IF;
            FOR drawer IN SELECT attrelid::regclass AS name, attname FROM pg_attribute
                WHERE atttypid IN (20, 21, 23) AND (attrelid, attnum) IN (
                    SELECT refobjid, refobjsubid FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = it.seqrelid AND refobjsubid > 0
                    UNION SELECT adrelid, adnum FROM pg_attrdef d JOIN pg_depend ON classid = d.tableoid AND objid = d.oid
                    WHERE refclassid = 'pg_class'::regclass AND refobjid = it.seqrelid)
            LOOP
                EXECUTE format('SELECT {extreme}(%1$I) FROM %2$s WHERE %1$I BETWEEN $1 AND $2', drawer.attname, drawer.name)
                    INTO used USING it.seqmin, it.seqmax;
                furthest := {further}(furthest, used);
            END LOOP;
            EXECUTE format('ALTER SEQUENCE %s INCREMENT {increment}', it.seqrelid::regclass);
            EXECUTE format('SELECT last_value::numeric, is_called FROM %s', it.seqrelid::regclass) INTO state;
            IF (state.is_called OR furthest IS NOT NULL) AND NOT it.seqcycle THEN
                furthest := {further}(furthest, state.last_value + it.seqincrement);
                PERFORM setval(it.seqrelid, greatest(it.seqmin, least(it.seqmax, furthest))::int8);
            END IF;
        END",
        literal(sequence),
        PeerGroup::MOST_MEMBERS,
        extreme = if increment > 0 { "max" } else { "min" },
        further = if increment > 0 { "greatest" } else { "least" },
    );
    format!("DO {}", literal(&block))
}

impl Source {
    async fn has_table(&mut self, name: &str) -> Result<bool> {
        self.scalar(&format!("SELECT to_regclass({}) IS NOT NULL", literal(name)), "look for Millrace's records").await
    }

    /// Puts back the identities that nothing needs any more, and those under which the application cannot update.
    pub async fn restore_identities(&mut self) -> Result<Outcome> {
        #[derive(Deserialize)]
        struct Recorded {
            id: u32,
            table: Option<TableName>,
            /// `None` if someone else has changed it since.
            identity: Option<String>,
        }
        if !self.has_table("millrace.replica_identities").await? {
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
        let recorded: Vec<Recorded> = rows(&mut self.connection, &query).await.doing("read the recorded identities")?;
        for Recorded { id, table, identity } in recorded {
            let forget = format!("DELETE FROM millrace.replica_identities WHERE relation = {id}::oid");
            let Some((table, identity)) = table.zip(identity) else {
                run(&mut self.connection, &forget).await.doing("forget a recorded identity")?;
                continue;
            };
            // Another installation may have published it meanwhile.
            let block = format!(
                "BEGIN IF EXISTS (SELECT {due} AND r.relation = {id}::oid)
                 THEN {forget}; ALTER TABLE ONLY {} REPLICA IDENTITY {identity}; END IF; END",
                table.sql()
            );
            let doing = format!("put back the replica identity of {table}");
            if let busy @ Outcome::Busy(_) = self.alter(&table, &format!("DO {}", literal(&block)), &doing).await? {
                return Ok(busy);
            }
        }
        Ok(Outcome::Done)
    }

    /// Puts back the increments of sequences, unless the source is a member of a peer group.
    pub(super) async fn restore_increments(&mut self) -> Result<Outcome> {
        #[derive(Deserialize)]
        struct Recorded {
            #[serde(flatten)]
            sequence: TableName,
            increment: i64,
        }
        if !self.has_table("millrace.increments").await? || self.has_table("millrace.peer").await? {
            return Ok(Outcome::Done);
        }
        let query = "SELECT nspname AS schema, relname AS name, increment
            FROM millrace.increments JOIN pg_class c ON c.oid = sequence JOIN pg_namespace n ON n.oid = relnamespace";
        let recorded: Vec<Recorded> = rows(&mut self.connection, query).await.doing("read the recorded increments")?;
        for Recorded { sequence, increment } in recorded {
            let name = sequence.sql();
            let forget = format!("DELETE FROM millrace.increments WHERE sequence = {}::regclass", literal(&name));
            let sql = format!("{forget}; {}", restore_increment_sql(&name, increment));
            let doing = format!("put back the increment of {sequence}");
            if let busy @ Outcome::Busy(_) = self.alter_now(&sequence, &sql, &doing).await? {
                return Ok(busy);
            }
        }
        Ok(Outcome::Done)
    }
}
