//! What a filter and a column list on every table cost. Every row passes, so the target has as much to do.
//!
//! A rule may change what its source logs, so each variant has a source and a backlog of its own.

use millrace_rig::Database;

use crate::{
    backlog::{lap, report},
    contenders::{Contender, Millrace},
    median,
    stage::{Stage, definitions, setting},
    workload::PGBENCH,
};

/// Each table's key, the column that changes, and the others but `filler`.
const TABLES: [(&str, &str, &str, &str); 4] = [
    ("accounts", "aid", "abalance", "'bid'"),
    ("branches", "bid", "bbalance", ""),
    ("tellers", "tid", "tbalance", "'bid'"),
    ("history", "aid", "delta", "'tid', 'bid', 'mtime'"),
];

type Rule = fn(&str, &str, &str) -> String;

const VARIANTS: [(&str, Rule); 3] = [
    ("no rules", |_, _, _| String::new()),
    ("a filter on the key", |key, value, others| {
        format!("where = '{key} between 1 and 1e9', columns = ['{key}', '{value}', {others}]")
    }),
    ("a filter that needs old rows", |key, value, others| {
        format!("where = '{key} > 0 and {value} > -2000000000', columns = ['{key}', '{value}', 'filler', {others}]")
    }),
];

fn checksums(database: &Database) -> String {
    let sum = |(table, key, value, _)| format!("SELECT count(*), sum({key}::int8 * {value}) FROM pgbench_{table};");
    database.sql(&TABLES.map(sum).concat())
}

pub(crate) fn run(stage: &Stage) {
    let transactions = PGBENCH.scaled(setting("SIZE").unwrap_or(1.0));
    println!("\nRules, on {}: {transactions} transactions", PGBENCH.title);
    let mut field = VARIANTS.map(|(name, rule)| {
        let source = PGBENCH.source(stage);
        let rules = TABLES
            .map(|(table, key, value, others)| format!("rules.pgbench_{table} = {{ {} }}\n", rule(key, value, others)));
        let millrace = Millrace::defined(stage, |target| definitions(&source, &[target.url()]) + &rules.concat());
        (name, millrace, source, Vec::new())
    });
    for (_, millrace, ..) in &mut field {
        millrace.hold();
    }
    for round in 1..=setting("ROUNDS").unwrap_or(5) {
        for turn in 0..VARIANTS.len() {
            let (name, millrace, source, laps) = &mut field[(turn + round as usize) % VARIANTS.len()];
            // The others' log must not count towards its backlog.
            millrace.deployment.restart("capture");
            millrace.hold();
            PGBENCH.commit(source, transactions, round);
            let lap = laps.push_mut(lap(stage, millrace, round));
            assert_eq!(checksums(&millrace.target), checksums(source), "{name}");
            println!("  round {round}, {name}: {:.2} s", lap.seconds);
        }
    }
    let plain = median(field[0].3.iter().map(|lap| lap.seconds));
    for (name, .., laps) in &field {
        report(name, laps, transactions * PGBENCH.changes_each, plain);
    }
}
