use super::*;
use crate::{ITEMS, assert_says};

#[test]
fn it_refuses_on_a_schema_difference_that_no_diff_has_seen_unless_it_is_forced() {
    let pair = Pair::live(&format!("{ITEMS} ALTER TABLE item ALTER label SET DEFAULT 'new'"));
    pair.millrace.run(&["switchover", STREAM, "--dry-run"]).expect(0, &["dry run"]);
    pair.target.sql("ALTER TABLE item ALTER label DROP DEFAULT");
    for more in [&["--dry-run"][..], &[]] {
        pair.millrace.run(&[&["switchover", STREAM], more].concat()).expect(1, &["label"]);
    }
    pair.source.sql("INSERT INTO item VALUES (6)");

    pair.millrace.ok(&["switchover", STREAM, "--force"]);
    pair.target.assert_equals(&pair.source);
    assert!(pair.source.try_sql("INSERT INTO item VALUES (7)").is_err());
    pair.millrace.run(&["check"]).expect(1, &["switchover_forced", "label"]);
    assert_says(&pair.millrace.ok(&["audit", "--json"]), &["label"]);
}

#[test]
fn it_refuses_until_roles_settings_and_connect_grants_are_there() {
    let pair = Pair::live(ITEMS);
    let [from, to] = [&pair.source.name, &pair.target.name];
    let role = format!("app_{from}");
    pair.source.sql(&format!(
        "CREATE ROLE {role} LOGIN; GRANT SELECT ON item TO {role}; ALTER DATABASE {from} SET timezone = 'Asia/Tokyo';
         REVOKE CONNECT ON DATABASE {from} FROM PUBLIC; GRANT CONNECT ON DATABASE {from} TO {role}"
    ));
    pair.millrace.wait();
    pair.millrace.run(&["switchover", STREAM]).expect(1, &["CREATE ROLE", "timezone", "REVOKE CONNECT"]);
    pair.target.sql(&format!(
        "CREATE ROLE {role} LOGIN; ALTER DATABASE {to} SET timezone = 'Asia/Tokyo'; REVOKE CONNECT ON DATABASE {to} FROM PUBLIC"
    ));
    pair.millrace.ok(&["repair", STREAM]);
    pair.millrace.run(&["switchover", STREAM]).expect(1, &["GRANT CONNECT"]);
    pair.target.sql(&format!("GRANT CONNECT ON DATABASE {to} TO {role}"));
    pair.millrace.ok(&["switchover", STREAM]);
    assert_eq!(pair.target.sql(&format!("SET ROLE {role}; SELECT count(*) FROM item")), "5");
}

#[test]
fn it_copies_unlogged_tables_while_writes_are_blocked() {
    let pair = Pair::live(&format!(
        "{ITEMS} CREATE UNLOGGED TABLE session (id serial PRIMARY KEY, item int REFERENCES item);
         INSERT INTO session (item) VALUES (1), (2)"
    ));
    pair.source.sql("DELETE FROM session WHERE id = 1; INSERT INTO session (item) VALUES (3)");
    pair.millrace.ok(&["switchover", STREAM]);
    assert_eq!(pair.target.sql("INSERT INTO session (item) VALUES (4); TABLE session ORDER BY id"), "2|2\n3|3\n4|4");
    assert!(pair.source.try_sql("INSERT INTO session (item) VALUES (4)").is_err());
}
