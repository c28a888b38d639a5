//! Millrace does its source no harm.

use millrace_rig::until;

use crate::{ITEMS, Pair, assert_says, private_server};

#[test]
fn an_idle_source_keeps_no_log_for_millrace() {
    let pair = Pair::live(ITEMS);
    let neighbour = pair.source.server.database();
    neighbour.sql("CREATE TABLE busy AS SELECT generate_series(1, 10000) n");
    let written = neighbour.sql("SELECT pg_current_wal_lsn()");
    pair.source.until(&format!(
        "SELECT confirmed_flush_lsn >= '{written}' FROM pg_replication_slots WHERE database = current_database()"
    ));
    assert_eq!(pair.millrace.stream("mirror/target")["sequence"], 0);
}

#[test]
fn prepared_transactions_appear_when_they_commit() {
    let mut pair = Pair::on(&private_server(), ITEMS).start(&[]);
    pair.millrace.wait();
    pair.source.sql(
        "BEGIN; INSERT INTO item VALUES (6, 'kept'); PREPARE TRANSACTION 'kept';
         BEGIN; INSERT INTO item VALUES (7, 'undone'); PREPARE TRANSACTION 'undone'; INSERT INTO item VALUES (8, 'plain')",
    );
    pair.converges();
    pair.millrace.restart("mirror");
    pair.converges();
    pair.source.sql("COMMIT PREPARED 'kept'; ROLLBACK PREPARED 'undone'");
    pair.converges();
    assert_eq!(pair.target.sql("SELECT id FROM item WHERE id > 5 ORDER BY id"), "6\n8");
}

#[test]
fn the_application_does_not_wait_behind_millrace() {
    let pair = Pair::on(&private_server(), "CREATE TABLE keyless (n int); INSERT INTO keyless VALUES (1)");
    let mut report = pair.source.session();
    report.sql("BEGIN; SELECT FROM keyless");
    let pair = pair.start(&[]);
    until("it says what it waits for", || {
        pair.millrace.stream("mirror/target")["waiting_for"]
            .as_str()
            .is_some_and(|what| what.contains("lock on public.keyless"))
    });
    // Behind a request that stayed in the lock's queue, these would wait for as long as the report runs.
    let mut application = pair.source.session();
    application.sql("SET lock_timeout = '30s'");
    for _ in 0..30 {
        application.sql("UPDATE keyless SET n = n + 1; SELECT pg_sleep(0.05)");
    }
    report.sql("COMMIT");
    pair.converges();
    assert_says(&pair.millrace.log(), &["set REPLICA IDENTITY FULL on public.keyless"]);
}

#[test]
fn a_transaction_that_is_open_at_the_start_arrives_once() {
    let pair = Pair::on(&private_server(), ITEMS);
    let mut writer = pair.source.session();
    writer.sql("BEGIN; INSERT INTO item VALUES (6, 'early')");
    let pair = pair.start(&[]);
    until("it says what it waits for", || {
        pair.millrace.stream("mirror/target")["waiting_for"].to_string().contains("pg_stat_activity")
    });
    writer.sql("INSERT INTO item VALUES (7, 'late'); COMMIT");
    pair.converges();
}

#[test]
fn a_value_larger_than_a_message_and_a_transaction_larger_than_a_batch_cross_kafka() {
    let noise = |rows| format!("(SELECT string_agg(md5(random()::text), '') FROM generate_series(1, {rows}))");
    let pair = Pair::new(&format!("{ITEMS} INSERT INTO item VALUES (6, {})", noise(100_000)))
        .start(&["--queue", &crate::KAFKA.url()]);
    pair.millrace.wait();
    pair.source.sql(&format!(
        "BEGIN; INSERT INTO item VALUES (7, {}); INSERT INTO item SELECT n, repeat(md5(n::text), 8) FROM generate_series(100, 60000) n;
         UPDATE item SET label = 'again' WHERE id % 3 = 2; COMMIT",
        noise(150_000)
    ));
    pair.converges();
    assert_eq!(pair.target.sql("SELECT sequence FROM millrace.done"), "1");
}

#[test]
fn a_busy_table_holds_up_only_the_subscription_that_wants_it() {
    let other = crate::TARGETS.database();
    let pair =
        Pair::on(&private_server(), &format!("{ITEMS} CREATE TABLE keyless (n int)")).start(&["--tables", "item"]);
    pair.millrace.wait();
    let mut report = pair.source.session();
    report.sql("BEGIN; SELECT FROM keyless");
    let more = format!(
        "destinations.other.url = '{}'\nsubscriptions.all = {{ source = 'source', destinations = ['other'] }}",
        other.url()
    );
    pair.millrace.define(&more, &[]).expect(0, &[]);
    pair.source.sql("DELETE FROM item WHERE id = 1");
    pair.millrace.try_wait(&["mirror"]).expect(0, &[]);
    pair.millrace.run(&["wait", "all", "--timeout", "1"]).expect(1, &["lock on public.keyless"]);
    drop(report);
    pair.millrace.wait();
    other.assert_equals(&pair.source);
}

/// Under REPLICA IDENTITY FULL, PostgreSQL refuses the updates of a table that anyone publishes in part.
#[test]
fn another_publications_column_list_never_makes_updates_fail() {
    let pair = Pair::new(&format!(
        "{ITEMS} CREATE TABLE part (id int PRIMARY KEY, a int, b int); INSERT INTO part VALUES (1, 1, 1)"
    ));
    let has_lists = pair.source.server.major_version() >= 15;
    pair.source.sql(&format!("CREATE PUBLICATION theirs FOR TABLE part {}", if has_lists { "(id, a)" } else { "" }));
    let mut pair = pair;
    pair.millrace.serve(
        &pair.target,
        &pair.definitions().replace("['target'] }", "['target'], rules.part.where = 'b > 0' }"),
        &[],
    );
    let wait = || pair.millrace.try_wait(&[]).expect(has_lists.into(), &[]);
    wait();
    pair.source.sql("UPDATE part SET b = 2; UPDATE item SET label = 'new'");
    wait();
    assert_eq!(pair.millrace.ok(&["status"]).contains("another publication"), has_lists);
    assert_eq!(pair.target.sql("SELECT DISTINCT label FROM item"), "new");
}
