//! Histories, procedures and append-only tables, in every kind of database.

use std::collections::BTreeMap;

use crate::{
    Pair,
    others::{Both, stops_with},
};

const STREAMS: [&str; 3] = ["s/postgres", "s/mariadb", "s/sqlite"];

/// PostgreSQL, MariaDB and SQLite, or the first `count` of them.
struct All {
    both: Both,
    count: usize,
}

impl All {
    fn definitions(&self, rules: &str) -> String {
        let names: Vec<_> = STREAMS[..self.count].iter().map(|stream| &stream[2..]).collect();
        let postgres =
            format!("{rules}\n[destinations.postgres]\nurl = '{}'\non_conflict = 'force'", self.both.pair.target.url());
        self.both.definitions("", &postgres).replace("['mariadb', 'sqlite']", &format!("{names:?}"))
    }

    fn start(both: Both, count: usize, rules: &str) -> Self {
        let mut all = Self { both, count };
        let definitions = all.definitions(rules);
        all.both.pair.millrace.serve(&all.both.pair.target, &definitions, &[]);
        all
    }

    #[track_caller]
    fn sql(&self, script: &str) -> Vec<String> {
        let others = self.both.others[..self.count - 1].iter().map(|other| other.sql(script).replace("NULL", ""));
        [self.both.pair.target.sql(script)].into_iter().chain(others).collect()
    }

    #[track_caller]
    fn expect(&self, query: &str, rows: &str) {
        assert_eq!(self.sql(query), vec![rows; self.count]);
    }

    #[track_caller]
    fn stop_with(&self, phrases: &[&str]) -> Vec<String> {
        STREAMS[..self.count].iter().map(|stream| stops_with(&self.both.pair, stream, phrases)).collect()
    }
}

/// Each line is an operation and a row's values. The first value is the key, if there is one.
fn replay(history: &str, has_key: bool) -> String {
    let mut rows: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (op, row) in history.lines().map(|line| line.split_once('|').unwrap()) {
        let key = if has_key { row.split('|').next().unwrap() } else { row };
        match op {
            "truncate" => rows.clear(),
            "load" | "insert" => rows.entry(key).or_default().push(row),
            "update" => *rows.get_mut(key).unwrap().last_mut().unwrap() = row,
            "delete" => assert_eq!(rows.get_mut(key).unwrap().pop(), Some(row)),
            _ => panic!("{op}"),
        }
    }
    sorted(&rows.into_values().flatten().collect::<Vec<_>>().join("\n"))
}

fn sorted(rows: &str) -> String {
    let mut rows: Vec<_> = rows.lines().collect();
    rows.sort_unstable();
    rows.join("\n")
}

fn random_writes(rng: &mut fastrand::Rng, table: &str) -> String {
    let statement = |_| {
        let (id, other, n) = (rng.u8(..12), rng.u8(..12), rng.u8(..4));
        let is_free = format!("NOT EXISTS (SELECT FROM {table} WHERE id = {other})");
        match rng.u8(..60) {
            0 => format!("TRUNCATE {table};"),
            1..20 => format!(
                "INSERT INTO {table} SELECT {other}, {n}, repeat('large', 700) WHERE {is_free} OR '{table}' = 'loose';"
            ),
            20..40 => format!("UPDATE {table} SET n = {n} WHERE id = {id};"),
            40..50 => format!("UPDATE {table} SET id = {other} WHERE id = {id} AND {is_free};"),
            50..56 => format!("DELETE FROM {table} WHERE id = {id};"),
            _ => "COMMIT; BEGIN;".into(),
        }
    };
    format!("BEGIN; {} COMMIT;", (0..60).map(statement).collect::<String>())
}

#[test]
fn replaying_a_history_gives_the_source_through_kills_reloads_and_migrations() {
    let tables = ["keyed", "loose", "last"];
    let create = |table: &str| {
        format!(
            "CREATE TABLE {table} (id int {}, n counted, large text NOT NULL); ALTER TABLE {table} ALTER large SET STORAGE EXTERNAL;
             INSERT INTO {table} SELECT n, 0, 'first' FROM generate_series(1, 6) n;",
            if table == "loose" { "" } else { "PRIMARY KEY" }
        )
    };
    let both = Both::new(&format!("CREATE DOMAIN counted AS int NOT NULL; {}", tables.map(create).concat()));
    let mut all = All::start(both, 3, "rules = { '*'.mode = 'history', last.condensed = true }");
    all.both.pair.millrace.wait();
    let mut rng = fastrand::Rng::with_seed(3);
    for round in 0..6 {
        let Pair { millrace, source, .. } = &mut all.both.pair;
        source.sql(&tables.map(|table| random_writes(&mut rng, table)).concat());
        match round {
            1 => _ = millrace.ok(&["load", "s", "--table", "keyed", "--table", "loose"]),
            2 => _ = source.sql("ALTER TABLE keyed ADD gone int DEFAULT 5; ALTER TABLE keyed DROP gone"),
            3 => _ = source.sql("ALTER TABLE keyed ALTER id TYPE bigint"),
            _ => millrace.restart("all"),
        }
        millrace.until_answering();
    }
    let Pair { millrace, source, .. } = &all.both.pair;
    millrace.wait();
    let rows = |table: &str| sorted(&source.sql(&format!("SELECT id, n, length(large) FROM {table}")));
    for (table, has_key) in [("keyed", true), ("loose", false)] {
        let query =
            format!("SELECT millrace_op, id, n, length(large) FROM {table} ORDER BY millrace_sequence, millrace_order");
        for history in all.sql(&query) {
            assert_eq!(replay(&history, has_key), rows(table));
            assert!(history.starts_with("load|1|0|5\n") && history.contains("truncate") && history.contains("delete"));
        }
    }
    for last in all.sql("SELECT id, n, length(large) FROM last WHERE millrace_op <> 'delete'") {
        assert_eq!(sorted(&last), rows("last"));
    }
    all.expect("SELECT count(*) - count(DISTINCT id), count(*) FROM last", "0|12");
    all.expect(
        "SELECT count(*) FROM keyed WHERE (millrace_committed_at IS NULL) <> (millrace_op = 'load') AND id IS NOT NULL",
        "0",
    );
    all.expect("SELECT max(gone) FROM keyed", "5");
    assert_eq!(millrace.conflicts().len(), 0);
    millrace.run(&["diff", "s"]).expect(3, &["mode = \"history\""]);
}

#[test]
fn a_history_has_before_values_and_the_order_of_a_transaction_across_tables() {
    let all = All::start(
        Both::new(crate::ITEMS),
        3,
        "rules.'*' = { mode = 'history', before_images = true, target = 'log.*' }",
    );
    let Pair { millrace, source, target } = &all.both.pair;
    millrace.wait();
    source.sql(
        "BEGIN; CREATE TABLE fresh (n int); UPDATE item SET id = 9, label = 'nine' WHERE id = 1; INSERT INTO fresh VALUES (1);
         DELETE FROM item WHERE id = 2; COMMIT",
    );
    millrace.wait();
    target.sql("CREATE VIEW log_item AS TABLE log.item; CREATE VIEW log_fresh AS TABLE log.fresh");
    all.expect(
        "SELECT millrace_op, id, label, before_id, before_label, CASE WHEN millrace_order < (SELECT millrace_order FROM log_fresh) THEN 1 ELSE 2 END
         FROM log_item WHERE millrace_sequence = (SELECT millrace_sequence FROM log_fresh) ORDER BY millrace_order",
        "update|9|nine|1|item 1|1\ndelete|2|item 2|2|item 2|2",
    );
}

#[test]
fn a_history_loses_nothing_to_a_rewrite_a_narrower_type_or_an_absence() {
    let both = Both::new(
        "CREATE TABLE price (id int PRIMARY KEY, net numeric(9,4)); INSERT INTO price VALUES (1, 1.2345); CREATE TABLE other (n int)",
    );
    let rule = "rules.price.mode = 'history'";
    let all = All::start(both, 3, rule);
    let Pair { millrace, source, .. } = &all.both.pair;
    millrace.wait();
    millrace.ok(&["pause", "s"]);
    source.sql("ALTER TABLE price ALTER net TYPE numeric(9,1); INSERT INTO price VALUES (2, 2.5), (3, 3.5); DELETE FROM price WHERE id = 2");
    millrace.ok(&["resume", "s"]);
    millrace.wait();
    let query = "SELECT millrace_op, id, net FROM price ORDER BY millrace_sequence, millrace_order";
    let so_far = "load|1|\ninsert|2|2.5\ninsert|3|3.5\ndelete|2|2.5\ntruncate||\nload|1|1.2\nload|3|3.5";
    all.expect(query, so_far);
    let kept =
        all.both.others[1].columns("price").split(',').find(|name| name.starts_with("net_kept")).unwrap().to_owned();
    all.expect(&format!("SELECT max({kept}) FROM price"), "1.2345");

    for tables in ["tables = ['other']", ""] {
        millrace.define(&all.definitions(&format!("{tables}\n{rule}")), &[]).expect(0, &[]);
        millrace.try_wait(&[]);
    }
    millrace.ok(&["load", "s", "--table", "price"]);
    millrace.wait();
    assert!(all.sql(query).iter().all(|rows| rows.starts_with(so_far)
        && rows.ends_with("truncate||\nload|1|1.2\nload|3|3.5")
        && rows != so_far));
}

#[test]
fn a_procedure_is_called_for_each_change_inside_the_transaction() {
    let both = Both::new(&format!("{} CREATE TABLE plain (n int)", crate::ITEMS));
    let all = All::start(both, 2, "rules.item = { mode = 'procedure', procedure = 'took' }");
    let (Pair { millrace, source, target }, mariadb) = (&all.both.pair, &all.both.others[0]);
    all.stop_with(&["procedure", "took does not exist", "label"]);
    all.sql("CREATE TABLE calls (n serial, op text, id int CHECK (id <> 13), label text, plain int)");
    let body = "INSERT INTO calls (op, id, label, plain) SELECT a, b, c, count(*) FROM plain";
    let create = |arguments: &str| {
        all.sql("DROP PROCEDURE IF EXISTS took");
        target.sql(&format!("CREATE PROCEDURE took({arguments}) LANGUAGE plpgsql AS 'BEGIN {body}; END'"));
        mariadb.sql(&format!("CREATE PROCEDURE took({arguments}) {body}"));
    };
    create("a text, b date, c text");
    millrace.run(&["check"]).expect(
        1,
        &["s/postgres: the procedure public.took takes id as date", "s/mariadb: the procedure took takes id as date"],
    );
    target.sql("DROP PROCEDURE took; CREATE DOMAIN short AS varchar(3); CREATE PROCEDURE took(a text, b int, c short) LANGUAGE sql AS ''");
    millrace.run(&["check"]).expect(1, &["takes label as public.short"]);
    create("a text, b bigint, c text");
    millrace.ok(&["resume", "s"]);
    millrace.wait();
    millrace.run(&["check"]).expect(0, &[]);
    source.sql(
        "BEGIN; UPDATE item SET label = 'one' WHERE id = 1; INSERT INTO plain VALUES (1); UPDATE item SET id = 7 WHERE id = 2;
         TRUNCATE item; COMMIT",
    );
    millrace.wait();
    all.expect("SELECT count(*) FROM calls WHERE op = 'load'", "5");
    let calls = "SELECT op, id, label, plain FROM calls WHERE op <> 'load' ORDER BY n";
    let so_far = "update|1|one|0\ndelete|2|item 2|1\ninsert|7|item 2|1\ntruncate|||1";
    all.expect(calls, so_far);
    assert!(target.try_sql("TABLE item").is_err() && mariadb.try_sql("SELECT * FROM item").is_err());

    source.sql("INSERT INTO item VALUES (1, 'a'); ALTER TABLE item ALTER label TYPE varchar(5) USING label || 'b'");
    millrace.wait();
    all.expect("SELECT op, label FROM calls WHERE n > 9 ORDER BY n", "insert|a\ntruncate|\nload|ab");
    all.sql("DELETE FROM calls WHERE n > 9");

    source.sql("BEGIN; INSERT INTO plain VALUES (2); INSERT INTO item VALUES (12), (13); COMMIT");
    all.stop_with(&["refused to call", "took"]);
    // Nor can it commit a part of the transaction.
    mariadb.sql("DROP PROCEDURE took; CREATE PROCEDURE took(a text, b int, c text) COMMIT");
    millrace.ok(&["resume", STREAMS[1]]);
    stops_with(&all.both.pair, STREAMS[1], &["refused to call took"]);
    all.expect(calls, so_far);
    all.expect("SELECT count(*) FROM plain", "1");
}

#[test]
fn a_row_slipped_into_an_append_only_table_stops_the_stream() {
    let both = Both::new(
        "CREATE TABLE strict (at bigint PRIMARY KEY, note text); CREATE TABLE cheap (LIKE strict INCLUDING ALL); CREATE TABLE loose (at int);
         CREATE TABLE tape (id serial PRIMARY KEY, at int, size int, note text);
         INSERT INTO strict VALUES (1); INSERT INTO cheap VALUES (1); INSERT INTO tape (at, size) VALUES (0, 60)",
    );
    let rules = "[subscriptions.s.rules]\n'*' = { mode = 'append', position_column = 'at' }\nstrict.append_check = 'every'\n\
                 tape = { length_column = 'size', block_size = 100 }";
    let all = All::start(both, 3, rules);
    let Pair { millrace, source, .. } = &all.both.pair;
    let reload = |table: &str| {
        millrace.ok(&["load", "s", "--table", table]);
        millrace.wait();
    };
    millrace.wait();
    source.sql(
        "INSERT INTO strict VALUES (2), (3); INSERT INTO cheap VALUES (2), (3); INSERT INTO loose VALUES (7);
         INSERT INTO tape (at, size) VALUES (60, 30), (100, 5); UPDATE tape SET note = 'harmless'",
    );
    millrace.wait();

    all.sql("INSERT INTO strict VALUES (9, 'by hand')");
    source.sql("INSERT INTO strict VALUES (4)");
    all.stop_with(&["public.strict is append-only", "at = 4", "would give it 10", "--table public.strict"]);
    all.expect("SELECT count(*) FROM strict WHERE at = 4", "0");
    all.sql("DELETE FROM strict WHERE at = 9");
    millrace.ok(&["resume", "s"]);
    millrace.wait();

    // Further on, at the very position, and there without a key to refuse it.
    for (table, by_hand, next) in [("cheap", 50, 5), ("cheap", 7, 7), ("loose", 9, 9)] {
        source.sql(&format!("INSERT INTO {table} VALUES ({next} - 1)"));
        millrace.wait();
        all.sql(&format!("INSERT INTO {table} (at) VALUES ({by_hand})"));
        source.sql(&format!("INSERT INTO {table} VALUES ({next})"));
        all.stop_with(&["that the stream did not write", "reload it with `millrace load"]);
        reload(table);
    }
    // The destination agrees with a position that memory does not.
    source.sql("INSERT INTO cheap VALUES (8)");
    millrace.wait();
    all.sql("INSERT INTO cheap VALUES (9, 'by hand')");
    source.sql("INSERT INTO cheap VALUES (10)");
    millrace.wait();

    for (change, said) in [
        ("INSERT INTO tape (at, size) VALUES (300, 1)", "would give it 105 or 200"),
        ("UPDATE tape SET size = 6 WHERE at = 100", "has changed size of the row at at = 100"),
        ("DELETE FROM tape WHERE at = 0", "has deleted the row at at = 0"),
    ] {
        source.sql(change);
        for (stream, sequence) in STREAMS.iter().zip(all.stop_with(&[said, "resynchronise"])) {
            millrace.ok(&["skip", stream, "--sequence", &sequence]);
        }
    }
    all.expect("SELECT count(*), sum(size) FROM tape", "3|95");
    source.sql("DROP TABLE loose");
    millrace.wait();
    all.expect("SELECT count(*) FROM loose", "3");

    millrace.run(&["check"]).expect(0, &[]);
    millrace
        .define(&all.definitions(&rules.replace("length_column = 'size'", "position_column = 'id'")), &[])
        .expect(0, &[]);
    millrace.run(&["check"]).expect(1, &["public.tape is append-only", "positions in id come from a sequence"]);
    for (rules, said) in [
        ("rules.tape.mode = 'append'", "needs position_column"),
        ("rules.tape.block_size = 5", "only for mode = \"append\""),
        ("rules.tape = { mode = 'append', position_column = 'note' }", "note is no integer"),
        ("rules.tape.mode = 'procedure'", "sqlite has no procedures"),
        ("rules.tape = { mode = 'history', rename.note = 'millrace_op' }", "two columns"),
    ] {
        millrace.define(&all.definitions(rules), &[]).expect(2, &[said]);
    }
}
