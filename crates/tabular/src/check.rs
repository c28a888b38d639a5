//! What would keep a destination's tables from taking changes.

use millrace_model::{Fault, Result, TableRef, printable};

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

    pub(crate) async fn check_tables(&mut self, tables: &[TableRef]) -> Result<Vec<String>> {
        if self.session.describe(DONE).await?.is_none() {
            let stream = &self.stream.name;
            return Ok(vec![format!(
                "the done-message table {DONE} is gone from the destination. Run `millrace load {stream}`."
            )]);
        }
        self.read_forms().await?;
        let mut findings = Vec::new();
        for table in tables {
            let Some(form) = self.forms.get(table.id).filter(|form| !form.is_partitioned).cloned() else { continue };
            findings.extend(self.check_fit(&form).await.err().as_ref().map(Fault::to_string));
        }
        Ok(findings.iter().map(|finding| printable(finding)).collect())
    }
}
