//! The limit: the log is read and thrown away while, side by side, one connection writes the same
//! changes with set-based statements that were made beforehand. Nothing passes between the two.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use bytes::Bytes;
use futures_util::SinkExt;
use millrace_batch::net::{
    Values, {self},
};
use millrace_model::{Change, Lsn, Op, Row, RowSchema, Secrets, Url};
use millrace_postgres_client::{Endpoint, Server};
use millrace_postgres_source::replication::{Backlog, Logged};
use millrace_rig::Database;
use tokio_postgres::{Client, types::ToSql};

use super::{Contender, End, Peer, advance_slot, copy, publish};
use crate::stage::Stage;

const CHANGES_PER_COMMIT: usize = 20_000;

type Column = Vec<Option<String>>;
type Logs = BTreeMap<u32, (Arc<RowSchema>, Vec<(Op, Option<Vec<u8>>, Option<Vec<u8>>)>)>;

enum Statement {
    Arrays(String, Vec<Column>),
    Copy(String, Bytes),
}

pub(crate) struct Limit<'a> {
    stage: &'a Stage,
    source: Database,
    target: Database,
    slot: String,
    commits: Vec<Vec<Statement>>,
}

struct NoSecrets;

impl Secrets for NoSecrets {
    fn get(&self, _: &str) -> millrace_model::Result<String> {
        unreachable!("the URL names no secret")
    }
}

impl<'a> Limit<'a> {
    pub(crate) fn enter(stage: &'a Stage, source: &Database) -> Self {
        let (target, slot) = (copy(stage, source), publish(source, Peer::Limit));
        source.sql(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"));
        Self { stage, source: source.server.existing(&source.name), target, slot, commits: Vec::new() }
    }

    /// Reads the log in the cheapest way, with one call of the SQL function, and leaves the slot where it was.
    async fn decode(&self, mut take: impl FnMut(Logged<'_>)) {
        let endpoint =
            Endpoint::new(&Url::try_from(self.source.url()).unwrap(), &(std::sync::Arc::new(NoSecrets) as _)).unwrap();
        let backlog = Backlog::new(Server::reach(&endpoint).await.unwrap(), "limit".into(), self.slot.clone());
        let mut log = backlog.peek_all(Lsn(u64::MAX)).await.unwrap();
        while !log.has_ended() {
            log.read().await.unwrap();
            log.drain(&mut take).unwrap();
        }
        log.close().await;
    }
}

/// The workloads' keys are their first columns, their values need no escapes, and they only add to keyless tables.
fn statements(logs: Logs) -> Vec<Statement> {
    let text = |row: Values<'_, '_>, at: usize| row[at].text().map(|text| String::from_utf8(text.to_vec()).unwrap());
    let mut statements = Vec::new();
    for (schema, log) in logs.values() {
        let changes = log.iter().map(|(op, old, new)| Change {
            lsn: Default::default(),
            schema,
            op: *op,
            old: old.as_deref().map(Row),
            new: new.as_deref().map(Row),
        });
        let (table, width) = (schema.name.sql(), schema.columns.len());
        let net = net::by_key(&changes.collect::<Vec<_>>(), width, &[0]).unwrap();
        let value = |at: usize| format!("s.c{at}::{}", if schema.columns[at].type_id == 23 { "int" } else { "bpchar" });
        let rows = |width: usize| {
            let columns = (0..width).map(|at| format!("unnest(${}::text[]) c{at}", at + 1));
            format!(
                "(SELECT {}) s WHERE t.{} = {}",
                columns.collect::<Vec<_>>().join(", "),
                schema.columns[0].name,
                value(0)
            )
        };
        if net.deletes().next().is_some() {
            let keys = net.deletes().map(|row| text(row, 0)).collect();
            statements.push(Statement::Arrays(format!("DELETE FROM {table} t USING {}", rows(1)), vec![keys]));
        }
        if net.updates().next().is_some() {
            let assignments: Vec<String> =
                (1..width).map(|at| format!("{} = {}", schema.columns[at].name, value(at))).collect();
            let columns = (0..width).map(|at| net.updates().map(|(_, row)| text(row, at)).collect()).collect();
            statements.push(Statement::Arrays(
                format!("UPDATE {table} t SET {} FROM {}", assignments.join(", "), rows(width)),
                columns,
            ));
        }
        if net.inserts().next().is_some() {
            let line =
                |row| (0..width).map(|at| text(row, at).unwrap_or("\\N".into())).collect::<Vec<_>>().join("\t") + "\n";
            statements.push(Statement::Copy(
                format!("COPY {table} FROM STDIN"),
                net.inserts().map(line).collect::<String>().into(),
            ));
        }
    }
    statements
}

async fn write(client: &Client, commits: &[Vec<Statement>]) {
    client
        .batch_execute("SET synchronous_commit = off; SET jit = off; SET default_toast_compression = lz4; SET plan_cache_mode = force_generic_plan")
        .await
        .unwrap();
    for statements in commits {
        client.batch_execute("BEGIN").await.unwrap();
        for statement in statements {
            match statement {
                Statement::Arrays(sql, columns) => {
                    let parameters: Vec<_> = columns.iter().map(|column| column as &(dyn ToSql + Sync)).collect();
                    client.execute(sql, &parameters).await.unwrap();
                }
                Statement::Copy(sql, rows) => {
                    let mut sink = std::pin::pin!(client.copy_in(sql).await.unwrap());
                    sink.send(rows.clone()).await.unwrap();
                    sink.finish().await.unwrap();
                }
            }
        }
        client.batch_execute("COMMIT").await.unwrap();
    }
}

impl Contender for Limit<'_> {
    fn hold(&mut self) {
        advance_slot(&self.source, &self.slot, "pg_current_wal_flush_lsn()");
        self.commits.clear();
    }

    fn get_ready(&mut self) {
        let (mut commits, mut logs, mut count) = (Vec::new(), Logs::new(), 0);
        self.stage.runtime.block_on(self.decode(|logged| match logged {
            Logged::Change(Change { schema, op, old, new, .. }) => {
                let (_, log) = logs.entry(schema.table).or_insert_with(|| (schema.clone(), Vec::new()));
                log.push((op, old.map(|row| row.0.to_vec()), new.map(|row| row.0.to_vec())));
                count += 1;
            }
            Logged::Commit if count >= CHANGES_PER_COMMIT => {
                commits.push(statements(std::mem::take(&mut logs)));
                count = 0;
            }
            _ => {}
        }));
        commits.push(statements(logs));
        self.commits = commits;
    }

    fn drain(&mut self, _: u32) -> f64 {
        self.stage.runtime.block_on(async {
            let client = self.stage.client(&self.target).await;
            let started = Instant::now();
            tokio::join!(self.decode(|_| {}), write(&client, &self.commits));
            started.elapsed().as_secs_f64()
        })
    }

    fn end(&self) -> End<'_> {
        End::Target(&self.target)
    }
}
