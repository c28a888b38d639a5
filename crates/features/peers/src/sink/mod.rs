//! A member of a peer group as a destination: the PostgreSQL sink, with a merge in place of its plain writes.

mod clashes;
mod constraints;
mod contested;
mod integrity;
mod link;
mod loads;
mod merger;
mod names;
mod parts;
mod records;
mod rewrites;
mod triggers;
mod turn;
mod uncontested;

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use link::Link;
use loads::{clear_versions, copy_versions, guard_loading, lift_guards, record_snapshot_versions};
use merger::{Merger, State};
use millrace_checkpoint::{Checkpoint, DestinationKind, Policy, TableEntry};
use millrace_config::Destination;
use millrace_connector::{
    AlterOutcome, Build, DdlDecision, Durability, INSPECTION_EPOCH, Interface, LoadSink, MergeSink, ModeSink,
    ResolvedConflict, SchemaSink, Sink, SinkConnector, SinkContext, SinkInspector, Subject, SwitchoverTask, TableRows,
    TableSink, Transactions, VerifySink, WriteError, WriteMode,
};
use millrace_model::{
    Change, Finding, Id, Position, Result, Signal, TableName, TableRef, Url,
    peer::Role,
    schema::{Description, SchemaChange, SequenceValues},
    settings::{LoadMode, OnConflict},
};
use millrace_postgres_sink::{ConnectOptions, Inspector, PostgresSink, PostgresSinks, unreadable};
use millrace_store::Node;
use rewrites::forget_rewrites;
use serde_json::Value as Json;
use turn::{end_turn, enter_member, leave_member, member_saves, raise_floor, take_turn};

/// Opens PostgreSQL destinations, as members where a stream is a peer group's.
pub struct MemberSinks {
    pub node: Node,
    pub postgres: PostgresSinks,
}

impl MemberSinks {
    fn link(&self, stream: &Id) -> Option<Arc<Link>> {
        let plan = self.node.plan();
        let stream = plan.stream(stream)?;
        let (from, to) = stream.members()?;
        // Only a stream that is ending may find none, and that writes no signal.
        let objects =
            plan.capture_of(&to.source).map(|capture| self.node.store.installation.source_objects(&capture.id));
        Some(Arc::new(Link {
            from: from.clone(),
            to: to.clone(),
            objects: objects.unwrap_or_default(),
            subscription: stream.subscription.clone(),
            horizon: OnceLock::new(),
        }))
    }

    async fn reach(&self, url: &Url, context: SinkContext, epoch: u64, link: Arc<Link>) -> Result<ConnectOptions> {
        Ok(ConnectOptions { local_writes: Some(link), ..self.postgres.reach(url, context, epoch).await? })
    }
}

#[async_trait]
impl SinkConnector for MemberSinks {
    fn kind(&self) -> DestinationKind {
        self.postgres.kind()
    }

    fn memory(&self, usual: usize) -> usize {
        self.postgres.memory(usual)
    }

    async fn open(&self, settings: &Destination, context: SinkContext, epoch: u64) -> Result<Box<dyn Sink>> {
        let Some(link) = self.link(&context.id) else { return self.postgres.open(settings, context, epoch).await };
        let sink = PostgresSink::connect(self.reach(&settings.url, context, epoch, link.clone()).await?).await?;
        Ok(Box::new(MemberSink { sink, link, state: State::default(), transactions_ended: 0 }))
    }

    async fn inspect(&self, settings: &Destination, context: SinkContext) -> Result<Option<Box<dyn SinkInspector>>> {
        let Some(link) = self.link(&context.id) else { return self.postgres.inspect(settings, context).await };
        Ok(Some(Box::new(Inspector::open(self.reach(&settings.url, context, INSPECTION_EPOCH, link).await?).await?)))
    }

    fn switchover_sql(&self, task: SwitchoverTask, stream: &Id) -> Option<String> {
        self.postgres.switchover_sql(task, stream)
    }
}

struct MemberSink {
    sink: PostgresSink,
    link: Arc<Link>,
    state: State,
    /// Tells which of the connection's transactions `state.open` is about.
    transactions_ended: u64,
}

impl MemberSink {
    fn merger(&mut self) -> Merger<'_> {
        let ended = self.sink.writer.connection.transactions_ended;
        if std::mem::replace(&mut self.transactions_ended, ended) != ended {
            self.state.open = Default::default();
        }
        Merger { writer: &mut self.sink.writer, link: &self.link, state: &mut self.state }
    }
}

#[async_trait]
impl Sink for MemberSink {
    async fn claim(&mut self) -> Result<Checkpoint> {
        let checkpoint = self.sink.claim().await?;
        enter_member(&mut self.merger()).await?;
        Ok(checkpoint)
    }

    async fn write(
        &mut self,
        changes: &[Change<'_>],
        on_conflict: OnConflict,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        self.sink.write(changes, on_conflict).await
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, durability: Durability) -> Result<()> {
        guard_loading(&mut self.merger(), checkpoint).await?;
        let saves = member_saves(&self.merger(), checkpoint);
        self.sink.commit_with(&saves, checkpoint, durability).await
    }

    async fn roll_back(&mut self) -> Result<()> {
        self.state.guarded.clear();
        self.sink.roll_back().await
    }

    async fn release(&mut self) -> Result<Vec<String>> {
        let notes = self.sink.release().await?;
        leave_member(&mut self.sink.writer.connection).await?;
        Ok(notes)
    }

    fn interface(&mut self) -> Interface<'_> {
        Interface::Tables(self)
    }
}

#[async_trait]
impl SchemaSink for MemberSink {
    async fn alter(
        &mut self,
        change: &SchemaChange,
        checkpoint: &Checkpoint,
        position: Position,
        arrived: &[u32],
        decision: DdlDecision,
    ) -> Result<AlterOutcome> {
        self.sink.alter(change, checkpoint, position, arrived, decision).await
    }

    fn commits_to_alter(
        &self,
        change: &SchemaChange,
        checkpoint: &Checkpoint,
        position: Position,
        decision: DdlDecision,
    ) -> bool {
        self.sink.commits_to_alter(change, checkpoint, position, decision)
    }

    async fn reconcile(
        &mut self,
        description: &Description,
        checkpoint: &Checkpoint,
        position: Position,
    ) -> Result<AlterOutcome> {
        self.sink.reconcile(description, checkpoint, position).await
    }
}

#[async_trait]
impl LoadSink for MemberSink {
    async fn check_is_not_source(&mut self, source_marker: &str) -> Result<()> {
        self.sink.check_is_not_source(source_marker).await
    }

    async fn prepare(&mut self, tables: &[&TableEntry], description: &Description, snapshot: Position) -> Result<()> {
        self.sink.prepare(tables, description, snapshot).await
    }

    async fn clear(&mut self, table: &TableName, replace: bool) -> Result<()> {
        self.sink.clear(table, replace).await?;
        clear_versions(&self.merger(), table).await
    }

    async fn copy(&mut self, rows: Vec<TableRows>, may_commit: bool) -> Result<()> {
        let rows = copy_versions(&mut self.merger(), rows).await?;
        self.sink.copy(rows, may_commit).await
    }

    fn build(&mut self, table: &TableRef, snapshot: Position) -> Build {
        self.sink.build(table, snapshot)
    }

    async fn drop_foreign_keys(&mut self, tables: &[&TableRef], position: Position) -> Result<()> {
        self.sink.drop_foreign_keys(tables, position).await
    }

    async fn finish(&mut self, checkpoint: &Checkpoint) -> Result<Vec<Finding>> {
        let notes = self.sink.finish(checkpoint).await?;
        Ok([notes, lift_guards(&mut self.merger(), checkpoint).await?].concat())
    }
}

#[async_trait]
impl TableSink for MemberSink {
    async fn set_sequences(&mut self, values: &SequenceValues) -> Result<Vec<Finding>> {
        self.sink.set_sequences(values).await
    }

    async fn run(&mut self, sql: &str) -> Result<()> {
        self.sink.run(sql).await
    }

    fn write_mode(&mut self) -> WriteMode<'_> {
        WriteMode::Merged(self)
    }

    fn modes(&mut self) -> Option<&mut dyn ModeSink> {
        self.sink.modes()
    }

    fn verification(&mut self) -> Option<&mut dyn VerifySink> {
        self.sink.verification()
    }
}

#[async_trait]
impl MergeSink for MemberSink {
    fn adjust(&self, policy: &mut Policy) {
        policy.skips_loads = !self.link.from.leads;
        policy.has_local_writes = true;
        if !self.link.to.is_seeded {
            policy.first_load = LoadMode::None;
        }
    }

    fn caution(&self) -> &'static str {
        "If you change that member's schema, first run `SET millrace.only_here = on`, or the others follow."
    }

    fn subject(&self, change: &Change<'_>) -> Subject {
        match Role::of(change) {
            Role::Row => Subject::Row,
            Role::Version(table) => Subject::AboutTable(table),
            Role::Seen => Subject::AboutStream,
        }
    }

    async fn merge(
        &mut self,
        changes: &[Change<'_>],
        transactions: &Transactions,
        on_conflict: OnConflict,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        self.merger().merge(changes, transactions, on_conflict).await
    }

    async fn has_applied(
        &mut self,
        change: &SchemaChange,
        position: Position,
        checkpoint: &Checkpoint,
    ) -> Result<bool> {
        let mut merger = self.merger();
        let turn = take_turn(&mut merger, Vec::new()).await?;
        end_turn(&merger).await?;
        let has_applied =
            turn.has_had(&merger.writer.connection.stream, merger.link, change, position, checkpoint.follows_schema())?;
        if let Some(echo) = change.echo.filter(|_| !has_applied && checkpoint.follows_schema()) {
            merger.state.open.relayed = Some((echo.member, echo.at));
        }
        Ok(has_applied)
    }

    async fn begin_load(&mut self, annex: &Json, tables: &[&TableEntry], is_described: bool) -> Result<()> {
        let versions = serde_json::from_value(annex.clone()).map_err(|_| unreadable())?;
        record_snapshot_versions(&mut self.merger(), &versions, tables, is_described).await
    }

    async fn signal(&mut self, signal: &Signal) -> Result<()> {
        match signal {
            Signal::Settled(floor) => raise_floor(&mut self.merger(), *floor).await,
            Signal::Loaded(from) if from.member == self.link.to.member => {
                forget_rewrites(&mut self.sink.writer.connection, from.at).await
            }
            _ => Ok(()),
        }
    }
}
