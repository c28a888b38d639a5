//! One attempt at a load: one snapshot, the schema as of it, and the rows of every table that awaits them.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use millrace_model::{
    Fault, Position, Result, Signal,
    peer::{Membership, Peer},
    schema::{Description, LoadedTable, SequenceValues},
};
use millrace_postgres::{
    compare::has_keys,
    source::{Reader, Snapshot, Source, SourceTable},
};
use millrace_store::{Plan, StreamPlan};
use millrace_wire::{LoadEntry, LoadStart};

use super::{
    Loads,
    reading::{Chunks, READER_BYTES, Shaper, Wanted, open_readers},
    rules,
    window::Window,
};
use crate::peers::barrier::Barrier;

const LOOK_FOR_BLOCKED_EVERY: Duration = Duration::from_millis(500);
/// A snapshot holds back vacuum meanwhile.
const LOG_PATIENCE: Duration = Duration::from_secs(60);
const QUIET_WAIT: Duration = Duration::from_secs(10);

impl Loads {
    /// `Ok` also when it gives up because apply has asked anew: the request then stays open.
    pub(super) async fn attempt(&self, stream: &StreamPlan) -> Result<()> {
        let (node, store) = (&self.capture.node, &self.capture.node.store);
        let mut window = Window::open(store, &*self.queues, stream).await?;
        let by_hand: Vec<u32> =
            window.tables.iter().filter(|it| it.by_hand && it.awaits.is_some()).map(|it| it.table.id).collect();
        if !by_hand.is_empty() && stream.orders.by_hand.is_none() {
            return Ok(());
        }
        let members =
            stream.members().filter(|(_, to)| to.is_seeded || window.awaited(window.request).next().is_some());
        if let Some((from, to)) = members {
            self.level(stream, from, to).await?;
        }
        let turn = self.turns.acquire().await.map_err(Fault::passing)?;
        self.fill_keeping(stream).await?;
        let (attempt, request) = (store.begin_load_attempt(&stream.id).await?, window.request);
        let mut source = self.source.connect().await?;
        let mut snapshot = self.snapshot(attempt).await?;
        let standing = match members {
            Some(_) => Some(
                snapshot
                    .standing(&window.awaited(request).collect::<Vec<_>>())
                    .await?
                    .ok_or_else(|| Fault::passing("its tables are themselves being loaded"))?,
            ),
            None => None,
        };
        let carried: Vec<u32> = window.tables.iter().map(|table| table.table.id).collect();
        let description = self.describe(stream, &carried, &mut snapshot, &mut source).await?;
        self.pass_snapshot(&mut source).await?;
        self.await_log(Position::new(self.incarnation, snapshot.lsn)).await?;

        // Apply takes nothing more until the operator is done, so other tables wait for the next attempt.
        let mut tables = snapshot
            .tables(&if by_hand.is_empty() { window.awaited(request).collect() } else { by_hand.clone() })
            .await?;
        tables
            .iter_mut()
            .for_each(|table| table.loaded.from_block = window.blocks_done.get(&table.loaded.id).copied().unwrap_or(0));
        let is_exported = !by_hand.is_empty() && stream.orders.by_hand.is_some_and(|order| order.done.is_none());
        let start = LoadStart {
            request,
            snapshot: Position::new(self.incarnation, snapshot.lsn),
            slot: self.capture.objects(),
            loaded: Vec::new(),
            description,
            exported: is_exported.then(|| snapshot.name.clone()),
            standing,
        };
        let (readers, pids) = self.readers(&snapshot, &tables).await?;
        let whole = tokio::select! {
            whole = self.send_tables(stream, (attempt, start), tables, by_hand.is_empty().then_some(readers), &mut window) => whole?,
            fault = give_way(&mut source, &pids) => match fault? {},
        };
        if whole {
            window.send(attempt, &LoadEntry::End { request }).await?;
            store.mark_load_served(&stream.id, request).await?;
        }
        drop(turn);
        let is_held = |plan: &Plan| {
            plan.stream(&stream.id)
                .is_some_and(|now| now.orders.by_hand == stream.orders.by_hand && now.load_request <= request)
        };
        node.plan_where(|plan| !(is_exported && is_held(plan))).await;
        Ok(())
    }

    /// Waits until this member has all that the one to be loaded has had.
    async fn level(&self, stream: &StreamPlan, from: &Membership, to: &Peer) -> Result<()> {
        let (store, started, mut said) = (&self.capture.node.store, Instant::now(), None);
        let mut barrier = Barrier::levelling(store, &from.group, [from.member, to.member], None).await?;
        // Its snapshot shows whether those are the same tables.
        barrier.admits_loading = true;
        while let Some(awaited) = barrier.awaited().await? {
            if started.elapsed() > QUIET_WAIT && said.replace(awaited.clone()).as_ref() != Some(&awaited) {
                let fault = Fault::passing(format!("the load starts once {awaited} has caught up"));
                store.set_load_fault(&stream.id, Some(&fault)).await?;
            }
        }
        if said.is_some() { store.set_load_fault(&stream.id, None).await } else { Ok(()) }
    }

    pub(super) async fn snapshot(&self, attempt: u64) -> Result<Snapshot> {
        let _slot = self.spare_slot.lock().await;
        self.capture.behind_open_transactions(self.source.snapshot(attempt)).await
    }

    pub(super) async fn describe(
        &self,
        stream: &StreamPlan,
        carried: &[u32],
        snapshot: &mut Snapshot,
        source: &mut Source,
    ) -> Result<Description> {
        let pids = [snapshot.pid];
        let (description, fingerprint) = tokio::select! {
            described = snapshot.describe(&stream.selection, carried) => described?,
            fault = give_way(source, &pids) => match fault? {},
        };
        Ok(Description { exact: source.schema_fingerprint().await? == fingerprint, ..description })
    }

    /// The sequences' values bring even an idle stream beyond the snapshot.
    pub(super) async fn pass_snapshot(&self, source: &mut Source) -> Result<SequenceValues> {
        let _sampling = self.capture.sampling.lock().await;
        let (values, _) = source.sample_sequences().await?;
        source.signal(&Signal::Sequences(values.clone())).await.map(|()| values)
    }

    /// A failover is held against the log queue alone, so no row may be newer than that.
    async fn await_log(&self, snapshot: Position) -> Result<()> {
        let mut queued = self.capture.queued.subscribe();
        let reached = tokio::time::timeout(LOG_PATIENCE, queued.wait_for(|queued| *queued >= snapshot)).await;
        reached
            .map(drop)
            .map_err(|_| Fault::passing("the load starts once capture has caught up with the source's log"))
    }

    /// With their backends.
    pub(super) async fn readers(&self, snapshot: &Snapshot, tables: &[SourceTable]) -> Result<(Vec<Reader>, Vec<i32>)> {
        let readers =
            open_readers(&self.source, &snapshot.name, tables, self.capture.plan.settings.load_readers.get()).await?;
        let pids = readers.iter().map(|reader| reader.pid).collect();
        Ok((readers, pids))
    }

    /// No rows are sent without `readers`. False if it was given up.
    async fn send_tables(
        &self,
        stream: &StreamPlan,
        (attempt, mut start): (u64, LoadStart),
        tables: Vec<SourceTable>,
        mut readers: Option<Vec<Reader>>,
        window: &mut Window<'_>,
    ) -> Result<bool> {
        let (node, request) = (&self.capture.node, start.request);
        if let Some(first) = readers.iter_mut().flatten().next() {
            for table in tables.iter().filter(|table| table.loaded.columns.is_some()) {
                first.lock(&table.loaded).await?;
            }
            first.unlock().await?;
        }
        let carried = window.tables.iter().map(|table| table.table.clone()).collect();
        let (shapers, mut slices) = rules::shape(stream, &*node.secrets, carried, &mut start.description, &tables)?;
        let as_written = |(table, shaper): (&SourceTable, &Shaper)| LoadedTable {
            columns: shaper.as_ref().map(|(_, shaper)| shaper.columns()).or(table.loaded.columns.clone()),
            ..table.loaded.clone()
        };
        start.loaded = tables.iter().zip(&shapers).map(as_written).collect();
        if stream.load_fault.is_some() {
            node.store.set_load_fault(&stream.id, None).await?;
        }
        window.send(attempt, &LoadEntry::Start(start)).await?;
        let Some(readers) = readers else { return Ok(true) };
        let wanted = |table: SourceTable| {
            let keys =
                window.tables.iter().find(|own| own.table.id == table.loaded.id).and_then(|own| own.keys.as_ref());
            let has = |name: &String| table.loaded.columns.iter().flatten().any(|own| own == name);
            let condition = keys.filter(|keys| keys.columns.iter().all(|(name, _)| has(name))).map(has_keys);
            let slice = slices.remove(&table.loaded.id);
            Wanted { table, is_lookup: condition.is_some(), condition, with_versions: stream.members().is_some() }
                .within(slice)
        };
        let _memory = node.memory.take(READER_BYTES * readers.len());
        let mut chunks = Chunks::start(readers, tables.into_iter().map(wanted).zip(shapers).collect(), &self.pacer);
        while let Some(rows) = chunks.next().await? {
            window.make_room().await?;
            if window.awaited(request).all(|id| id != rows.table) {
                return Ok(false);
            }
            window.send(attempt, &LoadEntry::Rows(rows)).await?;
        }
        Ok(true)
    }
}

/// Fails once these backends' locks keep a migration waiting, which would block every query behind it.
pub(super) async fn give_way(source: &mut Source, pids: &[i32]) -> Result<Infallible> {
    loop {
        tokio::time::sleep(LOOK_FOR_BLOCKED_EVERY).await;
        if source.end_if_in_the_way(pids).await? {
            return Err(Fault::passing(
                "the reading gave way to a session that needs a lock on its table, and goes on later",
            ));
        }
    }
}
