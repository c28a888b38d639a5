//! Each kind of loss is reported to operators and to consumers, and goes with the remedy that is printed.

use millrace_rig::{Postgres, until, until_some};
use serde_json::{Value, json};

use crate::{ITEMS, KAFKA, Pair, assert_says, deployment, private_server};

const STREAMS: [&str; 2] = ["mirror/target", "mirror/feed"];
const OWN_SLOT: &str = "FROM pg_replication_slots WHERE database = current_database()";

/// `mirror` goes to the target and to files. `keys` are those of both.
pub(crate) fn with_consumer(mut pair: Pair, keys: &str, more: &[&str]) -> Pair {
    let definitions = format!(
        "sources.source.url = '{}'\nsubscriptions.mirror = {{ source = 'source', destinations = ['target', 'feed'] }}
         [destinations.target]\nurl = '{}'\n{keys}\n[destinations.feed]\nurl = 'file:feed'\n{keys}",
        pair.source.url(),
        pair.target.url()
    );
    pair.millrace.serve(&pair.target, &definitions, more);
    pair.converges();
    pair
}

fn consumed(pair: &Pair) -> Vec<Value> {
    let text =
        std::fs::read_to_string(pair.millrace.folder().join("millrace-files/feed/mirror-0000000001.jsonl")).unwrap();
    text.split_inclusive('\n')
        .filter(|line| line.ends_with('\n'))
        .map(|line| crate::consumers::message(line.as_bytes()))
        .collect()
}

fn until_consumer_is_told(pair: &Pair, cause: &str) {
    let told =
        until_some("the consumer is told", || consumed(pair).into_iter().find(|message| message["state"] == "lost"));
    assert_eq!((&told["type"], &told["tables"]), (&json!("status"), &json!(["public.item"])));
    assert_says(told["error"].as_str().unwrap(), &[cause]);
}

fn assert_flowing(pair: &Pair) {
    pair.converges();
    pair.source.sql("INSERT INTO item VALUES (0, 'flowing again')");
    pair.converges();
    let messages = consumed(pair);
    let numbers: Vec<_> =
        messages.iter().filter(|it| it["type"] == "transaction").map(|it| it["sequence"].as_u64()).collect();
    assert!(numbers.is_sorted(), "{numbers:?}");
    assert_says(&json!(messages[messages.len() - 2..]).to_string(), &["flowing again"]);
}

/// For a loss at the source, where one remedy mends all streams.
pub(crate) fn assert_lost_and_repaired(pair: &Pair, cause: &str) {
    until_consumer_is_told(pair, cause);
    pair.millrace.try_wait(&[]).expect(1, &["lost", cause]);
    pair.millrace.follow_remedy(STREAMS[0], cause);
    assert_flowing(pair);
}

#[test]
fn a_slot_that_is_dropped_under_a_running_capture() {
    let pair = with_consumer(Pair::new(ITEMS), "", &[]);
    let drop = format!("SELECT pg_terminate_backend(active_pid, 5000), pg_drop_replication_slot(slot_name) {OWN_SLOT}");
    until("it is dropped", || pair.source.try_sql(&drop).is_ok());
    pair.source.sql("INSERT INTO item VALUES (6, 'lost')");
    assert_lost_and_repaired(&pair, "slot is gone");
}

#[test]
fn a_slot_that_the_source_invalidates() {
    let mut pair = with_consumer(Pair::on(&private_server(), ITEMS), "", &[]);
    pair.millrace.stop("all");
    pair.source.sql("ALTER SYSTEM SET max_slot_wal_keep_size = '1MB'; SELECT pg_reload_conf()");
    pair.source.until(&format!(
        "DO $$ BEGIN UPDATE item SET label = random(); PERFORM pg_switch_wal(); END $$; CHECKPOINT; SELECT wal_status = 'lost' {OWN_SLOT}"
    ));
    pair.millrace.restart("all");
    assert_lost_and_repaired(&pair, "invalidated its slot");
}

/// It has its slot and its timeline, and has written past the old position before Millrace sees it.
#[test]
fn a_source_that_is_restored_from_a_copy_of_its_disk() {
    let (server, copy): (Postgres, _) = (private_server(), private_server());
    let mut pair = with_consumer(Pair::on(&server, ITEMS), "", &[]);
    copy.copy_from(&server);
    pair.source.sql("INSERT INTO item VALUES (6, 'undone by the restore')");
    pair.converges();
    pair.millrace.stop("all");
    server.copy_from(&copy);
    server.0.restart();
    pair.source.sql("INSERT INTO item SELECT n, 'of another history' FROM generate_series(7, 20000) n");
    pair.millrace.restart("all");
    assert_lost_and_repaired(&pair, "restored");
}

#[test]
fn a_url_that_leads_elsewhere_for_a_while_loses_nothing() {
    let (pair, other) = (with_consumer(Pair::new(ITEMS), "", &[]), Pair::new(ITEMS));
    pair.millrace.define(&format!("sources.source.url = '{}'", other.source.url()), &[]).expect(0, &[]);
    pair.millrace.until_state(STREAMS[0], "lost");
    until_consumer_is_told(&pair, "no longer leads");
    pair.source.sql("INSERT INTO item VALUES (6, 'meanwhile')");
    pair.millrace.define(&format!("sources.source.url = '{}'", pair.source.url()), &[]).expect(0, &[]);
    assert_flowing(&pair);
    let states: Vec<Value> = consumed(&pair).iter().filter_map(|message| message.get("state").cloned()).collect();
    assert_eq!(states, ["loading", "live", "lost", "live"]);
}

#[test]
fn topics_that_are_deleted() {
    let pair = with_consumer(Pair::new(ITEMS), "", &["--queue", &KAFKA.url(), "--topic-prefix", "deleted"]);
    pair.millrace.ok(&["pause", "mirror"]);
    pair.source.sql("INSERT INTO item VALUES (6, 'lost')");
    until("it is routed", || STREAMS.iter().all(|name| pair.millrace.stream(name)["routed_sequence"] == 1));
    for topic in &KAFKA.topics("deleted.") {
        KAFKA.delete(topic);
    }
    pair.millrace.ok(&["resume", "mirror"]);
    until_consumer_is_told(&pair, "gap after transaction 0");
    for name in STREAMS {
        pair.millrace.follow_remedy(name, "gap after transaction 0");
    }
    assert_flowing(&pair);
}

#[test]
fn a_backlog_beyond_its_cap() {
    let pair = with_consumer(Pair::new(ITEMS), "max_backlog = '300 kB'", &[]);
    let write = |from: u32| {
        pair.source
            .sql(&format!("INSERT INTO item SELECT n, repeat('x', 1000) FROM generate_series({from}, {from} + 199) n"))
    };
    pair.millrace.ok(&["pause", "mirror"]);
    write(1000);
    until("status warns", || pair.millrace.stream(STREAMS[0])["warnings"].to_string().contains("max_backlog"));
    assert_eq!(pair.millrace.stream(STREAMS[0])["state"], "paused");
    for round in 2..9 {
        write(1000 * round);
    }
    pair.source
        .sql("CREATE TABLE later (id int PRIMARY KEY, pad text); INSERT INTO later VALUES (1, repeat('x', 200000))");
    until("all is routed", || pair.millrace.stream(STREAMS[0])["routed_sequence"] == 10);
    assert!(pair.millrace.stream(STREAMS[0])["backlog_bytes"].as_u64().unwrap() < 310_000);
    pair.millrace.follow_remedy(STREAMS[0], "max_backlog");

    // What fitted is still delivered.
    pair.millrace.ok(&["resume", STREAMS[1]]);
    until_consumer_is_told(&pair, "max_backlog");
    assert!(consumed(&pair).iter().any(|message| message["sequence"] == 1));
    pair.millrace.follow_remedy(STREAMS[1], "max_backlog");
    assert_flowing(&pair);
}

#[test]
fn a_destination_that_is_down_holds_back_neither_the_others_nor_the_log() {
    let (away, mut millrace, source, target) =
        (private_server(), deployment(), crate::SOURCES.database(), crate::TARGETS.database());
    let far = away.database();
    source.sql(ITEMS);
    millrace.mirror(&source.url(), &target.url(), &[]);
    let pair = Pair { millrace, source, target };
    pair.add_destinations(&[("far", &far.url(), "stop")]);
    pair.millrace.wait();
    away.0.crash();
    let written = pair.source.sql("INSERT INTO item VALUES (6, 'meanwhile'); SELECT pg_current_wal_lsn()");
    pair.millrace.try_wait(&[STREAMS[0]]).expect(0, &[]);
    pair.millrace.until_state("mirror/far", "retrying");
    pair.source.until(&format!("SELECT confirmed_flush_lsn >= '{written}' {OWN_SLOT}"));
    let signals = pair.source.sql("SELECT pubname FROM pg_publication");
    assert_eq!(pair.source.sql(&format!("SELECT count(*) FROM millrace.{signals}")), "0");
    away.0.restart();
    pair.converges();
    far.assert_equals(&pair.source);
}
