//! One attempt at a load: one snapshot, the schema as of it, and the rows of every table that awaits them.

use std::time::Duration;

use futures_util::TryStreamExt;
use millrace_model::{
    Fault, Position, Result, Signal, TableRef,
    schema::{Description, LoadedTable},
};
use millrace_postgres::source::{Snapshot, Source};
use millrace_rules::CopyShaper;
use millrace_store::StreamPlan;
use millrace_wire::{LoadEntry, LoadStart};

use super::{Loads, rules, window::Window};

const CHUNK_BYTES: usize = 768 * 1024;
const LOOK_FOR_BLOCKED_EVERY: Duration = Duration::from_millis(500);

impl Loads {
    /// `Ok` also when it gives up because apply has asked anew: the request then stays open.
    pub(super) async fn attempt(&self, stream: &StreamPlan) -> Result<()> {
        let store = &self.capture.node.store;
        let mut window = Window::open(store, &*self.queues, stream).await?;
        let _turn = self.turns.acquire().await.map_err(Fault::passing)?;
        let (attempt, request) = (store.begin_load_attempt(&stream.id).await?, window.request);
        let mut source = self.source.connect().await?;
        let mut snapshot = {
            let _slot = self.spare_slot.lock().await;
            self.capture.behind_open_transactions(self.source.snapshot(attempt)).await?
        };
        let carried: Vec<u32> = window.tables.iter().map(|table| table.table.id).collect();
        let pid = snapshot.pid;
        let (mut description, fingerprint) = tokio::select! {
            described = snapshot.describe(&stream.selection, &carried) => described?,
            fault = give_way(&mut source, pid) => return fault,
        };
        description.exact = source.schema_fingerprint().await? == fingerprint;
        // These also bring even an idle stream beyond the snapshot.
        let sampling = self.capture.sampling.lock().await;
        let (values, _) = source.sample_sequences().await?;
        source.signal(&Signal::Sequences(values)).await?;
        drop(sampling);
        let whole = tokio::select! {
            whole = self.send_tables(stream, attempt, description, &mut snapshot, &mut window) => whole?,
            fault = give_way(&mut source, pid) => return fault,
        };
        if !whole {
            return Ok(());
        }
        window.send(attempt, &LoadEntry::End { request }).await?;
        store.mark_load_served(&stream.id, request).await
    }

    async fn send_tables(
        &self,
        stream: &StreamPlan,
        attempt: u64,
        mut description: Description,
        snapshot: &mut Snapshot,
        window: &mut Window<'_>,
    ) -> Result<bool> {
        let request = window.request;
        let tables = snapshot.tables(&window.awaited(request).collect::<Vec<_>>()).await?;
        snapshot.check_readable(&tables).await?;
        let carried = window.tables.iter().map(|table| table.table.clone()).collect();
        let shapers = rules::shape(stream, &*self.capture.node.secrets, carried, &mut description, &tables)?;
        let as_written = |(table, shaper): (&LoadedTable, &Option<(TableRef, CopyShaper)>)| LoadedTable {
            columns: shaper.as_ref().map(|(_, shaper)| shaper.columns()).or(table.columns.clone()),
            ..table.clone()
        };
        let loaded = tables.iter().zip(&shapers).map(as_written).collect();
        if stream.load_fault.is_some() {
            self.capture.node.store.set_load_fault(&stream.id, None).await?;
        }
        let start = LoadStart {
            request,
            snapshot: Position::new(self.incarnation, snapshot.lsn),
            slot: self.capture.objects(),
            loaded,
            description,
        };
        window.send(attempt, &LoadEntry::Start(start)).await?;
        for (table, shaper) in tables.iter().zip(shapers) {
            if !send_table(table, shaper, attempt, request, snapshot, window).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// False if it was given up.
async fn send_table(
    table: &LoadedTable,
    mut shaper: Option<(TableRef, CopyShaper)>,
    attempt: u64,
    request: u64,
    snapshot: &mut Snapshot,
    window: &mut Window<'_>,
) -> Result<bool> {
    let keys = window.tables.iter().find(|own| own.table.id == table.id).and_then(|own| own.keys.clone());
    let mut rows = if table.columns.is_some() { Some(snapshot.rows(table, keys.as_ref()).await?) } else { None };
    let mut before = 0;
    loop {
        let (mut data, mut count) = (Vec::new(), 0);
        while let Some(stream) = rows.as_mut().filter(|_| data.len() < CHUNK_BYTES) {
            match (stream.try_next().await?, &mut shaper) {
                (Some(row), Some((own, shaper))) => {
                    count += u64::from(shaper.shape(&row, &mut data).map_err(|why| rules::rule_fault(own, why))?);
                }
                (Some(row), None) => {
                    data.extend_from_slice(&row);
                    count += 1;
                }
                (None, _) => rows = None,
            }
        }
        window.make_room().await?;
        if window.awaited(request).all(|id| id != table.id) {
            return Ok(false);
        }
        let last = rows.is_none();
        window.send(attempt, &LoadEntry::Rows { table: table.id, before, count, last, data: data.into() }).await?;
        if last {
            return Ok(true);
        }
        before += count;
    }
}

/// Fails once the load's lock keeps a migration waiting, which would block every query behind it.
async fn give_way(source: &mut Source, pid: i32) -> Result<()> {
    loop {
        tokio::time::sleep(LOOK_FOR_BLOCKED_EVERY).await;
        if source.is_blocked_by(pid).await? {
            source.end_session(pid).await?;
            return Err(Fault::passing(
                "the load gave way to a session that needs a lock on its table, and starts that table again",
            ));
        }
    }
}
