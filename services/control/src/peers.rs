//! What commands mean for a peer group's streams.

use millrace_api::State;
use millrace_config::Definitions;
use millrace_model::{Fault, Id};
use millrace_peer_group::{leaving, member_streams};
use millrace_store::{Overview, Plan, StreamPlan};
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::finish,
    define::{derive_plan, retry_faulted_captures},
    goal::Goal,
    status::View,
};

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

/// The streams of those leaving members whose streams have all passed their last marker.
fn drained(overview: &Overview) -> Vec<Id> {
    let has_ended = |(stream, marker): (&StreamPlan, u64)| View::new(overview, stream).apply.report.marker >= marker;
    let all_have = |capture: &Id| leaving(&overview.plan).filter(|(other, _)| other.capture == *capture).all(has_ended);
    leaving(&overview.plan)
        .filter(|(stream, _)| all_have(&stream.capture))
        .map(|(stream, _)| stream.id.clone())
        .collect()
}

fn end(plan: &mut Plan, definitions: &Definitions, ids: &[Id]) {
    for stream in plan.streams.iter_mut().filter(|stream| ids.contains(&stream.id) && !stream.ending) {
        stream.ending = true;
        stream.revision = plan.revision;
    }
    derive_plan(definitions, plan);
}

pub(crate) async fn end_drained_streams(control: &Control, overview: &Overview) -> Result<(), Fault> {
    let ids = drained(overview);
    if ids.is_empty() {
        return Ok(());
    }
    let mut edit = control.edit().await?;
    end(&mut edit.plan, &edit.definitions, &ids);
    edit.commit().await
}

/// With `force`, the member's source is taken to be gone: nothing more is awaited from it, or cleared there.
pub(crate) async fn remove_member(control: &Control, name: &str, member: &str, force: bool) -> Result<Uuid, Error> {
    let overview = control.store.overview().await?;
    let mut edit = control.edit().await?;
    let ids = member_streams(&edit.plan, name, member);
    if ids.is_empty() {
        return Err(Error::NotFound(format!("there is no peer group {name:?} with a member {member:?}")));
    }
    if let Some(group) = edit.definitions.peer_groups.get_mut(name) {
        group.members.retain(|other_member| other_member != member);
        if group.members.len() < 2 {
            return Err(Error::NotNow(format!("only one member would be left; run `millrace remove {name}`")));
        }
    }
    derive_plan(&edit.definitions, &mut edit.plan);
    if force {
        end(&mut edit.plan, &edit.definitions, &ids);
        let gone: Vec<Id> = edit
            .plan
            .captures
            .iter()
            .filter(|capture| capture.source == member)
            .map(|capture| capture.id.clone())
            .collect();
        for stream in edit.plan.streams.iter_mut().filter(|stream| ids.contains(&stream.id)) {
            stream.source_cleared |= gone.contains(&stream.capture);
        }
    }
    retry_faulted_captures(&mut edit.plan, &ids, &overview);
    finish(edit, Goal::Removed(ids.clone()), &ids).await
}
