//! A switchover that has to wait blocks no writes meanwhile.

use millrace_rig::until;

use crate::{ITEMS, Pair, deployment, private_server};

/// Writes to `item` for as long as a switchover tries, which then times out for this reason.
fn times_out_without_blocking(pair: &Pair, options: &[&str], reason: &str) {
    std::thread::scope(|scope| {
        let switching =
            scope.spawn(|| pair.millrace.run(&[&["switchover", "mirror", "--timeout", "10"], options].concat()));
        until("it has ended", || {
            pair.source.sql("UPDATE item SET label = random() WHERE id = 1");
            switching.is_finished()
        });
        switching.join().unwrap().expect(1, &["timed out", reason]);
    });
}

#[test]
fn no_long_transaction_at_either_end_has_the_source_blocked() {
    let [old, new] = [private_server(), private_server()];
    let pair = Pair { millrace: deployment(), source: old.database(), target: new.database() };
    pair.source.sql(&format!(
        "{ITEMS} CREATE TABLE slow (id int PRIMARY KEY); CREATE MATERIALIZED VIEW tally AS SELECT count(*) FROM item"
    ));
    let pair = pair.start(&[]);
    pair.millrace.wait();

    let mut elsewhere = new.existing("postgres").session();
    elsewhere.sql("BEGIN; CREATE TABLE unrelated (n int)");
    times_out_without_blocking(&pair, &["--reverse"], "transactions that are writing");
    drop(elsewhere);

    let mut writer = pair.source.session();
    writer.sql("BEGIN; LOCK slow IN ROW EXCLUSIVE MODE");
    times_out_without_blocking(&pair, &[], "public.slow");
    writer.sql("INSERT INTO slow VALUES (1)");
    times_out_without_blocking(&pair, &[], "transactions that are writing");
    writer.sql("COMMIT");

    let mut reader = pair.target.session();
    reader.sql("BEGIN; TABLE tally");
    times_out_without_blocking(&pair, &[], "public.tally");
    reader.sql("COMMIT");

    pair.millrace.ok(&["switchover", "mirror", "--reverse"]);
    pair.target.sql("INSERT INTO slow VALUES (2)");
    pair.millrace.wait();
    pair.source.assert_equals(&pair.target);
    assert!(pair.millrace.conflicts().is_empty());

    // A backup of the old source takes writes wherever it is restored.
    let copy = old.database();
    copy.sql(&pair.source.dump());
    assert_eq!(copy.sql("INSERT INTO slow VALUES (3) RETURNING id"), "3");
}

#[test]
fn an_administrators_event_triggers_outlast_a_switchover() {
    let mut pair = Pair::new("");
    let reader = crate::privileges::plain_role(&pair.source);
    pair.source.sql(&format!("ALTER ROLE {reader} REPLICATION; SET ROLE {reader}; CREATE SCHEMA millrace; {ITEMS}"));
    pair.source.sql(&pair.millrace.ok(&["triggers"]));
    pair.target.sql(&format!("CREATE ROLE {reader} LOGIN"));
    pair.millrace.mirror(&pair.source.url_as(&reader), &pair.target.url(), &[]);
    pair.millrace.wait();
    pair.millrace.ok(&["switchover", "mirror"]);
    pair.millrace.ok(&["remove", "mirror"]);
    let count = "SELECT count(*) FROM pg_event_trigger";
    assert_eq!(pair.source.sql(count), "4");
    pair.millrace.ok(&["detach", &pair.source.url_as(&reader)]);
    assert_eq!(pair.source.sql(count), "0");
}
