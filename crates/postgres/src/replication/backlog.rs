//! Reads a backlog in steps through SQL, which costs the source a third of what streaming does.
//!
//! A WAL sender makes a system call for each record that it reads and each message that it sends.
//! The SQL function makes none, but it collects its whole result before it sends any, and each call
//! first reads the log again from the slot's restart point. So steps start small, to get the
//! destination working, grow with what is read again, and stop wherever they would not pay.
//!
//! A step only peeks. The slot is moved before the next one, to a position that the caller has made
//! durable, so a crash loses nothing.

use millrace_model::{Fault, Lsn, Result, printable};

use super::{LogStream, field, stream::Tally};
use crate::{Explain, Server, connect::Session, error::DbError, sql::literal};

/// All in bytes of log. The longest step also bounds the temporary file that the source may write.
const SHORTEST_STEP: u64 = 16 << 20;
const LONGEST_STEP: u64 = 256 << 20;
const MOST_READ_AGAIN: u64 = 3 * LONGEST_STEP;

pub struct Backlog {
    server: Server,
    application: String,
    slot: String,
    pays: bool,
    /// The log that steps have covered.
    taken: u64,
}

struct Slot {
    log_end: Lsn,
    restart: Lsn,
    confirmed: Lsn,
}

/// Whether so much log is worth a look.
pub fn is_backlog(bytes: u64) -> bool {
    bytes >= SHORTEST_STEP
}

/// How much of the log that is `left` to take next, if the source must first read `again` bytes.
fn step_length(taken: u64, left: u64, again: u64) -> Option<u64> {
    let step = (2 * taken.max(again)).clamp(SHORTEST_STEP, LONGEST_STEP);
    (is_backlog(left) && again <= MOST_READ_AGAIN.min(2 * left)).then_some(if left <= step + step / 2 {
        left
    } else {
        step
    })
}

/// Streaming is as cheap for large rows, and for log that is mostly other tables'.
fn paid(Tally { messages, bytes }: Tally, length: u64) -> bool {
    bytes < 512 * messages && messages >= length / (16 << 10)
}

impl Backlog {
    pub fn new(server: Server, application: String, slot: String) -> Self {
        Self { server, application, slot, pays: true, taken: 0 }
    }

    /// The next transactions beyond `after`, which must be durable. `None` when it is time to stream.
    pub async fn step(&mut self, after: Lsn) -> Result<Option<LogStream>> {
        if !self.server.has_fixes_of_may_2025() {
            // Before then, moving a slot through SQL could let vacuum remove what decoding still needed.
            return Ok(None);
        }
        // A session of its own, since pgoutput is not fit for use again after an error.
        let mut session = self.server.session(&self.application).await?;
        let (mut slot, mut refusal) = (self.look(&mut session, after).await?, None);
        if slot.confirmed < after {
            // The first call moves the restart point only as far as its next candidate.
            let advance = format!("SELECT pg_replication_slot_advance({}, '{after}');", literal(&self.slot));
            refusal = session.query(&advance.repeat(2)).await.err();
            slot = self.look(&mut session, after).await?;
        }
        let length =
            step_length(self.taken, slot.log_end.0.saturating_sub(after.0), after.0.saturating_sub(slot.restart.0));
        if let Some(length) = length.filter(|_| self.pays && refusal.is_none()) {
            let upto = Lsn(after.0 + length);
            match self.peek(&mut session, upto).await {
                Ok(now) => return Ok(Some(LogStream::step(session, &self.slot, after, upto, now))),
                Err(error) => refusal = Some(error),
            }
            self.look(&mut session, after).await?;
        }
        if let Some(error) = refusal {
            tracing::info!("a backlog is streamed, as it cannot be read in steps: {}", printable(&error.message));
        }
        session.close().await;
        Ok(None)
    }

    /// Fails if the slot is beyond `after`: between steps nothing holds it, and reading would skip ahead without a word.
    async fn look(&self, session: &mut Session, after: Lsn) -> Result<Slot> {
        let query = format!(
            "SELECT pg_current_wal_flush_lsn(), restart_lsn, confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = {}",
            literal(&self.slot)
        );
        let rows = session.query(&query).await.doing("look for the slot")?;
        let slot = Slot { log_end: field(&rows, 0)?, restart: field(&rows, 1)?, confirmed: field(&rows, 2)? };
        if slot.confirmed > after { Err(Fault::passing("the slot has moved")) } else { Ok(slot) }
    }

    /// Takes in how a step of this length went.
    pub fn took(&mut self, log: &LogStream, length: u64) {
        self.taken += length;
        self.pays &= paid(log.tally(), length);
    }

    /// All from the slot's position up to `upto` in one step, however long. The slot stays where it is.
    pub async fn peek_all(&self, upto: Lsn) -> Result<LogStream> {
        let mut session = self.server.session(&self.application).await?;
        let now = self.peek(&mut session, upto).await.doing("read the source's log")?;
        Ok(LogStream::step(session, &self.slot, Lsn(0), upto, now))
    }

    /// Waits for the first row. Returns the source's time.
    async fn peek(&self, session: &mut Session, upto: Lsn) -> Result<i64, DbError> {
        let slot = literal(&self.slot);
        let now = session.query("SELECT (date_part('epoch', clock_timestamp()) * 1e6)::int8").await?;
        let now = field(&now, 0).map_err(DbError::broken)?;
        let changes = format!(
            "pg_logical_slot_peek_binary_changes({slot}, '{upto}', NULL, 'proto_version', '1', 'publication_names', {slot})"
        );
        session.query(&format!("COPY (SELECT data FROM {changes}) TO STDOUT (FORMAT binary)")).await?;
        Ok(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    #[test]
    fn steps_grow_so_that_little_is_read_again_and_end_where_they_would_not_pay() {
        let (mut taken, mut steps) = (0, Vec::new());
        // At worst, the restart point never moves.
        while let Some(step) = step_length(taken, 2000 * MB - taken, taken) {
            steps.push(step / MB);
            taken += step;
        }
        assert_eq!(steps, [16, 32, 96, 256, 256, 256]);
        assert_eq!(
            [(20, 0), (15, 0), (20, 41)].map(|(left, again)| step_length(0, left * MB, again * MB)),
            [Some(20 * MB), None, None]
        );
        let tallies = [(100_000, 8 * MB), (100_000, 80 * MB), (10, 1000)];
        assert_eq!(tallies.map(|(messages, bytes)| paid(Tally { messages, bytes }, 16 * MB)), [true, false, false]);
    }
}
