//! What consumers are told beside transactions: the stream's state, heartbeats, and replies to their requests.

use millrace_api::State;
use millrace_checkpoint::{Checkpoint, Stage};
use millrace_connector::ConsumerSink;
use millrace_model::{
    report::Phase,
    request::{Asking, Notice},
};
use serde_json::{Map, Value as Json, json};

use crate::delivery::Stream;

fn fields(object: Json) -> Map<String, Json> {
    serde_json::from_value(object).unwrap_or_default()
}

/// Why the source can no longer be read, unless the stream is being loaded or is lost anyway.
fn source_loss(stream: &Stream, checkpoint: &Checkpoint) -> Option<String> {
    stream.source_loss(&stream.plans.now()).filter(|_| checkpoint.phase() == Phase::Live)
}

/// The stream's phase as consumers see it.
fn phase(stream: &Stream, checkpoint: &Checkpoint) -> Phase {
    source_loss(stream, checkpoint).map_or(checkpoint.phase(), |_| Phase::Lost)
}

/// Where the stream stands. `sequence` is the name of the field with its last number.
fn status(stream: &Stream, checkpoint: &Checkpoint, sequence: &str) -> Map<String, Json> {
    let state = State::from(phase(stream, checkpoint));
    let mut status = fields(
        json!({ "state": state, sequence: checkpoint.sequence(), "position": checkpoint.position().to_string() }),
    );
    let source_loss = source_loss(stream, checkpoint);
    let Some(why) = checkpoint.progress.load.lost.as_ref().or(source_loss.as_ref()) else { return status };
    let lost = checkpoint.tables.iter().filter(|entry| entry.stage == Stage::Lost || source_loss.is_some());
    let lost: Vec<String> = lost.map(|entry| entry.table.target().to_string()).collect();
    // The status must fit one message.
    let room = stream.plan.settings.max_message_bytes.map_or(500_000, |size| size.0 as usize / 4);
    let mut used = 0;
    let fitting = lost.iter().take_while(|name| {
        used += 2 * name.len();
        used <= room
    });
    status.extend(fields(json!({ "error": why, "tables": fitting.collect::<Vec<_>>(), "table_count": lost.len() })));
    status
}

pub(super) fn heartbeat(stream: &Stream, checkpoint: &Checkpoint) -> Notice {
    Notice::Heartbeat(status(stream, checkpoint, "after_sequence"))
}

pub(super) fn reply(
    stream: &Stream,
    checkpoint: &Checkpoint,
    id: &Json,
    request: Option<Asking>,
    refusal: Option<&String>,
) -> Notice {
    let mut reply = status(stream, checkpoint, "sequence");
    reply.extend(fields(json!({ "id": id, "request": request, "ok": refusal.is_none(), "error": refusal })));
    Notice::Reply(reply)
}

/// What is due before a commit: a new state, and the reply to a load that has ended.
pub(crate) fn tell_news(consumers: &mut dyn ConsumerSink, stream: &Stream, checkpoint: &mut Checkpoint) {
    let phase = phase(stream, checkpoint);
    if checkpoint.progress.requests.tell(phase) {
        consumers.tell(&Notice::Status(status(stream, checkpoint, "after_sequence")));
    }
    if let Some(served) = checkpoint.progress.requests.take_served(&checkpoint.tables) {
        consumers.tell(&reply(stream, checkpoint, &served.request.id, Some(Asking::Load), served.failure.as_ref()));
    }
}
