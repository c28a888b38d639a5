//! A backlog at the source, which capture reads in steps before it streams.

use millrace_rig::{Postgres, until};

use crate::{Pair, assert_says};

const TABLES: &str = "CREATE TABLE entry (n int, filler text)";

/// Stops the mirror, and writes about 100 MB of log with one transaction that is open across all of it.
fn behind(settings: &[&str]) -> (Postgres, Pair) {
    let server = Postgres::start(&[&["fsync=off", "log_statement=all"], settings].concat());
    let mut pair = Pair::on(&server, TABLES).start(&[]);
    pair.millrace.wait();
    pair.millrace.stop("mirror");
    pair.source
        .sql("CREATE TABLE millrace.ballast (b text); ALTER TABLE millrace.ballast ALTER b SET STORAGE EXTERNAL");
    let mut long = pair.source.session();
    long.sql("BEGIN; INSERT INTO entry VALUES (0, 'begun first')");
    pair.source.sql(
        "DO $$ BEGIN FOR round IN 1..1000 LOOP
             INSERT INTO entry SELECT round, repeat('x', 200) FROM generate_series(1, 50);
             INSERT INTO millrace.ballast VALUES (repeat('x', 85000)); COMMIT;
         END LOOP; END $$",
    );
    long.sql("INSERT INTO entry VALUES (0, 'ended last'); COMMIT");
    (server, pair)
}

fn steps(server: &Postgres) -> usize {
    std::fs::read_to_string(server.0.folder.join("log")).unwrap().matches("statement: COPY (SELECT lsn").count()
}

/// Releases from before May 2025 are only ever streamed from.
fn takes_steps(server: &Postgres) -> bool {
    let version: u32 = server.existing("postgres").sql("SHOW server_version_num").parse().unwrap();
    !matches!(version, ..140_018 | 150_000..150_013 | 160_000..160_009 | 170_000..170_005)
}

#[test]
fn steps_lose_and_repeat_nothing_through_kills() {
    let (server, mut pair) = behind(&[]);
    for step in 1..=2 {
        pair.millrace.restart("mirror");
        until("another step begins", || steps(&server) >= step || !takes_steps(&server));
    }
    pair.millrace.restart("mirror");
    pair.converges();
    assert_eq!(steps(&server) >= 3, takes_steps(&server));
    pair.source.sql("INSERT INTO entry VALUES (0, 'streamed')");
    pair.converges();
}

#[test]
fn a_source_that_refuses_a_step_is_streamed_from() {
    let (server, mut pair) = behind(&["temp_file_limit=1MB", "work_mem=1MB"]);
    pair.millrace.restart("mirror");
    pair.millrace.wait();
    // The comparison needs room to sort.
    pair.source.sql(&format!("ALTER DATABASE {} SET temp_file_limit = -1", pair.source.name));
    pair.converges();
    let said: &[&str] = if takes_steps(&server) { &["a backlog is streamed", "temp_file_limit"] } else { &[] };
    assert_says(&pair.millrace.log(), said);
}
