//! What a column cannot hold stops the stream, and is never cut or rounded.

use super::{Both, STREAMS, stops_with};
use crate::{MARIADB, Pair};

#[test]
fn a_value_that_the_column_cannot_hold_names_table_column_and_key() {
    let both = Both::new(
        "CREATE TABLE item (id int PRIMARY KEY, label text, count bigint, price numeric, ratio float8, at timestamp, mood text)",
    );
    let [mariadb, sqlite] = &both.others;
    mariadb.sql(
        "CREATE TABLE item (id int AUTO_INCREMENT PRIMARY KEY, label varchar(3) CHARACTER SET latin1, count tinyint unsigned,
             price decimal(5,2), ratio float, at datetime, mood enum('glad', 'sad'))",
    );
    sqlite.sql("CREATE TABLE item (id int PRIMARY KEY, label numeric, count real, price decimal(5,2), ratio real, at datetime, mood)");
    let both = both.start("", "");
    let (Pair { millrace, source, .. }, [mariadb, sqlite]) = (&both.pair, &both.others);
    source.sql("INSERT INTO item VALUES (0, 'abc', NULL, 999.99, 0.5, '2026-01-02 03:04:05', 'glad')");
    both.converges();
    let (only_mariadb, only_sqlite) = (&STREAMS[..1], &STREAMS[1..]);
    for (column, value, why, streams) in [
        ("label", "'abc '", "too long", only_mariadb),
        ("label", "'😀'", "Incorrect string value", only_mariadb),
        ("label", "'007'", "turned into a number", only_sqlite),
        ("count", "256", "out of its range", only_mariadb),
        ("count", "9007199254740993", "", &STREAMS[..]),
        ("price", "0.123456789012345678", "rounded", &STREAMS[..]),
        ("ratio", "'NaN'", "is NaN", &STREAMS[..]),
        ("ratio", "0.123456789", "rounded", only_mariadb),
        ("at", "'2026-01-02 03:04:05.5'", "rounded", only_mariadb),
        ("mood", "'Glad'", "none of its labels", only_mariadb),
    ] {
        source.sql(&format!(
            "BEGIN; INSERT INTO item (id) VALUES (6); INSERT INTO item (id, {column}) VALUES (7, {value}); COMMIT"
        ));
        for stream in streams {
            let sequence = stops_with(&both.pair, stream, &["item", column, "id=7", why]);
            millrace.ok(&["skip", stream, "--sequence", &sequence]);
        }
        millrace.wait();
        let had: Vec<_> = STREAMS.iter().map(|stream| if streams.contains(stream) { "1" } else { "3" }).collect();
        assert_eq!([mariadb, sqlite].map(|other| other.sql("SELECT count(*) FROM item")), had[..]);
        // Those that have skipped the rows get them without values, so that all can delete them.
        both.sql("DELETE FROM item WHERE id > 0; INSERT INTO item (id) VALUES (6), (7)");
        source.sql("DELETE FROM item WHERE id > 0");
        millrace.wait();
    }

    mariadb.sql("ALTER TABLE item MODIFY label longtext");
    source.sql(r"UPDATE item SET label = repeat('\', 13 << 20)");
    let sequence = stops_with(&both.pair, STREAMS[0], &["label", "id=0", "max_allowed_packet"]);
    millrace.ok(&["skip", STREAMS[0], "--sequence", &sequence]);
    source.sql("UPDATE item SET label = 'abc'");

    // A column that is narrowed under a running stream counts at once, and widening it is the remedy.
    mariadb.sql("ALTER TABLE item MODIFY price decimal(6,2)");
    source.sql("UPDATE item SET price = 1");
    millrace.wait();
    mariadb.sql("ALTER TABLE item MODIFY price decimal(6,1)");
    source.sql("UPDATE item SET price = 1.25");
    stops_with(&both.pair, STREAMS[0], &["price", "decimal(6,1)", "id=0", "rounded"]);
    mariadb.sql("ALTER TABLE item MODIFY price longtext");
    millrace.ok(&["resume", STREAMS[0]]);
    both.converges();
}

#[test]
fn keys_that_a_collation_folds_stop_the_stream_whatever_the_conflict_rule() {
    let both = Both::new("CREATE TABLE word (text text PRIMARY KEY, n int); INSERT INTO word VALUES ('a', 1)");
    both.others[0].sql("CREATE TABLE word (text varchar(9) PRIMARY KEY, n int)");
    both.others[1].sql("CREATE TABLE word (text text COLLATE NOCASE PRIMARY KEY, n int)");
    let both = both.start("on_conflict = 'force'", "");
    let Pair { millrace, source, .. } = &both.pair;
    millrace.wait();
    source.sql("INSERT INTO word VALUES ('b', 2), ('A', 3)");
    for stream in STREAMS {
        let sequence = stops_with(&both.pair, stream, &["column text of word", "collation", "text=\"A\""]);
        millrace.ok(&["skip", stream, "--sequence", &sequence]);
    }
    // Nor is the other row taken for the one that is missing.
    source.sql("DELETE FROM word WHERE text <> 'a'");
    both.converges();

    source.sql("SET session_replication_role = replica; INSERT INTO word VALUES ('A', 4)");
    millrace.ok(&["load", "s"]);
    both.stop_with(&["column text of word", "collation"]);
}

#[test]
fn mirror_needs_a_store_and_a_sound_url_and_refuses_tables_without_transactions() {
    let (mut pair, target) = (Pair::new(crate::ITEMS), MARIADB.database());
    let (source, store) = (pair.source.url(), pair.target.url());
    let mirror = |url: &str, more: &[&str]| {
        pair.millrace.run(&[&["mirror", &source, url, "--listen", &pair.millrace.address], more].concat())
    };
    mirror(&target.url(), &[]).expect(2, &["--store"]);
    mirror(&format!("{}?ssl=true", target.url()), &["--store", &store]).expect(3, &["ssl-mode"]);
    // This server offers no TLS.
    mirror(&format!("{}?ssl-ca=ca.crt", target.url()), &["--store", &store]).expect(3, &["TLS"]);
    mirror("sqlite:../up.db", &["--store", &store]).expect(2, &["--files-dir"]);
    let refused = mirror(&target.url().replace("root", "root:hunter2"), &["--store", &store]);
    refused.expect(3, &["Access denied"]);
    assert!(!refused.stderr.contains("hunter2"));

    target
        .sql("CREATE TABLE item (id int PRIMARY KEY, label text) ENGINE = MyISAM; INSERT INTO item VALUES (9, 'own')");
    pair.millrace.mirror(&source, &target.url(), &["--store", &store]);
    stops_with(&pair, "mirror/target", &["MyISAM", "InnoDB"]);
    target.sql("ALTER TABLE item ENGINE = InnoDB");
    pair.millrace.ok(&["resume", "mirror"]);
    stops_with(&pair, "mirror/target", &["already has rows in item"]);
    pair.millrace.ok(&["load", "mirror"]);
    pair.millrace.wait();
    target.assert_equals(&pair.source);
    pair.millrace.run(&["switchover", "mirror/target"]).expect(3, &["PostgreSQL"]);
    pair.millrace.ok(&["remove", "mirror"]);
    assert_eq!(target.sql("SHOW TABLES"), "item");
}
