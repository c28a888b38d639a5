//! First loads and reloads.

use millrace_rig::{output, until, until_some};

use crate::{ITEMS, KAFKA, Pair, assert_says, private_server};

const STREAM: &str = "mirror/target";
const BULK: &str = "CREATE TABLE z_bulk (id int PRIMARY KEY, filler text);
                    INSERT INTO z_bulk SELECT n, repeat('x', 1900) FROM generate_series(1, 110000) n;";

#[test]
fn the_target_gets_every_kind_of_object_that_tables_need() {
    let pair = Pair::live(include_str!("objects.sql"));
    pair.source.sql("INSERT INTO shop.product (sku, name) VALUES ('b-2', 'Oak'); UPDATE shop.product SET tags = 'a=>1' WHERE sku = 'A-1'");
    pair.converges();
    pair.target.assert_same_schema(&pair.source);
    assert_eq!(pair.target.sql("SELECT count(*) FROM pg_class WHERE relkind IN ('r', 'p') AND reltuples < 0 AND relnamespace = 'shop'::regnamespace"), "0");
    assert_eq!(
        pair.target.sql("SELECT nextval('shop.order_number')"),
        pair.source.sql("SELECT nextval('shop.order_number')")
    );
}

#[test]
fn a_few_tables_bring_only_what_they_need() {
    let pair = Pair::new(include_str!("objects.sql")).start(&["--tables", "shop.sale", "--tables", "Shop.Missing"]);
    pair.millrace.try_wait(&[]).expect(0, &["no table matches Shop.Missing"]);
    let tables = "SELECT string_agg(tablename, ' ' ORDER BY tablename) FROM pg_tables WHERE schemaname = 'shop'";
    assert_eq!(pair.target.sql(tables), "sale sale_2025 sale_rest");
    assert_eq!(pair.target.sql("SELECT count(*), to_regtype('shop.unused') IS NULL FROM shop.sale"), "2|t");
}

#[test]
fn an_empty_table_is_used_as_it_is_and_one_with_rows_is_refused() {
    let pair = Pair::new(&format!("{ITEMS} CREATE TABLE extra (n int)"));
    pair.target.sql("CREATE TABLE item (seen boolean DEFAULT true, label text, id bigint PRIMARY KEY); INSERT INTO item VALUES (false, 'own', 99)");
    let pair = pair.start(&[]);
    pair.millrace.try_wait(&[]).expect(1, &["already has rows in public.item", "millrace load mirror/target"]);
    assert_eq!(pair.target.sql("SELECT label, to_regclass('extra') IS NULL FROM item"), "own|t");
    pair.millrace.ok(&["load", STREAM]);
    pair.source.sql("UPDATE item SET label = 'new' WHERE id = 1; DELETE FROM item WHERE id > 2");
    pair.millrace.wait();
    assert_eq!(pair.target.sql("TABLE item ORDER BY id"), "t|new|1\nt|item 2|2");
}

#[test]
fn an_interrupted_load_keeps_its_finished_tables_and_shows_its_progress() {
    let mut pair = Pair::new(&format!("{ITEMS} {BULK} ANALYZE")).start(&[]);
    let progress = until_some("the second table is under way", || {
        Some(pair.millrace.stream(STREAM)["load"].clone())
            .filter(|load| load["tables_done"] == 1 && load["seconds_left"].is_u64())
    });
    pair.millrace.kill("mirror");
    assert!(progress["rows"].as_u64() > Some(0) && progress["rows_per_second"].as_u64() > Some(0), "{progress}");
    let writers = "SELECT string_agg(DISTINCT xmin::text, ',') FROM item WHERE id < 5";
    let before = pair.target.sql(writers);
    pair.source.sql("UPDATE item SET label = 'meanwhile' WHERE id = 5; DELETE FROM z_bulk WHERE id < 10");
    pair.millrace.restart("mirror");
    pair.converges();
    assert_eq!(pair.target.sql(writers), before);
}

#[test]
fn other_tables_stay_live_while_one_is_loaded_again() {
    let pair = Pair::live(&format!(
        "{ITEMS} CREATE TABLE part (id int PRIMARY KEY, item int REFERENCES item); INSERT INTO part VALUES (1, 1)"
    ));
    // The reload's ANALYZE waits for this lock.
    let mut blocker = pair.target.session();
    pair.target.sql("UPDATE item SET label = 'spoilt'");
    blocker.sql("BEGIN; LOCK item IN SHARE UPDATE EXCLUSIVE MODE");
    pair.millrace.run(&["load", STREAM, "--table", "nothing"]).expect(2, &["carries no table"]);
    pair.millrace.ok(&["load", STREAM, "--table", "public.item"]);
    pair.target.until("SELECT bool_and(label <> 'spoilt') FROM item");
    pair.source.sql("BEGIN; INSERT INTO item VALUES (6, 'held'); INSERT INTO part VALUES (2, 6); COMMIT");
    pair.target.until("SELECT count(*) = 2 FROM part");
    assert_eq!(pair.target.sql("SELECT count(*) FROM item"), "5");
    let stream = pair.millrace.stream(STREAM);
    assert_eq!(
        [&stream["state"], &stream["tables"][0]["state"], &stream["tables"][1]["state"]],
        ["loading", "loading", "live"]
    );
    drop(blocker);
    pair.converges();
}

#[test]
fn an_index_being_built_holds_up_schema_changes_but_no_rows() {
    let pair = Pair::live(
        "CREATE TABLE ticket (id serial PRIMARY KEY);
         CREATE FUNCTION held(n int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT n FROM pg_advisory_xact_lock_shared(1)'",
    );
    let mut blocker = pair.target.session();
    blocker.sql("SELECT pg_advisory_lock(1)");
    let indexes = (0..9).map(|n| format!("CREATE INDEX ON late (held(n + {n}));")).collect::<Vec<_>>().concat();
    pair.source.sql(&format!("BEGIN; CREATE TABLE late AS SELECT generate_series(1, 9) n; {indexes} COMMIT"));
    let waits = |query: &str| {
        pair.target.until(&format!(
            "SELECT EXISTS (SELECT FROM pg_stat_activity
             WHERE datname = current_database() AND wait_event_type = 'Lock' AND query LIKE '%{query}%')"
        ));
    };
    waits("CREATE INDEX");
    pair.source.sql("INSERT INTO ticket DEFAULT VALUES");
    pair.target.until("SELECT is_called AND EXISTS (TABLE ticket) FROM ticket_id_seq");
    pair.source.sql("ALTER TABLE late RENAME TO later");
    waits("advisory");
    drop(blocker);
    pair.converges();
    pair.target.assert_same_schema(&pair.source);
    assert!(!pair.millrace.log().contains("deadlock"), "{}", pair.millrace.log());
}

#[test]
fn a_load_gives_way_to_a_migration_and_never_reads_a_rewritten_table_as_empty() {
    let mut pair =
        Pair::on(&private_server(), &format!("{BULK} CREATE TABLE zz_later (n int); INSERT INTO zz_later VALUES (1)"));
    // With the destination held up, capture stays in the middle of the large table.
    pair.target.sql("CREATE TABLE z_bulk (id int PRIMARY KEY, filler text)");
    let mut blocker = pair.target.session();
    blocker.sql("BEGIN; LOCK z_bulk IN SHARE MODE");
    pair.millrace.serve(&pair.target, &(pair.definitions() + "sources.source.load_rate = '50 MB'"), &[]);
    let reading =
        "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE query LIKE '%COPY %z_bulk%' AND pid <> pg_backend_pid())";
    pair.source.until(reading);
    pair.source.sql("SET lock_timeout = '60s'; ALTER TABLE z_bulk SET (fillfactor = 90); ALTER TABLE z_bulk ALTER filler SET DEFAULT ''");
    until("it has said why", || pair.millrace.log().contains("gave way"));
    // The session that has given way may still show its last statement.
    let now = pair.source.sql("SELECT clock_timestamp()");
    drop(blocker);
    pair.source.until(&reading.replace("WHERE", &format!("WHERE xact_start > '{now}' AND")));
    pair.source.sql("ALTER TABLE zz_later ALTER n TYPE int USING n + 0");
    pair.converges();
    assert_says(&pair.millrace.log(), &["zz_later was altered after the load's snapshot"]);
}

#[test]
fn rows_that_are_older_than_a_check_are_loaded_again() {
    let pair = Pair::live(&format!("{ITEMS} ALTER TABLE item ADD CHECK (id > 3) NOT VALID"));
    pair.millrace.ok(&["load", STREAM]);
    pair.converges();
    pair.target.assert_same_schema(&pair.source);
}

const WRITES: &str = "UPDATE z_bulk SET id = id + 100000 WHERE id % 1000 = 1; DELETE FROM z_bulk WHERE id % 1000 = 2; UPDATE z_bulk SET n = n + 1 WHERE id % 1000 = 3;
                      INSERT INTO z_bulk SELECT max(id) + 1 FROM z_bulk";

#[test]
fn a_load_that_is_killed_late_goes_on_from_there_and_ends_equal() {
    let mut pair = Pair::on(
        &private_server(),
        "CREATE TABLE z_bulk (id int PRIMARY KEY, n int, filler text, big text); ALTER TABLE z_bulk ALTER big SET STORAGE EXTERNAL;
         INSERT INTO z_bulk SELECT n, 0, repeat('x', 500), CASE WHEN n % 1000 < 4 THEN repeat(n::text, 3000) END FROM generate_series(1, 50000) n",
    );
    let text = pair.definitions() + "sources.source.load_rate = '6 MB'";
    pair.millrace.serve_apart(&pair.target, &text, &["--queue", &KAFKA.url()]);
    // The second time, the table has its index.
    for service in ["capture", "apply"] {
        pair.target.until("SELECT count(*) BETWEEN 30000 AND 49000 FROM z_bulk");
        let early = "SELECT xmin, ctid FROM z_bulk WHERE id = 500";
        let before = pair.target.sql(early);
        pair.millrace.kill(service);
        pair.millrace.kill("capture");
        assert!(pair.target.sql("SELECT count(*) FROM z_bulk").parse::<u32>().unwrap() < 49_900);
        pair.source.sql(WRITES);
        for service in ["capture", service].iter() {
            pair.millrace.restart(service);
        }
        pair.source.sql(WRITES);
        pair.converges();
        assert_eq!(pair.target.sql(early), before);
        if service == "capture" {
            pair.millrace.ok(&["load", STREAM]);
        }
    }
    pair.target.assert_same_schema(&pair.source);
}

#[test]
fn a_migration_waits_little_for_a_load_towards_a_paused_destination() {
    let mut pair =
        Pair::on(&private_server(), "CREATE TABLE slow AS SELECT repeat('x', 1000) FROM generate_series(1, 30000)");
    pair.millrace.serve(&pair.target, &(pair.definitions() + "sources.source.load_rate = '200 kB'"), &[]);
    pair.source.until(
        "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE query LIKE '%COPY %slow%' AND pid <> pg_backend_pid())",
    );
    pair.millrace.ok(&["pause", STREAM]);
    pair.source.sql("SET lock_timeout = '20s'; ALTER TABLE slow ADD n int");
    pair.millrace.define(&pair.definitions(), &[]).expect(0, &[]);
    pair.millrace.ok(&["resume", STREAM]);
    pair.converges();
}

#[test]
fn a_load_notices_when_its_table_loses_its_name_in_spite_of_the_lock() {
    for successor in ["", "CREATE SCHEMA blue; CREATE TABLE blue.slow (LIKE old.slow)"] {
        let mut pair = Pair::new(
            "CREATE SCHEMA blue; CREATE TABLE blue.slow AS SELECT repeat('x', 1000) FROM generate_series(1, 20000)",
        );
        let text = pair.definitions() + "sources.source.load_rate = '1 MB'";
        pair.millrace.serve_apart(&pair.target, &text, &["--queue", &KAFKA.url()]);
        pair.target.until("SELECT EXISTS (TABLE blue.slow)");
        // Otherwise apply would learn of the renaming first, and end the reading.
        pair.millrace.process("apply").signal("STOP");
        pair.source.sql(&format!("BEGIN; ALTER SCHEMA blue RENAME TO old; {successor}; COMMIT"));
        until("it has said why", || pair.millrace.log().contains("blue.slow was altered after the load's snapshot"));
        pair.millrace.process("apply").signal("CONT");
        pair.millrace.define(&pair.definitions(), &[]).expect(0, &[]);
        pair.converges();
    }
}

#[test]
fn a_table_is_set_aside_and_brought_back_with_its_foreign_keys_also_across_a_crash() {
    let mut pair = Pair::new(&format!("{ITEMS} CREATE TABLE part (id int PRIMARY KEY, item int REFERENCES item)"));
    pair.target.sql(&format!(
        "CREATE ROLE aside LOGIN; GRANT ALL ON DATABASE {} TO aside; GRANT ALL ON SCHEMA public TO aside",
        pair.target.name
    ));
    pair.millrace.mirror(&pair.source.url(), &pair.target.url_as("aside"), &[]);
    pair.millrace.wait();
    pair.target.sql("DELETE FROM item WHERE id = 5");
    pair.source.sql("UPDATE item SET label = 'new'; INSERT INTO item VALUES (6); INSERT INTO part VALUES (1, 6); ALTER TABLE item ADD n int");
    pair.millrace.until_state(STREAM, "stopped");
    pair.millrace.ok(&["pause", STREAM, "--table", "item"]);
    pair.millrace.try_wait(&[]).expect(1, &["public.item is set aside"]);
    assert_eq!(
        (pair.target.sql("TABLE part"), pair.millrace.stream(STREAM)["tables"][0]["state"].clone()),
        ("1|6".into(), "paused".into())
    );
    pair.millrace.restart("mirror");
    pair.millrace.until_answering();
    pair.millrace.ok(&["resume", STREAM, "--table", "item"]);
    pair.millrace.restart("mirror");
    pair.converges();
    pair.target.sql("DELETE FROM item WHERE id = 5");
    pair.millrace.ok(&["repair", STREAM]);
    pair.converges();
    assert_says(&pair.target.try_sql("DELETE FROM item").unwrap_err(), &["foreign key"]);
}

#[test]
fn a_copy_by_hand_is_joined_to_the_stream_whichever_snapshot_it_has_used() {
    for uses_snapshot in [true, false] {
        let mut pair = Pair::on(&private_server(), &format!("{ITEMS} CREATE TABLE trail (n int)"));
        let text = pair.definitions().replace("['target'] }", "['target'], load = 'manual' }");
        pair.millrace.serve(&pair.target, &text, &[]);
        until("it says what to do", || pair.millrace.run(&["status"]).stdout.contains("--begin"));
        pair.millrace.run(&["load", STREAM, "--done"]).expect(3, &["--begin"]);
        let write = || {
            pair.source.sql("INSERT INTO item SELECT max(id) + 1 FROM item; INSERT INTO trail VALUES (1); DELETE FROM item WHERE id = (SELECT max(id) - 1 FROM item)")
        };
        write();
        let snapshot = format!("--snapshot={}", pair.millrace.ok(&["load", STREAM, "--begin"]).trim());
        write();
        pair.target.sql(&output(
            pair.source
                .program("pg_dump")
                .args(["--table=public.*", "--no-publications"])
                .args(uses_snapshot.then_some(snapshot)),
        ));
        let writer = pair.target.sql("SELECT xmin FROM item WHERE id = 1");
        write();
        pair.source.sql("ALTER TABLE item ADD n int");
        pair.millrace.ok(&["load", STREAM, "--done"]);
        pair.converges();
        pair.target.assert_same_schema(&pair.source);
        assert!(!uses_snapshot || pair.target.sql("SELECT xmin FROM item WHERE id = 1") == writer);
        pair.source.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE state = 'idle in transaction'");
    }
}
