//! One transaction at the destination: it takes the changes and signals of a batch, or of a large transaction's parts.

mod signals;

use millrace_batch::Stamp;
use millrace_connector::{Durability, PublishAs, ResolvedConflict, Subject, Transactions, WriteError};
use millrace_model::{
    Change, Conflict, ConflictRecord, FaultCode, Position, Resolution, Result, Signal, printable, report::Phase,
    rule::Mode, settings::OnConflict,
};
use millrace_wire::{Item, Piece};

use super::{
    batch::is_plain,
    refusal::{Recovery, Refused, conflict_record},
};
use crate::{committer::Committer, modes::write_in_modes, store::Record, verifier::Verifier};

pub(super) struct Writer<'w, 'a> {
    committer: &'w mut Committer<'a>,
    verifier: &'w mut Verifier,
    /// How many changes have been written.
    changes: u64,
    /// How many of those were a merging sink's bookkeeping.
    bookkeeping: u64,
    /// How many items of the source's open transaction have been read.
    items: u64,
    /// The signals that count once that transaction has been passed.
    deferred: Vec<Signal>,
    /// Once `ddl = "stop"` has held a statement back, the rest of the transaction is read only for more of them.
    held_statements: Vec<String>,
    /// The tables whose rows the transaction brings anew.
    refilled: Vec<u32>,
    /// Consumers see the source's open transaction.
    is_published: bool,
}

/// The changes that are written in one call.
struct Run<'p> {
    changes: Vec<Change<'p>>,
    /// The index of each piece's first change.
    starts: Vec<usize>,
    /// One for each change, if any table has a mode.
    stamps: Option<Vec<Stamp>>,
}

fn resolution(conflict: &Conflict, on_conflict: OnConflict) -> Resolution {
    match (&conflict.contest, on_conflict) {
        (Some(contest), _) if contest.incoming_wins => Resolution::Applied,
        (Some(_), _) => Resolution::Discarded,
        (None, OnConflict::Force) => Resolution::Forced,
        (None, _) => Resolution::Ignored,
    }
}

impl<'w, 'a> Writer<'w, 'a> {
    pub(super) fn new(committer: &'w mut Committer<'a>, verifier: &'w mut Verifier) -> Self {
        Self::after(0, committer, verifier)
    }

    /// For a transaction in which so many plain changes have been written already.
    pub(super) fn after(changes: u64, committer: &'w mut Committer<'a>, verifier: &'w mut Verifier) -> Self {
        Self {
            committer,
            verifier,
            changes,
            bookkeeping: 0,
            items: 0,
            deferred: Vec::new(),
            held_statements: Vec::new(),
            refilled: Vec::new(),
            is_published: false,
        }
    }

    fn orders(&self) -> &'a millrace_model::report::Orders {
        &self.committer.stream.plan.orders
    }

    pub(super) async fn write(&mut self, pieces: &[Piece]) -> Result<(), Box<Refused>> {
        if !self.committer.checkpoint.policy.has_consumers() {
            return self.write_items(pieces).await;
        }
        for (index, piece) in pieces.iter().enumerate() {
            self.publish(piece).await.map_err(|refused| Refused { blamed: Some((index, 0)), ..*refused })?;
        }
        Ok(())
    }

    /// Consumers get each transaction under its number. Once changes are lost they get none, and so see the gap.
    async fn publish(&mut self, piece: &Piece) -> Result<(), Box<Refused>> {
        let header = piece.header;
        if piece.first {
            let checkpoint = &self.committer.checkpoint;
            let refills =
                || piece.has_signal && piece.items().any(|item| matches!(item, Item::Signal(Signal::Refill(_))));
            let is_whole = checkpoint.phase() != Phase::Lost || refills();
            self.is_published =
                header.sequence > 0 && is_whole && !checkpoint.progress.takeover.covers(header.position);
            let publish_as =
                if self.orders().skip.contains(&header.sequence) { PublishAs::Skipped } else { PublishAs::First };
            if self.is_published
                && let Some(consumers) = self.committer.sink.consumers()
            {
                consumers.begin(header, publish_as);
            }
        }
        if self.is_published || piece.has_signal {
            self.write_items(std::slice::from_ref(piece)).await?;
        }
        if let Some(consumers) = self.committer.sink.consumers() {
            self.committer.reporter.add_notes(consumers.take_notes());
            if piece.last && self.is_published {
                consumers.end()?;
            }
        }
        Ok(())
    }

    /// Writes the changes that count, and takes in the signals among them.
    async fn write_items(&mut self, pieces: &[Piece]) -> Result<(), Box<Refused>> {
        let is_unpublished = self.committer.checkpoint.policy.has_consumers() && !self.is_published;
        let is_skipped = is_unpublished || self.orders().skip.contains(&pieces[0].header.sequence);
        let mut run = Run {
            changes: Vec::with_capacity(pieces.iter().map(|piece| piece.change_count).sum()),
            starts: Vec::with_capacity(pieces.len()),
            stamps: self.committer.checkpoint.has_modes().then(Vec::new),
        };
        for piece in pieces {
            let header = piece.header;
            let committed_items = self.committer.checkpoint.progress.log.committed_items(header.position);
            run.starts.push(run.changes.len());
            if piece.first {
                self.items = 0;
            }
            for item in piece.items() {
                self.items += 1;
                match item {
                    Item::Change(_) | Item::Signal(Signal::Schema(_) | Signal::Failure(_))
                        if self.items <= committed_items => {}
                    Item::Change(change) if !is_skipped && self.admits(&change, header.position) => {
                        run.changes.push(change);
                        if let Some(stamps) = &mut run.stamps {
                            let committed_at = Some(header.committed_at);
                            stamps.push(Stamp { sequence: header.sequence, order: self.items, committed_at });
                        }
                    }
                    // Only one transaction is in a batch that has a signal.
                    Item::Signal(signal) if self.committer.checkpoint.progress.log.is_new(header.position) => {
                        self.write_run(pieces, &run, false).await?;
                        self.take_signal(signal, header).await?;
                        run.changes.clear();
                        run.starts.fill(0);
                        run.stamps = self.committer.checkpoint.has_modes().then(Vec::new);
                    }
                    _ => {}
                }
            }
            if piece.last && piece.change_count > 0 {
                self.committer.checkpoint.progress.takeover.wrote(header.position);
            }
        }
        self.write_run(pieces, &run, pieces[pieces.len() - 1].last).await
    }

    fn admits(&mut self, change: &Change<'_>, position: Position) -> bool {
        let Committer { sink, checkpoint, .. } = &mut *self.committer;
        let merging = if checkpoint.policy.has_local_writes { sink.merging() } else { None };
        let is_due = match merging.map_or(Subject::Row, |merging| merging.subject(change)) {
            Subject::Row => checkpoint.admits(change.schema.table, position),
            Subject::AboutTable(table) => checkpoint.admits(table, position),
            Subject::AboutStream => checkpoint.progress.log.is_new(position),
        };
        is_due && !checkpoint.progress.takeover.covers_change(change, position)
    }

    async fn send(
        &mut self,
        pieces: &[Piece],
        run: &Run<'_>,
        is_last: bool,
        on_conflict: OnConflict,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        let Run { changes, starts, stamps } = run;
        if let Some(merging) = self.committer.sink.merging() {
            let starts = starts.iter().zip(pieces).map(|(start, piece)| (*start, piece.header.position)).collect();
            let is_part = !is_last || !pieces[0].first || pieces[0].has_signal;
            self.bookkeeping += changes.iter().filter(|change| merging.subject(change) != Subject::Row).count() as u64;
            return merging.merge(changes, &Transactions { starts, is_part, is_last }, on_conflict).await;
        }
        let Some(stamps) = stamps else { return self.committer.sink.write(changes, on_conflict).await };
        let checkpoint = &self.committer.checkpoint;
        let unchecked = checkpoint.tables.ids(|entry| {
            let id = entry.table.id;
            entry.table.mode() == Mode::Append
                && (self.refilled.contains(&id) || self.verifier.will_repair(checkpoint, id))
        });
        write_in_modes(self.committer, changes, stamps, on_conflict, &unchecked).await
    }

    async fn write_run(&mut self, pieces: &[Piece], run: &Run<'_>, is_last: bool) -> Result<(), Box<Refused>> {
        if !self.held_statements.is_empty() {
            return Ok(());
        }
        let plan = &self.committer.stream.plan;
        let earlier = self.changes;
        let locate = |index: usize| {
            let piece = run.starts.partition_point(|start| *start <= index) - 1;
            let is_whole = pieces[piece].first && pieces[piece].last;
            (piece, earlier + (if is_whole { index - run.starts[piece] } else { index }) as u64)
        };
        let is_forced = plan.orders.force == Some(pieces[0].header.sequence);
        let rule = if is_forced { OnConflict::Force } else { plan.settings.on_conflict };
        // A conflict in a table that is about to be repaired is passed over. One in another table can still stop the stream.
        let checkpoint = &self.committer.checkpoint;
        let will_be_repaired = |change: &Change<'_>| self.verifier.will_repair(checkpoint, change.schema.table);
        let is_lenient = self.verifier.repairs_any(checkpoint)
            && (rule != OnConflict::Force || run.changes.iter().all(will_be_repaired));
        let on_conflict = if is_lenient { OnConflict::Ignore } else { rule };

        let resolved = self.send(pieces, run, is_last, on_conflict).await.map_err(|error| {
            let WriteError { fault, change, conflict, schema_drift } = *error;
            let table = change.map(|index| run.changes[index].schema.table);
            let outdated = table.filter(|table| fault.is_blocked() && self.committer.has_outdated_rule(*table));
            let recovery = schema_drift.or(outdated).map_or(Recovery::None, Recovery::Reload);
            Refused { fault, blamed: change.map(locate), conflict, recovery }
        })?;

        let mut for_repair = Vec::new();
        let mut records = Vec::new();
        for ResolvedConflict { change, conflict } in resolved {
            let table = run.changes[change].schema.table;
            let (piece, index) = locate(change);
            if conflict.contest.is_none() && is_lenient && self.verifier.will_repair(&self.committer.checkpoint, table)
            {
                for_repair.push((table, conflict));
            } else if conflict.contest.is_none() && rule == OnConflict::Stop {
                let refused = Refused::new(FaultCode::RowConflict.fault(conflict.describe()));
                return Err(Refused { blamed: Some((piece, index)), conflict: Some(conflict), ..refused }.into());
            } else {
                records.push(conflict_record(
                    &pieces[piece],
                    index,
                    resolution(&conflict, on_conflict),
                    Some(conflict),
                ));
            }
        }
        for (table, conflict) in for_repair {
            self.verifier.leave_to_repair(self.committer, table, &conflict).await?;
        }
        self.record_conflicts(&records).await?;
        if plan.row_rules.dry_run {
            for change in &run.changes {
                self.committer.checkpoint.progress.counts.get_or_insert_default().add(change.op);
            }
        }
        self.changes += run.changes.len() as u64;
        Ok(())
    }

    async fn record_conflicts(&mut self, records: &[ConflictRecord]) -> Result<()> {
        let Some(conflict) = records.first().and_then(|first| first.conflict.as_ref()) else { return Ok(()) };
        let stream = self.committer.stream;
        let line = format!(
            "{}: settled {} conflicts; the first: {}",
            stream.name(),
            records.len(),
            printable(&conflict.describe())
        );
        // Where the destination takes writes of its own, conflicts are routine.
        match conflict.contest {
            Some(_) => tracing::debug!("{line}"),
            None => tracing::warn!("{line}"),
        }
        stream.store.record(Record::Conflicts(records)).await?;
        self.committer.meters.conflicts.add(records.len() as u64);
        Ok(())
    }

    /// Commits what has been written, with a checkpoint after `last`.
    pub(super) async fn commit(self, last: &Piece) -> Result<()> {
        signals::check_held(&self.held_statements)?;
        let committer = self.committer;
        let stream = committer.stream;
        let header = last.header;
        let before = committer.checkpoint.sequence();
        let log = &mut committer.checkpoint.progress.log;
        if stream.plan.orders.skip.contains(&header.sequence) {
            stream.store.record(Record::Skip(&conflict_record(last, 0, Resolution::Skipped, None))).await?;
            tracing::warn!("{}: skipped transaction {}", stream.name(), header.sequence);
            log.skipped += u64::from(log.is_new(header.position));
        }
        log.pass(last.resume, header.sequence, header.committed_at);
        for mut signal in self.deferred {
            match &mut signal {
                Signal::Tables(tables) => tables.retain(|table| stream.plan.selection.selects(table)),
                Signal::Break(_) => stream.store.request_routes().await?,
                Signal::Gap(_, why) => tracing::warn!("{}: {why}, so the log lacks changes", stream.name()),
                _ => {}
            }
            committer.checkpoint.signal(signal);
        }
        // Markers and loads are promises to others, and the store forgets orders that have been carried out.
        let is_routine = is_plain(last, &stream.plan.orders) && committer.is_routine();
        committer.commit_with(if is_routine { Durability::Later } else { Durability::Now }).await?;
        committer
            .meters
            .delivered(committer.checkpoint.sequence().saturating_sub(before), self.changes - self.bookkeeping);
        Ok(())
    }
}
