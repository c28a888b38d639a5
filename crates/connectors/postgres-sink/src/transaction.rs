//! The session's transaction. What opens it is sent along with the first statements, not awaited first.
//!
//! That is safe because the session is read-only outside of it: if BEGIN should fail, the statements
//! after it fail too, rather than commit one by one.

use millrace_model::{FaultCode, Position, Result};
use millrace_postgres_client::{DbError, Explain, UNSUPPORTED};

use crate::{connection::Connection, write::rejection};

/// Long enough for a lock that the destination takes briefly, such as to extend a table.
const WRITE_AHEAD_LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '500ms'";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Transaction {
    #[default]
    None,
    Open,
    /// With the savepoint of the last fast write, which is released with the next.
    Saved,
}

/// The SQL before a fast write, and the SQL that takes it back.
pub struct Attempt {
    pub open: String,
    pub undo: String,
}

impl Connection {
    /// The SQL that opens a transaction. Empty if one is open.
    pub fn opening(&mut self) -> String {
        match (self.plain_opening(), self.mark(Position::default())) {
            (opening, Some(mark)) if !opening.is_empty() => format!("{opening}; {mark}"),
            (opening, _) => opening,
        }
    }

    /// The SQL that opens a transaction that writes only Millrace's own records.
    pub fn plain_opening(&mut self) -> String {
        if self.transaction != Transaction::None {
            return String::new();
        }
        self.transaction = Transaction::Open;
        // Rows that a deferrable constraint let pass at the source must pass here too.
        let parts = [
            Some("BEGIN READ WRITE"),
            (!self.replica).then_some("SET CONSTRAINTS ALL DEFERRED"),
            self.ahead.then_some(WRITE_AHEAD_LOCK_TIMEOUT),
        ];
        millrace_postgres_client::sql::list(parts.into_iter().flatten(), "; ")
    }

    pub async fn abort_transaction(&mut self) -> Result<()> {
        self.ending();
        self.client.batch_execute("ROLLBACK").await.doing("roll back at the destination")
    }

    /// COMMIT or ROLLBACK is about to be sent.
    pub fn ending(&mut self) {
        self.transaction = Transaction::None;
        self.reordered = false;
        self.transactions_ended += 1;
    }

    pub fn attempt(&mut self) -> Attempt {
        if self.transaction == Transaction::None {
            let open = self.opening();
            return Attempt { undo: format!("ROLLBACK; {open}"), open };
        }
        let release = if self.transaction == Transaction::Saved { "RELEASE fast; " } else { "" };
        self.transaction = Transaction::Saved;
        Attempt { open: format!("{release}SAVEPOINT fast"), undo: "ROLLBACK TO fast".into() }
    }

    /// Sends `sql` when first polled.
    pub async fn steer(&self, sql: &str) -> Result<()> {
        if sql.is_empty() {
            return Ok(());
        }
        match self.client.batch_execute(sql).await.map_err(DbError::from) {
            // The destination is a standby, perhaps only until a failover is through.
            Err(error) if error.is(UNSUPPORTED) => {
                Err(FaultCode::NoPrimary.fault(format!("the destination takes no writes: {}", error.message)))
            }
            outcome => outcome.doing("begin a transaction at the destination"),
        }
    }

    pub async fn begin(&mut self) -> Result<()> {
        let opening = self.opening();
        self.steer(&opening).await
    }

    pub async fn begin_plainly(&mut self) -> Result<()> {
        let opening = self.plain_opening();
        self.steer(&opening).await
    }

    /// Whether a session waits for one of this one's locks.
    pub async fn blocks_another(&self) -> Result<bool> {
        const WAITING: &str =
            "SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))";
        if self.transaction == Transaction::None {
            return Ok(false);
        }
        Ok(!self.text_rows(WAITING).await.doing("look for blocked sessions at the destination")?.is_empty())
    }

    pub async fn end_transaction(&mut self) -> Result<()> {
        self.ending();
        self.send_commit().await
    }

    /// Every earlier result must be checked: COMMIT after an error rolls back and says nothing.
    pub(crate) async fn send_commit(&self) -> Result<()> {
        self.client.batch_execute("COMMIT").await.map_err(|error| rejection(&error.into(), "commit"))
    }

    /// The SQL that tells a destination with local writes that this transaction is not one of them.
    pub fn mark(&self, position: Position) -> Option<String> {
        self.local_writes.as_ref().map(|writes| writes.mark(position))
    }
}
