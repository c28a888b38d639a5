//! Hands the changes and signals of a batch, or of a large transaction's part, to the sink.

use millrace_model::{
    Change, Conflict, ConflictRecord, Fault, Resolution, Result, Severity, Signal, definitions::OnConflict, peer::Role,
    printable, report::Phase,
};
use millrace_schedule::{Refusal, Settled, Showing, Stamp, peer::Arrivals};
use millrace_wire::{Item, Piece};

use super::{
    Delivery,
    refusals::{Refused, record},
    signals::check_held,
};

/// What has been written of a batch, or of a large transaction.
#[derive(Default)]
pub(super) struct Written {
    pub changes: u64,
    /// Those of them that are a peer group's own.
    pub versions: u64,
    /// Those of the open transaction that have been read.
    pub items: u64,
    /// Those that count once it has been passed.
    pub signals: Vec<Signal>,
    /// Once a statement is held back, the rest of the transaction is read only for more of them.
    pub held: Vec<String>,
    /// Consumers see the open transaction.
    pub is_shown: bool,
}

fn resolution(settled: &Conflict, on_conflict: OnConflict) -> Resolution {
    match (&settled.contest, on_conflict) {
        (Some(contest), _) if contest.incoming_wins => Resolution::Applied,
        (Some(_), _) => Resolution::Discarded,
        (None, OnConflict::Force) => Resolution::Forced,
        (None, _) => Resolution::Ignored,
    }
}

impl Delivery<'_> {
    pub(super) async fn write(&mut self, pieces: &[Piece], written: &mut Written) -> Result<(), Box<Refused>> {
        if !self.ledger.terms.journal {
            return self.write_items(pieces, written).await;
        }
        for (index, piece) in pieces.iter().enumerate() {
            let blame = |refused: Box<Refused>| Refused { blamed: Some((index, 0)), ..*refused };
            self.publish(piece, written).await.map_err(blame)?;
        }
        Ok(())
    }

    /// Consumers get each transaction under its number. Once changes are lost they get none, and so see the gap.
    async fn publish(&mut self, piece: &Piece, written: &mut Written) -> Result<(), Box<Refused>> {
        let header = piece.header;
        if piece.first {
            let refills =
                || piece.has_signal && piece.items().any(|item| matches!(item, Item::Signal(Signal::Refill(_))));
            let is_whole = self.ledger.phase() != Phase::Lost || refills();
            written.is_shown = header.sequence > 0 && is_whole && !self.ledger.has_had(header.position);
            let showing =
                if self.stream.orders.skip.contains(&header.sequence) { Showing::Skipped } else { Showing::First };
            self.sink
                .journal()
                .filter(|_| written.is_shown)
                .into_iter()
                .for_each(|journal| journal.begin(header, showing));
        }
        if written.is_shown || piece.has_signal {
            self.write_items(std::slice::from_ref(piece), written).await?;
        }
        self.reporter.add_notes(self.sink.journal().map(|journal| journal.take_notes()).unwrap_or_default());
        Ok(self.sink.journal().filter(|_| piece.last && written.is_shown).map_or(Ok(()), |journal| journal.end())?)
    }

    /// Writes the changes that count, and takes in the signals among them.
    async fn write_items(&mut self, pieces: &[Piece], written: &mut Written) -> Result<(), Box<Refused>> {
        let is_skipped = self.stream.orders.skip.contains(&pieces[0].header.sequence)
            || self.ledger.terms.journal && !written.is_shown;
        let mut changes: Vec<Change<'_>> = Vec::with_capacity(pieces.iter().map(|piece| piece.change_count).sum());
        let (mut starts, mut stamps) = (Vec::with_capacity(pieces.len()), self.ledger.has_modes().then(Vec::new));
        for piece in pieces {
            let (header, had) = (piece.header, self.ledger.items_had(piece.header.position));
            starts.push(changes.len());
            written.items = if piece.first { 0 } else { written.items };
            for item in piece.items() {
                written.items += 1;
                match item {
                    Item::Change(_) | Item::Signal(Signal::Schema(_) | Signal::Failure(_)) if written.items <= had => {}
                    Item::Change(change)
                        if !is_skipped
                            && self.admits(&change, piece)
                            && !self.ledger.has_had_change(&change, piece.header.position) =>
                    {
                        changes.push(change);
                        let stamp = Stamp {
                            sequence: header.sequence,
                            order: written.items,
                            committed_at: Some(header.committed_at),
                        };
                        stamps.iter_mut().for_each(|stamps| stamps.push(stamp));
                    }
                    // Only one transaction is in a batch that has a signal.
                    Item::Signal(signal) if self.ledger.is_new(piece.header.position) => {
                        let earlier = std::mem::take(&mut changes);
                        self.write_changes(pieces, &starts, &earlier, stamps.take(), false, written).await?;
                        starts.fill(0);
                        let taken = self.take_signal(signal, header, written.items - 1, &mut written.held).await;
                        stamps = self.ledger.has_modes().then(Vec::new);
                        written.signals.extend(taken.or_else(|fault| check_held(&written.held).and(Err(fault)))?);
                    }
                    _ => {}
                }
            }
            if piece.last && piece.change_count > 0 {
                self.ledger.wrote(piece.header.position);
            }
        }
        self.write_changes(pieces, &starts, &changes, stamps, pieces[pieces.len() - 1].last, written).await
    }

    fn admits(&self, change: &Change<'_>, piece: &Piece) -> bool {
        let table = if self.ledger.terms.is_member { Role::table(change) } else { Some(change.shape.table) };
        let position = piece.header.position;
        table.map_or(self.ledger.is_new(position), |table| self.ledger.admits(table, position))
    }

    /// `starts` has the index of each piece's first change. There are `stamps` if any table has a mode.
    async fn write_changes(
        &mut self,
        pieces: &[Piece],
        starts: &[usize],
        changes: &[Change<'_>],
        stamps: Option<Vec<Stamp>>,
        is_last: bool,
        written: &mut Written,
    ) -> Result<(), Box<Refused>> {
        if !written.held.is_empty() {
            return Ok(());
        }
        let (orders, sequence, earlier) = (&self.stream.orders, pieces[0].header.sequence, written.changes);
        let locate = |index: usize| {
            let piece = starts.partition_point(|start| *start <= index) - 1;
            let is_whole = pieces[piece].first && pieces[piece].last;
            (piece, earlier + (if is_whole { index - starts[piece] } else { index }) as u64)
        };
        let policy = if orders.force == Some(sequence) { OnConflict::Force } else { self.stream.settings.on_conflict };
        // A conflict in a table that is about to be mended is passed over. One in another table can still stop the stream.
        let is_lenient = self.mends_any()
            && (policy != OnConflict::Force || changes.iter().all(|change| self.will_be_mended(change.shape.table)));
        let on_conflict = if is_lenient { OnConflict::Ignore } else { policy };
        let settled = match (stamps, self.sink.member()) {
            (_, Some(member)) => {
                let starts = starts.iter().zip(pieces).map(|(start, piece)| (*start, piece.header.position)).collect();
                let is_part = !is_last || !pieces[0].first || pieces[0].has_signal;
                written.versions += changes.iter().filter(|change| Role::of(change) != Role::Row).count() as u64;
                member.merge(changes, &Arrivals { starts, is_part, is_last }, on_conflict).await
            }
            (Some(stamps), None) => self.write_in_modes(changes, &stamps, on_conflict).await,
            (None, None) => self.sink.write(changes, on_conflict).await,
        };
        let settled = settled.map_err(|refusal| {
            let Refusal { fault, change, conflict, misfit } = *refusal;
            let outdated = change.map(|at| changes[at].shape.table).filter(|table| self.is_outdated(*table));
            let misfit = misfit.or(outdated.filter(|_| fault.severity == Severity::Blocked));
            Refused { fault, blamed: change.map(locate), conflict, misfit }
        })?;
        let (mut left, mut others) = (Vec::new(), Vec::new());
        for own in settled {
            if own.conflict.contest.is_some() {
                others.push(own);
                continue;
            }
            let table = changes[own.change].shape.table;
            match is_lenient && self.will_be_mended(table) {
                true => left.push((table, own.conflict)),
                false if policy == OnConflict::Stop => {
                    let (fault, blamed) = (Fault::blocked(own.conflict.describe(), ""), Some(locate(own.change)));
                    return Err(Refused { fault, blamed, conflict: Some(own.conflict), misfit: None }.into());
                }
                false => others.push(own),
            }
        }
        for (table, conflict) in left {
            self.leave_to_mending(table, &conflict).await?;
        }
        let as_record = |Settled { change, conflict }| {
            let (piece, change) = locate(change);
            record(&pieces[piece], change, resolution(&conflict, on_conflict), Some(conflict))
        };
        self.record_settled(&others.into_iter().map(as_record).collect::<Vec<_>>()).await?;
        if self.stream.shaping.dry_run {
            changes.iter().for_each(|change| self.ledger.counts().add(change.op));
        }
        written.changes += changes.len() as u64;
        Ok(())
    }

    async fn record_settled(&mut self, records: &[ConflictRecord]) -> Result<()> {
        let Some(conflict) = records.first().and_then(|first| first.conflict.as_ref()) else { return Ok(()) };
        let (name, count, first) = (self.stream.name(), records.len(), printable(&conflict.describe()));
        // Between members they are routine.
        match conflict.contest {
            Some(_) => tracing::debug!("{name}: settled {count} conflicts; the first: {first}"),
            None => tracing::warn!("{name}: settled {count} conflicts; the first: {first}"),
        }
        self.store.record_conflicts(&self.stream.id, records).await?;
        self.meters.conflicts.add(count as u64);
        Ok(())
    }
}
