//! When a switchover goes on to its next step, and what entering each one orders.

use millrace_api::{
    State,
    audit::{AuditEvent, AuditKind},
};
use millrace_connector::{Connectors, SwitchoverTask};
use millrace_model::{
    Fault, Finding,
    switchover::{Switchover, SwitchoverStage},
};
use millrace_store::{Edit, Overview, Plan, StreamPlan};

use super::{gate, reverse};
use crate::{
    Error,
    commands::{ask_marker, capture_of},
    define::derive_plan,
    goal::{GoalState, described},
    status::View,
};

/// How long after its deadline a job still waits for what is already decided, in microseconds.
const GRACE: i64 = 5_000_000;

/// The application waits for the command to return. So once the destination takes writes, the rest is waited for only
/// until the source has been blocked for this long, in microseconds.
const LONGEST_PAUSE: i64 = 700_000;
/// A similar limit, counted from when the forward stream is told to end. The reverse stream has to wait for that end.
const RETIRING_TIMEOUT: i64 = 500_000;

pub(crate) struct Next {
    step: SwitchoverStage,
    /// Why the switchover is undone.
    why: Option<String>,
    obstacles: Vec<Finding>,
}

fn opposite<'p>(switchover: &Switchover, plan: &'p Plan) -> Option<&'p StreamPlan> {
    let (subscription, destination) = switchover.reverse.as_ref()?;
    plan.streams
        .iter()
        .find(|stream| !stream.ending && (&stream.subscription, &stream.destination) == (subscription, destination))
}

fn views<'a>(switchover: &Switchover, overview: &'a Overview) -> [Option<View<'a>>; 2] {
    [overview.plan.stream(&switchover.stream), opposite(switchover, &overview.plan)]
        .map(|stream| stream.map(|stream| View::new(overview, stream)))
}

/// The stream that the present step waits for.
fn awaited<'a>(switchover: &Switchover, overview: &'a Overview) -> Option<View<'a>> {
    let [forward, back] = views(switchover, overview);
    if matches!(switchover.step, SwitchoverStage::Preparing | SwitchoverStage::Waking | SwitchoverStage::Reversing) {
        back
    } else {
        forward
    }
}

/// `compared` is the outcome of the comparison that the present step has asked for, once there is one.
pub(crate) fn next(switchover: &Switchover, overview: &Overview, compared: Option<Result<(), Fault>>) -> Option<Next> {
    let view = awaited(switchover, overview);
    let has_reverse = switchover.reverse.is_some();
    let guard = view.as_ref().and_then(|view| view.capture.report.guards.get(&switchover.guard).copied());
    let has_passed = view.as_ref().is_some_and(|view| view.is_caught_up(switchover.marker));
    let is_set_up = view.as_ref().is_some_and(|View { capture, .. }| {
        capture.report.marker >= switchover.marker && capture.report.unpublished_tables == 0
    });
    // A reverse stream is paused until the switchover that created it has completed.
    let is_reverse_stream = matches!(switchover.step, SwitchoverStage::Preparing | SwitchoverStage::Waking)
        || overview.plan.switchovers.iter().any(|earlier| {
            earlier.step == SwitchoverStage::Retiring
                && earlier.reverse.as_ref().is_some_and(|(a, b)| switchover.is_of(a, b))
        });
    // Until the comparison has ended, the stream's verdict may be out of date.
    let is_judged = switchover.can_be_undone() && (switchover.step > SwitchoverStage::Comparing || compared.is_some());
    let failure = compared.as_ref().and_then(|outcome| outcome.as_ref().err());
    let mut obstacles = switchover.obstacles.clone();
    for found in view.iter().filter(|_| is_judged).flat_map(|view| gate::obstacles(view, failure)) {
        if !obstacles.contains(&found) {
            obstacles.push(found);
        }
    }
    if switchover.can_be_undone() {
        let why = match &view {
            None => Some("its stream has been removed".to_owned()),
            Some(view) if view.state().needs_operator() || view.findings(true).next().is_some() => {
                Some(described(view))
            }
            Some(view) if view.state() == State::Paused && !is_reverse_stream => Some(described(view)),
            Some(_) if !obstacles.is_empty() && !switchover.is_forced => Some(format!(
                "its destination is not ready. Fix what follows, or add --force.{}",
                gate::listed(&obstacles)
            )),
            Some(_) if overview.now <= switchover.deadline => None,
            Some(view) if switchover.step == SwitchoverStage::Comparing => Some(format!(
                "it timed out while comparing the two schemas, which a long lock at either end holds up; {}",
                described(view)
            )),
            Some(view) => Some(format!("it timed out while {}", described(view))),
        };
        if why.is_some() {
            return Some(Next {
                step: if switchover.step <= SwitchoverStage::Comparing {
                    SwitchoverStage::Undone
                } else {
                    SwitchoverStage::Undoing
                },
                why,
                obstacles,
            });
        }
    }
    let step =
        match switchover.step {
            SwitchoverStage::CatchingUp if has_passed => SwitchoverStage::Comparing,
            SwitchoverStage::Comparing if compared.is_some() && has_reverse => SwitchoverStage::Preparing,
            SwitchoverStage::Comparing if compared.is_some() => SwitchoverStage::Arming,
            SwitchoverStage::Preparing if is_set_up => SwitchoverStage::Arming,
            SwitchoverStage::Arming if has_passed => SwitchoverStage::Blocking,
            SwitchoverStage::Blocking if guard == Some(true) => SwitchoverStage::Draining,
            SwitchoverStage::Draining if has_passed && view.as_ref().and_then(gate::unlogged_copy).is_some() => {
                SwitchoverStage::Copying
            }
            SwitchoverStage::Draining | SwitchoverStage::Copying
                if has_passed && (switchover.step == SwitchoverStage::Draining || compared.is_some()) =>
            {
                if has_reverse { SwitchoverStage::Waking } else { SwitchoverStage::Opening }
            }
            SwitchoverStage::Waking if is_set_up => SwitchoverStage::Opening,
            SwitchoverStage::Opening if has_passed || view.is_none() => SwitchoverStage::Retiring,
            // What the reverse stream writes must not come back.
            SwitchoverStage::Retiring if view.as_ref().is_none_or(|view| view.stream.target_cleared) => {
                if has_reverse {
                    SwitchoverStage::Reversing
                } else {
                    SwitchoverStage::Done
                }
            }
            SwitchoverStage::Reversing
                if has_passed || view.as_ref().is_none_or(|view| view.state().needs_operator()) =>
            {
                SwitchoverStage::Done
            }
            SwitchoverStage::Reversing
                if switchover.blocked_at.is_some_and(|since| overview.now > since + LONGEST_PAUSE) =>
            {
                SwitchoverStage::Done
            }
            SwitchoverStage::Undoing if guard == Some(false) || view.is_none() => SwitchoverStage::Undone,
            _ => return None,
        };
    Some(Next { step, why: switchover.why.clone(), obstacles })
}

fn marker_for(plan: &mut Plan, stream: Option<StreamPlan>) -> u64 {
    stream.map_or(0, |stream| ask_marker(plan, &stream.capture))
}

fn store(edit: &mut Edit, switchover: &Switchover) {
    for stored in &mut edit.plan.switchovers {
        if stored.guard == switchover.guard {
            *stored = switchover.clone();
        }
    }
}

pub(crate) async fn enter(
    connectors: &Connectors,
    edit: &mut Edit,
    mut switchover: Switchover,
    Next { step, why, obstacles }: Next,
    overview: &Overview,
) -> Result<(), Error> {
    let now = overview.now;
    let left = std::mem::replace(&mut switchover.step, step);
    let forward = edit.plan.stream(&switchover.stream).cloned();
    switchover.why = why;
    switchover.obstacles = obstacles;
    if matches!(left, SwitchoverStage::Comparing | SwitchoverStage::Copying) {
        edit.give_up_comparison(switchover.comparison).await?;
    }
    if step == SwitchoverStage::Opening && !switchover.obstacles.is_empty() {
        let detail = switchover.obstacles.iter().map(Finding::line).collect::<Vec<_>>().join(" ");
        edit.record(&AuditEvent::new(AuditKind::Command, "control", "forced switchover", &switchover.name(), detail))
            .await?;
    }
    store(edit, &switchover);
    match step {
        SwitchoverStage::Comparing | SwitchoverStage::Copying => {
            let unlogged = forward.as_ref().and_then(|stream| gate::unlogged_copy(&View::new(overview, stream)));
            let asked = unlogged.filter(|_| step == SwitchoverStage::Copying).unwrap_or_else(|| gate::readiness(0));
            switchover.comparison = edit.add_comparison(&switchover.stream, &asked).await?;
        }
        SwitchoverStage::Blocking => switchover.blocked_at = Some(now),
        SwitchoverStage::Arming | SwitchoverStage::Draining | SwitchoverStage::Opening => {
            let capture = forward.as_ref().and_then(|stream| overview.capture.get(&stream.capture));
            if let Some(at) =
                capture.and_then(|capture| capture.report.blocked_at).filter(|_| step == SwitchoverStage::Draining)
            {
                // Capture's clock may differ.
                switchover.blocked_at = switchover.blocked_at.max(Some(at.min(now)));
            }
            let task = match step {
                SwitchoverStage::Arming => SwitchoverTask::LockViews,
                SwitchoverStage::Draining => SwitchoverTask::RefreshViews,
                _ => SwitchoverTask::AllowWrites,
            };
            if let Some(stream) = &forward
                && let Some(sql) = connectors.sink(&stream.settings.url)?.switchover_sql(task, &switchover.stream)
            {
                edit.add_passthrough(std::slice::from_ref(&switchover.stream), &sql).await?;
            }
            switchover.marker = marker_for(&mut edit.plan, forward);
        }
        SwitchoverStage::Preparing => match reverse::define(edit, &switchover) {
            Ok(()) => {
                let back = opposite(&switchover, &edit.plan).cloned();
                switchover.marker = marker_for(&mut edit.plan, back);
            }
            Err(why) => (switchover.step, switchover.why) = (SwitchoverStage::Undoing, Some(why)),
        },
        SwitchoverStage::Undoing => {
            switchover.blocked_at.take_if(|_| left == SwitchoverStage::Blocking && forward.is_some());
            reverse::withdraw(edit, &switchover);
        }
        SwitchoverStage::Retiring => {
            switchover.ended_at = Some(now);
            derive_plan(&edit.definitions, &mut edit.plan);
        }
        SwitchoverStage::Waking | SwitchoverStage::Reversing => {
            let back = opposite(&switchover, &edit.plan).cloned();
            for stream in
                edit.plan.streams.iter_mut().filter(|stream| back.as_ref().is_some_and(|back| back.id == stream.id))
            {
                stream.orders.is_dormant = false;
                if step == SwitchoverStage::Reversing {
                    stream.orders.paused = false;
                    stream.revision = edit.plan.revision;
                }
            }
            switchover.marker = marker_for(&mut edit.plan, back);
        }
        SwitchoverStage::Done | SwitchoverStage::Undone => switchover.ended_at = Some(now),
        _ => {}
    }
    if let Some(capture) = edit
        .plan
        .stream(&switchover.stream)
        .map(|stream| stream.capture.clone())
        .filter(|_| switchover.step == SwitchoverStage::Undoing)
    {
        // Capture lifts guards as it starts, even if it has stopped.
        capture_of(&mut edit.plan, &capture).revision += 1;
    }
    store(edit, &switchover);
    Ok(())
}

pub(crate) fn goal_state(switchover: &Switchover, overview: &Overview) -> GoalState {
    let name = switchover.name();
    let [forward, back] = views(switchover, overview);
    let is_late = overview.now > switchover.deadline + GRACE;
    let undone = |source: &str| {
        format!("{name} has not been switched over: {}\n{source}", switchover.why.as_deref().unwrap_or_default())
    };
    let waiting = awaited(switchover, overview).map(|view| format!("; {}", described(&view))).unwrap_or_default();
    match switchover.step {
        SwitchoverStage::Done | SwitchoverStage::Revived => {
            let forced = (!switchover.obstacles.is_empty())
                .then(|| format!("{name} has been switched over despite:{}", gate::listed(&switchover.obstacles)));
            let back = back.filter(|back| back.state().needs_operator()).map(|back| described(&back));
            GoalState::Reached(forced.into_iter().chain(back).reduce(|one, other| format!("{one}\n{other}")))
        }
        SwitchoverStage::Retiring
            if switchover.ended_at.is_some_and(|since| overview.now > since + RETIRING_TIMEOUT) =>
        {
            GoalState::Reached(Some(format!("{name} is still ending; `millrace status` shows what for")))
        }
        SwitchoverStage::Undone if forward.is_none() && switchover.blocked_at.is_some() => {
            GoalState::Stopped(undone(&format!(
                "If the source still refuses writes, run DROP FUNCTION millrace.{} CASCADE there.",
                switchover.guard
            )))
        }
        SwitchoverStage::Undone => GoalState::Stopped(undone("The source takes writes.")),
        SwitchoverStage::Undoing if is_late => GoalState::Stopped(undone(&format!(
            "The source takes writes again as soon as capture reaches it, or once you run DROP FUNCTION millrace.{} CASCADE there.",
            switchover.guard
        ))),
        _ if is_late && !switchover.can_be_undone() => GoalState::Stopped(format!(
            "{name} timed out when the destination already had everything. The source stays blocked, and the switchover \
             completes by itself; run it again to wait for that{waiting}"
        )),
        step => GoalState::Pending(format!(
            "{name}: {}{waiting}",
            serde_json::json!(step).as_str().unwrap_or_default().replace('_', " ")
        )),
    }
}
