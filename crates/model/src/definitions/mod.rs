//! Sources, destinations and subscriptions, as users write them.

mod ends;
mod file;
mod kafka;
mod merge;
mod modes;
mod peers;
mod rules;
mod schema;
mod secret;
mod sites;
mod validate;

use std::{collections::BTreeMap, num::NonZeroU16, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::Error};

pub use file::{LARGEST_FILE, explain};
pub use kafka::{Decimals, Format, Interval, KafkaOptions, Size, Topic};
pub use merge::{Action, Difference};
pub use modes::{AppendCheck, Mode, history};
pub use peers::{Counters, PeerGroup, Winner};
pub use rules::{Consolidate, Ddl, DdlRules, NewObjects, Rule, Rules};
pub use schema::json_schema;
pub use secret::Secret;
pub use sites::{Subscriber, Subscribers, Upload};
pub use validate::{Invalid, nearest};

use crate::{Pattern, Selection, Url};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Definitions {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sources: BTreeMap<String, Source>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub destinations: BTreeMap<String, Destination>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub subscriptions: BTreeMap<String, Subscription>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rule_sets: BTreeMap<String, Rule>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub loads: BTreeMap<String, NamedLoad>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub peer_groups: BTreeMap<String, PeerGroup>,
}

/// A load that operators and consumers can ask for by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NamedLoad {
    pub stream: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tables: Vec<Pattern>,
    #[serde(default, rename = "where", skip_serializing_if = "is_default")]
    pub filter: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Source {
    pub url: Url,
    /// Go on although someone else's `FOR ALL TABLES` publication will take in the signal table.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_all_tables_publication: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resend_window: ResendWindow,
    #[serde(default, skip_serializing_if = "is_default")]
    pub topic: Option<Topic>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: KafkaOptions,
    /// Whose messages to take, where several streams share the topic.
    #[serde(default, skip_serializing_if = "is_default")]
    pub subscription: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub skip_offsets: Vec<u64>,
    /// Connections for each load or comparison.
    #[serde(default, skip_serializing_if = "is_default")]
    pub load_readers: Agents,
    /// Bytes a second, for all of them together.
    #[serde(default, skip_serializing_if = "is_default")]
    pub load_rate: Option<Size>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    pub url: Url,
    #[serde(default, skip_serializing_if = "is_default")]
    pub agents: Agents,
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_backlog: MaxBacklog,
    /// The source's roles whose code may run with Millrace's rights there. `*` stands for all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trusted_owners: Vec<String>,
    /// Its new streams start paused.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_conflict: OnConflict,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ddl: Ddl,
    /// Its own triggers and foreign keys act on applied rows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fire_triggers: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub diff_every: Option<Interval>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resend_window: ResendWindow,
    #[serde(default, skip_serializing_if = "is_default")]
    pub topic: Option<Topic>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: Format,
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: KafkaOptions,
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_message_bytes: Option<Size>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_file_bytes: Option<Size>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub heartbeat: Option<Interval>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub schemas: Option<bool>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub partitions: Option<NonZeroU16>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub decimals: Decimals,
    #[serde(default, skip_serializing_if = "is_default")]
    pub transaction_metadata: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tombstones: Option<bool>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub flatten: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub defaults_for_nulls: Option<bool>,
    /// Whose rows it gets, of tables that have `subscribe_by`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub subscriber: Option<Subscriber>,
    /// Makes it a template: each of these is a destination, and stands for `{site}` in its URL and key.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sites: Option<Subscribers>,
    /// Signs a mailbox's messages.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key: Option<Secret>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub upload: Upload,
    #[serde(default, skip_serializing_if = "is_default")]
    pub send_every: Option<Interval>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Subscription {
    pub source: String,
    pub destinations: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tables: Option<Vec<Pattern>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<Pattern>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub load: LoadMode,
    #[serde(default, skip_serializing_if = "is_default")]
    pub consolidate: Consolidate,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_column: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mask_key: Option<Secret>,
    /// By default `hold` if anything is masked, and otherwise `send`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub new_objects: Option<NewObjects>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dry_run: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub messages: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub audit: AuditLevel,
    /// In place of its destinations' own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub subscriber: Option<Subscribers>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rules: Rules,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnConflict {
    #[default]
    Stop,
    Force,
    Ignore,
}

/// How many connections may work side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Agents(u8);

impl Agents {
    const MOST: u8 = 64;

    pub fn get(self) -> usize {
        self.0.into()
    }
}

impl Default for Agents {
    fn default() -> Self {
        Self(4)
    }
}

impl<'de> Deserialize<'de> for Agents {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = u8::deserialize(deserializer).ok().filter(|number| (1..=Self::MOST).contains(number));
        let wrong = || D::Error::custom(format!("write a whole number from 1 to {}, without quotes", Self::MOST));
        number.map(Self).ok_or_else(wrong)
    }
}

/// How a stream comes by the rows that were there before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LoadMode {
    #[default]
    Auto,
    /// An operator copies its first tables.
    Manual,
    /// The destination has them, or does not need them.
    None,
}

/// What the audit log says of each transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AuditLevel {
    #[default]
    Off,
    /// That it was assigned to a stream, delivered and completed.
    Delivery,
    /// Also that it was captured, and what rules filtered out.
    All,
}

/// How long finished entries stay in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResendWindow(#[serde(with = "humantime_serde")] pub Duration);

impl Default for ResendWindow {
    fn default() -> Self {
        Self(Duration::from_secs(600))
    }
}

/// How much may await delivery in one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MaxBacklog(pub Size);

impl Default for MaxBacklog {
    fn default() -> Self {
        Self(Size(50_000_000_000))
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A definition with these keys, and the defaults of the others.
fn with_defaults<T: serde::de::DeserializeOwned>(keys: serde_json::Value) -> T {
    serde_json::from_value(keys).expect("the other keys have defaults")
}

impl Source {
    pub fn new(url: Url) -> Self {
        with_defaults(serde_json::json!({ "url": url }))
    }
}

impl Destination {
    pub fn new(url: Url) -> Self {
        with_defaults(serde_json::json!({ "url": url }))
    }

    /// Whether it is topics or files, rather than tables.
    pub fn is_for_consumers(&self) -> bool {
        self.url.is_for_consumers()
    }
}

impl Subscription {
    /// Of every table.
    pub fn new(source: &str, destination: &str) -> Self {
        with_defaults(serde_json::json!({ "source": source, "destinations": [destination] }))
    }

    pub fn selection(&self) -> Selection {
        Selection { tables: self.tables.clone(), exclude: self.exclude.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Source,
    Destination,
    Subscription,
    RuleSet,
    Load,
    PeerGroup,
}

impl Kind {
    pub const ALL: [Kind; 6] =
        [Kind::Source, Kind::Destination, Kind::Subscription, Kind::RuleSet, Kind::Load, Kind::PeerGroup];

    /// Its name in files and routes.
    pub fn collection(self) -> &'static str {
        match self {
            Kind::Source => "sources",
            Kind::Destination => "destinations",
            Kind::Subscription => "subscriptions",
            Kind::RuleSet => "rule_sets",
            Kind::Load => "loads",
            Kind::PeerGroup => "peer_groups",
        }
    }

    pub fn word(self) -> &'static str {
        self.collection().trim_end_matches('s')
    }
}

impl Definitions {
    /// Fit to show: with no passwords.
    pub fn masked(mut self) -> Self {
        self.sources
            .values_mut()
            .for_each(|source| (source.url, source.options) = (source.url.masked(), source.options.masked()));
        self.destinations.values_mut().for_each(|to| (to.url, to.options) = (to.url.masked(), to.options.masked()));
        self.destinations.values_mut().for_each(|to| to.key = to.key.as_ref().map(Secret::masked));
        self.subscriptions.values_mut().for_each(|own| own.mask_key = own.mask_key.as_ref().map(Secret::masked));
        self
    }

    pub fn uses_source(&self, name: &str) -> bool {
        self.subscriptions.values().any(|subscription| subscription.source == name) || self.group_of(name).is_some()
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, kind: Kind, name: &str) -> bool {
        match kind {
            Kind::Source => self.sources.remove(name).is_some(),
            Kind::Destination => self.destinations.remove(name).is_some(),
            Kind::Subscription => {
                self.loads.retain(|_, load| load.stream.split('/').next() != Some(name));
                self.subscriptions.remove(name).is_some()
            }
            Kind::RuleSet => self.rule_sets.remove(name).is_some(),
            Kind::Load => self.loads.remove(name).is_some(),
            Kind::PeerGroup => self.peer_groups.remove(name).is_some(),
        }
    }
}
