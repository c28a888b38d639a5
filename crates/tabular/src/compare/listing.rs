//! What a difference means, how it is shown, and the SQL by which a person can mend it. No I/O.

use millrace_model::{
    Fault, Result, Value,
    compare::{Difference, End},
    printable, quote_identifier, quote_literal, shown,
};
use millrace_rules::Expression;
use millrace_schedule::Examined;
use serde_json::{Map, Value as Json};

use super::spool::decode;
use crate::{
    Sql,
    schema::Form,
    write::{Cells, Plan},
};

const LONGEST_VALUE: usize = 1000;

/// A row of each end. Not both are missing.
pub(crate) struct Pair<'a> {
    pub source: Option<Cells<'a>>,
    pub destination: Option<Cells<'a>>,
}

impl<'a> Pair<'a> {
    pub(crate) fn new([source, destination]: &'a [Vec<u8>; 2]) -> Self {
        let row = |bytes: &'a Vec<u8>| (!bytes.is_empty()).then(|| decode(bytes));
        Self { source: row(source), destination: row(destination) }
    }

    /// What the destination needs, and its place among the counts.
    pub(crate) fn op(&self) -> (&'static str, usize) {
        match (&self.source, &self.destination) {
            (_, None) => ("insert", 0),
            (Some(_), Some(_)) => ("update", 1),
            (None, _) => ("delete", 2),
        }
    }
}

pub(crate) struct Listing<'a> {
    pub plan: &'a Plan,
    pub examined: &'a Examined,
    filter: Option<Expression>,
}

fn as_values(texts: &[Option<String>]) -> Vec<Value<'_>> {
    texts.iter().map(|text| text.as_ref().map_or(Value::Null, |text| Value::Text(text.as_bytes()))).collect()
}

fn unfit(why: &str) -> Fault {
    Fault::blocked(format!("where: {why}"), "Correct the condition.")
}

/// The statement with its values in its text.
fn spelled_out(plan: &Plan, Sql { text, values }: Sql) -> String {
    let (mut out, mut values, mut is_quoted) = (String::new(), values.iter(), false);
    for c in text.chars() {
        is_quoted ^= c == '"';
        match (c == '?' && !is_quoted).then(|| values.next()).flatten() {
            Some(value) => plan.dialect.constant(value, &mut out),
            None => out.push(c),
        }
    }
    out + ";"
}

impl<'a> Listing<'a> {
    pub(crate) fn new(plan: &'a Plan, examined: &'a Examined, form: &Form, filter: Option<&str>) -> Result<Self> {
        let mut resolve = |wanted: &str| {
            let found = examined
                .compared
                .columns
                .iter()
                .position(|own| own == wanted)
                .zip(form.column(wanted).map(|own| own.meaning));
            found.ok_or_else(|| format!("{} is sent with no column {wanted:?}", plan.shape.name))
        };
        let filter =
            filter.map(|text| Expression::compile(text, true, &mut resolve)).transpose().map_err(|why| unfit(&why))?;
        Ok(Self { plan, examined, filter })
    }

    /// As the source would write them.
    fn texts(&self, row: &Cells<'_>) -> Vec<Option<String>> {
        self.plan
            .columns
            .iter()
            .zip(row)
            .map(|(column, cell)| column.as_ref()?.source.text_of(cell.as_ref()?))
            .collect()
    }

    /// False for what a rule leaves differing, and for rows that were not asked about.
    pub(crate) fn counts(&self, pair: &Pair<'_>) -> Result<bool> {
        let Examined { omissions, takes_updates, .. } = self.examined;
        let is_difference = [!omissions.lacks_rows, *takes_updates, !omissions.keeps_rows][pair.op().1];
        let Some(filter) = self.filter.as_ref().filter(|_| is_difference) else { return Ok(is_difference) };
        let holds = |row: &Option<Cells<'_>>| {
            row.as_ref().map_or(Ok(false), |row| filter.holds(&as_values(&self.texts(row)))).map_err(unfit)
        };
        Ok(holds(&pair.source)? || holds(&pair.destination)?)
    }

    pub(crate) fn difference(&self, pair: &Pair<'_>) -> Difference {
        let named = |row: &Cells<'_>| -> Map<String, Json> {
            let texts = self.texts(row);
            let values = self.plan.shape.columns.iter().zip(as_values(&texts));
            values.map(|(column, value)| (column.name.clone(), shown(value, column.type_id, LONGEST_VALUE))).collect()
        };
        let (source, destination) = (pair.source.as_ref().map(named), pair.destination.as_ref().map(named));
        let (mut key, own) = (source.clone().or(destination.clone()).unwrap_or_default(), &self.examined.compared.key);
        key.retain(|name, _| own.is_empty() || own.contains(name));
        Difference {
            stream: String::new(),
            table: self.plan.shape.name.to_string(),
            op: pair.op().0.into(),
            key,
            source,
            destination,
        }
    }

    /// With its rank: deletes go first, which frees their unique values.
    pub(crate) fn statement(&self, end: End, pair: &Pair<'_>) -> (i32, String) {
        let (wanted, had) =
            if end == End::Destination { (&pair.source, &pair.destination) } else { (&pair.destination, &pair.source) };
        let sql = match (end, wanted, had) {
            (End::Source, ..) => self.source_statement(wanted.as_ref(), had.as_ref()),
            (_, Some(wanted), Some(had)) => spelled_out(self.plan, self.plan.update(had, wanted)),
            (_, Some(wanted), None) => {
                spelled_out(self.plan, self.plan.inserts(std::slice::from_ref(wanted)).remove(0))
            }
            (_, None, had) => had.iter().map(|had| spelled_out(self.plan, self.plan.delete(had))).collect(),
        };
        (i32::from(wanted.is_some()) + i32::from(had.is_none()), sql)
    }

    fn source_statement(&self, wanted: Option<&Cells<'_>>, had: Option<&Cells<'_>>) -> String {
        let Examined { table, compared, .. } = self.examined;
        let Some(names) = &compared.source_columns else {
            return printable(&format!(
                "-- A rule filters or reshapes {}, so its source's rows cannot be told.",
                table.name
            ));
        };
        let constant = |text: &Option<String>| text.as_deref().map_or("NULL".into(), quote_literal);
        let pairs = |row: &Cells<'_>, columns: &[usize]| -> Vec<(String, String)> {
            let texts = self.texts(row);
            columns.iter().map(|at| (quote_identifier(&names[*at]), constant(&texts[*at]))).collect()
        };
        let joined = |pairs: Vec<(String, String)>, within: &str, between: &str| {
            pairs.iter().map(|(name, value)| format!("{name}{within}{value}")).collect::<Vec<_>>().join(between)
        };
        let table = table.name.sql();
        let finds = |had: &Cells<'_>| match &compared.key[..] {
            [] => format!(
                "ctid = (SELECT ctid FROM ONLY {table} WHERE {} LIMIT 1)",
                joined(pairs(had, &self.plan.written), " IS NOT DISTINCT FROM ", " AND ")
            ),
            _ => joined(pairs(had, &key_columns(self.examined)), " = ", " AND "),
        };
        match (wanted, had) {
            (Some(wanted), Some(had)) => {
                let changed: Vec<usize> =
                    self.plan.written.iter().copied().filter(|at| wanted[*at] != had[*at]).collect();
                format!(
                    "UPDATE ONLY {table} SET {} WHERE {};",
                    joined(pairs(wanted, &changed), " = ", ", "),
                    finds(had)
                )
            }
            (Some(wanted), None) => {
                let (names, values): (Vec<_>, Vec<_>) = pairs(wanted, &self.plan.written).into_iter().unzip();
                format!(
                    "INSERT INTO {table} ({}) OVERRIDING SYSTEM VALUE VALUES ({});",
                    names.join(", "),
                    values.join(", ")
                )
            }
            (None, had) => had.iter().map(|had| format!("DELETE FROM ONLY {table} WHERE {};", finds(had))).collect(),
        }
    }
}

/// Ascending.
pub(crate) fn key_columns(Examined { compared, .. }: &Examined) -> Vec<usize> {
    (0..compared.columns.len()).filter(|at| compared.key.contains(&compared.columns[*at])).collect()
}
