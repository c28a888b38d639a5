//! What is missing is reported, never stepped over, and `load` mends it.

use std::{ops::Range, time::Duration};

use millrace_rig::until;

use crate::{ITEMS, KAFKA, Pair, queues::open_kafka};

/// The services apart over Kafka, with topics under `prefix`.
fn over_kafka(prefix: &str, definitions: impl Fn(String) -> String) -> Pair {
    let mut pair = Pair::new(ITEMS);
    pair.millrace.serve_apart(
        &pair.target,
        &definitions(pair.definitions()),
        &["--queue", &KAFKA.url(), "--topic-prefix", prefix],
    );
    pair.millrace.wait();
    pair
}

/// The offsets in the queue of this kind, after deleting everything in it if `wipe`.
pub(crate) fn offsets(prefix: &str, kind: &str, wipe: bool) -> Range<u64> {
    let topic =
        KAFKA.topics(&format!("{prefix}.")).into_iter().find(|topic| topic.contains(&format!(".{kind}."))).unwrap();
    let queue = &topic[prefix.len() + 1..];
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let queues = open_kafka(prefix).await;
        if wipe {
            queues.trim(queue, u64::MAX, Duration::ZERO).await.unwrap();
        }
        queues.offsets(queue).await.unwrap()
    })
}

fn assert_lost_until_loaded(pair: &Pair, cause: &str) {
    pair.source.sql("INSERT INTO item VALUES (7, 'after the gap')");
    pair.millrace.try_wait(&[]).expect(1, &["lost", cause, "millrace load"]);
    assert_eq!(pair.target.sql("SELECT count(*) FROM item"), "5");
    pair.millrace.ok(&["load", "mirror"]);
    pair.converges();
    pair.source.sql("INSERT INTO item VALUES (8, 'flowing again')");
    pair.converges();
}

#[test]
fn entries_missing_from_a_stream_queue() {
    let pair = over_kafka("streamgap", |text| text);
    pair.millrace.ok(&["pause", "mirror"]);
    pair.source.sql("INSERT INTO item VALUES (6, 'lost')");
    until("it is routed for good", || pair.millrace.stream("mirror/target")["routed_sequence"] == 1);
    offsets("streamgap", "stream", true);
    pair.millrace.ok(&["resume", "mirror"]);
    assert_lost_until_loaded(&pair, "gap after transaction 0");
}

#[test]
fn entries_missing_from_a_log_queue() {
    let mut pair = over_kafka("loggap", |text| text);
    pair.millrace.kill("router");
    let written = pair.source.sql("INSERT INTO item VALUES (6, 'lost'); SELECT pg_current_wal_lsn()");
    pair.source.until(&format!(
        "SELECT confirmed_flush_lsn >= '{written}' FROM pg_replication_slots WHERE database = current_database()"
    ));
    offsets("loggap", "log", true);
    pair.millrace.restart("router");
    assert_lost_until_loaded(&pair, "log queue has lost");
}

#[test]
fn a_slot_that_was_dropped_or_moved_on() {
    for (harm, cause) in [
        ("pg_drop_replication_slot(slot_name)", "slot is gone"),
        ("pg_replication_slot_advance(slot_name, pg_current_wal_lsn())", "moved its slot on"),
    ] {
        let mut pair = Pair::live(ITEMS);
        pair.millrace.stop("mirror");
        let own_slot = "FROM pg_replication_slots WHERE database = current_database()";
        pair.source.until(&format!("SELECT NOT active {own_slot}"));
        pair.source.sql(&format!("INSERT INTO item VALUES (6, 'lost'); SELECT {harm} {own_slot}"));
        pair.millrace.restart("mirror");
        assert_lost_until_loaded(&pair, cause);
    }
}

#[test]
fn finished_entries_are_deleted_and_undelivered_ones_are_not() {
    let windows = "sources.source.resend_window = '1s'\ndestinations.target.resend_window = '1s'";
    let pair = over_kafka("completion", |text| text + windows);
    pair.millrace.ok(&["pause", "mirror"]);
    let before = offsets("completion", "log", false).end;
    pair.source.sql("INSERT INTO item VALUES (6, 'held')");
    until("it is routed", || pair.millrace.stream("mirror/target")["routed_sequence"] == 1);
    until("the log queue is trimmed past it", || offsets("completion", "log", false).start > before);
    assert!(!offsets("completion", "stream", false).is_empty());
    pair.millrace.ok(&["resume", "mirror"]);
    pair.converges();
    until("the stream queue is empty", || offsets("completion", "stream", false).is_empty());
    until("the load queue is empty", || offsets("completion", "load", false).is_empty());
}

#[test]
fn a_table_that_someone_took_out_of_the_publication() {
    let mut pair = Pair::live(ITEMS);
    pair.millrace.stop("mirror");
    let publication = pair.source.sql("SELECT pubname FROM pg_publication");
    pair.source.sql(&format!("ALTER PUBLICATION {publication} DROP TABLE item; INSERT INTO item VALUES (6, 'lost')"));
    pair.millrace.restart("mirror");
    pair.millrace.until_answering();
    pair.converges();
}
