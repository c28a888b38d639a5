//! The REST API, its document, and the pages that call it.

mod access;
mod caller;
mod catalog;
mod mailboxes;
mod pages;
mod routes;

pub use access::{Access, guarded};
use axum::{
    Json, Router,
    extract::DefaultBodyLimit,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
pub use mailboxes::Mailboxes;
use millrace_api::Problem;
use millrace_config::LARGEST_FILE;

use crate::{Control, Error, OpenQueues, error::problem};

fn reply(problem: Problem) -> Response {
    let status = StatusCode::from_u16(problem.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    (status, [(CONTENT_TYPE, "application/problem+json")], Json(problem)).into_response()
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        reply(self.into())
    }
}

impl Control {
    pub fn routes(self, queues: OpenQueues, mailboxes: Mailboxes) -> Router {
        let (routes, document) = routes::catalog(queues).finish();
        routes
            .route("/openapi.json", get(([(CONTENT_TYPE, "application/json")], format!("{document:#}"))))
            .merge(pages::routes())
            .merge(mailboxes::routes(self.clone(), mailboxes))
            .fallback(async || {
                reply(problem(404, "there is no such route; /v1/status is one, and /docs/ lists them all"))
            })
            .method_not_allowed_fallback(async || reply(problem(405, "this route does not take that method")))
            .layer(DefaultBodyLimit::max(LARGEST_FILE))
            .with_state(self)
    }
}
