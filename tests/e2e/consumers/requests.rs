//! What consumers and operators ask for.

use millrace_rig::{until, until_some};
use serde_json::{Value, json};

use super::*;
use crate::{ITEMS, assert_says};

/// The reply, and the messages between the request and it.
fn ask(pair: &Pair, request: impl ToString) -> (Value, Vec<Value>) {
    let before = messages(&pair.source).len();
    KAFKA.send(&format!("{}.requests", topic(&pair.source)), &[request.to_string()]);
    until_some("there is a reply", || {
        let new = messages(&pair.source).split_off(before);
        let at = new.iter().position(|message| message["type"] == "reply")?;
        Some((new[at].clone(), new[..at].to_vec()))
    })
}

fn ids(messages: &[Value]) -> Vec<i64> {
    changes(messages).iter().map(|change| change["key"]["id"].as_i64().unwrap_or(0)).collect()
}

#[test]
fn each_request_is_answered_under_its_id_and_a_malformed_one_harms_nothing() {
    let more = "rules.person.columns = ['id', 'name']\n[loads.high]\nstream = 'sales/events'\ntables = ['item']\nwhere = 'id > 3'";
    let pair = publishing(&format!("{ITEMS} CREATE TABLE person (id int PRIMARY KEY, name text, pin text)"), "", more);
    pair.source.sql(&"UPDATE item SET label = label || '!' WHERE id = 1;".repeat(3));
    pair.millrace.wait();
    let (status, _) = ask(&pair, json!({ "id": 1, "request": "status" }));
    assert_eq!([&status["id"], &status["state"], &status["sequence"]], [&json!(1), &json!("live"), &json!(3)]);
    for (mut request, loaded) in [
        (json!({ "tables": ["public.item"] }), &[0, 1, 2, 3, 4, 5][..]),
        (
            json!({ "tables": ["public.item"], "keys": [{ "id": 2 }, { "id": "4" }, { "id": 9_000_000_000_i64 }] }),
            &[2, 4],
        ),
        (json!({ "tables": ["item"], "where": "label like '%3' or id = 5" }), &[3, 5]),
        (json!({ "named": "high" }), &[4, 5]),
    ] {
        (request["id"], request["request"]) = (json!("r"), json!("load"));
        let (reply, between) = ask(&pair, &request);
        let mut ids = ids(&between);
        ids.sort();
        assert_eq!((&reply["ok"], &ids[..]), (&json!(true), loaded), "{request}");
    }
    let (_, between) = ask(&pair, json!({ "id": "again", "request": "resend", "sequence": 2 }));
    let mut original = messages(&pair.source).into_iter().find(|message| message["sequence"] == 2).unwrap();
    original["resend"] = json!(true);
    assert_eq!(between, [original]);

    let load = |rest: &str| format!(r#"{{"id":"bad","request":"load","tables":["item"],{rest}}}"#);
    for (request, said) in [
        ("not json".to_owned(), "not a request"),
        ("[".repeat(5000), "not a request"),
        (r#"{"id":"bad","request":"dance"}"#.into(), "dance"),
        (r#"{"id":"bad","request":"resend","sequence":4}"#.into(), "has not been published"),
        (r#"{"id":"bad","request":"status","stream":"other/events"}"#.into(), "only sales/events"),
        (r#"{"id":"bad","request":"load","tables":["pg_catalog.pg_authid"]}"#.into(), "carries no table"),
        (r#"{"id":"bad","request":"load","tables":["person"],"where":"pin = '1'"}"#.into(), "no column"),
        (r#"{"id":"bad","request":"load","named":"low"}"#.into(), "no load named"),
        (load(r#""where":"true; DROP TABLE item""#), "has ended before"),
        (load(r#""where":"1 / (id - id) = 1""#), "division by zero"),
        (load(r#""keys":[{"id":"1' OR '1"}]"#), "takes an integer"),
        (load(&format!(r#""where":"{}""#, "x".repeat(70_000))), "at most 65536 bytes"),
    ] {
        let (reply, between) = ask(&pair, &request);
        assert_says(reply["error"].as_str().unwrap(), &[said]);
        assert!(reply["id"] == "bad" || !request.contains("bad"));
        assert!(ids(&between).is_empty());
    }

    let before = messages(&pair.source).len();
    pair.millrace.ok(&["resend", STREAM, "--sequence", "3"]);
    for more in [
        &["--table", "item", "--key", "id=2", "--key", "3"][..],
        &["--named", "high"],
        &["--table", "item", "--where", "id = 2"],
    ] {
        pair.millrace.ok(&[&["load", "sales"], more].concat());
    }
    pair.millrace.run(&["load", STREAM, "--table", "item", "--where", "nothing"]).expect(3, &["no column"]);
    pair.millrace.wait();
    assert_eq!(ids(&messages(&pair.source)[before..]), [1, 2, 3, 4, 5, 2]);
    assert_eq!(rebuild(&messages(&pair.source)).len(), 5);
}

#[test]
fn a_resend_finds_its_transaction_in_a_long_queue_until_the_window_has_passed() {
    let pair = publishing(ITEMS, "", "");
    for id in 6..60 {
        pair.source.sql(&format!("INSERT INTO item VALUES ({id}, '')"));
    }
    pair.millrace.wait();
    for sequence in [1, 23, 54] {
        assert_eq!(ids(&ask(&pair, json!({ "id": 1, "request": "resend", "sequence": sequence })).1), [sequence + 5]);
    }
    pair.millrace.define(&definitions(&pair.source, "resend_window = '1s'", ""), &[]).expect(0, &[]);
    until("it has left the queue", || {
        pair.millrace.run(&["resend", STREAM, "--sequence", "1"]).stderr.contains("resend_window")
    });
}
