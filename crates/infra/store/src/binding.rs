//! Which queue an installation's data is in.

use millrace_model::Result;
use serde::{Deserialize, Serialize};

use crate::{InTime, Store, decode, encode};

#[derive(Serialize, Deserialize)]
pub struct BoundQueue {
    pub identity: String,
    pub address: String,
    pub topic_prefix: String,
}

impl Store {
    /// `None` while there is no stream, and so nothing to lose.
    pub async fn bound_queue(&self) -> Result<Option<BoundQueue>> {
        let query =
            sqlx::query_scalar("SELECT CASE WHEN EXISTS (SELECT FROM captures) THEN queue::text END FROM installation");
        let bound: Option<String> = query.fetch_one(&self.pool()).in_time(self, "read the store").await?;
        bound.as_deref().map(decode).transpose()
    }

    /// Records the queue, unless streams or running services use another: then returns that one.
    pub async fn bind_queue(&self, queue: &BoundQueue) -> Result<Option<BoundQueue>> {
        let query = sqlx::query_scalar(
            "UPDATE installation SET queue = CASE
                 WHEN queue -> 'identity' <> $1::jsonb -> 'identity'
                     AND (EXISTS (SELECT FROM captures) OR EXISTS (SELECT FROM live_instances WHERE services <> '{}'))
                 THEN queue ELSE $1::jsonb END
             RETURNING queue::text",
        );
        let bound: String =
            query.bind(encode(queue)).fetch_one(&self.pool()).in_time(self, "record the queue in the store").await?;
        Ok(Some(decode::<BoundQueue>(&bound)?).filter(|bound| bound.identity != queue.identity))
    }
}
