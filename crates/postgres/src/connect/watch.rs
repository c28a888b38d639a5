//! Tells a dead connection from a long statement, by asking the server over a new one.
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
use crate::{error::DbError, sql::literal};

/// So many looks in a row must find that nothing is on its way.
const STRIKES: u32 = 3;
/// A server that was last seen at work may be too busy to answer, and gets this many times as long.
const LENIENCE: u32 = 8;

enum Sign {
    Working,
    /// It has waited for its client since this moment.
    Waiting(String),
    Gone,
}

/// One backend.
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

    /// Runs a statement, which fails if its connection turns out to be dead.
    pub(crate) async fn guard<T, E: Into<DbError>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, DbError> {
        tokio::select! {
            biased;
            outcome = work => outcome.map_err(Into::into),
            error = async { Box::pin(self.until_dead()).await } => Err(error.into()),
        }
    }

    async fn until_dead(&self) -> io::Error {
        let step = self.0.server.endpoint.patience / STRIKES;
        let (mut strikes, mut waiting_since, mut due, mut was_working) = (0, None, Instant::now() + step, false);
        while strikes < STRIKES * LENIENCE {
            sleep_until(due).await;
            due = Instant::now() + step;
            match timeout(step, self.look()).await {
                Ok(Sign::Working) => (strikes, due, was_working) = (0, due + step, true),
                Ok(Sign::Waiting(since)) if waiting_since.replace(since.clone()).is_some_and(|was| was != since) => {
                    strikes = LENIENCE
                }
                Err(_) if was_working => strikes += 1,
                Ok(Sign::Waiting(_) | Sign::Gone) | Err(_) => strikes += LENIENCE,
            }
        }
        io::Error::new(io::ErrorKind::TimedOut, "the connection has fallen silent")
    }

    async fn look(&self) -> Sign {
        const TOO_MANY_CONNECTIONS: &str = "53300";
        let mut session = match self.0.server.log_in("millrace_watch", Purpose::Statements).await {
            Ok(session) => session,
            // The server is there, and will not say more.
            Err(Failure::Login(error)) if error.is(TOO_MANY_CONNECTIONS) || !error.is_passing() => {
                return Sign::Working;
            }
            Err(_) => return Sign::Gone,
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
            Ok(Some(Some(since))) => Sign::Waiting(since),
            Ok(Some(None)) => Sign::Working,
            Err(error) if error.code.is_some() => Sign::Working,
            Ok(None) | Err(_) => Sign::Gone,
        }
    }
}

/// A watch that goes on from one wait to the next, until something comes.
#[derive(Default)]
pub(crate) struct Vigil(Mutex<Option<BoxFuture<'static, io::Error>>>);

impl Vigil {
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
