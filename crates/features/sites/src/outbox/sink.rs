//! The sink that records its calls, for a site to replay on its own database.

use std::collections::HashMap;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use millrace_checkpoint::{Checkpoint, Reloads, Stage, TableEntry};
use millrace_connector::{
    AlterOutcome, Build, DdlDecision, Durability, ForwardingSink, Interface, LoadSink, ModeSink, ResolvedConflict,
    SchemaSink, Sink, TableRows, TableSink, VerifySink, WriteError, WriteMode, nothing_to_build,
};
use millrace_mailbox::{Call, Part, chained};
use millrace_model::{
    Change, Fault, FaultCode, Finding, Op, Position, Result, Signal, TableName, TableRef,
    report::Phase,
    schema::{Description, Kind, Object, SchemaChange, SequenceValues},
    settings::{OnConflict, Size},
    site::Uploaded,
};

use super::{Outbox, Shared, State};
use crate::{change::SiteChange, table::SiteTable};

/// The commit that is being made.
#[derive(Default)]
struct Open {
    /// What is not yet in a part.
    data: Vec<u8>,
    parts: u64,
    bytes: u64,
    /// The checksum that the next part follows, once this commit has a part.
    digest: Option<u32>,
    has_changed_schema: bool,
    has_finished: bool,
    /// The site's changes that the transaction makes, by their digests. The last of each list comes first.
    echoes: HashMap<u64, Vec<u64>>,
    site_tables: HashMap<u32, SiteTable>,
}

pub(crate) struct MailboxSink {
    outbox: Shared,
    uploads: bool,
    open: Open,
    /// Builds are begun between commits, and so outlast a rollback.
    builds: Vec<Call>,
}

impl MailboxSink {
    pub(crate) fn new(outbox: Shared, uploads: bool) -> Self {
        Self { outbox, uploads, open: Open::default(), builds: Vec::new() }
    }

    /// An uploaded change fires the source's triggers. If the site had them too, it would have their effects twice.
    fn for_site(&self, objects: &[Object]) -> Vec<Object> {
        let is_sent = |object: &&Object| !(self.uploads && matches!(object.kind, Kind::Trigger | Kind::Rule));
        objects.iter().filter(is_sent).cloned().collect()
    }

    fn next_part(&mut self, state: &State, is_last: bool) -> Part {
        let open = &mut self.open;
        let data: Vec<u8> = open.data.drain(..open.data.len().min(Part::BYTES)).collect();
        let part =
            Part { point: (state.track.sent, open.parts), is_last, follows: open.digest.unwrap_or(state.digest), data };
        open.parts += 1;
        open.bytes += part.data.len() as u64;
        open.digest = Some(chained(part.follows, &part.data));
        part
    }

    async fn record(&mut self, call: Call, payload: &[u8]) -> Result<()> {
        if self.open.data.is_empty() {
            for build in &self.builds {
                build.put(&[], &mut self.open.data);
            }
        }
        call.put(payload, &mut self.open.data);
        let outbox = self.outbox.clone();
        while self.open.data.len() > Part::BYTES {
            let outbox = outbox.lock().await;
            outbox.store.add(&self.next_part(&outbox.state, false)).await?;
        }
        Ok(())
    }

    /// A generation's first commit has all tables.
    async fn record_checkpoint(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let is_whole = self.outbox.lock().await.state.track.sent == 0;
        let tables = match is_whole {
            true => checkpoint.tables.iter().map(|entry| (entry.table.id, Some(entry.clone()))).collect(),
            false => checkpoint.tables.unsaved().map(|(id, entry)| (id, entry.cloned())).collect(),
        };
        self.record(Call::Checkpoint { progress: checkpoint.progress.clone().into(), tables, is_whole }, &[]).await
    }

    /// The number of the site's change that this one is the echo of.
    fn echoed(&mut self, change: &Change<'_>) -> Option<u64> {
        let site_table = self.open.site_tables.get(&change.schema.table).filter(|_| change.op != Op::Truncate)?;
        let old = (change.op != Op::Insert).then(|| site_table.image(change.schema, change.identity().values()));
        let new = change.new.map(|_| site_table.image(change.schema, change.new_values()));
        let same = SiteChange { table: change.schema.table, old, new, ..SiteChange::default() };
        self.open.echoes.get_mut(&site_table.digest(&same))?.pop()
    }
}

#[async_trait]
impl Sink for MailboxSink {
    async fn claim(&mut self) -> Result<Checkpoint> {
        let outbox = &mut *self.outbox.lock().await;
        let (mut state, tables): (State, Vec<TableEntry>) = outbox.store.state().await?.unwrap_or_default();
        let mut checkpoint = Checkpoint::new(state.progress.clone(), tables);
        if state.generation == 0 || state.reset < outbox.stream.orders.reset {
            if state.generation > 0 {
                let position = checkpoint.position();
                checkpoint.load().lose(position, "its site has been reset".into());
            }
            let State { track, .. } = &mut state;
            track.sent = 0;
            track.posted = (0, 0);
            track.confirmed = (0, 0);
            state.digest = 0;
            state.unconfirmed_bytes = 0;
            state.marker = 0;
            state.trouble = None;
            state.news.trouble = None;
            state.generation = outbox.store.0.epoch.max(state.generation + 1);
            state.reset = outbox.stream.orders.reset;
            state.progress = checkpoint.progress.clone();
        }
        outbox.tables = checkpoint.tables.iter().map(|entry| (entry.table.id, entry.clone())).collect();
        outbox.state = state;
        outbox.folder.create()?;
        outbox.save(true, None, Some(outbox.state.track.confirmed.0..outbox.state.track.sent)).await?;
        if outbox.state.unconfirmed_bytes > outbox.stream.settings.max_backlog.0.0 && !outbox.stream.orders.paused {
            outbox.round(true).await?;
        }
        Ok(checkpoint)
    }

    async fn write(&mut self, changes: &[Change<'_>], _: OnConflict) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        let echoed: Vec<_> = changes.iter().map(|change| self.echoed(change)).collect();
        let mut rest = changes;
        for run in echoed.chunk_by(|a, b| a.is_some() == b.is_some()) {
            let run_changes = rest.split_off(..run.len()).expect("each change has its entry");
            match run_changes.iter().zip(run).map(|(change, number)| Some((change.schema.table, (*number)?))).collect()
            {
                Some(numbers) => self.record(Call::Own(numbers), &[]).await?,
                None => self.record(Call::Write, &Call::frames(run_changes)).await?,
            }
        }
        Ok(Vec::new())
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, _: Durability) -> Result<()> {
        let shared = self.outbox.clone();
        let has_tables = checkpoint.tables.unsaved().next().is_some();
        let mut outbox = shared.lock().await;
        for (id, entry) in checkpoint.tables.unsaved() {
            outbox.tables.remove(&id);
            outbox.tables.extend(entry.map(|entry| (id, entry.clone())));
        }
        let has_calls = has_tables || !self.open.data.is_empty() || !self.builds.is_empty();
        let cap = outbox.stream.settings.max_backlog.0;
        let unconfirmed = Size(outbox.state.unconfirmed_bytes);
        if has_calls && unconfirmed.0 > cap.0 {
            let remedy = format!(
                "Carry its mailbox both ways, raise max_backlog, or run `millrace reset {}`.",
                outbox.stream.name()
            );
            return Err(Fault::new(
                FaultCode::SiteBacklogFull,
                format!("the site has not confirmed {unconfirmed}, which is more than max_backlog"),
                remedy,
            ));
        }
        let wants_ranges = self.open.has_changed_schema && self.uploads;
        let ranges = if wants_ranges { outbox.key_ranges().await? } else { Vec::new() };
        drop(outbox);
        if has_calls {
            self.record_checkpoint(checkpoint).await?;
        }
        if !ranges.is_empty() {
            self.record(Call::Keys(ranges), &[]).await?;
        }
        let mut outbox = shared.lock().await;
        let last = has_calls.then(|| self.next_part(&outbox.state, true));
        let open = std::mem::take(&mut self.open);
        let state = &mut outbox.state;
        let has_moved = has_calls || state.progress != checkpoint.progress;
        self.builds.clear();
        state.progress = checkpoint.progress.clone();
        state.digest = open.digest.unwrap_or(state.digest);
        state.track.sent += u64::from(has_calls);
        state.unconfirmed_bytes += open.bytes;
        state.owes_verdict |= open.has_finished;
        if has_moved {
            outbox.save(has_tables, last.as_ref(), None).await?;
        }
        // `wait` returns once the marker is reported.
        if checkpoint.phase() == Phase::Live
            && checkpoint.progress.log.marker > outbox.state.marker
            && !outbox.stream.orders.paused
        {
            outbox.round(true).await?;
            outbox.state.marker = checkpoint.progress.log.marker;
        }
        Ok(())
    }

    async fn roll_back(&mut self) -> Result<()> {
        self.open = Open::default();
        Ok(())
    }

    /// The stored parts are deleted with the stream, and the mailbox's files stay.
    async fn release(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn interface(&mut self) -> Interface<'_> {
        Interface::Tables(self)
    }
}

#[async_trait]
impl SchemaSink for MailboxSink {
    /// The site asks for any other table that its database needs loaded.
    async fn alter(
        &mut self,
        change: &SchemaChange,
        checkpoint: &Checkpoint,
        position: Position,
        arrived: &[u32],
        decision: DdlDecision,
    ) -> Result<AlterOutcome> {
        self.record_checkpoint(checkpoint).await?;
        self.record(
            Call::Alter {
                change: SchemaChange { objects: self.for_site(&change.objects), ..change.clone() }.into(),
                position,
                arrived: arrived.to_vec(),
                decision,
            },
            &[],
        )
        .await?;
        self.open.has_changed_schema = true;
        let is_touched = |id: u32| {
            change.objects.iter().any(|object| object.key.1 == id && object.changed)
                || change.dropped.iter().any(|object| object.key.1 == id)
        };
        let loading = checkpoint
            .tables
            .iter()
            .filter(|entry| entry.stage != Stage::Live && entry.stage.phase() == Phase::Loading)
            .map(|entry| entry.table.id);
        let replace = change.rewritten.iter().copied().filter(|id| !change.empty.contains(id)).collect();
        Ok(AlterOutcome {
            reloads: Reloads { replace, restart: loading.filter(|id| is_touched(*id)).collect(), ..Reloads::default() },
            ..AlterOutcome::default()
        })
    }

    async fn reconcile(
        &mut self,
        description: &Description,
        checkpoint: &Checkpoint,
        position: Position,
    ) -> Result<AlterOutcome> {
        self.record_checkpoint(checkpoint).await?;
        self.open.has_changed_schema = true;
        self.record(
            Call::Reconcile(
                Description { objects: self.for_site(&description.objects), ..description.clone() },
                position,
            ),
            &[],
        )
        .await
        .map(|()| AlterOutcome::default())
    }

    fn commits_to_alter(&self, _: &SchemaChange, _: &Checkpoint, _: Position, _: DdlDecision) -> bool {
        false
    }
}

#[async_trait]
impl LoadSink for MailboxSink {
    /// A site's database cannot be reached from here.
    async fn check_is_not_source(&mut self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn prepare(&mut self, tables: &[&TableEntry], description: &Description, snapshot: Position) -> Result<()> {
        let tables = tables.iter().map(|entry| (*entry).clone()).collect();
        let description = Description { objects: self.for_site(&description.objects), ..description.clone() };
        self.record(Call::Prepare(tables, description, snapshot), &[]).await
    }

    async fn clear(&mut self, table: &TableName, replace: bool) -> Result<()> {
        self.record(Call::Clear(table.clone(), replace), &[]).await
    }

    async fn copy(&mut self, rows: Vec<TableRows>, _: bool) -> Result<()> {
        for TableRows { table, columns, chunks, .. } in rows {
            for chunk in chunks {
                self.record(Call::Copy(table.clone(), columns.clone()), &chunk).await?;
            }
        }
        Ok(())
    }

    fn build(&mut self, table: &TableRef, snapshot: Position) -> Build {
        self.builds.push(Call::Build(table.clone(), snapshot));
        nothing_to_build()
    }

    async fn drop_foreign_keys(&mut self, tables: &[&TableRef], position: Position) -> Result<()> {
        self.record(Call::DropForeignKeys(tables.iter().map(|table| (*table).clone()).collect(), position), &[]).await
    }

    async fn finish(&mut self, checkpoint: &Checkpoint) -> Result<Vec<Finding>> {
        self.record_checkpoint(checkpoint).await?;
        self.open.has_changed_schema = true;
        self.open.has_finished = true;
        self.record(Call::Finish, &[]).await.map(|()| Vec::new())
    }
}

#[async_trait]
impl TableSink for MailboxSink {
    async fn set_sequences(&mut self, _: &SequenceValues) -> Result<Vec<Finding>> {
        // A site draws its keys from ranges of its own.
        Ok(Vec::new())
    }

    async fn run(&mut self, sql: &str) -> Result<()> {
        self.record(Call::Run(sql.into()), &[]).await
    }

    fn write_mode(&mut self) -> WriteMode<'_> {
        WriteMode::Forwarded(self)
    }

    fn modes(&mut self) -> Option<&mut dyn ModeSink> {
        None
    }

    fn verification(&mut self) -> Option<&mut dyn VerifySink> {
        None
    }
}

#[async_trait]
impl ForwardingSink for MailboxSink {
    fn exchange_messages(&self) -> BoxFuture<'static, Fault> {
        Box::pin(Outbox::attend(self.outbox.clone()))
    }

    async fn signal(&mut self, signal: &Signal) -> Result<()> {
        let Signal::Upload(_, uploaded) = signal else { return Ok(()) };
        self.open.echoes = HashMap::new();
        self.open.site_tables = HashMap::new();
        match (**uploaded).clone() {
            Uploaded::Ended(verdict) => return self.record(Call::Verdict(verdict), &[]).await,
            Uploaded::Begun { generation, digests } => {
                let outbox = self.outbox.lock().await;
                // After a reset, another database may be reading.
                if generation == outbox.state.generation {
                    for (number, digest) in digests.into_iter().rev() {
                        self.open.echoes.entry(digest).or_default().push(number);
                    }
                }
                self.open.site_tables =
                    outbox.tables.iter().filter_map(|(id, entry)| Some((*id, SiteTable::of(&entry.table)?))).collect();
            }
        }
        Ok(())
    }
}
