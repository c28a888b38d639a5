//! Values that would arrive as other values.

use millrace_rig::{Postgres, until};
use serde_json::json;

use super::*;
use crate::{
    KAFKA, TARGETS,
    consumers::{files, message, topic},
    deployment,
};

#[test]
fn money_keeps_its_amount_in_a_currency_without_a_fraction() {
    let server = Postgres::with_locale("ja_JP.UTF-8");
    let mut pair = Pair::on(&server, "");
    pair.source.sql(&format!("ALTER DATABASE {} SET lc_monetary = 'ja_JP.UTF-8'", pair.source.name));
    pair.source.sql(
        "CREATE TABLE price (id int PRIMARY KEY, yen money, list money[]); INSERT INTO price VALUES (1, 1234, '{5}')",
    );
    let (others, topic) = (pair.others(), topic(&pair.source));
    let definitions = format!(
        "sources.source.url = '{}'\nsubscriptions.s = {{ source = 'source', destinations = ['mariadb', 'sqlite', 'lines', 'topic', 'events'] }}\n\
         [destinations]\nmariadb.url = '{}'\nsqlite.url = '{}'\nlines.url = 'file:lines'\ntopic = {{ url = '{kafka}', topic = '{topic}' }}\n\
         events = {{ url = '{kafka}', topic = 'd{topic}', format = 'debezium', schemas = false, decimals = 'string' }}",
        pair.source.url(),
        others[0].url(),
        others[1].url(),
        kafka = KAFKA.url()
    );
    pair.millrace.serve(&pair.target, &definitions, &[]);
    pair.millrace.wait();
    pair.source.sql("ALTER TABLE price ADD fee money DEFAULT '30'; INSERT INTO price VALUES (2, -1234567, NULL, 7)");
    pair.millrace.wait();
    for (other, stream) in others.iter().zip(["s/mariadb", "s/sqlite"]) {
        assert_eq!(other.sql("SELECT yen, fee FROM price ORDER BY id"), "1234|30\n-1234567|7");
        assert_eq!(other.sql("SELECT list FROM price WHERE id = 1"), "{5}");
        pair.millrace.ok(&["diff", stream]);
    }
    let lines = files(&pair.millrace, "lines").concat();
    crate::assert_says(&lines, &[r#""yen":"1234","list":["5"]"#, r#""yen":"-1234567""#, r#""fill":"30""#]);
    let events = KAFKA.records(&format!("d{topic}.public.price"));
    assert_eq!(serde_json::from_slice::<Value>(events[0].value.as_ref().unwrap()).unwrap()["after"]["yen"], "1234");

    let (mut second, copy) = (deployment(), server.database());
    copy.sql(&format!("ALTER DATABASE {} SET lc_monetary = 'ja_JP.UTF-8'", copy.name));
    let definitions = format!(
        "sources.feed = {{ url = '{}', topic = '{topic}' }}\ndestinations.b.url = '{}'\nsubscriptions.on = {{ source = 'feed', destinations = ['b'] }}",
        KAFKA.url(),
        copy.url()
    );
    second.serve(&copy, &definitions, &[]);
    second.wait();
    assert_eq!(copy.sql("SELECT yen::numeric, fee::numeric FROM price ORDER BY id"), "1234|30\n-1234567|7");

    let in_dollars = TARGETS.database();
    pair.millrace.run(&["mirror", &pair.source.url(), &in_dollars.url(), "--dry-run"]).expect(1, &["lc_monetary"]);
}

#[test]
fn a_topics_values_are_checked_where_they_enter() {
    let (mut millrace, target) = (deployment(), TARGETS.database());
    let topic = topic(&target);
    let columns = [("id", "integer"), ("day", "date"), ("flag", "boolean"), ("doc", "jsonb")];
    let columns = columns.map(|(name, kind)| json!({ "name": name, "type": kind }));
    let transaction = |sequence: u64, changes: Value| {
        json!({ "type": "transaction", "sequence": sequence, "changes": changes }).to_string()
    };
    let insert =
        |after: Value, text: Value| json!({ "table": "t", "op": "insert", "after": after, "after_text": text });
    let schema = json!({ "table": "t", "op": "schema", "columns": columns, "primary_key": ["id"] });
    KAFKA.create(&topic);
    KAFKA.send(
        &topic,
        &[transaction(1, json!([schema, insert(json!({ "id": 0, "flag": true }), json!({ "flag": "true" }))]))],
    );
    let definitions = |skipped: &[usize]| {
        format!(
            "sources.feed = {{ url = '{}', topic = '{topic}', skip_offsets = {skipped:?} }}\ndestinations.b.url = '{}'\n\
             destinations.lines.url = 'file:lines'\nsubscriptions.on = {{ source = 'feed', destinations = ['b', 'lines'] }}",
            KAFKA.url(),
            target.url()
        )
    };
    millrace.serve(&target, &definitions(&[]), &[]);
    millrace.wait();

    let day = |id: u32| if id == 900 { "2024-02-31" } else { "2024-02-29" };
    let many: Vec<Value> = (1..=2000).map(|id| insert(json!({ "id": id, "day": day(id) }), json!({}))).collect();
    let mut skipped = Vec::new();
    for (changes, column) in [
        (json!(many), "day"),
        (json!([insert(json!({ "id": 1, "doc": 1 }), json!({ "doc": "{\"a\":" }))]), "doc"),
        (json!([insert(json!({ "id": 1 }), json!({ "id": "1,\"x\":2" }))]), "id"),
    ] {
        KAFKA.send(&topic, &[transaction(2, changes)]);
        skipped.push(skipped.len() + 1);
        millrace.try_wait(&[]).expect(1, &[&format!("the column {column} of public.t takes")]);
        millrace.define(&definitions(&skipped), &[]).expect(0, &[]);
    }
    millrace.wait();
    assert_eq!(target.sql("SELECT id, flag FROM t"), "0|t");
    let lines: Vec<Value> = files(&millrace, "lines").concat().lines().map(|line| message(line.as_bytes())).collect();
    crate::assert_says(&json!(lines).to_string(), &[r#""flag":true"#]);
}

#[test]
fn a_column_that_debeziums_format_leaves_out_is_a_finding() {
    let setup = "CREATE TYPE pair AS (a int, b int); CREATE TABLE t (id int PRIMARY KEY, both_of pair, b box)";
    let pair = crate::consumers::publishing(setup, "format = 'debezium'", "");
    until("it is reported", || codes(&pair).contains(&"column_left_out".into()));
    pair.millrace.run(&["check"]).expect(1, &["public.t lack both_of (pair),"]);
}

#[test]
fn a_sqlite_site_uploads_money_as_the_amount_that_it_shows() {
    let mut pair = Pair::on(&Postgres::with_locale("ja_JP.UTF-8"), "");
    pair.source.sql(&format!("ALTER DATABASE {} SET lc_monetary = 'ja_JP.UTF-8'", pair.source.name));
    pair.source.sql("CREATE TABLE price (id int PRIMARY KEY, yen money); INSERT INTO price VALUES (1, 1234)");
    pair.millrace.set("MILLRACE_SECRET_SITE", "the site's secret");
    pair.millrace.write("site.key", "the site's secret");
    let site = millrace_rig::Other::sqlite(pair.millrace.folder(), "site.db");
    let definitions = format!(
        "sources.source.url = '{}'\ndestinations.site = {{ url = 'mailbox:site', upload = ['price'], key = '${{secret:site}}' }}\n\
         subscriptions.s = {{ source = 'source', destinations = ['site'] }}",
        pair.source.url()
    );
    pair.millrace.serve(&pair.target, &definitions, &[]);
    let exchange = || {
        let sync = [
            "remote",
            "sync",
            "--mailbox",
            "millrace-files/site",
            "--database",
            "sqlite:millrace-files/site.db",
            "--key",
            "site.key",
        ];
        for _ in 0..2 {
            pair.millrace.wait();
            pair.millrace.ok(&sync);
        }
    };
    exchange();
    site.sql("UPDATE price SET yen = yen + 1");
    site.sql("INSERT INTO price VALUES (2, '500')");
    site.sql("INSERT INTO price VALUES (3, '0.5')");
    exchange();
    assert_eq!(pair.source.sql("SELECT id, yen::numeric FROM price ORDER BY id"), "1|1235\n2|500");
    assert_eq!(site.sql("SELECT * FROM price ORDER BY id"), "1|1235\n2|500");
}

#[test]
fn money_that_is_added_unannounced_has_its_amount_too() {
    let mut pair = Pair::on(&Postgres::with_locale("ja_JP.UTF-8"), "");
    let role = crate::privileges::plain_role(&pair.source);
    pair.source.sql(&format!(
        "ALTER ROLE ALL SET lc_monetary = 'ja_JP.UTF-8'; ALTER ROLE {role} REPLICATION; SET ROLE {role}; {}",
        crate::ITEMS
    ));
    let definitions = format!(
        "sources.source.url = '{}'\ndestinations.lines.url = 'file:lines'\nsubscriptions.s = {{ source = 'source', destinations = ['lines'] }}",
        pair.source.url_as(&role)
    );
    pair.millrace.serve(&pair.target, &definitions, &[]);
    pair.millrace.wait();
    pair.source.sql("ALTER TABLE item ADD yen money; UPDATE item SET yen = 1234 WHERE id = 1");
    pair.millrace.wait();
    let lines = files(&pair.millrace, "lines").concat();
    assert!(lines.contains(r#""yen":"1234""#) && !lines.contains('$'), "{lines}");
}
