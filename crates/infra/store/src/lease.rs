//! One worker's hold on one capture or stream.
//!
//! A lease is free as soon as its holder's session with the store is gone, so a restarted service
//! waits for nothing. The old holder may yet be running: whatever it writes names its epoch, and
//! is refused here, by the queues' readers and by the destination.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use millrace_api::{
    State,
    audit::{AuditEvent, AuditKind},
};
use millrace_model::{Fault, FaultCode, Id, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sqlx::PgExecutor;

use crate::{InTime, Node, Store, StreamPlan, audit, decode, encode};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Service {
    Capture,
    Router,
    Apply,
}

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Service::Capture => "capture",
            Service::Router => "router",
            Service::Apply => "apply",
        }
    }
}

#[derive(Clone)]
pub struct Lease {
    pub work: Id,
    /// Also exceeds the epochs given out before the store was last restored, since it follows the clock.
    pub epoch: u64,
    pub(crate) store: Store,
    service: Service,
    faulted: Arc<AtomicBool>,
    /// The last worker's fault needs a person, and may still hold.
    pub was_stopped: bool,
    /// The work's name in the audit log.
    subject: Arc<str>,
    is_said_to_run: Arc<AtomicBool>,
}

/// What to write to a lease. Parts that are not given stay as they are.
#[derive(Default)]
pub struct Save {
    checkpoint: Option<String>,
    tables: Option<String>,
    report: Option<String>,
}

impl Save {
    pub fn checkpoint(self, checkpoint: &impl Serialize) -> Self {
        Self { checkpoint: Some(encode(checkpoint)), ..self }
    }

    pub fn tables(self, tables: Option<&impl Serialize>) -> Self {
        Self { tables: tables.map(encode), ..self }
    }

    pub fn report(self, report: &impl Serialize) -> Self {
        Self { report: Some(encode(report)), ..self }
    }
}

impl Lease {
    /// Starts a new epoch, unless another live instance holds the lease.
    pub(crate) async fn acquire(node: &Node, service: Service, work: &Id, revision: u64) -> Result<Option<Self>> {
        let granted: Option<(i64, bool, bool)> = sqlx::query_as(
            "INSERT INTO leases AS held (service, work, instance, epoch, revision)
             SELECT $1, $2, $3, extract(epoch FROM clock_timestamp()) * 1000, $4
             WHERE $2 IN (SELECT id FROM captures UNION ALL SELECT id FROM streams) AND $3 IN (SELECT name FROM live_instances)
                 AND NOT EXISTS (SELECT FROM leases JOIN live_instances ON name = instance
                                 WHERE service = $1 AND work = $2 AND instance <> $3)
             ON CONFLICT (service, work) DO UPDATE
             SET instance = $3, epoch = greatest(held.epoch + 1, excluded.epoch), revision = $4,
                 fault = CASE WHEN held.instance = $3 AND held.revision = $4 THEN held.fault END
             WHERE held.instance = $3 OR held.instance NOT IN (SELECT name FROM live_instances)
             RETURNING epoch, fault IS NOT NULL, coalesce(fault ->> 'severity' = 'setup', false)",
        )
        .bind(service.name())
        .bind(work.as_str())
        .bind(&node.name)
        .bind(revision as i64)
        .fetch_optional(&node.store.pool())
        .in_time(&node.store, "take a lease in the store").await?;
        let plan = node.plan();
        let source = || plan.capture(work).map(|capture| format!("source {}", capture.source));
        Ok(granted.map(|(epoch, faulted, was_stopped)| Self {
            was_stopped,
            work: work.clone(),
            epoch: epoch as u64,
            store: node.store.clone(),
            service,
            faulted: Arc::new(faulted.into()),
            subject: plan.stream(work).map(StreamPlan::name).or_else(source).unwrap_or_default().into(),
            is_said_to_run: Arc::default(),
        }))
    }

    /// The lease of a worker that is running, for a connector that keeps state of its own under it.
    pub fn of_worker(store: &Store, service: Service, work: &Id, epoch: u64) -> Self {
        Self {
            work: work.clone(),
            epoch,
            store: store.clone(),
            service,
            faulted: Arc::default(),
            was_stopped: false,
            subject: "".into(),
            is_said_to_run: Arc::default(),
        }
    }

    pub async fn checkpoint<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.store.saved(self.service, &self.work, "checkpoint").await
    }

    pub async fn tables<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.store.saved(self.service, &self.work, "tables").await
    }

    pub async fn report<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.store.saved(self.service, &self.work, "report").await
    }

    /// Fails if a newer epoch has begun.
    pub async fn save(&self, save: Save) -> Result<()> {
        self.save_in(save, &self.store.pool()).await
    }

    pub(crate) async fn save_in(&self, save: Save, session: impl PgExecutor<'_>) -> Result<()> {
        let query = self.statement(
            "UPDATE leases SET checkpoint = coalesce($4::jsonb, checkpoint), tables = coalesce($5::jsonb, tables),
                 report = coalesce($6::jsonb, report)
             WHERE service = $1 AND work = $2 AND epoch = $3",
        );
        self.run(query.bind(save.checkpoint).bind(save.tables).bind(save.report), session).await
    }

    /// Says that the work is going well, which withdraws the last fault.
    pub async fn recovered(&self) -> Result<()> {
        if self.faulted.load(Ordering::Relaxed) {
            self.set_fault(None).await?;
        }
        // Apply knows more of its state, and records that itself.
        if self.service != Service::Apply && !self.is_said_to_run.swap(true, Ordering::Relaxed) {
            self.record_state("running", "").await?;
        }
        Ok(())
    }

    /// Records the worker's state in the audit log, unless that is its last state there.
    pub async fn record_state(&self, state: impl ToString, detail: &str) -> Result<()> {
        let event = AuditEvent::new(AuditKind::State, self.service.name(), state, &self.subject, detail);
        // A source's capture and its router each have a state.
        let work = format!("{}{}", self.work, if self.service == Service::Router { " router" } else { "" });
        audit::record(&self.store, &self.store.pool(), [(Some(&*work), &event)]).await
    }

    pub fn is_faulted(&self) -> bool {
        self.faulted.load(Ordering::Relaxed)
    }

    pub(crate) async fn set_fault(&self, fault: Option<&Fault>) -> Result<()> {
        let query =
            self.statement("UPDATE leases SET fault = $4::jsonb WHERE service = $1 AND work = $2 AND epoch = $3");
        self.run(query.bind(fault.map(encode)), &self.store.pool()).await?;
        self.faulted.store(fault.is_some(), Ordering::Relaxed);
        let Some(fault) = fault else { return Ok(()) };
        self.is_said_to_run.store(false, Ordering::Relaxed);
        self.record_state(State::from(fault.severity), &fault.to_string()).await
    }

    pub async fn is_superseded(&self) -> Result<bool> {
        let query = self.statement("SELECT FROM leases WHERE service = $1 AND work = $2 AND epoch = $3");
        Ok(query.fetch_optional(&self.store.pool()).in_time(&self.store, "read the store").await?.is_none())
    }

    pub(crate) fn statement(&self, sql: &'static str) -> Query<'_> {
        sqlx::query(sql).bind(self.service.name()).bind(self.work.as_str()).bind(self.epoch as i64)
    }

    pub(crate) async fn run(&self, query: Query<'_>, session: impl PgExecutor<'_>) -> Result<()> {
        match query.execute(session).in_time(&self.store, "write to the store").await?.rows_affected() {
            0 => Err(superseded()),
            _ => Ok(()),
        }
    }
}

type Query<'q> = sqlx::query::Query<'q, sqlx::Postgres, sqlx::postgres::PgArguments>;

pub(crate) fn superseded() -> Fault {
    FaultCode::Superseded.fault("another instance has taken over this work")
}

impl Store {
    pub(crate) async fn saved<T: DeserializeOwned>(
        &self,
        service: Service,
        work: &Id,
        part: &'static str,
    ) -> Result<Option<T>> {
        let sql = sqlx::AssertSqlSafe(format!("SELECT {part}::text FROM leases WHERE service = $1 AND work = $2"));
        let query = sqlx::query_scalar(sql).bind(service.name()).bind(work.as_str());
        let json: Option<Option<String>> = query.fetch_optional(&self.pool()).in_time(self, "read the store").await?;
        json.flatten().map(|json| decode(&json)).transpose()
    }

    /// What a capture last saved, for those who hold no lease.
    pub async fn capture_checkpoint<T: DeserializeOwned>(&self, capture: &Id) -> Result<Option<T>> {
        self.saved(Service::Capture, capture, "checkpoint").await
    }
}
