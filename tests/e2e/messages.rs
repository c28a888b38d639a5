//! Each common mistake gives one message with the remedy, and leaves nothing behind.

use millrace_rig::{Database, Outcome, Postgres, Server, free_port, output};

use crate::{ITEMS, Pair, SOURCES, TARGETS, deployment, private_server, removal::traces};

fn mirror(source_url: &str, target_url: &str) -> Outcome {
    let outcome = deployment().run(&["mirror", source_url, target_url, "--listen", "127.0.0.1:0"]);
    assert_eq!(outcome.stderr.lines().count(), 1, "{outcome:?}");
    outcome
}

/// Puts rules before the one that trusts everybody, and waits until `role` is refused without a password.
pub(crate) fn require(database: &Database, role: &str, rules: &str) {
    let file = database.server.0.folder.join("data/pg_hba.conf");
    std::fs::write(file, format!("{rules}\nhost all postgres 127.0.0.1/32 trust\n")).unwrap();
    output(database.program("psql").args(["-Xc", "SELECT pg_reload_conf()"]));
    let refused = || !database.program("psql").args(["-Xw", "-U", role, "-c", ""]).output().unwrap().status.success();
    millrace_rig::until("the rules hold", refused);
}

#[test]
fn a_wrong_password() {
    let mut pair =
        Pair::on(&private_server(), &format!("{ITEMS} CREATE ROLE reader SUPERUSER LOGIN PASSWORD 'r1ght/@%'"));
    require(&pair.source, "reader", "host all reader 127.0.0.1/32 scram-sha-256");
    let refusal = mirror(&pair.source.url_as("reader:hunter2"), &pair.target.url());
    refusal.expect(3, &["source", "[login_failed, SQLSTATE 28P01]", "Correct the user or the password"]);
    assert!(!refusal.stderr.contains("hunter2"));

    // A running service says it once, and goes on by itself when the secret is corrected.
    pair.millrace.write("shop", "hunter2\n");
    let definitions = pair.definitions().replacen("postgres@", "reader:${secret:shop}@", 1);
    pair.millrace.serve(&pair.target, &definitions, &["--secrets-dir", "."]);
    pair.millrace.try_wait(&[]).expect(1, &["stopped", "[login_failed, SQLSTATE 28P01]"]);
    pair.millrace.write("shop", "r1ght/@%\r\n");
    pair.millrace.until_state("mirror/target", "live");
    pair.converges();
    let log = pair.millrace.log();
    assert!(
        log.matches("password authentication failed").count() == 1
            && !log.contains("hunter2")
            && !log.contains("r1ght"),
        "{log}"
    );
}

#[test]
fn keys_and_values_variables_and_a_password_file() {
    use std::os::unix::fs::PermissionsExt;

    let role = r"CREATE ROLE reader SUPERUSER LOGIN PASSWORD 'hunter: ''é\&'";
    let mut pair = Pair::on(&private_server(), &format!("{ITEMS} {role}"));
    require(&pair.source, "reader", "host all reader 127.0.0.1/32 scram-sha-256");
    let (port, name, target) = (pair.source.server.0.port, pair.source.name.clone(), pair.target.url());
    pair.millrace.set("PGUSER", "reader");
    pair.millrace.set("PGPORT", &port.to_string());
    let source = format!("host=127.0.0.1 dbname = '{name}' keepalives=1");
    pair.millrace.write(".pgpass", format!("other:*:*:*:no\r\n127.0.0.1:{port}:*:reader:hunter\\: 'é\\\\&\r\n"));
    let file = pair.millrace.folder().join(".pgpass");
    let allow = |mode| std::fs::set_permissions(&file, PermissionsExt::from_mode(mode)).unwrap();
    allow(0o644);
    pair.millrace.run(&["mirror", &source, &target, "--listen", "127.0.0.1:0"]).expect(3, &[".pgpass", "chmod 600"]);
    allow(0o600);
    pair.millrace.mirror(&source, &target, &[]);
    pair.converges();

    pair.millrace.stop("mirror");
    std::fs::remove_file(&file).unwrap();
    pair.millrace.mirror(&format!(r"{source} password='hunter: \'é\\&'"), &target, &[]);
    pair.source.sql("DELETE FROM item WHERE id = 1");
    pair.converges();
    assert!(![pair.millrace.log(), pair.millrace.ok(&["export"])].concat().contains("hunter"));
}

#[test]
fn an_unreachable_host() {
    let (pair, nowhere) = (Pair::new(ITEMS), format!("postgres://u:hunter2@127.0.0.1:{}/d", free_port()));
    for (side, refusal) in
        [("source", mirror(&nowhere, &pair.target.url())), ("target", mirror(&pair.source.url(), &nowhere))]
    {
        refusal.expect(3, &[side, "cannot connect to 127.0.0.1", "Check the host and port"]);
        assert!(!refusal.stderr.contains("hunter2"));
    }
    assert_eq!(traces(&pair.source), "");
}

#[test]
fn a_server_that_is_not_set_up_for_logical_replication() {
    let target = TARGETS.database();
    for (setting, phrases) in [
        (
            "wal_level=replica",
            ["wal_level = replica", "ALTER SYSTEM SET wal_level = logical", "rds.logical_replication"],
        ),
        ("max_replication_slots=1", ["1 free", "max_replication_slots", "pg_drop_replication_slot"]),
        ("max_wal_senders=0", ["WAL sender", "max_wal_senders", "restart"]),
    ] {
        let source = Postgres::start(&[setting]).existing("postgres");
        mirror(&source.url(), &target.url()).expect(3, &phrases);
        assert_eq!(traces(&source), "");
    }
}

#[test]
fn a_pooler_in_the_way() {
    let pair = Pair::new(ITEMS);
    let pooler = Server::start("pgbouncer", &[&SOURCES.0.port.to_string()]);
    let pooled = format!("postgres://postgres@127.0.0.1:{}/{}", pooler.port, pair.source.name);
    mirror(&pooled, &pair.target.url()).expect(3, &["[pooler_in_the_way", "direct address"]);
}

#[test]
fn a_publication_for_all_tables() {
    let pair = Pair::new(&format!("{ITEMS} CREATE PUBLICATION theirs FOR ALL TABLES"));
    mirror(&pair.source.url(), &pair.target.url()).expect(3, &["theirs", "--allow-all-tables-publication"]);
    assert_eq!(traces(&pair.source), "theirs");
    pair.start(&["--allow-all-tables-publication"]).converges();
}

#[test]
fn a_misspelt_key() {
    let millrace = deployment();
    millrace.write("typo.toml", "[destinations.replica]\nurl = \"null:\"\non_confict = \"stop\"\n");
    let phrases = ["typo.toml, line 3", "on_confict = \"stop\"", "did you mean `on_conflict`"];
    millrace.run(&["define", "-f", "typo.toml"]).expect(2, &phrases);
    millrace.run(&["serve", "-f", "typo.toml", "--store", "postgres://u@127.0.0.1/d"]).expect(2, &phrases);
}

#[test]
fn a_target_table_with_other_columns() {
    let pair = Pair::new(ITEMS);
    pair.target.sql("CREATE TABLE item (id smallint PRIMARY KEY, title text NOT NULL)");
    let pair = pair.start(&[]);
    let phrases = [
        "public.item",
        "lacks the column label",
        "id is smallint",
        "title needs a value",
        "millrace resume mirror/target",
    ];
    pair.millrace.try_wait(&[]).expect(1, &phrases);
    assert_eq!(pair.millrace.log().matches("other columns").count(), 1);
    pair.target.sql("DROP TABLE item");
    pair.millrace.ok(&["resume", "mirror/target"]);
    pair.converges();
}

#[test]
fn a_mirror_run_again_with_another_source_or_queue() {
    let mut pair = Pair::live(ITEMS);
    pair.millrace.stop("mirror");
    let other = SOURCES.database();
    let again = |source: &Database, queue: &str| {
        pair.millrace.run(&["mirror", &source.url(), &pair.target.url(), "--listen", "127.0.0.1:0", "--queue", queue])
    };
    again(&other, "millrace-data").expect(3, &["mirrors another database", &pair.source.url()]);
    again(&pair.source, "elsewhere").expect(3, &["millrace-data", "Start with that queue"]);
    assert!(traces(&other).is_empty() && !pair.millrace.folder().join("elsewhere").exists());
    pair.source.sql("INSERT INTO item VALUES (6, 'while it was stopped')");
    pair.millrace.restart("mirror");
    pair.converges();
}

#[test]
fn a_target_that_is_the_source() {
    let mut pair = Pair::on(&private_server(), ITEMS);
    pair.millrace.mirror(&pair.source.url(), &pair.source.url(), &[]);
    pair.millrace.try_wait(&[]).expect(1, &["[destination_is_source"]);
    pair.millrace.run(&["load", "mirror"]);
    pair.millrace.try_wait(&[]).expect(1, &["[destination_is_source"]);
    assert_eq!(pair.source.sql("SELECT count(*) FROM item"), "5");
}

#[test]
fn wrong_usage_and_an_absent_api() {
    let millrace = deployment();
    millrace.run(&["status"]).expect(3, &["no Millrace API answers", "--api"]);
    millrace.run(&["wait", "--timeout", "0.2"]).expect(1, &["timed out"]);
    millrace.run(&["serve"]).expect(2, &["--store"]);
    millrace.run(&["serve", "--store", "postgres://u@127.0.0.1/d", "--listen", "0.0.0.0:0"]).expect(2, &["--token"]);
    millrace
        .run(&["serve", "--store", "postgres://u@127.0.0.1/d", "--queue", "broker:9092"])
        .expect(2, &["kafka://HOST:PORT"]);
    let refusal = millrace.run(&["mirror", "mysql://u:hunter2@h/d", "postgres://u@h/d"]);
    refusal.expect(2, &["postgres://"]);
    assert!(!refusal.stderr.contains("hunter2"));
}
