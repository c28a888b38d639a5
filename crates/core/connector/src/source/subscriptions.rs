//! What capture wants of a source.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{
    Id, Route, TableRef,
    hold::{ColumnId, Holding},
    schema::number_for,
    slice::Slicing,
    switchover::Guarding,
};

use crate::preflight::TableRequest;

/// One stream of a subscription, as far as routing needs to know it.
#[derive(Clone, Debug, PartialEq)]
pub struct RoutedStream {
    pub id: Id,
    /// The stream goes to consumers, and so takes applications' messages.
    pub has_consumers: bool,
    /// The stream is a switchover's way back, and gets nothing yet.
    pub is_dormant: bool,
    pub subscribers: Vec<String>,
    pub accepted: BTreeSet<ColumnId>,
}

/// A switchover's request that the tables of a subscription take no writes, or take them again.
#[derive(Clone, PartialEq)]
pub struct WriteGuard {
    pub name: String,
    pub subscription: String,
    pub guarding: Guarding,
}

/// The subscriptions of one source that are not ending.
#[derive(Clone, Default, PartialEq)]
pub struct Subscriptions {
    pub requests: Vec<TableRequest>,
    /// The streams of each request.
    pub streams: Vec<Vec<RoutedStream>>,
    /// Rises when the routes are to be emitted again, although they are the same.
    pub reroutes: u64,
    pub guards: Vec<WriteGuard>,
}

fn ids(streams: &[RoutedStream], test: impl Fn(&RoutedStream) -> bool) -> Vec<Id> {
    streams.iter().filter(|stream| test(stream)).map(|stream| stream.id.clone()).collect()
}

impl Subscriptions {
    /// Differs when a stream may have come to take more tables.
    pub fn digest(&self) -> u32 {
        let streams: Vec<_> = self.streams.iter().map(|streams| ids(streams, |_| true)).collect();
        let selections: Vec<_> = self.requests.iter().map(|request| (&request.selection, &request.row_rules)).collect();
        number_for(&serde_json::json!([streams, selections]).to_string())
    }

    /// `tables` are each subscription's, and `parents` the tables that each one's foreign keys refer to.
    pub fn routes(
        &self,
        tables: impl IntoIterator<Item = Vec<TableRef>>,
        parents: &BTreeMap<u32, Vec<u32>>,
    ) -> Vec<Route> {
        let route = |((streams, request), tables): ((&Vec<RoutedStream>, &TableRequest), _)| {
            let is_dormant = streams.iter().any(|stream| stream.is_dormant);
            let accepted = streams.iter().flat_map(|stream| &stream.accepted).copied().collect();
            Route {
                subscription: request.subscription.clone(),
                streams: ids(streams, |_| true),
                listeners: ids(streams, |stream| stream.has_consumers),
                tables,
                pending: is_dormant,
                is_unseeded: false,
                selection: (!is_dormant).then(|| request.selection.clone()),
                row_rules: request.row_rules.clone(),
                holding: Holding { accepted, ..Holding::default() },
                slicing: request.row_rules.slices().then(|| Slicing {
                    subscribers: streams.iter().map(|stream| (stream.id.clone(), stream.subscribers.clone())).collect(),
                    parents: parents.clone(),
                    join_state: None,
                }),
            }
        };
        self.streams.iter().zip(&self.requests).zip(tables).map(route).collect()
    }
}
