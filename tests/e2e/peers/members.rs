use super::Group;
use crate::{ITEMS, SOURCES, assert_says};

const TRACES: &str = "SELECT nspname FROM pg_namespace WHERE nspname = 'millrace' UNION ALL SELECT tgname FROM pg_trigger WHERE NOT tgisinternal";

#[test]
fn a_member_leaves_with_its_last_changes_delivered_and_can_come_back() {
    let group = Group::live(3, ITEMS, "winner = 'primary'");
    let ([eu, us, ap], millrace) = (&group.members[..].try_into().map(<[_; 3]>::each_ref).unwrap(), &group.millrace);
    let listing = |members: &str| {
        millrace.define(&format!("peer_groups.world = {{ winner = 'primary', members = {members} }}"), &[])
    };
    listing("['us', 'eu', 'ap']").expect(2, &["members keep their order"]);
    listing("['eu']").expect(2, &["list 2 to 16 members"]);
    listing("['eu', 'us', 'pa']").expect(2, &["did you mean \"ap\""]);
    millrace.define("peer_groups.world.members = ['eu', 'us', 'ap']", &[]).expect(2, &["winner cannot change"]);
    millrace.run(&["pause", "world", "--table", "item"]).expect(3, &["peer group"]);
    assert_says(&millrace.fetch("/v1/peer_groups/world"), &[r#"["eu","us","ap"]"#]);

    millrace.ok(&["pause", "world/eu-ap"]);
    eu.sql("UPDATE item SET label = 'last' WHERE id = 1");
    std::thread::scope(|scope| {
        scope.spawn(|| listing("['us', 'ap']").expect(0, &[]));
        millrace_rig::until("its streams have gone", || millrace.stream("world/us-eu").is_null());
        millrace.ok(&["resume", "world"]);
    });
    assert_eq!(
        eu.sql(&format!("{TRACES} UNION ALL SELECT relreplident::text FROM pg_class WHERE relname = 'item'")),
        "d"
    );
    eu.sql("UPDATE item SET label = 'alone'");
    ap.sql("UPDATE item SET label = 'ap' WHERE id = 2");
    millrace.wait();
    us.assert_equals(ap);
    assert_eq!(us.sql("SELECT label FROM item WHERE id < 4 ORDER BY id"), "last\nap\nitem 3");

    listing("['us', 'ap', 'eu']").expect(0, &[]);
    millrace.try_wait(&[]).expect(1, &["[table_has_rows", "millrace load world/us-eu"]);
    eu.sql("DELETE FROM item WHERE id = 5");
    millrace.ok(&["pause", "world/ap-us"]);
    millrace.ok(&["load", "world/us-eu"]);
    assert_says(&eu.try_sql("DELETE FROM item").unwrap_err(), &["is being loaded from another member"]);
    ap.sql("ALTER TABLE item ADD COLUMN size int; UPDATE item SET size = 1");
    millrace.ok(&["resume", "world"]);
    millrace.try_wait(&[]).expect(1, &["lacks the column size", "drop it", "millrace.only_here"]);
    // Until it has been loaded, nothing that is done there reaches the others.
    eu.sql("DROP TABLE item");
    millrace.ok(&["resume", "world"]);
    group.converges();
    group.concurrently(&[(0, "UPDATE item SET label = 'eu'"), (2, "UPDATE item SET label = 'ap'")]);
    assert_eq!(eu.sql("SELECT label, size, count(*) FROM item GROUP BY 1, 2"), "ap|1|5");
    us.sql("SET millrace.only_here = on; CREATE INDEX own ON item (label)");
    group.converges();
    assert_eq!(ap.sql("SELECT to_regclass('own')"), "");

    millrace.ok(&["remove", "world/ap"]);
    millrace.run(&["remove", "world/eu"]).expect(3, &["only one member would be left"]);
    millrace.ok(&["remove", "world"]);
    assert_eq!([eu, us, ap].map(|member| member.sql(TRACES)), ["", "", ""]);
}

#[test]
fn members_that_are_alike_need_no_load_and_any_role_may_write() {
    let group = Group::on(&SOURCES, 2, ITEMS, "load = 'none'\ncounters = { item = ['label'] }");
    let role = format!("app_{}", group.members[1].name);
    group.members[1].sql(&format!(
        "{ITEMS} CREATE TABLE lonely (id int); CREATE ROLE {role}; GRANT ALL ON item TO {role};
         ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {role}"
    ));
    let mut group = group;
    group.millrace.serve(&group.store, &group.definitions(), &[]);
    group.millrace.wait();
    let (us, millrace) = (&group.members[1], &group.millrace);
    millrace.run(&["check"]).expect(1, &["eu has no table public.lonely", "column label of an integer type"]);
    us.sql(&format!("DROP TABLE lonely; SET ROLE {role}; TRUNCATE item; INSERT INTO item VALUES (9, 'app')"));
    assert_eq!(us.sql(&format!("SELECT has_table_privilege('{role}', 'millrace.peer_versions', 'INSERT')")), "f");
    group.converges();
    assert_eq!(group.members[0].sql("TABLE item"), "9|app");
}
