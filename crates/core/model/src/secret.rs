//! A setting that may be secret, such as the key of a subscription's masks.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    Fault, Result, Secrets,
    fault::FaultCode,
    url::{MASK, split_reference},
};

/// The value itself, or a reference to a secret. It prints hidden, but serializes in full, for the store.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl Secret {
    pub fn as_written(&self) -> &str {
        &self.0
    }

    fn secret(&self) -> Option<&str> {
        split_reference(self.0.trim())
            .filter(|(before, _, after)| before.is_empty() && after.is_empty())
            .map(|(_, name, _)| name)
    }

    pub fn is_malformed(&self) -> bool {
        self.0.is_empty() || self.secret().is_none() && self.0.contains("${")
    }

    pub fn masked(&self) -> Self {
        if Self(self.0.replace("{site}", "site")).secret().is_some() { self.clone() } else { Self(MASK.into()) }
    }

    pub fn is_mask(&self) -> bool {
        self.0 == MASK
    }

    pub fn resolve(&self, secrets: &dyn Secrets) -> Result<String> {
        let key = self.secret().map_or(Ok(self.0.clone()), |name| secrets.get(name))?;
        Some(key).filter(|key| !key.is_empty()).ok_or_else(|| {
            Fault::new(FaultCode::SecretMissing, format!("the secret {} is empty", self.0), "Give it a value.")
        })
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.masked().0)
    }
}
