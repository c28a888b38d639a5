//! How changes of one shape map onto a destination's table. No I/O.

use std::sync::Arc;

use millrace_model::{Change, Conflict, ConflictKind, Fault, Result, Shape, Value};

use crate::{
    Cell, Column, Dialect, Source, Table,
    schema::{Form, sent_type},
};

/// A value for each of a shape's columns. `None` where it is not to be written.
pub(crate) type Cells<'a> = Vec<Option<Cell<'a>>>;

pub(crate) struct Mapped {
    pub column: Column,
    pub quoted: String,
    pub source: Source,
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

pub(crate) struct Plan {
    pub dialect: Arc<dyn Dialect>,
    pub shape: Arc<Shape>,
    pub table: Table,
    pub version: String,
    pub quoted: String,
    /// `None` for one that the destination is not to have.
    pub columns: Vec<Option<Mapped>>,
    /// The numbers of the others.
    pub written: Vec<usize>,
    pub finder: Finder,
    /// The columns that name a row, ascending.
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
            // It would be given a number or the time instead.
            Value::Null if self.column.not_null => Err("is null".into()),
            Value::Null => Ok(Some(Cell::Null)),
            Value::Text(text) => self.column.holds.fit(self.source, text).map(Some),
        }
    }
}

pub(crate) fn differs(how: String) -> Fault {
    Fault::blocked(how, "Make the destination's table match the source's, or drop it and run `millrace load` for it.")
}

impl Plan {
    /// With `may_lack`, a column that the table does not have is left out.
    pub(crate) fn new(
        dialect: Arc<dyn Dialect>,
        shape: &Arc<Shape>,
        form: Option<&Form>,
        (table, version): (Table, String),
        may_lack: bool,
    ) -> Result<Self> {
        if let Some(flaw) = &table.flaw {
            return Err(differs(format!("the table {} {flaw}", table.name)));
        }
        form.filter(|_| !may_lack).map(Form::check_case).transpose()?;
        let mut columns = Vec::new();
        for sent in &shape.columns {
            let known = form.and_then(|form| form.column(&sent.name));
            let is_anothers = form.is_some_and(|form| {
                form.sent().any(|own| own.name != sent.name && own.at.as_ref() == Some(&sent.name))
            });
            let names =
                known.and_then(|own| own.at.as_ref()).into_iter().chain(Some(&sent.name).filter(|_| !is_anothers));
            let found = names.filter_map(|name| table.column(name)).next();
            let is_left_out =
                (may_lack || known.is_some_and(|own| own.generated)) && (shape.full_identity || !sent.identifies);
            if found.is_none() && !is_left_out && known.is_some_and(|own| own.generated) {
                return Err(Fault::blocked(
                    format!(
                        "the source names rows of {} by the generated column {}, which is not copied",
                        shape.name, sent.name
                    ),
                    "Set REPLICA IDENTITY FULL on that table at the source, and run `millrace load` for it.",
                ));
            } else if found.is_none() && !is_left_out {
                return Err(differs(format!("{} lacks the column {} at the destination", table.name, sent.name)));
            }
            columns.push(found.filter(|column| !column.generated).map(|column| Mapped {
                column: column.clone(),
                quoted: dialect.quote(&column.name),
                source: Source::of(&sent_type(form, sent)),
            }));
        }
        let written: Vec<usize> = (0..columns.len()).filter(|at| columns[*at].is_some()).collect();
        let number =
            |name: &String| columns.iter().position(|own| own.as_ref().is_some_and(|own| own.column.name == *name));
        let unique = table.indexes.iter().filter(|index| index.unique && !index.columns.is_empty());
        let mut unique_keys: Vec<Vec<usize>> =
            unique.filter_map(|index| index.columns.iter().map(number).collect()).collect();
        unique_keys.iter_mut().for_each(|key| key.sort_unstable());
        let identity: Vec<usize> = (0..columns.len()).filter(|at| shape.columns[*at].identifies).collect();
        let is_usable = |key: &&Vec<usize>| match shape.full_identity {
            true => key.iter().flat_map(|at| &columns[*at]).all(|own| own.column.not_null),
            false => **key == identity,
        };
        let (finder, key) = match unique_keys.iter().find(is_usable) {
            Some(key) => (Finder::Unique, key.clone()),
            None if shape.full_identity => (Finder::Content, written.clone()),
            None => (Finder::Unenforced, identity),
        };
        if written.is_empty() || key.iter().any(|at| columns[*at].is_none()) {
            return Err(differs(format!(
                "the rows of {} cannot be told apart by the columns that are written",
                table.name
            )));
        }
        let (shape, quoted) = (shape.clone(), dialect.quote(&table.name));
        Ok(Self { dialect, shape, table, version, quoted, columns, written, finder, key, unique_keys })
    }

    pub(crate) fn column(&self, at: usize) -> &Mapped {
        self.columns[at].as_ref().expect("it is written")
    }

    /// The destination's own columns.
    pub(crate) fn extra_columns(&self) -> impl Iterator<Item = &Column> {
        let is_written = |name: &String| self.columns.iter().flatten().any(|own| own.column.name == *name);
        self.table.columns.iter().filter(move |column| !column.generated && !is_written(&column.name))
    }

    /// `wanted` is ascending.
    pub(crate) fn cells<'a>(
        &self,
        values: impl Iterator<Item = Value<'a>>,
        wanted: &[usize],
    ) -> Result<Cells<'a>, Unfit> {
        let (mut cells, mut wanted) = (Vec::with_capacity(self.columns.len()), wanted.iter().peekable());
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
        let (Column { name, declared, .. }, row) =
            (&self.column(column).column, self.conflict(change, ConflictKind::RowExists));
        Fault::blocked(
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
