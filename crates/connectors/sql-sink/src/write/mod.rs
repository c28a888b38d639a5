//! Writes changes by the fast path where it can, and falls back to the exact path.

mod exact;
mod fast;
mod plan;
mod sql;

use std::sync::Arc;

use exact::write_exact;
pub(crate) use exact::{Failure, Row, write_row};
use fast::write_fast;
use foldhash::HashMap;
use millrace_batch::runs::{Run, runs};
use millrace_connector::{ResolvedConflict, WriteError, at_offset};
use millrace_model::{Change, Fault, FaultCode, Op, Result, RowSchema, rule::Ddl, settings::OnConflict};
pub(crate) use plan::{Cells, Mapped, WritePlan, differs};

use crate::{
    SqlSink,
    catalog::flat_name,
    load::{empty, has_rows},
    schema::TableRecord,
};

impl SqlSink {
    pub(crate) fn rule_of(&self, record: Option<&TableRecord>) -> Ddl {
        record.and_then(|record| self.stream.rules.of_table(&record.table)).unwrap_or(self.stream.rules.default)
    }

    /// A plan for the destination's table as it is now.
    pub(crate) async fn plan_anew(&mut self, schema: &Arc<RowSchema>) -> Result<WritePlan> {
        let record = self.records.get(schema.table).cloned();
        let name = flat_name(&schema.name);
        // A rename that was ignored may have been made manually since.
        for name in record.iter().map(|record| &record.at).chain([&name]) {
            let version = self.session.driver.version(name).await;
            if let Some(table) = self.session.describe(name).await? {
                let version = version.map_err(|error| error.fault(&format!("read {name} at the destination")))?;
                let may_lack = self.rule_of(record.as_ref()) == Ddl::Ignore;
                return WritePlan::new(
                    self.session.dialect.clone(),
                    schema,
                    record.as_ref(),
                    (table, version),
                    may_lack,
                );
            }
        }
        Err(differs(format!("the table {name} does not exist at the destination")))
    }

    /// The plan for a row schema, which holds until the open transaction ends.
    pub(crate) async fn plan(&mut self, schema: &Arc<RowSchema>) -> Result<Arc<WritePlan>> {
        self.session.begin().await?;
        if let Some(plan) = self.plans.get(&schema.table).filter(|plan| plan.schema == *schema).cloned()
            && (self.session.checked.contains(&schema.table)
                || self.session.driver.version(&plan.table.name).await.is_ok_and(|version| version == plan.version))
        {
            self.session.checked.insert(schema.table);
            return Ok(plan);
        }
        let plan = Arc::new(self.plan_anew(schema).await?);
        self.session.checked.insert(schema.table);
        self.plans.insert(schema.table, plan.clone());
        Ok(plan)
    }

    /// Only a load can bring the table in line with a change that no signal has told of.
    /// A history that has a column for each value, as after a manual change, need not wait for one.
    async fn check_announced(&mut self, schema: &Arc<RowSchema>) -> Result<(), Box<WriteError>> {
        let record = self.records.get(schema.table);
        let is_planned = self.plans.get(&schema.table).is_some_and(|plan| plan.schema == *schema);
        let follows = self.stream.source.catalog && matches!(self.rule_of(record), Ddl::Apply | Ddl::Keep);
        if is_planned || !follows || record.is_none_or(|record| record.fits(schema)) {
            return Ok(());
        }
        if record.is_some_and(|record| !record.table.mode().is_copy()) {
            match self.plan(schema).await {
                Err(fault) if !fault.is_transient() => {}
                planned => return Ok(planned.map(drop)?),
            }
        }
        let fault = Fault::new(
            FaultCode::SchemaDrift,
            format!("{} has other columns in the log than its last schema change gave it", schema.name),
            "",
        );
        Err(Box::new(WriteError { fault, change: None, conflict: None, schema_drift: Some(schema.table) }))
    }

    pub(crate) async fn write_changes(
        &mut self,
        changes: &[Change<'_>],
        on_conflict: OnConflict,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        let mut settled = Vec::new();
        for run in runs(changes) {
            for table in &run.tables {
                let change = Some(run.start + table.first_change);
                self.check_announced(table.schema).await.map_err(|refusal| WriteError { change, ..*refusal })?;
            }
            settled.extend(at_offset(self.write_run(&run, on_conflict).await, run.start)?);
        }
        Ok(settled)
    }

    pub(crate) async fn write_run(
        &mut self,
        run: &Run<'_, '_>,
        on_conflict: OnConflict,
    ) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
        let mut plans = Vec::new();
        for table in &run.tables {
            plans
                .push(self.plan(table.schema).await.map_err(|fault| WriteError::of_change(fault, table.first_change))?);
        }
        if run.changes[0].op == Op::Truncate {
            return Ok(self.truncate(&plans).await.map(|()| Vec::new())?);
        }
        // Triggers and foreign keys must see each change, in order.
        let is_watched = self.session.has_foreign_keys || plans.iter().any(|plan| plan.table.triggered);
        if run.changes.len() > 1 && !is_watched {
            self.session.steer("SAVEPOINT fast").await?;
            let is_written = write_fast(self, run, &plans).await?;
            if !is_written {
                self.session.steer("ROLLBACK TO SAVEPOINT fast").await?;
            }
            self.session.steer("RELEASE SAVEPOINT fast").await?;
            if is_written {
                return Ok(Vec::new());
            }
        }
        let plans: HashMap<u32, Arc<WritePlan>> = plans.into_iter().map(|plan| (plan.schema.table, plan)).collect();
        let mut settled = Vec::new();
        for (index, change) in run.changes.iter().enumerate() {
            let conflict = write_exact(self, &plans[&change.schema.table], change, on_conflict).await;
            let conflict = conflict.map_err(|refusal| WriteError { change: Some(index), ..*refusal })?;
            settled.extend(conflict.map(|conflict| ResolvedConflict { change: index, conflict }));
        }
        Ok(settled)
    }

    /// The source truncates tables that refer to each other all at once.
    async fn truncate(&mut self, plans: &[Arc<WritePlan>]) -> Result<()> {
        self.session.steer(&self.session.dialect.foreign_keys(false)).await?;
        let mut outcome = Ok(());
        for plan in plans {
            outcome = match (outcome, self.records.get(plan.schema.table).cloned()) {
                (Ok(()), Some(record)) if self.rule_of(Some(&record)) == Ddl::Keep => {
                    let holds_more = record.holds_more || has_rows(self, &plan.table.name).await?;
                    self.save_record(plan.schema.table, Some(TableRecord { holds_more, ..record })).await
                }
                (Ok(()), _) => empty(self, &plan.table.name).await,
                (failed, _) => failed,
            };
        }
        self.session.steer(&self.session.dialect.foreign_keys(self.session.has_foreign_keys)).await?;
        outcome
    }
}
