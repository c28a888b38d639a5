//! Turns a topic's messages into transactions of the log. No I/O.
//!
//! Invariant: a transaction's position follows from the offset of its first message, so reading again from
//! a checkpoint makes the same log. Capture's own signals take the positions between.
//!
//! A table's load is one transaction that empties and fills it. If its writer breaks off, none of it counts.

mod entries;

use std::{collections::HashMap, sync::Arc};

use millrace_format::transaction::{Message, MessageKind};
use millrace_model::{Header, Lsn, Position, Shape, Signal, TableName, time::parse_moment};
use millrace_wire::Framer;
use serde::{Deserialize, Serialize};

use super::tables::{Tables, table_name};

/// So many signals can lie between two messages.
const SIGNAL_BITS: u32 = 24;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    /// The first message that has not been taken in.
    pub offset: u64,
    pub position: Position,
    /// No signal has had a position beyond this.
    pub signalled: Lsn,
    /// The writer's last transaction, unless any may come next.
    sequence: Option<u64>,
    pub subscription: Option<String>,
    stream_id: Option<String>,
    /// The last of the plan's renewals that has let a gap pass.
    pub renewals: u64,
    /// The topic had lost its first messages when reading began, so a table may have rows that never come.
    is_trimmed: bool,
    /// The digest of the subscriptions whose streams have had every table's description.
    pub described_for: u32,
}

impl Standing {
    pub fn starting_at(offset: u64, renewals: u64) -> Self {
        Self { offset, renewals, is_trimmed: offset > 0, ..Self::default() }
    }
}

pub enum Flaw {
    Malformed(String),
    Gap(String),
}

impl From<String> for Flaw {
    fn from(why: String) -> Self {
        Flaw::Malformed(why)
    }
}

/// The transaction or the table's load whose parts are coming.
#[derive(Clone, PartialEq)]
enum Subject {
    Transaction(u64),
    Load(TableName),
}

#[derive(Clone, Default)]
pub struct State {
    pub standing: Standing,
    pub tables: Arc<Tables>,
}

pub struct Relay {
    pub framer: Framer,
    /// The source in whose name transactions are stamped, if they are.
    pub stamps_as: Option<String>,
    /// As of the last whole transaction.
    pub whole: State,
    /// With the open one.
    state: State,
    /// With its last part.
    open: Option<(Subject, u64)>,
    /// The id and last shape of the tables that changes have named.
    met: HashMap<String, (u32, Option<Arc<Shape>>)>,
    messages: Arc<Shape>,
    /// Only this subscription's messages count.
    only: Option<String>,
    renewals: u64,
}

impl Relay {
    pub fn new(epoch: u64, whole: State, only: Option<String>, renewals: u64) -> Self {
        let (framer, messages) = (Framer::new(epoch, whole.standing.position), Shape::of_messages().into());
        Self {
            framer,
            stamps_as: None,
            state: whole.clone(),
            whole,
            open: None,
            met: HashMap::new(),
            messages,
            only,
            renewals,
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn described_for(&mut self, digest: u32) {
        self.state.standing.described_for = digest;
        self.whole = self.state.clone();
    }

    /// Takes a position for signals, which must be saved before it is used.
    pub fn reserve(&mut self) -> Position {
        let standing = &mut self.state.standing;
        standing.signalled = Lsn(standing.signalled.max(standing.position.lsn).0 + 1);
        self.whole = self.state.clone();
        Position::new(1, self.whole.standing.signalled)
    }

    pub fn signal(&mut self, position: Position, signals: &[Signal]) {
        self.framer.begin(Header { position, ..Header::default() });
        signals.iter().for_each(|signal| self.framer.signal(signal));
        self.commit();
    }

    fn commit(&mut self) {
        self.framer.commit();
        (self.open, self.state.standing.position) = (None, self.framer.position());
        self.whole = self.state.clone();
    }

    pub fn abandon(&mut self) {
        self.framer.abandon();
        self.met.clear();
        (self.open, self.state) = (None, self.whole.clone());
    }

    pub fn pass(&mut self, offset: u64) {
        self.state.standing.offset = offset + 1;
        if self.open.is_none() {
            self.whole = self.state.clone();
        }
    }

    fn begin(&mut self, offset: u64, committed_at: i64) {
        self.framer.begin(Header {
            position: Position::new(1, Lsn((offset + 1) << SIGNAL_BITS)),
            committed_at,
            ..Header::default()
        });
        self.stamps_as.iter().for_each(|source| crate::stamp::stamp(&mut self.framer, source));
    }

    /// Goes on only once an operator has agreed to a load. The break lies just before the message at `offset`.
    pub fn gap(&mut self, offset: u64, why: String) -> Result<(), Flaw> {
        self.abandon();
        if self.renewals <= self.state.standing.renewals {
            return Err(Flaw::Gap(why));
        }
        self.state.standing.renewals = self.renewals;
        self.break_off(offset, why);
        Ok(())
    }

    fn break_off(&mut self, offset: u64, why: String) {
        (self.state.standing.sequence, self.state.standing.offset) = (None, offset);
        // One message can show a gap, and also say that its stream is lost.
        let position = Position::new(1, Lsn(((offset + 1) << SIGNAL_BITS) - 1));
        if position > self.framer.position() {
            self.signal(position, &[Signal::Break(why)]);
        }
    }

    /// After a flaw, the open transaction must be abandoned.
    pub fn take(&mut self, offset: u64, bytes: &[u8], now: i64) -> Result<(), Flaw> {
        let message = Message::parse(bytes)?;
        let is_anothers = self.only.is_some() && message.subscription != self.only;
        if !(is_anothers || message.resend || message.partial || message.kind == MessageKind::Reply) {
            self.take_message(offset, &message, now)?;
        }
        self.pass(offset);
        Ok(())
    }

    fn check_writer(&mut self, message: &Message<'_>) -> Result<(), String> {
        if let Some((first, other)) = self
            .state
            .standing
            .subscription
            .as_ref()
            .zip(message.subscription.as_ref())
            .filter(|(a, b)| a != b && self.only.is_none())
        {
            return Err(format!(
                "it is from the subscription {other:?}, and earlier ones were from {first:?}; choose one with the source's key `subscription`"
            ));
        }
        // A stream that has been defined anew starts its numbers again.
        if message.stream_id.is_some() && message.stream_id != self.state.standing.stream_id {
            self.abandon();
            Arc::make_mut(&mut self.state.tables).forget_their_ids();
            (self.state.standing.stream_id, self.state.standing.sequence) = (message.stream_id.clone(), None);
        }
        self.state.standing.subscription = message.subscription.clone().or(self.state.standing.subscription.take());
        if self.open.is_none() {
            self.whole = self.state.clone();
        }
        Ok(())
    }

    fn take_message(&mut self, offset: u64, message: &Message<'_>, now: i64) -> Result<(), Flaw> {
        self.check_writer(message)?;
        let numbered = || {
            message
                .sequence
                .filter(|sequence| *sequence > 0)
                .ok_or("a transaction needs a \"sequence\" from 1 on".to_owned())
        };
        let (subject, follows) = match message.kind {
            MessageKind::Transaction => (Some(Subject::Transaction(numbered()?)), Some(numbered()? - 1)),
            MessageKind::Load => (Some(Subject::Load(table_name(message.table.as_deref())?)), message.after_sequence),
            MessageKind::Status | MessageKind::Reply => (None, message.after_sequence),
        };
        match follows.zip(self.state.standing.sequence) {
            Some((follows, last)) if follows < last => return Ok(()),
            Some((follows, last)) if follows > last => self.gap(
                offset,
                format!("there is a gap: the last transaction was {last}, and this message follows {follows}"),
            )?,
            _ => {}
        }
        let Some(subject) = subject else {
            if message.state.as_deref() == Some("lost") {
                self.abandon();
                self.break_off(offset, "the stream that writes its source's topic has lost changes".into());
            }
            return Ok(());
        };
        let (part, changes) =
            (message.part.unwrap_or(1), message.changes.as_ref().ok_or("it has no list of \"changes\"".to_owned())?);
        match (self.open.as_ref().filter(|(open, _)| *open == subject), part) {
            (_, 0) => return Err("parts are numbered from 1".to_owned().into()),
            (_, 1) => self.start(offset, &subject, message, now)?,
            (Some((_, last)), _) if part <= *last => return Ok(()),
            (Some((_, last)), _) if part == last + 1 => {}
            // Its beginning lies before where reading began, or before a gap.
            (None, _) if self.state.standing.sequence.is_none() || matches!(subject, Subject::Load(_)) => return Ok(()),
            _ => return self.gap(offset, format!("there is a gap: part {part} has come without the one before it")),
        }
        self.open = Some((subject.clone(), part));
        for entry in changes {
            self.take_change(entry)?;
        }
        if message.last != Some(false) {
            let standing = &mut self.state.standing;
            standing.sequence = if let Subject::Transaction(sequence) = subject {
                Some(sequence)
            } else {
                follows.or(standing.sequence)
            };
            standing.offset = offset + 1;
            self.commit();
        }
        Ok(())
    }

    fn start(&mut self, offset: u64, subject: &Subject, message: &Message<'_>, now: i64) -> Result<(), Flaw> {
        match self.open.clone() {
            Some((open @ Subject::Transaction(sequence), _)) if open != *subject => {
                self.gap(offset, format!("there is a gap: transaction {sequence} has no last part"))?
            }
            Some(_) => self.abandon(),
            None => {}
        }
        let moment = message
            .committed_at
            .as_deref()
            .and_then(parse_moment)
            .and_then(|(date, time, zone)| i64::try_from(date.checked_add(time - zone)?).ok());
        self.begin(offset, moment.unwrap_or(now));
        if let Subject::Load(name) = subject {
            let known =
                message.described().map(|entry| self.declare(name.clone(), None, &entry, true, false)).transpose()?;
            let id = known.map(|known| known.table.id).or_else(|| Some(self.state.tables.named(name)?.table.id));
            id.into_iter().for_each(|id| self.framer.signal(&Signal::Refill(id)));
        }
        Ok(())
    }
}
