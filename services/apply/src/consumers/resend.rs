//! Publishing a transaction again, from the stream's queue.

use std::time::Duration;

use millrace_connector::{DdlDecision, PublishAs};
use millrace_model::{Cursor, Fault, Result, RowSchema, Signal, settings::OnConflict};
use millrace_queue::TransactionReader;
use millrace_wire::{Event, Item, Piece};

use crate::committer::Committer;

/// All that is looked for lies in the queue, so only a queue that has lost it makes a reader wait this long.
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// Fewer messages than this are read rather than searched.
const NEAR: u64 = 16;

/// The next piece that has a number. `None` at the cursor `end`.
async fn next_numbered(reader: &mut TransactionReader, end: Cursor) -> Result<Option<Piece>> {
    while let Ok(event) = tokio::time::timeout(READ_TIMEOUT, reader.next()).await {
        match event? {
            Event::Piece(piece) if piece.header.sequence > 0 => return Ok(Some(piece)),
            Event::Piece(Piece { resume, .. }) | Event::Gap { resume, .. } | Event::Progress(resume)
                if resume.offset >= end.offset && resume.at >= end.at =>
            {
                break;
            }
            _ => {}
        }
    }
    Ok(None)
}

/// The inner error says why the transaction cannot be resent.
pub(super) async fn resend(committer: &mut Committer<'_>, sequence: u64) -> Result<Result<(), String>> {
    let queue = committer.stream.queue();
    let done = committer.checkpoint.progress.log.done;
    let last = committer.checkpoint.sequence();
    if !(1..=last).contains(&sequence) {
        return Ok(Err(format!("transaction {sequence} has not been published; the last is {last}")));
    }
    let gone = Err(format!(
        "transaction {sequence} is no longer in the queue, which keeps it for resend_window; ask for a load instead"
    ));
    let queues = &*committer.stream.queues;
    let queue = &queue;
    let open = |offset| TransactionReader::open(queues, queue, Cursor { offset, ..Cursor::default() });
    let offsets = queues.offsets(queue).await?;
    let mut from = offsets.start;
    let mut to = done.offset.min(offsets.end);
    while to.saturating_sub(from) > NEAR {
        let middle = from.midpoint(to);
        let found = next_numbered(&mut open(middle).await?, done).await?;
        if found.is_some_and(|piece| piece.header.sequence < sequence) { from = middle } else { to = middle }
    }
    if offsets.is_empty() {
        return Ok(gone);
    }
    let mut reader = open(from).await?;
    let mut is_begun = false;
    while let Some(piece) = next_numbered(&mut reader, done).await?.filter(|piece| piece.header.sequence <= sequence) {
        if piece.header.sequence < sequence {
            continue;
        }
        // The router was cut off in the middle of the transaction, and has written it again.
        if piece.first && std::mem::replace(&mut is_begun, true) {
            committer.start_over().await?;
        }
        match publish_again(committer, &piece).await {
            Ok(()) if piece.last => return Ok(Ok(())),
            Ok(()) => {}
            Err(fault) if fault.severity == millrace_model::Severity::Blocked => {
                return committer.start_over().await.map(|()| Err(fault.cause));
            }
            Err(fault) => return Err(fault),
        }
    }
    committer.start_over().await.map(|()| gone)
}

async fn publish_again(committer: &mut Committer<'_>, piece: &Piece) -> Result<(), Fault> {
    if let Some(consumers) = committer.sink.consumers().filter(|_| piece.first) {
        consumers.begin(piece.header, PublishAs::Resend);
    }
    for item in piece.items() {
        match item {
            Item::Change(change)
                if change.schema.table == RowSchema::MESSAGES
                    || committer.checkpoint.tables.get(change.schema.table).is_some() =>
            {
                committer.sink.write(&[change], OnConflict::Stop).await.map_err(|refusal| refusal.fault)?;
            }
            Item::Signal(Signal::Schema(change)) => {
                if let Some(consumers) = committer.sink.consumers() {
                    consumers
                        .alter(&change, &committer.checkpoint, piece.header.position, &[], DdlDecision::None)
                        .await?;
                }
            }
            _ => {}
        }
    }
    committer.sink.consumers().filter(|_| piece.last).map_or(Ok(()), |consumers| consumers.end())
}
