//! What worked at the source before Millrace still works.

use millrace_rig::{Postgres, until};

use crate::{ITEMS, Pair, SOURCES, deployment, private_server};

#[test]
fn millrace_never_counts_as_the_synchronous_standby() {
    let pair = Pair {
        millrace: deployment(),
        source: private_server().existing("postgres"),
        target: crate::TARGETS.database(),
    };
    pair.source.sql(ITEMS);
    let pair = pair.start(&[]);
    pair.converges();
    pair.source.sql("ALTER SYSTEM SET synchronous_standby_names = 'ANY 1 (*)'; SELECT pg_reload_conf()");
    // The checkpointer tells the other backends.
    pair.source.sql("CHECKPOINT");
    let mut writer = pair.source.program("psql");
    let mut writer =
        millrace_rig::Process(writer.args(["-Xqc", "INSERT INTO item VALUES (6, 'six')"]).spawn().unwrap());
    pair.target.until("SELECT count(*) = 6 FROM item");

    // The slot moves beyond that commit, which still waits for a real standby.
    let end = pair.source.sql("SELECT pg_current_wal_lsn()");
    pair.millrace.wait();
    pair.source.until(&format!("SELECT confirmed_flush_lsn >= '{end}' AND active FROM pg_replication_slots"));
    assert_eq!(pair.source.sql("SELECT DISTINCT sync_state FROM pg_stat_replication"), "async");
    assert!(writer.0.try_wait().unwrap().is_none());
    pair.source.sql("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
    pair.source.sql("SET synchronous_commit = local; UPDATE item SET label = 'later'");
    pair.converges();
}

#[test]
fn the_stream_gives_way_to_a_publication_that_leaves_out_generated_columns() {
    let table = "CREATE TABLE sale (id int PRIMARY KEY, net int, gross int GENERATED ALWAYS AS (net * 2) STORED); INSERT INTO sale VALUES (1, 5)";
    let pair = Pair::on(&Postgres::of_version("18", &["fsync=off"]), &format!("{ITEMS} {table}"));
    let pair = pair.serving("rules.sale.where = 'net > 0'");
    assert_eq!(pair.source.sql("SELECT relreplident FROM pg_class WHERE relname = 'sale'"), "f");
    pair.source
        .sql("CREATE PUBLICATION theirs FOR TABLE sale; UPDATE sale SET net = 6; UPDATE item SET label = 'flows'");
    pair.millrace.try_wait(&[]).expect(1, &["public.sale is left out"]);
    assert_eq!(pair.target.sql("SELECT DISTINCT label FROM item"), "flows");
    pair.millrace.ok(&["remove", "mirror"]);
    assert_eq!(pair.source.sql("UPDATE sale SET net = 7 RETURNING gross"), "14");
}

#[test]
fn set_unlogged_waits_for_no_transaction_that_has_created_a_table() {
    let pair = Pair::on(
        &private_server(),
        &format!("{ITEMS} CREATE TABLE cache (id int PRIMARY KEY); CREATE TABLE kept (id int PRIMARY KEY)"),
    );
    let pair = pair.start(&[]);
    pair.millrace.wait();
    let (mut first, mut second) = (pair.source.session(), pair.source.session());
    first.sql("BEGIN; CREATE TABLE fresh (id int PRIMARY KEY)");
    second.sql("SET statement_timeout = '20s'; BEGIN; UPDATE item SET label = 'second' WHERE id = 1; ALTER TABLE cache SET UNLOGGED");
    // The trigger takes this for one that makes its table unlogged, too.
    second.sql("ALTER TABLE kept ADD note text DEFAULT 'set unlogged'; INSERT INTO kept VALUES (1); COMMIT");
    first.sql("UPDATE item SET label = 'first' WHERE id = 1; COMMIT");
    pair.source.sql("INSERT INTO kept VALUES (2)");
    pair.converges();
    let dangling = "SELECT count(*) FROM pg_depend WHERE classid = 'pg_publication_rel'::regclass AND objid NOT IN (SELECT oid FROM pg_publication_rel)";
    assert_eq!(pair.source.sql(dangling), "0");
}

#[test]
fn capture_goes_on_while_the_target_and_its_store_are_down() {
    let server = private_server();
    let pair = Pair { millrace: deployment(), source: SOURCES.database(), target: server.existing("postgres") };
    pair.source.sql(ITEMS);
    let mut pair = pair.start(&[]);
    pair.millrace.wait();
    pair.millrace
        .define(&format!("destinations.target = {{ url = '{}', max_backlog = '2 MB' }}", pair.target.url()), &[])
        .expect(0, &[]);
    pair.millrace.wait();
    let write_and_see_it_confirmed = |pair: &Pair| {
        let end = pair.source.sql("UPDATE item SET label = random(); SELECT pg_current_wal_lsn()");
        pair.source.until(&format!(
            "SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots WHERE database = current_database()"
        ));
    };
    server.0.crash();
    write_and_see_it_confirmed(&pair);
    write_and_see_it_confirmed(&pair);
    // Its successor finds the slot ahead of the checkpoint.
    pair.millrace.kill("mirror");
    server.0.restart();
    pair.millrace.restart("mirror");
    pair.converges();

    server.0.crash();
    write_and_see_it_confirmed(&pair);
    server.0.restart();
    pair.converges();

    server.0.crash();
    write_and_see_it_confirmed(&pair);
    pair.source.sql("INSERT INTO item SELECT n, repeat('x', 1000) FROM generate_series(10, 3000) n");
    until("capture has stopped", || pair.millrace.log().contains("has queued max_backlog"));
}
