//! `switchover`. Its steps are in the store, so any control instance can continue it from its current step.

mod gate;
mod reverse;
mod steps;

use std::time::Duration;

pub(crate) use gate::{listed, obstacles};
use millrace_api::{Problem, SwitchOver};
use millrace_model::{
    Code, Id,
    switchover::{GUARD, Switchover, SwitchoverStage},
};
use millrace_store::Edit;
use reverse::plan_reverse;
pub(crate) use steps::goal_state;
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::{ask_marker, finish, start_command},
    goal::Goal,
    status::View,
};

const DEFAULT_TIMEOUT: f64 = 60.0;
const LONGEST_TIMEOUT: f64 = 86_400.0;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// `is_first` is false if the name has stood for another stream too.
fn check_can_switch(edit: &Edit, view: &View<'_>, name: &str, is_first: bool) -> Result<(), Error> {
    let stream = view.stream;
    crate::peers::refuse_for_group(view, "all of its members take writes already")?;
    if !is_first {
        Err(Error::Malformed(
            "name the stream whose destination is to take the writes, as SUBSCRIPTION/DESTINATION".into(),
        ))
    } else if !(stream.is_between_databases(view.source) && stream.settings.url.is_postgres()) {
        Err(Error::NotNow(format!(
            "only a stream from one PostgreSQL database to another can be switched over, and {name} is none"
        )))
    } else if stream.row_rules.has_mode(|mode| !mode.is_copy()) {
        Err(Error::NotNow(format!(
            "{name} fills histories or calls procedures, so its destination cannot take the source's place"
        )))
    } else if edit
        .plan
        .switchovers
        .iter()
        .any(|switchover| switchover.subscription == stream.subscription && switchover.step > SwitchoverStage::Revived)
    {
        Err(Error::NotNow(format!("another stream of {} has been switched over, or is being", stream.subscription)))
    } else {
        Ok(())
    }
}

pub(crate) async fn switch_over(
    control: &Control,
    SwitchOver { stream: name, reverse, dry_run, force, timeout }: SwitchOver,
) -> Result<Uuid, Error> {
    if dry_run {
        return assess_switchover(control, &name, reverse).await;
    }
    let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT).clamp(0.0, LONGEST_TIMEOUT);
    let deadline = control.store.overview().await?.now + (timeout * 1e6) as i64;
    let job = match take_up_switchover(control, &name, deadline).await? {
        Some(job) => job,
        None => begin_switchover(control, &name, reverse, force, deadline).await?,
    };
    tokio::spawn(drive_switchovers(
        Control::new(control.store.clone(), &control.act.actor).with_connectors(control.connectors.clone()),
    ));
    Ok(job)
}

/// Compares as a switchover would, and changes nothing.
async fn assess_switchover(control: &Control, name: &str, wants_reverse: bool) -> Result<Uuid, Error> {
    let reverse_obstacle = match if wants_reverse { plan_reverse(control, name).await.err() } else { None } {
        Some(Error::NotNow(why)) => Some(Code::SourceUnusable.finding(why)),
        Some(error) => return Err(error),
        None => None,
    };
    let mut is_first = true;
    let mut marker = 0;
    let ask = |edit: &mut Edit, view: &View<'_>| {
        marker = ask_marker(&mut edit.plan, &view.source.id);
        check_can_switch(edit, view, name, std::mem::take(&mut is_first))
    };
    let (mut edit, ids) = start_command(control, name, ask).await?;
    let number = edit.add_comparison(&ids[0], &gate::readiness(marker)).await?;
    finish(edit, Goal::Assessed(ids[0].clone(), number, reverse_obstacle), &ids).await
}

/// A second run follows the first, and gives it more time.
async fn take_up_switchover(control: &Control, name: &str, deadline: i64) -> Result<Option<Uuid>, Error> {
    let mut edit = control.edit().await?;
    let has_stream = edit.plan.streams.iter().any(|stream| !stream.ending && stream.subscription == name);
    let is_named = |switchover: &&mut Switchover| {
        (switchover.name() == name || switchover.subscription == name && (switchover.is_under_way() || !has_stream))
            && switchover.step >= SwitchoverStage::CatchingUp
    };
    let Some(switchover) = edit.plan.switchovers.iter_mut().find(is_named) else { return Ok(None) };
    switchover.deadline = deadline;
    let goal = Goal::SwitchedOver(switchover.guard.clone());
    finish(edit, goal, &[]).await.map(Some)
}

async fn begin_switchover(
    control: &Control,
    name: &str,
    wants_reverse: bool,
    is_forced: bool,
    deadline: i64,
) -> Result<Uuid, Error> {
    let reverse = if wants_reverse { Some(plan_reverse(control, name).await?) } else { None };
    let guard = format!("{GUARD}{}", Id::random());
    let mut is_first = true;
    let begin = |edit: &mut Edit, view: &View<'_>| {
        let stream = view.stream;
        check_can_switch(edit, view, name, std::mem::take(&mut is_first))?;
        let marker = ask_marker(&mut edit.plan, &view.source.id);
        let subscription = stream.subscription.clone();
        let destination = stream.destination.clone();
        // A switchover that is being undone stays until its guard is off.
        edit.plan.switchovers.retain(|earlier| !earlier.is_of(&subscription, &destination) || earlier.is_under_way());
        edit.plan.switchovers.push(Switchover {
            subscription,
            destination,
            stream: stream.id.clone(),
            guard: guard.clone(),
            reverse: reverse.clone(),
            step: SwitchoverStage::CatchingUp,
            marker,
            deadline,
            blocked_at: None,
            ended_at: None,
            why: None,
            comparison: 0,
            is_forced,
            obstacles: Vec::new(),
        });
        Ok(())
    };
    let (edit, ids) = start_command(control, name, begin).await?;
    finish(edit, Goal::SwitchedOver(guard), &ids).await
}

/// Returns once no switchover is under way. Several calls may run at once.
pub(crate) async fn drive_switchovers(control: Control) {
    let mut has_warned = false;
    loop {
        match step_switchovers(&control).await {
            Ok(false) => return,
            Ok(true) => tokio::time::sleep(POLL_INTERVAL).await,
            Err(error) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("any switchover waits meanwhile: {}", Problem::from(error).detail);
                }
                tokio::time::sleep(25 * POLL_INTERVAL).await;
            }
        }
    }
}

/// Returns whether any switchover is under way.
async fn step_switchovers(control: &Control) -> Result<bool, Error> {
    let overview = control.store.overview().await?;
    for switchover in &overview.plan.switchovers {
        let has_compared = matches!(switchover.step, SwitchoverStage::Comparing | SwitchoverStage::Copying)
            && overview.plan.comparisons.iter().all(|pending| pending.number != switchover.comparison);
        let compared = if has_compared {
            Some(control.store.comparison_outcome(switchover.comparison).await?.map(drop))
        } else {
            None
        };
        let Some(next) = steps::next(switchover, &overview, compared) else { continue };
        let mut edit = control.edit().await?;
        if edit.plan.switchovers == overview.plan.switchovers {
            steps::enter(&control.connectors, &mut edit, switchover.clone(), next, &overview).await?;
            edit.commit().await?;
        }
    }
    Ok(overview.plan.switchovers.iter().any(Switchover::is_under_way))
}
