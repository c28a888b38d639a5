//! The join state in the store (the rows of joined tables), behind a bounded cache.
//!
//! Routing cannot wait in the middle of a change, so a bucket that was not foreseen blocks its thread. After a fault
//! every bucket seems empty; the worker looks for one before it writes what has been routed.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use millrace_model::{
    Fault, Result,
    slice::{Bucket, Spot},
};
use millrace_rules::slice::{JoinStore, Rows};
use millrace_store::{JoinedRows, Save};

/// The size of each of the cache's two halves.
const HALF_BYTES: usize = 12 << 20;
const UNWRITTEN_BYTES: usize = 4 << 20;
pub(crate) const BYTES: usize = 2 * HALF_BYTES + 3 * UNWRITTEN_BYTES;
/// What the maps take for each row, and for each bucket.
const ROW_BYTES: usize = 96;
const BUCKET_BYTES: usize = 640;

pub(crate) struct StoredJoins {
    store: JoinedRows,
    recent: HashMap<Bucket, Rows>,
    /// What has not been used since `recent` last filled up.
    older: HashMap<Bucket, Rows>,
    recent_bytes: usize,
    /// Each row that is still to be written, with whether its join state is filled.
    unwritten: BTreeMap<Spot, (Option<Bytes>, bool)>,
    unwritten_bytes: usize,
    pub fault: Option<Fault>,
}

/// Notes the buckets that the cache lacks, rather than fetch them.
pub(crate) struct Foresight<'a> {
    joins: &'a mut StoredJoins,
    pub missing: HashSet<Bucket>,
    pub has_missed: bool,
}

impl JoinStore for Foresight<'_> {
    fn rows(&mut self, bucket: Bucket) -> Rows {
        self.joins.cached(bucket).unwrap_or_else(|| {
            self.missing.insert(bucket);
            self.has_missed = true;
            Rows::default()
        })
    }

    fn put(&mut self, _: Spot, _: Option<Bytes>, _: bool) {}
}

fn set(rows: &mut Rows, key: u128, row: Option<Bytes>) {
    match row {
        Some(row) => Arc::make_mut(rows).insert(key, row),
        None => Arc::make_mut(rows).remove(&key),
    };
}

fn blocking<T>(work: impl Future<Output = T>) -> T {
    tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(work))
}

impl StoredJoins {
    pub(crate) fn new(store: JoinedRows) -> Self {
        Self {
            store,
            recent: HashMap::default(),
            older: HashMap::default(),
            recent_bytes: 0,
            unwritten: BTreeMap::new(),
            unwritten_bytes: 0,
            fault: None,
        }
    }

    pub(crate) fn foresight(&mut self) -> Foresight<'_> {
        Foresight { joins: self, missing: HashSet::default(), has_missed: false }
    }

    fn count(&mut self, bytes: usize) {
        self.recent_bytes += bytes;
        if self.recent_bytes > HALF_BYTES {
            self.older = std::mem::take(&mut self.recent);
            self.recent_bytes = 0;
        }
    }

    fn remember(&mut self, bucket: Bucket, rows: Rows) {
        let bytes = BUCKET_BYTES + rows.values().map(|row| ROW_BYTES + row.len()).sum::<usize>();
        self.recent.insert(bucket, rows);
        self.count(bytes);
    }

    fn cached(&mut self, bucket: Bucket) -> Option<Rows> {
        self.recent.get(&bucket).cloned().or_else(|| {
            let rows = self.older.remove(&bucket)?;
            self.remember(bucket, rows.clone());
            Some(rows)
        })
    }

    /// The last of the buckets stays in the cache for sure.
    pub(crate) async fn fetch(&mut self, buckets: &[Bucket]) -> Result<()> {
        for buckets in buckets.chunks(500) {
            let mut found: HashMap<Bucket, Rows> = buckets.iter().map(|bucket| (*bucket, Rows::default())).collect();
            for ((bucket, key), row) in self.store.read(buckets).await? {
                found.entry(bucket).and_modify(|rows| set(rows, key, Some(row)));
            }
            for (bucket, mut rows) in found {
                for ((_, key), (row, _)) in self.unwritten.range((bucket, 0)..=(bucket, u128::MAX)) {
                    set(&mut rows, *key, row.clone());
                }
                self.remember(bucket, rows);
            }
        }
        Ok(())
    }

    async fn write(&mut self) -> Result<()> {
        let mut rows = Vec::new();
        let mut deleted = Vec::new();
        for (spot, (row, is_filled)) in std::mem::take(&mut self.unwritten) {
            if row.is_none() && is_filled { &mut deleted } else { &mut rows }.push((spot, row));
        }
        self.unwritten_bytes = 0;
        self.store.write(&rows, &deleted).await
    }

    /// Whether the checkpoint can only be saved by [`StoredJoins::commit`].
    pub(crate) fn has_changed(&self) -> bool {
        self.store.is_open() || !self.unwritten.is_empty()
    }

    pub(crate) async fn commit(&mut self, save: Save, retired: &[i64]) -> Result<()> {
        self.write().await?;
        self.store.commit(save, retired).await
    }

    /// Goes back to the last commit.
    pub(crate) fn roll_back(&mut self) {
        self.store.roll_back();
        self.recent = HashMap::default();
        self.older = HashMap::default();
        self.recent_bytes = 0;
        self.unwritten = BTreeMap::new();
        self.unwritten_bytes = 0;
    }
}

impl JoinStore for StoredJoins {
    fn rows(&mut self, bucket: Bucket) -> Rows {
        self.cached(bucket).unwrap_or_else(|| {
            self.fault = self.fault.take().or_else(|| blocking(self.fetch(&[bucket])).err());
            self.cached(bucket).unwrap_or_default()
        })
    }

    fn put(&mut self, spot @ (bucket, key): Spot, row: Option<Bytes>, is_filled: bool) {
        let bytes = ROW_BYTES + row.as_ref().map_or(0, Bytes::len);
        if let Some(rows) = self.recent.get_mut(&bucket).or(self.older.get_mut(&bucket)) {
            set(rows, key, row.clone());
            self.count(bytes);
        }
        self.unwritten.insert(spot, (row, is_filled));
        self.unwritten_bytes += bytes;
        if self.unwritten_bytes > UNWRITTEN_BYTES && self.fault.is_none() {
            self.fault = blocking(self.write()).err();
        }
    }
}
