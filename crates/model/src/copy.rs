//! Rows in COPY's text format, as loads carry them.

use crate::{Row, RowWriter, Value};

const ESCAPES: [(u8, u8); 7] =
    [(b'\\', b'\\'), (b'\n', b'n'), (b'\r', b'r'), (b'\t', b't'), (8, b'b'), (12, b'f'), (11, b'v')];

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
    for (index, value) in row.values().enumerate() {
        out.extend((index > 0).then_some(b'\t'));
        match value.text() {
            None => out.extend(b"\\N"),
            Some(text) => escape(text, out),
        }
    }
    out.push(b'\n');
}

fn unescape<'a>(field: &'a [u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
    if !field.contains(&b'\\') {
        return field;
    }
    buffer.clear();
    let mut bytes = field.iter().copied();
    while let Some(byte) = bytes.next() {
        let letter = if byte == b'\\' { bytes.next() } else { None };
        buffer.push(
            letter.map_or(byte, |letter| {
                ESCAPES.iter().find(|(_, own)| *own == letter).map_or(letter, |(plain, _)| *plain)
            }),
        );
    }
    buffer
}

fn escape(text: &[u8], out: &mut Vec<u8>) {
    for run in text.split_inclusive(|byte| *byte == b'\\' || *byte < b' ') {
        match ESCAPES.iter().find(|(plain, _)| Some(plain) == run.last()) {
            Some((_, letter)) => {
                out.extend(&run[..run.len() - 1]);
                out.extend([b'\\', *letter]);
            }
            None => out.extend(run),
        }
    }
}
