//! How changes of one row schema map onto a destination's table. No I/O.

use std::sync::Arc;

use millrace_model::{Change, Conflict, ConflictKind, Fault, FaultCode, Result, RowSchema, Value};

use crate::{
    Cell, Column, Dialect, SentType, Table,
    schema::{TableRecord, sent_type},
};

/// A value for each of a row schema's columns. `None` where it is not to be written.
pub(crate) type Cells<'a> = Vec<Option<Cell<'a>>>;

pub(crate) struct Mapped {
    pub column: Column,
    pub quoted: String,
    pub source: SentType,
}

/// How a row is found.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Finder {
    /// By a key that the destination keeps unique.
    Unique,
    /// By the source's key, which the destination does not enforce.
    Unenforced,
    /// By all of its values.
    Content,
}

pub(crate) struct WritePlan {
    pub dialect: Arc<dyn Dialect>,
    pub schema: Arc<RowSchema>,
    pub table: Table,
    pub version: String,
    pub quoted: String,
    /// `None` for a column that the destination is not to have.
    pub columns: Vec<Option<Mapped>>,
    /// The positions in `columns` that are not `None`.
    pub written: Vec<usize>,
    pub finder: Finder,
    /// The columns that identify a row, ascending.
    pub key: Vec<usize>,
    pub unique_keys: Vec<Vec<usize>>,
}

/// A value that its column cannot hold.
pub(crate) struct Unfit {
    pub column: usize,
    pub why: String,
}

impl Mapped {
    pub(crate) fn fit<'a>(&self, value: Value<'a>) -> Result<Option<Cell<'a>>, String> {
        match value {
            Value::Unchanged => Ok(None),
            // The database would give the column a number or the time instead.
            Value::Null if self.column.not_null => Err("is null".into()),
            Value::Null => Ok(Some(Cell::Null)),
            Value::Text(text) => self.column.holds.fit(self.source, text).map(Some),
        }
    }
}

pub(crate) fn differs(how: String) -> Fault {
    Fault::new(
        FaultCode::ColumnsDiffer,
        how,
        "Drop the destination's table and run `millrace load` for it. Or make it match the source's; a column that you \
         add there is empty, and `millrace repair` fills it once the stream goes on.",
    )
}

impl WritePlan {
    /// With `may_lack`, a column that the table does not have is left out.
    pub(crate) fn new(
        dialect: Arc<dyn Dialect>,
        schema: &Arc<RowSchema>,
        record: Option<&TableRecord>,
        (table, version): (Table, String),
        may_lack: bool,
    ) -> Result<Self> {
        if let Some(flaw) = &table.flaw {
            return Err(differs(format!("the table {} {flaw}", table.name)));
        }
        if !may_lack && let Some(record) = record {
            record.check_case()?;
        }
        let mut columns = Vec::new();
        for sent in &schema.columns {
            let known = record.and_then(|record| record.column(&sent.name));
            let is_anothers = record.is_some_and(|record| {
                record.sent().any(|column| column.name != sent.name && column.at.as_ref() == Some(&sent.name))
            });
            let names = known
                .and_then(|column| column.at.as_ref())
                .into_iter()
                .chain(Some(&sent.name).filter(|_| !is_anothers));
            let found = names.filter_map(|name| table.column(name)).next();
            let is_left_out = (may_lack || known.is_some_and(|column| column.generated))
                && (schema.full_identity || !sent.identifies);
            if found.is_none() && !is_left_out && known.is_some_and(|column| column.generated) {
                return Err(Fault::new(
                    FaultCode::DdlUnsupported,
                    format!(
                        "the source names rows of {} by the generated column {}, which is not copied",
                        schema.name, sent.name
                    ),
                    "Set REPLICA IDENTITY FULL on that table at the source, and run `millrace load` for it.",
                ));
            } else if found.is_none() && !is_left_out {
                return Err(differs(format!("{} lacks the column {} at the destination", table.name, sent.name)));
            }
            columns.push(found.filter(|column| !column.generated).map(|column| Mapped {
                column: column.clone(),
                quoted: dialect.quote(&column.name),
                source: SentType::of(&sent_type(record, sent)),
            }));
        }
        let written: Vec<usize> = (0..columns.len()).filter(|at| columns[*at].is_some()).collect();
        let number = |name: &String| {
            columns.iter().position(|mapped| mapped.as_ref().is_some_and(|mapped| mapped.column.name == *name))
        };
        let unique = table.indexes.iter().filter(|index| index.unique && !index.columns.is_empty());
        let mut unique_keys: Vec<Vec<usize>> =
            unique.filter_map(|index| index.columns.iter().map(number).collect()).collect();
        for key in &mut unique_keys {
            key.sort_unstable();
        }
        let identity: Vec<usize> = (0..columns.len()).filter(|at| schema.columns[*at].identifies).collect();
        let is_usable = |key: &&Vec<usize>| match schema.full_identity {
            true => key.iter().flat_map(|at| &columns[*at]).all(|mapped| mapped.column.not_null),
            false => **key == identity,
        };
        let (finder, key) = match unique_keys.iter().find(is_usable) {
            Some(key) => (Finder::Unique, key.clone()),
            None if schema.full_identity => (Finder::Content, written.clone()),
            None => (Finder::Unenforced, identity),
        };
        if written.is_empty() || key.iter().any(|at| columns[*at].is_none()) {
            return Err(differs(format!(
                "the rows of {} cannot be told apart by the columns that are written",
                table.name
            )));
        }
        let schema = schema.clone();
        let quoted = dialect.quote(&table.name);
        Ok(Self { dialect, schema, table, version, quoted, columns, written, finder, key, unique_keys })
    }

    pub(crate) fn column(&self, at: usize) -> &Mapped {
        self.columns[at].as_ref().expect("it is written")
    }

    /// The destination's own columns.
    pub(crate) fn extra_columns(&self) -> impl Iterator<Item = &Column> {
        let is_written = |name: &String| self.columns.iter().flatten().any(|mapped| mapped.column.name == *name);
        self.table.columns.iter().filter(move |column| !column.generated && !is_written(&column.name))
    }

    /// `wanted` is ascending.
    pub(crate) fn cells<'a>(
        &self,
        values: impl Iterator<Item = Value<'a>>,
        wanted: &[usize],
    ) -> Result<Cells<'a>, Unfit> {
        let mut cells = Vec::with_capacity(self.columns.len());
        let mut wanted = wanted.iter().peekable();
        for (column, value) in values.enumerate() {
            let fitted = wanted.next_if_eq(&&column).map_or(Ok(None), |_| self.column(column).fit(value));
            cells.push(fitted.map_err(|why| Unfit { column, why })?);
        }
        Ok(cells)
    }

    pub(crate) fn conflict(&self, change: &Change<'_>, kind: ConflictKind) -> Conflict {
        Conflict::new(change, &self.key, kind)
    }

    pub(crate) fn refuse(&self, change: &Change<'_>, Unfit { column, why }: Unfit) -> Fault {
        let Column { name, declared, .. } = &self.column(column).column;
        let row = self.conflict(change, ConflictKind::RowExists);
        Fault::new(
            FaultCode::ValueUnfit,
            format!(
                "the column {name} of {} is {declared} at the destination, and cannot hold its value in the row of {} with key ({}): the value {why}",
                self.table.name,
                row.table,
                row.key_text()
            ),
            "Give that column a type that holds it, or leave it out by a rule. If it becomes text, run `millrace load` for the table.",
        )
    }
}
