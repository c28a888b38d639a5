//! `millrace log`, and `status --watch`.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use millrace_rig::{Deployment, Process};
use serde_json::{Value, json};

use crate::{ITEMS, KAFKA, Pair, TARGETS, assert_says};

fn log(millrace: &Deployment, arguments: &[&str]) -> Vec<Value> {
    millrace.list("transactions", &[&["log"], arguments].concat())
}

/// The process, and the JSON on each line that it prints.
fn lines(millrace: &Deployment, arguments: &[&str]) -> (Process, impl Iterator<Item = Value> + use<>) {
    let mut child = millrace.command(arguments).arg("--json").stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    (Process(child), lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()))
}

#[test]
fn each_change_names_its_streams_and_the_sql_does_what_the_source_did() {
    let tables = format!(
        r#"{ITEMS} CREATE TABLE "odd ""'; --" (U&"a\000Ab" text, data bytea, yes bool, doc json, n int GENERATED ALWAYS AS IDENTITY)"#
    );
    let mut pair = Pair::new(&tables);
    let even = "destinations.a.url = 'null:'\ndestinations.b = { url = 'null:', paused = true }
                subscriptions.even = { source = 'source', destinations = ['a', 'b'], tables = ['item'], rules.item = { where = 'id % 2 = 0', target = 'renamed' } }";
    pair.millrace.serve(&pair.target, &(pair.definitions() + even), &["--token", "admin", "--read-token", "reader"]);
    pair.millrace.set("MILLRACE_TOKEN", "admin");
    let millrace = &pair.millrace;
    for stream in ["mirror", "even/a"] {
        millrace.try_wait(&[stream]).expect(0, &[]);
    }
    pair.source.sql(
        r#"COPY item FROM STDIN;
6	x
7	x
8	x
\.
        BEGIN; INSERT INTO "odd ""'; --" VALUES (E'it''s\n\033[2J\\', '\x00ff', true, '{}'), (NULL, NULL, NULL, '[ ]');
        UPDATE "odd ""'; --" SET yes = false;
        UPDATE item SET id = 11, label = NULL WHERE id = 1; COMMIT;
        DELETE FROM "odd ""'; --" WHERE n = 2"#,
    );
    for stream in ["mirror", "even/a"] {
        millrace.try_wait(&[stream]).expect(0, &[]);
    }

    let (all, narrowed) = (log(millrace, &["source"]), log(millrace, &["source", "--table", "item"]));
    assert_eq!(all[0]["changes"], narrowed[0]["changes"]);
    let to: Vec<&Value> = all[0]["changes"].as_array().unwrap().iter().map(|change| &change["to"]).collect();
    let everyone = json!(["even/a", "even/b", "mirror/target"]);
    assert_eq!((all.len(), to), (3, vec![&everyone, &json!(["mirror/target"]), &everyone]));
    assert_says(
        &millrace.ok(&["log", "source"]),
        &["to even/a as 1, delivered", "to even/b as 1, waiting", "update public.item (id=1"],
    );
    assert_eq!(log(millrace, &["even"]).iter().map(|entry| &entry["queue"]).collect::<Vec<_>>(), ["even/a", "even/b"]);

    let (sql, replayed) = (millrace.ok(&["log", "mirror/target", "--sql"]), TARGETS.database());
    assert!(!sql.contains('\x1b'));
    replayed.sql(&format!("{tables};\n{sql}"));
    replayed.assert_equals(&pair.source);

    let second = |key: &str| all[1][key].as_str().unwrap();
    for (arguments, count) in [
        (&["--table", "item"][..], 2),
        (&["--table", "absent", "--table", "odd*"], 2),
        (&["--from", second("position")], 2),
        (&["--from", second("committed_at"), "--to", second("position")], 1),
        (&["--from", "1h", "--limit", "1"], 1),
        (&["--from", "end"], 0),
    ] {
        assert_eq!(log(millrace, &[&["source"], arguments].concat()).len(), count, "{arguments:?}");
    }
    millrace.run(&["log", "source", "--from", "soon"]).expect(2, &["such as 5m"]);
    millrace.run(&["log", "absent"]).expect(2, &["no source", "mirror/target"]);
    millrace.run(&["log", "source", "--token", "reader"]).expect(3, &["may not see rows"]);
}

#[test]
fn a_long_queue_is_searched_paged_and_followed() {
    let pair = Pair::new(ITEMS).start(&["--queue", &KAFKA.url()]);
    let millrace = &pair.millrace;
    millrace.wait();
    pair.source.sql(
        "DO $$ BEGIN FOR n IN 1..1200 LOOP UPDATE item SET label = n WHERE id = 1; COMMIT; PERFORM pg_sleep(0.001); END LOOP; END $$;
         INSERT INTO item SELECT n, repeat('x', 50) FROM generate_series(10, 25009) n",
    );
    millrace.wait();
    let numbers = |arguments: &[&str]| -> Vec<u64> {
        log(millrace, &[&["mirror"], arguments].concat())
            .iter()
            .map(|entry| entry["sequence"].as_u64().unwrap())
            .collect()
    };
    assert_eq!(numbers(&["--to", "1200"]), (1..=1200).collect::<Vec<_>>());
    assert_eq!(numbers(&["--from", "777", "--to", "778"]), [777, 778]);
    let large = millrace.ok(&["log", "mirror", "--from", "1201", "--sql"]);
    assert!(large.trim_end().ends_with("-- and 5000 more changes\nROLLBACK;"));

    let (_following, mut passing) = lines(millrace, &["log", "mirror", "--follow", "--from", "1202"]);
    let (_watching, mut watched) = lines(millrace, &["status", "--watch", "0.1"]);
    for sequence in [1202, 1203] {
        pair.source.sql(&format!("DELETE FROM item WHERE id = {sequence}"));
        assert_eq!(passing.next().unwrap()["changes"][0]["key"], json!({ "id": sequence }));
        assert!(watched.any(|status| status["streams"][0]["sequence"] == sequence));
    }
}
