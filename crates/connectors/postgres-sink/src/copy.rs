//! Emptying tables and filling them in bulk.

use millrace_connector::TableRows;
use millrace_model::{Fault, Result, TableName, quote_identifier};
use millrace_postgres_catalog::extension::{enclosed, users_rows};
use millrace_postgres_client::{
    DbError, Explain,
    sql::{column_list, list, literal},
};

use super::write::rejection;
use crate::connection::Connection;

pub(super) const PIECE_BYTES: usize = 128 << 10;

pub(super) async fn copy_for_load(connection: &mut Connection, rows: Vec<TableRows>) -> Result<()> {
    for table_rows in rows {
        connection.begin().await?;
        let doing = format!("load {}", table_rows.table);
        copy_rows(connection, table_rows).await.map_err(|error| rejection(&error, &doing))?;
    }
    Ok(())
}

async fn copy_rows(
    connection: &Connection,
    TableRows { table, columns, may_repeat, chunks }: TableRows,
) -> Result<(), DbError> {
    const COMING: &str = "pg_temp.millrace_coming";
    let name = table.sql();
    let listed = column_list(&columns);
    if !(may_repeat && connection.describe(&table).await?.is_some_and(|found| found.unique_count > 0)) {
        return connection
            .copy_in(&connection.client.prepare(&format!("COPY {name}{listed} FROM STDIN")).await?, chunks)
            .await
            .map(drop);
    }
    let columns = list(columns.iter().map(|name| quote_identifier(name)), ", ");
    connection
        .client
        .batch_execute(&format!("CREATE TEMP TABLE {COMING} AS SELECT {columns} FROM {name} WITH NO DATA"))
        .await?;
    connection.copy_in(&connection.client.prepare(&format!("COPY {COMING} FROM STDIN")).await?, chunks).await?;
    // A deferrable constraint allows no ON CONFLICT. The repair then brings these rows.
    let insert = format!(
        "BEGIN INSERT INTO {name}{listed} OVERRIDING SYSTEM VALUE TABLE {COMING} ON CONFLICT DO NOTHING;
         EXCEPTION WHEN object_not_in_prerequisite_state THEN NULL; END"
    );
    Ok(connection.client.batch_execute(&format!("DO {}; DROP TABLE {COMING}", literal(&insert))).await?)
}

pub(super) async fn clear_for_load(connection: &mut Connection, table: &TableName, replace: bool) -> Result<()> {
    connection.begin().await?;
    match (has_rows(connection, table).await?, replace) {
        (false, _) => Ok(()),
        (true, true) => {
            let doing = format!("empty {table}");
            match replaced_rows(connection, table).await.doing(&doing)?.filter(|_| connection.stream.origin.is_none()) {
                None => empty(connection, &[table]).await,
                Some(condition) => {
                    let deleted =
                        connection.text_rows(&format!("DELETE FROM ONLY {} WHERE {condition}", table.sql())).await;
                    deleted.map(drop).map_err(|error| rejection(&error, &doing))
                }
            }
        }
        (true, false) => Err(has_rows_fault(connection, &[table])),
    }
}

pub(super) async fn has_rows(connection: &Connection, table: &TableName) -> Result<bool> {
    let doing = format!("read {table} at the destination");
    let only = only(connection, &[table]).await.doing(&doing)?.pop().unwrap_or_else(|| table.sql());
    let own_rows = replaced_rows(connection, table).await.doing(&doing)?.unwrap_or("true".into());
    Ok(!connection.text_rows(&format!("SELECT 1 FROM {only} WHERE {own_rows} LIMIT 1")).await.doing(&doing)?.is_empty())
}

/// The condition for the rows that are the stream's, unless all are. An extension's own rows are not.
pub(super) async fn replaced_rows(connection: &Connection, table: &TableName) -> Result<Option<String>, DbError> {
    if connection.stream.origin.is_some() {
        return Ok(Some(connection.own_rows()));
    }
    let query = format!("SELECT {}", users_rows(&format!("to_regclass({})", literal(&table.sql()))));
    Ok(connection
        .text_rows(&query)
        .await?
        .concat()
        .pop()
        .filter(|condition| !condition.is_empty())
        .as_deref()
        .map(enclosed))
}

pub(super) fn has_rows_fault(connection: &Connection, tables: &[&TableName]) -> Fault {
    millrace_connector::has_rows_fault(
        &connection.stream.name,
        &tables.iter().map(ToString::to_string).collect::<Vec<_>>(),
    )
}

/// Each table's name with ONLY, so that those that inherit from it are spared, unless it is partitioned.
async fn only(connection: &Connection, tables: &[&TableName]) -> Result<Vec<String>, DbError> {
    let query = format!(
        "SELECT CASE relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || oid::regclass::text FROM pg_class WHERE oid = ANY ({})",
        classes(tables)
    );
    Ok(connection.text_rows(&query).await?.concat())
}

pub(super) async fn empty(connection: &Connection, tables: &[&TableName]) -> Result<()> {
    let emptying = async {
        // TRUNCATE refuses a table that others refer to, or that has checks pending.
        let blocking_constraints = format!(
            "SELECT 1 FROM pg_constraint, (SELECT {} AS tables) t WHERE CASE WHEN {}
             THEN confrelid = ANY (tables) AND conrelid <> ALL (tables)
             ELSE confrelid = ANY (tables) OR conrelid = ANY (tables) AND (contype = 'f' OR condeferrable) END",
            classes(tables),
            connection.replica
        );
        let only = only(connection, tables).await?;
        let sql =
            if connection.stream.origin.is_none() && connection.text_rows(&blocking_constraints).await?.is_empty() {
                format!("TRUNCATE {}", only.join(", "))
            } else {
                let deletes = only.iter().enumerate().map(|(number, table)| {
                    format!("d{number} AS (DELETE FROM {table} WHERE {})", connection.own_rows())
                });
                format!("WITH {} SELECT", list(deletes, ", "))
            };
        Ok(connection.client.batch_execute(&sql).await?)
    };
    emptying.await.map_err(|error| rejection(&error, &format!("empty {}", tables[0])))
}

/// SQL for the oids of those of `tables` that exist.
pub fn classes(tables: &[&TableName]) -> String {
    let class = |table: &&TableName| format!("pg_catalog.to_regclass({})", literal(&table.sql()));
    format!("pg_catalog.array_remove(ARRAY[{}]::regclass[]::oid[], NULL)", list(tables.iter().map(class), ", "))
}
