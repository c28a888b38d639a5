//! Gives a snapshot up once its locks keep a migration waiting, which would block every query behind that.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use millrace_model::{FaultCode, Result};
use millrace_postgres_client::sql::oids;

use crate::session::{SessionPool, SourceSession};

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// The backends that hold a snapshot's locks.
#[derive(Clone, Default)]
pub(super) struct Backends(Arc<Mutex<Vec<i32>>>);

impl Backends {
    pub(super) fn add(&self, pid: i32) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(pid);
    }

    /// Returns once it has terminated the backends for blocking another session.
    pub(super) async fn watch(self, sessions: SessionPool) -> Result<Infallible> {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let pids = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
            let mut session = sessions.take().await?;
            let has_ended = terminate_if_blocking(&mut session, &pids).await?;
            sessions.put_back(session);
            if has_ended {
                let cause = "the reading gave way to a session that needs a lock on its table, and goes on later";
                return Err(FaultCode::LoadPostponed.fault(cause));
            }
        }
    }
}

/// Terminates these backends if a session waits for a lock that one of them holds. Returns whether it did.
async fn terminate_if_blocking(session: &mut SourceSession, pids: &[i32]) -> Result<bool> {
    let query = format!(
        "SELECT count(pg_terminate_backend(own)) > 0 FROM unnest({0}::int[]) own
         WHERE EXISTS (SELECT FROM pg_locks WHERE NOT granted AND {0}::int[] && pg_blocking_pids(pid))",
        oids(pids.iter().map(|pid| *pid as u32))
    );
    session.scalar(&query, "look for blocked sessions").await
}
