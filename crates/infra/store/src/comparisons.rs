//! Comparisons: operators' orders, their outcomes, and what apply tells capture meanwhile.

use std::{collections::BTreeMap, time::Duration};

use millrace_model::{
    FaultCode, Id, Result,
    compare::{Answer, Ask, Compared, Comparison, Ranges},
};

use crate::{Edit, InTime, Store, decode, encode};

/// How many outcomes are kept for each stream. Jobs keep their own copies.
const OUTCOMES_KEPT: i64 = 10;
const ADD: &str = "INSERT INTO comparisons (stream, asked) VALUES ($1, $2::jsonb) RETURNING number";

/// The last comparison of all of a stream's rows.
pub struct LastDiff {
    pub age: Duration,
}

impl Edit {
    /// Cancels the comparison, unless it has ended.
    pub async fn give_up_comparison(&mut self, number: u64) -> Result<()> {
        let query =
            sqlx::query("UPDATE comparisons SET outcome = $2, ended_at = now() WHERE number = $1 AND outcome IS NULL");
        let query =
            query.bind(number as i64).bind(encode(&Err::<(), _>(FaultCode::Cancelled.fault("it was given up"))));
        query.execute(&mut *self.transaction).in_time(&self.store, "write to the store").await.map(drop)
    }

    /// Returns the comparison's number.
    pub async fn add_comparison(&mut self, stream: &Id, asked: &Comparison) -> Result<u64> {
        let query = sqlx::query_scalar(ADD).bind(stream.as_str()).bind(encode(asked));
        query
            .fetch_one(&mut *self.transaction)
            .in_time(&self.store, "write to the store")
            .await
            .map(|number: i64| number as u64)
    }
}

impl Store {
    pub async fn add_comparison(&self, stream: &Id, asked: &Comparison) -> Result<()> {
        self.change_plan_by(sqlx::query(ADD).bind(stream.as_str()).bind(encode(asked))).await
    }

    /// The comparisons that have not ended, oldest first.
    pub async fn pending_comparisons(&self, stream: &Id) -> Result<Vec<(u64, Comparison)>> {
        let query = sqlx::query_scalar(
            "SELECT to_json(ARRAY(SELECT json_build_array(number, asked) FROM comparisons
                                  WHERE stream = $1 AND outcome IS NULL ORDER BY number))::text",
        );
        let json: String = query.bind(stream.as_str()).fetch_one(&self.pool()).in_time(self, "read the store").await?;
        decode(&json)
    }

    /// `remaining` is given if the comparison covered all rows.
    pub async fn end_comparison(&self, number: u64, outcome: &Result<Compared>, remaining: Option<u64>) -> Result<()> {
        let query = sqlx::query(
            "WITH ended AS (UPDATE comparisons SET outcome = $2, remaining = $3, ended_at = now()
                            WHERE number = $1 AND outcome IS NULL RETURNING stream)
             DELETE FROM comparisons WHERE number IN (
                 SELECT number FROM comparisons JOIN ended USING (stream) WHERE outcome IS NOT NULL
                 ORDER BY number IS NOT DISTINCT FROM (SELECT max(number) FROM comparisons WHERE stream = ended.stream AND remaining IS NOT NULL) DESC,
                     number DESC OFFSET $4)",
        );
        let query = query.bind(number as i64).bind(encode(outcome)).bind(remaining.map(|rows| rows as i64));
        self.change_plan_by(query.bind(OUTCOMES_KEPT)).await
    }

    pub async fn comparison_outcome(&self, number: u64) -> Result<Result<Compared>> {
        let query = sqlx::query_scalar("SELECT outcome FROM comparisons WHERE number = $1").bind(number as i64);
        let json: Option<Option<String>> = query.fetch_optional(&self.pool()).in_time(self, "read the store").await?;
        json.flatten()
            .map_or(Ok(Err(FaultCode::Cancelled.fault("its outcome is no longer kept"))), |json| decode(&json))
    }

    pub async fn last_diff(&self, stream: &Id) -> Result<Option<LastDiff>> {
        let query = sqlx::query_scalar(
            "SELECT extract(epoch FROM now() - ended_at)::float8 FROM comparisons
             WHERE stream = $1 AND remaining IS NOT NULL ORDER BY number DESC LIMIT 1",
        );
        let age: Option<f64> =
            query.bind(stream.as_str()).fetch_optional(&self.pool()).in_time(self, "read the store").await?;
        Ok(age.map(|age| LastDiff { age: Duration::from_secs_f64(age.max(0.0)) }))
    }

    /// Replaces any earlier exchange of the stream. Returns its round.
    pub async fn open_exchange(&self, stream: &Id, ask: &Ask) -> Result<u64> {
        let mut transaction = self.change_plan().await?;
        let query = sqlx::query_scalar(
            "INSERT INTO exchanges (stream, ask) VALUES ($1, $2::jsonb) ON CONFLICT (stream) DO UPDATE
             SET round = DEFAULT, ask = excluded.ask, differing = NULL, taken = 0, seen_at = DEFAULT RETURNING round",
        );
        let round: i64 = query
            .bind(stream.as_str())
            .bind(encode(ask))
            .fetch_one(&mut *transaction)
            .in_time(self, "write to the store")
            .await?;
        transaction.commit().in_time(self, "write to the store").await.map(|()| round as u64)
    }

    pub async fn close_exchange(&self, stream: &Id) -> Result<()> {
        self.change_plan_by(sqlx::query("DELETE FROM exchanges WHERE stream = $1").bind(stream.as_str())).await
    }

    /// Also shows that apply is still working on the comparison. It fails if the round is over, as when a superseded
    /// worker has closed or replaced it.
    pub async fn answer(&self, round: u64, offset: u64, differing: Option<&BTreeMap<u32, Ranges>>) -> Result<()> {
        let query = sqlx::query(
            "UPDATE exchanges SET taken = greatest(taken, $2), differing = coalesce($3::jsonb, differing), seen_at = DEFAULT WHERE round = $1",
        );
        let query = query.bind(round as i64).bind(offset as i64).bind(differing.map(encode));
        match query.execute(&self.pool()).in_time(self, "write to the store").await?.rows_affected() {
            0 => Err(FaultCode::ComparisonInterrupted.fault("another worker has ended the comparison's round")),
            _ => Ok(()),
        }
    }

    pub async fn asked(&self, round: u64) -> Result<Option<Ask>> {
        let query = sqlx::query_scalar("SELECT ask::text FROM exchanges WHERE round = $1").bind(round as i64);
        let json: Option<String> = query.fetch_optional(&self.pool()).in_time(self, "read the store").await?;
        json.as_deref().map(decode).transpose()
    }

    /// `None` if the round is over, or apply has not reported for 30 seconds.
    pub async fn answered(&self, round: u64, with_ranges: bool) -> Result<Option<Answer>> {
        let query = sqlx::query_scalar(
            "SELECT json_build_object('offset', taken, 'differing', CASE WHEN $2 THEN differing END)::text
             FROM exchanges WHERE round = $1 AND seen_at > clock_timestamp() - interval '30 seconds'",
        );
        let json: Option<String> = query
            .bind(round as i64)
            .bind(with_ranges)
            .fetch_optional(&self.pool())
            .in_time(self, "read the store")
            .await?;
        json.as_deref().map(decode).transpose()
    }
}
