//! Owns definitions and operators' commands. It only writes to the store, so data flows without it.

mod api;
mod check;
mod commands;
mod comparisons;
mod define;
mod error;
mod goal;
mod jobs;
mod loads;
mod requests;
mod status;
mod switchover;

use millrace_store::Store;

pub use api::{Access, guarded};
pub use error::Error;

#[derive(Clone)]
pub struct Control {
    store: Store,
}

impl Control {
    pub fn new(store: Store) -> Self {
        Self { store }
    }
}
