//! The sink that puts its calls on record, for a site to make them on its own database.

use std::collections::HashMap;

use async_trait::async_trait;
use millrace_mailbox::{Call, Part, chained};
use millrace_model::{
    Change, Fault, Finding, Op, Position, Result, TableName, TableRef,
    definitions::{OnConflict, Size},
    report::Phase,
    schema::{Description, Kind, Object, SchemaChange},
    site::{SiteChange, Uploaded},
};
use millrace_rules::Outline;
use millrace_schedule::{
    Altered, Build, Consent, Durability, Ledger, Refusal, Settled, Sink, Stage, TableEntry, TableRows, nothing_to_build,
};

use super::{Shared, State};

/// The commit that is being made.
#[derive(Default)]
struct Open {
    /// What is not yet in a part.
    data: Vec<u8>,
    parts: u64,
    bytes: u64,
    /// What the next part follows, once there is one before it.
    digest: Option<u32>,
    has_reshaped: bool,
    has_finished: bool,
    /// The site's changes that the transaction makes, by their digests. The last of each list comes first.
    echoes: HashMap<u64, Vec<u64>>,
    outlines: HashMap<u32, Outline>,
}

pub(crate) struct MailboxSink {
    office: Shared,
    uploads: bool,
    open: Open,
    /// They are begun between commits, and so outlast a rollback.
    builds: Vec<Call>,
}

impl MailboxSink {
    pub(crate) fn new(office: Shared, uploads: bool) -> Self {
        Self { office, uploads, open: Open::default(), builds: Vec::new() }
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
        (open.parts, open.bytes) = (open.parts + 1, open.bytes + part.data.len() as u64);
        open.digest = Some(chained(part.follows, &part.data));
        part
    }

    async fn record(&mut self, call: Call, payload: &[u8]) -> Result<()> {
        if self.open.data.is_empty() {
            self.builds.iter().for_each(|build| build.put(&[], &mut self.open.data));
        }
        call.put(payload, &mut self.open.data);
        let office = self.office.clone();
        while self.open.data.len() > Part::BYTES {
            let office = office.lock().await;
            office.store.add(&self.next_part(&office.state, false)).await?;
        }
        Ok(())
    }

    /// A generation's first commit has all tables.
    async fn record_ledger(&mut self, ledger: &Ledger) -> Result<()> {
        let is_whole = self.office.lock().await.state.track.sent == 0;
        let tables = match is_whole {
            true => ledger.tables().map(|entry| (entry.table.id, Some(entry.clone()))).collect(),
            false => ledger.unsaved().map(|(id, entry)| (id, entry.cloned())).collect(),
        };
        self.record(Call::Ledger { progress: ledger.progress().clone().into(), tables, is_whole }, &[]).await
    }

    /// The number of the site's change that this one is the echo of.
    fn echoed(&mut self, change: &Change<'_>) -> Option<u64> {
        let outline = self.open.outlines.get(&change.shape.table).filter(|_| change.op != Op::Truncate)?;
        let old = (change.op != Op::Insert).then(|| outline.image(change.shape, change.identity().values()));
        let new = change.new.map(|_| outline.image(change.shape, change.new_values()));
        let same = SiteChange { table: change.shape.table, old, new, ..SiteChange::default() };
        self.open.echoes.get_mut(&outline.digest(&same))?.pop()
    }
}

#[async_trait]
impl Sink for MailboxSink {
    async fn claim(&mut self) -> Result<Ledger> {
        let office = &mut *self.office.lock().await;
        let (mut state, tables): (State, Vec<TableEntry>) = office.store.state().await?.unwrap_or_default();
        let mut ledger = Ledger::new(state.progress.clone(), tables);
        if state.generation == 0 || state.reset < office.stream.orders.reset {
            if state.generation > 0 {
                ledger.lose(ledger.progress().done.at, "its site has been reset".into());
            }
            let State { track, .. } = &mut state;
            (track.sent, track.posted, track.confirmed) = Default::default();
            (state.digest, state.unconfirmed_bytes, state.marker, state.trouble, state.news.trouble) =
                Default::default();
            (state.generation, state.reset) =
                (office.store.0.epoch.max(state.generation + 1), office.stream.orders.reset);
            state.progress = ledger.progress().clone();
        }
        office.tables = ledger.tables().map(|entry| (entry.table.id, entry.clone())).collect();
        office.state = state;
        office.folder.create()?;
        office.save(true, None, Some(office.state.track.confirmed.0..office.state.track.sent)).await?;
        if office.state.unconfirmed_bytes > office.stream.settings.max_backlog.0.0 && !office.stream.orders.paused {
            office.round(true).await?;
        }
        Ok(ledger)
    }

    async fn write(&mut self, changes: &[Change<'_>], _: OnConflict) -> Result<Vec<Settled>, Box<Refusal>> {
        let (echoed, mut rest): (Vec<_>, _) = (changes.iter().map(|change| self.echoed(change)).collect(), changes);
        for run in echoed.chunk_by(|a, b| a.is_some() == b.is_some()) {
            let own = rest.split_off(..run.len()).expect("each change has its entry");
            match own.iter().zip(run).map(|(change, number)| Some((change.shape.table, (*number)?))).collect() {
                Some(numbers) => self.record(Call::Own(numbers), &[]).await?,
                None => self.record(Call::Write, &Call::frames(own)).await?,
            }
        }
        Ok(Vec::new())
    }

    async fn uploaded(&mut self, uploaded: Uploaded) -> Result<()> {
        (self.open.echoes, self.open.outlines) = Default::default();
        match uploaded {
            Uploaded::Ended(verdict) => return self.record(Call::Verdict(verdict), &[]).await,
            Uploaded::Begun { generation, digests } => {
                let office = self.office.lock().await;
                // After a reset, another database may be reading.
                let own = digests.into_iter().rev().filter(|_| generation == office.state.generation);
                own.for_each(|(number, digest)| self.open.echoes.entry(digest).or_default().push(number));
                self.open.outlines =
                    office.tables.iter().filter_map(|(id, own)| Some((*id, Outline::of(&own.table)?))).collect();
            }
        }
        Ok(())
    }

    async fn commit(&mut self, ledger: &Ledger, _: Durability) -> Result<()> {
        let (shared, has_tables) = (self.office.clone(), ledger.unsaved().next().is_some());
        let mut office = shared.lock().await;
        for (id, entry) in ledger.unsaved() {
            office.tables.remove(&id);
            office.tables.extend(entry.map(|entry| (id, entry.clone())));
        }
        let has_calls = has_tables || !self.open.data.is_empty() || !self.builds.is_empty();
        let (cap, unconfirmed) = (office.stream.settings.max_backlog.0, Size(office.state.unconfirmed_bytes));
        if has_calls && unconfirmed.0 > cap.0 {
            let remedy = format!(
                "Carry its mailbox both ways, raise max_backlog, or run `millrace reset {}`.",
                office.stream.name()
            );
            return Err(Fault::setup(
                format!("the site has not confirmed {unconfirmed}, which is more than max_backlog"),
                remedy,
            ));
        }
        let wants_ranges = self.open.has_reshaped && self.uploads;
        let ranges = if wants_ranges { office.key_ranges().await? } else { Vec::new() };
        drop(office);
        if has_calls {
            self.record_ledger(ledger).await?;
        }
        if !ranges.is_empty() {
            self.record(Call::Keys(ranges), &[]).await?;
        }
        let mut office = shared.lock().await;
        let last = has_calls.then(|| self.next_part(&office.state, true));
        let (open, state) = (std::mem::take(&mut self.open), &mut office.state);
        let has_moved = has_calls || state.progress != *ledger.progress();
        self.builds.clear();
        (state.progress, state.digest) = (ledger.progress().clone(), open.digest.unwrap_or(state.digest));
        state.track.sent += u64::from(has_calls);
        state.unconfirmed_bytes += open.bytes;
        state.owes_verdict |= open.has_finished;
        if has_moved {
            office.save(has_tables, last.as_ref(), None).await?;
        }
        // `wait` returns once the marker is reported.
        if ledger.phase() == Phase::Live
            && ledger.progress().marker > office.state.marker
            && !office.stream.orders.paused
        {
            office.round(true).await?;
            office.state.marker = ledger.progress().marker;
        }
        Ok(())
    }

    async fn roll_back(&mut self) -> Result<()> {
        self.open = Open::default();
        Ok(())
    }

    /// The site asks for any other table that its database needs loaded.
    async fn alter(
        &mut self,
        change: &SchemaChange,
        ledger: &Ledger,
        position: Position,
        arrived: &[u32],
        consent: Consent,
    ) -> Result<Altered> {
        self.record_ledger(ledger).await?;
        self.record(
            Call::Alter {
                change: SchemaChange { objects: self.for_site(&change.objects), ..change.clone() }.into(),
                position,
                arrived: arrived.to_vec(),
                consent,
            },
            &[],
        )
        .await?;
        self.open.has_reshaped = true;
        let is_touched = |id: u32| {
            change.objects.iter().any(|own| own.key.1 == id && own.changed)
                || change.dropped.iter().any(|own| own.key.1 == id)
        };
        let loading = ledger
            .tables()
            .filter(|own| own.stage != Stage::Live && own.stage.phase() == Phase::Loading)
            .map(|own| own.table.id);
        let replace = change.rewritten.iter().copied().filter(|id| !change.empty.contains(id)).collect();
        Ok(Altered { replace, restart: loading.filter(|id| is_touched(*id)).collect(), ..Altered::default() })
    }

    async fn conform(&mut self, description: &Description, ledger: &Ledger, position: Position) -> Result<Altered> {
        self.record_ledger(ledger).await?;
        self.open.has_reshaped = true;
        self.record(
            Call::Conform(
                Description { objects: self.for_site(&description.objects), ..description.clone() },
                position,
            ),
            &[],
        )
        .await
        .map(|()| Altered::default())
    }

    async fn prepare(&mut self, tables: &[&TableEntry], description: &Description, snapshot: Position) -> Result<()> {
        let tables = tables.iter().map(|entry| (*entry).clone()).collect();
        let description = Description { objects: self.for_site(&description.objects), ..description.clone() };
        self.record(Call::Prepare(tables, description, snapshot), &[]).await
    }

    async fn run(&mut self, sql: &str) -> Result<()> {
        self.record(Call::Run(sql.into()), &[]).await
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

    async fn untie(&mut self, tables: &[&TableRef], position: Position) -> Result<()> {
        self.record(Call::Untie(tables.iter().map(|table| (*table).clone()).collect(), position), &[]).await
    }

    fn build(&mut self, table: &TableRef, snapshot: Position) -> Build {
        self.builds.push(Call::Build(table.clone(), snapshot));
        nothing_to_build()
    }

    async fn finish(&mut self, ledger: &Ledger) -> Result<Vec<Finding>> {
        self.record_ledger(ledger).await?;
        (self.open.has_reshaped, self.open.has_finished) = (true, true);
        self.record(Call::Finish, &[]).await.map(|()| Vec::new())
    }

    /// Its parts go with the stream, and its files stay.
    async fn release(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}
