//! Topics and files as destinations, and topics as sources.

mod debezium;
mod nodes;
mod requests;
mod streams;

use std::{collections::BTreeMap, sync::LazyLock};

use millrace_rig::{Database, Deployment, repository};
use serde_json::{Map, Value, json};

use crate::{KAFKA, Pair};

const STREAM: &str = "sales/events";
const TYPES: &str = include_str!("types.sql");
const CHANGES: &str = include_str!("changes.sql");

/// Its topic is named after its source, whose server may be any.
pub(crate) fn topic(source: &Database) -> String {
    format!("t{}{}", source.server.0.port, source.name)
}

/// `keys` are the destination's, and `more` the subscription's.
fn definitions(source: &Database, keys: &str, more: &str) -> String {
    format!(
        "sources.shop.url = '{}'\n[destinations.events]\nurl = '{}'\ntopic = '{}'\n{keys}\n[subscriptions.sales]\nsource = 'shop'\ndestinations = ['events']\n{more}",
        source.url(),
        KAFKA.url(),
        topic(source)
    )
}

pub(crate) fn publishing(setup: &str, keys: &str, more: &str) -> Pair {
    let mut pair = Pair::new(setup);
    pair.millrace.serve(&pair.target, &definitions(&pair.source, keys, more), &[]);
    pair.millrace.wait();
    pair
}

/// Fails unless it keeps to the published schema.
pub(crate) fn message(bytes: &[u8]) -> Value {
    static SCHEMA: LazyLock<(boon::Schemas, boon::SchemaIndex)> = LazyLock::new(|| {
        let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
        compiler.enable_format_assertions();
        let path = repository().join("docs/transaction.schema.json").canonicalize().unwrap();
        let index = compiler.compile(path.to_str().unwrap(), &mut schemas).unwrap();
        (schemas, index)
    });
    let message = serde_json::from_slice(bytes).unwrap();
    SCHEMA.0.validate(&message, SCHEMA.1).unwrap_or_else(|error| panic!("{error:#}\nin {message}"));
    message
}

fn messages(source: &Database) -> Vec<Value> {
    KAFKA.records(&topic(source)).iter().map(|record| message(record.value.as_ref().unwrap())).collect()
}

/// The files of a destination `file:NAME`, in order.
pub(crate) fn files(millrace: &Deployment, name: &str) -> Vec<String> {
    let entries =
        millrace.folder().join("millrace-files").join(name).read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = entries.filter(|path| path.is_file()).collect();
    paths.sort();
    paths.iter().map(|path| std::fs::read_to_string(path).unwrap()).collect()
}

fn changes<'a>(messages: impl IntoIterator<Item = &'a Value>) -> Vec<&'a Value> {
    messages.into_iter().filter_map(|message| message["changes"].as_array()).flatten().collect()
}

/// Checks that each number and each part comes once and in order. Returns the rows, by table and id.
fn rebuild(messages: &[Value]) -> BTreeMap<(String, i64), Map<String, Value>> {
    let (mut rows, mut next) = (BTreeMap::<(String, i64), Map<String, Value>>::new(), (1, 1));
    for message in messages.iter().filter(|message| message["resend"] != true) {
        if message["type"] == "transaction" {
            assert_eq!((&message["sequence"], &message["part"]), (&json!(next.0), &json!(next.1)));
            next = if message["last"] == true { (next.0 + 1, 1) } else { (next.0, next.1 + 1) };
        }
        for change in changes([message]) {
            let table = change["table"].as_str().unwrap_or_default().to_owned();
            let earlier = change["key"]["id"].as_i64().and_then(|id| rows.remove(&(table.clone(), id)));
            rows.retain(|(name, _), _| change["op"] != "truncate" || *name != table);
            if let Some(after) = change["after"].as_object() {
                let mut row = earlier.unwrap_or_default();
                row.extend(after.clone());
                rows.insert((table, row["id"].as_i64().unwrap()), row);
            }
        }
    }
    rows
}
