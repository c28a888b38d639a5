//! Asks destinations whether they could take the streams that definitions call for.

use futures_util::future::try_join_all;
use millrace_config::Definitions;
use millrace_connector::{About, DestinationQuestion, Inspection, Preflight};
use millrace_model::{Code, Finding, settings::LoadMode};
use millrace_store::{Plan, Service};

use crate::{Control, Error, due::due_streams};

/// One preflight for each of a source's streams to a database or a broker, with the name of its destination.
pub fn preflights(
    definitions: &Definitions,
    plan: &Plan,
    source: &str,
    inspection: &Inspection,
) -> Vec<(String, Preflight)> {
    let due = due_streams(definitions, plan).into_iter();
    // Members of a peer group are sources, and are examined as such.
    let due = due.filter(|due| due.source == source && due.peer.is_none() && !due.row_rules.dry_run);
    let due = due.filter(|due| due.settings.url.is_database() || due.settings.url.is_kafka());
    due.map(|due| {
        let stream = plan.streams.iter().find(|stream| !stream.ending && due.is(stream));
        let planned = Preflight {
            name: format!("{}/{}", due.subscription, due.destination),
            stream: stream.map(|stream| stream.id.clone()),
            tables: inspection.targets.get(&due.subscription).cloned().unwrap_or_default(),
            is_loaded: due.row_rules.load == LoadMode::Auto,
            origin: due.row_rules.origin,
            source: inspection.database.clone(),
            settings: due.settings,
        };
        (due.destination, planned)
    })
    .collect()
}

/// Finds new streams that would fill the same table. The destination cannot tell, as it has no trace of them yet.
fn clashes(planned: &[(String, Preflight)]) -> Vec<Finding> {
    let is_new = |preflight: &&Preflight| preflight.stream.is_none() && preflight.settings.url.is_database();
    let new: Vec<&Preflight> = planned.iter().map(|(_, preflight)| preflight).filter(is_new).collect();
    let pairs = new.iter().enumerate().flat_map(|(at, one)| new[..at].iter().map(move |other| (*one, *other)));
    let clash = |(one, other): (&Preflight, &Preflight)| {
        let may_share = one
            .origin
            .as_ref()
            .zip(other.origin.as_ref())
            .is_some_and(|(a, b)| a.column == b.column && a.source != b.source);
        let is_one_place = one.settings.url.without_password() == other.settings.url.without_password();
        let table = one.tables.iter().find(|table| is_one_place && !may_share && other.tables.contains(table))?;
        let message = format!(
            "the stream {} would also fill {table}. Exclude the table from one of the two subscriptions.",
            other.name
        );
        Some(Code::TableShared.finding(message).about(&one.name))
    };
    pairs.filter_map(clash).collect()
}

/// `None` if no apply service has answered.
pub(crate) async fn try_destination(
    control: &Control,
    destination: &str,
    planned: &Preflight,
) -> Result<Option<Vec<Finding>>, Error> {
    let question =
        DestinationQuestion { destination: destination.into(), about: About::Planned(planned.clone().into()) };
    Ok(control.store.inquire(Service::Apply, &question).await?)
}

pub(crate) async fn try_destinations(
    control: &Control,
    planned: &[(String, Preflight)],
) -> Result<Vec<Finding>, Error> {
    const AT_ONCE: usize = 8;
    let mut findings = clashes(planned);
    for chunk in planned.chunks(AT_ONCE) {
        let answers =
            try_join_all(chunk.iter().map(|(destination, preflight)| try_destination(control, destination, preflight)))
                .await?;
        for ((_, preflight), answer) in chunk.iter().zip(answers) {
            findings.extend(
                answer.unwrap_or_else(|| vec![unanswered()]).into_iter().map(|finding| finding.about(&preflight.name)),
            );
        }
    }
    Ok(findings)
}

pub(crate) fn unanswered() -> Finding {
    Code::NotExamined.finding("its destination was not examined: no apply service answered. Start one.")
}
