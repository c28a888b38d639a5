//! Holds the source's rows against a destination's, inside the destination: they go into a temporary table.

mod listing;
mod objects;
mod script;
mod sql;

use async_trait::async_trait;
use bytes::Bytes;
use millrace_model::{
    Fault, Result, TableName, TableRef,
    compare::{self, Compared, Comparison, Findings, Ranges, TableCounts},
};
use millrace_schedule::{Examined, Examiner, ObjectExaminer, Unfit};

use super::{Target, catalog::TargetTable, write::rejection};
use crate::{
    Explain,
    compare::{WATCH_CLIENT, read_sums, sums_sql},
    error::{DbError, UNIQUE_VIOLATION},
};
use sql::{FOUND, Pairing, THEIRS};

pub(super) use objects::read;

pub(super) struct Comparer {
    contents: objects::Contents,
    target: Target,
    asked: Comparison,
    findings: Findings,
    /// The table whose rows are coming.
    open: Option<TargetTable>,
}

impl Comparer {
    pub(crate) async fn open(target: Target, tables: &[&TableRef], asked: &Comparison) -> Result<Self> {
        let settings = format!("{WATCH_CLIENT}; SET enable_seqscan = on; SET work_mem = '32MB'");
        target.client.batch_execute(&settings).await.doing("set up a session at the destination")?;
        let (findings, contents) = Default::default();
        let comparer = Self { target, asked: asked.clone(), findings, contents, open: None };
        if !asked.mends {
            comparer.hold_snapshot(&tables.iter().map(|table| table.target()).collect::<Vec<_>>()).await?;
        }
        Ok(comparer)
    }

    /// Sees the destination from here on as it is now.
    async fn hold_snapshot(&self, tables: &[TableName]) -> Result<()> {
        const DOING: &str = "open the tables to compare at the destination";
        let query = format!(
            "SELECT format('LOCK ONLY %s IN ACCESS SHARE MODE;', oid::regclass) FROM pg_class WHERE oid = ANY ({}) AND relkind IN ('r', 'p')",
            super::copy::classes(&tables.iter().collect::<Vec<_>>())
        );
        // An older snapshot would see a table that has been truncated as empty.
        let locks = self.target.text_rows(&query).await.doing(DOING)?.concat().concat();
        let sql = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ WRITE; SET LOCAL lock_timeout = '5s'; {locks} SELECT 1; SAVEPOINT opened"
        );
        self.target.client.batch_execute(&sql).await.doing(DOING)
    }

    async fn describe(&self, examined: &Examined) -> Result<TargetTable> {
        let name = examined.table.target();
        let found = self.target.describe(&name).await.doing(&format!("describe {name} at the destination"))?;
        found.ok_or_else(|| Fault::passing(format!("{name} has been dropped at the destination meanwhile")))
    }

    /// The condition for the rows that are the stream's.
    async fn own_rows(&self, examined: &Examined) -> Result<String> {
        let name = examined.table.target();
        Ok(self
            .target
            .replaced_rows(&name)
            .await
            .doing(&format!("describe {name} at the destination"))?
            .unwrap_or("true".into()))
    }

    async fn count(&self, name: &TableName) -> Result<TableCounts> {
        let query = format!(
            "SELECT count(*) FILTER (WHERE ours IS NULL), count(*) FILTER (WHERE ours IS NOT NULL AND theirs IS NOT NULL),
                count(*) FILTER (WHERE theirs IS NULL) FROM {FOUND}"
        );
        let counted = self.target.text_rows(&query).await.doing(&format!("compare {name}"))?.concat();
        Ok(TableCounts::new(name, [0, 1, 2].map(|at| counted[at].parse().unwrap_or_default())))
    }

    async fn run(&self, sql: &str, examined: &Examined) -> Result<()> {
        let doing = format!("compare {}", examined.table.target());
        self.target.client.batch_execute(sql).await.map_err(|error| rejection(&error.into(), &doing))
    }

    /// Takes the table that is open, or opens this one.
    async fn table(&mut self, examined: &Examined) -> Result<TargetTable> {
        if let Some(open) = self.open.take() {
            return Ok(open);
        }
        let table = self.describe(examined).await?;
        if self.asked.mends {
            self.target.begin().await?;
        }
        self.run(&Pairing::new(examined, &table).create_theirs(), examined).await.map(|()| table)
    }

    async fn mend(&mut self, pairing: &Pairing<'_>, examined: &Examined) -> Result<()> {
        let refused = |error: DbError| rejection(&error, &format!("mend {}", examined.table.target()));
        if !pairing.has_fixed_identity() {
            match self
                .target
                .client
                .batch_execute(&format!("SAVEPOINT mend; {}", pairing.mend()))
                .await
                .map_err(DbError::from)
            {
                // Rows may have to swap a unique value.
                Err(error) if error.is(UNIQUE_VIOLATION) || error.is("23P01") => {
                    self.run("ROLLBACK TO mend", examined).await?
                }
                outcome => return outcome.map_err(refused),
            }
        }
        self.target.client.batch_execute(&pairing.replace()).await.map_err(|error| refused(error.into()))
    }
}

#[async_trait]
impl Examiner for Comparer {
    fn objects(&mut self) -> Option<&mut dyn ObjectExaminer> {
        Some(self)
    }

    fn found(&mut self) -> &mut Compared {
        self.findings.compared()
    }

    async fn unfit(&mut self, examined: &Examined) -> Result<Option<Unfit>> {
        let name = examined.table.target();
        let found = self.target.describe(&name).await.doing(&format!("describe {name} at the destination"))?;
        let Some(table) = found else { return Ok(Some(Unfit::Missing)) };
        let lacking = examined.compared.columns.iter().find(|name| table.column(name).is_none());
        Ok(lacking.map(|name| Unfit::Columns(format!("it lacks the column {name}"))))
    }

    async fn sums(&mut self, examined: &Examined) -> Result<Option<Vec<u64>>> {
        let (table, columns) = (self.describe(examined).await?, &examined.compared.columns);
        let Some(hashing) = Pairing::new(examined, &table).hashing() else { return Ok(None) };
        let rows = format!("{} WHERE {}", Pairing::new(examined, &table).only, self.own_rows(examined).await?);
        let sql = sums_sql(&rows, columns, hashing);
        let rows =
            self.target.text_rows(&sql).await.doing(&format!("read {} at the destination", examined.table.target()))?;
        Ok(read_sums(rows.iter().map(|row| [&*row[0], &*row[1]]), hashing))
    }

    async fn take_rows(&mut self, examined: &Examined, rows: Bytes) -> Result<()> {
        self.open = Some(self.table(examined).await?);
        let copying = async {
            self.target.copy_in(&self.target.client.prepare(&format!("COPY {THEIRS} FROM STDIN")).await?, [rows]).await
        };
        copying
            .await
            .map(drop)
            .map_err(|error| rejection(&error, &format!("take the source's rows of {}", examined.table.name)))
    }

    async fn compare(&mut self, examined: &Examined, ranges: Option<&Ranges>) -> Result<()> {
        let table = self.table(examined).await?;
        let (pairing, name) = (Pairing::new(examined, &table), examined.table.target());
        let find = pairing.find(ranges, &self.own_rows(examined).await?);
        let found = self.target.text_rows(&find).await;
        found.map_err(|error| rejection(&error, &format!("compare {name}")))?;
        if let Some(horizon) = self.target.member.horizon.as_ref().filter(|_| self.asked.mends) {
            let query = format!("SELECT millrace.peer_key({0}, 's'), millrace.peer_key({0}, 't')", table.id);
            let keys = self.target.text_rows(&query).await.doing(&format!("compare {name}"))?.concat();
            let spared = self.target.text_rows(&pairing.spare_newer(horizon, &keys)).await;
            self.findings.spare(spared.doing(&format!("compare {name}"))?.concat().concat().parse().unwrap_or(0));
        }
        if let Some(filter) = self.asked.filter.clone() {
            self.keep_matching(&pairing, &filter).await?;
        }
        let counts = self.count(&name).await?;
        if counts.total() > 0 {
            self.list(&pairing).await?;
        }
        if self.asked.mends {
            if counts.total() > 0 {
                self.mend(&pairing, examined).await?;
                // The destination computes these itself, perhaps by another function or in another locale.
                if pairing.has_generated() && self.asked.filter.is_none() && self.target.member.horizon.is_none() {
                    let again = self.target.text_rows(&format!("CLOSE ALL; DROP TABLE {FOUND}; {find}")).await;
                    again.doing(&format!("compare {name}"))?;
                    let left = self.count(&name).await?;
                    self.findings.compared().unmended.extend((left.total() > 0).then_some(left));
                }
            }
            self.target.commit_beside_ledger().await?;
        } else {
            self.run("ROLLBACK TO opened", examined).await?;
        }
        self.findings.count(counts);
        Ok(())
    }

    fn finish(self: Box<Self>, asked: &Comparison) -> Compared {
        let (compared, statements) = self.findings.finish();
        let sql = asked
            .script
            .map(|end| compare::script(&self.target.stream.name, end, script::SETTINGS, &statements, &compared));
        Compared { sql, ..compared }
    }
}
