//! `subscribe_by`: which subscribers get a row, and which rows a change takes from some and gives to others.
//!
//! A subquery is a join on equal columns. The router follows it through its own copy of the tables, from a row
//! to its subscribers, and back from a changed row to those that it may move.

mod join_state;
mod plan;
mod slicer;
mod sql;
mod syntax;
#[cfg(test)]
mod tests;

pub use join_state::{JoinStore, Rows, conceal, is_masked_by, review, spots};
pub use plan::Plans;
pub use slicer::{Slicer, Unsliced};
pub use sql::{filter_condition, slice_condition};

/// Checks what can be checked without knowing the tables.
pub(crate) fn check_syntax(text: &str, is_query: bool) -> Result<(), String> {
    syntax::parse(text, is_query).map(drop)
}
