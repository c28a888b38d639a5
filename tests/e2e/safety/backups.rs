//! Dumps of a database that Millrace works on, and what is left once it has gone.

use millrace_rig::{Database, output};

use super::whole_schema;
use crate::{ITEMS, Pair, SOURCES, TARGETS, deployment};

const SHOP: &str = "
    CREATE TABLE customer (id serial PRIMARY KEY, name text, region int); INSERT INTO customer (name) VALUES ('ann'), ('bea');
    CREATE TABLE sale (id bigint GENERATED ALWAYS AS IDENTITY (INCREMENT 32) PRIMARY KEY, customer int REFERENCES customer);
    CREATE TABLE coded (code text NOT NULL, note text); CREATE UNIQUE INDEX by_code ON coded (code);
    ALTER TABLE coded REPLICA IDENTITY USING INDEX by_code; CREATE TABLE trail (at int);";

fn give_to_new_role(database: &Database) -> String {
    let name = format!("owner_{}", database.name);
    database.sql(&format!("CREATE ROLE {name} LOGIN; ALTER DATABASE {} OWNER TO {name}", database.name));
    name
}

#[test]
fn the_owner_can_dump_and_restore_and_a_copy_is_left_alone() {
    let pair = Pair::new("");
    let owner = give_to_new_role(&pair.source);
    pair.source.sql(&format!("SET ROLE {owner}; {ITEMS}"));
    pair.target.sql(&format!("CREATE ROLE {owner} LOGIN; ALTER DATABASE {} OWNER TO {owner}", pair.target.name));
    let pair = pair.start(&[]);
    pair.millrace.wait();
    for database in [&pair.source, &pair.target] {
        assert!(output(database.program("pg_dump").args(["-U", &owner])).contains("item 5"));
    }
    let secret = pair.source.try_sql(&format!("SET ROLE {owner}; TABLE information_schema._millrace_secret"));
    assert!(secret.unwrap_err().contains("permission denied"));

    let is_left_alone = |copy: &Database| {
        let keyless = "CREATE TABLE keyless (n int); SELECT relreplident, (SELECT count(*) FROM pg_publication_rel WHERE prrelid = c.oid)
                       FROM pg_class c WHERE relname = 'keyless'";
        assert_eq!(copy.sql(keyless), "d|0");
    };
    // pg_dump 18 lists a publication's tables even where it leaves them out.
    let lists_excluded = SOURCES.major_version() >= 18;
    let without_schema: &[&str] =
        if lists_excluded { &["-N", "millrace", "--no-publications"] } else { &["-N", "millrace"] };
    for (options, role) in [(&[][..], "postgres"), (without_schema, "postgres"), (&["--no-owner"], &owner)] {
        let copy = SOURCES.database();
        copy.sql(&format!("ALTER DATABASE {} OWNER TO {owner}", copy.name));
        copy.sql(&format!("SET ROLE {role};\n{}", output(pair.source.program("pg_dump").args(options))));
        is_left_alone(&copy);
        let sender = format!("SELECT active_pid FROM pg_replication_slots WHERE database = '{}'", pair.source.name);
        let before = copy.sql(&sender);
        pair.millrace.ok(&["detach", &copy.url()]);
        assert_eq!((copy.sql("SELECT count(*) FROM pg_publication"), copy.sql(&sender)), ("0".into(), before));
    }

    // A copy of its files has the event triggers, but no slot.
    let (mut pair, admin) = (pair, SOURCES.existing("postgres"));
    pair.millrace.stop("mirror");
    let name = format!("copy_of_{}", pair.source.name);
    admin.sql(&format!("CREATE DATABASE {name} TEMPLATE {}", pair.source.name));
    let copy = SOURCES.existing(&name);
    is_left_alone(&copy);
    assert_eq!(copy.sql("ALTER TABLE item DROP CONSTRAINT item_pkey; UPDATE item SET id = 0; SELECT relreplident FROM pg_class WHERE relname = 'item'"), "d");
    // Dropping the schema takes nothing else with it.
    copy.sql("DROP SCHEMA millrace CASCADE; CREATE TABLE afterwards (n int); DO 'BEGIN END'");
    admin.sql(&format!("DROP DATABASE {name}"));
}

#[test]
fn after_a_mirror_and_after_rules_the_source_is_as_it_was() {
    let rules = "rules.customer = { mask = ['name'], where = 'region > 1' }\nrules.coded.before_images = true\nrules.sale.mode = 'history'";
    for keys in ["", rules] {
        let pair = Pair::new(SHOP);
        let before = whole_schema(&pair.source);
        let pair = pair.serving(keys);
        assert_ne!(whole_schema(&pair.source), before);
        pair.millrace.ok(&["remove", "mirror"]);
        assert_eq!(whole_schema(&pair.source), before);
        assert_eq!(pair.source.sql("SELECT count(*) FROM pg_event_trigger"), "0");
    }
}

#[test]
fn after_a_peer_group_each_member_is_as_the_first_was() {
    let (members, store, mut millrace) = ([SOURCES.database(), SOURCES.database()], TARGETS.database(), deployment());
    members[0].sql(SHOP);
    let before = whole_schema(&members[0]);
    let [eu, us] = members.each_ref().map(Database::url);
    let definitions =
        format!("sources.eu.url = '{eu}'\nsources.us.url = '{us}'\npeer_groups.world.members = ['eu', 'us']");
    millrace.serve(&store, &definitions, &[]);
    millrace.wait();
    let sell = "INSERT INTO customer (name) SELECT 'new' FROM generate_series(1, 40)";
    members[1].sql(sell);
    millrace.wait();
    millrace.ok(&["remove", "world"]);
    for member in &members {
        assert_eq!(whole_schema(member), before);
        // Its sequence is beyond the values that the other has handed out.
        member.sql(sell);
    }
}

#[test]
fn after_a_switchover_the_new_primary_is_as_the_old_one_was() {
    let pair = Pair::new(&format!("CREATE EXTENSION citext; {SHOP}"));
    let before = pair.source.schema_dump();
    let mut pair = pair.with_plain_writer();
    pair.millrace.run(&["switchover", "mirror"]).expect(0, &[]);
    let said = pair.millrace.run(&["remove", "mirror"]).stderr;
    assert!(pair.millrace.log().contains("owns the extensions citext"));
    pair.millrace.ok(&["detach", &pair.source.url()]);
    pair.millrace.run(&["drop-store", "--store", &pair.target.url()]).expect(3, &["Stop it first"]);
    pair.millrace.stop("mirror");
    pair.paste(&said, "millrace drop-store");

    let parts = |dump: &str| {
        let is_about_it = |line: &&str| line.contains("REPLICA IDENTITY") || line.contains("FOREIGN KEY");
        dump.lines().filter(is_about_it).map(String::from).collect::<Vec<_>>()
    };
    assert_eq!(parts(&pair.target.schema_dump()), parts(&before));
    assert!(!whole_schema(&pair.target).contains("millrace"), "{}", whole_schema(&pair.target));
    assert_eq!(pair.source.schema_dump(), before);
}
