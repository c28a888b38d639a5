//! Hands rows and applications' messages to the streams that take them.

use millrace_model::{Change, Header, RuleFailure, Signal, TableRef, peer::Role};
use millrace_rules::slice::{JoinStore, Unsliced};

use super::{Lane, Routing, reach};
use crate::{row_rules::failure, slicing::Occasion};

impl Routing {
    pub(super) fn route_change(&mut self, change: &Change<'_>, header: Header, joins: &mut dyn JoinStore) {
        let Self { outputs, lanes, by_table, open, echoes, routes, .. } = &mut *self;
        let role = Role::of(change);
        let subject = if let Role::Version(table) = role { table } else { change.schema.table };
        let mut unsliced = Vec::new();
        for (lane, table) in by_table.get(&subject).into_iter().flatten() {
            let Lane { indexes, transformer, slicer, stale, failed, is_group, .. } = &mut lanes[*lane];
            if *is_group {
                let mut emit = |change: &Change<'_>| {
                    for &index in indexes.iter() {
                        reach(&mut outputs[index], index, open, header, true).change(change);
                    }
                };
                if echoes.passes(change, role) && !routes[*lane].is_unseeded {
                    echoes.tell(&mut emit);
                    emit(change);
                }
                continue;
            }
            let mut send = |table: &TableRef, change: &Change<'_>, takers: &[usize]| {
                let failure = transformer.transform(table, change, &mut |change| {
                    for &index in takers {
                        reach(&mut outputs[index], index, open, header, true).change(change);
                    }
                });
                if let Some(signal) = failure.map(|failure: RuleFailure| Signal::Failure(failure.into())) {
                    for &index in indexes.iter() {
                        reach(&mut outputs[index], index, open, header, true).signal(&signal);
                    }
                }
            };
            match slicer.as_mut().filter(|slicer| slicer.involves(subject)) {
                _ if role != Role::Row || stale.contains(&subject) => {}
                None => send(table, change, indexes),
                Some(slicer) => {
                    let is_news = |why: &Unsliced| !matches!(why, Unsliced::Failed(table, _) if failed.contains(table));
                    unsliced
                        .extend(slicer.slice(change, joins, &mut send).err().filter(is_news).map(|why| (*lane, why)));
                }
            }
        }
        for (lane, why) in unsliced {
            self.take_unsliced(lane, subject, why, header);
        }
    }

    fn take_unsliced(&mut self, lane: usize, table: u32, why: Unsliced, header: Header) {
        let mut routes = self.next_routes.take().unwrap_or_else(|| self.routes.clone());
        let indexes = self.lanes[lane].indexes.clone();
        let subject = if let Unsliced::Failed(failed_table, _) = why { failed_table } else { table };
        let Lane { stale, failed, .. } = &mut self.lanes[lane];
        if why == Unsliced::Stale { stale } else { failed }.push(subject);
        let signal = routes.get_mut(lane).and_then(|route| match why {
            Unsliced::Failed(_, cause) => Some(Signal::Failure(
                failure(route.tables.iter().find(|routed_table| routed_table.id == subject)?, cause).into(),
            )),
            Unsliced::Stale if self.lanes[lane].slicer.as_ref()?.keeps(table) => {
                Some(Signal::Reload([vec![table], self.reslice(lane, route, Occasion::Loss, header)].concat()))
            }
            Unsliced::Stale => Some(Signal::Reload(vec![table])),
        });
        if let Some(signal) = signal {
            self.deliver(&indexes, header, &signal);
        }
        self.next_routes = Some(routes);
    }

    pub(super) fn route_message(&mut self, prefix: &[u8], change: &Change<'_>, header: Header) {
        let prefix = String::from_utf8_lossy(prefix);
        let takes =
            |lane: &&Lane| lane.prefixes.as_ref().is_none_or(|all| all.iter().any(|pattern| pattern.matches(&prefix)));
        for &index in self.lanes.iter().filter(takes).flat_map(|lane| &lane.listeners) {
            reach(&mut self.outputs[index], index, &mut self.open, header, true).change(change);
        }
    }

    /// Hands on what consolidation has held back.
    pub(super) fn flush_lanes(&mut self, header: Header) {
        let Self { outputs, lanes, open, .. } = self;
        for Lane { indexes, transformer, .. } in lanes {
            transformer.flush(&mut |change| {
                for &index in indexes.iter() {
                    reach(&mut outputs[index], index, open, header, true).change(change);
                }
            });
        }
    }
}
