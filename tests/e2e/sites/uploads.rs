//! Sites' own changes.

use super::Field;
use crate::assert_says;

const TRIGGERS: &str = "
    CREATE TABLE booked (expense int);
    CREATE FUNCTION book() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO booked VALUES (NEW.id);
        NEW.note := CASE NEW.note WHEN 'shout' THEN 'SHOUT' ELSE NEW.note END;
        RETURN NEW;
    END $$;
    CREATE TRIGGER book BEFORE INSERT ON expense FOR EACH ROW EXECUTE FUNCTION book();";

#[test]
fn they_reach_the_source_once_and_the_others_and_only_what_the_source_adds_comes_back() {
    let field = Field::live(TRIGGERS, "");
    let Field { millrace, office, .. } = &field;
    field.at(1).sql(
        "CREATE TABLE seen (what);
         CREATE TRIGGER a AFTER UPDATE ON contact BEGIN INSERT INTO seen VALUES (NEW.name); END;
         CREATE TRIGGER b AFTER INSERT ON contact BEGIN INSERT INTO seen VALUES (NEW.name); END;
         UPDATE contact SET name = 'first'; INSERT INTO expense (rep_id, amount, note) VALUES (1, 1.5, 'shout');
         BEGIN; INSERT INTO customer (id, name) SELECT next, 'Mill' FROM millrace_keys WHERE table_name = 'customer';
         INSERT INTO orders (customer_id) SELECT max(id) FROM customer; INSERT INTO link SELECT 1, max(id) FROM customer; COMMIT",
    );
    field.at(2).sql("INSERT INTO expense (rep_id, amount) VALUES (2, 7); DELETE FROM orders WHERE id = 2");
    field.at(3).sql("INSERT INTO expense (rep_id, amount) VALUES (3, '8.00')");
    for rep in 1..=3 {
        field.sync(rep);
    }
    millrace.wait();
    field.at(1).sql("UPDATE contact SET name = 'second'");
    field.sync(1);
    field.converges();
    assert_eq!(field.at(1).sql("SELECT group_concat(what) FROM seen"), "first,second");
    assert_eq!(field.at(2).sql("SELECT name FROM contact WHERE id = 1"), "second");
    assert_eq!(
        field.at(1).sql("SELECT amount, note FROM expense WHERE id > 9; SELECT status FROM orders WHERE id > 9"),
        "1.50|SHOUT\nopen"
    );
    assert_eq!(
        office.sql("SELECT count(*), count(DISTINCT expense / 1000000), min(expense) FROM booked"),
        "3|3|1000000000"
    );
    assert_eq!(office.sql("SELECT count(*) FROM order_line"), "2");
    assert_eq!(millrace.conflicts().len(), 0);

    // Neither a load, a reset nor a schema change loses what has not been sent.
    for (command, note) in [("load", "a"), ("reset", "b")] {
        for rep in [1, 2] {
            field.at(rep).sql(&format!(
                "INSERT INTO expense (rep_id, amount, note) VALUES ({rep}, '2.00', '{note}'); DELETE FROM order_line"
            ));
        }
        office.sql(&format!("ALTER TABLE expense ADD {note} int; UPDATE expense SET amount = amount + 1"));
        millrace.ok(&[command, "field"]);
        millrace.wait();
        for rep in [1, 2] {
            field.sync(rep);
            assert_eq!(
                field.at(rep).sql(&format!("SELECT count({note}), count(*) FROM expense WHERE note = '{note}'")),
                "0|1"
            );
        }
        field.converges();
        assert_eq!(office.sql(&format!("SELECT count(*) FROM expense WHERE note = '{note}'")), "2");
    }
    assert_eq!(field.site(1)["unsettled_changes"], 0);
    assert_says(&field.at(2).try_sql("TRUNCATE contact").unwrap_err(), &["cannot upload a TRUNCATE"]);
}

#[test]
fn a_rejected_change_is_taken_back_and_kept_and_conflicts_follow_the_rule() {
    let field = Field::live("", "");
    let Field { millrace, office, .. } = &field;
    office.sql("UPDATE customer SET email = 'taken' WHERE id = 3; UPDATE contact SET name = 'office'; UPDATE orders SET note = 'office'");
    field.at(1).sql(
        "INSERT INTO expense (rep_id, amount) VALUES (2, '1.00'); UPDATE expense SET rep_id = 3 WHERE id = 1;
         INSERT INTO contact VALUES (3, 1, 'stolen'); UPDATE customer SET email = 'taken'; UPDATE contact SET name = 'site' WHERE id = 1;
         INSERT INTO order_line VALUES (50, 1, 3, 1); INSERT INTO expense (rep_id, amount) VALUES (1, 'it''s; no number');
         INSERT OR REPLACE INTO orders VALUES (1, 1, 'shipped', NULL)",
    );
    field.exchange(1).expect(
        0,
        &["outside the site's slice", "changed the same column", "foreign key", "duplicate key", "7 rejected"],
    );
    field.at(2).sql(
        "BEGIN; UPDATE expense SET note = 'whole'; INSERT INTO expense (rep_id, amount) VALUES (1, 1); COMMIT;
         UPDATE expense SET amount = 81 WHERE id = 2",
    );
    field.exchange(2);
    field.converges();
    assert_eq!(
        office
            .sql("SELECT status, note FROM orders WHERE id = 1; SELECT rep_id, amount, note FROM expense ORDER BY id"),
        "shipped|office\n1|30.00|fuel\n2|81.00|hotel"
    );
    let conflicts = millrace.conflicts();
    assert_eq!(conflicts.iter().filter(|conflict| conflict["resolution"] == "rejected").count(), 9);

    // Once the cause is gone, either end can try again.
    office.sql("INSERT INTO product VALUES (3, 'Oats', 1); UPDATE customer SET email = NULL");
    office.sql(
        conflicts.iter().find(|conflict| conflict["table"] == "public.customer").unwrap()["sql"].as_str().unwrap(),
    );
    let rejected = field.site(1)["rejected"].as_array().unwrap().clone();
    let line = rejected.iter().find(|change| change["said"][0].as_str().unwrap().contains("order_line")).unwrap();
    millrace.ok(&["remote", "retry", &line["number"].to_string(), "--database", "sqlite:1.db"]);
    millrace.ok(&["remote", "discard", "--database", "sqlite:1.db"]);
    millrace.run(&["remote", "retry", "--database", "sqlite:1.db"]).expect(1, &["no such rejected change"]);
    field.exchange(1);
    field.converges();
    assert_eq!(
        field.at(1).sql("SELECT email FROM customer; SELECT product_id FROM order_line WHERE id = 50"),
        "taken\n3"
    );

    // The site's row holds a unique value that the head office gives to another of its rows.
    field.at(2).sql("UPDATE customer SET email = 'both' WHERE id = 1; UPDATE orders SET note = 'kept' WHERE id = 2");
    office.sql("UPDATE customer SET email = 'both' WHERE id = 2");
    millrace.wait();
    field.exchange(2).expect(0, &["duplicate key"]);
    field.converges();
    assert_eq!(office.sql("SELECT note FROM orders WHERE id = 2"), "kept");

    for (rule, winner, resolution) in [("force", "site", "forced"), ("ignore", "office", "ignored")] {
        millrace.define(&field.definitions(&format!("on_conflict = '{rule}'")), &[]).expect(0, &[]);
        office.sql(&format!("UPDATE contact SET name = 'office {rule}'"));
        field.at(1).sql(&format!("UPDATE contact SET name = 'site {rule}'"));
        field.exchange(1);
        field.converges();
        assert_eq!(office.sql("SELECT name FROM contact WHERE id = 1"), format!("{winner} {rule}"));
        assert_eq!(millrace.conflicts().last().unwrap()["resolution"], resolution);
    }
}
