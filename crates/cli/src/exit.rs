//! Exit statuses: 0 fine, 1 the answer is no, 2 wrong usage or invalid definitions, 3 not carried out.

use std::{fmt::Display, io::Write, process::ExitCode};

use millrace_api::Problem;
use millrace_model::Fault;

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) struct Failure {
    status: u8,
    pub message: String,
}

impl Failure {
    /// An empty message is for a command that has already printed its answer.
    pub(crate) fn no(message: impl Display) -> Self {
        Self { status: 1, message: message.to_string() }
    }

    pub(crate) fn usage(message: impl Display) -> Self {
        Self { status: 2, message: format!("error: {message}") }
    }

    pub(crate) fn could_not(message: impl Display) -> Self {
        Self { status: 3, message: format!("error: {message}") }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Failure::could_not(fault)
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        match problem.status {
            400 | 404 | 413 | 422 => Failure::usage(problem.detail),
            _ => Failure::could_not(problem.detail),
        }
    }
}

impl From<millrace_control::Error> for Failure {
    fn from(error: millrace_control::Error) -> Self {
        Problem::from(error).into()
    }
}

/// Prints a line of a command's answer. A reader that has gone, such as `head`, is no error.
pub(crate) fn say(line: impl Display) {
    try_say(line);
}

/// Like `say`, but returns whether the write succeeded, so that an endless command can stop when its reader has gone.
pub(crate) fn try_say(line: impl Display) -> bool {
    writeln!(std::io::stdout(), "{line}").is_ok()
}

pub(crate) fn say_json(value: &impl serde::Serialize) {
    say(format!("{:#}", serde_json::json!(value)));
}

/// Prints a line that is not part of the answer, on standard error.
pub(crate) fn remark(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Prints a failure and returns the exit status. A service that logs JSON sets `in_log`, to log the failure instead.
pub(crate) fn report(outcome: Outcome, in_log: bool) -> ExitCode {
    let Err(Failure { status, message }) = outcome else { return ExitCode::SUCCESS };
    if in_log {
        tracing::error!("{}", message.trim_start_matches("error: "));
    } else if !message.is_empty() {
        remark(message);
    }
    ExitCode::from(status)
}
