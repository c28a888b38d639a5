//! What would keep a destination's tables from taking changes.

use millrace_model::{Code, Finding, Result, TableRef, report::Preflight};

use crate::{Holds, Tabular, catalog::DONE, schema::Form, write::differs};

impl Tabular {
    /// Returns the table's name at the destination.
    pub(crate) async fn check_fit(&mut self, form: &Form) -> Result<String> {
        let names: Vec<String> = form.sent().map(|column| column.name.clone()).collect();
        let plan = self.plan_anew(&form.shape(&names)).await?;
        let unknown =
            plan.columns.iter().flatten().map(|own| &own.column).filter(|column| column.holds == Holds::Unknown);
        let unknown = unknown
            .map(|column| format!("its column {} is {}, which may change a value", column.name, column.declared));
        let needy = plan.extra_columns().filter(|column| column.not_null && column.default.is_none());
        let needy = needy.map(|column| format!("its column {} needs a value, and the source has none", column.name));
        match unknown.chain(needy).take(5).collect::<Vec<_>>().join("; ") {
            how if how.is_empty() => Ok(plan.table.name.clone()),
            how => Err(differs(format!("the table {} has other columns at the destination: {how}", plan.table.name))),
        }
    }

    pub(crate) async fn check_tables(&mut self, tables: &[TableRef]) -> Result<Vec<Finding>> {
        if self.session.describe(DONE).await?.is_none() {
            let stream = &self.stream.name;
            return Ok(vec![Code::TableMissing.finding(format!(
                "the done-message table {DONE} is gone from the destination. Run `millrace load {stream}`."
            ))]);
        }
        self.read_forms().await?;
        let mut findings = Vec::new();
        for table in tables {
            let Some(form) = self.forms.get(table.id).filter(|form| !form.is_partitioned).cloned() else { continue };
            findings.extend(self.check_fit(&form).await.err().map(|fault| Code::ColumnsDiffer.finding(fault)));
        }
        Ok(findings)
    }

    /// Whether the tables that a load would fill have rows that are not the stream's.
    pub(crate) async fn check_empty(&mut self, planned: &Preflight) -> Result<Vec<Finding>> {
        if planned.stream.is_some() && self.session.describe(DONE).await?.is_some() {
            self.read_forms().await?;
        }
        let mut with_rows = Vec::new();
        for table in planned.tables.iter().filter(|_| planned.is_loaded) {
            let name = self.name_at(table);
            if self.forms.named(table).is_none()
                && self.session.describe(&name).await?.is_some()
                && self.has_rows(&name).await?
            {
                with_rows.push(name);
            }
        }
        Ok(Vec::from_iter(millrace_schedule::has_rows_finding(&planned.name, &with_rows)))
    }
}
