//! Reads the topic, and puts capture's signals between its transactions.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::FutureExt;
use millrace_connector::{Lag, LogEvent, LogReader, Need, ResumeToken, SourceContext, Subscriptions, TableRequest};
use millrace_kafka::{Read, Reading};
use millrace_model::{Fault, FaultCode, Position, Result, Signal, TableRef, Topic};
use millrace_rules::{bind, described_columns};
use tokio::sync::{mpsc, oneshot, watch};

use crate::{
    OpenLog,
    relay::{Flaw, Relay, State},
    tables::{Known, Tables},
};

/// Kafka's transaction markers wake no reader, so the reader's position is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// So many bytes of messages are read in one go.
const BUFFER_BYTES: usize = 512 << 10;

pub(crate) enum Signals {
    One(Signal),
    Routes(Subscriptions),
}

pub(crate) struct Injection {
    /// The injection waits until reading has reached this offset.
    pub offset: u64,
    pub signals: Signals,
    pub done: Option<oneshot::Sender<()>>,
}

enum ReaderStep {
    /// Messages are read, up to the offset of an injection if one waits.
    Reading(Option<Injection>),
    /// Two positions have been taken for this injection. It goes ahead once they have been saved.
    Reserved(Injection, [Position; 2]),
    /// The injection's sender hears of it once it is durable.
    Injected(Option<oneshot::Sender<()>>),
    /// All that came before the fault is saved first.
    Failed(Fault),
}

pub(crate) struct TopicReader {
    topic: Topic,
    skip_offsets: Vec<u64>,
    reading: Arc<Reading>,
    relay: Relay,
    /// Messages that have been read, and not yet turned into events.
    messages: Vec<Read>,
    step: ReaderStep,
    injections: mpsc::UnboundedReceiver<Injection>,
    /// No message is read before this epoch's first frame is durable.
    is_fenced: watch::Sender<bool>,
    writer: watch::Sender<Option<String>>,
    /// The state as of the last resume token.
    saved: State,
}

impl TopicReader {
    /// `oldest` is the offset of the topic's oldest message.
    pub(crate) async fn open(
        context: &SourceContext,
        topic: &Topic,
        reading: Arc<Reading>,
        saved: State,
        oldest: u64,
    ) -> Result<(Self, OpenLog)> {
        let offset = saved.checkpoint.offset;
        let is_new = saved.checkpoint.position == Position::default();
        let (sender, injections) = mpsc::unbounded_channel();
        // This marker fences earlier epochs. A new source has its routes do that, since it needs them before its
        // first row.
        let fence = (!is_new).then(|| Injection { offset: 0, signals: Signals::One(Signal::Marker(0)), done: None });
        let mut reader = Self {
            topic: topic.clone(),
            skip_offsets: context.settings.skip_offsets.clone(),
            reading: reading.clone(),
            relay: Relay::new(saved.clone(), context.settings.subscription.clone(), context.renewals),
            messages: Vec::new(),
            step: ReaderStep::Reading(fence),
            injections,
            is_fenced: watch::Sender::new(false),
            writer: watch::Sender::new(saved.checkpoint.subscription.clone()),
            saved,
        };
        if offset + 1 < oldest {
            let passed = reader
                .relay
                .gap(oldest, format!("there is a gap: the messages from offset {offset} on were deleted unread"));
            passed.map_err(|flaw| reader.fault(oldest, flaw))?;
        }
        reading.seek(reader.relay.committed.checkpoint.offset).await?;
        let log = OpenLog {
            reading,
            injections: sender,
            is_fenced: reader.is_fenced.subscribe(),
            is_new,
            writer: reader.writer.subscribe(),
        };
        Ok((reader, log))
    }

    fn fault(&self, offset: u64, flaw: Flaw) -> Fault {
        let topic = &self.topic;
        match flaw {
            Flaw::Malformed(why) => Fault::new(
                FaultCode::MessageMalformed,
                format!("the message at offset {offset} of the topic {topic} is malformed: {why}"),
                format!("To pass over it, add {offset} to the source's skip_offsets and run `millrace define`."),
            ),
            Flaw::Gap(why) => Fault::new(
                FaultCode::SourceGap,
                format!("at offset {offset} of the topic {topic} {why}"),
                format!(
                    "Run `millrace load` for each of its subscriptions to go on with new loads; or, if the missing messages come later, add {offset} to the source's skip_offsets."
                ),
            ),
        }
    }

    fn is_due(&self, injection: &Injection) -> bool {
        let read = self.reading.position().unwrap_or(0).max(self.relay.committed.checkpoint.offset);
        read >= injection.offset && !self.relay.is_open()
    }

    fn take_messages(&mut self) -> Result<()> {
        let now = millrace_model::time::now();
        for Read { offset, value, .. } in std::mem::take(&mut self.messages) {
            if self.skip_offsets.contains(&offset) {
                self.relay.pass(offset);
            } else if let Err(flaw) = self.relay.take(offset, &value, now) {
                self.relay.abandon();
                return Err(self.fault(offset, flaw));
            }
        }
        Ok(())
    }

    /// Injects the routes, and each table's description for the streams that are new.
    fn inject_routes(&mut self, subscriptions: &Subscriptions, [first, second]: [Position; 2]) {
        let tables: Arc<Tables> = self.relay.committed.tables.clone();
        let selected = |request: &TableRequest| {
            let bound = |known: &Known| {
                let columns = described_columns(&known.schema().objects(), known.table.id);
                TableRef { binding: bind(&request.row_rules, &known.table, columns, None), ..known.table.clone() }
            };
            tables.all().filter(|known| request.selection.selects(&known.table)).map(bound).collect()
        };
        let mut routes = subscriptions.routes(subscriptions.requests.iter().map(selected), &Default::default());
        for route in &mut routes {
            route.holding.is_open_ended = true;
        }
        self.relay.signal(first, vec![Signal::Routes(routes)]);
        if self.relay.committed.checkpoint.described_for != subscriptions.digest() {
            let described = tables.all().map(|known| Signal::Schema(known.change_from(Some(known), false).into()));
            self.relay.signal(second, described.collect());
        }
        self.relay.described_for(subscriptions.digest());
    }

    /// The step that follows the present one, once capture has taken the events.
    fn advance(&mut self) -> ReaderStep {
        match std::mem::replace(&mut self.step, ReaderStep::Reading(None)) {
            ReaderStep::Reading(waiting) => match (self.take_messages(), waiting) {
                (Err(fault), _) => ReaderStep::Failed(fault),
                (Ok(()), Some(injection)) if self.is_due(&injection) => {
                    ReaderStep::Reserved(injection, [(); 2].map(|()| self.relay.reserve()))
                }
                (Ok(()), waiting) => ReaderStep::Reading(waiting),
            },
            ReaderStep::Reserved(Injection { signals, done, .. }, positions) => {
                match signals {
                    Signals::One(signal) => self.relay.signal(positions[0], vec![signal]),
                    Signals::Routes(subscriptions) => self.inject_routes(&subscriptions, positions),
                }
                ReaderStep::Injected(done)
            }
            step @ (ReaderStep::Injected(_) | ReaderStep::Failed(_)) => step,
        }
    }
}

#[async_trait]
impl LogReader for TopicReader {
    async fn read(&mut self) -> Result<()> {
        let is_waiting = match &self.step {
            ReaderStep::Reading(Some(injection)) if !self.is_due(injection) => true,
            ReaderStep::Reading(None) => false,
            _ => return Ok(()),
        };
        let is_fenced = *self.is_fenced.borrow();
        tokio::select! {
            biased;
            Some(injection) = self.injections.recv(), if !is_waiting => self.step = ReaderStep::Reading(Some(injection)),
            message = self.reading.next(), if is_fenced => {
                let mut next = message?;
                let mut bytes = 0;
                while let Some(message) = next.take() {
                    bytes += message.value.len() + size_of::<Read>();
                    self.messages.push(message);
                    if bytes < BUFFER_BYTES {
                        next = self.reading.next().now_or_never().transpose()?.flatten();
                    }
                }
            }
            () = tokio::time::sleep(POLL_INTERVAL), if is_waiting => {}
            else => std::future::pending().await,
        }
        Ok(())
    }

    fn drain(&mut self, emit: &mut dyn FnMut(LogEvent<'_>)) -> Result<Need> {
        self.step = self.advance();
        self.relay.log.drain(emit);
        Ok(if matches!(self.step, ReaderStep::Reading(_)) { Need::Nothing } else { Need::Checkpoint })
    }

    fn resume_token(&mut self) -> Option<ResumeToken> {
        let committed = &self.relay.committed;
        let has_new_tables = !Arc::ptr_eq(&committed.tables, &self.saved.tables);
        if committed.checkpoint == self.saved.checkpoint && !has_new_tables {
            return None;
        }
        self.saved = committed.clone();
        self.writer.send_replace(committed.checkpoint.subscription.clone());
        Some(ResumeToken {
            catalog: has_new_tables.then(|| serde_json::json!(committed.tables)),
            ..ResumeToken::new(&committed.checkpoint)
        })
    }

    /// The topic keeps its messages whatever its readers have.
    async fn confirm(&mut self, _: Position, _: bool) -> Result<Need> {
        Ok(Need::Nothing)
    }

    async fn checkpointed(&mut self, _: Position) -> Result<()> {
        match std::mem::replace(&mut self.step, ReaderStep::Reading(None)) {
            ReaderStep::Failed(fault) => return Err(fault),
            ReaderStep::Injected(done) => {
                self.is_fenced.send_replace(true);
                if let Some(done) = done {
                    // The injection's sender may have stopped waiting.
                    let _ = done.send(());
                }
            }
            step @ (ReaderStep::Reading(_) | ReaderStep::Reserved(..)) => self.step = step,
        }
        Ok(())
    }

    fn lag(&self) -> Lag {
        Lag::default()
    }
}
