//! Holds the source's rows against a destination's. These databases cannot hash as the source does, so all rows
//! of both come here, and are compared as the destination's columns hold them.

mod listing;
mod spool;

use std::{io, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use millrace_model::{
    Change, Fault, Op, Result, Shape, Value,
    compare::{Compared, Comparison, End, Findings, Ranges, TableCounts, script},
    copy::LineReader,
    definitions::OnConflict,
    key_text,
};
use millrace_schedule::{Examined, Examiner, ObjectExaminer, Unfit};

use crate::{
    Sql, Tabular,
    write::{Cells, Failure, Plan, Row, differs},
};
use listing::{Listing, Pair, key_columns};
use spool::{Pairs, Side, Spool, encode};

pub(crate) struct Comparer {
    own: Tabular,
    asked: Comparison,
    findings: Findings,
    /// The table whose rows are coming.
    open: Option<Open>,
}

struct Open {
    plan: Plan,
    key: Vec<usize>,
    /// The only keys to compare, each also encoded.
    keys: Option<Vec<(Cells<'static>, Vec<u8>)>>,
    spool: Spool,
}

fn spooling(error: io::Error) -> Fault {
    Fault::setup(
        format!("could not use a temporary file: {error}"),
        "Let TMPDIR name a folder with room for the table twice.",
    )
}

impl Open {
    fn push(&mut self, side: Side, row: &Cells<'_>) -> Result<()> {
        let key = encode(row, self.key.iter().copied());
        if self.keys.as_ref().is_some_and(|keys| keys.iter().all(|(_, own)| *own != key)) {
            return Ok(());
        }
        self.spool.push(side, &key, &encode(row, 0..row.len())).map_err(spooling)
    }

    fn queries(&self, own_rows: &str) -> Vec<Sql> {
        let all = format!("{} FROM {} WHERE {own_rows}", self.plan.select(&self.plan.written), self.plan.quoted);
        let of_key = |(key, _): &(Cells<'_>, _)| {
            let mut sql = Sql::from(format!("{all} AND "));
            self.plan.push_match(&mut sql, &self.key, key, true);
            sql
        };
        self.keys.as_ref().map_or_else(|| vec![Sql::from(&all)], |keys| keys.iter().map(of_key).collect())
    }
}

impl Comparer {
    pub(crate) async fn open(mut own: Tabular, asked: &Comparison) -> Result<Self> {
        if asked.mends {
            own.evict("compare").await?;
        } else {
            own.session.steer(own.session.dialect.syntax().begin_snapshot).await?;
        }
        Ok(Self { own, asked: asked.clone(), findings: Findings::default(), open: None })
    }

    /// Takes the table that is open, or opens this one.
    async fn table(&mut self, examined: &Examined) -> Result<Open> {
        if let Some(open) = self.open.take() {
            return Ok(open);
        }
        let (compared, key) = (&examined.compared, key_columns(examined));
        let unknown = || differs(format!("{} is not known at the destination", examined.table.name));
        let mut shape =
            Shape::clone(&self.own.forms.get(examined.table.id).ok_or_else(unknown)?.shape(&compared.columns));
        shape.full_identity = key.is_empty();
        shape
            .columns
            .iter_mut()
            .for_each(|column| column.identifies = key.is_empty() || compared.key.contains(&column.name));
        let plan = self.own.plan_anew(&Arc::new(shape)).await?;
        let keys = compared.keys.as_ref().map(|keys| {
            let cells = |row: &Vec<String>| {
                let text = |name: &String| {
                    keys.columns.iter().zip(row).find(|((own, _), _)| own == name).map(|(_, text)| text)
                };
                let values = compared
                    .columns
                    .iter()
                    .map(|name| text(name).map_or(Value::Null, |text| Value::Text(text.as_bytes())));
                let cells =
                    plan.cells(values, &key).ok()?.into_iter().map(|cell| cell.map(|own| own.into_owned())).collect();
                let encoded = encode(&cells, key.iter().copied());
                Some((cells, encoded))
            };
            let mut keys: Vec<_> = keys.rows.iter().filter_map(cells).collect();
            keys.sort_by(|a, b| a.1.cmp(&b.1));
            keys.dedup_by(|a, b| a.1 == b.1);
            keys
        });
        Ok(Open { plan, key, keys, spool: Spool::new().map_err(spooling)? })
    }

    /// Returns how many there are of each kind.
    fn list(&mut self, listing: &Listing<'_>, found: &mut Pairs) -> Result<[u64; 3]> {
        let mut counts = [0; 3];
        for rows in found.read().map_err(spooling)? {
            let rows = rows.map_err(spooling)?;
            let pair = Pair::new(&rows);
            if !listing.counts(&pair)? {
                continue;
            }
            counts[pair.op().1] += 1;
            if self.findings.has_room() {
                let (difference, statement) =
                    (listing.difference(&pair), self.asked.script.map(|end| listing.statement(end, &pair)));
                let bytes = serde_json::json!(difference).to_string().len()
                    + statement.as_ref().map_or(0, |(_, sql)| sql.len());
                self.findings.list(difference, bytes);
                statement.into_iter().for_each(|(rank, sql)| self.findings.add_statement(rank, sql));
            }
        }
        Ok(counts)
    }

    /// Deletes come first, then updates, then inserts. A row whose new unique value another still has is
    /// deleted and inserted instead, so that rows can swap them.
    async fn mend(&mut self, listing: &Listing<'_>, found: &mut Pairs) -> Result<()> {
        let (plan, mut postponed) = (listing.plan, Pairs::new().map_err(spooling)?);
        self.own.session.begin().await?;
        for due in ["delete", "update", "insert", "postponed"] {
            let rows = if due == "postponed" { postponed.read() } else { found.read() };
            for rows in rows.map_err(spooling)? {
                let rows = rows.map_err(spooling)?;
                let (pair, none) = (Pair::new(&rows), Vec::new());
                if due != "postponed" && (pair.op().0 != due || !listing.counts(&pair)?) {
                    continue;
                }
                let new = pair.source.as_ref().unwrap_or(&none);
                let (identity, op) =
                    (pair.destination.as_ref().unwrap_or(new), [Op::Insert, Op::Update, Op::Delete][pair.op().1]);
                let refuse = |failure: Failure| failure.fault(plan, "mend", &key_text(&listing.difference(&pair).key));
                let met =
                    self.own.write_row(plan, Row { op, identity, new }, OnConflict::Stop).await.map_err(refuse)?;
                if met.is_some() && op == Op::Update {
                    self.own
                        .write_row(plan, Row { op: Op::Delete, identity, new }, OnConflict::Stop)
                        .await
                        .map_err(refuse)?;
                    postponed.push([&rows[0], &[]]).map_err(spooling)?;
                } else if met.is_some() && op == Op::Insert {
                    let cause = format!(
                        "a row that was not compared holds a unique value of one that {} needs",
                        plan.table.name
                    );
                    return Err(Fault::blocked(cause, "Repair the whole table, or delete the row that is in the way."));
                }
            }
        }
        self.own.commit_beside_ledger().await
    }
}

#[async_trait]
impl Examiner for Comparer {
    fn objects(&mut self) -> Option<&mut dyn ObjectExaminer> {
        None
    }

    fn found(&mut self) -> &mut Compared {
        self.findings.compared()
    }

    async fn unfit(&mut self, examined: &Examined) -> Result<Option<Unfit>> {
        let Some(table) = self.own.session.describe(&self.own.name_at(&examined.table.target())).await? else {
            return Ok(Some(Unfit::Missing));
        };
        let lacking = examined.compared.columns.iter().find(|name| table.column(name).is_none());
        Ok(lacking.map(|name| Unfit::Columns(format!("it lacks the column {name}"))))
    }

    async fn sums(&mut self, _: &Examined) -> Result<Option<Vec<u64>>> {
        Ok(None)
    }

    async fn take_rows(&mut self, examined: &Examined, lines: Bytes) -> Result<()> {
        let (mut open, mut reader) = (self.table(examined).await?, LineReader::default());
        for line in lines.split_inclusive(|byte| *byte == b'\n') {
            let row = reader
                .read(line, open.plan.columns.len())
                .ok_or_else(|| Fault::passing("a compared row lacks columns"))?;
            let cells = open.plan.cells(row.values(), &open.plan.written);
            let cells = cells.map_err(|unfit| {
                open.plan.refuse(&Change::new(&open.plan.shape, Op::Insert, None, Some(row)), unfit)
            })?;
            open.push(Side::Source, &cells)?;
        }
        self.open = Some(open);
        Ok(())
    }

    async fn compare(&mut self, examined: &Examined, _: Option<&Ranges>) -> Result<()> {
        let mut open = self.table(examined).await?;
        let doing = format!("read {}", open.plan.table.name);
        for query in open.queries(&self.own.own_rows()) {
            let mut rows = self.own.session.driver.rows(query);
            while let Some(row) = rows.try_next().await.map_err(|error| error.rejection(&doing))? {
                let row = open.plan.read(&open.plan.written, row);
                open.push(Side::Destination, &row)?;
                tokio::task::consume_budget().await;
            }
        }
        let Open { plan, spool, .. } = open;
        let mut found =
            tokio::task::spawn_blocking(|| spool.differences()).await.map_err(Fault::passing)?.map_err(spooling)?;
        let form = self.own.forms.get(examined.table.id).expect("its table has been opened");
        let listing = Listing::new(&plan, examined, form, self.asked.filter.as_deref())?;
        let counts =
            TableCounts::new(&plan.shape.name, tokio::task::block_in_place(|| self.list(&listing, &mut found))?);
        if self.asked.mends && counts.total() > 0 {
            self.mend(&listing, &mut found).await?;
        }
        self.findings.count(counts);
        Ok(())
    }

    fn finish(self: Box<Self>, asked: &Comparison) -> Compared {
        let (compared, statements) = self.findings.finish();
        let sql = asked.script.map(|end| {
            let settings = match end {
                End::Source => "SET LOCAL standard_conforming_strings = on; SET LOCAL client_encoding = 'UTF8'; SET CONSTRAINTS ALL DEFERRED;",
                End::Destination => self.own.session.dialect.syntax().script_settings,
            };
            script(&self.own.stream.name, end, settings, &statements, &compared)
        });
        Compared { sql, ..compared }
    }
}
