//! How routes change: at capture's signal, with the schema, and when the log lacks changes.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{Header, Route, Signal, schema::SchemaChange};
use millrace_rules::sort_out_held;
use wildmatch::WildMatch;

use super::{Lane, Routing, reach};
use crate::{
    row_rules::{Followed, Transformer, carry_bindings, failure, follow},
    slicing::{Occasion, join_state, masker, renew, resubscribed, slicer},
};

impl Routing {
    pub(super) fn take_routes(&mut self, mut routes: Vec<Route>, header: Header) {
        let before = std::mem::take(&mut self.routes);
        for route in &mut routes {
            let earlier = before.iter().find(|old| old.streams.iter().any(|id| route.streams.contains(id)));
            // Capture may have looked just before the member was seeded.
            route.is_unseeded &= earlier.is_none_or(|earlier| earlier.is_unseeded);
            match (route.pending, earlier) {
                (true, None) => route.tables.clear(),
                (true, Some(earlier)) => {
                    let Route { tables, row_rules, slicing, holding, selection, .. } = earlier.clone();
                    route.tables = tables;
                    route.row_rules = row_rules;
                    route.slicing = slicing;
                    // What a wider selection brings must not count as new later.
                    if holding.has_baseline && route.row_rules.holds_new_objects() {
                        route.selection = selection;
                    }
                    route.holding = holding;
                }
                (false, _) => {
                    // The route's streams may all be new, and a mask must still outlast a rename.
                    let earlier = earlier.or(before.iter().find(|old| old.subscription == route.subscription));
                    if let Some(earlier) = earlier {
                        carry_bindings(route, earlier);
                    }
                    route.holding.has_baseline = route.row_rules.holds_new_objects();
                    sort_out_held(route);
                    self.signal_route(route, header, &Signal::Tables(route.tables.clone()));
                    if let Some(slicing) = &mut route.slicing {
                        slicing.join_state = earlier.and_then(join_state).cloned();
                    }
                    let joined = renew(route, Occasion::Routes, header.position, &self.outputs);
                    if let Some(joined) = joined {
                        self.signal_route(route, header, &Signal::Reload(joined));
                    }
                    let sliced = route
                        .tables
                        .iter()
                        .filter(|table| table.rule().is_some_and(|rule| rule.subscribe_by.is_some()));
                    let reload = Signal::Reload(sliced.map(|table| table.id).collect());
                    let streams = earlier.map(|earlier| resubscribed(route, earlier)).unwrap_or_default();
                    for index in self.indexes(&streams) {
                        self.signal(index, header, &reload);
                    }
                }
            }
        }
        let goes_on = |id: &i64| routes.iter().filter_map(join_state).any(|state| state.id == *id);
        self.retired.extend(before.iter().filter_map(join_state).map(|state| state.id).filter(|id| !goes_on(id)));
        self.routes = before;
        self.next_routes = Some(routes);
    }

    /// Rows that follow in the same transaction go by the tables as it leaves them.
    pub(super) fn route_schema_change(&mut self, change: &SchemaChange, header: Header) {
        self.flush_lanes(header);
        let mut routes = self.next_routes.take().unwrap_or_else(|| self.routes.clone());
        let touched =
            change.objects.iter().map(|object| object.key.1).chain(change.dropped.iter().map(|dropped| dropped.key.1));
        let touched: BTreeSet<u32> = touched.collect();
        for (lane, route) in routes.iter_mut().enumerate() {
            let is_group = self.lanes[lane].is_group;
            if has_left(route)
                || is_group && change.is_setup
                || !route.selection.as_ref().is_some_and(|selection| {
                    change.concerns(selection, &route.tables) || change.concerns(selection, &route.holding.tables)
                })
            {
                continue;
            }
            let Followed { mut projected, mut failures, unannounced } = follow(route, change);
            let touched: BTreeSet<u32> = touched.iter().chain(&unannounced).copied().collect();
            let invalid_rules = |lane: &Lane| -> BTreeMap<u32, String> {
                lane.slicer
                    .iter()
                    .flat_map(|slicer| slicer.plans().invalid_rules())
                    .map(|(id, why)| (id, why.clone()))
                    .collect()
            };
            let had = invalid_rules(&self.lanes[lane]);
            let joined = self.reslice(lane, route, Occasion::Schema(change), header);
            let broken = invalid_rules(&self.lanes[lane]);
            let newly = route.tables.iter().filter(|table| !had.contains_key(&table.id));
            failures.extend(newly.filter_map(|table| Some(failure(table, broken.get(&table.id)?))));
            projected.rewritten.retain(|id| !(is_group && change.recast.contains(id)));
            projected.is_local |= route.is_unseeded;
            projected.echo = self.echoes.echo.filter(|_| is_group);
            // Members only put it on record.
            let is_numbered = !(is_group && (projected.echo.is_some() || projected.is_local));
            for id in &touched {
                if let Some(takers) = self.by_table.get_mut(id) {
                    takers.retain(|(taker, _)| *taker != lane);
                }
            }
            for table in route.tables.iter().filter(|table| touched.contains(&table.id)) {
                self.by_table.entry(table.id).or_default().push((lane, table.clone()));
            }
            self.lanes[lane].transformer.forget();
            let indexes = self.lanes[lane].indexes.clone();
            for signal in failures
                .into_iter()
                .map(|failure| Signal::Failure(failure.into()))
                .chain([Signal::Schema(projected.into())])
                .chain((!unannounced.is_empty()).then(|| Signal::Tables(route.tables.clone())))
                .chain((!joined.is_empty()).then_some(Signal::Reload(joined)))
            {
                for &index in &indexes {
                    reach(&mut self.outputs[index], index, &mut self.open, header, is_numbered).signal(&signal);
                }
            }
        }
        self.next_routes = Some(routes);
    }

    /// For a log that lacks changes of these tables. Slices that join tables may then be wrong in others too.
    pub(super) fn route_gap(&mut self, tables: &[u32], why: String, header: Header) {
        let mut routes = self.next_routes.take().unwrap_or_else(|| self.routes.clone());
        for (lane, route) in routes.iter_mut().enumerate().take(self.lanes.len()) {
            if route.tables.iter().all(|table| !tables.contains(&table.id)) {
                continue;
            }
            let signal = if join_state(route).is_some() {
                self.reslice(lane, route, Occasion::Loss, header);
                Signal::Break(why.clone())
            } else {
                Signal::Gap(tables.to_vec(), why.clone())
            };
            self.signal_route(route, header, &signal);
        }
        self.next_routes = Some(routes);
    }

    /// Starts every route's join state anew, for a log that lacks changes.
    pub(super) fn renew_all(&mut self, header: Header) {
        let mut routes = self.next_routes.take().unwrap_or_else(|| self.routes.clone());
        for (lane, route) in routes.iter_mut().enumerate().take(self.lanes.len()) {
            self.reslice(lane, route, Occasion::Loss, header);
        }
        self.next_routes = Some(routes);
    }

    /// The rest of the transaction is sliced by the route as this leaves it. Returns the tables to load.
    pub(super) fn reslice(
        &mut self,
        lane: usize,
        route: &mut Route,
        occasion: Occasion<'_>,
        header: Header,
    ) -> Vec<u32> {
        let earlier = join_state(route).map(|state| state.id);
        let joined = renew(route, occasion, header.position, &self.outputs);
        self.retired.extend(earlier.filter(|id| join_state(route).is_none_or(|state| state.id != *id)));
        self.lanes[lane].slicer = slicer(route, &self.outputs);
        joined.unwrap_or_default()
    }

    pub(super) fn set_routes(&mut self, routes: Vec<Route>) {
        self.by_table.clear();
        self.lanes.clear();
        for (lane, route) in routes.iter().enumerate() {
            let indexes = self.indexes(&route.streams);
            let masker = masker(route, &self.outputs).cloned();
            let prefixes =
                route.row_rules.messages.as_ref().map(|all| all.iter().map(|prefix| WildMatch::new(prefix)).collect());
            let listeners = self.indexes(&route.listeners);
            let is_group = route.row_rules.membership.is_some();
            let transformer = Transformer::new(route, masker);
            let slicer = slicer(route, &self.outputs);
            self.lanes.push(Lane {
                indexes,
                transformer,
                slicer,
                stale: Vec::new(),
                failed: Vec::new(),
                listeners,
                prefixes,
                is_group,
            });
            if !has_left(route) {
                for table in &route.tables {
                    self.by_table.entry(table.id).or_default().push((lane, table.clone()));
                }
            }
        }
        self.routes_version += u64::from(self.routes != routes);
        self.routes = routes;
    }
}

/// All streams from a member that leaves its group end at one position.
fn has_left(route: &Route) -> bool {
    route.row_rules.membership.as_ref().is_some_and(|membership| membership.leaves_at.is_some())
}
