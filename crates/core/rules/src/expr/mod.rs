//! A subset of SQL's expressions, with PostgreSQL's meaning. Each is compiled once for a table's columns.

mod eval;
mod like;
mod syntax;
mod typing;

use std::borrow::Cow;

pub use eval::NOT_LOGGED;
use eval::Term;
use millrace_model::Value;
use millrace_types::{DataType, value::Failure};
pub(crate) use typing::Columns;
use typing::Typer;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    line: usize,
    column: usize,
}

pub(crate) struct Flaw(Place, String);

impl Place {
    fn flaw(self, message: impl Into<String>) -> Flaw {
        Flaw(self, message.into())
    }
}

impl Flaw {
    /// The message, and the text around its place with a mark there.
    fn shown(&self, text: &str) -> String {
        const AROUND: usize = 40;
        let Flaw(Place { line, column }, message) = self;
        let chars = || text.lines().nth(line - 1).unwrap_or_default().chars();
        let before: String = chars().take(column - 1).skip(column.saturating_sub(AROUND + 1)).collect();
        let after: String = chars().skip(column - 1).take(AROUND).collect();
        let line = if *line > 1 { format!("line {line}, ") } else { String::new() };
        format!("{message}, at {line}character {column}: {before}>>>{after}")
    }
}

/// Checks what can be checked without knowing the columns.
pub fn check_syntax(text: &str) -> Result<(), String> {
    syntax::parse(text).map(drop).map_err(|flaw| flaw.shown(text))
}

#[derive(Debug)]
pub struct Expression {
    term: Term,
    result: DataType,
}

impl Expression {
    pub fn compile(text: &str, is_condition: bool, columns: &mut Columns<'_>) -> Result<Self, String> {
        let mut compile = || {
            let node = syntax::parse(text)?;
            let typed = Typer { columns }.typed(&node)?;
            Ok(match typed.known_type().unwrap_or(DataType::Text) {
                _ if is_condition => Self { term: typed.condition()?, result: DataType::Boolean },
                DataType::Other | DataType::Composite => {
                    return Err(node.place.flaw("a computed column cannot be of this type"));
                }
                result => Self { term: typed.into_term(result)?, result },
            })
        };
        compile().map_err(|flaw: Flaw| flaw.shown(text))
    }

    /// The id and name of the result's type. An enum's values become text.
    pub fn column_type(&self) -> (u32, &'static str) {
        self.result.column_type()
    }

    pub fn holds(&self, row: &[Value<'_>]) -> Result<bool, Failure> {
        Ok(self.term.test(row)? == Some(true))
    }

    pub fn text<'a>(&'a self, row: &[Value<'a>]) -> Result<Option<Cow<'a, str>>, Failure> {
        Ok(self.term.value(row)?.text(self.result))
    }
}
