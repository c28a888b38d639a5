//! Sources, destinations and subscriptions, as users write them.

mod file;
mod mask_key;
mod merge;
mod rules;
mod validate;

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, de::Error};

pub use file::{LARGEST_FILE, explain};
pub use mask_key::MaskKey;
pub use merge::{Action, Difference};
pub use rules::{Consolidate, Ddl, DdlRules, Rule, Rules};
pub use validate::{Invalid, nearest};

use crate::{
    Pattern, Selection, Url,
    binding::{Origin, Shaping},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    pub url: Url,
    /// Go on although someone else's `FOR ALL TABLES` publication will take in the signal table.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow_all_tables_publication: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resend_window: ResendWindow,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    pub url: Url,
    #[serde(default, skip_serializing_if = "is_default")]
    pub agents: Agents,
    /// Its new streams start paused.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_conflict: OnConflict,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ddl: Ddl,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resend_window: ResendWindow,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    pub mask_key: Option<MaskKey>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dry_run: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rules: Rules,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnConflict {
    #[default]
    Stop,
    Force,
    Ignore,
}

/// How many connections may write one stream side by side.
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
        let wrong =
            || D::Error::custom(format!("write agents as a whole number from 1 to {}, without quotes", Self::MOST));
        number.map(Self).ok_or_else(wrong)
    }
}

/// How a stream comes by the rows that were there before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoadMode {
    #[default]
    Auto,
}

/// How long finished entries stay in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResendWindow(#[serde(with = "humantime_serde")] pub Duration);

impl Default for ResendWindow {
    fn default() -> Self {
        Self(Duration::from_secs(600))
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Source {
    pub fn new(url: Url) -> Self {
        Self { url, allow_all_tables_publication: false, resend_window: ResendWindow::default() }
    }
}

impl Destination {
    pub fn new(url: Url) -> Self {
        let (agents, on_conflict, ddl, resend_window) = Default::default();
        Self { url, agents, paused: false, on_conflict, ddl, resend_window }
    }
}

impl Subscription {
    /// Of every table.
    pub fn new(source: &str, destination: &str) -> Self {
        let destinations = vec![destination.into()];
        let (tables, exclude, load, consolidate, source_column, mask_key, dry_run, rules) = Default::default();
        Self {
            source: source.into(),
            destinations,
            tables,
            exclude,
            load,
            consolidate,
            source_column,
            mask_key,
            dry_run,
            rules,
        }
    }

    pub fn selection(&self) -> Selection {
        Selection { tables: self.tables.clone(), exclude: self.exclude.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Source,
    Destination,
    Subscription,
    RuleSet,
}

impl Kind {
    pub const ALL: [Kind; 4] = [Kind::Source, Kind::Destination, Kind::Subscription, Kind::RuleSet];

    /// Its name in files and routes.
    pub fn collection(self) -> &'static str {
        match self {
            Kind::Source => "sources",
            Kind::Destination => "destinations",
            Kind::Subscription => "subscriptions",
            Kind::RuleSet => "rule_sets",
        }
    }

    pub fn word(self) -> &'static str {
        self.collection().trim_end_matches('s')
    }
}

impl Definitions {
    /// Fit to show: with no passwords.
    pub fn masked(mut self) -> Self {
        self.sources.values_mut().for_each(|source| source.url = source.url.masked());
        self.destinations.values_mut().for_each(|to| to.url = to.url.masked());
        self.subscriptions.values_mut().for_each(|own| own.mask_key = own.mask_key.as_ref().map(MaskKey::masked));
        self
    }

    pub fn shaping(&self, subscription: &Subscription) -> Shaping {
        let filled = |rule: &Rule| {
            rule.rule_set.as_ref().and_then(|name| self.rule_sets.get(name)).cloned().unwrap_or_default().under(rule)
        };
        Shaping {
            rules: subscription.rules.iter().map(|(pattern, rule)| (pattern.clone(), filled(rule))).collect(),
            origin: subscription
                .source_column
                .clone()
                .map(|column| Origin { column, source: subscription.source.clone() }),
            mask_key: subscription.mask_key.clone(),
            consolidate: subscription.consolidate,
            dry_run: subscription.dry_run,
        }
    }

    pub fn uses_source(&self, name: &str) -> bool {
        self.subscriptions.values().any(|subscription| subscription.source == name)
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, kind: Kind, name: &str) -> bool {
        match kind {
            Kind::Source => self.sources.remove(name).is_some(),
            Kind::Destination => self.destinations.remove(name).is_some(),
            Kind::Subscription => self.subscriptions.remove(name).is_some(),
            Kind::RuleSet => self.rule_sets.remove(name).is_some(),
        }
    }
}
