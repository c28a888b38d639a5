//! Loading a member's tables while the others keep writing.
//!
//! A guard first shuts out the application and the other streams. The snapshot is taken only once the sender has
//! all that the member had, so replacing rows and versions loses nothing. It also says how far it has each other
//! member's changes, and their streams pass over those.

use bytes::Bytes;
use millrace_checkpoint::{Checkpoint, TableEntry};
use millrace_connector::TableRows;
use millrace_model::{
    Code, Finding, Result, Signal, TableName,
    peer::{Echo, SnapshotVersions, VERSION_LINE},
};
use millrace_postgres_client::{
    Explain,
    sql::{list, literal},
};
use millrace_postgres_sink::classes;
use serde_json::json;

use super::{
    merger::{DOING, Merger},
    names::NAME_ALL,
    turn::{end_turn, take_turn},
};

/// Moves the version lines at the front of `chunk` to `versions`, each prefixed with `relation`.
fn split_versions(chunk: &mut Bytes, relation: &str, versions: &mut Vec<u8>) {
    while let Some(line) =
        chunk.strip_prefix(VERSION_LINE).and_then(|rest| rest.split_inclusive(|byte| *byte == b'\n').next())
    {
        versions.extend([relation.as_bytes(), b"\t", line].concat());
        *chunk = chunk.slice(VERSION_LINE.len() + line.len()..);
    }
}

/// Guards the tables that await a load. Runs before the checkpoint that asks for their rows is committed.
pub(crate) async fn guard_loading(merger: &mut Merger<'_>, checkpoint: &Checkpoint) -> Result<()> {
    if !merger.state.guarded.is_empty() && !checkpoint.progress.log.holds_changes() {
        merger.state.guarded.clear();
    }
    let is_due = |entry: &&TableEntry| entry.stage.awaits_rows() && !merger.state.guarded.contains(&entry.table.id);
    let due: Vec<_> = checkpoint.tables.unsaved().filter_map(|(_, entry)| entry).filter(is_due).collect();
    if due.is_empty() {
        return Ok(());
    }
    take_turn(merger, Vec::new())
        .await?
        .check_no_other_loads(&merger.writer.connection.stream)
        .map_err(|fault| fault.context("its load waits"))?;
    let guard = |entry: &&TableEntry| {
        let stream = literal(merger.writer.connection.stream.id.as_str());
        let name = literal(&entry.table.target().sql());
        format!("SELECT {} WHERE millrace.peer_guard({stream}, {name}, {})", entry.table.id, entry.replace)
    };
    // Long enough for autovacuum to give way.
    let sql = format!("SET LOCAL lock_timeout = '1500ms'; {}", list(due.iter().map(guard), "; "));
    let guarded = merger
        .writer
        .connection
        .text_rows(&sql)
        .await
        .doing("keep others from writing to the tables that are to be loaded")?;
    merger.state.guarded.extend(guarded.concat().iter().filter_map(|id| id.parse::<u32>().ok()));
    end_turn(merger).await
}

pub(super) async fn record_snapshot_versions(
    merger: &mut Merger<'_>,
    versions: &SnapshotVersions,
    tables: &[&TableEntry],
    described: bool,
) -> Result<()> {
    take_turn(merger, Vec::new()).await?;
    end_turn(merger).await?;
    let SnapshotVersions { floor, promised, applied } = versions;
    let names: Vec<_> = tables.iter().map(|entry| entry.table.target()).collect();
    let cuts = literal(&json!(applied).to_string());
    let sql = format!(
        "SELECT setval('millrace.peer_promise', {promised}) FROM millrace.peer_promise WHERE last_value < {promised};
         UPDATE millrace.peer SET floor = greatest(floor, {floor}), schema_cuts = CASE WHEN {described} AND NOT is_seeded THEN {cuts} ELSE schema_cuts END;
         INSERT INTO millrace.peer_loads SELECT unnest({}), {}, true, {cuts} ON CONFLICT (relation) DO UPDATE SET cuts = excluded.cuts",
        classes(&names.iter().collect::<Vec<_>>()),
        literal(merger.writer.connection.stream.id.as_str()),
    );
    merger.writer.connection.text_rows(&sql).await.map(drop).doing(DOING)
}

pub(crate) async fn clear_versions(merger: &Merger<'_>, table: &TableName) -> Result<()> {
    let sql = format!("DELETE FROM millrace.peer_versions WHERE relation = ANY ({})", classes(&[table]));
    merger.writer.connection.text_rows(&sql).await.map(drop).doing(DOING)
}

/// Copies a table's versions, which come before its rows. Returns the rows.
pub(crate) async fn copy_versions(merger: &mut Merger<'_>, mut rows: Vec<TableRows>) -> Result<Vec<TableRows>> {
    for table_rows in
        rows.iter_mut().filter(|table_rows| table_rows.chunks.iter().any(|chunk| chunk.starts_with(VERSION_LINE)))
    {
        merger.writer.connection.begin().await?;
        let query = format!("SELECT unnest({})", classes(&[&table_rows.table]));
        let relation = merger.writer.connection.text_rows(&query).await.doing(DOING)?.concat().concat();
        let mut versions = Vec::new();
        for chunk in &mut table_rows.chunks {
            split_versions(chunk, &relation, &mut versions);
        }
        let statement =
            merger.writer.connection.client.prepare("COPY millrace.peer_versions FROM STDIN").await.doing(DOING)?;
        merger.writer.connection.copy_in(&statement, [versions.into()]).await.doing(DOING)?;
    }
    Ok(rows)
}

/// Drops the load guards once all of the stream's tables are live. Returns a finding for each missing table.
pub(crate) async fn lift_guards(merger: &mut Merger<'_>, checkpoint: &Checkpoint) -> Result<Vec<Finding>> {
    let link = merger.link;
    let is_loader = format!("loader = {}", literal(merger.writer.connection.stream.id.as_str()));
    let query = format!(
        "SELECT format('DROP TRIGGER %I ON %s', tgname, relation::regclass) FROM millrace.peer_loads
         JOIN pg_trigger ON tgrelid = relation AND starts_with(tgname, '_millrace_peer_loading') WHERE {is_loader}"
    );
    for drop in merger.writer.connection.text_rows(&query).await.doing(DOING)?.concat() {
        merger.writer.connection.begin().await?;
        merger
            .writer
            .connection
            .text_rows(&format!("SELECT millrace.peer_quietly({})", literal(&drop)))
            .await
            .doing(DOING)?;
        merger.writer.connection.end_transaction().await?;
    }
    merger.state.guarded.clear();
    take_turn(merger, Vec::new()).await?;
    end_turn(merger).await?;
    let loaded = link.signal_sql(&Signal::Loaded(Echo { member: link.from.member, at: checkpoint.position() }));
    merger.writer.connection.steer(&loaded).await?;
    let names = list(checkpoint.tables.iter().map(|entry| literal(&entry.table.target().sql())), ", ");
    let sql = format!(
        "SELECT millrace.peer_seed() WHERE {} OR EXISTS (SELECT FROM millrace.peer_loads WHERE {is_loader});
         UPDATE millrace.peer_loads SET loader = NULL, holds = false WHERE {is_loader};
         DO $$ BEGIN PERFORM {NAME_ALL}; END $$;
         SELECT name FROM unnest(ARRAY[{names}]::text[]) name, millrace.peer WHERE is_seeded AND to_regclass(name) IS NULL",
        link.to.is_seeded
    );
    let lacking = merger.writer.connection.text_rows(&sql).await.doing(DOING)?.concat();
    let lacking = checkpoint.tables.iter().map(|entry| &entry.table.name).filter(|name| lacking.contains(&name.sql()));
    let note = |name: &TableName| {
        let load = format!("`millrace load {} --table {}`", merger.writer.connection.stream.name, name.shell_word());
        Code::TableMissing
            .finding(format!("{} has no table {name}. Run {load} to bring it there, or exclude it.", link.to.source))
    };
    Ok(lacking.map(note).collect())
}
