//! Delivering the stream queue: whole transactions in batches, large ones part by part.

use std::{sync::Arc, time::Duration};

use millrace_model::{Fault, Resolution, Result, Severity, Signal, definitions::OnConflict, report::Phase};
use millrace_schedule::Durability;
use millrace_wire::{Event, Piece};

use super::{
    Delivery,
    batch::{Batch, is_plain},
    crew::Ahead,
    feed::{Feed, Next},
    refusals::{Refused, record},
    signals::check_held,
    writing::Written,
};

/// How long a transaction stays open at the destination for its next part.
const PART_WAIT: Duration = Duration::from_secs(10);

impl Delivery<'_> {
    pub(super) async fn take(&mut self, next: Next, feed: &mut Feed<'_>) -> Result<()> {
        match next {
            Next::Batch(batch, ahead) => {
                let timing = self.meters.begin(&batch.pieces, self.ledger.progress().done.at);
                let outcome = match ahead {
                    Some(ahead) => self.deliver_begun(batch, ahead, feed).await,
                    None => self.deliver(batch, feed).await,
                };
                self.meters.end(timing, self.ledger.progress().done.at, &outcome);
                outcome
            }
            Next::Event(Event::Gap { after, resume }) => {
                let sequence = self.ledger.progress().sequence;
                let why = format!(
                    "there is a gap after transaction {sequence}: its queue lacks what lay between {after} and {}",
                    resume.at
                );
                // What it lacks may have brought tables.
                self.store.ask_for_routes(&self.stream.capture).await?;
                self.ledger.gap(resume, why);
                self.commit().await
            }
            Next::Limit(position) => {
                self.ledger.reach(position);
                self.commit().await
            }
            Next::Event(_) => Ok(()),
        }
    }

    async fn deliver(&mut self, batch: Arc<Batch>, feed: &mut Feed<'_>) -> Result<()> {
        self.check_number(batch.first());
        if !batch.first().last {
            return self.deliver_parts(batch, feed).await;
        }
        // Other agents write changes only as they are.
        let live = self.ledger.live_tables().filter(|_| !self.ledger.has_modes());
        feed.meanwhile(&batch, live.as_deref(), self.deliver_whole(&batch.pieces)).await
    }

    fn check_number(&mut self, piece: &Piece) {
        let header = piece.header;
        let is_checked = header.sequence > 0 && self.ledger.is_new(header.position);
        if let Some(expected) = self.ledger.next_sequence().filter(|next| is_checked && *next != header.sequence) {
            let why =
                format!("there is a gap in its numbers: transaction {} came where {expected} was due", header.sequence);
            self.ledger.lose(header.position, why);
        }
    }

    /// Gives the turn to the agent that has begun this batch.
    async fn deliver_begun(&mut self, batch: Arc<Batch>, ahead: Ahead, feed: &mut Feed<'_>) -> Result<()> {
        let live = self.ledger.live_tables().expect("only plain transactions have come since the batch was begun");
        feed.crew.take_back(self.sink.0.take().expect("an agent has the turn"));
        let (agent, held) = feed.meanwhile(&batch, Some(&live), ahead.take_turn()).await?;
        self.sink.0 = Some(agent);
        self.meters.ahead.add(1);
        let deliver = async {
            if let Some(held) = held {
                let (mut rest, mut is_held) = (batch.changes(&live), held.iter());
                rest.retain(|_| is_held.next() == Some(&true));
                // Out of order, neither a conflict nor its blame can be trusted.
                if self.sink.write(&rest, OnConflict::Stop).await.is_ok() {
                    match self
                        .complete(batch.last(), Written { changes: held.len() as u64, ..Written::default() })
                        .await
                    {
                        Err(fault) if fault.severity == Severity::Blocked => {}
                        outcome => return outcome,
                    }
                }
                self.start_over().await?;
            }
            self.meters.given_up.add(1);
            self.deliver_whole(&batch.pieces).await
        };
        feed.meanwhile(&batch, Some(&live), deliver).await
    }

    pub(super) async fn start_over(&mut self) -> Result<()> {
        self.sink.roll_back().await?;
        self.modes = Default::default();
        let (saved, terms) = (self.ledger.saved_sequence(), self.ledger.terms);
        self.ledger = self.sink.claim().await?;
        self.ledger.terms = terms;
        // Going on from here would step over what a crash of the destination has undone.
        if self.ledger.saved_sequence() != saved {
            return Err(Fault::passing("the destination has gone back to an earlier transaction"));
        }
        Ok(())
    }

    async fn deliver_whole(&mut self, pieces: &[Piece]) -> Result<()> {
        // A refused batch is cut up until the transaction to blame stands alone, with all before it delivered.
        let mut batches = vec![pieces];
        while let Some(batch) = batches.pop().filter(|_| !self.rewind) {
            let delivered = async {
                let mut written = Written::default();
                self.write(batch, &mut written).await?;
                Ok::<(), Box<Refused>>(self.complete(&batch[batch.len() - 1], written).await?)
            };
            let Err(refused) = delivered.await else { continue };
            let may_wait = self.may_wait_out(&refused.fault);
            if batch.len() == 1 && may_wait {
                self.wait_out(&refused.fault).await?;
                batches.push(batch);
                continue;
            } else if batch.len() == 1 || refused.fault.severity != Severity::Blocked && !may_wait {
                return self.mend_or_stop(&batch[0], *refused).await;
            }
            self.start_over().await?;
            let cut = refused.blamed.map_or(batch.len() / 2, |(piece, _)| piece);
            batches.extend(
                [&batch[cut + 1..], &batch[cut..=cut], &batch[..cut]].into_iter().filter(|part| !part.is_empty()),
            );
        }
        Ok(())
    }

    async fn deliver_parts(&mut self, mut parts: Arc<Batch>, feed: &mut Feed<'_>) -> Result<()> {
        let mut written = Written::default();
        loop {
            if let Err(refused) = feed.meanwhile(&parts, None, self.write(&parts.pieces, &mut written)).await {
                if self.may_wait_out(&refused.fault) {
                    self.rewind = true;
                    return self.wait_out(&refused.fault).await;
                }
                return self.mend_or_stop(parts.first(), *refused).await;
            }
            if parts.last().last {
                return match self.complete(parts.last(), written).await {
                    Ok(()) => Ok(()),
                    Err(fault) => Err(self.stop(parts.first(), *Box::from(fault)).await),
                };
            }
            self.reporter.wrote_parts();
            drop(parts);
            parts = match tokio::time::timeout(PART_WAIT, feed.next()).await {
                Ok(Ok(Next::Batch(next, _))) => next,
                Ok(Err(fault)) => return Err(fault),
                // The reader says Abandon before anything that is not the next part.
                Ok(Ok(Next::Event(_) | Next::Limit(_))) => return self.start_over().await,
                Err(_) => {
                    self.stalled = true;
                    return self.start_over().await;
                }
            };
        }
    }

    /// Commits what has been written, up to `last`.
    async fn complete(&mut self, last: &Piece, written: Written) -> Result<()> {
        check_held(&written.held)?;
        let (header, before) = (last.header, self.ledger.progress().sequence);
        if self.stream.orders.skip.contains(&header.sequence) {
            self.store.record_skip(&self.stream.id, &record(last, 0, Resolution::Skipped, None)).await?;
            tracing::warn!("{}: skipped transaction {}", self.stream.name(), header.sequence);
            if self.ledger.is_new(header.position) {
                self.ledger.count_skip();
            }
        }
        self.modes.refilled.clear();
        self.ledger.pass(last.resume, header.sequence, header.committed_at);
        for mut signal in written.signals {
            match &mut signal {
                Signal::Tables(tables) => tables.retain(|table| self.stream.selection.selects(table)),
                Signal::Break(_) => self.store.ask_for_routes(&self.stream.capture).await?,
                Signal::Gap(_, why) => tracing::warn!("{}: {why}, so the log lacks changes", self.stream.name()),
                _ => {}
            }
            self.ledger.signal(signal);
        }
        // Markers and loads are promises to others, and the store forgets orders that have been carried out.
        let is_routine =
            is_plain(last, &self.stream.orders) && self.ledger.phase() == Phase::Live && self.open_conflict.is_none();
        self.commit_with(if is_routine { Durability::Later } else { Durability::Now }).await?;
        self.meters
            .delivered(self.ledger.progress().sequence.saturating_sub(before), written.changes - written.versions);
        Ok(())
    }
}
