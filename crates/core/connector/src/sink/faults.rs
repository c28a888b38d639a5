//! The faults that every sink with tables can meet.

use millrace_model::{Code, Fault, FaultCode, Finding, TableName};

/// `keeper` is the key that has kept the rows or columns.
pub fn would_lose_rows(table: &TableName, keeper: &str) -> Fault {
    Fault::new(
        FaultCode::WouldLoseRows,
        format!("{table} must be loaded again, which would lose the rows or columns that {keeper} has kept"),
        format!("Save what you need, and run `millrace load` with --table {}.", table.shell_word()),
    )
}

pub fn has_rows_fault(stream: &str, tables: &[String]) -> Fault {
    let (shown, rest) = tables.split_at(tables.len().min(5));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    Fault::new(
        FaultCode::TableHasRows,
        format!(
            "the destination already has rows in {}{more}, which a first load does not overwrite",
            shown.join(", ")
        ),
        "Remove them.",
    )
    .with_next_step(format!(
        "Then run `millrace resume {stream}`; or run `millrace load {stream}` to replace them with the source's."
    ))
}

/// Like [`has_rows_fault`], before a stream has begun.
pub fn has_rows_finding(stream: &str, tables: &[String]) -> Option<Finding> {
    let cause = has_rows_fault(stream, tables).cause;
    let remedy =
        format!("Remove them; or, once the stream has stopped for them, run `millrace load {stream}` to replace them.");
    (!tables.is_empty()).then(|| Code::TableHasRows.finding(format!("{cause}. {remedy}")))
}

/// Two streams into one table would write each row twice, and a load would wipe the other's rows.
pub fn filled_twice(other: &str, table: &TableName) -> Fault {
    Fault::new(
        FaultCode::TableShared,
        format!("the stream {other} also fills {table} at this destination"),
        "Exclude the table from one of the two subscriptions, or give two sources the same source_column.",
    )
}

pub fn new_table_has_rows(table: &str) -> Fault {
    let fault = Fault::new(
        FaultCode::TableHasRows,
        format!("the source has a new table {table}, and the destination already has one with rows"),
        "Rename, drop or empty it there, or resume with --force to have its rows replaced.",
    );
    Fault { can_force: true, ..fault }
}

pub fn superseded() -> Fault {
    FaultCode::Superseded
        .fault("another process has taken over this stream, and has moved its checkpoint at the destination")
}
