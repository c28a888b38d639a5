//! Capture and the router, with their leases. A step returns false if its worker ends.

use std::collections::VecDeque;

use millrace_model::{Lsn, Position, Route, definitions::Size};
use millrace_router::{Checkpoint, Recipient, Routing};
use millrace_wire::Framer;

use super::{History, Luck, Queue, Reading, STREAMS};

#[derive(Default)]
pub(crate) struct Store {
    capture: (u64, Position),
    router: (u64, (Checkpoint, Vec<Route>)),
    /// The source has discarded its log up to here.
    confirmed: Position,
}

impl Store {
    pub(crate) fn epochs(&self) -> u64 {
        self.capture.0 + self.router.0
    }
}

/// False if it is refused, or its reply is lost.
fn save<T>(lease: &mut (u64, T), epoch: u64, checkpoint: T, luck: &mut Luck) -> bool {
    if lease.0 == epoch {
        lease.1 = checkpoint;
    }
    lease.0 == epoch && !luck.strikes(20)
}

pub(crate) struct Capture {
    epoch: u64,
    framer: Framer,
    durable: Position,
}

impl Capture {
    pub(crate) fn start(store: &mut Store, history: &History, luck: &mut Luck) -> Self {
        store.capture.0 += 1;
        let (epoch, durable) = store.capture;
        let mut framer = Framer::with_frame_bytes(epoch, durable, luck.rng.usize(10..120));
        // PostgreSQL skips what has been confirmed, without a word.
        history.read(durable.max(store.confirmed), &mut framer);
        Self { epoch, framer, durable }
    }

    pub(crate) fn step(&mut self, store: &mut Store, history: &History, log: &mut Queue, luck: &mut Luck) -> bool {
        let at = self.framer.position();
        match luck.rng.u8(..10) {
            0..3 => history.read(at, &mut self.framer),
            3 if at.lsn.0.is_multiple_of(10) => self.framer.advance(Position::new(1, Lsn(at.lsn.0 + 5))),
            4 => {
                if !save(&mut store.capture, self.epoch, self.durable, luck) {
                    return false;
                }
                store.confirmed = store.confirmed.max(self.durable);
            }
            _ => {
                if self.framer.sealed_frames() == 0 {
                    self.framer.flush();
                }
                let Some(sealed) = self.framer.take() else { return true };
                self.durable = sealed.durable;
                return sealed.messages.into_iter().all(|message| log.append(message, luck));
            }
        }
        true
    }
}

pub(crate) struct Router {
    epoch: u64,
    reading: Reading,
    routing: Routing,
    unsent: [VecDeque<Vec<u8>>; STREAMS],
}

impl Router {
    pub(crate) fn start(store: &mut Store, history: &History) -> Self {
        store.router.0 += 1;
        let (epoch, (checkpoint, routes)) = &store.router;
        let recipients =
            history.streams.iter().map(|id| Recipient { id: id.clone(), masker: None, cap: Size(u64::MAX) });
        let routing = Routing::new(*epoch, checkpoint, routes.clone(), recipients);
        Self { epoch: *epoch, reading: Reading::new(checkpoint.cursor), routing, unsent: Default::default() }
    }

    pub(crate) fn step(&mut self, store: &mut Store, log: &mut Queue, queues: &mut [Queue], luck: &mut Luck) -> bool {
        if let Some(stream) =
            luck.rng.choice((0..STREAMS).filter(|own| !self.unsent[*own].is_empty()).collect::<Vec<_>>())
        {
            return queues[stream].append(self.unsent[stream].pop_front().unwrap(), luck);
        }
        if luck.rng.u8(..3) == 0 {
            let checkpoint = self.routing.checkpoint();
            let needed = checkpoint.cursor.offset;
            if !save(&mut store.router, self.epoch, (checkpoint, self.routing.routes.clone()), luck) {
                return false;
            }
            log.start = log.start.max(needed);
        }
        let events = std::iter::from_fn(|| self.reading.next(log, store.router.0 == self.epoch));
        events
            .take(luck.rng.usize(1..6))
            .for_each(|event| self.routing.take_in(&event, &mut std::collections::BTreeMap::new()));
        for (output, unsent) in self.routing.outputs.iter_mut().zip(&mut self.unsent) {
            unsent.extend(output.take_sealed().into_iter().flat_map(|sealed| sealed.messages));
        }
        true
    }
}
