//! What every source and every sink must do, run against each of them.

pub(crate) mod memory_sink;
pub(crate) mod memory_source;
mod sinks;
mod sources;

use std::sync::Arc;

use memory_sink::MemoryDatabase;
use memory_source::{Item, MemorySource, Row};
use millrace_config::{Destination, Source};
use millrace_connector::Connectors;
use millrace_model::{
    Budget, FaultCode, Op, Result, Secrets, Selection, Signal, TableName, TableRef, Url, Value,
    schema::{ColumnDefinition, TableSchema},
};
use millrace_postgres_client::Endpoint;
use millrace_queue::{Address, KafkaSettings};
use millrace_rig::{Database, until};
use millrace_store::{Act, CapturePlan, Node, Scope, Service, Store, StreamPlan};
use millrace_types::ColumnType;

use crate::{TARGETS, deployment};

struct NoSecrets;

impl Secrets for NoSecrets {
    fn get(&self, name: &str) -> Result<String> {
        Err(FaultCode::InvalidUrl.fault(format!("there is no secret {name}")))
    }
}

fn secrets() -> Arc<dyn Secrets> {
    Arc::new(NoSecrets)
}

pub(crate) fn url(text: &str) -> Url {
    text.to_owned().try_into().unwrap()
}

pub(crate) fn row(values: &[&str]) -> Row {
    values.iter().map(|value| Some(value.to_string())).collect()
}

/// It has the columns `id`, which is its key, and `label`.
pub(crate) fn table(id: u32, name: &str) -> TableSchema {
    let column = |number, name, type_name| ColumnDefinition::new(number, name, ColumnType::parse(type_name).unwrap());
    let columns = vec![column(1, "id", "integer"), column(2, "label", "text")];
    TableSchema::new(TableRef::named(id, TableName::new("public", name)), columns, vec!["id".into()])
}

/// The rows that are older than the column have `old` in it.
pub(crate) fn with_column(schema: &TableSchema, name: &str) -> TableSchema {
    let number = schema.columns.iter().map(|column| column.number).max().unwrap() + 1;
    let column = ColumnDefinition {
        fill: Some("old".into()),
        ..ColumnDefinition::new(number, name, ColumnType::parse("text").unwrap())
    };
    TableSchema { columns: [&schema.columns[..], &[column]].concat(), ..schema.clone() }
}

/// Replaces the row that has `key`, if any, with `new`, if any.
pub(crate) fn write(tables: &mut memory_source::Tables, table: u32, key: Option<&str>, new: Option<Row>) -> Item {
    let (schema, rows) = tables.get_mut(&table).unwrap();
    let old = key.map(|key| rows.remove(key).unwrap());
    rows.extend(new.clone().map(|row| (row[0].clone().unwrap(), row)));
    let logged = |row: &Row| {
        row.iter().map(|value| value.as_ref().map_or(Value::Null, |text| Value::Text(text.as_bytes()))).collect()
    };
    let names: Vec<String> = schema.columns.iter().map(|column| column.name.clone()).collect();
    Item::Change(
        schema.row_schema(&names).into(),
        Op::between(&old, &new),
        old.as_ref().map(logged),
        new.as_ref().map(logged),
    )
}

/// Adds a column at a source.
pub(crate) fn add_column(tables: &mut memory_source::Tables, table: u32, name: &str) -> Item {
    let (schema, rows) = tables.get_mut(&table).unwrap();
    let before = std::mem::replace(schema, with_column(schema, name));
    for row in rows.values_mut() {
        row.push(Some("old".into()));
    }
    Item::Signal(Signal::Schema(schema.change_from(&before).into()))
}

/// A process whose plan has one stream to each destination. Definitions take only the schemes that users have.
async fn node_with_streams(store: &Database, files: &std::path::Path, destinations: &[&str]) -> Node {
    let store = Store::open(&Endpoint::new(&url(&store.url()), &secrets()).unwrap()).await.unwrap();
    let mut edit = store.edit(Act::by("test")).await.unwrap();
    let capture = CapturePlan::new("shop", Source::new(url("memory://shop")));
    for (number, destination) in destinations.iter().enumerate() {
        let settings = Destination::new(url(destination));
        edit.plan.streams.push(StreamPlan::new(
            capture.id.clone(),
            "all",
            &format!("copy{number}"),
            Selection::default(),
            settings,
        ));
    }
    edit.plan.captures.push(capture);
    edit.commit().await.unwrap();
    let services = [Service::Capture, Service::Router, Service::Apply];
    Node::join(store, &services, Scope::default(), secrets(), Budget::new(256_000_000), files.into()).await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_services_replicate_from_a_new_source_to_a_new_sink_and_to_postgres() {
    let source = MemorySource::default();
    source.commit(|tables| {
        tables.insert(1, (table(1, "item"), Default::default()));
        ["1", "2", "3"].map(|id| write(tables, 1, None, Some(row(&[id, "loaded"])))).into()
    });
    let memory = MemoryDatabase::default();
    let store = TARGETS.database();
    let postgres = TARGETS.database();
    let millrace = deployment();
    let node = node_with_streams(&store, millrace.folder(), &["memory://copy", &postgres.url()]).await;
    let queues = millrace_queue::open(&Address::Folder(millrace.folder().join("queue")), &KafkaSettings::default())
        .await
        .unwrap();
    let connectors = Connectors::default()
        .with_source(&["memory"], source.clone())
        .with_sink(&["memory"], memory.clone())
        .with_sink(&["postgres"], millrace_postgres_sink::PostgresSinks { secrets: secrets() });
    tokio::spawn(millrace_capture::serve(node.clone(), queues.clone(), connectors.clone()));
    tokio::spawn(millrace_router::serve(node.clone(), queues.clone()));
    tokio::spawn(millrace_apply::serve(node, queues, connectors));

    let is_equal = || {
        let rows = |tables: &memory_source::Tables| tables.get(&1).map(|(_, rows)| rows.clone());
        rows(&memory.contents().tables) == rows(&source.log().tables)
    };
    until("the table is loaded", is_equal);
    postgres.until("SELECT count(*) = 3 FROM item");

    source.commit(|tables| {
        vec![
            write(tables, 1, Some("1"), None),
            add_column(tables, 1, "note"),
            write(tables, 1, Some("2"), Some(row(&["4", "moved", "new"]))),
        ]
    });
    until("the transaction has come", is_equal);
    postgres.until("SELECT string_agg(item::text, ' ' ORDER BY id) = '(3,loaded,old) (4,moved,new)' FROM item");
}
