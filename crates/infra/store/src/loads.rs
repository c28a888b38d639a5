//! How apply asks capture for rows, and how capture sees them taken.

use std::collections::BTreeMap;

use millrace_model::{Fault, Id, Result, report::TableReport};

use crate::{InTime, Lease, Service, Store, decode, encode};

pub struct LoadState {
    /// Apply's newest request.
    pub request: u64,
    /// The first message of the load queue that apply has not consumed.
    pub offset: u64,
    /// Rises while apply is busy with a large transaction.
    pub parts: u64,
    pub blocks_done: BTreeMap<u32, u32>,
}

impl Store {
    pub async fn set_source_loss(&self, capture: &Id, why: Option<&str>) -> Result<()> {
        let query = sqlx::query("UPDATE captures SET lost = $2::jsonb WHERE id = $1");
        self.change_plan_by(query.bind(capture.as_str()).bind(why.as_ref().map(encode))).await
    }

    /// Has each stream of this capture told its tables again.
    pub async fn ask_for_routes(&self, capture: &Id) -> Result<()> {
        let query = sqlx::query("UPDATE captures SET reroutes = reroutes + 1 WHERE id = $1");
        self.change_plan_by(query.bind(capture.as_str())).await
    }

    /// Has these captures put a new marker in their logs, and returns its number.
    pub async fn ask_for_markers(&self, captures: &[&Id]) -> Result<u64> {
        let mut transaction = self.change_plan().await?;
        let ids: Vec<&str> = captures.iter().map(|id| id.as_str()).collect();
        let query = sqlx::query_scalar(
            "WITH asked AS (UPDATE captures SET marker = (SELECT revision FROM installation) WHERE id = ANY ($1))
             SELECT revision FROM installation",
        );
        let marker: i64 = query.bind(ids).fetch_one(&mut *transaction).in_time(self, "write to the store").await?;
        transaction.commit().in_time(self, "write to the store").await.map(|()| marker as u64)
    }

    /// The stream's tables, as apply last reported them.
    pub async fn stream_tables(&self, stream: &Id) -> Result<Vec<TableReport>> {
        Ok(self.saved(Service::Apply, stream, "tables").await?.unwrap_or_default())
    }

    pub async fn load_state(&self, stream: &Id) -> Result<LoadState> {
        let (request, offset, parts, blocks): (i64, i64, i64, String) = sqlx::query_as(
            "SELECT load_request, coalesce((report -> 'load_offset')::bigint, 0), coalesce((report -> 'parts')::bigint, 0),
                 coalesce(report ->> 'blocks_done', '{}')
             FROM streams LEFT JOIN leases ON service = 'apply' AND work = id WHERE id = $1",
        )
        .bind(stream.as_str())
        .fetch_one(&self.pool())
        .in_time(self, "read the store").await?;
        Ok(LoadState {
            request: request as u64,
            offset: offset as u64,
            parts: parts as u64,
            blocks_done: decode(&blocks)?,
        })
    }

    pub async fn set_load_fault(&self, stream: &Id, fault: Option<&Fault>) -> Result<()> {
        let query = sqlx::query("UPDATE streams SET load_fault = $2::jsonb WHERE id = $1");
        self.change_plan_by(query.bind(stream.as_str()).bind(fault.map(encode))).await
    }
}

/// Only a lease's holder makes requests, and begins and ends attempts. Apply asks once, and drops the entries of an
/// attempt once it has seen a later one, so a superseded worker could leave a request without its rows for ever.
impl Lease {
    /// The tables that await rows must have been reported first.
    pub async fn request_rows(&self, stream: &Id, request: u64) -> Result<()> {
        let query = sqlx::query(
            "UPDATE streams SET load_request = $3, load_served = least(load_served, greatest($3 - 1, 0)), load_fault = NULL
             WHERE id = $1 AND load_request <> $3
                 AND EXISTS (SELECT FROM leases WHERE service = 'apply' AND work = id AND epoch = $2)",
        );
        self.store.change_plan_by(query.bind(stream.as_str()).bind(self.epoch as i64).bind(request as i64)).await
    }

    /// A number above that of every earlier attempt.
    pub async fn begin_load_attempt(&self, stream: &Id) -> Result<u64> {
        let query = sqlx::query_scalar(
            "UPDATE streams SET load_attempt = greatest(load_attempt + 1, extract(epoch FROM clock_timestamp()) * 1000)
             WHERE id = $1 AND EXISTS (SELECT FROM leases WHERE service = 'capture' AND work = capture AND epoch = $2)
             RETURNING load_attempt",
        );
        let query = query.bind(stream.as_str()).bind(self.epoch as i64);
        let attempt: Option<i64> =
            query.fetch_optional(&self.store.pool()).in_time(&self.store, "write to the store").await?;
        attempt.map(|attempt| attempt as u64).ok_or_else(crate::lease::superseded)
    }

    pub async fn mark_load_served(&self, stream: &Id, request: u64) -> Result<()> {
        let query = sqlx::query(
            "UPDATE streams SET load_served = least($3, load_request), load_fault = NULL
             WHERE id = $1 AND EXISTS (SELECT FROM leases WHERE service = 'capture' AND work = capture AND epoch = $2)",
        );
        self.store.change_plan_by(query.bind(stream.as_str()).bind(self.epoch as i64).bind(request as i64)).await
    }
}
