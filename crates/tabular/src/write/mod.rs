//! Writes changes by the fast path where it can, with the exact path behind it.

mod exact;
mod fast;
mod plan;
mod sql;

use std::sync::Arc;

use foldhash::HashMap;
use millrace_model::{
    Change, Fault, Op, Result, Shape,
    definitions::{Ddl, OnConflict},
};
use millrace_schedule::{
    Refusal, Settled, at_offset,
    runs::{Run, runs},
};

pub(crate) use exact::{Failure, Row};
pub(crate) use plan::{Cells, Mapped, Plan, differs};

use crate::{Tabular, catalog::flat_name, schema::Form};

impl Tabular {
    pub(crate) fn rule_of(&self, form: Option<&Form>) -> Ddl {
        form.and_then(|form| self.stream.rules.of_table(&form.table)).unwrap_or(self.stream.rules.default)
    }

    /// A plan by the table as it is now.
    pub(crate) async fn plan_anew(&mut self, shape: &Arc<Shape>) -> Result<Plan> {
        let (form, name) = (self.forms.get(shape.table).cloned(), flat_name(&shape.name));
        // A rename that was ignored may have been made by hand since.
        for name in form.iter().map(|form| &form.at).chain([&name]) {
            let version = self.session.driver.version(name).await;
            if let Some(table) = self.session.describe(name).await? {
                let version = version.map_err(|error| error.fault(&format!("read {name} at the destination")))?;
                let may_lack = self.rule_of(form.as_ref()) == Ddl::Ignore;
                return Plan::new(self.session.dialect.clone(), shape, form.as_ref(), (table, version), may_lack);
            }
        }
        Err(differs(format!("the table {name} does not exist at the destination")))
    }

    /// The plan for a shape, which holds until the open transaction ends.
    pub(crate) async fn plan(&mut self, shape: &Arc<Shape>) -> Result<Arc<Plan>> {
        self.session.begin().await?;
        if let Some(plan) = self.plans.get(&shape.table).filter(|plan| plan.shape == *shape).cloned()
            && (self.session.checked.contains(&shape.table)
                || self.session.driver.version(&plan.table.name).await.is_ok_and(|version| version == plan.version))
        {
            self.session.checked.insert(shape.table);
            return Ok(plan);
        }
        let plan = Arc::new(self.plan_anew(shape).await?);
        self.session.checked.insert(shape.table);
        self.plans.insert(shape.table, plan.clone());
        Ok(plan)
    }

    /// Only a load can bring the table in line with a change that no signal has told of.
    /// A history that has a column for each value, as after a change by hand, need not wait for one.
    async fn check_announced(&mut self, shape: &Arc<Shape>) -> Result<(), Box<Refusal>> {
        let form = self.forms.get(shape.table);
        let is_planned = self.plans.get(&shape.table).is_some_and(|plan| plan.shape == *shape);
        let follows = !self.stream.relayed && matches!(self.rule_of(form), Ddl::Apply | Ddl::Keep);
        if is_planned || !follows || form.is_none_or(|form| form.fits(shape)) {
            return Ok(());
        }
        if form.is_some_and(|form| !form.table.mode().is_copy()) {
            match self.plan(shape).await {
                Err(fault) if !fault.is_passing() => {}
                planned => return Ok(planned.map(drop)?),
            }
        }
        let fault = Fault::blocked(format!("{} has changed its form unannounced", shape.name), "");
        Err(Box::new(Refusal { fault, change: None, conflict: None, misfit: Some(shape.table) }))
    }

    pub(crate) async fn write_changes(
        &mut self,
        changes: &[Change<'_>],
        on_conflict: OnConflict,
    ) -> Result<Vec<Settled>, Box<Refusal>> {
        let mut settled = Vec::new();
        for run in runs(changes) {
            for table in &run.tables {
                let change = Some(run.start + table.first_change);
                self.check_announced(table.shape).await.map_err(|refusal| Refusal { change, ..*refusal })?;
            }
            settled.extend(at_offset(self.write_run(&run, on_conflict).await, run.start)?);
        }
        Ok(settled)
    }

    pub(crate) async fn write_run(
        &mut self,
        run: &Run<'_, '_>,
        on_conflict: OnConflict,
    ) -> Result<Vec<Settled>, Box<Refusal>> {
        let mut plans = Vec::new();
        for table in &run.tables {
            plans.push(self.plan(table.shape).await.map_err(|fault| Refusal::of_change(fault, table.first_change))?);
        }
        if run.changes[0].op == Op::Truncate {
            return Ok(self.truncate(&plans).await.map(|()| Vec::new())?);
        }
        // Triggers and foreign keys must see each change, in order.
        let is_watched = self.session.has_foreign_keys || plans.iter().any(|plan| plan.table.triggered);
        if run.changes.len() > 1 && !is_watched {
            self.session.steer("SAVEPOINT fast").await?;
            let is_written = self.write_fast(run, &plans).await?;
            if !is_written {
                self.session.steer("ROLLBACK TO SAVEPOINT fast").await?;
            }
            self.session.steer("RELEASE SAVEPOINT fast").await?;
            if is_written {
                return Ok(Vec::new());
            }
        }
        let plans: HashMap<u32, Arc<Plan>> = plans.into_iter().map(|plan| (plan.shape.table, plan)).collect();
        let mut settled = Vec::new();
        for (index, change) in run.changes.iter().enumerate() {
            let conflict = self.write_exact(&plans[&change.shape.table], change, on_conflict).await;
            let conflict = conflict.map_err(|refusal| Refusal { change: Some(index), ..*refusal })?;
            settled.extend(conflict.map(|conflict| Settled { change: index, conflict }));
        }
        Ok(settled)
    }

    /// The source truncates tables that refer to each other all at once.
    async fn truncate(&mut self, plans: &[Arc<Plan>]) -> Result<()> {
        self.session.steer(&self.session.dialect.foreign_keys(false)).await?;
        let mut outcome = Ok(());
        for plan in plans {
            outcome = match (outcome, self.forms.get(plan.shape.table).cloned()) {
                (Ok(()), Some(form)) if self.rule_of(Some(&form)) == Ddl::Keep => {
                    let holds_more = form.holds_more || self.has_rows(&plan.table.name).await?;
                    self.save_form(plan.shape.table, Some(Form { holds_more, ..form })).await
                }
                (Ok(()), _) => self.empty(&plan.table.name).await,
                (failed, _) => failed,
            };
        }
        self.session.steer(&self.session.dialect.foreign_keys(self.session.has_foreign_keys)).await?;
        outcome
    }
}
