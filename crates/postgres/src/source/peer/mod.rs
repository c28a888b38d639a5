//! Millrace's objects at a member of a peer group. Capture alone creates and removes them.

mod settling;

use millrace_model::{
    Pattern, Result, Selection, TableName,
    definitions::PeerGroup,
    peer::{Membership, Standing},
    printable, quote_identifier,
    schema::number_for,
};
use serde::Deserialize;
use serde_json::json;

pub use settling::Promise;

use super::{
    Outcome, Source,
    layout::{HAS_VIRTUAL_COLUMN, IS_PUBLISHED_IN_PART},
};
use crate::{
    Explain,
    connect::{Connection, rows, run},
    error::{INSUFFICIENT_PRIVILEGE, LOCK_NOT_AVAILABLE},
    sql::{LOCK_SCHEMA, SET_PRIVILEGES, TABLE_VERSION, literal, oids},
};

/// Set in the sessions that apply other members' changes, which bring their own versions.
pub(crate) const APPLIES: &str = "millrace.applies_peer";
/// Held by whoever merges changes, or moves the floor.
const TURN: &str = "7883951835302617959";
const DOING: &str = "set the source up for its peer group";

/// Default privileges may have let others in.
const REVOKE: &str = "
    DO $$ DECLARE statement text; BEGIN
        FOR statement IN SELECT format('REVOKE ALL ON %s %s FROM %s CASCADE', word, name, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
            FROM (SELECT 'TABLE', oid::regclass::text, relname, relnamespace, relowner, relacl FROM pg_class
                  UNION ALL SELECT 'FUNCTION', oid::regprocedure::text, proname, pronamespace, proowner, coalesce(proacl, acldefault('f', proowner)) FROM pg_proc
            ) AS own (word, name, bare, home, owner, privileges), aclexplode(privileges)
            WHERE home = 'millrace'::regnamespace AND starts_with(bare, 'peer') AND grantee NOT IN (owner, 'pg_database_owner'::regrole)
        LOOP EXECUTE statement; END LOOP;
    END $$";

/// Drops the functions whose `proname` meets the condition.
fn drop_functions(condition: &str) -> String {
    let block = format!(
        "DECLARE routine text; BEGIN FOR routine IN SELECT oid::regprocedure FROM pg_proc p
             WHERE pronamespace = 'millrace'::regnamespace AND {condition} LOOP EXECUTE 'DROP FUNCTION ' || routine || ' CASCADE'; END LOOP; END"
    );
    format!("DO {}", literal(&block))
}

fn functions() -> String {
    [include_str!("enlist.sql"), include_str!("apply.sql")]
        .join(";\n")
        .replace(":pinned", "SET search_path = pg_catalog, pg_temp")
        .replace(":is_local", &format!("pg_catalog.current_setting('{APPLIES}', true) IS DISTINCT FROM 'on'"))
        .replace(":step", &PeerGroup::MOST_MEMBERS.to_string())
        .replace(":has_virtual_column", HAS_VIRTUAL_COLUMN)
        .replace(":is_published_in_part", IS_PUBLISHED_IN_PART)
        .replace(":turn", TURN)
        .replace(":version", &TABLE_VERSION.replace(":tables", "ARRAY[it.relation]"))
}

/// It also differs if the functions do, so that capture replaces older ones.
fn terms(membership: &Membership, selection: &Selection) -> String {
    let like = |patterns: &[Pattern]| patterns.iter().map(Pattern::like).collect::<Vec<_>>();
    let counters =
        membership.counters.iter().map(|(own, columns)| json!({ "tables": [own.like()], "columns": columns }));
    let terms = json!({
        "tables": selection.tables.as_deref().map_or(json!([["%", "%"]]), |tables| json!(like(tables))),
        "exclude": like(&selection.exclude),
        "counters": counters.collect::<Vec<_>>(),
        "functions": number_for(&functions()),
    });
    literal(&terms.to_string())
}

#[must_use]
pub enum Enlisting {
    Done,
    /// Says for which lock.
    Busy(String),
    /// With the remedy.
    Refused(String),
}

impl From<Outcome> for Enlisting {
    fn from(outcome: Outcome) -> Self {
        if let Outcome::Busy(lock) = outcome { Self::Busy(lock) } else { Self::Done }
    }
}

#[derive(Deserialize)]
struct Found {
    objects: String,
    group_id: String,
    member: u16,
    is_captured: bool,
}

/// `None` while any of these tables is itself being loaded.
pub(super) async fn standing(connection: &mut Connection, tables: &[u32]) -> Result<Option<Standing>> {
    let query = "
        SELECT floor, pg_sequence_last_value('millrace.peer_promise') AS promised,
            (SELECT coalesce(jsonb_object_agg(member, passed), '{}') FROM millrace.peer_streams WHERE passed IS NOT NULL) AS applied
        FROM millrace.peer WHERE is_seeded AND NOT EXISTS (SELECT FROM millrace.peer_loads WHERE loader IS NOT NULL AND relation = ANY (:tables))";
    Ok(rows(connection, &query.replace(":tables", &oids(tables.iter().copied())))
        .await
        .doing("read the member's state")?
        .pop())
}

impl Source {
    async fn membership(&mut self) -> Result<Option<Found>> {
        if !self.scalar("SELECT to_regclass('millrace.peer') IS NOT NULL", DOING).await? {
            return Ok(None);
        }
        let query = "SELECT objects, group_id, member, EXISTS (SELECT FROM pg_publication WHERE pubname = objects) AS is_captured FROM millrace.peer";
        Ok(rows(&mut self.connection, query).await.doing(DOING)?.pop())
    }

    /// Makes it this member, and gives its tables their triggers and its sequences their steps. Safe to repeat.
    pub async fn enlist(&mut self, membership: &Membership, selection: &Selection) -> Result<Enlisting> {
        let (terms, publication) = (terms(membership, selection), quote_identifier(&self.objects));
        let is_it = |found: &Found| (&*found.group_id, found.member) == (membership.group.as_str(), membership.member);
        let sql = match self.membership().await? {
            _ if !self.has_triggers_for_peers().await? => {
                let why = "a member needs Millrace's event triggers. Have an administrator run what `millrace triggers` prints";
                return Ok(Enlisting::Refused(why.into()));
            }
            Some(found) if found.objects != self.objects && found.is_captured => {
                let why = "it is a member of another peer group, or of this one under another name. Take it out of that first";
                return Ok(Enlisting::Refused(why.into()));
            }
            Some(found) if !is_it(&found) => {
                return match self.discharge_any().await? {
                    Outcome::Done => Box::pin(self.enlist(membership, selection)).await,
                    busy => Ok(busy.into()),
                };
            }
            Some(_) if self.scalar(&format!("SELECT terms = {terms} FROM millrace.peer"), DOING).await? => {
                String::new()
            }
            Some(_) => format!("{}; {REVOKE}; UPDATE millrace.peer SET terms = {terms}", functions()),
            None => format!(
                "{LOCK_SCHEMA}; {}; {}; {REVOKE}; {SET_PRIVILEGES}; INSERT INTO millrace.peer VALUES ({}, {}, {}, {}, {terms}, {})",
                include_str!("tables.sql"),
                functions(),
                literal(&self.objects),
                literal(membership.group.as_str()),
                membership.member,
                membership.remainder,
                membership.had_data,
            ),
        };
        let publish = format!(
            "BEGIN IF NOT EXISTS (SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
                 WHERE pubname = {} AND prrelid = 'millrace.peer_versions'::regclass)
             THEN ALTER PUBLICATION {publication} ADD TABLE millrace.peer_versions; END IF; END",
            literal(&self.objects)
        );
        match run(&mut self.connection, &format!("{sql}; DO {}", literal(&publish))).await {
            Err(error) if error.is(INSUFFICIENT_PRIVILEGE) => Ok(Enlisting::Refused(printable(&format!(
                "{}. A member's role must be able to set session_replication_role: run GRANT SET ON PARAMETER session_replication_role TO that role",
                error.message
            )))),
            outcome => {
                outcome.doing(DOING)?;
                self.fit_tables().await.map(Into::into)
            }
        }
    }

    async fn fit_tables(&mut self) -> Result<Outcome> {
        #[derive(Deserialize)]
        struct Unfit {
            id: u32,
            #[serde(flatten)]
            name: TableName,
            is_table: bool,
        }
        const UNFIT: &str = "
            SELECT c.oid::int8 AS id, nspname AS schema, relname AS name, relkind = 'r' AS is_table
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE CASE WHEN relkind IN ('r', 'S') AND c.oid >= 16384
                AND relpersistence <> 't' AND nspname <> 'millrace' THEN EXISTS (SELECT FROM millrace.peer_needs(c.oid)) END";
        const PATIENCE: &str = "SET lock_timeout = '50ms'";
        run(&mut self.connection, PATIENCE).await.doing(DOING)?;
        let unfit = rows::<Unfit>(&mut self.connection, UNFIT).await;
        run(&mut self.connection, "SET lock_timeout = 0").await.doing(DOING)?;
        let unfit = match unfit {
            Err(error) if error.is(LOCK_NOT_AVAILABLE) || error.is_missing_table() => {
                return Ok(Outcome::Busy("a migration to end".into()));
            }
            unfit => unfit.doing(DOING)?,
        };
        for Unfit { id, name, is_table } in unfit {
            let (sql, doing) =
                (format!("SELECT millrace.peer_enlist('{{{id}}}')"), format!("fit {name} to its peer group"));
            let outcome = if is_table {
                self.alter(&name, &sql, &doing).await
            } else {
                self.alter_now(&name, &sql, &doing).await
            };
            if let busy @ Outcome::Busy(_) = outcome? {
                return Ok(busy);
            }
        }
        let orphans =
            "starts_with(proname, 'peer_version_') AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgfoid = p.oid)";
        run(&mut self.connection, &drop_functions(orphans)).await.doing(DOING).map(|()| Outcome::Done)
    }

    /// Takes off what this capture has set up for a group. Safe to repeat, which `Busy` asks for.
    pub async fn discharge(&mut self) -> Result<Outcome> {
        if self.membership().await?.is_some_and(|found| found.objects == self.objects)
            && let busy @ Outcome::Busy(_) = self.discharge_any().await?
        {
            return Ok(busy);
        }
        self.restore_increments().await
    }

    async fn discharge_any(&mut self) -> Result<Outcome> {
        const DOING: &str = "take the source out of its peer group";
        let none = "UPDATE millrace.peer SET terms = terms || '{\"tables\": []}', group_id = ''";
        run(&mut self.connection, none).await.doing(DOING)?;
        if let busy @ Outcome::Busy(_) = self.fit_tables().await? {
            return Ok(busy);
        }
        let sql = format!(
            "DROP VIEW millrace.peer_draws; DROP SEQUENCE millrace.peer_promise; {};
             DROP TABLE millrace.peer, millrace.peer_versions, millrace.peer_streams, millrace.peer_loads, millrace.peer_rewrites, millrace.peer_names",
            drop_functions("starts_with(proname, 'peer_')")
        );
        self.alter_now(&TableName::new("millrace", "peer_versions"), &sql, DOING).await
    }

    pub async fn is_seeded(&mut self) -> Result<bool> {
        self.scalar("SELECT is_seeded FROM millrace.peer", DOING).await
    }

    /// The declared counters that are none, each with its remedy.
    pub async fn odd_counters(&mut self) -> Result<Vec<String>> {
        let query = "
            SELECT ARRAY(SELECT format('no table with a primary key that matches %s.%s has a column %I of an integer type or numeric',
                    replace(own #>> '{tables,0,0}', '\\', ''), replace(own #>> '{tables,0,1}', '\\', ''), name)
                FROM millrace.peer, jsonb_array_elements(terms -> 'counters') own, jsonb_array_elements_text(own -> 'columns') name
                WHERE is_seeded AND NOT EXISTS (SELECT FROM pg_attribute WHERE CASE WHEN attname = name THEN millrace.peer_matches(attrelid, own -> 'tables')
                    AND attname = ANY (millrace.peer_counters(attrelid)) AND millrace.peer_key(attrelid, 't') IS NOT NULL END))";
        let found: Vec<String> = self.scalar(query, DOING).await?;
        Ok(found
            .iter()
            .map(|odd| printable(&format!("{odd}, so it is no counter. Correct the group's counters.")))
            .collect())
    }
}
