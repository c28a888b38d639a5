//! Moves the source's log into the log queue.
//!
//! Invariant: confirmed to the source <= checkpoint in the store <= durable in the queue.
//! A crash at any point repeats frames from the checkpoint on, which readers drop. Confirming what
//! is merely in the queue would be wrong: a superseded writer's frames are durable, but not accepted.

use std::{sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, FutureExt, OptionFuture};
use millrace_model::{Fault, Lsn, Position, Result, Signal};
use millrace_postgres::replication::{LogStream, Logged};
use millrace_queue::Queues;
use millrace_store::Save;
use millrace_telemetry::{Counter, Metric};
use millrace_wire::{Framer, Header};
use tokio::{
    sync::watch,
    time::{Instant, MissedTickBehavior},
};

use crate::{
    slot::Start,
    state::{Capture, Checkpoint},
};

const TICK: Duration = Duration::from_secs(1);
const CHECKPOINT_EVERY: Duration = Duration::from_millis(250);
/// Progress without transactions costs a frame and a checkpoint, which may itself write to the
/// source's server: so it is not recorded at once.
const IDLE_PROGRESS_EVERY: Duration = Duration::from_secs(2);
/// Behind a backlog nobody gains from small frames, and each costs the broker as much as a large one.
const LINGER: Duration = Duration::from_millis(100);
const PING_AFTER: Duration = Duration::from_secs(10);
const SILENT_AFTER: Duration = Duration::from_secs(90);
/// With this many frames unsent, reading waits, and so does the source.
const MOST_UNSENT: usize = 4;
/// Those frames, the ones being made and sent, and what has been read.
const SOURCE_BYTES: usize = 8 << 20;

pub async fn run(capture: Arc<Capture>, queues: Arc<dyn Queues>, queue: String, start: Start) -> Result<()> {
    let Start { log, mut checkpoint, incarnation, from } = start;
    let _memory = capture.node.memory.take(SOURCE_BYTES);
    let mut framer = Framer::new(capture.lease.epoch, checkpoint.durable);
    if let Some(new_slot) = checkpoint.new_slot.take() {
        framer.begin(Header { position: Position::new(incarnation, from), ..Header::default() });
        new_slot.replaces.into_iter().for_each(|why| framer.signal(&Signal::Break(why)));
        framer.commit();
        framer.advance(Position::new(incarnation, from));
        framer.flush();
        while let Some(sealed) = framer.take() {
            queues.append_all(&queue, &sealed.messages).await?;
            checkpoint.durable = sealed.durable;
        }
        capture.lease.save(Save::default().checkpoint(&checkpoint)).await?;
    }
    let (durable, saved) = (watch::Sender::new(checkpoint.durable), watch::Sender::new(checkpoint.durable.lsn));
    let pump = Pump {
        log,
        framer,
        incarnation,
        passed: from,
        captured: Metric::CapturedTransactions.counter(&capture.plan.source),
    };
    tokio::select! {
        fault = pump.run(&capture, &*queues, &queue, &durable, saved.subscribe()) => fault,
        fault = keep_checkpoint(&capture, checkpoint, durable.subscribe(), &saved) => fault,
    }
}

async fn keep_checkpoint(
    capture: &Capture,
    mut checkpoint: Checkpoint,
    mut durable: watch::Receiver<Position>,
    saved: &watch::Sender<Lsn>,
) -> Result<()> {
    loop {
        durable.changed().await.map_err(Fault::passing)?;
        checkpoint.durable = *durable.borrow_and_update();
        capture.lease.save(Save::default().checkpoint(&checkpoint).report(&capture.latest_report())).await?;
        saved.send_replace(checkpoint.durable.lsn);
        tokio::time::sleep(CHECKPOINT_EVERY).await;
    }
}

struct Pump {
    log: LogStream,
    framer: Framer,
    incarnation: u32,
    /// The source has sent every transaction up to here.
    passed: Lsn,
    captured: Counter,
}

impl Pump {
    async fn run(
        mut self,
        capture: &Capture,
        queues: &(dyn Queues + 'static),
        queue: &str,
        durable: &watch::Sender<Position>,
        mut saved: watch::Receiver<Lsn>,
    ) -> Result<()> {
        let mut sending: Option<BoxFuture<'_, Result<Position>>> = None;
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut heard, mut sent) = (Instant::now(), Instant::now());
        loop {
            // One frame is in flight; the next gathers meanwhile, so frames grow with the load.
            let linger = Some(sent + LINGER)
                .filter(|until| sending.is_none() && self.log.is_behind() && Instant::now() < *until);
            if sending.is_none() {
                if self.framer.sealed_frames() == 0 && linger.is_none() {
                    self.framer.flush();
                }
                sending = self.framer.take().map(|sealed| {
                    sent = Instant::now();
                    async move { queues.append_all(queue, &sealed.messages).await.map(|_| sealed.durable) }.boxed()
                });
            }
            let has_room = self.framer.sealed_frames() < MOST_UNSENT;
            let confirm = tokio::select! {
                Some(position) = OptionFuture::from(sending.as_mut()) => {
                    sending = None;
                    let behind = self.log.behind().as_secs_f64();
                    capture.note(|report| report.behind_seconds = behind);
                    durable.send_replace(position?);
                    false
                }
                read = self.log.read(), if has_room => {
                    read?;
                    heard = Instant::now();
                    self.take_in()?;
                    // A server that is shutting down asks until all that it sent is confirmed.
                    if self.log.reply_wanted() {
                        self.record_progress();
                    }
                    self.log.reply_wanted()
                }
                Some(()) = OptionFuture::from(linger.map(tokio::time::sleep_until)) => false,
                _ = saved.changed() => true,
                _ = tick.tick() => {
                    if !has_room {
                        heard = Instant::now();
                    } else if heard.elapsed() > SILENT_AFTER {
                        return Err(Fault::passing("the source has fallen silent"));
                    }
                    if sent.elapsed() >= IDLE_PROGRESS_EVERY {
                        self.record_progress();
                    }
                    if self.log.behind().is_zero() {
                        capture.report(|report| report.behind_seconds = 0.0).await?;
                    }
                    true
                }
            };
            if confirm {
                let lsn = *saved.borrow_and_update();
                self.log.confirm(lsn, heard.elapsed() > PING_AFTER).await?;
            }
        }
    }

    fn record_progress(&mut self) {
        if !self.framer.is_open() {
            self.framer.advance(Position::new(self.incarnation, self.passed));
        }
    }

    fn take_in(&mut self) -> Result<()> {
        let mut transactions = 0;
        self.log.drain(|logged| match logged {
            Logged::Begin { position, committed_at } => {
                self.framer.begin(Header {
                    position: Position::new(self.incarnation, position),
                    sequence: 0,
                    committed_at,
                });
            }
            Logged::Change(change) => self.framer.change(&change),
            Logged::Signal(signal) => self.framer.signal(&signal),
            Logged::Commit => {
                self.framer.commit();
                transactions += 1;
            }
            Logged::Passed(lsn) => self.passed = self.passed.max(lsn),
        })?;
        if transactions > 0 {
            self.captured.add(transactions);
        }
        Ok(())
    }
}
