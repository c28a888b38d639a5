//! Queries of PostgreSQL's catalog and rows that must be the same at the source and at the destination.

pub mod compare;
pub mod database;
pub mod describe;
pub mod digest;
pub mod extension;
pub mod guard;
pub mod originals;
