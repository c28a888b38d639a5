//! Peer groups.

mod conflicts;
mod members;
mod schema;
mod workload;

use millrace_rig::{Database, Deployment, Postgres};

use crate::{SOURCES, deployment};

const NAMES: [&str; 4] = ["eu", "us", "ap", "af"];

/// Fields are dropped in order, so the processes go before their databases.
struct Group {
    millrace: Deployment,
    members: Vec<Database>,
    store: Database,
    /// More keys of the group.
    keys: String,
}

impl Group {
    fn on(server: &Postgres, count: usize, setup: &str, keys: &str) -> Self {
        let members: Vec<Database> = (0..count).map(|_| server.database()).collect();
        members[0].sql(setup);
        Self { millrace: deployment(), members, store: server.database(), keys: keys.into() }
    }

    fn live(count: usize, setup: &str, keys: &str) -> Self {
        Self::on(&SOURCES, count, setup, keys).start()
    }

    fn start(mut self) -> Self {
        self.millrace.serve(&self.store, &self.definitions(), &[]);
        self.converges();
        self
    }

    fn definitions(&self) -> String {
        let source = |(name, member): (&&str, &Database)| format!("sources.{name}.url = '{}'\n", member.url());
        let sources: String = NAMES.iter().zip(&self.members).map(source).collect();
        format!("{sources}[peer_groups.world]\nmembers = {:?}\n{}\n", &NAMES[..self.members.len()], self.keys)
    }

    #[track_caller]
    fn converges(&self) {
        self.millrace.wait();
        for member in &self.members[1..] {
            member.assert_equals(&self.members[0]);
        }
    }

    /// Runs each statement at its member, in order, while none hears of another's.
    #[track_caller]
    fn concurrently(&self, writes: &[(usize, &str)]) {
        self.millrace.ok(&["pause", "world"]);
        for (member, sql) in writes.iter() {
            self.members[*member].sql(sql);
        }
        self.millrace.ok(&["resume", "world"]);
        self.converges();
    }

    /// The last transaction that each stream has been given.
    fn sequences(&self) -> Vec<(String, u64)> {
        let streams = self.millrace.list("streams", &["status"]);
        let of = |stream: &serde_json::Value| {
            (stream["destination"].as_str().unwrap().into(), stream["routed_sequence"].as_u64().unwrap())
        };
        streams.iter().map(of).collect()
    }
}
