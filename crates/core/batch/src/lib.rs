//! What a batch of changes comes to, and which of them depend on each other. No I/O.

pub mod append;
pub mod dependencies;
mod history;
pub mod net;
pub mod runs;

pub use history::{HistoryEncoder, Stamp};
