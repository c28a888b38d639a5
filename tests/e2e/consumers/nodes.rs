//! A topic as a source.

use serde_json::{Value, json};

use super::{
    streams::{PAGES, random_writes},
    *,
};
use crate::{ITEMS, TARGETS, deployment, private_server};

/// A second installation, from `topic` into a new database.
fn downstream(topic: &str, setup: &str, more: &str) -> (Deployment, Database, String) {
    let (mut millrace, target) = (deployment(), TARGETS.database());
    target.sql(setup);
    let text = format!(
        "destinations.b.url = '{}'\nsubscriptions.on = {{ source = 'feed', destinations = ['b']{more} }}\n[sources.feed]\nurl = '{}'\ntopic = '{topic}'\n",
        target.url(),
        KAFKA.url()
    );
    millrace.serve(&target, &text, &[]);
    (millrace, target, text)
}

/// Types that are not built in arrive as text, so only the rows are compared.
fn rows(database: &Database) -> String {
    database.sql(r"SET TimeZone = UTC; SELECT format('SELECT %L, t FROM %I t ORDER BY t::text', tablename, tablename) FROM pg_tables WHERE schemaname = 'public' ORDER BY tablename \gexec")
}

#[test]
fn a_database_follows_another_through_a_topic_and_kills() {
    let mut first = Pair::on(
        &private_server(),
        &format!(
            "{TYPES} {ITEMS} {PAGES} CREATE TABLE twice (id int PRIMARY KEY, n int NOT NULL UNIQUE); INSERT INTO twice VALUES (1, 1), (2, 2);
             ALTER TABLE twice REPLICA IDENTITY USING INDEX twice_n_key; CREATE TABLE odd (j json, a int[], js jsonb[]); INSERT INTO odd VALUES (E' {{\\n}}', '[2:3]={{1,2}}', '{{\"null\",NULL}}')"
        ),
    );
    first.millrace.serve(&first.target, &definitions(&first.source, "max_message_bytes = 30000", ""), &[]);
    let (mut second, b, text) = downstream(&topic(&first.source), "", "");
    let converges = |first: &Pair, second: &Deployment, b: &Database| {
        first.millrace.wait();
        second.wait();
        assert_eq!(rows(b), rows(&first.source));
    };
    converges(&first, &second, &b);
    first.source.sql(CHANGES);
    let mut rng = fastrand::Rng::with_seed(2);
    for migration in [
        "UPDATE odd SET a = '{}'; ALTER TABLE page ADD extra int DEFAULT 7",
        "ALTER TABLE i_full RENAME n TO m; ALTER TABLE i_full RENAME TO renamed; UPDATE renamed SET m = 5",
        "CREATE TABLE fresh (id int PRIMARY KEY); INSERT INTO fresh VALUES (1); DROP TABLE k_unique",
        "ALTER TABLE fresh ALTER id TYPE text USING 'n' || id; ALTER TABLE page DROP extra",
        "CREATE TABLE copied AS TABLE item; ALTER TABLE g_keys DROP CONSTRAINT g_keys_pkey; INSERT INTO g_keys TABLE g_keys",
        "DELETE FROM odd; DELETE FROM twice WHERE id = 1; UPDATE twice SET id = 3",
    ] {
        first.source.sql(&(random_writes(&mut rng) + migration));
        if rng.bool() {
            first.millrace.restart("all")
        } else {
            second.restart("all")
        }
        first.source.sql(&random_writes(&mut rng));
        first.millrace.wait();
        second.restart("all");
    }
    converges(&first, &second, &b);

    b.sql("DELETE FROM item");
    first.source.sql("UPDATE item SET label = 'missed'");
    first.millrace.wait();
    second.try_wait(&[]).expect(1, &["[row_conflict"]);
    second.ok(&["load", "on", "--table", "item"]);
    converges(&first, &second, &b);

    let late = TARGETS.database();
    let added = format!(
        "{text}[destinations.late]\nurl = '{}'\n[subscriptions.late]\nsource = 'feed'\ndestinations = ['late']\ntables = ['item']\nrules.item.where = 'id < 100'",
        late.url()
    );
    second.define(&added, &[]).expect(0, &[]);
    converges(&first, &second, &b);
    assert_eq!(late.sql("TABLE item ORDER BY id"), b.sql("SELECT * FROM item WHERE id < 100 ORDER BY id"));
    second.ok(&["remove", "late"]);
    second.ok(&["remove", "on"]);
}

#[test]
fn any_program_can_write_the_format_and_its_repeats_gaps_and_mistakes_are_seen() {
    let transaction = |sequence: u64, changes: Value| {
        json!({ "type": "transaction", "sequence": sequence, "changes": changes }).to_string()
    };
    let insert = |sequence: u64| {
        transaction(
            sequence,
            json!([{ "table": "plain", "op": "insert", "after": { "id": sequence, "name": "it's" } }]),
        )
    };
    let typed = json!({ "id": 1, "raw": "AP8=", "tags": ["a", null], "doc": "text", "at": "2026-12-25T09:30:00Z", "total": "19.90", "ok": true });
    KAFKA.create("handmade");
    KAFKA.send("handmade", &[
        transaction(1, json!([{ "table": "public.typed", "op": "insert", "key": { "id": 1 }, "after": typed }])),
        insert(2),
        insert(2),
        json!({ "type": "transaction", "sequence": 3, "last": false, "changes": [{ "table": "plain", "op": "delete", "key": { "id": 2 } }] }).to_string(),
        transaction(3, json!([{ "table": "plain", "op": "update", "key": { "id": 2 }, "after": { "id": 3, "added": 1.5 } }])),
    ]);
    let setup = "CREATE TABLE typed (id int PRIMARY KEY, raw bytea, tags text[], doc jsonb, at timestamptz, total numeric, ok bool)";
    let (millrace, b, mut text) = downstream("handmade", setup, "");
    millrace.wait();
    assert_eq!(
        b.sql("SET TimeZone = UTC; TABLE typed; TABLE plain"),
        "1|\\x00ff|{a,NULL}|\"text\"|2026-12-25 09:30:00+00|19.90|t\n3|it's|1.5"
    );

    let mut skipped = Vec::new();
    for (malformed, said) in [
        ("{".to_owned(), "EOF"),
        (transaction(4, json!([{ "table": "pg_catalog.pg_authid", "op": "truncate" }])), "not a user table"),
        (transaction(4, json!([{ "table": "plain", "op": "delete" }])), "has no \"key\""),
        (
            transaction(
                4,
                json!([{ "table": "x", "op": "schema", "columns": [{ "name": "a", "type": "int); DROP TABLE plain; --" }] }]),
            ),
            "built-in type",
        ),
    ] {
        KAFKA.send("handmade", &[malformed]);
        skipped.push(5 + skipped.len());
        millrace.try_wait(&[]).expect(1, &[&format!("offset {}", skipped.last().unwrap()), said, "skip_offsets"]);
        text = format!("{}skip_offsets = {skipped:?}\n", text.split("skip_offsets").next().unwrap());
        millrace.define(&text, &[]).expect(0, &[]);
    }
    KAFKA.send("handmade", &[insert(4), insert(6)]);
    millrace.try_wait(&[]).expect(1, &["is lost", "gap", "was 4"]);
    b.until("SELECT array_agg(id ORDER BY id) = '{3,4}' FROM plain");

    KAFKA.create("handmade.requests");
    millrace.ok(&["load", "on"]);
    millrace_rig::until("it has asked for rows", || !KAFKA.records("handmade.requests").is_empty());
    let load = |table: &str| {
        json!({ "type": "load", "table": table, "changes": [{ "table": table, "op": "truncate" }, { "table": table, "op": "insert", "after": { "id": 5 } }] }).to_string()
    };
    KAFKA.send("handmade", &[load("plain"), load("typed"), insert(7)]);
    millrace.wait();
    assert_eq!(b.sql("SELECT id FROM plain ORDER BY id"), "5\n7");
}

#[test]
fn a_table_that_a_mistyped_mask_may_have_missed_is_held_until_the_rule_is_corrected() {
    let first =
        publishing(&format!("{ITEMS} CREATE TABLE plain (id int PRIMARY KEY); INSERT INTO plain VALUES (1)"), "", "");
    let (second, b, text) = downstream(&topic(&first.source), "", ", mask_key = 'key', rules.itme.mask = ['label']");
    second.try_wait(&[]).expect(0, &["public.item is held back"]);
    assert_eq!(rows(&b), "plain|(1)");
    second.define(&text.replace("itme", "item"), &[]).expect(0, &[]);
    second.wait();
    assert_eq!(b.sql("SELECT count(*), min(length(label)) FROM item"), "5|64");
}
