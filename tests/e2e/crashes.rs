//! Whole and once, whichever process dies or hangs.

use std::{
    collections::BTreeSet,
    process::Stdio,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use millrace_rig::{Database, Deployment, Other, Process, SERVICES, Session, until};

use crate::{KAFKA, MARIADB, Pair, Stop, private_server};

const STREAM: &str = "mirror/target";

const BANK: &str = "
    CREATE TABLE account (id int PRIMARY KEY, balance bigint NOT NULL);
    CREATE TABLE history (token uuid, payer int REFERENCES account, amount int);
    CREATE TABLE archive (id int PRIMARY KEY, filler text);
    INSERT INTO account SELECT n, 1000 FROM generate_series(1, 500) n;
    INSERT INTO archive SELECT n, repeat(md5(n::text), 10) FROM generate_series(1, 120000) n";

const TRANSFER: &str = r"
\set a random(1, 250)
\set b random(251, 500)
\set amount random(-50, 50)
\set archived random(1, 120000)
BEGIN;
UPDATE account SET balance = balance - :amount WHERE id = :a;
UPDATE archive SET filler = :amount WHERE id = :archived;
INSERT INTO history VALUES (gen_random_uuid(), :a, :amount);
UPDATE account SET balance = balance + :amount WHERE id = :b;
COMMIT;
";

/// Money is neither made nor lost, and the history accounts for every balance.
const BOOKS: &str = "SELECT sum(balance), sum(CASE WHEN id <= 250 THEN balance END) + (SELECT coalesce(sum(amount), 0) FROM history) FROM account";

/// Large enough to travel in several parts, and wrong wherever it is cut.
const LARGE_TRANSFER: &str = "
    BEGIN; UPDATE account SET balance = balance - 7 WHERE id = 1;
    INSERT INTO history SELECT gen_random_uuid(), 1, (n = 1)::int * 7 FROM generate_series(1, 25000) n;
    UPDATE account SET balance = balance + 7 WHERE id = 500; COMMIT";

fn start_transfers(pair: &Pair) -> Process {
    pair.millrace.write("transfer.sql", TRANSFER);
    let mut pgbench = pair.source.program("pgbench");
    pgbench.args(["-n", "-c2", "-R100", "-T900", "-f", "transfer.sql"]).current_dir(pair.millrace.folder());
    Process(pgbench.stdout(Stdio::null()).spawn().unwrap())
}

/// Audits the target all the while that `faults` runs.
fn audited(mut reader: Session, faults: impl FnOnce()) {
    let (over, audits) = (AtomicBool::new(false), AtomicU64::new(0));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(Relaxed) {
                assert_eq!(reader.sql(BOOKS), "500000|250000");
                audits.fetch_add(1, Relaxed);
                // Leaves the cores to those that it watches.
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
        });
        let _stop = Stop(&over);
        faults();
    });
    assert!(audits.load(Relaxed) > 20);
}

fn until_delivering(source: &Database, mut target: Session) {
    let committed: u64 = source.sql("SELECT count(*) FROM history").parse().unwrap();
    until("a new transfer arrives", || target.sql("SELECT count(*) FROM history").parse::<u64>().unwrap() > committed);
}

/// A reader of the destination: `other`, or else the pair's target.
fn reader(target: &Database, other: Option<&Other>) -> Session {
    other.map_or_else(|| target.session(), Other::session)
}

fn assert_settled(pair: &Pair, other: Option<&Other>) {
    pair.source.until("SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'pgbench')");
    pair.millrace.wait();
    other.map_or_else(|| pair.target.assert_equals(&pair.source), |other| other.assert_equals(&pair.source));
    assert_eq!(reader(&pair.target, other).sql("SELECT count(*) - count(DISTINCT token) FROM history"), "0");
    assert_eq!(pair.millrace.conflicts().len(), 0);
}

/// Kills each of `victims` in turn, each time that the load has moved, until all have died `rounds` times.
fn kill_during_load(millrace: &mut Deployment, victims: &[&str], rounds: usize) {
    let mut seen = BTreeSet::new();
    for victim in victims.iter().cycle().take(rounds * victims.len()) {
        until("the load moves", || {
            let stream = millrace.stream(STREAM);
            if stream["state"] == "live" {
                millrace.ok(&["load", STREAM]);
                seen.clear();
            }
            stream["state"] == "loading" && seen.insert(stream["load"]["rows"].to_string())
        });
        millrace.restart(victim);
    }
}

fn survive_kills(mut pair: Pair, other: Option<&Other>, victims: &[&str], rounds: usize) {
    let transfers = start_transfers(&pair);
    kill_during_load(&mut pair.millrace, victims, rounds);
    pair.millrace.wait();

    let Pair { millrace, source, target } = &mut pair;
    let mut rng = fastrand::Rng::with_seed(7);
    audited(reader(target, other), || {
        for victim in victims.iter().cycle().take(2 * rounds * victims.len()) {
            if rng.u8(..4) == 0 {
                source.sql(LARGE_TRANSFER);
            } else {
                until_delivering(source, reader(target, other));
            }
            millrace.restart(victim);
        }
        millrace.wait();
    });
    drop(transfers);
    assert_settled(&pair, other);
}

#[test]
fn four_processes_over_kafka_survive_kills() {
    let mut pair = Pair::on(&private_server(), BANK);
    pair.millrace.serve_apart(&pair.target, &pair.definitions(), &["--queue", &KAFKA.url()]);
    survive_kills(pair, None, &SERVICES, 3);
}

#[test]
fn one_process_on_the_embedded_queue_survives_kills() {
    survive_kills(Pair::on(&private_server(), BANK).start(&[]), None, &["mirror"], 8);
}

/// With a smaller archive, which is still loaded in many steps.
fn other_survives_kills(other: impl FnOnce(&Pair) -> Other) {
    let mut pair = Pair::on(&private_server(), &BANK.replace("120000", "40000"));
    let other = other(&pair);
    let definitions = pair.definitions().replace(&pair.target.url(), &other.url());
    pair.millrace.serve_apart(&pair.target, &definitions, &["--queue", &KAFKA.url()]);
    survive_kills(pair, Some(&other), &["apply", "capture", "apply", "router", "apply", "control"], 1);
}

#[test]
fn mariadb_survives_kills() {
    other_survives_kills(|_| MARIADB.database());
}

#[test]
fn sqlite_survives_kills() {
    other_survives_kills(|pair| Other::sqlite(pair.millrace.folder(), "bank.db"));
}

#[test]
fn a_frozen_apply_loses_its_locks_in_mariadb() {
    let (mut pair, other) = (Pair::on(&private_server(), &BANK.replace("120000", "100")), MARIADB.database());
    let (store, queue) = (pair.target.url(), KAFKA.url());
    let definitions = pair.definitions().replace(&store, &other.url());
    pair.millrace.serve_apart(&pair.target, &definitions, &["--queue", &queue]);
    pair.millrace.wait();
    // It is frozen inside a transaction, while it waits for this lock.
    let mut holder = other.session();
    holder.sql("BEGIN; SELECT id FROM account WHERE id = 500 FOR UPDATE");
    pair.source.sql(&LARGE_TRANSFER.replace("25000", "10"));
    other.until("SELECT count(*) > 0 FROM information_schema.processlist WHERE db = database() AND info LIKE 'INSERT INTO `account`%'");
    pair.millrace.process("apply").signal("STOP");
    drop(holder);
    pair.millrace.start("standby", &["serve", "apply", "--store", &store, "--queue", &queue]);
    pair.millrace.wait();
    pair.millrace.process("apply").signal("CONT");
    pair.source.sql(&LARGE_TRANSFER.replace("25000", "10"));
    assert_settled(&pair, Some(&other));
}

#[test]
fn a_killed_holder_frees_its_leases_without_their_running_out() {
    let mut pair = Pair::live(crate::ITEMS);
    // Were the heartbeat all that counts, the old holder would now live for an hour.
    pair.millrace.process("mirror").signal("STOP");
    pair.target.sql("UPDATE millrace.instances SET seen_at = now() + interval '1 hour'");
    pair.millrace.restart("mirror");
    pair.source.sql("INSERT INTO item VALUES (6, 'after the kill')");
    pair.converges();
}

#[test]
fn frozen_services_are_replaced_and_do_no_harm_when_they_wake() {
    let mut pair = Pair::on(&private_server(), &BANK.replace("120000", "100"));
    let (store, queue) = (pair.target.url(), KAFKA.url());
    pair.millrace.serve_apart(&pair.target, &pair.definitions(), &["--queue", &queue]);
    pair.millrace.wait();
    let transfers = start_transfers(&pair);
    let Pair { millrace, source, target } = &mut pair;
    audited(target.session(), || {
        until_delivering(source, target.session());
        for service in SERVICES[..3].iter() {
            millrace.process(service).signal("STOP");
        }
        millrace.start("standby", &["serve", "capture", "router", "apply", "--store", &store, "--queue", &queue]);
        until_delivering(source, target.session());
        for service in SERVICES[..3].iter() {
            millrace.process(service).signal("CONT");
        }
        millrace.wait();
        millrace.kill("standby");
        until_delivering(source, target.session());
    });
    drop(transfers);
    assert_settled(&pair, None);
}

#[test]
fn source_target_and_store_may_share_a_server_and_lose_their_connections() {
    let server = private_server();
    let mut pair = Pair { millrace: crate::deployment(), source: server.database(), target: server.database() };
    pair.source.sql(&BANK.replace("120000", "20000"));
    pair.millrace.mirror(&pair.source.url(), &pair.target.url(), &["--store", &pair.source.url()]);
    let transfers = start_transfers(&pair);
    pair.millrace.wait();
    audited(pair.target.session(), || {
        for _ in 0..5 {
            pair.source
                .sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'millrace%'");
            until_delivering(&pair.source, pair.target.session());
        }
    });
    drop(transfers);
    assert_settled(&pair, None);
}

#[test]
fn a_transaction_that_capture_has_half_queued_is_read_again() {
    let mut pair = Pair::new(crate::ITEMS).start(&["--queue", &KAFKA.url(), "--topic-prefix", "halves"]);
    pair.millrace.wait();
    let log = KAFKA.topics("halves.").into_iter().find(|topic| topic.contains(".log.")).unwrap();
    let before = KAFKA.end(&log);
    pair.source.sql("INSERT INTO item SELECT n, repeat('x', 1000) FROM generate_series(6, 150000) n");
    until("some of its 300 parts are queued", || KAFKA.end(&log) > before + 60);
    pair.millrace.restart("mirror");
    pair.converges();
}
