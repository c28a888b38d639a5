//! Waiting until some of a group's streams have delivered all that their members have committed so far.

use millrace_model::{Backoff, Id, Result, peer::MemberNumber, report::Phase};
use millrace_store::{Overview, Store, StreamPlan};

pub struct Barrier<'a> {
    store: &'a Store,
    streams: Vec<Id>,
    marker: u64,
    pause: Backoff,
    /// Whether a stream also passes the barrier while it is loading some of its tables.
    pub admits_loading: bool,
}

fn is_lost(overview: &Overview, stream: &StreamPlan) -> bool {
    overview.apply.get(&stream.id).is_some_and(|worker| worker.report.phase == Phase::Lost)
        || overview.plan.capture(&stream.capture).is_some_and(|capture| capture.lost.is_some())
}

impl<'a> Barrier<'a> {
    pub(crate) async fn raise(store: &'a Store, streams: Vec<&StreamPlan>) -> Result<Self> {
        let marker = store.ask_for_markers(&streams.iter().map(|stream| &stream.capture).collect::<Vec<_>>()).await?;
        Ok(Self {
            store,
            streams: streams.iter().map(|stream| stream.id.clone()).collect(),
            marker,
            pause: Backoff::from_millis(20, 500),
            admits_loading: false,
        })
    }

    /// Past this barrier, member `to` has all that `other` has now, except what only `other` got of a lost stream.
    /// The streams from `except` are left out.
    pub(crate) async fn levelling(
        store: &'a Store,
        group: &Id,
        [to, other]: [MemberNumber; 2],
        except: Option<MemberNumber>,
    ) -> Result<Self> {
        let overview = store.overview().await?;
        let has_lost = |member: MemberNumber, of: MemberNumber| {
            let mut all = overview.plan.streams_in(group);
            all.any(|(stream, from, far)| (from.member, far.member) == (of, member) && is_lost(&overview, stream))
        };
        let is_beyond_help = |of: MemberNumber| has_lost(to, of) && (of == other || has_lost(other, of));
        let inbound = overview
            .plan
            .streams_in(group)
            .filter(|(_, from, far)| far.member == to && Some(from.member) != except && !is_beyond_help(from.member));
        Self::raise(store, inbound.map(|(stream, ..)| stream).collect()).await
    }

    /// Polls after a short pause. Returns the name of a stream that has yet to pass the barrier.
    pub(crate) async fn awaited(&mut self) -> Result<Option<String>> {
        tokio::time::sleep(self.pause.take()).await;
        let overview = self.store.overview().await?;
        let is_sound = |phase| phase == Phase::Live || self.admits_loading && phase == Phase::Loading;
        let has_passed = |stream: &&StreamPlan| {
            let report = overview.apply.get(&stream.id).map(|worker| &worker.report);
            stream.ending || report.is_some_and(|report| is_sound(report.phase) && report.marker >= self.marker)
        };
        Ok(self
            .streams
            .iter()
            .filter_map(|id| overview.plan.stream(id))
            .find(|stream| !has_passed(stream))
            .map(StreamPlan::name))
    }

    pub(crate) async fn pass(mut self) -> Result<()> {
        while self.awaited().await?.is_some() {}
        Ok(())
    }
}
