//! MySQL's SQL. No I/O.

use std::fmt::Write;

use millrace_sql_sink::{Cell, Column, Declared, Dialect, Holds, Syntax, Table, Wanted};

use crate::types::{
    FIXED_BYTES, KEY_BYTES, {self},
};

const MOST_INDEXED_COLUMNS: usize = 16;

pub(crate) struct MySql {
    syntax: Syntax,
    /// A collation that tells apart all that PostgreSQL does, trailing spaces included.
    collation: &'static str,
}

impl MySql {
    pub(crate) fn new(is_mariadb: bool, folds_names: bool) -> Self {
        let (collation, table_options) = match is_mariadb {
            true => ("utf8mb4_nopad_bin", " ENGINE = InnoDB ROW_FORMAT = DYNAMIC COLLATE = utf8mb4_nopad_bin"),
            false => ("utf8mb4_0900_bin", " ENGINE = InnoDB ROW_FORMAT = DYNAMIC COLLATE = utf8mb4_0900_bin"),
        };
        let syntax = Syntax {
            begin_snapshot: "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT",
            script_settings: "SET NAMES utf8mb4; SET sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO', time_zone = '+00:00';",
            insert: "INSERT",
            update: "UPDATE",
            same: " <=> ",
            table_options,
            long_text: "LONGTEXT",
            most_bound: None,
            alters_in_transaction: false,
            folds_names,
        };
        Self { syntax, collation }
    }

    pub(crate) fn text(&self, text: &str) -> String {
        let mut out = String::new();
        self.constant(&Cell::text(text), &mut out);
        out
    }
}

impl Dialect for MySql {
    fn syntax(&self) -> &Syntax {
        &self.syntax
    }

    fn transaction(&self, guard: Option<&str>) -> [String; 3] {
        match guard.map(|name| self.text(name)) {
            None => ["BEGIN", "COMMIT", "ROLLBACK"].map(Into::into),
            Some(name) => [
                format!("XA START {name}"),
                format!("XA END {name}; XA COMMIT {name} ONE PHASE"),
                format!("XA END {name}; XA ROLLBACK {name}"),
            ],
        }
    }

    fn quote(&self, name: &str) -> String {
        format!("`{}`", name.replace('`', "``"))
    }

    fn constant(&self, value: &Cell<'_>, out: &mut String) {
        let _ = match value {
            Cell::Null => out.write_str("NULL"),
            Cell::Int(number) => out.write_str(itoa::Buffer::new().format(*number)),
            Cell::Float(number) => write!(out, "{number:e}"),
            Cell::Decimal(digits) => out.write_str(digits),
            Cell::Bytes(bytes) => write!(out, "X'{}'", hex::encode(bytes)),
            Cell::Text(text) => {
                out.push('\'');
                for run in text.split_inclusive(['\'', '\\']) {
                    out.push_str(run);
                    out.extend(run.chars().next_back().filter(|last| matches!(last, '\'' | '\\')));
                }
                out.write_char('\'')
            }
        };
    }

    fn exactly(&self, column: &str) -> String {
        format!("CONVERT({column} USING utf8mb4) COLLATE {}", self.collation)
    }

    fn read(&self, column: &Column) -> String {
        // A FLOAT shows only six digits, and a BIT shows as bytes.
        match column.holds {
            Holds::Float { .. } => format!("CAST({} AS DOUBLE)", self.quote(&column.name)),
            Holds::Integer { .. } if column.declared.starts_with("bit") => format!("{} + 0", self.quote(&column.name)),
            _ => self.quote(&column.name),
        }
    }

    fn only_one(&self, _: &str) -> (String, &'static str) {
        (String::new(), " LIMIT 1")
    }

    fn or_update(&self, _: &[&str], columns: &[&str]) -> String {
        let assignments: Vec<_> = columns.iter().map(|name| format!("{name} = VALUES({name})")).collect();
        format!(" ON DUPLICATE KEY UPDATE {}", assignments.join(", "))
    }

    fn foreign_keys(&self, enforced: bool) -> String {
        format!("SET foreign_key_checks = {}", u8::from(enforced))
    }

    fn types(&self, columns: &[Wanted]) -> Vec<String> {
        let collated = |kind: String| match types::holds(&kind) {
            Holds::Text { .. } => format!("{kind} COLLATE {}", self.collation),
            _ => kind,
        };
        types::types(columns).into_iter().map(collated).collect()
    }

    fn holds(&self, declared: &str) -> Holds {
        types::holds(declared)
    }

    fn declares_not_null(&self, _: bool) -> bool {
        true
    }

    fn reshape(&self, table: &Table, columns: &[Declared], key: Option<&[String]>) -> Result<Vec<String>, String> {
        let had = |column: &Declared| table.column(&column.name).map_or("", |existing| &existing.declared);
        let mut changes: Vec<_> =
            columns.iter().map(|column| format!("MODIFY {}", column.definition(self, had(column)))).collect();
        if let Some(key) = key {
            if table.indexes.iter().any(|index| index.primary) {
                changes.push("DROP PRIMARY KEY".into());
            }
            if !key.is_empty() {
                changes.push(format!("ADD PRIMARY KEY ({})", self.list(key)));
            }
        }
        Ok(vec![format!("ALTER TABLE {} {}", self.quote(&table.name), changes.join(", "))])
    }

    /// An index that can take only prefixes of its values cannot be unique.
    fn create_index(&self, table: &Table, name: &str, all: &[&Column], unique: bool) -> String {
        let columns = &all[..all.len().min(MOST_INDEXED_COLUMNS)];
        let bytes = |column: &Column| match column.holds {
            Holds::Text { characters, .. } => characters.saturating_mul(4),
            Holds::Bytes { .. } if column.declared.ends_with("blob") => usize::MAX,
            Holds::Bytes { most, .. } => most,
            _ => FIXED_BYTES,
        };
        let is_whole = columns.len() == all.len()
            && columns.iter().fold(0, |sum, column| bytes(column).saturating_add(sum)) <= KEY_BYTES;
        let share = (KEY_BYTES / columns.len()).min(KEY_BYTES / 4);
        let part = |column: &&Column| match is_whole || bytes(column) <= share {
            true => self.quote(&column.name),
            false => format!("{}({})", self.quote(&column.name), share / 4),
        };
        let kind = if unique && is_whole { "UNIQUE INDEX" } else { "INDEX" };
        let parts: Vec<_> = columns.iter().map(part).collect();
        format!("CREATE {kind} {} ON {} ({})", self.quote(name), self.quote(&table.name), parts.join(", "))
    }

    fn drop_index(&self, table: &str, name: &str) -> String {
        format!("DROP INDEX {} ON {}", self.quote(name), self.quote(table))
    }
}
