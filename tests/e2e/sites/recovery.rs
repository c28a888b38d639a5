//! Sites that are restored, and subscriptions that are replaced.

use super::{Field, Laptop};

#[test]
fn a_restored_site_loses_no_change_whose_number_the_source_has_had() {
    let field = Field::live("", "");
    let (Field { millrace, office, .. }, Laptop::Postgres(site)) = (&field, field.at(2)) else { unreachable!() };
    let spend = |notes: &str| {
        site.sql(&format!("INSERT INTO expense (id, rep_id, amount, note) SELECT 100 + ascii(n), 2, 1, n FROM string_to_table('{notes}', NULL) n"))
    };
    for (before, after, posts_first) in [("ab", "cde", false), ("fg", "hij", true)] {
        let backup = site.dump();
        spend(before);
        site.sql("INSERT INTO expense (rep_id, amount) VALUES (2, 1)");
        field.exchange(2);
        site.restore(&backup);
        spend(after);
        site.sql("UPDATE expense SET amount = 2 WHERE id > 100");
        if posts_first {
            field.sync(2);
            millrace.wait();
            field.sync_in(2, "millrace-files/rep-2", &[]).expect(1, &["millrace reset field/rep-2"]);
        }
        millrace.ok(&["reset", "field/rep-2"]);
        millrace.wait();
        field.until_equal(2);
    }
    assert_eq!(office.sql("SELECT string_agg(note, '' ORDER BY note) FROM expense WHERE id > 100"), "abcdefghij");
    site.sql("INSERT INTO expense (rep_id, amount) VALUES (2, 1)");
}

#[test]
fn a_subscription_under_a_new_name_takes_over_the_sites_and_their_unsent_changes() {
    let field = Field::live("", "");
    for rep in [1, 2] {
        field.at(rep).sql(&format!("INSERT INTO expense (rep_id, amount) VALUES ({rep}, '5.00')"));
    }
    field.millrace.ok(&["remove", "field"]);
    field
        .millrace
        .define(&field.definitions("").replace("subscriptions.field", "subscriptions.reps"), &[])
        .expect(0, &[]);
    field.millrace.wait();
    for rep in 1..=3 {
        field.until_equal(rep);
    }
    assert_eq!(field.office.sql("SELECT count(*) FROM expense WHERE amount = 5"), "2");
    assert_eq!(field.site(1)["stream"], "reps/rep-1");
}

#[test]
fn an_upload_whose_verdict_has_not_come_back_is_not_applied_again_after_remove_and_define() {
    let field = Field::live("", "");
    field.at(1).sql("INSERT INTO expense (rep_id, amount) VALUES (1, '5.00')");
    field.sync(1);
    field.millrace.wait();
    assert_eq!(field.office.sql("WITH gone AS (DELETE FROM expense WHERE amount = 5 RETURNING 1) TABLE gone"), "1");
    field.millrace.ok(&["remove", "field"]);
    field.millrace.define(&field.definitions(""), &[]).expect(0, &[]);
    field.millrace.wait();
    field.at(1).sql("INSERT INTO expense (rep_id, amount) VALUES (1, '6.00')");
    field.until_equal(1);
    assert_eq!(field.office.sql("SELECT amount FROM expense WHERE amount IN (5, 6)"), "6.00");
}
