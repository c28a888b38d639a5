//! From a commit at the source until a reader of the target sees it, at a steady rate.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant, UNIX_EPOCH},
};

use millrace_rig::Database;

use crate::{
    contenders::{Contender, End, Millrace, Peer},
    hops, median, quantile,
    stage::{Stage, setting},
    usage::peaks,
    workload::start_pgbench,
};

const PER_SECOND: u32 = 1000;
const SECONDS: u32 = 12;
/// Each round's first transactions are not counted.
const SETTLING: usize = 2 * PER_SECOND as usize;
const LOOK_EVERY: Duration = Duration::from_micros(500);

const TABLES: &str =
    "CREATE TABLE probe (id bigserial PRIMARY KEY, at float8); CREATE TABLE last_write (round int PRIMARY KEY)";
/// The clock is read just before the commit, so the source's own sync counts too.
const WRITE: &str = "INSERT INTO probe (at) VALUES (date_part('epoch', clock_timestamp()))";

/// The milliseconds that each transaction took to show.
fn watch(stage: &Stage, source: &Database, target: &Database) -> Vec<f64> {
    // All up to this one have been seen. Transactions do not commit in the order of their numbers.
    let mut upto: i64 = source.sql("SELECT coalesce(max(id), 0) FROM probe").parse().unwrap();
    let (count, mut beyond, mut took) = ((PER_SECOND * SECONDS) as usize, BTreeSet::new(), Vec::new());
    let mut pgbench = source.program("pgbench");
    pgbench.args([format!("--rate={PER_SECOND}"), format!("--transactions={}", count / 4)]);
    stage.runtime.block_on(async {
        let reader = stage.client(target).await;
        reader.batch_execute("SET enable_seqscan = off; SET plan_cache_mode = force_generic_plan").await.unwrap();
        let look = reader.prepare("SELECT id, at FROM probe WHERE id > $1").await.unwrap();
        let mut writer = start_pgbench(pgbench, Some(WRITE));
        let started = Instant::now();
        while took.len() < count {
            assert!(started.elapsed().as_secs_f64() < 1.1 * f64::from(SECONDS), "the rate was not kept");
            let rows = reader.query(&look, &[&upto]).await.unwrap();
            let now = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
            let new = rows.iter().filter(|row| beyond.insert(row.get::<_, i64>(0)));
            took.extend(new.map(|row| 1000.0 * (now - row.get::<_, f64>(1))));
            while beyond.remove(&(upto + 1)) {
                upto += 1;
            }
            std::thread::sleep(LOOK_EVERY);
        }
        assert!(writer.0.wait().unwrap().success());
    });
    target.assert_equals(source);
    took
}

pub(crate) fn run(stage: &Stage) {
    println!("\nFrom commit until visible, at {PER_SECOND} transactions a second");
    let source = || {
        let source = stage.sources.database();
        source.sql(TABLES);
        source
    };
    let sources = [source(), source(), source()];
    let mut field: Vec<(&str, Box<dyn Contender>)> =
        vec![("Millrace", Box::new(Millrace::enter(stage, &sources[0], None)))];
    let peers = Peer::chosen(stage).filter(|peer| matches!(peer, Peer::Builtin | Peer::Traced));
    field.extend(peers.zip(&sources[1..]).map(|(peer, source)| (peer.title(), peer.enter(stage, source))));
    for (_, contender) in &mut field {
        contender.hold();
    }

    let mut results: BTreeMap<&str, Vec<[f64; 2]>> = BTreeMap::new();
    for round in 1..=setting("ROUNDS").unwrap_or(3) {
        let mut record = |name, took: Vec<f64>| {
            let [p50, p99] = [0.5, 0.99].map(|share| quantile(took[SETTLING..].iter().copied(), share));
            println!("  round {round}, {name}: p50 {p50:.1} ms, p99 {p99:.1} ms");
            results.entry(name).or_default().push([p50, p99]);
        };
        record("two bare Kafka hops", hops::measure(stage, PER_SECOND, SECONDS));
        for ((name, contender), source) in field.iter_mut().zip(&sources) {
            source.sql(&format!("INSERT INTO last_write VALUES ({round})"));
            contender.drain(round);
            let End::Target(target) = contender.end() else { unreachable!("all have a target") };
            record(name, watch(stage, source, target));
            println!("    peak memory: {}", peaks(&contender.processes()));
            contender.hold();
        }
    }
    for (name, rounds) in results {
        let [p50, p99] = [0, 1].map(|at| median(rounds.iter().map(|round| round[at])));
        println!("  {name}: median p50 {p50:.1} ms, median p99 {p99:.1} ms");
    }
}
