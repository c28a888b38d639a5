use std::fmt;

use serde::{Deserialize, Serialize};

/// Tells apart installations, and things that reuse a name. Safe in slot, table and topic names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Id(String);

impl Id {
    pub fn random() -> Self {
        // The first twelve digits of a version 4 UUID are all random.
        Self(uuid::Uuid::new_v4().simple().to_string()[..12].to_owned())
    }

    pub fn from_stored(text: String) -> Self {
        Self(text)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One store and all that belongs to it. Names whatever it leaves in shared places.
#[derive(Clone, Debug)]
pub struct Installation(pub Id);

impl Installation {
    /// The name of a capture's slot, publication and signal table.
    pub fn source_objects(&self, capture: &Id) -> String {
        format!("millrace_{}_{capture}", self.0)
    }

    pub fn log_queue(&self, source: &str, capture: &Id) -> String {
        format!("{}.log.{source}.{capture}", self.0)
    }

    pub fn stream_queue(&self, subscription: &str, destination: &str, stream: &Id) -> String {
        format!("{}.stream.{subscription}.{destination}.{stream}", self.0)
    }

    pub fn comparison_queue(&self, subscription: &str, destination: &str, stream: &Id) -> String {
        format!("{}.diff.{subscription}.{destination}.{stream}", self.0)
    }

    pub fn load_queue(&self, subscription: &str, destination: &str, stream: &Id) -> String {
        format!("{}.load.{subscription}.{destination}.{stream}", self.0)
    }
}
