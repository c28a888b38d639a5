//! The outbox, which is the central end of each mailbox: its state, and what its site has not confirmed.

use std::collections::HashMap;

use millrace_mailbox::Part;
use millrace_model::{
    Id, Result,
    report::LoadOrder,
    site::{MailboxStatus, Rejection, Verdict},
};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{Postgres, Transaction};

use crate::{Act, InTime, Lease, Save, Store, decode, encode};

const WRITING: &str = "write a mailbox's state to the store";

/// Every write fails once a newer epoch has the stream.
#[derive(Clone)]
pub struct Mailbox(pub Lease);

impl Mailbox {
    /// The mailbox's saved state, with its tables.
    pub async fn state<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let Lease { store, work, .. } = &self.0;
        let query = sqlx::query_scalar(
            "SELECT json_build_array(state, coalesce(tables, '[]'))::text FROM mailboxes WHERE stream = $1",
        )
        .bind(work.as_str());
        let json: Option<String> = query.fetch_optional(&store.pool()).in_time(store, "read the store").await?;
        json.map(|json| decode(&json)).transpose()
    }

    async fn begin(&self) -> Result<Transaction<'static, Postgres>> {
        let store = &self.0.store;
        let mut open = store.pool().begin().in_time(store, WRITING).await?;
        self.0.save_in(Save::default(), &mut *open).await.map(|()| open)
    }

    async fn put(&self, open: &mut Transaction<'static, Postgres>, part: &Part) -> Result<()> {
        let query = sqlx::query("INSERT INTO mailbox_parts VALUES ($1, $2, $3, $4, $5, $6)").bind(self.0.work.as_str());
        let query =
            query.bind(part.point.0 as i64).bind(part.point.1 as i64).bind(part.is_last).bind(i64::from(part.follows));
        query.bind(&part.data).execute(&mut **open).in_time(&self.0.store, WRITING).await.map(drop)
    }

    /// Adds a part of a commit that is still to come.
    pub async fn add(&self, part: &Part) -> Result<()> {
        let mut open = self.begin().await?;
        self.put(&mut open, part).await?;
        open.commit().in_time(&self.0.store, WRITING).await
    }

    /// Saves in one transaction. The parts outside of `kept`, if that is given, are deleted.
    pub async fn save(
        &self,
        (state, status): (&(impl Serialize + Sync), &MailboxStatus),
        tables: Option<&(impl Serialize + Sync)>,
        last: Option<&Part>,
        kept: Option<std::ops::Range<u64>>,
    ) -> Result<()> {
        let Lease { store, work, .. } = &self.0;
        let mut open = self.begin().await?;
        if let Some(part) = last {
            self.put(&mut open, part).await?;
        }
        let query = sqlx::query(
            "WITH gone AS (DELETE FROM mailbox_parts WHERE stream = $1 AND $4::bigint IS NOT NULL AND (position < $4 OR position >= $5))
             INSERT INTO mailboxes VALUES ($1, $2::jsonb, $3::jsonb, $6::jsonb)
             ON CONFLICT (stream) DO UPDATE SET state = excluded.state, status = excluded.status,
                 tables = coalesce(excluded.tables, mailboxes.tables)",
        );
        let (from, to) = kept.map(|kept| (kept.start as i64, kept.end.min(i64::MAX as u64) as i64)).unzip();
        let query = query
            .bind(work.as_str())
            .bind(encode(state))
            .bind(encode(status))
            .bind(from)
            .bind(to)
            .bind(tables.map(encode));
        query.execute(&mut *open).in_time(store, WRITING).await?;
        open.commit().in_time(store, WRITING).await
    }

    /// The parts from a point up to a position: at least one, and no more than fit in `bytes`.
    pub async fn parts(&self, from: (u64, u64), before: u64, bytes: usize) -> Result<Vec<Part>> {
        let Lease { store, work, .. } = &self.0;
        let query = sqlx::query_as(
            "SELECT position, part, is_last, follows, data FROM (
                 SELECT *, sum(length(data)) OVER own AS total, row_number() OVER own AS place FROM mailbox_parts
                 WHERE stream = $1 AND (position, part) >= ($2, $3) AND position < $4
                 WINDOW own AS (ORDER BY position, part ROWS UNBOUNDED PRECEDING) ORDER BY position, part LIMIT 2000) AS next
             WHERE place = 1 OR total <= $5 ORDER BY position, part",
        );
        let query =
            query.bind(work.as_str()).bind(from.0 as i64).bind(from.1 as i64).bind(before as i64).bind(bytes as i64);
        let found: Vec<(i64, i64, bool, i64, Vec<u8>)> =
            query.fetch_all(&store.pool()).in_time(store, "read the store").await?;
        let part = |(position, part, is_last, follows, data): (i64, i64, _, i64, _)| Part {
            point: (position as u64, part as u64),
            is_last,
            follows: follows as u32,
            data,
        };
        Ok(found.into_iter().map(part).collect())
    }

    /// The total size of the parts at these positions.
    pub async fn bytes(&self, positions: std::ops::Range<u64>) -> Result<u64> {
        let Lease { store, work, .. } = &self.0;
        let query = sqlx::query_scalar(
            "SELECT coalesce(sum(length(data)), 0) FROM mailbox_parts WHERE stream = $1 AND position >= $2 AND position < $3",
        );
        let query = query.bind(work.as_str()).bind(positions.start as i64).bind(positions.end as i64);
        query.fetch_one(&store.pool()).in_time(store, "read the store").await.map(|bytes: i64| bytes as u64)
    }
}

impl Store {
    pub async fn mailboxes(&self) -> Result<HashMap<Id, MailboxStatus>> {
        let query = sqlx::query_scalar("SELECT coalesce(json_object_agg(stream, status), '{}')::text FROM mailboxes");
        decode(&query.fetch_one(&self.pool()).in_time(self, "read the store").await.map(|json: String| json)?)
    }

    /// The last verdict on a site's database, under whichever subscription.
    pub async fn last_verdict(&self, copy: &Id) -> Result<Verdict> {
        let query = sqlx::query_as("SELECT received, rejections::text FROM site_uploads WHERE copy = $1");
        let found = query.bind(copy.as_str()).fetch_optional(&self.pool()).in_time(self, "read the store").await?;
        let (upto, rejections): (i64, String) = found.unwrap_or((0, "[]".into()));
        Ok(Verdict { copy: copy.clone(), upto: upto as u64, rejections: decode(&rejections)? })
    }

    /// The count never goes back. Without `rejections`, those on record stay.
    pub async fn record_upload(&self, copy: &str, received: u64, rejections: Option<&[Rejection]>) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO site_uploads AS own VALUES ($1, $2, coalesce($3::jsonb, '[]')) ON CONFLICT (copy)
             DO UPDATE SET received = greatest(own.received, $2), rejections = coalesce($3::jsonb, own.rejections)",
        );
        let query = query.bind(copy).bind(received as i64).bind(rejections.map(|rejections| encode(&rejections)));
        query.execute(&self.pool()).in_time(self, WRITING).await.map(drop)
    }

    /// The site's number. Numbers are assigned from 0, without gaps.
    pub async fn site_number(&self, destination: &str) -> Result<i64> {
        loop {
            let query = sqlx::query_scalar(
                "WITH new AS (INSERT INTO site_numbers SELECT $1, coalesce(max(number) + 1, 0) FROM site_numbers
                              ON CONFLICT DO NOTHING RETURNING number)
                 TABLE new UNION SELECT number FROM site_numbers WHERE destination = $1",
            );
            if let Some(number) = query.bind(destination).fetch_optional(&self.pool()).in_time(self, WRITING).await? {
                return Ok(number);
            }
        }
    }

    /// Orders a load that a site has asked for.
    pub async fn order_load(&self, stream: &Id, tables: Vec<u32>, request: (Id, u64)) -> Result<()> {
        let mut edit = self.edit(Act::by("apply")).await?;
        let number = edit.plan.revision;
        if let Some(stream_plan) = edit
            .plan
            .streams
            .iter_mut()
            .find(|stream_plan| stream_plan.id == *stream && stream_plan.orders.wanted.as_ref() != Some(&request))
        {
            stream_plan.orders.loads.push(LoadOrder { number, tables: Some(tables), action: Default::default() });
            stream_plan.revision = number;
            stream_plan.orders.wanted = Some(request);
        }
        edit.commit().await
    }
}
