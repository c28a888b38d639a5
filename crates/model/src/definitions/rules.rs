//! What a subscription says about particular tables.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Pattern, TableRef};

/// What a destination does with a schema change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ddl {
    #[default]
    Apply,
    /// Apply, but drop and empty nothing.
    Keep,
    Ignore,
    Stop,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ddl: Option<Ddl>,
}

pub type Rules = BTreeMap<Pattern, Rule>;

/// One stream's.
#[derive(Clone, Debug, Default)]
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

    /// That of the most exact pattern that matches.
    pub fn of_table(&self, table: &TableRef) -> Option<Ddl> {
        let matching = self.tables.iter().filter(|(pattern, _)| pattern.matches(table));
        matching
            .max_by_key(|(pattern, _)| (pattern.exactness(), pattern.matches_name(&table.name)))
            .map(|(_, ddl)| *ddl)
    }

    pub fn any(&self, ddl: Ddl) -> bool {
        self.default == ddl || self.tables.iter().any(|(_, own)| *own == ddl)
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
            let table = TableRef { id: 1, name: TableName::new(schema, name), ancestors: vec![] };
            DdlRules::new(Ddl::Apply, &rules).of_table(&table)
        };
        let found = [of("public", "log_a"), of("public", "log_b"), of("other", "log_a")];
        assert_eq!(found, [Ddl::Ignore, Ddl::Keep, Ddl::Stop].map(Some));
    }
}
