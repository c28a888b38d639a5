//! Destinations for consumers: topics and files.
//!
//! Invariant: messages become visible together with the checkpoint that covers them. On Kafka both are in one
//! transaction; for files, the messages are staged and the checkpoint names them.

mod choice;
mod files;
mod publisher;
mod requests;
mod saved;
mod topics;

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use millrace_checkpoint::DestinationKind;
use millrace_config::{Destination, Format};
use millrace_connector::{Sink, SinkConnector, SinkContext, SinkInspector, SwitchoverTask, files_dir};
use millrace_formats::{Author, Records};
use millrace_kafka::{Clients, Reading};
use millrace_model::{Id, Result, Secrets, Topic};
use publisher::Publisher;
use requests::RequestsTopic;
use saved::{Entries, Updates};

/// Where records go. As with a sink, dropping it at any point is as safe as a crash.
#[async_trait]
trait Outlet: Send {
    /// Fences earlier writers, and returns what they have committed.
    async fn claim(&mut self) -> Result<Entries>;

    async fn send(&mut self, records: &Records) -> Result<()>;

    /// Makes what has been sent visible and durable, with these changes to the entries. `all` has them already.
    async fn commit(&mut self, updates: &Updates, all: &Entries) -> Result<()>;

    async fn roll_back(&mut self) -> Result<()>;

    /// Whether what has been sent must be committed soon, or be lost.
    fn must_commit_soon(&self) -> bool {
        false
    }

    /// Removes the entries. Messages stay.
    async fn release(&mut self) -> Result<()>;
}

/// The bytes that one stream may have waiting for a broker, and its buffers.
const STREAM_BYTES: usize = topics::QUEUED_BYTES + (6 << 20);

/// Debezium's topics could take no reply.
fn requests_topic(settings: &Destination) -> Option<String> {
    settings.topic.as_ref().filter(|_| settings.format != Format::Debezium).map(Topic::requests)
}

fn author(settings: &Destination, context: &SinkContext) -> Author {
    let (subscription, destination) = context.name.split_once('/').unwrap_or((&context.name, ""));
    Author {
        subscription: subscription.into(),
        destination: destination.into(),
        stream: context.id.clone(),
        settings: settings.clone(),
    }
}

/// Opens destinations that are Kafka topics.
pub struct TopicSinks {
    pub secrets: Arc<dyn Secrets>,
}

#[async_trait]
impl SinkConnector for TopicSinks {
    fn kind(&self) -> DestinationKind {
        DestinationKind::Consumers
    }

    fn memory(&self, usual: usize) -> usize {
        usual + STREAM_BYTES
    }

    async fn open(&self, settings: &Destination, context: SinkContext, epoch: u64) -> Result<Box<dyn Sink>> {
        let author = author(settings, &context);
        let clients = Clients::of_definition(&settings.url, &settings.options, &self.secrets)?;
        let requests = requests_topic(settings).map(|topic| RequestsTopic { clients: clients.clone(), topic });
        let topics = topics::Topics::new(clients, &context.installation, &author)?;
        Ok(Box::new(Publisher::new(author, epoch, Box::new(topics), requests)))
    }

    async fn inspect(&self, settings: &Destination, _: SinkContext) -> Result<Option<Box<dyn SinkInspector>>> {
        let topic = settings.topic.as_ref().map(ToString::to_string).unwrap_or_default();
        Reading::open(&Clients::of_definition(&settings.url, &settings.options, &self.secrets)?, &topic, false).await?;
        Ok(None)
    }

    fn switchover_sql(&self, _: SwitchoverTask, _: &Id) -> Option<String> {
        None
    }
}

/// Opens destinations that are folders of files.
pub struct FileSinks {
    /// The folder that the destinations' URLs are relative to.
    pub files: PathBuf,
}

#[async_trait]
impl SinkConnector for FileSinks {
    fn kind(&self) -> DestinationKind {
        DestinationKind::Consumers
    }

    fn memory(&self, usual: usize) -> usize {
        usual
    }

    async fn open(&self, settings: &Destination, context: SinkContext, epoch: u64) -> Result<Box<dyn Sink>> {
        let author = author(settings, &context);
        let files =
            files::Files::new(files_dir(&self.files).join(settings.url.file_name().unwrap_or_default()), &author);
        Ok(Box::new(Publisher::new(author, epoch, Box::new(files), None)))
    }

    async fn inspect(&self, _: &Destination, _: SinkContext) -> Result<Option<Box<dyn SinkInspector>>> {
        Ok(None)
    }

    fn switchover_sql(&self, _: SwitchoverTask, _: &Id) -> Option<String> {
        None
    }
}
