//! The liveness probe. It tells a dead connection from a long statement, by asking the server over a new one.
//!
//! TCP cannot: a proxy or a firewall may acknowledge bytes that go nowhere. Nor can a time-out, since an
//! index or a lock may take hours.

use std::{
    io,
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll},
};

use futures_util::future::{BoxFuture, FutureExt};
use tokio::time::{Instant, sleep_until, timeout};

use super::{Failure, Purpose, Server};
use crate::sql::literal;

/// So many probes in a row must find that nothing is on its way.
const STRIKES: u32 = 3;
/// A server that was last seen at work may be too busy to answer, and gets this many times as long.
const LENIENCE: u32 = 8;

enum BackendState {
    Working,
    /// The backend has waited for its client since this moment.
    Waiting(String),
    Gone,
}

/// The backend that a liveness probe checks.
#[derive(Clone)]
pub(crate) struct Watch(Arc<Backend>);

struct Backend {
    server: Server,
    pid: i32,
    application: String,
}

impl Watch {
    pub(crate) fn new(server: &Server, pid: i32, application: &str) -> Self {
        Self(Arc::new(Backend { server: server.clone(), pid, application: application.into() }))
    }

    async fn until_dead(&self) -> io::Error {
        let step = self.0.server.endpoint.silence_timeout / STRIKES;
        let mut strikes = 0;
        let mut waiting_since = None;
        let mut due = Instant::now() + step;
        let mut was_working = false;
        while strikes < STRIKES * LENIENCE {
            sleep_until(due).await;
            due = Instant::now() + step;
            match timeout(step, self.probe()).await {
                Ok(BackendState::Working) => {
                    strikes = 0;
                    due += step;
                    was_working = true;
                }
                Ok(BackendState::Waiting(since))
                    if waiting_since.replace(since.clone()).is_some_and(|earlier| earlier != since) =>
                {
                    strikes = LENIENCE
                }
                Err(_) if was_working => strikes += 1,
                Ok(BackendState::Waiting(_) | BackendState::Gone) | Err(_) => strikes += LENIENCE,
            }
        }
        io::Error::new(
            io::ErrorKind::TimedOut,
            format!("{} no longer answers on this connection", self.0.server.endpoint),
        )
    }

    async fn probe(&self) -> BackendState {
        const TOO_MANY_CONNECTIONS: &str = "53300";
        let mut session = match self.0.server.log_in("millrace_watch", Purpose::Statements).await {
            Ok(session) => session,
            // The server is there, and will not say more.
            Err(Failure::Login(error)) if error.is(TOO_MANY_CONNECTIONS) || !error.is_transient() => {
                return BackendState::Working;
            }
            Err(_) => return BackendState::Gone,
        };
        // A WAL sender that waits would answer the pings that it is sent.
        let query = format!(
            "SELECT CASE WHEN wait_event IN ('ClientRead', 'ClientWrite') OR wait_event_type = 'Client' AND query LIKE 'START_REPLICATION%'
                 THEN pg_catalog.concat(state_change) END
             FROM pg_catalog.pg_stat_activity WHERE pid = {} AND application_name = {}::name",
            self.0.pid,
            literal(&self.0.application)
        );
        let rows = session.query(&query).await;
        session.close().await;
        match rows.map(|rows| rows.concat().pop()) {
            Ok(Some(Some(since))) => BackendState::Waiting(since),
            Ok(Some(None)) => BackendState::Working,
            Err(error) if error.code.is_some() => BackendState::Working,
            Ok(None) | Err(_) => BackendState::Gone,
        }
    }
}

/// A watch that goes on from one wait to the next, until something comes.
#[derive(Default)]
pub(crate) struct LivenessProbe(Mutex<Option<BoxFuture<'static, io::Error>>>);

impl LivenessProbe {
    pub(crate) fn reset(&mut self) {
        *self = Self::default();
    }

    pub(crate) fn poll(&mut self, watch: Option<&Watch>, context: &mut Context<'_>) -> Poll<io::Error> {
        let Some(watch) = watch else { return Poll::Pending };
        let start = || {
            let watch = watch.clone();
            async move { watch.until_dead().await }.boxed()
        };
        let verdict =
            self.0.get_mut().unwrap_or_else(PoisonError::into_inner).get_or_insert_with(start).poll_unpin(context);
        if verdict.is_ready() {
            self.reset();
        }
        verdict
    }
}
