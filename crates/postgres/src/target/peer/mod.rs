//! The sink as a member of a peer group.
//!
//! Rows are locked before their versions, as the application's writes do it. Most changes descend from what the
//! member has, and are written as any stream's are. The others go through the rules.

mod clashes;
mod contested;
mod integrity;
mod loads;
mod names;
mod parts;
mod records;
mod rewrites;
mod ties;
mod triggers;
mod turn;
mod uncontested;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use foldhash::{HashMap, HashSet};
use millrace_model::{
    Change, Fault, Position, Result, Shape,
    definitions::OnConflict,
    peer::{Applied, Echo, MemberNumber, Role, Standing},
    schema::SchemaChange,
};
use millrace_schedule::{
    Ledger, Refusal, Settled, TableEntry,
    peer::{Arrivals, Keying, Link, Member, Stamp, unversioned},
};

use super::{Target, transaction::Transaction};
use crate::Explain;
use turn::{Found, Turn};

const DOING: &str = "write to the member";

#[derive(Default)]
pub(super) struct State {
    pub open: Open,
    /// The tables that are known to have their guard.
    pub guarded: HashSet<u32>,
    /// The oldest transaction that was writing here when this worker began.
    pub horizon: Option<String>,
    /// What the stream's tables were when they were planned.
    tables: HashMap<u32, Found>,
    /// The constraints of those that have been written.
    ties: HashMap<u32, Vec<Arc<ties::Tie>>>,
    was_contested: bool,
}

/// What lasts as long as the open transaction.
#[derive(Default)]
pub(super) struct Open {
    shapes: HashMap<u32, Arc<Shape>>,
    /// How many versions each table's rows have yet to get.
    versions_due: BTreeMap<u32, i64>,
    has_parts: bool,
    /// By constraint. They are checked once the sender's transaction is whole.
    suspects: BTreeMap<u32, ties::Suspects>,
    /// When it first had its turn.
    since: Option<Instant>,
    /// The other member whose schema change this stream has made.
    relayed: Option<(MemberNumber, Position)>,
}

/// One table's rows and versions, each by its index among the changes.
#[derive(Default)]
struct Share<'a> {
    rows: Vec<usize>,
    stamps: Vec<(usize, Stamp<'a>)>,
}

/// What one call is to merge.
struct Work<'w, 'a> {
    changes: &'w [Change<'a>],
    arrivals: &'w Arrivals,
    turn: Turn,
}

fn share_out<'a>(changes: &[Change<'a>]) -> Result<(BTreeMap<u32, Share<'a>>, Option<Applied>)> {
    let (mut shares, mut seen) = (BTreeMap::<u32, Share<'a>>::new(), None);
    for (index, change) in changes.iter().enumerate() {
        match Role::of(change) {
            Role::Row => shares.entry(change.shape.table).or_default().rows.push(index),
            Role::Version(table) => {
                let stamp = Stamp::read(change).ok_or_else(|| unversioned(&change.shape.name))?;
                shares.entry(table).or_default().stamps.push((index, stamp));
            }
            Role::Seen => seen = change.new_values().next().and_then(|json| serde_json::from_slice(json.text()?).ok()),
        }
    }
    Ok((shares, seen))
}

impl Target {
    fn link(&self) -> &Link {
        self.stream.link.as_ref().expect("only a member is asked")
    }

    /// An application looks for a deadlock once it has waited for a second, and must not find this session waiting then.
    /// So a transaction that may have kept it waiting for long gives way at once.
    async fn heed_age(&mut self) -> Result<()> {
        const OLD: Duration = Duration::from_millis(400);
        let is_old = self.member.open.since.get_or_insert_with(Instant::now).elapsed() > OLD;
        self.steer(if is_old { "SET LOCAL lock_timeout = 1" } else { "" }).await
    }

    /// Everything written before it stays if `undo` is called. The fast path's own savepoint lies within.
    async fn save_point(&mut self) -> Result<()> {
        self.heed_age().await?;
        self.transaction = Transaction::Open;
        self.client.batch_execute("SAVEPOINT merge").await.doing(DOING)
    }

    async fn leave_save_point(&mut self, undo: bool) -> Result<()> {
        self.transaction = Transaction::Open;
        let sql = if undo { "ROLLBACK TO merge; RELEASE merge" } else { "RELEASE merge" };
        self.client.batch_execute(sql).await.doing(DOING)
    }

    /// Plans each table, and leaves out what the member has had with a load or no longer has a table for.
    async fn prepare_shares(
        &mut self,
        shares: &mut BTreeMap<u32, Share<'_>>,
        work: &Work<'_, '_>,
    ) -> Result<(), Box<Refusal>> {
        let sender = self.link().from.member;
        shares.retain(|table, share| {
            let found = &work.turn.tables[table];
            let cut = found.cuts.get(&sender);
            let is_new = |index: &usize| cut.is_none_or(|cut| work.arrivals.position(*index) > *cut);
            share.rows.retain(is_new);
            share.stamps.retain(|(index, _)| is_new(index));
            !(found.is_dropped() || share.rows.is_empty() && share.stamps.is_empty())
        });
        for (table, share) in shares {
            let shape = self.plan_share(*table, share, work).await?;
            let key = self.plans[table].plan.primary_key.as_deref();
            let due: i64 =
                key.map_or(0, |key| share.rows.iter().map(|at| Keying(key).versions_due(&work.changes[*at])).sum());
            let come = share.stamps.iter().filter(|(_, stamp)| !stamp.is_removal).count() as i64;
            *self.member.open.versions_due.entry(*table).or_default() += due - come;
            if key.is_none() && !share.stamps.is_empty() {
                return Err(unversioned(&shape.name).into());
            }
        }
        let unpaired = self.member.open.versions_due.iter().find(|(_, due)| **due != 0);
        match unpaired.filter(|_| work.arrivals.is_last) {
            Some((table, _)) => Err(unversioned(&self.member.open.shapes[table].name).into()),
            None => Ok(()),
        }
    }

    async fn merge_shares(
        &mut self,
        shares: &BTreeMap<u32, Share<'_>>,
        work: &Work<'_, '_>,
        on_conflict: OnConflict,
    ) -> Result<Vec<Settled>, Box<Refusal>> {
        let (keyless, keyed): (Vec<_>, Vec<_>) =
            shares.iter().partition(|(table, _)| self.plans[table].plan.primary_key.is_none());
        // Conflicts come in crowds.
        let may_be_plain = !work.arrivals.is_part && !self.member.was_contested;
        let (plain, mut contested): (Vec<_>, Vec<_>) =
            keyed.into_iter().partition(|(table, share)| may_be_plain && self.is_plain(**table, share, work));
        if !plain.is_empty() && !self.write_uncontested(&plain, work).await? {
            contested.extend(plain);
        }
        let mut settled = Vec::new();
        for (table, share) in contested {
            self.heed_age().await?;
            settled.extend(self.write_contested(*table, share, work).await?);
        }
        self.member.was_contested = !settled.is_empty();

        let indexes: Vec<usize> = keyless.iter().flat_map(|(_, share)| share.rows.iter().copied()).collect();
        let rows: Vec<Change<'_>> = indexes.iter().map(|at| work.changes[*at]).collect();
        let written = self.write_watching(&rows, on_conflict).await.map_err(|mut refusal| {
            refusal.change = refusal.change.map(|at| indexes[at]);
            if refusal.conflict.is_some() {
                refusal.fault.remedy =
                    "No rule can settle that in a table without a primary key. Put the row back.".into();
            }
            refusal
        });
        settled.extend(written?.into_iter().map(|own| Settled { change: indexes[own.change], ..own }));
        Ok(settled)
    }
}

#[async_trait]
impl Member for Target {
    async fn merge(
        &mut self,
        changes: &[Change<'_>],
        arrivals: &Arrivals,
        on_conflict: OnConflict,
    ) -> Result<Vec<Settled>, Box<Refusal>> {
        if changes.is_empty() && self.member.open.versions_due.is_empty() {
            return Ok(Vec::new());
        }
        let (mut shares, seen) = share_out(changes)?;
        let name = |share: &Share<'_>| share.rows.first().map(|at| changes[*at].shape.name.sql());
        let mut turn = self.take_turn(shares.iter().map(|(table, share)| (*table, name(share))).collect()).await?;
        turn.check_is_free(&self.stream, turn.tables.len() < shares.len())?;
        if let Some(seen) = seen {
            self.note_seen(&mut turn, seen).await?;
        }
        self.heed_age().await?;
        let work = Work { changes, arrivals, turn };
        let merged = async {
            self.prepare_shares(&mut shares, &work).await?;
            let (triggered, others) = shares.into_iter().partition(|(table, _)| self.plans[table].plan.is_watched());
            let mut settled = self.merge_triggered(&triggered, &work, on_conflict).await?;
            settled.extend(self.merge_shares(&others, &work, on_conflict).await?);
            if arrivals.is_last {
                settled.extend(self.keep_ties(&work).await?);
            }
            Ok::<_, Box<Refusal>>(settled)
        };
        // What the sender had from a third member may be just what these changes need.
        let settled = merged.await.map_err(|refusal| match work.turn.lag(&self.stream) {
            Some(lag) if !refusal.fault.is_passing() => lag.into(),
            _ => refusal,
        })?;
        self.end_turn().await?;
        Ok(settled)
    }

    async fn has_had(&mut self, change: &SchemaChange, position: Position, ledger: &Ledger) -> Result<bool> {
        let turn = self.take_turn(Vec::new()).await?;
        self.end_turn().await?;
        let has_had = turn.has_had(&self.stream, change, position, ledger.follows_schema())?;
        if let Some(echo) = change.echo.filter(|_| !has_had && ledger.follows_schema()) {
            self.member.open.relayed = Some((echo.member, echo.at));
        }
        Ok(has_had)
    }

    async fn take_standing(&mut self, standing: &Standing, tables: &[&TableEntry], described: bool) -> Result<()> {
        self.note_standing(standing, tables, described).await
    }

    async fn note_loaded(&mut self, from: Echo) -> Result<()> {
        if from.member == self.link().to.member { self.forget_rewrites(from.at).await } else { Ok(()) }
    }

    async fn settle(&mut self, floor: i64) -> Result<()> {
        self.take_turn(Vec::new()).await?;
        let sql = format!("UPDATE millrace.peer SET floor = {floor} WHERE floor < {floor}");
        self.end_turn().await?;
        self.text_rows(&sql).await.map(drop).doing(DOING)
    }
}

fn raced() -> Fault {
    Fault::passing("a write to the same row at the member")
}
