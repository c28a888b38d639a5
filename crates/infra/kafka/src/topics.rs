//! Creating and deleting topics.

use std::time::{Duration, Instant};

use millrace_model::Result;
use rdkafka::{
    Offset, TopicPartitionList,
    admin::{AdminOptions, NewTopic, TopicReplication, TopicResult},
    error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code},
    metadata::Metadata,
};

use crate::{Clients, TIMEOUT};

/// Settings that are not given take the broker's defaults.
#[derive(Clone, Copy, Default)]
pub struct TopicPlan<'a> {
    pub partitions: Option<u16>,
    pub replication_factor: Option<u16>,
    pub config: &'a [(&'a str, &'a str)],
}

/// An offset in a topic's first partition.
pub fn partition(topic: &str, offset: u64) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, 0, Offset::Offset(offset as i64))?;
    Ok(list)
}

pub fn admin_options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT))
}

fn outcome(results: KafkaResult<Vec<TopicResult>>, harmless: Code) -> KafkaResult<()> {
    results?.into_iter().try_for_each(|result| match result {
        Err((_, code)) if code != harmless => Err(KafkaError::Global(code)),
        _ => Ok(()),
    })
}

impl Clients {
    /// Does nothing if the topic exists. `describe` should ask through the producer, which spares its first message a
    /// long wait.
    pub async fn create_topic(
        &self,
        topic: &str,
        plan: TopicPlan<'_>,
        describe: impl Fn(&str) -> KafkaResult<Metadata> + Clone + Send + 'static,
    ) -> Result<()> {
        let doing = format!("create the topic {topic}");
        let has_leaders = || {
            let describe = describe.clone();
            let topic = topic.to_owned();
            self.call(&doing, move || {
                let metadata = describe(&topic)?;
                let leaders =
                    metadata.topics().iter().flat_map(|topic| topic.partitions()).map(|partition| partition.leader());
                Ok(leaders.min().is_some_and(|leader| leader >= 0))
            })
        };
        if has_leaders().await? {
            return Ok(());
        }
        let [partitions, replicas] =
            [plan.partitions, plan.replication_factor].map(|number| number.map_or(-1, i32::from));
        let new = NewTopic {
            config: plan.config.to_vec(),
            ..NewTopic::new(topic, partitions, TopicReplication::Fixed(replicas))
        };
        let created = self.admin()?.create_topics([&new], &admin_options()).await;
        outcome(created, Code::TopicAlreadyExists).map_err(|error| self.fault(&doing, error))?;
        let started = Instant::now();
        while !has_leaders().await? {
            if started.elapsed() > TIMEOUT {
                return Err(self.fault(&doing, KafkaError::Global(Code::LeaderNotAvailable)));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// Does nothing if the topic does not exist.
    pub async fn delete_topic(&self, topic: &str) -> Result<()> {
        outcome(self.admin()?.delete_topics(&[topic], &admin_options()).await, Code::UnknownTopicOrPartition)
            .map_err(|error| self.fault(&format!("delete the topic {topic}"), error))
    }
}
