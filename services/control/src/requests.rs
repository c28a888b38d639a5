//! What consumers can ask through their topic, asked through the API instead.

use millrace_api::{Load, Numbered};
use millrace_model::request::{Asking, Request};
use millrace_store::Edit;
use serde_json::{Map, Value as Json, json};
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::{check_is_one, finish, order, start_command},
    goal::Goal,
    status::View,
};

const MOST_WAITING: usize = 16;

/// The body is a consumer's request, with its `stream`.
pub(crate) async fn send_request(control: &Control, mut body: Map<String, Json>) -> Result<Uuid, Error> {
    body.entry("id").or_insert_with(|| json!(Uuid::new_v4()));
    let request = Request::parse(json!(body).to_string().as_bytes()).map_err(|(_, why)| Error::Malformed(why))?;
    let name = request
        .stream
        .clone()
        .ok_or_else(|| Error::Malformed("name the stream, as \"stream\":\"SUBSCRIPTION/DESTINATION\"".into()))?;
    if request.sequence.is_some() {
        check_is_one(&name)?;
    }
    let mut numbers = Vec::new();
    let ask = |edit: &mut Edit, view: &View<'_>| {
        let stream = view.stream;
        let number = edit.plan.revision;
        if !stream.settings.is_for_consumers() || stream.row_rules.dry_run {
            return Err(Error::NotNow(format!(
                "only topics and files take this, and {} delivers to neither; name such a stream",
                stream.name()
            )));
        }
        let mut waiting = 0;
        order(edit, view, |orders| {
            orders.requests.push((number, request.clone()));
            waiting = orders.requests.len();
        });
        numbers.push((stream.id.clone(), number));
        if waiting > MOST_WAITING {
            return Err(Error::NotNow(format!(
                "{} has {MOST_WAITING} requests waiting; try again once it has answered them",
                stream.name()
            )));
        }
        Ok(())
    };
    let (edit, ids) = start_command(control, &name, ask).await?;
    finish(edit, Goal::Answered(numbers), &ids).await
}

async fn ask_stream(control: &Control, request: Request) -> Result<Uuid, Error> {
    let mut body: Map<String, Json> = serde_json::from_value(json!(request)).unwrap_or_default();
    body.remove("id");
    send_request(control, body).await
}

pub(crate) async fn start_resend(control: &Control, Numbered { stream, sequence }: Numbered) -> Result<Uuid, Error> {
    ask_stream(
        control,
        Request { request: Asking::Resend, stream: Some(stream), sequence: Some(sequence), ..Request::default() },
    )
    .await
}

pub(crate) async fn ask_for_rows(
    control: &Control,
    Load { stream, tables, keys, filter, named, .. }: Load,
) -> Result<Uuid, Error> {
    ask_stream(
        control,
        Request { request: Asking::Load, stream: Some(stream), tables, keys, filter, named, ..Request::default() },
    )
    .await
}
