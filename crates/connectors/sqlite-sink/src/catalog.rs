//! Reads SQLite's schema.

use millrace_sql_sink::{Column, DbError, Dialect, Index, Table};

use crate::{Connection, dialect::Sqlite};

const DEFINITIONS: &str = "
    SELECT type, sql FROM sqlite_schema WHERE tbl_name = ?1 COLLATE NOCASE AND sql IS NOT NULL ORDER BY type <> 'table'";
const COLUMNS: &str = "SELECT name, type, \"notnull\", dflt_value, hidden, pk FROM pragma_table_xinfo(?1) ORDER BY cid";
const INDEXES: &str = "
    SELECT i.name, i.\"unique\", CASE WHEN NOT i.partial THEN c.name END, c.coll, i.origin FROM pragma_index_list(?1) i, pragma_index_xinfo(i.name) c
    WHERE c.key ORDER BY i.origin <> 'pk', i.name, c.seqno";
const CASCADES: &str = "
    SELECT 1 FROM pragma_foreign_key_list(?1) WHERE on_delete NOT IN ('NO ACTION', 'RESTRICT') OR on_update NOT IN ('NO ACTION', 'RESTRICT')";

impl Connection {
    pub(crate) async fn describe_table(&mut self, name: &str) -> Result<Option<Table>, DbError> {
        let definitions = self.texts(DEFINITIONS, &[name]).await?;
        let Some(create_table) = definitions.first().filter(|row| row[0] == "table") else { return Ok(None) };
        // The catalog does not say which column has a collation.
        let is_collated = create_table[1].to_uppercase().contains("COLLATE");
        let columns = self.texts(COLUMNS, &[name]).await?;
        let indexes = self.texts(INDEXES, &[name]).await?;
        let mut table = Table {
            name: name.into(),
            triggered: definitions.iter().any(|row| row[0] == "trigger"),
            cascaded: !self.texts(CASCADES, &[name]).await?.is_empty(),
            definitions: definitions.into_iter().map(|row| row[1].clone()).collect(),
            ..Table::default()
        };
        // A primary key that has no index is the rowid.
        let row_id =
            columns.iter().find(|row| row[5] != "0" && indexes.iter().all(|index| index[4] != "pk")).map(|row| &row[0]);
        table.indexes.extend(row_id.map(|name| Index {
            name: String::new(),
            primary: true,
            unique: true,
            columns: vec![name.clone()],
        }));
        for row in &columns {
            table.columns.push(Column {
                name: row[0].clone(),
                declared: row[1].clone(),
                holds: Sqlite.holds(&row[1]),
                not_null: row[2] == "1" || row_id == Some(&row[0]),
                default: Some(row[3].clone())
                    .filter(|default| !default.is_empty())
                    .or((row_id == Some(&row[0])).then(|| "NULL".into())),
                generated: row[4] != "0",
                folds: is_collated,
            });
        }
        for parts in indexes.chunk_by(|a, b| a[0] == b[0]) {
            let columns: Option<Vec<_>> =
                parts.iter().map(|part| Some(part[2].clone()).filter(|name| !name.is_empty())).collect();
            let name = parts[0][0].clone();
            let primary = parts[0][4] == "pk";
            let unique = parts[0][1] == "1";
            table.indexes.push(Index { name, primary, unique, columns: columns.unwrap_or_default() });
        }
        Ok(Some(table))
    }
}
