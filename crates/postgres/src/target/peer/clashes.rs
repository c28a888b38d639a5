//! Rows of different keys that have one unique value. PostgreSQL finds them, so any unique index will do.

use foldhash::HashMap;
use futures_util::future::{join3, try_join_all};
use millrace_model::{ConflictKind, Contest, Result, RowWriter};
use millrace_schedule::{
    Refusal, Settled,
    peer::{Law, Paired},
};
use tokio_postgres::types::Type;

use super::{DOING, Work, contested::Table, raced, records::Entries};
use crate::{
    Explain,
    error::{DbError, UNIQUE_VIOLATION},
    sql::list,
    target::{
        Target,
        plan::Plan,
        write::{Raw, rejection},
    },
};

fn insert(plan: &Plan) -> String {
    let values = plan.written().zip(1..).map(|(column, number)| plan.cast(column, &format!("${number}")));
    format!(
        "INSERT INTO {} AS t{} OVERRIDING SYSTEM VALUE VALUES ({})",
        plan.name,
        plan.written_list(),
        list(values, ", ")
    )
}

fn values<'a>(plan: &Plan, row: &'a RowWriter) -> Vec<Raw<'a>> {
    row.row()
        .values()
        .zip(&plan.columns)
        .filter(|(_, column)| column.written)
        .map(|(value, _)| Raw(value.text()))
        .collect()
}

impl Target {
    /// Says of each row whether it has gone in.
    async fn insert_unless_clashing(&self, table: &Table, rows: Vec<&RowWriter>) -> Result<Vec<bool>> {
        let plan = &self.plans[&table.id].plan;
        let inserting = async {
            let (sql, types) = (insert(plan) + " ON CONFLICT DO NOTHING", vec![Type::TEXT; plan.written().count()]);
            let statement = self.client.prepare_typed(&sql, &types).await?;
            let counts: Vec<_> =
                rows.into_iter().map(|row| self.client.execute_raw(&statement, values(plan, row))).collect();
            try_join_all(counts).await
        };
        let counts = inserting.await.map_err(|error| rejection(&error.into(), &format!("write to {}", plan.table)))?;
        Ok(counts.into_iter().map(|count| count == 1).collect())
    }

    /// For each unique index, the statement that returns the key of the row which is in another's way there.
    async fn finders(&self, table: &Table) -> Result<Vec<String>> {
        let plan = &self.plans[&table.id].plan;
        let query = format!(
            "SELECT millrace.peer_key(indrelid, 't'), concat('(', (SELECT string_agg('(' || pg_get_indexdef(indexrelid, place, false) || ')', ', ')
                 FROM generate_series(1, indnkeyatts) place), ')', ' WHERE ' || pg_get_expr(indpred, indrelid))
             FROM pg_index WHERE indrelid = {} AND indisunique AND indimmediate AND indisvalid",
            plan.id
        );
        let Some(column) = plan.columns.iter().find(|own| own.written && !own.always_identity) else {
            return Ok(Vec::new());
        };
        let finder = |index: &Vec<String>| {
            format!(
                "{} ON CONFLICT {} DO UPDATE SET {name} = t.{name} RETURNING {}",
                insert(plan),
                index[1],
                index[0],
                name = column.sql
            )
        };
        Ok(self.text_rows(&query).await.doing(DOING)?.iter().map(finder).collect())
    }

    async fn rivals(&self, table: &Table, finders: &[String], row: &RowWriter) -> Result<Vec<Vec<u8>>> {
        let (values, mut keys) = (values(&self.plans[&table.id].plan, row), Vec::new());
        let parameters: Vec<_> = values.iter().map(|value| (value as _, Type::TEXT)).collect();
        for finder in finders {
            let (saved, found, undone) = join3(
                self.client.batch_execute("SAVEPOINT rival"),
                self.client.query_typed(finder, &parameters),
                self.client.batch_execute("ROLLBACK TO rival; RELEASE rival"),
            )
            .await;
            saved.and(undone).doing(DOING)?;
            match found.map_err(DbError::from) {
                // It clashes in another index or constraint.
                Err(error) if error.is(UNIQUE_VIOLATION) || error.is("23P01") => {}
                found => keys.extend(found.doing(DOING)?.iter().map(|own| own.get::<_, &str>(0).as_bytes().to_vec())),
            }
        }
        keys.sort();
        keys.dedup();
        Ok(keys)
    }

    /// Writes the rows that have changed, and removes those that lose. Taking all of them out first lets values swap.
    pub(super) async fn write_clashing(
        &mut self,
        table: &Table,
        law: Law<'_>,
        writes: &[Paired],
        entries: &mut Entries,
        work: &Work<'_, '_>,
    ) -> Result<Vec<Settled>, Box<Refusal>> {
        let last: HashMap<&[u8], &Paired> = writes.iter().map(|paired| (&paired.key[..], paired)).collect();
        let is_written = |paired: &&Paired| entries[&paired.key].is_changed() || entries[&paired.key].is_overruled;
        let mut changed: Vec<&Paired> = last.into_values().filter(is_written).collect();
        changed.sort_by_key(|paired| paired.changes.0);
        let deletes = changed.iter().filter_map(|paired| table.change(entries[&paired.key].stored.as_ref(), None));
        self.write_decided(&deletes.collect::<Vec<_>>()).await?;
        changed.retain(|paired| entries[&paired.key].held.row.is_some());
        let rows = changed.iter().filter_map(|paired| entries[&paired.key].held.row.as_ref());
        let mut are_in = self.insert_unless_clashing(table, rows.collect()).await?.into_iter();
        changed.retain(|_| are_in.next() == Some(false));
        if let Some(lag) = work.turn.lag(&self.stream).filter(|_| !changed.is_empty()) {
            return Err(lag.into());
        }

        let (finders, sender, mut settled) = (self.finders(table).await?, self.link().from.member, Vec::new());
        for paired in changed {
            let (key, Some(row)) = (&paired.key, entries[&paired.key].held.row.clone()) else { continue };
            // Its own key comes back if an earlier clash has cleared its way.
            let mut rivals = self.rivals(table, &finders, &row).await?;
            rivals.retain(|rival| rival != key);
            self.read_entries(table.id, rivals.iter().map(Vec::as_slice).collect(), entries).await?;
            // A writer that had seen this row had also seen what has become of it since.
            let stays = |rival: &Vec<u8>| {
                let (there, coming) = (&entries[rival].held.version, &entries[key].held.version);
                law.stays(there, coming)
                    || there.stamp() > law.floor && work.turn.was_seen(there.writer(), sender, paired.position)
            };
            let incoming_wins = !rivals.iter().any(stays);
            let rows: Option<Vec<RowWriter>> = rivals.iter().map(|rival| entries[rival].held.row.clone()).collect();
            let rows = rows.ok_or_else(raced)?;
            if incoming_wins {
                let deletes = rows.iter().filter_map(|rival| table.change(Some(rival), None));
                self.write_decided(&deletes.collect::<Vec<_>>()).await?;
                let inserted = self.write_decided(table.change(None, Some(&row)).as_slice()).await;
                inserted.map_err(|refusal| if refusal.conflict.is_some() { raced().into() } else { refusal })?;
            }
            for loser in if incoming_wins { &rivals[..] } else { std::slice::from_ref(key) } {
                entries.get_mut(loser).expect("it has been read").remove(law);
            }
            let mut shown = rows.iter().map(|rival| table.shown(rival));
            if let local @ Some(_) = shown.next() {
                let contest =
                    Contest { incoming_wins, incoming: Some(table.shown(&row)), local, other_rows: shown.collect() };
                let change = paired.changes.1.unwrap_or(paired.changes.0);
                settled.push(Settled {
                    change,
                    conflict: table.conflict(key, paired.op, ConflictKind::UniqueClash, contest),
                });
            }
        }
        Ok(settled)
    }
}
