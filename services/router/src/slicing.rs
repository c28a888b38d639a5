//! When a route's join state (its copy of joined tables) begins anew, and what its streams must then load. No I/O.

use millrace_model::{
    Id, Position, Route,
    schema::{SchemaChange, number_for},
    slice::JoinState,
};
use millrace_rules::{
    Masker,
    slice::{Plans, Slicer, review},
};

use crate::output::Output;

pub(crate) fn join_state(route: &Route) -> Option<&JoinState> {
    route.slicing.as_ref()?.join_state.as_ref()
}

/// All of a route's streams have the same key.
pub(crate) fn masker<'o>(route: &Route, outputs: &'o [Output]) -> Option<&'o Masker> {
    let recipients = outputs.iter().map(|output| &output.recipient);
    recipients.filter(|recipient| route.streams.contains(&recipient.id)).find_map(|recipient| recipient.masker.as_ref())
}

pub(crate) fn slicer(route: &Route, outputs: &[Output]) -> Option<Slicer> {
    let slicing = route.slicing.as_ref()?;
    let takers = outputs.iter().enumerate().filter(|(_, output)| route.streams.contains(&output.recipient.id));
    let takers = takers
        .map(|(index, output)| (index, slicing.subscribers.get(&output.recipient.id).map_or(&[][..], Vec::as_slice)));
    Some(Slicer::new(&route.tables, slicing, masker(route, outputs), takers))
}

/// Why a route is looked at again.
#[derive(Clone, Copy)]
pub(crate) enum Occasion<'a> {
    Routes,
    Schema(&'a SchemaChange),
    /// Changes have been missed.
    Loss,
}

/// Brings the route's join state in line with its tables. If that begins anew, returns the tables to load.
pub(crate) fn renew(
    route: &mut Route,
    occasion: Occasion<'_>,
    position: Position,
    outputs: &[Output],
) -> Option<Vec<u32>> {
    let masker = masker(route, outputs);
    let slicing = route.slicing.as_mut()?;
    let plans = Plans::new(&route.tables);
    let earlier = slicing.join_state.take();
    // A replay must come to the same id.
    let stream = route.streams.first().map(Id::as_str);
    let seed = (position, earlier.as_ref().map(|state| state.id));
    let fresh = i64::from(number_for(&format!("{stream:?} {seed:?}"))) << 31 ^ position.lsn.0 as i64;
    let (kept, change) = match occasion {
        Occasion::Routes => (earlier.as_ref(), None),
        Occasion::Schema(change) => (earlier.as_ref(), Some(change)),
        Occasion::Loss => (None, None),
    };
    slicing.join_state = review(kept, &route.tables, &plans, change, fresh, masker);
    slicing.join_state.as_ref().filter(|state| state.id == fresh).map(|_| plans.joined())
}

/// The streams whose subscribers have changed.
pub(crate) fn resubscribed(route: &Route, earlier: &Route) -> Vec<Id> {
    let Some((now, before)) = route.slicing.as_ref().zip(earlier.slicing.as_ref()) else { return Vec::new() };
    let differs =
        |(id, subscribers): &(&Id, &Vec<String>)| before.subscribers.get(*id).is_some_and(|had| had != *subscribers);
    now.subscribers.iter().filter(differs).map(|(id, _)| id.clone()).collect()
}
