//! A load's rows for a history or a procedure, which get them as changes with the operation `load`.
//!
//! A later load takes nothing away from either. It tells of a truncate first, so that a replay still ends as the source.

use std::sync::Arc;

use bytes::Bytes;
use millrace_model::{
    Change, Fault, Op, Result, RowWriter, TableRef, Value,
    copy::{LineReader, write_line},
    definitions::{Mode, history},
};
use millrace_rules::sent_shape;
use millrace_schedule::{Recorder, Stamp, TableRows};

use crate::delivery::Delivery;

fn with_history(table: &TableRef, mut columns: Vec<String>, op: &str, after: Stamp, lines: &[u8]) -> TableRows {
    let lines = after.add_to_lines(op, lines, !columns.is_empty());
    columns.extend(history::COLUMNS.map(|(name, _)| name.to_owned()));
    TableRows { table: table.target(), columns, may_repeat: false, chunks: vec![lines.into()] }
}

impl Delivery<'_> {
    /// Before a table's first rows. `replace` says that it may have had rows before.
    pub(in crate::delivery) async fn clear_in_mode(&mut self, table: &TableRef, replace: bool) -> Result<()> {
        self.modes.forget_ends();
        match table.mode() {
            Mode::Procedure if replace => self.call_for(table, Op::Truncate.name(), &[RowWriter::default()]).await,
            Mode::Procedure => Ok(()),
            _ => {
                if let Some(end) = self.end_of_history(table).await? {
                    return self.mark_reload(table, end).await;
                }
                let sequence = if table.is_full_history() { 0 } else { self.ledger.progress().sequence };
                self.ledger.load_after(table.id, (sequence, 0));
                self.sink.clear(&table.target(), replace).await
            }
        }
    }

    /// The last sequence and order of a history that is to be kept. An unfinished first load is none.
    async fn end_of_history(&mut self, table: &TableRef) -> Result<Option<[u64; 2]>> {
        if !table.is_full_history() {
            return Ok(None);
        }
        let last = self.sink.last_row(&table.target(), [history::SEQUENCE, history::ORDER], None).await?;
        let is_own = self.ledger.table(table.id).is_some_and(|entry| entry.keeps_history());
        match last.map(|last| last.values.map(|number| number as u64)) {
            Some([sequence, _]) if sequence > self.ledger.progress().sequence => Err(Fault::blocked(
                format!(
                    "{} holds the history of an earlier stream, whose numbers this one would use again",
                    table.target()
                ),
                format!(
                    "Rename that table at the destination and run `millrace load {}`, or give the rule another target.",
                    self.stream.name()
                ),
            )),
            end => Ok(end.filter(|[sequence, _]| is_own || *sequence > 0)),
        }
    }

    /// The rows follow the last change that the history has. All that it will get is of later transactions.
    async fn mark_reload(&mut self, table: &TableRef, [sequence, order]: [u64; 2]) -> Result<()> {
        let (origin, mut line) = (table.binding.as_ref().and_then(|binding| binding.origin.as_ref()), Vec::new());
        write_line(RowWriter::from_iter(origin.map(|own| Value::Text(own.source.as_bytes()))).row(), &mut line);
        let (columns, after) = (origin.map(|own| own.column.clone()), Stamp { sequence, order, committed_at: None });
        self.ledger.load_after(table.id, (sequence, order + 1));
        self.sink
            .copy(vec![with_history(table, Vec::from_iter(columns), Op::Truncate.name(), after, &line)], false)
            .await
    }

    /// Gives back the rows to copy, which follow `before` others.
    pub(in crate::delivery) async fn rows_in_mode(
        &mut self,
        table: &TableRef,
        columns: Vec<String>,
        before: u64,
        lines: Bytes,
    ) -> Result<Option<TableRows>> {
        let Some(entry) = self.ledger.table(table.id) else { return Ok(None) };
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
                let rows = rows.ok_or_else(|| Fault::passing("a load's row lacks columns"))?;
                self.call_for(table, history::LOAD, &rows).await?;
                None
            }
        })
    }

    async fn call_for(&mut self, table: &TableRef, op: &str, rows: &[RowWriter]) -> Result<()> {
        let shape = sent_shape(table).map_err(|why| Fault::blocked(why, "Change the rule."))?;
        let recorder = Recorder::new(table, &Arc::new(shape));
        let rows: Vec<_> =
            rows.iter().map(|row| recorder.row(op, row.row().values(), None, Stamp::default())).collect();
        let calls: Vec<_> =
            rows.iter().map(|row| Change::new(&recorder.output, Op::Insert, None, Some(row.row()))).collect();
        self.sink.call(&calls).await.map_err(|refusal| Fault {
            remedy: format!("{} Then run `millrace resume {}`.", refusal.fault.remedy, self.stream.name()),
            ..refusal.fault
        })
    }
}
