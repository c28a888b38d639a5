//! What histories, procedures and append-only tables need beyond plain writes.

use std::sync::Arc;

use foldhash::HashMap;
use millrace_format::Type;
use millrace_model::{Change, Conflict, ConflictKind, Fault, Result, Shape, ShapeColumn, TableName, Value};
use millrace_schedule::{LastRow, Refusal, runs::runs, wrong_signature};

use crate::{
    Cell, Source, Sql, Tabular, Wanted,
    catalog::flat_name,
    write::{Mapped, differs},
};

impl Tabular {
    /// Those of the procedure that takes rows of this shape.
    pub(crate) async fn parameters(&mut self, shape: &Shape) -> Result<Vec<Mapped>> {
        let name = flat_name(&shape.name);
        let found = self.session.driver.parameters(&name).await;
        let found = found.map_err(|error| error.fault("look for a procedure at the destination"))?;
        let form = self.forms.named(&shape.name);
        let base = |sent: &ShapeColumn| Type::of_sent(sent, form.and_then(|form| form.fraction_digits)).base;
        let mapped = |(column, sent): (_, &ShapeColumn)| Mapped {
            column,
            quoted: String::new(),
            source: Source::of(&base(sent)),
        };
        let misfit = match found {
            None => None,
            Some(found) if found.len() != shape.columns.len() => Some(format!("takes {} arguments", found.len())),
            Some(found) => {
                let found: Vec<Mapped> = found.into_iter().zip(&shape.columns).map(mapped).collect();
                match found.iter().zip(&shape.columns).find(|(own, _)| !own.column.holds.suits(own.source)) {
                    Some((own, sent)) => Some(format!("takes {} as {}", sent.name, own.column.declared)),
                    None => return Ok(found),
                }
            }
        };
        let wanted = |sent: &ShapeColumn| Wanted { base: base(sent), is_key: false };
        let types = self.session.dialect.types(&shape.columns.iter().map(wanted).collect::<Vec<_>>());
        let arguments = shape
            .columns
            .iter()
            .zip(types)
            .map(|(sent, kind)| format!("{} {kind}", self.session.dialect.quote(&sent.name)));
        Err(wrong_signature(&name, misfit, &arguments.collect::<Vec<_>>().join(", ")))
    }

    fn call_sql(&self, call: &Change<'_>, parameters: &[Mapped]) -> Result<Sql> {
        let name = flat_name(&call.shape.name);
        let cell = |(value, own): (_, &Mapped)| {
            own.fit(value).map(|cell| cell.unwrap_or(Cell::Null)).map_err(|why| {
                let key: Vec<usize> = (0..parameters.len()).filter(|at| call.shape.columns[*at].identifies).collect();
                let cause = format!(
                    "the argument {} of the procedure {name} is {}, and cannot hold its value in the row with key ({}): the value {why}",
                    own.column.name,
                    own.column.declared,
                    Conflict::new(call, &key, ConflictKind::RowExists).key_text()
                );
                Fault::blocked(cause, "Give that argument a type that holds it, such as text.")
            })
        };
        let cells = call.new_values().zip(parameters).map(cell).collect::<Result<Vec<_>>>()?;
        let mut sql = Sql::from(format!("CALL {}", self.session.dialect.quote(&name)));
        sql.values(&*self.session.dialect, &cells);
        Ok(sql)
    }

    pub(crate) async fn call_procedures(&mut self, calls: &[Change<'_>]) -> Result<(), Box<Refusal>> {
        self.session.begin().await?;
        for run in runs(calls) {
            let mut parameters = HashMap::default();
            for table in &run.tables {
                let blame = |fault| Refusal::of_change(fault, run.start + table.first_change);
                parameters.insert(table.shape.table, self.parameters(table.shape).await.map_err(blame)?);
            }
            for (index, call) in (run.start..).zip(run.changes) {
                let (name, blame) = (flat_name(&call.shape.name), |fault| Refusal::of_change(fault, index));
                let sql = self.call_sql(call, &parameters[&call.shape.table]).map_err(blame)?;
                self.session.execute(sql).await.map_err(|error| blame(error.rejection(&format!("call {name}"))))?;
            }
        }
        Ok(())
    }

    pub(crate) async fn read_last_row(
        &mut self,
        table: &TableName,
        columns: [&str; 2],
        from: Option<i128>,
    ) -> Result<Option<LastRow>> {
        self.session.begin().await?;
        let (name, dialect) = (self.name_at(table), self.session.dialect.clone());
        let found = self.forms.named(table);
        let columns = columns.map(|name| {
            let known = found.and_then(|form| form.column(name));
            dialect.as_integer(
                &dialect.quote(known.and_then(|own| own.at.as_deref()).unwrap_or(name)),
                known.map(|own| Source::of(&own.base)),
            )
        });
        let rows = self.session.text_rows(LastRow::query(&dialect.quote(&name), columns, &self.own_rows(), from)).await;
        let rows = rows.map_err(|error| error.rejection(&format!("read the end of {name}")))?;
        rows.first().map(|row| LastRow::read(table, row)).transpose()
    }

    pub(crate) async fn overwrite_rows(&mut self, shape: &Arc<Shape>, values: &[(&str, &str)]) -> Result<()> {
        let (plan, mut assigned) = (self.plan(shape).await?, Vec::new());
        for (name, text) in values {
            let own =
                shape.columns.iter().position(|column| column.name == *name).and_then(|at| plan.columns[at].as_ref());
            let cell = own.and_then(|own| own.fit(Value::Text(text.as_bytes())).ok().flatten());
            assigned.push(
                own.zip(cell)
                    .ok_or_else(|| differs(format!("{} has no column {name} that holds {text}", plan.table.name)))?,
            );
        }
        let mut sql = Sql::from(format!("UPDATE {} SET ", plan.quoted));
        for (number, (own, cell)) in assigned.iter().enumerate() {
            sql.push(if number > 0 { ", " } else { "" }).push(&own.quoted).push(" = ").value(&*plan.dialect, cell);
        }
        sql.push(&format!(" WHERE {} AND {} <> ", self.own_rows(), assigned[0].0.quoted))
            .value(&*plan.dialect, &assigned[0].1);
        self.session
            .execute(sql)
            .await
            .map(drop)
            .map_err(|error| error.rejection(&format!("write to {}", plan.table.name)))
    }
}
