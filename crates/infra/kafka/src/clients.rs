//! librdkafka's clients, their settings and their errors.

use std::sync::{Arc, Mutex, PoisonError};

use millrace_config::KafkaOptions;
use millrace_model::{Fault, FaultCode, Result, Secrets, Url};
use rdkafka::{
    ClientConfig, ClientContext,
    admin::AdminClient,
    config::FromClientConfigAndContext,
    consumer::{ConsumerContext, StreamConsumer},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    producer::FutureProducer,
};

pub type Producer = FutureProducer<Context>;
pub(crate) type Consumer = StreamConsumer<Context>;
pub(crate) type Admin = AdminClient<Context>;

/// What a consumer has queued, one more fetch, and its threads.
pub const CONSUMER_BYTES: usize = 3 << 20;

/// How long a broker may leave a request unanswered before its connection is made anew.
const SOCKET_TIMEOUT: (&str, &str) = ("socket.timeout.ms", "15000");

type Properties<'a> = &'a [(&'a str, &'a str)];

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

/// Remembers librdkafka's last error, which says more than the time-out that follows from it.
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

/// Where a user gives the settings, for remedies.
#[derive(Clone, Copy)]
struct Places {
    brokers: &'static str,
    options: &'static str,
    topics: &'static str,
    replication: &'static str,
}

/// The user's options, with their secrets as they are now.
pub type Resolve = Arc<dyn Fn() -> Result<Vec<(String, String)>> + Send + Sync>;

#[derive(Clone)]
pub struct Clients {
    brokers: String,
    options: Resolve,
    places: Places,
    context: Context,
}

impl Clients {
    pub fn of_queue(brokers: &str, options: Resolve) -> Self {
        let places = Places {
            brokers: "--queue",
            options: "--kafka-option",
            topics: "the topics under --topic-prefix",
            replication: "--replication-factor",
        };
        Self { brokers: brokers.into(), options, places, context: Context::default() }
    }

    /// The clients of a source or a destination.
    pub fn of_definition(url: &Url, options: &KafkaOptions, secrets: &Arc<dyn Secrets>) -> Result<Self> {
        let options = options.clone();
        let secrets = secrets.clone();
        options.resolve(&*secrets)?;
        let topics = "its topics, and on the topics and transactional ids that start with _millrace";
        let places = Places {
            brokers: "its url",
            options: "its options",
            topics,
            replication: "the broker's default.replication.factor",
        };
        Ok(Self {
            brokers: url.brokers().unwrap_or_default().into(),
            options: Arc::new(move || options.resolve(&*secrets)),
            places,
            context: Context::default(),
        })
    }

    pub fn options(&self) -> Result<Vec<(String, String)>> {
        (self.options)()
    }

    pub fn option(&self, key: &str) -> Result<Option<String>> {
        Ok(self.options()?.into_iter().rfind(|(name, _)| name == key).map(|(_, value)| value))
    }

    pub fn context(&self) -> Context {
        self.context.clone()
    }

    /// Runs a call that blocks.
    pub async fn call<T: Send + 'static>(
        &self,
        doing: &str,
        work: impl FnOnce() -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        tokio::task::spawn_blocking(work).await.map_err(Fault::interrupted)?.map_err(|error| self.fault(doing, error))
    }

    pub fn producer(&self) -> Result<Producer> {
        self.create(
            &[
                SOCKET_TIMEOUT,
                ("linger.ms", "0"),
                ("message.timeout.ms", "30000"),
                ("topic.metadata.propagation.max.ms", "5000"),
            ],
            &[("enable.idempotence", "true")],
        )
    }

    /// With `tells_end`, the consumer says whenever it has come to the end of a partition.
    pub fn consumer(&self, tells_end: bool) -> Result<Consumer> {
        self.create(
            &[
                // Needed to assign a partition. No group is joined and no offset committed.
                ("group.id", "millrace"),
                SOCKET_TIMEOUT,
                ("fetch.queue.backoff.ms", "5"),
                ("fetch.error.backoff.ms", "50"),
                ("max.partition.fetch.bytes", "1000000"),
                ("queued.max.messages.kbytes", "1024"),
            ],
            &[
                ("enable.auto.commit", "false"),
                ("enable.auto.offset.store", "false"),
                ("auto.offset.reset", "earliest"),
                ("isolation.level", "read_committed"),
                ("enable.partition.eof", if tells_end { "true" } else { "false" }),
            ],
        )
    }

    /// An admin client should not be kept, because its threads would wake many times a second for nothing.
    pub fn admin(&self) -> Result<Closing<Admin>> {
        self.create(&[], &[]).map(Closing::new)
    }

    fn create<T: FromClientConfigAndContext<Context>>(
        &self,
        defaults: Properties<'_>,
        fixed: Properties<'_>,
    ) -> Result<T> {
        self.create_with(self.context(), defaults, fixed)
    }

    /// The user's options override `defaults`, but not `fixed`.
    pub fn create_with<C: ClientContext, T: FromClientConfigAndContext<C>>(
        &self,
        context: C,
        defaults: Properties<'_>,
        fixed: Properties<'_>,
    ) -> Result<T> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.brokers).set("client.id", "millrace");
        config.set("reconnect.backoff.max.ms", "1000").set("socket.keepalive.enable", "true");
        config.set("socket.connection.setup.timeout.ms", "10000");
        let options = self.options()?;
        let options = options.iter().map(|(key, value)| (usual_name(key), value.as_str()));
        for (key, value) in defaults.iter().copied().chain(options).chain(fixed.iter().copied()) {
            config.set(key, value);
        }
        config.set("allow.auto.create.topics", "false");
        config.create_with_context(context).map_err(|error| {
            let why = match error {
                // Its own text would show the value, which may be a password.
                KafkaError::ClientConfig(_, why, _, _) => why,
                other => other.to_string(),
            };
            Fault::new(
                FaultCode::InvalidUrl,
                format!("a Kafka option is not valid: {why}"),
                format!("Correct {}; these are librdkafka's properties.", self.places.options),
            )
        })
    }

    pub fn fault(&self, doing: &str, error: KafkaError) -> Fault {
        let last_error = self.context.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        let (last_code, detail) =
            last_error.map_or((None, String::new()), |(code, why)| (Some(code), format!(" ({why})")));
        let cause = format!("Kafka at {} could not {doing}: {error}{detail}", self.brokers);
        let Places { brokers, options, topics, replication } = self.places;
        let code =
            if let KafkaError::Transaction(error) = &error { Some(error.code()) } else { error.rdkafka_error_code() };
        match (code, last_code) {
            (_, Some(Code::Authentication)) | (Some(Code::Authentication | Code::SaslAuthenticationFailed), _) => {
                Fault::new(
                    FaultCode::LoginFailed,
                    cause,
                    format!("Correct the sasl.* properties given with {options}."),
                )
            }
            (_, Some(Code::SSL)) | (Some(Code::SSL), _) if cause.contains("verify failed") => Fault::new(
                FaultCode::TlsFailed,
                cause,
                format!("Give ssl.ca.location with {options}, and name the brokers as their certificates do."),
            ),
            (
                Some(
                    Code::TopicAuthorizationFailed
                    | Code::ClusterAuthorizationFailed
                    | Code::GroupAuthorizationFailed
                    | Code::TransactionalIdAuthorizationFailed,
                ),
                _,
            ) => Fault::new(
                FaultCode::PermissionDenied,
                cause,
                format!("Grant this Kafka user Create, Delete, Read, Write and DescribeConfigs on {topics}."),
            ),
            (Some(Code::InvalidTransactionTimeout), _) => Fault::new(
                FaultCode::KafkaRefused,
                cause,
                format!(
                    "Set transaction.timeout.ms with {options} to at most the broker's transaction.max.timeout.ms."
                ),
            ),
            (
                Some(Code::InvalidTopic | Code::InvalidConfig | Code::InvalidPartitions | Code::MessageBatchTooLarge),
                _,
            ) => Fault::new(FaultCode::KafkaRefused, cause, "Correct that topic's name or settings."),
            (Some(Code::PolicyViolation), _) => Fault::new(
                FaultCode::KafkaRefused,
                cause,
                format!(
                    "The cluster's policy must allow cleanup.policy=delete and retention.ms=-1 for a queue, and {replication}."
                ),
            ),
            (Some(Code::InvalidReplicationFactor), _) => Fault::new(
                FaultCode::KafkaRefused,
                cause,
                format!("Set {replication} to a number that the cluster accepts."),
            ),
            (Some(Code::MessageSizeTooLarge), _) => Fault::new(
                FaultCode::KafkaRefused,
                cause,
                "Raise that topic's max.message.bytes: to 1,000,000 for a queue, and for a destination above its max_message_bytes.",
            ),
            _ => Fault {
                remedy: format!("Check that the brokers are running and that {brokers} names them."),
                ..FaultCode::KafkaUnavailable.fault(cause)
            },
        }
    }
}

/// The client sets properties in no order, so of two names for one setting either could win.
fn usual_name(key: &str) -> &str {
    match key {
        "queue.buffering.max.ms" => "linger.ms",
        "compression.codec" => "compression.type",
        "delivery.timeout.ms" => "message.timeout.ms",
        "fetch.message.max.bytes" => "max.partition.fetch.bytes",
        "metadata.broker.list" => "bootstrap.servers",
        "request.required.acks" => "acks",
        "topic.auto.offset.reset" => "auto.offset.reset",
        key => key,
    }
}
