//! What consumers read.

use millrace_rig::{SERVICES, until};
use serde_json::{Value, json};

use super::*;
use crate::{ITEMS, assert_says, private_server};

const TO_FILES: &str = "[destinations.lines]\nurl = 'file:lines'\nmax_file_bytes = '20 kB'\nmax_message_bytes = 4000";

/// Ordinary, large and key-changing transactions on `item` and `page`.
pub(crate) fn random_writes(rng: &mut fastrand::Rng) -> String {
    let mut statement = |_| {
        let (id, other) = (rng.u16(..400), rng.u16(400..4000));
        match rng.u8(..7) {
            0 => format!(
                "INSERT INTO item SELECT n, 'new' FROM generate_series({id}, {id} + 60) n ON CONFLICT DO NOTHING;"
            ),
            1 => format!("DELETE FROM item WHERE id BETWEEN {id} AND {id} + 20;"),
            2 => format!(
                "UPDATE item SET id = {other} WHERE id = {id} AND NOT EXISTS (SELECT FROM item WHERE id = {other});"
            ),
            3 => format!(
                "BEGIN; UPDATE page SET hits = hits + 1; UPDATE item SET label = '{other}' WHERE id % 50 = {id} % 50; COMMIT;"
            ),
            _ => format!("UPDATE item SET label = '{other}' WHERE id = {id};"),
        }
    };
    (0..25).map(&mut statement).collect()
}

pub(crate) const PAGES: &str =
    "CREATE TABLE page (id int PRIMARY KEY, hits int, body text); ALTER TABLE page ALTER body SET STORAGE EXTERNAL;
                         INSERT INTO page SELECT n, 0, repeat(n::text, 2500) FROM generate_series(1, 3) n;";

#[test]
fn consumers_see_each_number_once_and_rebuild_the_tables_through_kills_and_reloads() {
    let mut pair = Pair::on(&private_server(), &format!("{ITEMS} {PAGES}"));
    let text =
        definitions(&pair.source, "max_message_bytes = 4000", TO_FILES).replace("['events']", "['events', 'lines']");
    pair.millrace.serve_apart(&pair.target, &text, &["--queue", &KAFKA.url()]);
    let (mut rng, mut hits) = (fastrand::Rng::with_seed(7), 0);
    for round in 0..16 {
        pair.source.sql(&random_writes(&mut rng));
        if round == 2 {
            pair.millrace.wait();
            hits = pair.source.sql("SELECT max(hits) FROM page").parse().unwrap();
        } else if round % 5 == 4 {
            pair.millrace.until_answering();
            pair.millrace.ok(&["load", "sales"]);
        }
        pair.millrace.restart(rng.choice(SERVICES).unwrap());
        pair.source.sql(&random_writes(&mut rng));
        let before = pair.millrace.stream(STREAM)["sequence"].clone();
        until("it has moved on", || {
            round % 2 == 0 || {
                pair.source.sql("UPDATE page SET hits = hits");
                pair.millrace.stream(STREAM)["sequence"] != before
            }
        });
    }
    pair.millrace.wait();
    let rows =
        pair.source.sql("SELECT to_json(item) FROM item ORDER BY id; SELECT to_json(page) FROM page ORDER BY id");
    let rows: Vec<Value> = rows.lines().map(|row| serde_json::from_str(row).unwrap()).collect();
    let lines = files(&pair.millrace, "lines");
    assert!(lines.len() > 3 && lines.concat().lines().all(|line| line.len() <= 4000));
    for messages in [messages(&pair.source), lines.concat().lines().map(|line| message(line.as_bytes())).collect()] {
        assert_eq!(rebuild(&messages).into_values().map(Value::Object).collect::<Vec<_>>(), rows);
        assert!(messages.iter().any(|message| message["type"] == "transaction" && message["part"] == 2));
        assert!(changes(&messages).iter().filter(|change| change["op"] == "truncate").count() > 2);
        // A reload must swallow no change.
        let mut seen: Vec<i64> = changes(&messages)
            .iter()
            .filter(|it| it["op"] == "update")
            .filter_map(|it| it["after"]["hits"].as_i64())
            .collect();
        seen.dedup();
        seen.retain(|count| *count > hits);
        assert_eq!(seen, (hits + 1..=rows.last().unwrap()["hits"].as_i64().unwrap()).collect::<Vec<_>>());
    }
    pair.millrace.ok(&["remove", "sales"]);
    assert_eq!(pair.millrace.folder().join("millrace-files/lines").read_dir().unwrap().count(), lines.len());
}

#[test]
fn values_messages_and_schema_changes_have_their_published_form() {
    let pair = publishing(
        TYPES,
        "heartbeat = '1h'",
        "[destinations.xml]\nurl = 'file:xml'\nformat = 'xml'\n[subscriptions.other]\nsource = 'shop'\ndestinations = ['xml']\nmessages = ['out*']",
    );
    pair.source.sql(CHANGES);
    pair.millrace.wait();
    let all = messages(&pair.source);
    let streamed = changes(all.iter().filter(|message| message["type"] == "transaction"));
    let find = |table: &str, op: &str| {
        *streamed.iter().find(|it| it["table"] == format!("public.{table}") && it["op"] == op).unwrap()
    };
    for (table, column, value) in [
        ("a_numbers", "l", json!(9007199254740993_i64)),
        ("a_numbers", "r", json!(1.1)),
        ("a_numbers", "n", json!("19.90")),
        ("b_strings", "y", json!("AP8Q")),
        ("b_strings", "j", json!({ "a": 1, "b": [2] })),
        ("c_times", "z", json!("2024-02-29T10:30:15.12Z")),
        ("e_arrays", "t", json!(["a", "b c", "", null, "NULL", "q\"x"])),
        ("e_arrays", "e", json!(["ok", "sad"])),
    ] {
        assert_eq!(find(table, "insert")["after"][column], value);
    }
    let toasted = json!({ "table": "public.j_toast", "op": "update", "key": { "id": 10 }, "before": null, "after": { "id": 10, "n": 2 }, "unchanged": ["big", "raw", "doc", "list", "days", "ids", "ns"] });
    assert_eq!(find("j_toast", "update"), &toasted);
    assert_eq!(
        (&find("i_full", "update")["key"], &find("i_full", "update")["before"]["n"]),
        (&json!({ "id": 10 }), &json!(1))
    );
    assert_eq!(
        find("g_keys", "schema")["columns"][3],
        json!({ "name": "later", "number": 4, "type": "integer", "nullable": false, "fill": "3" })
    );
    let at = streamed.iter().position(|change| change["op"] == "message").unwrap();
    assert_eq!(
        [
            &streamed[at - 1]["after"]["id"],
            &streamed[at]["content"],
            &streamed[at + 1]["op"],
            &streamed[at + 2]["content"]
        ],
        [&json!(99), &json!("hello"), &json!("delete"), &json!("AP8=")]
    );
    let mut states: Vec<&Value> =
        all.iter().filter(|message| message["type"] == "status").map(|status| &status["state"]).collect();
    states.dedup();
    assert!(states.ends_with(&[&json!("loading"), &json!("live")]), "{states:?}");

    let xml = files(&pair.millrace, "xml").concat();
    for line in xml.lines() {
        roxmltree::Document::parse(line).unwrap_or_else(|error| panic!("{error} in {line}"));
    }
    assert_says(
        &xml,
        &[
            "<transaction subscription=\"other\"",
            "<column name=\"x\">&#60;a&#62;b&#60;/a&#62;</column>",
            "<column name=\"t\" encoding=\"base64\">",
            "<content>hello</content>",
        ],
    );
    assert!(!xml.contains("audit"));
}

#[test]
fn a_row_that_cannot_fit_stops_the_stream_and_a_skipped_transaction_keeps_its_number() {
    let pair = publishing(ITEMS, "max_message_bytes = 2000", "");
    let large = |id: u8| {
        format!(
            "INSERT INTO item VALUES ({id} + 10, 'before'); BEGIN; INSERT INTO item SELECT n, '' FROM generate_series({id}00, {id}99) n; INSERT INTO item VALUES ({id}, repeat('x', 3000)); COMMIT"
        )
    };
    pair.source.sql(&large(6));
    pair.millrace.try_wait(&[]).expect(1, &["public.item with key (id=6)", "max_message_bytes is 2000"]);
    assert_eq!(rebuild(&messages(&pair.source)).len(), 6);
    pair.millrace.ok(&["skip", STREAM, "--sequence", "2"]);
    pair.source.sql(&large(7));
    pair.millrace.try_wait(&[]).expect(1, &["(id=7)"]);
    pair.millrace.define(&definitions(&pair.source, "max_message_bytes = '2 MB'", ""), &[]).expect(0, &[]);
    pair.millrace.wait();
    let all = messages(&pair.source);
    assert_eq!((rebuild(&all).len(), all.iter().filter(|message| message["skipped"] == true).count()), (108, 1));
}

#[test]
fn a_transaction_that_outlasts_kafkas_is_taken_up_in_its_middle() {
    let mut pair = publishing(ITEMS, "max_message_bytes = 50000\noptions.transaction.timeout.ms = 1500", "");
    pair.source.sql("INSERT INTO item SELECT n, 'many' FROM generate_series(6, 150000) n");
    let published = || KAFKA.records(&topic(&pair.source));
    let before = published().len();
    until("some of it is committed", || published().len() > before);
    pair.millrace.restart("all");
    pair.millrace.wait();
    let all: Vec<Value> =
        published().iter().map(|record| serde_json::from_slice(record.value.as_ref().unwrap()).unwrap()).collect();
    assert!(changes(&all).iter().filter_map(|change| change["key"]["id"].as_i64()).eq(1..=150_000));
}

#[test]
fn keys_that_do_not_fit_a_destination_are_refused_and_its_secrets_stay_hidden() {
    let pair = publishing(ITEMS, "options = { 'ssl.key.password' = 'hush' }", "load = 'none'");
    pair.source.sql("UPDATE item SET label = 'x' WHERE id = 2");
    pair.millrace.wait();
    assert_eq!(rebuild(&messages(&pair.source)).len(), 1);
    for (keys, said) in [
        ("url = 'file:../out'", "file:NAME"),
        ("url = 'file:/tmp/out'", "file:NAME"),
        ("url = 'kafka://127.0.0.1:1'", "name its topic"),
        ("url = 'kafka://127.0.0.1:1', topic = 'a b'", "a topic's name"),
        ("url = 'file:a', format = 'debezium'", "needs a kafka://"),
        ("url = 'null:', max_message_bytes = 5000", "only for topics and files"),
        ("url = 'kafka://127.0.0.1:1', topic = 'a', options = { 'plugin.library.paths' = 'x' }", "not allowed"),
    ] {
        pair.millrace.define(&format!("destinations.other = {{ {keys} }}"), &[]).expect(2, &[said]);
    }
    let export = pair.millrace.ok(&["export"]);
    assert!(!(export.clone() + &pair.millrace.log()).contains("hush"));
    pair.millrace.define(&export, &[]).expect(0, &["No definition changes"]);

    // The second is another name for a setting that Millrace makes itself.
    for (options, said) in [
        ("'transaction.timeout.ms' = 1000000", "transaction.max.timeout.ms"),
        ("'delivery.timeout.ms' = 1000000", "message.timeout.ms"),
    ] {
        let keys = format!("options = {{ {options} }}");
        pair.millrace.define(&definitions(&pair.source, &keys, "load = 'none'"), &[]).expect(0, &[]);
        until(said, || pair.millrace.stream(STREAM)["error"].as_str().is_some_and(|error| error.contains(said)));
    }
}
