//! What becomes of a transaction that the destination has refused: a load, or a stop with its remedy.

use millrace_model::{Conflict, ConflictRecord, Fault, Header, Resolution, Result};
use millrace_wire::Piece;

use crate::{committer::Committer, delivery::Stream, store::Record};

/// What can get the stream past a refusal without a person.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Recovery {
    None,
    /// A load of this table, whose schema has drifted or whose rule has been changed further on.
    Reload(u32),
    /// A new description: a schema change was refused, and a changed rule lies ahead that may be the remedy.
    Redescribe,
}

/// A batch that was not delivered.
pub(super) struct Refused {
    pub fault: Fault,
    /// The piece to blame, and the change within it.
    pub blamed: Option<(usize, u64)>,
    pub conflict: Option<Conflict>,
    pub recovery: Recovery,
}

impl From<Fault> for Box<Refused> {
    fn from(fault: Fault) -> Self {
        Box::new(Refused::new(fault))
    }
}

pub(super) fn conflict_record(
    piece: &Piece,
    change: u64,
    resolution: Resolution,
    conflict: Option<Conflict>,
) -> ConflictRecord {
    let Header { sequence, position, .. } = piece.header;
    ConflictRecord { sequence, change, position: position.to_string(), resolution, conflict }
}

/// Makes `fault` say that only a forced load gets past it, which loses a history's or a procedure's changes.
pub(super) fn would_lose_changes(fault: Fault, stream: &str, alternative: Option<&str>) -> Fault {
    let run = alternative.map_or("Run".into(), |alternative| format!("{alternative}; or run"));
    let remedy = format!(
        "{run} `millrace resume {stream} --force` to load it again, without its changes from here up to that load."
    );
    Fault { can_force: true, ..fault.with_remedy(remedy) }
}

impl Refused {
    pub(super) fn new(fault: Fault) -> Self {
        Self { fault, blamed: None, conflict: None, recovery: Recovery::None }
    }

    /// After a recovery, the transaction is read again.
    pub(super) async fn recover_or_stop(self, committer: &mut Committer<'_>, piece: &Piece) -> Result<()> {
        let stream = committer.stream;
        let Header { position, sequence, .. } = piece.header;
        match self.recovery {
            Recovery::None => return Err(self.stop(stream, piece).await),
            Recovery::Redescribe => {
                committer.start_over().await?;
                committer.checkpoint.load().lose_track_of_schema(position);
            }
            Recovery::Reload(table) => {
                committer.start_over().await?;
                if committer.checkpoint.tables.get(table).is_none() {
                    return Err(self.stop(stream, piece).await);
                }
                let is_forced = stream.plan.orders.force == Some(sequence);
                if committer.records_changes(table) && !is_forced && !committer.has_outdated_rule(table) {
                    let alter = "Add, rename or retype the columns of its table at the destination as the source has, also any before_ ones";
                    let fault = would_lose_changes(self.fault, &stream.name(), Some(alter));
                    return Err(Self { fault, ..self }.stop(stream, piece).await);
                }
                tracing::warn!("{}: {}, and is loaded again", stream.name(), self.fault.cause);
                committer.checkpoint.load().reload_drifted(table, position);
            }
        }
        committer.needs_rewind = true;
        committer.commit().await
    }

    /// The fault that stops the stream at this transaction, with what an operator can do about it.
    pub(super) async fn stop(self, stream: &Stream, piece: &Piece) -> Fault {
        let Self { fault, blamed, conflict, .. } = self;
        let Header { position, sequence, .. } = piece.header;
        if !fault.is_blocked() || sequence == 0 {
            return fault;
        }
        if conflict.is_some() {
            let stopped = conflict_record(piece, blamed.map_or(0, |(_, change)| change), Resolution::Stopped, conflict);
            if let Err(store_fault) = stream.store.record(Record::Conflicts(&[stopped])).await {
                return store_fault;
            }
        }
        let name = stream.name();
        let skip = format!("`millrace skip {name} --sequence {sequence}`");
        let is_plain_conflict = fault.remedy.is_empty();
        let next_step = if is_plain_conflict {
            format!(
                "Run `millrace resume {name} --force` to make the row as it is at the source, or {skip} to pass over \
                 the whole transaction; or correct the row and run `millrace resume {name}`."
            )
        } else if fault.next_step.is_empty() {
            format!("Then `millrace resume {name}` goes on; or {skip} passes over the whole transaction.")
        } else {
            format!("{} Or {skip} passes over the whole transaction.", fault.next_step)
        };
        let can_force = fault.can_force || is_plain_conflict;
        let fault = Fault { can_force, sequence: Some(sequence), ..fault.with_next_step(next_step) };
        fault.context(format!("transaction {sequence} at position {position}"))
    }
}
