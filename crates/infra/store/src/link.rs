//! The connections to the store. After any trouble they are all made anew, with the secret and the primary
//! as they are then.

use std::{
    sync::{Arc, PoisonError, RwLock, Weak},
    time::Duration,
};

use millrace_model::{FaultCode, Result};
use millrace_postgres_client::{DbError, Endpoint, Explain, Server};
use sqlx::{
    PgPool,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::sync::Notify;

use crate::Store;

/// A process frozen in a transaction must not hold the others up for long, and a checkpoint must
/// be on disk before it is confirmed to a source.
pub(crate) const SESSION: &str = "SET search_path = millrace; SET default_transaction_read_only = off;
    SET default_transaction_isolation = 'read committed'; SET idle_in_transaction_session_timeout = '10s';
    SET statement_timeout = '15s'; SET client_min_messages = error; SET jit = off;
    SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off'";
/// By then the server has ended the statement, if it can be heard.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(16);
const RENEW_EVERY: Duration = Duration::from_millis(500);
const CONNECTIONS: u32 = 4;

pub struct Link {
    pub pool: RwLock<PgPool>,
    reconnect: Arc<Notify>,
    /// The server and database, for messages.
    address: String,
}

pub(crate) fn pool(options: PgConnectOptions, connections: u32) -> PgPool {
    PgPoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(Duration::from_secs(5))
        .idle_timeout(Duration::from_secs(30))
        .after_connect(|connection, _| Box::pin(async { sqlx::raw_sql(SESSION).execute(connection).await.map(drop) }))
        .connect_lazy_with(options)
}

pub(crate) async fn reach(endpoint: &Endpoint) -> Result<PgConnectOptions> {
    Server::reach(endpoint).await?.options("millrace_store")
}

impl Link {
    pub(crate) fn new(endpoint: Endpoint, options: PgConnectOptions) -> Arc<Self> {
        let link = Arc::new(Self {
            pool: pool(options, CONNECTIONS).into(),
            reconnect: Arc::default(),
            address: endpoint.to_string(),
        });
        tokio::spawn(renew(Arc::downgrade(&link), link.reconnect.clone(), endpoint));
        link
    }
}

async fn renew(link: Weak<Link>, reconnect: Arc<Notify>, endpoint: Endpoint) {
    loop {
        reconnect.notified().await;
        let Some(link) = link.upgrade() else { return };
        match reach(&endpoint).await {
            Ok(options) => *link.pool.write().unwrap_or_else(PoisonError::into_inner) = pool(options, CONNECTIONS),
            Err(fault) if fault.is_transient() => {}
            Err(fault) => tracing::warn!("store: {fault}"),
        }
        tokio::time::sleep(RENEW_EVERY).await;
    }
}

pub(crate) trait InTime<T>: Future<Output = sqlx::Result<T>> + Sized {
    /// Awaits the store's answer, but not for ever. `doing` completes "could not ...".
    async fn in_time(self, store: &Store, doing: &str) -> Result<T> {
        let answer = match tokio::time::timeout(ANSWER_TIMEOUT, self).await {
            Ok(Err(sqlx::Error::PoolTimedOut)) | Err(_) => Err(DbError::broken("it does not answer")),
            Ok(answer) => answer.map_err(DbError::from),
        };
        if answer.is_err() {
            store.link.reconnect.notify_one();
        }
        answer.doing(doing).map_err(|fault| match fault.code {
            FaultCode::ConnectionLost => FaultCode::StoreUnavailable.fault(fault.cause).with_remedy(format!(
                "The store is {}. Start that server, or restore the network to it; Millrace then goes on by itself.",
                store.link.address
            )),
            _ => fault,
        })
    }
}

impl<T, F: Future<Output = sqlx::Result<T>>> InTime<T> for F {}
