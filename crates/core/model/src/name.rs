//! Table names, and the patterns that select them.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::binding::Binding;

pub fn quote_identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A string literal as standard SQL writes it, where a backslash is no escape.
pub fn quote_literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// The text as one word of a shell command that users are told to run.
pub fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-/:@".contains(c));
    if is_plain { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub name: String,
}

impl TableName {
    pub fn new(schema: impl Into<String>, name: impl Into<String>) -> Self {
        Self { schema: schema.into(), name: name.into() }
    }

    pub fn sql(&self) -> String {
        format!("{}.{}", quote_identifier(&self.schema), quote_identifier(&self.name))
    }

    /// The name as one word of a shell command that users are told to run.
    pub fn shell_word(&self) -> String {
        shell_word(&self.to_string())
    }
}

/// Quoted only where needed; the result is also a pattern for exactly this table.
impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |part: &str| {
            let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
            if part.chars().all(plain) { part.to_owned() } else { quote_identifier(part) }
        };
        write!(f, "{}.{}", show(&self.schema), show(&self.name))
    }
}

/// A source table. It is followed by `id`, which a rename does not change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableRef {
    pub id: u32,
    pub name: TableName,
    /// The tables of which this is a partition.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ancestors: Vec<TableName>,
    /// The tables that it inherits from, directly or not, without being a partition.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inherits: Vec<TableName>,
    /// The table's rule, in the subscription that this reference belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub binding: Option<Arc<Binding>>,
}

impl TableRef {
    pub fn named(id: u32, name: TableName) -> Self {
        Self { id, name, ancestors: Vec::new(), inherits: Vec::new(), binding: None }
    }

    /// The tables whose queries show its rows.
    pub fn parents(&self) -> impl Iterator<Item = &TableName> {
        self.ancestors.iter().chain(&self.inherits)
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Exact(String),
    Wild(WildMatch),
}

impl Part {
    fn matches(&self, text: &str) -> bool {
        match self {
            Part::Exact(exact) => exact == text,
            Part::Wild(wild) => wild.matches(text),
        }
    }

    /// As a pattern of SQL's LIKE.
    fn like(&self) -> String {
        let escaped = |text: &str| text.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_");
        match self {
            Part::Exact(exact) => escaped(exact),
            Part::Wild(wild) => escaped(&wild.to_string()).replace('*', "%").replace('?', "_"),
        }
    }

    /// Reads one part and returns what follows it.
    fn take(text: &str) -> Result<(Part, &str), &'static str> {
        let Some(mut rest) = text.strip_prefix('"') else {
            let (word, rest) = text.split_at(text.find('.').unwrap_or(text.len()));
            let word = word.trim();
            if word.is_empty() {
                return Err("a name is missing");
            }
            if word.contains([',', '"']) || word.contains(char::is_whitespace) {
                return Err("list patterns one by one, and put a name with spaces or commas in double quotes");
            }
            return Ok((Part::Wild(WildMatch::new(&word.to_ascii_lowercase())), rest));
        };
        let mut name = String::new();
        loop {
            let (inside, after) = rest.split_once('"').ok_or("a double quote is not closed")?;
            name.push_str(inside);
            match after.strip_prefix('"') {
                Some(more) => (name, rest) = (name + "\"", more),
                None => return Ok((Part::Exact(name), after)),
            }
        }
    }
}

/// `schema.table` with `*` and `?`. As in SQL, a part is folded to lower case unless it is quoted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    text: String,
    schema: Part,
    table: Part,
}

impl Pattern {
    const LONGEST: usize = 300;

    pub fn matches_name(&self, name: &TableName) -> bool {
        self.schema.matches(&name.schema) && self.table.matches(&name.name)
    }

    /// A pattern for a partitioned table takes in its partitions.
    pub fn matches(&self, table: &TableRef) -> bool {
        self.matches_name(&table.name) || table.ancestors.iter().any(|name| self.matches_name(name))
    }

    /// A rule also holds for the tables that inherit from its own.
    pub fn reaches(&self, table: &TableRef) -> bool {
        self.matches_name(&table.name) || table.parents().any(|name| self.matches_name(name))
    }

    /// Whether the pattern is this very name, without wildcards.
    pub fn names(&self, name: &TableName) -> bool {
        self.matches_name(name) && self.exactness().0
    }

    /// For the schema and for the table, as patterns of SQL's LIKE.
    pub fn like(&self) -> [String; 2] {
        [self.schema.like(), self.table.like()]
    }

    /// Greater for a pattern without wildcards, and then for one with more other characters.
    pub fn exactness(&self) -> (bool, usize) {
        let wildcards =
            |part: &Part| if let Part::Wild(wild) = part { wild.to_string().matches(['*', '?']).count() } else { 0 };
        let wildcards = wildcards(&self.schema) + wildcards(&self.table);
        (wildcards == 0, self.like().concat().len() - wildcards)
    }

    fn covers_schema(&self, schema: &str) -> bool {
        self.schema.matches(schema) && self.table == Part::Wild(WildMatch::new("*"))
    }

    fn parts(text: &str) -> Result<(Part, Part), &'static str> {
        let (first, rest) = Part::take(text)?;
        if rest.is_empty() {
            let schema = if text == "*" { first.clone() } else { Part::Exact("public".into()) };
            return Ok((schema, first));
        }
        match Part::take(rest.strip_prefix('.').ok_or("a dot must follow the closing quote")?)? {
            (second, "") => Ok((first, second)),
            _ => Err("it has more than two parts; put a name with a dot in double quotes"),
        }
    }
}

impl Eq for Pattern {}

impl Ord for Pattern {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.text.cmp(&other.text)
    }
}

impl PartialOrd for Pattern {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.len() > Self::LONGEST {
            return Err(format!("a table pattern has at most {} bytes", Self::LONGEST));
        }
        if text.contains('\0') {
            return Err("a table pattern cannot hold a NUL character".into());
        }
        let (schema, table) = Self::parts(text)
            .map_err(|why| format!("{text:?} is not a table pattern such as public.orders or sales.*: {why}"))?;
        Ok(Self { text: text.to_owned(), schema, table })
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> String {
        pattern.text
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// `TABLE.COLUMN`, where both may have wildcards.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ColumnPattern {
    text: String,
    table: Pattern,
    column: Part,
}

impl ColumnPattern {
    pub fn matches(&self, table: &TableRef, column: &str) -> bool {
        self.table.reaches(table) && self.column.matches(column)
    }
}

impl FromStr for ColumnPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A dot may also stand within quotes.
        let split_at = |(dot, _): (usize, &str)| match Part::take(&text[dot + 1..]) {
            Ok((column, "")) => Some(Self { text: text.into(), table: text[..dot].parse().ok()?, column }),
            _ => None,
        };
        let found = text.rmatch_indices('.').filter(|_| text.len() <= 2 * Pattern::LONGEST).find_map(split_at);
        found.ok_or_else(|| "write a column with its table, as in public.customers.phone".into())
    }
}

impl TryFrom<String> for ColumnPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ColumnPattern> for String {
    fn from(pattern: ColumnPattern) -> String {
        pattern.text
    }
}

impl fmt::Display for ColumnPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Where a table goes: `schema.table`, or `schema.*` to keep its own name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Target {
    schema: String,
    name: Option<String>,
}

impl Target {
    pub fn of(&self, source_name: &TableName) -> TableName {
        TableName::new(&self.schema, self.name.as_ref().unwrap_or(&source_name.name))
    }

    pub(crate) fn schema_only(self) -> Self {
        Self { name: None, ..self }
    }
}

impl TryFrom<String> for Target {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let Pattern { schema, table, .. } = text.parse()?;
        let plain = |part: &Part| match part {
            Part::Exact(name) => Some(name.clone()),
            Part::Wild(wild) => Some(wild.to_string()).filter(|name| !name.contains(['*', '?'])),
        };
        let fits = |name: &String| (1..=63).contains(&name.len());
        match (plain(&schema).filter(|schema| fits(schema) && schema != "millrace"), plain(&table)) {
            (Some(schema), name) if name.as_ref().map_or(table.like() == "%", fits) => Ok(Self { schema, name }),
            _ => Err(format!("{text:?} is no target: write sales.orders or sales.*, with names of at most 63 bytes")),
        }
    }
}

impl From<Target> for String {
    fn from(target: Target) -> String {
        match target.name {
            Some(name) => TableName::new(target.schema, name).to_string(),
            None => TableName::new(target.schema, "").to_string() + "*",
        }
    }
}

/// Which tables a subscription takes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    /// `None` stands for every user table.
    pub tables: Option<Vec<Pattern>>,
    pub exclude: Vec<Pattern>,
}

impl Selection {
    pub fn selects(&self, table: &TableRef) -> bool {
        self.holds(|pattern| pattern.matches(table))
    }

    /// Whether the schema is taken as a whole, so that its types and sequences belong too.
    pub fn covers_schema(&self, schema: &str) -> bool {
        self.holds(|pattern| pattern.covers_schema(schema))
    }

    /// Whether every schema is taken, but for exceptions, so that what belongs to no schema is too.
    pub fn covers_database(&self) -> bool {
        self.tables.as_ref().is_none_or(|patterns| patterns.iter().any(|pattern| pattern.like() == ["%", "%"]))
    }

    fn holds(&self, test: impl Fn(&Pattern) -> bool) -> bool {
        self.tables.as_ref().is_none_or(|patterns| patterns.iter().any(&test)) && !self.exclude.iter().any(&test)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Topic(String);

impl Topic {
    pub fn allows(c: char) -> bool {
        c.is_ascii_alphanumeric() || "._-".contains(c)
    }

    /// Where the consumers of this topic ask for things.
    pub fn requests(&self) -> String {
        format!("{self}.requests")
    }
}

impl TryFrom<String> for Topic {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let is_valid = name.len() <= 200 && name.chars().all(Self::allows) && !name.trim_matches('.').is_empty();
        is_valid.then_some(Self(name)).ok_or("a topic's name has 1 to 200 of the characters a-z, A-Z, 0-9, ., _ and -")
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, schema: &str, name: &str) -> bool {
        pattern.parse::<Pattern>().unwrap().matches_name(&TableName::new(schema, name))
    }

    #[test]
    fn patterns_follow_sql_for_case_and_quotes() {
        assert!(matches("Public.Orders", "public", "orders"));
        assert!(!matches("public.Orders", "public", "Orders"));
        assert!(matches("public.\"Orders\"", "public", "Orders"));
        assert!(matches("orders", "public", "orders"));
        assert!(!matches("orders", "sales", "orders"));
        assert!(matches("*", "sales", "orders"));
        assert!(!matches("shop_a.*", "shopxa", "orders"));
        assert!(!matches("public.\"a*\"", "public", "ab"));
    }

    #[test]
    fn a_shown_name_selects_just_that_table() {
        for (schema, name) in [("a.b", "c"), ("a", "b.c"), ("public", "it's \"odd\" *")] {
            assert!(matches(&TableName::new(schema, name).to_string(), schema, name));
        }
        assert!(!matches(&TableName::new("a.b", "c").to_string(), "a", "b.c"));
    }

    #[test]
    fn only_wildcards_stay_wild_in_sql() {
        assert_eq!("a_?.\"*%\\\"".parse::<Pattern>().unwrap().like(), [r"a\__", r"*\%\\"]);
    }

    #[test]
    fn malformed_patterns_are_refused() {
        for text in ["", "a.", "a.b.c", "\"a", "a,b", "\"a\"b", &"x".repeat(301)] {
            assert!(text.parse::<Pattern>().is_err(), "{text}");
        }
    }
}
