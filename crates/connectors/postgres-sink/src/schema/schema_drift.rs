//! Rows that do not fit their table: a rule has left it as it was, or no event trigger reported a change.

use std::sync::Arc;

use millrace_connector::WriteError;
use millrace_model::{
    ColumnSchema, Fault, FaultCode, Result, RowSchema, TableName, quote_identifier,
    rule::Ddl,
    schema::{Key, Kind, Object},
};
use millrace_postgres_client::{Explain, sql::literal};

use super::{
    begin_schema_work, end_schema_work,
    plan::{Known, Record, State},
    records::{among, fetch, save},
    run::{MANUAL_REMEDY, statement_fault},
};
use crate::{
    catalog::{FIRST_LOCAL_TYPE, TargetTable},
    connection::Connection,
    copy::has_rows,
    plan::WritePlan,
};

/// The catalog `pg_type`.
const TYPES: u32 = 1247;

fn is_same(recorded: &Object, sent: &ColumnSchema) -> bool {
    let column = recorded.column();
    recorded.name == sent.name
        && column.is_some_and(|column| (column.type_id, column.type_modifier) == (sent.type_id, sent.type_modifier))
}

/// The columns that `schema` has beyond the `recorded` ones. `None` if it differs in any other way.
fn added_columns(recorded: &[&Object], schema: &RowSchema, is_history: bool) -> Option<Vec<ColumnSchema>> {
    if !is_history {
        let (old, added) = schema.columns.split_at_checked(recorded.len())?;
        return recorded.iter().zip(old).all(|(recorded, sent)| is_same(recorded, sent)).then(|| added.to_vec());
    }
    // A history's own columns follow the source's, and it has base types for domains. A name that has gone
    // may have been changed into one that is new.
    let is_sent = |recorded: &&Object| schema.columns.iter().any(|sent| sent.name == recorded.name);
    let is_new = |sent: &&ColumnSchema| recorded.iter().all(|recorded| recorded.name != sent.name);
    // New columns come last. One that does not has been renamed, and another has taken its name.
    let is_sources = |sent: &ColumnSchema| {
        recorded.iter().any(|column| column.name == sent.name && (1..=RowSchema::MOST_COLUMNS).contains(&column.key.2))
    };
    let is_in_order = !schema.columns.iter().skip_while(|sent| !is_new(sent)).any(is_sources);
    (is_in_order && recorded.iter().all(is_sent)).then(|| schema.columns.iter().filter(is_new).cloned().collect())
}

/// The records of these tables and of their parts.
pub(crate) async fn records_of(connection: &Connection, tables: &[u32]) -> Result<Known> {
    let mut known = Known::default();
    if !tables.is_empty() {
        let keys = tables.iter().copied().map(Key::relation);
        fetch(connection, &mut known, &[among("key", keys.clone()), among("whole", keys)]).await?;
    }
    Ok(known)
}

/// Has the table loaded again.
fn drift(schema: &RowSchema, fault: Fault) -> Box<WriteError> {
    Box::new(WriteError { fault, change: None, conflict: None, schema_drift: Some(schema.table) })
}

fn other_columns(schema: &RowSchema) -> Box<WriteError> {
    let cause = format!("{} has other columns in the log than its last schema change gave it", schema.name);
    drift(schema, FaultCode::SchemaDrift.fault(cause))
}

fn rule_of(connection: &Connection, record: Option<&Record>) -> Ddl {
    let table_rule = record.and_then(|record| connection.stream.rules.of_table(&record.object.table()?.table));
    table_rule.unwrap_or(connection.stream.rules.default)
}

/// Those of the truncated tables that may be emptied. The others are noted as holding more than the source's.
pub(crate) async fn not_kept(connection: &Connection, truncated: Vec<(u32, TableName)>) -> Result<Vec<TableName>> {
    let mut emptied = Vec::new();
    for (table, name) in truncated {
        if !connection.stream.rules.any(Ddl::Keep) {
            emptied.push(name);
            continue;
        }
        let mut known = records_of(connection, &[table]).await?;
        if rule_of(connection, known.get(Key::relation(table))) != Ddl::Keep {
            emptied.push(name);
        } else if has_rows(connection, &name).await? {
            known.edit(Key::relation(table), |record| record.holds_more = true);
            save(connection, &mut known).await?;
        }
    }
    Ok(emptied)
}

/// The plan for a row schema, given what the destination has under its name.
///
/// That a table of this name fits the rows proves nothing: the source may have given the name to another table or
/// column since the last schema change that the stream knows of. So the row schema is also compared with its records.
pub(crate) async fn plan_for(
    connection: &mut Connection,
    schema: &Arc<RowSchema>,
    found: Option<TargetTable>,
    known: &Known,
) -> Result<WritePlan, Box<WriteError>> {
    let is_complete = found.as_ref().is_some_and(|table| table.can_fill(schema));
    let as_it_is = WritePlan::new(schema, &schema.name, found, None);
    let Some(record) = known.get(Key::relation(schema.table)) else { return Ok(as_it_is?) };
    let rule = rule_of(connection, Some(record));
    let columns: Vec<&Record> = known
        .parts(record.object.key)
        .filter(|part| part.object.kind == Kind::Column && part.state != State::Kept)
        .collect();
    if rule == Ddl::Ignore {
        return Ok(plan_as_it_was(connection, schema, known, record, &columns).await?);
    }
    // Before version 18, generated columns are not sent.
    let is_sent = |column: &&Object| {
        column.column().is_some_and(|detail| detail.generated.is_none())
            || schema.columns.iter().any(|sent| sent.name == column.name)
    };
    let recorded: Vec<&Object> = columns.iter().map(|record| &record.object).filter(is_sent).collect();
    let is_history = record.object.table().is_some_and(|table| !table.table.mode().is_copy());
    let recorded_name = known.table_name(&record.object);
    if connection.stream.source.catalog && rule != Ddl::Stop && record.state == State::Present && as_it_is.is_ok() {
        if schema.has_swapped_columns(|name| Some(recorded.iter().find(|column| column.name == name)?.key.2)) {
            return Err(other_columns(schema));
        }
        // If the destination has no table of the recorded name, it has been renamed there manually.
        if recorded_name != schema.name
            && let Some(table) =
                connection.describe(&recorded_name).await.doing("describe a table at the destination")?
        {
            if is_history {
                return WritePlan::new(schema, &recorded_name, Some(table), None).map_err(|fault| drift(schema, fault));
            }
            let cause =
                format!("{recorded_name} is called {} in the log, and no schema change has renamed it", schema.name);
            return Err(drift(schema, FaultCode::SchemaDrift.fault(cause)));
        }
    }
    if as_it_is.is_ok() && is_complete {
        return Ok(as_it_is?);
    }
    let added = added_columns(&recorded, schema, is_history).filter(|_| recorded_name == schema.name);
    let only_grew = added.is_some();
    let added = &added.unwrap_or_default();
    if rule == Ddl::Stop || connection.reordered || only_grew && added.is_empty() && !is_history {
        return Ok(as_it_is?);
    }
    if only_grew && !added.is_empty() && add_sent_columns(connection, schema, added).await? {
        let found = connection.describe(&schema.name).await.doing("describe a table at the destination")?;
        return Ok(WritePlan::new(schema, &schema.name, found, None)?);
    }
    match as_it_is {
        Ok(plan) if is_history => Ok(plan),
        Err(fault) if is_history && !fault.is_transient() => Err(drift(schema, fault)),
        Err(fault) if rule == Ddl::Keep && record.holds_more => Err(fault.into()),
        Ok(plan) if rule == Ddl::Keep && record.holds_more => Ok(plan),
        _ => Err(other_columns(schema)),
    }
}

/// A plan under the names that the destination still has, and without the columns that it lacks.
async fn plan_as_it_was(
    connection: &Connection,
    schema: &Arc<RowSchema>,
    known: &Known,
    table: &Record,
    columns: &[&Record],
) -> Result<WritePlan> {
    let former_schema = table.object.schema.as_ref().and_then(|schema| known.get(schema.key())?.former_name.as_ref());
    let in_former_schema = former_schema.map(|former| TableName::new(&former.name, &schema.name.name));
    let mut name = &schema.name;
    let mut found = None;
    for candidate in table.former_name.iter().chain(&in_former_schema).chain([&schema.name]) {
        if found.is_none() {
            (name, found) =
                (candidate, connection.describe(candidate).await.doing("describe a table at the destination")?);
        }
    }
    let former =
        columns.iter().filter_map(|column| Some((column.object.name.clone(), column.former_name.clone()?.name)));
    WritePlan::new(schema, name, found, Some(&former.collect()))
}

/// False if an added column is of a type that the destination may lack. A description brings their defaults and
/// constraints.
async fn add_sent_columns(connection: &mut Connection, schema: &RowSchema, added: &[ColumnSchema]) -> Result<bool> {
    let mut known = Known::default();
    fetch(connection, &mut known, &[among("key", added.iter().map(|column| Key(TYPES, column.type_id, 0)))]).await?;
    let mut types = Vec::new();
    for column in added {
        types.push(match known.object(Key(TYPES, column.type_id, 0)) {
            _ if column.type_id < FIRST_LOCAL_TYPE => {
                format!("format_type({}, {})", column.type_id, column.type_modifier)
            }
            Some(recorded_type) if recorded_type.kind == Kind::Type => literal(&known.name(recorded_type)),
            _ => return Ok(false),
        });
    }

    begin_schema_work(connection).await?;
    for (column, type_name) in added.iter().zip(types) {
        let query = format!(
            "SELECT format('ALTER TABLE %s ADD COLUMN IF NOT EXISTS %s %s', coalesce(pg_partition_root(id), id), {}, {type_name})
             FROM to_regclass({}) id WHERE id IS NOT NULL",
            literal(&quote_identifier(&column.name)),
            literal(&schema.name.sql())
        );
        let sql = connection.text_rows(&query).await.doing("describe a table at the destination")?.concat().concat();
        connection
            .client
            .batch_execute(&sql)
            .await
            .map_err(|error| statement_fault(&error.into(), &sql, MANUAL_REMEDY))?;
    }
    end_schema_work(connection).await?;

    Ok(true)
}
