//! What a difference means, how it is shown, and the SQL by which a person can repair it. No I/O.

use millrace_connector::VerifiedTable;
use millrace_model::{
    Fault, FaultCode, Result, Value,
    compare::{Difference, End},
    printable, quote_identifier, quote_literal, shown,
};
use millrace_rules::Expression;
use serde_json::{Map, Value as Json};

use super::spool::decode;
use crate::{
    Sql,
    schema::TableRecord,
    write::{Cells, WritePlan},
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
    pub plan: &'a WritePlan,
    pub verified: &'a VerifiedTable,
    filter: Option<Expression>,
}

fn as_values(texts: &[Option<String>]) -> Vec<Value<'_>> {
    texts.iter().map(|text| text.as_ref().map_or(Value::Null, |text| Value::Text(text.as_bytes()))).collect()
}

fn unfit(why: &str) -> Fault {
    Fault::new(FaultCode::InvalidRequest, format!("where: {why}"), "Correct the condition.")
}

/// The statement with its values in its text.
fn spelled_out(plan: &WritePlan, Sql { text, values }: Sql) -> String {
    let mut out = String::new();
    let mut values = values.iter();
    let mut is_quoted = false;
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
    pub(crate) fn new(
        plan: &'a WritePlan,
        verified: &'a VerifiedTable,
        record: &TableRecord,
        filter: Option<&str>,
    ) -> Result<Self> {
        let mut resolve = |wanted: &str| {
            let found = verified
                .compared
                .columns
                .iter()
                .position(|name| name == wanted)
                .zip(record.column(wanted).map(|column| column.meaning));
            found.ok_or_else(|| format!("{} is sent with no column {wanted:?}", plan.schema.name))
        };
        let filter =
            filter.map(|text| Expression::compile(text, true, &mut resolve)).transpose().map_err(|why| unfit(&why))?;
        Ok(Self { plan, verified, filter })
    }

    /// The row's values as the source would write them.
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
        let VerifiedTable { omissions, takes_updates, .. } = self.verified;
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
            let values = self.plan.schema.columns.iter().zip(as_values(&texts));
            values.map(|(column, value)| (column.name.clone(), shown(value, column.type_id, LONGEST_VALUE))).collect()
        };
        let source = pair.source.as_ref().map(named);
        let destination = pair.destination.as_ref().map(named);
        let mut key = source.clone().or(destination.clone()).unwrap_or_default();
        let key_names = &self.verified.compared.key;
        key.retain(|name, _| key_names.is_empty() || key_names.contains(name));
        Difference {
            stream: String::new(),
            table: self.plan.schema.name.to_string(),
            op: pair.op().0.into(),
            key,
            source,
            destination,
        }
    }

    /// The statement that repairs `end`, with its rank: deletes go first, which frees their unique values.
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
        let VerifiedTable { table, compared, .. } = self.verified;
        let Some(names) = &compared.source_columns else {
            return printable(&format!(
                "-- A rule filters or transforms {}, so its source's rows cannot be told.",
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
            _ => joined(pairs(had, &key_columns(self.verified)), " = ", " AND "),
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

/// The positions of the key's columns, ascending.
pub(crate) fn key_columns(VerifiedTable { compared, .. }: &VerifiedTable) -> Vec<usize> {
    (0..compared.columns.len()).filter(|at| compared.key.contains(&compared.columns[*at])).collect()
}
