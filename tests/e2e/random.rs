//! Seeded writes on few keys: every way of applying them ends equal to the source, and shows only its states.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use millrace_rig::{Database, until};

use crate::{Pair, TARGETS, agents::AGENTS, force_exact_path, privileges::plain_role};

const TABLES: &str = "
    CREATE TABLE parent (id int PRIMARY KEY, code int UNIQUE, body text, n int);
    CREATE TABLE child (parent int REFERENCES parent ON DELETE CASCADE ON UPDATE CASCADE, id int, n int, PRIMARY KEY (parent, id));
    CREATE TABLE tally (parent int REFERENCES parent ON DELETE SET NULL ON UPDATE CASCADE, n int);
    CREATE TABLE ticket (code int PRIMARY KEY, serial int GENERATED ALWAYS AS IDENTITY, body text);
    CREATE TABLE badge (id int PRIMARY KEY, code int UNIQUE); ALTER TABLE badge REPLICA IDENTITY FULL;
    INSERT INTO badge SELECT n, n FROM generate_series(0, 99, 2) n;
    CREATE TABLE state (number int PRIMARY KEY, digest text);
    ALTER TABLE parent ALTER body SET STORAGE EXTERNAL; ALTER TABLE ticket ALTER body SET STORAGE EXTERNAL;
    CREATE FUNCTION attempt(statement text) RETURNS void LANGUAGE plpgsql
        AS 'BEGIN EXECUTE statement; EXCEPTION WHEN integrity_constraint_violation THEN NULL; END'";

const DIGEST: &str = "(SELECT md5(string_agg(row, ' ' ORDER BY row)) FROM (
    SELECT 'p' || t::text FROM parent t UNION ALL SELECT 'c' || t::text FROM child t UNION ALL SELECT 'y' || t::text FROM tally t
    UNION ALL SELECT 't' || t::text FROM ticket t UNION ALL SELECT 'b' || t::text FROM badge t) AS rows (row))";

/// Each transaction ends by recording the state that it leaves. A reader must find that state, and all earlier records.
fn audit(target: &Database, over: &AtomicBool) -> usize {
    let mut reader = target.session();
    reader.sql(&format!(
        "SET lock_timeout = '200ms';
         CREATE FUNCTION pg_temp.look() RETURNS text LANGUAGE plpgsql AS $$ BEGIN
             LOCK parent, child, tally, ticket, badge, state IN ACCESS SHARE MODE;
             RETURN (SELECT CASE WHEN digest = {DIGEST} AND number = (SELECT count(*) FROM state) THEN number::text ELSE 'torn' END
                     FROM state ORDER BY number DESC LIMIT 1);
         EXCEPTION WHEN lock_not_available THEN RETURN NULL; END $$"
    ));
    let mut seen = vec![0];
    while !over.load(Relaxed) {
        let state = reader.sql("SELECT pg_temp.look() FROM pg_sleep(0.01)");
        assert_ne!(state, "torn", "after state {:?}", seen.last());
        seen.extend(state.parse::<u32>().ok().filter(|number| Some(number) != seen.last()));
    }
    assert!(seen.is_sorted());
    seen.len()
}

fn statement(rng: &mut fastrand::Rng, truncates: bool) -> String {
    let [x, y] = [rng.u8(..100), rng.u8(..100)];
    let [a, b, n] = [rng.u8(..8), rng.u8(..8), rng.u8(..3)];
    let body = if rng.bool() { format!("repeat('{a}{b}', 1500)") } else { format!("'{n}'") };
    match rng.u8(..72 + u8::from(truncates)) {
        0..10 => format!("INSERT INTO parent VALUES ({a}, {b}, {body}, {n})"),
        10..16 => format!("UPDATE parent SET n = {n} WHERE id <= {a}"),
        16..19 => format!("UPDATE parent SET body = {body} WHERE id = {a}"),
        19..23 => format!("UPDATE parent SET id = {b} WHERE id = {a}"),
        23..27 => format!("UPDATE parent SET code = nullif({b}, 0) WHERE id = {a}"),
        27..29 => format!("DELETE FROM parent WHERE id = {a}"),
        29..35 => format!("INSERT INTO child VALUES ({a}, {n}, {b})"),
        35..38 => format!("UPDATE child SET n = n + 1, id = {n} WHERE parent = {a}"),
        38..44 => format!("INSERT INTO tally SELECT id, {n} FROM parent WHERE id >= {a}"),
        44..47 => format!("UPDATE tally SET n = {n} WHERE parent = {a}"),
        47..50 => format!("DELETE FROM tally WHERE ctid IN (SELECT ctid FROM tally WHERE n = {n} LIMIT {a})"),
        50..53 => format!("INSERT INTO ticket (code, body) VALUES ({a}, {body})"),
        53..55 => format!("UPDATE ticket SET serial = DEFAULT WHERE code = {a}"),
        55..58 => format!("UPDATE ticket SET code = {b} WHERE code = {a}"),
        58 => format!("DELETE FROM ticket WHERE code < {a}"),
        59..62 => format!("INSERT INTO badge VALUES ({x}, {y})"),
        62..65 => format!("UPDATE badge SET code = {y} WHERE id = {x}"),
        65..67 => format!("DELETE FROM badge WHERE id = {x}"),
        67..70 => swap("badge", "code", x, y),
        70 => swap("parent", "code", a, b),
        71 => swap("parent", "id", a, b),
        _ => ["TRUNCATE child", "TRUNCATE tally, ticket", "TRUNCATE parent CASCADE"][usize::from(n)].into(),
    }
}

/// Two rows trade their values of a unique column.
fn swap(table: &str, column: &str, a: u8, b: u8) -> String {
    [(a, 200), (b, a), (200, b)]
        .map(|(from, to)| format!("UPDATE {table} SET {column} = {to} WHERE {column} = {from};"))
        .concat()
}

#[test]
fn every_path_and_number_of_agents_ends_equal_and_shows_only_states_of_the_source() {
    const TRANSACTIONS: u64 = 200;
    let (exact, unprivileged) = (TARGETS.database(), TARGETS.database());
    let pair = Pair::live(TABLES);
    let urls = [
        ("target", pair.target.url()),
        ("exact", exact.url()),
        ("plain", unprivileged.url_as(&plain_role(&unprivileged))),
    ];
    pair.add_destinations(&[("exact", &urls[1].1, "stop"), ("plain", &urls[2].1, "stop")]);
    pair.millrace.wait();
    force_exact_path(&exact);
    let (targets, over) = ([&pair.target, &exact, &unprivileged], AtomicBool::new(false));
    let run = |seed: u64| {
        let (mut rng, agents) = (fastrand::Rng::with_seed(seed), seed % 8 + 1);
        eprintln!("seed {seed}, {agents} agents");
        let transactions = (1..=TRANSACTIONS).map(|number| {
            let statements: String = (0..rng.u8(1..6))
                .map(|_| format!("SELECT attempt($${}$$);", statement(&mut rng, seed.is_multiple_of(3))))
                .collect();
            format!(
                "BEGIN; {statements} INSERT INTO state VALUES ({}, {DIGEST}); COMMIT;\n",
                seed * TRANSACTIONS + number
            )
        });
        let destinations = urls
            .each_ref()
            .map(|(name, url)| format!("destinations.{name} = {{ url = '{url}', agents = {agents} }}\n"));
        pair.millrace.define(&destinations.concat(), &[]).expect(0, &[]);
        // Paused, the transactions come in batches side by side; flowing, in many small ones.
        let paused = seed < 9;
        pair.millrace.ok(&[if paused { "pause" } else { "resume" }, "mirror"]);
        let ahead = || pair.millrace.counter("batches_ahead", "mirror/target");
        let before = ahead();
        pair.source.sql(&transactions.collect::<String>());
        until("all is routed", || {
            pair.millrace.stream("mirror/target")["routed_sequence"] == (seed + 1) * TRANSACTIONS
        });
        if paused {
            // The first batch is kept waiting until every agent has one.
            let mut holder = pair.target.session();
            holder.sql(&format!("BEGIN; INSERT INTO state VALUES ({})", seed * TRANSACTIONS + 1));
            pair.millrace.ok(&["resume", "mirror"]);
            pair.target.until(&format!("SELECT count(*) = {agents} {AGENTS}"));
            holder.sql("ROLLBACK");
        }
        pair.millrace.wait();
        for target in &targets {
            target.assert_equals(&pair.source);
        }
        assert!(agents > 1 || ahead() == before);
    };
    std::thread::scope(|scope| {
        let readers = targets.map(|target| scope.spawn(|| audit(target, &over)));
        let ran = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (0..12).for_each(run)));
        over.store(true, Relaxed);
        assert!(ran.is_ok() && readers.into_iter().all(|reader| reader.join().unwrap() > 10));
    });
    assert_eq!(pair.millrace.conflicts().len(), 0);
    let [ahead, given_up] =
        ["batches_ahead", "batches_given_up"].map(|name| pair.millrace.counter(name, "mirror/target"));
    eprintln!("{ahead} batches ahead, {given_up} given up");
    assert!(ahead > given_up);
}
