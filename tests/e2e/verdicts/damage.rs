//! A healthy target is damaged in one random way at a time.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;
use crate::Stop;

const SCHEMA: &str = "
    CREATE TYPE mood AS ENUM ('sad', 'ok', 'glad');
    CREATE FUNCTION double(n int) RETURNS int LANGUAGE sql IMMUTABLE RETURN 2 * n;
    CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE TABLE item (id serial PRIMARY KEY, n int NOT NULL DEFAULT 1 CONSTRAINT positive CHECK (n > 0), label text,
        twice int GENERATED ALWAYS AS (double(n)) STORED, feeling mood, picture oid);
    CREATE TABLE part (id int PRIMARY KEY, item int CONSTRAINT of_item REFERENCES item);
    CREATE INDEX by_label ON item (label);
    CREATE VIEW large AS SELECT id FROM item WHERE n > 10;
    CREATE FUNCTION answer() RETURNS int LANGUAGE sql AS 'SELECT 42';
    CREATE TRIGGER watch BEFORE INSERT ON item FOR EACH ROW EXECUTE FUNCTION nothing();
    ALTER TABLE part ENABLE ROW LEVEL SECURITY;
    CREATE POLICY low ON part USING (id < 100);
    GRANT SELECT ON item TO PUBLIC;
    INSERT INTO item (n, label) SELECT n, 'item ' || n FROM generate_series(1, 50) n;
    INSERT INTO part SELECT n, n FROM generate_series(1, 50) n;";
const LARGE_OBJECT: &str = "SELECT lo_from_bytea(70001, 'picture')";
const DOUBLE: &str = "CREATE OR REPLACE FUNCTION double(n int) RETURNS int LANGUAGE sql IMMUTABLE RETURN";

/// Each is the word by which `diff` names it, its ways, and what undoes any of them. `?` is some row's id.
#[rustfmt::skip]
fn damages() -> Vec<(&'static str, Vec<String>, String)> {
    let damage = |name, ways: &[&str], undo: &str| (name, ways.iter().map(|way| way.to_string()).collect(), undo.to_owned());
    vec![
        damage("public.part", &["DELETE FROM part WHERE id = ?", "UPDATE part SET item = NULL WHERE id = ?", "INSERT INTO part VALUES (100 + ?)"], ""),
        damage("twice", &[&format!("{DOUBLE} 3 * n; UPDATE item SET n = n WHERE id = ?; {DOUBLE} 2 * n")], ""),
        damage("item_id_seq", &["SELECT setval('item_id_seq', 1 + ? / 2)", "ALTER SEQUENCE item_id_seq INCREMENT 3"], "ALTER SEQUENCE item_id_seq INCREMENT 1"),
        damage("70001", &["SELECT lo_put(70001, ?, 'x')", "SELECT lo_unlink(70001)"], &format!("SELECT lo_unlink(oid) FROM pg_largeobject_metadata; {LARGE_OBJECT}")),
        damage("by_label", &["DROP INDEX by_label", "DROP INDEX by_label; CREATE INDEX by_label ON item (label DESC)"], ""),
        damage("positive", &["ALTER TABLE item DROP CONSTRAINT positive", "ALTER TABLE item DROP CONSTRAINT positive, ADD CONSTRAINT positive CHECK (n > -?)"], ""),
        damage("of_item", &["ALTER TABLE part DROP CONSTRAINT of_item", "ALTER TABLE part ALTER CONSTRAINT of_item DEFERRABLE"], ""),
        damage("default", &["ALTER TABLE item ALTER n DROP DEFAULT", "ALTER TABLE item ALTER n SET DEFAULT 1 + ?"], ""),
        damage("answer", &["DROP FUNCTION answer", "CREATE OR REPLACE FUNCTION answer() RETURNS int LANGUAGE sql AS 'SELECT -?'"], ""),
        damage("large", &["DROP VIEW large", "CREATE OR REPLACE VIEW large AS SELECT id FROM item WHERE n > -?"], ""),
        damage("public.item", &["REVOKE SELECT ON item FROM PUBLIC", "GRANT DELETE ON item TO PUBLIC"], "REVOKE DELETE ON item FROM PUBLIC"),
        damage("watch", &["DROP TRIGGER watch ON item", "ALTER TABLE item DISABLE TRIGGER watch"], ""),
        damage("low", &["DROP POLICY low ON part", "ALTER POLICY low ON part USING (id < ?)"], ""),
        damage("mood", &["ALTER TYPE mood RENAME VALUE 'glad' TO 'other'"], "ALTER TYPE mood RENAME VALUE 'other' TO 'glad'"),
    ]
}

fn healthy() -> Pair {
    let pair = Pair::new(&format!("{SCHEMA} {LARGE_OBJECT}"));
    pair.target.sql(LARGE_OBJECT);
    let pair = pair.start(&[]);
    pair.millrace.wait();
    is_equal(&pair);
    pair
}

#[test]
fn diff_names_each_damage_and_switchover_refuses() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let (pair, mut rng, mut damages) = (healthy(), fastrand::Rng::with_seed(seed), damages());
    rng.shuffle(&mut damages);
    for (name, ways, undo) in damages {
        let damage = rng.choice(ways).unwrap().replace('?', &rng.u32(1..=50).to_string());
        println!("seed {seed}: {damage}");
        pair.target.sql(&damage);
        pair.millrace.run(&["diff", STREAM]).expect(1, &[name]);
        pair.millrace.run(&["switchover", STREAM]).expect(1, &[]);
        pair.source.sql("DELETE FROM part WHERE false");
        pair.target.sql(&undo);
        pair.millrace.ok(&["repair", STREAM]);
        is_equal(&pair);
    }
    pair.target.assert_equals(&pair.source);
    pair.target.assert_same_schema(&pair.source);
    pair.millrace.ok(&["switchover", STREAM]);
}

#[test]
fn neither_objects_to_a_healthy_target_under_writes_and_migrations() {
    let (pair, stop) = (healthy(), AtomicBool::new(false));
    let migrations = [
        "CREATE TABLE new_? (id serial PRIMARY KEY, n int DEFAULT ?); INSERT INTO new_? DEFAULT VALUES",
        "ALTER TABLE item ADD extra_? int DEFAULT ?; CREATE INDEX ON item (extra_?)",
        "CREATE OR REPLACE VIEW large AS SELECT id FROM item WHERE n > ?; ALTER TYPE mood ADD VALUE 'mood ?'",
        "ALTER POLICY low ON part USING (id < ?); GRANT SELECT ON new_? TO PUBLIC; ALTER TABLE item DROP extra_?",
    ];
    std::thread::scope(|scope| {
        let _stop = Stop(&stop);
        scope.spawn(|| {
            let mut session = pair.source.session();
            while !stop.load(Relaxed) {
                session.sql(
                    "INSERT INTO item (n) VALUES (3); UPDATE item SET n = n + 1 WHERE id = 1; SELECT pg_sleep(0.02)",
                );
            }
        });
        for (round, migration) in (1..=2).flat_map(|round| migrations.map(|migration| (round, migration))) {
            // It may come before, during or after the comparison.
            let (source, migration) = (&pair.source, migration.replace('?', &round.to_string()));
            let migrating = scope.spawn(move || source.sql(&format!("SELECT pg_sleep(random() / 2); {migration}")));
            is_equal(&pair);
            pair.millrace.ok(&["switchover", STREAM, "--dry-run"]);
            migrating.join().unwrap();
        }
    });
    pair.millrace.ok(&["switchover", STREAM]);
    pair.target.assert_equals(&pair.source);
}
