//! Random writes at all members at once, through pauses, kills and a join.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use millrace_rig::{Database, SERVICES, until};

use super::{Group, NAMES};
use crate::{KAFKA, Stop, private_server};

/// Each member has one writer, so a deadlock, like any error but a taken unique value, would be Millrace's doing.
const SETUP: &str = "
    CREATE TABLE person (id int PRIMARY KEY, email text UNIQUE, nick text, visits bigint NOT NULL DEFAULT 0, note text, photo text);
    CREATE UNIQUE INDEX ON person (lower(nick)) WHERE id % 2 = 0;
    ALTER TABLE person ALTER photo SET STORAGE EXTERNAL;
    INSERT INTO person SELECT n, 'mail' || n FROM generate_series(1, 300, 2) n;
    CREATE TABLE stock (shelf text, item int, quantity numeric(12, 2) NOT NULL, PRIMARY KEY (item, shelf));
    INSERT INTO stock SELECT 'a:' || n % 2, n, 0 FROM generate_series(0, 9) n;
    CREATE TABLE movement (amount numeric);
    CREATE TABLE ticket (id serial PRIMARY KEY, note text);
    CREATE FUNCTION pick(among int) RETURNS int LANGUAGE sql AS 'SELECT floor(random() * among)::int';
    CREATE PROCEDURE work(seed float8) LANGUAGE plpgsql AS $$
    DECLARE k int; amount numeric;
    BEGIN
        PERFORM setseed(seed);
        FOR i IN 1..20 LOOP
            FOR j IN 0..pick(3) LOOP
                k := pick(300);
                BEGIN CASE pick(11)
                    WHEN 0, 1 THEN INSERT INTO person VALUES (k, 'mail' || pick(500), 'Nick' || pick(300), pick(5)) ON CONFLICT (id) DO NOTHING;
                    WHEN 2 THEN DELETE FROM person WHERE id = k;
                    WHEN 3 THEN UPDATE person SET id = pick(300) WHERE id = k;
                    WHEN 4 THEN UPDATE person SET email = 'mail' || pick(500), nick = 'nick' || pick(300) WHERE id = k;
                    WHEN 5 THEN UPDATE person SET photo = repeat(md5(random()::text), 100) WHERE id = k;
                    WHEN 6 THEN UPDATE person SET note = random(), visits = visits + 1 WHERE id BETWEEN k AND k + 5;
                    WHEN 7 THEN INSERT INTO ticket (note) VALUES ('new');
                    WHEN 8 THEN UPDATE ticket SET note = random() WHERE id BETWEEN k AND k + 16;
                    ELSE
                        amount := pick(1000) / 100.0 - 3;
                        UPDATE stock SET quantity = quantity + amount WHERE item = k % 10;
                        INSERT INTO movement VALUES (amount);
                END CASE; EXCEPTION WHEN unique_violation THEN NULL; END;
            END LOOP;
            COMMIT;
            PERFORM pg_sleep(0.2) WHERE i % 10 = 0;
        END LOOP;
    END $$";

fn run(winner: &str, over_kafka: bool) {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let (server, mut rng) = (private_server(), fastrand::Rng::with_seed(seed));
    let keys = format!("winner = '{winner}'\ncounters = {{ person = ['visits'], stock = ['quantity'] }}");
    let mut group = Group::on(&server, 3, SETUP, &keys);
    let definitions = group.definitions();
    let processes = if over_kafka {
        group.millrace.serve_apart(&group.store, &definitions, &["--queue", &KAFKA.url()]);
        &SERVICES[..3]
    } else {
        group.millrace.serve(&group.store, &definitions, &[]);
        &["all"]
    };
    // On a crowded machine, one step of an unoptimised build can outlast the usual second.
    server.existing("postgres").sql("ALTER SYSTEM SET deadlock_timeout = '5s'; SELECT pg_reload_conf()");
    group.converges();
    group.members.push(server.database());

    let (is_over, calls, due) = (AtomicBool::new(false), AtomicU64::new(0), AtomicU64::new(0));
    let write = |member: Database, mut rng: fastrand::Rng| {
        let mut session = member.session();
        while !is_over.load(Relaxed) {
            session.sql(&format!("CALL work({})", rng.f64()));
            calls.fetch_add(1, Relaxed);
            // Between bursts they trickle, or an unoptimised build on a crowded machine would never catch up.
            let rests = |_: &u8| calls.load(Relaxed) >= due.load(Relaxed) && !is_over.load(Relaxed);
            for _ in (0..200).take_while(rests) {
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        }
    };
    std::thread::scope(|scope| {
        let (_stop, mut writers) = (Stop(&is_over), Vec::new());
        let mut start = |member: &Database, rng: fastrand::Rng| {
            let member = server.existing(&member.name);
            writers.push(scope.spawn(|| write(member, rng)));
        };
        for member in &group.members[..3] {
            start(member, rng.fork());
        }
        let go_on = || {
            due.store(calls.load(Relaxed) + 3, Relaxed);
            until("more has been written", || calls.load(Relaxed) >= due.load(Relaxed));
        };
        for round in 0..6 {
            let from = rng.usize(..3);
            let stream = format!("world/{}-{}", NAMES[from], NAMES[(from + rng.usize(1..3)) % 3]);
            group.millrace.until_answering();
            group.millrace.ok(&["pause", if round % 3 == 0 { "world" } else { &stream }]);
            go_on();
            group.millrace.ok(&["resume", "world"]);
            if round == 2 {
                // What it is started with would take the new member out again.
                group.millrace.write("start.toml", group.definitions());
                group.millrace.define(&group.definitions(), &[]).expect(0, &[]);
            }
            go_on();
            group.millrace.restart(processes[rng.usize(..processes.len())]);
            if round == 3 {
                group.millrace.wait();
                start(&group.members[3], rng.fork());
            }
        }
        go_on();
    });
    group.converges();

    let first = &group.members[0];
    assert_eq!(
        first.sql("SELECT (SELECT sum(quantity) FROM stock) = sum(amount), count(*) > 100 FROM movement"),
        "t|t"
    );
    let conflicts = group.millrace.conflicts();
    for kind in ["row_exists", "row_missing", "row_changed", "unique_clash"] {
        let count = conflicts.iter().filter(|conflict| conflict["kind"] == kind).count();
        println!("{count} of {kind}");
        assert!(count > 0, "no {kind}");
    }
    assert!(!conflicts.iter().any(|conflict| conflict["table"] == "public.ticket"
        && conflict["op"] == "insert"
        && conflict["kind"] == "row_exists"));

    // Nothing goes round, and what was kept to settle conflicts goes.
    let sequences = group.sequences();
    for member in &group.members {
        member.until("SELECT count(*) = 0 FROM millrace.peer_versions");
    }
    group.converges();
    assert_eq!(group.sequences(), sequences);
    group.concurrently(&[
        (1, "UPDATE person SET note = 'us'"),
        (3, "UPDATE person SET note = 'af', visits = visits + 1"),
    ]);
    assert_eq!(first.sql("SELECT DISTINCT note FROM person"), if winner == "primary" { "us" } else { "af" });
}

#[test]
fn members_end_identical_under_latest() {
    run("latest", false);
}

#[test]
fn members_end_identical_under_primary() {
    run("primary", true);
}
