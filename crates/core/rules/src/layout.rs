//! A rule compiled for a table's columns: which rows pass, and what each delivered column is made of.

use std::collections::BTreeSet;

use millrace_model::{
    binding::{Binding, BoundColumn},
    rule::{Mode, history},
    slice::KeptAs,
    spelling::nearest,
};
use millrace_types::DataType;

use crate::expr::Expression;

/// What a delivered column is made of. A number is an index among the source's columns.
pub enum Content {
    Column(usize),
    Masked(usize),
    /// An expression, with the columns that it reads.
    Computed(Expression, Vec<usize>),
    Origin(String),
}

/// A delivered column.
pub struct Output {
    pub name: String,
    pub content: Content,
    pub is_key: bool,
}

impl Output {
    pub fn source(&self) -> Option<usize> {
        if let Content::Column(index) | Content::Masked(index) = self.content { Some(index) } else { None }
    }

    fn inputs(&self) -> Vec<usize> {
        if let Content::Computed(_, inputs) = &self.content {
            inputs.clone()
        } else {
            self.source().into_iter().collect()
        }
    }
}

pub struct Layout {
    pub outputs: Vec<Output>,
    pub(crate) filter: Option<Expression>,
    filter_inputs: Vec<usize>,
    /// The source must log whole old rows for the rule (`REPLICA IDENTITY FULL`).
    pub needs_old_rows: bool,
    /// The destination's names for an append-only table's position and length.
    pub append_columns: [Option<String>; 2],
}

pub(crate) fn find(columns: &[BoundColumn], name: &str) -> Result<usize, String> {
    let by_rule = columns.iter().position(|column| column.rule_name() == name);
    match by_rule.or_else(|| columns.iter().position(|column| column.name == name)) {
        Some(index) if !columns[index].meaning.generated => Ok(index),
        Some(_) => Err(format!("the column {name} is generated, so it is in no log; repeat its expression instead")),
        None => {
            let near = nearest(name, columns.iter().map(|column| column.name.as_str()));
            Err(format!(
                "there is no column {name:?}{}",
                near.map(|near| format!(" (the nearest is {near:?})")).unwrap_or_default()
            ))
        }
    }
}

pub(crate) fn compile(
    columns: &[BoundColumn],
    text: &str,
    is_condition: bool,
) -> Result<(Expression, Vec<usize>), String> {
    let mut inputs = BTreeSet::new();
    let mut resolve = |name: &str| {
        find(columns, name).inspect(|index| _ = inputs.insert(*index)).map(|index| (index, columns[index].meaning))
    };
    let expression = Expression::compile(text, is_condition, &mut resolve)?;
    Ok((expression, inputs.into_iter().collect()))
}

/// The output that an append-only table's `key` names.
fn counter<'o>(key: &str, name: &str, columns: &[BoundColumn], outputs: &'o [Output]) -> Result<&'o Output, String> {
    let index = find(columns, name).map_err(|why| format!("{key}: {why}"))?;
    let output = outputs.iter().find(|output| matches!(output.content, Content::Column(source) if source == index));
    let output = output.ok_or_else(|| format!("{key}: {name} must be sent, and without a mask"))?;
    DataType::of_id(columns[index].meaning.base_type)
        .is_exact_number()
        .then_some(output)
        .ok_or_else(|| format!("{key}: {name} is no integer"))
}

/// The columns that a history or a procedure has beyond `outputs`.
fn added_by_mode(binding: &Binding, outputs: &[Output]) -> Result<Vec<String>, String> {
    if binding.rule.is_condensed() && !outputs.iter().any(|output| output.is_key) {
        return Err("condensed: it keeps a row for each key, and there is none; name one as `key`".into());
    } else if binding.rule.mode() != Mode::History {
        return Ok(Vec::new());
    }
    let before =
        outputs.iter().filter(|output| binding.rule.shows_before() && !matches!(output.content, Content::Origin(_)));
    let names: Vec<_> = before.map(|output| history::before(&output.name)).collect();
    match names.iter().find(|name| name.len() > 63) {
        Some(long) => Err(format!("before_images: {long} would have more than 63 bytes; rename its column")),
        None => Ok(names.into_iter().chain(history::COLUMNS.map(|(name, _)| name.into())).collect()),
    }
}

impl Layout {
    /// The error names the key of the rule that does not fit these columns.
    pub fn new(binding: &Binding, columns: &[BoundColumn]) -> Result<Self, String> {
        let rule = &binding.rule;
        let all = |key: &str, names: &mut dyn Iterator<Item = &String>| -> Result<Vec<usize>, String> {
            names.map(|name| find(columns, name).map_err(|why| format!("{key}: {why}"))).collect()
        };
        let listed = rule.columns.as_ref().map(|names| all("columns", &mut names.iter())).transpose()?;
        let masked = all("mask", &mut rule.mask.iter())?;
        let renamed = all("rename", &mut rule.rename.keys())?;
        let is_sent = |index: &usize| {
            listed.as_ref().is_none_or(|listed| listed.contains(index))
                && !columns[*index].is_held
                && !(binding.changes_schema() && columns[*index].meaning.generated)
        };
        let mut outputs = Vec::new();
        for (index, column) in (0..columns.len()).filter(is_sent).map(|index| (index, &columns[index])) {
            // A column that takes over a masked one's name is as secret.
            let is_masked = masked.contains(&index) || rule.mask.contains(&column.name);
            let new_name = renamed
                .iter()
                .zip(rule.rename.values())
                .find(|(renamed, _)| **renamed == index)
                .map(|(_, name)| name.as_str());
            // Other sources go on needing a shared table's key.
            let source_name =
                if binding.origin.is_some() && column.meaning.in_key { column.rule_name() } else { &column.name };
            let content = if is_masked { Content::Masked(index) } else { Content::Column(index) };
            outputs.push(Output {
                name: new_name.unwrap_or(source_name).to_owned(),
                content,
                is_key: rule.key.is_none() && column.meaning.in_key,
            });
        }
        for (name, text) in &rule.computed {
            let (expression, inputs) =
                compile(columns, text, false).map_err(|why| format!("computed {name}: {why}"))?;
            if let Some(secret) = inputs.iter().find(|input| masked.contains(input)) {
                return Err(format!("computed {name}: it would give away the masked column {}", columns[*secret].name));
            }
            outputs.push(Output { name: name.clone(), content: Content::Computed(expression, inputs), is_key: false });
        }
        for name in rule.key.iter().flatten() {
            let source = find(columns, name);
            let output = outputs.iter().position(|output| output.name == *name);
            let output = output.or_else(|| {
                outputs.iter().position(|output| source.as_ref().is_ok_and(|index| output.source() == Some(*index)))
            });
            outputs[output.ok_or_else(|| format!("key: {name:?} is not among the columns that are sent"))?].is_key =
                true;
        }
        let unsent_key = (0..columns.len()).find(|index| columns[*index].meaning.in_key && !is_sent(index));
        if let Some(index) = unsent_key.filter(|_| rule.key.is_none()) {
            return Err(format!(
                "columns: rows are found by {}, so send it too, or name another `key`",
                columns[index].name
            ));
        }
        if let Some(origin) = &binding.origin {
            let is_key = outputs.iter().any(|output| output.is_key);
            outputs.push(Output {
                name: origin.column.clone(),
                content: Content::Origin(origin.source.clone()),
                is_key,
            });
        }
        let mut names = BTreeSet::new();
        let added = added_by_mode(binding, &outputs)?;
        if let Some(twice) = outputs.iter().map(|output| &output.name).chain(&added).find(|name| !names.insert(*name)) {
            return Err(format!("two columns would be called {twice:?}; rename one"));
        }
        let counters = [("position_column", &rule.position_column), ("length_column", &rule.length_column)];
        let [position, length] = counters.map(|(key, name)| {
            let name = name.as_ref().filter(|_| rule.mode() == Mode::Append);
            name.map(|name| counter(key, name, columns, &outputs)).transpose()
        });
        let counters = [position?, length?];
        if rule.mode() == Mode::Append && counters[0].is_none() {
            return Err("mode: \"append\" needs position_column, the column that numbers its rows".into());
        }
        let filter = rule
            .filter
            .as_ref()
            .map(|text| compile(columns, text, true).map_err(|why| format!("where: {why}")))
            .transpose()?;

        let beyond_key = |inputs: &[usize]| inputs.iter().any(|input| !columns[*input].meaning.in_key);
        let is_large = |inputs: &[usize]| inputs.iter().any(|input| columns[*input].meaning.toastable);
        let append_columns = counters.map(|output| output.map(|output| output.name.clone()));
        let needs_old_rows = rule.before_images == Some(true)
            || !rule.mode().is_copy()
            || rule.subscribe_by.is_some()
            || counters.into_iter().flatten().any(|output| !output.is_key)
            || rule.skip_unchanged == Some(true)
            // A row that enters the filter must arrive whole.
            || filter.as_ref().is_some_and(|(_, inputs)| beyond_key(inputs) || outputs.iter().any(|output| is_large(&output.inputs())))
            || outputs.iter().any(|output| output.is_key && beyond_key(&output.inputs()) || output.inputs().len() > 1 && is_large(&output.inputs()));
        let (filter, filter_inputs) = filter.unzip();
        Ok(Self { outputs, filter, filter_inputs: filter_inputs.unwrap_or_default(), needs_old_rows, append_columns })
    }

    /// The least that it takes of this column's values to transform a row.
    pub(crate) fn needs(&self, index: usize) -> KeptAs {
        let is_masked = |output: &Output| matches!(output.content, Content::Masked(_));
        let mut readers = self.outputs.iter().filter(|output| output.inputs().contains(&index)).peekable();
        match readers.peek() {
            _ if self.filter_inputs.contains(&index) => KeptAs::Value,
            None => KeptAs::Null,
            Some(_) => {
                if readers.all(is_masked) {
                    KeptAs::Mask
                } else {
                    KeptAs::Value
                }
            }
        }
    }
}
