//! librdkafka's clients, their settings and their errors.

use std::sync::{Arc, Mutex, PoisonError};

use millrace_model::{Fault, Result};
use rdkafka::{
    ClientConfig, ClientContext,
    admin::AdminClient,
    config::FromClientConfigAndContext,
    consumer::{ConsumerContext, StreamConsumer},
    error::{KafkaError, RDKafkaErrorCode as Code},
    producer::FutureProducer,
};

pub type Producer = FutureProducer<Context>;
pub type Consumer = StreamConsumer<Context>;
pub type Admin = AdminClient<Context>;

/// What a consumer has queued, one more fetch, and its threads.
pub const CONSUMER_BYTES: usize = 3 << 20;

type Properties = &'static [(&'static str, &'static str)];

/// A client that is closed on a thread of its own, since that blocks until its poll or fetch returns.
pub struct Closing<T: Send + 'static>(Option<T>);

impl<T: Send> Closing<T> {
    pub fn new(client: T) -> Self {
        Self(Some(client))
    }
}

impl<T: Send> std::ops::Deref for Closing<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only when dropped")
    }
}

impl<T: Send> Drop for Closing<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        std::thread::spawn(move || drop(client));
    }
}

/// Remembers the last complaint, which says more than the time-out that follows from it.
#[derive(Clone, Default)]
pub struct Context(Arc<Mutex<Option<(Code, String)>>>);

impl ClientContext for Context {
    fn error(&self, error: KafkaError, reason: &str) {
        if let Some(code) = error.rdkafka_error_code().filter(|code| *code != Code::AllBrokersDown) {
            *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some((code, reason.to_owned()));
        }
    }
}

impl ConsumerContext for Context {}

#[derive(Clone)]
pub struct Clients {
    pub brokers: String,
    pub options: Vec<(String, String)>,
    pub context: Context,
}

impl Clients {
    pub fn producer(&self) -> Result<Producer> {
        self.create(
            &[("linger.ms", "0"), ("message.timeout.ms", "30000"), ("topic.metadata.propagation.max.ms", "5000")],
            &[("enable.idempotence", "true")],
        )
    }

    pub fn consumer(&self) -> Result<Consumer> {
        self.create(
            &[
                // Needed to assign a partition. No group is joined and no offset committed.
                ("group.id", "millrace"),
                ("fetch.queue.backoff.ms", "5"),
                ("fetch.error.backoff.ms", "50"),
                ("max.partition.fetch.bytes", "1000000"),
                ("queued.max.messages.kbytes", "1024"),
            ],
            &[
                ("enable.auto.commit", "false"),
                ("enable.auto.offset.store", "false"),
                ("auto.offset.reset", "earliest"),
            ],
        )
    }

    pub fn admin(&self) -> Result<Admin> {
        self.create(&[], &[])
    }

    fn create<T: FromClientConfigAndContext<Context>>(&self, defaults: Properties, fixed: Properties) -> Result<T> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("client.id", "millrace");
        config.set("reconnect.backoff.max.ms", "1000").set("socket.keepalive.enable", "true");
        let options = self.options.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        for (key, value) in defaults.iter().copied().chain(options).chain(fixed.iter().copied()) {
            config.set(key, value);
        }
        config.set("allow.auto.create.topics", "false");
        config.create_with_context(self.context.clone()).map_err(|error| {
            let why = match error {
                // Its own text would show the value, which may be a password.
                KafkaError::ClientConfig(_, why, _, _) => why,
                other => other.to_string(),
            };
            Fault::setup(
                format!("a Kafka option is not valid: {why}"),
                "Correct --kafka-option; it takes librdkafka's properties.",
            )
        })
    }

    pub fn fault(&self, doing: &str, error: KafkaError) -> Fault {
        let complaint = self.context.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        let (heard, detail) = complaint.map_or((None, String::new()), |(code, why)| (Some(code), format!(" ({why})")));
        let cause = format!("Kafka at {} could not {doing}: {error}{detail}", self.brokers);
        match (error.rdkafka_error_code(), heard) {
            (_, Some(Code::Authentication)) | (Some(Code::Authentication | Code::SaslAuthenticationFailed), _) => {
                Fault::setup(cause, "Correct the sasl.* properties given with --kafka-option.")
            }
            (
                Some(
                    Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed | Code::GroupAuthorizationFailed,
                ),
                _,
            ) => Fault::setup(cause, "Grant this Kafka user all operations on the topics under --topic-prefix."),
            (Some(Code::InvalidReplicationFactor | Code::PolicyViolation), _) => {
                Fault::setup(cause, "Set --replication-factor to a number that the cluster accepts.")
            }
            (Some(Code::MessageSizeTooLarge), _) => {
                Fault::setup(cause, "Allow messages of 1,000,000 bytes on Millrace's topics.")
            }
            _ => Fault {
                remedy: "Check that the brokers are running and that --queue names them.".into(),
                ..Fault::passing(cause)
            },
        }
    }
}
