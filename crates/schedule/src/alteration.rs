//! What every database does about a schema change, and why it may refuse a load.

use millrace_model::{Code, Fault, Finding, TableName, definitions::Ddl};

use crate::Consent;

/// What becomes of a change to one object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Treatment {
    Make,
    /// It stops the stream, unless the destination has it already.
    Stop,
    /// It is recorded as made.
    Assume,
    Ignore,
}

impl Treatment {
    /// A description has no `consent`, and stops nothing.
    pub fn of(rule: Ddl, consent: Option<Consent>) -> Self {
        match (rule, consent) {
            (_, Some(Consent::Skipped | Consent::Had)) | (Ddl::Stop, Some(Consent::Resumed)) => Treatment::Assume,
            (Ddl::Apply | Ddl::Keep, _) | (Ddl::Stop, Some(Consent::Forced)) => Treatment::Make,
            (Ddl::Stop, Some(Consent::None)) => Treatment::Stop,
            (Ddl::Stop | Ddl::Ignore, _) => Treatment::Ignore,
        }
    }
}

/// `keeper` is the key that has kept them.
pub fn would_lose_rows(table: &TableName, keeper: &str) -> Fault {
    Fault::blocked(
        format!("{table} must be loaded again, which would lose the rows or columns that {keeper} has kept"),
        format!("Save what you need, and run `millrace load` with --table {}.", table.shell_word()),
    )
}

pub fn has_rows_fault(stream: &str, tables: &[String]) -> Fault {
    let (shown, rest) = tables.split_at(tables.len().min(5));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    Fault::blocked(
        format!(
            "the destination already has rows in {}{more}, which a first load does not overwrite",
            shown.join(", ")
        ),
        format!(
            "To replace them with the source's, run `millrace load {stream}`; or remove them and run `millrace resume {stream}`."
        ),
    )
}

/// The same before a stream has begun.
pub fn has_rows_finding(stream: &str, tables: &[String]) -> Option<Finding> {
    let cause = has_rows_fault(stream, tables).cause;
    let remedy =
        format!("Remove them; or, once the stream has stopped for them, run `millrace load {stream}` to replace them.");
    (!tables.is_empty()).then(|| Code::TableHasRows.finding(format!("{cause}. {remedy}")))
}

/// Two streams into one table would write each row twice, and a load would wipe the other's rows.
pub fn filled_twice(other: &str, table: &TableName) -> Fault {
    Fault::setup(
        format!("the stream {other} also fills {table} at this destination"),
        "Exclude the table from one of the two subscriptions, or give two sources the same source_column.",
    )
}

pub fn new_table_has_rows(table: &str) -> Fault {
    let fault = Fault::blocked(
        format!("the source has a new table {table}, and the destination already has one with rows"),
        "Rename, drop or empty it there, or resume with --force to have its rows replaced.",
    );
    Fault { can_force: true, ..fault }
}
