//! Why a request was not carried out.

use millrace_api::Problem;
use millrace_config::Invalid;
use millrace_model::{Fault, printable};

#[derive(Clone, Debug)]
pub enum Error {
    /// The request itself is wrong.
    Malformed(String),
    TooLarge(String),
    Invalid(Invalid),
    NotFound(String),
    /// The request does not fit the present state.
    NotNow(String),
    /// A definition is not as the request's `If-Match` or `If-None-Match` takes it to be.
    PreconditionFailed(String),
    Store(Fault),
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Error::Store(fault)
    }
}

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Error::Invalid(invalid)
    }
}

pub(crate) fn problem(status: u16, detail: &str) -> Problem {
    let title = axum::http::StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
    Problem {
        kind: "about:blank".into(),
        title: title.unwrap_or_default().into(),
        status,
        detail: printable(detail),
        invalid: None,
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Problem {
        match error {
            Error::Malformed(detail) => problem(400, &detail),
            Error::Invalid(invalid) => Problem { invalid: Some(invalid.clone()), ..problem(422, &invalid.to_string()) },
            Error::TooLarge(detail) => problem(413, &detail),
            Error::NotFound(detail) => problem(404, &detail),
            Error::NotNow(detail) => problem(409, &detail),
            Error::PreconditionFailed(detail) => problem(412, &detail),
            Error::Store(fault) => problem(503, &fault.to_string()),
        }
    }
}
