//! Peer groups: databases that all accept writes.

use millrace_model::{
    Pattern, Selection,
    peer::{Counters, Winner},
    rule::is_column_name,
    settings::{LoadMode, is_default},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Agents, Definitions, Destination, Kind, MaxBacklog, ResendWindow, Source, validate::undefined};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PeerGroup {
    /// Names of sources. The first holds the data at the start.
    pub members: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tables: Option<Vec<Pattern>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<Pattern>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub winner: Winner,
    /// The columns whose concurrent increments add up, by table.
    #[serde(default, skip_serializing_if = "is_default")]
    pub counters: Counters,
    #[serde(default, skip_serializing_if = "is_default")]
    pub load: LoadMode,
    #[serde(default, skip_serializing_if = "is_default")]
    pub agents: Agents,
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_backlog: MaxBacklog,
    #[serde(default, skip_serializing_if = "is_default")]
    pub trusted_owners: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resend_window: ResendWindow,
}

type Flaw = Option<(&'static str, String)>;

impl PeerGroup {
    /// The limit on a group's size, which is also the increment of its sequences.
    pub const MOST_MEMBERS: usize = 16;

    pub fn selection(&self) -> Selection {
        Selection { tables: self.tables.clone(), exclude: self.exclude.clone() }
    }

    /// Each pair of members that has a stream, with that stream's destination.
    pub fn streams(&self) -> impl Iterator<Item = (&String, &String, String)> {
        let pairs = self.members.iter().flat_map(|from| self.members.iter().map(move |to| (from, to)));
        pairs.filter(|(from, to)| from != to).map(|(from, to)| (from, to, format!("{from}-{to}")))
    }

    /// A member as the destination of a stream.
    pub fn destination(&self, member: &Source) -> Destination {
        let Self { agents, max_backlog, trusted_owners, resend_window, .. } = self.clone();
        Destination { agents, max_backlog, trusted_owners, resend_window, ..Destination::new(member.url.clone()) }
    }

    /// Why this group cannot replace `stored`. Members that resolved conflicts by different rules would diverge.
    pub(crate) fn flaw_as_successor(&self, stored: &Self) -> Flaw {
        let stay: Vec<&String> = stored.members.iter().filter(|name| self.members.contains(name)).collect();
        let anew = "remove the group while nothing is written, and define it again with load = \"none\"";
        if self.winner != stored.winner {
            Some(("winner", format!("winner cannot change; {anew}")))
        } else if stay.is_empty() {
            Some(("members", "none of its members would be left; remove the group first".into()))
        } else if self.winner == Winner::Primary && !self.members.iter().take(stay.len()).eq(stay) {
            Some(("members", format!("members keep their order, and new ones come last; for another order, {anew}")))
        } else {
            None
        }
    }
}

impl Definitions {
    /// The peer group that `source` is a member of, with the group's name.
    pub fn group_of(&self, source: &str) -> Option<(&String, &PeerGroup)> {
        self.peer_groups.iter().find(|(_, group)| group.members.iter().any(|member| member == source))
    }

    fn member_flaw(&self, group_name: &str, earlier: &[String], name: &String) -> Option<String> {
        let Some(source) = self.sources.get(name) else {
            return Some(undefined(Kind::Source, name, self.sources.keys()));
        };
        if earlier.contains(name) {
            Some(format!("{name:?} is listed twice; list it once"))
        } else if !source.url.is_postgres() {
            Some(format!("{name:?} is no PostgreSQL database, and only those can be members"))
        } else if let Some(twin) = earlier.iter().find(|other| self.sources[*other].url == source.url) {
            Some(format!("{twin:?} and {name:?} have the same URL; each member is a database of its own"))
        } else {
            let (other, _) = self.group_of(name).filter(|(other, _)| *other != group_name)?;
            Some(format!("{name:?} is a member of {other:?}, and a database can be in only one group"))
        }
    }

    pub(crate) fn group_flaw(&self, name: &str, group: &PeerGroup) -> Flaw {
        let members = &group.members;
        if self.subscriptions.contains_key(name) {
            return Some(("members", "a subscription has this name too; rename one of the two".into()));
        } else if !(2..=PeerGroup::MOST_MEMBERS).contains(&members.len()) {
            return Some(("members", format!("list 2 to {} members", PeerGroup::MOST_MEMBERS)));
        } else if let Some(why) = (0..members.len()).find_map(|at| self.member_flaw(name, &members[..at], &members[at]))
        {
            return Some(("members", why));
        }
        let streams: Vec<String> = group.streams().map(|(.., destination)| destination).collect();
        if let Some(twice) = streams.iter().find(|stream| streams.iter().filter(|other| other == stream).count() > 1) {
            Some(("members", format!("two streams would be called {name}/{twice}; rename a source")))
        } else if group.tables.as_ref().is_some_and(Vec::is_empty) {
            Some(("tables", "an empty list selects nothing; leave `tables` out to take every table".into()))
        } else if group.load == LoadMode::Manual {
            Some(("load", "members cannot be loaded manually while others write; use \"auto\" or \"none\"".into()))
        } else {
            let is_odd = group.counters.values().flatten().any(|column| !is_column_name(column));
            is_odd.then(|| ("counters", "a column's name has 1 to 63 bytes".into()))
        }
    }
}
