//! Calls to the REST API.

use std::time::Duration;

use millrace_api::Problem;
use reqwest::{Method, RequestBuilder, header::FROM};
use serde::de::DeserializeOwned;

use crate::{
    args::ClientArgs,
    exit::{Failure, Outcome},
};

pub(crate) enum CallError {
    /// Nothing answered, or control cannot reach its store. Both may be transient.
    Unavailable(String),
    Refused(Box<Problem>),
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Unavailable(why) => Failure::could_not(why),
            CallError::Refused(problem) => (*problem).into(),
        }
    }
}

/// The operator's name, for the audit log.
pub(crate) fn operator() -> String {
    let user = std::env::var("USER").ok().filter(|user| !user.is_empty() && user.chars().all(|c| c.is_ascii_graphic()));
    user.map_or("command".into(), |user| format!("{user} by command"))
}

pub(crate) struct Client {
    http: reqwest::Client,
    base: reqwest::Url,
    token: Option<String>,
}

impl Client {
    pub(crate) fn new(args: &ClientArgs) -> Outcome<Self> {
        let text = if args.api.contains("://") { args.api.clone() } else { format!("http://{}", args.api) };
        let base = reqwest::Url::parse(&format!("{}/", text.trim_end_matches('/')));
        let base = base.ok().filter(|url| matches!(url.scheme(), "http" | "https") && url.password().is_none());
        let base = base.ok_or_else(|| Failure::usage("--api: write a URL such as http://127.0.0.1:7480"))?;
        let mut http = reqwest::Client::builder()
            .no_proxy()
            .connect_timeout(Duration::from_secs(5))
            .timeout(Duration::from_secs(60));
        if let Some(path) = &args.api_ca {
            let unusable = |why: &dyn std::fmt::Display| {
                Failure::usage(format!("--api-ca: {} cannot be used: {why}", path.display()))
            };
            let pem = std::fs::read(path).map_err(|error| unusable(&error))?;
            let authorities =
                reqwest::Certificate::from_pem_bundle(&pem).ok().filter(|certificates| !certificates.is_empty());
            http = http.tls_certs_only(authorities.ok_or_else(|| unusable(&"it holds no certificate as PEM"))?);
        }
        Ok(Self { http: http.build().map_err(Failure::could_not)?, base, token: args.token.clone() })
    }

    /// Builds a request for a route outside `/v1`.
    pub(crate) fn at(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}{path}", self.base)).header(FROM, operator());
        self.token.iter().fold(request, RequestBuilder::bearer_auth)
    }

    pub(crate) fn get(&self, route: &str) -> RequestBuilder {
        self.at(Method::GET, &format!("v1/{route}"))
    }

    pub(crate) fn post(&self, route: &str, body: &impl serde::Serialize) -> RequestBuilder {
        self.at(Method::POST, &format!("v1/{route}")).json(body)
    }

    pub(crate) async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, CallError> {
        let foreign = |error| {
            CallError::Unavailable(format!(
                "what answers at {} is no Millrace API of this version ({error})",
                self.base
            ))
        };
        serde_json::from_slice(&self.bytes(request).await?).map_err(foreign)
    }

    pub(crate) async fn bytes(&self, request: RequestBuilder) -> Result<Vec<u8>, CallError> {
        let unavailable = |error: reqwest::Error| {
            let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source()).last();
            if let Some(cause) = cause.filter(|cause| cause.to_string().contains("certificate verify failed")) {
                let detail = format!(
                    "the certificate of {} is not accepted ({cause}). Give its authority with --api-ca, and a name that it lists with --api.",
                    self.base
                );
                let problem = Problem { kind: String::new(), title: String::new(), status: 502, detail, invalid: None };
                return CallError::Refused(problem.into());
            }
            CallError::Unavailable(format!(
                "no Millrace API answers at {} ({}). Start `millrace mirror` or `millrace serve`, or name its address with --api (https:// if it has --tls-cert).",
                self.base,
                cause.unwrap_or(&error)
            ))
        };
        let response = request.send().await.map_err(unavailable)?;
        if response.status().is_success() {
            return response.bytes().await.map(Vec::from).map_err(unavailable);
        }
        match response.json::<Problem>().await.map_err(unavailable)? {
            Problem { status: 503, detail, .. } => Err(CallError::Unavailable(detail)),
            problem => Err(CallError::Refused(problem.into())),
        }
    }
}
