//! The streams that definitions call for.

use std::collections::BTreeMap;

use millrace_config::{Definitions, Destination, PeerGroup};
use millrace_model::{
    Id, Selection,
    binding::RowRules,
    peer::{Membership, Peer},
    settings::LoadMode,
};
use millrace_store::{Plan, StreamPlan};

/// A stream that the definitions call for.
pub(crate) struct Due {
    pub subscription: String,
    pub source: String,
    pub destination: String,
    pub selection: Selection,
    pub row_rules: RowRules,
    pub settings: Destination,
    pub peer: Option<Peer>,
}

pub(crate) fn due_streams(definitions: &Definitions, plan: &Plan) -> Vec<Due> {
    let mut all = Vec::new();
    for (name, subscription) in &definitions.subscriptions {
        let is_current = |(destination, _): &(String, Destination)| {
            !plan.switchovers.iter().any(|switchover| switchover.has_retired() && switchover.is_of(name, destination))
        };
        all.extend(definitions.destinations_of(subscription).into_iter().filter(is_current).map(
            |(destination, settings)| Due {
                subscription: name.clone(),
                source: subscription.source.clone(),
                destination,
                selection: subscription.selection(),
                row_rules: definitions.row_rules(subscription),
                settings,
                peer: None,
            },
        ));
    }
    all.extend(definitions.peer_groups.iter().flat_map(|(name, group)| group_streams(name, group, definitions, plan)));
    all
}

impl Due {
    /// A dry run has delivered nothing, so a stream that stops being one starts afresh. So does a member that comes back.
    pub(crate) fn is(&self, stream: &StreamPlan) -> bool {
        let numbers = |row_rules: &RowRules, peer: &Option<Peer>| {
            (row_rules.membership.as_ref().map(|membership| membership.member), peer.as_ref().map(|peer| peer.member))
        };
        (&stream.subscription, &stream.destination) == (&self.subscription, &self.destination)
            && stream.row_rules.dry_run == self.row_rules.dry_run
            && numbers(&stream.row_rules, &stream.orders.peer) == numbers(&self.row_rules, &self.peer)
    }
}

/// The group's present streams, each with its source's name.
fn streams_of<'p>(plan: &'p Plan, name: &'p str) -> impl Iterator<Item = (&'p String, &'p StreamPlan, &'p Membership)> {
    let streams = plan.streams.iter().filter(move |stream| stream.subscription == name && !stream.ending);
    streams.filter_map(|stream| {
        Some((&plan.capture(&stream.capture)?.source, stream, stream.row_rules.membership.as_ref()?))
    })
}

/// Members keep their numbers, and new ones get the next. Also returns those that are leaving.
fn memberships(name: &str, group: &PeerGroup, plan: &Plan) -> BTreeMap<String, Membership> {
    let mut all: BTreeMap<_, _> =
        streams_of(plan, name).map(|(source, _, membership)| (source.clone(), membership.clone())).collect();
    let (id, mut next) = all
        .values()
        .next()
        .map_or_else(|| (Id::random(), 0), |membership| (membership.group.clone(), membership.next_member));
    for source in &group.members {
        if all.get(source).is_none_or(|membership| membership.leaves_at.is_some()) {
            let is_free = |remainder: &u8| all.values().all(|membership| membership.remainder != *remainder);
            let remainder = (1..PeerGroup::MOST_MEMBERS as u8).find(is_free).unwrap_or(0);
            let had_data = next == 0 || group.load == LoadMode::None;
            let new = Membership {
                group: id.clone(),
                winner: group.winner,
                counters: Default::default(),
                member: next,
                next_member: 0,
                remainder,
                had_data,
                leads: false,
                leaves_at: None,
            };
            all.insert(source.clone(), new);
            next += 1;
        }
    }
    let leader = group.members.iter().map(|source| all[source].member).min();
    for (source, membership) in &mut all {
        membership.next_member = next;
        membership.leads = Some(membership.member) == leader;
        membership.counters = group.counters.clone();
        membership.leaves_at = (!group.members.contains(source)).then(|| membership.leaves_at.unwrap_or(plan.revision));
    }
    all
}

pub(crate) fn group_streams(name: &str, group: &PeerGroup, definitions: &Definitions, plan: &Plan) -> Vec<Due> {
    let all = memberships(name, group, plan);
    let due = |from: &String, to: &String, destination: String| Due {
        subscription: name.into(),
        source: from.clone(),
        destination,
        selection: group.selection(),
        row_rules: RowRules { membership: Some(all[from].clone()), ..RowRules::default() },
        settings: group.destination(&definitions.sources[to]),
        peer: Some(Peer {
            source: to.clone(),
            member: all[to].member,
            is_seeded: all[from].leads && !all[to].had_data,
        }),
    };
    // What a member has written before it left must reach all of the others.
    let leaving = streams_of(plan, name).filter_map(|(from, stream, _)| {
        let to = stream
            .orders
            .peer
            .as_ref()
            .filter(|to| all.get(&to.source).is_some_and(|membership| membership.member == to.member))?;
        let is_due = !group.members.contains(from) && group.members.contains(&to.source);
        is_due.then(|| due(from, &to.source, stream.destination.clone()))
    });
    group.streams().map(|(from, to, destination)| due(from, to, destination)).chain(leaving).collect()
}

/// The streams from members that are leaving.
pub(crate) fn leaving(plan: &Plan) -> impl Iterator<Item = (&StreamPlan, u64)> {
    let current = plan.streams.iter().filter(|stream| !stream.ending);
    current.filter_map(|stream| Some((stream, stream.row_rules.membership.as_ref()?.leaves_at?)))
}
