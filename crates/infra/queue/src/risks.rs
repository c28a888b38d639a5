//! The settings of a topic under which a queue could lose messages. No I/O.

use std::collections::BTreeMap;

use millrace_model::{Code, Finding};

pub(crate) fn of_topic(
    topic: &str,
    settings: &BTreeMap<String, String>,
    brokers: usize,
    replicas: usize,
) -> Vec<Finding> {
    let number = |value: &str| value.parse::<i64>().unwrap_or(-1);
    let risk = |(name, value): (&String, &String)| {
        let (wanted, harm) = match name.as_str() {
            "retention.ms" | "retention.bytes" if number(value) >= 0 => {
                ("-1", "it deletes changes that have not been delivered")
            }
            "cleanup.policy" if value != "delete" => ("delete", "it is compacted"),
            "unclean.leader.election.enable" if value == "true" => {
                ("false", "a broker that lacks changes may take it over")
            }
            "min.insync.replicas" if replicas > 2 && number(value) < 2 => ("2", "a change may be on one broker only"),
            _ => return None,
        };
        Some(Code::QueueAtRisk.finding(format!(
            "the topic {topic} has {name}={value}, so {harm}. Set {name}={wanted} on it with kafka-configs."
        )))
    };
    let mut found: Vec<Finding> = settings.iter().filter_map(risk).collect();
    if replicas < brokers.min(3) {
        found.push(Code::QueueAtRisk.finding(format!(
            "the topic {topic} is on only {replicas} of {brokers} brokers. Add replicas with kafka-reassign-partitions, \
             and run Millrace with --replication-factor {}.",
            brokers.min(3) )));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_few_replicas_count_only_where_there_could_be_more() {
        let found = |in_sync: &str, brokers, replicas| {
            of_topic("t", &[("min.insync.replicas".into(), in_sync.into())].into(), brokers, replicas).len()
        };
        assert_eq!([found("1", 1, 1), found("1", 3, 1), found("1", 3, 3), found("2", 5, 3)], [0, 1, 1, 0]);
    }
}
