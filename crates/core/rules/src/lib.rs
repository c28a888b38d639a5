//! What a subscription's rules make of rows and of the schema. No I/O.
//!
//! A rule is bound to a table's id and its columns' numbers, so it follows renames. The router keeps the
//! bindings, and they travel with each table to apply and from there to a load. So the stream and a load
//! always work by the same rule.

mod bind;
mod consolidate;
mod copy;
mod expr;
mod hold;
mod layout;
mod mask;
mod modes;
mod project;
mod rows;
pub mod slice;
mod validate;

pub use bind::{bind, described_columns, is_current, rebind};
pub use consolidate::Consolidator;
pub use copy::CopyTransformer;
pub use expr::{Expression, NOT_LOGGED, check_syntax};
pub use hold::{has_lost_its_rule, held_objects, hold_new_table, sort_out_held, withhold_tables};
pub use layout::{Content, Layout, Output};
pub use mask::{Masker, without_key};
pub use modes::{sent_schema, split};
pub use project::project;
pub use rows::{RowTransformer, SWAPPED_NAMES};
pub use validate::validate;
