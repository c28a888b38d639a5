//! Preflight requests: control's questions about a source or a destination, for the one service that holds its secrets.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use millrace_model::Result;
use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use crate::{InTime, Node, Plan, Service, Store, decode, encode};

impl Store {
    /// `None` if no instance takes the question, or none answers in time.
    pub async fn inquire<A: DeserializeOwned>(&self, service: Service, question: &impl Serialize) -> Result<Option<A>> {
        const TO_TAKE: Duration = Duration::from_secs(3);
        const TO_ANSWER: Duration = Duration::from_secs(20);
        let id = Uuid::new_v4();
        let ask = sqlx::query(
            "INSERT INTO inquiries (id, question) SELECT $1, $2::jsonb
             WHERE EXISTS (SELECT FROM live_instances WHERE $3 = ANY (services))",
        );
        self.change_plan_by(ask.bind(id).bind(encode(question)).bind(service.name())).await?;
        let asked = Instant::now();
        let answer = loop {
            let look = sqlx::query_as("SELECT taken, answer::text FROM inquiries WHERE id = $1").bind(id);
            match look.fetch_optional(&self.pool()).in_time(self, "read the store").await? {
                Some((taken, None::<String>)) if asked.elapsed() < if taken { TO_ANSWER } else { TO_TAKE } => {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                found => break found.and_then(|(_, answer)| answer),
            }
        };
        let tidy = sqlx::query("DELETE FROM inquiries WHERE id = $1 OR asked_at < now() - interval '1 minute'");
        self.change_plan_by(tidy.bind(id)).await?;
        answer.as_deref().map(decode).transpose()
    }

    /// `None` if another instance was quicker.
    async fn claim_preflight<Q: DeserializeOwned>(&self, id: Uuid) -> Result<Option<Q>> {
        let query = sqlx::query_scalar(
            "UPDATE inquiries SET taken = true WHERE id = $1 AND NOT taken RETURNING question::text",
        );
        let question: Option<String> =
            query.bind(id).fetch_optional(&self.pool()).in_time(self, "write to the store").await?;
        question.as_deref().map(decode).transpose()
    }

    async fn answer_preflight(&self, id: Uuid, answer: &impl Serialize) -> Result<()> {
        let query = sqlx::query("UPDATE inquiries SET answer = $2::jsonb WHERE id = $1").bind(id).bind(encode(answer));
        query.execute(&self.pool()).in_time(self, "write to the store").await.map(drop)
    }
}

impl Node {
    /// Answers the preflight requests that `select` picks, concurrently.
    pub async fn serve_preflights<Q, F>(
        &self,
        select: impl Fn(&Plan) -> Vec<Uuid>,
        answer: impl Fn(Node, Q) -> F + Clone + Send + 'static,
    ) -> Infallible
    where
        Q: DeserializeOwned + Send,
        F: Future<Output: Serialize + Send + Sync> + Send,
    {
        let mut plan = self.plan();
        loop {
            for id in select(&plan) {
                let node = self.clone();
                let answer = answer.clone();
                // If the store fails meanwhile, control stops waiting by itself.
                tokio::spawn(async move {
                    let Some(question) = node.store.claim_preflight(id).await? else { return Ok(()) };
                    let answering = answer(node.clone(), question);
                    node.store.answer_preflight(id, &answering.await).await
                });
            }
            plan = self.plans.after(&plan).await;
        }
    }
}
