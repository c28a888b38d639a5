//! Turns a topic's messages into transactions of the log. No I/O.
//!
//! Invariant: a transaction's position follows from the offset of its first message, so reading again from
//! a checkpoint makes the same log. Capture's own signals take the positions between.
//!
//! A table's load is one transaction that empties and fills it. If its writer breaks off, none of it counts.

mod entries;

use std::{collections::HashMap, sync::Arc};

use millrace_formats::transaction::{Message, MessageKind};
use millrace_model::{Header, Lsn, Position, RowSchema, Signal, TableName};
use millrace_types::value::time::parse_moment;
use serde::{Deserialize, Serialize};

use super::tables::{Tables, table_name};
use crate::buffer::EventBuffer;

/// So many signals can lie between two messages.
const SIGNAL_BITS: u32 = 24;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicCheckpoint {
    /// The first message that has not been taken in.
    #[serde(rename = "next_offset")]
    pub offset: u64,
    pub position: Position,
    /// No signal has had a position beyond this LSN.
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

impl TopicCheckpoint {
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
    pub checkpoint: TopicCheckpoint,
    pub tables: Arc<Tables>,
}

pub struct Relay {
    pub log: EventBuffer,
    /// The state as of the last complete transaction.
    pub committed: State,
    /// The state with the open transaction applied.
    state: State,
    /// The open transaction or load, with the number of its latest part.
    open: Option<(Subject, u64)>,
    /// The id and last row schema of the tables that changes have named.
    table_cache: HashMap<String, (u32, Option<Arc<RowSchema>>)>,
    messages: Arc<RowSchema>,
    /// Only this subscription's messages count.
    only_subscription: Option<String>,
    renewals: u64,
}

impl Relay {
    pub fn new(committed: State, only_subscription: Option<String>, renewals: u64) -> Self {
        let log = EventBuffer::after(committed.checkpoint.position);
        let messages = RowSchema::of_messages().into();
        Self {
            log,
            state: committed.clone(),
            committed,
            open: None,
            table_cache: HashMap::new(),
            messages,
            only_subscription,
            renewals,
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn described_for(&mut self, digest: u32) {
        self.state.checkpoint.described_for = digest;
        self.committed = self.state.clone();
    }

    /// Takes a position for signals, which must be saved before it is used.
    pub fn reserve(&mut self) -> Position {
        let checkpoint = &mut self.state.checkpoint;
        checkpoint.signalled = Lsn(checkpoint.signalled.max(checkpoint.position.lsn).0 + 1);
        self.committed = self.state.clone();
        Position::new(1, self.committed.checkpoint.signalled)
    }

    pub fn signal(&mut self, position: Position, signals: Vec<Signal>) {
        self.log.begin(Header { position, ..Header::default() });
        for signal in signals {
            self.log.signal(signal);
        }
        self.commit();
    }

    fn commit(&mut self) {
        self.log.commit();
        self.open = None;
        self.state.checkpoint.position = self.log.position();
        self.committed = self.state.clone();
    }

    pub fn abandon(&mut self) {
        self.log.abandon();
        self.table_cache.clear();
        self.open = None;
        self.state = self.committed.clone();
    }

    pub fn pass(&mut self, offset: u64) {
        self.state.checkpoint.offset = offset + 1;
        if self.open.is_none() {
            self.committed = self.state.clone();
        }
    }

    fn begin(&mut self, offset: u64, committed_at: i64) {
        self.log.begin(Header {
            position: Position::new(1, Lsn((offset + 1) << SIGNAL_BITS)),
            committed_at,
            ..Header::default()
        });
    }

    /// Goes on only once an operator has agreed to a load. The break lies just before the message at `offset`.
    pub fn gap(&mut self, offset: u64, why: String) -> Result<(), Flaw> {
        self.abandon();
        if self.renewals <= self.state.checkpoint.renewals {
            return Err(Flaw::Gap(why));
        }
        self.state.checkpoint.renewals = self.renewals;
        self.break_off(offset, why);
        Ok(())
    }

    fn break_off(&mut self, offset: u64, why: String) {
        self.state.checkpoint.sequence = None;
        self.state.checkpoint.offset = offset;
        // One message can show a gap, and also say that its stream is lost.
        let position = Position::new(1, Lsn(((offset + 1) << SIGNAL_BITS) - 1));
        if position > self.log.position() {
            self.signal(position, vec![Signal::Break(why)]);
        }
    }

    /// After a flaw, the open transaction must be abandoned.
    pub fn take(&mut self, offset: u64, bytes: &[u8], now: i64) -> Result<(), Flaw> {
        let message = Message::parse(bytes)?;
        let is_other_subscription = self.only_subscription.is_some() && message.subscription != self.only_subscription;
        if !(is_other_subscription || message.resend || message.partial || message.kind == MessageKind::Reply) {
            self.take_message(offset, &message, now)?;
        }
        self.pass(offset);
        Ok(())
    }

    fn check_writer(&mut self, message: &Message<'_>) -> Result<(), String> {
        if let Some((first, other)) = self
            .state
            .checkpoint
            .subscription
            .as_ref()
            .zip(message.subscription.as_ref())
            .filter(|(first, other)| first != other && self.only_subscription.is_none())
        {
            return Err(format!(
                "it is from the subscription {other:?}, and earlier ones were from {first:?}; choose one with the source's key `subscription`"
            ));
        }
        // A stream that has been defined anew starts its numbers again.
        if message.stream_id.is_some() && message.stream_id != self.state.checkpoint.stream_id {
            self.abandon();
            Arc::make_mut(&mut self.state.tables).forget_their_ids();
            self.state.checkpoint.stream_id = message.stream_id.clone();
            self.state.checkpoint.sequence = None;
        }
        self.state.checkpoint.subscription = message.subscription.clone().or(self.state.checkpoint.subscription.take());
        if self.open.is_none() {
            self.committed = self.state.clone();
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
        match follows.zip(self.state.checkpoint.sequence) {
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
        let part = message.part.unwrap_or(1);
        let changes = message.changes.as_ref().ok_or("it has no list of \"changes\"".to_owned())?;
        match (self.open.as_ref().filter(|(open, _)| *open == subject), part) {
            (_, 0) => return Err("parts are numbered from 1".to_owned().into()),
            (_, 1) => self.start(offset, &subject, message, now)?,
            (Some((_, last)), _) if part <= *last => return Ok(()),
            (Some((_, last)), _) if part == last + 1 => {}
            // The first part lies before where reading began, or before a gap.
            (None, _) if self.state.checkpoint.sequence.is_none() || matches!(subject, Subject::Load(_)) => {
                return Ok(());
            }
            _ => return self.gap(offset, format!("there is a gap: part {part} has come without the one before it")),
        }
        self.open = Some((subject.clone(), part));
        for entry in changes {
            self.take_change(entry)?;
        }
        if message.last != Some(false) {
            let checkpoint = &mut self.state.checkpoint;
            checkpoint.sequence = if let Subject::Transaction(sequence) = subject {
                Some(sequence)
            } else {
                follows.or(checkpoint.sequence)
            };
            checkpoint.offset = offset + 1;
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
            if let Some(id) = id {
                self.log.signal(Signal::Refill(id));
            }
        }
        Ok(())
    }
}
