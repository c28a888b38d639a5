//! Seeded schema changes among writes, loads and kills end in equal schemas and rows.

use millrace_rig::SERVICES;

use crate::{KAFKA, Pair, private_server, schema::assert_same};

/// `write` fills whatever columns a table has by then.
const SETUP: &str = "
    CREATE SCHEMA a; CREATE SCHEMA b; CREATE TYPE mood AS ENUM ('1', '2', '3'); CREATE DOMAIN small AS int CHECK (VALUE < 100000);
    CREATE TABLE a.t0 (id int PRIMARY KEY, c0 int, c1 text); INSERT INTO a.t0 SELECT n, n, repeat('1', 5) FROM generate_series(100, 20000) n;
    CREATE TABLE a.t1 (id int PRIMARY KEY, c0 int, c1 mood); CREATE TABLE a.t2 (id int, c2 text); CREATE TABLE b.t3 (id int PRIMARY KEY, c3 int);
    CREATE TABLE a.tree (id int, c0 int) PARTITION BY RANGE (id); CREATE TABLE a.rest PARTITION OF a.tree DEFAULT;
    CREATE PROCEDURE attempt(statement text) LANGUAGE plpgsql AS 'BEGIN EXECUTE statement; EXCEPTION WHEN OTHERS THEN NULL; END';
    CREATE FUNCTION write(target regclass, id int) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
        EXECUTE (SELECT format('INSERT INTO %s (%s) VALUES (%s)', target, string_agg(quote_ident(attname), ', '), string_agg(
            CASE WHEN atttypid = 'public.mood'::regtype THEN 'enum_last(NULL::public.mood)' ELSE quote_literal(id) END, ', '))
            FROM pg_attribute WHERE attrelid = target AND attnum > 0 AND NOT attisdropped AND attgenerated = '');
    END $$";

fn statement(rng: &mut fastrand::Rng) -> String {
    let [n, m, other] = [rng.u8(..4), rng.u8(..4), rng.u8(..5)];
    let table = match rng.u8(..7) {
        0 => "tree".to_owned(),
        _ => format!("t{}", rng.u8(..5)),
    };
    let (alter, id, schema) = (format!("ALTER TABLE {table}"), rng.u8(..40), rng.choice(["a", "b"]).unwrap());
    let kind = rng.choice(["int", "bigint", "text", "varchar(20)", "numeric", "small", "mood"]).unwrap();
    match rng.u8(..72) {
        0..20 => format!("SELECT write('{table}', {id})"),
        20..25 => format!("UPDATE {table} SET c{n} = '{}' WHERE id::int % 7 = {m} AND id::int < 200", m + 1),
        25..28 => format!("DELETE FROM {table} WHERE id::int = {id}"),
        28..31 => format!("{alter} ADD c{n} {kind} {}", rng.choice(["", "NOT NULL DEFAULT '2'"]).unwrap()),
        31 => format!(
            "{alter} ADD c{n} {}",
            rng.choice(["serial", "int DEFAULT random() * 9", "int GENERATED ALWAYS AS (1) STORED"]).unwrap()
        ),
        32..34 => format!("{alter} DROP c{n} CASCADE"),
        34..37 => format!("{alter} RENAME c{n} TO c{m}"),
        37..40 => format!(
            "{alter} ALTER c{n} TYPE {kind} {}",
            if rng.bool() { format!("USING c{n}::text::{kind}") } else { String::new() }
        ),
        40 => format!("{alter} ALTER id TYPE {}", rng.choice(["int", "bigint"]).unwrap()),
        41..43 => format!(
            "{alter} ALTER c{n} {}",
            rng.choice(["SET NOT NULL", "DROP NOT NULL", "SET DEFAULT '3'", "DROP DEFAULT"]).unwrap()
        ),
        43..47 => {
            format!("CREATE TABLE {schema}.t{other} (id int {}, c{n} {kind})", rng.choice(["", "PRIMARY KEY"]).unwrap())
        }
        47 => format!("CREATE TABLE {schema}.t{other} AS TABLE {table}"),
        48 => format!("DROP TABLE t{other} CASCADE"),
        49..51 => format!("ALTER TABLE t{n} RENAME TO t{other}"),
        51 => format!("{alter} SET SCHEMA {schema}"),
        52 => format!("TRUNCATE {table} CASCADE"),
        53..55 => format!("CREATE {} INDEX i{other} ON {table} (c{n})", rng.choice(["", "UNIQUE"]).unwrap()),
        55 => format!("DROP INDEX i{other} CASCADE"),
        56..58 => format!(
            "{alter} ADD CONSTRAINT k{n} {}",
            rng.choice(["PRIMARY KEY (id)", "CHECK (id <> 7)", "CHECK (id <> 41) NOT VALID"]).unwrap()
        ),
        58..60 => format!("{alter} ADD CONSTRAINT k{n} FOREIGN KEY (id) REFERENCES t{other} ON DELETE CASCADE"),
        60..62 => format!(
            "{alter} DROP CONSTRAINT {} CASCADE",
            if rng.bool() { format!("k{n}") } else { format!("{table}_pkey") }
        ),
        62 => format!("ALTER TYPE mood ADD VALUE '{id}'"),
        63 => format!("ALTER TYPE mood RENAME VALUE '{other}' TO '{id}'"),
        64 => format!(
            "CREATE {} VIEW {schema}.v{n} AS SELECT id FROM {table}",
            rng.choice(["OR REPLACE", "MATERIALIZED"]).unwrap()
        ),
        65 => format!("DROP VIEW v{n}"),
        66..68 => format!("CREATE TABLE {schema}.t{other} PARTITION OF tree FOR VALUES FROM ({id}) TO ({id} + 5)"),
        68 => format!("ALTER TABLE tree DETACH PARTITION t{other}"),
        69 => format!("ALTER TABLE tree ATTACH PARTITION t{other} FOR VALUES FROM ({id}) TO ({id} + 5)"),
        70 => format!("COMMENT ON COLUMN {table}.c{n} IS '{id}'"),
        _ => format!("GRANT SELECT (c{n}) ON {table} TO pg_monitor"),
    }
}

fn transactions(rng: &mut fastrand::Rng, count: usize) -> String {
    let mut script = "SET search_path = a, b, public; SET client_min_messages = error;".to_owned();
    for _ in 0..count {
        script += "BEGIN;";
        for _ in 0..rng.u8(1..5) {
            script += &format!("CALL attempt($${}$$);\n", statement(rng));
        }
        script += if rng.u8(..10) == 0 { "ROLLBACK;" } else { "COMMIT;" };
    }
    script
}

/// `SEED` chooses another run.
fn survive(mut pair: Pair, victims: &[&str], seed: u64) {
    let seed = std::env::var("SEED").map_or(seed, |other| seed + 2 * other.parse::<u64>().unwrap());
    let mut rng = fastrand::Rng::with_seed(seed);
    pair.millrace.until_state("mirror/target", "loading");
    for round in 1..=24 {
        pair.source.sql(&transactions(&mut rng, 12));
        match rng.u8(..4) {
            0 => pair.millrace.restart(rng.choice(victims).unwrap()),
            1 => {
                pair.millrace.until_answering();
                pair.millrace.ok(&["load", "mirror"]);
            }
            _ => {}
        }
        if round % 6 == 0 {
            assert_same(&pair);
        }
    }
    assert_eq!(pair.millrace.conflicts().len(), 0);
}

#[test]
fn in_four_processes_over_kafka() {
    let mut pair = Pair::on(&private_server(), SETUP);
    pair.millrace.serve_apart(&pair.target, &pair.definitions(), &["--queue", &KAFKA.url()]);
    survive(pair, &SERVICES[..3], 0);
}

#[test]
fn in_one_process() {
    survive(Pair::on(&private_server(), SETUP).start(&[]), &["mirror"], 1);
}
