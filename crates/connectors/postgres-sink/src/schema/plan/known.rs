//! What a stream has been told of the source's objects, and so what they are called at the destination.

use std::collections::{BTreeMap, BTreeSet};

use millrace_model::{
    Position, TableName, quote_identifier,
    schema::{Key, Kind, Object, SequenceValue, Table},
};
use millrace_postgres_client::sql::literal;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    Present,
    /// To be created once its tables have their rows.
    Pending,
    /// Pending too, but its definition may use a name that has changed since.
    Outdated,
    /// Dropped at the source or no longer selected, and still at the destination.
    Kept,
    /// The destination refused it, or was not to have it.
    Absent,
}

impl State {
    pub(crate) fn replace(&mut self, from: State, to: State) {
        if *self == from {
            *self = to;
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub object: Object,
    pub state: State,
    /// The position at which the object came to be as it is.
    pub since: Position,
    /// The object's name at the destination, if a rename was ignored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_name: Option<TableName>,
    /// A table that has rows or columns which the source has dropped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub holds_more: bool,
    /// The untrusted role whose code the object calls, so that it is judged again if it is made later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspect: Option<String>,
    /// The last value that a sequence was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub value: Option<SequenceValue>,
}

/// The records that one piece of work needs.
#[derive(Default)]
pub(crate) struct Known {
    records: BTreeMap<Key, Record>,
    parts: BTreeMap<Key, BTreeSet<Key>>,
    unsaved: BTreeSet<Key>,
}

impl Known {
    /// Takes in what is stored, unless it is here already.
    pub(crate) fn fetched(&mut self, record: Record) {
        let key = record.object.key;
        if !self.records.contains_key(&key) && !self.unsaved.contains(&key) {
            self.put(record);
            self.unsaved.remove(&key);
        }
    }

    pub(crate) fn get(&self, key: Key) -> Option<&Record> {
        self.records.get(&key)
    }

    pub(crate) fn object(&self, key: Key) -> Option<&Object> {
        self.get(key).map(|record| &record.object)
    }

    pub(crate) fn state(&self, key: Key) -> Option<State> {
        self.get(key).map(|record| record.state)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Record> + Clone {
        self.records.values()
    }

    pub(crate) fn default_grants(&self) -> impl Iterator<Item = &Record> {
        const CATALOG: u32 = 826;
        self.records.range(Key(CATALOG, 0, 0)..Key(CATALOG + 1, 0, 0)).map(|(_, record)| record)
    }

    pub(crate) fn parts(&self, whole: Key) -> impl Iterator<Item = &Record> {
        self.parts.get(&whole).into_iter().flatten().filter_map(|key| self.get(*key))
    }

    /// The parts of `whole`, and their parts.
    pub(crate) fn all_parts(&self, whole: Key) -> Vec<Key> {
        let direct_parts = self.parts(whole).map(|part| part.object.key);
        direct_parts.flat_map(|key| self.parts(key).map(|part| part.object.key).chain([key])).collect()
    }

    pub(crate) fn put(&mut self, record: Record) {
        let key = record.object.key;
        self.remove(key);
        if let Some(whole) = record.object.whole {
            self.parts.entry(whole).or_default().insert(key);
        }
        self.records.insert(key, record);
    }

    pub(crate) fn edit(&mut self, key: Key, change: impl FnOnce(&mut Record)) {
        if let Some(mut record) = self.get(key).cloned() {
            change(&mut record);
            self.put(record);
        }
    }

    pub(crate) fn remove(&mut self, key: Key) -> Option<Record> {
        self.unsaved.insert(key);
        let record = self.records.remove(&key)?;
        if let Some(parts) = record.object.whole.and_then(|whole| self.parts.get_mut(&whole)) {
            parts.remove(&key);
        }
        Some(record)
    }

    /// What has changed since the last call; `None` for a record that has gone.
    pub(crate) fn take_unsaved(&mut self) -> Vec<(Key, Option<&Record>)> {
        std::mem::take(&mut self.unsaved).into_iter().map(|key| (key, self.records.get(&key))).collect()
    }

    pub(crate) fn whole(&self, object: &Object) -> Option<&Object> {
        self.object(object.whole?)
    }

    /// The table that the object is, or is a part of.
    pub(crate) fn table_of<'a>(&'a self, object: &'a Object) -> Option<&'a Table> {
        std::iter::successors(Some(object), |part| self.whole(part)).take(3).find_map(Object::table)
    }

    pub(crate) fn schema_name<'a>(&'a self, object: &'a Object) -> &'a str {
        match (&object.schema, self.whole(object)) {
            (Some(schema), _) => self.object(schema.key()).map_or(&schema.name, |recorded| &recorded.name),
            (None, Some(whole)) => self.schema_name(whole),
            (None, None) => "",
        }
    }

    pub(crate) fn table_name(&self, object: &Object) -> TableName {
        TableName::new(self.schema_name(object), &object.name)
    }

    /// The object's name in SQL: with its schema, unless it belongs to a table or to no schema.
    pub(crate) fn name(&self, object: &Object) -> String {
        if has_qualified_name(object.kind) {
            self.table_name(object).sql() + &object.signature
        } else {
            quote_identifier(&object.name)
        }
    }

    pub(crate) fn whole_name(&self, object: &Object) -> String {
        self.whole(object).map(|whole| self.name(whole)).unwrap_or_default()
    }

    /// A name that no two objects can share.
    pub(crate) fn address(&self, object: &Object) -> String {
        match object.whole.filter(|_| !has_qualified_name(object.kind)) {
            Some(whole) => format!("{} {} of {whole}", word(object.kind), self.name(object)),
            None if object.kind == Kind::Schema || object.kind == Kind::Extension => self.subject(object),
            None => self.name(object),
        }
    }

    /// The object as COMMENT ON names it.
    pub(crate) fn subject(&self, object: &Object) -> String {
        let word = word(object.kind);
        let name = self.name(object);
        let whole = self.whole_name(object);
        match object.kind {
            Kind::Column => format!("{word} {whole}.{name}"),
            Kind::DomainCheck => format!("{word} {name} ON DOMAIN {whole}"),
            Kind::Constraint | Kind::ForeignKey | Kind::Trigger | Kind::Rule | Kind::Policy => {
                format!("{word} {name} ON {whole}")
            }
            _ => format!("{word} {name}"),
        }
    }

    /// The start of a statement that alters what the object is a part of.
    pub(crate) fn alter_whole(&self, object: &Object) -> String {
        format!("ALTER {} {}", self.whole(object).map_or("TABLE", |whole| word(whole.kind)), self.whole_name(object))
    }

    /// The condition that the destination has the object, for kinds that have a name.
    pub(crate) fn exists(&self, object: &Object) -> Option<String> {
        let name = literal(&self.name(object));
        let bare_name = literal(&object.name);
        let whole = literal(&self.whole_name(object));
        let found_by = |function: &str| format!("{function}({name}) IS NOT NULL");
        let listed = |catalog: &str, test: String| format!("EXISTS (SELECT FROM {catalog} WHERE {test})");
        let in_table =
            |catalog, table, name| listed(catalog, format!("{table} = to_regclass({whole}) AND {name} = {bare_name}"));
        let in_schema = |catalog, prefix| {
            let schema = literal(&quote_identifier(self.schema_name(object)));
            listed(catalog, format!("{prefix}namespace = to_regnamespace({schema}) AND {prefix}name = {bare_name}"))
        };
        Some(match object.kind {
            Kind::Schema => found_by("to_regnamespace"),
            Kind::Collation => found_by("to_regcollation"),
            Kind::Type | Kind::Domain | Kind::Composite => {
                listed("pg_type", format!("oid = to_regtype({name}) AND (typcategory <> 'A' OR typtype = 'd')"))
            }
            Kind::Function => {
                let schema = literal(self.schema_name(object));
                let signature = literal(&object.signature);
                // to_regprocedure fails if an argument's type is missing.
                let test = format!(
                    "nspname = {schema} AND proname = {bare_name} AND format('(%s)', oidvectortypes(proargtypes)) = {signature}"
                );
                listed("pg_proc JOIN pg_namespace n ON n.oid = pronamespace", test)
            }
            Kind::Table | Kind::View | Kind::MaterializedView | Kind::Sequence => found_by("to_regclass"),
            Kind::Index => {
                listed("pg_index", format!("indexrelid = to_regclass({name}) AND indrelid = to_regclass({whole})"))
            }
            Kind::Extension => listed("pg_extension", format!("extname = {bare_name}")),
            Kind::Dictionary => in_schema("pg_ts_dict", "dict"),
            Kind::Configuration => in_schema("pg_ts_config", "cfg"),
            Kind::Statistics => in_schema("pg_statistic_ext", "stx"),
            Kind::Column => self.column_where(object, "true"),
            Kind::Constraint | Kind::ForeignKey => in_table("pg_constraint", "conrelid", "conname"),
            Kind::DomainCheck => {
                listed("pg_constraint", format!("contypid = to_regtype({whole}) AND conname = {bare_name}"))
            }
            Kind::Trigger => in_table("pg_trigger", "tgrelid", "tgname"),
            Kind::Rule => in_table("pg_rewrite", "ev_class", "rulename"),
            Kind::Policy => in_table("pg_policy", "polrelid", "polname"),
            _ => return None,
        })
    }

    /// The condition that the destination has this column, and that its row in `pg_attribute` passes `test`.
    pub(crate) fn column_where(&self, column: &Object, test: &str) -> String {
        let table = literal(&self.whole_name(column));
        let name = literal(&column.name);
        format!(
            "EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass({table}) AND attname = {name} AND {test})"
        )
    }
}

pub(crate) fn has_qualified_name(kind: Kind) -> bool {
    use Kind::*;
    matches!(kind, Collation | Dictionary | Configuration | Type | Domain | Composite | Function)
        || matches!(kind, Table | View | MaterializedView | Sequence | Index | Statistics)
}

/// What SQL calls this kind of object after ALTER, DROP and COMMENT ON.
pub(crate) fn word(kind: Kind) -> &'static str {
    match kind {
        Kind::Schema => "SCHEMA",
        Kind::Extension => "EXTENSION",
        Kind::Collation => "COLLATION",
        Kind::Dictionary => "TEXT SEARCH DICTIONARY",
        Kind::Configuration => "TEXT SEARCH CONFIGURATION",
        Kind::Type | Kind::Composite => "TYPE",
        Kind::Domain => "DOMAIN",
        Kind::Function => "ROUTINE",
        Kind::Table => "TABLE",
        Kind::Column => "COLUMN",
        Kind::Sequence => "SEQUENCE",
        Kind::Constraint | Kind::ForeignKey | Kind::DomainCheck => "CONSTRAINT",
        Kind::Index => "INDEX",
        Kind::Statistics => "STATISTICS",
        Kind::View => "VIEW",
        Kind::MaterializedView => "MATERIALIZED VIEW",
        Kind::Trigger => "TRIGGER",
        Kind::Rule => "RULE",
        Kind::Policy => "POLICY",
        Kind::Default => "DEFAULT",
        Kind::Ownership => "THE OWNER OF",
        Kind::Place | Kind::IndexPlace => "THE PARENT OF",
        Kind::Contents => "THE ROWS OF",
        Kind::DefaultGrants => "THE DEFAULT PRIVILEGES OF",
        Kind::Other => "",
    }
}
