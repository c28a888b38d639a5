//! Rows that are there, or missing, against expectation.

use serde_json::{Value, json};

use crate::{ITEMS, Pair, TARGETS, assert_says};

const STREAM: &str = "mirror/target";

fn summary(conflicts: &[Value], destination: &str) -> Vec<Value> {
    let listed = conflicts.iter().filter(|conflict| conflict["destination"] == destination);
    listed.map(|it| json!([it["op"], it["kind"], it["key"]["id"], it["resolution"]])).collect()
}

#[test]
fn a_missing_row_stops_its_own_stream_until_forced_or_skipped() {
    let other = TARGETS.database();
    let pair = Pair::live(ITEMS);
    let (millrace, source, target) = (&pair.millrace, &pair.source, &pair.target);
    pair.add_destinations(&[("other", &other.url(), "stop")]);
    millrace.wait();

    target.sql("DELETE FROM item WHERE id IN (2, 3)");
    millrace.ok(&["pause", STREAM]);
    source.sql(
        "INSERT INTO item VALUES (10, 'before');
         BEGIN; INSERT INTO item VALUES (11, 'beside'); UPDATE item SET label = 'new' WHERE id = 2; COMMIT;
         INSERT INTO item VALUES (12, 'between');
         BEGIN; INSERT INTO item VALUES (13, 'beside'); UPDATE item SET label = 'new' WHERE id = 3; COMMIT;
         INSERT INTO item VALUES (14, 'after')",
    );
    millrace.try_wait(&["mirror/other"]).expect(0, &[]);
    millrace.ok(&["resume", STREAM]);
    let remedies = ["millrace resume mirror/target --force", "millrace skip mirror/target --sequence 2"];
    millrace.try_wait(&[]).expect(1, &[&["public.item", "id=2"], &remedies[..]].concat());
    millrace.run(&["status"]).expect(1, &["stopped"]);
    let added = "SELECT string_agg(id::text, ' ' ORDER BY id) FROM item WHERE id > 5";
    assert_eq!(target.sql(added), "10");
    assert_eq!(
        (&millrace.stream(STREAM)["sequence"], &millrace.stream("mirror/other")["state"]),
        (&json!(1), &json!("live"))
    );
    other.assert_equals(source);

    millrace.ok(&["resume", STREAM, "--force"]);
    millrace.try_wait(&[]).expect(1, &["id=3", "--sequence 4"]);
    assert_eq!(
        (target.sql(added), target.sql("SELECT label FROM item WHERE id = 2")),
        ("10 11 12".into(), "new".into())
    );

    millrace.run(&["skip", STREAM, "--sequence", "3"]).expect(3, &["already been delivered", "4 is the one"]);
    millrace.ok(&["skip", STREAM, "--sequence", "4"]);
    millrace.wait();
    assert_eq!(target.sql(added), "10 11 12 14");
    let expected = [json!(["update", "row_missing", 2, "forced"]), json!(["update", "row_missing", 3, "skipped"])];
    assert_eq!(summary(&millrace.conflicts(), "target"), expected);
    millrace.run(&["resume", STREAM, "--force"]).expect(3, &["no transaction is blocking"]);
}

#[test]
fn force_and_ignore_settle_every_kind_and_record_it() {
    let (forced, ignored) = (TARGETS.database(), TARGETS.database());
    let pair = Pair::live(&format!("{ITEMS} CREATE UNIQUE INDEX ON item (label)"));
    pair.add_destinations(&[("forced", &forced.url(), "force"), ("ignored", &ignored.url(), "ignore")]);
    pair.millrace.wait();
    for target in [&forced, &ignored] {
        target.sql("DELETE FROM item WHERE id IN (1, 2); INSERT INTO item VALUES (6, 'own'), (7, 'moved onto'), (99, 'taken'), (9, 'brief')");
    }
    pair.source.sql(
        "BEGIN; UPDATE item SET label = 'updated' WHERE id = 1; DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (6, 'inserted');
         UPDATE item SET id = 7 WHERE id = 3; INSERT INTO item VALUES (8, 'taken'); UPDATE item SET label = 'calm' WHERE id = 4;
         INSERT INTO item VALUES (9, 'came and went'); DELETE FROM item WHERE id = 9; COMMIT",
    );
    pair.converges();
    forced.assert_equals(&pair.source);
    assert_eq!(ignored.sql("TABLE item ORDER BY id"), "3|item 3\n4|calm\n5|item 5\n6|own\n7|moved onto\n99|taken");
    let conflicts = pair.millrace.conflicts();
    let (missing, exists) = ("row_missing", "row_exists");
    let met = [
        ("update", missing, 1),
        ("delete", missing, 2),
        ("insert", exists, 6),
        ("update", exists, 3),
        ("insert", exists, 8),
        ("insert", exists, 9),
    ];
    for resolution in ["forced", "ignored"] {
        assert_eq!(summary(&conflicts, resolution), met.map(|(op, kind, id)| json!([op, kind, id, resolution])));
    }
}

#[test]
fn a_row_that_came_and_went_still_expects_its_key_to_be_free() {
    let pair = Pair::live(ITEMS);
    pair.target.sql("INSERT INTO item VALUES (9, 'own')");
    pair.source.sql("BEGIN; INSERT INTO item VALUES (9, 'brief'); DELETE FROM item WHERE id = 9; COMMIT");
    pair.millrace.try_wait(&[]).expect(1, &["insert in public.item", "id=9", "already exists"]);
    pair.target.sql("DELETE FROM item WHERE id = 9");
    pair.millrace.ok(&["resume", "mirror"]);
    pair.converges();
    assert_eq!(pair.millrace.conflicts()[0]["resolution"], "mended");
}

#[test]
fn a_row_whose_large_value_was_not_logged_is_repaired_by_a_load() {
    let pair = Pair::live(
        "CREATE TABLE page (id int PRIMARY KEY, hits int, body text); ALTER TABLE page ALTER body SET STORAGE EXTERNAL;
         INSERT INTO page VALUES (1, 0, repeat('long', 2000))",
    );
    pair.target.sql("DELETE FROM page");
    pair.source.sql("UPDATE page SET hits = 1");
    pair.millrace.try_wait(&[]).expect(1, &["cannot be forced", "millrace load mirror/target --table public.page"]);
    pair.millrace.ok(&["resume", STREAM, "--force"]);
    pair.millrace.try_wait(&[]).expect(1, &["cannot be forced"]);
    pair.millrace.ok(&["load", STREAM, "--table", "public.page"]);
    pair.converges();
}

#[test]
fn a_conflict_late_in_a_large_transaction_leaves_nothing_of_it() {
    let pair = Pair::live(&format!("{ITEMS} CREATE TABLE bulk (id int PRIMARY KEY, filler text)"));
    pair.target.sql("DELETE FROM item WHERE id = 1");
    pair.source.sql(
        "BEGIN; INSERT INTO bulk SELECT n, repeat(md5(n::text), 20) FROM generate_series(1, 20000) n;
         UPDATE item SET label = 'late' WHERE id = 1; COMMIT",
    );
    pair.millrace.try_wait(&[]).expect(1, &["id=1"]);
    assert_eq!(pair.target.sql("SELECT count(*) FROM bulk"), "0");
    pair.millrace.ok(&["resume", STREAM, "--force"]);
    pair.converges();
    assert_eq!(summary(&pair.millrace.conflicts(), "target"), [json!(["update", "row_missing", 1, "forced"])]);
}

#[test]
fn a_row_that_the_target_rejects_is_named_with_its_transaction() {
    let pair = Pair::live(ITEMS);
    pair.target.sql("ALTER TABLE item ADD CONSTRAINT short CHECK (length(label) < 10)");
    pair.source.sql("INSERT INTO item VALUES (6, 'fits'); INSERT INTO item VALUES (7, 'far too long to fit')");
    let stream = pair.millrace.until_state(STREAM, "stopped");
    assert_says(stream["error"].as_str().unwrap(), &["transaction 2", "public.item", "id=7", "\"short\""]);
    assert_eq!((&stream["sequence"], &stream["blocked_sequence"]), (&json!(1), &json!(2)));
}

#[test]
fn a_store_whose_encoding_lacks_a_key_still_shows_the_stop() {
    TARGETS.existing("postgres").sql("CREATE DATABASE western ENCODING 'LATIN1' TEMPLATE template0");
    let pair =
        Pair { target: TARGETS.existing("western"), ..Pair::new("CREATE TABLE größe (k text PRIMARY KEY)") }.start(&[]);
    pair.millrace.wait();
    pair.source.sql("INSERT INTO größe VALUES ('100%41 é'); INSERT INTO größe VALUES ('日本%41')");
    pair.millrace.try_wait(&[]).expect(1, &["größe", "日本%41", "--sequence 2"]);
    assert_eq!(pair.target.sql("TABLE größe"), "100%41 é");
}
