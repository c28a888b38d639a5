//! One slip destroys nothing.

use std::process::Command;

use millrace_rig::{output, until_some};

use crate::{
    ITEMS, KAFKA, Pair, assert_says,
    consumers::{publishing, topic},
};

#[test]
fn an_empty_file_is_refused_and_a_dry_run_names_what_would_go() {
    let pair = Pair::live(ITEMS);
    let slot = || pair.source.sql("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()");
    let name = slot();
    for empty in ["", "# nothing\n", "[subscriptions]\n"] {
        pair.millrace.define(empty, &["--prune"]).expect(2, &["no definitions"]);
    }
    let only_a_destination = "destinations.void.url = 'null:'";
    pair.millrace
        .define(only_a_destination, &["--prune", "--dry-run"])
        .expect(0, &[&name, "stream mirror/target: the queues"]);
    assert_says(&call(&pair, "DELETE", "subscriptions/mirror?dry_run=true", "", ""), &[&name]);
    pair.converges();
    assert_eq!(slot(), name);
}

#[test]
fn resume_after_stays_within_the_sources_wal_and_ends_with_a_load() {
    let pair = Pair::live(ITEMS);
    pair.millrace.ok(&["pause", "mirror"]);
    let end = pair.source.sql("DELETE FROM item WHERE id = 1; SELECT pg_current_wal_lsn()");
    for beyond in ["FFFF/0".to_owned(), format!("{end},FFFF/0")] {
        pair.millrace.run(&["resume", "mirror", "--after", &beyond]).expect(2, &["beyond the source's WAL"]);
    }
    pair.millrace.ok(&["resume", "mirror", "--after", &end]);
    pair.millrace.wait();
    assert_eq!(pair.target.sql("SELECT count(*) FROM item"), "5");
    pair.millrace.run(&["status"]).expect(0, &[&end]);
    pair.millrace.ok(&["load", "mirror"]);
    pair.converges();
    assert!(pair.millrace.stream("mirror/target")["after"].is_null());
}

#[test]
fn remove_puts_back_the_foreign_keys_of_a_table_that_is_set_aside() {
    let parts = "CREATE TABLE part (id int PRIMARY KEY, item int CONSTRAINT copied REFERENCES item); INSERT INTO part VALUES (1, 1)";
    let pair = Pair::new(&format!("{ITEMS} {parts}")).with_plain_writer();
    pair.target
        .sql(&format!("SET ROLE r{}; CREATE TABLE note (item int CONSTRAINT own REFERENCES item)", pair.target.name));
    pair.millrace.ok(&["pause", "mirror", "--table", "item"]);
    pair.source.sql("INSERT INTO item VALUES (6, 'six'); INSERT INTO part VALUES (2, 6)");
    pair.millrace.try_wait(&[]).expect(1, &["public.item is set aside"]);
    pair.millrace.run(&["remove", "mirror"]).expect(0, &["is back as NOT VALID"]);
    let keys = "SELECT conname, convalidated, condeferrable FROM pg_constraint WHERE contype = 'f' AND connamespace = 2200 ORDER BY 1";
    assert_eq!(pair.target.sql(keys), "copied|f|f\nown|t|f");
}

#[test]
fn a_schema_change_gives_way_to_a_long_reader_and_names_it() {
    for change in ["ALTER TABLE item ADD note text", "TRUNCATE item"] {
        let pair = Pair::live(ITEMS);
        let mut reader = pair.target.session();
        let pid = reader.sql("BEGIN; SELECT pg_backend_pid() FROM item LIMIT 1");
        pair.source.sql(change);
        pair.target.until("SELECT count(*) > 0 FROM pg_locks WHERE relation = 'item'::regclass AND NOT granted");
        assert_eq!(pair.target.sql("SET lock_timeout = '20s'; SELECT count(*) FROM item"), "5");
        let waiting = until_some("it names the reader", || {
            pair.millrace.until_state("mirror/target", "retrying")["waiting_for"].as_str().map(String::from)
        });
        assert_says(&waiting, &["public.item", &format!("process {pid}")]);
        reader.sql("COMMIT");
        pair.converges();
    }
}

#[test]
fn a_message_that_is_too_large_stops_no_rows() {
    for (format, suffix) in [("transaction", ""), ("debezium", ".public.item")] {
        let pair = publishing(ITEMS, &format!("format = '{format}'"), "");
        pair.source.sql(
            "SELECT pg_logical_emit_message(false, 'loose', repeat('x', 1100000)); SELECT pg_logical_emit_message(false, repeat('y', 1100000), '');
             BEGIN; SELECT pg_logical_emit_message(true, 'bulky', repeat('x', 1100000)); INSERT INTO item VALUES (6, 'behind it'); COMMIT",
        );
        pair.millrace.wait();
        let last = KAFKA.records(&(topic(&pair.source) + suffix)).into_iter().filter_map(|record| record.value);
        assert_says(&String::from_utf8(last.flatten().collect()).unwrap(), &["behind it"]);
        pair.millrace.run(&["status"]).expect(0, &["\"bulky\"", "max_message_bytes"]);
    }
}

/// Returns the reply with its headers.
fn call(pair: &Pair, method: &str, route: &str, header: &str, body: &str) -> String {
    let url = format!("http://{}/v1/{route}", pair.millrace.address);
    output(Command::new("curl").args(["-sSi", "--noproxy", "*", "-X", method, "-H", header, "-d", body, &url]))
}

#[test]
fn a_conditional_write_replaces_nothing_that_its_caller_has_not_seen() {
    let pair = Pair::live(ITEMS);
    let put = |header: &str, body: &str| call(&pair, "PUT", "destinations/void", header, body);
    assert_says(&put("If-Match: *", r#"{"url":"null:"}"#), &["412"]);
    assert_says(&put("If-None-Match: *", r#"{"url":"null:"}"#), &["200 OK"]);
    assert_says(&put("If-None-Match: *", r#"{"url":"file:elsewhere"}"#), &["412", "exists already"]);
    let define = r#"{"destinations":{"new":{"url":"null:"},"target":{"url":"null:"}}}"#;
    assert_says(&call(&pair, "POST", "define", "If-None-Match: *", define), &["412", r#"\"target\" exists already"#]);

    let shown = call(&pair, "GET", "destinations/void", "", "");
    let seen = format!("If-Match: {}", shown.lines().find_map(|line| line.strip_prefix("etag: ")).unwrap().trim());
    assert_says(&put(&seen, r#"{"url":"null:","agents":2}"#), &["200 OK"]);
    assert_says(&put(&seen, r#"{"url":"null:","agents":3}"#), &["412"]);
    assert_says(&call(&pair, "DELETE", "destinations/void", &seen, ""), &["412"]);
    let export = pair.millrace.ok(&["export"]);
    assert!(export.contains("agents = 2") && !export.contains("destinations.new"), "{export}");
}
