//! Tables and columns that change, by each rule and through kills.

use millrace_rig::{output, until};

use super::{Both, STREAMS, stops_with};
use crate::{ITEMS, Pair, SOURCES};

/// One transaction: rows, a schema change, and rows again. No replay of any part of it would go unnoticed.
fn migration(rng: &mut fastrand::Rng, number: u32) -> String {
    let rows = format!(
        "INSERT INTO tick VALUES ({number}); UPDATE a SET n = n + 1; INSERT INTO b (id, n) SELECT max(id) + 1, 0 FROM b;"
    );
    let change = match rng.u8(..7) {
        0 => format!("ALTER TABLE a ADD c{number} int NOT NULL DEFAULT {number}"),
        1 => "ALTER TABLE a RENAME TO t; ALTER TABLE b RENAME TO a; ALTER TABLE t RENAME TO b".into(),
        2 => "ALTER TABLE a RENAME n TO t; ALTER TABLE a RENAME m TO n; ALTER TABLE a RENAME t TO m".into(),
        3 => format!("ALTER TABLE a DROP m, ADD m int DEFAULT {number}"),
        4 => format!(
            "DROP TABLE IF EXISTS c; CREATE TABLE c (id int, v text UNIQUE); INSERT INTO c VALUES ({number}, 'v'); ALTER TABLE c ADD PRIMARY KEY (id)"
        ),
        5 => format!("ALTER TABLE b ALTER n TYPE {} USING n + 1", ["int", "bigint", "numeric(12,2)"][rng.usize(..3)]),
        _ => format!("CREATE INDEX i{number} ON a (n, m)"),
    };
    format!("BEGIN; {rows} {change}; {rows} COMMIT;")
}

#[test]
fn random_migrations_amid_rows_take_effect_once_through_kills() {
    let mut both = Both::live(
        "CREATE TABLE tick (n int); CREATE TABLE a (id int PRIMARY KEY, n int, m int); CREATE TABLE b (LIKE a INCLUDING ALL);
         INSERT INTO a VALUES (1, 1, 2); INSERT INTO b VALUES (1, 3, 4)",
    );
    let mut rng = fastrand::Rng::with_seed(std::env::var("SEED").map_or(9, |seed| seed.parse().unwrap()));
    let mut watcher = both.others[0].session();
    for round in 0..12 {
        let had: u32 = watcher.sql("SELECT count(*) FROM tick").parse().unwrap();
        both.pair.source.sql(&(0..4).map(|number| migration(&mut rng, 4 * round + number)).collect::<String>());
        // An odd count is that of a transaction which has come as far as its schema change.
        let awaited = format!("SELECT count(*) >= {} FROM tick", had + 1 + 2 * rng.u32(..4));
        until(&awaited, || watcher.sql(&awaited) == "1");
        both.pair.millrace.restart("all");
    }
    both.converges();
    assert_eq!(both.pair.millrace.conflicts().len(), 0);
    for table in ["a", "b", "c"] {
        let columns = format!(
            "SELECT string_agg(attname, ',' ORDER BY attnum) FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"
        );
        for other in &both.others {
            assert_eq!(other.columns(table), both.pair.source.sql(&columns));
        }
    }
    let indexes = both.pair.source.sql("SELECT count(*) FROM pg_indexes WHERE indexname ~ '^i[0-9]'");
    let query = "SELECT count(DISTINCT index_name) FROM information_schema.statistics WHERE table_schema = database() AND index_name LIKE 'i%'";
    assert_eq!(both.others[0].sql(query), indexes);
    assert_eq!(
        both.others[1].sql("SELECT count(*) FROM sqlite_schema WHERE type = 'index' AND name LIKE 'i%'"),
        indexes
    );
}

#[test]
fn pgbench_partitions_enums_and_passthrough_follow() {
    let both =
        Both::live("CREATE TYPE mood AS ENUM ('glad'); CREATE TABLE day (mood mood); INSERT INTO day VALUES ('glad')");
    let Pair { millrace, source, .. } = &both.pair;
    output(source.program("pgbench").args(["-iq", "-Idt", "--partitions=2"]));
    source.sql(
        "INSERT INTO pgbench_accounts SELECT n * 1000, 1, n, '' FROM generate_series(1, 100) n; ALTER TYPE mood RENAME VALUE 'glad' TO 'happy'",
    );
    output(source.program("pgbench").args(["-iq", "-Ip"]));
    source
        .sql("UPDATE pgbench_accounts SET abalance = 1; ALTER TABLE pgbench_accounts ADD note text DEFAULT 'it''s \\'");
    both.converges();
    both.expect("SELECT count(*), sum(abalance), min(note) FROM pgbench_accounts", "100|100|it's \\");
    assert!(
        both.others.iter().all(|other| other.try_sql("INSERT INTO pgbench_accounts_1 (aid) VALUES (1000)").is_err())
    );

    millrace.ok(&["passthrough", "s", "--sql", "CREATE TABLE own (n int); INSERT INTO own VALUES (1)"]);
    both.expect("SELECT n FROM own", "1");
    millrace.run(&["passthrough", STREAMS[1], "--sql", "VACUUM INTO 'outside.db'"]);
    let sequence = stops_with(&both.pair, STREAMS[1], &["it has VACUUM"]);
    millrace.ok(&["skip", STREAMS[1], "--sequence", &sequence]);

    source.sql("CREATE SCHEMA sales; CREATE TABLE sales.day (n int); CREATE TABLE sales_day (n int)");
    both.stop_with(&["sales.day", "public.sales_day", "would fill sales_day"]);

    // A rule is the remedy, although its signal lies behind the fault.
    let mut rules = "rules.'sales.day'.target = 'sales.days'\n".to_owned();
    let mut remedy = |rule: &str| {
        rules += rule;
        millrace.define(&both.definitions("", &rules), &[]).expect(0, &[]);
        millrace.ok(&["resume", "s"]);
        millrace.wait();
    };
    remedy("");
    source.sql("ALTER TABLE sales_day ADD \"N\" float8; INSERT INTO sales_day VALUES (1, 2)");
    both.stop_with(&["column names n and N", "rename"]);
    remedy("rules.sales_day.rename.N = 'big'\n");
    both.expect("SELECT n FROM sales_day WHERE big = 2", "1");
    source.sql("ALTER TABLE sales.day ADD ratio float8; INSERT INTO sales.day VALUES (3, 'NaN')");
    both.stop_with(&["ratio", "is NaN"]);
    remedy("rules.'sales.day'.columns = ['n']\n");
    both.expect("SELECT * FROM sales_days", "3");

    source
        .sql("CREATE TABLE pair (a varchar(9), b text, PRIMARY KEY (a, b)); ALTER TABLE pair ALTER a TYPE varchar(20)");
    millrace.wait();
    both.sql("ALTER TABLE pair ADD c int");
    source.sql("ALTER TABLE pair RENAME a TO c");
    both.stop_with(&["RENAME COLUMN", "uplicate column"]);
}

#[test]
fn each_ddl_rule_holds() {
    let tables = ["kept", "ignored", "stopped"];
    let both = Both::new(&tables.map(|name| ITEMS.replace("item ", &format!("{name} "))).concat());
    let both = both.start("", "rules = { kept.ddl = 'keep', ignored.ddl = 'ignore', stopped.ddl = 'stop' }");
    let Pair { millrace, source, .. } = &both.pair;
    millrace.wait();
    source.sql(
        "ALTER TABLE kept DROP label; ALTER TABLE kept ADD label int; TRUNCATE kept; INSERT INTO kept VALUES (6, 6); DROP TABLE kept;
         CREATE TABLE kept (n int); INSERT INTO kept VALUES (1);
         ALTER TABLE ignored RENAME label TO title; ALTER TABLE ignored ADD more int; INSERT INTO ignored VALUES (6, 'six', 6)",
    );
    millrace.wait();
    both.expect("SELECT * FROM kept", "1");
    both.expect("SELECT * FROM ignored WHERE label = 'six'", "6|six");
    let aside = both.others[1].sql("SELECT name FROM sqlite_schema WHERE name LIKE 'kept_kept_%'");
    both.expect(&format!("SELECT count(*), count(label_kept_2), sum(label) FROM {aside}"), "6|5|6");

    source.sql("BEGIN; DELETE FROM stopped WHERE id = 1; ALTER TABLE stopped ADD more int; UPDATE stopped SET more = 1; COMMIT");
    both.stop_with(&["[ddl_held", "ADD COLUMN"]);
    both.expect("SELECT count(*) FROM stopped", "5");
    both.others[0].sql("ALTER TABLE stopped ADD more bigint");
    millrace.ok(&["resume", STREAMS[0]]);
    millrace.ok(&["resume", STREAMS[1], "--force"]);
    millrace.wait();
    both.expect("SELECT sum(more) FROM stopped", "4");
}

#[test]
fn two_sources_fill_one_table_under_rules() {
    let (both, second) = (Both::new(ITEMS), SOURCES.database());
    second.sql(ITEMS);
    let shared = "source_column = 'origin'\nrules.item = { where = 'id > 1', rename = { label = 'name' } }\n";
    let more = format!(
        "{shared}[sources.second]\nurl = '{}'\n[subscriptions.t]\nsource = 'second'\ndestinations = ['mariadb', 'sqlite']\n{shared}",
        second.url()
    );
    let both = both.start("", &more);
    let Pair { millrace, source, .. } = &both.pair;
    millrace.wait();
    second.sql("ALTER TABLE item ADD n int DEFAULT 7; UPDATE item SET label = 'x' WHERE id = 2");
    source.sql("TRUNCATE item; INSERT INTO item VALUES (2, 'own')");
    millrace.wait();
    both.expect(
        "SELECT origin, name, n FROM item WHERE id < 4 ORDER BY origin, id",
        "second|x|7\nsecond|item 3|7\nsource|own|NULL",
    );
    millrace.run(&["diff", "t"]).expect(0, &[]);
}

#[test]
fn without_event_triggers_changed_tables_are_loaded() {
    let both = Both::live(&format!("{ITEMS} CREATE TABLE other (n int); INSERT INTO other VALUES (1)"));
    let source = &both.pair.source;
    source.sql(
        "SET session_replication_role = replica; SELECT format('ALTER EVENT TRIGGER %I DISABLE', evtname) FROM pg_event_trigger \\gexec
         ALTER TABLE item ADD n int DEFAULT 3; ALTER TABLE item RENAME label TO name; INSERT INTO item VALUES (6, 'six', 6);
         ALTER TABLE item RENAME TO t; ALTER TABLE other RENAME TO item; ALTER TABLE t RENAME TO other; INSERT INTO item VALUES (2)",
    );
    both.converges();
}
