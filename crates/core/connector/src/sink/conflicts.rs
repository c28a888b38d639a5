//! What every database does about a row that is there, or missing, against expectation.

use millrace_model::{Change, Conflict, ConflictKind, Fault, FaultCode, Op, Value, settings::OnConflict};

use crate::WriteError;

/// Where a rule has left rows there or missing, meeting that is no conflict.
pub fn is_expected(change: &Change<'_>, kind: ConflictKind) -> bool {
    match kind {
        ConflictKind::RowExists => change.schema.omissions.keeps_rows,
        ConflictKind::RowMissing => change.schema.omissions.lacks_rows,
        ConflictKind::RowChanged | ConflictKind::UniqueClash | ConflictKind::ParentMissing | ConflictKind::Refused => {
            false
        }
    }
}

/// How this change is to be written.
pub fn treatment(change: &Change<'_>, on_conflict: OnConflict) -> OnConflict {
    match change.op {
        Op::Update | Op::Delete if is_expected(change, ConflictKind::RowMissing) => OnConflict::Ignore,
        Op::Insert if is_expected(change, ConflictKind::RowExists) => OnConflict::Force,
        Op::Update if is_expected(change, ConflictKind::RowExists) && change.old.is_some() => OnConflict::Force,
        _ => on_conflict,
    }
}

/// The columns whose values the source did not log again.
pub fn unchanged(change: &Change<'_>) -> Vec<usize> {
    change.new_values().enumerate().filter(|(_, value)| *value == Value::Unchanged).map(|(column, _)| column).collect()
}

/// Gives back a conflict that `on_conflict` has settled.
pub fn settle(
    change: &Change<'_>,
    conflict: Conflict,
    on_conflict: OnConflict,
    stream: &str,
) -> Result<Conflict, Box<WriteError>> {
    let cannot_be_forced = conflict.kind == ConflictKind::RowMissing && !unchanged(change).is_empty();
    let fault = match on_conflict {
        OnConflict::Stop | OnConflict::Force if cannot_be_forced => Fault::new(
            FaultCode::RowConflict,
            format!("{}, and the source did not log its large values again", conflict.describe()),
            format!(
                "It cannot be forced: run `millrace load {stream} --table {}`, or put the row back.",
                change.schema.name.shell_word()
            ),
        ),
        OnConflict::Stop => Fault::new(FaultCode::RowConflict, conflict.describe(), ""),
        OnConflict::Force | OnConflict::Ignore => return Ok(conflict),
    };
    Err(Box::new(WriteError { fault, change: None, conflict: Some(conflict), schema_drift: None }))
}
