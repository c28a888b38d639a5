//! One table's changes, compared with what the member has and decided by the conflict rules.

use std::sync::Arc;

use millrace_connector::{ResolvedConflict, WriteError};
use millrace_model::{
    Change, Conflict, ConflictKind, Contest, Op, Result, RowSchema, RowWriter, Value, quote_identifier,
    settings::OnConflict, shown,
};
use serde_json::{Map, Value as Json};

use super::{
    clashes::write_clashing,
    merger::{Merger, TableChanges, Work},
    parts::{earlier_images, keep_images},
    records::{Entries, Entry, read_entries, text, write_records},
};
use crate::merge::{ConflictRules, Keying, Paired, Pairing};

/// A conflict record is the last place that has a losing row, so its values are rarely truncated.
const LONGEST_VALUE: usize = 1 << 20;

/// The table that is being merged.
pub(crate) struct Table {
    pub id: u32,
    pub schema: Arc<RowSchema>,
    pub key: Vec<usize>,
    pub counters: Vec<(String, usize)>,
}

impl Table {
    pub(crate) fn shown(&self, row: &RowWriter) -> Map<String, Json> {
        let columns = self.schema.columns.iter().zip(row.row().values());
        columns.map(|(column, value)| (column.name.clone(), shown(value, column.type_id, LONGEST_VALUE))).collect()
    }

    pub(crate) fn conflict(&self, key: &[u8], op: Op, kind: ConflictKind, contest: Contest) -> Conflict {
        let values = Keying(&self.key).values(text(key)).unwrap_or_default();
        let columns = self.key.iter().map(|at| &self.schema.columns[*at]).zip(values);
        let key = columns.map(|(column, value)| {
            (column.name.clone(), shown(Value::Text(value.as_bytes()), column.type_id, LONGEST_VALUE))
        });
        let table = self.schema.name.to_string();
        let op = op.name().into();
        Conflict { table, op, kind, key: key.collect(), contest: Some(contest.into()), uploading: None }
    }

    pub(crate) fn change<'a>(&'a self, old: Option<&'a RowWriter>, new: Option<&'a RowWriter>) -> Option<Change<'a>> {
        let op = match (old, new) {
            (None, None) => return None,
            (None, Some(_)) => Op::Insert,
            (Some(_), None) => Op::Delete,
            (Some(_), Some(_)) => Op::Update,
        };
        Some(Change::new(&self.schema, op, old.map(RowWriter::row), new.map(RowWriter::row)))
    }
}

impl Entry {
    pub(crate) fn is_changed(&self) -> bool {
        self.stored.as_ref().map(RowWriter::row) != self.held.row.as_ref().map(RowWriter::row)
    }
}

fn decide(table: &Table, rules: ConflictRules<'_>, writes: &[Paired], entries: &mut Entries) -> Vec<ResolvedConflict> {
    let decide = |paired: &Paired| {
        let entry = entries.get_mut(&paired.key)?;
        let rival = rules.merge(&mut entry.held, &paired.write)?;
        entry.is_overruled |= !rival.has_won;
        let kind = match (&rival.row, paired.op) {
            (None, _) => ConflictKind::RowMissing,
            (Some(_), Op::Insert) => ConflictKind::RowExists,
            (Some(_), _) => ConflictKind::RowChanged,
        };
        let [incoming, local] = [&paired.write.row, &rival.row].map(|row| row.as_ref().map(|row| table.shown(row)));
        let contest = Contest { incoming_wins: !rival.has_won, incoming, local, other_rows: Vec::new() };
        Some(ResolvedConflict {
            change: paired.changes.0,
            conflict: table.conflict(&paired.key, paired.op, kind, contest),
        })
    };
    writes.iter().filter_map(decide).collect()
}

impl Merger<'_> {
    pub(super) fn table(&self, id: u32) -> Table {
        let plan = &self.writer.plans[&id].plan;
        let place = |name: &String| {
            Some((name.clone(), plan.columns.iter().position(|column| column.sql == quote_identifier(name))?))
        };
        let counters = self.state.tables[&id].counters.iter().filter_map(place).collect();
        Table { id, schema: plan.schema.clone(), key: plan.primary_key.clone().unwrap_or_default(), counters }
    }

    async fn pair(
        &mut self,
        table: &Table,
        table_changes: &TableChanges<'_>,
        work: &Work<'_, '_>,
    ) -> Result<Vec<Paired>, Box<WriteError>> {
        let keying = Keying(&table.key);
        let mut pairing = Pairing::new(&table.schema.name, keying, &table.counters);
        if work.transactions.is_part {
            let counted = table_changes.rows.iter().filter(|_| !table.counters.is_empty());
            let keys = counted.flat_map(|at| keying.touched(&work.changes[*at])).flatten();
            let keys = keys.chain(table_changes.stamps.iter().map(|(_, stamp)| stamp.key.to_vec())).collect();
            pairing.images = earlier_images(self, table.id, keys).await?;
        }
        let mut rows = table_changes.rows.iter().peekable();
        for stamp in table_changes.stamps.iter().map(Some).chain([None]) {
            while let Some(at) = rows.next_if(|at| stamp.is_none_or(|(index, _)| *at < index)) {
                pairing.take_row(*at, &work.changes[*at]).map_err(|fault| WriteError::of_change(fault, *at))?;
            }
            if let Some((at, stamp)) = stamp {
                let taken = pairing.take_version(*at, work.transactions.position(*at), stamp);
                taken.map_err(|fault| WriteError::of_change(fault, *at))?;
            }
        }
        if !work.transactions.is_last {
            keep_images(self, table.id, &pairing.images).await?;
        }
        Ok(pairing.writes)
    }

    /// The changes' indexes are not the caller's, so an error names no change.
    pub(super) async fn write_decided(&mut self, changes: &[Change<'_>]) -> Result<(), Box<WriteError>> {
        let written = self.write_watching(changes, OnConflict::Stop).await;
        written.map(drop).map_err(|refusal| WriteError { change: None, ..*refusal }.into())
    }

    pub(super) async fn write_contested(
        &mut self,
        id: u32,
        table_changes: &TableChanges<'_>,
        work: &Work<'_, '_>,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        let table = self.table(id);
        let mut entries = Entries::default();
        let writes = self.pair(&table, table_changes, work).await?;
        read_entries(self.writer, id, writes.iter().map(|paired| &paired.key[..]).collect(), &mut entries).await?;
        let rules = ConflictRules { winner: self.link.from.winner, floor: work.turn.floor, counters: &table.counters };
        let mut settled = decide(&table, rules, &writes, &mut entries);

        // A column that the sender had yet to get starts afresh there, and so it must here.
        let has_more_columns = !self.writer.plans[&id].plan.extra_columns.is_empty();
        let mut changes = Vec::new();
        for entry in entries.values().filter(|entry| entry.is_changed() || has_more_columns && entry.is_overruled) {
            let old = entry.stored.as_ref();
            let new = entry.held.row.as_ref();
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
                let clashes = write_clashing(self, &table, rules, &writes, &mut entries, work).await?;
                settled.retain(|resolved| clashes.iter().all(|clash| clash.change != resolved.change));
                settled.extend(clashes);
            }
            Err(refusal) => return Err(refusal),
        }
        write_records(self.writer, id, &entries).await?;
        Ok(settled)
    }
}
