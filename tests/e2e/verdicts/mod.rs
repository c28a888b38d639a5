//! Success means that the copy is right: what `wait`, `diff`, `check`, `switchover` and dry runs say of a wrong one.

mod damage;
mod diff;
mod dry_runs;
mod silent;
mod switchover;
mod values;

use serde_json::Value;

use crate::Pair;

const STREAM: &str = "mirror/target";

/// With its exit code.
fn diff(pair: &Pair) -> (i32, Value) {
    let outcome = pair.millrace.run(&["diff", STREAM, "--json"]);
    (outcome.code, serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{}", outcome.stderr)))
}

#[track_caller]
fn is_equal(pair: &Pair) {
    pair.millrace.run(&["diff", STREAM]).expect(0, &["There are no differences"]);
}

fn codes(pair: &Pair) -> Vec<String> {
    let checked: Value = serde_json::from_str(&pair.millrace.run(&["check", "--json"]).stdout).unwrap();
    checked["findings"].as_array().unwrap().iter().map(|finding| finding["code"].as_str().unwrap().into()).collect()
}
