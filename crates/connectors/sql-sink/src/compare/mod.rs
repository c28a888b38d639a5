//! Compares the source's rows with a destination's. These databases cannot hash as the source does, so all rows
//! of both come here, and are compared as the destination's columns hold them.

mod listing;
mod spool;

use std::{io, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use listing::{Listing, Pair, key_columns};
use millrace_connector::{Incomparable, ObjectVerifier, TableVerifier, VerifiedTable};
use millrace_model::{
    Change, Fault, FaultCode, Op, Result, RowSchema, Value,
    compare::{Compared, Comparison, End, Findings, Ranges, TableCounts, script},
    copy::LineReader,
    key_text,
    settings::OnConflict,
};
use spool::{Pairs, Side, Spool, encode};

use crate::{
    Sql, SqlSink,
    load::{name_at, own_rows},
    write::{Cells, Failure, Row, WritePlan, differs, write_row},
};

pub(crate) struct Comparer {
    sink: SqlSink,
    asked: Comparison,
    findings: Findings,
    /// The table whose rows are coming.
    open: Option<Open>,
}

struct Open {
    plan: WritePlan,
    key: Vec<usize>,
    /// The only keys to compare, each also encoded.
    keys: Option<Vec<(Cells<'static>, Vec<u8>)>>,
    spool: Spool,
}

fn spooling(error: io::Error) -> Fault {
    Fault::new(
        FaultCode::StorageFailed,
        format!("could not use a temporary file: {error}"),
        "Let TMPDIR name a folder with room for the table twice.",
    )
}

impl Open {
    fn push(&mut self, side: Side, row: &Cells<'_>) -> Result<()> {
        let key = encode(row, self.key.iter().copied());
        if self.keys.as_ref().is_some_and(|keys| keys.iter().all(|(_, encoded)| *encoded != key)) {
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
    pub(crate) async fn open(mut sink: SqlSink, asked: &Comparison) -> Result<Self> {
        if asked.repairs {
            sink.evict("compare").await?;
        } else {
            sink.session.steer(sink.session.dialect.syntax().begin_snapshot).await?;
        }
        Ok(Self { sink, asked: asked.clone(), findings: Findings::default(), open: None })
    }

    /// Takes the table that is open, or opens this one.
    async fn table(&mut self, verified: &VerifiedTable) -> Result<Open> {
        if let Some(open) = self.open.take() {
            return Ok(open);
        }
        let compared = &verified.compared;
        let key = key_columns(verified);
        let unknown = || differs(format!("{} is not known at the destination", verified.table.name));
        let mut schema = RowSchema::clone(
            &self.sink.records.get(verified.table.id).ok_or_else(unknown)?.row_schema(&compared.columns),
        );
        schema.full_identity = key.is_empty();
        for column in &mut schema.columns {
            column.identifies = key.is_empty() || compared.key.contains(&column.name);
        }
        let plan = self.sink.plan_anew(&Arc::new(schema)).await?;
        let keys = compared.keys.as_ref().map(|keys| {
            let cells = |row: &Vec<String>| {
                let text = |name: &String| {
                    keys.columns.iter().zip(row).find(|((column, _), _)| column == name).map(|(_, text)| text)
                };
                let values = compared
                    .columns
                    .iter()
                    .map(|name| text(name).map_or(Value::Null, |text| Value::Text(text.as_bytes())));
                let cells = plan
                    .cells(values, &key)
                    .ok()?
                    .into_iter()
                    .map(|cell| cell.map(|value| value.into_owned()))
                    .collect();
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

    /// Returns how many differences there are of each kind.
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
                let difference = listing.difference(&pair);
                let statement = self.asked.script.map(|end| listing.statement(end, &pair));
                let bytes = serde_json::json!(difference).to_string().len()
                    + statement.as_ref().map_or(0, |(_, sql)| sql.len());
                self.findings.list(difference, bytes);
                if let Some((rank, sql)) = statement {
                    self.findings.add_statement(rank, sql);
                }
            }
        }
        Ok(counts)
    }

    /// Deletes come first, then updates, then inserts. A row whose new unique value another still has is
    /// deleted and inserted instead, so that rows can swap them.
    async fn repair(&mut self, listing: &Listing<'_>, found: &mut Pairs) -> Result<()> {
        let plan = listing.plan;
        let mut postponed = Pairs::new().map_err(spooling)?;
        self.sink.session.begin().await?;
        for due in ["delete", "update", "insert", "postponed"] {
            let rows = if due == "postponed" { postponed.read() } else { found.read() };
            for rows in rows.map_err(spooling)? {
                let rows = rows.map_err(spooling)?;
                let pair = Pair::new(&rows);
                let none = Vec::new();
                if due != "postponed" && (pair.op().0 != due || !listing.counts(&pair)?) {
                    continue;
                }
                let new = pair.source.as_ref().unwrap_or(&none);
                let identity = pair.destination.as_ref().unwrap_or(new);
                let op = [Op::Insert, Op::Update, Op::Delete][pair.op().1];
                let refuse =
                    |failure: Failure| failure.fault(plan, "repair", &key_text(&listing.difference(&pair).key));
                let met = write_row(&mut self.sink, plan, Row { op, identity, new }, OnConflict::Stop)
                    .await
                    .map_err(refuse)?;
                if met.is_some() && op == Op::Update {
                    write_row(&mut self.sink, plan, Row { op: Op::Delete, identity, new }, OnConflict::Stop)
                        .await
                        .map_err(refuse)?;
                    postponed.push([&rows[0], &[]]).map_err(spooling)?;
                } else if met.is_some() && op == Op::Insert {
                    let cause = format!(
                        "a row that was not compared holds a unique value of one that {} needs",
                        plan.table.name
                    );
                    return Err(Fault::new(
                        FaultCode::NotComparable,
                        cause,
                        "Repair the whole table, or delete the row that is in the way.",
                    ));
                }
            }
        }
        self.sink.commit_beside_checkpoint().await
    }
}

#[async_trait]
impl TableVerifier for Comparer {
    fn objects(&mut self) -> Option<&mut dyn ObjectVerifier> {
        None
    }

    fn found(&mut self) -> &mut Compared {
        self.findings.compared()
    }

    async fn unfit(&mut self, verified: &VerifiedTable) -> Result<Option<Incomparable>> {
        let Some(table) = self.sink.session.describe(&name_at(&self.sink, &verified.table.target())).await? else {
            return Ok(Some(Incomparable::Missing));
        };
        let lacking = verified.compared.columns.iter().find(|name| table.column(name).is_none());
        Ok(lacking.map(|name| Incomparable::Columns(format!("it lacks the column {name}"))))
    }

    async fn sums(&mut self, _: &VerifiedTable) -> Result<Option<Vec<u64>>> {
        Ok(None)
    }

    async fn take_rows(&mut self, verified: &VerifiedTable, lines: Bytes) -> Result<()> {
        let mut open = self.table(verified).await?;
        let mut reader = LineReader::default();
        for line in lines.split_inclusive(|byte| *byte == b'\n') {
            let row = reader
                .read(line, open.plan.columns.len())
                .ok_or_else(|| FaultCode::RowMalformed.fault("a compared row lacks columns"))?;
            let cells = open.plan.cells(row.values(), &open.plan.written);
            let cells = cells.map_err(|unfit| {
                open.plan.refuse(&Change::new(&open.plan.schema, Op::Insert, None, Some(row)), unfit)
            })?;
            open.push(Side::Source, &cells)?;
        }
        self.open = Some(open);
        Ok(())
    }

    async fn compare(&mut self, verified: &VerifiedTable, _: Option<&Ranges>) -> Result<()> {
        let mut open = self.table(verified).await?;
        let doing = format!("read {}", open.plan.table.name);
        for query in open.queries(&own_rows(&self.sink)) {
            let mut rows = self.sink.session.driver.rows(query);
            while let Some(row) = rows.try_next().await.map_err(|error| error.rejection(&doing))? {
                let row = open.plan.read(&open.plan.written, row);
                open.push(Side::Destination, &row)?;
                tokio::task::consume_budget().await;
            }
        }
        let Open { plan, spool, .. } = open;
        let mut found =
            tokio::task::spawn_blocking(|| spool.differences()).await.map_err(Fault::interrupted)?.map_err(spooling)?;
        let record = self.sink.records.get(verified.table.id).expect("its table has been opened");
        let listing = Listing::new(&plan, verified, record, self.asked.filter.as_deref())?;
        let counts =
            TableCounts::new(&plan.schema.name, tokio::task::block_in_place(|| self.list(&listing, &mut found))?);
        if self.asked.repairs && counts.total() > 0 {
            self.repair(&listing, &mut found).await?;
        }
        self.findings.count(counts);
        Ok(())
    }

    fn finish(self: Box<Self>, asked: &Comparison) -> Compared {
        let (compared, statements) = self.findings.finish();
        let sql = asked.script.map(|end| {
            let settings = match end {
                End::Source => "SET LOCAL standard_conforming_strings = on; SET LOCAL client_encoding = 'UTF8'; SET CONSTRAINTS ALL DEFERRED;",
                End::Destination => self.sink.session.dialect.syntax().script_settings,
            };
            script(&self.sink.stream.name, end, settings, &statements, &compared)
        });
        Compared { sql, ..compared }
    }
}
