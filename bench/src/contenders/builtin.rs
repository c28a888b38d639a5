//! PostgreSQL's own logical replication, with binary values, which is its fastest setting.

use millrace_rig::Database;

use super::{Contender, End, Peer, copy, publish};
use crate::{
    stage::{Stage, time_until},
    workload::arrived,
};

pub struct Builtin {
    target: Database,
    name: String,
}

impl Builtin {
    pub fn enter(stage: &Stage, source: &Database) -> Self {
        let (target, name) = (copy(stage, source), publish(source, Peer::Builtin));
        target.sql(&format!(
            "CREATE SUBSCRIPTION {name} CONNECTION '{}' PUBLICATION {name} WITH (copy_data = false, binary = true)",
            source.url()
        ));
        Self { target, name }
    }
}

impl Contender for Builtin {
    fn hold(&mut self) {
        self.target.sql(&format!("ALTER SUBSCRIPTION {} DISABLE", self.name));
        self.target.until("SELECT count(pid) = 0 FROM pg_stat_subscription");
    }

    fn drain(&mut self, round: u32) -> f64 {
        let mut session = self.target.session();
        session.sql("SELECT");
        time_until(&self.target, &arrived(round), || {
            _ = session.sql(&format!("ALTER SUBSCRIPTION {} ENABLE", self.name))
        })
    }

    fn end(&self) -> End<'_> {
        End::Target(&self.target)
    }
}

impl Drop for Builtin {
    fn drop(&mut self) {
        let _ = self.target.try_sql(&format!("DROP SUBSCRIPTION {}", self.name));
    }
}
