//! Emptying tables and filling them. A load's rows are inserts like any others.

use millrace_batch::runs::runs;
use millrace_checkpoint::TableEntry;
use millrace_connector::{TableRows, has_rows_fault};
use millrace_model::{
    Change, Fault, FaultCode, Op, Result, RowWriter, TableName, copy::LineReader, settings::OnConflict,
};

use crate::{SqlSink, catalog::flat_name, check::check_fit, write::differs};

/// The condition for the rows that are this stream's.
pub(crate) fn own_rows(sink: &SqlSink) -> String {
    let origin = sink.stream.origin.as_ref();
    origin.map_or("1 = 1".into(), |origin| {
        format!("{} = {}", sink.session.dialect.quote(&origin.column), sink.session.constant(&origin.source))
    })
}

pub(crate) fn name_at(sink: &SqlSink, table: &TableName) -> String {
    sink.records.named(table).map_or_else(|| flat_name(table), |record| record.at.clone())
}

pub(crate) async fn has_rows(sink: &mut SqlSink, table: &str) -> Result<bool> {
    let query = format!("SELECT 1 FROM {} WHERE {} LIMIT 1", sink.session.dialect.quote(table), own_rows(sink));
    let found = sink.session.rows(query).await.map_err(|error| error.rejection(&format!("read {table}")))?;
    Ok(!found.is_empty())
}

/// Uses DELETE, since TRUNCATE would commit.
pub(crate) async fn empty(sink: &mut SqlSink, table: &str) -> Result<()> {
    sink.session.begin().await?;
    let sql = format!("DELETE FROM {} WHERE {}", sink.session.dialect.quote(table), own_rows(sink));
    sink.session.execute(sql).await.map(drop).map_err(|error| error.rejection(&format!("empty {table}")))
}

/// Refuses before any table is touched.
pub(crate) async fn prepare_tables(sink: &mut SqlSink, tables: &[&TableEntry]) -> Result<()> {
    let mut with_rows = Vec::new();
    for entry in tables {
        let Some(record) = sink.records.get(entry.table.id).filter(|record| !record.is_partitioned).cloned() else {
            continue;
        };
        let name = check_fit(sink, &record).await?;
        if !(entry.replace || entry.manual || entry.has_history) && has_rows(sink, &name).await? {
            with_rows.push(name);
        }
    }
    if !with_rows.is_empty() {
        return Err(has_rows_fault(&sink.stream.name, &with_rows));
    }
    Ok(())
}

pub(crate) async fn clear_for_load(sink: &mut SqlSink, table: &TableName, replace: bool) -> Result<()> {
    let name = name_at(sink, table);
    match (has_rows(sink, &name).await?, replace) {
        (false, _) => Ok(()),
        (true, true) => empty(sink, &name).await,
        (true, false) => Err(has_rows_fault(&sink.stream.name, &[name])),
    }
}

pub(crate) async fn copy_for_load(sink: &mut SqlSink, rows: Vec<TableRows>) -> Result<()> {
    for TableRows { table, columns, may_repeat, chunks } in rows {
        let record =
            sink.records.named(&table).ok_or_else(|| differs(format!("{table} is not known at the destination")))?;
        let schema = record.row_schema(&columns);
        let mut reader = LineReader::default();
        for chunk in chunks {
            let row = |line| Some(reader.read(line, columns.len())?.values().collect());
            let rows: Option<Vec<RowWriter>> = chunk.split_inclusive(|byte| *byte == b'\n').map(row).collect();
            let rows = rows.ok_or_else(|| FaultCode::RowMalformed.fault("a load's row lacks columns"))?;
            let inserts: Vec<_> =
                rows.iter().map(|row| Change::new(&schema, Op::Insert, None, Some(row.row()))).collect();
            for run in runs(&inserts) {
                let written =
                    sink.write_run(&run, if may_repeat { OnConflict::Ignore } else { OnConflict::Stop }).await;
                written.map_err(|refusal| for_load(refusal.fault))?;
            }
        }
    }
    Ok(())
}

fn for_load(fault: Fault) -> Fault {
    let remedy =
        if fault.remedy.is_empty() { "Make the destination's unique keys match the source's." } else { &fault.remedy };
    match fault.is_transient() {
        true => fault,
        false => Fault { remedy: remedy.to_string(), ..fault },
    }
}
