//! What becomes of each change to a table with a rule.

use std::sync::Arc;

use millrace_model::{
    Change, ColumnSchema, Op, RowSchema, RowWriter, TableRef, Value,
    binding::{Binding, BoundColumn},
    hold::Hold,
    rule::Mode,
    schema::ColumnTraits,
};
use millrace_types::{oid, value::Failure};

use crate::{
    expr::NOT_LOGGED,
    layout::{Content, Layout, Output},
    mask::Masker,
};

/// A failure that a load gets past.
pub const SWAPPED_NAMES: &str = "its columns have swapped names";

fn rule_hides_columns(binding: &Binding) -> bool {
    !binding.rule.mask.is_empty() || binding.rule.columns.is_some()
}

/// Applies a rule to the changes of one row schema.
pub struct RowTransformer {
    pub input: Arc<RowSchema>,
    pub output: Arc<RowSchema>,
    binding: Arc<Binding>,
    pub(crate) layout: Layout,
    masker: Option<Masker>,
    old: RowWriter,
    new: RowWriter,
}

impl RowTransformer {
    pub fn new(
        table: &TableRef,
        binding: &Arc<Binding>,
        input: &Arc<RowSchema>,
        masker: Option<&Masker>,
    ) -> Result<Self, String> {
        let bound = |(number, sent): (i32, &ColumnSchema)| {
            let known = binding.columns.iter().find(|column| column.name == sent.name).cloned();
            let meaning = ColumnTraits { base_type: sent.type_id, toastable: true, ..ColumnTraits::default() };
            let mut column = known.unwrap_or(BoundColumn {
                number: -number,
                name: sent.name.clone(),
                meaning,
                is_held: binding.hold != Hold::Nothing,
                ..BoundColumn::default()
            });
            column.meaning.in_key = if input.full_identity { column.meaning.in_key } else { sent.identifies };
            column
        };
        let columns: Vec<BoundColumn> = (1..).zip(&input.columns).map(bound).collect();
        // Columns are logged in the order of their numbers, so a name has passed to another column
        // without a captured schema change.
        if !columns.iter().map(|column| column.number).filter(|number| *number > 0).is_sorted()
            && (rule_hides_columns(binding) || !binding.rule.mode().is_copy())
        {
            return Err(SWAPPED_NAMES.into());
        }
        let mut layout = Layout::new(binding, &columns)?;
        if masker.is_none() && !binding.rule.mask.is_empty() {
            return Err(
                "mask: the key cannot be read here; give the router and capture the secret that mask_key names".into(),
            );
        }
        let rule = &binding.rule;
        let has_key = layout.outputs.iter().any(|output| output.is_key);
        // Old rows that are logged only for the rule's sake are not worth sending.
        let is_for_rule = rule.leaves_out_rows() || rule.skip_unchanged.is_some() || rule.key.is_some();
        let column = |output: &Output| {
            let (type_id, type_modifier) = match &output.content {
                Content::Column(index) => (input.columns[*index].type_id, input.columns[*index].type_modifier),
                Content::Computed(expression, _) => (expression.column_type().0, -1),
                Content::Masked(_) | Content::Origin(_) => (oid::TEXT, -1),
            };
            ColumnSchema { name: output.name.clone(), type_id, type_modifier, identifies: output.is_key || !has_key }
        };
        let output = RowSchema {
            table: input.table,
            name: TableRef { name: input.name.clone(), ..table.clone() }.target(),
            full_identity: input.full_identity
                && (!has_key || rule.mode() != Mode::Mirror || rule.before_images.unwrap_or(!is_for_rule)),
            omissions: rule.omissions(),
            columns: layout.outputs.iter().map(column).collect(),
        };
        for output in &mut layout.outputs {
            if let Some(index) = output.source().filter(|index| columns[*index].is_masked_already) {
                output.content = Content::Column(index);
            }
        }
        Ok(Self {
            input: input.clone(),
            output: output.into(),
            binding: binding.clone(),
            layout,
            masker: masker.cloned(),
            old: RowWriter::default(),
            new: RowWriter::default(),
        })
    }

    /// Whether any column is left out.
    pub fn drops_columns(&self) -> bool {
        self.output.columns.len() < self.input.columns.len()
    }

    fn passes(&self, row: &[Value<'_>]) -> Result<bool, Failure> {
        self.layout.filter.as_ref().map_or(Ok(true), |filter| filter.holds(row))
    }

    /// With `only_key`, the other columns are null.
    fn write(
        layout: &Layout,
        masker: Option<&Masker>,
        row: &[Value<'_>],
        only_key: bool,
        out: &mut RowWriter,
    ) -> Result<(), Failure> {
        out.clear();
        for output in &layout.outputs {
            match &output.content {
                _ if only_key && !output.is_key => out.push(Value::Null),
                Content::Column(index) => out.push(row[*index]),
                Content::Masked(index) => match (row[*index], masker) {
                    (Value::Text(text), Some(masker)) => out.push(Value::Text(&masker.mask(text))),
                    (Value::Text(_), None) => return Err("its mask has no key"),
                    (absent, _) => out.push(absent),
                },
                Content::Computed(_, inputs)
                    if !inputs.is_empty() && inputs.iter().all(|input| row[*input] == Value::Unchanged) =>
                {
                    out.push(Value::Unchanged);
                }
                Content::Computed(expression, _) => {
                    out.push(expression.text(row)?.as_deref().map_or(Value::Null, |text| Value::Text(text.as_bytes())))
                }
                Content::Origin(source) => out.push(Value::Text(source.as_bytes())),
            }
        }
        Ok(())
    }

    /// `None` if nothing of the change is sent.
    pub fn transform(&mut self, change: &Change<'_>) -> Result<Option<Change<'_>>, Failure> {
        let rule = &self.binding.rule;
        let is_full = self.input.full_identity;
        let new: Vec<Value<'_>> = change.new_values().collect();
        let logged =
            |(value, column): (_, &ColumnSchema)| if is_full || column.identifies { value } else { Value::Unchanged };
        let had_row = matches!(change.op, Op::Update | Op::Delete);
        let old: Vec<Value<'_>> = if had_row {
            change.identity().values().zip(&self.input.columns).map(logged).collect()
        } else {
            Vec::new()
        };
        let op = match (change.op, had_row && self.passes(&old)?, change.new.is_some() && self.passes(&new)?) {
            (Op::Truncate, ..) => Op::Truncate,
            (_, true, true) => Op::Update,
            (_, true, false) => Op::Delete,
            (_, false, true) => Op::Insert,
            (_, false, false) => return Ok(None),
        };
        if !rule.passes(op) {
            return Ok(None);
        }
        let masker = self.masker.as_ref();
        let is_whole = |row: &RowWriter| row.row().values().all(|value| value != Value::Unchanged);
        let mut has_old = matches!(op, Op::Update | Op::Delete);
        let has_new = matches!(op, Op::Insert | Op::Update);
        if has_new {
            Self::write(&self.layout, masker, &new, false, &mut self.new)?;
        }
        if op == Op::Update && is_full && rule.skip_unchanged == Some(true) {
            Self::write(&self.layout, masker, &old, false, &mut self.old)?;
            if self.old.row() == self.new.row() {
                return Ok(None);
            }
        }
        let keeps_key = || {
            self.layout.outputs.iter().filter(|output| output.is_key).all(|output| match &output.content {
                Content::Computed(_, inputs) => {
                    inputs.iter().all(|input| old[*input] == new[*input] && old[*input] != Value::Unchanged)
                }
                _ => output.source().is_none_or(|index| old[index] == new[index] && old[index] != Value::Unchanged),
            })
        };
        has_old = has_old && (op == Op::Delete || self.output.full_identity || !keeps_key());
        if has_old {
            Self::write(&self.layout, masker, &old, !self.output.full_identity, &mut self.old)?;
        }
        let needs_whole_row = has_new && (op != change.op || !rule.mode().is_copy());
        if has_old && !is_whole(&self.old) || needs_whole_row && !is_whole(&self.new) {
            return Err(NOT_LOGGED);
        }
        Ok(Some(Change {
            lsn: change.lsn,
            schema: &self.output,
            op,
            old: has_old.then(|| self.old.row()),
            new: has_new.then(|| self.new.row()),
        }))
    }

    /// A row that a load has read, if it is sent.
    pub(crate) fn transform_loaded(&mut self, row: &[Value<'_>]) -> Result<Option<&RowWriter>, Failure> {
        if !self.passes(row)? {
            return Ok(None);
        }
        Self::write(&self.layout, self.masker.as_ref(), row, false, &mut self.new)?;
        Ok(Some(&self.new))
    }
}
