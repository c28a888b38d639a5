//! What definitions say of slices and remote sites.

use std::{collections::BTreeMap, fmt};

use millrace_model::{
    Pattern, TableRef,
    rule::{Consolidate, Ddl, DdlRules},
    settings::LoadMode,
};
use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, value::MapAccessDeserializer},
};

use crate::{Definitions, Destination, Invalid, Kind, Subscription};

const PLACEHOLDER: &str = "{site}";
const MAX_SITES: usize = 5000;

/// Whose rows a destination gets, in the source's text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Subscriber(pub Vec<String>);

/// One subscriber for all destinations, or one for each name.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Subscribers {
    Listed(Subscriber),
    Named(BTreeMap<String, Subscriber>),
}

/// The tables that a site may change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "write true, false or a list of tables")]
pub enum Upload {
    All(bool),
    Tables(Vec<Pattern>),
}

impl Default for Upload {
    fn default() -> Self {
        Self::All(false)
    }
}

impl Upload {
    pub fn is_on(&self) -> bool {
        *self != Self::default()
    }

    pub fn takes(&self, table: &TableRef) -> bool {
        match self {
            Upload::All(all) => *all,
            Upload::Tables(patterns) => patterns.iter().any(|pattern| pattern.matches(table)),
        }
    }
}

struct Values;

impl<'de> serde::de::Visitor<'de> for Values {
    type Value = Subscribers;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value such as \"7\", or a list of values")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Subscribers, E> {
        match text.contains('\0') {
            true => Err(E::custom("a subscriber has no NUL")),
            false => Ok(Subscribers::Listed(Subscriber(vec![text.into()]))),
        }
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Subscribers, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Subscribers, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut list: A) -> Result<Subscribers, A::Error> {
        let mut values = Vec::new();
        while let Some(Subscriber(element)) = list.next_element()? {
            values.extend(element);
        }
        match values.is_empty() {
            true => Err(Error::custom("the list is empty; name at least one value")),
            false => Ok(Subscribers::Listed(Subscriber(values))),
        }
    }

    fn visit_map<A: serde::de::MapAccess<'de>>(self, map: A) -> Result<Subscribers, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(map)).map(Subscribers::Named)
    }
}

impl<'de> Deserialize<'de> for Subscribers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Values)
    }
}

impl<'de> Deserialize<'de> for Subscriber {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Subscribers::deserialize(deserializer)? {
            Subscribers::Listed(subscriber) => Ok(subscriber),
            Subscribers::Named(_) => Err(Error::custom("write a value such as \"7\", or a list of values")),
        }
    }
}

impl Destination {
    /// This destination or, if it is a template, one for each site. The error is for its key `sites`.
    pub fn each(&self, name: &str) -> Result<Vec<(String, Destination)>, String> {
        let sites: Vec<(&String, Subscriber)> = match &self.sites {
            None => return Ok(vec![(name.into(), self.clone())]),
            Some(Subscribers::Listed(list)) => {
                list.0.iter().map(|site| (site, Subscriber(vec![site.clone()]))).collect()
            }
            Some(Subscribers::Named(all)) => all.iter().map(|(site, subscriber)| (site, subscriber.clone())).collect(),
        };
        let url = String::from(self.url.clone());
        if !(1..=MAX_SITES).contains(&sites.len()) {
            return Err(format!("list 1 to {MAX_SITES} sites"));
        } else if !url.contains(PLACEHOLDER) && self.url.kind() != Some(millrace_model::UrlKind::Null) {
            return Err(format!(
                "each site needs a URL of its own; put {PLACEHOLDER} in it, as in mailbox:rep-{PLACEHOLDER}"
            ));
        } else if self.key.as_ref().is_some_and(|key| !key.as_written().contains(PLACEHOLDER)) {
            return Err(format!("each site needs a key of its own; write key = \"${{secret:rep_{PLACEHOLDER}}}\""));
        } else if self.subscriber.is_some() {
            return Err("it names each site's subscriber; leave `subscriber` out".into());
        }
        let template = Destination { sites: None, ..self.clone() };
        let site = |(site, subscriber): (&String, Subscriber)| {
            if !site.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
                return Err(format!(
                    "{site:?} cannot be part of a name; give each site one, as in sites = {{ north = {site:?} }}"
                ));
            }
            let destination = Destination {
                url: url.replace(PLACEHOLDER, site).try_into()?,
                key: self.key.as_ref().map(|key| key.as_written().replace(PLACEHOLDER, site).into()),
                subscriber: Some(subscriber),
                ..template.clone()
            };
            Ok((format!("{name}-{site}"), destination))
        };
        sites.into_iter().map(site).collect()
    }
}

impl Definitions {
    /// Every destination, with templates expanded.
    pub fn all_destinations(&self) -> impl Iterator<Item = (String, Destination)> {
        self.destinations.iter().flat_map(|(name, destination)| destination.each(name).unwrap_or_default())
    }

    /// The destinations of a subscription's streams, each with its effective subscriber.
    pub fn destinations_of(&self, subscription: &Subscription) -> Vec<(String, Destination)> {
        let listed = subscription.destinations.iter().filter_map(|name| self.destinations.get(name)?.each(name).ok());
        let mut all: Vec<_> = listed.flatten().collect();
        for (name, destination) in &mut all {
            let overriding = match &subscription.subscriber {
                Some(Subscribers::Listed(subscriber)) => Some(subscriber),
                Some(Subscribers::Named(each)) => each.get(name),
                None => None,
            };
            destination.subscriber = overriding.cloned().or(destination.subscriber.take());
        }
        all
    }

    /// No two destinations may share a name or a mailbox.
    pub(crate) fn check_sites(&self) -> Result<(), Invalid> {
        let mut taken = BTreeMap::new();
        for (defined, template) in &self.destinations {
            let invalid = |key, message| Invalid::new(Kind::Destination, defined, Some(key), message);
            for (name, destination) in template.each(defined).map_err(|why| invalid("sites", why))? {
                super::validate::check_name(Kind::Destination, &name)
                    .map_err(|error| invalid("sites", error.message))?;
                destination.check().map_err(|(key, message)| invalid(key, message))?;
                let mailbox =
                    destination.url.mailbox().map(|folder| ("url", format!("the mailbox {}", folder.to_lowercase())));
                for (key, what) in [("sites", format!("the name {name}"))].into_iter().chain(mailbox) {
                    if let Some(other) = taken.insert(what.clone(), defined) {
                        return Err(invalid(
                            key,
                            format!("{what} is already that of {other:?}; give each site its own"),
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    pub(crate) fn slicing_flaw(&self, subscription: &Subscription) -> Option<(&'static str, String)> {
        let row_rules = self.row_rules(subscription);
        let destinations = self.destinations_of(subscription);
        let from_topic = self.sources[&subscription.source].url.is_kafka();
        let unknown_destination = match &subscription.subscriber {
            Some(Subscribers::Named(each)) => {
                each.keys().find(|name| destinations.iter().all(|(known, _)| *known != **name))
            }
            _ => None,
        };
        let unnamed =
            destinations.iter().find(|(_, destination)| destination.subscriber.is_none() && row_rules.slices());
        let has_mailbox = destinations.iter().any(|(_, destination)| destination.url.is_mailbox());
        Some(if let Some(name) = unknown_destination {
            ("subscriber", format!("it has no destination {name:?}"))
        } else if let Some((name, _)) = unnamed {
            ("destinations", format!("with subscribe_by, {name} must say whose rows it gets, as subscriber = \"7\""))
        } else if from_topic && (row_rules.slices() || has_mailbox) {
            ("source", "subscribe_by and mailboxes need a postgres:// source".into())
        } else if row_rules.slices() && subscription.consolidate != Consolidate::Off {
            ("consolidate", "consolidate cannot go with subscribe_by; leave it out".into())
        } else if (row_rules.joins() || has_mailbox) && subscription.load != LoadMode::Auto {
            ("load", "mailboxes and subqueries in subscribe_by need a load by Millrace; leave `load` out".into())
        } else if let Some((name, _)) = destinations.iter().find(|(_, destination)| {
            destination.url.is_mailbox() && DdlRules::new(destination.ddl, &row_rules.rules).any(Ddl::Stop)
        }) {
            ("destinations", format!("ddl = \"stop\" cannot wait for a person at the site {name}; choose another rule"))
        } else if has_mailbox && subscription.source_column.is_some() {
            ("source_column", "a site cannot share its tables with another source".into())
        } else {
            return None;
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn defined(destination: &str, subscription: &str) -> Result<Vec<(String, Destination)>, String> {
        let all = Definitions::from_toml(&format!(
            "sources.hq.url = 'postgres://u@h/d'\n[destinations.rep]\n{destination}
             [subscriptions.field]\nsource = 'hq'\ndestinations = ['rep']\nrules.t.subscribe_by = 'rep'\n{subscription}"
        ))?;
        all.validate().map_err(|invalid| invalid.message)?;
        assert_eq!(Definitions::from_toml(&all.to_toml()).unwrap(), all);
        Ok(all.destinations_of(&all.subscriptions["field"]))
    }

    #[test]
    fn a_template_makes_a_destination_of_each_site_and_a_subscription_overrides_one() {
        let template = "url = 'mailbox:r{site}'\nkey = '${secret:r{site}}'\nsites = [1, 'b']";
        let sites = defined(template, "subscriber.rep-b = [2, '3']").unwrap();
        let shown = |(name, destination): &(String, Destination)| {
            let key = destination.key.as_ref().unwrap();
            let subscriber = destination.subscriber.as_ref().unwrap();
            format!("{name} {} {key:?} {}", destination.url, subscriber.0.join("+"))
        };
        let wanted = ["rep-1 mailbox:r1 ${secret:r1} 1", "rep-b mailbox:rb ${secret:rb} 2+3"];
        assert_eq!(sites.iter().map(shown).collect::<Vec<_>>(), wanted);
    }

    #[test]
    fn mistakes_name_their_remedy() {
        for (destination, subscription, expected) in [
            ("url = 'mailbox:a'", "", "must say whose rows"),
            ("url = 'mailbox:a'\nsites = [1, 2]", "", "put {site} in it"),
            ("url = 'mailbox:a{site}'\nsites = [1, 1]", "", "already that of"),
            ("url = 'mailbox:a{site}'\nsites = ['../x']", "", "cannot be part of a name"),
            ("url = 'mailbox:a{site}'\nsites = [1]\nkey = 'one for all'", "", "a key of its own"),
            ("url = 'mailbox:../a'\nsubscriber = 1", "", "mailbox:NAME"),
            ("url = 'mailbox:a'\nsubscriber = 1\nupload = true", "", "needs a key"),
            ("url = 'mailbox:a'\nsubscriber = []", "", "the list is empty"),
            ("url = 'null:'\nsubscriber = 1\nupload = true", "", "only for a mailbox"),
            ("url = 'null:'", "subscriber.other = 1", "no destination \"other\""),
        ] {
            let refusal = defined(destination, subscription).unwrap_err();
            assert!(refusal.contains(expected), "{refusal}");
        }
    }
}
