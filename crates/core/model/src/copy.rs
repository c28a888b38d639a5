//! Rows in COPY's text format, as loads carry them.

use millrace_types::value::copy::{unescape, write_values};

use crate::{Row, RowWriter, Value};

#[derive(Default)]
pub struct LineReader {
    row: RowWriter,
    unescaped: Vec<u8>,
}

impl LineReader {
    /// `None` unless the line has this many columns.
    pub fn read(&mut self, line: &[u8], columns: usize) -> Option<Row<'_>> {
        self.row.clear();
        let mut fields = line.strip_suffix(b"\n").unwrap_or(line).split(|byte| *byte == b'\t');
        for _ in 0..columns {
            let field = fields.next()?;
            self.row.push(if field == b"\\N" {
                Value::Null
            } else {
                Value::Text(unescape(field, &mut self.unescaped))
            });
        }
        Some(self.row.row())
    }
}

pub fn write_line(row: Row<'_>, out: &mut Vec<u8>) {
    write_values(row.values().map(Value::text), out);
}
