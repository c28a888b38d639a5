//! Operators' commands. Each changes standing orders in the store and returns a job to follow.

use millrace_model::{
    After, Id,
    api::{Conflicts, ConflictsQuery, Numbered, PassThrough, Passthroughs, Pause, Remove, Resume, State, Streams},
    definitions::Kind,
    report::{LoadAction, Orders, Phase},
};
use millrace_store::{CapturePlan, Edit, Plan};
use uuid::Uuid;

use crate::{
    Control, Error,
    define::{derive_plan, retry_faulted_captures},
    goal::Goal,
    history::at_most,
    peers::{further_rounds, refuse_for_group},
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
        _ if plan
            .switchovers
            .iter()
            .any(|own| own.has_retired() && (own.subscription == name || own.name() == name)) =>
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
    let refusal = || Error::Malformed("each stream has its own numbers: name one, as SUBSCRIPTION/DESTINATION".into());
    name.contains('/').then_some(()).ok_or_else(refusal)
}

pub(crate) fn capture_of<'p>(plan: &'p mut Plan, id: &Id) -> &'p mut CapturePlan {
    plan.captures.iter_mut().find(|capture| capture.id == *id).expect("the store keeps a stream's capture")
}

/// Has this capture put a new marker in the log, and returns its number.
pub(crate) fn ask_marker(plan: &mut Plan, capture: &Id) -> u64 {
    capture_of(plan, capture).marker = plan.revision;
    plan.revision
}

/// Asks for a marker in each of these streams.
pub(crate) fn catching_up(plan: &mut Plan, ids: &[Id], again: u8) -> Goal {
    let captures: Vec<Id> = ids.iter().filter_map(|id| Some(plan.stream(id)?.capture.clone())).collect();
    captures.iter().for_each(|capture| _ = ask_marker(plan, capture));
    let markers = ids.iter().map(|id| (id.clone(), plan.revision)).collect();
    if again == 0 { Goal::CaughtUp(markers) } else { Goal::CaughtUpAndAgain(markers, again) }
}

/// Gives a stream new orders, which also makes all that has stopped along its way try again.
pub(crate) fn order(edit: &mut Edit, view: &View<'_>, change: impl FnOnce(&mut Orders)) {
    let revision = edit.plan.revision;
    let stream = edit.plan.streams.iter_mut().find(|stream| stream.id == view.stream.id).expect("the plan is locked");
    let (report, orders) = (&view.apply.report, &mut stream.orders);
    orders.loads.retain(|load| load.number > report.load_order);
    orders.requests.retain(|(number, _)| report.answers.last().is_none_or(|(last, _)| number > last));
    if view.state() == State::Live {
        orders.skip.retain(|sequence| *sequence > report.sequence);
    }
    change(orders);
    (stream.revision, stream.load_fault) = (revision, None);
    if view.capture_fault().or(view.router.fault.as_ref()).is_some() || view.findings(true).next().is_some() {
        capture_of(&mut edit.plan, &view.source.id).revision += 1;
    }
}

pub(crate) async fn finish(mut edit: Edit, goal: Goal, streams: &[Id]) -> Result<Uuid, Error> {
    let job = edit.add_job(&goal, streams).await?;
    edit.commit().await?;
    Ok(job)
}

impl Control {
    /// Runs `each` on the named streams, with the plan locked.
    pub(crate) async fn command(
        &self,
        name: &str,
        mut each: impl FnMut(&mut Edit, &View<'_>) -> Result<(), Error>,
    ) -> Result<(Edit, Vec<Id>), Error> {
        let mut overview = self.store.overview().await?;
        let mut edit = self.edit().await?;
        overview.plan = edit.plan.clone();
        let ids = named(&edit.plan, name)?;
        for stream in overview.plan.streams.iter().filter(|stream| ids.contains(&stream.id)) {
            each(&mut edit, &View::new(&overview, stream))?;
        }
        Ok((edit, ids))
    }

    pub async fn wait(&self, request: Streams) -> Result<Uuid, Error> {
        let mut edit = self.edit().await?;
        let ids = matching(&edit.plan, request.stream.as_deref());
        let again = further_rounds(&edit.plan, &ids);
        let goal = catching_up(&mut edit.plan, &ids, again);
        finish(edit, goal, &ids).await
    }

    pub async fn pause(&self, request: Pause) -> Result<Uuid, Error> {
        if !request.tables.is_empty() {
            return self.order_tables(&request.stream, &request.tables, LoadAction::SetAside, |_| true).await;
        }
        let hold = |edit: &mut Edit, view: &View<'_>| {
            order(edit, view, |orders| orders.paused = true);
            Ok(())
        };
        let (edit, ids) = self.command(&request.stream, hold).await?;
        finish(edit, Goal::Obeyed(ids.clone()), &ids).await
    }

    pub async fn resume(&self, request: Resume) -> Result<Uuid, Error> {
        if !request.tables.is_empty() {
            if request.force || request.after.is_some() {
                return Err(Error::Malformed(
                    "a table is resumed by loading it, so give neither force nor after with it".into(),
                ));
            }
            return self
                .order_tables(&request.stream, &request.tables, LoadAction::Copy, |phase| phase == Phase::Aside)
                .await;
        }
        let incarnation = match request.after {
            Some(after) => Some(self.incarnation_that_has(after, &request.stream).await?),
            None => None,
        };
        let mut forced = false;
        let go_on = |edit: &mut Edit, view: &View<'_>| {
            if request.after.is_some() {
                refuse_for_group(view, "members must have the same changes")?;
            }
            let blocking = view.apply_fault().and_then(|fault| fault.sequence).filter(|_| request.force);
            let stopping = view.apply_fault().and_then(|fault| fault.sequence);
            if let Some((meant, other)) = request.sequence.zip(stopping).filter(|(meant, other)| meant != other) {
                return Err(Error::NotNow(format!(
                    "transaction {other} blocks it now, not {meant}; look at that first"
                )));
            }
            forced |= blocking.is_some();
            let held = view.apply_fault().filter(|fault| fault.held).and_then(|fault| fault.sequence);
            let number = edit.plan.revision;
            order(edit, view, |orders| {
                (orders.paused, orders.force, orders.resumed) =
                    (false, blocking.or(orders.force), held.or(orders.resumed));
                orders.after = request.after.map(|after| (number, after)).or(orders.after);
                orders.after_incarnation = incarnation.or(orders.after_incarnation);
            });
            Ok(())
        };
        let (edit, ids) = self.command(&request.stream, go_on).await?;
        if request.force && !forced {
            return Err(Error::NotNow(format!(
                "no transaction is blocking {}; resume it without --force",
                request.stream
            )));
        }
        finish(edit, Goal::Obeyed(ids.clone()), &ids).await
    }

    /// Refuses a position that the stream's source has yet to reach, since all up to there would be dropped.
    async fn incarnation_that_has(&self, after: After, name: &str) -> Result<u32, Error> {
        let plan = self.store.plan().await?;
        let capture = plan.stream(&named(&plan, name)?[0]).and_then(|stream| plan.capture(&stream.capture));
        let capture = capture.expect("the store keeps a stream's capture");
        let (read, asked) =
            (self.store.captured_position(&capture.id).await?, after.commit.max(after.change.unwrap_or_default()));
        if asked <= read.lsn {
            return Ok(read.incarnation);
        }
        let definitions = self.store.definitions().await?;
        let answer = self.inquire(&definitions, [&capture.source].into_iter()).await?.pop();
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

    pub async fn skip(&self, request: Numbered) -> Result<Uuid, Error> {
        let Numbered { stream: name, sequence } = request;
        check_is_one(&name)?;
        let pass_over = |edit: &mut Edit, view: &View<'_>| {
            let blocking = view.apply_fault().and_then(|fault| fault.sequence);
            let (delivered, routed) = (view.apply.report.sequence, view.routed().sequence);
            if blocking != Some(sequence) && !(delivered + 1..=routed).contains(&sequence) {
                let hint =
                    blocking.map(|blocking| format!("; {blocking} is the one that stops it")).unwrap_or_default();
                let why = if sequence > delivered { "does not exist yet" } else { "has already been delivered" };
                return Err(Error::NotNow(format!("transaction {sequence} of {name} {why}{hint}")));
            }
            order(edit, view, |orders| orders.skip.push(sequence));
            Ok(())
        };
        let (edit, ids) = self.command(&name, pass_over).await?;
        finish(edit, Goal::Obeyed(ids.clone()), &ids).await
    }

    pub async fn pass_through(&self, request: PassThrough) -> Result<Uuid, Error> {
        if request.sql.trim().is_empty() || request.sql.contains('\0') {
            return Err(Error::Malformed("give one or more SQL statements, without NUL characters".into()));
        }
        // Before that, the router may not know the stream yet.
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
        let (mut edit, ids) = self.command(&request.stream, has_begun).await?;
        let number = edit.add_passthrough(&ids, &request.sql).await?;
        if let Some(capture) = edit.plan.stream(&ids[0]).map(|stream| stream.capture.clone()) {
            ask_marker(&mut edit.plan, &capture);
        }
        finish(edit, Goal::PassedThrough(ids.clone(), number), &ids).await
    }

    pub async fn passthroughs(&self, request: Streams) -> Result<Passthroughs, Error> {
        Ok(self.store.passthroughs(&self.chosen(request).await?).await?)
    }

    pub(crate) async fn chosen(&self, request: Streams) -> Result<Vec<Id>, Error> {
        let plan = self.store.plan().await?;
        request.stream.map_or_else(|| Ok(matching(&plan, None)), |name| named(&plan, &name))
    }

    /// Also takes up a removal that an earlier call left unfinished.
    pub async fn remove(&self, request: Remove) -> Result<Uuid, Error> {
        if let Some((group, member)) = request.subscription.split_once('/') {
            return self.remove_member(group, member, request.force).await;
        }
        let (name, overview) = (&request.subscription, self.store.overview().await?);
        let mut edit = self.edit().await?;
        if edit.plan.switchovers.iter().any(|own| own.subscription == *name && own.is_under_way() && !own.has_retired())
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

    pub async fn conflicts(&self, ConflictsQuery { stream, limit }: ConflictsQuery) -> Result<Conflicts, Error> {
        let limit = at_most(limit, "limit", 10_000, 10_000)?;
        Ok(self.store.conflicts(&self.chosen(Streams { stream }).await?, limit).await?)
    }
}
