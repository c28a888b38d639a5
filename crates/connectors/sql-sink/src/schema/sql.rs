//! The statements for an edit, given the table as it is. There are none for an edit that has been made. No I/O.

use millrace_model::{Fault, FaultCode, Result};

use super::{
    TableRecord,
    edit::{Declared, Edit},
    parts::{declare, key_names},
};
use crate::{Dialect, SentType, Table};

impl Declared {
    /// `kind` is the column's type if it has none of its own.
    pub fn definition(&self, dialect: &dyn Dialect, kind: &str) -> String {
        let not_null = if self.not_null { " NOT NULL" } else { "" };
        format!("{} {}{not_null}", dialect.quote(&self.name), self.kind.as_deref().unwrap_or(kind))
    }
}

fn create_table(dialect: &dyn Dialect, name: &str, record: &TableRecord) -> String {
    let mut parts: Vec<String> =
        declare(dialect, record).iter().map(|(_, column)| column.definition(dialect, "")).collect();
    if record.key.is_some() {
        parts.push(format!("PRIMARY KEY ({})", dialect.list(&key_names(record))));
    }
    format!("CREATE TABLE {} ({}){}", dialect.quote(name), parts.join(", "), dialect.syntax().table_options)
}

fn reshape(dialect: &dyn Dialect, table: &Table, columns: &[Declared], key: Option<&[String]>) -> Result<Vec<String>> {
    let is_due = |wanted: &&Declared| {
        table.column(&wanted.name).is_some_and(|existing| {
            existing.not_null != wanted.not_null
                || wanted.kind.as_ref().is_some_and(|kind| dialect.holds(kind) != existing.holds)
        })
    };
    let columns: Vec<_> = columns.iter().filter(is_due).cloned().collect();
    let key = key.filter(|key| *key != table.key());
    if columns.is_empty() && key.is_none() {
        return Ok(Vec::new());
    }
    dialect.reshape(table, &columns, key).map_err(|why| {
        let changes = columns
            .iter()
            .map(|column| column.definition(dialect, ""))
            .chain(key.map(|key| format!("PRIMARY KEY ({})", dialect.list(key))));
        let cause = format!("{} needs {}, and {why}", table.name, changes.collect::<Vec<_>>().join(", "));
        Fault::new(FaultCode::DdlUnsupported, cause, "Make the change at the destination manually.")
    })
}

/// What the rows that are older than a column have in it.
fn constant(
    dialect: &dyn Dialect,
    (table, column): (&str, &str),
    kind: &str,
    (source, text): &(SentType, String),
) -> Result<String> {
    let cell = dialect.holds(kind).fit(*source, text.as_bytes()).map_err(|why| {
        let cause = format!("the new column {column} of {table} is {kind} at the destination, and cannot hold what its rows get: the value {why}");
        Fault::new(FaultCode::ValueUnfit, cause, "Add it there manually, with a type that holds that default.")
    })?;
    let mut out = String::new();
    dialect.constant(&cell, &mut out);
    Ok(out)
}

/// What the catalog says about an edit.
pub(crate) struct Found<'a> {
    pub table: Option<&'a Table>,
    /// For a rename: a table has the new name already.
    pub is_name_taken: bool,
    pub own_rows: &'a str,
}

pub(crate) fn statements(dialect: &dyn Dialect, name: &str, edit: &Edit, found: Found<'_>) -> Result<Vec<String>> {
    let quoted = dialect.quote(name);
    let quote = |name: &str| dialect.quote(name);
    let alter = |what: String| format!("ALTER TABLE {quoted} {what}");
    let has = |column: &str| found.table.is_some_and(|table| table.column(column).is_some());
    let has_index = |name: &str| found.table.is_some_and(|table| table.indexes.iter().any(|index| index.name == name));
    Ok(Vec::from_iter(match (edit, found.table) {
        (Edit::Create { record, .. }, None) => Some(create_table(dialect, name, record)),
        (Edit::DropView, None) => Some(format!("DROP VIEW IF EXISTS {quoted}")),
        (Edit::View { columns, parts }, _) => {
            const MOST_IN_SQLITE: usize = 500;
            let mut selects: Vec<_> =
                parts.iter().map(|part| format!("SELECT {} FROM {}", dialect.list(columns), quote(part))).collect();
            if selects.len() > MOST_IN_SQLITE {
                selects = selects
                    .chunks(MOST_IN_SQLITE)
                    .map(|chunk| format!("SELECT * FROM ({}) AS part", chunk.join(" UNION ALL ")))
                    .collect();
            }
            let how = if dialect.syntax().alters_in_transaction { "VIEW IF NOT EXISTS" } else { "OR REPLACE VIEW" };
            Some(format!("CREATE {how} {quoted} AS {}", selects.join(" UNION ALL ")))
        }
        (_, None) | (Edit::Create { .. } | Edit::DropView, _) => None,
        (Edit::Drop, _) => Some(format!("DROP TABLE {quoted}")),
        (Edit::Rename { to }, _) => (!found.is_name_taken).then(|| alter(format!("RENAME TO {}", quote(to)))),
        (Edit::Empty, _) => Some(format!("DELETE FROM {quoted} WHERE {}", found.own_rows)),
        (Edit::AddColumn { column, .. }, _) if has(&column.name) => None,
        (Edit::AddColumn { column, fill }, _) => {
            let kind = column.kind.as_deref().unwrap_or_default();
            let fill = fill.as_ref().map(|fill| constant(dialect, (name, &column.name), kind, fill)).transpose()?;
            let default = fill.map(|value| format!(" DEFAULT ({value})")).unwrap_or_default();
            Some(alter(format!("ADD COLUMN {}{default}", column.definition(dialect, ""))))
        }
        (Edit::FillColumn { name: column, fill }, Some(table)) => {
            let value = table
                .column(column)
                .map(|existing| constant(dialect, (name, column), &existing.declared, fill))
                .transpose()?;
            value.map(|value| format!("UPDATE {quoted} SET {} = {value} WHERE {}", quote(column), found.own_rows))
        }
        (Edit::DropColumn { name }, _) => has(name).then(|| alter(format!("DROP COLUMN {}", quote(name)))),
        (Edit::RenameColumn { from, to, .. }, _) => {
            has(from).then(|| alter(format!("RENAME COLUMN {} TO {}", quote(from), quote(to))))
        }
        (Edit::CopyColumn { from, to }, _) => {
            has(from).then(|| format!("UPDATE {quoted} SET {} = {} WHERE {}", quote(to), quote(from), found.own_rows))
        }
        (Edit::Reshape { columns, key }, Some(table)) => return reshape(dialect, table, columns, key.as_deref()),
        (Edit::CreateIndex { name, columns, unique }, Some(table)) => {
            let columns = columns.iter().map(|name| table.column(name)).collect::<Option<Vec<_>>>();
            columns.filter(|_| !has_index(name)).map(|columns| dialect.create_index(table, name, &columns, *unique))
        }
        (Edit::DropIndex { name: index }, _) => has_index(index).then(|| dialect.drop_index(name, index)),
    }))
}
