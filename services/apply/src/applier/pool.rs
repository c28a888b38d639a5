//! A stream's worker pool: its connections to the destination (`agents` in the definitions), which write batches side by side.
//!
//! Invariant: only the batch whose turn it is commits, and nothing written ahead counts until then.
//! So whatever goes wrong ahead, the batch is rolled back and written in its turn as if by one worker.
//!
//! A batch that waits for its turn holds locks, and the database cannot see what it waits for. If an
//! earlier batch needs one of them, perhaps behind another session, no deadlock is ever detected.
//! So a worker that waits gives up its work as soon as it finds any session waiting for it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use millrace_batch::dependencies::{Footprint, held_back};
use millrace_connector::{Sink, SinkFactory};
use millrace_model::{Fault, Result};
use tokio::{sync::oneshot, task::JoinSet};

use super::batch::Batch;

const LOOK_FOR_BLOCKED_EVERY: Duration = Duration::from_millis(100);
/// How long a destination that has refused a connection is spared the next attempt.
const RETRY_CONNECTING_AFTER: Duration = Duration::from_secs(60);

pub(crate) type Worker = Box<dyn Sink>;

/// For each of a batch's changes, whether it is still to be written. `None` if the worker gave up.
pub(crate) type Unwritten = Option<Vec<bool>>;

pub(crate) struct WorkerPool {
    stream: String,
    factory: Option<SinkFactory>,
    /// How many more workers there may be.
    free_slots: usize,
    connecting: JoinSet<Result<Worker>>,
    refused_at: Option<Instant>,
    idle: Vec<Worker>,
    needed: bool,
    has_grown_buffers: bool,
}

impl WorkerPool {
    /// The stream has one of its `agents` already.
    pub(crate) fn new(stream: String, agents: usize, factory: Option<SinkFactory>) -> Self {
        Self {
            stream,
            factory,
            free_slots: agents - 1,
            connecting: JoinSet::new(),
            refused_at: None,
            idle: Vec::new(),
            needed: false,
            has_grown_buffers: false,
        }
    }

    /// Waits for a worker that has no work, which may be for ever. Cancelling it loses nothing.
    pub(crate) async fn worker(&mut self) -> Worker {
        self.needed = true;
        if let Some(worker) = self.idle.pop() {
            return worker;
        }
        let may_ask = self.free_slots > 0 && self.refused_at.is_none_or(|at| at.elapsed() > RETRY_CONNECTING_AFTER);
        if let Some(factory) = self.factory.as_ref().filter(|_| may_ask && self.connecting.is_empty()) {
            self.connecting.spawn(factory());
        }
        match self.connecting.join_next().await.map(|joined| joined.map_err(Fault::interrupted)?) {
            Some(Ok(worker)) => {
                self.free_slots -= 1;
                return worker;
            }
            Some(Err(fault)) if self.refused_at.replace(Instant::now()).is_none() => {
                tracing::warn!("{} goes on with fewer agents: {}", self.stream, fault.cause);
            }
            Some(Err(_)) | None => {}
        }
        std::future::pending().await
    }

    /// The worker whose turn it is has written a large row.
    pub(crate) fn note_grown_buffers(&mut self) {
        self.has_grown_buffers = true;
    }

    /// Takes the worker whose turn is over. If its buffers have swollen, a new one will take its place.
    pub(crate) fn take_back(&mut self, worker: Worker) {
        if std::mem::take(&mut self.has_grown_buffers) {
            self.free_slots += 1;
        } else {
            self.idle.push(worker);
        }
    }

    pub(crate) fn has_idle_workers(&self) -> bool {
        !self.idle.is_empty() || !self.connecting.is_empty()
    }

    /// Closes the connections that have no work.
    pub(crate) fn close_idle(&mut self) {
        self.free_slots += self.idle.drain(..).count();
        self.connecting = JoinSet::new();
    }

    /// Closes the idle connections unless a worker was asked for since the last call.
    pub(crate) fn close_unneeded(&mut self) {
        if !std::mem::take(&mut self.needed) {
            self.close_idle();
        }
    }
}

/// A worker's work on a batch before its turn. Dropping it rolls that back.
pub(crate) struct WriteAhead {
    turn: oneshot::Sender<()>,
    task: JoinSet<Result<(Worker, Unwritten)>>,
}

impl WriteAhead {
    /// Starts on those changes to `tables` that do not depend on the `earlier` batches.
    pub(crate) fn start(mut worker: Worker, batch: Arc<Batch>, earlier: Vec<Arc<Batch>>, tables: Vec<u32>) -> Self {
        let (turn, its_turn) = oneshot::channel();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let held = match write(&mut *worker, &batch, earlier, &tables).await {
                Some(held) if await_turn(&mut *worker, its_turn).await? => Some(held),
                _ => worker.roll_back().await.map(|()| None)?,
            };
            Ok((worker, held))
        });
        Self { turn, task }
    }

    /// Once all earlier batches have committed: the worker, with its transaction still open.
    pub(crate) async fn take_turn(self) -> Result<(Worker, Unwritten)> {
        let Self { turn, mut task } = self;
        drop(turn);
        let joined = task.join_next().await.expect("there is one task");
        joined.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

async fn write(worker: &mut dyn Sink, batch: &Batch, earlier: Vec<Arc<Batch>>, tables: &[u32]) -> Unwritten {
    let worker = worker.parallel()?;
    let mut footprints = Vec::new();
    for earlier in &earlier {
        let trace = async || {
            let changes = earlier.changes(tables);
            worker.orders(&changes).await.map(|orders| Footprint::of(&changes, &orders))
        };
        footprints.push(earlier.footprint.get_or_try_init(trace).await.ok()?);
    }
    let mut changes = batch.changes(tables);
    let held = held_back(&changes, &worker.orders(&changes).await.ok()?, &footprints);
    // The earlier batches' memory is free once they have committed.
    drop(earlier);
    let mut is_held = held.iter();
    changes.retain(|_| is_held.next() == Some(&false));
    (changes.is_empty() || worker.write_ahead(&changes).await).then_some(held)
}

/// Returns false if the worker blocks another session.
async fn await_turn(worker: &mut dyn Sink, mut turn: oneshot::Receiver<()>) -> Result<bool> {
    while tokio::time::timeout(LOOK_FOR_BLOCKED_EVERY, &mut turn).await.is_err() {
        if let Some(worker) = worker.parallel()
            && worker.blocks_another().await?
        {
            return Ok(false);
        }
    }
    Ok(true)
}
