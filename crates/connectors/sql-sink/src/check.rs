//! What would keep a destination's tables from taking changes.

use millrace_connector::Preflight;
use millrace_model::{Code, Finding, Result, TableRef};

use crate::{
    Holds, SqlSink,
    catalog::DONE,
    load::{has_rows, name_at},
    schema::TableRecord,
    write::differs,
};

/// Returns the table's name at the destination.
pub(crate) async fn check_fit(sink: &mut SqlSink, record: &TableRecord) -> Result<String> {
    let names: Vec<String> = record.sent().map(|column| column.name.clone()).collect();
    let plan = sink.plan_anew(&record.row_schema(&names)).await?;
    let unknown =
        plan.columns.iter().flatten().map(|mapped| &mapped.column).filter(|column| column.holds == Holds::Unknown);
    let unknown =
        unknown.map(|column| format!("its column {} is {}, which may change a value", column.name, column.declared));
    let required = plan.extra_columns().filter(|column| column.not_null && column.default.is_none());
    let required = required.map(|column| format!("its column {} needs a value, and the source has none", column.name));
    match unknown.chain(required).take(5).collect::<Vec<_>>().join("; ") {
        how if how.is_empty() => Ok(plan.table.name.clone()),
        how => Err(differs(format!("the table {} has other columns at the destination: {how}", plan.table.name))),
    }
}

pub(crate) async fn check_tables(sink: &mut SqlSink, tables: &[TableRef]) -> Result<Vec<Finding>> {
    if sink.session.describe(DONE).await?.is_none() {
        let stream = &sink.stream.name;
        return Ok(vec![Code::TableMissing.finding(format!(
            "the checkpoint table {DONE} is gone from the destination. Run `millrace load {stream}`."
        ))]);
    }
    sink.read_records().await?;
    let mut findings = Vec::new();
    for table in tables {
        let Some(record) = sink.records.get(table.id).filter(|record| !record.is_partitioned).cloned() else {
            continue;
        };
        findings.extend(check_fit(sink, &record).await.err().map(|fault| Code::ColumnsDiffer.finding(fault)));
    }
    Ok(findings)
}

/// Whether the tables that a load would fill have rows that are not the stream's.
pub(crate) async fn check_empty(sink: &mut SqlSink, planned: &Preflight) -> Result<Vec<Finding>> {
    if planned.stream.is_some() && sink.session.describe(DONE).await?.is_some() {
        sink.read_records().await?;
    }
    let mut with_rows = Vec::new();
    for table in planned.tables.iter().filter(|_| planned.is_loaded) {
        let name = name_at(sink, table);
        if sink.records.named(table).is_none()
            && sink.session.describe(&name).await?.is_some()
            && has_rows(sink, &name).await?
        {
            with_rows.push(name);
        }
    }
    Ok(Vec::from_iter(millrace_connector::has_rows_finding(&planned.name, &with_rows)))
}
