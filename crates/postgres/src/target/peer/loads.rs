//! Loading a member's tables while the others keep writing.
//!
//! A guard first shuts out the application and the other streams. The snapshot is taken only once the sender has
//! all that the member had, so replacing rows and versions loses nothing. It also says how far it has each other
//! member's changes, and their streams pass over those.

use bytes::Bytes;
use millrace_model::{
    Code, Finding, Result, Signal, TableName,
    peer::{Echo, Standing, VERSION_LINE},
};
use millrace_schedule::{Ledger, TableEntry, TableRows};
use serde_json::json;

use super::{DOING, names::NAME_ALL};
use crate::{
    Explain,
    sql::{list, literal},
    target::{Target, copy::classes},
};

/// Takes the versions off the front of some lines, and puts `relation` before each.
fn split_versions(chunk: &mut Bytes, relation: &str, versions: &mut Vec<u8>) {
    while let Some(line) =
        chunk.strip_prefix(VERSION_LINE).and_then(|rest| rest.split_inclusive(|byte| *byte == b'\n').next())
    {
        versions.extend([relation.as_bytes(), b"\t", line].concat());
        *chunk = chunk.slice(VERSION_LINE.len() + line.len()..);
    }
}

impl Target {
    /// Before a ledger that asks for rows is committed.
    pub(in crate::target) async fn guard_loading(&mut self, ledger: &Ledger) -> Result<()> {
        if !self.member.guarded.is_empty() && ledger.takes_changes_again() {
            self.member.guarded.clear();
        }
        let is_due = |entry: &&TableEntry| entry.stage.awaits_rows() && !self.member.guarded.contains(&entry.table.id);
        let due: Vec<_> = ledger.unsaved().filter_map(|(_, entry)| entry).filter(is_due).collect();
        if self.stream.link.is_none() || due.is_empty() {
            return Ok(());
        }
        self.take_turn(Vec::new())
            .await?
            .check_no_other_loads(&self.stream)
            .map_err(|fault| fault.context("its load waits"))?;
        let guard = |entry: &&TableEntry| {
            let (stream, name) = (literal(self.stream.id.as_str()), literal(&entry.table.target().sql()));
            format!("SELECT {} WHERE millrace.peer_guard({stream}, {name}, {})", entry.table.id, entry.replace)
        };
        // Long enough for autovacuum to give way.
        let sql = format!("SET LOCAL lock_timeout = '1500ms'; {}", list(due.iter().map(guard), "; "));
        let guarded =
            self.text_rows(&sql).await.doing("keep others from writing to the tables that are to be loaded")?;
        self.member.guarded.extend(guarded.concat().iter().filter_map(|id| id.parse::<u32>().ok()));
        self.end_turn().await
    }

    pub(super) async fn note_standing(
        &mut self,
        standing: &Standing,
        tables: &[&TableEntry],
        described: bool,
    ) -> Result<()> {
        self.take_turn(Vec::new()).await?;
        self.end_turn().await?;
        let (Standing { floor, promised, applied }, names): (_, Vec<_>) =
            (standing, tables.iter().map(|own| own.table.target()).collect());
        let cuts = literal(&json!(applied).to_string());
        let sql = format!(
            "SELECT setval('millrace.peer_promise', {promised}) FROM millrace.peer_promise WHERE last_value < {promised};
             UPDATE millrace.peer SET floor = greatest(floor, {floor}), schema_cuts = CASE WHEN {described} AND NOT is_seeded THEN {cuts} ELSE schema_cuts END;
             INSERT INTO millrace.peer_loads SELECT unnest({}), {}, true, {cuts} ON CONFLICT (relation) DO UPDATE SET cuts = excluded.cuts",
            classes(&names.iter().collect::<Vec<_>>()),
            literal(self.stream.id.as_str()),
        );
        self.text_rows(&sql).await.map(drop).doing(DOING)
    }

    pub(in crate::target) async fn clear_versions(&self, table: &TableName) -> Result<()> {
        let sql = format!("DELETE FROM millrace.peer_versions WHERE relation = ANY ({})", classes(&[table]));
        if self.stream.link.is_none() { Ok(()) } else { self.text_rows(&sql).await.map(drop).doing(DOING) }
    }

    /// A table's versions come before its rows. Gives the rows back.
    pub(in crate::target) async fn copy_versions(&mut self, mut rows: Vec<TableRows>) -> Result<Vec<TableRows>> {
        for own in rows.iter_mut().filter(|own| own.chunks.iter().any(|chunk| chunk.starts_with(VERSION_LINE))) {
            self.begin().await?;
            let query = format!("SELECT unnest({})", classes(&[&own.table]));
            let (relation, mut versions) = (self.text_rows(&query).await.doing(DOING)?.concat().concat(), Vec::new());
            own.chunks.iter_mut().for_each(|chunk| split_versions(chunk, &relation, &mut versions));
            let statement = self.client.prepare("COPY millrace.peer_versions FROM STDIN").await.doing(DOING)?;
            self.copy_in(&statement, [versions.into()]).await.doing(DOING)?;
        }
        Ok(rows)
    }

    /// Once all of the stream's tables are live. Returns notes.
    pub(in crate::target) async fn lift_guards(&mut self, ledger: &Ledger) -> Result<Vec<Finding>> {
        let Some(link) = self.stream.link.clone() else { return Ok(Vec::new()) };
        let own = format!("loader = {}", literal(self.stream.id.as_str()));
        let query = format!(
            "SELECT format('DROP TRIGGER %I ON %s', tgname, relation::regclass) FROM millrace.peer_loads
             JOIN pg_trigger ON tgrelid = relation AND starts_with(tgname, '_millrace_peer_loading') WHERE {own}"
        );
        for drop in self.text_rows(&query).await.doing(DOING)?.concat() {
            self.begin().await?;
            self.text_rows(&format!("SELECT millrace.peer_quietly({})", literal(&drop))).await.doing(DOING)?;
            self.end_transaction().await?;
        }
        self.member.guarded.clear();
        self.take_turn(Vec::new()).await?;
        self.end_turn().await?;
        let loaded = self.signal(|member| Signal::Loaded(Echo { member, at: ledger.progress().done.at }));
        self.steer(&loaded.unwrap_or_default()).await?;
        let names = list(ledger.tables().map(|entry| literal(&entry.table.target().sql())), ", ");
        let sql = format!(
            "SELECT millrace.peer_seed() WHERE {} OR EXISTS (SELECT FROM millrace.peer_loads WHERE {own});
             UPDATE millrace.peer_loads SET loader = NULL, holds = false WHERE {own};
             DO $$ BEGIN PERFORM {NAME_ALL}; END $$;
             SELECT name FROM unnest(ARRAY[{names}]::text[]) name, millrace.peer WHERE is_seeded AND to_regclass(name) IS NULL",
            link.to.is_seeded
        );
        let lacking = self.text_rows(&sql).await.doing(DOING)?.concat();
        let lacking = ledger.tables().map(|entry| &entry.table.name).filter(|name| lacking.contains(&name.sql()));
        let note = |name: &TableName| {
            let load = format!("`millrace load {} --table {}`", self.stream.name, name.shell_word());
            Code::TableMissing.finding(format!(
                "{} has no table {name}. Run {load} to bring it there, or exclude it.",
                link.to.source
            ))
        };
        Ok(lacking.map(note).collect())
    }
}
