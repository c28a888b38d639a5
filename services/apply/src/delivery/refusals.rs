//! What becomes of a transaction that the destination has refused: a load, or a stop with its remedy.

use millrace_model::{Conflict, ConflictRecord, Fault, Resolution, Result, Severity};
use millrace_wire::Piece;

use super::Delivery;

/// A batch that was not delivered.
pub(super) struct Refused {
    pub fault: Fault,
    /// The piece to blame, and the change within it.
    pub blamed: Option<(usize, u64)>,
    pub conflict: Option<Conflict>,
    pub misfit: Option<u32>,
}

impl From<Fault> for Box<Refused> {
    fn from(fault: Fault) -> Self {
        Box::new(Refused { fault, blamed: None, conflict: None, misfit: None })
    }
}

pub(super) fn record(piece: &Piece, change: u64, resolution: Resolution, conflict: Option<Conflict>) -> ConflictRecord {
    ConflictRecord {
        sequence: piece.header.sequence,
        change,
        position: piece.header.position.to_string(),
        resolution,
        conflict,
    }
}

impl Delivery<'_> {
    /// A table that has changed its form unannounced, or whose rule has, is loaded, and the transaction is read again without it.
    pub(super) async fn mend_or_stop(&mut self, piece: &Piece, refused: Refused) -> Result<()> {
        if std::mem::take(&mut self.has_refused_outdated) && !self.ledger.terms.relayed {
            self.start_over().await?;
            self.ledger.lose_track_of_schema(piece.header.position);
            self.rewind = true;
            return self.commit().await;
        }
        let Some(table) = refused.misfit else { return Err(self.stop(piece, refused).await) };
        self.start_over().await?;
        if self.ledger.table(table).is_none() {
            return Err(self.stop(piece, refused).await);
        }
        let is_forced = self.stream.orders.force == Some(piece.header.sequence);
        if self.needs_each_change(table) && !is_forced && !self.is_outdated(table) {
            let by_hand = "Add, rename or retype the columns of its table at the destination as the source has, also any before_ ones";
            let fault = self.would_lose_changes(refused.fault.cause, Some(by_hand));
            return Err(self.stop(piece, Refused { fault, ..refused }).await);
        }
        tracing::warn!("{}: {}, and is loaded again", self.stream.name(), refused.fault.cause);
        self.ledger.give_up(table, piece.header.position);
        self.rewind = true;
        self.commit().await
    }

    /// Whether it is a history or a procedure, to which a load cannot bring back the changes that it has missed.
    pub(super) fn needs_each_change(&self, table: u32) -> bool {
        self.ledger.terms.has_tables && self.ledger.table(table).is_some_and(|entry| !entry.table.mode().is_copy())
    }

    pub(super) fn would_lose_changes(&self, cause: String, by_hand: Option<&str>) -> Fault {
        let run = by_hand.map_or("Run".into(), |by_hand| format!("{by_hand}; or run"));
        let remedy = format!(
            "{run} `millrace resume {} --force` to load it again, without its changes from here up to that load.",
            self.stream.name()
        );
        Fault { can_force: true, ..Fault::blocked(cause, remedy) }
    }

    /// The fault that stops the stream at this transaction, with what an operator can do about it.
    pub(super) async fn stop(&mut self, piece: &Piece, refused: Refused) -> Fault {
        let (Refused { fault, blamed, conflict, .. }, header, name) = (refused, piece.header, self.stream.name());
        if fault.severity != Severity::Blocked || header.sequence == 0 {
            return fault;
        }
        if conflict.is_some() {
            let stopped = record(piece, blamed.map_or(0, |(_, change)| change), Resolution::Stopped, conflict);
            if let Err(store_fault) = self.store.record_conflicts(&self.stream.id, &[stopped]).await {
                return store_fault;
            }
        }
        let skip = format!("`millrace skip {name} --sequence {}`", header.sequence);
        let remedy = match fault.remedy.as_str() {
            "" => format!(
                "Run `millrace resume {name} --force` to make the row as it is at the source, or {skip} to pass over \
                 the whole transaction; or mend the row and run `millrace resume {name}`."
            ),
            own => format!("{own} Then `millrace resume {name}` goes on; or {skip} passes over the whole transaction."),
        };
        let can_force = fault.can_force || fault.held || fault.remedy.is_empty();
        let fault = Fault { remedy, can_force, sequence: Some(header.sequence), ..fault };
        fault.context(format!("transaction {} at position {}", header.sequence, header.position))
    }
}
