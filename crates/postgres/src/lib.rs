//! PostgreSQL as a source and as a destination.

pub mod compare;
mod connect;
mod database;
mod digest;
mod error;
mod extension;
pub mod replication;
pub mod source;
mod sql;
mod target;

pub use connect::{Endpoint, Server};
pub use error::{DbError, Explain};
pub use sql::{DROP_SCHEMA_IF_EMPTY, LOCK_SCHEMA, SET_PRIVILEGES, create_schema};
pub use target::{Target, switchover};
