//! Commands that take time. A job is only a goal, so it outlives the control that accepted it.

use millrace_api::Job;
use millrace_model::{Id, Result};
use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use crate::{Edit, InTime, Store, decode, encode};

pub struct StoredJob<G> {
    pub goal: G,
    pub notes: Vec<String>,
    /// Set once the job has ended.
    pub outcome: Option<Job>,
}

impl Edit {
    /// Also forgets jobs that are a week old.
    pub async fn add_job(&mut self, goal: &impl Serialize, streams: &[Id]) -> Result<Uuid> {
        let id = Uuid::new_v4();
        sqlx::query(
            "WITH old AS (DELETE FROM jobs WHERE created_at < now() - interval '7 days')
             INSERT INTO jobs (id, goal, streams) VALUES ($1, $2::jsonb, $3)",
        )
        .bind(id)
        .bind(encode(goal))
        .bind(streams.iter().map(Id::as_str).collect::<Vec<_>>())
        .execute(&mut *self.transaction)
        .in_time(&self.store, "write to the store")
        .await?;
        Ok(id)
    }

    pub async fn set_goal(&mut self, job: Uuid, goal: &impl Serialize) -> Result<()> {
        let query = sqlx::query("UPDATE jobs SET goal = $2::jsonb WHERE id = $1").bind(job).bind(encode(goal));
        query.execute(&mut *self.transaction).in_time(&self.store, "write to the store").await.map(drop)
    }
}

impl Store {
    pub async fn job<G: DeserializeOwned>(&self, id: Uuid) -> Result<Option<StoredJob<G>>> {
        let query = sqlx::query_as("SELECT goal::text, notes, outcome::text FROM jobs WHERE id = $1").bind(id);
        let found: Option<(String, Vec<String>, Option<String>)> =
            query.fetch_optional(&self.pool()).in_time(self, "read the store").await?;
        let Some((goal, notes, outcome)) = found else { return Ok(None) };
        let notes = notes.iter().map(|note| decode(note)).collect::<Result<_>>()?;
        Ok(Some(StoredJob { goal: decode(&goal)?, notes, outcome: outcome.as_deref().map(decode).transpose()? }))
    }

    pub async fn end_job(&self, outcome: &Job) -> Result<()> {
        let query = sqlx::query("UPDATE jobs SET outcome = $2::jsonb WHERE id = $1 AND outcome IS NULL");
        query
            .bind(outcome.id)
            .bind(encode(outcome))
            .execute(&self.pool())
            .in_time(self, "write to the store")
            .await
            .map(drop)
    }
}
