//! Draining a backlog. All contenders drain the very same one, each alone, in an order that rotates.

use millrace_rig::Database;

use crate::{
    contenders::{Contender, Debezium, End, IntoOther, Millrace, Peer, Publishing},
    median, quantile,
    stage::{Stage, setting},
    usage::{cpu_seconds, forget_peak, peak_megabytes},
    workload::{PGBENCH, Workload},
};

pub(crate) struct Lap {
    pub seconds: f64,
    cpu: Vec<(&'static str, f64)>,
    pub megabytes: Vec<(&'static str, f64)>,
}

pub(crate) fn list(figures: impl IntoIterator<Item = (&'static str, f64)>, decimals: usize) -> String {
    figures.into_iter().map(|(name, figure)| format!("{name} {figure:.decimals$}")).collect::<Vec<_>>().join(", ")
}

/// Lets one contender drain what has been committed, and holds it again.
pub(crate) fn lap(stage: &Stage, contender: &mut dyn Contender, round: u32) -> Lap {
    contender.get_ready();
    if let End::Target(target) = contender.end() {
        target.sql("VACUUM ANALYZE");
    }
    stage.targets.existing("postgres").sql("CHECKPOINT");
    let servers = [("source", stage.sources.0.pid()), ("target", stage.targets.0.pid())];
    for (_, pid) in &contender.processes() {
        forget_peak(*pid);
    }
    let before: Vec<_> =
        contender.processes().iter().chain(&servers).map(|(_, pid)| (*pid, cpu_seconds(*pid))).collect();
    let seconds = contender.drain(round);
    let used = |pid| cpu_seconds(pid) - before.iter().find(|(known, _)| *known == pid).map_or(0.0, |(_, used)| *used);
    let processes = contender.processes();
    let cpu = processes.iter().chain(&servers).map(|&(name, pid)| (name, used(pid))).collect();
    let megabytes = processes.iter().map(|&(name, pid)| (name, peak_megabytes(pid))).collect();
    contender.hold();
    Lap { seconds, cpu, megabytes }
}

type Entrant<'a> = (&'static str, Box<dyn Contender + 'a>);

pub(crate) fn race(stage: &Stage, workload: &Workload, peers: &[Peer]) {
    race_between(stage, workload, |source| {
        for absent in Peer::chosen(stage).filter(|peer| !peers.contains(peer)) {
            println!("  not in this race: {}", absent.title());
        }
        let peers = Peer::chosen(stage).filter(|peer| peers.contains(peer));
        let mut field: Vec<Entrant<'_>> = peers.map(|peer| (peer.title(), peer.enter(stage, source))).collect();
        field.insert(0, ("Millrace", Box::new(Millrace::enter(stage, source, None))));
        field
    });
}

/// Both as far as Kafka, in Debezium's format.
pub(crate) fn publish(stage: &Stage) {
    for (schemas, name) in [(false, "Millrace, without schemas"), (true, "Millrace, with schemas")] {
        race_between(stage, &PGBENCH, |source| {
            let mut field: Vec<Entrant<'_>> = Vec::new();
            if Peer::chosen(stage).any(|peer| peer == Peer::Debezium) {
                field.push(("Debezium", Box::new(Debezium::enter(stage, source, schemas))));
            }
            field.insert(0, (name, Box::new(Publishing::enter(stage, source, schemas))));
            field
        });
    }
}

pub(crate) fn other_databases(stage: &Stage) {
    race_between(stage, &PGBENCH, |source| {
        vec![
            ("Millrace into PostgreSQL", Box::new(Millrace::enter(stage, source, None))),
            ("Millrace into MariaDB", Box::new(IntoOther::mariadb(stage, source))),
            ("Millrace into SQLite", Box::new(IntoOther::sqlite(stage, source))),
        ]
    });
}

/// The first entrant is the one that the others are compared with.
fn race_between<'a>(stage: &Stage, workload: &Workload, enter: impl FnOnce(&Database) -> Vec<Entrant<'a>>) {
    let transactions = workload.scaled(setting("SIZE").unwrap_or(1.0));
    let changes = transactions * workload.changes_each;
    println!("\n{}: {transactions} transactions, {changes} row changes", workload.title);
    let source = workload.source(stage);
    let mut field: Vec<_> = enter(&source).into_iter().map(|(name, contender)| (name, contender, Vec::new())).collect();
    for (_, contender, _) in &mut field {
        contender.hold();
    }

    for round in 1..=setting("ROUNDS").unwrap_or(workload.rounds) {
        workload.commit(&source, transactions, round);
        let (contents, entrants) = (source.contents(), field.len());
        for turn in 0..entrants {
            let (name, contender, laps) = &mut field[(turn + round as usize) % entrants];
            let lap = lap(stage, &mut **contender, round);
            match contender.end() {
                End::Target(target) => assert!(target.contents() == contents, "{name} differs from the source"),
                End::Other(target) => target.assert_equals(&source),
                End::Topics(topics) => {
                    assert_eq!(topics.records(), u64::from(round) * (changes + 1), "the records of {name}")
                }
            }
            println!("  round {round}, {name}: {:.2} s (CPU seconds: {})", lap.seconds, list(lap.cpu.clone(), 2));
            laps.push(lap);
        }
    }
    let baseline = median(field[0].2.iter().map(|lap| lap.seconds));
    for (name, _, laps) in &field {
        report(name, laps, changes, baseline);
    }
}

pub(crate) fn report(name: &str, laps: &[Lap], changes: u64, millrace_seconds: f64) {
    let [least, seconds, most] = [0.0, 0.5, 1.0].map(|share| quantile(laps.iter().map(|lap| lap.seconds), share));
    println!(
        "  {name}: median {seconds:.2} s ({least:.2} to {most:.2}), {:.0} rows a second, {:.2} times Millrace's time",
        changes as f64 / seconds,
        seconds / millrace_seconds
    );
    let cpu = (0..laps[0].cpu.len()).map(|at| (laps[0].cpu[at].0, median(laps.iter().map(|lap| lap.cpu[at].1))));
    println!("    CPU seconds: {}", list(cpu, 2));
    let peak = |at: usize| (laps[0].megabytes[at].0, quantile(laps.iter().map(|lap| lap.megabytes[at].1), 1.0));
    if !laps[0].megabytes.is_empty() {
        println!("    peak MB: {}", list((0..laps[0].megabytes.len()).map(peak), 0));
    }
}
