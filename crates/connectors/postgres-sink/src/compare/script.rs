//! The SQL by which a person can repair differences. No I/O.

use millrace_model::{compare::End, printable, quote_identifier};
use millrace_postgres_client::sql::{column_list, list, literal};

use super::{
    listing::{Pair, Values},
    sql::Pairing,
};

/// One table's statements.
pub(crate) struct Script<'a> {
    end: End,
    pairing: &'a Pairing<'a>,
    /// The table's name and columns at that end. `None` if the destination's rows do not tell the source's.
    names: Option<(String, &'a [String])>,
    /// How many tables lie above this table by foreign keys.
    depth: i32,
    is_referred_to: bool,
    deletes: Vec<String>,
    updates: Vec<String>,
    inserts: Vec<String>,
}

fn constant(value: &Option<String>) -> String {
    value.as_deref().map_or("NULL".into(), |text| literal(text).trim_start().to_owned())
}

pub(crate) const SETTINGS: &str =
    "SET LOCAL client_encoding = 'UTF8'; SET LOCAL lc_monetary = 'C'; SET CONSTRAINTS ALL DEFERRED;";

impl<'a> Script<'a> {
    /// The query for the table's depth, and for whether a foreign key refers to it.
    pub(crate) fn foreign_keys_sql(pairing: &Pairing<'_>) -> String {
        format!(
            "WITH RECURSIVE above (id, depth) AS (SELECT {id}::oid, 0 UNION SELECT confrelid, depth + 1 FROM above
                 JOIN pg_constraint ON conrelid = id AND contype = 'f' AND confrelid <> id WHERE depth < 100)
             SELECT max(depth), EXISTS (SELECT FROM pg_constraint WHERE confrelid = {id}) FROM above",
            id = pairing.table.id
        )
    }

    pub(crate) fn new(end: End, pairing: &'a Pairing<'a>, foreign_keys: &[String]) -> Self {
        let table = &pairing.verified.table;
        let compared = &pairing.verified.compared;
        let names = match end {
            End::Destination => Some((table.target().sql(), pairing.columns())),
            End::Source => compared.source_columns.as_deref().map(|columns| (table.name.sql(), columns)),
        };
        Self {
            end,
            pairing,
            names,
            depth: foreign_keys[0].parse().unwrap_or(0),
            is_referred_to: foreign_keys[1] == "t",
            deletes: Vec::new(),
            updates: Vec::new(),
            inserts: Vec::new(),
        }
    }

    fn only(&self, table: &str) -> String {
        if self.end == End::Destination { self.pairing.only.clone() } else { format!("ONLY {table}") }
    }

    /// The condition that finds this row, or one of its equals.
    fn finds(&self, table: &str, columns: &[String], row: &Values) -> String {
        let key = &self.pairing.verified.compared.key;
        let values = self.pairing.columns().iter().zip(columns).zip(row.iter().map(constant));
        if !key.is_empty() {
            let tests = values.filter(|((destination_column, _), _)| key.contains(destination_column));
            return list(tests.map(|((_, name), value)| format!("{} = {value}", quote_identifier(name))), " AND ");
        }
        let test = |((destination_column, name), value): ((&String, &String), String)| {
            let kind = self.pairing.table.column(destination_column).map_or("text", |column| &column.type_name);
            format!(" AND {}::text IS NOT DISTINCT FROM {value}::{kind}::text", quote_identifier(name))
        };
        format!(
            "(tableoid, ctid) = (SELECT tableoid, ctid FROM {} WHERE true{} LIMIT 1)",
            self.only(table),
            list(values.map(test), "")
        )
    }

    /// Returns the bytes that this adds.
    pub(crate) fn add(&mut self, Pair { source, destination, .. }: &Pair) -> usize {
        let Some((table, columns)) = self.names.clone() else { return 0 };
        let (list_of, sql) = match if self.end == End::Destination {
            (source, destination)
        } else {
            (destination, source)
        } {
            (Some(wanted), Some(had)) => {
                let values = columns.iter().zip(self.pairing.columns()).zip(wanted.iter().zip(had));
                let assign = |((name, destination_column), (value, _)): ((&String, &String), _)| {
                    let value =
                        if self.pairing.is_written(destination_column) { constant(value) } else { "DEFAULT".into() };
                    format!("{} = {value}", quote_identifier(name))
                };
                let assignments = list(values.filter(|(_, (wanted, had))| wanted != had).map(assign), ", ");
                let sql = format!(
                    "UPDATE {} SET {assignments} WHERE {};",
                    self.only(&table),
                    self.finds(&table, columns, had)
                );
                (&mut self.updates, sql)
            }
            (Some(wanted), None) => {
                let value = |(destination_column, value): (&String, _)| {
                    if self.pairing.is_written(destination_column) { constant(value) } else { "DEFAULT".into() }
                };
                (&mut self.inserts, format!("({})", list(self.pairing.columns().iter().zip(wanted).map(value), ", ")))
            }
            (None, had) => {
                let sql = had.as_ref().map_or("false".into(), |had| self.finds(&table, columns, had));
                (&mut self.deletes, sql)
            }
        };
        list_of.push_mut(sql).len()
    }

    /// The statements with their ranks: parents get their rows before their children, and lose them after. Other rows
    /// go first, which frees their unique values. Rows of one table may refer to each other, so they share a statement.
    pub(crate) fn finish(self) -> Vec<(i32, String)> {
        let Some((table, columns)) = &self.names else {
            return vec![(
                0,
                printable(&format!(
                    "-- A rule filters or transforms {}, so its source's rows cannot be told.",
                    self.pairing.verified.table.name
                )),
            )];
        };
        let per_statement = if self.pairing.verified.compared.key.is_empty() { 1 } else { usize::MAX };
        let only = self.only(table);
        let late = if self.is_referred_to { 1000 - self.depth } else { -1 };
        let deletes = self
            .deletes
            .chunks(per_statement)
            .map(|tests| (late, format!("DELETE FROM {only} WHERE {};", tests.join("\n    OR "))));
        let inserts = self.inserts.chunks(usize::MAX).map(|rows| {
            let rank = 3 * self.depth + if self.is_referred_to { 0 } else { 2 };
            (
                rank,
                format!(
                    "INSERT INTO {table}{} OVERRIDING SYSTEM VALUE VALUES\n    {};",
                    column_list(*columns),
                    rows.join(",\n    ")
                ),
            )
        });
        deletes.chain(inserts).chain(self.updates.iter().map(|sql| (3 * self.depth + 1, sql.clone()))).collect()
    }
}
