//! A seeded schedule of faults against real servers. It has each kind once, or with MINUTES goes on for that long.

mod bank;
mod faults;
mod world;

use std::{
    collections::BTreeMap,
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use fastrand::Rng;
use faults::{Fault, Kind};
use millrace_rig::{Database, until};
use world::{STREAM, TOPIC, World};

/// Deals each kind once before it deals any again.
fn deal(deck: &mut Vec<Kind>, most: usize, rng: &mut Rng) -> Vec<Fault> {
    if deck.is_empty() {
        deck.extend(Kind::ALL);
        rng.shuffle(deck);
    }
    let mut hand: Vec<Fault> = Vec::new();
    deck.retain(|&kind| {
        let fits = hand.len() < most && hand.iter().all(|had| had.kind.goes_with(kind));
        hand.extend(fits.then(|| Fault { kind, pick: rng.usize(..6) }));
        !fits
    });
    hand.sort_by_key(|fault| !fault.needs_commits());
    hand
}

#[derive(Default)]
struct Tally {
    kinds: BTreeMap<Kind, usize>,
    loads: usize,
    audits: usize,
    /// For each round, the seconds until both copies were whole and current again.
    recoveries: Vec<f64>,
}

/// Audits both copies all the while that `work` runs. Returns how often.
fn audited(copies: &[Database; 2], work: impl FnOnce()) -> usize {
    let (running, ended) = std::sync::mpsc::channel::<()>();
    scope(|scope| {
        let auditor = scope.spawn(move || {
            let mut audits = 0;
            while ended.recv_timeout(Duration::from_millis(150)) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                audits += copies.iter().filter_map(bank::audit).count();
            }
            audits
        });
        // Also a panic drops it.
        let running = running;
        work();
        drop(running);
        auditor.join().unwrap()
    })
}

/// Only a copy that has passed a whole audit is loaded again, so no load hides a fault.
fn until_recovered(world: &World) {
    let due = bank::tick(&world.bank) + 1;
    for (millrace, copy) in world.installations().into_iter().zip(&world.copies) {
        until("the copy is current", || {
            let stream = millrace.stream(STREAM);
            assert!(stream["state"] != "lost" && stream["blocked_sequence"].is_null(), "{stream}");
            stream["state"] == "live" && bank::audit(copy) >= Some(due)
        });
    }
}

fn play_round(world: &mut World, hand: &[Fault], rng: &mut Rng, tally: &mut Tally) {
    let is_first = tally.recoveries.is_empty();
    match rng.u8(..6) {
        _ if is_first => tally.loads += 1,
        choice @ (0 | 1) => {
            let tables: &[&str] = if choice == 0 { &["--table", "statement"] } else { &[] };
            let order =
                |millrace: &millrace_rig::Deployment| millrace.run(&[&["load", STREAM], tables].concat()).code == 0;
            for millrace in world.installations() {
                until("a load has begun", || order(millrace));
            }
            tally.loads += 1;
        }
        2 | 3 => _ = world.bank.sql(bank::LARGE),
        _ => {}
    }
    for fault in hand {
        sleep(Duration::from_millis(rng.u64(..600)));
        fault.strike(world);
        *tally.kinds.entry(fault.kind).or_default() += 1;
    }
    sleep(
        hand.iter().map(|fault| fault.kind.shortest()).fold(Duration::from_millis(rng.u64(300..2500)), Duration::max),
    );
    for fault in hand {
        fault.end(world);
    }
    let ended = Instant::now();
    until_recovered(world);
    tally.recoveries.push(ended.elapsed().as_secs_f64());
    println!("{hand:?}: recovered in {:.1?}", ended.elapsed());
}

#[test]
fn nothing_is_lost_repeated_or_torn() {
    let setting =
        |name: &str| std::env::var(name).ok().filter(|text| !text.is_empty()).map(|text| text.parse::<u64>().unwrap());
    let (seed, length) = (setting("SEED").unwrap_or(1), Duration::from_secs(60 * setting("MINUTES").unwrap_or(0)));
    let (mut world, mut rng, mut tally, mut deck) =
        (World::start(), Rng::with_seed(seed), Tally::default(), Vec::new());
    let (started, copies) = (Instant::now(), world.copies.each_ref().map(|copy| copy.server.existing(&copy.name)));
    tally.audits = audited(&copies, || {
        while tally.kinds.len() < Kind::ALL.len() || started.elapsed() < length {
            let hand = deal(&mut deck, if length.is_zero() { 5 } else { rng.usize(1..=4) }, &mut rng);
            play_round(&mut world, &hand, &mut rng, &mut tally);
        }
    });
    world.transfers = None;
    world.bank.until("SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'pgbench')");
    for (millrace, copy) in world.installations().into_iter().zip(&copies) {
        millrace.wait();
        copy.assert_equals(&world.bank);
        assert!(millrace.conflicts().is_empty() && !millrace.log().contains("panicked"));
    }
    let transactions = bank::tick(&world.bank);
    bank::audit_topic(&world.brokers[0], TOPIC, transactions);

    let Tally { kinds, loads, audits, mut recoveries } = tally;
    recoveries.sort_by(f64::total_cmp);
    let (faults, rounds) = (kinds.values().sum::<usize>(), recoveries.len());
    println!(
        "seed {seed}, {:.0?}: {faults} faults in {rounds} rounds, {loads} with loads: {kinds:?}",
        started.elapsed()
    );
    println!(
        "{transactions} transactions, {audits} audits; recovery {:.1} s at the median, {:.1} s at most",
        recoveries[rounds / 2],
        recoveries[rounds - 1]
    );
}
