use millrace_rig::{Case, until_some};

use super::Group;
use crate::{ITEMS, SOURCES, assert_says};

/// The changes are made at the member that was loaded, so they meet all that the load has set up.
fn holds_between_members(case: &Case) {
    if case.needs_version() > SOURCES.major_version() {
        return;
    }
    let group = Group::live(2, case.section("setup"), "");
    // A database's own settings are not copied.
    let path = group.members[0].sql("SHOW search_path");
    group.members[1].sql(&format!("SET search_path = {path};{}", case.section("changes")));
    if case.name == "tables-triggers-fire-once" {
        return group.millrace.try_wait(&[]).expect(1, &["fires for applied rows and writes to public.gauge_log"]);
    }
    group.converges();
    assert_eq!(group.millrace.conflicts().len(), 0);
}

millrace_rig::test_each_case!(holds_between_members, #[ignore = "`make test-cases` runs it"]);

#[test]
fn schema_changes_reach_the_others_once_and_sequences_never_collide() {
    let setup = format!(
        "{ITEMS} CREATE TABLE ticket (id serial PRIMARY KEY); INSERT INTO ticket SELECT FROM generate_series(1, 40)"
    );
    let group = Group::live(3, &setup, "");
    let [eu, us, ap] = &group.members[..] else { unreachable!() };
    let before = group.sequences();
    us.sql(
        "BEGIN; CREATE TYPE mood AS ENUM ('fine'); CREATE TABLE fresh (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, mood mood);
         INSERT INTO fresh (mood) VALUES ('fine'), ('fine'); ALTER TABLE item ADD COLUMN size int DEFAULT 3; CREATE INDEX ON item (size); COMMIT",
    );
    group.converges();
    let moved = group
        .sequences()
        .into_iter()
        .zip(before)
        .filter(|(now, was)| now != was)
        .map(|(now, was)| (now.0, now.1 - was.1));
    assert_eq!(moved.collect::<Vec<_>>(), [("us-ap".into(), 1), ("us-eu".into(), 1)]);
    let draw =
        "INSERT INTO ticket SELECT FROM generate_series(1, 50); INSERT INTO fresh SELECT FROM generate_series(1, 50)";
    group.concurrently(&[(0, draw), (1, draw), (2, draw)]);
    assert_eq!(eu.sql("SELECT count(*) FROM ticket; SELECT count(*) FROM fresh"), "190\n152");
    assert_eq!(group.millrace.conflicts().len(), 0);

    // Rows of the old form are on their way.
    group.concurrently(&[
        (2, "ALTER TABLE item RENAME id TO number; ALTER TABLE item RENAME TO thing; ALTER TABLE thing DROP size, ADD colour text DEFAULT 'red';
             UPDATE thing SET colour = 'blue' WHERE number IN (1, 2); DROP TABLE fresh"),
        (0, "UPDATE item SET label = 'eu', size = 4 WHERE id = 1; INSERT INTO item VALUES (6, 'eu'); INSERT INTO fresh DEFAULT VALUES"),
    ]);
    assert_eq!(us.sql("SELECT * FROM thing WHERE number IN (1, 2, 6) ORDER BY 1"), "1|eu|red\n2|item 2|blue\n6|eu|red");

    // These change rows without logging them, so the others load those tables.
    group.concurrently(&[
        (1, "ALTER TABLE thing ALTER number TYPE bigint USING number + 0; CREATE TABLE made AS SELECT 1 AS id; ALTER TABLE made ADD PRIMARY KEY (id)"),
        (0, "UPDATE thing SET label = 'meanwhile' WHERE number = 3"),
        (2, "DELETE FROM thing WHERE number = 4"),
    ]);
    assert_eq!(ap.sql("SELECT label FROM thing WHERE number IN (3, 4)"), "meanwhile");
    group.concurrently(&[
        (0, "UPDATE made SET id = 2; UPDATE thing SET label = 'eu'"),
        (2, "UPDATE thing SET label = 'ap'"),
    ]);
    let users = |member: &millrace_rig::Database| {
        let dump = member.schema_dump();
        dump.lines().filter(|line| !line.contains("_millrace_peer_")).collect::<Vec<_>>().join("\n")
    };
    assert_eq!([users(us), users(ap)], [users(eu), users(eu)]);
    group.millrace.run(&["check"]).expect(0, &[]);
}

#[test]
fn migrations_at_two_members_at_once_lose_no_rows() {
    let mut group = Group::live(2, ITEMS, "tables = ['public.*']");
    let [eu, us] = [0, 1].map(|at| group.members[at].server.existing(&group.members[at].name));
    let mut pooled = eu.session();
    pooled.sql("UPDATE item SET label = 'before' WHERE id = 1");
    // Each casts its own rows.
    let widen = "ALTER TABLE item ALTER COLUMN \"id\" TYPE bigint USING \"id\"::bigint";
    group.concurrently(&[
        (0, widen),
        (1, widen),
        (1, "ALTER TABLE item REPLICA IDENTITY DEFAULT; UPDATE item SET label = 'us' WHERE id = 2"),
    ]);
    pooled.sql("UPDATE item SET label = 'after' WHERE id = 1");
    group.concurrently(&[(0, "CREATE TABLE one AS SELECT 1 AS id"), (1, "CREATE TABLE other AS SELECT 2 AS id")]);

    let (millrace, shift) = (&group.millrace, |by| format!("ALTER TABLE item ALTER id TYPE bigint USING id + {by}"));
    millrace.ok(&["pause", "world"]);
    eu.sql(&shift(10));
    us.sql(&shift(20));
    millrace.ok(&["resume", "world"]);
    let [_, opposite] = ["world/eu-us", "world/us-eu"].map(|stream| millrace.until_state(stream, "stopped"));
    assert_says(opposite["error"].as_str().unwrap(), &["public.item has also been rewritten at eu", "--force"]);
    millrace.ok(&["resume", "world/eu-us", "--force"]);
    assert_says(
        &until_some("it refuses", || us.try_sql("UPDATE item SET label = 'lost' WHERE false").err()),
        &["is being loaded"],
    );
    millrace.ok(&["skip", "world/us-eu", "--sequence", &opposite["blocked_sequence"].to_string()]);
    group.converges();
    us.sql(&shift(100));
    group.converges();
    eu.sql(
        "CREATE SCHEMA more; CREATE TABLE more.later (id serial PRIMARY KEY); INSERT INTO more.later DEFAULT VALUES",
    );
    group.keys = "tables = ['public.*', 'more.*']".into();
    group.millrace.define(&group.definitions(), &[]).expect(0, &[]);
    group.converges();
    assert_eq!(us.sql("SELECT id, label FROM item WHERE id < 113 ORDER BY 1"), "111|after\n112|us");
}
