//! Moves the source's log into the log queue.
//!
//! Invariant: confirmed to the source <= checkpoint in the store <= durable in the queue.
//! (On the embedded queue, the first may pass the second while the store is unreachable: see `checkpoints.rs`.)
//! A crash at any point repeats frames from the checkpoint on, which readers drop. Confirming what
//! is merely in the queue would be wrong: a superseded writer's frames are durable, but not accepted.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::{BoxFuture, FutureExt, OptionFuture};
use millrace_model::{Fault, Header, Lsn, Op, Position, Result, Signal, peer::is_bookkeeping};
use millrace_postgres::{
    replication::{Backlog, LogStream, Logged, Replication},
    source::Connector,
};
use millrace_queue::Queues;
use millrace_store::Save;
use millrace_telemetry::{Counter, Metric};
use millrace_wire::{Framer, Sealed};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, MissedTickBehavior},
};

use crate::{
    checkpoints::{Checkpointer, Sent},
    confirm::Confirmer,
    slot::Start,
    stamp::stamp,
    state::Capture,
};

const TICK: Duration = Duration::from_secs(1);

/// Progress without transactions costs a frame and a checkpoint, which may itself write to the
/// source's server: so it is not recorded at once.
const IDLE_PROGRESS_EVERY: Duration = Duration::from_secs(2);
/// Behind a backlog nobody gains from small frames, and each costs the broker as much as a large one.
const LINGER: Duration = Duration::from_millis(100);
/// The answers show that the connection is alive.
const PING_AFTER: Duration = Duration::from_millis(1500);
const SILENT_AFTER: Duration = Duration::from_secs(90);
/// Longer than the source lets a step's statements run.
const LONGEST_STEP: Duration = Duration::from_secs(400);
/// With this many frames unsent, reading waits, and so does the source.
const MOST_UNSENT: usize = 4;
/// Those frames, the ones being made and sent, what has been read, and the chunks of loads.
pub(crate) const SOURCE_BYTES: usize = 12 << 20;

fn silent() -> Fault {
    Fault::passing("the source has fallen silent")
}

async fn send(queues: &(dyn Queues + 'static), queue: &str, sealed: Sealed) -> Result<Sent> {
    let offset = queues.append_all(queue, &sealed.messages).await?;
    Ok(Sent {
        position: sealed.durable,
        bytes: sealed.bytes,
        last: sealed.last,
        offset: (sealed.upto == sealed.durable).then_some(offset),
    })
}

pub(crate) async fn run(
    capture: Arc<Capture>,
    queues: Arc<dyn Queues>,
    queue: String,
    start: Start,
    source: Connector,
) -> Result<()> {
    let Start { replication, backlog, mut checkpoint, incarnation, from } = start;
    let mut framer = Framer::new(capture.lease.epoch, checkpoint.durable);
    // It is next saved behind a frame of this epoch.
    checkpoint.epoch = capture.lease.epoch;
    if let Some(new_slot) = checkpoint.new_slot.take() {
        framer.begin(Header { position: Position::new(incarnation, from), ..Header::default() });
        checkpoint.last = None;
        new_slot.replaces.into_iter().for_each(|why| framer.signal(&Signal::Break(why)));
        framer.commit();
        framer.advance(Position::new(incarnation, from));
        framer.flush();
        while let Some(sealed) = framer.take() {
            send(&*queues, &queue, sealed).await?.enter(&mut checkpoint);
        }
        capture.lease.save(Save::default().checkpoint(&checkpoint)).await?;
    }
    let (durable, saved) = (watch::Sender::<Sent>::default(), watch::Sender::new(checkpoint.durable.lsn));
    let hurry = Notify::new();
    let pump = Pump {
        capture: &capture,
        queues: &*queues,
        queue: &queue,
        framer,
        incarnation,
        passed: from,
        is_echo: false,
        open: (0, from),
        durable: &durable,
        saved: saved.subscribe(),
        confirmer: Confirmer::new(source.connect().await?),
        successor: None,
        is_closing: false,
        captured: Metric::CapturedTransactions.counter(&capture.plan.source),
    };
    let is_only_writer = queues.is_exclusive();
    let checkpointer = Checkpointer {
        capture: &capture,
        checkpoint,
        durable: durable.subscribe(),
        confirmable: &saved,
        is_only_writer,
    };
    tokio::select! {
        fault = pump.run(backlog, replication, &hurry) => fault,
        fault = checkpointer.run(&hurry) => fault,
    }
}

struct Pump<'a> {
    capture: &'a Capture,
    queues: &'a (dyn Queues + 'static),
    queue: &'a str,
    framer: Framer,
    incarnation: u32,
    /// The source has sent every transaction up to here.
    passed: Lsn,
    /// The open transaction is another member's, in the source's peer group.
    is_echo: bool,
    /// The open transaction's id and position.
    open: (u32, Lsn),
    durable: &'a watch::Sender<Sent>,
    saved: watch::Receiver<Lsn>,
    captured: Counter,
    confirmer: Confirmer,
    /// The connection for the next stream. With one, the present stream ends after the open transaction.
    successor: Option<Replication>,
    /// That transaction has ended, and what the stream has beyond it is left to the next.
    is_closing: bool,
}

impl Pump<'_> {
    /// Returns only with a fault. `hurry` has the checkpoint saved at once.
    async fn run(mut self, mut backlog: Option<Backlog>, mut replication: Replication, hurry: &Notify) -> Result<()> {
        while let Some(backlog) = &mut backlog
            && let Some(mut log) = tokio::time::timeout(LONGEST_STEP, backlog.step(self.framer.position().lsn))
                .await
                .map_err(|_| silent())??
        {
            let after = self.framer.position().lsn;
            self.queue_all(&mut log).await?;
            let upto = self.framer.position().lsn;
            backlog.took(&log, upto.0 - after.0);
            log.close().await;
            hurry.notify_one();
            self.saved.wait_for(|saved| *saved >= upto).await.map_err(Fault::passing)?;
        }
        loop {
            let mut log = replication.stream(&self.capture.objects(), self.framer.position().lsn).await?;
            self.queue_all(&mut log).await?;
            log.close().await;
            (replication, self.is_closing) = (self.successor.take().ok_or_else(silent)?, false);
            let saved = *self.saved.borrow();
            self.confirmer.move_slot(saved).await?;
        }
    }

    /// Returns once the log has ended or is to be closed, and all of it is durable.
    async fn queue_all(&mut self, log: &mut LogStream) -> Result<()> {
        let Self { capture, queues, queue, .. } = *self;
        let mut sending: Option<BoxFuture<'_, Result<Sent>>> = None;
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut heard, mut sent) = (Instant::now(), Instant::now());
        loop {
            // One frame is in flight; the next gathers meanwhile, so frames grow with the load.
            let linger =
                Some(sent + LINGER).filter(|until| sending.is_none() && log.is_behind() && Instant::now() < *until);
            if sending.is_none() {
                if self.framer.sealed_frames() == 0 && linger.is_none() {
                    self.framer.flush();
                }
                sending = self.framer.take().map(|sealed| {
                    sent = Instant::now();
                    send(queues, queue, sealed).boxed()
                });
            }
            if sending.is_none() && (log.has_ended() || self.is_closing && linger.is_none()) {
                return Ok(());
            }
            let has_room = self.framer.sealed_frames() < MOST_UNSENT;
            let confirm = tokio::select! {
                Some(outcome) = OptionFuture::from(sending.as_mut()) => {
                    sending = None;
                    let behind = log.behind().as_secs_f64();
                    capture.note(|report| report.behind_seconds = behind);
                    let outcome = outcome?;
                    self.durable.send_modify(|sent| *sent = outcome.after(*sent));
                    capture.queued.send_replace(outcome.position);
                    false
                }
                read = log.read(), if has_room && !log.has_ended() && !self.is_closing => {
                    read?;
                    heard = Instant::now();
                    self.take_in(log)?;
                    // A server that is shutting down asks until all that it sent is confirmed.
                    if log.reply_wanted() || log.has_ended() {
                        self.record_progress();
                    }
                    log.reply_wanted()
                }
                Some(()) = OptionFuture::from(linger.map(tokio::time::sleep_until)) => false,
                _ = self.saved.changed() => true,
                _ = tick.tick() => {
                    if !has_room {
                        heard = Instant::now();
                    } else if heard.elapsed() > SILENT_AFTER {
                        return Err(silent());
                    }
                    if sent.elapsed() >= IDLE_PROGRESS_EVERY {
                        self.record_progress();
                    }
                    // It is saved with the checkpoint, so that reading never waits for the store.
                    if log.is_caught_up() && capture.note(|report| report.behind_seconds = 0.0) {
                        self.durable.send_modify(|_| {});
                    }
                    true
                }
            };
            if confirm {
                let lsn = *self.saved.borrow_and_update();
                let successor = self.confirmer.confirm(log, lsn, heard.elapsed() > PING_AFTER).await?;
                self.successor = self.successor.take().or(successor);
                self.is_closing |= self.successor.is_some() && !self.framer.is_open();
            }
        }
    }

    fn record_progress(&mut self) {
        if !self.framer.is_open() {
            self.framer.advance(Position::new(self.incarnation, self.passed));
        }
    }

    fn take_in(&mut self, log: &mut LogStream) -> Result<()> {
        let mut transactions = 0;
        log.drain(|logged| match logged {
            _ if self.is_closing => {}
            Logged::Begin { position, committed_at, xid } => {
                (self.is_echo, self.open) = (false, (xid, position));
                self.framer.begin(Header {
                    position: Position::new(self.incarnation, position),
                    sequence: 0,
                    committed_at,
                    xid,
                });
            }
            Logged::Change(change) if is_bookkeeping(&change, self.is_echo) => {}
            Logged::Change(change) | Logged::Loose(change) => {
                if change.op == Op::Truncate {
                    self.capture.drift.announced().note_truncate(change.shape.table, self.open.0, self.open.1);
                }
                stamp(&mut self.framer, &self.capture.plan.source);
                self.framer.change(&change);
            }
            Logged::Signal(signal) => {
                if let Signal::Schema(change) = &signal {
                    self.capture.schema_seen.store(true, Relaxed);
                    self.capture.drift.announced().take_in(change, self.open.0, self.open.1);
                }
                self.is_echo |= matches!(signal, Signal::Echo(_));
                self.framer.signal(&signal);
            }
            Logged::Commit => {
                self.framer.commit();
                transactions += 1;
                self.is_closing = self.successor.is_some();
            }
            Logged::Passed(lsn) => self.passed = self.passed.max(lsn),
        })?;
        if transactions > 0 {
            self.captured.add(transactions);
        }
        Ok(())
    }
}
