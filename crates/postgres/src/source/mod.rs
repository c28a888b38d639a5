//! Millrace's own objects at a source: a slot, a publication and a signal table, all of one name.

mod extensions;
mod guard;
mod layout;
mod originals;
mod peer;
mod prerequisites;
mod publish;
mod reader;
mod risks;
mod schema;
mod snapshot;
mod teardown;
mod upload;

use millrace_model::{Lsn, Result, Route, Signal, quote_identifier, report::Wish};
use serde::Deserialize;

pub use guard::GUARD;
pub use layout::{Layout, Step};
pub use peer::{Enlisting, Promise};
pub use publish::{Outcome, PublicationState};
pub use reader::Reader;
pub use schema::{Stamp, Stamps, triggers_sql};
pub use snapshot::{Snapshot, SourceTable};
pub use teardown::detach;
pub use upload::{Upload, Uploader, Writable};

pub(crate) use guard::{LET_THROUGH, open_sql};
pub(crate) use originals::{ORIGINAL_IDENTITY, needs_no_full_identity, restore_increment_sql};
pub(crate) use peer::APPLIES;
use schema::ROUTES_LOCK;
pub(crate) use schema::{MEANING, Standalone, destination_queries};

use crate::{
    Explain, Server,
    connect::{Connection, rows, run, scalar},
    create_schema,
    error::OBJECT_IN_USE,
    replication::{Backlog, Replication},
    sql::{LOCK_SCHEMA, SET_PRIVILEGES, end_sessions_before, literal, oids, session_name, signal_sql},
};

/// The first version that can publish generated columns, and that has virtual ones.
const GENERATED_COLUMNS_PUBLISHED: u32 = 180_000;

pub struct Slot {
    pub confirmed: Option<Lsn>,
    pub active: bool,
    /// The server has discarded log that the slot needs.
    pub invalidated: bool,
    /// The server could have its standbys keep it, and has not been asked to.
    pub lacks_failover: bool,
}

pub struct Source {
    server: Server,
    connection: Connection,
    objects: String,
    epoch: u64,
}

/// Opens more connections for the same work.
pub struct Connector {
    server: Server,
    objects: String,
    epoch: u64,
}

impl Connector {
    pub async fn connect(&self) -> Result<Source> {
        Source::connect(&self.server, &self.objects, self.epoch).await
    }
}

impl Source {
    /// `objects` names the slot, the publication and the signal table, whether or not they exist.
    pub async fn connect(server: &Server, objects: &str, epoch: u64) -> Result<Self> {
        let mut connection = server.connection(&session_name(objects, epoch)).await?;
        // A signal must not wait for a standby, nor linger unflushed.
        // The event triggers leave the publishing to this session.
        run(&mut connection, "SET synchronous_commit = local; SET millrace.caller = 'capture'")
            .await
            .doing("set up a session at the source")?;
        Ok(Self { server: server.clone(), connection, objects: objects.to_owned(), epoch })
    }

    pub fn connector(&self) -> Connector {
        Connector { server: self.server.clone(), objects: self.objects.clone(), epoch: self.epoch }
    }

    pub async fn replication(&mut self) -> Result<Replication> {
        Replication::connect(&self.server, &session_name(&self.objects, self.epoch)).await
    }

    pub fn backlog(&self) -> Backlog {
        Backlog::new(self.server.clone(), session_name(&self.objects, self.epoch), self.objects.clone())
    }

    /// Says goodbye, so that the server logs no broken connection.
    pub async fn close(self) {
        let _ = sqlx::Connection::close(self.connection.inner).await;
    }

    pub fn objects(&self) -> &str {
        &self.objects
    }

    /// Differs after each start of the server, and so after any restore.
    pub async fn started_at(&mut self) -> Result<String> {
        self.scalar("SELECT pg_postmaster_start_time()::text", "read the source's settings").await
    }

    pub async fn end_earlier_sessions(&mut self) -> Result<()> {
        let sql = end_sessions_before(&self.objects, self.epoch);
        run(&mut self.connection, &sql).await.doing("end the sessions of an earlier capture")
    }

    /// Whether the publication and the signal table are there.
    pub async fn is_installed(&mut self) -> Result<bool> {
        let query = format!(
            "SELECT EXISTS (SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
                            JOIN pg_class c ON c.oid = r.prrelid WHERE p.pubname = {} AND c.relname = p.pubname)",
            literal(&self.objects)
        );
        self.scalar(&query, "look for the publication").await
    }

    /// Creates the signal table and the publication. The slot must come after them.
    pub async fn install(&mut self) -> Result<()> {
        if self.is_installed().await? {
            return Ok(());
        }
        let name = quote_identifier(&self.objects);

        let generated = if self.server.version >= GENERATED_COLUMNS_PUBLISHED {
            "WITH (publish_generated_columns = stored)"
        } else {
            ""
        };
        let sql = format!(
            "{}; {};
             CREATE TABLE IF NOT EXISTS millrace.{name} (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), signal text NOT NULL);
             {SET_PRIVILEGES};
             DROP PUBLICATION IF EXISTS {name};
             CREATE PUBLICATION {name} FOR TABLE millrace.{name} {generated}",
            create_schema(), originals::CREATE_TABLES);
        run(&mut self.connection, &sql).await.doing("create the signal table and the publication")
    }

    /// Brings what an earlier release of Millrace or of PostgreSQL has created up to date.
    pub async fn upgrade_objects(&mut self) -> Result<()> {
        if !self.is_installed().await? {
            return Ok(());
        }
        self.publish_generated_columns().await?;
        let sql = format!("{LOCK_SCHEMA}; {}; {SET_PRIVILEGES}", originals::CREATE_TABLES);
        run(&mut self.connection, &sql).await.doing("bring the schema millrace up to date")
    }

    /// A publication from before an upgrade of the server would make updates of tables with generated columns fail.
    async fn publish_generated_columns(&mut self) -> Result<()> {
        if self.server.version < GENERATED_COLUMNS_PUBLISHED {
            return Ok(());
        }
        let block = format!(
            "BEGIN IF EXISTS (SELECT FROM pg_publication WHERE pubname = {} AND pubgencols <> 's')
             THEN ALTER PUBLICATION {} SET (publish_generated_columns = stored); END IF; END",
            literal(&self.objects),
            quote_identifier(&self.objects)
        );
        run(&mut self.connection, &format!("DO {}", literal(&block))).await.doing("have generated columns published")
    }

    /// Gives a signal its place in the log.
    pub async fn signal(&mut self, signal: &Signal) -> Result<()> {
        let sql = signal_sql(&self.objects, signal);
        run(&mut self.connection, &sql).await.doing("write to the signal table")
    }

    /// Does so, and says so, only if the tables are still those of `fingerprint` and no schema change is under
    /// way. Otherwise the routes could undo what the event triggers have told the router meanwhile.
    pub async fn signal_routes(&mut self, routes: Vec<Route>, wishes: &[Wish], fingerprint: &str) -> Result<bool> {
        const DOING: &str = "write to the signal table";
        let block = format!(
            "#variable_conflict use_column
             BEGIN PERFORM set_config('millrace.routed', 'false', false);
             IF pg_try_advisory_xact_lock({ROUTES_LOCK}) THEN IF ({}) = {} THEN
                 {}; PERFORM set_config('millrace.routed', 'true', false);
             END IF; END IF; END",
            self.layout_fingerprint_sql(wishes),
            literal(fingerprint),
            signal_sql(&self.objects, &Signal::Routes(routes))
        );
        run(&mut self.connection, &format!("DO {}", literal(&block))).await.doing(DOING)?;
        self.scalar("SELECT current_setting('millrace.routed')::boolean", DOING).await
    }

    /// Where the WAL ends now.
    pub async fn wal_end(&mut self) -> Result<Lsn> {
        let end: String = self.scalar("SELECT pg_current_wal_insert_lsn()::text", "read the source's position").await?;
        end.parse().map_err(millrace_model::Fault::passing)
    }

    /// The bytes of log that the slot called `objects` holds back, if it holds any.
    pub async fn held_log(&mut self, objects: &str) -> Result<Option<u64>> {
        let query = format!(
            "SELECT max(greatest(pg_current_wal_lsn() - restart_lsn, 0))::int8 FROM pg_replication_slots
             WHERE slot_name = {} AND restart_lsn IS NOT NULL",
            literal(objects)
        );
        Ok(self.scalar::<Option<i64>>(&query, "measure the held log").await?.map(|bytes| bytes as u64))
    }

    pub async fn slot(&mut self) -> Result<Option<Slot>> {
        #[derive(Deserialize)]
        struct Found {
            confirmed: Option<String>,
            active: bool,
            invalidated: bool,
            lacks_failover: bool,
        }
        let query = format!(
            "SELECT confirmed_flush_lsn AS confirmed, active,
                    coalesce(wal_status = 'lost', false) OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL AS invalidated,
                    to_jsonb(s) @> '{{\"failover\": false}}' AS lacks_failover
             FROM pg_replication_slots s WHERE slot_name = {}",
            literal(&self.objects)
        );
        let found = rows(&mut self.connection, &query).await.doing("look for the slot")?.pop();
        Ok(found.map(|Found { confirmed, active, invalidated, lacks_failover }| Slot {
            confirmed: confirmed.and_then(|lsn| lsn.parse().ok()),
            active,
            invalidated,
            lacks_failover,
        }))
    }

    /// Whether `synchronous_standby_names` could take Millrace's WAL sender for a standby.
    pub async fn could_count_as_standby(&mut self) -> Result<bool> {
        let query = "SELECT current_setting('synchronous_standby_names') ~* '[*]|millrace_'";
        self.scalar(query, "read the source's settings").await
    }

    /// Confirms a position without a WAL sender, which must have let go of the slot or be about to.
    pub async fn advance_slot(&mut self, durable: Lsn) -> Result<()> {
        const LONGEST_PAGE_HEADER: u64 = 40;
        let slot = literal(&self.objects);
        // Before then, a fast advance could let vacuum remove what decoding still needed.
        let sql = match self.server.has_fixes_of_may_2025() {
            true => format!("SELECT pg_replication_slot_advance({slot}, '{durable}')"),
            false => format!(
                "SELECT count(*) FROM pg_logical_slot_get_binary_changes({slot}, '{}', NULL, 'proto_version', '1', 'publication_names', {slot})",
                // It confirms the end of the record that it stops in, and `durable` may lie in one that follows a page's header.
                Lsn(durable.0.saturating_sub(LONGEST_PAGE_HEADER + 1))
            ),
        };
        let mut tries = 0..500;
        loop {
            match run(&mut self.connection, &sql).await {
                Err(error) if error.is(OBJECT_IN_USE) && tries.next().is_some() => {
                    tokio::time::sleep(std::time::Duration::from_millis(10)).await
                }
                outcome => return outcome.doing("move the slot on"),
            }
        }
    }

    /// Ends these backends if a session waits for a lock that one of them holds, and says so.
    pub async fn end_if_in_the_way(&mut self, pids: &[i32]) -> Result<bool> {
        let query = format!(
            "SELECT count(pg_terminate_backend(own)) > 0 FROM unnest({0}::int[]) own
             WHERE EXISTS (SELECT FROM pg_locks WHERE NOT granted AND {0}::int[] && pg_blocking_pids(pid))",
            oids(pids.iter().map(|pid| *pid as u32))
        );
        self.scalar(&query, "look for blocked sessions").await
    }

    async fn scalar<T>(&mut self, query: &str, doing: &str) -> Result<T>
    where
        T: Send + Unpin + sqlx::Type<sqlx::Postgres> + for<'r> sqlx::Decode<'r, sqlx::Postgres>,
    {
        scalar(&mut self.connection, query).await.doing(doing)
    }
}
