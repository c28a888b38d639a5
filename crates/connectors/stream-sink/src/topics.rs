//! Topics as an outlet. Entries lie in a compacted topic of the stream's own, and commit with the messages.

use std::{
    collections::HashSet,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use async_trait::async_trait;
use millrace_config::Format;
use millrace_formats::{Author, Record, Records, USUAL_MESSAGE_BYTES};
use millrace_kafka::{Clients, Context, Reading, TIMEOUT, TopicPlan};
use millrace_model::{FaultCode, Id, Result};
use rdkafka::{
    ClientContext, Message,
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    message::{Header, OwnedHeaders},
    producer::{BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer},
};
use tokio::sync::Notify;

use crate::{
    Outlet, requests_topic,
    saved::{
        Entries, Updates, {self},
    },
};

/// A longer queue costs CPU: librdkafka sends one request a partition at a time, and spins while older messages wait.
pub(crate) const QUEUED_BYTES: usize = 4 << 20;
const TRANSACTION_TIMEOUT: &str = "120000";
/// Kafka's own framing of a message, and its headers.
const OVERHEAD: usize = 48_588;

/// Counts the messages that are in flight, since librdkafka's own wait for them takes 100 ms.
#[derive(Default)]
struct Deliveries {
    pending: AtomicUsize,
    failure: Mutex<Option<(String, KafkaError)>>,
    changed: Notify,
}

struct Counting(Context, Arc<Deliveries>);

impl ClientContext for Counting {
    fn error(&self, error: KafkaError, reason: &str) {
        self.0.error(error, reason);
    }
}

impl ProducerContext for Counting {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, message)) = result {
            self.1
                .failure
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .get_or_insert_with(|| (message.topic().into(), error.clone()));
        }
        if self.1.pending.fetch_sub(1, SeqCst) % 256 == 1 {
            self.1.changed.notify_one();
        }
    }
}

type Producer = ThreadedProducer<Counting>;

pub(crate) struct Topics {
    clients: Clients,
    author: Author,
    /// The name of the entries' topic, and the transactional id.
    checkpoint_topic: String,
    producer: Arc<Producer>,
    deliveries: Arc<Deliveries>,
    /// When the open transaction began.
    begun: Option<Instant>,
    timeout: Duration,
    known: HashSet<Arc<str>>,
    /// The headers that Debezium puts on each change.
    headers: Option<OwnedHeaders>,
}

impl Topics {
    pub(crate) fn new(clients: Clients, installation: &Id, author: &Author) -> Result<Self> {
        let checkpoint_topic = format!("_millrace.{installation}.{}", author.stream);
        let deliveries = Arc::<Deliveries>::default();
        let largest = author.message_bytes().max(USUAL_MESSAGE_BYTES) + OVERHEAD;
        let [queued, largest] = [QUEUED_BYTES.max(2 * largest) >> 10, largest].map(|number| number.to_string());
        let defaults = [
            ("transaction.timeout.ms", TRANSACTION_TIMEOUT),
            ("partitioner", "murmur2_random"),
            ("compression.type", "lz4"),
            ("linger.ms", "5"),
            // A batch of this size is still in the processor's cache when it is compressed.
            ("batch.size", "400000"),
            ("queue.buffering.max.kbytes", &queued),
            ("message.max.bytes", &largest),
            ("topic.metadata.propagation.max.ms", "5000"),
        ];
        let fixed = [
            ("transactional.id", &*checkpoint_topic),
            ("enable.idempotence", "true"),
            ("delivery.report.only.error", "false"),
        ];
        let producer =
            Arc::new(clients.create_with(Counting(clients.context(), deliveries.clone()), &defaults, &fixed)?);
        let timeout = Duration::from_millis(
            clients
                .option("transaction.timeout.ms")?
                .as_deref()
                .unwrap_or(TRANSACTION_TIMEOUT)
                .trim()
                .parse()
                .unwrap_or(0),
        );
        let headers =
            author.settings.topic.as_ref().filter(|_| author.settings.format == Format::Debezium).map(|prefix| {
                let [name, run] = [prefix.to_string(), uuid::Uuid::new_v4().to_string()];
                let context = [
                    ("connectorLogicalName", &*name),
                    ("taskId", "0"),
                    ("connectorName", "postgresql"),
                    ("runId", &run),
                ];
                context.iter().fold(OwnedHeaders::new(), |all, (key, value)| {
                    all.insert(Header { key: &format!("__debezium.context.{key}"), value: Some(*value) })
                })
            });
        Ok(Self {
            clients,
            author: author.clone(),
            checkpoint_topic,
            producer,
            deliveries,
            begun: None,
            timeout,
            known: HashSet::new(),
            headers,
        })
    }

    async fn call(&self, doing: &str, work: impl FnOnce(&Producer) -> KafkaResult<()> + Send + 'static) -> Result<()> {
        let producer = self.producer.clone();
        self.clients.call(doing, move || work(&producer)).await
    }

    async fn create(&self, topic: &str, partitions: Option<u16>, config: &[(&str, &str)]) -> Result<()> {
        let producer = self.producer.clone();
        let plan = TopicPlan { partitions, replication_factor: None, config };
        self.clients
            .create_topic(topic, plan, move |topic| producer.client().fetch_metadata(Some(topic), TIMEOUT))
            .await
    }

    async fn create_for_messages(&self, topic: &str) -> Result<()> {
        let settings = &self.author.settings;
        let largest = (self.author.message_bytes() + OVERHEAD).to_string();
        let is_about_transactions =
            settings.topic.as_ref().is_some_and(|prefix| topic == format!("{prefix}.transaction"));
        let is_ordered = self.headers.is_none() || is_about_transactions || topic.starts_with("__debezium-heartbeat.");
        let config = [("max.message.bytes", largest.as_str())];
        let config = if self.author.message_bytes() > USUAL_MESSAGE_BYTES { &config[..] } else { &[] };
        self.create(topic, if is_ordered { Some(1) } else { settings.partitions.map(Into::into) }, config).await
    }

    fn check_deliveries(&self) -> Result<()> {
        let failure = self.deliveries.failure.lock().unwrap_or_else(PoisonError::into_inner).take();
        failure.map_or(Ok(()), |(topic, error)| Err(self.clients.fault(&format!("write to the topic {topic}"), error)))
    }

    async fn await_a_delivery(&self) -> Result<()> {
        let _ = tokio::time::timeout(Duration::from_millis(20), self.deliveries.changed.notified()).await;
        self.check_deliveries()
    }

    async fn put(&mut self, mut record: BaseRecord<'_, [u8], [u8]>) -> Result<()> {
        if self.begun.is_none() {
            self.producer.begin_transaction().map_err(|error| self.clients.fault("begin a transaction", error))?;
            self.begun = Some(Instant::now());
        }
        self.deliveries.pending.fetch_add(1, SeqCst);
        loop {
            match self.producer.send(record) {
                Ok(()) => return Ok(()),
                Err((error, unsent)) if error.rdkafka_error_code() == Some(Code::QueueFull) => record = unsent,
                Err((error, unsent)) => {
                    return self
                        .check_deliveries()
                        .and(Err(self.clients.fault(&format!("write to the topic {}", unsent.topic), error)));
                }
            }
            self.await_a_delivery().await?;
        }
    }

    async fn read_entries(&self) -> Result<Entries> {
        let reading = Reading::open(&self.clients, &self.checkpoint_topic, true).await?;
        let mut entries = Entries::new();
        // Messages after a transaction that is still being ended would be hidden.
        let producer = self.producer.clone();
        let topic = self.checkpoint_topic.clone();
        let end = self
            .clients
            .call("read this stream's progress", move || producer.client().fetch_watermarks(&topic, 0, TIMEOUT))
            .await?
            .1;
        reading.seek(0).await?;
        let mut is_read = end == 0;
        while !is_read {
            let timed_out = |_| {
                FaultCode::KafkaUnavailable
                    .fault(format!("the topic {} could not be read to its end", self.checkpoint_topic))
            };
            match tokio::time::timeout(TIMEOUT, reading.next()).await.map_err(timed_out)?? {
                Some(read) => {
                    let [name, json] = [read.key, read.value].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
                    saved::apply(&mut entries, (name, Some(json).filter(|json| !json.is_empty())));
                }
                None => is_read = reading.position() >= Some(end as u64),
            }
        }
        Ok(entries)
    }
}

#[async_trait]
impl Outlet for Topics {
    async fn claim(&mut self) -> Result<Entries> {
        let compacted =
            [("cleanup.policy", "compact"), ("segment.bytes", "4194304"), ("min.cleanable.dirty.ratio", "0.1")];
        self.create(&self.checkpoint_topic, Some(1), &compacted).await?;
        if let Some((topic, requests)) = self.author.settings.topic.clone().zip(requests_topic(&self.author.settings)) {
            self.create_for_messages(&topic.to_string()).await?;
            self.create(&requests, Some(1), &[]).await?;
        }
        self.call("take over this stream's transactions", |producer| producer.init_transactions(2 * TIMEOUT)).await?;
        self.read_entries().await
    }

    async fn send(&mut self, records: &Records) -> Result<()> {
        for Record { topic, key, value, is_change, header } in records.iter() {
            if !self.known.contains(topic) {
                self.create_for_messages(topic).await?;
                self.known.insert(topic.clone());
            }
            let headers = self.headers.clone().filter(|_| is_change);
            let headers = headers.map(|all| {
                header.into_iter().fold(all, |all, (key, value)| all.insert(Header { key, value: Some(value) }))
            });
            // Only Debezium's topics are keyed; the others have their order in one partition.
            let partition = self.headers.is_none().then_some(0);
            self.put(BaseRecord { key, payload: value, headers, partition, ..BaseRecord::to(topic) }).await?;
        }
        self.check_deliveries()
    }

    async fn commit(&mut self, updates: &Updates, _: &Entries) -> Result<()> {
        let checkpoint_topic = self.checkpoint_topic.clone();
        for (name, json) in updates {
            let key = Some(name.as_bytes());
            let payload = json.as_ref().map(String::as_bytes);
            self.put(BaseRecord { key, payload, partition: Some(0), ..BaseRecord::to(&checkpoint_topic) }).await?;
        }
        while self.deliveries.pending.load(SeqCst) > 0 {
            self.await_a_delivery().await?;
        }
        self.check_deliveries()?;
        match self.begun.take() {
            Some(_) => self.call("commit a transaction", |producer| producer.commit_transaction(3 * TIMEOUT)).await,
            None => Ok(()),
        }
    }

    async fn roll_back(&mut self) -> Result<()> {
        if self.begun.take().is_some() {
            self.call("abort a transaction", |producer| producer.abort_transaction(3 * TIMEOUT)).await?;
        }
        while self.deliveries.pending.load(SeqCst) > 0 {
            let _ = self.await_a_delivery().await;
        }
        let _ = self.check_deliveries();
        Ok(())
    }

    fn must_commit_soon(&self) -> bool {
        self.begun.is_some_and(|begun| begun.elapsed() > self.timeout / 3)
    }

    async fn release(&mut self) -> Result<()> {
        self.call("end this stream's transactions", |producer| producer.init_transactions(TIMEOUT / 2)).await?;
        self.clients.delete_topic(&self.checkpoint_topic).await
    }
}

/// A transaction that is left open would hold up the topics' readers until its time-out.
impl Drop for Topics {
    fn drop(&mut self) {
        let producer = self.producer.clone();
        let is_open = self.begun.is_some();
        std::thread::spawn(move || {
            if is_open {
                let _ = producer.abort_transaction(TIMEOUT);
            }
            // The producer is closed here, after the outlet's reference has gone, because closing blocks.
            while Arc::strong_count(&producer) > 1 {
                std::thread::sleep(Duration::from_millis(10));
            }
        });
    }
}
