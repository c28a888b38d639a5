//! What each release has stored, in tests/frozen, must open in every later one.
//!
//! A sample is an installation stopped in mid-flight: its store, its embedded queue with a backlog for the router and
//! for apply, destinations with their done rows, a mailbox, and a remote site with a change that it has not sent.
//! `make test ONLY="--ignored frozen::freeze"` adds this version's.

use std::{fs, path::Path, process::Command};

use millrace_rig::{Database, Deployment, Other, output, repository, until};

use crate::{SOURCES, TARGETS, assert_says, deployment};

const SCHEMA: &str = include_str!("../../examples/sales-reps/schema.sql");
const DEFINITIONS: &str = r#"
    sources.office.url = "postgres://postgres@127.0.0.1:${secret:office_port}/${secret:office}"
    [destinations]
    replica = { url = "postgres://postgres@127.0.0.1:${secret:port}/${secret:replica}", subscriber = 1, on_conflict = "force" }
    laptop = { url = "sqlite:laptop.db", subscriber = 1 }
    lines = { url = "file:lines", subscriber = 1 }
    rep = { url = "mailbox:rep", subscriber = 1, key = "${secret:key}", upload = true }
    [subscriptions.field]
    source = "office"
    destinations = ["replica", "laptop", "lines", "rep"]
    rules.expense.subscribe_by = "rep_id"
    rules.customer = { subscribe_by = "select rep_id from link where link.customer_id = customer.id", rename = { name = "firm" } }"#;
const SYNC: [&str; 8] =
    ["remote", "sync", "--mailbox", "millrace-files/rep", "--database", "sqlite:site.db", "--key", "key"];
const FIRMS: &str = "SELECT firm FROM customer ORDER BY id";

struct Sample {
    millrace: Deployment,
    store: Database,
    replica: Database,
}

impl Sample {
    fn new() -> Self {
        let (mut millrace, store, replica) = (deployment(), TARGETS.database(), TARGETS.database());
        millrace.set("MILLRACE_SECRET_PORT", &replica.server.0.port.to_string());
        millrace.set("MILLRACE_SECRET_REPLICA", &replica.name);
        // A sample's source is gone, and a database without its tables stands in.
        millrace.set("MILLRACE_SECRET_OFFICE_PORT", &store.server.0.port.to_string());
        millrace.set("MILLRACE_SECRET_OFFICE", &store.name);
        millrace.set("MILLRACE_SECRET_KEY", "sample");
        millrace.write("key", "sample");
        Self { millrace, store, replica }
    }

    fn serve(&mut self, services: &[&str]) {
        let (store, address) = (self.store.url(), self.millrace.address.clone());
        // A sample grows older than the history that is usually kept.
        let flags = ["serve", "--store", &store, "--listen", &address, "--keep-history", "3650d"];
        self.millrace.start("all", &[&flags, services].concat());
        self.millrace.until_answering();
    }

    fn sqlite(&self, path: &str) -> Other {
        Other::Sqlite(self.millrace.folder().join(path))
    }
}

#[test]
#[ignore = "it writes a new sample"]
fn freeze() {
    let (mut sample, office) = (Sample::new(), SOURCES.database());
    office.sql(SCHEMA);
    sample.millrace.set("MILLRACE_SECRET_OFFICE_PORT", &office.server.0.port.to_string());
    sample.millrace.set("MILLRACE_SECRET_OFFICE", &office.name);
    sample.serve(&[]);
    let Sample { millrace, replica, .. } = &sample;
    millrace.define(DEFINITIONS, &[]).expect(0, &[]);
    millrace.wait();
    millrace.ok(&SYNC);
    sample.sqlite("site.db").sql("UPDATE expense SET amount = -1");
    replica.sql("DELETE FROM expense");
    office.sql("UPDATE expense SET note = 'conflict'");
    for _ in 0..2 {
        millrace.ok(&SYNC);
        millrace.wait();
    }
    sample.sqlite("site.db").sql("UPDATE product SET name = 'unsent' WHERE id = 1");
    office.sql("UPDATE region SET name = 'in the mailbox'");
    millrace.wait();
    millrace.ok(&["pause", "field"]);
    office.sql("ALTER TABLE customer ADD terms int DEFAULT 30; INSERT INTO link VALUES (1, 2)");
    let replica = || millrace.stream("field/replica");
    until("it has been routed", || replica()["routed_sequence"].as_u64() > replica()["sequence"].as_u64());
    sample.serve(&["capture", "control"]);
    let end = office.sql("INSERT INTO link VALUES (1, 3); SELECT pg_current_wal_lsn() - '0/0'");
    sample.store.until(&format!(
        "SELECT (checkpoint #>> '{{durable,lsn}}')::numeric >= {end} FROM millrace.leases WHERE service = 'capture'"
    ));
    sample.millrace.stop("all");

    for (name, database) in [("store.sql", &sample.store), ("replica.sql", &sample.replica)] {
        let dump = database.dump();
        sample
            .millrace
            .write(name, dump.lines().filter(|line| !line.contains("restrict ")).collect::<Vec<_>>().join("\n"));
    }
    let archive = repository().join(format!("tests/frozen/{}.tar.gz", env!("CARGO_PKG_VERSION")));
    let mut tar = Command::new("tar");
    tar.arg("-Sczf").arg(&archive).args(["--owner=0", "--group=0", "--exclude=log", "--exclude=more.toml", "."]);
    output(tar.current_dir(sample.millrace.folder()));
    goes_on(&archive);
}

fn thaw(archive: &Path) -> Sample {
    let sample = Sample::new();
    output(Command::new("tar").arg("-xzf").arg(archive).current_dir(sample.millrace.folder()));
    for (name, database) in [("store.sql", &sample.store), ("replica.sql", &sample.replica)] {
        database.sql(&fs::read_to_string(sample.millrace.folder().join(name)).unwrap());
    }
    sample
}

fn goes_on(archive: &Path) {
    let (mut sample, all) = (thaw(archive), "Bakery\nBrewery\nStables");
    sample.millrace.ok(&SYNC);
    assert_eq!(sample.sqlite("site.db").sql("SELECT DISTINCT name FROM region"), "in the mailbox");
    sample.serve(&["router", "control"]);
    assert_says(&sample.millrace.ok(&["export"]), &["subscribe_by", "mailbox:rep"]);
    assert_says(&sample.millrace.ok(&["conflicts"]), &["forced", "rejected"]);
    assert_says(&sample.millrace.ok(&["audit"]), &["pause"]);
    sample.serve(&["router", "apply", "control"]);
    let Sample { millrace, replica, .. } = &sample;
    millrace.ok(&["resume", "field"]);
    until("the replica has both backlogs", || replica.sql(FIRMS) == all);
    assert_eq!(replica.sql("SELECT DISTINCT terms FROM customer"), "30");
    until("SQLite has them", || sample.sqlite("millrace-files/laptop.db").sql(FIRMS) == all);
    until("the files have them", || {
        let files =
            millrace.folder().join("millrace-files/lines").read_dir().unwrap().map(|entry| entry.unwrap().path());
        let lines = files
            .filter(|path| path.extension().is_some_and(|extension| extension == "jsonl"))
            .map(|path| fs::read_to_string(path).unwrap());
        lines.collect::<String>().matches("Stables").count() == 1
    });
    until("the site has them", || millrace.run(&SYNC).code == 0 && sample.sqlite("site.db").sql(FIRMS) == all);
    let site = millrace.list("streams", &["remote", "status", "--database", "sqlite:site.db"]).remove(0);
    assert_eq!((&site["unsettled_changes"], site["rejected"].as_array().unwrap().len()), (&1.into(), 1));
}

fn archives() -> Vec<std::path::PathBuf> {
    let all: Vec<_> =
        repository().join("tests/frozen").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!all.is_empty());
    all
}

#[test]
fn every_release_goes_on_from_where_it_was_stopped() {
    for archive in &archives() {
        goes_on(archive);
    }
}

#[test]
fn a_newer_format_is_refused_and_nothing_is_lost() {
    let mut sample = thaw(&archives()[0]);
    let mailbox =
        sample.millrace.folder().join("millrace-files/rep").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for path in mailbox.filter(|path| path.to_str().unwrap().contains("to-site")) {
        let mut bytes = fs::read(&path).unwrap();
        bytes["MRMAIL".len()] = 99;
        fs::write(path, bytes).unwrap();
    }
    sample.millrace.run(&SYNC).expect(1, &["format 99", "newer version"]);
    sample.sqlite("site.db").sql("UPDATE millrace_site SET body = json_set(body, '$.format', 99) WHERE kind = 'state'");
    sample.millrace.run(&SYNC).expect(3, &["[newer_format"]);

    sample.replica.sql("UPDATE millrace.done SET format = 99");
    sample.sqlite("millrace-files/laptop.db").sql("UPDATE millrace_done SET format = 99");
    sample.serve(&["router", "apply", "control"]);
    sample.millrace.run(&["resume", "field"]);
    for stream in ["field/replica", "field/laptop"] {
        assert_eq!(sample.millrace.until_state(stream, "stopped")["error_code"], "newer_format");
    }
    sample.millrace.stop("all");
    sample.store.sql("INSERT INTO millrace._sqlx_migrations VALUES (9999, 'newer', now(), true, '', 0)");
    sample.millrace.run(&["remove", "field", "--store", &sample.store.url()]).expect(3, &["[version_mismatch"]);
}
