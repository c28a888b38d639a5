//! A switchover's guard: a trigger on each table, whose function refuses writes.
//!
//! A setting could be overridden, and would reach no open session. Creating a trigger waits for the table's
//! writers, so once the last is there, no write is left to commit.

use millrace_model::{Result, TableName, printable, quote_identifier};

use super::{Layout, Outcome, Source};
use crate::{
    Explain,
    connect::run,
    error::LOCK_NOT_AVAILABLE,
    sql::{literal, oids},
};

/// The start of each guard's name.
pub const GUARD: &str = "millrace_switched_";
/// Set in the sessions of a switchover's opposite stream, which alone may write.
pub(crate) const LET_THROUGH: &str = "millrace.reverses";

/// Takes off the guards whose functions `p` meet the condition. That needs no lock on a table; where one is not
/// free, a trigger that does nothing stays.
pub(crate) fn open_sql(condition: &str) -> String {
    let block = format!(
        "DECLARE guard text; BEGIN
             FOR guard IN SELECT format('millrace.%I()', proname) FROM pg_catalog.pg_proc p
                 WHERE pronamespace = to_regnamespace('millrace') AND starts_with(proname, '{GUARD}') AND {condition}
             LOOP
                 EXECUTE format('CREATE OR REPLACE FUNCTION %s RETURNS trigger LANGUAGE plpgsql AS %L', guard, 'BEGIN RETURN NULL; END');
                 BEGIN SET LOCAL lock_timeout = '100ms'; EXECUTE format('DROP FUNCTION %s CASCADE', guard);
                 EXCEPTION WHEN lock_not_available THEN NULL; END;
             END LOOP;
         END"
    );
    format!("DO {}", literal(&block))
}

/// As apply's session would be, if the role may.
const AS_APPLY: &str = "BEGIN; DO $$ BEGIN SET LOCAL session_replication_role = replica;
    EXCEPTION WHEN insufficient_privilege THEN NULL; END $$";

const FIRING: &str = "
    SELECT ARRAY(SELECT format('the %s %I on %s would fire for applied rows. ', kind, name, relation::regclass) || CASE firing
            WHEN 'O' THEN format('Let %I set session_replication_role there', current_user) ELSE 'Make it an ordinary one' END
        FROM (SELECT 'trigger', tgname, tgrelid, tgenabled FROM pg_trigger WHERE NOT tgisinternal AND tgname !~ '^_?millrace_'
              UNION ALL SELECT 'rule', rulename, ev_class, ev_enabled FROM pg_rewrite) AS part (kind, name, relation, firing)
        WHERE relation = ANY (:tables) AND firing IN ('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::\"char\")
        ORDER BY 1 LIMIT 1)";

impl Source {
    /// A trigger or rule that would do its work a second time if rows were applied here, with the remedy.
    pub async fn fires_for_applied_rows(&mut self, layout: &Layout) -> Result<Option<String>> {
        const DOING: &str = "look at the source's triggers";
        let tables = oids(layout.tables.iter().flatten().map(|table| table.id));
        run(&mut self.connection, AS_APPLY).await.doing(DOING)?;
        let mut found: Vec<String> = self.scalar(&FIRING.replace(":tables", &tables), DOING).await?;
        run(&mut self.connection, "ROLLBACK").await.doing(DOING)?;
        Ok(found.pop().map(|finding| printable(&finding)))
    }

    /// Safe to repeat, which `Busy` asks for.
    pub async fn block_writes(&mut self, guard: &str, tables: &[&TableName]) -> Result<Outcome> {
        const DOING: &str = "block the source's writes";
        let name = quote_identifier(guard);
        let body = format!(
            "BEGIN IF pg_catalog.current_setting('{LET_THROUGH}', true) OPERATOR(pg_catalog.=) 'on' THEN RETURN NULL; END IF;
                 RAISE read_only_sql_transaction USING MESSAGE = 'this database has been switched over, and its tables are read-only',
                     HINT = {}; END",
            literal(&format!("Write to the new one. To write here after all, run DROP FUNCTION millrace.{name} CASCADE."))
        );
        let function = format!(
            "CREATE OR REPLACE FUNCTION millrace.{name}() RETURNS trigger LANGUAGE plpgsql AS {}",
            literal(&body)
        );
        run(&mut self.connection, &function).await.doing(DOING)?;
        // One lock at a time cannot deadlock the application.
        for table in tables {
            let block = format!(
                "BEGIN IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = {id} AND tgname = {}) THEN
                     SET LOCAL lock_timeout = '500ms';
                     CREATE TRIGGER {name} BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON {table} EXECUTE FUNCTION millrace.{name}();
                     ALTER TABLE ONLY {table} ENABLE ALWAYS TRIGGER {name};
                     -- A statement on its parent fires only the parent's, which may not be subscribed.
                     IF EXISTS (SELECT FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid WHERE c.oid = {id} AND relkind = 'r') THEN
                         CREATE TRIGGER {rows} AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION millrace.{name}();
                         ALTER TABLE ONLY {table} ENABLE ALWAYS TRIGGER {rows};
                     END IF;
                 END IF; END",
                literal(guard),
                id = format_args!("{}::regclass", literal(&table.sql())),
                rows = quote_identifier(&format!("{guard}_rows")),
                table = table.sql()
            );
            match run(&mut self.connection, &format!("DO {}", literal(&block))).await {
                Err(error) if error.is(LOCK_NOT_AVAILABLE) || error.is_missing_table() => {
                    return Ok(Outcome::Busy(printable(&format!("the transactions that write to {table} to end"))));
                }
                outcome => outcome.doing(DOING)?,
            }
        }
        Ok(Outcome::Done)
    }

    /// `None` stands for every guard.
    pub async fn allow_writes(&mut self, guard: Option<&str>) -> Result<()> {
        let sql = open_sql(&guard.map_or("true".into(), |guard| format!("proname = {}", literal(guard))));
        run(&mut self.connection, &sql).await.doing("let the source take writes again")
    }
}
