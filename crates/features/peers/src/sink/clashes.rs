//! Rows of different keys that have one unique value. PostgreSQL finds them, so any unique index will do.

use foldhash::HashMap;
use futures_util::future::{join3, try_join_all};
use millrace_connector::{ResolvedConflict, WriteError};
use millrace_model::{ConflictKind, Contest, Result, RowWriter};
use millrace_postgres_client::{DbError, Explain, UNIQUE_VIOLATION, sql::list};
use millrace_postgres_sink::{Raw, WritePlan, rejection};
use tokio_postgres::types::Type;

use super::{
    contested::Table,
    merger::{DOING, Merger, Work, raced},
    records::{Entries, read_entries},
};
use crate::merge::{ConflictRules, Paired};

fn insert(plan: &WritePlan) -> String {
    let values = plan.written().zip(1..).map(|(column, number)| plan.cast(column, &format!("${number}")));
    format!(
        "INSERT INTO {} AS t{} OVERRIDING SYSTEM VALUE VALUES ({})",
        plan.name,
        plan.written_list(),
        list(values, ", ")
    )
}

fn values<'a>(plan: &WritePlan, row: &'a RowWriter) -> Vec<Raw<'a>> {
    row.row()
        .values()
        .zip(&plan.columns)
        .filter(|(_, column)| column.written)
        .map(|(value, _)| Raw(value.text()))
        .collect()
}

/// Returns, for each row, whether it was inserted.
async fn insert_unless_clashing(merger: &Merger<'_>, table: &Table, rows: Vec<&RowWriter>) -> Result<Vec<bool>> {
    let plan = &merger.writer.plans[&table.id].plan;
    let inserting = async {
        let sql = insert(plan) + " ON CONFLICT DO NOTHING";
        let types = vec![Type::TEXT; plan.written().count()];
        let statement = merger.writer.connection.client.prepare_typed(&sql, &types).await?;
        let counts: Vec<_> = rows
            .into_iter()
            .map(|row| merger.writer.connection.client.execute_raw(&statement, values(plan, row)))
            .collect();
        try_join_all(counts).await
    };
    let counts = inserting.await.map_err(|error| rejection(&error.into(), &format!("write to {}", plan.table)))?;
    Ok(counts.into_iter().map(|count| count == 1).collect())
}

/// For each unique index, the statement that returns the key of the row which is in another's way there.
async fn finders(merger: &Merger<'_>, table: &Table) -> Result<Vec<String>> {
    let plan = &merger.writer.plans[&table.id].plan;
    let query = format!(
        "SELECT millrace.peer_key(indrelid, 't'), concat('(', (SELECT string_agg('(' || pg_get_indexdef(indexrelid, place, false) || ')', ', ')
             FROM generate_series(1, indnkeyatts) place), ')', ' WHERE ' || pg_get_expr(indpred, indrelid))
         FROM pg_index WHERE indrelid = {} AND indisunique AND indimmediate AND indisvalid",
        plan.id
    );
    let Some(column) = plan.columns.iter().find(|column| column.written && !column.always_identity) else {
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
    Ok(merger.writer.connection.text_rows(&query).await.doing(DOING)?.iter().map(finder).collect())
}

async fn rivals(merger: &Merger<'_>, table: &Table, finders: &[String], row: &RowWriter) -> Result<Vec<Vec<u8>>> {
    let values = values(&merger.writer.plans[&table.id].plan, row);
    let mut keys = Vec::new();
    let parameters: Vec<_> = values.iter().map(|value| (value as _, Type::TEXT)).collect();
    for finder in finders {
        let (saved, found, undone) = join3(
            merger.writer.connection.client.batch_execute("SAVEPOINT rival"),
            merger.writer.connection.client.query_typed(finder, &parameters),
            merger.writer.connection.client.batch_execute("ROLLBACK TO rival; RELEASE rival"),
        )
        .await;
        saved.and(undone).doing(DOING)?;
        match found.map_err(DbError::from) {
            // The row clashes in another index or constraint.
            Err(error) if error.is(UNIQUE_VIOLATION) || error.is("23P01") => {}
            found => keys.extend(found.doing(DOING)?.iter().map(|rival| rival.get::<_, &str>(0).as_bytes().to_vec())),
        }
    }
    keys.sort();
    keys.dedup();
    Ok(keys)
}

/// Writes the rows that have changed, and removes those that lose. Taking all of them out first lets values swap.
pub(super) async fn write_clashing(
    merger: &mut Merger<'_>,
    table: &Table,
    rules: ConflictRules<'_>,
    writes: &[Paired],
    entries: &mut Entries,
    work: &Work<'_, '_>,
) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
    let last: HashMap<&[u8], &Paired> = writes.iter().map(|paired| (&paired.key[..], paired)).collect();
    let is_written = |paired: &&Paired| entries[&paired.key].is_changed() || entries[&paired.key].is_overruled;
    let mut changed: Vec<&Paired> = last.into_values().filter(is_written).collect();
    changed.sort_by_key(|paired| paired.changes.0);
    let deletes = changed.iter().filter_map(|paired| table.change(entries[&paired.key].stored.as_ref(), None));
    merger.write_decided(&deletes.collect::<Vec<_>>()).await?;
    changed.retain(|paired| entries[&paired.key].held.row.is_some());
    let rows = changed.iter().filter_map(|paired| entries[&paired.key].held.row.as_ref());
    let mut are_in = insert_unless_clashing(merger, table, rows.collect()).await?.into_iter();
    changed.retain(|_| are_in.next() == Some(false));
    if let Some(lag) = work.turn.lag(&merger.writer.connection.stream).filter(|_| !changed.is_empty()) {
        return Err(lag.into());
    }

    let finders = finders(merger, table).await?;
    let sender = merger.link.from.member;
    let mut settled = Vec::new();
    for paired in changed {
        let key = &paired.key;
        let Some(row) = entries[&paired.key].held.row.clone() else { continue };
        // The row's own key comes back if an earlier clash has cleared its way.
        let mut rivals = rivals(merger, table, &finders, &row).await?;
        rivals.retain(|rival| rival != key);
        read_entries(merger.writer, table.id, rivals.iter().map(Vec::as_slice).collect(), entries).await?;
        // A writer that had seen this row had also seen what has become of it since.
        let stays = |rival: &Vec<u8>| {
            let there = &entries[rival].held.version;
            let coming = &entries[key].held.version;
            rules.stays(there, coming)
                || there.stamp() > rules.floor && work.turn.was_seen(there.writer(), sender, paired.position)
        };
        let incoming_wins = !rivals.iter().any(stays);
        let rows: Option<Vec<RowWriter>> = rivals.iter().map(|rival| entries[rival].held.row.clone()).collect();
        let rows = rows.ok_or_else(raced)?;
        if incoming_wins {
            let deletes = rows.iter().filter_map(|rival| table.change(Some(rival), None));
            merger.write_decided(&deletes.collect::<Vec<_>>()).await?;
            let inserted = merger.write_decided(table.change(None, Some(&row)).as_slice()).await;
            inserted.map_err(|refusal| if refusal.conflict.is_some() { raced().into() } else { refusal })?;
        }
        for loser in if incoming_wins { &rivals[..] } else { std::slice::from_ref(key) } {
            entries.get_mut(loser).expect("it has been read").remove(rules);
        }
        let mut shown = rows.iter().map(|rival| table.shown(rival));
        if let local @ Some(_) = shown.next() {
            let contest =
                Contest { incoming_wins, incoming: Some(table.shown(&row)), local, other_rows: shown.collect() };
            let change = paired.changes.1.unwrap_or(paired.changes.0);
            settled.push(ResolvedConflict {
                change,
                conflict: table.conflict(key, paired.op, ConflictKind::UniqueClash, contest),
            });
        }
    }
    Ok(settled)
}
