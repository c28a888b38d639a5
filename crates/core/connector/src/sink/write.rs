//! What comes of writing changes.

use millrace_model::{Conflict, Fault};

/// A conflict that `force` or `ignore` settled.
#[derive(Debug)]
pub struct ResolvedConflict {
    /// The change's index in the changes that were written.
    pub change: usize,
    pub conflict: Conflict,
}

/// Why changes were not written.
#[derive(Debug)]
pub struct WriteError {
    pub fault: Fault,
    /// The index of the change to blame, if known.
    pub change: Option<usize>,
    pub conflict: Option<Conflict>,
    /// A table whose rows show a schema change that nothing has announced. Loading it repairs that.
    pub schema_drift: Option<u32>,
}

impl WriteError {
    pub fn of_change(fault: Fault, change: usize) -> Box<Self> {
        Box::new(Self { fault, change: Some(change), conflict: None, schema_drift: None })
    }
}

/// The outcome of changes that begin at `start` among others.
pub fn at_offset(
    written: Result<Vec<ResolvedConflict>, Box<WriteError>>,
    start: usize,
) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
    match written {
        Ok(settled) => Ok(settled
            .into_iter()
            .map(|resolved| ResolvedConflict { change: start + resolved.change, ..resolved })
            .collect()),
        Err(refusal) => Err(Box::new(WriteError { change: refusal.change.map(|change| start + change), ..*refusal })),
    }
}

impl From<Fault> for Box<WriteError> {
    fn from(fault: Fault) -> Self {
        Box::new(WriteError { fault, change: None, conflict: None, schema_drift: None })
    }
}
