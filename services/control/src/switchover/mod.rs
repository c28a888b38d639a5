//! `switchover`. Its steps are in the store, so any control can take it on from where it stands.

mod gate;
mod reverse;
mod steps;

use std::time::Duration;

use millrace_model::{
    Code, Id,
    api::{Problem, SwitchOver},
    switchover::{Step, Switchover},
};
use millrace_postgres::source::GUARD;
use millrace_store::Edit;
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::{ask_marker, finish},
    goal::Goal,
    status::View,
};

pub(crate) use gate::{listed, obstacles};
pub(crate) use steps::standing;

const USUAL_TIMEOUT: f64 = 60.0;
const LONGEST_TIMEOUT: f64 = 86_400.0;
const LOOK_EVERY: Duration = Duration::from_millis(20);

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
    } else if stream.shaping.has_mode(|mode| !mode.is_copy()) {
        Err(Error::NotNow(format!(
            "{name} fills histories or calls procedures, so its destination cannot take the source's place"
        )))
    } else if edit
        .plan
        .switchovers
        .iter()
        .any(|own| own.subscription == stream.subscription && own.step > Step::Revived)
    {
        Err(Error::NotNow(format!("another stream of {} has been switched over, or is being", stream.subscription)))
    } else {
        Ok(())
    }
}

impl Control {
    pub async fn switch_over(
        &self,
        SwitchOver { stream: name, reverse, dry_run, force, timeout }: SwitchOver,
    ) -> Result<Uuid, Error> {
        if dry_run {
            return self.assess_switchover(&name, reverse).await;
        }
        let timeout = timeout.unwrap_or(USUAL_TIMEOUT).clamp(0.0, LONGEST_TIMEOUT);
        let deadline = self.store.overview().await?.now + (timeout * 1e6) as i64;
        let job = match self.take_up_switchover(&name, deadline).await? {
            Some(job) => job,
            None => self.begin_switchover(&name, reverse, force, deadline).await?,
        };
        tokio::spawn(Control::new(self.store.clone(), &self.act.actor).drive_switchovers());
        Ok(job)
    }

    /// Compares as a switchover would, and changes nothing.
    async fn assess_switchover(&self, name: &str, wants_reverse: bool) -> Result<Uuid, Error> {
        let no_way_back = match if wants_reverse { self.plan_reverse(name).await.err() } else { None } {
            Some(Error::NotNow(why)) => Some(Code::SourceUnusable.finding(why)),
            Some(error) => return Err(error),
            None => None,
        };
        let (mut is_first, mut marker) = (true, 0);
        let ask = |edit: &mut Edit, view: &View<'_>| {
            marker = ask_marker(&mut edit.plan, &view.source.id);
            check_can_switch(edit, view, name, std::mem::take(&mut is_first))
        };
        let (mut edit, ids) = self.command(name, ask).await?;
        let number = edit.add_comparison(&ids[0], &gate::readiness(marker)).await?;
        finish(edit, Goal::Assessed(ids[0].clone(), number, no_way_back), &ids).await
    }

    /// A second run follows the first, and gives it more time.
    async fn take_up_switchover(&self, name: &str, deadline: i64) -> Result<Option<Uuid>, Error> {
        let mut edit = self.edit().await?;
        let has_stream = edit.plan.streams.iter().any(|stream| !stream.ending && stream.subscription == name);
        let is_it = |own: &&mut Switchover| {
            (own.name() == name || own.subscription == name && (own.is_under_way() || !has_stream))
                && own.step >= Step::CatchingUp
        };
        let Some(own) = edit.plan.switchovers.iter_mut().find(is_it) else { return Ok(None) };
        own.deadline = deadline;
        let goal = Goal::SwitchedOver(own.guard.clone());
        finish(edit, goal, &[]).await.map(Some)
    }

    async fn begin_switchover(
        &self,
        name: &str,
        wants_reverse: bool,
        is_forced: bool,
        deadline: i64,
    ) -> Result<Uuid, Error> {
        let reverse = if wants_reverse { Some(self.plan_reverse(name).await?) } else { None };
        let (guard, mut is_first) = (format!("{GUARD}{}", Id::random()), true);
        let begin = |edit: &mut Edit, view: &View<'_>| {
            let stream = view.stream;
            check_can_switch(edit, view, name, std::mem::take(&mut is_first))?;
            let marker = ask_marker(&mut edit.plan, &view.source.id);
            let (subscription, destination) = (stream.subscription.clone(), stream.destination.clone());
            // One that is being undone stays until its guard is off.
            edit.plan.switchovers.retain(|own| !own.is_of(&subscription, &destination) || own.is_under_way());
            edit.plan.switchovers.push(Switchover {
                subscription,
                destination,
                stream: stream.id.clone(),
                guard: guard.clone(),
                reverse: reverse.clone(),
                step: Step::CatchingUp,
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
        let (edit, ids) = self.command(name, begin).await?;
        finish(edit, Goal::SwitchedOver(guard), &ids).await
    }

    /// Returns once none is under way. Several of these may run at once.
    pub(crate) async fn drive_switchovers(self) {
        let mut has_warned = false;
        loop {
            match self.step_switchovers().await {
                Ok(false) => return,
                Ok(true) => tokio::time::sleep(LOOK_EVERY).await,
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("any switchover waits meanwhile: {}", Problem::from(error).detail);
                    }
                    tokio::time::sleep(25 * LOOK_EVERY).await;
                }
            }
        }
    }

    /// Returns whether any is under way.
    async fn step_switchovers(&self) -> Result<bool, Error> {
        let overview = self.store.overview().await?;
        for own in &overview.plan.switchovers {
            let has_compared = matches!(own.step, Step::Comparing | Step::Copying)
                && overview.plan.comparisons.iter().all(|pending| pending.number != own.comparison);
            let compared =
                if has_compared { Some(self.store.comparison_outcome(own.comparison).await?.map(drop)) } else { None };
            let Some(next) = steps::next(own, &overview, compared) else { continue };
            let mut edit = self.edit().await?;
            if edit.plan.switchovers == overview.plan.switchovers {
                steps::enter(&mut edit, own.clone(), next, &overview).await?;
                edit.commit().await?;
            }
        }
        Ok(overview.plan.switchovers.iter().any(Switchover::is_under_way))
    }
}
