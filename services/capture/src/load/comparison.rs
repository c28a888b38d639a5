//! The source's half of a comparison: one snapshot, each table's sums, and the rows that apply then asks for.

use std::time::Duration;

use millrace_model::{
    Fault, Position, Result, TableRef,
    compare::{Answer, Ask, ComparedTable, HashedAs, Hashing, key_values},
    request::Keys,
    schema::Description,
};
use millrace_postgres::{
    compare::{has_keys, in_ranges},
    source::{Reader, SourceTable},
};
use millrace_store::StreamPlan;
use millrace_wire::{CompareStart, LoadEntry};
use serde_json::Value as Json;

use super::{
    Loads,
    attempt::give_way,
    reading::{Chunks, READER_BYTES, Shaper, Wanted},
    rules,
    window::Outflow,
};
use crate::peers::barrier::Barrier;

const POLL: Duration = Duration::from_millis(20);

/// One table's part in it.
struct Part {
    table: SourceTable,
    shaper: Shaper,
    slice: Option<String>,
    compared: ComparedTable,
}

fn plain_keys(columns: &[String], rows: Vec<Vec<String>>) -> Keys {
    Keys { columns: columns.iter().map(|name| (name.clone(), String::new())).collect(), rows }
}

impl Part {
    fn new(table: SourceTable, shaper: Shaper, slice: Option<String>, keys: Option<&Vec<Json>>) -> Result<Self> {
        let (columns, key, source_columns) = match &shaper {
            None => (table.loaded.columns.clone().unwrap_or_default(), table.key.clone(), table.loaded.columns.clone()),
            Some((own, shaper)) => {
                let sources = shaper.columns().iter().map(|name| shaper.source_of(name)).collect::<Option<_>>();
                let has_key =
                    !table.key.is_empty() || own.binding.as_ref().is_some_and(|binding| binding.rule.key.is_some());
                (
                    shaper.columns(),
                    if has_key { shaper.key() } else { Vec::new() },
                    sources.filter(|_| !shaper.filters() && slice.is_none()),
                )
            }
        };
        let wrong = || match &key[..] {
            [] => Fault::blocked(format!("{} has no key", table.loaded.name), "Choose its rows with --where."),
            key => Fault::blocked(
                format!("a key of {} has just the columns {key:?}", table.loaded.name),
                "Write it as NAME=VALUE, with commas between.",
            ),
        };
        let rows = keys.map(|keys| {
            keys.iter().map(|own| key_values(own, &key).filter(|_| !key.is_empty()).ok_or_else(wrong)).collect()
        });
        let keys = rows.transpose()?.map(|rows| plain_keys(&key, rows));
        let hashing = source_columns.as_ref().filter(|_| keys.is_none()).map(|names: &Vec<String>| {
            let hashed_as = |name: &String| table.hashed_as.get(name).copied().unwrap_or(HashedAs::Text);
            Hashing::new(table.likely_rows(), names.iter().map(hashed_as).collect())
        });
        Ok(Self {
            compared: ComparedTable { id: table.loaded.id, columns, key, source_columns, hashing, keys },
            table,
            shaper,
            slice,
        })
    }

    /// `None` if it is equal.
    fn wanted(self, answer: &Answer) -> Option<(Wanted, Shaper)> {
        let Self { table, shaper, slice, compared: ComparedTable { id, key, source_columns, hashing, keys, .. } } =
            self;
        let source_of =
            |name: &String| shaper.as_ref().map_or(Some(name.clone()), |(_, shaper)| shaper.source_of(name));
        let lookup = keys
            .zip(key.iter().map(source_of).collect::<Option<Vec<_>>>())
            .map(|(keys, key)| has_keys(&plain_keys(&key, keys.rows)));
        let ranges = match hashing.zip(source_columns) {
            Some((hashing, columns)) => Some(in_ranges(&columns, &hashing, answer.differing.as_ref()?.get(&id)?)),
            None => None,
        };
        Some((
            Wanted { table, is_lookup: lookup.is_some(), condition: lookup.or(ranges), with_versions: false }
                .within(slice),
            shaper,
        ))
    }
}

struct Round<'a> {
    loads: &'a Loads,
    stream: &'a StreamPlan,
    number: u64,
    attempt: u64,
    outflow: Outflow<'a>,
}

impl Loads {
    /// Its faults go to apply, which decides whether to ask again.
    pub(super) async fn compare(&self, stream: &StreamPlan, number: u64) -> Result<()> {
        let store = &self.capture.node.store;
        let Some(ask) = store.asked(number).await? else { return Ok(()) };
        let outflow = Outflow::new(&*self.queues, stream.comparison_queue(&store.installation));
        let mut round =
            Round { loads: self, stream, number, attempt: store.begin_load_attempt(&stream.id).await?, outflow };
        match round.run(ask).await {
            Ok(()) => Ok(()),
            Err(fault) => {
                round.send(&LoadEntry::Compare { round: number, start: Err(fault.context("at the source")) }).await
            }
        }
    }
}

impl Round<'_> {
    async fn send(&mut self, entry: &LoadEntry) -> Result<()> {
        self.outflow.send(self.attempt, entry).await
    }

    async fn answer(&mut self, with_ranges: bool) -> Result<Answer> {
        let answer = self.loads.capture.node.store.answered(self.number, with_ranges).await?;
        let answer =
            answer.ok_or_else(|| Fault::passing("apply has fallen silent, so the comparison gave up its snapshot"))?;
        self.outflow.taken(answer.offset);
        Ok(answer)
    }

    async fn run(&mut self, Ask { mut tables, keys, mends }: Ask) -> Result<()> {
        let (loads, stream) = (self.loads, self.stream);
        // Between two members that have had the same changes, what differs is no change on its way.
        let (store, members) = (&loads.capture.node.store, stream.members().filter(|_| mends));
        if let Some((from, to)) = members {
            Barrier::levelling(store, &from.group, [from.member, to.member], None).await?.pass().await?;
        }
        let (mut source, mut snapshot) = (loads.source.connect().await?, loads.snapshot(self.attempt).await?);
        let ids: Vec<u32> = tables.iter().map(|table: &TableRef| table.id).collect();
        // A slice may depend on tables that are not compared.
        if stream.shaping.joins() {
            let all = store.stream_tables(&stream.id).await?.into_iter().map(|own| own.table);
            tables.extend(all.filter(|table| !ids.contains(&table.id)));
        }
        let mut description = match stream.shaping.binds_any() {
            true => loads.describe(stream, &ids, &mut snapshot, &mut source).await?,
            false => Description::default(),
        };
        loads.pass_snapshot(&mut source).await?;
        if let Some((from, to)) = members {
            Barrier::levelling(store, &from.group, [to.member, from.member], Some(from.member)).await?.pass().await?;
        }
        let mut found = snapshot.tables(&ids).await?;
        found.retain(|table| table.loaded.columns.is_some());
        let (shapers, mut slices) =
            rules::shape(stream, &*loads.capture.node.secrets, tables, &mut description, &found)?;
        let (readers, pids) = loads.readers(&snapshot, &found).await?;
        let parts = found.into_iter().zip(shapers).map(|(table, shaper)| {
            let slice = slices.remove(&table.loaded.id);
            Part::new(table, shaper, slice, keys.as_ref())
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let tables = parts.iter().map(|part| part.compared.clone()).collect();
        let start = Ok(CompareStart { snapshot: Position::new(loads.incarnation, snapshot.lsn), tables });
        self.send(&LoadEntry::Compare { round: self.number, start }).await?;
        tokio::select! {
            sent = self.send_parts(parts, readers) => sent,
            fault = give_way(&mut source, &pids) => match fault? {},
        }
    }

    async fn send_parts(&mut self, parts: Vec<Part>, mut readers: Vec<Reader>) -> Result<()> {
        let loads = self.loads;
        for part in &parts {
            if let Some((hashing, columns)) = part.compared.hashing.as_ref().zip(part.compared.source_columns.as_ref())
            {
                let sums = readers[0].sums(&part.table.loaded, columns, hashing).await?;
                self.send(&LoadEntry::Sums { table: part.compared.id, sums }).await?;
            }
        }
        readers[0].unlock().await?;
        let mut answer = self.answer(true).await?;
        while answer.differing.is_none() {
            tokio::time::sleep(POLL).await;
            answer = self.answer(true).await?;
        }
        let _memory = loads.capture.node.memory.take(READER_BYTES * readers.len());
        let mut chunks =
            Chunks::start(readers, parts.into_iter().filter_map(|part| part.wanted(&answer)).collect(), &loads.pacer);
        while let Some(rows) = chunks.next().await? {
            while self.outflow.is_full() {
                tokio::time::sleep(POLL).await;
                self.answer(false).await?;
            }
            self.send(&LoadEntry::Rows(rows)).await?;
        }
        Ok(())
    }
}
