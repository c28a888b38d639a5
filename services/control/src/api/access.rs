//! Who may call: whoever has a token or, where there is none, this user's programs and root's. Never another site's page.

use std::net::{IpAddr, SocketAddr};

use axum::{
    Router,
    extract::{ConnectInfo, Request, State},
    http::{
        HeaderMap, HeaderName, HeaderValue,
        header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE},
        uri::Authority,
    },
    middleware::{Next, from_fn_with_state},
    response::Response,
};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::{pages::is_page, reply};
use crate::error::problem;

#[derive(Clone)]
pub enum Access {
    Tokens {
        admin: String,
        reader: Option<String>,
    },
    /// With the loopback address that the API listens on.
    OwnUser(SocketAddr),
}

/// Probes stay open, so that an orchestrator needs no token.
pub fn guarded(routes: Router, access: Access) -> Router {
    routes.layer(from_fn_with_state(access, admit))
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}

/// Compares digests, so that timing does not reveal even the token's length.
pub(super) fn is_same(given: &str, token: &str) -> bool {
    Sha256::digest(given)[..].ct_eq(&Sha256::digest(token)[..]).into()
}

pub(super) fn bearer(headers: &HeaderMap) -> &str {
    let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, given)| given.trim())
}

fn is_mailbox(path: &str) -> bool {
    path == "/mailbox" || path.starts_with("/mailbox/")
}

fn is_probe(path: &str) -> bool {
    matches!(path, "/healthz" | "/readyz")
}

/// The caller and the listener, if it matters which user the caller is.
fn ends_to_check(access: &Access, request: &Request) -> Option<(Option<SocketAddr>, SocketAddr)> {
    let path = request.uri().path();
    let caller = request.extensions().get::<ConnectInfo<SocketAddr>>();
    match access {
        Access::OwnUser(listener) if !(is_probe(path) || is_mailbox(path) || path == "/metrics") => {
            Some((caller.map(|caller| caller.0), *listener))
        }
        _ => None,
    }
}

fn refusal(access: &Access, request: &Request) -> Option<(u16, &'static str)> {
    let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let path = request.uri().path();
    let host = header(HOST);
    if is_probe(path) {
        return None;
    }
    // A web page can make a browser call any address, but not hide where it came from.
    let is_foreign = header(ORIGIN)
        .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, site)| Some(site) != host))
        || header(HeaderName::from_static("sec-fetch-site"))
            .is_some_and(|site| matches!(site, "cross-site" | "same-site") && !is_page(path));
    if is_foreign {
        return Some((403, "the API answers no other site's web page, not even on loopback"));
    }
    // A site shows its own key there.
    if is_mailbox(path) {
        return None;
    }
    let Access::Tokens { admin, reader } = access else {
        let refusal = (403, "without a token, the API answers only programs that call it by a loopback address");
        return host.is_some_and(|host| !is_loopback(host)).then_some(refusal);
    };
    let given = bearer(request.headers());
    match (is_same(given, admin), reader.as_ref().is_some_and(|reader| is_same(given, reader))) {
        (true, _) => None,
        // A browser cannot send a token with a link. The page asks for it.
        _ if is_page(path) => None,
        (_, true) if path == "/v1/log" || path.starts_with("/v1/mailbox") => {
            Some((403, "this token may not see rows; give the one that the service has as --token"))
        }
        (_, true) if request.method().is_safe() || path == "/v1/wait" => None,
        (_, true) => Some((403, "this token is read-only; give the one that the service has as --token")),
        _ => Some((401, "the token is missing or wrong; give it with --token or MILLRACE_TOKEN")),
    }
}

async fn admit(State(access): State<Access>, request: Request, next: Next) -> Response {
    const OTHER_USER: &str = "without a token, the API answers only the user who runs Millrace, and root. \
        Run this as that user, or give the service and this command a --token";
    let mut refusal = refusal(&access, &request);
    if let Some((caller, listener)) = ends_to_check(&access, &request).filter(|_| refusal.is_none()) {
        let look = move || caller.is_some_and(|caller| super::caller::is_own_user(caller, listener));
        if !tokio::task::spawn_blocking(look).await.unwrap_or(false) {
            refusal = Some((403, OTHER_USER));
        }
    }
    let Some((status, why)) = refusal else { return next.run(request).await };
    let mut response = reply(problem(status, why));
    if status == 401 {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}
