//! What histories, procedures and append-only tables need beyond plain writes.

use std::sync::Arc;

use async_trait::async_trait;
use millrace_model::{Change, Fault, FaultCode, Result, RowSchema, TableName};

use super::WriteError;

/// The row that has the greatest values in two columns of integers.
pub struct LastRow {
    pub values: [i128; 2],
    /// How many rows have at least the value that was asked for in the first.
    pub rows_from: u64,
}

impl LastRow {
    /// In SQL that every database takes, and answers from an index on the first column. Names are quoted.
    pub fn query(table: &str, [first, second]: [String; 2], own_rows: &str, from: Option<i128>) -> String {
        let rows = format!("FROM {table} WHERE {own_rows}");
        let count = from.map_or("0".into(), |from| format!("(SELECT count(*) {rows} AND {first} >= {from})"));
        format!(
            "SELECT {first}, max({second}), {count} {rows} AND {first} = (SELECT max({first}) {rows}) GROUP BY {first}"
        )
    }

    pub fn read(table: &TableName, row: &[String]) -> Result<Self> {
        // A decimal column may show zeros after the point.
        let whole = |text: &String| match text.split_once('.') {
            Some((whole, zeros)) if zeros.bytes().all(|digit| digit == b'0') => whole.parse::<i128>().ok(),
            _ => text.parse().ok(),
        };
        match row.iter().map(whole).collect::<Option<Vec<_>>>().as_deref() {
            Some(&[first, second, count]) => Ok(Self { values: [first, second], rows_from: count as u64 }),
            _ => Err(Fault::new(
                FaultCode::AppendViolated,
                format!("the last row of {table} at the destination has no whole number for its position or length"),
                "Correct that row, or run `millrace load` for the table.",
            )),
        }
    }
}

/// `mismatch` says how the procedure that is there differs.
pub fn wrong_signature(procedure: &str, mismatch: Option<String>, arguments: &str) -> Fault {
    Fault::new(
        FaultCode::ProcedureDiffers,
        format!("the procedure {procedure} {} at the destination", mismatch.as_deref().unwrap_or("does not exist")),
        format!("Create it with the arguments ({arguments})."),
    )
}

/// Each of these methods joins the open transaction.
#[async_trait]
pub trait ModeSink: Send {
    /// Calls the procedure that each change's schema names, with its new values.
    async fn call(&mut self, calls: &[Change<'_>]) -> Result<(), Box<WriteError>>;

    /// The last of the stream's own rows, as they are now. `None` if there are none.
    async fn last_row(&mut self, table: &TableName, columns: [&str; 2], from: Option<i128>) -> Result<Option<LastRow>>;

    /// Gives these values to each of the stream's rows that lacks the first of them.
    async fn overwrite(&mut self, schema: &Arc<RowSchema>, values: &[(&str, &str)]) -> Result<()>;
}
