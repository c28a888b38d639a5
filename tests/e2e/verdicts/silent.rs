//! Changes that nothing announces.

use super::*;
use crate::{ITEMS, assert_says, others::stops_with};

#[test]
fn ddl_that_the_event_triggers_miss_is_made_up_for_at_the_next_wait_or_by_itself() {
    let pair = Pair::live(ITEMS);
    let triggers = |state: &str| {
        format!("SELECT format('ALTER EVENT TRIGGER %I {state}', evtname) FROM pg_event_trigger \\gexec\n")
    };
    pair.source.sql(&format!(
        "BEGIN; {} CREATE INDEX ON item (label); ALTER TABLE item ALTER label SET DEFAULT 'x';
         CREATE VIEW all_items AS TABLE item; {} COMMIT",
        triggers("DISABLE"),
        triggers("ENABLE ALWAYS")
    ));
    pair.millrace.wait();
    pair.target.assert_same_schema(&pair.source);
    pair.source
        .sql("UPDATE pg_attribute SET attnotnull = true WHERE attrelid = 'item'::regclass AND attname = 'label'");
    pair.target.until("SELECT attnotnull FROM pg_attribute WHERE attrelid = 'item'::regclass AND attname = 'label'");
}

#[test]
fn announced_ddl_is_not_taken_for_missed() {
    let mut pair = Pair::new(include_str!("../objects.sql"));
    pair.millrace.set("MILLRACE_LOG", "debug");
    let pair = pair.start(&[]);
    pair.millrace.wait();
    pair.source.sql("CREATE TABLE later (id serial PRIMARY KEY); CREATE INDEX ON later ((id + 1)); ANALYZE; VACUUM");
    pair.source.sql("INSERT INTO later DEFAULT VALUES; ALTER TABLE later ADD n int DEFAULT 1; TRUNCATE later");
    pair.source.sql("CREATE TABLE keyless (n int); BEGIN; SAVEPOINT own; CREATE VIEW seen AS TABLE keyless; COMMIT");
    pair.millrace.wait();
    assert_eq!(pair.millrace.log().lines().find(|line| line.contains("no trigger has announced")), None);
}

#[test]
fn a_table_that_is_taken_out_of_the_publication_and_put_back_is_loaded() {
    let pair = Pair::live(ITEMS);
    let publication = pair.source.sql("SELECT pubname FROM pg_publication");
    pair.source.sql(&format!(
        "ALTER PUBLICATION {publication} DROP TABLE item; INSERT INTO item VALUES (6, 'unpublished');
         ALTER PUBLICATION {publication} ADD TABLE item"
    ));
    pair.converges();
}

#[test]
fn the_users_rows_in_an_extensions_configuration_table_are_followed() {
    let pair = Pair::new("");
    for database in [&pair.source, &pair.target] {
        // As a script does that calls pg_extension_config_dump.
        database.sql(
            "CREATE EXTENSION citext; CREATE TABLE settings (name text PRIMARY KEY, is_built_in bool, id serial);
             ALTER EXTENSION citext ADD SEQUENCE settings_id_seq;
             INSERT INTO settings VALUES ('standard', true); ALTER EXTENSION citext ADD TABLE settings;
             UPDATE pg_extension SET extconfig = ARRAY['settings'::regclass], extcondition = '{WHERE NOT is_built_in}'
             WHERE extname = 'citext'",
        );
    }
    pair.source.sql("INSERT INTO settings VALUES ('loaded', false)");
    pair.target.sql("DELETE FROM settings");
    let pair = pair.start(&[]);
    pair.millrace.wait();
    pair.source.sql("INSERT INTO settings VALUES ('streamed', false)");
    pair.millrace.wait();
    assert_eq!(pair.target.sql("SELECT name FROM settings WHERE NOT is_built_in ORDER BY 1"), "loaded\nstreamed");
    is_equal(&pair);
}

/// A mirror of a source without event triggers, which also goes to SQLite. It takes `changes`, and must then be equal.
fn follows_without_triggers(setup: &str, changes: &str) {
    let mut pair = Pair::new("");
    let role = crate::privileges::plain_role(&pair.source);
    pair.source.sql(&format!("ALTER ROLE {role} REPLICATION; SET ROLE {role}; {setup}"));
    pair.millrace.mirror(&pair.source.url_as(&role), &pair.target.url(), &[]);
    let sqlite = millrace_rig::Other::sqlite(pair.millrace.folder(), "copy.db");
    pair.add_destinations(&[("sqlite", &sqlite.url(), "stop")]);
    pair.millrace.wait();
    pair.source.sql(&format!("BEGIN; {changes}; COMMIT"));
    pair.converges();
    sqlite.assert_equals(&pair.source);
}

const TWINS: &str = "CREATE TABLE a (id int PRIMARY KEY, x text, y text); CREATE TABLE b (LIKE a INCLUDING ALL);
                     INSERT INTO a VALUES (1, 'a'); INSERT INTO b VALUES (1, 'b');";
const SWAP_TABLES: &str = "ALTER TABLE a RENAME TO c; ALTER TABLE b RENAME TO a; ALTER TABLE c RENAME TO b";
const SWAP_COLUMNS: &str = "ALTER TABLE a RENAME x TO z; ALTER TABLE a RENAME y TO x; ALTER TABLE a RENAME z TO y";
const WRITES: &str = "INSERT INTO a VALUES (2, 'new'); UPDATE a SET x = 'changed' WHERE id = 1";

#[test]
fn without_triggers_rows_follow_a_table_that_takes_anothers_name() {
    follows_without_triggers(TWINS, &format!("{SWAP_TABLES}; {WRITES}"));
    follows_without_triggers(TWINS, &format!("{SWAP_TABLES}; TRUNCATE a"));
    follows_without_triggers(TWINS, &format!("DROP TABLE a; ALTER TABLE b RENAME TO a; {WRITES}"));
}

#[test]
fn without_triggers_rows_follow_names_that_are_swapped_and_swapped_back() {
    for swap in [SWAP_TABLES, SWAP_COLUMNS] {
        follows_without_triggers(TWINS, &format!("{swap}; {WRITES}; {swap}"));
    }
}

#[test]
fn without_triggers_a_value_keeps_its_meaning_when_its_type_changes() {
    follows_without_triggers(
        "CREATE TYPE level AS ENUM ('low', 'high'); CREATE TABLE a (id int PRIMARY KEY, x level); INSERT INTO a VALUES (1, 'high')",
        "ALTER TYPE level RENAME VALUE 'high' TO 'middle'; ALTER TYPE level ADD VALUE 'high'; COMMIT;
         BEGIN; INSERT INTO a VALUES (2, 'high')",
    );
    follows_without_triggers(
        "CREATE TYPE pair AS (x text, y text); CREATE TABLE a (id int PRIMARY KEY, x pair); INSERT INTO a VALUES (1, '(x,y)')",
        "ALTER TYPE pair DROP ATTRIBUTE x, ADD ATTRIBUTE z text; INSERT INTO a VALUES (2, '(y,z)')",
    );
}

/// A history in PostgreSQL and one in SQLite, of a source without event triggers.
fn histories() -> (Pair, millrace_rig::Other) {
    let mut pair = Pair::new("");
    let role = crate::privileges::plain_role(&pair.source);
    pair.source.sql(&format!("ALTER ROLE {role} REPLICATION; SET ROLE {role}; {ITEMS}"));
    let sqlite = millrace_rig::Other::sqlite(pair.millrace.folder(), "copy.db");
    let definitions = format!(
        "sources.source.url = '{}'\ndestinations.target.url = '{}'\ndestinations.sqlite.url = '{}'\n\
         subscriptions.mirror = {{ source = 'source', destinations = ['target', 'sqlite'], rules.item.mode = 'history' }}",
        pair.source.url_as(&role),
        pair.target.url(),
        sqlite.url()
    );
    pair.millrace.serve(&pair.target, &definitions, &[]);
    pair.millrace.wait();
    (pair, sqlite)
}

const HISTORY: &str =
    "SELECT millrace_op, id FROM item WHERE millrace_op NOT IN ('load', 'truncate') ORDER BY millrace_sequence";

#[test]
fn a_history_loses_no_change_around_a_column_that_is_added_unannounced() {
    let (pair, sqlite) = histories();
    pair.source.sql(
        "INSERT INTO item VALUES (6); ALTER TABLE item ADD n int DEFAULT 7; INSERT INTO item VALUES (7);
         UPDATE item SET n = 8 WHERE id = 7; DELETE FROM item WHERE id = 7",
    );
    pair.millrace.try_wait(&[STREAM]).expect(0, &[]);
    let changes = "insert|6\ninsert|7\nupdate|7\ndelete|7";
    assert_eq!(pair.target.sql(HISTORY), changes);
    assert_eq!(pair.target.sql("SELECT n FROM item WHERE millrace_op = 'update'"), "8");

    stops_with(&pair, "mirror/sqlite", &["[schema_drift]", "Add, rename or retype"]);
    sqlite.sql("ALTER TABLE item ADD n INTEGER");
    pair.millrace.ok(&["resume", "mirror/sqlite"]);
    pair.millrace.wait();
    assert_eq!(sqlite.sql(HISTORY), changes);
}

#[test]
fn a_history_stops_at_a_column_that_is_renamed_unannounced() {
    let (pair, _sqlite) = histories();
    pair.source.sql("BEGIN; ALTER TABLE item RENAME label TO title; INSERT INTO item VALUES (6, 'new'); COMMIT");
    stops_with(&pair, STREAM, &["title", "--force"]);
    pair.target.sql("ALTER TABLE item RENAME label TO title");
    pair.millrace.ok(&["resume", STREAM]);
    pair.millrace.try_wait(&[STREAM]).expect(0, &[]);
    assert_eq!(pair.target.sql("SELECT title FROM item WHERE millrace_op = 'insert'"), "new");

    assert_says(&stops_with(&pair, "mirror/sqlite", &["[schema_drift]"]), &["1"]);
    pair.millrace.ok(&["resume", "mirror/sqlite", "--force"]);
    pair.millrace.wait();
}

#[test]
fn skipped_transactions_are_counted_apart() {
    let pair = Pair::live(ITEMS);
    pair.target.sql("DELETE FROM item WHERE id = 1");
    pair.source.sql("UPDATE item SET label = 'missed' WHERE id = 1");
    let sequence = stops_with(&pair, STREAM, &["[row_conflict"]);
    assert_eq!(pair.millrace.stream(STREAM)["can_force"], true);
    pair.millrace.ok(&["skip", STREAM, "--sequence", &sequence]);
    pair.millrace.wait();
    assert_eq!(pair.millrace.stream(STREAM)["skipped"], 1);
}

#[test]
fn a_history_files_no_value_under_another_column_or_as_another_type() {
    let (pair, sqlite) = histories();
    pair.source.sql("BEGIN; ALTER TABLE item ALTER id TYPE text; INSERT INTO item VALUES ('007'); COMMIT");
    stops_with(&pair, "mirror/sqlite", &["turned into a number"]);
    assert_eq!(sqlite.sql(HISTORY), "");
    stops_with(&pair, STREAM, &["another type", "--force"]);
    pair.millrace.ok(&["resume", STREAM, "--force"]);
    pair.millrace.try_wait(&[STREAM]).expect(0, &[]);

    pair.source.sql(
        "BEGIN; ALTER TABLE item RENAME id TO other; ALTER TABLE item RENAME label TO id; ALTER TABLE item RENAME other TO label;
         INSERT INTO item VALUES ('8', 'eight'); COMMIT",
    );
    stops_with(&pair, STREAM, &["swapped names", "--force"]);
}

#[test]
fn a_reference_system_of_the_users_is_there_for_the_columns_that_name_it() {
    millrace_rig::provide(&["postgis"]);
    // Only the machine's own PostgreSQL has PostGIS.
    let server = millrace_rig::Postgres::of_version("", &["fsync=off"]);
    let pair = Pair { millrace: crate::deployment(), source: server.database(), target: server.database() };
    pair.source.sql(
        "CREATE EXTENSION postgis;
         INSERT INTO spatial_ref_sys VALUES (900100, 'moon', 1, NULL, '+proj=longlat +a=1737400 +b=1737400 +no_defs');
         CREATE TABLE landing (id int PRIMARY KEY, site geography(Point, 900100));
         INSERT INTO landing VALUES (11, 'SRID=900100;POINT(23.47 0.67)')",
    );
    let pair = pair.start(&[]);
    pair.millrace.wait();
    pair.source.sql("INSERT INTO landing VALUES (12, 'SRID=900100;POINT(-23.42 -3.01)')");
    pair.converges();
    let distance = "SELECT ST_Distance(a.site, b.site) FROM landing a JOIN landing b ON a.id < b.id";
    assert_eq!(pair.target.sql(distance), pair.source.sql(distance));
    is_equal(&pair);
}
