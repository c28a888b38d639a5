//! Members' numbers, and the streams between members.

use std::collections::BTreeMap;

use millrace_config::{Definitions, PeerGroup};
use millrace_model::{
    Id,
    binding::RowRules,
    peer::{Membership, Peer},
    settings::LoadMode,
};
use millrace_store::{DueStream, Plan, StreamPlan};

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

/// The streams that the group calls for.
pub fn group_streams(name: &str, group: &PeerGroup, definitions: &Definitions, plan: &Plan) -> Vec<DueStream> {
    let all = memberships(name, group, plan);
    let due = |from: &String, to: &String, destination: String| DueStream {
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

/// The streams from members that are leaving, each with the marker at which it ends.
pub fn leaving(plan: &Plan) -> impl Iterator<Item = (&StreamPlan, u64)> {
    let current = plan.streams.iter().filter(|stream| !stream.ending);
    current.filter_map(|stream| Some((stream, stream.row_rules.membership.as_ref()?.leaves_at?)))
}

/// The streams of the group `name` that start or end at `member`.
pub fn member_streams(plan: &Plan, name: &str, member: &str) -> Vec<Id> {
    let involves_member = |stream: &&StreamPlan| {
        let from = plan.capture(&stream.capture).map(|capture| &capture.source);
        let ends = stream.orders.peer.iter().flat_map(|to| [from, Some(&to.source)]);
        stream.subscription == name && ends.flatten().any(|end| end == member)
    };
    plan.streams.iter().filter(involves_member).map(|stream| stream.id.clone()).collect()
}
