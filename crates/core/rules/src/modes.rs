//! What a table's mode asks of its columns, its changes and its schema.

use millrace_model::{
    Change, ColumnSchema, Op, RowSchema, TableRef,
    rule::Rule,
    schema::{Column, ColumnTraits},
};
use millrace_types::ColumnType;

use crate::layout::{Content, Layout};

/// A history must tell which row an update was of. Without before values, only a key that stays does that.
pub fn split<'a>(rule: &Rule, change: &Change<'a>) -> Option<[Change<'a>; 2]> {
    let is_told = rule.mode().is_copy() || rule.shows_before() && !rule.is_condensed();
    let old = change.old.filter(|_| change.op == Op::Update && !is_told)?;
    let mut pairs = old.values().zip(change.new_values()).zip(&change.schema.columns);
    pairs
        .any(|((was, now), column)| column.identifies && was != now)
        .then_some([Change { op: Op::Delete, new: None, ..*change }, Change { op: Op::Insert, old: None, ..*change }])
}

/// The columns that a table's rule sends, by the types behind their domains.
pub fn sent_schema(table: &TableRef) -> Result<RowSchema, String> {
    let binding = table.binding.as_ref().ok_or("it has no rule")?;
    let layout = Layout::new(binding, &binding.columns)?;
    let columns = layout.outputs.iter().map(|output| {
        let type_id = match &output.content {
            Content::Column(index) => binding.columns[*index].meaning.base_type,
            Content::Computed(expression, _) => expression.column_type().0,
            Content::Masked(_) | Content::Origin(_) => 25,
        };
        ColumnSchema { name: output.name.clone(), type_id, type_modifier: -1, identifies: output.is_key }
    });
    let name = table.target();
    let omissions = binding.rule.omissions();
    Ok(RowSchema { table: table.id, name, full_identity: true, omissions, columns: columns.collect() })
}

/// A history has rows without values, which a domain may refuse, and rows that a later check would.
pub(crate) fn without_domain(column: Column) -> Column {
    if column.type_id == column.meaning.base_type || column.meaning.base_type == 0 {
        return column;
    }
    let base = ColumnType { base: column.base.clone(), labels: None };
    let type_modifier = if base.is_built_in() { column.base.modifier } else { -1 };
    let meaning = ColumnTraits { base_type: base.id(), class: 'b', ..column.meaning };
    Column { type_name: base.sql(), type_id: base.id(), type_modifier, meaning, ..column }
}
