//! The statements for a table's rows. No I/O.

use super::plan::{Cells, Finder, WritePlan};
use crate::{Cell, Sql};

/// Larger statements are no faster.
const STATEMENT_BYTES: usize = 256 << 10;
/// Beyond this a list of keys is no longer looked up by the index, and a chain of ORs is too deep.
const MOST_KEYS: usize = 400;

fn given<'c>(row: &'c Cells<'c>, columns: &'c [usize]) -> impl Iterator<Item = &'c Cell<'c>> {
    columns.iter().map(|at| row[*at].as_ref().unwrap_or(&Cell::Null))
}

impl WritePlan {
    fn names(&self, columns: &[usize]) -> Vec<&str> {
        columns.iter().map(|at| self.column(*at).quoted.as_str()).collect()
    }

    /// The rows of each statement.
    fn statements<'r, 'c>(&self, rows: &'r [Cells<'c>], columns: &[usize], most: usize) -> Vec<&'r [Cells<'c>]> {
        let bound = self.dialect.syntax().most_bound.map_or(usize::MAX, |most| most / (2 * columns.len()).max(1));
        let most = most.min(bound).max(1);
        let mut all = Vec::new();
        let mut start = 0;
        let mut bytes = 0;
        for (at, row) in rows.iter().enumerate() {
            let row_bytes: usize = given(row, columns).map(Cell::size).sum();
            if at > start && (at - start == most || bytes + row_bytes > STATEMENT_BYTES) {
                all.push(&rows[start..at]);
                start = at;
                bytes = 0;
            }
            bytes += row_bytes;
        }
        all.extend(Some(&rows[start..]).filter(|rest| !rest.is_empty()));
        all
    }

    /// The condition that a row has these values. Unless it is `exact`, a collation may fold them.
    pub(crate) fn push_match(&self, sql: &mut Sql, columns: &[usize], row: &Cells<'_>, exact: bool) {
        sql.push("(");
        for (number, (at, value)) in columns.iter().zip(given(row, columns)).enumerate() {
            let mapped = self.column(*at);
            sql.push(if number > 0 { " AND " } else { "" }).push(&mapped.quoted);
            sql.push(if mapped.column.not_null { " = " } else { self.dialect.syntax().same })
                .value(&*self.dialect, value);
            if exact && mapped.column.folds {
                sql.push(" AND ").push(&self.dialect.exactly(&mapped.quoted)).push(self.dialect.syntax().same);
                sql.value(&*self.dialect, value);
            }
        }
        sql.push(if columns.is_empty() { "1 = 1)" } else { ")" });
    }

    /// Appends the WHERE clause. Of several equal rows, it matches one.
    fn push_where(&self, sql: &mut Sql, identity: &Cells<'_>) {
        let (before, behind) =
            if self.finder == Finder::Unique { Default::default() } else { self.dialect.only_one(&self.quoted) };
        self.push_match(sql.push(" WHERE ").push(&before), &self.key, identity, true);
        sql.push(behind);
    }

    /// For each part of `keys`, `start` and the condition for their rows.
    pub(crate) fn by_keys(&self, start: &str, keys: &[Cells<'_>]) -> Vec<Sql> {
        let statement = |keys: &[Cells<'_>]| {
            let mut sql = Sql::from(format!("{start} FROM {} WHERE ", self.quoted));
            match self.key[..] {
                [at] if !self.column(at).column.folds => sql
                    .push(&self.column(at).quoted)
                    .push(" IN ")
                    .values(&*self.dialect, keys.iter().flat_map(|key| &key[at])),
                _ => {
                    for (number, key) in keys.iter().enumerate() {
                        self.push_match(sql.push(if number > 0 { " OR " } else { "" }), &self.key, key, true);
                    }
                }
            }
            sql
        };
        self.statements(keys, &self.key, MOST_KEYS).into_iter().map(statement).collect()
    }

    pub(crate) fn delete(&self, identity: &Cells<'_>) -> Sql {
        let mut sql = Sql::from(format!("DELETE FROM {}", self.quoted));
        self.push_where(&mut sql, identity);
        sql
    }

    pub(crate) fn deletes(&self, identities: &[Cells<'_>]) -> Vec<Sql> {
        match self.finder {
            Finder::Unique => self.by_keys("DELETE", identities),
            _ => identities.iter().map(|identity| self.delete(identity)).collect(),
        }
    }

    /// A key that stays is not assigned, which would make the destination's triggers and foreign keys look at it.
    pub(crate) fn update(&self, identity: &Cells<'_>, new: &Cells<'_>) -> Sql {
        let mut sql = Sql::from(format!("{} {} SET ", self.dialect.syntax().update, self.quoted));
        let stays = |at: usize| self.finder != Finder::Content && self.key.contains(&at) && identity[at] == new[at];
        let assigned: Vec<_> =
            self.written.iter().filter(|at| !stays(**at)).filter_map(|at| Some((*at, new[*at].as_ref()?))).collect();
        for (number, (at, value)) in assigned.iter().enumerate() {
            sql.push(if number > 0 { ", " } else { "" })
                .push(&self.column(*at).quoted)
                .push(" = ")
                .value(&*self.dialect, value);
        }
        if assigned.is_empty() {
            sql.push(&format!("{0} = {0}", self.column(self.written[0]).quoted));
        }
        self.push_where(&mut sql, identity);
        sql
    }

    fn insert_with(&self, rows: &[Cells<'_>], clause: &str) -> Vec<Sql> {
        let start = format!(
            "{} INTO {} ({}) VALUES ",
            self.dialect.syntax().insert,
            self.quoted,
            self.names(&self.written).join(", ")
        );
        let statement = |rows: &[Cells<'_>]| {
            let mut sql = Sql::from(&start);
            for (number, row) in rows.iter().enumerate() {
                sql.push(if number > 0 { "," } else { "" }).values(&*self.dialect, given(row, &self.written));
            }
            sql.push(clause);
            sql
        };
        self.statements(rows, &self.written, usize::MAX).into_iter().map(statement).collect()
    }

    pub(crate) fn inserts(&self, rows: &[Cells<'_>]) -> Vec<Sql> {
        self.insert_with(rows, "")
    }

    /// Whether whole rows can be updated many at a time, by an INSERT that meets them under their key.
    pub(crate) fn updates_by_insert(&self) -> bool {
        let unique: Vec<_> = self.table.indexes.iter().filter(|index| index.unique).collect();
        let is_primary = self.table.key().len() == self.key.len()
            && self.key.iter().all(|at| self.table.key().contains(&self.column(*at).column.name));
        (is_primary || unique.len() == 1)
            && self.key.len() < self.written.len()
            && self.extra_columns().all(|column| !column.not_null)
    }

    pub(crate) fn updates(&self, rows: &[Cells<'_>]) -> Vec<Sql> {
        let others: Vec<usize> = self.written.iter().copied().filter(|at| !self.key.contains(at)).collect();
        self.insert_with(rows, &self.dialect.or_update(&self.names(&self.key), &self.names(&others)))
    }

    pub(crate) fn select(&self, columns: &[usize]) -> String {
        format!(
            "SELECT {}",
            columns.iter().map(|at| self.dialect.read(&self.column(*at).column)).collect::<Vec<_>>().join(", ")
        )
    }

    /// What was written, from what [`WritePlan::select`] has found.
    pub(crate) fn read(&self, columns: &[usize], found: Vec<Cell<'static>>) -> Cells<'static> {
        let mut cells = vec![None; self.columns.len()];
        let is_untyped = self.dialect.syntax().most_bound.is_none();
        for (at, cell) in columns.iter().zip(found) {
            cells[*at] = Some(self.column(*at).column.holds.read(cell, is_untyped));
        }
        cells
    }
}
