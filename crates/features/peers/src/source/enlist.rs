//! Millrace's objects at a member of a peer group. Capture alone creates and removes them.

use millrace_config::PeerGroup;
use millrace_model::{
    Pattern, Result, Selection, TableName,
    peer::{Membership, SnapshotVersions},
    printable, quote_identifier,
    schema::number_for,
};
use millrace_postgres_client::{
    Explain, INSUFFICIENT_PRIVILEGE, LOCK_NOT_AVAILABLE, Session, rows, run,
    sql::{LOCK_SCHEMA, SET_PRIVILEGES, TABLE_VERSION, literal, oids},
};
use millrace_postgres_source::{
    HAS_VIRTUAL_COLUMN, IS_PUBLISHED_IN_PART, SourceSession, alter_now, alter_table, has_triggers_for_peers,
    restore_increments,
};
use serde::Deserialize;
use serde_json::json;

use super::Outcome;

/// Set in the sessions that apply other members' changes, which bring their own versions.
pub const APPLIES: &str = "millrace.applies_peer";
/// Held by whoever merges changes, or moves the floor.
pub(crate) const TURN: &str = "7883951835302617959";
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

/// The settings stored at the member. They include a hash of the functions, so that capture replaces older ones.
fn terms(membership: &Membership, selection: &Selection) -> String {
    let like = |patterns: &[Pattern]| patterns.iter().map(Pattern::like).collect::<Vec<_>>();
    let counters =
        membership.counters.iter().map(|(pattern, columns)| json!({ "tables": [pattern.like()], "columns": columns }));
    let terms = json!({
        "tables": selection.tables.as_deref().map_or(json!([["%", "%"]]), |tables| json!(like(tables))),
        "exclude": like(&selection.exclude),
        "counters": counters.collect::<Vec<_>>(),
        "functions": number_for(&functions()),
    });
    literal(&terms.to_string())
}

#[must_use]
pub(crate) enum Enlisting {
    Done,
    /// Names the lock that is awaited.
    Busy(String),
    /// The cause, with the remedy.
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
pub(super) async fn snapshot_versions(connection: &mut Session, tables: &[u32]) -> Result<Option<SnapshotVersions>> {
    let query = "
        SELECT floor, pg_sequence_last_value('millrace.peer_promise') AS promised,
            (SELECT coalesce(jsonb_object_agg(member, passed), '{}') FROM millrace.peer_streams WHERE passed IS NOT NULL) AS applied
        FROM millrace.peer WHERE is_seeded AND NOT EXISTS (SELECT FROM millrace.peer_loads WHERE loader IS NOT NULL AND relation = ANY (:tables))";
    Ok(rows(connection, &query.replace(":tables", &oids(tables.iter().copied())))
        .await
        .doing("read the member's state")?
        .pop())
}

async fn recorded_member(session: &mut SourceSession) -> Result<Option<Found>> {
    if !session.scalar("SELECT to_regclass('millrace.peer') IS NOT NULL", DOING).await? {
        return Ok(None);
    }
    let query = "SELECT objects, group_id, member, EXISTS (SELECT FROM pg_publication WHERE pubname = objects) AS is_captured FROM millrace.peer";
    Ok(rows(&mut session.connection, query).await.doing(DOING)?.pop())
}

/// Makes the source this member: adds triggers to its tables and steps to its sequences. Idempotent.
pub(crate) async fn enlist(
    session: &mut SourceSession,
    membership: &Membership,
    selection: &Selection,
) -> Result<Enlisting> {
    let terms = terms(membership, selection);
    let publication = quote_identifier(&session.objects);
    let is_this_member =
        |found: &Found| (&*found.group_id, found.member) == (membership.group.as_str(), membership.member);
    let sql = match recorded_member(session).await? {
        _ if !has_triggers_for_peers(session).await? => {
            let why =
                "a member needs Millrace's event triggers. Have an administrator run what `millrace triggers` prints";
            return Ok(Enlisting::Refused(why.into()));
        }
        Some(found) if found.objects != session.objects && found.is_captured => {
            let why =
                "it is a member of another peer group, or of this one under another name. Take it out of that first";
            return Ok(Enlisting::Refused(why.into()));
        }
        Some(found) if !is_this_member(&found) => {
            return match discharge_any(session).await? {
                Outcome::Done => Box::pin(enlist(session, membership, selection)).await,
                busy => Ok(busy.into()),
            };
        }
        Some(_) if session.scalar(&format!("SELECT terms = {terms} FROM millrace.peer"), DOING).await? => String::new(),
        Some(_) => format!("{}; {REVOKE}; UPDATE millrace.peer SET terms = {terms}", functions()),
        None => format!(
            "{LOCK_SCHEMA}; {}; {}; {REVOKE}; {SET_PRIVILEGES}; INSERT INTO millrace.peer VALUES ({}, {}, {}, {}, {terms}, {})",
            include_str!("tables.sql"),
            functions(),
            literal(&session.objects),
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
        literal(&session.objects)
    );
    match run(&mut session.connection, &format!("{sql}; DO {}", literal(&publish))).await {
        Err(error) if error.is(INSUFFICIENT_PRIVILEGE) => Ok(Enlisting::Refused(printable(&format!(
            "{}. A member's role must be able to set session_replication_role: run GRANT SET ON PARAMETER session_replication_role TO that role",
            error.message
        )))),
        outcome => {
            outcome.doing(DOING)?;
            fit_tables(session).await.map(Into::into)
        }
    }
}

async fn fit_tables(session: &mut SourceSession) -> Result<Outcome> {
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
    const SHORT_LOCK_TIMEOUT: &str = "SET lock_timeout = '50ms'";
    run(&mut session.connection, SHORT_LOCK_TIMEOUT).await.doing(DOING)?;
    let unfit = rows::<Unfit>(&mut session.connection, UNFIT).await;
    run(&mut session.connection, "SET lock_timeout = 0").await.doing(DOING)?;
    let unfit = match unfit {
        Err(error) if error.is(LOCK_NOT_AVAILABLE) || error.is_missing_table() => {
            return Ok(Outcome::Busy("a migration to end".into()));
        }
        unfit => unfit.doing(DOING)?,
    };
    for Unfit { id, name, is_table } in unfit {
        let sql = format!("SELECT millrace.peer_enlist('{{{id}}}')");
        let doing = format!("fit {name} to its peer group");
        let outcome = if is_table {
            alter_table(session, &name, &sql, &doing).await
        } else {
            alter_now(session, &name, &sql, &doing).await
        };
        if let busy @ Outcome::Busy(_) = outcome? {
            return Ok(busy);
        }
    }
    let orphans = "starts_with(proname, 'peer_version_') AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgfoid = p.oid)";
    run(&mut session.connection, &drop_functions(orphans)).await.doing(DOING).map(|()| Outcome::Done)
}

/// Removes what this capture has set up for a group. Idempotent; call it again after `Busy`.
pub(crate) async fn discharge(session: &mut SourceSession) -> Result<Outcome> {
    if recorded_member(session).await?.is_some_and(|found| found.objects == session.objects)
        && let busy @ Outcome::Busy(_) = discharge_any(session).await?
    {
        return Ok(busy);
    }
    restore_increments(session).await
}

async fn discharge_any(session: &mut SourceSession) -> Result<Outcome> {
    const DOING: &str = "take the source out of its peer group";
    let none = "UPDATE millrace.peer SET terms = terms || '{\"tables\": []}', group_id = ''";
    run(&mut session.connection, none).await.doing(DOING)?;
    if let busy @ Outcome::Busy(_) = fit_tables(session).await? {
        return Ok(busy);
    }
    let sql = format!(
        "DROP VIEW millrace.peer_draws; DROP SEQUENCE millrace.peer_promise; {};
         DROP TABLE millrace.peer, millrace.peer_versions, millrace.peer_streams, millrace.peer_loads, millrace.peer_rewrites, millrace.peer_names",
        drop_functions("starts_with(proname, 'peer_')")
    );
    alter_now(session, &TableName::new("millrace", "peer_versions"), &sql, DOING).await
}

pub(crate) async fn is_seeded(session: &mut SourceSession) -> Result<bool> {
    session.scalar("SELECT is_seeded FROM millrace.peer", DOING).await
}

/// A message with a remedy for each declared counter that matches no suitable column.
pub(crate) async fn odd_counters(session: &mut SourceSession) -> Result<Vec<String>> {
    let query = "
        SELECT to_json(ARRAY(SELECT format('no table with a primary key that matches %s.%s has a column %I of an integer type or numeric',
                replace(own #>> '{tables,0,0}', '\\', ''), replace(own #>> '{tables,0,1}', '\\', ''), name)
            FROM millrace.peer, jsonb_array_elements(terms -> 'counters') own, jsonb_array_elements_text(own -> 'columns') name
            WHERE is_seeded AND NOT EXISTS (SELECT FROM pg_attribute WHERE CASE WHEN attname = name THEN millrace.peer_matches(attrelid, own -> 'tables')
                AND attname = ANY (millrace.peer_counters(attrelid)) AND millrace.peer_key(attrelid, 't') IS NOT NULL END)))";
    let found: Vec<String> = session.scalar(query, DOING).await?;
    Ok(found
        .iter()
        .map(|odd| printable(&format!("{odd}, so it is no counter. Correct the group's counters.")))
        .collect())
}
