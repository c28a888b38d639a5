//! The events that messages have been turned into, until capture takes them.

use std::sync::Arc;

use millrace_connector::LogEvent;
use millrace_model::{Change, Header, Op, Position, RowSchema, RowWriter, Signal};

enum Event {
    Begin(Header),
    Change { schema: Arc<RowSchema>, op: Op, old: Option<RowWriter>, new: Option<RowWriter> },
    Signal(Signal),
    Commit,
    Abort,
}

pub struct EventBuffer {
    events: Vec<Event>,
    /// The position of the last transaction that had anything in it. An empty one leaves no trace in the log queue.
    position: Position,
    /// The open transaction's position, and whether it has anything in it.
    open: Option<(Position, bool)>,
}

impl EventBuffer {
    pub(crate) fn after(position: Position) -> Self {
        Self { events: Vec::new(), position, open: None }
    }

    pub(crate) fn position(&self) -> Position {
        self.position
    }

    pub(crate) fn begin(&mut self, header: Header) {
        self.open = Some((header.position, false));
        self.events.push(Event::Begin(header));
    }

    fn add(&mut self, event: Event) {
        self.open = self.open.map(|(position, _)| (position, true));
        self.events.push(event);
    }

    pub(crate) fn change(&mut self, schema: Arc<RowSchema>, op: Op, old: Option<RowWriter>, new: Option<RowWriter>) {
        self.add(Event::Change { schema, op, old, new });
    }

    pub(crate) fn signal(&mut self, signal: Signal) {
        self.add(Event::Signal(signal));
    }

    pub(crate) fn commit(&mut self) {
        if let Some((position, true)) = self.open.take() {
            self.position = position;
        }
        self.events.push(Event::Commit);
    }

    pub(crate) fn abandon(&mut self) {
        if self.open.take().is_some() {
            self.events.push(Event::Abort);
        }
    }

    pub fn drain(&mut self, emit: &mut dyn FnMut(LogEvent<'_>)) {
        for event in self.events.drain(..) {
            match event {
                Event::Begin(header) => emit(LogEvent::Begin(header)),
                Event::Change { schema, op, old, new } => {
                    let [old, new] = [&old, &new].map(|row| row.as_ref().map(RowWriter::row));
                    emit(LogEvent::Change(Change::new(&schema, op, old, new)));
                }
                Event::Signal(signal) => emit(LogEvent::Signal(signal)),
                Event::Commit => emit(LogEvent::Commit),
                Event::Abort => emit(LogEvent::Abort),
            }
        }
    }
}
