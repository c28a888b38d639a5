//! A rule over a load's rows, which are in COPY's text format.

use std::sync::Arc;

use millrace_model::{RowWriter, Shape, ShapeColumn, TableRef, Value, binding::Binding};

use crate::{Masker, RowShaper, expr::Failure};

const ESCAPES: [(u8, u8); 7] =
    [(b'\\', b'\\'), (b'\n', b'n'), (b'\r', b'r'), (b'\t', b't'), (8, b'b'), (12, b'f'), (11, b'v')];

pub struct CopyShaper {
    shaper: RowShaper,
    row: RowWriter,
    unescaped: Vec<u8>,
}

impl CopyShaper {
    /// `columns` are those that are read.
    pub fn new(
        table: &TableRef,
        binding: &Arc<Binding>,
        columns: &[String],
        masker: Option<&Masker>,
    ) -> Result<Self, String> {
        let column =
            |name: &String| ShapeColumn { name: name.clone(), type_id: 0, type_modifier: -1, identifies: true };
        let columns = columns.iter().map(column).collect();
        let shape = Shape {
            table: table.id,
            name: table.name.clone(),
            full_identity: true,
            omissions: Default::default(),
            columns,
        };
        Ok(Self {
            shaper: RowShaper::new(table, binding, &shape.into(), masker)?,
            row: RowWriter::default(),
            unescaped: Vec::new(),
        })
    }

    /// Those that are written.
    pub fn columns(&self) -> Vec<String> {
        self.shaper.output.columns.iter().map(|column| column.name.clone()).collect()
    }

    /// Adds what becomes of one line to `out`. False if the row does not pass.
    pub fn shape(&mut self, line: &[u8], out: &mut Vec<u8>) -> Result<bool, Failure> {
        self.row.clear();
        let fields = line.strip_suffix(b"\n").unwrap_or(line).split(|byte| *byte == b'\t');
        for field in fields.take(self.shaper.input.columns.len()) {
            self.row.push(if field == b"\\N" {
                Value::Null
            } else {
                Value::Text(unescape(field, &mut self.unescaped))
            });
        }
        let values: Vec<Value<'_>> = self.row.row().values().collect();
        if values.len() != self.shaper.input.columns.len() {
            return Err("a row lacks columns");
        }
        let Some(shaped) = self.shaper.shape_loaded(&values)? else { return Ok(false) };
        for (index, value) in shaped.row().values().enumerate() {
            out.extend((index > 0).then_some(b'\t'));
            match value.text() {
                None => out.extend(b"\\N"),
                Some(text) => escape(text, out),
            }
        }
        out.push(b'\n');
        Ok(true)
    }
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
