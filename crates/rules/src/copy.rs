//! A rule over a load's rows, which are in COPY's text format.

use std::sync::Arc;

use millrace_model::{
    Shape, ShapeColumn, TableRef,
    binding::Binding,
    copy::{LineReader, write_line},
};

use crate::{Masker, RowShaper, expr::Failure, layout::Content};

pub struct CopyShaper {
    shaper: RowShaper,
    lines: LineReader,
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
        Ok(Self { shaper: RowShaper::new(table, binding, &shape.into(), masker)?, lines: LineReader::default() })
    }

    /// Those that are written.
    pub fn columns(&self) -> Vec<String> {
        self.shaper.output.columns.iter().map(|column| column.name.clone()).collect()
    }

    /// Those of them that identify a row.
    pub fn key(&self) -> Vec<String> {
        self.shaper.layout.outputs.iter().filter(|output| output.is_key).map(|output| output.name.clone()).collect()
    }

    /// The column that one of them is a plain copy of.
    pub fn source_of(&self, name: &str) -> Option<String> {
        match self.shaper.layout.outputs.iter().find(|output| output.name == name)?.content {
            Content::Column(index) => Some(self.shaper.input.columns[index].name.clone()),
            _ => None,
        }
    }

    pub fn filters(&self) -> bool {
        self.shaper.layout.filter.is_some()
    }

    /// Adds what becomes of one line to `out`. False if the row does not pass.
    pub fn shape(&mut self, line: &[u8], out: &mut Vec<u8>) -> Result<bool, Failure> {
        let row = self.lines.read(line, self.shaper.input.columns.len()).ok_or("a row lacks columns")?;
        let Some(shaped) = self.shaper.shape_loaded(&row.values().collect::<Vec<_>>())? else { return Ok(false) };
        write_line(shaped.row(), out);
        Ok(true)
    }
}
