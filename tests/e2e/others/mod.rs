//! MariaDB and SQLite as destinations.

mod conflicts;
mod repairs;
mod schema;
mod values;

use millrace_rig::Other;

use crate::{Pair, assert_says};

/// One subscription, `s`, to both. The pair's target has only the store.
pub(crate) struct Both {
    pub pair: Pair,
    pub others: [Other; 2],
}

pub(crate) const STREAMS: [&str; 2] = ["s/mariadb", "s/sqlite"];

impl Both {
    pub(crate) fn new(setup: &str) -> Self {
        let pair = Pair::new(setup);
        Self { others: pair.others(), pair }
    }

    /// `keys` are for each destination, and `more` follows the subscription's own.
    pub(crate) fn definitions(&self, keys: &str, more: &str) -> String {
        let [mariadb, sqlite] = self.others.each_ref().map(Other::url);
        format!(
            "sources.source.url = '{}'\n[destinations.mariadb]\nurl = '{mariadb}'\n{keys}\n[destinations.sqlite]\nurl = '{sqlite}'\n{keys}\n\
             [subscriptions.s]\nsource = 'source'\ndestinations = ['mariadb', 'sqlite']\n{more}",
            self.pair.source.url()
        )
    }

    pub(crate) fn start(mut self, keys: &str, more: &str) -> Self {
        let definitions = self.definitions(keys, more);
        self.pair.millrace.serve(&self.pair.target, &definitions, &[]);
        self
    }

    pub(crate) fn live(setup: &str) -> Self {
        let both = Self::new(setup).start("", "");
        both.pair.millrace.wait();
        both
    }

    #[track_caller]
    pub(crate) fn sql(&self, script: &str) {
        for other in &self.others {
            other.sql(script);
        }
    }

    #[track_caller]
    pub(crate) fn expect(&self, query: &str, rows: &str) {
        for other in &self.others {
            assert_eq!(other.sql(query), rows, "{}", other.url());
        }
    }

    #[track_caller]
    pub(crate) fn converges(&self) {
        self.pair.millrace.wait();
        for other in &self.others {
            other.assert_equals(&self.pair.source);
        }
    }

    #[track_caller]
    pub(crate) fn stop_with(&self, phrases: &[&str]) {
        for stream in STREAMS {
            stops_with(&self.pair, stream, phrases);
        }
    }
}

/// Returns the number of the transaction that blocks it.
#[track_caller]
pub(crate) fn stops_with(pair: &Pair, stream: &str, phrases: &[&str]) -> String {
    pair.millrace.try_wait(&[stream]).expect(1, &[]);
    let stopped = pair.millrace.until_state(stream, "stopped");
    assert_says(stopped["error"].as_str().unwrap(), phrases);
    (stopped["sequence"].as_u64().unwrap_or(0) + 1).to_string()
}
