//! The values of a row's counters.

use std::collections::BTreeMap;

use millrace_model::{Row, RowWriter, Value};
use millrace_types::value::Numeric;

/// Counter values by column name. An absent counter counts as zero.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Amounts(BTreeMap<String, Numeric>);

fn number(value: Value<'_>) -> Option<Numeric> {
    Numeric::parse_finite(str::from_utf8(value.text()?).ok()?)
}

impl Amounts {
    /// `None` if a counter is null, infinite or not a number.
    pub fn of<'a>(values: impl Iterator<Item = Value<'a>>, counters: &[(String, usize)]) -> Option<Self> {
        if counters.is_empty() {
            return Some(Self::default());
        }
        let values: Vec<_> = values.collect();
        let amount = |(name, column): &(String, usize)| Some((name.clone(), number(*values.get(*column)?)?));
        counters.iter().map(amount).collect::<Option<_>>().map(Self)
    }

    /// Parses a JSON object of strings.
    pub fn parse(json: Option<&[u8]>) -> Self {
        let texts: BTreeMap<String, Option<String>> =
            json.and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default();
        Self(texts.into_iter().filter_map(|(name, text)| Some((name, Numeric::parse_finite(&text?)?))).collect())
    }

    pub fn json(&self) -> Option<String> {
        let texts = self.0.iter().map(|(name, amount)| (name, amount.to_string()));
        (!self.is_empty()).then(|| serde_json::json!(texts.collect::<BTreeMap<_, _>>()).to_string())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, other: &Self) {
        for (name, amount) in &other.0 {
            *self.0.entry(name.clone()).or_default() += amount;
        }
    }

    pub(crate) fn subtract(&mut self, other: &Self) {
        other.0.iter().for_each(|(name, amount)| *self.0.entry(name.clone()).or_default() += &amount.clone().negated());
    }

    /// The row with these amounts in its counters. A value that is already equal keeps its text form.
    pub(crate) fn put_into(&self, row: Row<'_>, counters: &[(String, usize)]) -> RowWriter {
        let mut out = RowWriter::default();
        for (column, value) in row.values().enumerate() {
            let amount = counters.iter().find(|(_, index)| *index == column).and_then(|(name, _)| self.0.get(name));
            match amount.filter(|amount| number(value).as_ref() != Some(amount)) {
                Some(amount) => out.push(Value::Text(amount.to_string().as_bytes())),
                None => out.push(value),
            }
        }
        out
    }
}
