//! Spreads work over the instances that can do it. A holder hands its lease on; none is ever taken from a live one.

use std::collections::HashSet;

use millrace_model::{Id, Result};
use serde::Deserialize;

use crate::{InTime, Node, Scope, Service, Work, decode};

/// A live instance of one service.
#[derive(Deserialize)]
pub(crate) struct OtherInstance {
    name: String,
    scope: Scope,
    holds: Vec<Id>,
}

/// The moves that a holder has made. It makes each once, so work settles where it does not fail.
pub(crate) type Moves = HashSet<(Id, String)>;

/// The next piece of `running` work to hand on, and to whom: one that keeps failing here, or one that evens out the
/// load.
pub(crate) fn choose<'a>(
    service: Service,
    name: &str,
    running: &[(&'a Work, bool)],
    others: &'a [OtherInstance],
    made: &Moves,
) -> Option<(&'a Id, &'a str)> {
    let held = &others.iter().find(|other| other.name == name)?.holds;
    let moves = running.iter().filter(|(work, _)| held.contains(&work.id)).flat_map(|&(work, is_failing)| {
        let is_eligible = move |other: &&OtherInstance| {
            other.name != name
                && work.is_within(service, &other.scope)
                && !made.contains(&(work.id.clone(), other.name.clone()))
                && (is_failing || other.holds.len() + 1 < held.len())
        };
        others.iter().filter(is_eligible).map(move |other| (work, other))
    });
    moves.min_by_key(|(_, other)| other.holds.len()).map(|(work, other)| (&work.id, other.name.as_str()))
}

impl Node {
    pub(crate) async fn other_instances(&self, service: Service) -> Result<Vec<OtherInstance>> {
        let query = sqlx::query_scalar(
            "SELECT to_json(ARRAY(SELECT json_build_object('name', name, 'scope', scope,
                     'holds', ARRAY(SELECT work FROM leases WHERE service = $1 AND instance = name))
                 FROM instances JOIN live_instances live USING (name) WHERE $1 = ANY (live.services) AND scope IS NOT NULL))::text",
        );
        let json: String =
            query.bind(service.name()).fetch_one(&self.store.pool()).in_time(&self.store, "read the store").await?;
        decode(&json)
    }

    /// Hands a lease to another instance. Its worker here must have been dropped.
    pub(crate) async fn hand_over(&self, service: Service, work: &Id, to: &str) -> Result<()> {
        let query = sqlx::query("UPDATE leases SET instance = $4 WHERE service = $1 AND work = $2 AND instance = $3");
        let query = query.bind(service.name()).bind(work.as_str()).bind(&self.name).bind(to);
        query.execute(&self.store.pool()).in_time(&self.store, "write to the store").await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_moves_to_the_idlest_instance_that_takes_it_and_only_once() {
        let work = |end: &str| Work { id: Id::random(), label: String::new(), revision: 1, end: end.into() };
        let near = work("near");
        let far = work("far");
        let other = |name: &str, takes: &[&str], holds: &[&Work]| OtherInstance {
            name: name.into(),
            scope: Scope { sources: Vec::new(), destinations: takes.iter().map(ToString::to_string).collect() },
            holds: holds.iter().map(|work| work.id.clone()).collect(),
        };
        let others =
            [other("own", &[], &[&near, &far]), other("busy", &[], &[&work("x")]), other("idle", &["far"], &[])];
        let next = |is_failing, made: &Moves| {
            choose(Service::Apply, "own", &[(&near, false), (&far, is_failing)], &others, made)
        };
        assert_eq!(next(false, &Moves::new()), Some((&far.id, "idle")));
        let made = [(far.id.clone(), "idle".to_owned())].into();
        assert_eq!((next(false, &made), next(true, &made)), (None, Some((&far.id, "busy"))));
    }
}
