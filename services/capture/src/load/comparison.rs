//! The source's half of a comparison: one snapshot, each table's sums, and the rows that apply then asks for.

use std::{collections::BTreeSet, time::Duration};

use millrace_model::{
    Fault, Position, Result, TableRef,
    compare::{Answer, Ask, ComparedTable, HashedAs, Hashing, SourceSchema, key_values},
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
    objects,
    reading::{Chunks, READER_BYTES, Shaper, Wanted},
    rules,
    window::Outflow,
    without_panic,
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
        match without_panic(round.run(ask)).await {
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

    async fn run(&mut self, ask: Ask) -> Result<()> {
        let Ask { mut tables, others, keys, mends, .. } = ask.clone();
        let (loads, stream) = (self.loads, self.stream);
        // Between two members that have had the same changes, what differs is no change on its way.
        let (store, members) = (&loads.capture.node.store, stream.members().filter(|_| mends));
        if let Some((from, to)) = members {
            Barrier::levelling(store, &from.group, [from.member, to.member], None).await?.pass().await?;
        }
        let mut source = loads.source.connect().await?;
        // By the snapshot, the stream is to have had what the log does not bring by itself.
        let (mut told, mut earlier_values) = Default::default();
        if ask.with_schema {
            told = crate::drift::make_up(&loads.capture, &mut source).await?;
            earlier_values = loads.pass_snapshot(&mut source).await?;
        }
        let mut snapshot = loads.snapshot(self.attempt).await?;
        let ids: Vec<u32> = tables.iter().map(|table: &TableRef| table.id).collect();
        tables.extend(others);
        let carried: Vec<u32> = tables.iter().map(|table| table.id).collect();
        let mut description = match ask.with_schema || stream.shaping.binds_any() {
            true => loads.describe(stream, &carried, &mut snapshot, &mut source).await?,
            false => Description::default(),
        };
        if ask.with_schema && !source.has_triggers().await? {
            description.exact &= source.schema_fingerprint().await? == told;
        }
        let sequences = [earlier_values, loads.pass_snapshot(&mut source).await?];
        if let Some((from, to)) = members {
            Barrier::levelling(store, &from.group, [to.member, from.member], Some(from.member)).await?.pass().await?;
        }
        let mut found = snapshot.tables(&ids).await?;
        found.retain(|table| table.loaded.columns.is_some());
        // Rules that change a table's columns leave its generated ones out.
        let keeps_generated =
            |id: u32| tables.iter().any(|it| it.id == id && !it.binding.as_ref().is_some_and(|it| it.reshapes()));
        for table in found.iter_mut().filter(|table| ask.with_generated && keeps_generated(table.loaded.id)) {
            table.loaded.columns.get_or_insert_default().extend(table.generated.clone());
        }
        let mut omitted = objects::named(&description.objects);
        let (shapers, mut slices) =
            rules::shape(stream, &*loads.capture.node.secrets, tables, &mut description, &found)?;
        let left = objects::named(&description.objects).into_iter().map(|(key, _)| key).collect::<BTreeSet<_>>();
        omitted.retain(|(key, _)| !left.contains(key));
        let mut digests = objects::Digests::new(&ask, &description);
        let mut schema = None;
        if ask.with_schema {
            let (database, access) = (source.database_facts(&carried).await?, source.access().await?);
            let omitted = omitted.into_iter().map(|(_, name)| name).collect();
            schema = Some(Box::new(SourceSchema { description, omitted, sequences, database, access }));
        }
        let (readers, mut pids) = loads.readers(&snapshot, &found).await?;
        pids.push(snapshot.pid);
        let parts = found.into_iter().zip(shapers).map(|(table, shaper)| {
            let slice = slices.remove(&table.loaded.id);
            Part::new(table, shaper, slice, keys.as_ref())
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let tables = parts.iter().map(|part| part.compared.clone()).collect();
        let start = Ok(CompareStart { snapshot: Position::new(loads.incarnation, snapshot.lsn), tables, schema });
        self.send(&LoadEntry::Compare { round: self.number, start }).await?;
        let sending = async {
            let mut has_more = ask.with_schema;
            while has_more {
                let some = digests.next(&mut snapshot).await?;
                has_more = !some.is_empty();
                self.send(&LoadEntry::Digests(some)).await?;
            }
            self.send_parts(parts, readers).await
        };
        tokio::select! {
            sent = sending => sent,
            fault = give_way(&mut source, &pids) => match fault? {},
        }
    }

    async fn send_parts(&mut self, parts: Vec<Part>, mut readers: Vec<Reader>) -> Result<()> {
        let loads = self.loads;
        for part in &parts {
            if let Some((hashing, columns)) = part.compared.hashing.as_ref().zip(part.compared.source_columns.as_ref())
            {
                let sums = readers[0].sums(&part.table, columns, hashing).await?;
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
