//! The topic on which consumers ask for resends and loads.

use async_trait::async_trait;
use bytes::Bytes;
use millrace_connector::RequestReader;
use millrace_kafka::{Clients, Reading};
use millrace_model::Result;

pub(crate) struct RequestsTopic {
    pub clients: Clients,
    pub topic: String,
}

impl RequestsTopic {
    /// The requests from `offset` on, or else those still to come, and the offset at which they begin.
    pub(crate) async fn open(&self, offset: Option<u64>) -> Result<(Box<dyn RequestReader>, u64)> {
        let reading = Reading::open(&self.clients, &self.topic, false).await?;
        let offset = match offset {
            Some(offset) => offset,
            None => reading.offsets().await?.end,
        };
        reading.seek(offset).await?;
        Ok((Box::new(TopicReader(reading)), offset))
    }
}

struct TopicReader(Reading);

#[async_trait]
impl RequestReader for TopicReader {
    async fn next(&mut self) -> Result<(u64, Bytes)> {
        loop {
            if let Some(message) = self.0.next().await? {
                return Ok((message.offset, message.value));
            }
        }
    }
}
