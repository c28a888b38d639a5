//! Every route of the REST API.

use std::{collections::BTreeMap, marker::PhantomData, time::Duration};

use axum::{
    Json,
    http::{Method, StatusCode, header::LOCATION},
    response::{IntoResponse, Response},
};
use millrace_api::{DefineOptions, DeleteOptions, Job, JobState};
use millrace_config::{Definitions, Kind, json_schema};
use millrace_model::request::Request;
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::catalog::{Answer, Asked, Catalog, Input, Nothing, malformed};
use crate::{
    Control, Error, OpenQueues,
    accept::accept_held,
    check::{probe_connection, run_checks},
    commands::{
        list_conflicts, list_passthroughs, pass_through, pause_streams, remove_subscription, resume_streams,
        skip_transaction, start_wait,
    },
    comparisons::{start_diff, start_repair},
    conditions::entity_tag,
    loads::start_load,
    log::show_log,
    requests::{send_request, start_resend},
    sites::reset_site,
    status::read_status,
    switchover::switch_over,
};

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

/// A reply with the `ETag` that a conditional write can name.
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
struct JobQuery {
    /// How many seconds to wait for the job to end, up to 60.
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
        self.get("status", "Each stream's state, lag and progress", async |control: Control, _: Nothing| {
            read_status(&control).await
        });
        self.get("check", "Compare the definitions with the databases and queues", async |control: Control, query| {
            run_checks(&control, query).await
        });
        self.get("conflicts", "Conflicts, and how each was resolved", async |control: Control, query| {
            list_conflicts(&control, query).await
        });
        self.get("passthroughs", "The SQL that has been passed through", async |control: Control, query| {
            list_passthroughs(&control, query).await
        });
        self.get("history", "The monitor's samples", async |control: Control, query| control.history(query).await);
        self.get("audit", "The audit log", async |control: Control, query| control.audit(query).await);
        self.get("log", "The transactions in a queue; not for the read-only token", move |control: Control, query| {
            let queues = queues.clone();
            async move { show_log(&control, &queues, query).await }
        });
    }

    fn commands(&mut self) {
        self.tags.push("Commands");
        self.command("pause", "Pause delivery, or only some tables", async |control: Control, body| {
            pause_streams(&control, body).await
        });
        self.command("resume", "Let a paused or stopped stream go on", async |control: Control, body| {
            resume_streams(&control, body).await
        });
        self.command("skip", "Skip one transaction", async |control: Control, body| {
            skip_transaction(&control, body).await
        });
        self.command("load", "Copy tables or rows again", async |control: Control, body| {
            start_load(&control, body).await
        });
        self.command("accept", "Send tables and columns that are held back", async |control: Control, body| {
            accept_held(&control, body).await
        });
        self.command("diff", "List the rows and objects that differ", async |control: Control, body| {
            start_diff(&control, body).await
        });
        self.command("repair", "Repair the rows and objects that differ", async |control: Control, body| {
            start_repair(&control, body).await
        });
        self.command("passthrough", "Run SQL at the destinations, in stream order", async |control: Control, body| {
            pass_through(&control, body).await
        });
        self.command("switchover", "Move the writes to the destination", async |control: Control, body| {
            switch_over(&control, body).await
        });
        self.command("resend", "Publish a recent transaction again", async |control: Control, body| {
            start_resend(&control, body).await
        });
        self.command("request", "Ask as a consumer would", async |control: Control, body: Unread<Request>| {
            send_request(&control, body.0).await
        });
        self.command("reset", "Start a remote site afresh", async |control: Control, body| {
            reset_site(&control, body).await
        });
        self.command("remove", "End a subscription", async |control: Control, body| {
            remove_subscription(&control, body).await
        });
        // `wait` changes nothing, so it is not in the audit log.
        let wait = async |control: Control, asked: Asked<Nothing, _>| {
            control.job(start_wait(&control, asked.body).await?, Duration::ZERO).await.map(Started)
        };
        self.add(Method::POST, "/v1/wait", "Wait until all that is committed has been delivered", wait);
        self.add(
            Method::GET,
            "/v1/jobs/{id}",
            "Follow a command",
            async |control: Control, asked: Asked<JobQuery, Nothing>| {
                let timeout = Duration::try_from_secs_f64(asked.query.wait).map_err(malformed)?;
                let id = asked.name.parse().map_err(|_| Error::NotFound("a job is named by its UUID".into()))?;
                control.job(id, timeout.min(LONGEST_WAIT)).await.map(Json)
            },
        );
    }

    fn defining(&mut self) {
        self.tags.push("Definitions");
        let define = async |control: Control, asked: Asked<DefineOptions, Definitions>| {
            control.define(asked.body, asked.query).await.map(Json)
        };
        self.add(
            Method::POST,
            "/v1/define",
            "Store definitions, all or nothing; with If-None-Match: *, only new ones",
            define,
        );
        let export = async |control: Control, _: Asked<Nothing, Nothing>| control.definitions().await.map(Tagged);
        self.add(Method::GET, "/v1/export", "All definitions, without passwords", export);
        self.get("schema", "The JSON Schema of the definitions file", async |_, _: Nothing| {
            Ok(json_schema().to_value())
        });
        let probe =
            async |control: Control, asked: Asked<Nothing, _>| probe_connection(&control, asked.body).await.map(Json);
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
    catalog.mention("/healthz", "Whether the process is running", "text/plain")["security"] = json!([]);
    catalog.mention("/readyz", "Whether the process has started up", "text/plain")["security"] = json!([]);
    catalog.mention("/metrics", "Metrics for Prometheus", "text/plain");
    catalog.mention("/openapi.json", "This document", "application/json");
    catalog
}
