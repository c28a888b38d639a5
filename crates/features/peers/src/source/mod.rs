//! A member of a peer group as a source: its versions, its part in loads, and the floor.

mod barrier;
mod enlist;
mod promise;
mod settling;
mod setup;

use std::time::Duration;

use async_trait::async_trait;
pub use barrier::Barrier;
pub use enlist::APPLIES;
use futures_util::future::BoxFuture;
use millrace_connector::{Purpose, SnapshotRequest, SourceContext, Subscriptions};
use millrace_model::{
    Change, FaultCode, Id, Result, Signal,
    peer::{Membership, Peer, VERSION_LINE, is_bookkeeping},
};
use millrace_postgres_source::{Extension, LoadAnnex, LogFilter, Outcome, SessionPool, Setup, SourceSession};
use millrace_store::Node;
use tokio::time::Instant;

/// A load that waits for longer than this says why.
const QUIET_WAIT: Duration = Duration::from_secs(10);

/// Removes a group's objects from a source that is no longer a member. Needs no store.
pub struct Discharge;

#[async_trait]
impl Extension for Discharge {
    async fn release(&self, session: &mut SourceSession, subscriptions: &Subscriptions) -> Result<Outcome> {
        if setup::membership_in(subscriptions).is_some() { Ok(Outcome::Done) } else { enlist::discharge(session).await }
    }

    async fn uninstall(&self, session: &mut SourceSession) -> Result<Outcome> {
        enlist::discharge(session).await
    }
}

/// Drops the versions that no stream needs.
#[derive(Default)]
struct Bookkeeping {
    /// The open transaction is another member's.
    is_echo: bool,
}

impl LogFilter for Bookkeeping {
    fn begin(&mut self) {
        self.is_echo = false;
    }

    fn signal(&mut self, signal: &Signal) {
        self.is_echo |= matches!(signal, Signal::Echo(_));
    }

    fn drops(&self, change: &Change<'_>) -> bool {
        is_bookkeeping(change, self.is_echo)
    }
}

/// What a source does while it is a member.
pub struct MemberSource(pub Node);

impl MemberSource {
    /// The stream's two ends, if this snapshot is to bring one member's rows to another.
    fn ends(&self, request: SnapshotRequest<'_>) -> Option<(Membership, Peer)> {
        let plan = self.0.plan();
        let (from, to) = plan.stream(request.stream)?.members()?;
        let brings_rows = match request.purpose {
            Purpose::Load(tables) => to.is_seeded || !tables.is_empty(),
            Purpose::Comparison(ask) => ask.repairs,
            Purpose::JoinState => false,
        };
        brings_rows.then(|| (from.clone(), to.clone()))
    }

    /// Waits for a load's barrier, and says why if that takes long.
    async fn pass_visibly(&self, mut barrier: Barrier<'_>, stream: &Id) -> Result<()> {
        let store = &self.0.store;
        let started = Instant::now();
        let mut said = None;
        // The snapshot shows whether those are the same tables.
        barrier.admits_loading = true;
        while let Some(awaited) = barrier.awaited().await? {
            if started.elapsed() > QUIET_WAIT && said.replace(awaited.clone()).as_ref() != Some(&awaited) {
                let fault = FaultCode::LoadPostponed.fault(format!("the load starts once {awaited} has caught up"));
                store.set_load_fault(stream, Some(&fault)).await?;
            }
        }
        if said.is_some() { store.set_load_fault(stream, None).await } else { Ok(()) }
    }
}

fn versions_query(table: u32) -> String {
    format!(
        "SELECT key, stamp, version, lower(state::text), born, base, kept, noted FROM millrace.peer_versions WHERE relation = {table}"
    )
}

#[async_trait]
impl Extension for MemberSource {
    fn background(&self, context: &SourceContext, sessions: &SessionPool) -> Option<BoxFuture<'static, ()>> {
        Some(Box::pin(settling::run(self.0.clone(), context.clone(), sessions.clone())))
    }

    fn log_filter(&self) -> Option<Box<dyn LogFilter>> {
        Some(Box::new(Bookkeeping::default()))
    }

    async fn set_up(&self, session: &mut SourceSession, subscriptions: &Subscriptions) -> Result<Setup> {
        setup::set_up(session, subscriptions).await
    }

    /// Waits until this member has all that the other has had. No difference between them is then a change in flight.
    async fn before_snapshot(&self, request: SnapshotRequest<'_>) -> Result<()> {
        let Some((from, to)) = self.ends(request) else { return Ok(()) };
        let barrier = Barrier::levelling(&self.0.store, &from.group, [from.member, to.member], None).await?;
        match request.purpose {
            Purpose::Load(_) => self.pass_visibly(barrier, request.stream).await,
            Purpose::Comparison(_) | Purpose::JoinState => barrier.pass().await,
        }
    }

    async fn after_snapshot(
        &self,
        session: &mut SourceSession,
        request: SnapshotRequest<'_>,
    ) -> Result<Option<LoadAnnex>> {
        let Some((from, to)) = self.ends(request) else { return Ok(None) };
        let Purpose::Load(tables) = request.purpose else {
            let barrier =
                Barrier::levelling(&self.0.store, &from.group, [to.member, from.member], Some(from.member)).await?;
            return barrier.pass().await.map(|()| None);
        };
        let versions = enlist::snapshot_versions(&mut session.connection, tables).await?;
        let versions =
            versions.ok_or_else(|| FaultCode::LoadPostponed.fault("its tables are themselves being loaded"))?;
        Ok(Some(LoadAnnex { annex: serde_json::json!(versions), extra_lines: versions_query, prefix: VERSION_LINE }))
    }
}
