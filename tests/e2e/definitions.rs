//! Definitions, and changing them while data flows.

use serde_json::json;

use crate::{ITEMS, KAFKA, Pair, SOURCES, TARGETS, assert_says, removal::traces};

const TABLES: &str =
    "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (n int); CREATE TABLE tmp_c (id int PRIMARY KEY);";

#[test]
fn a_dry_run_shows_what_would_change_at_the_source_and_changes_nothing() {
    let mut pair = Pair::new(TABLES);
    pair.millrace.serve(&pair.target, "", &[]);
    let shown = ["+ subscription mirror", "publish 3 tables", "set REPLICA IDENTITY FULL on public.b"];
    pair.millrace.define(&pair.definitions(), &["--dry-run"]).expect(0, &shown);
    let absent = pair.definitions().replacen(&format!("/{}'", pair.source.name), "/absent'", 1);
    pair.millrace.define(&absent, &["--dry-run"]).expect(1, &["\"absent\" does not exist"]);
    let wrong = pair.definitions().replace("['target']", "['targte']");
    pair.millrace.define(&wrong, &[]).expect(2, &["line 3", "did you mean \"target\""]);
    assert_eq!((traces(&pair.source), pair.millrace.ok(&["export"]).trim()), (String::new(), ""));

    pair.millrace.define(&pair.definitions(), &[]).expect(0, &shown);
    pair.converges();
    pair.millrace.define(&pair.definitions(), &[]).expect(0, &["No definition changes"]);
    pair.millrace
        .define("destinations.void.url = 'null:'", &["--prune"])
        .expect(0, &["- subscription mirror", "- source source"]);
    assert_eq!(traces(&pair.source), "");
}

#[test]
fn an_export_hides_passwords_and_can_be_defined_again() {
    let mut pair = Pair::new(ITEMS);
    pair.millrace.serve(&pair.target, &pair.definitions().replace("postgres@", "postgres:hunter2@"), &[]);
    pair.converges();
    let exported = pair.millrace.ok(&["export"]);
    assert_says(&exported, &["[sources.source]", "postgres:****@"]);
    pair.millrace.define(&exported, &["--prune"]).expect(0, &["No definition changes"]);
    assert!(
        !format!("{exported}{}{}", pair.millrace.log(), pair.millrace.ok(&["status", "--json"])).contains("hunter2")
    );
}

#[test]
fn several_sources_and_subscriptions_each_number_their_own_transactions() {
    let (second_source, narrow) = (SOURCES.database(), TARGETS.database());
    second_source.sql(ITEMS);
    let mut pair = Pair::new(TABLES);
    let definitions = format!(
        "sources = {{ one.url = '{}', two.url = '{}' }}
         destinations = {{ wide.url = '{}', narrow.url = '{}', void.url = 'null:' }}
         subscriptions.most = {{ source = 'one', destinations = ['wide', 'void'], exclude = ['public.tmp_*'] }}
         subscriptions.just_a = {{ source = 'one', destinations = ['narrow'], tables = ['public.a'] }}
         subscriptions.items = {{ source = 'two', destinations = ['narrow'] }}",
        pair.source.url(),
        second_source.url(),
        pair.target.url(),
        narrow.url()
    );
    pair.millrace.serve_apart(&pair.target, &definitions, &["--queue", &KAFKA.url()]);
    pair.millrace.wait();
    // Data flows without control.
    pair.millrace.kill("control");
    pair.source.sql(
        "INSERT INTO a VALUES (1); INSERT INTO b VALUES (1); INSERT INTO tmp_c VALUES (1);
         BEGIN; INSERT INTO b VALUES (2); INSERT INTO a VALUES (2); COMMIT",
    );
    second_source.sql("DELETE FROM item WHERE id > 1");
    narrow.until("SELECT (SELECT count(*) FROM a) = 2 AND (SELECT count(*) FROM item) = 1");
    pair.millrace.restart("control");
    pair.millrace.wait();
    let sequences = ["most/wide", "most/void", "just_a/narrow", "items/narrow"]
        .map(|name| pair.millrace.stream(name)["sequence"].clone());
    assert_eq!(json!(sequences), json!([3, 3, 2, 1]));
    assert_eq!(pair.target.sql("SELECT to_regclass('tmp_c') IS NULL, count(*) FROM b"), "t|2");

    pair.millrace.ok(&["remove", "most"]);
    let published = "SELECT tablename FROM pg_publication_tables WHERE schemaname = 'public'";
    assert_eq!(
        (pair.source.sql(published), pair.source.sql("SELECT relreplident FROM pg_class WHERE relname = 'b'")),
        ("a".into(), "d".into())
    );
    pair.source.sql("INSERT INTO a VALUES (3)");
    pair.millrace.wait();
    assert_eq!(pair.millrace.stream("just_a/narrow")["sequence"], 3);
}

#[test]
fn tables_come_and_go_while_the_source_takes_writes() {
    let pair = Pair::new(&TABLES.replace("id int PRIMARY KEY", "id serial PRIMARY KEY")).start(&["--tables", "a"]);
    pair.millrace.wait();
    pair.millrace.write(
        "writes.sql",
        "BEGIN; INSERT INTO a DEFAULT VALUES; INSERT INTO b VALUES (1); INSERT INTO tmp_c DEFAULT VALUES; COMMIT;",
    );
    let mut pgbench = pair.source.program("pgbench");
    pgbench.args(["-n", "-R200", "-T600", "-f", "writes.sql"]).current_dir(pair.millrace.folder());
    let writes = millrace_rig::Process(pgbench.spawn().unwrap());
    let select = |tables: &str| {
        let text =
            format!("subscriptions.mirror = {{ source = 'source', destinations = ['target'], tables = {tables} }}");
        pair.millrace.define(&text, &[]).expect(0, &["~ subscription mirror (tables)"]);
        pair.millrace.try_wait(&[])
    };
    select("['a', 'b', 'tmp_c']").expect(0, &[]);
    select("['b', 'tmp_c']").expect(0, &[]);
    // It has missed changes meanwhile, and the rows that it has are no longer Millrace's to replace.
    select("['*']").expect(1, &["already has rows in public.a"]);
    pair.millrace.ok(&["load", "mirror", "--table", "a"]);
    pair.source.sql("CREATE TABLE later (n int); INSERT INTO later VALUES (1)");
    pair.millrace.wait();
    drop(writes);
    pair.source.until("SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'pgbench' AND datname = current_database())");
    pair.converges();
}

#[test]
fn a_pause_holds_delivery_through_restarts_and_shows_the_lag() {
    let mut pair = Pair::new(ITEMS);
    pair.millrace.serve(&pair.target, &(pair.definitions() + "destinations.target.paused = true"), &[]);
    pair.millrace.until_state("mirror/target", "paused");
    pair.millrace.ok(&["resume", "mirror"]);
    pair.converges();
    pair.millrace.ok(&["pause", "mirror/target"]);
    pair.source.sql("DELETE FROM item");
    pair.millrace.restart("all");
    millrace_rig::until("the lag shows", || pair.millrace.stream("mirror/target")["lag_seconds"].as_f64() > Some(0.5));
    pair.millrace.run(&["wait", "--timeout", "0.3"]).expect(1, &["timed out", "paused"]);
    assert_eq!(pair.target.sql("SELECT count(*) FROM item"), "5");
    pair.millrace.ok(&["resume", "mirror"]);
    pair.converges();
    millrace_rig::until("the lag is gone", || pair.millrace.stream("mirror/target")["lag_seconds"] == 0.0);
    pair.millrace.run(&["pause", "mirorr"]).expect(2, &["no stream \"mirorr\"", "mirror/target"]);
}

#[test]
fn a_destination_pointed_at_another_database_starts_there_with_a_first_load() {
    let other = TARGETS.database();
    other.sql(ITEMS);
    let pair = Pair::live(ITEMS);
    pair.millrace.ok(&["load", "mirror"]);
    pair.millrace.wait();
    pair.millrace.define(&format!("destinations.target.url = '{}'", other.url()), &[]).expect(0, &[]);
    pair.millrace.try_wait(&[]).expect(1, &["[table_has_rows"]);
    pair.source.sql("DELETE FROM item WHERE id = 1");
    pair.millrace.ok(&["load", "mirror"]);
    pair.millrace.wait();
    other.assert_equals(&pair.source);
}

#[test]
fn leaving_out_the_table_that_stops_a_stream_gets_it_going() {
    let pair = Pair::new(&format!("{ITEMS} {TABLES}"));
    pair.target.sql("CREATE TABLE tmp_c (other text)");
    let pair = pair.start(&[]);
    let exclude = |tables: &str| {
        let text =
            format!("subscriptions.mirror = {{ source = 'source', destinations = ['target'], exclude = {tables} }}");
        pair.millrace.define(&text, &[]).expect(0, &[]);
        pair.millrace.wait();
    };
    pair.millrace.try_wait(&[]).expect(1, &["[columns_differ"]);
    exclude("['tmp_c']");
    pair.target.sql("DELETE FROM item");
    pair.source.sql("BEGIN; DELETE FROM item; INSERT INTO a VALUES (1); COMMIT");
    pair.millrace.try_wait(&[]).expect(1, &["[row_conflict"]);
    exclude("['tmp_c', 'item']");
    assert_eq!(pair.target.sql("TABLE a"), "1");
}
