//! What a subscription says about particular tables.

mod modes;

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU64,
};

pub use modes::{AppendCheck, Mode, history};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Omissions, Op, Pattern, TableRef, Target, name::Topic};

/// What a destination does with a schema change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ddl {
    #[default]
    Apply,
    /// Apply, but drop and empty nothing.
    Keep,
    Ignore,
    Stop,
}

/// What becomes of tables and columns that appear after a subscription has begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NewObjects {
    /// They wait for `accept`, or for a rule that names them.
    Hold,
    Send,
}

/// What is delivered of a row that one transaction changes several times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Consolidate {
    #[default]
    Off,
    InOrder,
    Sorted,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    #[serde(rename = "use", skip_serializing_if = "Option::is_none")]
    pub rule_set: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Target>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<String>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rename: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub computed: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mask: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Vec<String>>,
    #[serde(rename = "where", skip_serializing_if = "Option::is_none")]
    pub filter: Option<String>,
    /// A column, or a subquery, whose values say which subscribers get a row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subscribe_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inserts: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub updates: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletes: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub truncates: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before_images: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skip_unchanged: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub condensed: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub procedure: Option<Target>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position_column: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub length_column: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_size: Option<NonZeroU64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub append_check: Option<AppendCheck>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ddl: Option<Ddl>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<Topic>,
}

impl Rule {
    /// Whether the rule's `subscribe_by` is a subquery.
    pub fn joins(&self) -> bool {
        let is_query = |text: &String| {
            let mut words = text.split(|c: char| c.is_whitespace() || c == '(');
            !text.trim_start().starts_with('"') && words.any(|word| word.eq_ignore_ascii_case("select"))
        };
        self.subscribe_by.as_ref().is_some_and(is_query)
    }

    /// Each key of `over` replaces this one's, but masks, renames and computed columns add up.
    pub fn under(&self, over: &Rule) -> Rule {
        let base = self.clone();
        let over = over.clone();
        let mask: BTreeSet<String> = base.mask.into_iter().chain(over.mask).collect();
        Rule {
            rule_set: None,
            target: over.target.or(base.target),
            columns: over.columns.or(base.columns),
            rename: base.rename.into_iter().chain(over.rename).collect(),
            computed: base.computed.into_iter().chain(over.computed).collect(),
            mask: mask.into_iter().collect(),
            key: over.key.or(base.key),
            filter: over.filter.or(base.filter),
            subscribe_by: over.subscribe_by.or(base.subscribe_by),
            inserts: over.inserts.or(base.inserts),
            updates: over.updates.or(base.updates),
            deletes: over.deletes.or(base.deletes),
            truncates: over.truncates.or(base.truncates),
            before_images: over.before_images.or(base.before_images),
            skip_unchanged: over.skip_unchanged.or(base.skip_unchanged),
            mode: over.mode.or(base.mode),
            condensed: over.condensed.or(base.condensed),
            procedure: over.procedure.or(base.procedure),
            position_column: over.position_column.or(base.position_column),
            length_column: over.length_column.or(base.length_column),
            block_size: over.block_size.or(base.block_size),
            append_check: over.append_check.or(base.append_check),
            ddl: over.ddl.or(base.ddl),
            topic: over.topic.or(base.topic),
        }
    }

    pub fn passes(&self, op: Op) -> bool {
        let passes = match op {
            Op::Insert => self.inserts,
            Op::Update => self.updates,
            Op::Delete => self.deletes,
            Op::Truncate => self.truncates.or(self.deletes),
        };
        passes != Some(false)
    }

    /// An update that is held back may have changed a key.
    pub fn omissions(&self) -> Omissions {
        let [inserts, updates, deletes, truncates] =
            [Op::Insert, Op::Update, Op::Delete, Op::Truncate].map(|op| self.passes(op));
        Omissions { keeps_rows: !(updates && deletes && truncates), lacks_rows: !(inserts && updates) }
    }

    pub fn leaves_out_changes(&self) -> bool {
        self.omissions() != Omissions::default()
    }

    pub fn leaves_out_rows(&self) -> bool {
        self.filter.is_some() || self.subscribe_by.is_some()
    }

    /// Whether data would reach a destination that is not meant to have it, if this rule missed its table.
    pub fn hides_data(&self) -> bool {
        !self.mask.is_empty() || self.columns.is_some() || self.leaves_out_rows()
    }

    /// Whether this rule masks all that `other` does, and leaves out columns and rows if that does.
    pub fn hides_as_much_as(&self, other: &Rule) -> bool {
        other.mask.iter().all(|column| self.mask.contains(column))
            && (self.columns.is_some() || other.columns.is_none())
            && (self.leaves_out_rows() || !other.leaves_out_rows())
    }

    /// Whether the rule may need whole old rows, depending on the table.
    pub fn may_need_old_rows(&self) -> bool {
        let reads = self.leaves_out_rows() || self.key.is_some() || !self.computed.is_empty();
        reads || self.mode() != Mode::Mirror || self.before_images == Some(true) || self.skip_unchanged == Some(true)
    }

    pub fn flaw(&self) -> Option<String> {
        let lists = [("columns", &self.columns), ("key", &self.key)];
        if let Some((key, _)) = lists.into_iter().find(|(_, list)| list.as_ref().is_some_and(Vec::is_empty)) {
            return Some(format!("{key}: the list is empty; name columns, or leave it out"));
        }
        let mut new_names = self.rename.values().chain(self.computed.keys());
        new_names
            .find(|name| !is_column_name(name))
            .map(|name| format!("{name:?} cannot be a column's name, which has 1 to 63 bytes"))
    }
}

pub fn is_column_name(name: &str) -> bool {
    (1..=63).contains(&name.len()) && !name.contains('\0')
}

pub type Rules = BTreeMap<Pattern, Rule>;

/// What one stream does with schema changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DdlRules {
    pub default: Ddl,
    tables: Vec<(Pattern, Ddl)>,
}

impl DdlRules {
    pub fn new(default: Ddl, rules: &Rules) -> Self {
        Self {
            default,
            tables: rules.iter().filter_map(|(pattern, rule)| Some((pattern.clone(), rule.ddl?))).collect(),
        }
    }

    /// The setting of the most exact pattern that matches. Unless one says otherwise, a full history and an
    /// append-only table drop nothing.
    pub fn of_table(&self, table: &TableRef) -> Option<Ddl> {
        let matching = self.tables.iter().filter(|(pattern, _)| pattern.reaches(table));
        matching
            .max_by_key(|(pattern, _)| (pattern.exactness(), pattern.matches_name(&table.name)))
            .map(|(_, ddl)| *ddl)
            .or((self.default == Ddl::Apply && (table.is_full_history() || table.mode() == Mode::Append))
                .then_some(Ddl::Keep))
    }

    pub fn any(&self, ddl: Ddl) -> bool {
        self.default == ddl || self.tables.iter().any(|(_, table_ddl)| *table_ddl == ddl)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TableName;

    #[test]
    fn the_most_exact_pattern_decides() {
        let rules: Rules = toml::from_str("'*'.ddl = 'stop'\n'log_*'.ddl = 'keep'\n'log_a'.ddl = 'ignore'").unwrap();
        let of = |schema: &str, name: &str| {
            let table = TableRef::named(1, TableName::new(schema, name));
            DdlRules::new(Ddl::Apply, &rules).of_table(&table)
        };
        let found = [of("public", "log_a"), of("public", "log_b"), of("other", "log_a")];
        assert_eq!(found, [Ddl::Ignore, Ddl::Keep, Ddl::Stop].map(Some));
    }
}
