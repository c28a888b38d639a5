//! Publishing a transaction again, from the stream's queue.

use std::time::Duration;

use millrace_model::{Cursor, Fault, Result, Shape, Signal, definitions::OnConflict};
use millrace_queue::Follower;
use millrace_schedule::{Consent, Showing};
use millrace_wire::{Event, Item, Piece};

use super::Delivery;

/// All that is looked for lies in the queue, so only a queue that has lost it makes a reader wait this long.
const PATIENCE: Duration = Duration::from_secs(10);
/// Fewer messages than this are read rather than searched.
const NEAR: u64 = 16;

/// The next piece that has a number. `None` at the cursor `end`.
async fn next_numbered(follower: &mut Follower, end: Cursor) -> Result<Option<Piece>> {
    while let Ok(event) = tokio::time::timeout(PATIENCE, follower.next()).await {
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

impl Delivery<'_> {
    /// The inner error says why it cannot be had.
    pub(super) async fn resend(&mut self, sequence: u64) -> Result<Result<(), String>> {
        let (queue, done, last) = (
            self.stream.stream_queue(&self.store.installation),
            self.ledger.progress().done,
            self.ledger.progress().sequence,
        );
        if !(1..=last).contains(&sequence) {
            return Ok(Err(format!("transaction {sequence} has not been published; the last is {last}")));
        }
        let gone = Err(format!(
            "transaction {sequence} is no longer in the queue, which keeps it for resend_window; ask for a load instead"
        ));
        let (queues, queue) = (self.queues, &queue);
        let open = |offset| Follower::open(queues, queue, Cursor { offset, ..Cursor::default() });
        let offsets = queues.offsets(queue).await?;
        let (mut from, mut to) = (offsets.start, done.offset.min(offsets.end));
        while to.saturating_sub(from) > NEAR {
            let middle = from.midpoint(to);
            let found = next_numbered(&mut open(middle).await?, done).await?;
            if found.is_some_and(|piece| piece.header.sequence < sequence) { from = middle } else { to = middle }
        }
        if offsets.is_empty() {
            return Ok(gone);
        }
        let (mut follower, mut is_begun) = (open(from).await?, false);
        while let Some(piece) =
            next_numbered(&mut follower, done).await?.filter(|piece| piece.header.sequence <= sequence)
        {
            if piece.header.sequence < sequence {
                continue;
            }
            // The router was cut off in its middle, and has written it again.
            if piece.first && std::mem::replace(&mut is_begun, true) {
                self.start_over().await?;
            }
            match self.publish_again(&piece).await {
                Ok(()) if piece.last => return Ok(Ok(())),
                Ok(()) => {}
                Err(fault) if fault.severity == millrace_model::Severity::Blocked => {
                    return self.start_over().await.map(|()| Err(fault.cause));
                }
                Err(fault) => return Err(fault),
            }
        }
        self.start_over().await.map(|()| gone)
    }

    async fn publish_again(&mut self, piece: &Piece) -> Result<(), Fault> {
        if let Some(journal) = self.sink.journal().filter(|_| piece.first) {
            journal.begin(piece.header, Showing::Resend);
        }
        for item in piece.items() {
            match item {
                Item::Change(change)
                    if change.shape.table == Shape::MESSAGES || self.ledger.table(change.shape.table).is_some() =>
                {
                    self.sink.write(&[change], OnConflict::Stop).await.map_err(|refusal| refusal.fault)?;
                }
                Item::Signal(Signal::Schema(change)) => {
                    _ = self.sink.alter(&change, &self.ledger, piece.header.position, &[], Consent::None).await?
                }
                _ => {}
            }
        }
        self.sink.journal().filter(|_| piece.last).map_or(Ok(()), |journal| journal.end())
    }
}
