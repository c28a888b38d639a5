//! Reading the committed messages of a topic's first partition.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use millrace_model::Result;
use rdkafka::{
    Message, Offset,
    consumer::Consumer as _,
    error::{KafkaError, RDKafkaErrorCode as Code},
};

use crate::{Clients, Closing, TIMEOUT, clients::Consumer, partition};

pub struct Read {
    pub offset: u64,
    pub key: Bytes,
    /// Empty for a tombstone.
    pub value: Bytes,
}

pub struct Reading {
    consumer: Closing<Arc<Consumer>>,
    clients: Clients,
    topic: String,
    /// How many partitions the topic has; 0 if there is no such topic.
    pub partitions: usize,
}

impl Reading {
    /// Nothing is read before [`Reading::seek`].
    pub async fn open(clients: &Clients, topic: &str, tells_end: bool) -> Result<Self> {
        let consumer = Closing::new(Arc::new(clients.consumer(tells_end)?));
        let mut reading = Self { consumer, clients: clients.clone(), topic: topic.into(), partitions: 0 };
        // With the leader known, the first fetch need not wait for the next metadata refresh.
        let count = |consumer: &Consumer, topic: &str| {
            Ok(consumer
                .fetch_metadata(Some(topic), TIMEOUT)?
                .topics()
                .iter()
                .map(|topic| topic.partitions().len())
                .sum())
        };
        reading.partitions = reading.call(count).await?;
        Ok(reading)
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Consumer, &str) -> Result<T, KafkaError> + Send + 'static,
    ) -> Result<T> {
        let consumer = Arc::clone(&self.consumer);
        let topic = self.topic.clone();
        self.clients.call(&format!("read the topic {topic}"), move || work(&consumer, &topic)).await
    }

    /// Goes to the oldest message if there is none at `offset`.
    pub async fn seek(&self, offset: u64) -> Result<()> {
        self.call(move |consumer, topic| consumer.assign(&partition(topic, offset)?)).await
    }

    /// Goes back to the oldest message. It asks no broker.
    pub fn rewind(&self) -> Result<()> {
        let assigned = partition(&self.topic, 0).and_then(|start| self.consumer.assign(&start));
        assigned.map_err(|error| self.clients.fault(&format!("read the topic {}", self.topic), error))
    }

    /// From the oldest message to the first that may not be committed.
    pub async fn offsets(&self) -> Result<Range<u64>> {
        self.call(|consumer, topic| {
            consumer.fetch_watermarks(topic, 0, TIMEOUT).map(|(start, end)| start as u64..end as u64)
        })
        .await
    }

    /// The offset after all that has been read or skipped, such as transaction markers.
    pub fn position(&self) -> Option<u64> {
        match self.consumer.position().ok()?.elements().first()?.offset() {
            Offset::Offset(offset) => Some(offset as u64),
            _ => None,
        }
    }

    /// `None` at the current end of the partition, if it was opened with `tells_end`. Cancelling it loses nothing.
    pub async fn next(&self) -> Result<Option<Read>> {
        loop {
            match self.consumer.recv().await {
                Ok(message) => {
                    let [key, value] = [message.key(), message.payload()]
                        .map(|bytes| Bytes::copy_from_slice(bytes.unwrap_or_default()));
                    return Ok(Some(Read { offset: message.offset() as u64, key, value }));
                }
                Err(KafkaError::PartitionEOF(_)) => return Ok(None),
                // One broker went away; librdkafka turns to another.
                Err(error) if error.rdkafka_error_code() == Some(Code::BrokerTransportFailure) => {}
                // librdkafka looks for the group's coordinator, which is never needed.
                Err(error) if error.rdkafka_error_code() == Some(Code::GroupAuthorizationFailed) => {}
                Err(error) => return Err(self.clients.fault(&format!("read the topic {}", self.topic), error)),
            }
        }
    }
}
