//! Storing definitions, and deriving the captures and streams that they call for.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use millrace_api::{DefineOptions, Defined};
use millrace_config::{Definitions, Difference, Kind};
use millrace_connector::{Inspection, Preflight, SourcePreflight, TableRequest};
use millrace_model::{
    Id, Installation,
    report::{LoadAction, LoadOrder},
    switchover::Switchover,
};
use millrace_peer_group::{group_streams, leaving};
use millrace_rules::without_key;
use millrace_store::{CapturePlan, DueStream, Edit, Overview, Plan, Service, StreamPlan};
use uuid::Uuid;

use crate::{
    Control, Error,
    due::due_streams,
    goal::Goal,
    preflight::{preflights, try_destinations},
};

impl Control {
    pub async fn definitions(&self) -> Result<Definitions, Error> {
        Ok(self.store.definitions().await?.masked())
    }

    /// Asks capture what the definitions mean for their sources, then stores them unless it is a dry run.
    pub async fn define(&self, new: Definitions, options: DefineOptions) -> Result<Defined, Error> {
        let outcome = self.examine_and_store(new, options).await;
        let subject = if let Err(Error::Invalid(invalid)) = &outcome {
            format!("{} {}", invalid.kind.word(), invalid.name)
        } else {
            String::new()
        };
        if options.dry_run { outcome } else { self.refusable("define", &subject, outcome).await }
    }

    async fn examine_and_store(&self, new: Definitions, options: DefineOptions) -> Result<Defined, Error> {
        if new == Definitions::default() {
            let why =
                "there are no definitions in it, so nothing has been changed; `millrace remove` ends a subscription";
            return Err(Error::Malformed(why.into()));
        }
        let stored = self.store.definitions().await?;
        self.conditions.check(&stored, &new)?;
        let merged = stored.merged(new.clone(), options.prune)?;
        millrace_rules::validate(&merged)?;
        let mut defined = self.preview(&stored, &merged).await?;
        let planned = self.inspect_sources(&stored, &merged, options.dry_run, &mut defined).await?;
        if options.dry_run {
            defined.findings.extend(try_destinations(self, &planned).await?.iter().map(ToString::to_string));
        }
        if !options.dry_run {
            (defined.changes, defined.job) = self.store_definitions(new, options.prune).await?;
        }
        Ok(defined)
    }

    /// What would change, with the slots and queues that would be removed.
    async fn preview(&self, stored: &Definitions, new: &Definitions) -> Result<Defined, Error> {
        let before = self.store.plan().await?;
        let installation = &self.store.installation;
        let mut after = Plan { revision: before.revision + 1, ..before.clone() };
        let mut ended = derive_plan(new, &mut after);
        ended
            .extend(leaving(&after).filter(|(_, since)| *since == after.revision).map(|(stream, _)| stream.id.clone()));
        let streams: Vec<_> = ended.iter().filter_map(|id| before.stream(id)).collect();
        let mut removals = Vec::new();
        for stream in &streams {
            let queue = stream.stream_queue(installation);
            let for_loads = stream.load_queue(installation);
            removals.push(format!(
                "stream {}: the queues {queue} and {for_loads}, with all that it has not delivered",
                stream.name()
            ));
        }
        let goes_on =
            |capture: &Id| after.streams_of(capture).any(|stream| !stream.ending && !ended.contains(&stream.id));
        for capture in before.captures.iter().filter(|capture| !capture.ending && !goes_on(&capture.id)) {
            let slot =
                format!("the replication slot and publication {}, and ", installation.source_objects(&capture.id));
            let slot = if capture.settings.url.is_postgres() { slot.as_str() } else { "" };
            removals.push(format!("source {}: {slot}the queue {}", capture.source, capture.log_queue(installation)));
        }
        Ok(Defined { changes: stored.differences(new), removals, ..Defined::default() })
    }

    /// Returns what changed, and the job that removes the streams that this ends.
    pub async fn store_definitions(
        &self,
        new: Definitions,
        prune: bool,
    ) -> Result<(Vec<Difference>, Option<Uuid>), Error> {
        let overview = self.store.overview().await?;
        let edit = self.edit().await?;
        self.conditions.check(&edit.definitions, &new)?;
        let merged = edit.definitions.merged(new, prune)?;
        millrace_rules::validate(&merged)?;
        replace(edit, merged, &overview).await
    }

    pub(crate) async fn delete(&self, kind: Kind, name: &str, dry_run: bool) -> Result<Defined, Error> {
        let overview = self.store.overview().await?;
        let edit = self.edit().await?;
        self.conditions.check(&edit.definitions, &Definitions::default())?;
        let mut remaining = edit.definitions.clone();
        if !remaining.remove(kind, name) {
            return Err(Error::NotFound(format!("there is no {} {name:?}", kind.word())));
        }
        if let Err(user) = remaining.validate() {
            return Err(Error::NotNow(format!(
                "the {} {} uses it; remove or change that first",
                user.kind.word(),
                user.name
            )));
        }
        let mut defined = self.preview(&edit.definitions, &remaining).await?;
        if !dry_run {
            (defined.changes, defined.job) = replace(edit, remaining, &overview).await?;
        }
        Ok(defined)
    }

    /// The preflights for those sources that have rules which hide data and have not matched a table yet.
    pub async fn preflights_for_new_rules(&self, new: Definitions) -> Result<Vec<SourcePreflight>, Error> {
        let merged = self.store.definitions().await?.merged(new, false)?;
        let has_new_rule = |request: &TableRequest| {
            request
                .row_rules
                .rules
                .iter()
                .any(|(pattern, rule)| rule.hides_data() && !request.matched_rules.contains(pattern))
        };
        let mut source_preflights = self.source_preflights(&merged, merged.sources.keys()).await?;
        source_preflights.retain(|preflight| preflight.subscriptions.iter().any(has_new_rule));
        Ok(source_preflights)
    }

    /// One preflight for each of these sources that a subscription uses.
    async fn source_preflights(
        &self,
        definitions: &Definitions,
        sources: impl Iterator<Item = &String>,
    ) -> Result<Vec<SourcePreflight>, Error> {
        let plan = self.store.plan().await?;
        Ok(sources.filter_map(|source| inquiry(definitions, &plan, &self.store.installation, source)).collect())
    }

    /// What capture has to say about each of these sources that a subscription uses.
    pub(crate) async fn inquire(
        &self,
        definitions: &Definitions,
        sources: impl Iterator<Item = &String>,
    ) -> Result<Vec<(String, Option<Inspection>)>, Error> {
        let source_preflights = self.source_preflights(definitions, sources).await?;
        let answers =
            try_join_all(source_preflights.iter().map(|preflight| self.store.inquire(Service::Capture, preflight)))
                .await?;
        Ok(source_preflights.into_iter().map(|preflight| preflight.source).zip(answers).collect())
    }

    /// Returns what the streams that are new or changed would ask of their destinations.
    async fn inspect_sources(
        &self,
        stored: &Definitions,
        merged: &Definitions,
        is_dry_run: bool,
        defined: &mut Defined,
    ) -> Result<Vec<(String, Preflight)>, Error> {
        let plan = self.store.plan().await?;
        let mut planned = Vec::new();
        let is_changed =
            |kind: Kind, name: &str| defined.changes.iter().any(|change| change.kind == kind && change.name == name);
        let is_touched = |source: &str, (destination, preflight): &(String, Preflight)| {
            let subscription = preflight.name.split('/').next().unwrap_or_default();
            is_changed(Kind::Source, source)
                || is_changed(Kind::Destination, destination)
                || is_changed(Kind::Subscription, subscription)
        };
        // An unchanged rule may name a column by what it was called when the rule was defined.
        let has_changed_rules = |name: &String| {
            let rules = |definitions: &Definitions| {
                definitions.subscriptions.get(name).map(|subscription| definitions.row_rules(subscription))
            };
            rules(stored).map(|row_rules| (row_rules.rules, row_rules.origin))
                != rules(merged).map(|row_rules| (row_rules.rules, row_rules.origin))
        };
        let sources_with_changed_rules = merged
            .subscriptions
            .iter()
            .filter(|(name, _)| has_changed_rules(name))
            .map(|(_, subscription)| &subscription.source);
        let touched = defined.changes.iter().flat_map(|change| match change.kind {
            Kind::Source => vec![&change.name],
            Kind::Subscription => {
                merged.subscriptions.get(&change.name).map(|subscription| &subscription.source).into_iter().collect()
            }
            Kind::PeerGroup => {
                merged.peer_groups.get(&change.name).into_iter().flat_map(|group| &group.members).collect()
            }
            Kind::Destination => {
                let users = merged
                    .subscriptions
                    .values()
                    .filter(|subscription| subscription.destinations.contains(&change.name));
                users.map(|subscription| &subscription.source).filter(|_| is_dry_run).collect()
            }
            Kind::RuleSet | Kind::Load => Vec::new(),
        });
        for (source, answer) in
            self.inquire(merged, touched.chain(sources_with_changed_rules).collect::<BTreeSet<_>>().into_iter()).await?
        {
            let stream_preflights =
                preflights(merged, &plan, &source, answer.as_ref().unwrap_or(&Inspection::default()));
            planned.extend(stream_preflights.into_iter().filter(|entry| is_touched(&source, entry)));
            let Some(inspection) = answer else {
                defined.notes.push(format!("source {source} was not examined: no capture service answered"));
                continue;
            };
            if let Some(invalid_rule) = inspection
                .unmatched
                .iter()
                .chain(&inspection.invalid_rules)
                .find(|invalid_rule| has_changed_rules(&invalid_rule.name))
            {
                return Err(invalid_rule.clone().into());
            }
            defined.source_changes.extend(inspection.changes.iter().map(|change| format!("source {source}: {change}")));
            defined.findings.extend(inspection.fault.map(|fault| format!("source {source}: {fault}")));
            for found in &inspection.findings {
                let list = if found.finding.is_note() { &mut defined.notes } else { &mut defined.findings };
                list.push(format!("subscription {}: {}", found.subscription, found.finding));
            }
        }
        // For a destination that no subscription uses yet, at least the connection is tested.
        let is_unused =
            |name: &String| merged.subscriptions.values().all(|subscription| !subscription.destinations.contains(name));
        for (name, settings) in
            merged.destinations.iter().filter(|(name, _)| is_changed(Kind::Destination, name) && is_unused(name))
        {
            planned.push((name.clone(), Preflight::of_connection(&format!("destination {name}"), settings.clone())));
        }
        Ok(planned)
    }
}

/// The preflight that capture runs for a source. `None` if no subscription uses the source.
pub fn inquiry(
    definitions: &Definitions,
    plan: &Plan,
    installation: &Installation,
    source: &String,
) -> Option<SourcePreflight> {
    let of_source = definitions.subscriptions.iter().filter(|(_, subscription)| subscription.source == *source);
    let mut subscriptions: Vec<_> = of_source
        .map(|(name, subscription)| TableRequest {
            subscription: name.clone(),
            selection: subscription.selection(),
            row_rules: without_key(&definitions.row_rules(subscription)),
            matched_rules: plan.capture_of(source).map(|capture| capture.rules_matched_in(name)).unwrap_or_default(),
        })
        .collect();
    let streams = definitions.group_of(source).map(|(name, group)| group_streams(name, group, definitions, plan));
    let as_member = streams.into_iter().flatten().find(|due| due.source == *source);
    subscriptions.extend(as_member.map(|DueStream { subscription, selection, row_rules, .. }| TableRequest {
        subscription,
        selection,
        row_rules,
        ..TableRequest::default()
    }));
    let objects = current_capture(plan, source).map(|id| installation.source_objects(&id));
    let settings = definitions.sources.get(source).filter(|_| !subscriptions.is_empty())?.clone();
    Some(SourcePreflight { source: source.clone(), settings, objects, subscriptions, lists_tables: false })
}

async fn replace(
    mut edit: Edit,
    definitions: Definitions,
    overview: &Overview,
) -> Result<(Vec<Difference>, Option<Uuid>), Error> {
    let changes = edit.definitions.differences(&definitions);
    let mut ended = derive_plan(&definitions, &mut edit.plan);
    let revision = edit.plan.revision;
    ended.extend(leaving(&edit.plan).filter(|(_, since)| *since == revision).map(|(stream, _)| stream.id.clone()));
    retry_faulted_captures(&mut edit.plan, &ended, overview);
    edit.definitions = definitions;
    let job = if ended.is_empty() { None } else { Some(edit.add_job(&Goal::Removed(ended.clone()), &ended).await?) };
    edit.commit().await?;
    Ok((changes, job))
}

/// A capture that has stopped must try to clear these streams, and an older fault must not be taken for that attempt's.
pub(crate) fn retry_faulted_captures(plan: &mut Plan, ending: &[Id], overview: &Overview) {
    let involved: BTreeSet<Id> = ending.iter().filter_map(|id| Some(plan.stream(id)?.capture.clone())).collect();
    for capture in plan.captures.iter_mut().filter(|capture| involved.contains(&capture.id)) {
        capture.revision += u64::from(overview.capture.get(&capture.id).is_some_and(|worker| worker.fault.is_some()));
    }
}

pub(crate) fn current_capture(plan: &Plan, source: &str) -> Option<Id> {
    plan.capture_of(source).map(|capture| capture.id.clone())
}

/// Brings the plan in line with valid definitions. Returns the streams that this ends.
pub(crate) fn derive_plan(definitions: &Definitions, plan: &mut Plan) -> Vec<Id> {
    let mut wanted = BTreeSet::new();
    let mut reselected = BTreeSet::new();
    let is_defined = |switchover: &Switchover| {
        definitions
            .subscriptions
            .get(&switchover.subscription)
            .is_some_and(|subscription| subscription.destinations.contains(&switchover.destination))
    };
    plan.switchovers.retain(|switchover| switchover.is_under_way() || is_defined(switchover));
    for due in due_streams(definitions, plan) {
        let capture = current_capture(plan, &due.source).unwrap_or_else(|| {
            plan.captures.push_mut(CapturePlan::new(&due.source, definitions.sources[&due.source].clone())).id.clone()
        });
        let stream = match plan
            .streams
            .iter_mut()
            .find(|stream| !stream.ending && stream.capture == capture && due.is(stream))
        {
            Some(stream) => stream,
            None => {
                let selection = due.selection.clone();
                let settings = due.settings.clone();
                let mut new =
                    StreamPlan::new(capture.clone(), &due.subscription, &due.destination, selection, settings);
                new.row_rules = due.row_rules.clone();
                new.orders.peer = due.peer;
                plan.streams.push_mut(new)
            }
        };
        if stream.selection != due.selection {
            // Apply forgets deselected tables at once, so it must hear of them again even if a change is undone.
            stream.selection = due.selection;
            stream.revision = plan.revision;
            stream.load_fault = None;
            reselected.insert(capture.clone());
        }
        if stream.row_rules != due.row_rules {
            stream.row_rules = due.row_rules;
            stream.revision = plan.revision;
            stream.load_fault = None;
        }
        if stream.settings != due.settings {
            if due.settings.paused != stream.settings.paused {
                stream.orders.paused = due.settings.paused;
            }
            // A site's triggers and key ranges depend on what it may change.
            if due.settings.upload != stream.settings.upload {
                stream.orders.loads.push(LoadOrder { number: plan.revision, tables: None, action: LoadAction::Copy });
                stream.orders.reset = Some(plan.revision);
            }
            stream.settings = due.settings;
            stream.revision = plan.revision;
        }
        wanted.extend([capture, stream.id.clone()]);
    }
    let last_markers: Vec<(Id, u64)> = leaving(plan).map(|(stream, marker)| (stream.capture.clone(), marker)).collect();
    // A corrected URL may be what a removal needs, unless the name has come to stand for another source.
    for capture in &mut plan.captures {
        let settings = definitions
            .sources
            .get(&capture.source)
            .filter(|_| !capture.ending || !definitions.uses_source(&capture.source));
        let settings = settings.unwrap_or(&capture.settings).clone();
        let ending = !wanted.contains(&capture.id);
        if (&settings, ending) != (&capture.settings, capture.ending) {
            capture.revision += 1;
            for stream in &mut plan.streams {
                if stream.capture == capture.id {
                    stream.load_fault = None;
                }
            }
        }
        capture.marker = last_markers
            .iter()
            .filter(|(id, _)| *id == capture.id)
            .fold(capture.marker, |marker, (_, last)| marker.max(*last));
        capture.reroutes += u64::from(reselected.contains(&capture.id));
        capture.settings = settings;
        capture.ending = ending;
    }
    let mut ended = Vec::new();
    for stream in plan.streams.iter_mut().filter(|stream| !stream.ending && !wanted.contains(&stream.id)) {
        stream.ending = true;
        stream.revision = plan.revision;
        ended.push(stream.id.clone());
    }
    ended
}

#[cfg(test)]
mod tests {
    use super::*;

    fn definitions(destinations: &str) -> Definitions {
        Definitions::from_toml(&format!(
            "sources.shop.url = 'postgres://u@h/d'
             destinations = {{ a.url = 'null:', b.url = 'null:' }}
             subscriptions.sales = {{ source = 'shop', destinations = {destinations} }}"
        ))
        .unwrap()
    }

    #[test]
    fn only_what_a_change_touches_is_disturbed() {
        let mut plan = Plan::default();
        assert!(derive_plan(&definitions("['a', 'b']"), &mut plan).is_empty());
        let before = plan.clone();
        assert_eq!(derive_plan(&definitions("['a']"), &mut plan), [before.streams[1].id.clone()]);
        assert_eq!((&plan.captures, &plan.streams[0]), (&before.captures, &before.streams[0]));
    }

    #[test]
    fn a_subscription_defined_again_starts_afresh() {
        let mut plan = Plan::default();
        derive_plan(&definitions("['a']"), &mut plan);
        derive_plan(&Definitions::default(), &mut plan);
        derive_plan(&definitions("['a']"), &mut plan);
        assert_eq!(plan.captures.iter().map(|capture| capture.ending).collect::<Vec<_>>(), [true, false]);
        assert_eq!(plan.streams.iter().map(|stream| stream.ending).collect::<Vec<_>>(), [true, false]);
    }
}
