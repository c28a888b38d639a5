//! Opening the store and the queue, and making sure that they belong together.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use millrace_model::{Fault, FaultCode, Result, Secret, Secrets, Url};
use millrace_postgres_client::Endpoint;
use millrace_queue::{Address, KafkaSettings, Queues};
use millrace_store::{BoundQueue, Store};

use crate::{
    args::QueueArgs,
    exit::{Failure, Outcome},
};

const DEFAULT_FOLDER: &str = "millrace-data";
const DEFAULT_PREFIX: &str = "millrace";

/// How long to wait for a server that does not answer.
#[derive(Clone, Copy)]
pub(crate) enum RetryPolicy {
    /// A service may start before its servers do.
    Endless,
    /// A person is watching, and a wrong address is the likelier cause.
    Short,
}

impl RetryPolicy {
    pub(crate) async fn retry<T>(self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        let mut warned = false;
        loop {
            match (attempt().await, self) {
                (Err(fault), RetryPolicy::Endless) if fault.is_transient() => {
                    if !std::mem::replace(&mut warned, true) {
                        tracing::warn!("{fault} Trying again.");
                    }
                }
                (Err(fault), RetryPolicy::Short)
                    if fault.is_transient() && started.elapsed() < Duration::from_secs(2) => {}
                (outcome, _) => return outcome,
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}

/// `what` is the argument's name, for the message.
pub(crate) fn parse_url(text: &str, what: &str) -> Outcome<Url> {
    Url::try_from(text.to_owned()).map_err(|why| Failure::usage(format!("{what}: {why}")))
}

pub(crate) fn endpoint(text: &str, what: &str, secrets: &Arc<dyn Secrets>) -> Outcome<Endpoint> {
    Endpoint::new(&parse_url(text, what)?, secrets).map_err(|fault| Failure::usage(fault.context(what)))
}

pub(crate) async fn open_store(
    url: &str,
    what: &str,
    secrets: &Arc<dyn Secrets>,
    retry_policy: RetryPolicy,
) -> Outcome<Store> {
    let endpoint = endpoint(url, what, secrets)?;
    Ok(retry_policy.retry(async || Store::open(&endpoint).await.map_err(|fault| fault.context(what))).await?)
}

pub(crate) struct QueueChoice {
    address: Address,
    kafka: KafkaSettings,
}

impl QueueChoice {
    pub(crate) fn new(args: &QueueArgs, secrets: &Arc<dyn Secrets>) -> Outcome<Self> {
        Self::with_defaults(args, DEFAULT_FOLDER, DEFAULT_PREFIX, secrets)
    }

    /// The queue that a store has recorded, unless `args` say otherwise.
    pub(crate) fn of_store(args: &QueueArgs, bound: &BoundQueue, secrets: &Arc<dyn Secrets>) -> Outcome<Self> {
        Self::with_defaults(args, &bound.address, &bound.topic_prefix, secrets)
    }

    fn with_defaults(args: &QueueArgs, address: &str, prefix: &str, secrets: &Arc<dyn Secrets>) -> Outcome<Self> {
        let address = args
            .queue
            .as_deref()
            .unwrap_or(address)
            .parse()
            .map_err(|why| Failure::usage(format!("--queue: {why}")))?;
        let mut options = Vec::new();
        for option in args.kafka_options.iter().flat_map(|given| split_options(given)) {
            let (key, value) =
                option.split_once('=').ok_or_else(|| Failure::usage("write --kafka-option as KEY=VALUE"))?;
            options.push((key.trim().to_owned(), Secret::from(value.to_owned())));
        }
        let secrets = secrets.clone();
        let resolve = move || {
            let resolve_value = |value: &Secret| {
                if value.as_written().is_empty() { Ok(String::new()) } else { value.resolve(&*secrets) }
            };
            options.iter().map(|(key, value)| Ok((key.clone(), resolve_value(value)?))).collect()
        };
        let topic_prefix = args.topic_prefix.as_deref().unwrap_or(prefix).to_owned();
        Ok(Self {
            address,
            kafka: KafkaSettings {
                options: Some(Arc::new(resolve)),
                topic_prefix,
                replication_factor: args.replication_factor,
            },
        })
    }

    pub(crate) fn is_embedded(&self) -> bool {
        matches!(self.address, Address::Folder(_))
    }

    /// Opens the queue if it is the one that `bound` describes.
    pub(crate) async fn open_bound(&self, bound: &BoundQueue) -> Result<Arc<dyn Queues>> {
        if self.address.is_missing_folder() {
            return Err(self.mismatch(bound));
        }
        let queues = millrace_queue::open(&self.address, &self.kafka).await?;
        if queues.identity() == bound.identity { Ok(queues) } else { Err(self.mismatch(bound)) }
    }

    /// Opens the queue and records it in the store, unless the store has streams in another queue.
    pub(crate) async fn open(&self, store: &Store) -> Result<Arc<dyn Queues>> {
        let queues = match store.bound_queue().await? {
            Some(bound) => self.open_bound(&bound).await?,
            None => millrace_queue::open(&self.address, &self.kafka).await?,
        };
        let opened = BoundQueue {
            identity: queues.identity().to_owned(),
            address: self.address.to_string(),
            topic_prefix: self.kafka.topic_prefix.clone(),
        };
        store.bind_queue(&opened).await?.map_or(Ok(queues), |bound| Err(self.mismatch(&bound)))
    }

    fn mismatch(&self, bound: &BoundQueue) -> Fault {
        let prefix =
            (bound.topic_prefix != self.kafka.topic_prefix).then(|| format!(" --topic-prefix {}", bound.topic_prefix));
        let original = format!("--queue {}{}", bound.address, prefix.unwrap_or_default());
        Fault::new(
            FaultCode::QueueMismatch,
            format!(
                "the queue at {} is not the one that holds this store's streams, which was {original}",
                self.address
            ),
            "Start with that queue. If it is gone for good, run `millrace remove SUBSCRIPTION --store URL` and define the subscription again.",
        )
    }
}

/// Splits a list of options wherever a separator is followed by `some.key=`, so that values may contain separators.
fn split_options(text: &str) -> Vec<&str> {
    let is_separator = |c: char| c == ';' || c == ',' || c.is_whitespace();
    let starts_option = |rest: &str| {
        let key = rest.split_once('=').map_or("", |(key, _)| key);
        key.contains('.') && key.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '.')
    };
    let mut options = Vec::new();
    let mut start = 0;
    for (at, separator) in text.match_indices(is_separator) {
        if starts_option(&text[at + separator.len()..]) {
            options.push(text[start..at].trim_end_matches(is_separator));
            start = at + separator.len();
        }
    }
    options.push(text[start..].trim_end_matches(['\r', '\n']));
    options.retain(|option| !option.is_empty());
    options
}

#[cfg(test)]
mod tests {
    use super::split_options;

    #[test]
    fn several_options_in_one_text_keep_their_values_whole() {
        assert_eq!(
            split_options("security.protocol=SASL_SSL; sasl.password=a,b c=;d\r\nclient.rack=r1,linger.ms=1\n"),
            ["security.protocol=SASL_SSL", "sasl.password=a,b c=;d", "client.rack=r1", "linger.ms=1"]
        );
    }
}
