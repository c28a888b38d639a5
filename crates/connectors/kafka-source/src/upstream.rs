//! Passes requests for rows on to whoever writes the topic.

use millrace_kafka::{Clients, Closing, TIMEOUT};
use millrace_model::{Fault, Result, Topic};
use rdkafka::producer::FutureRecord;
use serde_json::json;

/// So that a request stays within its limit.
pub(crate) const TABLES_PER_REQUEST: usize = 200;

/// Asks for a load of `tables`. An empty list stands for all tables.
pub(crate) async fn ask(
    clients: &Clients,
    topic: &Topic,
    subscription: Option<&String>,
    id: &str,
    tables: &[String],
) -> Result<()> {
    let requests = topic.requests();
    let mut request = json!({ "id": format!("millrace-{id}"), "request": "load", "tables": tables });
    if let Some(name) = subscription {
        request["stream"] = json!(name);
    }
    let producer = Closing::new(clients.producer()?);
    let request = request.to_string();
    let sent = producer.send(FutureRecord::<(), _>::to(&requests).partition(0).payload(&request), TIMEOUT).await;
    sent.map(drop).map_err(|(error, _)| Fault {
        remedy: format!(
            "Have the topic's writer create {requests} and answer it, or give the subscription load = \"none\"."
        ),
        ..clients.fault(&format!("take a request for rows in {requests}"), error)
    })
}
