//! Keeps foreign keys and deferrable unique constraints true at a member, once a transaction's rows are in.
//!
//! Two writes that are each right can break one together. Both writers meet that when the other's write arrives,
//! and each removes the same row: the orphan, or the loser of the clash. The removal is a write of its own, so
//! it also reaches members that got the two writes in another order. Setting an orphan's reference to null would
//! not do: that has no version, and a member where the parent has come back would keep the reference.

use std::sync::Arc;

use millrace_model::{Change, ConflictKind, Contest, Fault, Op, Result, definitions::OnConflict, peer::Role};
use millrace_schedule::{
    Refusal, Settled,
    peer::{Law, Stamp},
};
use tokio_postgres::types::Type;

use super::{
    DOING, Share, Work,
    contested::Table,
    raced,
    records::{Entries, Parameters},
    ties::{Asker, Suspects, Tie, ties_sql},
};
use crate::{DbError, Explain, error::UNDEFINED_COLUMN, target::Target};

fn unsettled(tie: &Tie) -> Fault {
    let table = tie.table.trim_start_matches("ONLY ");
    let (cause, remedy) = match tie.parent {
        Some(_) => ("a row without its parent", "Put the parent back where it is missing, or delete that row."),
        None => ("two rows with one value", "Delete or change one of them at the member."),
    };
    Fault::blocked(
        format!(
            "{table} would have {cause}, against its constraint {}, and its rows have no versions to settle that by",
            tie.name
        ),
        remedy,
    )
}

/// The change that has brought the row's version, if it is among these.
fn change_of(work: &Work<'_, '_>, table: u32, key: &[u8]) -> Option<usize> {
    let is_it = |change: &Change<'_>| {
        Role::of(change) == Role::Version(table) && Stamp::read(change).is_some_and(|own| own.key == key)
    };
    work.changes.iter().rposition(is_it)
}

impl Target {
    async fn read_ties(&self, relation: u32) -> Result<Vec<Arc<Tie>>> {
        let rows = self.text_rows(&ties_sql(relation)).await.doing(DOING)?.concat();
        rows.iter().map(|json| serde_json::from_str(json).map(Arc::new).map_err(Fault::passing)).collect()
    }

    /// Writes the changes, and notes the values by which they may break a constraint.
    pub(super) async fn write_watching(
        &mut self,
        changes: &[Change<'_>],
        on_conflict: OnConflict,
    ) -> Result<Vec<Settled>, Box<Refusal>> {
        let settled = self.write_changes(changes, on_conflict).await?;
        let is_tied = |change: &&Change<'_>| self.member.tables[&change.shape.table].ties.is_some();
        let mut tied: Vec<&Change<'_>> = changes.iter().filter(is_tied).collect();
        tied.sort_by_key(|change| change.shape.table);
        for changes in tied.chunk_by(|one, next| one.shape.table == next.shape.table) {
            let table = changes[0].shape.table;
            let relation = self.plans[&table].plan.id;
            if !self.member.ties.contains_key(&table) {
                let ties = self.read_ties(relation).await?;
                self.member.ties.insert(table, ties);
            }
            for tie in &self.member.ties[&table] {
                let suspects = self.member.open.suspects.entry(tie.id).or_insert_with(|| Suspects::new(tie, relation));
                suspects.note(tie, &self.plans[&table].plan, changes);
            }
        }
        Ok(settled)
    }

    /// Removing a row can orphan others, which then go too.
    pub(super) async fn keep_ties(&mut self, work: &Work<'_, '_>) -> Result<Vec<Settled>, Box<Refusal>> {
        let mut settled = Vec::new();
        while let Some((id, mut suspects)) = self.member.open.suspects.pop_first() {
            // The transaction may have changed the schema since.
            if work.arrivals.is_part && !suspects.is_empty() {
                let Some(tie) = self.read_ties(suspects.relation).await?.into_iter().find(|tie| tie.id == id) else {
                    continue;
                };
                suspects.tie = tie;
            }
            for (table, keys) in self.offenders(&suspects, work).await? {
                if let Some(lag) = work.turn.lag(&self.stream) {
                    return Err(lag.into());
                }
                let keys: Option<Vec<String>> = keys.into_iter().collect();
                let (table, keys) = table.zip(keys).ok_or_else(|| unsettled(&suspects.tie))?;
                settled.extend(self.remove_losers(table as u32, &keys, &suspects.tie, work).await?);
            }
        }
        Ok(settled)
    }

    async fn offenders(
        &mut self,
        suspects: &Suspects,
        work: &Work<'_, '_>,
    ) -> Result<Vec<(Option<i64>, Vec<Option<String>>)>> {
        if suspects.is_empty() {
            return Ok(Vec::new());
        }
        self.heed_age().await?;
        let asker = Asker { stream: self.stream.id.as_str(), member: self.link().to.member, floor: work.turn.floor };
        let columns = suspects.parameters();
        let parameters: Parameters<'_> = columns.iter().map(|column| (column as _, Type::TEXT_ARRAY)).collect();
        match self.client.query_typed(&suspects.query(&asker), &parameters).await.map_err(DbError::from) {
            Err(error) if error.is_missing_table() || error.is(UNDEFINED_COLUMN) => {
                self.member.ties.clear();
                Err(Fault::passing("a migration at the member to end"))
            }
            rows => Ok(rows.doing(DOING)?.iter().map(|row| (row.get(0), row.get(1))).collect()),
        }
    }

    /// The table need not be one that the transaction has written.
    async fn open_table(&mut self, id: u32, work: &Work<'_, '_>) -> Result<Table, Box<Refusal>> {
        let turn = self.take_turn(vec![(id, None)]).await?;
        turn.check_is_free(&self.stream, turn.tables.is_empty())?;
        self.plan_share(id, &Share::default(), &Work { turn, ..*work }).await?;
        Ok(self.table(id))
    }

    /// `keys` are those of orphans, which all lose, or of rows with one value, of which one stays.
    async fn remove_losers(
        &mut self,
        id: u32,
        keys: &[String],
        tie: &Tie,
        work: &Work<'_, '_>,
    ) -> Result<Vec<Settled>, Box<Refusal>> {
        let (table, mut entries) = (self.open_table(id, work).await?, Entries::default());
        self.read_entries(id, keys.iter().map(String::as_bytes).collect(), &mut entries).await?;
        let law = Law { winner: self.link().from.winner, floor: work.turn.floor, counters: &table.counters };
        let mut keys: Vec<&[u8]> = keys.iter().map(String::as_bytes).collect();
        keys.sort_unstable();
        let stronger =
            |one, other| if law.stays(&entries[one].held.version, &entries[other].held.version) { one } else { other };
        let winner = keys.iter().copied().reduce(stronger).filter(|_| tie.parent.is_none());
        let winning = winner.and_then(|key| entries.remove(key)?.stored).map(|row| table.shown(&row));

        let mut settled = Vec::new();
        for key in keys.into_iter().filter(|key| Some(*key) != winner) {
            let entry = entries.get_mut(key).expect("it has been read");
            let losing = Some(table.shown(entry.stored.as_ref().ok_or_else(raced)?));
            let version = &entry.held.version;
            let is_senders = version.stamp() > law.floor && version.writer() == self.link().from.member;
            let (incoming, local) = if is_senders { (losing, winning.clone()) } else { (winning.clone(), losing) };
            let contest = Contest { incoming_wins: !is_senders, incoming, local, other_rows: Vec::new() };
            let kind = if winner.is_some() { ConflictKind::UniqueClash } else { ConflictKind::ParentMissing };
            let op = if is_senders || winner.is_some() { Op::Insert } else { Op::Delete };
            let change =
                change_of(work, id, key).filter(|_| is_senders).unwrap_or(work.changes.len().saturating_sub(1));
            settled.push(Settled { change, conflict: table.conflict(key, op, kind, contest) });
            entry.remove(law);
        }
        let deletes = entries.values().filter_map(|entry| table.change(entry.stored.as_ref(), None));
        self.write_decided(&deletes.collect::<Vec<_>>()).await?;
        self.write_records(id, &entries).await?;
        Ok(settled)
    }
}
