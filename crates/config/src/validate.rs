//! Validation of definitions beyond their syntax.

use std::fmt;

use millrace_model::{
    Pattern,
    rule::{Mode, Rule, Rules, is_column_name},
    settings::LoadMode,
    spelling::nearest,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Definitions, Kind, Subscription};

const LONGEST_NAME: usize = 63;

/// A mistake in one definition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Invalid {
    pub kind: Kind,
    pub name: String,
    pub key: Option<String>,
    /// The pattern of the subscription's rule at fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    pub message: String,
}

impl Invalid {
    pub fn new(kind: Kind, name: &str, key: Option<&str>, message: impl Into<String>) -> Self {
        Self { kind, name: name.into(), key: key.map(Into::into), rule: None, message: message.into() }
    }

    /// `why` starts with the rule's key at fault, if there is one.
    pub fn of_rule(subscription: &str, pattern: &Pattern, why: &str) -> Self {
        let key = why.split([':', ' ']).next();
        Self {
            rule: Some(pattern.to_string()),
            ..Self::new(Kind::Subscription, subscription, key, format!("the rule for {pattern}: {why}"))
        }
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}: {}", self.kind.word(), self.name, self.message)
    }
}

pub(crate) fn check_name(kind: Kind, name: &str) -> Result<(), Invalid> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(allowed) {
        return Ok(());
    }
    let message = format!(
        "a name has 1 to {LONGEST_NAME} of the characters a-z, A-Z, 0-9, _ and -, because Kafka topics are named after it"
    );
    Err(Invalid::new(kind, name, None, message))
}

pub(crate) fn undefined<'a>(kind: Kind, name: &str, known: impl Iterator<Item = &'a String>) -> String {
    let word = kind.word();
    match nearest(name, known.map(String::as_str)) {
        Some(near) => format!("it needs the {word} {name:?}, which is not defined; did you mean {near:?}?"),
        None => format!("it needs the {word} {name:?}; define that under [{}]", kind.collection()),
    }
}

impl Definitions {
    pub fn validate(&self) -> Result<(), Invalid> {
        for (name, source) in &self.sources {
            check_name(Kind::Source, name)?;
            source.check().map_err(|(key, message)| Invalid::new(Kind::Source, name, Some(key), message))?;
        }
        self.destinations.keys().try_for_each(|name| check_name(Kind::Destination, name))?;
        self.check_sites()?;
        for (name, subscription) in &self.subscriptions {
            check_name(Kind::Subscription, name)?;
            if let Some((key, message)) = self.flaw(subscription).or_else(|| self.slicing_flaw(subscription)) {
                return Err(Invalid::new(Kind::Subscription, name, Some(key), message));
            }
            let filled = self.row_rules(subscription).rules;
            for (pattern, rule) in &subscription.rules {
                let unknown = rule.rule_set.as_ref().filter(|set| !self.rule_sets.contains_key(*set));
                let unknown =
                    unknown.map(|set| format!("use: {}", undefined(Kind::RuleSet, set, self.rule_sets.keys())));
                let is_keyless = !filled[pattern].mask.is_empty() && subscription.mask_key.is_none();
                let keyless =
                    is_keyless.then(|| "mask: give the subscription a mask_key, such as \"${secret:mask}\"".to_owned());
                if let Some(why) =
                    unknown.or(keyless).or(rule.flaw()).or(self.mode_flaw(subscription, &filled, &filled[pattern]))
                {
                    return Err(Invalid::of_rule(name, pattern, &why));
                }
            }
        }
        for (name, group) in &self.peer_groups {
            check_name(Kind::PeerGroup, name)?;
            if let Some((key, message)) = self.group_flaw(name, group) {
                return Err(Invalid::new(Kind::PeerGroup, name, Some(key), message));
            }
        }
        for (name, rule) in &self.rule_sets {
            check_name(Kind::RuleSet, name)?;
            let nested = rule.rule_set.as_ref().map(|_| "a rule set cannot use another; repeat its keys".to_owned());
            if let Some(why) = nested.or(rule.flaw()) {
                return Err(Invalid::new(Kind::RuleSet, name, None, why));
            }
        }
        for (name, load) in &self.loads {
            check_name(Kind::Load, name)?;
            let (subscription, destination) = load
                .stream
                .split_once('/')
                .map_or((&*load.stream, None), |(subscription, destination)| (subscription, Some(destination)));
            let has_destination = |subscription: &Subscription| {
                destination
                    .is_none_or(|name| self.destinations_of(subscription).iter().any(|(known, _)| *known == name))
            };
            if !self.subscriptions.get(subscription).is_some_and(has_destination) {
                let message = format!("there is no stream {:?}; write SUBSCRIPTION/DESTINATION", load.stream);
                return Err(Invalid::new(Kind::Load, name, Some("stream"), message));
            }
        }
        Ok(())
    }

    /// `rule` is one of `rules`, which have their rule sets filled in.
    fn mode_flaw(&self, subscription: &Subscription, rules: &Rules, rule: &Rule) -> Option<String> {
        // Another pattern's rule may give its tables the mode.
        let is_given =
            |mode: Mode| rule.mode.map_or(rules.values().any(|other| other.mode() == mode), |given| given == mode);
        if let Some((key, mode)) = rule.keys_of_modes().find(|(_, mode)| !is_given(*mode)) {
            return Some(format!("{key}: it is only for mode = \"{}\"; say so, or leave it out", mode.name()));
        }
        let mode = rule.mode.filter(|mode| *mode != Mode::Mirror)?;
        if mode == Mode::Append && rules.values().all(|other| other.position_column.is_none()) {
            return Some("mode: \"append\" needs position_column, the column that numbers its rows".into());
        } else if subscription.load == LoadMode::Manual && !mode.is_copy() {
            return Some(format!(
                "mode: \"{}\" cannot be loaded manually; set load to \"auto\" or \"none\"",
                mode.name()
            ));
        }
        let mut destinations = subscription.destinations.iter().map(|name| (name, &self.destinations[name]));
        let (name, _) = destinations.find(|(_, to)| {
            to.is_for_consumers()
                || to.url.is_mailbox()
                || mode == Mode::Procedure && to.url.kind() == Some(millrace_model::UrlKind::Sqlite)
        })?;
        let lacking = if mode == Mode::Procedure { "procedures" } else { "tables that Millrace reaches" };
        Some(format!("mode: the destination {name} has no {lacking}; give it a subscription without this mode"))
    }

    fn flaw(&self, subscription: &Subscription) -> Option<(&'static str, String)> {
        let Subscription { source, destinations, tables, .. } = subscription;
        if !self.sources.contains_key(source) {
            return Some(("source", undefined(Kind::Source, source, self.sources.keys())));
        }
        if destinations.is_empty() {
            return Some(("destinations", "list at least one destination".into()));
        }
        for (index, name) in destinations.iter().enumerate() {
            if !self.destinations.contains_key(name) {
                return Some(("destinations", undefined(Kind::Destination, name, self.destinations.keys())));
            }
            if destinations[..index].contains(name) {
                return Some(("destinations", format!("{name:?} is listed twice; list it once")));
            }
        }
        if subscription.mask_key.as_ref().is_some_and(|key| key.is_malformed()) {
            return Some(("mask_key", "write mask_key as ${secret:NAME}, or as the key itself".into()));
        }
        if subscription.source_column.as_ref().is_some_and(|name| !is_column_name(name)) {
            return Some(("source_column", "a column's name has 1 to 63 bytes".into()));
        }
        let none = tables.as_ref().is_some_and(Vec::is_empty);
        none.then(|| ("tables", "an empty list selects nothing; leave `tables` out to take every table".into()))
    }
}
