//! Queues as Kafka topics of one partition.

mod clients;

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use bytes::Bytes;
use millrace_model::Result;
use rdkafka::{
    Message as _, Offset, TopicPartitionList,
    admin::{AdminOptions, NewTopic, TopicReplication, TopicResult},
    consumer::Consumer as _,
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    producer::{FutureRecord, Producer as _},
};

use crate::{Message, Messages, Queues, blocking, time_ago};
use clients::{Admin, Clients, Closing, Consumer, Producer};

const TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Only completion deletes messages. Small segments let it give disk space back early.
const TOPIC_CONFIG: [(&str, &str); 5] = [
    ("retention.ms", "-1"),
    ("retention.bytes", "-1"),
    ("cleanup.policy", "delete"),
    ("segment.bytes", "134217728"),
    ("max.message.bytes", "1048588"),
];

#[derive(Clone, Default)]
pub struct KafkaSettings {
    /// librdkafka's properties.
    pub options: Vec<(String, String)>,
    pub topic_prefix: String,
    pub replication_factor: Option<u16>,
}

pub(crate) struct Kafka {
    identity: String,
    settings: KafkaSettings,
    clients: Clients,
    producer: Mutex<Producer>,
}

fn partition(topic: &str, offset: u64) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, 0, Offset::Offset(offset as i64))?;
    Ok(list)
}

/// The offset that a reply gives for the one partition, if it gives one.
fn answered_offset(reply: &TopicPartitionList) -> KafkaResult<Option<u64>> {
    let elements = reply.elements();
    let Some(element) = elements.first() else { return Ok(None) };
    element.error()?;
    Ok(match element.offset() {
        Offset::Offset(offset) => Some(offset as u64),
        _ => None,
    })
}

fn outcome(results: KafkaResult<Vec<TopicResult>>, harmless: Code) -> KafkaResult<()> {
    results?.into_iter().try_for_each(|result| match result {
        Err((_, code)) if code != harmless => Err(KafkaError::Global(code)),
        _ => Ok(()),
    })
}

fn admin_options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}

impl Kafka {
    pub fn connect(brokers: &str, settings: KafkaSettings) -> Result<Self> {
        let clients =
            Clients { brokers: brokers.to_owned(), options: settings.options.clone(), context: Default::default() };
        let producer = clients.producer()?;
        let cluster = producer.client().fetch_cluster_id(CONNECT_TIMEOUT);
        let cluster =
            cluster.ok_or_else(|| clients.fault("be reached", KafkaError::Global(Code::OperationTimedOut)))?;
        let identity = format!("{cluster}/{}", settings.topic_prefix);
        Ok(Self { identity, settings, clients, producer: Mutex::new(producer) })
    }

    fn topic(&self, queue: &str) -> String {
        format!("{}.{queue}", self.settings.topic_prefix)
    }

    /// All queues share one producer, which is replaced once it has failed for good.
    fn producer(&self) -> Result<Producer> {
        let mut producer = self.producer.lock().unwrap_or_else(PoisonError::into_inner);
        if producer.client().fatal_error().is_some() {
            *producer = self.clients.producer()?;
        }
        Ok(producer.clone())
    }

    /// Not kept, because its threads would wake many times a second for nothing.
    fn admin(&self) -> Result<Closing<Admin>> {
        self.clients.admin().map(Closing::new)
    }

    async fn call<T: Send + 'static>(
        &self,
        doing: String,
        work: impl FnOnce() -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        blocking(move || Ok(work())).await?.map_err(|error| self.clients.fault(&doing, error))
    }

    /// Asking through the producer also spares its first message a long wait for metadata.
    async fn has_leader(&self, topic: &str) -> Result<bool> {
        let (producer, topic) = (self.producer()?, topic.to_owned());
        self.call(format!("describe the topic {topic}"), move || {
            let metadata = producer.client().fetch_metadata(Some(&topic), TIMEOUT)?;
            Ok(metadata.topics().iter().flat_map(|topic| topic.partitions()).any(|partition| partition.leader() >= 0))
        })
        .await
    }

    /// The offset of the first message younger than `age`, if there is one.
    async fn first_younger(&self, topic: &str, age: Duration) -> Result<Option<u64>> {
        let (consumer, topic) = (self.clients.consumer()?, topic.to_owned());
        self.call(format!("search the topic {topic}"), move || {
            answered_offset(&consumer.offsets_for_times(partition(&topic, time_ago(age))?, TIMEOUT)?)
        })
        .await
    }
}

#[async_trait]
impl Queues for Kafka {
    fn identity(&self) -> &str {
        &self.identity
    }

    fn bytes_per_reader(&self) -> usize {
        clients::CONSUMER_BYTES
    }

    async fn create(&self, queue: &str) -> Result<()> {
        let topic = self.topic(queue);
        if self.has_leader(&topic).await? {
            return Ok(());
        }
        let failed = |error| self.clients.fault(&format!("create the topic {topic}"), error);
        let replication = TopicReplication::Fixed(self.settings.replication_factor.map_or(-1, i32::from));
        let new =
            TOPIC_CONFIG.iter().fold(NewTopic::new(&topic, 1, replication), |new, (key, value)| new.set(key, value));
        outcome(self.admin()?.create_topics([&new], &admin_options()).await, Code::TopicAlreadyExists)
            .map_err(failed)?;
        let started = Instant::now();
        while !self.has_leader(&topic).await? {
            if started.elapsed() > TIMEOUT {
                return Err(failed(KafkaError::Global(Code::LeaderNotAvailable)));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    async fn append(&self, queue: &str, message: &[u8]) -> Result<u64> {
        let topic = self.topic(queue);
        let record = FutureRecord::<(), _>::to(&topic).partition(0).payload(message);
        match self.producer()?.send(record, TIMEOUT).await {
            // A resend that the broker recognises as such is acknowledged without an offset.
            Ok(delivery) => Ok(delivery.offset.max(0) as u64),
            Err((error, _)) => Err(self.clients.fault(&format!("write to the topic {topic}"), error)),
        }
    }

    async fn read(&self, queue: &str, offset: u64) -> Result<Box<dyn Messages>> {
        let (consumer, topic) = (Arc::new(self.clients.consumer()?), self.topic(queue));
        let reading =
            Reading { consumer: Closing::new(consumer.clone()), clients: self.clients.clone(), topic: topic.clone() };
        self.call(format!("read the topic {topic}"), move || {
            // With the leader known, the first fetch need not wait for the next metadata refresh.
            consumer.fetch_metadata(Some(&topic), TIMEOUT)?;
            consumer.assign(&partition(&topic, offset)?)
        })
        .await?;
        Ok(Box::new(reading))
    }

    async fn offsets(&self, queue: &str) -> Result<Range<u64>> {
        let (producer, topic) = (self.producer()?, self.topic(queue));
        self.call(format!("measure the topic {topic}"), move || {
            let (start, end) = producer.client().fetch_watermarks(&topic, 0, TIMEOUT)?;
            Ok(start as u64..end as u64)
        })
        .await
    }

    async fn trim(&self, queue: &str, before: u64, age: Duration) -> Result<u64> {
        let topic = self.topic(queue);
        let offsets = self.offsets(queue).await?;
        let young = if age.is_zero() { None } else { self.first_younger(&topic, age).await? };
        let before = before.min(young.unwrap_or(u64::MAX)).min(offsets.end);
        if before <= offsets.start {
            return Ok(offsets.start);
        }
        let failed = |error| self.clients.fault(&format!("delete from the topic {topic}"), error);
        let admin = self.admin()?;
        let deleting = admin.delete_records(&partition(&topic, before).map_err(failed)?, &admin_options());
        deleting.await.and_then(|reply| answered_offset(&reply)).map_err(failed)?;
        Ok(before)
    }

    async fn delete(&self, queue: &str) -> Result<()> {
        let topic = self.topic(queue);
        outcome(self.admin()?.delete_topics(&[&topic], &admin_options()).await, Code::UnknownTopicOrPartition)
            .map_err(|error| self.clients.fault(&format!("delete the topic {topic}"), error))
    }
}

struct Reading {
    consumer: Closing<Arc<Consumer>>,
    clients: Clients,
    topic: String,
}

#[async_trait]
impl Messages for Reading {
    async fn next(&mut self) -> Result<Message> {
        loop {
            match self.consumer.recv().await {
                Ok(message) => {
                    let payload = Bytes::copy_from_slice(message.payload().unwrap_or_default());
                    return Ok(Message { offset: message.offset() as u64, payload });
                }
                // One broker went away; librdkafka turns to another.
                Err(error) if error.rdkafka_error_code() == Some(Code::BrokerTransportFailure) => {}
                Err(error) => return Err(self.clients.fault(&format!("read the topic {}", self.topic), error)),
            }
        }
    }
}
