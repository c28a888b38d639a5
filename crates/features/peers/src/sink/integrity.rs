//! Enforces foreign keys and deferrable unique constraints at a member, once a transaction's rows are written.
//!
//! Two writes that are each right can break one together. Both writers meet that when the other's write arrives,
//! and each removes the same row: the orphan, or the loser of the clash. The removal is a write of its own, so
//! it also reaches members that got the two writes in another order. Setting an orphan's reference to null would
//! not do: that has no version, and a member where the parent has come back would keep the reference.

use std::sync::Arc;

use millrace_connector::{ResolvedConflict, WriteError};
use millrace_model::{Change, ConflictKind, Contest, Fault, FaultCode, Op, Result, peer::Role, settings::OnConflict};
use millrace_postgres_client::{DbError, Explain, UNDEFINED_COLUMN};
use tokio_postgres::types::Type;

use super::{
    constraints::{Asker, Constraint, Suspects, constraints_sql},
    contested::Table,
    merger::{DOING, Merger, TableChanges, Work, raced},
    records::{Entries, Parameters, read_entries, write_records},
    turn::take_turn,
};
use crate::merge::{ConflictRules, Stamp};

fn unsettled(constraint: &Constraint) -> Fault {
    let table = constraint.table.trim_start_matches("ONLY ");
    let (cause, remedy) = match constraint.parent {
        Some(_) => ("a row without its parent", "Put the parent back where it is missing, or delete that row."),
        None => ("two rows with one value", "Delete or change one of them at the member."),
    };
    Fault::new(
        FaultCode::PeerDiverged,
        format!(
            "{table} would have {cause}, against its constraint {}, and its rows have no versions to settle that by",
            constraint.name
        ),
        remedy,
    )
}

/// The change that has brought the row's version, if it is among these.
fn change_of(work: &Work<'_, '_>, table: u32, key: &[u8]) -> Option<usize> {
    let is_row_version = |change: &Change<'_>| {
        Role::of(change) == Role::Version(table) && Stamp::read(change).is_some_and(|stamp| stamp.key == key)
    };
    work.changes.iter().rposition(is_row_version)
}

impl Merger<'_> {
    async fn read_constraints(&self, relation: u32) -> Result<Vec<Arc<Constraint>>> {
        let rows = self.writer.connection.text_rows(&constraints_sql(relation)).await.doing(DOING)?.concat();
        rows.iter().map(|json| serde_json::from_str(json).map(Arc::new).map_err(Fault::interrupted)).collect()
    }

    /// Writes the changes, and notes the values by which they may break a constraint.
    pub(super) async fn write_watching(
        &mut self,
        changes: &[Change<'_>],
        on_conflict: OnConflict,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        let settled = self.writer.write_changes(changes, on_conflict).await?;
        let has_constraints = |change: &&Change<'_>| self.state.tables[&change.schema.table].ties.is_some();
        let mut constrained: Vec<&Change<'_>> = changes.iter().filter(has_constraints).collect();
        constrained.sort_by_key(|change| change.schema.table);
        for changes in constrained.chunk_by(|one, next| one.schema.table == next.schema.table) {
            let table = changes[0].schema.table;
            let relation = self.writer.plans[&table].plan.id;
            if !self.state.constraints.contains_key(&table) {
                let constraints = self.read_constraints(relation).await?;
                self.state.constraints.insert(table, constraints);
            }
            for constraint in &self.state.constraints[&table] {
                let suspects = self
                    .state
                    .open
                    .suspects
                    .entry(constraint.id)
                    .or_insert_with(|| Suspects::new(constraint, relation));
                suspects.note(constraint, &self.writer.plans[&table].plan, changes);
            }
        }
        Ok(settled)
    }

    /// Removes the rows that violate a constraint. Removing a row can orphan others, which are then removed too.
    pub(super) async fn enforce_constraints(
        &mut self,
        work: &Work<'_, '_>,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        let mut settled = Vec::new();
        while let Some((id, mut suspects)) = self.state.open.suspects.pop_first() {
            // The transaction may have changed the schema since.
            if work.transactions.is_part && !suspects.is_empty() {
                let Some(constraint) =
                    self.read_constraints(suspects.relation).await?.into_iter().find(|constraint| constraint.id == id)
                else {
                    continue;
                };
                suspects.constraint = constraint;
            }
            for (table, keys) in self.offenders(&suspects, work).await? {
                if let Some(lag) = work.turn.lag(&self.writer.connection.stream) {
                    return Err(lag.into());
                }
                let keys: Option<Vec<String>> = keys.into_iter().collect();
                let (table, keys) = table.zip(keys).ok_or_else(|| unsettled(&suspects.constraint))?;
                settled.extend(self.remove_losers(table as u32, &keys, &suspects.constraint, work).await?);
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
        self.limit_lock_wait().await?;
        let asker = Asker {
            stream: self.writer.connection.stream.id.as_str(),
            member: self.link.to.member,
            floor: work.turn.floor,
        };
        let columns = suspects.parameters();
        let parameters: Parameters<'_> = columns.iter().map(|column| (column as _, Type::TEXT_ARRAY)).collect();
        match self
            .writer
            .connection
            .client
            .query_typed(&suspects.query(&asker), &parameters)
            .await
            .map_err(DbError::from)
        {
            Err(error) if error.is_missing_table() || error.is(UNDEFINED_COLUMN) => {
                self.state.constraints.clear();
                Err(FaultCode::PeerWait.fault("a migration at the member to end"))
            }
            rows => Ok(rows.doing(DOING)?.iter().map(|row| (row.get(0), row.get(1))).collect()),
        }
    }

    /// The table need not be one that the transaction has written.
    async fn open_table(&mut self, id: u32, work: &Work<'_, '_>) -> Result<Table, Box<WriteError>> {
        let turn = take_turn(self, vec![(id, None)]).await?;
        turn.check_is_free(&self.writer.connection.stream, self.link, turn.tables.is_empty())?;
        self.plan_table(id, &TableChanges::default(), &Work { turn, ..*work }).await?;
        Ok(self.table(id))
    }

    /// `keys` are those of orphans, which all lose, or of rows with one value, of which one stays.
    async fn remove_losers(
        &mut self,
        id: u32,
        keys: &[String],
        constraint: &Constraint,
        work: &Work<'_, '_>,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        let table = self.open_table(id, work).await?;
        let mut entries = Entries::default();
        read_entries(self.writer, id, keys.iter().map(String::as_bytes).collect(), &mut entries).await?;
        let rules = ConflictRules { winner: self.link.from.winner, floor: work.turn.floor, counters: &table.counters };
        let mut keys: Vec<&[u8]> = keys.iter().map(String::as_bytes).collect();
        keys.sort_unstable();
        let stronger = |one, other| {
            if rules.stays(&entries[one].held.version, &entries[other].held.version) { one } else { other }
        };
        let winner = keys.iter().copied().reduce(stronger).filter(|_| constraint.parent.is_none());
        let winning = winner.and_then(|key| entries.remove(key)?.stored).map(|row| table.shown(&row));

        let mut settled = Vec::new();
        for key in keys.into_iter().filter(|key| Some(*key) != winner) {
            let entry = entries.get_mut(key).expect("it has been read");
            let losing = Some(table.shown(entry.stored.as_ref().ok_or_else(raced)?));
            let version = &entry.held.version;
            let is_senders = version.stamp() > rules.floor && version.writer() == self.link.from.member;
            let (incoming, local) = if is_senders { (losing, winning.clone()) } else { (winning.clone(), losing) };
            let contest = Contest { incoming_wins: !is_senders, incoming, local, other_rows: Vec::new() };
            let kind = if winner.is_some() { ConflictKind::UniqueClash } else { ConflictKind::ParentMissing };
            let op = if is_senders || winner.is_some() { Op::Insert } else { Op::Delete };
            let change =
                change_of(work, id, key).filter(|_| is_senders).unwrap_or(work.changes.len().saturating_sub(1));
            settled.push(ResolvedConflict { change, conflict: table.conflict(key, op, kind, contest) });
            entry.remove(rules);
        }
        let deletes = entries.values().filter_map(|entry| table.change(entry.stored.as_ref(), None));
        self.write_decided(&deletes.collect::<Vec<_>>()).await?;
        write_records(self.writer, id, &entries).await?;
        Ok(settled)
    }
}
