use super::*;
use crate::{ITEMS, TARGETS};

const TRACES: &str =
    "SELECT (SELECT count(*) FROM pg_namespace WHERE nspname = 'millrace') + (SELECT count(*) FROM pg_publication)
    + (SELECT count(*) FROM pg_replication_slots WHERE database = current_database())";

#[test]
fn mirror_tries_both_ends_and_leaves_nothing_behind() {
    let pair = Pair::new(&format!("{ITEMS} CREATE UNIQUE INDEX ON item (lower(label))"));
    let (source, target) = (pair.source.url(), pair.target.url());
    let dry_run = |target: &str| pair.millrace.run(&["mirror", &source, target, "--dry-run"]);
    dry_run(&target).expect(0, &["publish"]);
    dry_run(&format!("{target}_absent")).expect(1, &["does not exist"]);
    dry_run(&source).expect(1, &["source database itself"]);

    let role = format!("powerless_{}", pair.target.name);
    pair.target.sql(&format!("CREATE ROLE {role} LOGIN"));
    pair.source.sql("CREATE EXTENSION earthdistance CASCADE; CREATE TABLE place (at earth)");
    dry_run(&pair.target.url_as(&role)).expect(1, &["GRANT", "CREATE EXTENSION \"earthdistance\""]);
    let other = format!("{}_utf8", pair.target.name);
    pair.target.sql(&format!("CREATE DATABASE {other} TEMPLATE template0 LOCALE 'C.UTF-8'"));
    dry_run(&TARGETS.existing(&other).url()).expect(1, &["ctype", "item_lower_idx"]);
    pair.target.sql(ITEMS);
    dry_run(&target).expect(1, &["public.item", "rows"]);

    assert_eq!([pair.source.sql(TRACES), pair.target.sql(TRACES)], ["0", "0"]);
    assert!(!pair.millrace.folder().join("millrace-queue").exists());
}

#[test]
fn define_tries_the_destination_and_a_second_subscription_onto_its_tables_stays_stopped() {
    let pair = Pair::live(ITEMS);
    let absent = format!(
        "destinations.b.url = '{}_absent'\nsubscriptions.b = {{ source = 'source', destinations = ['b'] }}",
        pair.target.url()
    );
    pair.millrace.define(&absent, &["--dry-run"]).expect(1, &["does not exist"]);
    let second = "subscriptions.second = { source = 'source', destinations = ['target'] }";
    pair.millrace.define(second, &["--dry-run"]).expect(1, &["mirror/target", "public.item"]);

    pair.millrace.define(second, &[]);
    pair.millrace.until_state("second/target", "stopped");
    // Each round takes the time in which it used to be tried again.
    for _ in 0..8 {
        pair.millrace.try_wait(&[STREAM]).expect(0, &[]);
        is_equal(&pair);
        assert_eq!(pair.millrace.stream("second/target")["state"], "stopped");
    }
}
