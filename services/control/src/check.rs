//! `check`: holds the definitions against the sources, the destinations and the queues; and tries one out.

use futures_util::future::try_join_all;
use millrace_model::{
    Code, Finding,
    api::{CheckQuery, Checked, Probe, Probed, State},
    definitions::Definitions,
    report::{About, DestinationInquiry, Inquiry, Inspection, Preflight, Wish},
};
use millrace_store::{Service, StreamPlan};

use crate::{Control, Error, define::current_capture, preflight::unanswered};

impl Control {
    async fn check_stream(&self, stream: &StreamPlan) -> Result<Vec<Finding>, Error> {
        let inquiry =
            DestinationInquiry { destination: stream.far_end().into(), about: About::Stream(stream.id.clone()) };
        let findings: Option<Vec<Finding>> = self.store.inquire(Service::Apply, &inquiry).await?;
        Ok(findings
            .unwrap_or_else(|| vec![unanswered()])
            .into_iter()
            .map(|finding| finding.about(stream.name()))
            .collect())
    }

    /// The service that would use it makes the connection, since only that has its secrets.
    pub async fn probe(&self, Probe { name, source, destination }: Probe) -> Result<Probed, Error> {
        let (mut new, is_destination) = (Definitions::default(), destination.is_some());
        if source.is_some() && is_destination {
            return Err(Error::Malformed("give a source or a destination, not both".into()));
        }
        new.sources.extend(source.map(|source| (name.clone(), source)));
        new.destinations.extend(destination.map(|destination| (name.clone(), destination)));
        let stored = self.store.definitions().await?;
        let mut merged = stored.merged(new, false)?;
        let unanswered = |service| vec![format!("it was not tried: no {service} service answered. Start one.")];
        if let Some(settings) = merged.destinations.remove(&name).filter(|_| is_destination) {
            let planned = Preflight::of_connection(&name, settings);
            let findings = self.try_destination(&name, &planned).await?;
            let findings = findings.map(|findings| findings.iter().map(ToString::to_string).collect());
            return Ok(Probed { findings: findings.unwrap_or_else(|| unanswered("apply")), tables: Vec::new() });
        }
        let settings =
            merged.sources.remove(&name).ok_or_else(|| Error::NotFound(format!("there is no source {name:?}")))?;
        let objects =
            current_capture(&self.store.plan().await?, &name).map(|id| self.store.installation.source_objects(&id));
        let inquiry =
            Inquiry { source: name, settings, objects, subscriptions: vec![Wish::default()], lists_tables: true };
        Ok(match self.store.inquire(Service::Capture, &inquiry).await? {
            Some(Inspection { fault, tables, .. }) => {
                Probed { findings: fault.iter().map(ToString::to_string).collect(), tables }
            }
            None => Probed { findings: unanswered("capture"), tables: Vec::new() },
        })
    }

    pub async fn check(&self, query: CheckQuery) -> Result<Checked, Error> {
        const AT_ONCE: usize = 8;
        let ignored = query.ignored().map_err(|why| Error::Malformed(format!("ignore: {why}")))?;
        let (definitions, plan) = (self.store.definitions().await?, self.store.plan().await?);
        let (mut findings, streams): (_, Vec<_>) =
            (Vec::new(), plan.streams.iter().filter(|stream| !stream.ending).collect());
        let read = |name: &&String| plan.captures.iter().any(|capture| capture.source == **name && !capture.ending);
        for (source, answer) in
            self.inquire(&definitions, definitions.sources.keys().filter(read).collect::<Vec<_>>().into_iter()).await?
        {
            let Some(inspection) = answer else {
                let message = format!("source {source} was not examined: no capture service answered. Start one.");
                findings.push(Code::NotExamined.finding(message));
                continue;
            };
            let own = inspection.fault.iter().map(|fault| Code::SourceUnusable.finding(fault)).chain(inspection.risks);
            findings.extend(own.map(|finding| finding.about(format!("source {source}"))));
            // Capture reports these only at its next look.
            for own in inspection.findings.into_iter().filter(|own| !own.fatal) {
                let named = streams.iter().filter(|stream| stream.subscription == own.subscription);
                let named = named
                    .filter(|stream| plan.capture(&stream.capture).is_some_and(|capture| capture.source == source));
                findings.extend(named.map(|stream| own.finding.clone().about(stream.name())));
            }
        }
        for streams in streams.chunks(AT_ONCE) {
            findings.extend(try_join_all(streams.iter().map(|stream| self.check_stream(stream))).await?.concat());
        }
        for stream in self.status().await?.streams {
            let name = stream.name();
            let state = match (stream.state, &stream.error) {
                (State::Lost, Some(error)) => Some(Code::StreamLost.finding(error)),
                (State::Stopped, Some(error)) => Some(Code::StreamStopped.finding(error)),
                (State::Paused, _) => Some(
                    Code::StreamPaused
                        .finding(format!("it is paused, so its queue grows. Run `millrace resume {name}`.")),
                ),
                _ => None,
            };
            findings.extend(state.into_iter().chain(stream.findings).map(|finding| finding.about(&name)));
        }
        for own in plan.switchovers.iter().filter(|own| own.has_retired()) {
            let forced = |finding: &Finding| {
                Code::SwitchoverForced.finding(format!("it was switched over despite this: {finding}"))
            };
            findings.extend(own.obstacles.iter().map(|finding| forced(finding).about(own.name())));
        }
        let mut seen = std::collections::HashSet::new();
        findings.retain(|finding| !ignored.contains(&finding.code) && seen.insert(finding.message.clone()));
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        Ok(Checked { findings })
    }
}
