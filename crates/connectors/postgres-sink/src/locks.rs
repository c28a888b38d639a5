//! Keeps a statement from waiting long for a table's lock, since all new readers of that table queue behind it.
//!
//! `lock_timeout` alone would not tell who was in the way, and would give up before autovacuum is made to yield. So a
//! second session looks, and cancels the statement.

use std::time::{Duration, Instant};

use millrace_model::Fault;
use millrace_postgres_client::{Server, Session, sql::literal};

const FIRST_LOOK: Duration = Duration::from_millis(300);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Autovacuum yields after `deadlock_timeout`, which is usually a second.
const AUTOVACUUM_WAIT: Duration = Duration::from_secs(2);
/// The lock timeout for when no second session can be opened.
pub(super) const LAST_RESORT: &str = "SET LOCAL lock_timeout = '3s'";

pub(super) struct LockWatch {
    pub server: Server,
    pub application: String,
    pub pid: i32,
}

impl LockWatch {
    /// Gives `work` up if it waits for another's lock on a table. Its transaction must then be rolled back.
    pub(super) async fn guard<T, E: From<Fault>>(self, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let (mut session, lock) = tokio::select! {
            biased;
            outcome = work => return outcome,
            blocked = self.until_blocked() => blocked,
        };
        let _ = session.query(&format!("SELECT pg_cancel_backend({})", self.pid)).await;
        session.close().await;
        Err(Fault::lock_wait(lock).into())
    }

    async fn until_blocked(&self) -> (Session, String) {
        tokio::time::sleep(FIRST_LOOK).await;
        let Ok(mut session) = self.server.session(&self.application).await else { return std::future::pending().await };
        // The stream's other sessions give way by themselves.
        let query = format!(
            "SELECT relation::regclass, bool_and(blocker <> 0 AND usesysid IS NULL), string_agg(DISTINCT CASE blocker
                WHEN 0 THEN 'a prepared transaction'
                ELSE concat('process ', blocker, ' (' || nullif(concat_ws(', ', usename, nullif(application_name, '')), '') || ')') END, ', ')
             FROM pg_locks l, unnest(pg_blocking_pids(l.pid)) blocker LEFT JOIN pg_stat_activity a ON a.pid = blocker
             WHERE l.pid = {} AND NOT granted AND locktype = 'relation' AND application_name IS DISTINCT FROM {} GROUP BY 1",
            self.pid,
            literal(&self.application)
        );
        let mut waits_since: Option<Instant> = None;
        loop {
            let Ok(rows) = session.query(&query).await else { return std::future::pending().await };
            match &rows.concat()[..] {
                [Some(table), Some(is_autovacuum), Some(blockers)] => {
                    let longest_wait = if is_autovacuum == "t" { AUTOVACUUM_WAIT } else { LOOK_EVERY };
                    if waits_since.get_or_insert_with(Instant::now).elapsed() >= longest_wait {
                        return (session, format!("a lock on {table} at the destination, held by {blockers}"));
                    }
                }
                _ => waits_since = None,
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}
