//! What histories, procedures and append-only tables need beyond plain writes.

use std::sync::Arc;

use foldhash::HashMap;
use millrace_batch::runs::runs;
use millrace_connector::{LastRow, WriteError, wrong_signature};
use millrace_model::{
    Change, ColumnSchema, Conflict, ConflictKind, Fault, FaultCode, Result, RowSchema, TableName, Value,
};

use crate::{
    Cell, SentType, Sql, SqlSink, Wanted,
    catalog::flat_name,
    load::{name_at, own_rows},
    write::{Mapped, differs},
};

/// The parameters of the procedure that takes rows of this row schema.
pub(crate) async fn procedure_parameters(sink: &mut SqlSink, schema: &RowSchema) -> Result<Vec<Mapped>> {
    let name = flat_name(&schema.name);
    let found = sink.session.driver.parameters(&name).await;
    let found = found.map_err(|error| error.fault("look for a procedure at the destination"))?;
    let record = sink.records.named(&schema.name);
    let base = |sent: &ColumnSchema| sent.column_type(record.and_then(|record| record.fraction_digits)).base;
    let mapped = |(column, sent): (_, &ColumnSchema)| Mapped {
        column,
        quoted: String::new(),
        source: SentType::of(&base(sent)),
    };
    let schema_drift = match found {
        None => None,
        Some(found) if found.len() != schema.columns.len() => Some(format!("takes {} arguments", found.len())),
        Some(found) => {
            let found: Vec<Mapped> = found.into_iter().zip(&schema.columns).map(mapped).collect();
            match found
                .iter()
                .zip(&schema.columns)
                .find(|(parameter, _)| !parameter.column.holds.suits(parameter.source))
            {
                Some((parameter, sent)) => Some(format!("takes {} as {}", sent.name, parameter.column.declared)),
                None => return Ok(found),
            }
        }
    };
    let wanted = |sent: &ColumnSchema| Wanted { base: base(sent), is_key: false };
    let types = sink.session.dialect.types(&schema.columns.iter().map(wanted).collect::<Vec<_>>());
    let arguments = schema
        .columns
        .iter()
        .zip(types)
        .map(|(sent, kind)| format!("{} {kind}", sink.session.dialect.quote(&sent.name)));
    Err(wrong_signature(&name, schema_drift, &arguments.collect::<Vec<_>>().join(", ")))
}

fn call_sql(sink: &SqlSink, call: &Change<'_>, parameters: &[Mapped]) -> Result<Sql> {
    let name = flat_name(&call.schema.name);
    let cell = |(value, parameter): (_, &Mapped)| {
        parameter.fit(value).map(|cell| cell.unwrap_or(Cell::Null)).map_err(|why| {
            let key: Vec<usize> = (0..parameters.len()).filter(|at| call.schema.columns[*at].identifies).collect();
            let cause = format!(
                "the argument {} of the procedure {name} is {}, and cannot hold its value in the row with key ({}): the value {why}",
                parameter.column.name,
                parameter.column.declared,
                Conflict::new(call, &key, ConflictKind::RowExists).key_text()
            );
            Fault::new(FaultCode::ValueUnfit, cause, "Give that argument a type that holds it, such as text.")
        })
    };
    let cells = call.new_values().zip(parameters).map(cell).collect::<Result<Vec<_>>>()?;
    let mut sql = Sql::from(format!("CALL {}", sink.session.dialect.quote(&name)));
    sql.values(&*sink.session.dialect, &cells);
    Ok(sql)
}

pub(crate) async fn call_procedures(sink: &mut SqlSink, calls: &[Change<'_>]) -> Result<(), Box<WriteError>> {
    sink.session.begin().await?;
    for run in runs(calls) {
        let mut parameters = HashMap::default();
        for table in &run.tables {
            let blame = |fault| WriteError::of_change(fault, run.start + table.first_change);
            parameters.insert(table.schema.table, procedure_parameters(sink, table.schema).await.map_err(blame)?);
        }
        for (index, call) in (run.start..).zip(run.changes) {
            let name = flat_name(&call.schema.name);
            let blame = |fault| WriteError::of_change(fault, index);
            let sql = call_sql(sink, call, &parameters[&call.schema.table]).map_err(blame)?;
            sink.session.execute(sql).await.map_err(|error| blame(error.rejection(&format!("call {name}"))))?;
        }
    }
    Ok(())
}

pub(crate) async fn read_last_row(
    sink: &mut SqlSink,
    table: &TableName,
    columns: [&str; 2],
    from: Option<i128>,
) -> Result<Option<LastRow>> {
    sink.session.begin().await?;
    let name = name_at(sink, table);
    let dialect = sink.session.dialect.clone();
    let record = sink.records.named(table);
    let columns = columns.map(|name| {
        let known = record.and_then(|record| record.column(name));
        dialect.as_integer(
            &dialect.quote(known.and_then(|column| column.at.as_deref()).unwrap_or(name)),
            known.map(|column| SentType::of(&column.base)),
        )
    });
    let rows = sink.session.text_rows(LastRow::query(&dialect.quote(&name), columns, &own_rows(sink), from)).await;
    let rows = rows.map_err(|error| error.rejection(&format!("read the end of {name}")))?;
    rows.first().map(|row| LastRow::read(table, row)).transpose()
}

pub(crate) async fn overwrite_rows(sink: &mut SqlSink, schema: &Arc<RowSchema>, values: &[(&str, &str)]) -> Result<()> {
    let plan = sink.plan(schema).await?;
    let mut assigned = Vec::new();
    for (name, text) in values {
        let mapped =
            schema.columns.iter().position(|column| column.name == *name).and_then(|at| plan.columns[at].as_ref());
        let cell = mapped.and_then(|mapped| mapped.fit(Value::Text(text.as_bytes())).ok().flatten());
        assigned.push(
            mapped
                .zip(cell)
                .ok_or_else(|| differs(format!("{} has no column {name} that holds {text}", plan.table.name)))?,
        );
    }
    let mut sql = Sql::from(format!("UPDATE {} SET ", plan.quoted));
    for (number, (mapped, cell)) in assigned.iter().enumerate() {
        sql.push(if number > 0 { ", " } else { "" }).push(&mapped.quoted).push(" = ").value(&*plan.dialect, cell);
    }
    sql.push(&format!(" WHERE {} AND {} <> ", own_rows(sink), assigned[0].0.quoted))
        .value(&*plan.dialect, &assigned[0].1);
    sink.session.execute(sql).await.map(drop).map_err(|error| error.rejection(&format!("write to {}", plan.table.name)))
}
