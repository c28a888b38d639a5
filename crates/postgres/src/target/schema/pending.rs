//! Schema work that must wait for rows. Each object turns from pending to present in the transaction
//! that creates it, so a crash neither loses nor repeats it.

use futures_util::future::try_join_all;
use millrace_model::{
    Fault, Finding, Position, Result, TableName, quote_identifier,
    schema::{Detail, Key, Kind, Object},
};
use millrace_schedule::{Ledger, Stage};

use super::{
    plan::{Known, Record, Risk, State, create_step, pending_in_order},
    records::{DEFAULT_GRANTS, among},
    run::{Run, statement_fault},
};
use crate::{
    Explain,
    error::DbError,
    sql::{LOCK_SCHEMA, literal},
    target::{Target, copy::classes},
};

const PENDING: &str = "state = 'pending'";

impl Target {
    /// Creates the indexes and constraints that a table had when its rows were read. Returns notes.
    pub(in crate::target) async fn build_table(
        &mut self,
        id: u32,
        name: &TableName,
        snapshot: Position,
    ) -> Result<Vec<Finding>> {
        self.become_builder().await?;
        self.run_recorded_steps(Some(name)).await?;
        let mut known = Known::default();
        self.fetch(&mut known, &[format!("{PENDING} AND {}", among("whole", [Key::relation(id)]))]).await?;
        let mut keys = pending_in_order(&known);
        keys.retain(|key| {
            known
                .get(*key)
                .is_some_and(|it| matches!(it.object.kind, Kind::Constraint | Kind::Index) && it.since <= snapshot)
        });
        // A parent's checks would reach children that are still being filled.
        let has_children =
            format!("EXISTS (SELECT FROM pg_inherits WHERE inhparent = to_regclass({}))", literal(&name.sql()));
        if self.holds(Some(&has_children)).await? {
            // A member of a peer group cannot catch up without its keys.
            let is_key = |key: &Key| {
                matches!(
                    known.object(*key).and_then(|it| it.detail.as_ref()),
                    Some(Detail::Constraint { key: Some(_), .. })
                )
            };
            keys.retain(|key| self.stream.link.is_some() && is_key(key));
        }
        // A constraint locks its table against all other work, and an index does not.
        let (indexes, constraints): (Vec<Key>, _) =
            keys.into_iter().partition(|key| known.object(*key).is_some_and(|it| it.kind == Kind::Index));
        let mut notes = self.create_between_readers(constraints).await?;
        let mut helpers = self.helpers(indexes.len().min(self.stream.agents).saturating_sub(1)).await;
        let count = helpers.len() + 1;
        let build = async |(first, builder): (usize, &mut Target)| {
            builder.become_builder().await?;
            builder.create_pending(indexes.iter().copied().skip(first).step_by(count).collect()).await
        };
        let mut work = Vec::new();
        for own in helpers.iter_mut().chain([&mut *self]).enumerate() {
            work.push(build(own));
        }
        notes.extend(try_join_all(work).await?.concat());
        self.analyze(&name.sql()).await?;
        Ok(notes)
    }

    /// A fault would interrupt the other tables' loads, so a reader is first given some time to end.
    async fn create_between_readers(&mut self, keys: Vec<Key>) -> Result<Vec<Finding>> {
        let mut tries = 0..20;
        loop {
            match self.lock_watch().guard(self.create_pending(keys.clone())).await {
                Err(fault) if fault.is_lock_wait && tries.next().is_some() => self.abort_transaction().await?,
                outcome => return outcome,
            }
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
    }

    async fn become_builder(&mut self) -> Result<()> {
        const MEMORY: &str = "SELECT set_config(name, '256MB', false) FROM pg_settings WHERE name = 'maintenance_work_mem' AND source = 'default'";
        self.is_builder = true;
        self.text_rows(MEMORY).await.map(drop).doing("set up a session at the destination")
    }

    /// Creates all else, once every table stands where the stream does. Returns notes.
    pub(in crate::target) async fn finish_tables(&mut self, ledger: &Ledger) -> Result<Vec<Finding>> {
        // The destination's own foreign keys may lead to a table that stands still.
        if ledger.tables().all(|entry| entry.stage != Stage::Aside) {
            self.run_recorded_steps(None).await?;
        }
        let mut known = Known::default();
        self.fetch(&mut known, &[PENDING.into()]).await?;
        let needs: Vec<Key> = known.all().flat_map(|record| record.object.needs.clone()).collect();
        self.fetch(&mut known, &[among("key", needs)]).await?;
        let has_left = |key: &Key| {
            let table = known.object(*key).and_then(|object| known.table_of(object));
            table.is_some_and(|table| {
                !table.unlogged && ledger.table(table.table.id).is_none_or(|entry| entry.stage == Stage::Aside)
            })
        };
        let mut keys = pending_in_order(&known);
        keys.retain(|key| {
            !has_left(key) && known.object(*key).is_some_and(|object| !object.needs.iter().any(has_left))
        });
        let places = keys.iter().filter_map(|key| known.object(*key)?.place()).filter(|place| place.bound.is_some());
        let parents = places.flat_map(|place| &place.parents).filter_map(|id| known.object(Key::relation(*id)));
        let roots = parents.filter(|parent| parent.table().is_some_and(|table| table.depth == 0));
        let roots: std::collections::BTreeSet<String> = roots.map(|root| known.name(root)).collect();
        let notes = self.create_pending(keys).await?;
        // Autovacuum never analyzes a partitioned table.
        for root in roots {
            self.analyze(&root).await?;
        }
        self.schema_changed().await?;
        Ok(notes)
    }

    async fn analyze(&mut self, table: &str) -> Result<()> {
        self.begin().await?;
        match self.client.batch_execute(&format!("ANALYZE {table}")).await.map_err(DbError::from) {
            // It has been renamed or dropped meanwhile.
            Err(error) if error.is_missing_table() => return self.abort_transaction().await,
            outcome => outcome.doing(&format!("analyze {table}"))?,
        }
        self.end_transaction().await
    }

    async fn create_pending(&mut self, keys: Vec<Key>) -> Result<Vec<Finding>> {
        let (powers, mut run) = (self.powers().await?, Run::default());
        for key in keys {
            self.begin_schema_work().await?;
            // Another source's stream may be about to make the same.
            self.steer(if self.stream.origin.is_some() { LOCK_SCHEMA } else { "" }).await?;
            let mut known = Known::default();
            self.fetch(&mut known, &[format!("{PENDING} AND {}", among("key", [key])), DEFAULT_GRANTS.into()]).await?;
            if let Some(record @ Record { object, .. }) = known.get(key) {
                let (risk, is_function) = (Risk::of_pending(record, &powers), object.kind == Kind::Function);
                let mut step = create_step(&known, &powers, object, &[], &mut run.notes);
                step.optional = object.kind > Kind::ForeignKey || is_function;
                let forget =
                    format!("DELETE FROM millrace.done_objects WHERE key = '{key}' AND stream = '{}'", self.stream.id);
                let is_made = !self.declines(risk.as_ref().filter(|_| !is_function), &known, object, &mut run).await?
                    && self.run_step(&step, &mut run).await.map_err(|fault| self.remedied(fault, &forget))?
                    && !self.declines(risk.as_ref().filter(|_| is_function), &known, object, &mut run).await?;
                known.edit(key, |record| record.state = if is_made { State::Present } else { State::Absent });
                self.save(&mut known).await?;
            }
            self.end_transaction().await?;
        }
        Ok(run.notes)
    }

    async fn declines(&self, risk: Option<&Risk>, known: &Known, object: &Object, run: &mut Run) -> Result<bool> {
        let Some(risk) = risk else { return Ok(false) };
        let is_real = self.holds(Some(&risk.condition)).await?;
        run.notes.extend(is_real.then(|| risk.refusal(known, object)).transpose()?);
        Ok(is_real)
    }

    fn remedied(&self, fault: Fault, forget: &str) -> Fault {
        if fault.is_passing() {
            return fault;
        }
        let stream = &self.stream.name;
        let remedy = format!(
            "Remove that cause, or do without this step by running `{forget}` there; then run `millrace resume {stream}`."
        );
        Fault { remedy, ..fault }
    }

    /// Notes how to put back a constraint of the destination's own.
    async fn record_step(&self, table: &TableName, statement: &str) -> Result<()> {
        let sql = format!(
            "INSERT INTO millrace.done_steps (stream, phase, subject, statement) VALUES ({}, 2, {}, {})",
            literal(self.stream.id.as_str()),
            literal(&table.sql()),
            literal(statement)
        );
        self.text_rows(&sql).await.map(drop).doing("note a load's remaining steps")
    }

    /// Runs those of phase 0, which wait for one table's rows, or else the others, which wait for all.
    async fn run_recorded_steps(&mut self, table: Option<&TableName>) -> Result<()> {
        let query = format!(
            "SELECT id, statement FROM millrace.done_steps WHERE stream = {} AND {} ORDER BY phase, id",
            literal(self.stream.id.as_str()),
            table.map_or("phase > 0".into(), |table| format!("phase = 0 AND subject = {}", literal(&table.sql())))
        );
        for step in self.text_rows(&query).await.doing("read the load's remaining steps")? {
            let forget = format!("DELETE FROM millrace.done_steps WHERE id = {}", step[0]);
            self.begin_schema_work().await?;
            let ran = self.client.batch_execute(&format!("{forget}; {}", step[1])).await;
            ran.map_err(|error| self.remedied(statement_fault(&error.into(), &step[1], ""), &forget))?;
            self.end_transaction().await?;
        }
        Ok(())
    }

    /// Drops, for as long as tables are loading, what would reject good rows: foreign keys that this
    /// role cannot switch off, and checks that the source's older rows never had to pass.
    pub(super) async fn set_constraints_aside(
        &self,
        tables: &[&TableName],
        known: &mut Known,
        position: Position,
    ) -> Result<()> {
        // Those that inherit a check lose it with their parent, so they are only noted.
        let query = format!(
            "WITH RECURSIVE loaded AS (SELECT id FROM unnest({0}) id UNION SELECT pg_partition_ancestors(id) FROM unnest({0}) id),
             aside (id, name, is_root) AS (
                 SELECT conrelid, conname, true FROM pg_constraint
                 WHERE (contype = 'f' AND NOT {1} AND conparentid = 0 OR contype IN ('c', 'n') AND NOT convalidated AND coninhcount = 0)
                     AND (conrelid IN (TABLE loaded) OR confrelid IN (TABLE loaded))
                 UNION SELECT inhrelid, name, false FROM aside JOIN pg_inherits ON inhparent = id
                 JOIN pg_constraint ON conrelid = inhrelid AND conname = name AND contype = 'c' AND coninhcount > 0)
             SELECT nspname, relname, conname, pg_get_constraintdef(k.oid), is_root FROM aside
             JOIN pg_constraint k ON conrelid = id AND conname = name JOIN pg_class c ON c.oid = id JOIN pg_namespace n ON n.oid = relnamespace",
            classes(tables),
            self.replica
        );
        for row in self.text_rows(&query).await.doing("list the destination's constraints")? {
            let [schema, table, name, definition, is_root] = &row[..] else { continue };
            let table = TableName::new(schema, table);
            let alter =
                |what: &str| format!("ALTER TABLE {} {what} CONSTRAINT {}", table.sql(), quote_identifier(name));
            let (drop, add) = (alter("DROP"), format!("{} {definition}", alter("ADD")));
            self.fetch(known, &[among("name", [name])]).await?;
            let is_it = |record: &&Record| {
                matches!(record.object.kind, Kind::Constraint | Kind::ForeignKey)
                    && !matches!(record.state, State::Kept | State::Absent)
                    && record.object.name == *name
                    && known.whole(&record.object).is_some_and(|whole| known.table_name(whole) == table)
            };
            let own = known.all().find(is_it).map(|record| record.object.key);
            if let Some(key) = own {
                known.edit(key, |record| {
                    (record.state, record.since, record.object.definition) =
                        (State::Pending, position, Some(add.clone()));
                });
            }
            if is_root == "t" {
                let refused = |error: tokio_postgres::Error| {
                    statement_fault(&error.into(), &drop, "Let Millrace's role own the table.")
                };
                self.client.batch_execute(&drop).await.map_err(refused)?;
                if own.is_none() {
                    self.record_step(&table, &add).await?;
                }
            }
        }
        Ok(())
    }
}
