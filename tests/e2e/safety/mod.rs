//! Under default settings nothing leaks, the source is not harmed, and one slip destroys nothing.

mod backups;
mod hidden;
mod secrets;
mod slips;
mod source;
mod switchovers;
mod upgrades;

use millrace_rig::Database;

use crate::{Pair, privileges::plain_role};

impl Pair {
    /// The subscription `mirror` with further keys, and with its store in the target.
    fn with_keys(&self, keys: &str) -> String {
        format!(
            "sources.source.url = '{}'\ndestinations.target.url = '{}'\n\
             [subscriptions.mirror]\nsource = 'source'\ndestinations = ['target']\nmask_key = 'key'\n{keys}",
            self.source.url(),
            self.target.url()
        )
    }

    fn serving(mut self, keys: &str) -> Self {
        self.millrace.serve(&self.target, &self.with_keys(keys), &[]);
        self.millrace.wait();
        self
    }

    /// Mirrored by a role at the target that cannot set `session_replication_role`.
    fn with_plain_writer(mut self) -> Self {
        let writer = plain_role(&self.target);
        self.millrace.mirror(&self.source.url(), &self.target.url_as(&writer), &[]);
        self.millrace.wait();
        self
    }

    /// Runs the command that `said` has in backticks, and that starts with these words.
    #[track_caller]
    fn paste(&self, said: &str, start: &str) {
        let command =
            said.split('`').find(|part| part.starts_with(start)).unwrap_or_else(|| panic!("no {start} in {said}"));
        self.millrace.ok(&command.split(' ').skip(1).collect::<Vec<_>>());
    }
}

/// All that `pg_dump` says of the schema, Millrace's objects included.
fn whole_schema(database: &Database) -> String {
    let dump = millrace_rig::output(database.program("pg_dump").arg("--schema-only"));
    dump.lines().filter(|line| !line.starts_with('\\')).collect::<Vec<_>>().join("\n")
}
