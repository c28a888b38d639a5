//! Keeps the publication and the routes in step with the subscriptions, and writes capture's own signals.
//!
//! Tables are published before the signal that routes them, and that signal comes before any
//! marker asked for under the same plan. So `wait` covers every subscription defined before it.
//! Where there are event triggers, they tell the router of each table that a command brings or takes
//! away, and looking finds only what they had to leave undone.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed, time::Duration};

use millrace_model::{
    Code, Result, Route, Signal, printable,
    report::{SubscriptionFinding, Wish},
    schema::SequenceValues,
};
use millrace_postgres::source::{Layout, Source, Step};
use millrace_store::{CapturePlan, MatchedRules, Plan, Save};

use crate::{
    drift,
    guards::{self, guards},
    peers,
    publication::{LOCK_RETRY, Wanted, pending, release, take},
    routed::Routed,
    state::Capture,
};

/// How often the source is searched for tables that have come or gone, and its sequences are read.
const LOOK_EVERY: Duration = Duration::from_secs(10);
/// How soon it looks again when a migration has come between a look and its signal.
const MIGRATION_RETRY: Duration = Duration::from_millis(100);

struct Follower<'a> {
    capture: &'a Capture,
    source: Source,
    routed: Routed,
    /// The routes last signalled, with the plan's count of reroutes then.
    signalled: Option<(u64, Vec<Route>)>,
    /// The router may have other routes than those.
    is_doubted: bool,
    /// The router may lack something that no trigger tells it.
    owes_routes: bool,
    marked: Option<u64>,
    /// What `check` would find at the source has been logged.
    is_checked: bool,
    /// The log has been told that there are no event triggers.
    has_warned: bool,
    rest: drift::Rest,
    sequences: SequenceValues,
}

pub(crate) async fn follow(capture: &Capture, mut source: Source) -> Result<()> {
    let id = &capture.plan.id;
    source.install_triggers().await?;
    let routed = capture.lease.tables().await?.unwrap_or_default();
    let (signalled, is_doubted, is_checked, marked, has_warned, rest, sequences) = Default::default();
    let mut follower = Follower {
        capture,
        source,
        routed,
        signalled,
        is_doubted,
        owes_routes: true,
        is_checked,
        marked,
        has_warned,
        rest,
        sequences,
    };
    // A plan matters here only if it differs in one of these.
    let relevant = |plan: &Plan| {
        let guards: Vec<_> = guards(plan, id).map(|(own, guarding)| (own.guard.clone(), guarding)).collect();
        plan.capture(id).map(|own| (own.marker, own.reroutes, Wanted::of(plan, id), pending(plan, id), guards))
    };
    loop {
        let plan = capture.node.plan();
        let Some(own) = plan.capture(id) else { return Ok(()) };
        let pause = follower.look(&plan, own).await?;
        let seen = relevant(&plan);
        let _ = tokio::time::timeout(pause, capture.node.plan_where(|plan| relevant(plan) != seen)).await;
    }
}

impl Follower<'_> {
    /// Returns when to look again.
    async fn look(&mut self, plan: &Plan, own: &CapturePlan) -> Result<Duration> {
        let (capture, wanted) = (self.capture, Wanted::of(plan, &own.id));
        if let Some(lock) = guards::set(capture, &mut self.source, plan, &wanted).await? {
            return capture.report(|report| report.awaited_lock = Some(lock)).await.map(|()| LOCK_RETRY / 4);
        }
        let has_triggers = self.source.has_triggers().await?;
        let is_served = has_triggers && self.source.is_served_by_triggers().await?;
        if is_served || !has_triggers {
            self.source.set_selections(has_triggers.then_some(&wanted.subscriptions)).await?;
        }
        let mut member = peers::set_up(&mut self.source, &wanted).await?;
        let Layout { mut steps, mut findings, matched_rules, .. } = self.source.layout(&wanted.subscriptions).await?;
        let names = wanted.subscriptions.iter().map(|wish| wish.subscription.clone());
        let matched: MatchedRules = names.zip(matched_rules).filter(|(_, patterns)| !patterns.is_empty()).collect();
        if matched != own.matched_rules {
            capture.node.store.set_matched_rules(&own.id, &matched).await?;
        }
        findings.append(&mut member.findings);
        if self.source.publication_state().await?.is_some_and(|state| !state.has_all_changes) {
            let finding = Code::PublicationAltered.finding(format!(
                "the source's publication leaves out some kinds of change. Run ALTER PUBLICATION {} SET (publish = 'insert, update, delete, truncate'), and then Millrace loads its tables again.",
                capture.objects()
            ));
            let of = |wish: &Wish| SubscriptionFinding {
                subscription: wish.subscription.clone(),
                finding: finding.clone(),
                fatal: false,
                table: None,
            };
            findings.extend(wanted.subscriptions.iter().map(of));
        }
        for finding in findings.iter().filter(|finding| !capture.latest_report().findings.contains(finding)) {
            tracing::warn!("subscription {}: {}", finding.subscription, finding.finding);
        }
        capture.report(|report| report.findings = findings).await?;

        let removals: Vec<Step> = steps.extract_if(.., |step| matches!(step, Step::Unpublish(_))).collect();
        let (_, lock) = take(capture, &mut self.source, &steps, &self.routed).await?;
        for step in &steps {
            // Whatever gap it has had, its step has said so.
            if let Step::Publish { table, add: true, .. } = step {
                self.routed.entries.remove(&table.id);
            }
        }
        self.is_doubted |= capture.schema_seen.swap(false, Relaxed) || is_served && !steps.is_empty();
        self.owes_routes |= !(is_served && steps.is_empty());
        let is_routed = self.signal_routes(&wanted, own.reroutes, &member).await?;
        // Only routes that have their selections let the triggers' signals through.
        if is_routed && has_triggers && !is_served {
            drift::start_afresh(capture, &mut self.source).await?;
            self.source.set_selections(Some(&wanted.subscriptions)).await?;
        }
        capture.recovered().await?;
        let migration = (!is_routed).then(|| "a transaction that changes the source's schema to end".to_owned());
        let sequence = if is_routed { self.signal_the_rest(own, &wanted, has_triggers).await? } else { None };

        let busy = release(capture, &mut self.source, plan, &removals).await?.or(lock).or(member.awaited_lock);
        let pause = match (&busy, migration.as_ref().or(sequence.as_ref())) {
            (Some(_), _) => LOCK_RETRY,
            (None, Some(_)) if capture.latest_report().awaited_lock.is_some() => LOCK_RETRY / 2,
            (None, Some(_)) => MIGRATION_RETRY,
            (None, None) => LOOK_EVERY,
        };
        capture.report(|report| report.awaited_lock = busy.or(migration).or(sequence)).await?;
        if pause == LOOK_EVERY && !std::mem::replace(&mut self.is_checked, true) {
            let layout = self.source.layout(&wanted.subscriptions).await?;
            let risks = self.source.risks(&wanted.subscriptions, &layout).await?;
            risks.iter().for_each(|risk| tracing::warn!("source {}: {risk}", own.source));
        }
        Ok(pause)
    }

    /// False if the router must have them before any marker, and a migration is in the way.
    async fn signal_routes(&mut self, wanted: &Wanted, reroutes: u64, member: &peers::Setup) -> Result<bool> {
        // Signals that are read from here on may be of a later moment than the layout.
        let announced = std::mem::take(&mut self.capture.drift.announced().entries);
        let Layout { tables, parents, steps, fingerprint, unmatched, mut entries, .. } =
            self.source.layout(&wanted.subscriptions).await?;
        let left: BTreeSet<u32> =
            steps.iter().filter(|step| matches!(step, Step::Publish { .. })).map(|step| step.table().id).collect();
        self.capture.report(|report| report.unpublished_tables = left.len()).await?;
        let mut latest = (reroutes, wanted.routes(tables, &parents));
        for route in &mut latest.1 {
            let is_group = route.shaping.membership.is_some();
            route.pending |= route.tables.iter().any(|table| left.contains(&table.id))
                || is_group && member.is_pending
                || unmatched.iter().any(|rule| rule.name == route.subscription);
            route.is_unseeded = is_group && member.is_unseeded;
        }
        let tables = latest.1.iter().flat_map(|route| &route.tables).map(|table| table.id);
        let tables: BTreeSet<u32> = tables.filter(|id| self.routed.tables.contains(id) || !left.contains(id)).collect();
        entries.retain(|table, _| tables.contains(table));
        let routed = Routed { tables, entries, publication: self.source.publication_state().await? };
        let mut known = self.routed.clone();
        known.entries.extend(announced);
        if let Some(gap) = known.gap(&routed) {
            self.source.signal(&gap).await?;
        }
        if self.routed != routed {
            self.capture.lease.save(Save::default().tables(Some(&routed))).await?;
            self.routed = routed;
        }
        if self.signalled.as_ref() == Some(&latest) && !self.is_doubted {
            self.owes_routes = false;
            return Ok(true);
        }
        let outline = |(reroutes, routes): &(u64, Vec<Route>)| {
            (*reroutes, routes.iter().map(|route| Route { tables: Vec::new(), ..route.clone() }).collect::<Vec<_>>())
        };
        self.owes_routes |= self.signalled.as_ref().map(outline) != Some(outline(&latest));
        if self.source.signal_routes(latest.1.clone(), &wanted.subscriptions, &fingerprint).await? {
            (self.signalled, self.marked, self.owes_routes, self.is_doubted) = (Some(latest), None, false, false);
        }
        Ok(!self.owes_routes)
    }

    /// Returns the lock that the marker waits for, if any.
    async fn signal_the_rest(
        &mut self,
        own: &CapturePlan,
        wanted: &Wanted,
        has_triggers: bool,
    ) -> Result<Option<String>> {
        let store = &self.capture.node.store;
        if !has_triggers && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("source {}: {}", own.source, crate::inspect::NO_TRIGGERS);
        }
        let is_asked = self.marked != Some(own.marker);
        if is_asked || !has_triggers {
            drift::make_up(self.capture, &mut self.source).await?;
        } else {
            self.rest.make_up_unless_resting(self.capture, &mut self.source).await?;
        }
        for passthrough in store.unsignalled_passthroughs(&own.id).await? {
            self.source.signal(&Signal::Passthrough(passthrough.clone())).await?;
            store.mark_signalled(&passthrough).await?;
        }
        let _sampling = self.capture.sampling.lock().await;
        let (values, locked) = self.source.sample_sequences().await?;
        let locked = locked.iter().find(|table| wanted.subscriptions.iter().any(|wish| wish.selection.selects(table)));
        let lock = locked
            .map(|table| printable(&format!("the transaction that holds a lock on {}'s sequence to end", table.name)));
        let mut news = values.clone();
        news.retain(|id, value| is_asked || self.sequences.get(id) != Some(value));
        if !news.is_empty() {
            self.source.signal(&Signal::Sequences(news)).await?;
            self.sequences = values;
        }
        if is_asked && lock.is_none() {
            self.source.signal(&Signal::Marker(own.marker)).await?;
            self.marked = Some(own.marker);
            self.capture.report(|report| report.marker = own.marker).await?;
        }
        Ok(lock.filter(|_| is_asked))
    }
}
