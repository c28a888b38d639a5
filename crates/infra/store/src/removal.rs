//! The steps of a removal: capture clears the source, apply the destination, the router the rest.

use millrace_model::{Id, Result};

use crate::{Store, encode};

fn texts(ids: &[Id]) -> Vec<&str> {
    ids.iter().map(Id::as_str).collect()
}

impl Store {
    pub async fn mark_source_cleared(&self, streams: &[Id]) -> Result<()> {
        self.change_plan_by(
            sqlx::query("UPDATE streams SET source_cleared = true WHERE id = ANY ($1)").bind(texts(streams)),
        )
        .await
    }

    pub async fn mark_target_cleared(&self, stream: &Id) -> Result<()> {
        self.change_plan_by(sqlx::query("UPDATE streams SET target_cleared = true WHERE id = $1").bind(stream.as_str()))
            .await
    }

    /// Deletes streams, and their capture if it is among `ids`, with their leases and history.
    pub async fn forget(&self, ids: &[Id]) -> Result<()> {
        let query = sqlx::query(
            "WITH leases AS (DELETE FROM leases WHERE work = ANY ($1)), streams AS (DELETE FROM streams WHERE id = ANY ($1))
             DELETE FROM captures WHERE id = ANY ($1)",
        );
        self.change_plan_by(query.bind(texts(ids))).await
    }

    /// Tells whoever waits for these streams of something that their removal leaves behind.
    pub async fn note_leftover(&self, streams: &[Id], note: &str) -> Result<()> {
        tracing::warn!("{note}");
        let query = sqlx::query(
            "UPDATE jobs SET notes = notes || $2::text WHERE streams && $1 AND outcome IS NULL AND $2 <> ALL (notes)",
        );
        self.change_plan_by(query.bind(texts(streams)).bind(encode(&note))).await
    }
}
