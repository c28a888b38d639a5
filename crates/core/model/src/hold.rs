//! Tables and columns that appear after a subscription has begun, and wait for an operator's consent.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Pattern, TableRef, printable, quote_identifier};

/// A table's id and a column's number, which is [`WHOLE_TABLE`] for the table itself.
pub type ColumnId = (u32, i32);

pub const WHOLE_TABLE: i32 = 0;

/// How much of one table is held back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hold {
    #[default]
    Nothing,
    NewColumns,
    Table,
}

/// The part of a route that decides what is held back.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holding {
    /// From capture: what operators have accepted.
    pub accepted: BTreeSet<ColumnId>,
    /// From capture: the source is a topic, whose tables all become known one by one. Only one that a mistyped
    /// rule may have missed is held.
    pub is_open_ended: bool,
    /// The router has had the tables that the subscription began with.
    pub has_baseline: bool,
    /// The selected tables that do not flow.
    pub tables: Vec<TableRef>,
    /// For each rule that names a table, the columns that last flowed under that name.
    pub named_columns: BTreeMap<Pattern, BTreeSet<String>>,
}

/// One table or column that is held back, as the router reports it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Held {
    /// The table, without its binding.
    pub table: TableRef,
    pub column: Option<String>,
    /// What `accept` releases.
    pub ids: Vec<ColumnId>,
    /// The table's rows do not flow meanwhile.
    pub stops_table: bool,
}

/// The held objects, by subscription.
pub type HeldObjects = BTreeMap<String, Vec<Held>>;

impl Held {
    /// The object's name, quoted only where needed, as `accept` reads it.
    pub fn name(&self) -> String {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        match &self.column {
            None => self.table.name.to_string(),
            Some(column) if column.chars().all(is_plain) => format!("{}.{column}", self.table.name),
            Some(column) => format!("{}.{}", self.table.name, quote_identifier(column)),
        }
    }

    /// A warning, with the command that accepts the object for `stream`.
    pub fn warning(&self, stream: &str) -> String {
        let name = self.name();
        let kind = if self.column.is_some() { "column" } else { "table" };
        let also = match self.column.is_some() && self.stops_table {
            true => ", and so is its table, whose rows it identifies",
            false => "",
        };
        printable(&format!(
            "the new {kind} {name} is held back{also}. Give it a rule, or send it with `millrace accept {stream} --{kind} {}`.",
            crate::name::shell_word(&name)
        ))
    }
}
