//! What a destination's table looks like.

use millrace_model::TableName;

use crate::Holds;

/// The checkpoint table. The names of Millrace's other tables begin with its name.
pub(crate) const DONE: &str = "millrace_done";

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub name: String,
    pub columns: Vec<Column>,
    /// The primary key first.
    pub indexes: Vec<Index>,
    pub triggered: bool,
    /// One of its own foreign keys may change its rows, ahead of the source's change.
    pub cascaded: bool,
    /// Why the table cannot take part in a transaction.
    pub flaw: Option<String>,
    /// Where a table is altered by recreating it: the statements that created it and its indexes and triggers.
    pub definitions: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Column {
    pub name: String,
    /// The column's type, with its collation.
    pub declared: String,
    pub holds: Holds,
    pub not_null: bool,
    /// The column's default, in SQL.
    pub default: Option<String>,
    pub generated: bool,
    /// The column's collation treats some different texts as equal.
    pub folds: bool,
}

#[derive(Clone, Debug)]
pub struct Index {
    pub name: String,
    pub primary: bool,
    pub unique: bool,
    /// Empty unless the index covers whole columns and all rows.
    pub columns: Vec<String>,
}

impl Table {
    /// These databases ignore the case of a column's name.
    pub fn column(&self, name: &str) -> Option<&Column> {
        let is_like = |column: &&Column| column.name.to_lowercase() == name.to_lowercase();
        self.columns.iter().find(|column| column.name == name).or_else(|| self.columns.iter().find(is_like))
    }

    pub fn key(&self) -> &[String] {
        self.indexes.iter().find(|index| index.primary).map_or(&[], |index| &index.columns)
    }
}

/// These databases have no schemas: `public.orders` is `orders`, and `sales.orders` is `sales_orders`.
pub fn flat_name(TableName { schema, name }: &TableName) -> String {
    if schema == "public" { name.clone() } else { format!("{schema}_{name}") }
}
