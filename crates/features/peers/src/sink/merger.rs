//! Merges a stream's changes with a member's own.
//!
//! Rows are locked before their versions, as the application's writes do it. Most changes descend from what the
//! member has, and are written as any stream's are. The others go through the rules.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use millrace_connector::{ResolvedConflict, Transactions, WriteError};
use millrace_model::{
    Change, Fault, FaultCode, Position, Result, RowSchema,
    peer::{Applied, MemberNumber, Role},
    settings::OnConflict,
};
use millrace_postgres_client::Explain;
use millrace_postgres_sink::{Transaction, Writer};

use super::{
    constraints,
    link::Link,
    triggers::merge_triggered,
    turn::{Found, Turn, end_turn, note_seen, take_turn},
    uncontested::{is_plain, write_uncontested},
};
use crate::merge::{Keying, Stamp, unversioned};

pub(super) const DOING: &str = "write to the member";

#[derive(Default)]
pub(super) struct State {
    pub open: Open,
    /// The tables that are known to have their guard.
    pub guarded: HashSet<u32>,
    /// What the stream's tables were when they were planned.
    pub tables: HashMap<u32, Found>,
    /// The constraints of the tables that have been written.
    pub constraints: HashMap<u32, Vec<Arc<constraints::Constraint>>>,
    was_contested: bool,
}

/// What lasts as long as the open transaction.
#[derive(Default)]
pub(super) struct Open {
    pub schemas: HashMap<u32, Arc<RowSchema>>,
    /// How many versions each table's rows have yet to get.
    pub versions_due: BTreeMap<u32, i64>,
    pub has_parts: bool,
    /// The values to check, by constraint. They are checked once the sender's transaction is complete.
    pub suspects: BTreeMap<u32, constraints::Suspects>,
    /// When the transaction first had its turn.
    pub since: Option<Instant>,
    /// The other member whose schema change this stream has made.
    pub relayed: Option<(MemberNumber, Position)>,
}

/// One table's rows and versions, each by its index among the changes.
#[derive(Default)]
pub(super) struct TableChanges<'a> {
    pub rows: Vec<usize>,
    pub stamps: Vec<(usize, Stamp<'a>)>,
}

/// What one call is to merge.
pub(super) struct Work<'w, 'a> {
    pub changes: &'w [Change<'a>],
    pub transactions: &'w Transactions,
    pub turn: Turn,
}

pub(super) fn group_by_table<'a>(changes: &[Change<'a>]) -> Result<(BTreeMap<u32, TableChanges<'a>>, Option<Applied>)> {
    let mut by_table = BTreeMap::<u32, TableChanges<'a>>::new();
    let mut seen = None;
    for (index, change) in changes.iter().enumerate() {
        match Role::of(change) {
            Role::Row => by_table.entry(change.schema.table).or_default().rows.push(index),
            Role::Version(table) => {
                let stamp = Stamp::read(change).ok_or_else(|| unversioned(&change.schema.name))?;
                by_table.entry(table).or_default().stamps.push((index, stamp));
            }
            Role::Seen => seen = change.new_values().next().and_then(|json| serde_json::from_slice(json.text()?).ok()),
        }
    }
    Ok((by_table, seen))
}

impl Merger<'_> {
    /// An application looks for a deadlock once it has waited for a second, and must not find this session waiting then.
    /// So a transaction that may have kept the application waiting for long gives way at once.
    pub(super) async fn limit_lock_wait(&mut self) -> Result<()> {
        const OLD: Duration = Duration::from_millis(400);
        let is_old = self.state.open.since.get_or_insert_with(Instant::now).elapsed() > OLD;
        self.writer.connection.steer(if is_old { "SET LOCAL lock_timeout = 1" } else { "" }).await
    }

    /// Sets a savepoint, so that an undo keeps all earlier writes. The fast path's own savepoint nests within it.
    pub(super) async fn save_point(&mut self) -> Result<()> {
        self.limit_lock_wait().await?;
        self.writer.connection.transaction = Transaction::Open;
        self.writer.connection.client.batch_execute("SAVEPOINT merge").await.doing(DOING)
    }

    pub(super) async fn leave_save_point(&mut self, undo: bool) -> Result<()> {
        self.writer.connection.transaction = Transaction::Open;
        let sql = if undo { "ROLLBACK TO merge; RELEASE merge" } else { "RELEASE merge" };
        self.writer.connection.client.batch_execute(sql).await.doing(DOING)
    }

    /// Plans each table, and leaves out what the member has had with a load or no longer has a table for.
    pub(super) async fn prepare_tables(
        &mut self,
        by_table: &mut BTreeMap<u32, TableChanges<'_>>,
        work: &Work<'_, '_>,
    ) -> Result<(), Box<WriteError>> {
        let sender = self.link.from.member;
        by_table.retain(|table, table_changes| {
            let found = &work.turn.tables[table];
            let cut = found.cuts.get(&sender);
            let is_new = |index: &usize| cut.is_none_or(|cut| work.transactions.position(*index) > *cut);
            table_changes.rows.retain(is_new);
            table_changes.stamps.retain(|(index, _)| is_new(index));
            !(found.is_dropped() || table_changes.rows.is_empty() && table_changes.stamps.is_empty())
        });
        for (table, table_changes) in by_table {
            let schema = self.plan_table(*table, table_changes, work).await?;
            let key = self.writer.plans[table].plan.primary_key.as_deref();
            let due: i64 = key.map_or(0, |key| {
                table_changes.rows.iter().map(|at| Keying(key).versions_due(&work.changes[*at])).sum()
            });
            let come = table_changes.stamps.iter().filter(|(_, stamp)| !stamp.is_removal).count() as i64;
            *self.state.open.versions_due.entry(*table).or_default() += due - come;
            if key.is_none() && !table_changes.stamps.is_empty() {
                return Err(unversioned(&schema.name).into());
            }
        }
        let unpaired = self.state.open.versions_due.iter().find(|(_, due)| **due != 0);
        match unpaired.filter(|_| work.transactions.is_last) {
            Some((table, _)) => Err(unversioned(&self.state.open.schemas[table].name).into()),
            None => Ok(()),
        }
    }

    pub(super) async fn merge_tables(
        &mut self,
        by_table: &BTreeMap<u32, TableChanges<'_>>,
        work: &Work<'_, '_>,
        on_conflict: OnConflict,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        let (keyless, keyed): (Vec<_>, Vec<_>) =
            by_table.iter().partition(|(table, _)| self.writer.plans[table].plan.primary_key.is_none());
        // Conflicts come in bursts.
        let may_be_plain = !work.transactions.is_part && !self.state.was_contested;
        let (plain, mut contested): (Vec<_>, Vec<_>) = keyed
            .into_iter()
            .partition(|(table, table_changes)| may_be_plain && is_plain(self, **table, table_changes, work));
        if !plain.is_empty() && !write_uncontested(self, &plain, work).await? {
            contested.extend(plain);
        }
        let mut settled = Vec::new();
        for (table, table_changes) in contested {
            self.limit_lock_wait().await?;
            settled.extend(self.write_contested(*table, table_changes, work).await?);
        }
        self.state.was_contested = !settled.is_empty();

        let indexes: Vec<usize> =
            keyless.iter().flat_map(|(_, table_changes)| table_changes.rows.iter().copied()).collect();
        let rows: Vec<Change<'_>> = indexes.iter().map(|at| work.changes[*at]).collect();
        let written = self.write_watching(&rows, on_conflict).await.map_err(|mut refusal| {
            refusal.change = refusal.change.map(|at| indexes[at]);
            if refusal.conflict.is_some() {
                refusal.fault.remedy =
                    "No rule can settle that in a table without a primary key. Put the row back.".into();
            }
            refusal
        });
        settled.extend(
            written?.into_iter().map(|resolved| ResolvedConflict { change: indexes[resolved.change], ..resolved }),
        );
        Ok(settled)
    }

    pub(super) async fn merge(
        &mut self,
        changes: &[Change<'_>],
        transactions: &Transactions,
        on_conflict: OnConflict,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        if changes.is_empty() && self.state.open.versions_due.is_empty() {
            return Ok(Vec::new());
        }
        let (mut by_table, seen) = group_by_table(changes)?;
        let name =
            |table_changes: &TableChanges<'_>| table_changes.rows.first().map(|at| changes[*at].schema.name.sql());
        let mut turn =
            take_turn(self, by_table.iter().map(|(table, table_changes)| (*table, name(table_changes))).collect())
                .await?;
        turn.check_is_free(&self.writer.connection.stream, self.link, turn.tables.len() < by_table.len())?;
        if let Some(seen) = seen {
            note_seen(self, &mut turn, seen).await?;
        }
        self.limit_lock_wait().await?;
        let work = Work { changes, transactions, turn };
        let merged = async {
            self.prepare_tables(&mut by_table, &work).await?;
            let (triggered, others) =
                by_table.into_iter().partition(|(table, _)| self.writer.plans[table].plan.is_watched());
            let mut settled = merge_triggered(self, &triggered, &work, on_conflict).await?;
            settled.extend(self.merge_tables(&others, &work, on_conflict).await?);
            if transactions.is_last {
                settled.extend(self.enforce_constraints(&work).await?);
            }
            Ok::<_, Box<WriteError>>(settled)
        };
        // What the sender had from a third member may be just what these changes need.
        let settled = merged.await.map_err(|refusal| match work.turn.lag(&self.writer.connection.stream) {
            Some(lag) if !refusal.fault.is_transient() => lag.into(),
            _ => refusal,
        })?;
        end_turn(self).await?;
        Ok(settled)
    }
}

pub(super) fn raced() -> Fault {
    FaultCode::PeerWait.fault("a write to the same row at the member")
}

/// Merges a stream's changes with the member's own.
pub(super) struct Merger<'a> {
    pub writer: &'a mut Writer,
    pub link: &'a Link,
    pub state: &'a mut State,
}
