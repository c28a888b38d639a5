//! Conflict rules, and the destination's own triggers and foreign keys.

use super::{Both, STREAMS};
use crate::Pair;

const PEOPLE: &str = "CREATE TABLE person (id int PRIMARY KEY, badge int UNIQUE, name text);
                      INSERT INTO person SELECT n, n, 'p' || n FROM generate_series(1, 5) n";
const TAMPER: &str = "DELETE FROM person WHERE id IN (1, 2); INSERT INTO person VALUES (6, 60, 'own'), (70, 7, 'own')";
const CHANGES: &str = "BEGIN; UPDATE person SET name = 'new' WHERE id IN (1, 3); DELETE FROM person WHERE id = 2;
                       INSERT INTO person VALUES (6, 6, 'new'), (7, 7, 'new'); COMMIT";

#[test]
fn a_conflict_stops_is_forced_or_is_ignored() {
    let both = Both::live(PEOPLE);
    let Pair { millrace, source, .. } = &both.pair;
    both.sql(TAMPER);
    source.sql(CHANGES);
    both.stop_with(&["[row_conflict", "public.person", "id=1", "is missing"]);
    both.expect("SELECT count(*) FROM person WHERE name = 'new'", "0");
    for stream in STREAMS {
        millrace.ok(&["resume", stream, "--force"]);
    }
    both.converges();
    assert_eq!(millrace.conflicts().iter().filter(|conflict| conflict["resolution"] == "forced").count(), 8);

    source
        .sql("DELETE FROM person WHERE id > 5; INSERT INTO person VALUES (2, 2, 'p2'); UPDATE person SET name = 'old'");
    millrace.define(&both.definitions("on_conflict = 'ignore'", ""), &[]).expect(0, &[]);
    both.converges();
    both.sql(TAMPER);
    source.sql(CHANGES);
    millrace.wait();
    both.expect("SELECT id, name FROM person ORDER BY id", "3|new\n4|old\n5|old\n6|own\n70|own");
    assert_eq!(millrace.conflicts().iter().filter(|conflict| conflict["resolution"] == "ignored").count(), 8);
}

#[test]
fn with_fire_triggers_each_database_runs_its_triggers_and_cascades() {
    const FAMILY: &str = "
        CREATE TABLE parent (id int PRIMARY KEY, name text);
        CREATE TABLE child (id int PRIMARY KEY, parent int, FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE CASCADE);";
    let both = Both::new(&format!(
        "{FAMILY} INSERT INTO parent VALUES (1, 'a'), (2, 'b'), (3, 'c'); INSERT INTO child VALUES (10, 1), (20, 2), (30, 3)"
    ));
    let (local_rows, target) = (
        format!(
            "{FAMILY} CREATE TABLE seen (id int); CREATE TABLE note (parent int, FOREIGN KEY (parent) REFERENCES parent (id) ON DELETE CASCADE)"
        ),
        &both.pair.target,
    );
    both.sql(&local_rows);
    target.sql(&local_rows);
    let trigger = "CREATE TRIGGER watch AFTER UPDATE ON parent FOR EACH ROW";
    both.others[0].sql(&format!("{trigger} INSERT INTO seen VALUES (NEW.id)"));
    both.others[1].sql(&format!("{trigger} BEGIN INSERT INTO seen VALUES (NEW.id); END"));
    target.sql(&format!(
        "CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO seen VALUES (NEW.id); RETURN NULL; END';
         {trigger} EXECUTE FUNCTION see()"
    ));
    let postgres = format!(
        "[destinations.postgres]\nurl = '{}'\nfire_triggers = true\n[subscriptions.p]\nsource = 'source'\ndestinations = ['postgres']",
        target.url()
    );
    let both = both.start("fire_triggers = true", &postgres);
    let Pair { millrace, source, target } = &both.pair;
    millrace.wait();
    both.sql("INSERT INTO note VALUES (1)");
    target.sql("INSERT INTO note VALUES (1)");
    source.sql(
        "BEGIN; ALTER TABLE parent ADD more int; UPDATE parent SET name = 'x' WHERE id = 3; UPDATE parent SET name = 'y' WHERE id = 3;
         DELETE FROM parent WHERE id = 1; UPDATE parent SET id = 4 WHERE id = 2; COMMIT",
    );
    both.converges();
    let query = "SELECT (SELECT count(*) FROM seen), (SELECT count(*) FROM note), (SELECT sum(parent) FROM child)";
    both.expect(query, "3|0|7");
    assert_eq!(target.sql(query), "3|0|7");
    assert_eq!(millrace.conflicts().len(), 0);

    // Neither a reload of the parent nor its rewriting takes the children away.
    millrace.ok(&["load", "s", "--table", "parent"]);
    both.converges();
    source.sql("ALTER TABLE parent ADD lot float8 DEFAULT random()");
    both.converges();
    source.sql("TRUNCATE parent, child");
    both.converges();
}
