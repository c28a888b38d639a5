//! Emptying tables and filling them. A load's rows are inserts like any others.

use millrace_model::{Change, Fault, Op, Result, RowWriter, TableName, copy::LineReader, definitions::OnConflict};
use millrace_schedule::{TableEntry, TableRows, has_rows_fault, runs::runs};

use crate::{Tabular, catalog::flat_name, write::differs};

impl Tabular {
    /// The condition for the rows that are this stream's.
    pub(crate) fn own_rows(&self) -> String {
        let origin = self.stream.origin.as_ref();
        origin.map_or("1 = 1".into(), |own| {
            format!("{} = {}", self.session.dialect.quote(&own.column), self.session.constant(&own.source))
        })
    }

    pub(crate) fn name_at(&self, table: &TableName) -> String {
        self.forms.named(table).map_or_else(|| flat_name(table), |form| form.at.clone())
    }

    pub(crate) async fn has_rows(&mut self, table: &str) -> Result<bool> {
        let query = format!("SELECT 1 FROM {} WHERE {} LIMIT 1", self.session.dialect.quote(table), self.own_rows());
        let found = self.session.rows(query).await.map_err(|error| error.rejection(&format!("read {table}")))?;
        Ok(!found.is_empty())
    }

    /// TRUNCATE would commit.
    pub(crate) async fn empty(&mut self, table: &str) -> Result<()> {
        self.session.begin().await?;
        let sql = format!("DELETE FROM {} WHERE {}", self.session.dialect.quote(table), self.own_rows());
        self.session.execute(sql).await.map(drop).map_err(|error| error.rejection(&format!("empty {table}")))
    }

    /// Refuses before any table is touched.
    pub(crate) async fn prepare_tables(&mut self, tables: &[&TableEntry]) -> Result<()> {
        let mut with_rows = Vec::new();
        for entry in tables {
            let Some(form) = self.forms.get(entry.table.id).filter(|form| !form.is_partitioned).cloned() else {
                continue;
            };
            let name = self.check_fit(&form).await?;
            if !(entry.replace || entry.by_hand || entry.has_history) && self.has_rows(&name).await? {
                with_rows.push(name);
            }
        }
        with_rows.is_empty().then_some(()).ok_or_else(|| has_rows_fault(&self.stream.name, &with_rows))
    }

    pub(crate) async fn clear_for_load(&mut self, table: &TableName, replace: bool) -> Result<()> {
        let name = self.name_at(table);
        match (self.has_rows(&name).await?, replace) {
            (false, _) => Ok(()),
            (true, true) => self.empty(&name).await,
            (true, false) => Err(has_rows_fault(&self.stream.name, &[name])),
        }
    }

    pub(crate) async fn copy_for_load(&mut self, rows: Vec<TableRows>) -> Result<()> {
        for TableRows { table, columns, may_repeat, chunks } in rows {
            let form =
                self.forms.named(&table).ok_or_else(|| differs(format!("{table} is not known at the destination")))?;
            let (shape, mut reader) = (form.shape(&columns), LineReader::default());
            for chunk in chunks {
                let row = |line| Some(reader.read(line, columns.len())?.values().collect());
                let rows: Option<Vec<RowWriter>> = chunk.split_inclusive(|byte| *byte == b'\n').map(row).collect();
                let rows = rows.ok_or_else(|| Fault::passing("a load's row lacks columns"))?;
                let inserts: Vec<_> =
                    rows.iter().map(|row| Change::new(&shape, Op::Insert, None, Some(row.row()))).collect();
                for run in runs(&inserts) {
                    let written =
                        self.write_run(&run, if may_repeat { OnConflict::Ignore } else { OnConflict::Stop }).await;
                    written.map_err(|refusal| self.for_load(refusal.fault))?;
                }
            }
        }
        Ok(())
    }

    fn for_load(&self, fault: Fault) -> Fault {
        let remedy = if fault.remedy.is_empty() {
            "Make the destination's unique keys match the source's."
        } else {
            &fault.remedy
        };
        match fault.is_passing() {
            true => fault,
            false => Fault { remedy: format!("{remedy} Then run `millrace resume {}`.", self.stream.name), ..fault },
        }
    }
}
