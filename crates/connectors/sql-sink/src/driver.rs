//! What a kind of database must supply.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{future::BoxFuture, stream::BoxStream};
use millrace_model::{Fault, FaultCode, Result};

use crate::{Cell, Column, Declared, Holds, SentType, Table, Wanted};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Problem {
    /// A lost connection, a lock, a shortage or a shutdown. The transaction may be gone.
    Transient,
    Privilege,
    /// A unique key refuses the row.
    Duplicate,
    /// The statement has not been run.
    TooLong,
    Other,
}

#[derive(Clone, Debug)]
pub struct DbError {
    pub problem: Problem,
    pub message: String,
    /// Set if the database has given one.
    pub sqlstate: Option<String>,
    /// The database has reported it, rather than the way there.
    is_reported: bool,
}

impl DbError {
    pub fn new(problem: Problem, message: impl ToString) -> Self {
        Self { problem, message: message.to_string().chars().take(1000).collect(), sqlstate: None, is_reported: false }
    }

    pub fn reported(problem: Problem, message: &str, sqlstate: Option<&str>) -> Self {
        Self { sqlstate: sqlstate.map(Into::into), is_reported: true, ..Self::new(problem, message) }
    }

    /// `what` is followed by the database's message.
    pub(crate) fn as_fault(&self, code: FaultCode, what: &str, remedy: &str) -> Fault {
        Fault::new(code, format!("{what}: {}", self.message), remedy).with_sqlstate(self.sqlstate.as_deref())
    }

    /// Whether the database has rejected the statement itself. Only that statement has been undone.
    pub(crate) fn objects_to_rows(&self) -> bool {
        matches!(self.problem, Problem::Duplicate | Problem::TooLong | Problem::Other)
    }

    /// For an error that no transaction is to blame for. `doing` completes "could not".
    pub fn fault(&self, doing: &str) -> Fault {
        let (code, remedy) = match self.problem {
            Problem::Transient if !self.is_reported => (FaultCode::ConnectionLost, ""),
            Problem::Transient => (FaultCode::ServerBusy, ""),
            Problem::Privilege => (FaultCode::PermissionDenied, "Grant that to Millrace's user."),
            _ => (
                FaultCode::StatementFailed,
                "Correct what the database's error names; Millrace then goes on by itself.",
            ),
        };
        self.as_fault(code, &format!("could not {doing}"), remedy)
    }

    pub(crate) fn rejection(&self, doing: &str) -> Fault {
        if !self.objects_to_rows() {
            return self.fault(&format!("{doing} at the destination"));
        }
        let remedy = "Correct the constraint, trigger or column that this error names at the destination.";
        self.as_fault(FaultCode::WriteRefused, &format!("the destination refused to {doing}"), remedy)
    }
}

/// A statement, with the values for its question marks if its dialect binds any.
#[derive(Clone, Debug, Default)]
pub struct Sql {
    pub text: String,
    pub values: Vec<Cell<'static>>,
}

impl<T: Into<String>> From<T> for Sql {
    fn from(text: T) -> Self {
        Self { text: text.into(), values: Vec::new() }
    }
}

/// The keywords and limits in which dialects differ.
pub struct Syntax {
    /// Opens a transaction that sees the database as it is now, and blocks no writer.
    pub begin_snapshot: &'static str,
    /// What a person's session needs, to read Millrace's constants as Millrace's does.
    pub script_settings: &'static str,
    /// The `insert` and `update` keywords fail on a duplicate, whatever the table says.
    pub insert: &'static str,
    pub update: &'static str,
    /// The operator that takes two nulls for equal.
    pub same: &'static str,
    /// Follows the columns of CREATE TABLE.
    pub table_options: &'static str,
    pub long_text: &'static str,
    /// The most bind parameters in a statement. With `None`, values are constants in its text.
    pub most_bound: Option<usize>,
    /// A schema change joins the open transaction, rather than commit it.
    pub alters_in_transaction: bool,
    /// Names of tables that differ only in case are the same.
    pub folds_names: bool,
}

/// A database's SQL. No I/O.
pub trait Dialect: Send + Sync {
    fn syntax(&self) -> &Syntax;

    /// The statements that begin, commit and roll back a transaction. One with a `guard`, which is its name,
    /// cannot be ended by a procedure.
    fn transaction(&self, guard: Option<&str>) -> [String; 3];

    fn quote(&self, name: &str) -> String;

    fn list(&self, names: &[String]) -> String {
        names.iter().map(|name| self.quote(name)).collect::<Vec<_>>().join(", ")
    }

    fn constant(&self, value: &Cell<'_>, out: &mut String);

    /// The column as an expression that tells apart what its collation folds.
    fn exactly(&self, column: &str) -> String;

    /// The column as an expression whose value loses nothing on its way here.
    fn read(&self, column: &Column) -> String {
        self.quote(&column.name)
    }

    /// A column of whole numbers as an expression that sorts as they do.
    fn as_integer(&self, column: &str, _source: Option<SentType>) -> String {
        column.into()
    }

    /// What goes before and after a condition, so that UPDATE and DELETE take one of the rows that meet it.
    fn only_one(&self, table: &str) -> (String, &'static str);

    /// The clause that makes an INSERT assign `columns` to the rows that have its `key`. Names are quoted.
    fn or_update(&self, key: &[&str], columns: &[&str]) -> String;

    fn foreign_keys(&self, enforced: bool) -> String;

    /// Why an operator's SQL may not run.
    fn objection(&self, _sql: &str) -> Option<String> {
        None
    }

    /// The type map: a type for each of a table's columns.
    fn types(&self, columns: &[Wanted]) -> Vec<String>;

    fn holds(&self, declared: &str) -> Holds;

    /// Whether a column of the source that takes no nulls says so here too.
    fn declares_not_null(&self, is_key: bool) -> bool;

    /// Gives these columns their new definitions, and the table this primary key. The error says why that cannot be done.
    fn reshape(&self, table: &Table, columns: &[Declared], key: Option<&[String]>) -> Result<Vec<String>, String>;

    fn create_index(&self, table: &Table, name: &str, columns: &[&Column], unique: bool) -> String;

    fn drop_index(&self, table: &str, name: &str) -> String;
}

pub type Rows<'a> = BoxStream<'a, Result<Vec<Cell<'static>>, DbError>>;

/// One connection. Dropping it at any point undoes its open transaction.
#[async_trait]
pub trait Driver: Send {
    fn dialect(&self) -> Arc<dyn Dialect>;

    fn connect_again(&self) -> BoxFuture<'static, Result<Box<dyn Driver>>>;

    /// Runs the statements in order, up to the first error.
    /// Returns how many rows they have matched in all, changed or not.
    async fn execute(&mut self, statements: Vec<Sql>) -> Result<u64, DbError>;

    /// Streams the query's rows as they are read.
    fn rows(&mut self, query: Sql) -> Rows<'_>;

    async fn describe(&mut self, table: &str) -> Result<Option<Table>, DbError>;

    /// Differs whenever the table's description does, and holds until the open transaction ends.
    async fn version(&mut self, table: &str) -> Result<String, DbError>;

    /// The parameters of a procedure, if there is one of this name.
    async fn parameters(&mut self, _procedure: &str) -> Result<Option<Vec<Column>>, DbError> {
        Ok(None)
    }

    /// Takes a lock until `unlock` or the connection's end. With `evict`, it ends the session that has it.
    async fn lock(&mut self, _name: &str, _evict: bool) -> Result<(), DbError> {
        Ok(())
    }

    async fn unlock(&mut self, _name: &str) -> Result<(), DbError> {
        Ok(())
    }

    /// Puts back the settings that an operator's SQL may have changed.
    async fn reset(&mut self) -> Result<(), DbError> {
        Ok(())
    }
}

impl Sql {
    pub(crate) fn push(&mut self, text: &str) -> &mut Self {
        self.text.push_str(text);
        self
    }

    pub(crate) fn value(&mut self, dialect: &dyn Dialect, value: &Cell<'_>) -> &mut Self {
        if dialect.syntax().most_bound.is_some() {
            self.text.push('?');
            self.values.push(value.clone().into_owned());
        } else {
            dialect.constant(value, &mut self.text);
        }
        self
    }

    /// Appends the values in parentheses, with commas between them.
    pub(crate) fn values<'c>(&mut self, dialect: &dyn Dialect, values: impl IntoIterator<Item = &'c Cell<'c>>) {
        self.push("(");
        for (at, value) in values.into_iter().enumerate() {
            self.push(if at > 0 { "," } else { "" }).value(dialect, value);
        }
        self.push(")");
    }
}
