//! The audit log.

use millrace_rig::{Deployment, until};

use crate::{ITEMS, Pair, assert_says};

fn actions(millrace: &Deployment, arguments: &[&str]) -> Vec<String> {
    let entries = millrace.list("entries", &[&["audit"], arguments].concat());
    entries.iter().map(|entry| entry["action"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn states_definitions_and_commands_are_recorded_without_secrets_and_outlive_their_stream() {
    let mut pair = Pair::live(ITEMS);
    pair.millrace.set("USER", "operator");
    let millrace = &pair.millrace;
    let states = || {
        let mut states = actions(millrace, &["mirror/target", "--kind", "state"]);
        states.retain(|state| state != "starting");
        states.dedup();
        states
    };
    millrace.ok(&["pause", "mirror"]);
    millrace.ok(&["resume", "mirror"]);
    millrace.wait();
    pair.target.sql("DELETE FROM item WHERE id = 1");
    pair.source.sql("DELETE FROM item WHERE id = 1");
    millrace.until_state("mirror/target", "stopped");
    millrace.run(&["skip", "mirror/target", "--sequence", "9"]).expect(3, &[]);
    millrace.ok(&["skip", "mirror/target", "--sequence", "1"]);
    millrace.wait();
    assert_says(&millrace.ok(&["log", "source"]), &["to mirror/target as 1, skipped"]);
    assert_eq!(states(), ["loading", "live", "paused", "live", "stopped", "live"]);

    let changed = format!("destinations.target = {{ url = '{}', agents = 2 }}", pair.target.url_as("postgres:hunter2"));
    millrace.define(&changed, &[]).expect(0, &[]);
    millrace.ok(&["remove", "mirror"]);
    assert_eq!(actions(millrace, &["mirror", "--kind", "command"]), ["pause", "resume", "skip", "skip", "remove"]);
    assert_eq!(actions(millrace, &["mirror/target", "--kind", "definition"]), ["added", "added", "changed", "removed"]);
    let (text, json) = (millrace.ok(&["audit"]), millrace.ok(&["audit", "--json"]));
    assert_says(
        &text,
        &["operator by command at 127.0.0.1", "refused: transaction 9", "sequence=1", "agents, url", "is missing"],
    );
    assert!(json.contains("postgres:****") && !json.contains("hunter2"));
    millrace.run(&["audit", "--limit", "1"]).expect(0, &["--before"]);
    assert_eq!(actions(millrace, &["--since", "2999-01-01"]), [""; 0]);
}

#[test]
fn each_phase_of_each_transaction_is_recorded_once_by_level_even_through_a_crash() {
    let mut pair = Pair::new(ITEMS);
    let definitions = format!(
        "{}destinations.nowhere.url = 'null:'
         subscriptions.few = {{ source = 'source', destinations = ['nowhere'], audit = 'all', rules.item.where = 'id < 100' }}",
        pair.definitions().replace("['target']", "['target'], audit = 'delivery'")
    );
    pair.millrace.serve(&pair.target, &definitions, &[]);
    pair.millrace.wait();
    pair.source.sql("INSERT INTO item VALUES (6), (100); INSERT INTO item VALUES (101)");
    pair.millrace.wait();
    let phases =
        |millrace: &Deployment, name: &str| actions(millrace, &[name, "--kind", "transaction", "--limit", "10000"]);
    let mut few = phases(&pair.millrace, "few");
    few.sort();
    assert_eq!(few, ["assigned", "captured", "captured", "completed", "delivered", "filtered", "filtered"]);
    assert_says(&pair.millrace.ok(&["audit", "few"]), &["1 of 2 changes", "transaction 1 at 0/"]);

    let mut writer = pair.source.session();
    for id in 200..500 {
        writer.sql(&format!("INSERT INTO item VALUES ({id})"));
        if id % 100 == 50 {
            pair.millrace.restart("all");
        }
    }
    pair.converges();
    until("all are completed", || {
        let all = phases(&pair.millrace, "mirror");
        all.len() == 3 * 302
            && ["assigned", "delivered", "completed"].map(|phase| all.iter().filter(|seen| *seen == phase).count())
                == [302; 3]
    });
}

#[test]
fn what_is_dropped_is_not_called_delivered() {
    let mut pair = Pair::new(ITEMS);
    pair.millrace.serve(&pair.target, &pair.definitions().replace("['target']", "['target'], audit = 'delivery'"), &[]);
    let millrace = &pair.millrace;
    millrace.wait();
    millrace.ok(&["pause", "mirror"]);
    let after = pair.source.sql("INSERT INTO item VALUES (6); SELECT pg_current_wal_lsn()");
    pair.source.sql("INSERT INTO item VALUES (7)");
    millrace.ok(&["resume", "mirror", "--after", &after]);
    millrace.wait();
    let phases = actions(millrace, &["--kind", "transaction"]);
    assert_eq!(phases, ["assigned", "assigned", "skipped", "delivered", "completed"]);
    assert_says(&millrace.ok(&["log", "mirror"]), &["as 1, skipped", "as 2, delivered"]);
}
