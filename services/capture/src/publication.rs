//! Adding tables to the publication and taking them out.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use millrace_model::{
    Id, Result, Route, Signal, TableRef,
    hold::{ColumnId, Holding},
    peer::Membership,
    printable,
    report::Wish,
    slice::Slicing,
};
use millrace_postgres::source::{Outcome, Source, Step};
use millrace_rules::without_key;
use millrace_store::{Plan, StreamPlan};

use crate::{routed::Routed, state::Capture};

pub(crate) const LOCK_RETRY: Duration = Duration::from_secs(1);

/// The subscriptions of one capture that are not ending, each with its streams.
#[derive(Default, PartialEq)]
pub(crate) struct Wanted {
    pub subscriptions: Vec<Wish>,
    pub streams: Vec<Vec<Id>>,
    /// The streams that go to consumers.
    listeners: Vec<Id>,
    subscribers: BTreeMap<Id, Vec<String>>,
    accepted: BTreeMap<Id, BTreeSet<ColumnId>>,
    is_from_topic: bool,
    dormant: Vec<Id>,
}

impl Wanted {
    pub(crate) fn of(plan: &Plan, capture: &Id) -> Self {
        let mut grouped: BTreeMap<&str, (&StreamPlan, Vec<Id>)> = BTreeMap::new();
        for stream in plan.streams_of(capture).filter(|stream| !stream.ending) {
            grouped.entry(&stream.subscription).or_insert((stream, Vec::new())).1.push(stream.id.clone());
        }
        let wish = |stream: &StreamPlan| Wish {
            subscription: stream.subscription.clone(),
            selection: stream.selection.clone(),
            shaping: without_key(&stream.shaping),
            matched_rules: plan
                .capture(capture)
                .map(|it| it.rules_matched_in(&stream.subscription))
                .unwrap_or_default(),
        };
        let (subscriptions, streams) = grouped.into_values().map(|(stream, streams)| (wish(stream), streams)).unzip();
        let listeners = plan.streams_of(capture).filter(|stream| !stream.ending && stream.settings.is_for_consumers());
        let subscribers = plan.streams_of(capture).map(|own| (own.id.clone(), own.subscribers().to_vec())).collect();
        Self {
            subscriptions,
            streams,
            listeners: listeners.map(|stream| stream.id.clone()).collect(),
            subscribers,
            accepted: plan
                .streams_of(capture)
                .map(|stream| (stream.id.clone(), stream.orders.accepted.clone()))
                .collect(),
            dormant: plan.streams_of(capture).filter(|it| it.orders.is_dormant).map(|it| it.id.clone()).collect(),
            is_from_topic: plan.capture(capture).is_some_and(|capture| capture.settings.url.is_kafka()),
        }
    }

    /// A source is in at most one peer group.
    pub(crate) fn membership(&self) -> Option<(&Wish, &Membership)> {
        self.subscriptions.iter().find_map(|wish| Some((wish, wish.shaping.membership.as_ref()?)))
    }

    /// Differs when a stream may have come to take more tables.
    pub(crate) fn digest(&self) -> u32 {
        let selections: Vec<_> = self.subscriptions.iter().map(|wish| (&wish.selection, &wish.shaping)).collect();
        millrace_model::schema::number_for(&serde_json::json!([&self.streams, selections]).to_string())
    }

    /// `tables` are each subscription's.
    pub(crate) fn routes(
        &self,
        tables: impl IntoIterator<Item = Vec<TableRef>>,
        parents: &BTreeMap<u32, Vec<u32>>,
    ) -> Vec<Route> {
        let route = |((streams, wish), tables): ((&Vec<Id>, &Wish), _)| Route {
            subscription: wish.subscription.clone(),
            streams: streams.clone(),
            listeners: streams.iter().filter(|id| self.listeners.contains(id)).cloned().collect(),
            tables,
            pending: streams.iter().any(|id| self.dormant.contains(id)),
            is_unseeded: false,
            selection: Some(wish.selection.clone()).filter(|_| !streams.iter().any(|id| self.dormant.contains(id))),
            shaping: wish.shaping.clone(),
            holding: Holding {
                accepted: streams.iter().flat_map(|id| &self.accepted[id]).copied().collect(),
                is_open_ended: self.is_from_topic,
                ..Holding::default()
            },
            slicing: wish.shaping.slices().then(|| Slicing {
                subscribers: streams.iter().map(|id| (id.clone(), self.subscribers[id].clone())).collect(),
                parents: parents.clone(),
                keeping: None,
            }),
        };
        self.streams.iter().zip(&self.subscriptions).zip(tables).map(route).collect()
    }
}

/// The ending streams for which the source has not been cleared yet.
pub(crate) fn pending(plan: &Plan, capture: &Id) -> Vec<Id> {
    plan.streams_of(capture)
        .filter(|stream| stream.ending && !stream.source_cleared)
        .map(|stream| stream.id.clone())
        .collect()
}

/// Takes each step that it can. Returns the tables that are left, and the lock that the first waits for.
pub(crate) async fn take(
    capture: &Capture,
    source: &mut Source,
    steps: &[Step],
    routed: &Routed,
) -> Result<(BTreeSet<u32>, Option<String>)> {
    // Each try may hold up the application for a moment, so not many are made in a row.
    const MOST_BUSY: usize = 3;
    let (mut left, mut locks) = (BTreeSet::new(), Vec::new());
    for step in steps {
        let table = step.table();
        let was_taken_out = matches!(step, Step::Publish { add: true, .. }) && routed.tables.contains(&table.id);
        let why = format!("someone took {} out of Millrace's publication", table.name);
        let loss = was_taken_out.then(|| Signal::Gap(vec![table.id], why));
        let outcome = if locks.len() < MOST_BUSY { Some(source.take(step, loss.as_ref()).await?) } else { None };
        match outcome {
            Some(Outcome::Done) if matches!(step, Step::Publish { identify: true, .. }) => {
                tracing::info!("source {}: {}", capture.plan.source, printable(&step.to_string()));
            }
            Some(Outcome::Done) => {}
            Some(Outcome::Busy(lock)) => {
                locks.push(lock);
                left.insert(table.id);
            }
            None => _ = left.insert(table.id),
        }
    }
    Ok((left, locks.into_iter().next()))
}

/// Gives up the tables that no subscription needs. Returns the lock that this waits for, if any.
pub(crate) async fn release(
    capture: &Capture,
    source: &mut Source,
    plan: &Plan,
    removals: &[Step],
) -> Result<Option<String>> {
    if let (_, Some(lock)) = take(capture, source, removals, &Routed::default()).await? {
        return Ok(Some(lock));
    }
    if Wanted::of(plan, &capture.plan.id).membership().is_none()
        && let Outcome::Busy(lock) = source.discharge().await?
    {
        return Ok(Some(lock));
    }
    if let Outcome::Busy(lock) = source.restore_identities().await? {
        return Ok(Some(lock));
    }
    let streams = pending(plan, &capture.plan.id);
    // The last streams are cleared only once the slot has gone too.
    if !streams.is_empty() && plan.capture(&capture.plan.id).is_some_and(|own| !own.ending) {
        capture.node.store.mark_source_cleared(&streams).await?;
    }
    Ok(None)
}
