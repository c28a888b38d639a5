//! Real servers and real Millrace processes, for tests and benchmarks. Whatever goes wrong panics.

mod browser;
mod case;
mod client;
mod database;
mod debezium;
mod deployment;
mod kafka;
mod other;
mod proxy;
mod receiver;
mod server;
mod unreliable;

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

pub use browser::Browser;
pub use case::Case;
pub use client::Session;
use client::run_with_input;
pub use database::{Database, Postgres};
pub use debezium::Connector;
pub use deployment::{Deployment, Outcome, Process, SERVICES};
pub use kafka::{Kafka, Record};
pub use other::{MariaDb, Other};
pub use proxy::DelayingProxy;
pub use receiver::Receiver;
pub use server::{Server, free_port, provide};
pub use unreliable::UnreliableProxy;

/// Generous, because it only bounds a failure.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Waits until `find` finds something.
#[track_caller]
pub fn until_some<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(found) = find() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        // Most looks start a program, which takes the cores from what is being waited for.
        std::thread::sleep((3 * asked.elapsed()).clamp(Duration::from_millis(20), Duration::from_millis(120)));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    until_some(what, || holds().then_some(()));
}

/// Runs a program that must succeed, and returns what it printed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}
