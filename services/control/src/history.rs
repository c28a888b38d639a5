//! The audit log and the monitor's samples.

use std::time::Duration;

use millrace_api::{
    Problem, Streams,
    audit::{Audit, AuditEvent, AuditKind, AuditQuery},
    monitor::{History, HistoryQuery},
};
use millrace_model::time;
use millrace_store::{Act, AuditFilter};
use serde::Serialize;
use serde_json::json;
use uuid::Uuid;

use crate::{Control, Error, commands::chosen_streams};

fn since(text: &str) -> Result<i64, Error> {
    let wrong =
        || Error::Malformed("since: write a time such as 2026-12-25T09:30:00Z, or how long ago, such as 2h".into());
    time::parse_when(text, time::now()).ok_or_else(wrong)
}

/// Refuses a number beyond its limit, rather than give less than was asked for.
pub(crate) fn at_most(given: Option<u64>, name: &str, usual: u64, most: u64) -> Result<u64, Error> {
    let wrong = || Error::Malformed(format!("{name}: write a number from 1 to {most}"));
    Some(given.unwrap_or(usual)).filter(|number| (1..=most).contains(number)).ok_or_else(wrong)
}

fn command_event(actor: &str, name: &str, request: &impl Serialize) -> AuditEvent {
    let data = json!(request);
    let cut = |text: &str| text.chars().take(300).collect::<String>();
    let is_subject = |key: &str| matches!(key, "stream" | "subscription");
    let given = || {
        data.as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| ![json!(false), json!([]), json!(null)].contains(value))
    };
    let subject = given().find(|(key, _)| is_subject(key)).and_then(|(_, value)| value.as_str()).unwrap_or_default();
    let rest: Vec<String> =
        given().filter(|(key, _)| !is_subject(key)).map(|(key, value)| format!("{key}={value}")).collect();
    let event = AuditEvent::new(AuditKind::Command, actor, name, &cut(subject), cut(&rest.join(" ")));
    AuditEvent {
        sequence: data["sequence"].as_i64().and_then(|sequence| sequence.try_into().ok()),
        data: Some(data),
        ..event
    }
}

impl Control {
    /// Runs a command, whose audit entry is committed together with its effect. A refused command is logged as refused.
    pub async fn audited<R: Serialize, F: Future<Output = Result<Uuid, Error>>>(
        &self,
        name: &str,
        request: R,
        run: impl FnOnce(Control, R) -> F,
    ) -> Result<Uuid, Error> {
        let event = command_event(&self.act.actor, name, &request);
        let acting = Control { act: Act { command: Some(event.clone()), ..self.act.clone() }, ..self.clone() };
        self.note_refusal(event, run(acting, request).await).await
    }

    /// Logs only the reason when definitions are refused, because they may hold secrets.
    pub(crate) async fn refusable<T>(&self, name: &str, subject: &str, outcome: Result<T, Error>) -> Result<T, Error> {
        self.note_refusal(
            AuditEvent { data: None, ..command_event(&self.act.actor, name, &json!({ "stream": subject })) },
            outcome,
        )
        .await
    }

    async fn note_refusal<T>(&self, event: AuditEvent, outcome: Result<T, Error>) -> Result<T, Error> {
        if let Some(error) = outcome.as_ref().err().filter(|error| !matches!(error, Error::Store(_))) {
            let why: String = Problem::from(error.clone()).detail.chars().take(1000).collect();
            self.store.record(&AuditEvent { detail: format!("refused: {why}"), ..event }).await?;
        }
        outcome
    }

    pub async fn audit(&self, query: AuditQuery) -> Result<Audit, Error> {
        let subjects = query.subject.as_deref().and_then(|stream| {
            let (subscription, destination) = stream.split_once('/')?;
            Some(vec![
                stream.into(),
                subscription.into(),
                format!("subscription {subscription}"),
                format!("destination {destination}"),
            ])
        });
        let filter = AuditFilter {
            name: query.subject.filter(|_| subjects.is_none()),
            subjects: subjects.unwrap_or_default(),
            kind: query.kind,
            since: query.since.as_deref().map_or(Ok(0), since)?,
            before: query.before.and_then(|id| id.try_into().ok()).unwrap_or(i64::MAX),
            limit: at_most(query.limit, "limit", 200, 10_000)?,
        };
        Ok(self.store.audit(&filter).await?)
    }

    pub async fn history(&self, query: HistoryQuery) -> Result<History, Error> {
        let since = since(query.since.as_deref().unwrap_or("1h"))?;
        let points = at_most(query.points, "points", 240, 2000)?;
        let step = Duration::from_millis(((time::now() - since).max(0) as u64 / 1000 / points).max(1));
        Ok(self.store.history(&chosen_streams(self, Streams { stream: query.stream }).await?, since, step).await?)
    }
}
