//! Whether a command's goal has been reached, judged from the store alone.

use std::time::{Duration, Instant};

use millrace_api::{Job, JobResult, JobState, State};
use millrace_model::{Backoff, Code, FaultCode, Finding, Id, hold::Held};
use millrace_store::Overview;
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::catching_up,
    comparisons::comparison_outcome,
    goal::{Goal, GoalState, described},
    status::View,
    switchover,
    verdict::Verdict,
};

const FIRST_PAUSE: Backoff = Backoff::from_millis(10, 100);

fn caught_up(view: &View<'_>, marker: u64) -> GoalState {
    // The cause of a refusal may have been removed just now. Capture looks again for each marker.
    let is_refusal_old = view.fault().is_some_and(|fault| fault.code == FaultCode::SubscriptionRefused)
        && view.capture.report.findings_marker < marker
        && view.capture_fault().is_none();
    if is_refusal_old {
        GoalState::Pending(described(view))
    } else if view.state().needs_operator() {
        GoalState::Stopped(described(view))
    } else if view.is_caught_up(marker) {
        let verdict = Verdict::of(view);
        let lines = |findings: Vec<&Finding>| {
            let lines: Vec<String> =
                findings.into_iter().map(|finding| finding.clone().about(view.stream.name()).line()).collect();
            (!lines.is_empty()).then(|| lines.join("\n"))
        };
        match lines(verdict.undelivered().collect()) {
            Some(why) => GoalState::Stopped(why),
            None => GoalState::Reached(lines(
                verdict
                    .findings()
                    .filter(|finding| !finding.is_note() || finding.code == Code::TableUnlogged)
                    .collect(),
            )),
        }
    } else {
        GoalState::Pending(described(view))
    }
}

fn no_apply(view: &View<'_>) -> GoalState {
    GoalState::Reached(Some(format!("{}: noted; it takes effect once an instance of apply runs", view.stream.name())))
}

fn obeyed(view: &View<'_>) -> GoalState {
    if view.is_reported() {
        GoalState::Reached(None)
    } else if let Some(fault) = view.apply_fault() {
        GoalState::Reached(Some(format!("{}: noted, but {fault}", view.stream.name())))
    } else if !view.apply.alive {
        no_apply(view)
    } else {
        GoalState::Pending(described(view))
    }
}

fn loading(view: &View<'_>, order: u64) -> GoalState {
    if view.stream.orders.paused {
        GoalState::Reached(Some(format!("{} is paused; its load begins when it is resumed", view.stream.name())))
    } else if view.apply.report.load_order >= order {
        GoalState::Reached(None)
    } else if view.apply_fault().or(view.capture_fault()).is_some_and(|fault| !fault.is_transient()) {
        GoalState::Stopped(described(view))
    } else if !view.apply.alive {
        no_apply(view)
    } else {
        GoalState::Pending(described(view))
    }
}

fn answered(view: &View<'_>, order: u64) -> GoalState {
    match view.apply.report.answers.iter().find(|(number, _)| *number >= order) {
        Some((number, Some(why))) if *number == order => {
            GoalState::Failed(format!("{}: {}", view.stream.name(), millrace_model::printable(why)))
        }
        Some(_) => GoalState::Reached(None),
        None if view.stream.orders.paused => {
            GoalState::Reached(Some(format!("{} is paused; it answers when it is resumed", view.stream.name())))
        }
        None if view.apply_fault().is_some_and(|fault| !fault.is_transient()) => GoalState::Stopped(described(view)),
        None if !view.apply.alive => no_apply(view),
        None => GoalState::Pending(described(view)),
    }
}

fn exported(view: &View<'_>, order: u64) -> GoalState {
    match view.exported(order) {
        Some(_) => GoalState::Reached(None),
        None if view.stream.orders.manual.is_none_or(|manual_load| manual_load.number != order) => {
            GoalState::Failed("another manual load has begun meanwhile".into())
        }
        None if view.state().needs_operator() && view.is_reported()
            || view.apply_fault().is_some_and(|fault| !fault.is_transient()) =>
        {
            GoalState::Stopped(described(view))
        }
        None if view.state() == State::Paused => {
            GoalState::Stopped(format!("{}; resume it, and begin again", described(view)))
        }
        None => GoalState::Pending(described(view)),
    }
}

fn compared(view: &View<'_>, is_pending: bool, repairs: bool) -> GoalState {
    let is_halted = view.state().needs_operator() || view.state() == State::Paused;
    match (is_pending, is_halted, repairs) {
        // Repaired tables have yet to catch up.
        (false, false, true) if view.state() == State::Loading => GoalState::Pending(described(view)),
        (false, ..) => GoalState::Reached(None),
        (true, false, _) => GoalState::Pending(format!("comparing; {}", described(view))),
        (true, true, _) if view.state() == State::Lost => GoalState::Stopped(described(view)),
        (true, true, true) => {
            GoalState::Stopped(format!("{}\nIts rows are repaired once it goes on.", described(view)))
        }
        (true, true, false) => GoalState::Stopped(format!(
            "{}\nOnly a stream that moves can be compared; `millrace repair` also works on a stopped one.",
            described(view)
        )),
    }
}

fn passed_through(view: &View<'_>, number: u64) -> GoalState {
    if view.apply.report.passthrough >= number {
        GoalState::Reached(None)
    } else if view.state() == State::Paused {
        GoalState::Reached(Some(format!(
            "{} is paused; the SQL runs at its place once it is resumed",
            view.stream.name()
        )))
    } else if view.state().needs_operator() {
        GoalState::Stopped(format!("{}\nThe SQL keeps its place in the stream; do not send it again.", described(view)))
    } else {
        GoalState::Pending(described(view))
    }
}

fn accepted(view: &View<'_>, accepted: &[Held]) -> GoalState {
    let names = accepted.iter().map(Held::name).collect::<Vec<_>>().join(", ");
    let is_still_held = view.held().iter().any(|held| accepted.iter().any(|accepted| accepted.ids == held.ids));
    let note = match is_still_held {
        _ if accepted.is_empty() => "nothing is held back".to_owned(),
        false => format!("its streams load {names}"),
        true if view.is_source_read() => return GoalState::Pending(described(view)),
        true => format!("its streams load {names} once the source is read again"),
    };
    GoalState::Reached(Some(millrace_model::printable(&format!("{}: {note}", view.stream.subscription))))
}

fn removing(view: &View<'_>) -> GoalState {
    // Capture tries to clear the source before it reports any fault.
    if view.capture_fault().is_some() && !view.stream.source_cleared {
        let member = view.stream.members().map(|_| format!("/{}", view.source.source)).unwrap_or_default();
        let subscription = format!("{}{member}", view.stream.subscription);
        return GoalState::Failed(format!(
            "{}\nMillrace keeps trying. If that source is gone for good, run `millrace remove {subscription} --force`.",
            view.removal()
        ));
    }
    GoalState::Pending(view.removal())
}

fn judge(goal: &Goal, overview: &Overview) -> (JobState, Vec<String>) {
    let view = |id: &Id| overview.plan.stream(id).map(|stream| View::new(overview, stream));
    let of_current = |id: &Id, judge: &dyn Fn(&View<'_>) -> GoalState| match view(id).filter(|view| !view.stream.ending)
    {
        Some(view) => judge(&view),
        None => GoalState::Stopped("a stream has been removed meanwhile".into()),
    };
    let is_pending = |number: &u64| overview.plan.comparisons.iter().any(|pending| pending.number == *number);
    let goal_states: Vec<GoalState> = match goal {
        Goal::CaughtUp(streams) if streams.is_empty() => {
            vec![GoalState::Stopped("there is no stream to wait for".into())]
        }
        Goal::CaughtUp(streams) | Goal::CaughtUpAndAgain(streams, _) => {
            streams.iter().map(|(id, marker)| of_current(id, &|view| caught_up(view, *marker))).collect()
        }
        Goal::Obeyed(streams) => streams.iter().map(|id| of_current(id, &obeyed)).collect(),
        Goal::Loading(streams) => {
            streams.iter().map(|(id, order)| of_current(id, &|view| loading(view, *order))).collect()
        }
        Goal::PassedThrough(streams, number) => {
            streams.iter().map(|id| of_current(id, &|view| passed_through(view, *number))).collect()
        }
        Goal::Answered(streams) => {
            streams.iter().map(|(id, order)| of_current(id, &|view| answered(view, *order))).collect()
        }
        Goal::Exported(id, order) => vec![of_current(id, &|view| exported(view, *order))],
        Goal::Accepted(id, held) => vec![of_current(id, &|view| accepted(view, held))],
        Goal::Assessed(id, number, _) => {
            vec![of_current(id, &|view| match compared(view, is_pending(number), false) {
                GoalState::Stopped(_) => {
                    GoalState::Stopped(format!("{} cannot be switched over: {}", view.stream.name(), described(view)))
                }
                goal_state => goal_state,
            })]
        }
        Goal::Compared { numbers, repairs, .. } => numbers
            .iter()
            .map(|(id, number)| of_current(id, &|view| compared(view, is_pending(number), *repairs)))
            .collect(),
        Goal::SwitchedOver(guard) => {
            let switchover = overview.plan.switchovers.iter().find(|switchover| switchover.guard == *guard);
            vec![switchover.map_or(
                GoalState::Stopped("its subscription has been removed, or switched over anew".into()),
                |switchover| switchover::goal_state(switchover, overview),
            )]
        }
        Goal::Removed(streams) => streams.iter().filter_map(view).map(|view| removing(&view)).collect(),
    };
    let outcomes = goal_states.into_iter().map(|goal_state| match goal_state {
        GoalState::Reached(note) => (JobState::Done, note),
        GoalState::Pending(why) => (JobState::Running, Some(why)),
        GoalState::Stopped(why) => (JobState::Stopped, Some(why)),
        GoalState::Failed(why) => (JobState::Failed, Some(why)),
    });
    let outcomes: Vec<_> = outcomes.collect();
    let most_severe = [JobState::Failed, JobState::Stopped, JobState::Running]
        .into_iter()
        .find(|state| outcomes.iter().any(|(stream_state, _)| stream_state == state));
    let state = most_severe.unwrap_or(JobState::Done);
    let mut details: Vec<String> = outcomes
        .into_iter()
        .filter(|(stream_state, _)| *stream_state == state)
        .filter_map(|(_, detail)| detail)
        .collect();
    details.dedup();
    (state, details)
}

impl Control {
    /// Adds the result to a job that has ended.
    async fn conclude(&self, goal: &Goal, overview: &Overview, job: &mut Job) -> Result<(), Error> {
        match (goal, job.state) {
            (Goal::Exported(id, order), JobState::Done) => {
                job.result.snapshot =
                    overview.plan.stream(id).and_then(|stream| View::new(overview, stream).exported(*order).cloned());
            }
            (Goal::SwitchedOver(guard), _) => {
                let switchover = overview.plan.switchovers.iter().find(|switchover| switchover.guard == *guard);
                job.result.obstacles = switchover.map(|switchover| switchover.obstacles.clone()).unwrap_or_default();
                job.result.blocked_seconds = switchover.and_then(|switchover| switchover.blocked_seconds());
                job.result.reverse = switchover
                    .and_then(|switchover| switchover.reverse.as_ref())
                    .filter(|_| job.state == JobState::Done)
                    .map(|(subscription, destination)| format!("{subscription}/{destination}"));
            }
            (Goal::Assessed(id, number, other), JobState::Done) => {
                let Some(stream) = overview.plan.stream(id) else { return Ok(()) };
                let failure = self.store.comparison_outcome(*number).await?.err();
                let mut obstacles = switchover::obstacles(&View::new(overview, stream), failure.as_ref());
                obstacles.extend(other.clone());
                if !obstacles.is_empty() {
                    let why = format!(
                        "{} is not ready to be switched over:{}",
                        stream.name(),
                        switchover::listed(&obstacles)
                    );
                    (job.state, job.detail, job.result.obstacles) = (JobState::Stopped, Some(why), obstacles);
                }
            }
            (Goal::Assessed(_, number, _), _) => {
                self.store.end_comparison(*number, &Err(FaultCode::Cancelled.fault("it was given up")), None).await?
            }
            (Goal::Compared { .. }, JobState::Done) => match comparison_outcome(self, goal, overview).await? {
                Ok(compared) => job.result.compared = Some(compared),
                Err(why) => (job.state, job.detail) = (JobState::Failed, Some(why)),
            },
            (Goal::Compared { numbers, repairs: false, .. }, _) => {
                for (_, number) in numbers {
                    self.store
                        .end_comparison(*number, &Err(FaultCode::Cancelled.fault("it was given up")), None)
                        .await?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Waits up to `timeout` for the job to end.
    pub async fn job(&self, id: Uuid, timeout: Duration) -> Result<Job, Error> {
        let asked = Instant::now();
        let mut pause = FIRST_PAUSE;
        loop {
            // A job's notes are written before its streams are removed, so the job is read second.
            let overview = self.store.overview().await?;
            let stored =
                self.store.job::<Goal>(id).await?.ok_or_else(|| Error::NotFound(format!("there is no job {id}")))?;
            if let Some(outcome) = stored.outcome {
                return Ok(outcome);
            }
            let (state, mut details) = judge(&stored.goal, &overview);
            if let (Goal::CaughtUpAndAgain(streams, again), JobState::Done) = (&stored.goal, state) {
                let mut edit = self.edit().await?;
                let ids: Vec<Id> = streams.iter().map(|(id, _)| id.clone()).collect();
                let goal = catching_up(&mut edit.plan, &ids, again - 1);
                edit.set_goal(id, &goal).await?;
                edit.commit().await?;
                pause = FIRST_PAUSE;
                continue;
            }
            details.extend(stored.notes);
            if matches!(stored.goal, Goal::Removed(_)) && state == JobState::Done && overview.plan.streams.is_empty() {
                details.push(format!("The store stays. If it is to stay empty, {}", self.store.how_to_drop()));
            }
            let mut job = Job {
                id,
                state,
                detail: (!details.is_empty()).then(|| details.join("\n")),
                result: JobResult::default(),
            };
            if state != JobState::Running {
                self.conclude(&stored.goal, &overview, &mut job).await?;
                self.store.end_job(&job).await?;
            }
            if state != JobState::Running || asked.elapsed() >= timeout {
                return Ok(job);
            }
            tokio::time::sleep(pause.take().min(timeout.saturating_sub(asked.elapsed()))).await;
        }
    }
}
