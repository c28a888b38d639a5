//! The PostgreSQL sink.
//!
//! Invariant: rows and the done row commit together, on condition that the done row still has
//! this epoch and the sequence that this sink last saw.
//! Crash before COMMIT: neither exists, so the replay applies.
//! Crash after it, or a lost reply: the next claim waits for the row's lock and reads both.
//! Queue offsets cannot serve, because they commit separately.

mod catalog;
mod check;
mod compare;
mod copy;
mod done;
mod exact;
mod fast;
mod guessed;
mod helpers;
mod locks;
mod modes;
mod passthrough;
mod peer;
mod plan;
mod plans;
mod preflight;
mod release;
mod schema;
pub mod switchover;
mod transaction;
mod write;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use foldhash::HashMap;
use futures_util::future::join3;
use millrace_model::{
    Change, Finding, Op, Position, Result, Shape, TableName, TableRef,
    compare::Comparison,
    definitions::OnConflict,
    report::Preflight,
    schema::{Description, SchemaChange, SequenceValues},
};
use millrace_schedule::{
    Altered, Build, Consent, Durability, Examiner, LastRow, Ledger, Recruit, Refusal, Settled, Sink, TableEntry,
    TableRows, TargetStream, dependencies::Orders, peer::Member, runs::tables_of,
};
use tokio_postgres::{Client, Statement};

use crate::{
    Explain, Server,
    error::{DbError, INSUFFICIENT_PRIVILEGE},
    source::{APPLIES, LET_THROUGH},
    sql::session_name,
};

fn work(stream: &TargetStream) -> String {
    format!("millrace_apply_{}", stream.id)
}

fn session(stream: &TargetStream) -> String {
    let [reverses, applies] = [stream.reverses, stream.link.is_some()].map(|is| if is { "on" } else { "off" });
    format!("{SESSION}; SET {LET_THROUGH} = {reverses}; SET {APPLIES} = {applies}")
}

pub struct Target {
    server: Server,
    stream: TargetStream,
    epoch: u64,
    client: Client,
    /// Its backend's.
    pid: i32,
    /// Foreign keys and ordinary triggers are switched off for this session.
    replica: bool,
    round_trip: Duration,
    transaction: transaction::Transaction,
    /// Earlier batches have yet to commit.
    ahead: bool,
    /// The open transaction has changes out of their order.
    reordered: bool,
    move_done_row: Option<Statement>,
    version: Statement,
    plans: HashMap<u32, plans::Planned>,
    /// The statement that calls each table's procedure with rows of a shape.
    calls: HashMap<u32, (Arc<Shape>, Statement)>,
    /// Opened for a load's first large rows.
    copiers: Option<Vec<Target>>,
    /// It makes pending objects, as others do beside it.
    is_builder: bool,
    member: peer::State,
}

const SESSION: &str = "
    -- Without scans, a plan made while a table was small still uses its key.
    SET enable_seqscan = off; SET enable_memoize = off; SET plan_cache_mode = force_generic_plan;
    SET default_transaction_read_only = on; SET check_function_bodies = off;
    SELECT set_config('synchronous_commit', 'local', false) WHERE current_setting('synchronous_commit') = 'off';
    -- Most of the time for a large value is pglz's. Any choice that has been made stands.
    SELECT set_config(name, 'lz4', false) FROM pg_settings
    WHERE name = 'default_toast_compression' AND source = 'default' AND 'lz4' = ANY (enumvals)";

/// The functions behind checks, indexes and generated columns often count on finding each other
/// without a schema. `IS DISTINCT FROM`, `NULLIF` and `CASE` cannot even name the schema of their operator, and would
/// take that of another type. Millrace's own statements qualify every name.
const WIDEN_SEARCH_PATH: &str = "
    SET search_path = '';
    SELECT set_config('search_path', concat_ws(', ', nullif(reset_val, ''), 'public',
        (SELECT string_agg(DISTINCT oprnamespace::regnamespace::text, ', ') FROM pg_operator WHERE oid >= 16384 AND oprname = '='),
        (SELECT string_agg(schema::regnamespace::text, ', ')
        FROM (SELECT DISTINCT pronamespace FROM pg_proc WHERE oid >= 16384 ORDER BY 1 LIMIT 16) AS found (schema))), false)
    FROM pg_settings WHERE name = 'search_path'";

impl Target {
    pub async fn connect(server: Server, stream: TargetStream, epoch: u64) -> Result<Self> {
        let client = server.pipeline(&session_name(&work(&stream), epoch)).await?;
        const DOING: &str = "set up a session at the destination";
        let role = if stream.fires_triggers { "origin" } else { "replica" };
        let (session, replica, version) = join3(
            client.batch_execute(&session(&stream)),
            client.batch_execute(&format!("SET session_replication_role = {role}")),
            plans::prepare_version(&client),
        )
        .await;
        session.doing(DOING)?;
        let replica = match replica.map_err(DbError::from) {
            Err(error) if error.is(INSUFFICIENT_PRIVILEGE) => false,
            result => result.map(|()| !stream.fires_triggers).doing(DOING)?,
        };
        // The lesser of two, in case one met a busy moment.
        let mut round_trip = Duration::MAX;
        for _ in 0..2 {
            let asked = Instant::now();
            client.batch_execute("").await.doing(DOING)?;
            round_trip = round_trip.min(asked.elapsed());
        }
        let pid = client.query_typed_one("SELECT pg_catalog.pg_backend_pid()", &[]).await.doing(DOING)?.get(0);
        let (version, (transaction, ahead, reordered, move_done_row, plans)) =
            (version.doing(DOING)?, Default::default());
        let mut target = Self {
            server,
            stream,
            epoch,
            client,
            pid,
            replica,
            round_trip,
            transaction,
            ahead,
            reordered,
            move_done_row,
            version,
            plans,
            calls: HashMap::default(),
            copiers: None,
            is_builder: false,
            member: peer::State::default(),
        };
        target.schema_changed().await?;
        Ok(target)
    }

    async fn schema_changed(&mut self) -> Result<()> {
        self.plans.clear();
        self.calls.clear();
        self.client.batch_execute(WIDEN_SEARCH_PATH).await.doing("set up a session at the destination")
    }
}

#[async_trait]
impl Sink for Target {
    async fn claim(&mut self) -> Result<Ledger> {
        let ledger = self.claim_done_row().await?;
        self.enter_member().await.map(|()| ledger)
    }

    async fn write(&mut self, changes: &[Change<'_>], on_conflict: OnConflict) -> Result<Vec<Settled>, Box<Refusal>> {
        let watch = changes.iter().any(|change| change.op == Op::Truncate).then(|| self.lock_watch());
        let writing = async {
            if self.stream.relayed {
                self.write_relayed(changes, on_conflict).await
            } else {
                self.write_changes(changes, on_conflict).await
            }
        };
        match watch {
            Some(watch) => watch.guard(writing).await,
            None => writing.await,
        }
    }

    async fn commit(&mut self, ledger: &Ledger, durability: Durability) -> Result<()> {
        self.guard_loading(ledger).await?;
        self.commit_with_done_row(ledger, durability).await
    }

    async fn roll_back(&mut self) -> Result<()> {
        self.abort_transaction().await
    }

    async fn alter(
        &mut self,
        change: &SchemaChange,
        ledger: &Ledger,
        position: Position,
        arrived: &[u32],
        consent: Consent,
    ) -> Result<Altered> {
        self.lock_watch().guard(self.follow_command(change, ledger, position, arrived, consent)).await
    }

    async fn call(&mut self, calls: &[Change<'_>]) -> Result<(), Box<Refusal>> {
        self.call_procedures(calls).await
    }

    async fn check_procedure(&mut self, shape: &Shape) -> Result<()> {
        self.call_sql(shape).await.map(drop)
    }

    async fn last_row(&mut self, table: &TableName, columns: [&str; 2], from: Option<i128>) -> Result<Option<LastRow>> {
        self.read_last_row(table, columns, from).await
    }

    async fn overwrite(&mut self, shape: &Arc<Shape>, values: &[(&str, &str)]) -> Result<()> {
        self.overwrite_rows(&shape.name, values).await
    }

    async fn identify(&mut self, source_slot: &str) -> Result<()> {
        self.refuse_own_source(source_slot).await
    }

    async fn conform(&mut self, description: &Description, ledger: &Ledger, position: Position) -> Result<Altered> {
        self.lock_watch().guard(self.follow_description(description, ledger, position)).await
    }

    async fn prepare(&mut self, tables: &[&TableEntry], description: &Description, snapshot: Position) -> Result<()> {
        self.lock_watch().guard(self.prepare_tables(tables, description, snapshot)).await
    }

    async fn set_sequences(&mut self, values: &SequenceValues) -> Result<Vec<Finding>> {
        self.set_sequence_values(values).await
    }

    async fn run(&mut self, sql: &str) -> Result<()> {
        self.lock_watch().guard(self.pass_through(sql)).await
    }

    async fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.begin().await?;
        self.text_rows(sql).await.doing("use the site's own records")
    }

    async fn clear(&mut self, table: &TableName, replace: bool) -> Result<()> {
        self.lock_watch().guard(self.clear_for_load(table, replace)).await?;
        self.clear_versions(table).await
    }

    async fn copy(&mut self, rows: Vec<TableRows>, may_commit: bool) -> Result<()> {
        let rows = self.copy_versions(rows).await?;
        self.copy_side_by_side(rows, may_commit).await
    }

    async fn untie(&mut self, tables: &[&TableRef], position: Position) -> Result<()> {
        if self.replica {
            Ok(())
        } else {
            let names: Vec<_> = tables.iter().map(|table| table.target()).collect();
            self.lock_watch().guard(self.untie_tables(&names, position)).await
        }
    }

    async fn examine(&mut self, tables: &[&TableRef], asked: &Comparison) -> Result<Box<dyn Examiner>> {
        let mut own = Self::connect(self.server.clone(), self.stream.clone(), self.epoch).await?;
        own.member.horizon.clone_from(&self.member.horizon);
        Ok(Box::new(compare::Comparer::open(own, tables, asked).await?))
    }

    async fn check(&mut self, tables: &[TableRef]) -> Result<Vec<Finding>> {
        self.check_tables(tables).await
    }

    async fn preflight(&mut self, planned: &Preflight) -> Result<Vec<Finding>> {
        preflight::findings(self, planned).await
    }

    fn build(&mut self, table: &TableRef, snapshot: Position) -> Build {
        let (connecting, table) = (Self::connect(self.server.clone(), self.stream.clone(), self.epoch), table.clone());
        Box::pin(async move { connecting.await?.build_table(table.id, &table.target(), snapshot).await })
    }

    async fn finish(&mut self, ledger: &Ledger) -> Result<Vec<Finding>> {
        self.copiers = None;
        let notes = self.lock_watch().guard(self.finish_tables(ledger)).await?;
        Ok([notes, self.lift_guards(ledger).await?].concat())
    }

    async fn release(&mut self) -> Result<Vec<String>> {
        self.end_stream().await
    }

    fn member(&mut self) -> Option<&mut dyn Member> {
        if self.stream.link.is_some() { Some(self) } else { None }
    }

    fn recruit(&self) -> Option<Recruit> {
        // A member's streams take turns.
        if self.stream.link.is_some() {
            return None;
        }
        let (server, stream, epoch) = (self.server.clone(), self.stream.clone(), self.epoch);
        Some(Arc::new(move || {
            let connecting = Self::connect(server.clone(), stream.clone(), epoch);
            Box::pin(async { Ok(Box::new(connecting.await?) as Box<dyn Sink>) })
        }))
    }

    async fn orders(&mut self, changes: &[Change<'_>]) -> Result<Orders> {
        let tables = tables_of(changes, |_| true);
        if tables.iter().map(|table| table.count).sum::<usize>() < changes.len() {
            // A table changes its shape among them.
            return Ok(Orders::default());
        }
        self.plan(&tables).await.map_err(|refusal| refusal.fault)?;
        if !self.plans_hold(&tables).await? {
            self.plan_anew(&tables).await.map_err(|refusal| refusal.fault)?;
        }
        Ok(tables.iter().map(|table| (table.shape.table, self.plans[&table.shape.table].plan.order.clone())).collect())
    }

    async fn write_ahead(&mut self, changes: &[Change<'_>]) -> bool {
        (self.ahead, self.reordered) = (true, true);
        let written = self.write(changes, OnConflict::Stop).await;
        self.ahead = false;
        written.is_ok() && self.steer("SET LOCAL lock_timeout = 0").await.is_ok()
    }

    async fn is_in_the_way(&mut self) -> Result<bool> {
        self.blocks_another().await
    }
}
