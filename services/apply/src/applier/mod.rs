//! Delivers the stream queue: whole transactions in batches, and large ones part by part.

mod batch;
mod feed;
mod pool;
mod refusal;
mod writer;

use std::{sync::Arc, time::Duration};

use batch::Batch;
use feed::Feed;
pub(crate) use feed::Next;
use millrace_checkpoint::Checkpoint;
use millrace_model::{Cursor, Fault, FaultCode, Header, Position, Result, settings::OnConflict};
use millrace_queue::TransactionReader;
use millrace_wire::{Event, Piece};
use pool::{WorkerPool, WriteAhead};
use refusal::Refused;
use writer::Writer;

use crate::{committer::Committer, delivery::Stream, verifier::Verifier};

/// How long a transaction stays open at the destination for its next part.
const PART_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A shorter wait is not worth showing.
const SHOWN_FROM: Duration = Duration::from_millis(300);

pub(crate) struct Applier<'a> {
    feed: Feed<'a>,
    /// A large transaction was rolled back because its parts stopped coming. Whatever comes next starts it again.
    is_stalled: bool,
    retry: Retry,
}

async fn open_feed<'a>(committer: &mut Committer<'a>) -> Result<Feed<'a>> {
    let stream = committer.stream;
    committer.needs_rewind = false;
    let reader =
        TransactionReader::open(&*stream.queues, &stream.queue(), committer.checkpoint.progress.log.cursor()).await?;
    let workers = stream.plan.settings.agents.get();
    let pool = WorkerPool::new(stream.name(), workers, committer.sink.parallel().map(|sink| sink.factory()));
    let feed = Feed::new(reader, &stream.plan.orders, &stream.memory, workers, pool);
    Ok(if committer.checkpoint.policy.has_consumers() { feed.in_few_batches() } else { feed })
}

impl<'a> Applier<'a> {
    pub(crate) async fn open(committer: &mut Committer<'a>) -> Result<Self> {
        let Stream { queues, store, .. } = committer.stream;
        let queue = committer.stream.queue();
        queues.create(&queue).await?;
        // A gap shows only with the next entry, so one is asked for if the queue ends too early.
        if store.routed_sequence().await? > committer.checkpoint.sequence() {
            let offsets = queues.offsets(&queue).await?;
            if committer.checkpoint.progress.log.cursor().offset.max(offsets.start) >= offsets.end {
                store.request_routes().await?;
            }
        }
        Ok(Self { feed: open_feed(committer).await?, is_stalled: false, retry: Retry::default() })
    }

    pub(crate) fn pool(&mut self) -> &mut WorkerPool {
        &mut self.feed.pool
    }

    pub(crate) async fn rewind_if_needed(&mut self, committer: &mut Committer<'a>) -> Result<()> {
        if committer.needs_rewind {
            self.feed = open_feed(committer).await?;
            self.is_stalled = false;
        }
        Ok(())
    }

    /// No transaction beyond `limit` comes. Cancelling it loses nothing.
    pub(crate) async fn next(&mut self, limit: Option<Position>) -> Result<Next> {
        self.feed.limit = limit;
        self.feed.next().await
    }

    pub(crate) async fn take(
        &mut self,
        next: Next,
        committer: &mut Committer<'a>,
        verifier: &mut Verifier,
    ) -> Result<()> {
        match next {
            _ if self.is_stalled => {
                committer.needs_rewind = true;
                Ok(())
            }
            Next::Batch(batch, ahead) => {
                let timing = committer.meters.begin(&batch.pieces, committer.checkpoint.position());
                let outcome = match ahead {
                    Some(ahead) => self.deliver_begun(batch, ahead, committer, verifier).await,
                    None => self.deliver(batch, committer, verifier).await,
                };
                committer.meters.end(timing, committer.checkpoint.position(), &outcome);
                outcome
            }
            Next::Event(Event::Gap { after, resume }) => {
                let sequence = committer.checkpoint.sequence();
                let why = format!(
                    "there is a gap after transaction {sequence}: its queue lacks what lay between {after} and {}",
                    resume.at
                );
                // The missing part may have brought tables.
                committer.stream.store.request_routes().await?;
                committer.checkpoint.load().gap(resume, why);
                committer.commit().await
            }
            Next::Limit(position) => {
                committer.checkpoint.progress.log.reach(position);
                committer.commit().await
            }
            Next::Event(_) => Ok(()),
        }
    }

    async fn deliver(
        &mut self,
        batch: Arc<Batch>,
        committer: &mut Committer<'a>,
        verifier: &mut Verifier,
    ) -> Result<()> {
        let checkpoint = &mut committer.checkpoint;
        check_sequence(checkpoint, batch.first().header);
        if !batch.first().last {
            return self.deliver_parts(batch, committer, verifier).await;
        }
        // Other workers write changes only as they are.
        let live = checkpoint.live_tables().filter(|_| !checkpoint.has_modes());
        self.feed
            .meanwhile(&batch, live.as_deref(), deliver_whole(&batch.pieces, committer, verifier, &mut self.retry))
            .await
    }

    /// Gives the turn to the worker that has begun this batch.
    async fn deliver_begun(
        &mut self,
        batch: Arc<Batch>,
        ahead: WriteAhead,
        committer: &mut Committer<'a>,
        verifier: &mut Verifier,
    ) -> Result<()> {
        let live =
            committer.checkpoint.live_tables().expect("only plain transactions have come since the batch was begun");
        self.feed.pool.take_back(committer.sink.0.take().expect("a worker has the turn"));
        let (worker, unwritten) = self.feed.meanwhile(&batch, Some(&live), ahead.take_turn()).await?;
        committer.sink.0 = Some(worker);
        committer.meters.ahead.add(1);
        let deliver = async {
            if let Some(unwritten) = unwritten {
                let mut rest = batch.changes(&live);
                let mut is_unwritten = unwritten.iter();
                rest.retain(|_| is_unwritten.next() == Some(&true));
                // Out of order, neither a conflict nor its blame can be trusted.
                if committer.sink.write(&rest, OnConflict::Stop).await.is_ok() {
                    let writer = Writer::after(unwritten.len() as u64, committer, verifier);
                    match writer.commit(batch.last()).await {
                        Err(fault) if fault.is_blocked() => {}
                        outcome => return outcome,
                    }
                }
                committer.start_over().await?;
            }
            committer.meters.given_up.add(1);
            deliver_whole(&batch.pieces, committer, verifier, &mut self.retry).await
        };
        self.feed.meanwhile(&batch, Some(&live), deliver).await
    }

    async fn deliver_parts(
        &mut self,
        mut parts: Arc<Batch>,
        committer: &mut Committer<'a>,
        verifier: &mut Verifier,
    ) -> Result<()> {
        let reporter = committer.reporter;
        let mut writer = Writer::new(committer, verifier);
        loop {
            if let Err(refused) = self.feed.meanwhile(&parts, None, writer.write(&parts.pieces)).await {
                if Retry::applies(committer, &refused.fault) {
                    committer.needs_rewind = true;
                    return self.retry.pause(committer, &refused.fault).await;
                }
                return refused.recover_or_stop(committer, parts.first()).await;
            }
            if parts.last().last {
                return match writer.commit(parts.last()).await {
                    Ok(()) => Ok(()),
                    Err(fault) => Err(Refused::new(fault).stop(committer.stream, parts.first()).await),
                };
            }
            reporter.wrote_parts();
            drop(parts);
            parts = match tokio::time::timeout(PART_TIMEOUT, self.feed.next()).await {
                Ok(Ok(Next::Batch(next, _))) => next,
                Ok(Err(fault)) => return Err(fault),
                // The reader says Abandon before anything that is not the next part.
                Ok(Ok(Next::Event(_) | Next::Limit(_))) => return committer.start_over().await,
                Err(_) => {
                    self.is_stalled = true;
                    return committer.start_over().await;
                }
            };
        }
    }
}

/// Marks the stream as lost if a new transaction does not have the next number.
fn check_sequence(checkpoint: &mut Checkpoint, header: Header) {
    let log = &checkpoint.progress.log;
    let is_numbered = header.sequence > 0 && log.is_new(header.position);
    if let Some(expected) = log.next_sequence().filter(|next| is_numbered && *next != header.sequence) {
        let why =
            format!("there is a gap in its numbers: transaction {} came where {expected} was due", header.sequence);
        checkpoint.load().lose(header.position, why);
    }
}

/// A batch that is refused is cut up until the transaction to blame stands alone, with all before it delivered.
async fn deliver_whole(
    pieces: &[Piece],
    committer: &mut Committer<'_>,
    verifier: &mut Verifier,
    retry: &mut Retry,
) -> Result<()> {
    let mut batches = vec![pieces];
    while let Some(batch) = batches.pop().filter(|_| !committer.needs_rewind) {
        let mut writer = Writer::new(committer, verifier);
        let delivered = match writer.write(batch).await {
            Ok(()) => writer.commit(&batch[batch.len() - 1]).await.map_err(Box::from),
            refused => refused,
        };
        let Err(refused) = delivered else { continue };
        let can_retry = Retry::applies(committer, &refused.fault);
        if batch.len() == 1 && can_retry {
            retry.pause(committer, &refused.fault).await?;
            batches.push(batch);
        } else if batch.len() == 1 || !refused.fault.is_blocked() && !can_retry {
            return refused.recover_or_stop(committer, &batch[0]).await;
        } else {
            committer.start_over().await?;
            let cut = refused.blamed.map_or(batch.len() / 2, |(piece, _)| piece);
            batches.extend(
                [&batch[cut + 1..], &batch[cut..=cut], &batch[..cut]].into_iter().filter(|part| !part.is_empty()),
            );
        }
    }
    Ok(())
}

/// The pauses between tries of a transaction that waits for something at the destination, and keeps its worker.
#[derive(Default)]
struct Retry {
    /// Where reading stood at the last try.
    cursor: Cursor,
    pause: Duration,
}

impl Retry {
    fn applies(committer: &Committer<'_>, fault: &Fault) -> bool {
        fault.code == FaultCode::LockWait || committer.checkpoint.policy.has_local_writes && fault.is_transient()
    }

    /// Rolls back, which fails if the fault was the connection's, and pauses for longer each time.
    async fn pause(&mut self, committer: &mut Committer<'_>, fault: &Fault) -> Result<()> {
        committer.start_over().await?;
        let cursor = committer.checkpoint.progress.log.cursor();
        let pause = match fault.code {
            // Each try keeps the table's readers waiting for a moment.
            FaultCode::LockWait => LONGEST_PAUSE,
            _ if cursor == self.cursor => (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE),
            _ => FIRST_PAUSE,
        };
        *self = Self { cursor, pause };
        if pause >= SHOWN_FROM {
            committer.reporter.awaits(&match fault.code {
                FaultCode::ServerBusy | FaultCode::ConnectionLost => {
                    format!("its destination, where it {}", fault.cause)
                }
                _ => fault.cause.clone(),
            });
        }
        committer.reporter.wrote_parts();
        tokio::time::sleep(pause).await;
        Ok(())
    }
}
