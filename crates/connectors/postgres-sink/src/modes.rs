//! What histories, procedures and append-only tables need beyond plain writes.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::join_all;
use millrace_batch::runs::runs;
use millrace_connector::{LastRow, WriteError, wrong_signature};
use millrace_model::{Change, Fault, FaultCode, Result, RowSchema, TableName, quote_identifier};
use millrace_postgres_client::{
    Explain,
    sql::{as_json, from_json, list, literal},
};
use millrace_types::{ColumnType, DataType};
use serde::Deserialize;
use tokio_postgres::{Statement, types::Type};

use super::{
    catalog::FIRST_LOCAL_TYPE,
    write::{Raw, rejection},
};
use crate::connection::Connection;

const CALLS_IN_FLIGHT: usize = 512;

#[derive(Deserialize)]
struct Routine {
    is_procedure: bool,
    may_run: bool,
    /// Each argument's type, and the type behind its domains. `None` if one has a length or a precision, which would
    /// cut values.
    arguments: Vec<(String, Option<u32>)>,
}

/// The statement that calls the procedure which takes rows of this row schema.
pub(super) async fn call_sql(connection: &Connection, schema: &RowSchema) -> Result<String> {
    let query = format!(
        "SELECT prokind = 'p' AS is_procedure, has_function_privilege(p.oid, 'EXECUTE') AS may_run,
            ARRAY(SELECT json_build_array(format_type(id, -1), (
                    WITH RECURSIVE chain AS (SELECT oid, typtype, typbasetype, typelem, typtypmod FROM pg_type WHERE oid = id
                        UNION SELECT t.oid, t.typtype, t.typbasetype, t.typelem, t.typtypmod FROM pg_type t JOIN chain ON t.oid IN (chain.typbasetype, chain.typelem))
                    SELECT oid::int8 FROM chain WHERE typtype <> 'd' AND NOT EXISTS (SELECT FROM chain WHERE typtypmod >= 0) LIMIT 1))
                  FROM unnest(proargtypes) WITH ORDINALITY AS given (id, number) ORDER BY number) AS arguments
         FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
         WHERE nspname = {} AND proname = {} AND prokind IN ('p', 'f')",
        literal(&schema.name.schema),
        literal(&schema.name.name)
    );
    let found = connection.text_rows(&as_json(&query)).await.and_then(|rows| from_json(&rows.concat().concat()));
    let found: Vec<Routine> = found.doing("look for a procedure at the destination")?;
    let schema_drift = |routine: &Routine| {
        if routine.arguments.len() != schema.columns.len() {
            return Some(format!("takes {} arguments", routine.arguments.len()));
        }
        let mut pairs = routine.arguments.iter().zip(&schema.columns);
        let unfit = pairs.find(|((_, id), sent)| id.is_none_or(|id| !takes(id, sent.type_id)));
        unfit.map(|((name, _), sent)| format!("takes {} as {name}", sent.name))
    };
    let Some(routine) = found.iter().find(|routine| schema_drift(routine).is_none()) else {
        let arguments = schema
            .columns
            .iter()
            .map(|sent| format!("{} {}", quote_identifier(&sent.name), ColumnType::of_id(sent.type_id, -1).sql()));
        return Err(wrong_signature(
            &schema.name.to_string(),
            found.iter().find_map(schema_drift),
            &list(arguments, ", "),
        ));
    };
    if !routine.may_run {
        let cause = format!("Millrace's role may not run the procedure {}", schema.name);
        return Err(Fault::new(FaultCode::PermissionDenied, cause, "Grant it EXECUTE."));
    }
    let values = routine.arguments.iter().zip(1..).map(|((name, _), number): (_, u32)| format!("${number}::{name}"));
    Ok(format!(
        "{} {}({})",
        if routine.is_procedure { "CALL" } else { "SELECT" },
        schema.name.sql(),
        list(values, ", ")
    ))
}

pub(super) async fn read_last_row(
    connection: &mut Connection,
    table: &TableName,
    columns: [&str; 2],
    from: Option<i128>,
) -> Result<Option<LastRow>> {
    connection.begin().await?;
    let query = LastRow::query(&table.sql(), columns.map(quote_identifier), &connection.own_rows(), from);
    let rows =
        connection.text_rows(&query).await.map_err(|error| rejection(&error, &format!("read the end of {table}")))?;
    rows.first().map(|row| LastRow::read(table, row)).transpose()
}

pub(super) async fn overwrite_rows(
    connection: &mut Connection,
    table: &TableName,
    values: &[(&str, &str)],
) -> Result<()> {
    connection.begin().await?;
    let pair =
        |(name, text): &(&str, &str), between: &str| format!("{} {between} {}", quote_identifier(name), literal(text));
    let sql = format!(
        "UPDATE {} SET {} WHERE {} AND {}",
        table.sql(),
        list(values.iter().map(|value| pair(value, "=")), ", "),
        pair(&values[0], "IS DISTINCT FROM"),
        connection.own_rows()
    );
    connection.client.batch_execute(&sql).await.map_err(|error| rejection(&error.into(), &format!("write to {table}")))
}

/// The statement that calls each table's procedure, with the row schema that it was prepared for.
#[derive(Default)]
pub(crate) struct Procedures {
    calls: HashMap<u32, (Arc<RowSchema>, Statement)>,
    schema_version: u64,
}

impl Procedures {
    pub(super) async fn call(
        &mut self,
        connection: &mut Connection,
        calls: &[Change<'_>],
    ) -> Result<(), Box<WriteError>> {
        if std::mem::replace(&mut self.schema_version, connection.schema_version) != connection.schema_version {
            self.calls.clear();
        }
        connection.begin().await?;
        for run in runs(calls) {
            for table in &run.tables {
                if self.calls.get(&table.schema.table).is_none_or(|(schema, _)| schema != table.schema) {
                    let blame = |fault| WriteError::of_change(fault, run.start + table.first_change);
                    let sql = call_sql(connection, table.schema).await.map_err(blame)?;
                    let statement =
                        connection.client.prepare_typed(&sql, &vec![Type::TEXT; table.schema.columns.len()]).await;
                    let statement =
                        statement.map_err(|error| rejection(&error.into(), &format!("call {}", table.schema.name)))?;
                    self.calls.insert(table.schema.table, (table.schema.clone(), statement));
                }
            }
            for (start, window) in (run.start..).step_by(CALLS_IN_FLIGHT).zip(run.changes.chunks(CALLS_IN_FLIGHT)) {
                let sent = window.iter().map(|call| {
                    let values: Vec<_> = call.new_values().map(|value| Raw(value.text())).collect();
                    connection.client.execute_raw(&self.calls[&call.schema.table].1, values)
                });
                for (index, outcome) in (start..).zip(join_all(sent.collect::<Vec<_>>()).await) {
                    let doing = || format!("call {}", calls[index].schema.name);
                    outcome.map_err(|error| WriteError::of_change(rejection(&error.into(), &doing()), index))?;
                }
            }
        }
        Ok(())
    }
}

fn takes(argument: u32, sent: u32) -> bool {
    let wanted = DataType::of_id(argument);
    argument == sent
        || matches!(wanted, DataType::Text | DataType::Varchar)
        || sent >= FIRST_LOCAL_TYPE
        || DataType::of_id(sent).is_narrower_than(wanted)
}
