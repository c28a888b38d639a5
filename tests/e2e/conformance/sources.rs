//! The contract of [`Source`], as the real pump sees it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use millrace_capture::{CheckpointStore, Pump};
use millrace_connector::*;
use millrace_model::{
    Cursor, Id, Lsn, Pattern, Position, Result, Selection, Signal, report::SourceReport, schema::TableSchema,
    settings::Size,
};
use millrace_queue::{Address, KafkaSettings, Queues, TransactionReader};
use millrace_wire::{Event, Item};
use serde_json::{Value as Json, json};
use tokio::sync::watch;

use super::{memory_source::MemorySource, row, secrets, table, url};
use crate::{KAFKA, SOURCES, conformance::write, deployment};

const QUEUE: &str = "log";

/// What the store would keep for a capture.
struct Host {
    queues: Arc<dyn Queues>,
    saved: watch::Sender<Option<LogCheckpoint>>,
    catalog: Mutex<Option<Json>>,
    report: Mutex<SourceReport>,
    queued: watch::Sender<Position>,
}

#[async_trait]
impl CaptureHost for Host {
    fn report(&self) -> SourceReport {
        self.report.lock().unwrap().clone()
    }

    async fn change_report<'c>(&self, change: ReportChange<'c>) -> Result<()> {
        change(&mut self.report.lock().unwrap());
        Ok(())
    }

    async fn catalog(&self) -> Result<Option<Json>> {
        Ok(self.catalog.lock().unwrap().clone())
    }

    /// A checkpoint goes through JSON, as it does in the store.
    async fn save(&self, checkpoint: Option<&LogCheckpoint>, catalog: Option<&Json>) -> Result<()> {
        if let Some(catalog) = catalog {
            *self.catalog.lock().unwrap() = Some(catalog.clone());
        }
        if let Some(checkpoint) = checkpoint {
            self.saved.send_replace(Some(read_stored(json!(checkpoint))?));
        }
        Ok(())
    }

    async fn save_matched_rules(&self, _: BTreeMap<String, BTreeSet<Pattern>>) -> Result<()> {
        Ok(())
    }

    async fn queue_end(&self) -> Result<u64> {
        Ok(self.queues.offsets(QUEUE).await?.end)
    }

    /// No source is ever ahead of its checkpoint here.
    async fn read_queue_to_end(&self, _: &mut LogCheckpoint) -> Result<bool> {
        Ok(true)
    }

    async fn until_queued(&self, lsn: Lsn) {
        self.queued.subscribe().wait_for(|queued| queued.lsn >= lsn).await.unwrap();
    }
}

#[async_trait]
impl CheckpointStore for Host {
    async fn save_checkpoint(&self, checkpoint: &LogCheckpoint, catalog: Option<&Json>, _: Duration) -> Result<()> {
        self.save(Some(checkpoint), catalog).await
    }

    fn outage_allowance(&self) -> Size {
        Size(0)
    }
}

/// Reads the log queue up to a marker. Returns the labels that each transaction with changes has written, and the
/// marker's position.
async fn read_to_marker(reader: &mut TransactionReader, marker: u64) -> (Vec<Vec<String>>, Position) {
    let mut transactions = Vec::new();
    let mut open = Vec::new();
    loop {
        let piece = match reader.next().await.unwrap() {
            Event::Piece(piece) => piece,
            Event::Progress(_) => continue,
            event => panic!("{event:?}"),
        };
        for item in piece.items() {
            match item {
                Item::Change(change) => {
                    open.push(String::from_utf8_lossy(change.new_values().nth(1).unwrap().text().unwrap()).into_owned())
                }
                Item::Signal(Signal::Marker(number)) if number == marker => {
                    return (transactions, piece.header.position);
                }
                Item::Signal(_) => {}
            }
        }
        if piece.last && !open.is_empty() {
            transactions.push(std::mem::take(&mut open));
        }
    }
}

/// The snapshot has these rows, and none that is committed after it.
async fn check_snapshot(
    source: &dyn SnapshotSource,
    after: Position,
    labels: &[&str],
    commit_later: impl FnOnce(),
) -> Position {
    let request = SnapshotRequest { stream: &Id::random(), purpose: Purpose::Load(&[]) };
    source.until_ready(request).await.unwrap();
    let mut snapshot = source.snapshot(request, 1).await.unwrap();
    assert!(snapshot.position() >= after);
    commit_later();

    let [schema] = &TableSchema::all_in(&snapshot.describe(&Selection::default(), &[]).await.unwrap().objects)[..]
    else {
        panic!("there is one table");
    };
    let columns: Vec<_> =
        schema.columns.iter().map(|column| format!("{} {}", column.name, column.kind.sql())).collect();
    assert_eq!(columns, ["id integer", "label text"]);
    assert_eq!(schema.key, ["id"]);

    let table = snapshot.tables(&[schema.table.id]).await.unwrap().remove(0);
    let mut scanner = snapshot.scanners(1).await.unwrap().remove(0);
    let mut lines = Lines::default();
    for blocks in table.ranges(1) {
        scanner.start(&Scan::all(table.clone()), &blocks).await.unwrap();
        while scanner.read(&mut lines).await.unwrap() {}
    }
    let mut found: Vec<&str> =
        str::from_utf8(&lines.data).unwrap().lines().map(|line| line.split_once('\t').unwrap().1).collect();
    found.sort_unstable();
    assert_eq!((&found[..], lines.count), (labels, labels.len() as u64));
    snapshot.position()
}

/// The source has an empty table `item (id integer PRIMARY KEY, label text)`. `commit` inserts rows in one transaction.
async fn conforms(connector: impl SourceConnector, settings: millrace_config::Source, commit: impl Fn(&[(u32, &str)])) {
    let millrace = deployment();
    let queues = millrace_queue::open(&Address::Folder(millrace.folder().join("queue")), &KafkaSettings::default())
        .await
        .unwrap();
    queues.create(QUEUE).await.unwrap();
    let host = Arc::new(Host {
        queues: queues.clone(),
        saved: Default::default(),
        catalog: Default::default(),
        report: Default::default(),
        queued: Default::default(),
    });
    let capture = Id::random();
    let objects = format!("millrace_{}_{capture}", Id::random());
    let stream = RoutedStream {
        id: Id::random(),
        has_consumers: false,
        is_dormant: false,
        subscribers: Vec::new(),
        accepted: BTreeSet::new(),
    };
    let request = TableRequest { subscription: "all".into(), ..TableRequest::default() };
    let subscriptions =
        Subscriptions { requests: vec![request], streams: vec![vec![stream]], ..Subscriptions::default() };
    let open = async |epoch| {
        let context = SourceContext {
            capture: capture.clone(),
            name: "shop".into(),
            objects: objects.clone(),
            settings: settings.clone(),
            epoch,
            renewals: 0,
            host: host.clone(),
        };
        connector.open(context).await.unwrap()
    };
    let mut log = TransactionReader::open(&*queues, QUEUE, Cursor::default()).await.unwrap();
    let mut last = Position::default();

    for epoch in 1..=3 {
        let source = open(epoch).await;
        assert_eq!(matches!(source.loads(), Loads::Snapshots(_)), connector.capabilities().snapshots);
        let saved = host.saved.borrow().clone();
        let (reader, checkpoint) = source.open_log(saved, &subscriptions).await.unwrap();
        let pump = Pump { source: "shop", epoch, queues: &*queues, queue: QUEUE, store: &*host, queued: &host.queued };
        let work = async {
            while matches!(source.sync_tables(&subscriptions).await.unwrap().routes, Routes::Waiting(_)) {}
            if epoch == 1 {
                commit(&[(1, "a"), (2, "b")]);
                commit(&[(3, "c")]);
            }
            // A signal comes behind all that has been committed.
            source.emit(&Signal::Marker(epoch)).await.unwrap();
            let (transactions, position) = read_to_marker(&mut log, epoch).await;
            assert!(std::mem::replace(&mut last, position) < position);
            match (epoch, source.loads()) {
                (1, _) => assert_eq!(transactions, [&["a", "b"][..], &["c"]]),
                (2, loads) => {
                    assert_eq!(transactions, [["d"]], "it goes on without a gap or a repeat");
                    let Loads::Snapshots(snapshots) = loads else { return commit(&[(5, "e")]) };
                    let snapshot =
                        check_snapshot(snapshots, position, &["a", "b", "c", "d"], || commit(&[(5, "e")])).await;
                    host.until_queued(snapshot.lsn).await;
                }
                _ => assert_eq!(transactions, [["e"]]),
            }
        };
        // The worker ends as in a crash, with whatever checkpoint it has saved by then.
        tokio::select! {
            Err(fault) = pump.run(reader, checkpoint) => panic!("{fault}"),
            done = tokio::time::timeout(millrace_rig::PATIENCE, work) => done.unwrap(),
        }
        if epoch == 1 {
            commit(&[(4, "d")]);
        }
    }

    // A teardown is safe to repeat.
    for epoch in 4..=5 {
        let source = open(epoch).await;
        while let Teardown::Waiting(_) = source.teardown(Removal::All { may_return: false }).await.unwrap() {}
    }
    assert_eq!(connector.retained_log(&settings, &objects).await.unwrap(), None);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn memory() {
    let source = MemorySource::default();
    source.log().tables.insert(1, (table(1, "item"), BTreeMap::new()));
    let commit = |rows: &[(u32, &str)]| {
        source.commit(|tables| {
            rows.iter().map(|(id, label)| write(tables, 1, None, Some(row(&[&id.to_string(), label])))).collect()
        });
    };
    conforms(source.clone(), millrace_config::Source::new(url("memory://shop")), commit).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn postgres() {
    let database = SOURCES.database();
    database.sql("CREATE TABLE item (id integer PRIMARY KEY, label text)");
    let commit = |rows: &[(u32, &str)]| {
        let values: Vec<_> = rows.iter().map(|(id, label)| format!("({id}, '{label}')")).collect();
        database.sql(&format!("INSERT INTO item VALUES {}", values.join(", ")));
    };
    let connector = millrace_postgres_source::PostgresSources { secrets: secrets(), extensions: Vec::new() };
    conforms(connector, millrace_config::Source::new(url(&database.url())), commit).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn topic() {
    let topic = format!("conformance-{}", Id::random());
    KAFKA.create(&topic);
    let commit = |rows: &[(u32, &str)]| {
        let changes: Vec<_> = rows.iter().map(|(id, label)| json!({ "op": "insert", "table": "public.item", "key": { "id": id }, "after": { "id": id, "label": label } })).collect();
        KAFKA.send(
            &topic,
            &[json!({ "type": "transaction", "sequence": KAFKA.end(&topic) + 1, "changes": changes }).to_string()],
        );
    };
    let settings = millrace_config::Source {
        topic: Some(topic.clone().try_into().unwrap()),
        ..millrace_config::Source::new(url(&KAFKA.url()))
    };
    conforms(millrace_kafka_source::TopicSources { secrets: secrets() }, settings, commit).await;
}
