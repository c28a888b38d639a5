//! Takes each transaction from a queue once and in order.
//!
//! Invariant: every transaction up to `at` has been handed out, or lies before a reported gap.
//! A frame is accepted if it starts at or before `at` and ends beyond it.
//!
//! A writer has one message in flight and ends its epoch on any error, and its successor starts
//! from a checkpoint that covers only acknowledged frames. So a frame that starts beyond `at`
//! is never a hole that a later epoch fills: the queue has lost something.

use std::collections::VecDeque;

use millrace_model::{Cursor, Position};

use crate::{
    envelope::{Opener, Unreadable},
    frame::{Decoder, Piece},
};

#[derive(Clone, Debug)]
pub enum Event {
    Piece(Piece),
    /// The transaction whose parts were coming will not be finished. It may come again.
    Abandon,
    /// The log has moved on without a transaction.
    Progress(Cursor),
    /// What lay between `after` and `resume.at` is not in the queue.
    Gap {
        after: Position,
        resume: Cursor,
    },
}

struct Unfinished {
    position: Position,
    epoch: u64,
    next_part: u64,
}

pub struct Reader {
    at: Position,
    unfinished: Option<Unfinished>,
    opener: Opener,
    decoder: Decoder,
    events: VecDeque<Event>,
}

impl Reader {
    /// Expects the messages from `cursor.offset` on.
    pub fn new(cursor: Cursor) -> Self {
        Self {
            at: cursor.at,
            unfinished: None,
            opener: Opener::new(cursor.epoch),
            decoder: Decoder::default(),
            events: VecDeque::new(),
        }
    }

    pub fn pop(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    pub fn peek(&self) -> Option<&Event> {
        self.events.front()
    }

    pub fn push(&mut self, offset: u64, message: &[u8]) -> Result<(), Unreadable> {
        let Some(opened) = self.opener.push(offset, message)? else { return Ok(()) };
        let (span, pieces) = self.decoder.decode(&opened.payload).ok_or(Unreadable::Damaged)?;
        let epoch = opened.epoch;
        let within = |at| Cursor { offset: opened.offset, at, epoch };
        let past = Cursor { offset: offset + 1, at: span.upto, epoch };

        let continues = self.unfinished.take().map(|unfinished| {
            (unfinished.position, unfinished.epoch, unfinished.next_part) == (span.upto, epoch, span.part)
        });
        if continues == Some(false) {
            self.events.push_back(Event::Abandon);
        }
        if span.upto <= self.at {
            return Ok(());
        }
        if span.part > 0 && continues != Some(true) {
            self.gap(past);
            return Ok(());
        }
        if span.after > self.at {
            self.gap(within(span.after));
        }
        if span.more {
            self.unfinished = Some(Unfinished { position: span.upto, epoch, next_part: span.part + 1 });
            self.events.extend(pieces.into_iter().map(Event::Piece));
            return Ok(());
        }
        for mut piece in pieces {
            let position = piece.header.position;
            if position > self.at {
                self.at = position;
                piece.resume = if position == span.upto { past } else { within(position) };
                self.events.push_back(Event::Piece(piece));
            }
        }
        if span.upto > self.at {
            self.at = span.upto;
            self.events.push_back(Event::Progress(past));
        }
        Ok(())
    }

    fn gap(&mut self, resume: Cursor) {
        self.events.push_back(Event::Gap { after: self.at, resume });
        self.at = resume.at;
    }
}
