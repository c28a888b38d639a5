//! Changes that descend from what the member has. They are written as any stream's are, and their versions prove it.

use futures_util::future::try_join_all;
use millrace_model::{Change, Result, RowWriter, Value, copy::write_line, definitions::OnConflict, peer::state};
use millrace_schedule::peer::{Keying, Stamp};
use tokio_postgres::types::Type;

use super::{
    DOING, Share, Work,
    records::{KEYS_AT_ONCE, Parameters, text},
};
use crate::{Explain, error::UNIQUE_VIOLATION, target::Target};

/// Fewer are not worth COPY's round trips.
const COPY_FROM: usize = 500;

const ADVANCE: &str = "
    INSERT INTO millrace.peer_versions AS v
    SELECT $1, pg_catalog.unnest($2), pg_catalog.unnest($3)::int8, pg_catalog.unnest($4)::int8[], 'w'
    ON CONFLICT (relation, key) DO UPDATE SET stamp = excluded.stamp, version = excluded.version, state = 'w'
    WHERE v.stamp <= $5 OR excluded.stamp > v.stamp AND excluded.version[pg_catalog.array_position(v.version, v.stamp)] >= v.stamp";

/// A key's last version, with its table at the member.
type Last<'s, 'a> = (u32, &'s Stamp<'a>);

impl Target {
    /// Whether nothing but its versions need be looked at, should they all descend from the member's.
    pub(super) fn is_plain(&self, table: u32, share: &Share<'_>, work: &Work<'_, '_>) -> bool {
        let (plan, Some(first)) = (&self.plans[&table].plan, share.rows.first()) else { return false };
        let keys = Keying(plan.primary_key.as_deref().unwrap_or_default()).touched(&work.changes[*first]);
        plan.shape.full_identity
            && work.turn.tables[&table].counters.is_empty()
            && share.stamps.iter().all(|(_, stamp)| !stamp.is_removal)
            && keys.iter().flatten().all(|key| share.stamps.iter().any(|(_, stamp)| stamp.key == key))
    }

    /// False, with nothing written, if any of them meets something that its writer had not seen.
    pub(super) async fn write_uncontested(
        &mut self,
        shares: &[(&u32, &Share<'_>)],
        work: &Work<'_, '_>,
    ) -> Result<bool> {
        let rows: Vec<Change<'_>> = shares.iter().flat_map(|(_, own)| &own.rows).map(|at| work.changes[*at]).collect();
        self.save_point().await?;
        let is_written = match self.write_watching(&rows, OnConflict::Stop).await {
            Ok(_) => self.advance_records(shares, work.turn.floor).await?,
            Err(refusal) if refusal.fault.is_passing() => return Err(refusal.fault),
            Err(_) => false,
        };
        self.leave_save_point(!is_written).await.map(|()| is_written)
    }

    /// Gives each key its last version, and says whether every one of those descends from the member's.
    async fn advance_records(&self, shares: &[(&u32, &Share<'_>)], floor: i64) -> Result<bool> {
        let (mut fresh, mut others) = (Vec::new(), Vec::new());
        for (table, share) in shares {
            let mut stamps: Vec<_> = share.stamps.iter().map(|(_, stamp)| stamp).collect();
            stamps.sort_by_key(|stamp| stamp.key);
            for own in stamps.chunk_by(|one, next| one.key == next.key) {
                let last = (self.plans[table].plan.id, own[own.len() - 1]);
                if own[0].is_fresh { fresh.push(last) } else { others.push(last) }
            }
        }
        if fresh.len() < COPY_FROM || !self.add_records(&fresh).await? {
            others.append(&mut fresh);
        }
        let mut work = Vec::new();
        for of_table in others.chunk_by(|one, next| one.0 == next.0) {
            for chunk in of_table.chunks(KEYS_AT_ONCE) {
                work.push(self.advance(chunk, floor));
            }
        }
        Ok(try_join_all(work).await?.into_iter().all(|is_whole| is_whole))
    }

    /// For keys of one table.
    async fn advance(&self, last: &[Last<'_, '_>], floor: i64) -> Result<bool> {
        let column =
            |at: usize| last.iter().map(|(_, own)| text([own.key, own.stamp, own.version][at])).collect::<Vec<_>>();
        let (columns, mut parameters): (_, Parameters<'_>) = ([0, 1, 2].map(column), vec![(&last[0].0, Type::OID)]);
        parameters.extend(columns.iter().map(|column| (column as _, Type::TEXT_ARRAY)));
        parameters.push((&floor, Type::INT8));
        Ok(self.client.execute_typed(ADVANCE, &parameters).await.doing(DOING)? == last.len() as u64)
    }

    /// False, with none added, if the member has a record of any of them.
    async fn add_records(&self, last: &[Last<'_, '_>]) -> Result<bool> {
        let (mut lines, mut row) = (Vec::new(), RowWriter::default());
        for (relation, own) in last {
            row.clear();
            [relation.to_string().as_bytes(), own.key, own.stamp, own.version, state::WRITTEN.as_bytes()]
                .into_iter()
                .for_each(|value| row.push(Value::Text(value)));
            write_line(row.row(), &mut lines);
        }
        self.client.batch_execute("SAVEPOINT fresh").await.doing(DOING)?;
        let copy = "COPY millrace.peer_versions (relation, key, stamp, version, state) FROM STDIN";
        match self.copy_in(&self.client.prepare(copy).await.doing(DOING)?, [lines.into()]).await {
            Err(error) if error.is(UNIQUE_VIOLATION) => {
                self.client.batch_execute("ROLLBACK TO fresh").await.map(|()| false).doing(DOING)
            }
            outcome => outcome.map(|_| true).doing(DOING),
        }
    }
}
