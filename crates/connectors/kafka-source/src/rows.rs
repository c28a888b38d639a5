//! A message's change as the log has it. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use millrace_formats::transaction::{Entry, Fields, from_json, guess_type};
use millrace_model::{ColumnSchema, Op, RowSchema, RowWriter, Value};
use millrace_types::{ColumnType, value::canonical::checked};

use crate::{buffer::EventBuffer, tables::Known};

/// `schema` is the row schema of the table's last change. It is reused if possible, since a new one ends a frame.
pub(crate) fn write(
    known: &Known,
    op: Op,
    entry: &Entry<'_>,
    schema: &mut Option<Arc<RowSchema>>,
    log: &mut EventBuffer,
) -> Result<(), String> {
    let table = &known.table.name;
    let old = entry.before.as_ref().or(entry.key.as_ref()).filter(|_| matches!(op, Op::Update | Op::Delete));
    let new = entry.after.as_ref().filter(|_| matches!(op, Op::Insert | Op::Update));
    let is_full = known.key.is_empty()
        || old.map_or(schema.as_ref().is_some_and(|schema| schema.full_identity) && op != Op::Update, |_| {
            entry.before.is_some()
        });
    let mut kinds: Vec<&ColumnType> = known.columns.iter().map(|column| &column.kind).collect();
    let guess = |(index, column): (usize, &crate::tables::KnownColumn)| {
        let is_guessed = column.kind.base.modifier == ColumnSchema::GUESSED;
        let guessed_type = [new, old]
            .into_iter()
            .flatten()
            .filter(|_| is_guessed)
            .find_map(|row| guess_type(row.get(&column.name, index)?, known.key.contains(&column.name)));
        guessed_type.filter(|guessed_type| *guessed_type != column.kind).map(|guessed_type| (index, guessed_type))
    };
    let guesses: Vec<(usize, ColumnType)> = known.columns.iter().enumerate().filter_map(guess).collect();
    for (index, kind) in &guesses {
        kinds[*index] = kind;
    }

    let fits = |schema: &Arc<RowSchema>| {
        schema.full_identity == is_full
            && schema.columns.iter().zip(&kinds).all(|(column, kind)| column.type_id == kind.id())
    };
    let schema = schema.insert(schema.clone().filter(fits).unwrap_or_else(|| {
        let columns = known.columns.iter().zip(&kinds).map(|(column, kind)| {
            let identifies = is_full || known.key.contains(&column.name);
            ColumnSchema {
                name: column.name.clone(),
                type_id: kind.id(),
                type_modifier: kind.base.modifier,
                identifies,
            }
        });
        RowSchema {
            table: known.table.id,
            name: table.clone(),
            full_identity: is_full,
            omissions: Default::default(),
            columns: columns.collect(),
        }
        .into()
    }));
    // `absent` stands for a column that `fields` does not name.
    let row = |fields: &Fields<'_>, texts: &BTreeMap<String, String>, absent: Value<'static>| {
        let mut row = RowWriter::default();
        for (index, (column, kind)) in schema.columns.iter().zip(&kinds).enumerate() {
            let name = &column.name;
            let refused = |expected: &str| format!("the column {name} of {table} takes {expected}");
            let text = match (texts.get(name), fields.get(name, index).or_else(|| entry.key.as_ref()?.get(name, 0))) {
                (Some(text), _) => Some(checked(kind, text.clone()).map_err(refused)?),
                (None, Some(value)) => from_json(kind, value).map_err(refused)?,
                (None, None) if known.key.contains(name) => {
                    return Err(format!("a change to {table} lacks its key's column {name}"));
                }
                (None, None) => {
                    row.push(absent);
                    continue;
                }
            };
            row.push(text.as_ref().map_or(Value::Null, |text| Value::Text(text.as_bytes())));
        }
        Ok(row)
    };
    let mut old = old.map(|old| row(old, &entry.before_text, Value::Null)).transpose()?;
    let new = new
        .map(|new| row(new, &entry.after_text, if op == Op::Update { Value::Unchanged } else { Value::Null }))
        .transpose()?;
    match (op, &old, &new) {
        (Op::Insert | Op::Update, _, None) => return Err(format!("an {} in {table} has no \"after\"", op.name())),
        (Op::Delete, None, _) => return Err(format!("a delete in {table} has no \"key\"")),
        (Op::Update, None, _) if is_full => {
            return Err(format!("an update in {table}, which has no key, needs \"before\""));
        }
        _ => {}
    }
    let keeps_key = |old: &mut RowWriter, new: &RowWriter| {
        old.row()
            .values()
            .zip(new.row().values())
            .zip(&schema.columns)
            .all(|((old, new), column)| old == new || !column.identifies)
    };
    old.take_if(|old| !is_full && new.as_ref().is_some_and(|new| keeps_key(old, new)));
    log.change(schema.clone(), op, old, new);
    Ok(())
}
