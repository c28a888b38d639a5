//! A capture's SQL sessions at its source.

use std::sync::{Arc, Mutex, PoisonError};

use millrace_model::{FaultCode, Lsn, Result, Signal};
use millrace_postgres_client::{
    Explain, Scalar, Server, Session, run, scalar,
    sql::{end_sessions_before, literal, session_name, signal_sql},
};

use crate::replication::Replication;

pub struct SourceSession {
    pub server: Server,
    pub connection: Session,
    /// The name of the slot, the publication and the signal table, whether or not they exist.
    pub objects: String,
    pub epoch: u64,
}

impl SourceSession {
    pub async fn connect(server: &Server, objects: &str, epoch: u64) -> Result<Self> {
        let mut connection = server.session(&session_name(objects, epoch)).await?;
        // A signal must not wait for a standby, nor linger unflushed. The event triggers leave the publishing to this session.
        let settings = "SET synchronous_commit = local; SET millrace.caller = 'capture'";
        run(&mut connection, settings).await.doing("set up a session at the source")?;
        Ok(Self { server: server.clone(), connection, objects: objects.to_owned(), epoch })
    }

    /// The `application_name` of this worker's sessions.
    pub(crate) fn application(&self) -> String {
        session_name(&self.objects, self.epoch)
    }

    pub(crate) async fn replication(&mut self) -> Result<Replication> {
        Replication::connect(&self.server, &self.application()).await
    }

    /// Spares the sessions of the epoch 0, which are no capture's: `check` and `define` inspect the source with those.
    pub(crate) async fn end_earlier_sessions(&mut self) -> Result<()> {
        let inspection = literal(&session_name(&self.objects, 0));
        let sql = format!("{} AND application_name <> {inspection}", end_sessions_before(&self.objects, self.epoch));
        run(&mut self.connection, &sql).await.doing("end the sessions of an earlier capture")
    }

    /// Gives a signal its place in the log.
    pub async fn signal(&mut self, signal: &Signal) -> Result<()> {
        run(&mut self.connection, &signal_sql(&self.objects, signal)).await.doing("write to the signal table")
    }

    /// Where the WAL ends now.
    pub(crate) async fn wal_end(&mut self) -> Result<Lsn> {
        let end: String = self.scalar("SELECT pg_current_wal_insert_lsn()", "read the source's position").await?;
        end.parse().map_err(|error| FaultCode::UnexpectedReply.fault(error))
    }

    /// `doing` completes "could not ...".
    pub async fn scalar<T: Scalar>(&mut self, query: &str, doing: &str) -> Result<T> {
        scalar(&mut self.connection, query).await.doing(doing)
    }

    /// Sends Terminate, so that the server logs no broken connection.
    pub async fn close(self) {
        self.connection.close().await;
    }
}

/// Keeps one session for the next short job, since a new backend takes far longer for its first queries.
#[derive(Clone)]
pub struct SessionPool {
    server: Server,
    objects: String,
    epoch: u64,
    idle: Arc<Mutex<Option<SourceSession>>>,
}

impl SessionPool {
    pub(crate) fn new(server: Server, objects: &str, epoch: u64) -> Self {
        Self { server, objects: objects.into(), epoch, idle: Arc::default() }
    }

    /// A session that has met an error, or whose job was cancelled, is dropped rather than put back.
    pub async fn take(&self) -> Result<SourceSession> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).take();
        match idle {
            Some(session) => Ok(session),
            None => SourceSession::connect(&self.server, &self.objects, self.epoch).await,
        }
    }

    /// The session must have no transaction open.
    pub fn put_back(&self, session: SourceSession) {
        let surplus = self.idle.lock().unwrap_or_else(PoisonError::into_inner).replace(session);
        if let Some(surplus) = surplus {
            tokio::spawn(surplus.close());
        }
    }
}
