//! Turns changes into the rows of a history table, or into the arguments of a procedure.

use std::sync::Arc;

use millrace_model::{
    Change, ColumnSchema, Omissions, Op, Row, RowSchema, RowWriter, TableRef, Value,
    binding::{BoundColumn, Origin},
    copy::write_line,
    rule::{Mode, history},
};
use millrace_types::value::time::show_moment;

/// Where a change stands in its stream.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stamp {
    pub sequence: u64,
    /// Rises within a transaction.
    pub order: u64,
    /// `None` for a load's rows.
    pub committed_at: Option<i64>,
}

impl Stamp {
    /// One for each of [`history::COLUMNS`].
    pub fn values(self, op: &str) -> [Option<String>; 4] {
        let moment = self.committed_at.map(|micros| show_moment(micros.into(), Some("+00")));
        [Some(op.into()), Some(self.sequence.to_string()), Some(self.order.to_string()), moment]
    }

    fn row(self, op: &str, out: &mut RowWriter) {
        for text in self.values(op) {
            out.push(text.as_ref().map_or(Value::Null, |text| Value::Text(text.as_bytes())));
        }
    }

    /// Adds the history's columns to a load's lines, which follow this stamp in order.
    pub fn add_to_lines(self, op: &str, lines: &[u8], has_columns: bool) -> Vec<u8> {
        let mut out = Vec::with_capacity(2 * lines.len());
        let mut row = RowWriter::default();
        for (order, line) in (self.order + 1..).zip(lines.split_inclusive(|byte| *byte == b'\n')) {
            if has_columns {
                out.extend(line.strip_suffix(b"\n").unwrap_or(line));
                out.push(b'\t');
            }
            row.clear();
            Self { order, ..self }.row(op, &mut row);
            write_line(row.row(), &mut out);
        }
        out
    }
}

/// For one table's changes of one row schema.
pub struct HistoryEncoder {
    pub input: Arc<RowSchema>,
    pub output: Arc<RowSchema>,
    mode: Mode,
    is_condensed: bool,
    shows_before: bool,
    /// The index of the origin column, and its value.
    origin: Option<(usize, String)>,
}

fn column(name: &str, type_id: u32, identifies: bool) -> ColumnSchema {
    ColumnSchema { name: name.into(), type_id, type_modifier: -1, identifies }
}

impl HistoryEncoder {
    pub fn new(table: &TableRef, input: &Arc<RowSchema>) -> Self {
        let rule = table.rule().cloned().unwrap_or_default();
        let mode = table.mode();
        let is_condensed = rule.is_condensed();
        let shows_before = rule.shows_before();
        let origin = table.binding.as_ref().and_then(|binding| binding.origin.as_ref());
        let origin = origin.and_then(|Origin { column, source }| {
            Some((input.columns.iter().position(|input_column| input_column.name == *column)?, source.clone()))
        });
        let is_origin = |at: usize| origin.as_ref().is_some_and(|(origin_at, _)| *origin_at == at);
        // A procedure is told nothing else about the type behind a domain.
        let base_type = |sent: &ColumnSchema| {
            let mut bound =
                table.binding.iter().flat_map(|binding| &binding.columns).filter(|_| mode == Mode::Procedure);
            let is_sent =
                |column: &&BoundColumn| *rule.rename.get(column.rule_name()).unwrap_or(&column.name) == sent.name;
            bound
                .find(is_sent)
                .filter(|_| sent.type_id >= ColumnSchema::FIRST_LOCAL_TYPE)
                .map_or(sent.type_id, |column| column.meaning.base_type)
        };
        let columns: Vec<_> =
            input.columns.iter().map(|column| ColumnSchema { type_id: base_type(column), ..column.clone() }).collect();
        let after = columns.iter().enumerate().map(|(at, column)| ColumnSchema {
            identifies: if is_condensed || mode == Mode::Procedure { column.identifies } else { is_origin(at) },
            ..column.clone()
        });
        let before = columns.iter().enumerate().filter(|(at, _)| shows_before && !is_origin(*at));
        let before = before.map(|(_, column)| ColumnSchema {
            name: history::before(&column.name),
            identifies: false,
            ..column.clone()
        });
        let stamp = history::COLUMNS.map(|(name, (type_id, _))| {
            column(name, type_id, !is_condensed && [history::SEQUENCE, history::ORDER].contains(&name))
        });
        let (name, columns) = match mode {
            Mode::Procedure => {
                (table.procedure(), [column("op", 25, false)].into_iter().chain(after).chain(before).collect())
            }
            _ => (input.name.clone(), after.chain(before).chain(stamp).collect()),
        };
        // A key that has been deleted stays, and gives way to a new row.
        let omissions =
            if is_condensed { Omissions { keeps_rows: true, ..input.omissions } } else { Omissions::default() };
        let output = Arc::new(RowSchema { table: input.table, name, full_identity: false, omissions, columns });
        Self { input: input.clone(), output, mode, is_condensed, shows_before, origin }
    }

    /// `values` are those after the change, or those of a deleted row.
    pub fn row<'a>(
        &'a self,
        op: &str,
        values: impl Iterator<Item = Value<'a>>,
        before: Option<Row<'a>>,
        stamp: Stamp,
    ) -> RowWriter {
        let mut out = RowWriter::default();
        let width = self.input.columns.len();
        let origin = |at: usize| self.origin.as_ref().filter(|(origin_at, _)| *origin_at == at);
        if self.mode == Mode::Procedure {
            out.push(Value::Text(op.as_bytes()));
        }
        for (at, value) in (0..width).zip(values.chain(std::iter::repeat(Value::Null))) {
            out.push(origin(at).map_or(value, |(_, source)| Value::Text(source.as_bytes())));
        }
        if self.shows_before {
            let values = before.into_iter().flat_map(Row::values).chain(std::iter::repeat(Value::Null));
            for (at, value) in (0..width).zip(values) {
                if origin(at).is_none() {
                    out.push(value);
                }
            }
        }
        if self.mode == Mode::History {
            stamp.row(op, &mut out);
        }
        out
    }

    /// What the destination is to do, and with which row. A truncate of a condensed history stays one.
    pub fn record(&self, change: &Change<'_>, stamp: Stamp) -> (Op, RowWriter) {
        let row = match change.op {
            Op::Delete => self.row(change.op.name(), change.identity().values(), change.old, stamp),
            _ => self.row(change.op.name(), change.new_values(), change.old, stamp),
        };
        let op = match change.op {
            Op::Update | Op::Delete if self.is_condensed => Op::Update,
            Op::Truncate if self.is_condensed => Op::Truncate,
            _ => Op::Insert,
        };
        (op, row)
    }
}
