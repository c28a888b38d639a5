//! Diff, repair and loads of some rows.

use serde_json::{Value, json};

use super::{Both, STREAMS};
use crate::Pair;

const STOCK: &str = r"
    CREATE TABLE item (id int PRIMARY KEY, code int UNIQUE, label char(9), price numeric(8,2), ratio real, ok boolean, at timestamptz, raw bytea);
    INSERT INTO item SELECT n, n, 'it''s', n / 8.0, n / 3.0, n % 2 = 0, '2026-01-01Z'::timestamptz + n * interval '1.5s', '\x005c'
    FROM generate_series(1, 3000) n;
    CREATE TABLE tick (n int, note text);
    INSERT INTO tick VALUES (1, NULL), (1, NULL), (1, NULL), (2, 'why?')";
const TAMPER: &str = "
    DELETE FROM item WHERE id = 5; UPDATE item SET label = 'changed' WHERE id = 6; INSERT INTO item (id) VALUES (9000);
    UPDATE item SET code = NULL WHERE id = 7; UPDATE item SET code = 7 WHERE id = 8; UPDATE item SET code = 8 WHERE id = 7;
    DELETE FROM tick WHERE n = 2; INSERT INTO tick VALUES (1, NULL)";

fn differences(pair: &Pair, stream: &str) -> Vec<Value> {
    let found: Value = serde_json::from_str(&pair.millrace.run(&["diff", stream, "--json"]).stdout).unwrap();
    let brief = |difference: &Value| json!([difference["table"], difference["op"], difference["key"]]);
    let mut found: Vec<_> = found["differences"].as_array().unwrap().iter().map(brief).collect();
    found.sort_by_key(Value::to_string);
    found
}

#[test]
fn diff_finds_exactly_what_was_tampered_with_and_repair_corrects_it() {
    let both = Both::live(STOCK);
    let Pair { millrace, source, .. } = &both.pair;
    // pgbench reads past the end of a script that ends in a variable.
    millrace.write("busy.sql", "\\set id random(100, 3000)\nUPDATE item SET price = price + 1 WHERE id = :id;\n");
    let mut pgbench = source.program("pgbench");
    pgbench.args(["-n", "-R100", "-T900", "-f", "busy.sql"]).current_dir(millrace.folder());
    let mut writes = millrace_rig::Process(pgbench.stdout(std::process::Stdio::null()).spawn().unwrap());
    millrace.run(&["diff", "s"]).expect(0, &[]);
    both.sql(TAMPER);
    let item = |op: &str, id: u32| json!(["public.item", op, { "id": id }]);
    let wanted = [
        item("delete", 9000),
        item("insert", 5),
        item("update", 6),
        item("update", 7),
        item("update", 8),
        json!(["public.tick", "delete", { "n": 1, "note": null }]),
        json!(["public.tick", "insert", { "n": 2, "note": "why?" }]),
    ];
    for stream in STREAMS {
        assert_eq!(differences(&both.pair, stream), wanted);
    }

    millrace.ok(&["load", "s", "--table", "item", "--key", "5"]);
    millrace.ok(&["load", "s", "--table", "item", "--where", "label = 'changed' or id > 5000"]);
    for stream in STREAMS {
        assert_eq!(differences(&both.pair, stream), wanted[3..]);
    }
    millrace.ok(&["repair", "s"]);
    assert_eq!(writes.0.try_wait().unwrap(), None, "the source is still written to");
    drop(writes);
    source.until("SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'pgbench' AND datname = current_database())");
    both.converges();

    both.sql("DELETE FROM item WHERE id = 5; UPDATE item SET ok = NULL WHERE id = 6; DELETE FROM tick WHERE n = 2; INSERT INTO tick VALUES (1, NULL)");
    let for_source = millrace.ok(&["repair", STREAMS[0], "--dry-run", "--source"]);
    let counts = "SELECT count(*), count(ok), (SELECT sum(n) FROM tick) FROM item";
    assert_eq!(source.sql(&for_source.replace("COMMIT;", &format!("{counts}; ROLLBACK"))), both.others[0].sql(counts));
    for (stream, other) in STREAMS.iter().zip(&both.others) {
        other.sql(&millrace.ok(&["repair", stream, "--dry-run"]));
    }
    both.converges();

    both.sql("ALTER TABLE item DROP COLUMN ratio");
    millrace
        .run(&["check"])
        .expect(1, &["s/mariadb: item lacks the column ratio", "s/sqlite: item lacks the column ratio"]);
    both.sql("DROP TABLE item");
    millrace.ok(&["load", "s", "--table", "item"]);
    both.converges();
}
