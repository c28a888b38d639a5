//! Taking Millrace off a source.

use std::time::Duration;

use millrace_model::{Result, quote_identifier};

use super::{Outcome, Source, schema::drop_triggers_sql};
use crate::{
    Explain, Server,
    connect::run,
    sql::{DROP_SCHEMA_IF_EMPTY, LOCK_SCHEMA, end_sessions_before, from_json, literal},
};

/// Matches the name of any installation's objects, and finds it at the start of a load's slot.
pub(super) const OURS: &str = "'^millrace_[0-9a-f]{12}_[0-9a-f]{12}'";

impl Source {
    /// Drops the slot and any that a load has left, ending the sessions that read them.
    pub async fn drop_slots(&mut self) -> Result<()> {
        const GONE_MEANWHILE: &str = "42704";

        let slots = format!(
            "FROM pg_replication_slots WHERE starts_with(slot_name, {}) AND database = current_database()",
            literal(&self.objects)
        );
        let sql = format!(
            "SELECT pg_terminate_backend(active_pid, 2000) {slots}; SELECT pg_drop_replication_slot(slot_name) {slots}"
        );
        let mut tries = 0..20;
        loop {
            match run(&mut self.connection, &sql).await {
                Err(error)
                    if (error.is(crate::error::OBJECT_IN_USE) || error.is(GONE_MEANWHILE))
                        && tries.next().is_some() => {}
                result => return result.doing("drop the replication slot"),
            }
        }
    }

    /// Removes this capture's objects and puts identities back. Safe to repeat, which `Busy` asks for.
    /// `notes` receives what has to stay. A source that `may_return` keeps event triggers that this role could not create again.
    pub async fn uninstall(&mut self, notes: &mut Vec<String>, may_return: bool) -> Result<Outcome> {
        // The slot goes first: without it, a capture that is still running creates nothing anew.
        self.drop_slots().await?;
        if let busy @ Outcome::Busy(_) = self.discharge().await? {
            return Ok(busy);
        }
        let name = quote_identifier(&self.objects);
        let sql = format!(
            "{}; {LOCK_SCHEMA}; DROP PUBLICATION IF EXISTS {name}; DROP TABLE IF EXISTS millrace.{name}",
            end_sessions_before(&self.objects, self.epoch)
        );
        run(&mut self.connection, &sql).await.doing("drop the publication and the signal table")?;
        self.drop_shared_objects(notes, may_return).await
    }

    /// How many changes each site's database has uploaded. It waits for uploads that are under way.
    pub async fn upload_counts(&mut self) -> Result<Vec<(String, u64)>> {
        const DOING: &str = "read the sites' upload counts";
        if !self.scalar::<bool>("SELECT to_regclass('millrace.uploads') IS NOT NULL", DOING).await? {
            return Ok(Vec::new());
        }
        let query = "SELECT coalesce(json_agg(json_build_array(copy, received)), '[]')::text FROM (TABLE millrace.uploads FOR UPDATE) own";
        from_json(&self.scalar::<String>(query, DOING).await?).doing(DOING)
    }

    async fn drop_shared_objects(&mut self, notes: &mut Vec<String>, may_return: bool) -> Result<Outcome> {
        if let busy @ Outcome::Busy(_) = self.restore_identities().await? {
            return Ok(busy);
        }
        let others = format!("EXISTS (SELECT FROM pg_publication WHERE pubname ~ {OURS})");
        let recorded = "to_regclass('millrace.replica_identities') IS NOT NULL";
        if self.scalar(&format!("SELECT {recorded} AND NOT {others}"), "look for recorded identities").await? {
            let query = "SELECT string_agg(relation::text, ', ') FROM millrace.replica_identities";
            let kept: Option<String> = self.scalar(query, "read the recorded identities").await?;
            notes.extend(
                kept.map(|tables| format!("REPLICA IDENTITY FULL stays on {tables}: another publication needs it.")),
            );
        }
        let sql = format!(
            "{LOCK_SCHEMA};
             DO $$ BEGIN IF NOT {others} THEN DROP TABLE IF EXISTS millrace.replica_identities, millrace.increments, millrace.uploads;
                BEGIN {}; EXCEPTION WHEN insufficient_privilege THEN
                    BEGIN PERFORM millrace.retire_triggers() WHERE NOT {may_return};
                    EXCEPTION WHEN insufficient_privilege OR undefined_function THEN NULL; END;
                END;
             END IF; END $$;
             {DROP_SCHEMA_IF_EMPTY}",
            drop_triggers_sql()
        );
        run(&mut self.connection, &sql).await.doing("drop the schema millrace")?;
        let stay = format!(
            "SELECT NOT {others} AND EXISTS (SELECT FROM pg_event_trigger WHERE starts_with(evtname, '_millrace_'))"
        );
        if !may_return && self.scalar(&stay, "look for the event triggers").await? {
            notes.push(
                "The event triggers stay, and do nothing. An administrator removes them with `millrace detach`.".into(),
            );
        }
        Ok(Outcome::Done)
    }
}

/// Takes every installation's objects off a source. Returns their names, and notes on what stays.
/// `waiting` hears what holds it up.
pub async fn detach(server: &Server, mut waiting: impl FnMut(&str)) -> Result<(Vec<String>, Vec<String>)> {
    let mut source = Source::connect(server, "millrace", u64::MAX).await?;
    let query = format!(
        "SELECT ARRAY(SELECT DISTINCT substring(name FROM {OURS}) FROM (
             SELECT slot_name::text FROM pg_replication_slots WHERE database = current_database()
             UNION SELECT pubname FROM pg_publication
             UNION SELECT relname FROM pg_class WHERE relnamespace = to_regnamespace('millrace') AND relkind = 'r'
         ) AS found (name) WHERE name ~ {OURS})"
    );
    let found: Vec<String> = source.scalar(&query, "look for Millrace's objects").await?;
    let mut notes = Vec::new();
    source.allow_writes(None).await?;
    for objects in &found {
        source.objects = objects.clone();
        // A busy table must not keep the next slot alive; the loop below comes back to it.
        let _ = source.uninstall(&mut notes, false).await?;
    }
    for objects in found.iter().map(Some).chain([None]) {
        objects.into_iter().for_each(|objects| source.objects.clone_from(objects));
        while let Outcome::Busy(lock) = match objects {
            Some(_) => source.uninstall(&mut Vec::new(), false).await?,
            None => source.drop_shared_objects(&mut notes, false).await?,
        } {
            waiting(&lock);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
    if source.scalar("SELECT to_regclass('millrace.installation') IS NOT NULL", "look for a store").await? {
        notes.push(format!(
            "This database also has a store. Once that is empty, {}",
            server.endpoint().how_to_drop_store()
        ));
    }
    Ok((found, notes))
}
