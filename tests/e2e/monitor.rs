//! Samples, thresholds, the webhook and pruning.

use millrace_rig::{Receiver, until, until_some};
use serde_json::Value;

use crate::{ITEMS, Pair, assert_says};

const HOOK: &str = "/hook/t0ken";

#[test]
fn each_threshold_calls_the_webhook_once_and_again_when_it_is_over() {
    let (mut pair, hook) = (Pair::new(ITEMS), Receiver::start());
    pair.millrace.set("MILLRACE_SECRET_HOOK", &format!("{}{HOOK}", hook.url));
    pair.millrace.set("MILLRACE_WEBHOOK", "${secret:hook}");
    hook.refuse_next(1);
    let settings = ["--monitor-interval", "1s", "--alert-lag", "3s", "--alert-held-log", "1"];
    let mut pair = pair.start(&settings);
    // Two controls must not say everything twice.
    let address = format!("127.0.0.1:{}", millrace_rig::free_port());
    pair.millrace.wait();
    pair.millrace.start(
        "second",
        &[&["serve", "control", "--store", &pair.target.url(), "--listen", &address], &settings[..]].concat(),
    );
    let told = |alert: &str, status: &str| -> Vec<Value> {
        let of = |call: &Value| call["alert"] == alert && call["status"] == status;
        until_some(&format!("{alert} is {status}"), || {
            Some(hook.json(HOOK).into_iter().filter(of).collect()).filter(|all: &Vec<_>| !all.is_empty())
        })
    };
    pair.target.sql("DELETE FROM item WHERE id = 1");
    pair.source.sql("UPDATE item SET label = 'new'");
    assert_says(
        told("stopped", "firing")[0]["message"].as_str().unwrap(),
        &["is missing", "millrace resume mirror/target --force"],
    );
    assert_eq!(told("conflicts", "firing")[0]["subject"], "mirror/target");
    assert_eq!(told("held_log", "firing")[0]["subject"], "source source");
    told("lag", "firing");
    pair.millrace.run(&["status"]).expect(1, &["alert: mirror/target has met conflicts"]);
    pair.millrace.ok(&["resume", "mirror", "--force"]);
    told("lag", "resolved");
    assert_eq!((told("stopped", "resolved").len(), told("stopped", "firing").len()), (1, 1));
    assert!(pair.millrace.log().contains("it answers 500") && !pair.millrace.log().contains("t0ken"));
    assert_says(&pair.millrace.ok(&["audit", "--kind", "alert"]), &["firing", "resolved"]);
}

#[test]
fn samples_add_up_to_what_was_delivered_and_old_history_goes() {
    let pair = Pair::new(ITEMS).start(&["--monitor-interval", "1s", "--keep-history", "1h"]);
    let (millrace, target) = (&pair.millrace, &pair.target);
    let samples = || millrace.list("samples", &["history", "mirror", "--since", "10m"]);
    millrace.wait();
    until("there is a sample", || !samples().is_empty());
    pair.source.sql(&"UPDATE item SET label = random();".repeat(20));
    let total = |key: &str| {
        samples()
            .iter()
            .map(|sample| sample[key].as_f64().unwrap() * sample["seconds"].as_f64().unwrap())
            .sum::<f64>()
            .round()
    };
    until("the samples have it all", || {
        (total("transactions_per_second"), total("changes_per_second")) == (20.0, 100.0)
    });
    let is_timed = |sample: &Value| {
        ["capture", "queue", "apply"].iter().all(|stage| sample[format!("{stage}_seconds")].as_f64() > Some(0.0))
    };
    assert!(samples().iter().any(is_timed));
    millrace.run(&["history", "--since", "yesterday"]).expect(2, &["such as 2h"]);

    target.sql("DELETE FROM item WHERE id < 3");
    pair.source.sql("DELETE FROM item WHERE id = 1; DELETE FROM item WHERE id = 2");
    millrace.until_state("mirror/target", "stopped");
    millrace.ok(&["resume", "mirror", "--force"]);
    until("it has stopped again", || millrace.stream("mirror/target")["blocked_sequence"] == 22);
    let stale = ["-sS", "--noproxy", "*", "-d", r#"{"stream":"mirror","force":true,"sequence":21}"#];
    let reply = millrace_rig::output(
        std::process::Command::new("curl").args(stale).arg(format!("http://{}/v1/resume", millrace.address)),
    );
    assert_says(&reply, &["transaction 22 blocks it now"]);
    let mut pair = pair;
    pair.millrace.kill("mirror");
    pair.target.sql(
        "UPDATE millrace.audit SET at = at - interval '2 h' WHERE kind <> 'command'; UPDATE millrace.samples SET at = at - interval '2 h';
         UPDATE millrace.conflicts SET recorded_at = recorded_at - interval '2 h'",
    );
    pair.millrace.restart("mirror");
    pair.target.until(
        "SELECT NOT EXISTS (SELECT FROM (SELECT at FROM millrace.audit UNION SELECT at FROM millrace.samples) own WHERE at < now() - interval '1 h')
             AND (SELECT array_agg(record ->> 'resolution') FROM millrace.conflicts) = '{stopped}'",
    );
    assert_eq!(pair.target.sql("SELECT count(*) FROM millrace.audit WHERE kind = 'command'"), "2");
}
