//! Every route of the REST API.

use std::{collections::BTreeMap, marker::PhantomData, time::Duration};

use axum::{
    Json,
    http::{Method, StatusCode, header::LOCATION},
    response::{IntoResponse, Response},
};
use millrace_model::{
    api::{DefineOptions, DeleteOptions, Job, JobState},
    definitions::{Definitions, Kind, json_schema},
    request::Request,
};
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::catalog::{Answer, Asked, Catalog, Input, Nothing, malformed};
use crate::{Control, Error, OpenQueues, conditions::entity_tag};

const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// The job of a command, with 202 while that is running.
struct Started(Job);

impl IntoResponse for Started {
    fn into_response(self) -> Response {
        let status = if self.0.state == JobState::Running { StatusCode::ACCEPTED } else { StatusCode::OK };
        (status, [(LOCATION, format!("/v1/jobs/{}", self.0.id))], Json(self.0)).into_response()
    }
}

impl Answer for Started {
    const STATUSES: &[&str] = &["200", "202"];

    fn schema(generator: &mut SchemaGenerator) -> Value {
        generator.subschema_for::<Job>().into()
    }
}

/// All definitions of one kind, under the name of their collection.
struct Listed<T>(Kind, BTreeMap<String, T>);

impl<T: Serialize> IntoResponse for Listed<T> {
    fn into_response(self) -> Response {
        Json(json!({ self.0.collection(): self.1 })).into_response()
    }
}

impl<T: Serialize + JsonSchema> Answer for Listed<T> {
    fn schema(generator: &mut SchemaGenerator) -> Value {
        generator.subschema_for::<BTreeMap<String, BTreeMap<String, T>>>().into()
    }
}

/// With the `ETag` that a conditional write can name.
struct Tagged<T>(T);

impl<T: Serialize> IntoResponse for Tagged<T> {
    fn into_response(self) -> Response {
        ([(axum::http::header::ETAG, entity_tag(&self.0))], Json(self.0)).into_response()
    }
}

impl<T: Serialize + JsonSchema> Answer for Tagged<T> {
    fn schema(generator: &mut SchemaGenerator) -> Value {
        generator.subschema_for::<T>().into()
    }
}

/// JSON that its handler reads as a `T`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(transparent, bound = "")]
#[schemars(with = "T", bound = "T: JsonSchema", inline)]
struct Unread<T>(serde_json::Map<String, Value>, #[serde(skip)] PhantomData<T>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Patience {
    /// How many seconds to wait for its end, up to 60.
    #[serde(default)]
    #[schemars(range(min = 0))]
    wait: f64,
}

impl Catalog {
    fn get<Q: Input, R: Serialize + JsonSchema, F>(
        &mut self,
        name: &str,
        summary: &str,
        run: impl Fn(Control, Q) -> F + Clone + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<R, Error>> + Send + 'static,
    {
        self.add(Method::GET, &format!("/v1/{name}"), summary, move |control, asked: Asked<Q, Nothing>| {
            let running = run(control, asked.query);
            async move { running.await.map(Json) }
        });
    }

    fn command<B: Input + Serialize, F>(
        &mut self,
        name: &'static str,
        summary: &str,
        start: impl Fn(Control, B) -> F + Copy + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<Uuid, Error>> + Send + 'static,
    {
        self.add(
            Method::POST,
            &format!("/v1/{name}"),
            summary,
            move |control: Control, asked: Asked<Nothing, B>| async move {
                let id = control.audited(name, asked.body, start).await?;
                control.job(id, Duration::ZERO).await.map(Started)
            },
        );
    }

    fn definitions<T: Input + Serialize>(&mut self, kind: Kind, of: fn(&mut Definitions) -> &mut BTreeMap<String, T>) {
        let (all, word) = (format!("/v1/{}", kind.collection()), kind.word().replace('_', " "));
        let one = format!("{all}/{{name}}");
        self.add(
            Method::GET,
            &all,
            &format!("List the {word}s"),
            move |control: Control, _: Asked<Nothing, Nothing>| async move {
                Ok(Listed(kind, std::mem::take(of(&mut control.definitions().await?))))
            },
        );
        self.add(
            Method::GET,
            &one,
            &format!("Show a {word}"),
            move |control: Control, Asked { name, .. }: Asked<Nothing, Nothing>| async move {
                let found = of(&mut control.definitions().await?).remove(&name);
                found.map(Tagged).ok_or_else(|| Error::NotFound(format!("there is no {} {name:?}", kind.word())))
            },
        );
        self.add(
            Method::PUT,
            &one,
            &format!("Add or replace a {word}; it heeds If-Match and If-None-Match"),
            move |mut control: Control, asked: Asked<DefineOptions, T>| async move {
                control.conditions.set_subject(kind, &asked.name);
                let mut new = Definitions::default();
                of(&mut new).insert(asked.name, asked.body);
                control.define(new, DefineOptions { prune: false, ..asked.query }).await.map(Json)
            },
        );
        self.add(
            Method::DELETE,
            &one,
            &format!("Delete a {word}; it heeds If-Match"),
            move |mut control: Control, asked: Asked<DeleteOptions, Nothing>| async move {
                control.conditions.set_subject(kind, &asked.name);
                let outcome = control.delete(kind, &asked.name, asked.query.dry_run).await;
                control.refusable("delete", &format!("{} {}", kind.word(), asked.name), outcome).await.map(Json)
            },
        );
    }

    fn looking(&mut self, queues: OpenQueues) {
        self.tags.push("Looking");
        self.get("status", "Each stream's state, lag and progress", async |it: Control, _: Nothing| it.status().await);
        self.get("check", "Hold the definitions against databases and queues", async |it: Control, query| {
            it.check(query).await
        });
        self.get("conflicts", "Conflicts, and how each was settled", async |it: Control, query| {
            it.conflicts(query).await
        });
        self.get("passthroughs", "The SQL that has been passed through", async |it: Control, query| {
            it.passthroughs(query).await
        });
        self.get("history", "The monitor's samples", async |it: Control, query| it.history(query).await);
        self.get("audit", "The audit log", async |it: Control, query| it.audit(query).await);
        self.get("log", "The transactions in a queue; not for the read-only token", move |it: Control, query| {
            let queues = queues.clone();
            async move { it.log(&queues, query).await }
        });
    }

    fn commands(&mut self) {
        self.tags.push("Commands");
        self.command("pause", "Hold delivery, or set tables aside", async |it: Control, body| it.pause(body).await);
        self.command("resume", "Let a paused or stopped stream go on", async |it: Control, body| it.resume(body).await);
        self.command("skip", "Pass over one transaction", async |it: Control, body| it.skip(body).await);
        self.command("load", "Copy tables or rows again", async |it: Control, body| it.load(body).await);
        self.command("accept", "Send tables and columns that are held back", async |it: Control, body| {
            it.accept(body).await
        });
        self.command("diff", "List the rows and objects that differ", async |it: Control, body| it.diff(body).await);
        self.command("repair", "Mend the rows and objects that differ", async |it: Control, body| {
            it.repair(body).await
        });
        self.command("passthrough", "Run SQL at the destinations, in stream order", async |it: Control, body| {
            it.pass_through(body).await
        });
        self.command("switchover", "Move the writes to the destination", async |it: Control, body| {
            it.switch_over(body).await
        });
        self.command("resend", "Publish a recent transaction again", async |it: Control, body| it.resend(body).await);
        self.command("request", "Ask as a consumer would", async |it: Control, body: Unread<Request>| {
            it.request(body.0).await
        });
        self.command("reset", "Start a remote site afresh", async |it: Control, body| it.reset(body).await);
        self.command("remove", "End a subscription", async |it: Control, body| it.remove(body).await);
        // It changes nothing, so the audit log is spared it.
        let wait = async |it: Control, asked: Asked<Nothing, _>| {
            it.job(it.wait(asked.body).await?, Duration::ZERO).await.map(Started)
        };
        self.add(Method::POST, "/v1/wait", "Wait until all that is committed has been delivered", wait);
        self.add(
            Method::GET,
            "/v1/jobs/{id}",
            "Follow a command",
            async |it: Control, asked: Asked<Patience, Nothing>| {
                let patience = Duration::try_from_secs_f64(asked.query.wait).map_err(malformed)?;
                let id = asked.name.parse().map_err(|_| Error::NotFound("a job is named by its UUID".into()))?;
                it.job(id, patience.min(LONGEST_WAIT)).await.map(Json)
            },
        );
    }

    fn defining(&mut self) {
        self.tags.push("Definitions");
        let define = async |it: Control, asked: Asked<DefineOptions, Definitions>| {
            it.define(asked.body, asked.query).await.map(Json)
        };
        self.add(
            Method::POST,
            "/v1/define",
            "Store definitions, all or nothing; with If-None-Match: *, only new ones",
            define,
        );
        let export = async |it: Control, _: Asked<Nothing, Nothing>| it.definitions().await.map(Tagged);
        self.add(Method::GET, "/v1/export", "All definitions, without passwords", export);
        self.get("schema", "The JSON Schema of the definitions file", async |_, _: Nothing| {
            Ok(json_schema().to_value())
        });
        let probe = async |it: Control, asked: Asked<Nothing, _>| it.probe(asked.body).await.map(Json);
        self.add(Method::POST, "/v1/probe", "Try a connection, and list a source's tables", probe);
        self.definitions(Kind::Source, |all| &mut all.sources);
        self.definitions(Kind::Destination, |all| &mut all.destinations);
        self.definitions(Kind::Subscription, |all| &mut all.subscriptions);
        self.definitions(Kind::RuleSet, |all| &mut all.rule_sets);
        self.definitions(Kind::Load, |all| &mut all.loads);
        self.definitions(Kind::PeerGroup, |all| &mut all.peer_groups);
    }
}

pub(crate) fn catalog(queues: OpenQueues) -> Catalog {
    let mut catalog = Catalog::new();
    catalog.looking(queues);
    catalog.commands();
    catalog.defining();
    catalog.tags.push("The process");
    catalog.mention("/healthz", "Whether it runs", "text/plain")["security"] = json!([]);
    catalog.mention("/readyz", "Whether it has started up", "text/plain")["security"] = json!([]);
    catalog.mention("/metrics", "Metrics for Prometheus", "text/plain");
    catalog.mention("/openapi.json", "This document", "application/json");
    catalog
}
