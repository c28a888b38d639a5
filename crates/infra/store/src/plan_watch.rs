//! The newest plan that a process has heard of.

use std::sync::Arc;

use tokio::sync::watch;

use crate::plan::Plan;

#[derive(Clone)]
pub struct PlanWatch(pub watch::Receiver<Arc<Plan>>);

impl PlanWatch {
    pub fn now(&self) -> Arc<Plan> {
        self.0.borrow().clone()
    }

    /// Waits for a plan of which `test` holds, which may be the present one.
    pub async fn until(&self, mut test: impl FnMut(&Plan) -> bool) -> Arc<Plan> {
        let found = self.0.clone().wait_for(|plan| test(plan)).await.map(|plan| plan.clone());
        match found {
            Ok(plan) => plan,
            Err(_) => std::future::pending().await,
        }
    }

    pub async fn after(&self, known: &Plan) -> Arc<Plan> {
        self.until(|plan| plan.revision != known.revision).await
    }
}
