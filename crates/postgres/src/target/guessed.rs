//! Values from a topic whose columns nobody has declared. What they mean depends on the destination's column.

use std::sync::Arc;

use foldhash::HashMap;
use millrace_format::transaction::reinterpret;
use millrace_model::{Change, Fault, Result, Row, RowWriter, Shape, ShapeColumn, Value, definitions::OnConflict};
use millrace_schedule::{Refusal, Settled};

use super::{Target, catalog::TargetTable};
use crate::Explain;

fn is_guessed(column: &ShapeColumn) -> bool {
    column.type_modifier == ShapeColumn::GUESSED
}

fn converted(row: Row<'_>, shape: &Shape, table: Option<&TargetTable>) -> Result<RowWriter> {
    let mut out = RowWriter::default();
    for (value, sent) in row.values().zip(&shape.columns) {
        let text = match value.text().zip(table.filter(|_| is_guessed(sent)).and_then(|table| table.column(&sent.name)))
        {
            Some((text, column)) => reinterpret(sent.type_id, text, &column.base_type).map_err(|expected| {
                Fault::blocked(
                    format!("the column {} of {} takes {expected}", sent.name, shape.name),
                    "Change that column's type at the destination.",
                )
            })?,
            None => None,
        };
        out.push(text.as_ref().map_or(value, |text| Value::Text(text.as_bytes())));
    }
    Ok(out)
}

impl Target {
    pub(super) async fn write_relayed(
        &mut self,
        changes: &[Change<'_>],
        on_conflict: OnConflict,
    ) -> Result<Vec<Settled>, Box<Refusal>> {
        let mut tables: HashMap<u32, Option<TargetTable>> = HashMap::default();
        for Shape { table, name, .. } in
            changes.iter().map(|change| &**change.shape).filter(|shape| shape.columns.iter().any(is_guessed))
        {
            if !tables.contains_key(table) {
                tables.insert(*table, self.describe(name).await.doing("describe a table at the destination")?);
            }
        }
        if tables.is_empty() {
            return self.write_changes(changes, on_conflict).await;
        }
        let mut rows = Vec::with_capacity(changes.len());
        for (index, change) in changes.iter().enumerate() {
            let table = tables.get(&change.shape.table).and_then(Option::as_ref);
            let convert =
                |row: Option<Row<'_>>| row.map(|row| converted(row, Arc::as_ref(change.shape), table)).transpose();
            let both = convert(change.old).and_then(|old| Ok((old, convert(change.new)?)));
            rows.push(both.map_err(|fault| Refusal { fault, change: Some(index), conflict: None, misfit: None })?);
        }
        let changes = changes.iter().zip(&rows).map(|(change, (old, new))| Change {
            old: old.as_ref().map(RowWriter::row),
            new: new.as_ref().map(RowWriter::row),
            ..*change
        });
        self.write_changes(&changes.collect::<Vec<_>>(), on_conflict).await
    }
}
