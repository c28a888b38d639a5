//! Data types, and the parsing and printing of their values. No I/O.
//!
//! A value travels as text, in one canonical spelling: the one that PostgreSQL writes with its output settings pinned.
//! A [`DataType`] says what that text means. A [`NativeType`] keeps what its source says beyond that.

mod data_type;
mod native;
pub mod oid;
pub mod value;

pub use data_type::DataType;
pub use native::{ColumnType, NativeType};
