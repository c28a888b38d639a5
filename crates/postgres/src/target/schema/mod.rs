//! Keeps the destination's schema in step with the source's.
//!
//! Invariant: every object stands where the stream does, whether its table is live or loading. A load
//! brings only rows, and starts again if its table changes form meanwhile. What would have to judge a
//! loading table's rows (indexes, constraints, places in a tree) stays pending until they are in.

mod fit;
mod misfit;
mod pending;
mod plan;
mod records;
mod reference_systems;
mod repair;
mod run;
mod sequences;

use millrace_model::{
    Code, Position, Result,
    report::Phase,
    schema::{Description, Key, Kind, Object, SchemaChange},
};
use millrace_schedule::{Altered, Consent, Ledger};

pub(super) use plan::{Known, Powers, called, can_act, own_rows, scope, word};
pub(super) use records::CREATE_TABLE;
pub(super) use repair::mend;
pub(super) use run::{shown, statement_fault};

use super::Target;
use crate::{
    Explain,
    sql::{LOCK_SCHEMA, as_json, from_json, list, literal},
};
use plan::{Occasion, Planner, Risk, Share, Terms, defaults};
use run::Run;

/// Each statement of a description takes locks until its transaction ends, and there are only so many.
const STATEMENTS_PER_COMMIT: usize = 50;

impl Target {
    pub(super) async fn powers(&self) -> Result<Powers> {
        let query = format!(
            "SELECT current_user AS role, rolsuper AS superuser, rolsuper OR rolbypassrls AS bypasses_row_security, {} AS replica,
                (SELECT json_object_agg(rolname, pg_has_role(oid, 'USAGE')) FROM pg_roles) AS roles,
                ARRAY(SELECT rolname::text FROM pg_roles WHERE pg_has_role(oid, current_user, 'MEMBER')) || ARRAY[{}]::text[] AS trusted,
                ARRAY(SELECT DISTINCT jsonb_build_object('class', defaclobjtype, 'role', grantee.rolname,
                        'schema', (SELECT nspname FROM pg_namespace WHERE oid = defaclnamespace))
                    FROM pg_default_acl, aclexplode(defaclacl) a LEFT JOIN pg_roles grantee ON grantee.oid = a.grantee
                    WHERE pg_get_userbyid(defaclrole) = current_user AND a.grantee <> defaclrole
                        AND NOT EXISTS (SELECT FROM millrace.done_roles WHERE stream = {} AND grantee.rolname <> ALL (names) AND names <> '{{}}')
                ) AS default_grantees
             FROM pg_roles WHERE rolname = current_user",
            self.replica,
            list(self.stream.trusted_owners.iter().map(|role| literal(role)), ", "), literal(self.stream.id.as_str()));
        let found = self.text_rows(&as_json(&query)).await.and_then(|rows| from_json(&rows.concat().concat()));
        let share = self.stream.origin.clone().map(|origin| Share { stream: self.stream.id.to_string(), origin });
        Ok(Powers { share, ..found.doing("read the destination's roles")?.pop().unwrap_or_default() })
    }

    /// A stream's builders work side by side, but never beside a change to the names that they go by.
    pub(super) async fn begin_schema_work(&mut self) -> Result<()> {
        self.begin().await?;
        let (mode, stream) = (if self.is_builder { "_shared" } else { "" }, literal(self.stream.id.as_str()));
        self.steer(&format!("SELECT pg_advisory_xact_lock{mode}(hashtextextended({stream}, 0))")).await?;
        self.plans.clear();
        // PostgreSQL alters no table that has checks outstanding.
        let sql = "SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL enable_seqscan = on";
        self.client
            .batch_execute(sql)
            .await
            .map_err(|error| super::write::rejection(&error.into(), "check its constraints"))
    }

    pub(super) async fn end_schema_work(&mut self) -> Result<()> {
        let deferred = if self.replica { "" } else { "; SET CONSTRAINTS ALL DEFERRED" };
        self.steer(&format!("SET LOCAL enable_seqscan = off{deferred}")).await?;
        self.schema_changed().await
    }

    pub(super) async fn follow_command(
        &mut self,
        change: &SchemaChange,
        ledger: &Ledger,
        position: Position,
        arrived: &[u32],
        consent: Consent,
    ) -> Result<Altered> {
        self.begin_schema_work().await?;
        let known = self.fetch_for(change).await?;
        self.follow(Occasion::Command { change, consent, arrived }, known, ledger, position).await
    }

    pub(super) async fn follow_description(
        &mut self,
        description: &Description,
        ledger: &Ledger,
        position: Position,
    ) -> Result<Altered> {
        self.begin_schema_work().await?;
        self.save_source_roles(&description.roles).await?;
        let mut known = Known::default();
        self.fetch(&mut known, &["true".into()]).await?;
        // A restored source may have given the same ids to other objects.
        let foreign = known.all().filter(|record| record.since.incarnation != position.incarnation);
        let mut void: Vec<Key> = foreign.map(|record| record.object.key).collect();
        for entry in ledger.tables().filter(|entry| entry.stage.awaits_rows()) {
            let key = Key::relation(entry.table.id);
            let exists = known.object(key).and_then(|table| known.exists(table));
            if !self.holds(exists.as_ref()).await? {
                void.extend(known.all_parts(key).into_iter().chain([key]));
                let referring = known.all().filter(|record| record.object.needs.contains(&key));
                void.extend(referring.map(|record| record.object.key));
            }
        }
        void.into_iter().for_each(|key| _ = known.remove(key));
        let mut altered = self.follow(Occasion::Load(description), known, ledger, position).await?;
        let large_objects =
            "the source has large objects, which are not copied: their changes are in no log. Use pg_dump for them.";
        altered.notes.extend(description.has_large_objects.then(|| Code::NotCopied.finding(large_objects)));
        Ok(altered)
    }

    async fn follow(
        &mut self,
        occasion: Occasion<'_>,
        known: Known,
        ledger: &Ledger,
        position: Position,
    ) -> Result<Altered> {
        let (powers, stream, mut run) = (self.powers().await?, self.stream.clone(), Run::default());
        // Members start with one schema, which only the stream that seeds one brings.
        let is_introduction = occasion.change().is_none()
            && stream.link.as_ref().is_some_and(|link| !link.to.is_seeded)
            && known.all().next().is_none()
            && !ledger.awaits_rows();
        let is_had = is_introduction || occasion.consent() == Consent::Had;
        let (selection, rules) = (&stream.selection, &stream.rules);
        let terms = Terms { occasion, is_had, position, ledger, selection, rules, powers: &powers };
        self.steer(&self.mark(position).unwrap_or_default()).await?;
        let mut planner = Planner::new(terms, known);
        let is_load = occasion.change().is_none();
        // Streams that share a destination take turns.
        let lock = if is_load || stream.origin.is_some() { LOCK_SCHEMA } else { "" };
        self.steer(lock).await?;

        let unfit = self.loading_tables_using(&planner.reshaped_types(), ledger).await?;
        let emptied = if is_had { Vec::new() } else { planner.give_up_rows(&unfit)? };
        if !emptied.is_empty() {
            let tables: Vec<_> = emptied.iter().collect();
            self.set_constraints_aside(&tables, &mut planner.known, position).await?;
            self.empty(&tables).await?;
            self.check_rewrites(&tables, occasion.consent()).await?;
        }
        self.run_drops(planner.drops(), &mut run).await?;
        let (schemas, others): (Vec<_>, Vec<_>) =
            planner.objects().into_iter().partition(|object| object.kind == Kind::Schema);
        let mut steps = planner.renames(true);
        steps.extend(schemas.into_iter().flat_map(|schema| planner.make(schema)).collect::<Vec<_>>());
        steps.extend(planner.renames(false));
        for step in &steps {
            self.run_step(step, &mut run).await?;
        }
        // Extensions bring tables that are to be adopted, and operators that expressions find by the search path.
        let (extensions, others): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|object| object.kind == Kind::Extension);
        let before = run.count;
        for extension in extensions {
            self.make_unless_risky(&[extension], &mut planner, &mut run).await?;
        }
        if run.count > before {
            planner.has_created_extension = true;
            self.schema_changed().await?;
        }
        if !is_had {
            self.adopt_tables(&mut planner, terms).await?;
        }

        let description =
            if let (Occasion::Load(description), false) = (occasion, is_had) { Some(description) } else { None };
        let mut take_back = reference_systems::lend(self, description, ledger).await?;
        for objects in others.chunk_by(|one, next| defaults::go_together(one, next)) {
            self.make_unless_risky(objects, &mut planner, &mut run).await?;
            // A new value of an enum cannot be used before it has been committed.
            if is_load && (run.count >= STATEMENTS_PER_COMMIT || run.count > 0 && objects[0].kind == Kind::Type) {
                run.count = 0;
                self.steer(&take_back).await?;
                self.save(&mut planner.known).await?;
                self.end_transaction().await?;
                self.begin_schema_work().await?;
                self.steer(lock).await?;
                self.schema_changed().await?;
                take_back = reference_systems::lend(self, description, ledger).await?;
            }
        }
        self.steer(&take_back).await?;
        let refusals = self.run_drops(planner.late_drops(), &mut run).await?;
        run.notes.extend(
            refusals
                .into_iter()
                .map(|fault| Code::DestinationOnly.finding(format!("{}. It stays there.", fault.cause))),
        );
        planner.keep_departed();
        if is_load && stream.link.is_some() && !is_had {
            planner.load_created_tables();
        }
        planner.altered.held = std::mem::take(&mut run.held);
        self.save(&mut planner.known).await?;
        planner.altered.needs_description |= !is_load && planner.has_renamed && self.outdate_pending().await?;
        self.look_up_names(occasion.change()).await?;
        self.end_schema_work().await?;
        planner.altered.notes.append(&mut run.notes);
        Ok(planner.altered)
    }

    async fn first_that_holds<'r>(&self, risks: &'r [Risk]) -> Result<Option<&'r Risk>> {
        for risk in risks {
            if self.holds(Some(&risk.condition)).await? {
                return Ok(Some(risk));
            }
        }
        Ok(None)
    }

    async fn make_unless_risky<'a>(
        &self,
        objects: &[&'a Object],
        planner: &mut Planner<'a>,
        run: &mut Run,
    ) -> Result<()> {
        let (mut steps, mut made, before) = (Vec::new(), Vec::new(), run.count);
        for object in objects {
            let (mut risks, of_function) = (planner.risks(object), planner.risk_of_function(object));
            if let Some(risk) = self.first_that_holds(&risks).await? {
                planner.decline(object, risk)?;
            } else {
                steps.extend(planner.make(object));
                made.push((object, risks.pop(), of_function));
            }
        }
        for step in defaults::join(steps) {
            if !self.run_step(&step, run).await? {
                planner.refused(step.key);
            }
        }
        for (object, risk, of_function) in made {
            let of_body = if run.count > before { of_function.as_slice() } else { &[] };
            match self.first_that_holds(of_body).await? {
                Some(risk) => planner.decline(object, risk)?,
                None => risk.or(of_function).into_iter().for_each(|risk| planner.keep_watching(object.key, risk)),
            }
        }
        Ok(())
    }

    async fn loading_tables_using(&self, types: &[String], ledger: &Ledger) -> Result<Vec<u32>> {
        if types.is_empty() {
            return Ok(Vec::new());
        }
        let loading = ledger.tables().filter(|entry| entry.stage.phase() == Phase::Loading);
        let query = format!(
            "WITH RECURSIVE user_of (class, id) AS (
                 SELECT 'pg_type'::regclass::oid, to_regtype(name)::oid FROM unnest(ARRAY[{}]) name
                 UNION SELECT next.* FROM user_of, LATERAL (
                     SELECT classid, objid FROM pg_depend WHERE refclassid = class AND refobjid = id AND (class = 'pg_type'::regclass OR classid = 'pg_type'::regclass)
                     UNION ALL SELECT 'pg_type'::regclass, reltype FROM pg_class WHERE class = 'pg_class'::regclass AND oid = id) AS next)
             SELECT number FROM (VALUES (0, NULL) {}) AS loading (number, name)
             WHERE ('pg_class'::regclass::oid, to_regclass(name)::oid) IN (TABLE user_of)",
            list(types.iter().map(|name| literal(name)), ", "),
            list(loading.map(|entry| format!(", ({}, {})", entry.table.id, literal(&entry.table.target().sql()))), "")
        );
        let found = self.text_rows(&query).await.doing("look at the destination's schema")?;
        Ok(found.concat().iter().filter_map(|id| id.parse().ok()).collect())
    }
}
