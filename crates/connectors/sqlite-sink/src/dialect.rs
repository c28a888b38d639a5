//! SQLite's SQL and its type map. No I/O.

use millrace_model::{quote_identifier, quote_literal};
use millrace_sql_sink::{Cell, Column, Declared, Dialect, Holds, SentType, Syntax, Table, Wanted};
use millrace_types::DataType;
use sqlparser::{
    dialect::SQLiteDialect,
    tokenizer::{Token, Tokenizer},
};

pub(crate) struct Sqlite;

const SYNTAX: Syntax = Syntax {
    // The snapshot is taken by the first read.
    begin_snapshot: "BEGIN; SELECT count(*) FROM sqlite_schema",
    script_settings: "PRAGMA defer_foreign_keys = ON;",
    insert: "INSERT OR ABORT",
    update: "UPDATE OR ABORT",
    same: " IS ",
    table_options: "",
    long_text: "TEXT",
    most_bound: Some(4000),
    alters_in_transaction: true,
    folds_names: true,
};

/// The first of these keywords that the SQL has outside of quotes.
fn keyword(sql: &str, wanted: &[&'static str]) -> Result<Option<&'static str>, String> {
    let tokens = Tokenizer::new(&SQLiteDialect {}, sql).tokenize().map_err(|error| error.to_string())?;
    let is_keyword = |token: &Token, wanted: &str| matches!(token, Token::Word(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(wanted));
    Ok(wanted.iter().copied().find(|wanted| tokens.iter().any(|token| is_keyword(token, wanted))))
}

impl Dialect for Sqlite {
    fn syntax(&self) -> &Syntax {
        &SYNTAX
    }

    fn transaction(&self, _: Option<&str>) -> [String; 3] {
        ["BEGIN IMMEDIATE; PRAGMA defer_foreign_keys = ON", "COMMIT", "ROLLBACK"].map(Into::into)
    }

    fn quote(&self, name: &str) -> String {
        quote_identifier(name)
    }

    fn constant(&self, value: &Cell<'_>, out: &mut String) {
        out.push_str(&match value {
            Cell::Null => "NULL".into(),
            Cell::Float(number) if number.is_infinite() => format!("{}e999", number.signum()),
            Cell::Text(text) => quote_literal(text),
            Cell::Bytes(bytes) => format!("X'{}'", hex::encode(bytes)),
            Cell::Int(_) | Cell::Float(_) | Cell::Decimal(_) => value.show(),
        });
    }

    fn exactly(&self, column: &str) -> String {
        format!("{column} COLLATE BINARY")
    }

    fn as_integer(&self, column: &str, source: Option<SentType>) -> String {
        if source.is_some_and(|source| source.data_type == DataType::Numeric) {
            format!("CAST({column} AS INTEGER)")
        } else {
            column.into()
        }
    }

    fn only_one(&self, table: &str) -> (String, &'static str) {
        (format!("_rowid_ = (SELECT _rowid_ FROM {table} WHERE "), " LIMIT 1)")
    }

    fn or_update(&self, key: &[&str], columns: &[&str]) -> String {
        let assignments: Vec<_> = columns.iter().map(|name| format!("{name} = excluded.{name}")).collect();
        format!(" ON CONFLICT ({}) DO UPDATE SET {}", key.join(", "), assignments.join(", "))
    }

    fn foreign_keys(&self, enforced: bool) -> String {
        format!("PRAGMA foreign_keys = {}", u8::from(enforced))
    }

    /// ATTACH and VACUUM reach other files. The others would keep the SQL from committing with its checkpoint.
    fn objection(&self, sql: &str) -> Option<String> {
        let is_end_harmless = keyword(sql, &["TRIGGER", "CASE"]).is_ok_and(|found| found.is_some());
        let refused = &["END", "ATTACH", "VACUUM", "PRAGMA", "COMMIT", "ROLLBACK"][usize::from(is_end_harmless)..];
        keyword(sql, refused).map_or_else(Some, |found| Some(format!("it has {}", found?)))
    }

    fn types(&self, columns: &[Wanted]) -> Vec<String> {
        let kind = |column: &Wanted| match SentType::of(&column.base).data_type {
            DataType::Boolean | DataType::Int2 | DataType::Int4 | DataType::Int8 | DataType::Oid => "INTEGER",
            DataType::Float4 | DataType::Float8 => "REAL",
            DataType::Bytes => "BLOB",
            _ => "TEXT",
        };
        columns.iter().map(kind).map(Into::into).collect()
    }

    /// By SQLite's rules for a column's affinity, in their order.
    fn holds(&self, declared: &str) -> Holds {
        let has = |words: &[&str]| words.iter().any(|word| declared.to_uppercase().contains(word));
        match declared {
            _ if has(&["INT"]) => Holds::Anything { numeric: true },
            _ if has(&["CHAR", "CLOB", "TEXT"]) => {
                Holds::Text { characters: usize::MAX, bytes: usize::MAX, trims: false }
            }
            _ if has(&["BLOB"]) || declared.is_empty() => Holds::Anything { numeric: false },
            _ if has(&["REAL", "FLOA", "DOUB"]) => Holds::Float { single: false, scale: None, infinite: true },
            _ => Holds::Anything { numeric: true },
        }
    }

    /// Each change of NOT NULL would mean recreating the table.
    fn declares_not_null(&self, is_key: bool) -> bool {
        is_key
    }

    /// SQLite alters neither a type nor a key, so the table is recreated.
    fn reshape(&self, table: &Table, columns: &[Declared], key: Option<&[String]>) -> Result<Vec<String>, String> {
        const LOST_KEYWORDS: [&str; 8] =
            ["REFERENCES", "CHECK", "UNIQUE", "COLLATE", "AS", "WITHOUT", "STRICT", "AUTOINCREMENT"];
        let Some((create_table, others)) = table.definitions.split_first() else { return Ok(Vec::new()) };
        if let Some(word) = keyword(create_table, &LOST_KEYWORDS)? {
            return Err(format!("making it anew would lose the {word} in its definition"));
        }
        let definition = |had: &Column| {
            let same = Declared { name: had.name.clone(), kind: None, not_null: had.not_null };
            let wanted = columns
                .iter()
                .find(|wanted| table.column(&wanted.name).is_some_and(|existing| existing.name == had.name));
            let default = had.default.as_ref().map(|default| format!(" DEFAULT ({default})"));
            wanted.unwrap_or(&same).definition(self, &had.declared) + &default.unwrap_or_default()
        };
        let mut parts: Vec<_> = table.columns.iter().map(definition).collect();
        parts.extend(
            Some(key.unwrap_or(table.key()))
                .filter(|key| !key.is_empty())
                .map(|key| format!("PRIMARY KEY ({})", self.list(key))),
        );
        let name = self.quote(&table.name);
        // Under the newer rules, a view of the table would make the rename fail.
        let anew = format!(
            "CREATE TABLE millrace_done_anew ({}); INSERT INTO millrace_done_anew SELECT * FROM {name}; DROP TABLE {name};
             PRAGMA legacy_alter_table = ON; ALTER TABLE millrace_done_anew RENAME TO {name}; PRAGMA legacy_alter_table = OFF",
            parts.join(", ")
        );
        Ok([anew].into_iter().chain(others.iter().cloned()).collect())
    }

    fn create_index(&self, table: &Table, name: &str, columns: &[&Column], unique: bool) -> String {
        let kind = if unique { "UNIQUE INDEX" } else { "INDEX" };
        let columns: Vec<_> = columns.iter().map(|column| column.name.clone()).collect();
        format!("CREATE {kind} {} ON {} ({})", self.quote(name), self.quote(&table.name), self.list(&columns))
    }

    fn drop_index(&self, _: &str, name: &str) -> String {
        format!("DROP INDEX {}", self.quote(name))
    }
}
