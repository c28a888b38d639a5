//! Asks destinations whether they could take the streams that definitions call for.

use futures_util::future::try_join_all;
use millrace_model::{
    Code, Finding,
    definitions::{Definitions, LoadMode},
    report::{About, DestinationInquiry, Inspection, Preflight},
};
use millrace_store::{Plan, Service};

use crate::{Control, Error, due::due_streams};

/// One for each of a source's streams to a database or a broker, with the name of its destination.
pub fn preflights(
    definitions: &Definitions,
    plan: &Plan,
    source: &str,
    inspection: &Inspection,
) -> Vec<(String, Preflight)> {
    let due = due_streams(definitions, plan).into_iter();
    // Members of a peer group are sources, and are examined as such.
    let due = due.filter(|due| due.source == source && due.peer.is_none() && !due.shaping.dry_run);
    let due = due.filter(|due| due.settings.url.is_database() || due.settings.url.is_kafka());
    due.map(|due| {
        let stream = plan.streams.iter().find(|own| !own.ending && due.is(own));
        let planned = Preflight {
            name: format!("{}/{}", due.subscription, due.destination),
            stream: stream.map(|stream| stream.id.clone()),
            tables: inspection.targets.get(&due.subscription).cloned().unwrap_or_default(),
            is_loaded: due.shaping.load == LoadMode::Auto,
            origin: due.shaping.origin,
            source: inspection.database.clone(),
            settings: due.settings,
        };
        (due.destination, planned)
    })
    .collect()
}

/// Two new streams have left no trace at their destination yet, by which it could tell.
fn clashes(planned: &[(String, Preflight)]) -> Vec<Finding> {
    let is_new = |it: &&Preflight| it.stream.is_none() && it.settings.url.is_database();
    let new: Vec<&Preflight> = planned.iter().map(|(_, own)| own).filter(is_new).collect();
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

impl Control {
    /// `None` if no apply service has answered.
    pub(crate) async fn try_destination(
        &self,
        destination: &str,
        planned: &Preflight,
    ) -> Result<Option<Vec<Finding>>, Error> {
        let inquiry =
            DestinationInquiry { destination: destination.into(), about: About::Planned(planned.clone().into()) };
        Ok(self.store.inquire(Service::Apply, &inquiry).await?)
    }

    pub(crate) async fn try_destinations(&self, planned: &[(String, Preflight)]) -> Result<Vec<Finding>, Error> {
        const AT_ONCE: usize = 8;
        let mut findings = clashes(planned);
        for some in planned.chunks(AT_ONCE) {
            let answers =
                try_join_all(some.iter().map(|(destination, own)| self.try_destination(destination, own))).await?;
            for ((_, own), answer) in some.iter().zip(answers) {
                findings.extend(
                    answer.unwrap_or_else(|| vec![unanswered()]).into_iter().map(|finding| finding.about(&own.name)),
                );
            }
        }
        Ok(findings)
    }
}

pub(crate) fn unanswered() -> Finding {
    Code::NotExamined.finding("its destination was not examined: no apply service answered. Start one.")
}
