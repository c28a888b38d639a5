//! Keeps a copy of a stream's tables in memory, and prints how many rows each has.
//!
//!     cargo run --example consumer -- 127.0.0.1:9092 shop

use std::{collections::BTreeMap, error::Error};

use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
};
use serde_json::{Map, Value};

/// Each table's rows by their keys.
type Tables = BTreeMap<String, BTreeMap<String, Map<String, Value>>>;

fn apply(tables: &mut Tables, change: &Value) {
    let (Some(table), Some(op)) = (change["table"].as_str(), change["op"].as_str()) else { return };
    let rows = tables.entry(table.to_owned()).or_default();
    match (op, change["key"].as_object()) {
        ("truncate", _) => rows.clear(),
        ("delete", _) => _ = rows.remove(&change["key"].to_string()),
        ("insert" | "update", Some(key)) => {
            // An update leaves out the large values that it did not change.
            let mut row = rows.remove(&change["key"].to_string()).unwrap_or_default();
            row.extend(change["after"].as_object().cloned().unwrap_or_default());
            let new_key = key.keys().map(|name| (name.clone(), row[name].clone())).collect();
            rows.insert(Value::Object(new_key).to_string(), row);
        }
        _ => {}
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, brokers, topic] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: consumer HOST:PORT TOPIC".into());
    };
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers).set("group.id", "example").set("enable.auto.commit", "false");
    // Without this, it would also see what was written and then withdrawn.
    let consumer: BaseConsumer = config.set("isolation.level", "read_committed").create()?;
    let mut start = TopicPartitionList::new();
    start.add_partition_offset(topic, 0, Offset::Beginning)?;
    consumer.assign(&start)?;

    let (mut tables, mut parts) = (Tables::new(), Vec::new());
    for record in consumer.iter() {
        let message: Value = serde_json::from_slice(record?.payload().unwrap_or_default())?;
        if message["resend"] == true {
            continue;
        }
        // A first part voids any parts that had no last one.
        if message["part"] == 1 {
            parts.clear();
        }
        parts.extend(message["changes"].as_array().cloned().unwrap_or_default());
        if message["last"] == true {
            parts.drain(..).for_each(|change| apply(&mut tables, &change));
            let counts: Vec<String> = tables.iter().map(|(name, rows)| format!("{name} {}", rows.len())).collect();
            println!("{} at {}: {}", message["type"], message["position"], counts.join(", "));
        }
    }
    Ok(())
}
