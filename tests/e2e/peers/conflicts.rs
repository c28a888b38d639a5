use serde_json::{Value, json};

use super::Group;
use crate::{TARGETS, assert_says};

const PEOPLE: &str = "CREATE TABLE person (id int PRIMARY KEY, name text, email text UNIQUE);
                      INSERT INTO person SELECT n, 'old', n FROM generate_series(1, 6) n;";
const ROWS: &str = "SELECT string_agg(id || ' ' || name, ', ' ORDER BY id) FROM person";

fn each_kind(winner: &str) -> Group {
    let group = Group::live(2, PEOPLE, &format!("winner = '{winner}'"));
    group.concurrently(&[
        (0, "INSERT INTO person VALUES (10, 'eu'), (20, 'eu'); UPDATE person SET name = 'eu' WHERE id IN (1, 2);
             DELETE FROM person WHERE id IN (3, 4); UPDATE person SET id = 15 WHERE id = 5; UPDATE person SET email = 'x' WHERE id = 20"),
        (1, "INSERT INTO person VALUES (10, 'us'); UPDATE person SET name = 'us' WHERE id IN (1, 3);
             DELETE FROM person WHERE id IN (2, 4); UPDATE person SET id = 25 WHERE id = 5; INSERT INTO person VALUES (21, 'us', 'x')"),
    ]);
    group
}

fn recorded(group: &Group, stream: &str, id: i64) -> Value {
    let all = group.millrace.list("conflicts", &["conflicts", stream]);
    all.into_iter().find(|conflict| conflict["key"]["id"] == id).unwrap_or_default()
}

#[test]
fn the_later_change_wins_and_both_rows_are_recorded() {
    let group = each_kind("latest");
    assert_eq!(group.members[0].sql(ROWS), "1 us, 3 us, 6 old, 10 us, 21 us, 25 old");
    let (won, lost) = (recorded(&group, "world/us-eu", 1), recorded(&group, "world/eu-us", 1));
    assert_eq!(
        (&won["kind"], &won["resolution"], &lost["resolution"]),
        (&json!("row_changed"), &json!("applied"), &json!("discarded"))
    );
    assert_eq!(
        (&won["incoming"], &won["local"]["name"]),
        (&json!({"id": 1, "name": "us", "email": "1"}), &json!("eu"))
    );
    assert_eq!(recorded(&group, "world/us-eu", 4)["kind"], "row_missing");
    let clashes: Vec<_> =
        group.millrace.conflicts().into_iter().filter(|conflict| conflict["kind"] == "unique_clash").collect();
    let removed = json!({"id": 20, "name": "eu", "email": "x"});
    assert!(
        clashes.iter().any(|clash| clash[if clash["incoming_wins"] == true { "local" } else { "incoming" }] == removed),
        "{clashes:?}"
    );
    assert_says(&group.millrace.ok(&["conflicts"]), &["discarded: the row to update in public.person with key (id=1)"]);
}

#[test]
fn the_console_shows_a_group_and_its_conflicts() {
    let (group, browser) = (each_kind("latest"), millrace_rig::Browser::start());
    let open = |page: &str| browser.open(&format!("http://{}/{page}", group.millrace.address));
    open("");
    browser.until_shown(&["2 streams live", "peer group, latest wins", &group.members[1].url()]);
    open("#/stream/world/us-eu");
    browser.until_shown(&["another member has changed the row", "Won: email = 1, id = 1, name = us", "Lost: deleted"]);
    if let Ok(folder) = std::env::var("SCREENSHOTS") {
        browser.resize(1200, 1600);
        browser.screenshot(&std::path::Path::new(&folder).join("peers.png"));
    }
    assert_eq!(browser.errors(), Vec::<String>::new());
}

#[test]
fn the_member_listed_first_wins() {
    let group = each_kind("primary");
    assert_eq!(group.members[1].sql(ROWS), "1 eu, 2 eu, 6 old, 10 eu, 15 old, 20 eu");
    group.members[1].sql("UPDATE person SET name = 'seen' WHERE id = 1");
    group.converges();
    assert_eq!(group.members[0].sql("SELECT name FROM person WHERE id = 1"), "seen");
}

#[test]
fn changes_that_overtake_those_they_follow_are_no_conflicts_and_chains_get_everything() {
    let (group, replica) = (Group::live(3, PEOPLE, "winner = 'primary'"), TARGETS.database());
    let [eu, us, ap] = &group.members[..] else { unreachable!() };
    let chain = format!(
        "destinations.replica.url = '{}'\nsubscriptions.copy = {{ source = 'ap', destinations = ['replica'] }}",
        replica.url()
    );
    group.millrace.define(&chain, &[]).expect(0, &[]);
    group.millrace.wait();
    let before = group.sequences();
    // A clock that is an hour ahead.
    eu.sql("SELECT setval('millrace.peer_promise', (extract(epoch FROM now() + '1h') * 1e6)::int8)");
    group.millrace.ok(&["pause", "world/eu-ap"]);
    eu.sql("INSERT INTO person VALUES (7, 'eu'), (8, 'eu'); UPDATE person SET name = 'eu' WHERE id = 1; UPDATE person SET email = NULL WHERE id = 2");
    group.millrace.try_wait(&["world/eu-us"]).expect(0, &[]);
    let moved = group.sequences().into_iter().zip(before).filter(|(now, was)| now != was).map(|(now, _)| now.0);
    assert_eq!(moved.collect::<Vec<_>>(), ["eu-ap", "eu-us"]);

    us.sql("UPDATE person SET name = 'us' WHERE id = 7; DELETE FROM person WHERE id IN (1, 8)");
    group.millrace.try_wait(&["world/us-ap"]).expect(0, &[]);
    assert_eq!(ap.sql(ROWS), "2 old, 3 old, 4 old, 5 old, 6 old, 7 us");
    // At ap the value is still taken, which is no clash.
    us.sql("INSERT INTO person VALUES (9, 'us', '2')");
    millrace_rig::until("it waits", || {
        group.millrace.stream("world/us-ap")["waiting_for"].as_str().is_some_and(|it| it.contains("world/eu-ap"))
    });
    group.millrace.ok(&["resume", "world"]);
    group.converges();
    assert_eq!(ap.sql(ROWS), "2 old, 3 old, 4 old, 5 old, 6 old, 7 us, 9 us");
    assert_eq!(group.millrace.conflicts(), Vec::<Value>::new());
    replica.assert_equals(eu);
    assert_eq!(replica.sql("SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal"), "0");
}

#[test]
fn large_transactions_truncates_triggers_and_odd_keys_converge() {
    let setup = r#"
        CREATE TABLE big (id int PRIMARY KEY, hits int NOT NULL DEFAULT 0, pad text);
        CREATE TABLE "Odd key" (at timestamptz, amount numeric, "a""b" bytea, note text, PRIMARY KEY ("a""b", at, amount));
        CREATE TABLE plain (id text PRIMARY KEY, note text);
        CREATE TABLE part (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF part FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF part DEFAULT;
        INSERT INTO part VALUES (1, 'old'), (2, 'old');
        CREATE TABLE nested (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, hits int NOT NULL, twice int GENERATED ALWAYS AS (hits * 2) STORED);
        CREATE FUNCTION hit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN UPDATE nested SET hits = hits + 1; RETURN NULL; END';
        CREATE TRIGGER "A first" AFTER INSERT ON nested FOR EACH ROW EXECUTE FUNCTION hit();"#;
    let group = Group::live(2, setup, "counters = { 'public.*' = ['hits'] }");
    let odd = |amount| {
        format!(r#"INSERT INTO "Odd key" VALUES ('2020-03-04 05:06+00', {amount}, '\x003a', current_database())"#)
    };
    group.concurrently(&[
        (0, "INSERT INTO big SELECT n, 0, repeat(md5(n::text), 10) FROM generate_series(1, 12000) n"),
        (
            0,
            &format!(
                "SET DateStyle = German; SET TimeZone = 'Asia/Tokyo'; SET bytea_output = escape; {}; {}",
                odd("1.0"),
                odd("2")
            ),
        ),
        (1, &format!("{}; {}", odd("1.00"), odd("2"))),
        (0, "UPDATE part SET id = 11 WHERE id = 1; INSERT INTO nested (hits) VALUES (0), (0), (0)"),
        (1, "UPDATE part SET note = 'us'; INSERT INTO nested (hits) VALUES (0)"),
    ]);
    let eu = &group.members[0];
    // The versions of many new keys are copied in, unless one of them is there.
    let fill = |prefix| format!(r"INSERT INTO plain SELECT E'{prefix}\t\\' || n FROM generate_series(1, 600) n");
    group.concurrently(&[(0, &fill("a"))]);
    let gone = r"INSERT INTO plain VALUES (E'b\t\\7'); DELETE FROM plain WHERE id LIKE 'b%'";
    group.concurrently(&[(0, &fill("b")), (1, gone)]);
    assert_eq!(eu.sql("SELECT count(*) FROM plain"), "1199");
    assert_eq!(eu.sql(r#"SELECT amount, note = current_database() FROM "Odd key" ORDER BY 1"#), "1.00|f\n2|f");
    group.concurrently(&[
        (0, "UPDATE big SET hits = hits + 1, pad = 'eu' || pad WHERE id > 100; TRUNCATE part"),
        (1, "UPDATE big SET hits = hits + 2 WHERE id % 100 = 0; INSERT INTO part VALUES (3, 'us')"),
    ]);
    assert_eq!(eu.sql("SELECT sum(hits) FROM big; TABLE part"), format!("{}\n3|us", 11900 + 2 * 120));
}

#[test]
fn what_no_rule_can_settle_stops_with_a_remedy_and_can_be_repaired() {
    let group = Group::live(2, &format!("{PEOPLE} CREATE TABLE note (body text); INSERT INTO note VALUES ('a')"), "");
    let ([eu, us], millrace) = (&group.members[..].try_into().map(<[_; 2]>::each_ref).unwrap(), &group.millrace);
    millrace.ok(&["pause", "world"]);
    eu.sql("UPDATE note SET body = 'eu'");
    us.sql("BEGIN; DELETE FROM note; UPDATE person SET name = 'us' WHERE id = 1; COMMIT");
    millrace.ok(&["resume", "world"]);
    for stream in ["world/eu-us", "world/us-eu"] {
        let stopped = millrace.until_state(stream, "stopped");
        assert_says(stopped["error"].as_str().unwrap(), &["public.note", "without a primary key", "millrace skip"]);
        millrace.ok(&["skip", stream, "--sequence", &stopped["blocked_sequence"].to_string()]);
    }
    millrace.wait();
    millrace.run(&["diff", "world"]).expect(1, &["public.note", "public.person"]);
    millrace.ok(&["repair", "world"]);
    group.converges();
    millrace.run(&["diff", "world"]).expect(0, &[]);
    assert_eq!(us.sql("TABLE note; SELECT name FROM person WHERE id = 1"), "eu\nold");

    us.sql("SET millrace.applies_peer = on; UPDATE person SET name = 'unseen' WHERE id = 2");
    millrace.try_wait(&[]).expect(1, &["world/us-eu", "without its versions", "millrace load"]);
    millrace.ok(&["load", "world/us-eu", "--table", "person"]);
    group.converges();
    assert_eq!(eu.sql("SELECT name FROM person WHERE id = 2"), "unseen");
}

const FAMILY: &str = "CREATE TABLE parent (id int PRIMARY KEY, code text UNIQUE);
    CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES parent ON DELETE CASCADE DEFERRABLE, note text);
    CREATE TABLE toy (id int PRIMARY KEY, child int REFERENCES child, code text REFERENCES parent (code));
    INSERT INTO parent SELECT n, n FROM generate_series(1, 6) n; INSERT INTO child VALUES (3, 3), (6, 6);";

#[test]
fn a_row_that_loses_its_parent_is_removed_everywhere_and_kept_in_the_record() {
    let group = Group::live(3, FAMILY, "");
    group.concurrently(&[
        (0, "DELETE FROM parent WHERE id IN (1, 3); UPDATE parent SET code = 'new' WHERE id = 2; INSERT INTO parent VALUES (20, 'x'); INSERT INTO child VALUES (20, 20)"),
        (1, "INSERT INTO child VALUES (1, 1, 'orphan'), (4, 4, 'stays'); INSERT INTO toy VALUES (1, 1, NULL), (2, 4, '2'), (4, 4, '4');
             UPDATE child SET note = 'revived' WHERE id = 3; INSERT INTO parent VALUES (21, 'x');
             BEGIN; SET CONSTRAINTS ALL DEFERRED; INSERT INTO child SELECT n, 30 FROM generate_series(100, 30099) n; INSERT INTO parent VALUES (30); COMMIT"),
    ]);
    let ids = "SELECT array_agg(id ORDER BY id) FROM child WHERE id < 100; SELECT count(*) FROM child WHERE id >= 100; SELECT array_agg(id) FROM toy";
    assert_eq!(group.members[2].sql(ids), "{4,6}\n30000\n{4}");
    group.members[0].sql("ALTER TABLE child ADD FOREIGN KEY (parent) REFERENCES parent; ALTER TABLE toy ADD FOREIGN KEY (child) REFERENCES child");
    let conflicts = group.millrace.conflicts();
    let losing =
        |conflict: &Value| conflict[if conflict["incoming_wins"] == true { "local" } else { "incoming" }].clone();
    let orphans: Vec<Value> =
        conflicts.iter().filter(|conflict| conflict["kind"] == "parent_missing").map(losing).collect();
    for row in [json!({"id": 1, "parent": 1, "note": "orphan"}), json!({"id": 1, "child": 1, "code": null})] {
        assert!(orphans.contains(&row), "{orphans:?}");
    }
}

#[test]
fn rows_that_were_orphans_at_their_writer_stay_and_an_orphan_without_a_key_stops_the_stream() {
    let group = Group::live(2, &format!("{FAMILY} CREATE TABLE remark (parent int REFERENCES parent)"), "");
    group.members[0].sql("SET session_replication_role = replica; INSERT INTO child VALUES (9, 9)");
    group.converges();
    assert_eq!(group.members[1].sql("SELECT count(*) FROM child WHERE id = 9"), "1");

    group.millrace.ok(&["pause", "world"]);
    group.members[0].sql("DELETE FROM parent WHERE id = 1");
    group.members[1].sql("INSERT INTO remark VALUES (1)");
    group.millrace.ok(&["resume", "world"]);
    group.millrace.try_wait(&[]).expect(1, &["public.remark", "without its parent"]);
}

#[test]
fn of_two_rows_with_one_deferrable_unique_value_the_later_stays() {
    let setup = "CREATE TABLE seat (id int PRIMARY KEY, place int UNIQUE DEFERRABLE); INSERT INTO seat VALUES (1, 1), (2, 2), (3, NULL)";
    let group = Group::live(2, setup, "");
    group.concurrently(&[
        (0, "INSERT INTO seat VALUES (10, 5), (11, NULL); UPDATE seat SET place = 3 - place WHERE id < 3"),
        (1, "INSERT INTO seat VALUES (20, 5)"),
    ]);
    assert_eq!(group.members[0].sql("TABLE seat ORDER BY id"), "1|2\n2|1\n3|\n11|\n20|5");
    let clash = recorded(&group, "world", 10);
    assert_eq!(clash["kind"], "unique_clash");
    assert!([&clash["local"], &clash["incoming"]].contains(&&json!({"id": 10, "place": 5})), "{clash}");
}
