//! Changes that descend from what the member has. They are written as any stream's are, and their versions prove it.

use futures_util::future::try_join_all;
use millrace_model::{Change, Result, RowWriter, Value, copy::write_line, peer::state, settings::OnConflict};
use millrace_postgres_client::{Explain, UNIQUE_VIOLATION};
use tokio_postgres::types::Type;

use super::{
    merger::{DOING, Merger, TableChanges, Work},
    records::{KEYS_AT_ONCE, Parameters, text},
};
use crate::merge::{Keying, Stamp};

/// Fewer are not worth COPY's round trips.
const COPY_FROM: usize = 500;

const ADVANCE: &str = "
    INSERT INTO millrace.peer_versions AS v
    SELECT $1, pg_catalog.unnest($2), pg_catalog.unnest($3)::int8, pg_catalog.unnest($4)::int8[], 'w'
    ON CONFLICT (relation, key) DO UPDATE SET stamp = excluded.stamp, version = excluded.version, state = 'w'
    WHERE v.stamp <= $5 OR excluded.stamp > v.stamp AND excluded.version[pg_catalog.array_position(v.version, v.stamp)] >= v.stamp";

/// A key's last version, with its table at the member.
type Last<'s, 'a> = (u32, &'s Stamp<'a>);

/// Whether only the table's versions need checking, provided that they all descend from the member's.
pub(super) fn is_plain(merger: &Merger<'_>, table: u32, table_changes: &TableChanges<'_>, work: &Work<'_, '_>) -> bool {
    let plan = &merger.writer.plans[&table].plan;
    let Some(first) = table_changes.rows.first() else { return false };
    let keys = Keying(plan.primary_key.as_deref().unwrap_or_default()).touched(&work.changes[*first]);
    plan.schema.full_identity
        && work.turn.tables[&table].counters.is_empty()
        && table_changes.stamps.iter().all(|(_, stamp)| !stamp.is_removal)
        && keys.iter().flatten().all(|key| table_changes.stamps.iter().any(|(_, stamp)| stamp.key == key))
}

/// False, with nothing written, if any change meets a write that its writer had not seen.
pub(super) async fn write_uncontested(
    merger: &mut Merger<'_>,
    by_table: &[(&u32, &TableChanges<'_>)],
    work: &Work<'_, '_>,
) -> Result<bool> {
    let rows: Vec<Change<'_>> =
        by_table.iter().flat_map(|(_, table_changes)| &table_changes.rows).map(|at| work.changes[*at]).collect();
    merger.save_point().await?;
    let is_written = match merger.write_watching(&rows, OnConflict::Stop).await {
        Ok(_) => advance_records(merger, by_table, work.turn.floor).await?,
        Err(refusal) if refusal.fault.is_transient() => return Err(refusal.fault),
        Err(_) => false,
    };
    merger.leave_save_point(!is_written).await.map(|()| is_written)
}

/// Gives each key its last version, and says whether every one of those descends from the member's.
async fn advance_records(merger: &Merger<'_>, by_table: &[(&u32, &TableChanges<'_>)], floor: i64) -> Result<bool> {
    let mut fresh = Vec::new();
    let mut others = Vec::new();
    for (table, table_changes) in by_table {
        let mut stamps: Vec<_> = table_changes.stamps.iter().map(|(_, stamp)| stamp).collect();
        stamps.sort_by_key(|stamp| stamp.key);
        for of_key in stamps.chunk_by(|one, next| one.key == next.key) {
            let last = (merger.writer.plans[table].plan.id, of_key[of_key.len() - 1]);
            if of_key[0].is_fresh { fresh.push(last) } else { others.push(last) }
        }
    }
    if fresh.len() < COPY_FROM || !add_records(merger, &fresh).await? {
        others.append(&mut fresh);
    }
    let mut work = Vec::new();
    for of_table in others.chunk_by(|one, next| one.0 == next.0) {
        for chunk in of_table.chunks(KEYS_AT_ONCE) {
            work.push(advance(merger, chunk, floor));
        }
    }
    Ok(try_join_all(work).await?.into_iter().all(|is_whole| is_whole))
}

/// Advances the version records of keys that are all of one table.
async fn advance(merger: &Merger<'_>, last: &[Last<'_, '_>], floor: i64) -> Result<bool> {
    let column =
        |at: usize| last.iter().map(|(_, stamp)| text([stamp.key, stamp.stamp, stamp.version][at])).collect::<Vec<_>>();
    let columns = [0, 1, 2].map(column);
    let mut parameters: Parameters<'_> = vec![(&last[0].0, Type::OID)];
    parameters.extend(columns.iter().map(|column| (column as _, Type::TEXT_ARRAY)));
    parameters.push((&floor, Type::INT8));
    Ok(merger.writer.connection.client.execute_typed(ADVANCE, &parameters).await.doing(DOING)? == last.len() as u64)
}

/// False, with none added, if the member has a record of any of the keys.
async fn add_records(merger: &Merger<'_>, last: &[Last<'_, '_>]) -> Result<bool> {
    let mut lines = Vec::new();
    let mut row = RowWriter::default();
    for (relation, stamp) in last {
        row.clear();
        for value in [relation.to_string().as_bytes(), stamp.key, stamp.stamp, stamp.version, state::WRITTEN.as_bytes()]
        {
            row.push(Value::Text(value));
        }
        write_line(row.row(), &mut lines);
    }
    merger.writer.connection.client.batch_execute("SAVEPOINT fresh").await.doing(DOING)?;
    let copy = "COPY millrace.peer_versions (relation, key, stamp, version, state) FROM STDIN";
    match merger
        .writer
        .connection
        .copy_in(&merger.writer.connection.client.prepare(copy).await.doing(DOING)?, [lines.into()])
        .await
    {
        Err(error) if error.is(UNIQUE_VIOLATION) => {
            merger.writer.connection.client.batch_execute("ROLLBACK TO fresh").await.map(|()| false).doing(DOING)
        }
        outcome => outcome.map(|_| true).doing(DOING),
    }
}
