//! Taking a member out of its peer group.

use millrace_config::Definitions;
use millrace_model::{Fault, Id};
use millrace_store::{Overview, Plan, StreamPlan};
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::finish,
    define::{derive_plan, retry_faulted_captures},
    due::leaving,
    goal::Goal,
    status::View,
};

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
    let involves_member = |stream: &&StreamPlan| {
        let from = edit.plan.capture(&stream.capture).map(|capture| &capture.source);
        let ends = stream.orders.peer.iter().flat_map(|to| [from, Some(&to.source)]);
        stream.subscription == name && ends.flatten().any(|end| end == member)
    };
    let ids: Vec<Id> = edit.plan.streams.iter().filter(involves_member).map(|stream| stream.id.clone()).collect();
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
