//! `subscribe_by` towards destinations that are no mailboxes.

use super::{Field, slice_sql, sorted};
use crate::{Pair, TARGETS};

#[test]
fn a_database_gets_the_rows_of_its_subscribers_and_can_be_compared_and_given_others() {
    let mut field = Field::new("");
    let (replica, rules) = (TARGETS.database(), field.definitions(""));
    let definitions = |subscriber: &str| {
        let (source, rules) =
            (rules.split("[destinations").next().unwrap(), rules.split_once("[subscriptions.field.rules]").unwrap().1);
        format!(
            "{source}[destinations.rep]\nurl = '{}'\nsubscriber = 3\n[subscriptions.field]\nsource = 'office'
             destinations = ['rep']\nsubscriber = {subscriber}\n[subscriptions.field.rules]{rules}",
            replica.url()
        )
    };
    field.millrace.serve(&field.store, &definitions("[1, '3']"), &[]);
    let Field { millrace, office, .. } = &field;
    let converges = |reps: &str| {
        millrace.wait();
        assert_eq!(sorted(&replica.sql(&slice_sql(None))), sorted(&office.sql(&slice_sql(Some(reps)))));
    };
    converges("1, 3");
    office.sql(
        "INSERT INTO link VALUES (3, 1), (3, 3); DELETE FROM link WHERE rep_id = 1; UPDATE expense SET rep_id = 3",
    );
    converges("1, 3");
    millrace.ok(&["diff", "field"]);
    replica.sql("DELETE FROM order_line; INSERT INTO contact VALUES (2, 2, 'Accounts')");
    millrace.run(&["diff", "field", "--table", "contact"]).expect(1, &["delete"]);
    millrace.ok(&["repair", "field"]);
    converges("1, 3");
    millrace.define(&definitions("2"), &[]).expect(0, &[]);
    converges("2");

    millrace.define(&definitions("2").replace("= customer.id", "= customer.di"), &[]).expect(2, &["no column \"di\""]);
    millrace.define(&definitions("2").replace("= customer.id", "> customer.id"), &[]).expect(2, &["equal columns"]);
    office.sql("ALTER TABLE orders DROP customer_id");
    millrace.try_wait(&[]).expect(1, &["subscribe_by", "customer_id"]);
}

#[test]
fn joins_may_have_conditions_partitions_unions_and_tables_that_are_not_sent() {
    let mut pair = Pair::new(
        r#"CREATE TABLE team (name text, "Member" char(8), is_active boolean, PRIMARY KEY (name, "Member")) PARTITION BY LIST (name);
           CREATE TABLE team_a PARTITION OF team FOR VALUES IN ('a'); CREATE TABLE team_b PARTITION OF team DEFAULT;
           CREATE TABLE task (id numeric PRIMARY KEY, team varchar(9), owner text, body text, size int GENERATED ALWAYS AS (length(body)) STORED);
           ALTER TABLE task ALTER body SET STORAGE EXTERNAL;
           CREATE TABLE step (id int PRIMARY KEY, task numeric);
           INSERT INTO team VALUES ('a', 'o''neil', true), ('b', 'o''neil', false), ('c', 'other', true);
           INSERT INTO task SELECT n, (ARRAY['a', 'b', 'c', NULL])[n % 4 + 1], 'nobody', repeat(md5(n::text), 200) FROM generate_series(1, 8) n;
           INSERT INTO step SELECT n, n * 1.00 FROM generate_series(1, 8) n;"#,
    );
    let definitions = pair.definitions().replace("subscriptions.mirror = {", "subscriptions.mirror = { subscriber = \"o'neil\",").replace(
        " }\n",
        r#", rules = { team.where = "false", task.subscribe_by = """
            SELECT t."Member" FROM team t WHERE t.name = task.team AND t.is_active AND t.name <> 'it''s' UNION SELECT task.owner""", step.subscribe_by = """
            (select "Member" from team where is_active and name in (select team from task where id = step.task))""" } }"#,
    );
    pair.millrace.serve(&pair.target, &definitions, &[]);
    let teams = r#"(SELECT name FROM team WHERE is_active AND "Member" = 'o''neil')"#;
    let all = "SELECT id, md5(body), size FROM task WHERE TASKS; SELECT * FROM step WHERE STEPS";
    let slice = all
        .replace("TASKS", &format!("team IN {teams} OR owner = 'o''neil'"))
        .replace("STEPS", &format!("task IN (SELECT id FROM task WHERE team IN {teams})"));
    for changes in [
        "",
        "UPDATE team SET is_active = NOT is_active",
        "UPDATE task SET owner = 'o''neil' WHERE id = 3; UPDATE task SET team = 'b' WHERE id = 4",
        "UPDATE team SET name = 'c' WHERE name = 'b'; UPDATE team SET is_active = true",
        "DELETE FROM team WHERE name <> 'a'; CREATE TABLE team_c PARTITION OF team FOR VALUES IN ('c')",
        "INSERT INTO team VALUES ('c', 'o''neil', true); ALTER TABLE task RENAME TO job; UPDATE job SET team = 'c' WHERE id = 1; ALTER TABLE job RENAME TO task",
    ] {
        pair.source.sql(changes);
        pair.millrace.wait();
        let copied = pair.target.sql(&all.replace("TASKS", "true").replace("STEPS", "true"));
        assert_eq!(sorted(&copied), sorted(&pair.source.sql(&slice)), "after {changes}");
        assert!(!copied.is_empty() && pair.target.sql("SELECT count(*) FROM team") == "0");
    }
}
