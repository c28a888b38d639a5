//! A rule over a load's rows, which are in COPY's text format.

use std::sync::Arc;

use millrace_model::{
    ColumnSchema, RowSchema, TableRef,
    binding::Binding,
    copy::{LineReader, write_line},
};
use millrace_types::value::Failure;

use crate::{Masker, RowTransformer, layout::Content};

pub struct CopyTransformer {
    transformer: RowTransformer,
    lines: LineReader,
}

impl CopyTransformer {
    /// `columns` are those that are read.
    pub fn new(
        table: &TableRef,
        binding: &Arc<Binding>,
        columns: &[String],
        masker: Option<&Masker>,
    ) -> Result<Self, String> {
        let column =
            |name: &String| ColumnSchema { name: name.clone(), type_id: 0, type_modifier: -1, identifies: true };
        let columns = columns.iter().map(column).collect();
        let schema = RowSchema {
            table: table.id,
            name: table.name.clone(),
            full_identity: true,
            omissions: Default::default(),
            columns,
        };
        Ok(Self {
            transformer: RowTransformer::new(table, binding, &schema.into(), masker)?,
            lines: LineReader::default(),
        })
    }

    /// The columns that are written.
    pub fn columns(&self) -> Vec<String> {
        self.transformer.output.columns.iter().map(|column| column.name.clone()).collect()
    }

    /// The written columns that identify a row.
    pub fn key(&self) -> Vec<String> {
        self.transformer
            .layout
            .outputs
            .iter()
            .filter(|output| output.is_key)
            .map(|output| output.name.clone())
            .collect()
    }

    /// The source column that a written column is a plain copy of.
    pub fn source_of(&self, name: &str) -> Option<String> {
        match self.transformer.layout.outputs.iter().find(|output| output.name == name)?.content {
            Content::Column(index) => Some(self.transformer.input.columns[index].name.clone()),
            _ => None,
        }
    }

    pub fn filters(&self) -> bool {
        self.transformer.layout.filter.is_some()
    }

    /// Adds what becomes of one line to `out`. False if the row does not pass.
    pub fn transform(&mut self, line: &[u8], out: &mut Vec<u8>) -> Result<bool, Failure> {
        let row = self.lines.read(line, self.transformer.input.columns.len()).ok_or("a row lacks columns")?;
        let Some(transformed) = self.transformer.transform_loaded(&row.values().collect::<Vec<_>>())? else {
            return Ok(false);
        };
        write_line(transformed.row(), out);
        Ok(true)
    }
}
