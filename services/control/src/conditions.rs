//! Conditional writes of definitions, as in RFC 9110.

use axum::http::{
    HeaderMap,
    header::{IF_MATCH, IF_NONE_MATCH},
};
use millrace_config::{Definitions, Kind};
use sha2::{Digest, Sha256};

use crate::Error;

/// The ETag of one definition, or of all, as replies show them. It therefore reveals nothing about a password.
pub(crate) fn entity_tag(shown: &impl serde::Serialize) -> String {
    let digest = Sha256::digest(serde_json::json!(shown).to_string());
    format!("\"{}\"", digest[..12].iter().map(|byte| format!("{byte:02x}")).collect::<String>())
}

#[derive(Clone, Default)]
pub(crate) struct Conditions {
    if_match: Option<String>,
    if_none_match: Option<String>,
    /// The one definition that the request is about. Without one, tags are those of the export.
    subject: Option<(Kind, String)>,
}

fn lists(header: &str, tag: Option<&String>) -> bool {
    tag.is_some_and(|tag| header.split(',').map(str::trim).any(|listed| listed == "*" || listed == tag))
}

impl Conditions {
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        let read = |name| {
            let values = headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
            Some(values.collect::<Vec<_>>()).filter(|values| !values.is_empty()).map(|values| values.join(","))
        };
        Self { if_match: read(IF_MATCH), if_none_match: read(IF_NONE_MATCH), subject: None }
    }

    pub(crate) fn set_subject(&mut self, kind: Kind, name: &str) {
        self.subject = Some((kind, name.to_owned()));
    }

    /// `new` are the definitions that the request brings.
    pub(crate) fn check(&self, stored: &Definitions, new: &Definitions) -> Result<(), Error> {
        let stored = stored.clone().masked();
        let (tag, subject) = match &self.subject {
            Some((kind, name)) => {
                (stored.collection(*kind).get(name).map(entity_tag), format!("the {} {name:?}", kind.word()))
            }
            None => (Some(entity_tag(&stored)), "the set of definitions".to_owned()),
        };
        let failed = |why: String| Err(Error::PreconditionFailed(why));
        if self.if_match.as_ref().is_some_and(|header| !lists(header, tag.as_ref())) {
            return failed(format!("{subject} has been changed or removed since it was read; read it again"));
        }
        match self.if_none_match.as_deref().map(str::trim) {
            Some("*") if self.subject.is_none() => {
                let is_there = |kind: Kind| {
                    let stored = stored.collection(kind);
                    Some((kind, new.collection(kind).into_keys().find(|name| stored.contains_key(name))?))
                };
                let taken = Kind::ALL.into_iter().find_map(is_there);
                taken.map_or(Ok(()), |(kind, name)| failed(format!("the {} {name:?} exists already", kind.word())))
            }
            Some(header) if lists(header, tag.as_ref()) => failed(format!("{subject} exists already")),
            _ => Ok(()),
        }
    }
}
