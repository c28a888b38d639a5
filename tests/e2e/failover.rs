//! A source that fails over to its standby.

use millrace_rig::{Database, Postgres};

use crate::{ITEMS, Pair, TARGETS, deployment, losses};

const SETTINGS: [&str; 3] = ["fsync=off", "max_slot_wal_keep_size=50GB", "hot_standby_feedback=on"];
const FILL: &str = "INSERT INTO item SELECT n, 'more' FROM generate_series((SELECT max(id) + 1 FROM item), (SELECT max(id) + 500 FROM item)) n";

/// Mirrored from a URL that names the standby first.
fn with_standby(waits_for_standby: bool) -> (Pair, Database) {
    let [primary, standby] = [(); 2].map(|()| Postgres::of_version("18", &SETTINGS));
    let pair = Pair { millrace: deployment(), source: primary.existing("postgres"), target: TARGETS.database() };
    pair.source.sql(ITEMS);
    standby.copy_from(&primary);
    pair.source.sql("SELECT pg_create_physical_replication_slot('standby', true)");
    let (data, port) = (standby.0.folder.join("data"), primary.0.port);
    let settings = format!(
        "primary_conninfo = 'host=127.0.0.1 port={port} user=postgres dbname=postgres'\nprimary_slot_name = standby\nsync_replication_slots = on"
    );
    std::fs::write(data.join("postgresql.auto.conf"), settings).unwrap();
    std::fs::write(data.join("standby.signal"), "").unwrap();
    standby.0.restart();

    let pair = losses::with_consumer(pair, "", &[]);
    let url = pair.source.url().replace('@', &format!("@127.0.0.1:{},", standby.0.port));
    let definitions = format!("sources.source.url = '{url}'");
    pair.millrace.write("start.toml", &definitions);
    pair.millrace.define(&definitions, &[]).expect(0, &[]);
    pair.millrace.run(&["check"]).expect(1, &["synchronized_standby_slots"]);
    if waits_for_standby {
        pair.source.sql("ALTER SYSTEM SET synchronized_standby_slots = standby; SELECT pg_reload_conf()");
    }
    let standby = standby.existing("postgres");
    millrace_rig::until("the standby keeps the slot", || {
        pair.source.sql("UPDATE item SET label = random() WHERE id = 1; SELECT pg_log_standby_snapshot()");
        standby.sql("SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary") == "1"
    });
    (pair, standby)
}

#[test]
fn with_a_failover_slot_nothing_is_lost() {
    let (mut pair, standby) = with_standby(true);
    pair.millrace.run(&["check"]).expect(0, &[]);
    pair.source.sql(FILL);
    pair.converges();
    // These never reach the standby, and so must never reach the target.
    standby.sql("ALTER SYSTEM SET primary_conninfo = ''; SELECT pg_reload_conf()");
    pair.source.until("SELECT NOT active FROM pg_replication_slots WHERE slot_name = 'standby'");
    pair.source.sql("INSERT INTO item VALUES (-1, 'only on the old primary')");
    pair.millrace.run(&["check"]).expect(1, &["that standby is unreachable"]);
    pair.source.server.0.crash();
    pair.millrace.until_state("mirror/target", "retrying");
    standby.sql("SELECT pg_promote()");
    let old = std::mem::replace(&mut pair.source, standby);
    pair.source.sql(FILL);
    pair.converges();

    // The old primary comes back, and takes itself for the primary still.
    old.server.0.restart();
    pair.millrace.restart("all");
    pair.source.sql(FILL);
    pair.converges();
    assert_eq!(pair.millrace.log().matches("mirror/target is loading").count(), 1);
}

#[test]
fn a_standby_that_is_promoted_while_it_lags_is_a_fork() {
    let (mut pair, standby) = with_standby(false);
    // Only the queue will know that streams have had more than the standby.
    let checkpoint = pair.target.sql("SELECT checkpoint FROM millrace.leases WHERE service = 'capture'");
    standby.until(&format!(
        "SELECT pg_last_wal_replay_lsn() >= '{}'",
        pair.source.sql("SELECT pg_current_wal_flush_lsn()")
    ));
    standby.sql("ALTER SYSTEM SET primary_conninfo = ''; SELECT pg_reload_conf()");
    pair.source.until("SELECT NOT active FROM pg_replication_slots WHERE slot_name = 'standby'");
    pair.source.sql("INSERT INTO item VALUES (-1, 'only on the old primary')");
    pair.converges();
    pair.millrace.kill("all");
    pair.target.sql(&format!("UPDATE millrace.leases SET checkpoint = '{checkpoint}' WHERE service = 'capture'"));
    pair.source.server.0.crash();
    standby.sql(&format!("SELECT pg_promote(); {FILL}"));
    pair.source = standby;
    pair.millrace.restart("all");
    losses::assert_lost_and_repaired(&pair, "promoted from an earlier point");
}
