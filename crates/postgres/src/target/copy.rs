//! Emptying tables and filling them in bulk.

use bytes::Bytes;
use futures_util::SinkExt;
use millrace_model::{Fault, Result, TableName, quote_identifier};
use millrace_schedule::TableRows;
use tokio_postgres::Statement;

use super::{Target, schema::own_rows, write::rejection};
use crate::{
    Explain,
    error::DbError,
    extension::{enclosed, users_rows},
    sql::{column_list, list, literal},
};

pub(super) const PIECE_BYTES: usize = 128 << 10;

impl Target {
    pub(super) async fn copy_in(
        &self,
        statement: &Statement,
        chunks: impl IntoIterator<Item = Bytes>,
    ) -> Result<u64, DbError> {
        let mut sink = std::pin::pin!(self.client.copy_in(statement).await?);
        for chunk in chunks {
            // The driver copies each piece into a buffer that never shrinks.
            for piece in chunk.chunks(PIECE_BYTES) {
                sink.feed(chunk.slice_ref(piece)).await?;
            }
        }
        Ok(sink.finish().await?)
    }

    pub(super) async fn copy_for_load(&mut self, rows: Vec<TableRows>) -> Result<()> {
        for own in rows {
            self.begin().await?;
            let doing = format!("load {}", own.table);
            self.copy_rows(own).await.map_err(|error| {
                let fault = rejection(&error, &doing);
                Fault { remedy: format!("{} Then run `millrace resume {}`.", fault.remedy, self.stream.name), ..fault }
            })?;
        }
        Ok(())
    }

    async fn copy_rows(&self, TableRows { table, columns, may_repeat, chunks }: TableRows) -> Result<(), DbError> {
        const COMING: &str = "pg_temp.millrace_coming";
        let (name, listed) = (table.sql(), column_list(&columns));
        if !(may_repeat && self.describe(&table).await?.is_some_and(|found| found.unique_count > 0)) {
            return self
                .copy_in(&self.client.prepare(&format!("COPY {name}{listed} FROM STDIN")).await?, chunks)
                .await
                .map(drop);
        }
        let columns = list(columns.iter().map(|name| quote_identifier(name)), ", ");
        self.client
            .batch_execute(&format!("CREATE TEMP TABLE {COMING} AS SELECT {columns} FROM {name} WITH NO DATA"))
            .await?;
        self.copy_in(&self.client.prepare(&format!("COPY {COMING} FROM STDIN")).await?, chunks).await?;
        // A deferrable constraint allows no ON CONFLICT. The mending then brings these rows.
        let insert = format!(
            "BEGIN INSERT INTO {name}{listed} OVERRIDING SYSTEM VALUE TABLE {COMING} ON CONFLICT DO NOTHING;
             EXCEPTION WHEN object_not_in_prerequisite_state THEN NULL; END"
        );
        Ok(self.client.batch_execute(&format!("DO {}; DROP TABLE {COMING}", literal(&insert))).await?)
    }

    pub(super) async fn clear_for_load(&mut self, table: &TableName, replace: bool) -> Result<()> {
        self.begin().await?;
        match (self.has_rows(table).await?, replace) {
            (false, _) => Ok(()),
            (true, true) => {
                let doing = format!("empty {table}");
                match self.replaced_rows(table).await.doing(&doing)?.filter(|_| self.stream.origin.is_none()) {
                    None => self.empty(&[table]).await,
                    Some(condition) => {
                        let deleted =
                            self.text_rows(&format!("DELETE FROM ONLY {} WHERE {condition}", table.sql())).await;
                        deleted.map(drop).map_err(|error| rejection(&error, &doing))
                    }
                }
            }
            (true, false) => Err(self.has_rows_fault(&[table])),
        }
    }

    pub(super) async fn has_rows(&self, table: &TableName) -> Result<bool> {
        let doing = format!("read {table} at the destination");
        let only = self.only(&[table]).await.doing(&doing)?.pop().unwrap_or_else(|| table.sql());
        let own_rows = self.replaced_rows(table).await.doing(&doing)?.unwrap_or("true".into());
        Ok(!self.text_rows(&format!("SELECT 1 FROM {only} WHERE {own_rows} LIMIT 1")).await.doing(&doing)?.is_empty())
    }

    /// The condition for the rows that are the stream's, unless all are. An extension's own rows are not.
    pub(super) async fn replaced_rows(&self, table: &TableName) -> Result<Option<String>, DbError> {
        if self.stream.origin.is_some() {
            return Ok(Some(self.own_rows()));
        }
        let query = format!("SELECT {}", users_rows(&format!("to_regclass({})", literal(&table.sql()))));
        Ok(self.text_rows(&query).await?.concat().pop().filter(|own| !own.is_empty()).as_deref().map(enclosed))
    }

    pub(super) fn own_rows(&self) -> String {
        self.stream.origin.as_ref().map_or("true".into(), own_rows)
    }

    pub(super) fn has_rows_fault(&self, tables: &[&TableName]) -> Fault {
        millrace_schedule::has_rows_fault(
            &self.stream.name,
            &tables.iter().map(ToString::to_string).collect::<Vec<_>>(),
        )
    }

    /// Each table's name with ONLY, so that those that inherit from it are spared, unless it is partitioned.
    async fn only(&self, tables: &[&TableName]) -> Result<Vec<String>, DbError> {
        let query = format!(
            "SELECT CASE relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || oid::regclass::text FROM pg_class WHERE oid = ANY ({})",
            classes(tables)
        );
        Ok(self.text_rows(&query).await?.concat())
    }

    pub(super) async fn empty(&self, tables: &[&TableName]) -> Result<()> {
        let emptying = async {
            // TRUNCATE refuses a table that others refer to, or that has checks pending.
            let tied = format!(
                "SELECT 1 FROM pg_constraint, (SELECT {} AS tables) t WHERE CASE WHEN {}
                 THEN confrelid = ANY (tables) AND conrelid <> ALL (tables)
                 ELSE confrelid = ANY (tables) OR conrelid = ANY (tables) AND (contype = 'f' OR condeferrable) END",
                classes(tables),
                self.replica
            );
            let only = self.only(tables).await?;
            let sql = if self.stream.origin.is_none() && self.text_rows(&tied).await?.is_empty() {
                format!("TRUNCATE {}", only.join(", "))
            } else {
                let deletes = only
                    .iter()
                    .enumerate()
                    .map(|(number, table)| format!("d{number} AS (DELETE FROM {table} WHERE {})", self.own_rows()));
                format!("WITH {} SELECT", list(deletes, ", "))
            };
            Ok(self.client.batch_execute(&sql).await?)
        };
        emptying.await.map_err(|error| rejection(&error, &format!("empty {}", tables[0])))
    }
}

/// The ids of those that exist.
pub(super) fn classes(tables: &[&TableName]) -> String {
    let class = |table: &&TableName| format!("pg_catalog.to_regclass({})", literal(&table.sql()));
    format!("pg_catalog.array_remove(ARRAY[{}]::regclass[]::oid[], NULL)", list(tables.iter().map(class), ", "))
}
