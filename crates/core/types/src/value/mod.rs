//! Parsing and printing values. All else that reads a value's text does so through this module.

pub mod array;
pub mod canonical;
pub mod copy;
mod datum;
pub mod json;
pub mod money;
mod number;
pub mod time;

pub use datum::Datum;
pub use number::{Arithmetic, Failure, Numeric, OUT_OF_RANGE, calculate_floats, calculate_integers, to_single};
