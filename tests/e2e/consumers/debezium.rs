//! The format `debezium`, beside Debezium itself.

use std::{collections::BTreeSet, sync::LazyLock};

use millrace_rig::{Connector, Process, Record, Server, until};
use serde_json::{Value, json};

use super::*;
use crate::private_server;

static CONNECT: LazyLock<Server> = LazyLock::new(|| Server::start("debezium", &[&KAFKA.0.port.to_string()]));

/// Debezium knows PostGIS's and pgvector's types by their names, so types that keep the same text stand in for them.
const EXTENSIONS: &str = r"
    SELECT format('CREATE TYPE %1$s;
        CREATE FUNCTION %1$s_in(cstring) RETURNS %1$s LANGUAGE internal IMMUTABLE STRICT AS ''textin'';
        CREATE FUNCTION %1$s_out(%1$s) RETURNS cstring LANGUAGE internal IMMUTABLE STRICT AS ''textout'';
        CREATE TYPE %1$s (INPUT = %1$s_in, OUTPUT = %1$s_out, LIKE = text)', name)
    FROM unnest('{geometry,geography,vector,halfvec,sparsevec}'::text[]) name \gexec
    CREATE TABLE m_extensions (id int PRIMARY KEY, g geometry, gy geography, v vector, h halfvec, s sparsevec);
    ALTER TABLE m_extensions ALTER v SET STORAGE EXTERNAL;
    INSERT INTO m_extensions VALUES (1, '0101000000000000000000F03F0000000000000040',
        '0101000020E6100000000000000000F03F0000000000000040', '[1,2.5,1e-05]', '[0.1,2]', '{1:1.5,3:2}/5');";

fn publish(source: &Database, name: &str) {
    source.sql(&format!("SELECT 'CREATE PUBLICATION {name} FOR TABLE ' || string_agg(quote_ident(tablename), ', ') FROM pg_tables WHERE schemaname = 'public' \\gexec"));
}

/// Without times, positions and the version, and with the order of a Java map undone.
fn level(value: &mut Value) {
    let is_snapshot = value["snapshot"].as_str().is_some_and(|mark| mark != "false");
    match value {
        Value::Array(items) => items.iter_mut().for_each(level),
        Value::Object(members) => members.iter_mut().for_each(|(name, value)| match (name.as_str(), &mut *value) {
            ("ts_ms" | "ts_us" | "ts_ns", Value::Number(_)) | ("sequence" | "version", Value::String(_)) => {
                *value = json!("some")
            }
            ("txId" | "lsn", _) if is_snapshot => *value = json!("some"),
            ("id", Value::String(id)) => id.truncate(id.find(':').unwrap_or(id.len())),
            ("data_collections", Value::Array(items)) => {
                items.retain(|item| item["data_collection"].as_str().unwrap().starts_with("public."));
                items.sort_by_key(Value::to_string);
            }
            _ => level(value),
        }),
        _ => {}
    }
}

fn levelled(record: &Record, prefix: &str) -> Value {
    let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).replace(prefix, "PREFIX");
    let parsed = |bytes: &Vec<u8>| serde_json::from_str::<Value>(&text(bytes)).unwrap();
    let headers: BTreeSet<_> = record
        .headers
        .iter()
        .map(|(name, value)| (name, if name.ends_with("runId") { String::new() } else { text(value) }))
        .collect();
    // The bytes of a row's key decide its partition.
    let key = record.key.as_ref().map(|key| if headers.is_empty() { parsed(key) } else { json!(text(key)) });
    let mut all = json!({ "partition": key.as_ref().map(|_| record.partition), "key": key, "value": record.value.as_ref().map(|value| [parsed(value)]), "headers": headers });
    level(&mut all);
    all
}

fn differences(path: String, theirs: &Value, ours: &Value, found: &mut BTreeSet<String>) {
    match (theirs, ours) {
        (Value::Object(a), Value::Object(b)) if a.keys().eq(b.keys()) => {
            a.iter().for_each(|(name, value)| differences(format!("{path}.{name}"), value, &b[name], found))
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            a.iter().zip(b).for_each(|(a, b)| differences(path.clone(), a, b, found))
        }
        _ => found.extend(
            (theirs != ours).then(|| format!("{path}: {:.300} and not {:.300}", theirs.to_string(), ours.to_string())),
        ),
    }
}

#[test]
fn the_output_equals_debeziums_field_by_field() {
    let plain = json!({ "key.converter.schemas.enable": "false", "value.converter.schemas.enable": "false" });
    let with = |more: Value| {
        Value::Object(plain.as_object().unwrap().clone().into_iter().chain(more.as_object().unwrap().clone()).collect())
    };
    let flat = json!({ "transforms": "flat", "transforms.flat.type": "io.debezium.transforms.ExtractNewRecordState", "decimal.handling.mode": "double" });
    let variants = [
        (
            json!({ "provide.transaction.metadata": "true", "heartbeat.interval.ms": "3600000" }),
            "transaction_metadata = true, heartbeat = '1h', partitions = 1",
        ),
        (
            with(json!({ "topic.creation.default.partitions": "3", "topic.creation.default.replication.factor": "1" })),
            "schemas = false, partitions = 3",
        ),
        (
            with(
                json!({ "decimal.handling.mode": "string", "tombstones.on.delete": "false", "skipped.operations": "none", "value.converter.replace.null.with.default": "false" }),
            ),
            "schemas = false, decimals = 'string', tombstones = false, defaults_for_nulls = false",
        ),
        (flat.clone(), "flatten = true, decimals = 'double'"),
        (with(flat), "flatten = true, decimals = 'double', schemas = false"),
    ];
    let mut pair =
        Pair::on(&private_server(), &format!("{TYPES} {EXTENSIONS} ALTER TABLE h_keyless REPLICA IDENTITY FULL"));
    let (mut text, mut connectors) = (format!("sources.shop.url = '{}'\n", pair.source.url()), Vec::new());
    for (n, (config, keys)) in variants.iter().enumerate() {
        publish(&pair.source, &format!("theirs{n}"));
        connectors.push(Connector::start(&CONNECT, &pair.source, &format!("theirs{n}"), config.clone()));
        let rules = if n == 2 { ", rules.'*'.truncates = true" } else { "" };
        text += &format!(
            "destinations.d{n} = {{ url = '{}', topic = 'ourown{n}', format = 'debezium', {keys} }}\n",
            KAFKA.url()
        );
        text += &format!("subscriptions.s{n} = {{ source = 'shop', destinations = ['d{n}']{rules} }}\n");
    }
    pair.millrace.serve(&pair.target, &text, &[]);
    pair.millrace.wait();
    pair.source.sql(
        "INSERT INTO m_extensions SELECT 2, g, gy, ('[' || repeat('1,', 2000) || '1]')::vector, h, s FROM m_extensions;
         UPDATE m_extensions SET h = '[3]' WHERE id = 2",
    );
    pair.source.sql(CHANGES);
    pair.millrace.wait();

    let mut found = BTreeSet::new();
    for (n, connector) in connectors.iter().enumerate() {
        let prefixes = [format!("theirs{n}"), format!("ourown{n}")];
        let has_last = |record: &Record| {
            record.value.as_ref().is_some_and(|value| String::from_utf8_lossy(value).contains("\"later\""))
        };
        until("Debezium has sent the last change", || {
            KAFKA.records(&format!("theirs{n}.public.g_keys")).iter().any(has_last)
        });
        connector.stop();
        let [theirs, ours] = prefixes.each_ref().map(|prefix| {
            let topics = KAFKA.topics("").into_iter().filter(|topic| topic.contains(prefix));
            let of = |topic: String| {
                let mut records: Vec<Value> =
                    KAFKA.records(&topic).iter().map(|record| levelled(record, prefix)).collect();
                records.truncate(if topic.contains("heartbeat") { 1 } else { usize::MAX });
                // Before version 15, Debezium also announces transactions that change no published table.
                if pair.source.server.major_version() < 15 && topic.ends_with(".transaction") {
                    let is_empty = |pair: &&[Value]| pair[1]["value"][0]["payload"]["event_count"] == 0;
                    records = records.chunks(2).filter(|pair| !is_empty(pair)).collect::<Vec<_>>().concat();
                }
                // Records without a key go to any partition.
                if n == 1 && topic.ends_with("keyless") {
                    records.sort_by_key(Value::to_string);
                }
                (topic.replace(prefix, ""), json!(records))
            };
            Value::Object(topics.map(of).collect())
        });
        assert!(theirs.as_object().unwrap().len() > 12);
        differences(n.to_string(), &theirs, &ours, &mut found);
    }
    assert!(found.is_empty(), "{}", found.into_iter().take(40).collect::<Vec<_>>().join("\n"));
}

#[test]
fn it_takes_over_a_running_debeziums_topics_under_writes() {
    let mut pair = Pair::on(
        &private_server(),
        "CREATE TABLE a (id bigserial PRIMARY KEY); CREATE TABLE b (LIKE a INCLUDING ALL); INSERT INTO a DEFAULT VALUES",
    );
    let name = topic(&pair.source);
    publish(&pair.source, &name);
    // Small batches make it stop in the middle of a transaction.
    let config = json!({ "key.converter.schemas.enable": "false", "value.converter.schemas.enable": "false", "max.batch.size": "7", "max.queue.size": "8" });
    let connector = Connector::start(&CONNECT, &pair.source, &name, config);
    pair.millrace.write("writes.sql", "BEGIN; INSERT INTO a SELECT FROM generate_series(1, 5);\nSELECT pg_sleep(0.002);\nINSERT INTO b SELECT FROM generate_series(1, 5); COMMIT;");
    let mut pgbench = pair.source.program("pgbench");
    pgbench.args(["-n", "-c3", "-R50", "-T600", "-f"]).arg(pair.millrace.folder().join("writes.sql"));
    let writes = Process(pgbench.stdout(std::process::Stdio::null()).spawn().unwrap());
    pair.millrace.serve(
        &pair.target,
        &definitions(&pair.source, "format = 'debezium'\nschemas = false\npaused = true", ""),
        &[],
    );
    pair.source.until(
        "SELECT count(*) = 2 FROM pg_publication_tables WHERE pubname LIKE 'millrace%' AND schemaname = 'public'",
    );
    let events = || {
        let records = ["a", "b"].map(|table| KAFKA.records(&format!("{name}.public.{table}"))).concat();
        records
            .iter()
            .map(|record| serde_json::from_slice(record.value.as_ref().unwrap()).unwrap())
            .collect::<Vec<Value>>()
    };
    let ids = || events().iter().map(|event| event["after"]["id"].as_i64().unwrap()).collect::<Vec<_>>();
    pair.millrace.until_state(STREAM, "paused");
    let tracked_from = pair.source.sql("SELECT last_value + 1000 FROM a_id_seq").parse().unwrap();
    until("Debezium has passed the stream's start", || ids().into_iter().max() > Some(tracked_from));
    connector.stop();

    let position = |event: &Value| {
        serde_json::from_str::<[Option<String>; 2]>(event["source"]["sequence"].as_str().unwrap())
            .unwrap()
            .map(|lsn| lsn.map(|lsn| lsn.parse::<u64>().unwrap()))
    };
    let last = events().into_iter().max_by_key(position).unwrap();
    pair.millrace.ok(&["resume", STREAM, "--after", last["source"]["sequence"].as_str().unwrap()]);
    pair.millrace.wait();
    drop(writes);
    pair.source.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbench'");
    pair.millrace.wait();
    let mut published = ids();
    published.sort();
    let written = pair.source.sql("TABLE a UNION ALL TABLE b ORDER BY 1");
    assert!(published.into_iter().eq(written.lines().map(|id| id.parse::<i64>().unwrap())));
    assert!(events().iter().any(|event| event["source"]["version"].as_str().unwrap().starts_with("millrace")));
}
