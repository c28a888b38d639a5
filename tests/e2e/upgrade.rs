//! An earlier release is killed in mid-flight, and this build goes on from there.
//! `PREVIOUS=PATH make test ONLY="--ignored upgrade::"` runs it with that release's binary.

use millrace_rig::{Deployment, Other, SERVICES};

use crate::{KAFKA, MARIADB, SOURCES, TARGETS};

const SCHEMA: &str = "
    CREATE TABLE event (n int, note text);
    CREATE TABLE bulk (id int PRIMARY KEY, filler text);
    INSERT INTO bulk SELECT n, repeat('x', 500) FROM generate_series(1, 40000) n;";

/// A row that came twice would show in `event`, which has no key.
fn writes(first: u32) -> String {
    format!(
        "SELECT format('INSERT INTO event (n) VALUES (%s); UPDATE bulk SET filler = %1$s WHERE id = %1$s', n)
         FROM generate_series({first}, {first} + 999) n \\gexec"
    )
}

fn goes_on(is_on_kafka: bool) {
    let [source, store, copy, loading, relayed] =
        [&SOURCES, &TARGETS, &TARGETS, &TARGETS, &TARGETS].map(|server| server.database());
    source.sql(SCHEMA);
    let mut millrace = Deployment::new(std::env::var("PREVIOUS").expect("PREVIOUS names a binary"));
    let others = [MARIADB.database(), Other::sqlite(millrace.folder(), "copy.db")];
    let kafka = KAFKA.url();
    let topic = format!("upgrade-{}", source.name);
    let definitions = format!(
        "sources.shop = {{ url = '{}', load_rate = '8 MB' }}
         destinations.copy.url = '{}'
         destinations.mysql.url = '{}'
         destinations.sqlite.url = '{}'
         destinations.topic = {{ url = '{kafka}', topic = '{topic}' }}
         subscriptions.all = {{ source = 'shop', destinations = ['copy', 'mysql', 'sqlite', 'topic'] }}",
        source.url(),
        copy.url(),
        others[0].url(),
        others[1].url()
    );
    if is_on_kafka {
        millrace.serve_apart(&store, &definitions, &["--queue", &kafka]);
    } else {
        millrace.serve(&store, &definitions, &[]);
    }
    millrace.wait();
    let relay = format!(
        "sources.topic = {{ url = '{kafka}', topic = '{topic}' }}
         destinations.relayed.url = '{}'
         subscriptions.relay = {{ source = 'topic', destinations = ['relayed'] }}",
        relayed.url()
    );
    millrace.define(&relay, &[]).expect(0, &[]);
    source.sql(&writes(1));
    relayed.until("SELECT count(*) = 1000 FROM event");

    // One stream is in its load, one is paused behind a backlog, and the others are delivering.
    millrace.ok(&["pause", "all/sqlite"]);
    let late = format!(
        "destinations.loading.url = '{}'\nsubscriptions.late = {{ source = 'shop', destinations = ['loading'] }}",
        loading.url()
    );
    millrace.define(&late, &[]).expect(0, &[]);
    loading.until("SELECT count(*) > 0 FROM bulk");
    source.sql(&writes(1001));
    let processes: &[&str] = if is_on_kafka { &SERVICES } else { &["all"] };
    for name in processes {
        millrace.kill(name);
    }
    assert_eq!(loading.sql("SELECT count(*) < 40000 FROM bulk"), "t");
    source.sql(&format!("ALTER TABLE event ADD later int DEFAULT 7; {}", writes(2001)));

    millrace.set_binary(env!("CARGO_BIN_EXE_millrace"));
    for name in processes {
        millrace.restart(name);
    }
    millrace.until_answering();
    millrace.ok(&["resume", "all/sqlite"]);
    // The topic must have all before the relay is waited for.
    millrace.wait();
    millrace.wait();
    for database in [&copy, &loading, &relayed] {
        database.assert_equals(&source);
    }
    for other in &others {
        other.assert_equals(&source);
    }
    millrace.ok(&["diff", "late"]);
}

#[test]
#[ignore = "it needs an earlier release's binary"]
fn on_the_embedded_queue() {
    goes_on(false);
}

#[test]
#[ignore = "it needs an earlier release's binary"]
fn on_kafka() {
    goes_on(true);
}
