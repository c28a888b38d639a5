//! Peer groups: PostgreSQL databases that all take writes.

pub mod merge;
pub mod sink;
pub mod source;
