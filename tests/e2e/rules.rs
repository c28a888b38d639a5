//! Subscriptions that filter, reshape and consolidate.

use millrace_rig::{Database, Outcome, SERVICES};
use serde_json::json;

use crate::{ITEMS, KAFKA, Pair, SOURCES, TARGETS, assert_says, deployment, private_server};

const STREAM: &str = "mirror/target";

/// `keys` are the subscription's.
fn definitions(pair: &Pair, keys: &str) -> String {
    let (source, target) = (pair.source.url(), pair.target.url());
    format!(
        "sources.source.url = '{source}'\ndestinations.target.url = '{target}'\n[subscriptions.mirror]\nsource = 'source'\ndestinations = ['target']\n{keys}"
    )
}

pub(crate) fn serve(pair: &mut Pair, keys: &str) {
    pair.millrace.set("MILLRACE_SECRET_MASK", "pepper");
    pair.millrace.serve(&pair.target, &definitions(pair, keys), &[]);
    pair.millrace.wait();
}

fn live(setup: &str, keys: &str) -> Pair {
    let mut pair = Pair::new(setup);
    serve(&mut pair, keys);
    pair
}

fn redefine(pair: &Pair, keys: &str) -> Outcome {
    pair.millrace.define(&definitions(pair, keys), &[])
}

/// SQL for what the mask `pepper` makes of a value, without an extension.
fn masked(value: &str) -> String {
    let pad = |byte: u8| {
        b"pepper".iter().chain(&[0; 58]).map(|key_byte| format!("{:02x}", key_byte ^ byte)).collect::<String>()
    };
    format!(
        "encode(sha256('\\x{}' || sha256('\\x{}' || convert_to({value}::text, 'UTF8'))), 'hex')",
        pad(0x5c),
        pad(0x36)
    )
}

#[track_caller]
fn delivers(pair: &Pair, delivered: &str, selected: &str) {
    pair.millrace.wait();
    assert_eq!(pair.target.sql(delivered), pair.source.sql(selected));
}

#[test]
fn a_table_arrives_in_its_rules_row_schema_and_the_rule_follows_renames() {
    let pair = live(
        "CREATE TABLE customer (id int PRIMARY KEY, email text NOT NULL UNIQUE CHECK (email LIKE '%@%'), region text);
         CREATE TABLE orders (id serial PRIMARY KEY, email text REFERENCES customer (email), region text, total numeric(8, 2), secret text DEFAULT 'hush');
         CREATE INDEX ON orders (total); CREATE VIEW shown AS TABLE orders;
         INSERT INTO customer VALUES (1, E'ann\\t@example.com', 'EU'); INSERT INTO orders VALUES (1, E'ann\\t@example.com', 'EU', 10), (2, NULL, 'US', 5)",
        "new_objects = 'send'
         mask_key = '${secret:mask}'
         rules.customer.mask = ['email']
         rules.orders = { use = 'european', target = 'sales.order', columns = ['id', 'email', 'total'], rename = { total = 'net' }, computed = { gross = 'total * 1.2' }, mask = ['email'] }
         [rule_sets.european]
         where = \"region = 'EU'\"",
    );
    let expected = |table: &str, email: &str, total: &str, region: &str| {
        format!("SELECT id, {}, {total}, {total} * 1.2 FROM {table} WHERE {region} = 'EU' ORDER BY id", masked(email))
    };
    pair.source.sql("INSERT INTO orders VALUES (3, E'ann\\t@example.com', 'EU', 1.05); UPDATE orders SET region = 'EU' WHERE id = 2");
    delivers(
        &pair,
        "SELECT id, email, net, gross FROM sales.order ORDER BY id",
        &expected("orders", "email", "total", "region"),
    );
    assert_eq!(pair.target.sql("SELECT count(*) FROM sales.order JOIN customer USING (email)"), "2");
    assert_says(
        &pair.target.schema_dump(),
        &["FOREIGN KEY (email) REFERENCES public.customer(email)", "USING btree (net)", "PRIMARY KEY (id)"],
    );

    pair.source.sql(
        "DROP VIEW shown; ALTER TABLE orders RENAME email TO contact; ALTER TABLE orders RENAME total TO amount; ALTER TABLE orders RENAME region TO area;
         ALTER TABLE orders ADD later text DEFAULT 'hush'; ALTER TABLE orders RENAME TO sale; ALTER TABLE customer RENAME TO client; ALTER TABLE client ADD age int;
         INSERT INTO client VALUES (2, 'bob@example.com'); INSERT INTO sale VALUES (4, 'bob@example.com', 'EU', 2); UPDATE sale SET area = 'US' WHERE id = 1",
    );
    for reload in [false, true] {
        reload.then(|| pair.millrace.ok(&["load", STREAM]));
        delivers(
            &pair,
            "SELECT id, contact, net, gross FROM sales.order ORDER BY id",
            &expected("sale", "contact", "amount", "area"),
        );
        delivers(
            &pair,
            "TABLE client ORDER BY id",
            &format!("SELECT id, {}, region, age FROM client ORDER BY id", masked("email")),
        );
    }
    let everything = millrace_rig::output(&mut pair.target.program("pg_dump")) + &pair.millrace.log();
    assert!(["example.com", "hush", "pepper"].iter().all(|hidden| !everything.contains(hidden)));

    pair.source.sql("BEGIN; INSERT INTO client VALUES (3, 'cy@example.com'); ALTER TABLE sale DROP area; COMMIT");
    pair.millrace
        .try_wait(&[])
        .expect(1, &["rule for public.sale", "dropped a column or key", "\"region\"", "millrace define"]);
    assert_eq!(pair.target.sql("SELECT count(*) FROM client"), "2");
    pair.millrace.define("rule_sets.european.where = 'id > 2'", &[]).expect(0, &[]);
    delivers(&pair, "SELECT id FROM sales.order ORDER BY id", "SELECT id FROM sale WHERE id > 2 ORDER BY id");
}

#[test]
fn hidden_values_reach_no_queue_but_the_sources_own() {
    let mut pair = Pair::new(
        "CREATE TABLE person (id int PRIMARY KEY, email text, pin text, shown text); INSERT INTO person VALUES (1, 'MASKED1', 'LEFTOUT1', 'PLAIN')",
    );
    let keys = "mask_key = 'LITERALKEY'\nrules.person = { columns = ['id', 'email', 'shown'], mask = ['email'], before_images = true }";
    pair.millrace.serve(
        &pair.target,
        &definitions(&pair, keys),
        &["--queue", &KAFKA.url(), "--topic-prefix", "hidden"],
    );
    pair.millrace.wait();
    pair.target.sql("DELETE FROM person");
    pair.source.sql(
        "ALTER TABLE person ADD later text DEFAULT 'LEFTOUT2'; UPDATE person SET email = 'MASKED2', pin = 'LEFTOUT3'",
    );
    let stopped = pair.millrace.try_wait(&[]);
    stopped.expect(1, &["[row_conflict"]);
    let topic = |kind: &str| {
        let records = KAFKA.records(KAFKA.topics("hidden.").iter().find(|topic| topic.contains(kind)).unwrap());
        // A frame follows a header of 23 bytes.
        let frames = records
            .into_iter()
            .flat_map(|record| lz4_flex::decompress_size_prepended(&record.value.unwrap()[23..]).unwrap());
        String::from_utf8_lossy(&frames.collect::<Vec<u8>>()).into_owned()
    };
    let (log, stream) = (topic(".log."), topic(".stream."));
    assert_says(&log, &["MASKED2", "LEFTOUT2"]);
    assert_says(&stream, &["PLAIN"]);
    let seen =
        [stream, stopped.stderr, pair.millrace.log(), pair.millrace.ok(&["conflicts"]), pair.millrace.ok(&["export"])]
            .concat();
    assert!(
        ["MASKED", "LEFTOUT", "LITERALKEY"].iter().all(|hidden| !seen.contains(hidden)) && !log.contains("LITERALKEY")
    );
    pair.millrace.define(&pair.millrace.ok(&["export"]), &[]).expect(0, &["No definition changes"]);
}

#[test]
fn what_a_rule_cannot_mean_is_refused_at_its_place() {
    let pair = live(
        &format!("{ITEMS} CREATE TABLE twin (); ALTER TABLE item ADD tags int[], ADD word text COLLATE \"und-x-icu\""),
        "",
    );
    for (rule, said) in [
        ("where = 'id > 0 and lower(label) = 1'", &["line 7", "function lower", "id > 0 and >>>lower(label)"][..]),
        ("where = 'id > 0 label'", &["character 8", ">>>label"]),
        ("where = 'id in (select 1)'", &["subquery"]),
        ("where = 'label = ‘a’'", &["U+2018"]),
        ("where = 'id = 1 or lable is null'", &["no column \"lable\"", "\"label\"", "or >>>lable"]),
        ("where = 'id = label'", &["integer and text"]),
        ("where = \"id = 'x'\"", &["cannot be read as integer"]),
        ("where = \"word < 'm'\"", &["collation"]),
        ("where = 'tags = tags'", &["cannot be compared"]),
        ("where = 'id + 1'", &["a condition is needed"]),
        (&format!("where = '{}id = 1'", "(".repeat(5000)), &["nested"]),
        (&format!("where = '{}id = 1'", "id + ".repeat(3000)), &["at most 200"]),
        ("columns = ['label']", &["found by id"]),
        ("mask = ['label']", &["mask_key"]),
        ("rename = { label = 'id' }", &["two columns"]),
        ("use = 'nothing'", &["rule_set \"nothing\""]),
        ("target = 'twin'", &["both public.item and public.twin"]),
        ("target = 'a.b*'", &["is no target"]),
    ] {
        redefine(&pair, &format!("[subscriptions.mirror.rules.item]\n{rule}")).expect(2, said);
    }
    assert!(!pair.millrace.ok(&["export"]).contains("rules"));
}

#[test]
fn a_rule_that_fails_on_a_row_stops_only_its_own_stream() {
    let (pair, other) = (live(ITEMS, "rules.item.computed.share = '100 / id'"), TARGETS.database());
    let plain = format!(
        "destinations.other.url = '{}'\nsubscriptions.plain = {{ source = 'source', destinations = ['other'] }}",
        other.url()
    );
    pair.millrace.define(&plain, &[]).expect(0, &[]);
    pair.source.sql("BEGIN; INSERT INTO item VALUES (6, 'beside'), (0, 'private'); COMMIT");
    pair.millrace
        .try_wait(&["mirror"])
        .expect(1, &["public.item", "division by zero", "millrace load mirror/target --table public.item"]);
    pair.millrace.try_wait(&["plain"]).expect(0, &[]);
    other.assert_equals(&pair.source);
    assert_eq!(pair.target.sql("SELECT count(*) FROM item"), "5");
    pair.source.sql("DELETE FROM item WHERE id = 0");
    pair.millrace.ok(&["load", STREAM, "--table", "item"]);
    delivers(&pair, "TABLE item ORDER BY id", "SELECT *, 100 / id FROM item ORDER BY id");
}

#[test]
fn rules_choose_operations_keys_and_updates() {
    let pair = live(
        &format!(
            "{ITEMS} CREATE UNIQUE INDEX ON item (label); CREATE TABLE fixed AS TABLE item; CREATE TABLE quiet AS TABLE item; ALTER TABLE quiet ADD hits int;
             CREATE TABLE part (id int PRIMARY KEY, code text NOT NULL, item int REFERENCES item ON DELETE CASCADE); INSERT INTO part VALUES (1, 'a', 1)"
        ),
        "rules = { item.deletes = false, fixed.inserts = false, quiet = { columns = ['id', 'label'], skip_unchanged = true }, part = { key = ['code'], columns = ['code', 'item'] } }",
    );
    let sequence = pair.millrace.stream(STREAM)["sequence"].clone();
    pair.source.sql("UPDATE quiet SET hits = 1; DELETE FROM item WHERE id = 5");
    pair.millrace.wait();
    assert_eq!(pair.millrace.stream(STREAM)["sequence"], sequence);
    pair.source.sql(
        "UPDATE part SET code = 'b', id = 2; DELETE FROM item WHERE id > 1; INSERT INTO item VALUES (2, 'again'), (9, 'item 3'); UPDATE item SET id = 4 WHERE id = 9;
         BEGIN; DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (2, 'third'); DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (2, 'fourth'); COMMIT;
         INSERT INTO fixed VALUES (6, 'new'); UPDATE fixed SET label = 'changed' WHERE id > 4; DELETE FROM fixed WHERE id <> 5",
    );
    pair.millrace.wait();
    assert_eq!(
        pair.target.sql("TABLE item ORDER BY id; TABLE fixed; TABLE part"),
        "1|item 1\n2|fourth\n3|item 3\n4|item 3\n5|item 5\n5|changed\nb|1"
    );
    assert_eq!(pair.millrace.conflicts().len(), 0);
    pair.source.sql(
        "ALTER TABLE item ADD n int; UPDATE item SET n = 1; ALTER TABLE item ALTER n SET NOT NULL, ADD CHECK (id < 5)",
    );
    pair.millrace.wait();
    pair.source.sql("ALTER TABLE item ALTER n TYPE bigint");
    pair.millrace.try_wait(&[]).expect(1, &["deletes = false has kept"]);
    pair.millrace.ok(&["resume", STREAM, "--force"]);
    pair.millrace.wait();
    pair.target.sql("DELETE FROM item WHERE id = 1");
    pair.source.sql("UPDATE item SET label = 'missing' WHERE id = 1");
    pair.millrace.try_wait(&[]).expect(1, &["[row_conflict"]);
}

#[test]
fn a_dry_run_counts_what_consolidation_leaves_and_its_end_starts_a_load() {
    let keys = "consolidate = 'in-order'\nrules.item.where = 'id > 1'\n";
    let pair = live(ITEMS, &format!("dry_run = true\n{keys}"));
    let transaction = |first: u8| {
        format!(
            "BEGIN; INSERT INTO item VALUES ({first}0, 'a'), ({first}1, 'b'); UPDATE item SET label = label || '!'; UPDATE item SET label = label || '?';
             DELETE FROM item WHERE id IN ({first}1, {first}, {first} + 2); INSERT INTO item VALUES ({first}, 'back'); COMMIT"
        )
    };
    pair.source.sql(&transaction(2));
    pair.millrace.wait();
    let counts = json!({ "loaded_rows": 4, "inserts": 2, "updates": 2, "deletes": 2, "truncates": 0 });
    assert_eq!(
        (&pair.millrace.stream(STREAM)["dry_run"], pair.target.sql("SELECT to_regclass('item')")),
        (&counts, String::new())
    );
    redefine(&pair, keys).expect(0, &[]);
    pair.millrace.wait();
    pair.source.sql(&transaction(3));
    delivers(&pair, "TABLE item ORDER BY id", "SELECT * FROM item WHERE id > 1 ORDER BY id");
}

#[test]
fn rows_move_in_and_out_of_a_changing_filter_while_services_are_killed() {
    let mut pair = Pair::on(
        &private_server(),
        "CREATE TABLE page (id int PRIMARY KEY, score int, tag text, body text); ALTER TABLE page ALTER body SET STORAGE EXTERNAL;
         INSERT INTO page SELECT n, n % 10, 'a', repeat(md5(n::text), 100) FROM generate_series(1, 40) n;
         CREATE TABLE hit (score int, tag text); CREATE TABLE tree (id int PRIMARY KEY, score int, tag text) PARTITION BY HASH (id);
         CREATE TABLE leaf0 PARTITION OF tree FOR VALUES WITH (MODULUS 2, REMAINDER 0); CREATE TABLE leaf1 PARTITION OF tree FOR VALUES WITH (MODULUS 2, REMAINDER 1)",
    );
    let filters =
        ["score > 4", "score between 2 and 8 and tag <> 'b'", "tag = 'c' or score is null", "true", "score % 2 = 0"];
    let keys = |round: usize| {
        let (filter, consolidate) = (filters[round % filters.len()], ["off", "in-order", "sorted"][round % 3]);
        format!(
            "consolidate = '{consolidate}'\nrules.'*'.where = {filter:?}\nrules.page.computed.long = \"body || tag || {}\"",
            round / 2
        )
    };
    pair.millrace.serve_apart(&pair.target, &definitions(&pair, &keys(0)), &["--queue", &KAFKA.url()]);
    let (mut rng, mut rule) = (fastrand::Rng::with_seed(3), 0);
    for round in 1..=18 {
        let mut script = String::new();
        for _ in 0..60 {
            let ([id, other], score, tag) =
                ([(); 2].map(|()| rng.u8(..50)), rng.u8(..11), rng.choice(['a', 'b', 'c']).unwrap());
            let table = rng.choice(["page", "tree"]).unwrap();
            script += &match rng.u8(..9) {
                0 | 1 => format!("UPDATE {table} SET score = nullif({score}, 10) WHERE id % 12 = {id} % 12;"),
                2 => format!("UPDATE {table} SET tag = '{tag}' WHERE id = {id};"),
                3 => format!(
                    "UPDATE {table} SET id = {other} WHERE id = {id} AND NOT EXISTS (SELECT FROM {table} WHERE id = {other});"
                ),
                4 => format!("DELETE FROM {table} WHERE id = {id};"),
                5 => format!(
                    "INSERT INTO page VALUES ({id}, {score}, '{tag}', repeat('{other}', 2000)) ON CONFLICT DO NOTHING; INSERT INTO tree VALUES ({id}, {score}, '{tag}') ON CONFLICT DO NOTHING;"
                ),
                6 => format!("INSERT INTO hit VALUES ({score}, '{tag}'), ({score}, '{tag}');"),
                7 => format!(
                    "UPDATE hit SET score = {score} WHERE score = {id} % 10; DELETE FROM hit WHERE score = {other};"
                ),
                _ => "COMMIT; BEGIN;".into(),
            };
        }
        pair.source.sql(&format!("BEGIN; {script} COMMIT"));
        if rng.bool() {
            pair.millrace.restart(rng.choice(&SERVICES[..3]).unwrap());
        }
        if rng.u8(..3) == 0 {
            rule += 1;
            redefine(&pair, &keys(rule)).expect(0, &[]);
        }
        if round % 3 == 0 {
            let filter = filters[rule % filters.len()];
            let query = |page: &str, filter: &str| {
                format!(
                    "SELECT id, score, tag, md5(body), md5({page}) FROM page WHERE {filter} ORDER BY id; SELECT * FROM hit WHERE {filter} ORDER BY 1, 2; SELECT * FROM tree WHERE {filter} ORDER BY id"
                )
            };
            delivers(&pair, &query("long", "true"), &query(&format!("body || tag || {}", rule / 2), filter));
        }
    }
    assert!(rule > 3 && pair.millrace.conflicts().is_empty());
}

#[test]
fn three_databases_with_the_same_ids_fill_one_masked_copy_and_migrate_at_different_times() {
    const NAMES: [&str; 3] = ["eu", "us", "asia"];
    let (sources, target) = ([(); 3].map(|()| SOURCES.database()), TARGETS.database());
    let mut text = format!("destinations.report.url = '{}'\nrule_sets.private.mask = ['email']\n", target.url());
    for (name, source) in NAMES.iter().zip(&sources) {
        source.sql(&format!(
            "CREATE TYPE tier AS ENUM ('basic'); CREATE TABLE customer (id serial PRIMARY KEY, email text UNIQUE, nick text NOT NULL, fax text, tier tier);
             CREATE INDEX ON customer (nick); CREATE TABLE purchase (id int PRIMARY KEY, customer int REFERENCES customer, total int); CREATE TABLE scrap (n int);
             INSERT INTO customer (email, nick, fax) VALUES ('ann@example.com', '{name}', '1'), ('{name}@example.com', 'own', '2');
             INSERT INTO purchase VALUES (1, 1, 10); INSERT INTO scrap VALUES (1)"
        ));
        text += &format!(
            "sources.{name}.url = '{}'\nsubscriptions.{name} = {{ source = '{name}', destinations = ['report'], source_column = 'origin', \
             mask_key = 'pepper', new_objects = 'send', rules.customer.use = 'private' }}\n",
            source.url()
        );
    }
    let mut millrace = deployment();
    millrace.serve(&target, &text, &[]);
    let compare = |source: &Database, name: &str| {
        for table in source.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").lines() {
            let columns = source.sql(&format!("SELECT string_agg(attname, ', ') FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"));

            let copied =
                source.sql(&format!("SELECT {} FROM {table} ORDER BY 1", columns.replace("email", &masked("email"))));
            assert_eq!(
                target.sql(&format!("SELECT {columns} FROM {table} WHERE origin = '{name}' ORDER BY 1")),
                copied,
                "{table} of {name}"
            );
        }
    };
    let has = |table: &str, column: &str| target.try_sql(&format!("SELECT {column} FROM {table}")).is_ok();
    for (step, migrating) in sources.iter().enumerate() {
        millrace.wait();
        assert!(has("customer", "fax, nick") && has("scrap", "n"));
        migrating.sql(&format!(
            "ALTER TABLE customer ADD score int NOT NULL DEFAULT {step}, DROP fax; ALTER TABLE customer RENAME nick TO handle; DROP TABLE scrap;
             ALTER TYPE tier ADD VALUE 'gold'; ALTER TABLE purchase ALTER total TYPE numeric(8, 2) USING total / 4.0;
             CREATE TABLE refund (id int PRIMARY KEY, purchase int REFERENCES purchase); INSERT INTO refund VALUES (1, 1); UPDATE customer SET tier = 'gold'"
        ));
        millrace.wait();
        for (name, source) in NAMES.iter().zip(&sources) {
            source.sql(&format!("INSERT INTO purchase VALUES ({step} + 2, 2, 7); UPDATE customer SET email = 'new{step}@example.com' WHERE id = 2"));
            millrace.wait();
            compare(source, name);
        }
    }
    assert!(!has("customer", "fax") && !has("customer", "nick") && !has("scrap", "n"));
    sources[0].sql("TRUNCATE purchase CASCADE");
    millrace.ok(&["load", "us"]);
    millrace.wait();
    for (name, source) in NAMES.iter().zip(&sources) {
        compare(source, name);
    }
    assert_eq!(target.sql("SELECT count(DISTINCT email), count(*) FROM customer"), "2|6");
    let keys = [
        "PRIMARY KEY (id, origin)",
        "UNIQUE (email, origin)",
        "FOREIGN KEY (customer, origin) REFERENCES public.customer(id, origin)",
        "btree (handle)",
    ];
    assert_says(&target.schema_dump(), &keys);
}

#[test]
fn a_table_that_comes_under_a_rule_is_transformed_by_it_and_stays_so() {
    let keys = "mask_key = 'pepper'\nrules.o = { mask = ['e'], where = 'v > 0' }\nrules.tree.columns = ['id']\n";
    let pair = live(
        "CREATE TABLE o (id int PRIMARY KEY, v int, e text); CREATE TABLE tree (id int, e text) PARTITION BY LIST (id)",
        keys,
    );
    pair.source.sql(
        "CREATE TABLE n (LIKE o INCLUDING ALL); INSERT INTO n VALUES (1, 0, 'a'), (2, 1, 'b'), (3, 0, 'c'); DROP TABLE o; ALTER TABLE n RENAME TO o;
         UPDATE o SET v = 1 WHERE id = 1; CREATE TABLE leaf (LIKE tree); INSERT INTO leaf VALUES (1, 'x'); ALTER TABLE tree ATTACH PARTITION leaf DEFAULT",
    );
    let selected = |table: &str| {
        format!("SELECT id, v, {} FROM {table} WHERE v > 0 ORDER BY id; SELECT id FROM tree", masked("e"))
    };
    delivers(&pair, "TABLE o ORDER BY id; TABLE tree", &selected("o"));
    pair.source.sql("ALTER TABLE o RENAME TO p");
    for dry_run in [true, false] {
        pair.millrace.wait();
        redefine(&pair, &format!("dry_run = {dry_run}\n{keys}")).expect(0, &[]);
    }
    pair.millrace.try_wait(&[]).expect(1, &["[table_has_rows"]);
    pair.millrace.ok(&["load", STREAM]);
    delivers(&pair, "TABLE p ORDER BY id; TABLE tree", &selected("p"));
}

#[test]
fn sources_that_share_a_table_may_differ_in_types_keys_and_rules() {
    let (sources, target, mut millrace) = ([SOURCES.database(), SOURCES.database()], TARGETS.database(), deployment());
    sources[0].sql("CREATE TABLE c (id int PRIMARY KEY, v int UNIQUE, s varchar(5), n numeric(6, 2)); INSERT INTO c VALUES (1, 1, 'a', 1.25)");
    sources[1].sql("CREATE TABLE c (id bigint CONSTRAINT other PRIMARY KEY, v int CONSTRAINT twin UNIQUE, s varchar(5), n numeric(6, 4)); INSERT INTO c VALUES (1e10, 1, 'b', 1.2345)");
    let definitions = |rule: &str| {
        let each = |(name, source): (&str, &Database)| {
            format!(
                "sources.{name}.url = '{}'\nsubscriptions.{name} = {{ source = '{name}', destinations = ['t'], source_column = 'origin', mask_key = 'k', rules.c = {{ {rule} }} }}\n",
                source.url()
            )
        };
        format!(
            "destinations.t.url = '{}'\n{}",
            target.url(),
            ["a", "b"].into_iter().zip(&sources).map(each).collect::<String>()
        )
    };
    millrace.serve(&target, &definitions("mask = ['v']"), &[]);
    millrace.wait();
    millrace.define(&definitions("computed.z = 'v * 2'"), &[]).expect(0, &[]);
    for (migrating, change) in [
        (0, "ALTER TABLE c ALTER s TYPE text; UPDATE c SET s = repeat('x', 30)"),
        (1, "ALTER TABLE c ALTER s TYPE varchar(10)"),
        (0, "ALTER TABLE c DROP CONSTRAINT c_v_key; INSERT INTO c VALUES (2, 1, 'y'); CREATE UNIQUE INDEX ON c (s)"),
        (1, "INSERT INTO c VALUES (2, 2, 'b'); CREATE UNIQUE INDEX by_n ON c (n)"),
        (0, "CREATE UNIQUE INDEX on_n ON c (n)"),
        (1, "DROP INDEX by_n; UPDATE c SET n = 1"),
        (0, "ALTER TABLE c DROP CONSTRAINT c_pkey, ADD PRIMARY KEY (id, v); INSERT INTO c VALUES (2, 3, 'z')"),
        (1, "UPDATE c SET n = 2; ALTER TABLE c DROP CONSTRAINT other, ADD PRIMARY KEY (id, v), ALTER s TYPE text"),
    ] {
        millrace.wait();
        sources[migrating].sql(change);
        millrace.wait();
        for (name, source) in ["a", "b"].iter().zip(&sources) {
            let copied = target.sql(&format!("SELECT id, v, s, n, z FROM c WHERE origin = '{name}' ORDER BY 1, 2"));
            assert_eq!(copied, source.sql("SELECT *, v * 2 FROM c ORDER BY 1, 2"), "{change}");
        }
    }
    assert_says(&target.schema_dump(), &["PRIMARY KEY (id, v, origin)", "v integer"]);
}

#[test]
fn without_event_triggers_a_rule_still_follows_renames() {
    let mut pair = Pair::new("");
    let role = crate::privileges::plain_role(&pair.source);
    pair.source.sql(&format!("ALTER ROLE {role} REPLICATION; SET ROLE {role}; {ITEMS}"));
    let text = definitions(&pair, "mask_key = 'pepper'\nrules.item.mask = ['label']");
    pair.millrace.serve(&pair.target, &text.replacen(&pair.source.url(), &pair.source.url_as(&role), 1), &[]);
    pair.millrace.wait();
    pair.source.sql("ALTER TABLE item RENAME label TO title; INSERT INTO item VALUES (6, 'six')");
    delivers(&pair, "TABLE item ORDER BY id", &format!("SELECT id, {} FROM item ORDER BY id", masked("title")));
    pair.source.sql("ALTER TABLE item RENAME TO thing; INSERT INTO thing VALUES (7, 'seven')");
    delivers(&pair, "TABLE thing ORDER BY id", &format!("SELECT id, {} FROM thing ORDER BY id", masked("title")));
}
