//! A load's rows for a history or a procedure, which get them as changes with the operation `load`.
//!
//! A later load takes nothing away from either. It records a truncate first, so that a replay still ends as the source.

use std::sync::Arc;

use bytes::Bytes;
use millrace_batch::{HistoryEncoder, Stamp};
use millrace_connector::TableRows;
use millrace_model::{
    Change, Fault, FaultCode, Op, Result, RowWriter, TableRef, Value,
    copy::{LineReader, write_line},
    rule::{Mode, history},
};
use millrace_rules::sent_schema;

use super::{mode_sink, table_sink};
use crate::committer::Committer;

fn with_history(table: &TableRef, mut columns: Vec<String>, op: &str, after: Stamp, lines: &[u8]) -> TableRows {
    let lines = after.add_to_lines(op, lines, !columns.is_empty());
    columns.extend(history::COLUMNS.map(|(name, _)| name.to_owned()));
    TableRows { table: table.target(), columns, may_repeat: false, chunks: vec![lines.into()] }
}

/// Before a table's first rows. `replace` says that it may have had rows before.
pub(crate) async fn clear_in_mode(committer: &mut Committer<'_>, table: &TableRef, replace: bool) -> Result<()> {
    committer.append_ends.clear();
    match table.mode() {
        Mode::Procedure if replace => call_for(committer, table, Op::Truncate.name(), &[RowWriter::default()]).await,
        Mode::Procedure => Ok(()),
        _ => {
            if let Some(end) = end_of_history(committer, table).await? {
                return mark_reload(committer, table, end).await;
            }
            let sequence = if table.is_full_history() { 0 } else { committer.checkpoint.sequence() };
            committer.checkpoint.load().continue_history(table.id, (sequence, 0));
            table_sink(&mut **committer.sink)?.clear(&table.target(), replace).await
        }
    }
}

/// The last sequence and order of a history that is to be kept. An unfinished first load is none.
async fn end_of_history(committer: &mut Committer<'_>, table: &TableRef) -> Result<Option<[u64; 2]>> {
    if !table.is_full_history() {
        return Ok(None);
    }
    let last =
        mode_sink(&mut **committer.sink)?.last_row(&table.target(), [history::SEQUENCE, history::ORDER], None).await?;
    let is_own = committer.checkpoint.tables.get(table.id).is_some_and(|entry| entry.keeps_history());
    match last.map(|last| last.values.map(|number| number as u64)) {
        Some([sequence, _]) if sequence > committer.checkpoint.sequence() => Err(Fault::new(
            FaultCode::HistoryTaken,
            format!(
                "{} holds the history of an earlier stream, whose numbers this one would use again",
                table.target()
            ),
            format!(
                "Rename that table at the destination and run `millrace load {}`, or give the rule another target.",
                committer.stream.plan.name()
            ),
        )),
        end => Ok(end.filter(|[sequence, _]| is_own || *sequence > 0)),
    }
}

/// The rows follow the last change that the history has. All that it will get is of later transactions.
async fn mark_reload(committer: &mut Committer<'_>, table: &TableRef, [sequence, order]: [u64; 2]) -> Result<()> {
    let origin = table.binding.as_ref().and_then(|binding| binding.origin.as_ref());
    let mut line = Vec::new();
    write_line(RowWriter::from_iter(origin.map(|origin| Value::Text(origin.source.as_bytes()))).row(), &mut line);
    let columns = origin.map(|origin| origin.column.clone());
    let after = Stamp { sequence, order, committed_at: None };
    committer.checkpoint.load().continue_history(table.id, (sequence, order + 1));
    table_sink(&mut **committer.sink)?
        .copy(vec![with_history(table, Vec::from_iter(columns), Op::Truncate.name(), after, &line)], false)
        .await
}

/// Gives back the rows to copy, which follow `before` others.
pub(crate) async fn rows_in_mode(
    committer: &mut Committer<'_>,
    table: &TableRef,
    columns: Vec<String>,
    before: u64,
    lines: Bytes,
) -> Result<Option<TableRows>> {
    let Some(entry) = committer.checkpoint.tables.get(table.id) else { return Ok(None) };
    Ok(match table.mode() {
        Mode::Mirror | Mode::Append => {
            Some(TableRows { table: table.target(), columns, may_repeat: entry.mixed, chunks: vec![lines] })
        }
        Mode::History => {
            let (sequence, order) = entry.stage.loads_after();
            let after = Stamp { sequence, order: order + before, committed_at: None };
            Some(with_history(table, columns, history::LOAD, after, &lines))
        }
        Mode::Procedure => {
            let mut reader = LineReader::default();
            let row = |line| Some(reader.read(line, columns.len())?.values().collect());
            let rows: Option<Vec<RowWriter>> = lines.split_inclusive(|byte| *byte == b'\n').map(row).collect();
            let rows = rows.ok_or_else(|| FaultCode::RowMalformed.fault("a load's row lacks columns"))?;
            call_for(committer, table, history::LOAD, &rows).await?;
            None
        }
    })
}

async fn call_for(committer: &mut Committer<'_>, table: &TableRef, op: &str, rows: &[RowWriter]) -> Result<()> {
    let schema = sent_schema(table).map_err(|why| Fault::new(FaultCode::RuleFailed, why, "Change the rule."))?;
    let encoder = HistoryEncoder::new(table, &Arc::new(schema));
    let rows: Vec<_> = rows.iter().map(|row| encoder.row(op, row.row().values(), None, Stamp::default())).collect();
    let calls: Vec<_> =
        rows.iter().map(|row| Change::new(&encoder.output, Op::Insert, None, Some(row.row()))).collect();
    mode_sink(&mut **committer.sink)?.call(&calls).await.map_err(|error| error.fault)
}
