//! `diff`, `repair`, and loads of some rows.

use std::process::Stdio;

use millrace_rig::{Database, Process, output, until};
use serde_json::{Value, json};

use crate::{ITEMS, Pair, assert_says, private_server};

const STREAM: &str = "mirror/target";

/// Each as `table op key`.
fn differences(pair: &Pair, more: &[&str]) -> Vec<String> {
    let outcome = pair.millrace.run(&[&["diff", STREAM, "--json"], more].concat());
    let found: Value = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:?}"));
    let listed = found["differences"].as_array().unwrap_or_else(|| panic!("{outcome:?}"));
    assert_eq!((outcome.code, &found["total"]), (i32::from(!listed.is_empty()), &json!(listed.len())));
    let line = |it: &Value| format!("{} {} {}", it["table"].as_str().unwrap(), it["op"].as_str().unwrap(), it["key"]);
    let mut lines: Vec<String> = listed.iter().map(line).collect();
    lines.sort();
    lines
}

pub(crate) fn pgbench(database: &Database) -> Process {
    Process(
        database
            .program("pgbench")
            .args(["-n", "-c2", "-R100", "-T600"])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    )
}

pub(crate) fn end(writes: Process, database: &Database) {
    drop(writes);
    database.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbench'");
}

#[test]
fn under_writes_a_diff_finds_exactly_the_damage_and_a_repair_corrects_just_that() {
    let pair = Pair::on(
        &private_server(),
        "CREATE TABLE bag (n int, note text); INSERT INTO bag VALUES (1, 'a'), (1, 'a'), (2, NULL)",
    );
    output(pair.source.program("pgbench").arg("-iq"));
    pair.source.sql("INSERT INTO pgbench_accounts SELECT n, 1, 0, '' FROM generate_series(200001, 200009) n");
    let (writes, pair) = (pgbench(&pair.source), pair.start(&[]));
    pair.millrace.wait();
    assert_eq!(differences(&pair, &[]), [""; 0]);
    pair.target.sql(
        "UPDATE pgbench_accounts SET abalance = 7 WHERE aid = 200001; DELETE FROM pgbench_accounts WHERE aid = 200002;
         INSERT INTO pgbench_accounts VALUES (300000, 1, 0, ''); INSERT INTO bag VALUES (1, 'a'); UPDATE bag SET note = '' WHERE n = 2",
    );
    let found = [
        r#"public.bag delete {"n":1,"note":"a"}"#,
        r#"public.bag delete {"n":2,"note":""}"#,
        r#"public.bag insert {"n":2,"note":null}"#,
        r#"public.pgbench_accounts delete {"aid":300000}"#,
        r#"public.pgbench_accounts insert {"aid":200002}"#,
        r#"public.pgbench_accounts update {"aid":200001}"#,
    ];
    assert_eq!(differences(&pair, &[]), found);
    assert_eq!(differences(&pair, &["--table", "bag"]), found[..3]);
    pair.millrace
        .run(&["diff", "mirror"])
        .expect(1, &["(aid=200001)  abalance=0, and not abalance=7", "6 rows differ"]);
    assert_eq!(pair.millrace.stream(STREAM)["differences"], 6);

    let writers =
        "SELECT string_agg(DISTINCT xmin::text, ',') FROM pgbench_accounts WHERE aid BETWEEN 200003 AND 200009";
    let before = pair.target.sql(writers);
    pair.millrace.run(&["repair", STREAM]).expect(0, &["6 rows have been repaired"]);
    assert_eq!((pair.target.sql(writers), pair.millrace.stream(STREAM)["warnings"].clone()), (before, json!([])));

    pair.target.sql("DELETE FROM pgbench_tellers");
    pair.millrace.until_state(STREAM, "stopped");
    pair.millrace.run(&["diff", STREAM]).expect(1, &["is stopped", "millrace repair"]);
    pair.millrace.run(&["repair", STREAM]).expect(0, &["10 missing"]);
    end(writes, &pair.source);
    pair.converges();
}

#[test]
fn every_type_compares_equal_and_is_repaired() {
    let pair = Pair::live(&format!(
        "{} CREATE TABLE parts (id int PRIMARY KEY, r regclass) PARTITION BY HASH (id); CREATE TABLE nothing ();
         CREATE TABLE part PARTITION OF parts FOR VALUES WITH (MODULUS 1, REMAINDER 0); INSERT INTO parts VALUES (1, 'part'); INSERT INTO nothing DEFAULT VALUES;
         CREATE TABLE made (name text PRIMARY KEY, id int GENERATED ALWAYS AS IDENTITY, n int UNIQUE, twice int GENERATED ALWAYS AS (2 * n) STORED);
         CREATE TABLE swapped (id int PRIMARY KEY, n int UNIQUE); INSERT INTO made (name, n) VALUES ('a', 1); INSERT INTO swapped VALUES (1, 1), (2, 2)",
        include_str!("consumers/types.sql")
    ));
    assert_eq!(differences(&pair, &[]), [""; 0]);
    let empty = r"SELECT format('DELETE FROM %I', tablename) FROM pg_tables WHERE schemaname = 'public' AND tablename NOT IN ('made', 'swapped') \gexec";
    pair.target.sql(empty);
    pair.target.sql("UPDATE made SET n = 5; UPDATE swapped SET n = -n; UPDATE swapped SET n = 3 - id; INSERT INTO parts VALUES (1, 'made')");
    pair.millrace.ok(&["repair", STREAM]);
    pair.converges();
}

#[test]
fn a_dry_run_prints_sql_that_constraints_accept_at_either_end() {
    let pair = Pair::live(&format!(
        "{ITEMS} CREATE TABLE a_part (id int PRIMARY KEY, item int REFERENCES item, up int REFERENCES a_part); INSERT INTO a_part VALUES (1, 1, 2), (2, 2, NULL), (3, 3, NULL);
         CREATE TABLE bag (j json); INSERT INTO bag VALUES ('[]'), ('[]')"
    ));
    let damage = r"DELETE FROM a_part WHERE id < 3; DELETE FROM item WHERE id = 1; INSERT INTO item VALUES (9, E'it''s \\ odd'); UPDATE a_part SET item = 9;
                   INSERT INTO a_part VALUES (4, 9); UPDATE item SET label = NULL WHERE id = 5; INSERT INTO bag VALUES ('[]')";
    pair.target.sql(damage);
    pair.target.sql(&pair.millrace.ok(&["repair", STREAM, "--dry-run"]));
    pair.converges();
    pair.target.sql(damage);
    let script = pair.millrace.ok(&["repair", STREAM, "--dry-run", "--source"]);
    pair.millrace.ok(&["pause", STREAM]);
    pair.source.sql(&script);
    pair.target.assert_equals(&pair.source);
}

#[test]
fn rules_are_respected_and_a_scheduled_diff_raises_a_warning() {
    let mut pair =
        Pair::new(&format!("{ITEMS} CREATE TABLE kept (LIKE item INCLUDING ALL); INSERT INTO kept TABLE item"));
    let rules = "subscriptions.mirror = { source = 'source', destinations = ['target'], mask_key = 'k', rules = { \
                 item = { where = 'id > 1', mask = ['label'], computed = { twice = 'id * 2' } }, \
                 kept = { deletes = false, rename = { id = 'number' }, target = 'public.archive' } } }";
    let text = format!(
        "sources.source.url = '{}'\n{rules}\ndestinations.target.url = '{}'\n",
        pair.source.url(),
        pair.target.url()
    );
    pair.millrace.serve(&pair.target, &text, &[]);
    pair.millrace.wait();
    pair.source.sql("DELETE FROM kept WHERE id = 1");
    assert_eq!(differences(&pair, &[]), [""; 0]);
    let before = pair.target.contents();
    pair.target.sql(
        "UPDATE item SET twice = 0 WHERE id = 2; INSERT INTO item VALUES (1); DELETE FROM archive WHERE number = 3",
    );
    pair.millrace.define(&(text + "destinations.target.diff_every = '1s'"), &[]).expect(0, &[]);
    until("a diff has found them", || pair.millrace.ok(&["status"]).contains("differences in 3 rows"));
    let found =
        [r#"public.archive insert {"number":3}"#, r#"public.item delete {"id":1}"#, r#"public.item update {"id":2}"#];
    assert_eq!(differences(&pair, &[]), found);
    pair.millrace.ok(&["repair", STREAM]);
    assert_eq!(pair.target.contents(), before);
}

#[test]
fn a_load_of_some_rows_leaves_the_others_and_gets_a_stopped_stream_going() {
    let pair = Pair::live(ITEMS);
    let labels = || pair.target.sql("SELECT string_agg(label, ',' ORDER BY id) FROM item");
    pair.target.sql(
        "UPDATE item SET label = 'x'; DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (6, 'extra'), (7, 'x')",
    );
    pair.source.sql("UPDATE item SET label = 'new' WHERE id = 2");
    pair.millrace.until_state(STREAM, "stopped");
    pair.millrace.ok(&["load", STREAM, "--table", "item", "--key", "id=2", "--key", "7"]);
    assert_eq!(labels(), "x,new,x,x,x,extra");
    pair.millrace.ok(&["load", STREAM, "--table", "item", "--where", "label in ('item 4', 'extra')"]);
    assert_eq!(labels(), "x,new,x,item 4,x");
    for (more, code, said) in [
        (["--key", "no=1"], 3, "just the columns"),
        (["--key", "1' OR '1"], 3, "invalid input"),
        (["--where", "nothing = 1"], 3, "no column"),
        (["--where", "true; DROP TABLE item"], 2, "has ended before"),
    ] {
        pair.millrace.run(&[&["load", STREAM, "--table", "item"], &more[..]].concat()).expect(code, &[said]);
    }
    pair.source.sql("INSERT INTO item VALUES (8, 'later')");
    pair.millrace.wait();
    assert_says(&labels(), &["x,new,x,item 4,x,later"]);
}

#[test]
fn other_types_at_the_destination_and_wide_integers_hide_nothing() {
    let pair = Pair::new(&format!("{ITEMS} CREATE TABLE wide (n bigint); INSERT INTO wide VALUES (1)"));
    pair.target.sql("CREATE TABLE item (id text PRIMARY KEY, label text)");
    let pair = pair.start(&[]);
    pair.millrace.wait();
    pair.target.sql("UPDATE wide SET n = 4294967296; DELETE FROM item WHERE id = '1'");
    assert_eq!(differences(&pair, &[]).len(), 3);
    pair.millrace.ok(&["pause", STREAM, "--table", "wide"]);
    pair.millrace.run(&["diff", STREAM, "--table", "wide"]).expect(1, &["not compared", "is set aside"]);

    // What was passed over for a repair that fails is not forgotten.
    pair.target.sql("ALTER TABLE item ADD CHECK (id <> '1')");
    pair.source.sql("UPDATE item SET label = 'new' WHERE id = 1");
    pair.millrace.until_state(STREAM, "stopped");
    // The command sees either the repair's failure or the stream's loss first.
    let refused = pair.millrace.run(&["repair", STREAM]);
    assert!([1, 3].contains(&refused.code) && refused.stderr.contains("violates check"), "{refused:?}");
    pair.millrace.try_wait(&[]).expect(1, &["is lost", "passed over for a repair"]);
}

#[test]
fn migrations_under_a_diff_neither_wait_for_it_nor_pass_for_differences() {
    let rows = "SELECT n, md5(n::text) AS label FROM generate_series(1, 20000) n";
    let tables =
        ["a", "b", "c"].map(|name| format!("CREATE TABLE {name} AS {rows}; ALTER TABLE {name} ADD PRIMARY KEY (n);"));
    let pair = Pair::on(&private_server(), &tables.concat()).start(&[]);
    pair.millrace.wait();
    pair.target.sql("DELETE FROM a WHERE n = 7");
    for migration in [
        "ALTER TABLE a ADD extra int DEFAULT 1; ALTER TABLE b RENAME label TO title",
        "ALTER TABLE a DROP extra; ALTER TABLE c RENAME TO d; ALTER TABLE b ALTER n TYPE bigint",
        "DROP TABLE d; TRUNCATE b; CREATE TABLE e AS SELECT 1 AS n",
    ] {
        // The diff has begun at the source, and cannot get past the first table at the target.
        let mut holder = pair.target.session();
        holder.sql("BEGIN; LOCK a");
        std::thread::scope(|scope| {
            let diff = scope.spawn(|| differences(&pair, &[]));
            pair.target.until("SELECT count(*) > 0 FROM pg_locks WHERE relation = 'a'::regclass AND NOT granted");
            pair.source.sql(&format!("SET lock_timeout = '30s'; {migration}"));
            drop(holder);
            assert_eq!(diff.join().unwrap(), [r#"public.a insert {"n":7}"#], "{migration}");
        });
    }
    pair.millrace.ok(&["repair", STREAM]);
    pair.converges();
}
