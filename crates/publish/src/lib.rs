//! Destinations for consumers: topics and files.
//!
//! Invariant: messages become visible together with the ledger that covers them. On Kafka both are in one
//! transaction; for files, the messages are staged and the ledger names them.

mod choice;
mod files;
mod publisher;
mod saved;
mod topics;

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use millrace_format::Records;
use millrace_kafka::{Clients, Reading};
use millrace_model::{
    Id, Result, Secrets,
    definitions::{Destination, Format, Topic},
};
use millrace_schedule::Sink;

pub use millrace_format::Author;

use publisher::Publisher;
use saved::{Entries, Updates};

/// Where records go. As with a sink, dropping it at any point is as safe as a crash.
#[async_trait]
trait Outlet: Send {
    /// Shuts out earlier writers, and returns what they have committed.
    async fn claim(&mut self) -> Result<Entries>;

    async fn send(&mut self, records: &Records) -> Result<()>;

    /// Makes what has been sent visible and durable, with these changes to the entries. `all` has them already.
    async fn commit(&mut self, updates: &Updates, all: &Entries) -> Result<()>;

    async fn roll_back(&mut self) -> Result<()>;

    /// Whether what has been sent must be committed soon, or be lost.
    fn is_pressing(&self) -> bool {
        false
    }

    /// Removes the entries. Messages stay.
    async fn release(&mut self) -> Result<()>;
}

/// What one stream may have waiting for a broker, and its buffers.
pub const STREAM_BYTES: usize = topics::QUEUED_BYTES + (6 << 20);

pub fn to_topics(author: Author, installation: &Id, epoch: u64, secrets: &Arc<dyn Secrets>) -> Result<Box<dyn Sink>> {
    let clients = Clients::of_definition(&author.settings.url, &author.settings.options, secrets)?;
    let topics = topics::Topics::new(clients, installation, &author)?;
    Ok(Box::new(Publisher::new(author, epoch, Box::new(topics))))
}

pub fn to_files(author: Author, epoch: u64, folder: PathBuf) -> Box<dyn Sink> {
    let files = files::Files::new(folder, &author);
    Box::new(Publisher::new(author, epoch, Box::new(files)))
}

/// Debezium's topics could take no reply.
fn requests_topic(settings: &Destination) -> Option<String> {
    settings.topic.as_ref().filter(|_| settings.format != Format::Debezium).map(Topic::requests)
}

/// The consumers' requests from `offset` on, or else those still to come, and where they begin.
pub async fn read_requests(
    settings: &Destination,
    offset: Option<u64>,
    secrets: &Arc<dyn Secrets>,
) -> Result<Option<(Reading, u64)>> {
    let Some(topic) = requests_topic(settings) else { return Ok(None) };
    let reading =
        Reading::open(&Clients::of_definition(&settings.url, &settings.options, secrets)?, &topic, false).await?;
    let offset = match offset {
        Some(offset) => offset,
        None => reading.offsets().await?.end,
    };
    reading.seek(offset).await?;
    Ok(Some((reading, offset)))
}
