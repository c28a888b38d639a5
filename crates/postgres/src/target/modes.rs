//! What histories, procedures and append-only tables need beyond plain writes.

use futures_util::future::join_all;
use millrace_model::{Change, Fault, Result, Shape, TableName, quote_identifier};
use millrace_schedule::{LastRow, Refusal, runs::runs, wrong_signature};
use serde::Deserialize;
use tokio_postgres::types::Type;

use super::{
    Target,
    catalog::FIRST_LOCAL_TYPE,
    write::{Raw, rejection},
};
use crate::{
    Explain,
    sql::{as_json, from_json, list, literal},
};

const CALLS_IN_FLIGHT: usize = 512;

#[derive(Deserialize)]
struct Routine {
    is_procedure: bool,
    may_run: bool,
    /// Each one's type, and the type behind its domains. `None` if one has a length or a precision, which would cut values.
    arguments: Vec<(String, Option<u32>)>,
}

fn takes(argument: u32, sent: u32) -> bool {
    const TEXTS: [u32; 2] = [25, 1043];
    const NUMBERS_BY_WIDTH: [u32; 4] = [21, 23, 20, 1700];
    let width = |id| NUMBERS_BY_WIDTH.iter().position(|known| *known == id);
    argument == sent
        || TEXTS.contains(&argument)
        || sent >= FIRST_LOCAL_TYPE
        || width(sent).is_some_and(|own| Some(own) < width(argument))
}

impl Target {
    /// The statement that calls the procedure which takes rows of this shape.
    pub(super) async fn call_sql(&self, shape: &Shape) -> Result<String> {
        let query = format!(
            "SELECT prokind = 'p' AS is_procedure, has_function_privilege(p.oid, 'EXECUTE') AS may_run,
                ARRAY(SELECT json_build_array(format_type(id, -1), (
                        WITH RECURSIVE chain AS (SELECT oid, typtype, typbasetype, typelem, typtypmod FROM pg_type WHERE oid = id
                            UNION SELECT t.oid, t.typtype, t.typbasetype, t.typelem, t.typtypmod FROM pg_type t JOIN chain ON t.oid IN (chain.typbasetype, chain.typelem))
                        SELECT oid::int8 FROM chain WHERE typtype <> 'd' AND NOT EXISTS (SELECT FROM chain WHERE typtypmod >= 0) LIMIT 1))
                      FROM unnest(proargtypes) WITH ORDINALITY AS given (id, number) ORDER BY number) AS arguments
             FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
             WHERE nspname = {} AND proname = {} AND prokind IN ('p', 'f')",
            literal(&shape.name.schema),
            literal(&shape.name.name)
        );
        let found = self.text_rows(&as_json(&query)).await.and_then(|rows| from_json(&rows.concat().concat()));
        let found: Vec<Routine> = found.doing("look for a procedure at the destination")?;
        let misfit = |routine: &Routine| {
            if routine.arguments.len() != shape.columns.len() {
                return Some(format!("takes {} arguments", routine.arguments.len()));
            }
            let mut pairs = routine.arguments.iter().zip(&shape.columns);
            let unfit = pairs.find(|((_, id), sent)| id.is_none_or(|id| !takes(id, sent.type_id)));
            unfit.map(|((name, _), sent)| format!("takes {} as {name}", sent.name))
        };
        let Some(routine) = found.iter().find(|routine| misfit(routine).is_none()) else {
            let arguments = shape.columns.iter().map(|sent| {
                format!("{} {}", quote_identifier(&sent.name), millrace_format::Type::of_id(sent.type_id, -1).sql())
            });
            return Err(wrong_signature(
                &shape.name.to_string(),
                found.iter().find_map(misfit),
                &list(arguments, ", "),
            ));
        };
        if !routine.may_run {
            let cause = format!("Millrace's role may not run the procedure {}", shape.name);
            return Err(Fault::setup(cause, "Grant it EXECUTE."));
        }
        let values =
            routine.arguments.iter().zip(1..).map(|((name, _), number): (_, u32)| format!("${number}::{name}"));
        Ok(format!(
            "{} {}({})",
            if routine.is_procedure { "CALL" } else { "SELECT" },
            shape.name.sql(),
            list(values, ", ")
        ))
    }

    pub(super) async fn call_procedures(&mut self, calls: &[Change<'_>]) -> Result<(), Box<Refusal>> {
        self.begin().await?;
        for run in runs(calls) {
            for table in &run.tables {
                if self.calls.get(&table.shape.table).is_none_or(|(shape, _)| shape != table.shape) {
                    let blame = |fault| Refusal::of_change(fault, run.start + table.first_change);
                    let sql = self.call_sql(table.shape).await.map_err(blame)?;
                    let statement = self.client.prepare_typed(&sql, &vec![Type::TEXT; table.shape.columns.len()]).await;
                    let statement =
                        statement.map_err(|error| rejection(&error.into(), &format!("call {}", table.shape.name)))?;
                    self.calls.insert(table.shape.table, (table.shape.clone(), statement));
                }
            }
            for (start, window) in (run.start..).step_by(CALLS_IN_FLIGHT).zip(run.changes.chunks(CALLS_IN_FLIGHT)) {
                let sent = window.iter().map(|call| {
                    let values: Vec<_> = call.new_values().map(|value| Raw(value.text())).collect();
                    self.client.execute_raw(&self.calls[&call.shape.table].1, values)
                });
                for (index, outcome) in (start..).zip(join_all(sent.collect::<Vec<_>>()).await) {
                    let doing = || format!("call {}", calls[index].shape.name);
                    outcome.map_err(|error| Refusal::of_change(rejection(&error.into(), &doing()), index))?;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn read_last_row(
        &mut self,
        table: &TableName,
        columns: [&str; 2],
        from: Option<i128>,
    ) -> Result<Option<LastRow>> {
        self.begin().await?;
        let query = LastRow::query(&table.sql(), columns.map(quote_identifier), &self.own_rows(), from);
        let rows =
            self.text_rows(&query).await.map_err(|error| rejection(&error, &format!("read the end of {table}")))?;
        rows.first().map(|row| LastRow::read(table, row)).transpose()
    }

    pub(super) async fn overwrite_rows(&mut self, table: &TableName, values: &[(&str, &str)]) -> Result<()> {
        self.begin().await?;
        let pair = |(name, text): &(&str, &str), between: &str| {
            format!("{} {between} {}", quote_identifier(name), literal(text))
        };
        let sql = format!(
            "UPDATE {} SET {} WHERE {} AND {}",
            table.sql(),
            list(values.iter().map(|value| pair(value, "=")), ", "),
            pair(&values[0], "IS DISTINCT FROM"),
            self.own_rows()
        );
        self.client.batch_execute(&sql).await.map_err(|error| rejection(&error.into(), &format!("write to {table}")))
    }
}
