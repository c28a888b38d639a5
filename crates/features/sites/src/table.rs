//! A table as a remote site has it, and how the site's rows are represented.

use std::sync::Arc;

use millrace_model::{ColumnSchema, Op, Row, RowSchema, RowWriter, TableRef, Value, binding::BoundColumn};
use millrace_rules::{Content, Layout};
use millrace_types::oid;
use sha2::{Digest, Sha256};

use crate::change::{Image, SiteChange};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SiteColumn {
    /// The column's number at the source, or a negative one for a computed column.
    pub number: i32,
    pub name: String,
    /// The type of the column's values at the site.
    pub base_type: u32,
    pub is_key: bool,
    /// The column that it is a copy or a mask of.
    pub source: Option<BoundColumn>,
    pub is_masked: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SiteTable {
    pub table: TableRef,
    pub columns: Vec<SiteColumn>,
    pub schema: Arc<RowSchema>,
}

impl SiteTable {
    /// `None` unless the source's key identifies its rows at the site too.
    pub(crate) fn of(table: &TableRef) -> Option<Self> {
        let binding = table
            .binding
            .as_ref()
            .filter(|binding| binding.rule.key.is_none() && !binding.rule.leaves_out_changes())?;
        let mut columns = Vec::new();
        let mut column_schemas = Vec::new();
        for (place, output) in (1..).zip(Layout::new(binding, &binding.columns).ok()?.outputs) {
            let source = output.source().map(|index| binding.columns[index].clone());
            let (type_id, type_modifier, base_type) = match (&output.content, &source) {
                (_, Some(column)) if column.meaning.generated => continue,
                (Content::Column(_), Some(column)) => (column.type_id, column.type_modifier, column.meaning.base_type),
                (Content::Computed(expression, _), _) => (expression.column_type().0, -1, expression.column_type().0),
                _ => (oid::TEXT, -1, oid::TEXT),
            };
            let name = output.name;
            let is_key = output.is_key;
            let is_masked = matches!(output.content, Content::Masked(_));
            column_schemas.push(ColumnSchema { name: name.clone(), type_id, type_modifier, identifies: is_key });
            let number = source.as_ref().map_or(-place, |column| column.number);
            columns.push(SiteColumn { number, name, base_type, is_key, source, is_masked });
        }
        let name = table.target();
        let omissions = Default::default();
        let schema = RowSchema { table: table.id, name, full_identity: false, omissions, columns: column_schemas };
        let site_table = Self { table: table.clone(), columns, schema: schema.into() };
        let key_length = binding.columns.iter().filter(|column| column.meaning.in_key).count();
        (key_length > 0 && site_table.key().filter(|column| !column.is_masked).count() == key_length)
            .then_some(site_table)
    }

    pub(crate) fn key(&self) -> impl Iterator<Item = &SiteColumn> {
        self.columns.iter().filter(|column| column.is_key)
    }

    /// The key's only column, if it has just one.
    pub(crate) fn single_key(&self) -> Option<&SiteColumn> {
        self.key().next().filter(|_| self.key().count() == 1)
    }

    pub(crate) fn key_of(&self, image: &Image) -> Image {
        self.key().map(|column| (column.number, image.get(&column.number).cloned().flatten())).collect()
    }

    /// The row's image, without the values that the source has not logged again.
    pub(crate) fn image<'a>(&self, schema: &RowSchema, values: impl Iterator<Item = Value<'a>>) -> Image {
        let sent = schema.columns.iter().zip(values).filter(|(_, value)| *value != Value::Unchanged);
        let numbered = sent.filter_map(|(sent, value)| {
            let column = self.columns.iter().find(|column| column.name == sent.name)?;
            Some((column.number, value.text().map(|text| String::from_utf8_lossy(text).into_owned())))
        });
        numbered.collect()
    }

    /// The image as a row of `self.schema`, with `absent` for the columns that the image lacks.
    pub(crate) fn row(&self, image: &Image, absent: Value<'_>) -> RowWriter {
        let value = |column: &SiteColumn| match image.get(&column.number) {
            Some(Some(text)) => Value::Text(text.as_bytes()),
            Some(None) => Value::Null,
            None => absent,
        };
        self.columns.iter().map(value).collect()
    }

    /// The same for a site's change and for the source's, exactly if one can stand for the other.
    pub(crate) fn digest(&self, change: &SiteChange) -> u64 {
        let key = self.key_of(change.old.as_ref().or(change.new.as_ref()).unwrap_or(&Image::new()));
        let [key, new] =
            [Some(&key), change.new.as_ref()].map(|image| image.map(|image| self.row(image, Value::Unchanged)));
        let mut hash = Sha256::new().chain_update(self.table.id.to_be_bytes());
        hash.update([u8::from(change.op() == Op::Insert)]);
        for Row(bytes) in [key, new].iter().flatten().map(RowWriter::row) {
            hash.update(bytes);
        }
        u64::from_be_bytes(*hash.finalize().first_chunk().expect("a hash has 32 bytes"))
    }
}
