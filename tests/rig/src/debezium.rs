//! Debezium's connectors on a worker of Kafka Connect.

use std::process::Command;

use serde_json::{Value, json};

use crate::{Database, Server, output, until};

/// It is deleted when this is dropped.
pub struct Connector {
    /// Also that of its slot, its publication and its topics' prefix.
    pub name: String,
    port: u16,
}

impl Connector {
    /// The publication must be there. Returns once its snapshot is over.
    pub fn start(connect: &Server, source: &Database, name: &str, more: Value) -> Self {
        let mut config = json!({
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": "127.0.0.1", "database.port": source.server.0.port.to_string(),
            "database.user": "postgres", "database.dbname": source.name, "schema.include.list": "public",
            "plugin.name": "pgoutput", "publication.autocreate.mode": "disabled", "poll.interval.ms": "10",
            "slot.name": name, "publication.name": name, "topic.prefix": name,
            "key.converter": "org.apache.kafka.connect.json.JsonConverter", "value.converter": "org.apache.kafka.connect.json.JsonConverter",
        });
        for (key, value) in more.as_object().unwrap().iter() {
            config[key] = value.clone();
        }
        let connector = Self { name: name.into(), port: connect.port };
        output(connector.request("PUT", "config").args(["--json", &config.to_string()]));
        source.until(&format!(
            "SELECT state IN ('streaming', 'catchup') FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid WHERE slot_name = '{name}'"
        ));
        connector
    }

    pub fn request(&self, method: &str, path: &str) -> Command {
        let url = format!("http://127.0.0.1:{}/connectors/{}/{path}", self.port, self.name);
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--show-error", "--fail", "--noproxy", "*", "--request", method, &url]);
        curl
    }

    /// Returns once it has sent its last record.
    pub fn stop(&self) {
        output(&mut self.request("PUT", "stop"));
        until("its task has ended", || output(&mut self.request("GET", "status")).contains(r#""tasks":[]"#));
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        let _ = self.request("DELETE", "").output();
    }
}
