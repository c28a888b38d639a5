//! Changes to the application's tables, made without keeping it waiting.

use millrace_model::{Result, Signal, TableName, printable, quote_identifier};
use serde::{Deserialize, Serialize};

use super::{Source, Step};
use crate::{
    Explain,
    connect::{rows, run},
    error::LOCK_NOT_AVAILABLE,
    sql::{LOCK_SCHEMA, literal},
};

/// While Millrace waits for a lock, the application waits behind it: so never for longer than this.
const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '50ms'";

#[must_use]
pub enum Outcome {
    Done,
    /// Another session uses a table; try again later. Says which.
    Busy(String),
}

/// What shows whether a publication has been altered, other than by adding and dropping tables.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PublicationState {
    /// Changes with every such command.
    version: u32,
    /// Its owner, and its options that lose no change.
    harmless_options: String,
    pub has_all_changes: bool,
}

impl PublicationState {
    /// Whether it has all kinds of change now, and may have lacked some since it was as `earlier`.
    pub fn has_resumed(&self, earlier: &Self) -> bool {
        let is_unexplained = self.version != earlier.version && self.harmless_options == earlier.harmless_options;
        self.has_all_changes && (is_unexplained || !earlier.has_all_changes)
    }
}

impl Source {
    pub async fn publication_state(&mut self) -> Result<Option<PublicationState>> {
        let query = format!(
            "SELECT xmin::text::int8 AS version, concat(pubowner, ' ', to_jsonb(p) ->> 'pubgencols') AS harmless_options,
                pubinsert AND pubupdate AND pubdelete AND pubtruncate AS has_all_changes
             FROM pg_publication p WHERE pubname = {}",
            literal(&self.objects)
        );
        Ok(rows(&mut self.connection, &query).await.doing("look for the publication")?.pop())
    }

    /// `signal` is written in the same transaction.
    pub async fn take(&mut self, step: &Step, signal: Option<&Signal>) -> Result<Outcome> {
        let (publication, name) = (quote_identifier(&self.objects), step.table().name.sql());
        // A migration may have given the name to another table, or had the triggers take this step.
        let is_published = match step {
            Step::Publish { add, .. } => !add,
            Step::Unpublish(_) => true,
        };
        let check = format!(
            "BEGIN IF {id} <> {}::regclass::oid OR {is_published} <> EXISTS (SELECT FROM pg_publication_rel
                 JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = {id} AND pubname = {}) THEN RAISE undefined_table; END IF; END",
            literal(&name),
            literal(&self.objects),
            id = step.table().id,
        );
        let mut sql = format!("DO {};", literal(&check));
        if let Step::Publish { identify: true, .. } = step {
            sql += &format!(
                "INSERT INTO millrace.replica_identities
                 SELECT c.oid, c.relreplident, (SELECT x.relname FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid
                                                WHERE i.indrelid = c.oid AND i.indisreplident)
                 FROM pg_class c WHERE c.oid = {}::regclass ON CONFLICT DO NOTHING;
                 ALTER TABLE ONLY {name} REPLICA IDENTITY FULL;",
                literal(&name)
            );
        }
        match step {
            Step::Publish { add: false, .. } => {}
            Step::Publish { .. } => {
                // Before then, the log went on leaving out a table that was published while a transaction wrote to it.
                if !self.server.has_fixes_of_may_2025() {
                    sql += &format!("LOCK ONLY {name} IN SHARE MODE;");
                }
                sql += &format!("ALTER PUBLICATION {publication} ADD TABLE ONLY {name};");
            }
            Step::Unpublish(_) => sql += &format!("ALTER PUBLICATION {publication} DROP TABLE ONLY {name};"),
        }
        sql.extend(signal.map(|signal| crate::sql::signal_sql(&self.objects, signal)));
        self.alter(&step.table().name, &sql, &step.to_string()).await
    }

    /// Runs `sql` as one transaction, unless that would mean waiting for a lock on `table`.
    pub(super) async fn alter(&mut self, table: &TableName, sql: &str, doing: &str) -> Result<Outcome> {
        // The first lock holds up no query or write, and waiting for it makes autovacuum give way.
        let first = format!(
            "BEGIN SET LOCAL lock_timeout = '1500ms'; LOCK ONLY {} IN SHARE UPDATE EXCLUSIVE MODE;
             EXCEPTION WHEN insufficient_privilege THEN NULL; END",
            table.sql()
        );
        self.run_unless_busy(table, &format!("DO {}; {LOCK_SCHEMA}; {LOCK_TIMEOUT}; {sql}", literal(&first)), doing)
            .await
    }

    /// The same for what is no application's table.
    pub(super) async fn alter_now(&mut self, relation: &TableName, sql: &str, doing: &str) -> Result<Outcome> {
        self.run_unless_busy(relation, &format!("{LOCK_SCHEMA}; {LOCK_TIMEOUT}; {sql}"), doing).await
    }

    async fn run_unless_busy(&mut self, table: &TableName, sql: &str, doing: &str) -> Result<Outcome> {
        match run(&mut self.connection, sql).await {
            Err(error) if error.is_missing_table() => {
                Ok(Outcome::Busy(printable(&format!("a new look at {table}, which has just changed"))))
            }
            Err(error) if error.is(LOCK_NOT_AVAILABLE) => {
                let query = format!(
                    "SELECT string_agg(DISTINCT coalesce(pid::text, 'a prepared transaction'), ', ') FROM pg_locks
                     WHERE granted AND relation = to_regclass({})",
                    literal(&table.sql())
                );
                let holders: Option<String> = self.scalar(&query, "look for locks").await?;
                let holders = holders.map(|holders| format!(" (held by process {holders})")).unwrap_or_default();
                Ok(Outcome::Busy(printable(&format!("a moment's lock on {table}{holders}, to {doing}"))))
            }
            result => result.map(|()| Outcome::Done).doing(doing),
        }
    }
}
