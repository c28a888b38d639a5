//! The stream that keeps a switchover's old source up to date.

use millrace_model::{
    definitions::{Definitions, Destination, Kind, LoadMode, Source, Subscription},
    report::Inspection,
    switchover::{Step, Switchover},
};
use millrace_store::{Edit, Plan};

use crate::{Control, Error, commands::named, define::derive_plan};

/// The switchover that this stream is the way back of, whose own stream then comes back.
fn undone_by<'p>(plan: &'p Plan, subscription: &str, destination: &str) -> Option<&'p Switchover> {
    let is_it =
        |own: &&Switchover| own.reverse.as_ref().is_some_and(|(a, b)| (&**a, &**b) == (subscription, destination));
    plan.switchovers.iter().filter(|own| own.step == Step::Done).find(is_it)
}

/// The definitions with the opposite of this stream, and its subscription and destination.
fn opposite(
    stored: &Definitions,
    plan: &Plan,
    subscription: &str,
    destination: &str,
) -> Result<(Definitions, (String, String)), String> {
    if let Some(earlier) = undone_by(plan, subscription, destination) {
        return Ok((stored.clone(), (earlier.subscription.clone(), earlier.destination.clone())));
    }
    let (own, to) = stored
        .subscriptions
        .get(subscription)
        .zip(stored.destinations.get(destination))
        .ok_or("its definitions are gone")?;
    if stored.shaping(own).touches_rows() {
        return Err(format!("the rules of {subscription} cannot be run backwards; switch over without --reverse"));
    }
    let (name, from, mut all) = (format!("{subscription:.55}_reverse"), &stored.sources[&own.source], stored.clone());
    let source = all.sources.entry(destination.into()).or_insert_with(|| Source::new(to.url.clone()));
    let back = all.destinations.entry(own.source.clone()).or_insert_with(|| Destination {
        trusted_owners: to.trusted_owners.clone(),
        ..Destination::new(from.url.clone())
    });
    if source.url != to.url || back.url != from.url || stored.subscriptions.contains_key(&name) {
        return Err(format!(
            "the way back needs the names sources.{destination}, destinations.{} and subscriptions.{name}; rename or remove what has them",
            own.source
        ));
    }
    let destinations = vec![own.source.clone()];
    all.subscriptions.insert(
        name.clone(),
        Subscription {
            source: destination.into(),
            destinations,
            load: LoadMode::Auto,
            new_objects: None,
            ..own.clone()
        },
    );
    Ok((all, (name, own.source.clone())))
}

impl Control {
    /// Of its source, with this subscription alone.
    async fn inspection(&self, all: &Definitions, subscription: &str) -> Result<Inspection, Error> {
        let mut alone = all.clone();
        alone.subscriptions.retain(|name, _| name == subscription);
        let answers = self.inquire(&alone, alone.subscriptions.values().map(|own| &own.source)).await?;
        Ok(answers.into_iter().find_map(|(_, answer)| answer).unwrap_or_default())
    }

    /// Refuses ends that cannot change places, before any write is blocked.
    pub(super) async fn plan_reverse(&self, name: &str) -> Result<(String, String), Error> {
        let (stored, plan) = (self.store.definitions().await?, self.store.plan().await?);
        let stream = plan.stream(&named(&plan, name)?[0]).expect("it has just been found");
        let (all, names) =
            opposite(&stored, &plan, &stream.subscription, &stream.destination).map_err(Error::NotNow)?;
        if let Some(fault) = self.inspection(&all, &names.0).await?.fault {
            return Err(Error::NotNow(format!("{} cannot be the source of the way back: {fault}", stream.destination)));
        }
        let wants_triggers = all.destinations.get(&names.1).is_some_and(|back| back.fire_triggers);
        match self.inspection(&all, &stream.subscription).await?.cannot_follow.filter(|_| !wants_triggers) {
            Some(why) => Err(Error::NotNow(format!(
                "{} cannot follow on the way back: {why}, or switch over without --reverse",
                names.1
            ))),
            None => Ok(names),
        }
    }
}

fn mark(edit: &mut Edit, own: &Switchover, from: Step, to: Step) -> bool {
    let is_it = |earlier: &&mut Switchover| {
        earlier.step == from && own.reverse.as_ref().is_some_and(|(a, b)| earlier.is_of(a, b))
    };
    edit.plan.switchovers.iter_mut().find(is_it).map(|earlier| earlier.step = to).is_some()
}

/// It is paused and dormant, and starts without a load.
pub(crate) fn define(edit: &mut Edit, own: &Switchover) -> Result<(), String> {
    let (all, (subscription, destination)) =
        opposite(&edit.definitions, &edit.plan, &own.subscription, &own.destination)?;
    edit.definitions = all;
    mark(edit, own, Step::Done, Step::Revived);
    derive_plan(&edit.definitions, &mut edit.plan);
    for stream in edit
        .plan
        .streams
        .iter_mut()
        .filter(|it| !it.ending && (&it.subscription, &it.destination) == (&subscription, &destination))
    {
        (stream.orders.paused, stream.orders.reverses, stream.orders.is_dormant) = (true, true, true);
    }
    Ok(())
}

pub(crate) fn withdraw(edit: &mut Edit, own: &Switchover) {
    if !mark(edit, own, Step::Revived, Step::Done) {
        own.reverse.iter().for_each(|(subscription, _)| _ = edit.definitions.remove(Kind::Subscription, subscription));
    }
    derive_plan(&edit.definitions, &mut edit.plan);
}
