use std::fmt;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Fault> = std::result::Result<T, E>;

/// What it takes to get past a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Goes away by itself: retry.
    Passing,
    /// Needs a person to mend a setting or privilege; looking again is cheap and harmless.
    Setup,
    /// Needs a person to decide; nothing is tried until they say so.
    Blocked,
    /// Changes are gone: needs a load.
    Lost,
}

/// An error, classified once by the response that it needs, with its cause and its remedy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub severity: Severity,
    pub cause: String,
    pub remedy: String,
    /// The transaction that cannot be delivered, if one is to blame.
    pub sequence: Option<u64>,
    /// Nothing is wrong: a rule has held a change back for a person to see to.
    #[serde(default)]
    pub held: bool,
    /// The work has given way to the holder of the lock that `cause` names.
    #[serde(default)]
    pub is_lock_wait: bool,
    /// `resume --force` could get past the transaction.
    #[serde(default)]
    pub can_force: bool,
}

impl Fault {
    pub fn new(severity: Severity, cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        let (cause, remedy) = (printable(&cause.to_string()), printable(&remedy.to_string()));
        Self { severity, cause, remedy, sequence: None, held: false, is_lock_wait: false, can_force: false }
    }

    pub fn passing(cause: impl fmt::Display) -> Self {
        Self::new(Severity::Passing, cause, "")
    }

    /// `lock` completes "waiting for ...".
    pub fn lock_wait(lock: impl fmt::Display) -> Self {
        let remedy = "Millrace tries again and again, without keeping others waiting.";
        Self { is_lock_wait: true, ..Self::new(Severity::Passing, lock, remedy) }
    }

    pub fn setup(cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self::new(Severity::Setup, cause, remedy)
    }

    pub fn blocked(cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self::new(Severity::Blocked, cause, remedy)
    }

    /// Says where or during what the fault arose.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.cause = printable(&format!("{context}: {}", self.cause));
        self
    }

    pub fn is_passing(&self) -> bool {
        self.severity == Severity::Passing
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.remedy.is_empty() {
            f.write_str(&self.cause)
        } else {
            write!(f, "{}. {}", self.cause.trim_end_matches('.'), self.remedy)
        }
    }
}

impl std::error::Error for Fault {}

/// Escapes control characters, so that users' text cannot forge a log line or steer a terminal.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}
