//! Operators' commands. Each changes the streams' orders in the store and returns a job to follow.

use millrace_api::{
    Conflicts, ConflictsQuery, Numbered, PassThrough, Passthroughs, Pause, Remove, Resume, State, Streams,
};
use millrace_config::Kind;
use millrace_model::{
    After, FaultCode, Id,
    report::{LoadAction, Orders, Phase},
};
use millrace_store::{CapturePlan, Edit, Plan};
use uuid::Uuid;

use crate::{
    Control, Error,
    define::{derive_plan, retry_faulted_captures},
    goal::Goal,
    history::at_most,
    loads::order_tables,
    peers::{further_rounds, refuse_for_group, remove_member},
    status::View,
};

/// The streams that `SUBSCRIPTION` or `SUBSCRIPTION/DESTINATION` names, or all.
fn matching(plan: &Plan, name: Option<&str>) -> Vec<Id> {
    let current = plan.streams.iter().filter(|stream| !stream.ending);
    current
        .filter(|stream| name.is_none_or(|name| name == stream.subscription || name == stream.name()))
        .map(|stream| stream.id.clone())
        .collect()
}

fn unknown(plan: &Plan, name: &str) -> String {
    let known: Vec<String> =
        plan.streams.iter().filter(|stream| !stream.ending).take(10).map(|stream| stream.name()).collect();
    match known.is_empty() {
        _ if plan.switchovers.iter().any(|switchover| {
            switchover.has_retired() && (switchover.subscription == name || switchover.name() == name)
        }) =>
        {
            format!(
                "{name} has ended with its switchover; to start it anew, remove its subscription and define it again"
            )
        }
        true => format!("there is no stream {name:?}, nor any other; define a subscription first"),
        false => format!("there is no stream {name:?}; there are {}", known.join(", ")),
    }
}

pub(crate) fn named(plan: &Plan, name: &str) -> Result<Vec<Id>, Error> {
    Some(matching(plan, Some(name))).filter(|ids| !ids.is_empty()).ok_or_else(|| Error::NotFound(unknown(plan, name)))
}

pub(crate) fn check_is_one(name: &str) -> Result<(), Error> {
    if !name.contains('/') {
        return Err(Error::Malformed("each stream has its own numbers: name one, as SUBSCRIPTION/DESTINATION".into()));
    }
    Ok(())
}

pub(crate) fn capture_of<'p>(plan: &'p mut Plan, id: &Id) -> &'p mut CapturePlan {
    plan.captures.iter_mut().find(|capture| capture.id == *id).expect("the store keeps a stream's capture")
}

/// Asks this capture to write a new marker to the log, and returns the marker's number.
pub(crate) fn ask_marker(plan: &mut Plan, capture: &Id) -> u64 {
    capture_of(plan, capture).marker = plan.revision;
    plan.revision
}

/// Asks for a marker in each of these streams.
pub(crate) fn catching_up(plan: &mut Plan, ids: &[Id], again: u8) -> Goal {
    let captures: Vec<Id> = ids.iter().filter_map(|id| Some(plan.stream(id)?.capture.clone())).collect();
    for capture in &captures {
        ask_marker(plan, capture);
    }
    let markers = ids.iter().map(|id| (id.clone(), plan.revision)).collect();
    if again == 0 { Goal::CaughtUp(markers) } else { Goal::CaughtUpAndAgain(markers, again) }
}

/// Gives a stream new orders, which also makes any of its workers that have stopped retry.
pub(crate) fn order(edit: &mut Edit, view: &View<'_>, change: impl FnOnce(&mut Orders)) {
    let revision = edit.plan.revision;
    let stream = edit.plan.streams.iter_mut().find(|stream| stream.id == view.stream.id).expect("the plan is locked");
    let report = &view.apply.report;
    let orders = &mut stream.orders;
    orders.loads.retain(|load| load.number > report.load_order);
    orders.requests.retain(|(number, _)| report.answers.last().is_none_or(|(last, _)| number > last));
    if view.state() == State::Live {
        orders.skip.retain(|sequence| *sequence > report.sequence);
    }
    change(orders);
    stream.revision = revision;
    stream.load_fault = None;
    if view.capture_fault().or(view.router.fault.as_ref()).is_some() || view.findings(true).next().is_some() {
        capture_of(&mut edit.plan, &view.source.id).revision += 1;
    }
}

pub(crate) async fn finish(mut edit: Edit, goal: Goal, streams: &[Id]) -> Result<Uuid, Error> {
    let job = edit.add_job(&goal, streams).await?;
    edit.commit().await?;
    Ok(job)
}

/// Runs `each` on the named streams, with the plan locked.
pub(crate) async fn start_command(
    control: &Control,
    name: &str,
    mut each: impl FnMut(&mut Edit, &View<'_>) -> Result<(), Error>,
) -> Result<(Edit, Vec<Id>), Error> {
    let mut overview = control.store.overview().await?;
    let mut edit = control.edit().await?;
    overview.plan = edit.plan.clone();
    let ids = named(&edit.plan, name)?;
    for stream in overview.plan.streams.iter().filter(|stream| ids.contains(&stream.id)) {
        each(&mut edit, &View::new(&overview, stream))?;
    }
    Ok((edit, ids))
}

pub(crate) async fn start_wait(control: &Control, request: Streams) -> Result<Uuid, Error> {
    let mut edit = control.edit().await?;
    let ids = matching(&edit.plan, request.stream.as_deref());
    let again = further_rounds(&edit.plan, &ids);
    let goal = catching_up(&mut edit.plan, &ids, again);
    finish(edit, goal, &ids).await
}

pub(crate) async fn pause_streams(control: &Control, request: Pause) -> Result<Uuid, Error> {
    if !request.tables.is_empty() {
        return order_tables(control, &request.stream, &request.tables, LoadAction::SetAside, |_| true).await;
    }
    let pause = |edit: &mut Edit, view: &View<'_>| {
        order(edit, view, |orders| orders.paused = true);
        Ok(())
    };
    let (edit, ids) = start_command(control, &request.stream, pause).await?;
    finish(edit, Goal::Obeyed(ids.clone()), &ids).await
}

pub(crate) async fn resume_streams(control: &Control, request: Resume) -> Result<Uuid, Error> {
    if !request.tables.is_empty() {
        if request.force || request.after.is_some() {
            return Err(Error::Malformed(
                "a table is resumed by loading it, so give neither force nor after with it".into(),
            ));
        }
        return order_tables(control, &request.stream, &request.tables, LoadAction::Copy, |phase| {
            phase == Phase::Aside
        })
        .await;
    }
    let incarnation = match request.after {
        Some(after) => Some(incarnation_that_has(control, after, &request.stream).await?),
        None => None,
    };
    let mut forced = false;
    let resume = |edit: &mut Edit, view: &View<'_>| {
        if request.after.is_some() {
            refuse_for_group(view, "members must have the same changes")?;
        }
        let blocking = view.apply_fault().and_then(|fault| fault.sequence).filter(|_| request.force);
        let stopping = view.apply_fault().and_then(|fault| fault.sequence);
        if let Some((meant, other)) = request.sequence.zip(stopping).filter(|(meant, other)| meant != other) {
            return Err(Error::NotNow(format!("transaction {other} blocks it now, not {meant}; look at that first")));
        }
        forced |= blocking.is_some();
        let held = view.apply_fault().filter(|fault| fault.code == FaultCode::DdlHeld).and_then(|fault| fault.sequence);
        let number = edit.plan.revision;
        order(edit, view, |orders| {
            orders.paused = false;
            orders.force = blocking.or(orders.force);
            orders.resumed = held.or(orders.resumed);
            orders.after = request.after.map(|after| (number, after)).or(orders.after);
            orders.after_incarnation = incarnation.or(orders.after_incarnation);
        });
        Ok(())
    };
    let (edit, ids) = start_command(control, &request.stream, resume).await?;
    if request.force && !forced {
        return Err(Error::NotNow(format!("no transaction is blocking {}; resume it without --force", request.stream)));
    }
    finish(edit, Goal::Obeyed(ids.clone()), &ids).await
}

/// Refuses a position that the stream's source has yet to reach, since all changes up to there would be dropped.
async fn incarnation_that_has(control: &Control, after: After, name: &str) -> Result<u32, Error> {
    let plan = control.store.plan().await?;
    let capture = plan.stream(&named(&plan, name)?[0]).and_then(|stream| plan.capture(&stream.capture));
    let capture = capture.expect("the store keeps a stream's capture");
    let read = control.store.captured_position(&capture.id).await?;
    let asked = after.commit.max(after.change.unwrap_or_default());
    if asked <= read.lsn {
        return Ok(read.incarnation);
    }
    let definitions = control.store.definitions().await?;
    let answer = control.inquire(&definitions, [&capture.source].into_iter()).await?.pop();
    match answer.and_then(|(_, inspection)| inspection?.wal_end) {
        Some(end) if asked <= end => Ok(read.incarnation),
        Some(end) => Err(Error::Malformed(format!(
            "{asked} lies beyond the source's WAL, which ends at {end}, so changes that are yet to come would be dropped; check the position"
        ))),
        None => Err(Error::NotNow(format!(
            "{asked} lies beyond what capture has read of the source, which is {}; check the position, or try again once capture has come that far",
            read.lsn
        ))),
    }
}

pub(crate) async fn skip_transaction(control: &Control, request: Numbered) -> Result<Uuid, Error> {
    let Numbered { stream: name, sequence } = request;
    check_is_one(&name)?;
    let skip = |edit: &mut Edit, view: &View<'_>| {
        let blocking = view.apply_fault().and_then(|fault| fault.sequence);
        let delivered = view.apply.report.sequence;
        let routed = view.routed().sequence;
        if blocking != Some(sequence) && !(delivered + 1..=routed).contains(&sequence) {
            let hint = blocking.map(|blocking| format!("; {blocking} is the one that stops it")).unwrap_or_default();
            let why = if sequence > delivered { "does not exist yet" } else { "has already been delivered" };
            return Err(Error::NotNow(format!("transaction {sequence} of {name} {why}{hint}")));
        }
        order(edit, view, |orders| orders.skip.push(sequence));
        Ok(())
    };
    let (edit, ids) = start_command(control, &name, skip).await?;
    finish(edit, Goal::Obeyed(ids.clone()), &ids).await
}

pub(crate) async fn pass_through(control: &Control, request: PassThrough) -> Result<Uuid, Error> {
    if request.sql.trim().is_empty() || request.sql.contains('\0') {
        return Err(Error::Malformed("give one or more SQL statements, without NUL characters".into()));
    }
    // The router may not know a stream that is still starting.
    let has_begun = |_: &mut Edit, view: &View<'_>| match view.apply.report.phase {
        _ if view.stream.settings.is_for_consumers() => Err(Error::NotNow(format!(
            "{} goes to consumers, who run no SQL; name a stream to a database",
            view.stream.name()
        ))),
        _ if view.stream.members().is_some() => {
            refuse_for_group(view, "what is run at one member reaches the others by itself")
        }
        Phase::Starting => {
            Err(Error::NotNow(format!("{} has not begun; run `millrace wait` first", view.stream.name())))
        }
        _ => Ok(()),
    };
    let (mut edit, ids) = start_command(control, &request.stream, has_begun).await?;
    let number = edit.add_passthrough(&ids, &request.sql).await?;
    if let Some(capture) = edit.plan.stream(&ids[0]).map(|stream| stream.capture.clone()) {
        ask_marker(&mut edit.plan, &capture);
    }
    finish(edit, Goal::PassedThrough(ids.clone(), number), &ids).await
}

pub(crate) async fn list_passthroughs(control: &Control, request: Streams) -> Result<Passthroughs, Error> {
    Ok(control.store.passthroughs(&chosen_streams(control, request).await?).await?)
}

pub(crate) async fn chosen_streams(control: &Control, request: Streams) -> Result<Vec<Id>, Error> {
    let plan = control.store.plan().await?;
    request.stream.map_or_else(|| Ok(matching(&plan, None)), |name| named(&plan, &name))
}

/// Also resumes a removal that an earlier call left unfinished.
pub async fn remove_subscription(control: &Control, request: Remove) -> Result<Uuid, Error> {
    if let Some((group, member)) = request.subscription.split_once('/') {
        return remove_member(control, group, member, request.force).await;
    }
    let name = &request.subscription;
    let overview = control.store.overview().await?;
    let mut edit = control.edit().await?;
    if edit
        .plan
        .switchovers
        .iter()
        .any(|switchover| switchover.subscription == *name && switchover.is_under_way() && !switchover.has_retired())
        && !request.force
    {
        return Err(Error::NotNow(format!("{name} is being switched over; remove it once that has ended")));
    }
    let was_defined =
        edit.definitions.remove(Kind::Subscription, name) | edit.definitions.remove(Kind::PeerGroup, name);
    derive_plan(&edit.definitions, &mut edit.plan);
    let mut ids = Vec::new();
    for stream in edit.plan.streams.iter_mut().filter(|stream| stream.subscription == *name) {
        stream.source_cleared |= request.force;
        ids.push(stream.id.clone());
    }
    if ids.is_empty() && !was_defined {
        let known: Vec<&str> = edit
            .definitions
            .subscriptions
            .keys()
            .chain(edit.definitions.peer_groups.keys())
            .take(10)
            .map(String::as_str)
            .collect();
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        return Err(Error::NotFound(format!("there is no subscription {name:?}; those defined: {known}")));
    }
    retry_faulted_captures(&mut edit.plan, &ids, &overview);
    finish(edit, Goal::Removed(ids.clone()), &ids).await
}

pub(crate) async fn list_conflicts(
    control: &Control,
    ConflictsQuery { stream, limit }: ConflictsQuery,
) -> Result<Conflicts, Error> {
    let limit = at_most(limit, "limit", 10_000, 10_000)?;
    Ok(control.store.conflicts(&chosen_streams(control, Streams { stream }).await?, limit).await?)
}
