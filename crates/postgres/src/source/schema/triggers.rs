//! The event triggers that turn each schema change into a signal, in the transaction that makes it.
//!
//! They are shared by all captures at a database, and keep no state of their own: a signal says what
//! objects are like now, and each destination compares that with what it was last told. A copy of the
//! catalog at the source would make concurrent migrations wait for each other.

use millrace_model::{Pattern, Result, Signal, quote_identifier, report::Wish};
use serde_json::json;

use super::describe_sql;
use crate::{
    Explain, SET_PRIVILEGES,
    connect::run,
    create_schema,
    error::INSUFFICIENT_PRIVILEGE,
    source::{
        Source,
        layout::{HAS_VIRTUAL_COLUMN, IS_PUBLISHED_IN_PART, has_usable_key, identified},
        originals::{ORIGINAL_IDENTITY, must_give_way},
        teardown::OURS,
    },
    sql::literal,
};

/// Shared by transactions that change the schema, and taken alone to signal a list of tables.
pub(in crate::source) const ROUTES_LOCK: &str = "7883951835302617958";

const FUNCTIONS: &str =
    "millrace.describe, millrace.touched, millrace.release, millrace.take_back, millrace.give_way, millrace.publish,
    millrace.captures, millrace.is_own, millrace.note, millrace.seal";

pub(in crate::source) fn drop_triggers_sql() -> String {
    include_str!("drop_triggers.sql").trim_end().replace(":functions", FUNCTIONS)
}

/// Raised whenever the SQL changes, so that capture replaces what is older.
const VERSION: u32 = 4;
const FIRST_VERSION_FOR_PEERS: u32 = 2;

/// What an administrator runs at a source. It can be run again, before or after capture has started.
pub fn triggers_sql() -> String {
    let changed = "concat_ws(' ', CASE kind WHEN 'place' THEN 'pg_class'::regclass::oid ELSE class END, id, greatest(part, 0)) = ANY (named_keys)
        AND (kind <> 'table' OR named_keys[1] = 'comment') OR EXISTS (SELECT FROM unnest(writers) writer WHERE millrace.is_own(writer))";
    let body = include_str!("triggers.sql")
        .replace(":drop_triggers", &drop_triggers_sql())
        .replace(":must_give_way", &must_give_way())
        .replace(":original_identity", ORIGINAL_IDENTITY)
        .replace(":version", &VERSION.to_string())
        .replace(":identified", &identified())
        .replace(":has_virtual_column", HAS_VIRTUAL_COLUMN)
        .replace(":is_published_in_part", IS_PUBLISHED_IN_PART)
        .replace(":has_usable_primary_key", &has_usable_key("i.indisprimary"))
        .replace(":is_scripted", &crate::extension::is_scripted("class", "id"))
        .replace(":users_rows", &crate::extension::users_rows("unseen.id::oid"))
        .replace(":ours", OURS)
        .replace(":functions", FUNCTIONS)
        .replace(":routes_lock", ROUTES_LOCK)
        .replace(":describe", &describe_sql("root_classes, root_ids", Some(changed)));
    format!("{};\n{SET_PRIVILEGES};\n\n{}", create_schema(), body.trim_end())
}

impl Source {
    /// The version of the event triggers, if all of them are there and enabled.
    async fn triggers_version(&mut self) -> Result<Option<u32>> {
        let query = "SELECT CASE count(*) WHEN 4 THEN min(obj_description(evtfoid, 'pg_proc')) END
                     FROM pg_event_trigger WHERE starts_with(evtname, '_millrace_') AND evtenabled = 'A'";
        let version: Option<String> = self.scalar(query, "look for the event triggers").await?;
        Ok(version.and_then(|version| version.parse().ok()))
    }

    pub async fn has_triggers(&mut self) -> Result<bool> {
        Ok(self.triggers_version().await?.is_some())
    }

    pub(in crate::source) async fn has_triggers_for_peers(&mut self) -> Result<bool> {
        Ok(self.triggers_version().await? >= Some(FIRST_VERSION_FOR_PEERS))
    }

    pub async fn has_outdated_triggers(&mut self) -> Result<bool> {
        Ok(self.triggers_version().await?.is_some_and(|version| version < VERSION))
    }

    /// Creates or updates the event triggers, if this role may.
    pub async fn install_triggers(&mut self) -> Result<()> {
        if self.triggers_version().await? >= Some(VERSION) {
            return Ok(());
        }
        match run(&mut self.connection, &triggers_sql()).await {
            Err(error) if error.is(INSUFFICIENT_PRIVILEGE) => Ok(()),
            result => result.doing("create the event triggers"),
        }
    }

    fn signal_table(&self) -> String {
        format!("millrace.{}", quote_identifier(&self.objects))
    }

    async fn noted_selections(&mut self) -> Result<Option<String>> {
        let query = format!("SELECT obj_description({}::regclass, 'pg_class')", literal(&self.signal_table()));
        self.scalar(&query, "look for the event triggers").await
    }

    /// Whether the triggers have been serving this capture.
    pub async fn is_served_by_triggers(&mut self) -> Result<bool> {
        Ok(self.noted_selections().await?.is_some())
    }

    /// Tells the triggers which tables to publish, or with `None` that this capture does not count on them.
    /// When they begin to serve it, a signal says that changes before then are unknown.
    pub async fn set_selections(&mut self, wishes: Option<&[Wish]>) -> Result<()> {
        let like = |patterns: &[Pattern]| patterns.iter().map(Pattern::like).collect::<Vec<_>>();
        let as_json = |Wish { selection, shaping, .. }: &Wish| {
            let full: Vec<_> = shaping
                .rules
                .iter()
                .filter(|(_, rule)| rule.may_need_old_rows())
                .map(|(pattern, _)| pattern.like())
                .collect();
            let everything = || vec![["%".to_owned(), "%".to_owned()]];
            let full = if shaping.membership.is_some() { everything() } else { full };
            json!({ "tables": selection.tables.as_deref().map_or_else(everything, like), "exclude": like(&selection.exclude), "full": full })
        };
        let wanted = wishes.map(|all| json!(all.iter().map(as_json).collect::<Vec<_>>()).to_string());
        let noted = self.noted_selections().await?;
        if noted == wanted {
            return Ok(());
        }
        let signal =
            if noted.is_none() { crate::sql::signal_sql(&self.objects, &Signal::Redescribe) } else { String::new() };
        let sql = format!(
            "COMMENT ON TABLE {} IS {}; {signal}",
            self.signal_table(),
            wanted.as_deref().map_or("NULL".into(), literal)
        );
        run(&mut self.connection, &sql).await.doing("note which tables to publish")
    }
}
