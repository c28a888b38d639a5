//! What a destination makes of a table's changes: a copy, a history, a checked append-only table or procedure calls.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Rule;
use crate::{Op, TableName, TableRef};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    Mirror,
    History,
    Append,
    Procedure,
}

/// When the end of an append-only table is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AppendCheck {
    #[default]
    First,
    Every,
}

/// The columns that a history table has beyond the source's.
pub mod history {
    use millrace_types::oid;

    pub(crate) const OP: &str = "millrace_op";
    pub const SEQUENCE: &str = "millrace_sequence";
    pub const ORDER: &str = "millrace_order";
    pub const COMMITTED_AT: &str = "millrace_committed_at";
    /// Each column with its type's id and name.
    pub const COLUMNS: [(&str, (u32, &str)); 4] = [
        (OP, (oid::TEXT, "text")),
        (SEQUENCE, (oid::INT8, "bigint")),
        (ORDER, (oid::INT8, "bigint")),
        (COMMITTED_AT, (oid::TIMESTAMPTZ, "timestamp with time zone")),
    ];
    /// The operation of a row that a load has brought.
    pub const LOAD: &str = "load";

    /// Added to the number of a column, for that of its values before a change.
    pub const BEFORE_NUMBER: i32 = 4000;

    /// The name under which a column keeps its old rows' values, when its new type might not hold them.
    pub fn kept(column: &str, version: u32) -> String {
        format!("{}_kept_{version}", &column[..column.floor_char_boundary(44)])
    }

    pub fn before(column: &str) -> String {
        format!("before_{column}")
    }
}

impl Mode {
    /// Whether the destination has a table in this mode.
    pub fn has_table(self) -> bool {
        self != Mode::Procedure
    }

    pub fn name(self) -> &'static str {
        match self {
            Mode::Mirror => "mirror",
            Mode::History => "history",
            Mode::Append => "append",
            Mode::Procedure => "procedure",
        }
    }

    /// Whether the destination has the source's rows, rather than a record of what happened to them.
    pub fn is_copy(self) -> bool {
        matches!(self, Mode::Mirror | Mode::Append)
    }
}

impl Rule {
    pub fn mode(&self) -> Mode {
        self.mode.unwrap_or_default()
    }

    pub fn is_condensed(&self) -> bool {
        self.mode() == Mode::History && self.condensed == Some(true)
    }

    pub fn is_full_history(&self) -> bool {
        self.mode() == Mode::History && !self.is_condensed()
    }

    /// Whether a history row or a call also has the values from before the change.
    pub fn shows_before(&self) -> bool {
        !self.mode().is_copy() && self.before_images == Some(true)
    }

    /// The key that keeps rows at the destination which a load could not bring back.
    pub fn keeper(&self) -> Option<&'static str> {
        match self.mode() {
            Mode::Append => Some("mode = \"append\""),
            Mode::History => self.is_condensed().then_some("condensed = true"),
            Mode::Mirror => (!self.passes(Op::Delete)).then_some("deletes = false"),
            Mode::Procedure => None,
        }
    }

    /// The rule's keys that only one mode has.
    pub fn keys_of_modes(&self) -> impl Iterator<Item = (&'static str, Mode)> {
        let keys = [
            ("condensed", Mode::History, self.condensed.is_some()),
            ("procedure", Mode::Procedure, self.procedure.is_some()),
            ("position_column", Mode::Append, self.position_column.is_some()),
            ("length_column", Mode::Append, self.length_column.is_some()),
            ("block_size", Mode::Append, self.block_size.is_some()),
            ("append_check", Mode::Append, self.append_check.is_some()),
        ];
        keys.into_iter().filter(|(.., is_given)| *is_given).map(|(key, mode, _)| (key, mode))
    }
}

impl TableRef {
    pub fn rule(&self) -> Option<&Rule> {
        self.binding.as_ref().map(|binding| &binding.rule)
    }

    pub fn mode(&self) -> Mode {
        self.rule().map(Rule::mode).unwrap_or_default()
    }

    pub fn is_full_history(&self) -> bool {
        self.rule().is_some_and(Rule::is_full_history)
    }

    /// The procedure that gets the table's changes under `mode = "procedure"`. It does not follow the table's renames.
    pub fn procedure(&self) -> TableName {
        let Some(binding) = &self.binding else { return self.name.clone() };
        let source_name = &binding.bound_as.name;
        let named = binding.rule.procedure.as_ref().or(binding.rule.target.as_ref());
        named.map_or(source_name.clone(), |named| named.of(source_name))
    }
}
