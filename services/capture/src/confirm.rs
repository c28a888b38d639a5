//! Tells the source which WAL it may discard, without ever counting as its synchronous standby.
//!
//! A WAL sender that reports a flushed position acknowledges commits if `synchronous_standby_names` has `*`. So that
//! setting is read before each confirmation. Where it fits, none is sent; now and then the stream is closed instead,
//! and the slot is moved through SQL.

use std::time::Duration;

use millrace_model::{Lsn, Result};
use millrace_postgres::{
    replication::{LogStream, Replication},
    source::Source,
};
use tokio::time::Instant;

/// Each move reads the WAL again from the slot's restart point, twice. They are kept to a small part of the time.
const MOVE_EVERY: Duration = Duration::from_secs(10);
const IDLE_PER_MOVE: u32 = 20;

pub(crate) struct Confirmer {
    source: Source,
    confirmed: Lsn,
    next_move: Instant,
}

impl Confirmer {
    pub(crate) fn new(source: Source) -> Self {
        Self { source, confirmed: Lsn(0), next_move: Instant::now() + MOVE_EVERY }
    }

    /// If it is time for [`Confirmer::move_slot`], returns the connection for the stream after that. It is opened while
    /// `log` still runs, which shows that it leads to the same run of the same server.
    pub(crate) async fn confirm(
        &mut self,
        log: &mut LogStream,
        durable: Lsn,
        ping: bool,
    ) -> Result<Option<Replication>> {
        if durable <= self.confirmed || !log.is_stream() {
            return log.reply(None, ping).await.map(|()| None);
        } else if !self.source.could_count_as_standby().await? {
            self.confirmed = durable;
            return log.reply(Some(durable), ping).await.map(|()| None);
        }
        log.reply(None, ping).await?;
        if Instant::now() < self.next_move {
            return Ok(None);
        }
        self.next_move = Instant::now() + MOVE_EVERY;
        // A load may be using the spare WAL sender.
        Ok(self.source.replication().await.ok())
    }

    /// Once the stream has been closed.
    pub(crate) async fn move_slot(&mut self, durable: Lsn) -> Result<()> {
        let started = Instant::now();
        self.source.advance_slot(durable).await?;
        self.confirmed = durable;
        self.next_move = Instant::now() + MOVE_EVERY.max(started.elapsed() * IDLE_PER_MOVE);
        Ok(())
    }
}
