//! The `ddl` rules, changes that a target refuses, sources without event triggers, and passthrough.

use serde_json::Value;

use crate::{
    ITEMS, Pair, TARGETS, assert_says,
    privileges::plain_role,
    schema::{MIGRATION, OBJECTS, assert_same},
};

const STREAM: &str = "mirror/target";

fn live(setup: &str, rule: &str) -> Pair {
    let pair = Pair::new(setup).start(&["--ddl", rule]);
    pair.millrace.wait();
    pair
}

#[test]
fn keep_drops_and_empties_nothing() {
    let pair = live(
        &format!(
            "{ITEMS} ALTER TABLE item ALTER label SET NOT NULL, ADD UNIQUE (label); CREATE TABLE log (id serial PRIMARY KEY); CREATE VIEW one AS SELECT 1"
        ),
        "keep",
    );
    pair.source.sql(
        "INSERT INTO log DEFAULT VALUES; TRUNCATE log; INSERT INTO log DEFAULT VALUES; DROP TABLE log; DROP VIEW one;
         ALTER TABLE item DROP label, ADD size int; INSERT INTO item VALUES (6, 6)",
    );
    pair.millrace.wait();
    assert_eq!(
        pair.target.sql("TABLE log; TABLE one; SELECT * FROM item WHERE id > 4 ORDER BY id"),
        "1\n2\n1\n5|item 5|\n6||6"
    );

    pair.source.sql("CREATE TABLE log (id serial PRIMARY KEY, n int); INSERT INTO log (n) VALUES (9); ALTER TABLE item ADD label int DEFAULT 7");
    pair.millrace.wait();
    let kept = pair.target.sql("SELECT tablename FROM pg_tables WHERE tablename LIKE 'log_kept%'");
    assert_eq!(
        pair.target.sql(&format!("TABLE log; TABLE {kept}; SELECT label_kept_2, label FROM item WHERE id = 5")),
        "1|9\n1\n2\nitem 5|7"
    );

    pair.source.sql("ALTER TABLE item ALTER size TYPE bigint");
    pair.millrace.try_wait(&[]).expect(1, &["[would_lose_rows", "--table public.item"]);
    pair.millrace.ok(&["load", STREAM, "--table", "item"]);
    pair.millrace.wait();
    assert_eq!(pair.target.sql("SELECT pg_typeof(size) FROM item WHERE id = 6"), "bigint");
}

#[test]
fn ignore_leaves_the_schema_as_it_is_and_rows_go_on() {
    let pair = live(ITEMS, "ignore");
    let before = pair.target.schema_dump();
    pair.source.sql(
        "ALTER TABLE item ADD colour text; ALTER TABLE item RENAME label TO title; ALTER TABLE item RENAME TO thing; CREATE INDEX ON thing (title);
         INSERT INTO thing SELECT n, 'new', 'red' FROM generate_series(6, 3000) n; UPDATE thing SET title = 'changed', colour = 'blue' WHERE id = 1;
         DELETE FROM thing WHERE id BETWEEN 2 AND 2999; CREATE TABLE later (id serial PRIMARY KEY); INSERT INTO later DEFAULT VALUES", );
    pair.millrace.try_wait(&[]).expect(1, &["public.later is set aside"]);
    assert_eq!(
        (pair.target.schema_dump(), pair.target.sql("TABLE item ORDER BY id")),
        (before, "1|changed\n3000|new".into())
    );
    assert_says(&pair.millrace.ok(&["status"]), &["was not made", "colour", "later"]);
    pair.millrace.ok(&["load", STREAM, "--table", "later"]);
    pair.source.sql("DROP TABLE thing");
    pair.millrace.wait();
    assert_eq!(pair.target.sql("TABLE later; SELECT count(*) FROM item"), "1\n2");
}

#[test]
fn stop_waits_for_a_person_at_each_change() {
    let pair = live(ITEMS, "stop");
    let change = "ALTER TABLE item ADD colour text DEFAULT 'grey'";
    pair.source.sql(&format!("DELETE FROM item WHERE id = 5; BEGIN; DELETE FROM item WHERE id = 4; {change}; UPDATE item SET colour = 'red'; COMMIT"));
    pair.millrace
        .try_wait(&[])
        .expect(1, &["[ddl_held", "transaction 2", "ADD COLUMN \"colour\" text", "manually", "millrace resume"]);
    assert_eq!(pair.target.sql("SELECT count(*) FROM item"), "4");
    pair.millrace.ok(&["resume", STREAM]);
    pair.millrace.try_wait(&[]).expect(1, &["lacks the column colour"]);
    pair.target.sql(change);
    pair.millrace.ok(&["resume", STREAM]);
    assert_same(&pair);

    // One that was made there beforehand stops nothing.
    for database in [&pair.target, &pair.source] {
        database.sql("CREATE INDEX by_colour ON item (colour)");
    }
    pair.source.sql("CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)");
    pair.millrace.try_wait(&[]).expect(1, &["CREATE TABLE \"public\".\"later\""]);
    pair.millrace.ok(&["resume", STREAM, "--force"]);
    assert_same(&pair);
}

#[test]
fn a_tables_own_rule_goes_before_its_destinations() {
    let pair = live(&format!("{ITEMS} CREATE TABLE log (n int); CREATE TABLE free (n int)"), "stop");
    let rules = "subscriptions.mirror = { source = 'source', destinations = ['target'], rules = { 'public.log'.ddl = 'keep', 'f*'.ddl = 'apply' } }";
    pair.millrace.define(&rules.replace("'keep'", "'kepe'"), &[]).expect(2, &["did you mean `keep`"]);
    pair.millrace.define(rules, &[]).expect(0, &[]);
    pair.source.sql("ALTER TABLE log ADD m int; DROP TABLE log; DROP TABLE free");
    pair.millrace.wait();
    assert_eq!(pair.target.sql("SELECT count(m), to_regclass('free') FROM log"), "0|");
    pair.source.sql("DROP TABLE item");
    pair.millrace.try_wait(&[]).expect(1, &["DROP TABLE"]);
    assert_says(&pair.millrace.ok(&["export"]), &["ddl = \"keep\""]);
}

#[test]
fn a_change_that_the_target_refuses_stops_its_stream_at_that_transaction() {
    let other = TARGETS.database();
    let pair = Pair::live(ITEMS);
    pair.add_destinations(&[("other", &other.url(), "stop")]);
    pair.millrace.wait();
    for (local_change, change, said, fix) in [
        ("CREATE VIEW own AS TABLE item", "ALTER TABLE item DROP label", "DROP COLUMN \"label\"", "DROP VIEW own"),
        (
            "INSERT INTO item VALUES (-1)",
            "ALTER TABLE item ADD CHECK (id > 0)",
            "CHECK ((id > 0))",
            "DELETE FROM item WHERE id < 0",
        ),
        (
            "CREATE TABLE new AS SELECT 1 AS n",
            "CREATE TABLE new (n int)",
            "already has one with rows",
            "DROP TABLE new",
        ),
    ] {
        pair.target.sql(local_change);
        let delivered = pair.target.sql("SELECT max(id) FROM item");
        pair.source.sql(&format!("BEGIN; INSERT INTO item SELECT max(id) + 1 FROM item; {change}; COMMIT"));
        pair.millrace.try_wait(&[STREAM]).expect(1, &[said, "millrace resume mirror/target"]);
        pair.millrace.try_wait(&["mirror/other"]).expect(0, &[]);
        assert_eq!(pair.target.sql("SELECT max(id) FROM item"), delivered);
        pair.target.sql(fix);
        pair.millrace.ok(&["resume", STREAM]);
        assert_same(&pair);
    }
}

#[test]
fn without_event_triggers_columns_come_from_the_stream_until_an_administrator_installs_them() {
    let mut pair = Pair::new(ITEMS);
    let role = plain_role(&pair.source);
    pair.source.sql(&format!("ALTER ROLE {role} REPLICATION; ALTER TABLE item OWNER TO {role}"));
    pair.millrace.mirror(&pair.source.url_as(&role), &pair.target.url(), &[]);
    pair.millrace.wait();
    pair.millrace.run(&["check"]).expect(1, &["no event triggers", "millrace triggers"]);
    let migrate = |sql: &str| pair.source.sql(&format!("SET ROLE {role}; {sql}"));
    migrate("ALTER TABLE item ADD price numeric(4, 1); INSERT INTO item VALUES (6, 'priced', 1.5)");
    pair.converges();
    assert_eq!(pair.millrace.counter("loaded_rows", STREAM), 5);
    for change in [
        "ALTER TABLE item ADD colour text NOT NULL DEFAULT 'red'; INSERT INTO item VALUES (7)",
        "CREATE TABLE later (id serial PRIMARY KEY); INSERT INTO later DEFAULT VALUES",
        "ALTER TABLE item RENAME label TO title; ALTER TABLE item DROP colour; ALTER TABLE item RENAME TO thing; INSERT INTO thing VALUES (8, 'x')",
        "ALTER TABLE thing ALTER price TYPE numeric(4, 1) USING id; DROP TABLE later",
    ] {
        migrate(change);
        pair.converges();
    }

    pair.source.sql(&pair.millrace.ok(&["triggers"]));
    pair.millrace.wait();
    assert!(!pair.millrace.run(&["check"]).stdout.contains("event triggers"));
    let loaded = pair.millrace.counter("loaded_rows", STREAM);
    migrate("BEGIN; CREATE TABLE last (n int); INSERT INTO last VALUES (1); UPDATE last SET n = 2; COMMIT");
    pair.converges();
    assert_eq!(pair.millrace.counter("loaded_rows", STREAM), loaded);
    pair.millrace.ok(&["remove", "mirror"]);
    assert_eq!(crate::removal::traces(&pair.source), "");
}

#[test]
fn a_migration_that_the_triggers_did_not_see_is_made_up_for() {
    let pair = Pair::live(OBJECTS);
    pair.millrace.ok(&["pause", STREAM]);
    pair.source.sql("ALTER EVENT TRIGGER _millrace_ddl_command_end DISABLE");
    let (first_part, _) = MIGRATION.split_once("DROP INDEX shop.tuned_id").unwrap();
    pair.source.sql(
        &first_part
            .lines()
            .filter(|line| !line.starts_with("UPDATE"))
            .collect::<Vec<_>>()
            .join("\n")
            .replace("ALTER TABLE shop.product VALIDATE CONSTRAINT newer;", ""),
    );
    pair.millrace.ok(&["load", STREAM]);
    pair.millrace.ok(&["resume", STREAM]);
    assert_same(&pair);
}

#[test]
fn passthrough_runs_once_at_its_place_and_is_recorded() {
    let other = TARGETS.database();
    let mut pair = Pair::live(ITEMS);
    pair.add_destinations(&[("other", &other.url(), "stop")]);
    pair.millrace.wait();
    pair.millrace.ok(&[
        "passthrough",
        "mirror",
        "--sql",
        "CREATE TABLE tally (n bigint); SET TimeZone = 'Asia/Tokyo'; SET search_path = nowhere -- done",
    ]);
    pair.millrace.ok(&["pause", STREAM]);
    pair.source.sql("DELETE FROM item WHERE id = 1");
    let count = "INSERT INTO tally SELECT count(*) FROM item";
    pair.millrace.run(&["passthrough", STREAM, "--sql", count]).expect(0, &["once it is resumed"]);
    millrace_rig::until("it has its place", || pair.millrace.stream(STREAM)["routed_sequence"] == 3);
    pair.source.sql("DELETE FROM item WHERE id = 2");
    pair.millrace.restart("mirror");
    pair.millrace.until_answering();
    pair.millrace.ok(&["resume", STREAM]);
    pair.millrace.wait();
    assert_eq!((pair.target.sql("TABLE tally"), other.sql("TABLE tally")), ("4".into(), String::new()));

    pair.millrace.run(&["passthrough", STREAM, "--sql", " "]).expect(2, &["SQL statements"]);
    pair.millrace
        .run(&["passthrough", STREAM, "--sql", &format!("{count}; COMMIT")])
        .expect(1, &["cannot begin or end", "skip"]);
    // Capture may have signalled the second one again after its restart, which takes a number.
    let blocked = pair.millrace.stream(STREAM)["blocked_sequence"].as_u64().unwrap();
    pair.millrace.ok(&["skip", STREAM, "--sequence", &blocked.to_string()]);
    pair.millrace.wait();
    assert_eq!(pair.target.sql("TABLE tally"), "4");
    let listed: Value = serde_json::from_str(&pair.millrace.ok(&["passthroughs", STREAM, "--json"])).unwrap();
    let outcomes = listed["passthroughs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (it["outcome"]["sequence"].as_u64(), it["outcome"]["skipped"] == true));
    assert_eq!(outcomes.collect::<Vec<_>>(), [(Some(1), false), (Some(3), false), (Some(blocked), true)]);
}

#[test]
fn stop_shows_every_statement_of_its_transaction() {
    let pair = Pair::new(ITEMS).start(&["--ddl", "stop"]);
    pair.millrace.wait();
    pair.source.sql("BEGIN; CREATE TABLE b (id int); INSERT INTO b VALUES (1); ALTER TABLE item ADD later int; COMMIT");
    pair.millrace.try_wait(&[]).expect(1, &["CREATE TABLE", "later"]);
    pair.millrace.ok(&["resume", STREAM, "--force"]);
    pair.converges();
}

#[test]
fn a_selected_name_can_be_swapped_again_and_again() {
    let pair = Pair::new(ITEMS).start(&["--tables", "item"]);
    let swap = "CREATE TABLE fresh (id int GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY, label text); INSERT INTO fresh SELECT id, label || '!' FROM item;
                BEGIN; ALTER TABLE item RENAME TO old; ALTER TABLE fresh RENAME TO item; COMMIT; DROP TABLE old;
                ALTER INDEX fresh_pkey RENAME TO item_pkey; ALTER SEQUENCE fresh_id_seq RENAME TO item_id_seq";
    for change in
        [swap, swap, "ALTER TABLE item RENAME TO away; DELETE FROM away WHERE id = 1; ALTER TABLE away RENAME TO item"]
    {
        pair.millrace.wait();
        pair.source.sql(change);
        pair.millrace.wait();
        assert_eq!(pair.target.sql("TABLE item ORDER BY id"), pair.source.sql("TABLE item ORDER BY id"));
    }
}
