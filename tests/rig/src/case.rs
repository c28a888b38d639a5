//! A file in tests/cases, whose README has the format.

use crate::repository;

include!(concat!(env!("OUT_DIR"), "/cases.rs"));

pub struct Case {
    pub name: &'static str,
    text: String,
}

impl Case {
    pub fn read(name: &'static str) -> Self {
        Self { name, text: std::fs::read_to_string(repository().join(format!("tests/cases/{name}.sql"))).unwrap() }
    }

    /// Empty if the case has no such section.
    pub fn section(&self, name: &str) -> &str {
        let Some((_, rest)) = self.text.split_once(&format!("\n--- {name}\n")) else { return "" };
        rest.find("\n--- ").map_or(rest, |end| &rest[..=end])
    }

    /// The value in a line `-- KEY: VALUE`.
    pub fn directive(&self, key: &str) -> Option<&str> {
        self.text.lines().find_map(|line| line.strip_prefix("-- ")?.strip_prefix(key)?.strip_prefix(": "))
    }

    /// The oldest major version of PostgreSQL that can run it.
    pub fn needs_version(&self) -> u32 {
        self.directive("needs").map_or(0, |version| version.parse().unwrap())
    }

    pub fn schemas_differ(&self) -> bool {
        self.text.contains("-- schemas differ")
    }

    /// Those that it takes the exact path under: the one that it names, or with `EVERY_RULE` all.
    pub fn conflict_rules(&self) -> Vec<&str> {
        match std::env::var_os("EVERY_RULE") {
            Some(_) => vec!["stop", "force", "ignore"],
            None => vec![self.directive("on_conflict").unwrap_or("stop")],
        }
    }
}
