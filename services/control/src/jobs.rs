//! Whether a command's goal has been reached, judged from the store alone.

use std::time::{Duration, Instant};

use millrace_model::{
    Code, Fault, Finding, Id, Pause,
    api::{Job, JobResult, JobState, State},
    hold::Held,
};
use millrace_store::Overview;
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::catching_up,
    goal::{Goal, Standing, described},
    status::View,
    switchover,
    verdict::Verdict,
};

const FIRST_PAUSE: Pause = Pause::from_millis(10, 100);

fn caught_up(view: &View<'_>, marker: u64) -> Standing {
    if view.state().needs_a_person() {
        Standing::Stopped(described(view))
    } else if view.is_caught_up(marker) {
        let verdict = Verdict::of(view);
        let lines = |findings: Vec<&Finding>| {
            let lines: Vec<String> =
                findings.into_iter().map(|finding| finding.clone().about(view.stream.name()).line()).collect();
            (!lines.is_empty()).then(|| lines.join("\n"))
        };
        match lines(verdict.undelivered().collect()) {
            Some(why) => Standing::Stopped(why),
            None => Standing::Reached(lines(
                verdict.findings().filter(|it| !it.is_note() || it.code == Code::TableUnlogged).collect(),
            )),
        }
    } else {
        Standing::Pending(described(view))
    }
}

fn no_apply(view: &View<'_>) -> Standing {
    Standing::Reached(Some(format!("{}: noted; it takes effect once an instance of apply runs", view.stream.name())))
}

fn obeyed(view: &View<'_>) -> Standing {
    if view.is_reported() {
        Standing::Reached(None)
    } else if let Some(fault) = view.apply_fault() {
        Standing::Reached(Some(format!("{}: noted, but {fault}", view.stream.name())))
    } else if !view.apply.alive {
        no_apply(view)
    } else {
        Standing::Pending(described(view))
    }
}

fn loading(view: &View<'_>, order: u64) -> Standing {
    if view.stream.orders.paused {
        Standing::Reached(Some(format!("{} is paused; its load begins when it is resumed", view.stream.name())))
    } else if view.apply.report.load_order >= order {
        Standing::Reached(None)
    } else if view.apply_fault().or(view.capture_fault()).is_some_and(|fault| !fault.is_passing()) {
        Standing::Stopped(described(view))
    } else if !view.apply.alive {
        no_apply(view)
    } else {
        Standing::Pending(described(view))
    }
}

fn answered(view: &View<'_>, order: u64) -> Standing {
    match view.apply.report.answers.iter().find(|(number, _)| *number >= order) {
        Some((number, Some(why))) if *number == order => {
            Standing::Failed(format!("{}: {}", view.stream.name(), millrace_model::printable(why)))
        }
        Some(_) => Standing::Reached(None),
        None if view.stream.orders.paused => {
            Standing::Reached(Some(format!("{} is paused; it answers when it is resumed", view.stream.name())))
        }
        None if view.apply_fault().is_some_and(|fault| !fault.is_passing()) => Standing::Stopped(described(view)),
        None if !view.apply.alive => no_apply(view),
        None => Standing::Pending(described(view)),
    }
}

fn exported(view: &View<'_>, order: u64) -> Standing {
    match view.exported(order) {
        Some(_) => Standing::Reached(None),
        None if view.stream.orders.by_hand.is_none_or(|own| own.number != order) => {
            Standing::Failed("another manual load has begun meanwhile".into())
        }
        None if view.state().needs_a_person() && view.is_reported()
            || view.apply_fault().is_some_and(|fault| !fault.is_passing()) =>
        {
            Standing::Stopped(described(view))
        }
        None if view.state() == State::Paused => {
            Standing::Stopped(format!("{}; resume it, and begin again", described(view)))
        }
        None => Standing::Pending(described(view)),
    }
}

fn compared(view: &View<'_>, is_pending: bool, mends: bool) -> Standing {
    let is_halted = view.state().needs_a_person() || view.state() == State::Paused;
    match (is_pending, is_halted, mends) {
        // Mended tables have yet to catch up.
        (false, false, true) if view.state() == State::Loading => Standing::Pending(described(view)),
        (false, ..) => Standing::Reached(None),
        (true, false, _) => Standing::Pending(format!("comparing; {}", described(view))),
        (true, true, _) if view.state() == State::Lost => Standing::Stopped(described(view)),
        (true, true, true) => Standing::Stopped(format!("{}\nIts rows are mended once it goes on.", described(view))),
        (true, true, false) => Standing::Stopped(format!(
            "{}\nOnly a stream that moves can be compared; `millrace repair` also works on a stopped one.",
            described(view)
        )),
    }
}

fn passed_through(view: &View<'_>, number: u64) -> Standing {
    if view.apply.report.passthrough >= number {
        Standing::Reached(None)
    } else if view.state() == State::Paused {
        Standing::Reached(Some(format!(
            "{} is paused; the SQL runs at its place once it is resumed",
            view.stream.name()
        )))
    } else if view.state().needs_a_person() {
        Standing::Stopped(format!("{}\nThe SQL keeps its place in the stream; do not send it again.", described(view)))
    } else {
        Standing::Pending(described(view))
    }
}

fn accepted(view: &View<'_>, accepted: &[Held]) -> Standing {
    let names = accepted.iter().map(Held::name).collect::<Vec<_>>().join(", ");
    let is_still_held = view.held().iter().any(|held| accepted.iter().any(|accepted| accepted.ids == held.ids));
    let note = match is_still_held {
        _ if accepted.is_empty() => "nothing is held back".to_owned(),
        false => format!("its streams load {names}"),
        true if view.is_source_read() => return Standing::Pending(described(view)),
        true => format!("its streams load {names} once the source is read again"),
    };
    Standing::Reached(Some(millrace_model::printable(&format!("{}: {note}", view.stream.subscription))))
}

fn removing(view: &View<'_>) -> Standing {
    // Capture tries to clear the source before it reports any fault.
    if view.capture_fault().is_some() && !view.stream.source_cleared {
        let member = view.stream.members().map(|_| format!("/{}", view.source.source)).unwrap_or_default();
        let subscription = format!("{}{member}", view.stream.subscription);
        return Standing::Failed(format!(
            "{}\nMillrace keeps trying. If that source is gone for good, run `millrace remove {subscription} --force`.",
            view.removal()
        ));
    }
    Standing::Pending(view.removal())
}

fn judge(goal: &Goal, overview: &Overview) -> (JobState, Vec<String>) {
    let view = |id: &Id| overview.plan.stream(id).map(|stream| View::new(overview, stream));
    let of_current = |id: &Id, judge: &dyn Fn(&View<'_>) -> Standing| match view(id).filter(|view| !view.stream.ending)
    {
        Some(view) => judge(&view),
        None => Standing::Stopped("a stream has been removed meanwhile".into()),
    };
    let is_pending = |number: &u64| overview.plan.comparisons.iter().any(|pending| pending.number == *number);
    let standings: Vec<Standing> = match goal {
        Goal::CaughtUp(streams) if streams.is_empty() => {
            vec![Standing::Stopped("there is no stream to wait for".into())]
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
                Standing::Stopped(_) => {
                    Standing::Stopped(format!("{} cannot be switched over: {}", view.stream.name(), described(view)))
                }
                standing => standing,
            })]
        }
        Goal::Compared { numbers, mends, .. } => numbers
            .iter()
            .map(|(id, number)| of_current(id, &|view| compared(view, is_pending(number), *mends)))
            .collect(),
        Goal::SwitchedOver(guard) => {
            let own = overview.plan.switchovers.iter().find(|own| own.guard == *guard);
            vec![
                own.map_or(
                    Standing::Stopped("its subscription has been removed, or switched over anew".into()),
                    |own| switchover::standing(own, overview),
                ),
            ]
        }
        Goal::Removed(streams) => streams.iter().filter_map(view).map(|view| removing(&view)).collect(),
    };
    let said = standings.into_iter().map(|standing| match standing {
        Standing::Reached(note) => (JobState::Done, note),
        Standing::Pending(why) => (JobState::Running, Some(why)),
        Standing::Stopped(why) => (JobState::Stopped, Some(why)),
        Standing::Failed(why) => (JobState::Failed, Some(why)),
    });
    let said: Vec<_> = said.collect();
    let gravest = [JobState::Failed, JobState::Stopped, JobState::Running]
        .into_iter()
        .find(|state| said.iter().any(|(own, _)| own == state));
    let state = gravest.unwrap_or(JobState::Done);
    let mut details: Vec<String> =
        said.into_iter().filter(|(own, _)| *own == state).filter_map(|(_, detail)| detail).collect();
    details.dedup();
    (state, details)
}

impl Control {
    /// Adds what the job has to show.
    async fn conclude(&self, goal: &Goal, overview: &Overview, job: &mut Job) -> Result<(), Error> {
        match (goal, job.state) {
            (Goal::Exported(id, order), JobState::Done) => {
                job.result.snapshot =
                    overview.plan.stream(id).and_then(|stream| View::new(overview, stream).exported(*order).cloned());
            }
            (Goal::SwitchedOver(guard), _) => {
                let own = overview.plan.switchovers.iter().find(|own| own.guard == *guard);
                job.result.obstacles = own.map(|own| own.obstacles.clone()).unwrap_or_default();
                job.result.blocked_seconds = own.and_then(|own| own.blocked_seconds());
                job.result.reverse = own
                    .and_then(|own| own.reverse.as_ref())
                    .filter(|_| job.state == JobState::Done)
                    .map(|(a, b)| format!("{a}/{b}"));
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
                self.store.end_comparison(*number, &Err(Fault::passing("it was given up")), None).await?
            }
            (Goal::Compared { .. }, JobState::Done) => match self.outcome(goal, overview).await? {
                Ok(compared) => job.result.compared = Some(compared),
                Err(why) => (job.state, job.detail) = (JobState::Failed, Some(why)),
            },
            (Goal::Compared { numbers, mends: false, .. }, _) => {
                for (_, number) in numbers {
                    self.store.end_comparison(*number, &Err(Fault::passing("it was given up")), None).await?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Waits up to `patience` for the job to end.
    pub async fn job(&self, id: Uuid, patience: Duration) -> Result<Job, Error> {
        let (asked, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            // Notes are written before their streams go, so the job is read second.
            let overview = self.store.overview().await?;
            let stored =
                self.store.job::<Goal>(id).await?.ok_or_else(|| Error::NotFound(format!("there is no job {id}")))?;
            if let Some(outcome) = stored.outcome {
                return Ok(outcome);
            }
            let (state, mut details) = judge(&stored.goal, &overview);
            if let (Goal::CaughtUpAndAgain(streams, again), JobState::Done) = (&stored.goal, state) {
                let (mut edit, ids): (_, Vec<Id>) =
                    (self.edit().await?, streams.iter().map(|(id, _)| id.clone()).collect());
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
            if state != JobState::Running || asked.elapsed() >= patience {
                return Ok(job);
            }
            tokio::time::sleep(pause.take().min(patience.saturating_sub(asked.elapsed()))).await;
        }
    }
}
