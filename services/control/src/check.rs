//! `check`: compares the definitions with the sources, the destinations and the queues. `probe`: tests one connection.

use futures_util::future::try_join_all;
use millrace_api::{CheckQuery, Checked, Probe, Probed, State};
use millrace_config::Definitions;
use millrace_connector::{About, DestinationQuestion, Inspection, Preflight, SourcePreflight, TableRequest};
use millrace_model::{Code, Finding};
use millrace_store::{Service, StreamPlan};

use crate::{
    Control, Error,
    define::current_capture,
    preflight::{try_destination, unanswered},
    status::read_status,
};

async fn check_stream(control: &Control, stream: &StreamPlan) -> Result<Vec<Finding>, Error> {
    let question =
        DestinationQuestion { destination: stream.far_end().into(), about: About::Stream(stream.id.clone()) };
    let findings: Option<Vec<Finding>> = control.store.inquire(Service::Apply, &question).await?;
    Ok(findings.unwrap_or_else(|| vec![unanswered()]).into_iter().map(|finding| finding.about(stream.name())).collect())
}

/// The service that would use the connection makes it, since only that service has its secrets.
pub(crate) async fn probe_connection(
    control: &Control,
    Probe { name, source, destination }: Probe,
) -> Result<Probed, Error> {
    let mut new = Definitions::default();
    let is_destination = destination.is_some();
    if source.is_some() && is_destination {
        return Err(Error::Malformed("give a source or a destination, not both".into()));
    }
    new.sources.extend(source.map(|source| (name.clone(), source)));
    new.destinations.extend(destination.map(|destination| (name.clone(), destination)));
    let stored = control.store.definitions().await?;
    let mut merged = stored.merged(new, false)?;
    let unanswered = |service| vec![format!("it was not tried: no {service} service answered. Start one.")];
    if let Some(settings) = merged.destinations.remove(&name).filter(|_| is_destination) {
        let planned = Preflight::of_connection(&name, settings);
        let findings = try_destination(control, &name, &planned).await?;
        let findings = findings.map(|findings| findings.iter().map(ToString::to_string).collect());
        return Ok(Probed { findings: findings.unwrap_or_else(|| unanswered("apply")), tables: Vec::new() });
    }
    let settings =
        merged.sources.remove(&name).ok_or_else(|| Error::NotFound(format!("there is no source {name:?}")))?;
    let objects =
        current_capture(&control.store.plan().await?, &name).map(|id| control.store.installation.source_objects(&id));
    let preflight = SourcePreflight {
        source: name,
        settings,
        objects,
        subscriptions: vec![TableRequest::default()],
        lists_tables: true,
    };
    Ok(match control.store.inquire(Service::Capture, &preflight).await? {
        Some(Inspection { fault, tables, .. }) => {
            Probed { findings: fault.iter().map(ToString::to_string).collect(), tables }
        }
        None => Probed { findings: unanswered("capture"), tables: Vec::new() },
    })
}

pub(crate) async fn run_checks(control: &Control, query: CheckQuery) -> Result<Checked, Error> {
    const AT_ONCE: usize = 8;
    let ignored = query.ignored().map_err(|why| Error::Malformed(format!("ignore: {why}")))?;
    let definitions = control.store.definitions().await?;
    let plan = control.store.plan().await?;
    let mut findings = Vec::new();
    let streams: Vec<_> = plan.streams.iter().filter(|stream| !stream.ending).collect();
    let read = |name: &&String| plan.captures.iter().any(|capture| capture.source == **name && !capture.ending);
    for (source, answer) in
        control.inquire(&definitions, definitions.sources.keys().filter(read).collect::<Vec<_>>().into_iter()).await?
    {
        let Some(inspection) = answer else {
            let message = format!("source {source} was not examined: no capture service answered. Start one.");
            findings.push(Code::NotExamined.finding(message));
            continue;
        };
        let source_findings =
            inspection.fault.iter().map(|fault| Code::SourceUnusable.finding(fault)).chain(inspection.risks);
        findings.extend(source_findings.map(|finding| finding.about(format!("source {source}"))));
        // Capture reports these findings only at its next poll.
        for reported in inspection.findings.into_iter().filter(|reported| !reported.fatal) {
            let named = streams.iter().filter(|stream| stream.subscription == reported.subscription);
            let named =
                named.filter(|stream| plan.capture(&stream.capture).is_some_and(|capture| capture.source == source));
            findings.extend(named.map(|stream| reported.finding.clone().about(stream.name())));
        }
    }
    for streams in streams.chunks(AT_ONCE) {
        findings.extend(try_join_all(streams.iter().map(|stream| check_stream(control, stream))).await?.concat());
    }
    for stream in read_status(control).await?.streams {
        let name = stream.name();
        let state = match (stream.state, &stream.error) {
            (State::Lost, Some(error)) => Some(Code::StreamLost.finding(error)),
            (State::Stopped, Some(error)) => Some(Code::StreamStopped.finding(error)),
            (State::Paused, _) => Some(
                Code::StreamPaused.finding(format!("it is paused, so its queue grows. Run `millrace resume {name}`.")),
            ),
            _ => None,
        };
        findings.extend(state.into_iter().chain(stream.findings).map(|finding| finding.about(&name)));
    }
    for switchover in plan.switchovers.iter().filter(|switchover| switchover.has_retired()) {
        let forced =
            |finding: &Finding| Code::SwitchoverForced.finding(format!("it was switched over despite this: {finding}"));
        findings.extend(switchover.obstacles.iter().map(|finding| forced(finding).about(switchover.name())));
    }
    let mut seen = std::collections::HashSet::new();
    findings.retain(|finding| !ignored.contains(&finding.code) && seen.insert(finding.message.clone()));
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    Ok(Checked { findings })
}
