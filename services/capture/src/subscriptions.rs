//! What the plan wants of one source.

use std::collections::BTreeMap;

use millrace_checkpoint::DestinationKind;
use millrace_connector::{RoutedStream, Subscriptions, TableRequest, WriteGuard};
use millrace_model::switchover::Switchover;
use millrace_rules::without_key;
use millrace_store::{Plan, StreamPlan};

use crate::host::Capture;

pub(crate) fn subscriptions_of(capture: &Capture, plan: &Plan) -> Subscriptions {
    let id = &capture.plan.id;
    let Some(current) = plan.capture(id) else { return Subscriptions::default() };
    let mut grouped: BTreeMap<&str, Vec<&StreamPlan>> = BTreeMap::new();
    for stream in plan.streams_of(id).filter(|stream| !stream.ending) {
        grouped.entry(&stream.subscription).or_default().push(stream);
    }
    let request = |stream: &StreamPlan| TableRequest {
        subscription: stream.subscription.clone(),
        selection: stream.selection.clone(),
        row_rules: without_key(&stream.row_rules),
        matched_rules: current.rules_matched_in(&stream.subscription),
    };
    let routed = |stream: &&StreamPlan| RoutedStream {
        id: stream.id.clone(),
        has_consumers: capture
            .connectors
            .sink(&stream.settings.url)
            .is_ok_and(|sink| sink.kind() == DestinationKind::Consumers),
        is_dormant: stream.orders.is_dormant,
        subscribers: stream.subscribers().to_vec(),
        accepted: stream.orders.accepted.clone(),
    };
    let guard = |switchover: &Switchover| {
        let is_of_source = plan.stream(&switchover.stream).is_some_and(|stream| stream.capture == *id);
        let guarding = switchover.guarding().filter(|_| is_of_source)?;
        Some(WriteGuard { name: switchover.guard.clone(), subscription: switchover.subscription.clone(), guarding })
    };
    Subscriptions {
        requests: grouped.values().map(|streams| request(streams[0])).collect(),
        streams: grouped.values().map(|streams| streams.iter().map(routed).collect()).collect(),
        reroutes: current.reroutes,
        guards: plan.switchovers.iter().filter_map(guard).collect(),
    }
}
