//! The indexes of loaded tables, which are built beside the stream.

use std::collections::BTreeSet;

use millrace_checkpoint::Stage;
use millrace_connector::nothing_to_build;
use millrace_model::{Fault, Finding, Position, Result, report::Phase, rule::Mode};
use tokio::task::JoinSet;

use crate::committer::Committer;

pub(crate) struct Built {
    pub table: u32,
    pub snapshot: Position,
    pub notes: Vec<Finding>,
}

#[derive(Default)]
pub(super) struct Builds {
    tasks: JoinSet<Result<Built>>,
    tables: BTreeSet<u32>,
}

impl Builds {
    /// Starts as many builds as the destination may have connections.
    pub(super) fn start_due(&mut self, committer: &mut Committer<'_>) {
        if committer.checkpoint.phase() == Phase::Live {
            return;
        }
        for entry in committer.checkpoint.tables.iter() {
            let Stage::Building(snapshot) = entry.stage else { continue };
            let table = entry.table.id;
            if self.tables.len() < committer.stream.plan.settings.agents.get() && self.tables.insert(table) {
                let sink = committer.sink.tables().filter(|_| entry.table.mode() != Mode::Procedure);
                let build = sink.map_or_else(nothing_to_build, |sink| sink.build(&entry.table, snapshot));
                self.tasks.spawn(async move { build.await.map(|notes| Built { table, snapshot, notes }) });
            }
        }
    }

    /// Cancelling it loses nothing.
    pub(super) async fn next(&mut self) -> Result<Built> {
        let Some(joined) = self.tasks.join_next().await else { return std::future::pending().await };
        let built = joined.map_err(Fault::interrupted)??;
        self.tables.remove(&built.table);
        Ok(built)
    }
}
