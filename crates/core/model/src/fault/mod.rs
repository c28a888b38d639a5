//! Errors, each with a stable code, a cause and a remedy.

mod code;

use std::fmt;

pub use code::FaultCode;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Fault> = std::result::Result<T, E>;

/// What it takes to get past a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The fault goes away by itself, so the work is retried.
    #[serde(rename = "passing")]
    Transient,
    /// A person must correct a setting or a privilege. Retrying meanwhile is cheap and harmless.
    Setup,
    /// A person must decide, and nothing is retried until they have.
    Blocked,
    /// Changes are gone, and only a load brings them back.
    Lost,
}

/// Logic and tests go by `code` and `sqlstate`, never by the wording.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    #[serde(default)]
    pub code: FaultCode,
    /// The code's severity. It is stored, so that a version that lacks the code still knows it.
    pub severity: Severity,
    /// The SQLSTATE, if a server has reported the error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sqlstate: Option<Sqlstate>,
    pub cause: String,
    pub remedy: String,
    /// The command that makes the stream go on after the remedy. A remote site has other commands, and replaces it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub next_step: String,
    /// The transaction that cannot be delivered, if one is to blame.
    pub sequence: Option<u64>,
    /// `resume --force` could get past the transaction.
    #[serde(default)]
    pub can_force: bool,
}

/// The five characters by which SQL databases name a kind of error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sqlstate([u8; 5]);

impl fmt::Display for Sqlstate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}

impl Fault {
    pub fn new(code: FaultCode, cause: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self {
            code,
            severity: code.severity(),
            sqlstate: None,
            cause: printable(&cause.to_string()),
            remedy: printable(&remedy.to_string()),
            next_step: String::new(),
            sequence: None,
            can_force: false,
        }
    }

    /// For a task or a channel of this process that has ended early.
    pub fn interrupted(cause: impl fmt::Display) -> Self {
        FaultCode::Interrupted.fault(cause)
    }

    /// `lock` completes "waiting for ...".
    pub fn lock_wait(lock: impl fmt::Display) -> Self {
        Self::new(FaultCode::LockWait, lock, "Millrace tries again and again, without keeping others waiting.")
    }

    /// Says where or during what the fault arose.
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { cause: printable(&format!("{context}: {}", self.cause)), ..self }
    }

    pub fn with_remedy(self, remedy: impl fmt::Display) -> Self {
        Self { remedy: printable(&remedy.to_string()), ..self }
    }

    pub fn with_sqlstate(self, sqlstate: Option<&str>) -> Self {
        Self { sqlstate: sqlstate.and_then(|text| text.as_bytes().try_into().ok()).map(Sqlstate), ..self }
    }

    pub fn with_next_step(self, next_step: impl fmt::Display) -> Self {
        Self { next_step: printable(&next_step.to_string()), ..self }
    }

    /// Gives a blocked fault `millrace resume` as its next step, unless it has one already.
    pub fn then_resume(self, stream: &str) -> Self {
        if self.severity == Severity::Blocked && self.next_step.is_empty() {
            self.with_next_step(format!("Then run `millrace resume {stream}`."))
        } else {
            self
        }
    }

    pub fn is_transient(&self) -> bool {
        self.severity == Severity::Transient
    }

    pub fn is_blocked(&self) -> bool {
        self.severity == Severity::Blocked
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}", self.cause.trim_end_matches('.'), self.code)?;
        if let Some(sqlstate) = self.sqlstate {
            write!(f, ", SQLSTATE {sqlstate}")?;
        }
        f.write_str("]")?;
        let mut separator = ". ";
        for sentence in [&self.remedy, &self.next_step].into_iter().filter(|sentence| !sentence.is_empty()) {
            write!(f, "{separator}{sentence}")?;
            separator = " ";
        }
        Ok(())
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
