//! A broker, and its topics as an ordinary client sees them.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, AlterConfig, ResourceSpecifier},
    consumer::{BaseConsumer, Consumer},
    error::KafkaError,
    message::{BorrowedMessage, Headers},
    producer::{BaseProducer, BaseRecord, Producer},
};

use crate::{PATIENCE, Server, free_port, until_some};

#[derive(Clone, Debug)]
pub struct Record {
    pub partition: i32,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Vec<u8>)>,
}

pub struct Kafka(pub Server);

fn until_done<T>(work: impl Future<Output = T>) -> T {
    let (mut work, mut context) = (std::pin::pin!(work), std::task::Context::from_waker(std::task::Waker::noop()));
    let done = || if let std::task::Poll::Ready(done) = work.as_mut().poll(&mut context) { Some(done) } else { None };
    until_some("the broker has answered", done)
}

impl Kafka {
    pub fn start(properties: &[&str]) -> Self {
        Self(Server::start("kafka", properties))
    }

    /// Brokers that keep each topic on all of them, and soon replace one that is gone.
    pub fn cluster(count: usize) -> Vec<Self> {
        let ports: Vec<[u16; 2]> = (0..count).map(|_| [free_port(), free_port()]).collect();
        let voters: Vec<String> = (1..).zip(&ports).map(|(id, [_, port])| format!("{id}@127.0.0.1:{port}")).collect();
        let start = |id: usize| {
            let ([port, controller], voters, majority) = (ports[id - 1], voters.join(","), count / 2 + 1);
            let properties = format!(
                "node.id={id} listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller} controller.quorum.voters={voters}
                 default.replication.factor={count} offsets.topic.replication.factor={count} transaction.state.log.replication.factor={count}
                 min.insync.replicas={majority} transaction.state.log.min.isr={majority} replica.lag.time.max.ms=5000
                 broker.session.timeout.ms=4000 broker.heartbeat.interval.ms=500"
            );
            let variables = [("CLUSTER", "AMillraceTestCluster0A"), ("SERVER_PORT", &port.to_string())];
            Self(Server::start_with("kafka", &properties.split_whitespace().collect::<Vec<_>>(), &variables))
        };
        // None is ready before it has heard from another.
        std::thread::scope(|scope| {
            let starting: Vec<_> = (1..=count).map(|id| scope.spawn(move || start(id))).collect();
            starting.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    pub fn url(&self) -> String {
        format!("kafka://127.0.0.1:{}", self.0.port)
    }

    /// The topics whose names start with `prefix`, as the broker's disk has them.
    pub fn topics(&self, prefix: &str) -> Vec<String> {
        let names = self.0.folder.join("data").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        let topics = names.filter_map(|name| Some(name.to_str()?.strip_suffix("-0")?.to_owned()));
        topics.filter(|topic| topic.starts_with(prefix)).collect()
    }

    fn client(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", format!("127.0.0.1:{}", self.0.port)).set("allow.auto.create.topics", "false");
        config
    }

    /// All that is committed by now, partition by partition. It waits for the topic.
    pub fn records(&self, topic: &str) -> Vec<Record> {
        let mut records = Vec::new();
        self.read(topic, |message| {
            let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
            records.push(Record {
                partition: message.partition(),
                key: message.key().map(Into::into),
                value: message.payload().map(Into::into),
                headers: headers.map(|it| (it.key.into(), it.value.unwrap_or_default().into())).collect(),
            })
        });
        records.sort_by_key(|record| record.partition);
        records
    }

    /// The same, without keeping them.
    pub fn read(&self, topic: &str, mut take: impl FnMut(BorrowedMessage<'_>)) {
        let mut config = self.client();
        config.set("group.id", "test").set("enable.auto.commit", "false").set("isolation.level", "read_committed");
        let consumer: BaseConsumer = config
            .set("enable.partition.eof", "true")
            .set("fetch.wait.max.ms", "10")
            .set("fetch.queue.backoff.ms", "10")
            .create()
            .unwrap();
        let mut unread = until_some(&format!("there is a topic {topic}"), || {
            let metadata = consumer.fetch_metadata(Some(topic), PATIENCE).unwrap();
            Some(metadata.topics()[0].partitions().len()).filter(|count| *count > 0)
        });
        let mut partitions = TopicPartitionList::new();
        for number in 0..unread as i32 {
            partitions.add_partition_offset(topic, number, Offset::Beginning).unwrap();
        }
        consumer.assign(&partitions).unwrap();
        let mut ended = Vec::new();
        while unread > 0 {
            match consumer.poll(PATIENCE).expect("the broker answers") {
                Ok(message) => take(message),
                Err(KafkaError::PartitionEOF(number)) if ended.contains(&number) => {}
                Err(KafkaError::PartitionEOF(number)) => {
                    ended.push(number);
                    unread -= 1;
                }
                Err(error) => panic!("{topic}: {error}"),
            }
        }
    }

    /// By asking for it, as the broker's defaults allow.
    /// How many messages its first partition has ever had.
    pub fn end(&self, topic: &str) -> i64 {
        let consumer: BaseConsumer = self.client().create().unwrap();
        consumer.fetch_watermarks(topic, 0, PATIENCE).unwrap().1
    }

    pub fn create(&self, topic: &str) {
        let producer: BaseProducer = self.client().set("allow.auto.create.topics", "true").create().unwrap();
        let has_leader = || {
            producer.client().fetch_metadata(Some(topic), PATIENCE).unwrap().topics()[0]
                .partitions()
                .iter()
                .any(|it| it.leader() >= 0)
        };
        crate::until("the topic is there", has_leader);
    }

    /// Its other settings go back to the broker's, but for those that keep messages.
    pub fn configure(&self, topic: &str, name: &str, value: &str) {
        let admin: AdminClient<_> = self.client().create().unwrap();
        let settings = AlterConfig::new(ResourceSpecifier::Topic(topic)).set("retention.ms", "-1").set(name, value);
        until_done(admin.alter_configs([&settings], &AdminOptions::new())).unwrap().remove(0).unwrap();
    }

    pub fn delete(&self, topic: &str) {
        let admin: AdminClient<_> = self.client().create().unwrap();
        until_done(admin.delete_topics(&[topic], &AdminOptions::new())).unwrap().remove(0).unwrap();
    }

    /// Allows an operation on the resources of a type whose names start with `prefix`, both by their numbers in
    /// Kafka's protocol. The client library has no call for it.
    pub fn allow(&self, principal: &str, (resource_type, prefix): (u8, &str), operation: u8) {
        const CREATE_ACLS_V1: [u8; 10] = [0, 30, 0, 1, 0, 0, 0, 1, 0, 0];
        const PREFIXED: u8 = 4;
        const ALLOW: u8 = 3;
        let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
        let entry = [
            vec![0, 0, 0, 1, resource_type],
            text(prefix),
            vec![PREFIXED],
            text(principal),
            text("*"),
            vec![operation, ALLOW],
        ];
        let request = [&CREATE_ACLS_V1[..], &entry.concat()].concat();
        let (mut broker, mut reply) = (TcpStream::connect(("127.0.0.1", self.0.port)).unwrap(), [0; 18]);
        broker.write_all(&[&(request.len() as u32).to_be_bytes(), &request[..]].concat()).unwrap();
        broker.read_exact(&mut reply).unwrap();
        assert_eq!(reply[16..], [0, 0], "the broker's error code");
    }

    /// To the first partition of a topic that exists.
    pub fn send(&self, topic: &str, values: &[impl AsRef<[u8]>]) {
        let producer: BaseProducer = self.client().set("enable.idempotence", "true").create().unwrap();
        for value in values {
            producer.send(BaseRecord::<(), _>::to(topic).partition(0).payload(value.as_ref())).unwrap();
        }
        producer.flush(Duration::from_secs(30)).unwrap();
    }
}
