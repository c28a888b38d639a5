//! A topic in the format `transaction` as a source.
//!
//! Capture cannot write to the topic, so the reader puts capture's signals between its messages. Invariant: a signal's
//! position is saved before it is used, and the signal comes only once reading has come to where the topic ended after
//! this epoch's first frame. So no earlier epoch has used a later position.

mod buffer;
mod reader;
mod relay;
mod rows;
mod tables;
mod upstream;

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use millrace_connector::{
    Inspection, LoadRequester, Loads, LogCheckpoint, LogReader, Removal, ResumeToken, Routes, Source, SourceConnector,
    SourceContext, SourcePreflight, Subscriptions, Synced, Teardown, read_stored,
};
use millrace_kafka::{Clients, Reading};
use millrace_model::{
    Fault, FaultCode, Result, Secrets, Signal, SourceCapabilities, TableName, Topic, settings::LoadMode,
};
use reader::{Injection, Signals, TopicReader};
pub use relay::Relay;
use relay::{State, TopicCheckpoint};
use tokio::sync::{Mutex, mpsc, oneshot, watch};

pub struct TopicSources {
    pub secrets: Arc<dyn Secrets>,
}

fn topic_of(settings: &millrace_config::Source) -> Result<Topic> {
    settings
        .topic
        .clone()
        .ok_or_else(|| Fault::new(FaultCode::InvalidTopic, "the source has no topic", "Set the source's key `topic`."))
}

async fn open_topic(clients: &Clients, topic: &Topic) -> Result<Reading> {
    let reading = Reading::open(clients, &topic.to_string(), false).await?;
    match reading.partitions {
        0 => Err(Fault::new(
            FaultCode::TopicMissing,
            format!("there is no topic {topic} yet"),
            "Start its writer, or correct its name.",
        )),
        1 => Ok(reading),
        more => Err(Fault::new(
            FaultCode::InvalidTopic,
            format!("the topic {topic} has {more} partitions, and so no one order"),
            "Use a topic of one partition.",
        )),
    }
}

#[async_trait]
impl SourceConnector for TopicSources {
    fn capabilities(&self) -> SourceCapabilities {
        SourceCapabilities::NONE
    }

    async fn inspect(&self, preflight: &SourcePreflight) -> Result<Inspection> {
        let settings = &preflight.settings;
        let clients = Clients::of_definition(&settings.url, &settings.options, &self.secrets)?;
        open_topic(&clients, &topic_of(settings)?).await.map(|_| Inspection::default())
    }

    async fn open(&self, context: SourceContext) -> Result<Box<dyn Source>> {
        let settings = &context.settings;
        Ok(Box::new(TopicSource {
            clients: Clients::of_definition(&settings.url, &settings.options, &self.secrets)?,
            topic: topic_of(settings)?,
            context,
            log: OnceLock::new(),
            routed: Mutex::default(),
        }))
    }

    /// A topic's retention does not depend on its readers.
    async fn retained_log(&self, _: &millrace_config::Source, _: &str) -> Result<Option<u64>> {
        Ok(None)
    }

    /// A topic has no identity. One that is too short for the checkpoint is refused when it is opened.
    async fn is_another(&self, _: &millrace_config::Source, _: &str, _: &LogCheckpoint) -> Result<bool> {
        Ok(false)
    }
}

/// The source's handle on its running reader.
struct OpenLog {
    reading: Arc<Reading>,
    injections: mpsc::UnboundedSender<Injection>,
    /// Whether this epoch's first frame is durable.
    is_fenced: watch::Receiver<bool>,
    /// No frame has ever been written, so the first is to be the routes.
    is_new: bool,
    /// The subscription that writes the topic, once a message has named it.
    writer: watch::Receiver<Option<String>>,
}

struct TopicSource {
    context: SourceContext,
    clients: Clients,
    topic: Topic,
    log: OnceLock<OpenLog>,
    /// The subscriptions whose routes have last been emitted.
    routed: Mutex<Option<Subscriptions>>,
}

impl OpenLog {
    /// Returns once the signals are durable. They come after the messages before `offset`.
    async fn inject_at(&self, offset: u64, signals: Signals) -> Result<()> {
        let (done, is_done) = oneshot::channel();
        self.injections.send(Injection { offset, signals, done: Some(done) }).map_err(Fault::interrupted)?;
        is_done.await.map_err(Fault::interrupted)
    }

    async fn inject_at_end(&self, signals: Signals) -> Result<()> {
        self.is_fenced.clone().wait_for(|is_fenced| *is_fenced).await.map_err(Fault::interrupted)?;
        self.inject_at(self.reading.offsets().await?.end, signals).await
    }
}

impl TopicSource {
    fn log(&self) -> Result<&OpenLog> {
        self.log.get().ok_or_else(|| Fault::interrupted("the topic has not been opened"))
    }
}

#[async_trait]
impl Source for TopicSource {
    async fn open_log(
        &self,
        saved: Option<LogCheckpoint>,
        subscriptions: &Subscriptions,
    ) -> Result<(Box<dyn LogReader>, LogCheckpoint)> {
        let Self { context, clients, topic, .. } = self;
        let reading = Arc::new(open_topic(clients, topic).await?);
        let offsets = reading.offsets().await?;
        let checkpoint: TopicCheckpoint = match saved {
            Some(LogCheckpoint { mut token, offset, .. }) => {
                // Release 0.1.0 has stored the offset under the key that is now the log queue's.
                token.entry("next_offset").or_insert(offset.into());
                read_stored(token)?
            }
            None => {
                if offsets.start > 0
                    && subscriptions.requests.iter().any(|request| request.row_rules.load == LoadMode::Auto)
                {
                    upstream::ask(
                        clients,
                        topic,
                        context.settings.subscription.as_ref(),
                        context.capture.as_str(),
                        &[],
                    )
                    .await?;
                }
                TopicCheckpoint::starting_at(offsets.start, context.renewals)
            }
        };
        if checkpoint.offset > offsets.end {
            let cause = format!(
                "the topic {topic} ends before offset {}, which has been read, so it is a new one",
                checkpoint.offset
            );
            return Err(Fault::new(
                FaultCode::TopicReplaced,
                cause,
                "Remove this source's subscriptions, and define them again.",
            ));
        }
        let start = LogCheckpoint {
            durable: checkpoint.position,
            token: ResumeToken::new(&checkpoint).state,
            ..LogCheckpoint::default()
        };
        let tables = context.host.catalog().await?.map(read_stored).transpose()?.unwrap_or_default();
        let (reader, log) =
            TopicReader::open(context, topic, reading, State { checkpoint, tables }, offsets.start).await?;
        self.log.get_or_init(|| log);
        Ok((Box::new(reader), start))
    }

    async fn sync_tables(&self, subscriptions: &Subscriptions) -> Result<Synced> {
        let log = self.log()?;
        let mut routed = self.routed.lock().await;
        if routed.is_none() && log.is_new {
            log.inject_at(0, Signals::Routes(subscriptions.clone())).await?;
        }
        let mut routes = Routes::Unchanged;
        if routed.as_ref() != Some(subscriptions) {
            log.inject_at_end(Signals::Routes(subscriptions.clone())).await?;
            *routed = Some(subscriptions.clone());
            routes = Routes::Emitted;
        }
        Ok(Synced { routes, awaited_lock: None, is_released: true })
    }

    /// The topic is all that there is.
    async fn emit_unlogged(&self, _: &Subscriptions, _: bool) -> Result<Option<String>> {
        Ok(None)
    }

    async fn emit(&self, signal: &Signal) -> Result<()> {
        self.log()?.inject_at_end(Signals::One(signal.clone())).await
    }

    fn loads(&self) -> Loads<'_> {
        Loads::InLog(self)
    }

    async fn teardown(&self, _: Removal<'_>) -> Result<Teardown> {
        Ok(Teardown::Done(Vec::new()))
    }
}

#[async_trait]
impl LoadRequester for TopicSource {
    async fn request_rows(&self, id: &str, tables: &[TableName]) -> Result<()> {
        let writer = self.log()?.writer.borrow().clone();
        for (index, tables) in tables.chunks(upstream::TABLES_PER_REQUEST).enumerate() {
            let names: Vec<String> = tables.iter().map(ToString::to_string).collect();
            upstream::ask(&self.clients, &self.topic, writer.as_ref(), &format!("{id}-{index}"), &names).await?;
        }
        Ok(())
    }
}
