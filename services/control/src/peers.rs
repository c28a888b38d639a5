//! What commands mean for a peer group's streams.

use millrace_api::State;
use millrace_model::Id;
use millrace_store::{Overview, Plan};

use crate::{Error, status::View};

/// How often `wait` starts again: once for the removals that clashes bring, and once for subscriptions from members to get those.
pub(crate) fn further_rounds(plan: &Plan, ids: &[Id]) -> u8 {
    let (in_groups, others): (Vec<_>, Vec<_>) =
        ids.iter().filter_map(|id| plan.stream(id)).partition(|stream| stream.members().is_some());
    let has_chain =
        others.iter().any(|other| in_groups.iter().any(|group_stream| group_stream.capture == other.capture));
    // The first round takes in what sites have posted.
    let has_uploads = others.iter().any(|stream| stream.settings.upload.is_on());
    if in_groups.len() > 1 { 1 + u8::from(has_chain) } else { has_uploads.into() }
}

pub(crate) fn refuse_for_group(view: &View<'_>, what: &str) -> Result<(), Error> {
    if view.stream.members().is_some() {
        return Err(Error::NotNow(format!("{} is a peer group's stream, and {what}", view.stream.name())));
    }
    Ok(())
}

/// Loads and repairs of a whole group make all members like the first. Streams in both directions would swap rows.
pub(crate) fn is_meant(name: &str, view: &View<'_>) -> bool {
    name.contains('/') || view.stream.members().is_none_or(|(from, _)| from.leads)
}

/// Two members that were loaded from each other would wait for ever.
pub(crate) fn check_can_load(view: &View<'_>, overview: &Overview) -> Result<(), Error> {
    let Some((from, _)) = view.stream.members() else { return Ok(()) };
    let inbound = overview.plan.streams_in(&from.group).filter(|(.., to)| to.member == from.member);
    match inbound.map(|(stream, ..)| View::new(overview, stream)).find(|other| other.is_loading_rows()) {
        Some(other) => Err(Error::NotNow(format!(
            "{} is loading {}; load from that member once it has ended",
            other.stream.name(),
            view.source.source
        ))),
        None => Ok(()),
    }
}

/// A repair can tell a difference from a change in flight only if the other streams to both members flow.
pub(crate) fn check_can_repair(view: &View<'_>, overview: &Overview) -> Result<(), Error> {
    let Some((from, to)) = view.stream.members() else { return Ok(()) };
    let inbound = overview
        .plan
        .streams_in(&from.group)
        .filter(|(stream, _, far)| stream.id != view.stream.id && [from.member, to.member].contains(&far.member));
    match inbound
        .map(|(stream, ..)| View::new(overview, stream))
        .find(|other| matches!(other.state(), State::Stopped | State::Paused))
    {
        Some(other) => Err(Error::NotNow(format!(
            "{} is {}; resume it or skip what stops it, and then repair",
            other.stream.name(),
            other.state()
        ))),
        None => Ok(()),
    }
}
