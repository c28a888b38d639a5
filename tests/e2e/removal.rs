//! After `remove` or `detach`, nothing of Millrace is left at the source.

use millrace_rig::{Database, until};

use crate::{ITEMS, KAFKA, Pair, TARGETS, assert_says, deployment, private_server};

const TABLES: &str = "
    CREATE TABLE keyless (n int); CREATE TABLE hidden (id int PRIMARY KEY); CREATE TABLE whole (n int);
    ALTER TABLE hidden REPLICA IDENTITY NOTHING; ALTER TABLE whole REPLICA IDENTITY FULL; INSERT INTO keyless VALUES (1)";
const IDENTITIES: &str = "SELECT string_agg(relreplident::text, '' ORDER BY relname) FROM pg_class WHERE relname IN ('hidden', 'keyless', 'whole')";

pub(crate) fn traces(database: &Database) -> String {
    database.sql(
        "SELECT slot_name::text FROM pg_replication_slots WHERE database = current_database()
         UNION ALL SELECT evtname FROM pg_event_trigger UNION ALL SELECT pubname FROM pg_publication UNION ALL SELECT nspname FROM pg_namespace WHERE nspname = 'millrace'",
    )
}

#[track_caller]
fn assert_as_before(source: &Database) {
    assert_eq!((traces(source), source.sql(IDENTITIES)), (String::new(), "ndf".into()));
}

#[test]
fn remove_clears_source_destination_and_queues_and_keeps_the_data() {
    let store = TARGETS.database();
    let mut pair = Pair::new(TABLES);
    pair.millrace.serve_apart(&store, &pair.definitions(), &["--queue", &KAFKA.url(), "--topic-prefix", "removal"]);
    pair.converges();
    assert_eq!((pair.source.sql(IDENTITIES), KAFKA.topics("removal.").len()), ("fff".into(), 3));
    pair.millrace.ok(&["remove", "mirror"]);
    assert_as_before(&pair.source);
    assert_eq!(traces(&pair.target), "");
    pair.target.assert_equals(&pair.source);
    until("the topics are gone", || KAFKA.topics("removal.").is_empty());
    pair.millrace.try_wait(&[]).expect(1, &["no stream"]);
    pair.millrace.run(&["remove", "mirror"]).expect(2, &["no subscription"]);
}

#[test]
fn remove_works_on_the_store_whether_services_run_or_not() {
    for running in [true, false] {
        let mut pair = Pair::live(TABLES);
        if !running {
            assert_eq!(pair.millrace.stop("mirror"), Some(0));
            assert_says(&pair.millrace.log(), &["retains WAL", "millrace remove mirror --store"]);
        }
        // From another folder, and knowing no API.
        deployment().run(&["remove", "mirror", "--store", &pair.target.url()]).expect(0, &["removed mirror"]);
        assert_as_before(&pair.source);
        assert_eq!(
            pair.target.sql("SELECT to_regclass('millrace.done') IS NULL, count(*) FROM millrace.streams"),
            "t|0"
        );
    }
}

#[test]
fn detach_needs_only_the_source_and_a_running_capture_does_not_come_back() {
    let pair = Pair::live(TABLES);
    deployment().run(&["detach", &pair.source.url()]).expect(0, &["removed the slot"]);
    pair.millrace.until_state("mirror/target", "lost");
    assert_as_before(&pair.source);
    deployment().ok(&["detach", &pair.source.url()]);
    pair.millrace.ok(&["remove", "mirror"]);
    assert_as_before(&pair.source);
}

#[test]
fn what_others_still_need_stays() {
    let pair = Pair::live(&format!("{TABLES}; CREATE SCHEMA millrace; CREATE TABLE millrace.notes (n int)"));
    let second_target = TARGETS.database();
    let mut second = deployment();
    second.mirror(&pair.source.url(), &second_target.url(), &["--tables", "keyless"]);
    second.wait();
    pair.millrace.ok(&["remove", "mirror"]);
    assert_eq!(pair.source.sql(IDENTITIES), "nff");
    pair.source.sql("UPDATE keyless SET n = 2");
    second.wait();
    assert_eq!(second_target.sql("TABLE keyless"), "2");
    second.ok(&["remove", "mirror"]);
    assert_eq!(pair.source.sql(IDENTITIES), "ndf");
    assert_eq!(pair.source.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'millrace'"), "notes");
}

#[test]
fn a_source_that_is_gone_can_be_forgotten() {
    let Pair { millrace, source, target: _target } = Pair::on(&private_server(), ITEMS).start(&[]);
    millrace.wait();
    drop(source);
    millrace.run(&["remove", "mirror"]).expect(3, &["cannot connect", "--force"]);
    millrace.ok(&["remove", "mirror", "--force"]);
    assert_says(&millrace.ok(&["status", "--json"]), &["\"removing\": []"]);
}
