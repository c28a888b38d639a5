//! Reads whole transactions from a range of a queue, without affecting the queue's real reader.

use std::{cmp::Ordering, ops::Range, time::Duration};

use millrace_model::{Cursor, FaultCode, Header, Position, Result};
use millrace_queue::{Messages, Queues};
use millrace_wire::{Event, Item, Piece, Reader};

use super::bound::Bound;

const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// Fewer messages than this are read rather than searched.
const NEAR: u64 = 32;
const KEPT_BYTES: usize = 8 << 20;

pub(crate) struct Transaction {
    pub header: Header,
    /// The pieces that have a wanted item, up to `Scan::kept_bytes`.
    pub pieces: Vec<Piece>,
    /// The number of wanted items in all of the transaction's pieces.
    pub wanted: u64,
    /// Some wanted items have not been kept.
    pub is_cut: bool,
    /// Set if this entry stands for a gap in the queue, which starts after this position.
    pub gap_after: Option<Position>,
}

impl Transaction {
    fn new(header: Header) -> Self {
        Self { header, pieces: Vec::new(), wanted: 0, is_cut: false, gap_after: None }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.pieces.iter().map(Piece::size).sum()
    }
}

pub(crate) struct Scan {
    messages: Box<dyn Messages>,
    reader: Reader,
    /// The messages that are still to be read.
    left: Range<u64>,
    /// Just after the last transaction returned.
    pub cursor: Cursor,
    /// No more than this is kept of a transaction.
    pub kept_bytes: usize,
}

impl Scan {
    pub(crate) async fn open(queues: &dyn Queues, queue: &str, cursor: Cursor, offsets: &Range<u64>) -> Result<Self> {
        let offset = if cursor.offset > offsets.end { offsets.start } else { cursor.offset.max(offsets.start) };
        let cursor = Cursor { offset, ..cursor };
        Ok(Self {
            messages: queues.read(queue, offset).await?,
            reader: Reader::new(cursor),
            left: offset..offsets.end,
            cursor,
            kept_bytes: KEPT_BYTES,
        })
    }

    /// A cursor that lies a little before `bound`.
    pub(crate) async fn seek(queues: &dyn Queues, queue: &str, bound: Bound, offsets: &Range<u64>) -> Result<Cursor> {
        let at = |offset| Cursor { offset, ..Cursor::default() };
        let Range { start: mut from, end: mut to } = match bound {
            Bound::Start => return Ok(at(offsets.start)),
            Bound::End => return Ok(at(offsets.end)),
            _ => offsets.clone(),
        };
        while to.saturating_sub(from) > NEAR {
            let middle = from.midpoint(to);
            let mut scan = Scan::open(queues, queue, at(middle), &(from..to)).await?;
            let mut place = None;
            while place.is_none()
                && let Some(transaction) = scan.next(&|_| false).await?
            {
                place = bound.place(transaction.header);
            }
            if place == Some(Ordering::Less) { from = middle } else { to = middle }
        }
        Ok(at(from))
    }

    /// `None` at the end of the range.
    pub(crate) async fn next(&mut self, is_wanted: &(dyn Fn(&Item<'_>) -> bool + Sync)) -> Result<Option<Transaction>> {
        let mut open: Option<Transaction> = None;
        while let Some(event) = self.event().await? {
            match event {
                Event::Piece(piece) => {
                    let transaction = open.get_or_insert_with(|| Transaction::new(piece.header));
                    let wanted = piece.items().filter(is_wanted).count() as u64;
                    let last = piece.last;
                    let resume = piece.resume;
                    transaction.wanted += wanted;
                    transaction.is_cut |= wanted > 0 && transaction.bytes() >= self.kept_bytes;
                    if wanted > 0 && !transaction.is_cut {
                        transaction.pieces.push(piece);
                    }
                    if last {
                        self.cursor = resume;
                        return Ok(open);
                    }
                }
                Event::Abandon => open = None,
                Event::Progress(cursor) => self.cursor = cursor,
                // Reading that starts anywhere starts with a gap.
                Event::Gap { after, resume } if after == Position::default() => self.cursor = resume,
                Event::Gap { after, resume } => {
                    self.cursor = resume;
                    let header = Header { position: resume.at, ..Header::default() };
                    return Ok(Some(Transaction { gap_after: Some(after), ..Transaction::new(header) }));
                }
            }
        }
        Ok(None)
    }

    /// Returns once there is a message beyond the range, or the timeout has passed.
    pub(crate) async fn wait(mut self, timeout: Duration) {
        let _ = tokio::time::timeout(timeout, self.messages.next()).await;
    }

    async fn event(&mut self) -> Result<Option<Event>> {
        while self.reader.peek().is_none() && !self.left.is_empty() {
            let message = tokio::time::timeout(READ_TIMEOUT, self.messages.next()).await;
            let message =
                message.map_err(|_| FaultCode::QueueUnavailable.fault("the queue could not be read to its end"))??;
            self.left.start = message.offset + 1;
            let pushed = self.reader.push(message.offset, &message.payload);
            pushed.or_else(|unreadable| unreadable.fault().map_or(Ok(()), Err))?;
            // The embedded queue never waits, and data must flow meanwhile.
            tokio::task::yield_now().await;
        }
        Ok(self.reader.pop())
    }
}
