//! Debezium on Kafka Connect, tuned for speed. It stops at Kafka, which favours it.

use std::{process::Command, time::Duration};

use millrace_rig::{Database, output, until};
use rdkafka::consumer::{BaseConsumer, Consumer};
use serde_json::json;

use super::{Contender, End, Peer, advance_slot, publish};
use crate::{
    stage::{Stage, time},
    usage::Named,
};

pub struct Debezium<'a> {
    stage: &'a Stage,
    /// Of its connector, slot and publication, and the start of its topics' names.
    name: String,
    source: Database,
    observer: BaseConsumer,
}

impl<'a> Debezium<'a> {
    pub fn enter(stage: &'a Stage, source: &Database) -> Self {
        let name = publish(source, Peer::Debezium);
        let config = json!({
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": "127.0.0.1", "database.port": source.server.0.port.to_string(),
            "database.user": "postgres", "database.dbname": source.name, "schema.include.list": "public",
            "plugin.name": "pgoutput", "publication.autocreate.mode": "disabled", "snapshot.mode": "no_data",
            "slot.name": name, "publication.name": name, "topic.prefix": name, "tombstones.on.delete": "false",
            "max.batch.size": "8192", "max.queue.size": "32768", "poll.interval.ms": "10",
        });
        let debezium = Self {
            stage,
            name,
            source: source.server.existing(&source.name),
            observer: stage.kafka_client().create().unwrap(),
        };
        output(debezium.request("PUT", "config").args(["--json", &config.to_string()]));
        source.until(&format!("SELECT active FROM pg_replication_slots WHERE slot_name = '{}'", debezium.name));
        // It keeps a position only once it has sent something.
        source.sql("INSERT INTO last_write VALUES (0); DELETE FROM last_write");
        until("Debezium has sent both changes", || debezium.last_writes() == 2);
        debezium
    }

    fn request(&self, method: &str, path: &str) -> Command {
        let url = format!("http://127.0.0.1:{}/connectors/{}/{path}", self.stage.connect().port, self.name);
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--show-error", "--fail", "--noproxy", "*", "--request", method, &url]);
        curl
    }

    /// In the topics of the tables whose names start so.
    fn records(&self, table: &str) -> u64 {
        let topics = self.stage.kafka.topics(&format!("{}.public.{table}", self.name));
        let end = |topic: &String| {
            self.observer.fetch_watermarks(topic, 0, Duration::from_secs(10)).map_or(0, |(_, end)| end)
        };
        topics.iter().map(end).sum::<i64>() as u64
    }

    fn last_writes(&self) -> u64 {
        self.records("last_write")
    }
}

impl Contender for Debezium<'_> {
    fn hold(&mut self) {
        output(&mut self.request("PUT", "stop"));
        // It would not start again from a slot that is beyond its own position.
        advance_slot(&self.source, &self.name, "confirmed_flush_lsn");
    }

    fn drain(&mut self, _: u32) -> f64 {
        let before = self.last_writes();
        time(|| _ = output(&mut self.request("PUT", "resume")), || self.last_writes() > before)
    }

    fn end(&self) -> End<'_> {
        End::Records(self.records("") - 2)
    }

    fn processes(&self) -> Vec<Named> {
        vec![("Connect", self.stage.connect().pid()), ("broker", self.stage.kafka.0.pid())]
    }
}

impl Drop for Debezium<'_> {
    fn drop(&mut self) {
        let _ = self.request("DELETE", "").output();
    }
}
