//! Values from a topic whose columns nobody has declared. What they mean depends on the destination's column.

use std::sync::Arc;

use foldhash::HashMap;
use millrace_connector::{ResolvedConflict, WriteError};
use millrace_formats::transaction::reinterpret;
use millrace_model::{
    Change, ColumnSchema, Fault, FaultCode, Result, Row, RowSchema, RowWriter, Value, settings::OnConflict,
};
use millrace_postgres_client::Explain;

use super::catalog::TargetTable;
use crate::plans::Writer;

fn is_guessed(column: &ColumnSchema) -> bool {
    column.type_modifier == ColumnSchema::GUESSED
}

fn converted(row: Row<'_>, schema: &RowSchema, table: Option<&TargetTable>) -> Result<RowWriter> {
    let mut out = RowWriter::default();
    for (value, sent) in row.values().zip(&schema.columns) {
        let text = match value.text().zip(table.filter(|_| is_guessed(sent)).and_then(|table| table.column(&sent.name)))
        {
            Some((text, column)) => reinterpret(sent.type_id, text, &column.base_type).map_err(|expected| {
                Fault::new(
                    FaultCode::ValueUnfit,
                    format!("the column {} of {} takes {expected}", sent.name, schema.name),
                    "Change that column's type at the destination.",
                )
            })?,
            None => None,
        };
        out.push(text.as_ref().map_or(value, |text| Value::Text(text.as_bytes())));
    }
    Ok(out)
}

pub(super) async fn write_with_guessed_types(
    writer: &mut Writer,
    changes: &[Change<'_>],
    on_conflict: OnConflict,
) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
    let mut tables: HashMap<u32, Option<TargetTable>> = HashMap::default();
    for RowSchema { table, name, .. } in
        changes.iter().map(|change| &**change.schema).filter(|schema| schema.columns.iter().any(is_guessed))
    {
        if !tables.contains_key(table) {
            tables.insert(*table, writer.connection.describe(name).await.doing("describe a table at the destination")?);
        }
    }
    if tables.is_empty() {
        return writer.write_changes(changes, on_conflict).await;
    }
    let mut rows = Vec::with_capacity(changes.len());
    for (index, change) in changes.iter().enumerate() {
        let table = tables.get(&change.schema.table).and_then(Option::as_ref);
        let convert =
            |row: Option<Row<'_>>| row.map(|row| converted(row, Arc::as_ref(change.schema), table)).transpose();
        let both = convert(change.old).and_then(|old| Ok((old, convert(change.new)?)));
        rows.push(both.map_err(|fault| WriteError {
            fault,
            change: Some(index),
            conflict: None,
            schema_drift: None,
        })?);
    }
    let changes = changes.iter().zip(&rows).map(|(change, (old, new))| Change {
        old: old.as_ref().map(RowWriter::row),
        new: new.as_ref().map(RowWriter::row),
        ..*change
    });
    writer.write_changes(&changes.collect::<Vec<_>>(), on_conflict).await
}
