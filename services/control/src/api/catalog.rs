//! Each route is declared once, with its types, for the router and for the OpenAPI document.

use std::{any::TypeId, net::SocketAddr};

use axum::{
    Router,
    body::Bytes,
    extract::{ConnectInfo, FromRequest, FromRequestParts, Path, Request, State},
    http::{Method, StatusCode, header::FROM},
    response::{IntoResponse, Response},
    routing::{MethodFilter, on},
};
use millrace_api::Problem;
use millrace_config::LARGEST_FILE;
use millrace_model::{printable, spelling::explain};
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value as Json, json};

use crate::{Control, Error, conditions::Conditions};

/// For a route without a query or without a body.
#[derive(Deserialize, JsonSchema)]
pub(crate) struct Nothing {}

pub(crate) struct Asked<Q, B> {
    /// The part of the path in braces.
    pub name: String,
    pub query: Q,
    pub body: B,
}

/// A reply, and what the document says of it.
pub(crate) trait Answer: IntoResponse {
    const STATUSES: &[&str] = &["200"];

    fn schema(generator: &mut SchemaGenerator) -> Json;
}

impl<T: serde::Serialize + JsonSchema> Answer for axum::Json<T> {
    fn schema(generator: &mut SchemaGenerator) -> Json {
        generator.subschema_for::<T>().into()
    }
}

pub(crate) trait Input: DeserializeOwned + JsonSchema + Send + 'static {}

impl<T: DeserializeOwned + JsonSchema + Send + 'static> Input for T {}

pub(crate) fn malformed(error: impl std::fmt::Display) -> Error {
    Error::Malformed(explain(&error.to_string()))
}

fn is_nothing<T: 'static>() -> bool {
    TypeId::of::<T>() == TypeId::of::<Nothing>()
}

/// Tokens have no names, so a caller is known by its address and by what it says in `From`.
fn actor(request: &Request) -> String {
    let said = request.headers().get(FROM).map(|value| String::from_utf8_lossy(value.as_bytes()));
    let said: String = said.as_deref().unwrap_or("api").chars().take(100).collect();
    let address = request.extensions().get::<ConnectInfo<SocketAddr>>().map(|info| format!(" at {}", info.ip()));
    printable(&said) + &address.unwrap_or_default()
}

/// An empty body is read as an empty object.
async fn read<Q: Input, B: Input>(request: Request, is_named: bool) -> Result<Asked<Q, B>, Error> {
    let (mut head, body) = request.into_parts();
    let query = serde_html_form::from_str(head.uri.query().unwrap_or_default()).map_err(malformed)?;
    let name =
        if is_named { Path::from_request_parts(&mut head, &()).await.map_err(malformed)?.0 } else { String::new() };
    let body =
        Bytes::from_request(Request::from_parts(head, body), &()).await.map_err(|error| match error.status() {
            StatusCode::PAYLOAD_TOO_LARGE => Error::TooLarge(format!("a request has at most {LARGEST_FILE} bytes")),
            _ => malformed(error),
        })?;
    let body =
        serde_json::from_slice(if body.is_empty() || is_nothing::<B>() { b"{}" } else { &body }).map_err(malformed)?;
    Ok(Asked { name, query, body })
}

pub(crate) struct Catalog {
    router: Router<Control>,
    paths: Json,
    generator: SchemaGenerator,
    /// Headings. Routes are added under the last.
    pub tags: Vec<&'static str>,
}

impl Catalog {
    pub(crate) fn new() -> Self {
        let settings =
            SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
        Self { router: Router::new(), paths: json!({}), generator: settings.into_generator(), tags: Vec::new() }
    }

    pub(crate) fn add<Q: Input, B: Input, A: Answer, F>(
        &mut self,
        method: Method,
        path: &str,
        summary: &str,
        run: impl Fn(Control, Asked<Q, B>) -> F + Clone + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<A, Error>> + Send + 'static,
    {
        let is_named = path.contains('{');
        let handler = move |State(control): State<Control>, request: Request| async move {
            let control = Control {
                conditions: Conditions::of(request.headers()),
                ..Control::new(control.store, &actor(&request)).with_connectors(control.connectors)
            };
            Ok::<Response, Error>(run(control, read(request, is_named).await?).await?.into_response())
        };
        let filter = MethodFilter::try_from(method.clone()).expect("it is a usual method");
        self.router = std::mem::take(&mut self.router).route(path, on(filter, handler));
        let query = Q::json_schema(&mut self.generator).into();
        let reply = A::schema(&mut self.generator);
        let body = (!is_nothing::<B>()).then(|| {
            let content = json!({ "application/json": { "schema": self.generator.subschema_for::<B>() } });
            json!({ "required": serde_json::from_str::<B>("{}").is_err(), "content": content })
        });
        let replies = A::STATUSES.iter().map(|status| (*status, json!({ "application/json": { "schema": reply } })));
        self.describe(method, path, summary, query, body, replies.collect());
    }

    /// For a route that another router serves, and that takes no input.
    pub(crate) fn mention(&mut self, path: &str, summary: &str, media_type: &str) -> &mut Json {
        self.describe(
            Method::GET,
            path,
            summary,
            Json::Null,
            None,
            vec![("200", json!({ media_type: { "schema": {} } }))],
        )
    }

    fn describe(
        &mut self,
        method: Method,
        path: &str,
        summary: &str,
        query: Json,
        body: Option<Json>,
        replies: Vec<(&str, Json)>,
    ) -> &mut Json {
        let named = path.split_once('{').map(|(_, name)| name.trim_end_matches('}'));
        let named =
            named.map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }));
        let asked = query["properties"].as_object().into_iter().flatten().map(|(name, schema)| {
            let required = query["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
            let description = schema["description"].as_str().unwrap_or_default();
            json!({ "name": name, "in": "query", "required": required, "description": description, "schema": schema })
        });
        let good = replies.into_iter().map(|(status, content)| {
            let description = if status == "202" { "It is under way, and Location names its job" } else { "Done" };
            (status.to_owned(), json!({ "description": description, "content": content }))
        });
        let bad = PROBLEMS
            .map(|(status, _)| (status.to_owned(), json!({ "$ref": format!("#/components/responses/{status}") })));
        let method = method.as_str().to_lowercase();
        let words = path.split(['/', '{', '}', '.']).filter(|word| !["", "v1"].contains(word));
        let operation = &mut self.paths[path][&method];
        *operation = json!({
            "operationId": words.fold(method, |id, word| id + "_" + word),
            "summary": summary,
            "tags": [self.tags.last()],
            "parameters": named.into_iter().chain(asked).collect::<Vec<_>>(),
            "responses": good.chain(bad).collect::<Map<_, _>>(),
        });
        if let Some(body) = body {
            operation["requestBody"] = body;
        }
        operation
    }

    /// The routes, and their document.
    pub(crate) fn finish(mut self) -> (Router<Control>, Json) {
        let content = json!({ "application/problem+json": { "schema": self.generator.subschema_for::<Problem>() } });
        let problems = PROBLEMS
            .map(|(status, meaning)| (status.to_owned(), json!({ "description": meaning, "content": content })));
        let document = json!({
            "openapi": "3.1.0",
            "info": {
                "title": "Millrace",
                "version": env!("CARGO_PKG_VERSION"),
                "description": "Database replication that keeps transactions whole. Say who you are in the header From, for the audit log.",
            },
            "security": [{ "token": [] }, {}],
            "tags": self.tags.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>(),
            "paths": self.paths,
            "components": {
                "schemas": self.generator.take_definitions(true),
                "responses": Map::from_iter(problems),
                "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            },
        });
        (self.router, document)
    }
}

const PROBLEMS: [(&str, &str); 9] = [
    ("400", "The request is malformed"),
    ("401", "The token is missing or wrong"),
    ("403", "The token is read-only, or the call comes from another user or another site's page"),
    ("404", "Nothing has that name"),
    ("409", "It does not fit the present state"),
    ("412", "A definition is not as If-Match or If-None-Match takes it to be"),
    ("413", "The body has more than 1 MiB"),
    ("422", "A definition is invalid"),
    ("503", "The store cannot be reached"),
];
