//! A running process, as the store knows it: alive, and up to date with the plan.

use std::{convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use millrace_model::{Budget, FaultCode, Id, Result, Secrets};
use serde::{Deserialize, Serialize};
use sqlx::postgres::PgListener;
use tokio::sync::watch;

use crate::{CHANNEL, InTime, Plan, Service, Store, encode, link::pool, plan_watch::PlanWatch};

const HEARTBEAT: Duration = Duration::from_secs(2);

/// The work that an instance takes. An empty list stands for all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scope {
    pub sources: Vec<String>,
    pub destinations: Vec<String>,
}

impl Scope {
    pub fn has_source(&self, name: &str) -> bool {
        self.sources.is_empty() || self.sources.iter().any(|source| source == name)
    }

    pub fn has_destination(&self, name: &str) -> bool {
        self.destinations.is_empty() || self.destinations.iter().any(|destination| destination == name)
    }
}

#[derive(Clone)]
pub struct Node {
    pub store: Store,
    pub scope: Scope,
    pub secrets: Arc<dyn Secrets>,
    pub memory: Budget,
    /// Holds the folders of `file:` destinations.
    pub files: PathBuf,
    pub(crate) name: String,
    pub plans: PlanWatch,
}

struct Presence {
    store: Store,
    name: String,
    services: Vec<&'static str>,
    scope: Scope,
    plan: watch::Sender<Arc<Plan>>,
}

impl Node {
    /// Stays present for as long as any clone of it lives.
    pub async fn join(
        store: Store,
        services: &[Service],
        scope: Scope,
        secrets: Arc<dyn Secrets>,
        memory: Budget,
        files: PathBuf,
    ) -> Result<Self> {
        let name = format!("millrace_instance_{}", Id::random());
        let (sender, plan) = watch::channel(Arc::new(store.plan().await?));
        let services = services.iter().map(|service| service.name()).collect();
        let presence =
            Presence { store: store.clone(), name: name.clone(), services, scope: scope.clone(), plan: sender };
        let session = presence.register().await?;
        tokio::spawn(async move {
            tokio::select! {
                () = presence.keep_registered(session) => {}
                () = presence.plan.closed() => {}
            }
        });
        Ok(Self { store, scope, secrets, memory, files, name, plans: PlanWatch(plan) })
    }

    pub fn plan(&self) -> Arc<Plan> {
        self.plans.now()
    }

    /// Keeps the memory that a service's work needs in any case, so that its first workers cannot spend it on speed.
    pub async fn keep_memory(&self, needed: impl Fn(&Plan) -> usize) -> Infallible {
        loop {
            let bytes = needed(&self.plan());
            let _reservation = self.memory.keep(bytes);
            let lacking = self.memory.shortfall();
            if bytes > 0 && lacking > 0 {
                tracing::warn!(
                    "when all its streams are busy, this process may pass its memory limit by {} MB. Raise --memory-limit, \
                     or share the work among processes with --source and --destination.",
                    lacking.div_ceil(1_000_000)
                );
            }
            self.plans.until(|plan| needed(plan) != bytes).await;
        }
    }
}

impl Presence {
    async fn register(&self) -> Result<PgListener> {
        const DOING: &str = "register with the store";
        let listener_pool = pool((*self.store.pool().connect_options()).clone().application_name(&self.name), 1);
        let mut session = PgListener::connect_with(&listener_pool).in_time(&self.store, DOING).await?;
        session.listen(CHANNEL).in_time(&self.store, DOING).await?;
        sqlx::query("DELETE FROM instances WHERE seen_at < now() - interval '1 hour'")
            .execute(&mut session)
            .in_time(&self.store, DOING)
            .await?;
        // A heartbeat that is lost in a crash does no harm.
        sqlx::query("SET synchronous_commit = off").execute(&mut session).in_time(&self.store, DOING).await?;
        self.heartbeat(&mut session).await?;
        Ok(session)
    }

    async fn heartbeat(&self, session: &mut PgListener) -> Result<()> {
        let revision: Option<i64> = sqlx::query_scalar(
            "WITH own AS (SELECT revision FROM installation WHERE id = $4),
                 beat AS (INSERT INTO instances SELECT $1, $2, clock_timestamp(), $3::jsonb FROM own
                          ON CONFLICT (name) DO UPDATE SET seen_at = excluded.seen_at)
             TABLE own",
        )
        .bind(&self.name)
        .bind(&self.services)
        .bind(encode(&self.scope))
        .bind(self.store.installation.0.as_str())
        .fetch_optional(&mut *session)
        .in_time(&self.store, "reach the store")
        .await?;
        let revision = revision.ok_or_else(crate::replaced)?;
        if revision as u64 != self.plan.borrow().revision {
            self.plan.send_replace(Arc::new(Plan::read(&self.store, session).await?));
        }
        Ok(())
    }

    async fn follow(&self, mut session: PgListener) -> Result<()> {
        loop {
            if let Ok(heard) = tokio::time::timeout(HEARTBEAT, session.try_recv()).await {
                let heard = std::future::ready(heard).in_time(&self.store, "reach the store").await?;
                heard.ok_or_else(|| FaultCode::StoreUnavailable.fault("the store closed the connection"))?;
                while session.next_buffered().is_some() {}
            }
            self.heartbeat(&mut session).await?;
        }
    }

    async fn keep_registered(&self, mut session: PgListener) {
        loop {
            if let Err(fault) = self.follow(session).await {
                tracing::warn!("{fault}; trying again");
            }
            session = loop {
                match self.register().await {
                    Ok(session) => break session,
                    Err(_) => tokio::time::sleep(Duration::from_millis(500)).await,
                }
            };
            tracing::info!("the store is back");
        }
    }
}
