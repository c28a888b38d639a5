//! Queues in a folder, on fjall: one keyspace each, keyed by offset.

use std::{
    collections::HashMap,
    ops::Range,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use fjall::{CompressionType, Database, Keyspace, KeyspaceCreateOptions, KvSeparationOptions, PersistMode};
use millrace_model::{Fault, Result};
use tokio::sync::watch;

use crate::{Message, Messages, Queues, blocking, time_ago};

/// Holds the identity, and each queue's oldest offset under the queue's name.
const CATALOG: &str = "catalog";
const IDENTITY: &str = "#identity";
const MEMTABLE_BYTES: u64 = 8 << 20;
/// The smallest that fjall takes. A restart reads this much at most.
const JOURNAL_BYTES: u64 = 64 << 20;
/// Deleting only writes tombstones; after this many bytes, a compaction gives the space back.
const COMPACT_AFTER_BYTES: usize = 32 << 20;
/// Each value starts with the time at which it was written.
const TIME_BYTES: usize = 8;

pub(crate) struct Embedded {
    identity: String,
    database: Database,
    catalog: Keyspace,
    queues: Mutex<HashMap<String, Arc<Queue>>>,
}

struct Queue {
    name: String,
    database: Database,
    catalog: Keyspace,
    keyspace: Keyspace,
    /// What is durable, and so may be read.
    offsets: watch::Sender<Range<u64>>,
    appending: Mutex<()>,
    /// Also keeps two trims apart.
    bytes_to_reclaim: Mutex<usize>,
}

fn fault(error: fjall::Error) -> Fault {
    match error {
        fjall::Error::Poisoned => Fault::setup(
            "the embedded queue could not write to its disk",
            "Free some space or mend the disk, then restart Millrace.",
        ),
        fjall::Error::Io(error) => Fault::setup(
            format!("the embedded queue cannot use its folder: {error}"),
            "Check its permissions and free space, or name another folder with --queue.",
        ),
        fjall::Error::Locked => Fault::setup(
            "another process has the embedded queue open, and it serves only one",
            "Stop that process, or give all processes --queue kafka://HOST:PORT.",
        ),
        other => Fault::passing(format!("the embedded queue failed: {other:?}")),
    }
}

fn number(bytes: &[u8]) -> u64 {
    bytes.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes))
}

impl Embedded {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_database(path).map_err(|error| fault(error).context(path.display()))
    }

    fn open_database(path: &Path) -> fjall::Result<Self> {
        let database = Database::builder(path)
            .cache_size(4 << 20)
            .worker_threads(1)
            .max_journaling_size(JOURNAL_BYTES)
            .journal_compression(CompressionType::None)
            .open()?;
        let catalog = database.keyspace(CATALOG, KeyspaceCreateOptions::default)?;
        let identity = match catalog.get(IDENTITY)? {
            Some(stored) => String::from_utf8_lossy(&stored).into_owned(),
            None => {
                let fresh = uuid::Uuid::new_v4().to_string();
                catalog.insert(IDENTITY, fresh.as_str())?;
                database.persist(PersistMode::SyncAll)?;
                fresh
            }
        };
        Ok(Self { identity, database, catalog, queues: Mutex::default() })
    }

    fn queue(&self, name: &str, create: bool) -> Result<Arc<Queue>> {
        let mut queues = self.queues.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(queue) = queues.get(name) {
            return Ok(queue.clone());
        }
        if !create && !self.database.keyspace_exists(name) {
            return Err(Fault::passing(format!("the queue {name} does not exist")));
        }
        let queue = Arc::new(self.open_queue(name).map_err(fault)?);
        queues.insert(name.to_owned(), queue.clone());
        Ok(queue)
    }

    fn open_queue(&self, name: &str) -> fjall::Result<Queue> {
        let keyspace = self.database.keyspace(name, || {
            let blobs = KvSeparationOptions::default().compression(CompressionType::None);
            KeyspaceCreateOptions::default().max_memtable_size(MEMTABLE_BYTES).with_kv_separation(Some(blobs))
        })?;
        let start = self.catalog.get(name)?.map_or(0, |stored| number(&stored));
        let last = keyspace.last_key_value().map(|entry| entry.key()).transpose()?;
        Ok(Queue {
            name: name.to_owned(),
            database: self.database.clone(),
            catalog: self.catalog.clone(),
            keyspace,
            offsets: watch::Sender::new(start..last.map_or(start, |key| number(&key) + 1)),
            appending: Mutex::default(),
            bytes_to_reclaim: Mutex::default(),
        })
    }
}

impl Queue {
    fn append(&self, value: Vec<u8>) -> fjall::Result<u64> {
        let _one_at_a_time = self.appending.lock().unwrap_or_else(PoisonError::into_inner);
        let offset = self.offsets.borrow().end;
        let mut batch = self.database.batch().durability(Some(PersistMode::SyncData));
        batch.insert(&self.keyspace, offset.to_be_bytes(), value);
        batch.commit()?;
        self.offsets.send_modify(|offsets| offsets.end = offset + 1);
        Ok(offset)
    }

    fn trim(&self, before: u64, written_by: u64) -> fjall::Result<u64> {
        const KEYS_PER_BATCH: usize = 10_000;
        let mut to_reclaim = self.bytes_to_reclaim.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            let Range { mut start, end } = self.offsets.borrow().clone();
            let mut batch = self.database.batch();
            while start < before.min(end) && batch.len() < KEYS_PER_BATCH {
                match self.keyspace.get(start.to_be_bytes())? {
                    Some(value) if number(&value) > written_by => break,
                    value => *to_reclaim += value.map_or(0, |value| value.len()),
                }
                batch.remove(&self.keyspace, start.to_be_bytes());
                start += 1;
            }
            if batch.is_empty() {
                if *to_reclaim >= COMPACT_AFTER_BYTES {
                    *to_reclaim = 0;
                    self.keyspace.rotate_memtable_and_wait()?;
                    self.keyspace.major_compact()?;
                }
                return Ok(start);
            }
            batch.insert(&self.catalog, self.name.as_str(), start.to_be_bytes());
            self.offsets.send_modify(|offsets| offsets.start = start);
            batch.commit()?;
        }
    }
}

#[async_trait]
impl Queues for Embedded {
    fn identity(&self) -> &str {
        &self.identity
    }

    fn bytes_per_reader(&self) -> usize {
        MEMTABLE_BYTES as usize
    }

    async fn create(&self, queue: &str) -> Result<()> {
        tokio::task::block_in_place(|| self.queue(queue, true).map(drop))
    }

    async fn append(&self, queue: &str, message: &[u8]) -> Result<u64> {
        let queue = self.queue(queue, false)?;
        let value = [&time_ago(Duration::ZERO).to_be_bytes(), message].concat();
        blocking(move || queue.append(value).map_err(fault)).await
    }

    async fn read(&self, queue: &str, offset: u64) -> Result<Box<dyn Messages>> {
        let queue = self.queue(queue, false)?;
        let offsets = queue.offsets.subscribe();
        let next = if offset > offsets.borrow().end { 0 } else { offset };
        Ok(Box::new(Reading { queue, offsets, next }))
    }

    async fn offsets(&self, queue: &str) -> Result<Range<u64>> {
        Ok(self.queue(queue, false)?.offsets.borrow().clone())
    }

    async fn trim(&self, queue: &str, before: u64, age: Duration) -> Result<u64> {
        let queue = self.queue(queue, false)?;
        let written_by = if age.is_zero() { u64::MAX } else { time_ago(age) };
        blocking(move || queue.trim(before, written_by).map_err(fault)).await
    }

    async fn delete(&self, name: &str) -> Result<()> {
        if !self.database.keyspace_exists(name) {
            return Ok(());
        }
        let queue = self.queue(name, false)?;
        self.queues.lock().unwrap_or_else(PoisonError::into_inner).remove(name);
        blocking(move || {
            queue.database.delete_keyspace(queue.keyspace.clone()).map_err(fault)?;
            queue.catalog.remove(queue.name.as_str()).map_err(fault)
        })
        .await
    }
}

struct Reading {
    queue: Arc<Queue>,
    offsets: watch::Receiver<Range<u64>>,
    next: u64,
}

#[async_trait]
impl Messages for Reading {
    async fn next(&mut self) -> Result<Message> {
        loop {
            let next = self.next;
            let readable = self.offsets.wait_for(|offsets| next.max(offsets.start) < offsets.end).await;
            let offset = next.max(readable.map_err(Fault::passing)?.start);
            // Read in place, so that a caller that will not wait still gets what is there.
            let value = self.queue.keyspace.get(offset.to_be_bytes()).map_err(fault)?;
            self.next = offset + 1;
            if let Some(value) = value.filter(|value| value.len() >= TIME_BYTES) {
                return Ok(Message { offset, payload: Bytes::from_owner(value).slice(TIME_BYTES..) });
            }
        }
    }
}
