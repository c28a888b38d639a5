//! When a switchover goes on to its next step, and what entering each one orders.

use millrace_model::{
    Fault, Finding,
    api::State,
    audit::{AuditEvent, AuditKind},
    switchover::{Step, Switchover},
};
use millrace_postgres::switchover::{LOCK_VIEWS, REFRESH_VIEWS, allow_writes_sql};
use millrace_store::{Edit, Overview, Plan, StreamPlan};

use super::{gate, reverse};
use crate::{
    Error,
    commands::{ask_marker, capture_of},
    define::derive_plan,
    goal::{Standing, described},
    status::View,
};

/// How long after its deadline a job still waits for what is already decided, in microseconds.
const GRACE: i64 = 5_000_000;

/// The application waits for the command to return. So once the destination takes writes, the rest is waited for only
/// until the source has been blocked for this long, in microseconds.
const LONGEST_PAUSE: i64 = 700_000;
/// The same from when the stream is told to end, which the way back has to wait for.
const RETIRING_PATIENCE: i64 = 500_000;

pub(crate) struct Next {
    step: Step,
    /// Why it is undone.
    why: Option<String>,
    obstacles: Vec<Finding>,
}

fn opposite<'p>(own: &Switchover, plan: &'p Plan) -> Option<&'p StreamPlan> {
    let (subscription, destination) = own.reverse.as_ref()?;
    plan.streams.iter().find(|it| !it.ending && (&it.subscription, &it.destination) == (subscription, destination))
}

fn views<'a>(own: &Switchover, overview: &'a Overview) -> [Option<View<'a>>; 2] {
    [overview.plan.stream(&own.stream), opposite(own, &overview.plan)]
        .map(|stream| stream.map(|stream| View::new(overview, stream)))
}

/// The stream that the present step waits for.
fn awaited<'a>(own: &Switchover, overview: &'a Overview) -> Option<View<'a>> {
    let [forward, back] = views(own, overview);
    if matches!(own.step, Step::Preparing | Step::Waking | Step::Reversing) { back } else { forward }
}

/// `compared` is the outcome of the comparison that the present step has asked for, once there is one.
pub(crate) fn next(own: &Switchover, overview: &Overview, compared: Option<Result<(), Fault>>) -> Option<Next> {
    let (view, has_reverse) = (awaited(own, overview), own.reverse.is_some());
    let guard = view.as_ref().and_then(|view| view.capture.report.guards.get(&own.guard).copied());
    let has_passed = view.as_ref().is_some_and(|view| view.is_caught_up(own.marker));
    let is_set_up = view.as_ref().is_some_and(|View { capture, .. }| {
        capture.report.marker >= own.marker && capture.report.unpublished_tables == 0
    });
    // The way back is paused until the switchover that has made it is through.
    let is_way_back = matches!(own.step, Step::Preparing | Step::Waking)
        || overview.plan.switchovers.iter().any(|earlier| {
            earlier.step == Step::Retiring && earlier.reverse.as_ref().is_some_and(|(a, b)| own.is_of(a, b))
        });
    // Until the comparison has ended, the stream's verdict may be out of date.
    let is_judged = own.can_be_undone() && (own.step > Step::Comparing || compared.is_some());
    let failure = compared.as_ref().and_then(|outcome| outcome.as_ref().err());
    let mut obstacles = own.obstacles.clone();
    for found in view.iter().filter(|_| is_judged).flat_map(|view| gate::obstacles(view, failure)) {
        if !obstacles.contains(&found) {
            obstacles.push(found);
        }
    }
    if own.can_be_undone() {
        let why = match &view {
            None => Some("its stream has been removed".to_owned()),
            Some(view) if view.state().needs_a_person() || view.findings(true).next().is_some() => {
                Some(described(view))
            }
            Some(view) if view.state() == State::Paused && !is_way_back => Some(described(view)),
            Some(_) if !obstacles.is_empty() && !own.is_forced => Some(format!(
                "its destination is not ready. Mend what follows, or add --force.{}",
                gate::listed(&obstacles)
            )),
            Some(_) if overview.now <= own.deadline => None,
            Some(view) if own.step == Step::Comparing => Some(format!(
                "it timed out while comparing the two schemas, which a long lock at either end holds up; {}",
                described(view)
            )),
            Some(view) => Some(format!("it timed out while {}", described(view))),
        };
        if why.is_some() {
            return Some(Next {
                step: if own.step <= Step::Comparing { Step::Undone } else { Step::Undoing },
                why,
                obstacles,
            });
        }
    }
    let step = match own.step {
        Step::CatchingUp if has_passed => Step::Comparing,
        Step::Comparing if compared.is_some() && has_reverse => Step::Preparing,
        Step::Comparing if compared.is_some() => Step::Arming,
        Step::Preparing if is_set_up => Step::Arming,
        Step::Arming if has_passed => Step::Blocking,
        Step::Blocking if guard == Some(true) => Step::Draining,
        Step::Draining if has_passed && view.as_ref().and_then(gate::unlogged_copy).is_some() => Step::Copying,
        Step::Draining | Step::Copying if has_passed && (own.step == Step::Draining || compared.is_some()) => {
            if has_reverse {
                Step::Waking
            } else {
                Step::Opening
            }
        }
        Step::Waking if is_set_up => Step::Opening,
        Step::Opening if has_passed || view.is_none() => Step::Retiring,
        // What the opposite stream writes must not come back.
        Step::Retiring if view.as_ref().is_none_or(|view| view.stream.target_cleared) => {
            if has_reverse {
                Step::Reversing
            } else {
                Step::Done
            }
        }
        Step::Reversing if has_passed || view.as_ref().is_none_or(|view| view.state().needs_a_person()) => Step::Done,
        Step::Reversing if own.blocked_at.is_some_and(|since| overview.now > since + LONGEST_PAUSE) => Step::Done,
        Step::Undoing if guard == Some(false) || view.is_none() => Step::Undone,
        _ => return None,
    };
    Some(Next { step, why: own.why.clone(), obstacles })
}

fn marker_for(plan: &mut Plan, stream: Option<StreamPlan>) -> u64 {
    stream.map_or(0, |stream| ask_marker(plan, &stream.capture))
}

fn store(edit: &mut Edit, own: &Switchover) {
    edit.plan
        .switchovers
        .iter_mut()
        .filter(|stored| stored.guard == own.guard)
        .for_each(|stored| *stored = own.clone());
}

pub(crate) async fn enter(
    edit: &mut Edit,
    mut own: Switchover,
    Next { step, why, obstacles }: Next,
    overview: &Overview,
) -> Result<(), Error> {
    let now = overview.now;
    let (left, forward) = (std::mem::replace(&mut own.step, step), edit.plan.stream(&own.stream).cloned());
    (own.why, own.obstacles) = (why, obstacles);
    if matches!(left, Step::Comparing | Step::Copying) {
        edit.give_up_comparison(own.comparison).await?;
    }
    if step == Step::Opening && !own.obstacles.is_empty() {
        let detail = own.obstacles.iter().map(Finding::line).collect::<Vec<_>>().join(" ");
        edit.record(&AuditEvent::new(AuditKind::Command, "control", "forced switchover", &own.name(), detail)).await?;
    }
    store(edit, &own);
    match step {
        Step::Comparing | Step::Copying => {
            let unlogged = forward.as_ref().and_then(|stream| gate::unlogged_copy(&View::new(overview, stream)));
            let asked = unlogged.filter(|_| step == Step::Copying).unwrap_or_else(|| gate::readiness(0));
            own.comparison = edit.add_comparison(&own.stream, &asked).await?;
        }
        Step::Blocking => own.blocked_at = Some(now),
        Step::Arming | Step::Draining | Step::Opening => {
            let capture = forward.as_ref().and_then(|stream| overview.capture.get(&stream.capture));
            if let Some(at) = capture.and_then(|capture| capture.report.blocked_at).filter(|_| step == Step::Draining) {
                // Capture's clock may differ.
                own.blocked_at = own.blocked_at.max(Some(at.min(now)));
            }
            let sql = match step {
                Step::Arming => LOCK_VIEWS.to_owned(),
                Step::Draining => REFRESH_VIEWS.to_owned(),
                _ => allow_writes_sql(&own.stream),
            };
            if forward.is_some() {
                edit.add_passthrough(std::slice::from_ref(&own.stream), &sql).await?;
            }
            own.marker = marker_for(&mut edit.plan, forward);
        }
        Step::Preparing => match reverse::define(edit, &own) {
            Ok(()) => {
                let back = opposite(&own, &edit.plan).cloned();
                own.marker = marker_for(&mut edit.plan, back);
            }
            Err(why) => (own.step, own.why) = (Step::Undoing, Some(why)),
        },
        Step::Undoing => {
            own.blocked_at.take_if(|_| left == Step::Blocking && forward.is_some());
            reverse::withdraw(edit, &own);
        }
        Step::Retiring => {
            own.ended_at = Some(now);
            derive_plan(&edit.definitions, &mut edit.plan);
        }
        Step::Waking | Step::Reversing => {
            let back = opposite(&own, &edit.plan).cloned();
            for stream in
                edit.plan.streams.iter_mut().filter(|stream| back.as_ref().is_some_and(|back| back.id == stream.id))
            {
                stream.orders.is_dormant = false;
                if step == Step::Reversing {
                    (stream.orders.paused, stream.revision) = (false, edit.plan.revision);
                }
            }
            own.marker = marker_for(&mut edit.plan, back);
        }
        Step::Done | Step::Undone => own.ended_at = Some(now),
        _ => {}
    }
    if let Some(capture) =
        edit.plan.stream(&own.stream).map(|stream| stream.capture.clone()).filter(|_| own.step == Step::Undoing)
    {
        // It lifts guards as it starts, even if it has stopped.
        capture_of(&mut edit.plan, &capture).revision += 1;
    }
    store(edit, &own);
    Ok(())
}

pub(crate) fn standing(own: &Switchover, overview: &Overview) -> Standing {
    let (name, [forward, back], is_late) = (own.name(), views(own, overview), overview.now > own.deadline + GRACE);
    let undone = |source: &str| {
        format!("{name} has not been switched over: {}\n{source}", own.why.as_deref().unwrap_or_default())
    };
    let waiting = awaited(own, overview).map(|view| format!("; {}", described(&view))).unwrap_or_default();
    match own.step {
        Step::Done | Step::Revived => {
            let forced = (!own.obstacles.is_empty())
                .then(|| format!("{name} has been switched over despite:{}", gate::listed(&own.obstacles)));
            let back = back.filter(|back| back.state().needs_a_person()).map(|back| described(&back));
            Standing::Reached(forced.into_iter().chain(back).reduce(|one, other| format!("{one}\n{other}")))
        }
        Step::Retiring if own.ended_at.is_some_and(|since| overview.now > since + RETIRING_PATIENCE) => {
            Standing::Reached(Some(format!("{name} is still ending; `millrace status` shows what for")))
        }
        Step::Undone if forward.is_none() && own.blocked_at.is_some() => Standing::Stopped(undone(&format!(
            "If the source still refuses writes, run DROP FUNCTION millrace.{} CASCADE there.",
            own.guard
        ))),
        Step::Undone => Standing::Stopped(undone("The source takes writes.")),
        Step::Undoing if is_late => Standing::Stopped(undone(&format!(
            "The source takes writes again as soon as capture reaches it, or once you run DROP FUNCTION millrace.{} CASCADE there.",
            own.guard
        ))),
        _ if is_late && !own.can_be_undone() => Standing::Stopped(format!(
            "{name} timed out when the destination already had everything. The source stays blocked, and the switchover \
             completes by itself; run it again to wait for that{waiting}"
        )),
        step => Standing::Pending(format!(
            "{name}: {}{waiting}",
            serde_json::json!(step).as_str().unwrap_or_default().replace('_', " ")
        )),
    }
}
