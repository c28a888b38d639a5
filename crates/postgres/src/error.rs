//! Sorts the errors of three drivers by the response that they need.

use millrace_model::{Fault, Result};
use sqlx::postgres::PgDatabaseError;

pub(crate) const UNIQUE_VIOLATION: &str = "23505";
pub(crate) const UNSUPPORTED: &str = "0A000";
pub(crate) const LOCK_NOT_AVAILABLE: &str = "55P03";
pub(crate) const OBJECT_IN_USE: &str = "55006";
pub(crate) const INSUFFICIENT_PRIVILEGE: &str = "42501";
pub(crate) const UNDEFINED_COLUMN: &str = "42703";
pub(crate) const DIVISION_BY_ZERO: &str = "22012";

/// An error as the server reported it. Without a code, the connection failed.
#[derive(Clone, Debug)]
pub struct DbError {
    pub code: Option<String>,
    pub message: String,
}

impl DbError {
    pub(crate) fn broken(cause: impl std::fmt::Display) -> Self {
        Self { code: None, message: cause.to_string() }
    }

    pub(crate) fn is(&self, code: &str) -> bool {
        self.code.as_deref() == Some(code)
    }

    pub(crate) fn is_missing_table(&self) -> bool {
        self.is("42P01") || self.is("3F000")
    }

    /// Only what is known to pass is retried: lost connections, deadlocks, shortages, shutdowns.
    pub(crate) fn is_passing(&self) -> bool {
        let passing = ["08", "40", "53", "57", "58030", OBJECT_IN_USE, LOCK_NOT_AVAILABLE, "25006"];
        self.code.as_ref().is_none_or(|code| passing.iter().any(|class| code.starts_with(class)))
    }

    /// `remedy` is for errors that need a person and are not about a privilege.
    pub(crate) fn fault(&self, doing: &str, remedy: &str) -> Fault {
        let cause = format!("could not {doing}: {}", self.message);
        if self.is_passing() {
            Fault::passing(cause)
        } else if self.is(INSUFFICIENT_PRIVILEGE) && self.message.contains("row-level security") {
            Fault::setup(cause, "Give Millrace's role BYPASSRLS, so that it sees and writes every row.")
        } else if self.is("22021") || self.is("22P05") {
            Fault::setup(
                cause,
                "A name or a value has no form in UTF-8, or in the destination's encoding. Give the destination the \
                 encoding UTF8, or correct it at the source; then run `millrace remove` and define the subscription again.",
            )
        } else if self.is(INSUFFICIENT_PRIVILEGE) && self.message.ends_with("schema millrace") {
            Fault::setup(cause, "Run GRANT USAGE, CREATE ON SCHEMA millrace TO Millrace's role.")
        } else if self.is(INSUFFICIENT_PRIVILEGE) {
            Fault::setup(cause, "Grant that to Millrace's role, or make it a member of the role that owns the object.")
        } else {
            Fault::setup(cause, remedy)
        }
    }
}

pub(crate) fn no_free_slots(detail: &str) -> Fault {
    Fault::setup(
        format!("the source has too few free replication slots ({detail})"),
        "Millrace needs one, and a second while a load starts. Drop an unused one with pg_drop_replication_slot, \
         or raise max_replication_slots and restart the server.",
    )
}

pub(crate) fn with_detail(code: &str, message: &str, detail: Option<&str>) -> String {
    /// Those of a null, a check or partition, and a view's check option.
    const SHOW_THE_ROW: [&str; 3] = ["23502", "23514", "44000"];
    const LONGEST: usize = 1000;
    // A whole row may hold what should not be in a log.
    let detail = detail.filter(|_| !SHOW_THE_ROW.contains(&code));
    let text = detail.map_or_else(|| message.to_owned(), |detail| format!("{message} ({detail})"));
    text.replace('\n', " ").chars().take(LONGEST).collect()
}

impl From<sqlx::Error> for DbError {
    fn from(error: sqlx::Error) -> Self {
        match error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>()) {
            Some(error) => Self {
                code: Some(error.code().to_owned()),
                message: with_detail(error.code(), error.message(), error.detail()),
            },
            None => Self::broken(error),
        }
    }
}

impl From<tokio_postgres::Error> for DbError {
    fn from(error: tokio_postgres::Error) -> Self {
        match (error.as_db_error(), std::error::Error::source(&error)) {
            (Some(error), _) => Self {
                code: Some(error.code().code().to_owned()),
                message: with_detail(error.code().code(), error.message(), error.detail()),
            },
            (None, Some(source)) => Self::broken(format!("{error}: {source}")),
            (None, None) => Self::broken(error),
        }
    }
}

impl From<std::io::Error> for DbError {
    fn from(error: std::io::Error) -> Self {
        Self::broken(error)
    }
}

pub trait Explain<T> {
    /// Completes "could not ...".
    fn doing(self, doing: &str) -> Result<T>;
}

impl<T, E: Into<DbError>> Explain<T> for Result<T, E> {
    fn doing(self, doing: &str) -> Result<T> {
        self.map_err(|error| error.into().fault(doing, "Remove that cause; Millrace then goes on by itself."))
    }
}
