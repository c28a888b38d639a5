//! The example, and the mailbox's ways.

use std::fs;

use millrace_rig::{Other, until};

use super::{Field, Laptop};
use crate::assert_says;

fn files(field: &Field, rep: usize, prefix: &str) -> Vec<(String, Vec<u8>)> {
    let entries = field.mailbox(rep).read_dir().unwrap().map(|entry| entry.unwrap());
    let matching = entries.filter(|entry| entry.file_name().to_str().unwrap().starts_with(prefix));
    let mut all: Vec<_> = matching
        .filter_map(|entry| Some((entry.file_name().into_string().unwrap(), fs::read(entry.path()).ok()?)))
        .collect();
    all.sort();
    all
}

fn put(field: &Field, rep: usize, files: &[(String, Vec<u8>)]) {
    for (name, bytes) in files.iter() {
        fs::write(field.mailbox(rep).join(format!("copy of {name}")), bytes).unwrap();
    }
}

#[test]
fn each_rep_has_its_slice_and_rows_follow_their_links_schema_changes_and_passthrough() {
    let field = Field::live("", "");
    let Field { millrace, office, .. } = &field;
    assert_eq!(field.at(1).sql("SELECT name FROM customer; SELECT count(*) FROM product"), "Bakery\n2");
    for rep in [1, 3] {
        field.at(rep).sql(
            "CREATE TABLE seen (what);
             CREATE TRIGGER a AFTER INSERT ON expense BEGIN INSERT INTO seen VALUES ('+expense'); END;
             CREATE TRIGGER b AFTER DELETE ON expense BEGIN INSERT INTO seen VALUES ('-expense'); END;
             CREATE TRIGGER c AFTER UPDATE ON expense BEGIN INSERT INTO seen VALUES ('~expense'); END;",
        );
        for table in ["customer", "orders", "order_line"] {
            for (event, sign) in [("INSERT", '+'), ("DELETE", '-')] {
                field.at(rep).sql(&format!("CREATE TRIGGER {event}_{table} AFTER {event} ON {table} BEGIN INSERT INTO seen VALUES ('{sign}{table}'); END"));
            }
        }
    }
    let seen = |rep: usize| field.at(rep).sql("SELECT group_concat(what, ' ') FROM seen; DELETE FROM seen");

    office.sql("UPDATE expense SET rep_id = 2 WHERE id = 1; UPDATE expense SET rep_id = 3 WHERE id = 2");
    field.converges();
    assert_eq!([seen(1), seen(3)], ["-expense", "+expense"]);
    assert_eq!(field.at(2).sql("SELECT note FROM expense"), "fuel");
    office.sql("BEGIN; INSERT INTO link VALUES (3, 3); DELETE FROM link WHERE rep_id = 1; COMMIT");
    field.converges();
    assert_eq!([seen(1), seen(3)], ["-order_line -orders -customer", "+customer +orders +order_line"]);

    office.sql(
        "ALTER TABLE customer ADD terms int NOT NULL DEFAULT 30, DROP region_id; ALTER TABLE link RENAME customer_id TO client;
         ALTER TABLE orders RENAME note TO remark; INSERT INTO link VALUES (1, 2); ALTER TABLE link RENAME client TO customer_id;
         CREATE TABLE visit (id int PRIMARY KEY); INSERT INTO visit VALUES (1)",
    );
    millrace.ok(&["passthrough", "field", "--sql", "INSERT INTO visit SELECT id + 1 FROM visit"]);
    field.converges();
    for rep in 1..=3 {
        assert_eq!(field.at(rep).sql("SELECT sum(id) FROM visit"), "3");
    }
    assert_eq!(seen(1), "+customer +orders +order_line", "no table has been loaded again");

    office.sql("ALTER TABLE order_line ALTER quantity TYPE bigint USING quantity * 2; INSERT INTO link VALUES (1, 3); TRUNCATE contact");
    field.converges();
    office.sql("INSERT INTO link VALUES (3, 1); UPDATE customer SET id = 9 WHERE id = 2");
    field.converges();

    millrace.wait();
    let mailbox = &millrace.stream("field/rep-1")["mailbox"];
    assert!(mailbox["sent"].as_u64() > Some(0) && mailbox["confirmed"] == mailbox["sent"], "{mailbox}");
    assert_says(&millrace.ok(&["status"]), &["resend counts 0 out and 0 in, last heard from at 20"]);
    assert_eq!(field.store.sql("SELECT count(*) FROM millrace.mailbox_parts"), "0");
    millrace.ok(&["remove", "field"]);
    assert_eq!(field.store.sql("SELECT count(*) FROM millrace.kept_rows"), "0");
    assert_eq!(office.sql("SELECT to_regnamespace('millrace') IS NULL"), "t");
}

#[test]
fn each_stray_message_is_set_aside_with_its_reason_and_a_missing_one_is_asked_for() {
    let mut field = Field::new("");
    field.millrace.serve(&field.store, &field.definitions(""), &[]);
    let Field { millrace, office, .. } = &field;
    millrace.wait();
    let first = files(&field, 1, "to-site");
    millrace
        .run(&["remote", "sync", "--mailbox", "millrace-files/rep-1", "--database", "sqlite:1.db"])
        .expect(1, &["--key"]);
    millrace.run(&["remote", "sync", "--mailbox", "nowhere", "--database", "sqlite:1.db"]).expect(2, &["is no folder"]);
    put(&field, 1, &files(&field, 3, "to-site"));
    field.sync(1).expect(0, &["meant for another site, rep-3"]);
    put(&field, 1, &first);
    field.sync(1).expect(0, &["already applied"]);

    let spend = |amount: u32| {
        office.sql(&format!("INSERT INTO expense (rep_id, amount) VALUES (1, {amount})"));
        millrace.wait();
        files(&field, 1, "to-site")
    };
    let lost = spend(1);
    for (name, _) in &lost {
        fs::remove_file(field.mailbox(1).join(name)).unwrap();
    }
    let (name, mut bytes) = spend(2).pop().unwrap();
    put(&field, 1, &[(format!("half {name}"), bytes[..bytes.len() / 2].to_vec())]);
    *bytes.last_mut().unwrap() ^= 1;
    put(&field, 1, &[(name, bytes)]);
    field.sync(1).expect(0, &["a resend is asked for", "cut short", "checksum is wrong", "0 out and 1 in"]);
    put(&field, 1, &lost);
    field.sync(1).expect(0, &["old resend count"]);
    field.converges();
    assert_eq!(millrace.stream("field/rep-1")["mailbox"]["resend_count"], 1);

    // Another head office, with the same names and keys.
    let other = Field::live("", "");
    other.office.sql("DELETE FROM expense");
    other.millrace.wait();
    put(&field, 1, &files(&other, 1, "to-site"));
    field.sync(1).expect(0, &["unknown sender"]);
    field.has_slice(1);

    // The site goes back to a copy of its file, and then the store to an earlier position.
    let file = millrace.folder().join("1.db");
    let copy = fs::read(&file).unwrap();
    field.at(1).sql("INSERT INTO expense (rep_id, amount) VALUES (1, '3.00')");
    field.exchange(1);
    field.exchange(1);
    for name in ["1.db-wal", "1.db-shm"] {
        let _ = fs::remove_file(millrace.folder().join(name));
    }
    fs::write(&file, copy).unwrap();
    spend(4);
    field
        .sync_in(1, "millrace-files/rep-1", &[])
        .expect(1, &["confirms what was never sent", "millrace reset field/rep-1"]);
    millrace.ok(&["reset", "field/rep-1"]);
    field.until_equal(1);
    assert_eq!(office.sql("SELECT count(*) FROM expense WHERE amount = 3"), "1");
}

#[test]
fn a_site_is_extracted_and_then_exchanges_over_http_on_a_schedule_until_its_key_is_revoked() {
    let mut field = Field::new(
        "INSERT INTO contact (customer_id, name) SELECT 1, md5(n::text) || md5(n || 'b') FROM generate_series(1, 20000) n",
    );
    field.millrace.set("MILLRACE_TOKEN", "operator");
    field.millrace.serve(&field.store, &field.definitions(""), &[]);
    field.millrace.until_answering();
    field.millrace.ok(&["extract", "rep-1", "--to", "ready.db"]);
    field.millrace.run(&["extract", "rep-1", "--to", "ready.db"]).expect(2, &["exists"]);
    field.laptops[0] = Laptop::Sqlite(Other::Sqlite(field.millrace.folder().join("ready.db")));
    field.has_slice(1);

    let url = format!("http://{}", field.millrace.address);
    let over_http = |field: &Field, rep: usize| field.sync_in(rep, &format!("box-{rep}"), &["--url", &url]);
    field.at(1).sql("INSERT INTO expense (rep_id, amount, note) VALUES (1, '5.00', 'lunch')");
    over_http(&field, 1).expect(0, &["already applied", "posted 1 changes"]);
    field.office.until("SELECT count(*) = 1 FROM expense WHERE note = 'lunch'");

    // A download that has broken off goes on behind what it has.
    field.millrace.wait();
    let (name, bytes) = files(&field, 2, "to-site").into_iter().max_by_key(|file| file.1.len()).unwrap();
    fs::create_dir(field.millrace.folder().join("box-2")).unwrap();
    field.millrace.write(&format!("box-2/.{name}"), &bytes[..1000]);
    fs::write(field.mailbox(2).join(&name), [&[0; 1000], &bytes[1000..]].concat()).unwrap();
    over_http(&field, 2).expect(0, &["0 out and 0 in"]);
    field.has_slice(2);
    field.millrace.run(&["extract", "rep-2", "--to", "again.db"]).expect(1, &["millrace reset field/rep-2"]);

    field.millrace.start(
        "site",
        &[
            "remote",
            "sync",
            "--watch",
            "--mailbox",
            "box-3",
            "--database",
            "sqlite:3.db",
            "--key",
            "key-3",
            "--url",
            &url,
        ],
    );
    until("the site has been built", || field.rows(3)[0] == field.rows(3)[1]);
    field.at(3).sql("INSERT INTO expense (rep_id, amount, note) VALUES (3, '6.00', 'watched')");
    field.office.until("SELECT count(*) = 1 FROM expense WHERE note = 'watched'");
    assert_eq!(field.millrace.stop("site"), Some(0));

    let changed = field.definitions("send_every = '1h'").replace("${secret:rep_{site}}", "new {site}");
    field.millrace.define(&changed, &[]).expect(0, &[]);
    over_http(&field, 1).expect(3, &["revoked"]);
    field.millrace.write("key-1", "new 1");
    field.millrace.wait();
    field.sync(1);
    field.has_slice(1);
    field.millrace.wait();
    let (posted, sent) =
        (files(&field, 1, "to-site"), || field.millrace.stream("field/rep-1")["mailbox"]["sent"].clone());
    for _ in 0..2 {
        let before = sent();
        field.office.sql("UPDATE product SET price = price + 1");
        until("it is ready to be sent", || sent() != before);
    }
    assert!(files(&field, 1, "to-site").iter().all(|file| posted.contains(file)));
    field.millrace.wait();
    field.sync(1);
    field.has_slice(1);
    let said = field.millrace.ok(&["export"]) + &field.millrace.log() + &field.millrace.ok(&["audit"]);
    assert!(!said.contains("new {site}") && !said.contains("new 1") && !said.contains("secret of"));
}
