//! What the services are to do: every capture and every stream, read in one snapshot.

use std::collections::{BTreeMap, BTreeSet};

use millrace_config::{Destination, Source};
use millrace_model::{
    Fault, Id, Installation, Pattern, Result, Selection,
    binding::RowRules,
    hold::HeldObjects,
    peer::{Membership, Peer},
    report::Orders,
    switchover::Switchover,
};
use serde::{Deserialize, Serialize};
use sqlx::PgExecutor;
use uuid::Uuid;

use crate::{InTime, Service, Store, decode, encode};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Plan {
    /// Follows the store's clock, so it never repeats, even after a restore. Orders and markers are numbered by it.
    pub revision: u64,
    pub captures: Vec<CapturePlan>,
    pub streams: Vec<StreamPlan>,
    /// Preflight requests that no capture has taken yet, each with its source's name.
    pub inquiries: Vec<(Uuid, String)>,
    /// The same for apply, each with its destination's name.
    pub stream_inquiries: Vec<(Uuid, String)>,
    pub comparisons: Vec<Pending>,
    /// The streams for which apply asks capture to compare, each with its round.
    pub exchanges: Vec<(Id, u64)>,
    pub switchovers: Vec<Switchover>,
}

/// A comparison that has not ended.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Pending {
    pub number: u64,
    pub stream: Id,
    #[serde(rename = "mends")]
    pub repairs: bool,
}

/// By subscription: the patterns of the rules that have matched a table.
pub type MatchedRules = BTreeMap<String, BTreeSet<Pattern>>;

/// A source, for as long as it has streams.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CapturePlan {
    pub id: Id,
    pub source: String,
    pub settings: Source,
    /// Rises when capture must start afresh.
    pub revision: u64,
    /// The last marker asked for.
    pub marker: u64,
    /// Rises when the routes are to be signalled again, for a stream that may have missed them.
    pub reroutes: u64,
    /// Rises when an operator agrees to a new slot in place of a lost one.
    pub renewals: u64,
    /// Why reading the source's log cannot resume, if it cannot.
    pub lost: Option<String>,
    pub held: HeldObjects,
    pub matched_rules: MatchedRules,
    pub ending: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamPlan {
    pub id: Id,
    pub capture: Id,
    pub subscription: String,
    pub destination: String,
    pub selection: Selection,
    #[serde(rename = "shaping")]
    pub row_rules: RowRules,
    pub settings: Destination,
    pub orders: Orders,
    /// Rises with each change to its settings or orders.
    pub revision: u64,
    /// Apply wants rows while this is beyond `load_served`.
    pub load_request: u64,
    pub load_served: u64,
    pub load_fault: Option<Fault>,
    pub ending: bool,
    pub source_cleared: bool,
    pub target_cleared: bool,
}

impl CapturePlan {
    pub fn new(source: &str, settings: Source) -> Self {
        Self {
            id: Id::random(),
            source: source.into(),
            settings,
            revision: 1,
            marker: 0,
            reroutes: 0,
            renewals: 0,
            lost: None,
            held: HeldObjects::new(),
            matched_rules: MatchedRules::new(),
            ending: false,
        }
    }

    pub fn rules_matched_in(&self, subscription: &str) -> BTreeSet<Pattern> {
        self.matched_rules.get(subscription).cloned().unwrap_or_default()
    }

    pub fn log_queue(&self, installation: &Installation) -> String {
        installation.log_queue(&self.source, &self.id)
    }
}

/// A stream that the definitions call for.
pub struct DueStream {
    pub subscription: String,
    pub source: String,
    pub destination: String,
    pub selection: Selection,
    pub row_rules: RowRules,
    pub settings: Destination,
    pub peer: Option<Peer>,
}

impl DueStream {
    /// A dry run has delivered nothing, so a stream that stops being one starts afresh. So does a member that comes back.
    pub fn is(&self, stream: &StreamPlan) -> bool {
        let numbers = |row_rules: &RowRules, peer: &Option<Peer>| {
            (row_rules.membership.as_ref().map(|membership| membership.member), peer.as_ref().map(|peer| peer.member))
        };
        (&stream.subscription, &stream.destination) == (&self.subscription, &self.destination)
            && stream.row_rules.dry_run == self.row_rules.dry_run
            && numbers(&stream.row_rules, &stream.orders.peer) == numbers(&self.row_rules, &self.peer)
    }
}

impl StreamPlan {
    pub fn new(
        capture: Id,
        subscription: &str,
        destination: &str,
        selection: Selection,
        settings: Destination,
    ) -> Self {
        Self {
            id: Id::random(),
            capture,
            subscription: subscription.into(),
            destination: destination.into(),
            selection,
            row_rules: RowRules::default(),
            orders: Orders { paused: settings.paused, ..Orders::default() },
            settings,
            revision: 1,
            load_request: 0,
            load_served: 0,
            load_fault: None,
            ending: false,
            source_cleared: false,
            target_cleared: false,
        }
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.subscription, self.destination)
    }

    pub fn stream_queue(&self, installation: &Installation) -> String {
        installation.stream_queue(&self.subscription, &self.destination, &self.id)
    }

    pub fn comparison_queue(&self, installation: &Installation) -> String {
        installation.comparison_queue(&self.subscription, &self.destination, &self.id)
    }

    /// The name that an instance's `--destination` is compared with.
    pub fn far_end(&self) -> &str {
        self.orders.peer.as_ref().map_or(&self.destination, |peer| &peer.source)
    }

    /// The stream's two ends, if it belongs to a peer group.
    pub fn members(&self) -> Option<(&Membership, &Peer)> {
        self.row_rules.membership.as_ref().zip(self.orders.peer.as_ref())
    }

    pub fn subscribers(&self) -> &[String] {
        self.settings.subscriber.as_ref().map_or(&[], |subscribers| &subscribers.0)
    }

    pub fn has_tables(&self) -> bool {
        (self.settings.url.is_database() || self.settings.url.is_mailbox()) && !self.row_rules.dry_run
    }

    /// Whether its destination has tables that can be compared with its source's.
    pub fn is_between_databases(&self, source: &CapturePlan) -> bool {
        self.has_tables() && self.settings.url.is_database() && source.settings.url.is_postgres()
    }

    pub fn load_queue(&self, installation: &Installation) -> String {
        installation.load_queue(&self.subscription, &self.destination, &self.id)
    }
}

impl Plan {
    pub fn capture(&self, id: &Id) -> Option<&CapturePlan> {
        self.captures.iter().find(|capture| capture.id == *id)
    }

    pub fn stream(&self, id: &Id) -> Option<&StreamPlan> {
        self.streams.iter().find(|stream| stream.id == *id)
    }

    /// The source's capture that is not ending.
    pub fn capture_of(&self, source: &str) -> Option<&CapturePlan> {
        self.captures.iter().find(|capture| capture.source == source && !capture.ending)
    }

    /// A peer group's streams, without those that are ending.
    pub fn streams_in<'a>(&'a self, group: &'a Id) -> impl Iterator<Item = (&'a StreamPlan, &'a Membership, &'a Peer)> {
        let current = self.streams.iter().filter(|stream| !stream.ending);
        let linked = current.filter_map(|stream| stream.members().map(|(from, to)| (stream, from, to)));
        linked.filter(move |(_, from, _)| from.group == *group)
    }

    /// A capture's streams, including those that are ending.
    pub fn streams_of<'a>(&'a self, capture: &'a Id) -> impl Iterator<Item = &'a StreamPlan> {
        self.streams.iter().filter(move |stream| stream.capture == *capture)
    }

    /// Whether another instance can take this work up at little cost. Files may be on this machine alone,
    /// and a load, a comparison or a switchover would start again.
    pub(crate) fn can_move(&self, service: Service, work: &Id) -> bool {
        let mut streams = self.streams.iter().filter(|stream| [&stream.id, &stream.capture].contains(&work));
        let is_busy = |stream: &StreamPlan| {
            stream.load_request > stream.load_served && stream.load_fault.is_none() && !stream.orders.paused
                || stream.orders.manual.is_some_and(|order| order.done.is_none())
                || self.comparisons_of(&stream.id).next().is_some()
        };
        let is_local = |stream: &StreamPlan| service == Service::Apply && stream.settings.url.file_name().is_some();
        !streams.any(|stream| is_busy(stream) || is_local(stream))
            && !self.switchovers.iter().any(Switchover::is_under_way)
    }

    pub fn comparisons_of<'a>(&'a self, stream: &'a Id) -> impl Iterator<Item = &'a Pending> {
        self.comparisons.iter().filter(move |pending| pending.stream == *stream)
    }

    pub(crate) async fn read(store: &Store, session: impl PgExecutor<'_>) -> Result<Self> {
        let json: String = sqlx::query_scalar(
            "SELECT json_build_object('revision', revision,
                'captures', ARRAY(SELECT to_json(c) FROM captures c ORDER BY source, id),
                'streams', ARRAY(SELECT to_json(s) FROM streams s ORDER BY subscription, destination, id),
                'inquiries', ARRAY(SELECT json_build_array(id, question -> 'source') FROM inquiries WHERE NOT taken AND question ? 'source'),
                'stream_inquiries', ARRAY(SELECT json_build_array(id, question -> 'destination') FROM inquiries WHERE NOT taken AND question ? 'destination'),
                'comparisons', ARRAY(SELECT json_build_object('number', number, 'stream', stream, 'mends', asked -> 'mends')
                                     FROM comparisons WHERE outcome IS NULL ORDER BY number),
                'exchanges', ARRAY(SELECT json_build_array(stream, round) FROM exchanges),
                'switchovers', ARRAY(SELECT body FROM switchovers ORDER BY body ->> 'guard'))::text
             FROM installation",
        )
        .fetch_one(session)
        .in_time(store, "read the store").await?;
        decode(&json)
    }
}

impl Store {
    pub async fn set_held_objects(&self, capture: &Id, held: &HeldObjects) -> Result<()> {
        let query = sqlx::query("UPDATE captures SET held = $2::jsonb WHERE id = $1");
        self.change_plan_by(query.bind(capture.as_str()).bind(encode(held))).await
    }

    pub async fn set_matched_rules(&self, capture: &Id, matched: &MatchedRules) -> Result<()> {
        let query = sqlx::query("UPDATE captures SET matched_rules = $2::jsonb WHERE id = $1");
        self.change_plan_by(query.bind(capture.as_str()).bind(encode(matched))).await
    }

    pub async fn plan(&self) -> Result<Plan> {
        Plan::read(self, &self.pool()).await
    }
}
