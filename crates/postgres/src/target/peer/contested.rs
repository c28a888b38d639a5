//! One table's changes, held against what the member has and decided by the rules.

use std::sync::Arc;

use millrace_model::{
    Change, Conflict, ConflictKind, Contest, Op, Result, RowWriter, Shape, Value, definitions::OnConflict,
    quote_identifier, shown,
};
use millrace_schedule::{
    Refusal, Settled,
    peer::{Keying, Law, Paired, Pairing},
};
use serde_json::{Map, Value as Json};

use super::{
    Share, Work,
    records::{Entries, Entry, text},
};
use crate::target::Target;

/// A record is the last place that has a losing row, so little of it is cut.
const LONGEST_VALUE: usize = 1 << 20;

/// The table that is being merged.
pub(crate) struct Table {
    pub id: u32,
    pub shape: Arc<Shape>,
    pub key: Vec<usize>,
    pub counters: Vec<(String, usize)>,
}

impl Table {
    pub(crate) fn shown(&self, row: &RowWriter) -> Map<String, Json> {
        let columns = self.shape.columns.iter().zip(row.row().values());
        columns.map(|(column, value)| (column.name.clone(), shown(value, column.type_id, LONGEST_VALUE))).collect()
    }

    pub(crate) fn conflict(&self, key: &[u8], op: Op, kind: ConflictKind, contest: Contest) -> Conflict {
        let values = Keying(&self.key).values(text(key)).unwrap_or_default();
        let columns = self.key.iter().map(|at| &self.shape.columns[*at]).zip(values);
        let key = columns
            .map(|(own, value)| (own.name.clone(), shown(Value::Text(value.as_bytes()), own.type_id, LONGEST_VALUE)));
        let (table, op) = (self.shape.name.to_string(), op.name().into());
        Conflict { table, op, kind, key: key.collect(), contest: Some(contest.into()), uploading: None }
    }

    pub(crate) fn change<'a>(&'a self, old: Option<&'a RowWriter>, new: Option<&'a RowWriter>) -> Option<Change<'a>> {
        let op = match (old, new) {
            (None, None) => return None,
            (None, Some(_)) => Op::Insert,
            (Some(_), None) => Op::Delete,
            (Some(_), Some(_)) => Op::Update,
        };
        Some(Change::new(&self.shape, op, old.map(RowWriter::row), new.map(RowWriter::row)))
    }
}

impl Entry {
    pub(crate) fn is_changed(&self) -> bool {
        self.stored.as_ref().map(RowWriter::row) != self.held.row.as_ref().map(RowWriter::row)
    }
}

fn decide(table: &Table, law: Law<'_>, writes: &[Paired], entries: &mut Entries) -> Vec<Settled> {
    let decide = |paired: &Paired| {
        let entry = entries.get_mut(&paired.key)?;
        let rival = law.merge(&mut entry.held, &paired.write)?;
        entry.is_overruled |= !rival.has_won;
        let kind = match (&rival.row, paired.op) {
            (None, _) => ConflictKind::RowMissing,
            (Some(_), Op::Insert) => ConflictKind::RowExists,
            (Some(_), _) => ConflictKind::RowChanged,
        };
        let [incoming, local] = [&paired.write.row, &rival.row].map(|row| row.as_ref().map(|row| table.shown(row)));
        let contest = Contest { incoming_wins: !rival.has_won, incoming, local, other_rows: Vec::new() };
        Some(Settled { change: paired.changes.0, conflict: table.conflict(&paired.key, paired.op, kind, contest) })
    };
    writes.iter().filter_map(decide).collect()
}

impl Target {
    pub(super) fn table(&self, id: u32) -> Table {
        let plan = &self.plans[&id].plan;
        let place = |name: &String| {
            Some((name.clone(), plan.columns.iter().position(|own| own.sql == quote_identifier(name))?))
        };
        let counters = self.member.tables[&id].counters.iter().filter_map(place).collect();
        Table { id, shape: plan.shape.clone(), key: plan.primary_key.clone().unwrap_or_default(), counters }
    }

    async fn pair(
        &mut self,
        table: &Table,
        share: &Share<'_>,
        work: &Work<'_, '_>,
    ) -> Result<Vec<Paired>, Box<Refusal>> {
        let keying = Keying(&table.key);
        let mut pairing = Pairing::new(&table.shape.name, keying, &table.counters);
        if work.arrivals.is_part {
            let counted = share.rows.iter().filter(|_| !table.counters.is_empty());
            let keys = counted.flat_map(|at| keying.touched(&work.changes[*at])).flatten();
            let keys = keys.chain(share.stamps.iter().map(|(_, stamp)| stamp.key.to_vec())).collect();
            pairing.images = self.earlier_images(table.id, keys).await?;
        }
        let mut rows = share.rows.iter().peekable();
        for stamp in share.stamps.iter().map(Some).chain([None]) {
            while let Some(at) = rows.next_if(|at| stamp.is_none_or(|(index, _)| *at < index)) {
                pairing.take_row(*at, &work.changes[*at]).map_err(|fault| Refusal::of_change(fault, *at))?;
            }
            if let Some((at, stamp)) = stamp {
                let taken = pairing.take_version(*at, work.arrivals.position(*at), stamp);
                taken.map_err(|fault| Refusal::of_change(fault, *at))?;
            }
        }
        if !work.arrivals.is_last {
            self.keep_images(table.id, &pairing.images).await?;
        }
        Ok(pairing.writes)
    }

    /// The changes' indexes are not the caller's, so no refusal blames one.
    pub(super) async fn write_decided(&mut self, changes: &[Change<'_>]) -> Result<(), Box<Refusal>> {
        let written = self.write_watching(changes, OnConflict::Stop).await;
        written.map(drop).map_err(|refusal| Refusal { change: None, ..*refusal }.into())
    }

    pub(super) async fn write_contested(
        &mut self,
        id: u32,
        share: &Share<'_>,
        work: &Work<'_, '_>,
    ) -> Result<Vec<Settled>, Box<Refusal>> {
        let (table, mut entries) = (self.table(id), Entries::default());
        let writes = self.pair(&table, share, work).await?;
        self.read_entries(id, writes.iter().map(|paired| &paired.key[..]).collect(), &mut entries).await?;
        let law = Law { winner: self.link().from.winner, floor: work.turn.floor, counters: &table.counters };
        let mut settled = decide(&table, law, &writes, &mut entries);

        // A column that the sender had yet to get starts afresh there, and so it must here.
        let has_more_columns = !self.plans[&id].plan.extra_columns.is_empty();
        let mut changes = Vec::new();
        for entry in entries.values().filter(|entry| entry.is_changed() || has_more_columns && entry.is_overruled) {
            let (old, new) = (entry.stored.as_ref(), entry.held.row.as_ref());
            match has_more_columns && entry.is_overruled {
                true => changes.extend([table.change(old, None), table.change(None, new)].into_iter().flatten()),
                false => changes.extend(table.change(old, new)),
            }
        }
        changes.sort_by_key(|change| change.op != Op::Delete);
        self.save_point().await?;
        match self.write_decided(&changes).await {
            Ok(()) => self.leave_save_point(false).await?,
            Err(refusal) if refusal.conflict.is_some() => {
                self.leave_save_point(true).await?;
                let clashes = self.write_clashing(&table, law, &writes, &mut entries, work).await?;
                settled.retain(|own| clashes.iter().all(|clash| clash.change != own.change));
                settled.extend(clashes);
            }
            Err(refusal) => return Err(refusal),
        }
        self.write_records(id, &entries).await?;
        Ok(settled)
    }
}
