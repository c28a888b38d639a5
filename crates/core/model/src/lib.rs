//! The types that every other crate uses. No I/O.

mod backlog;
mod backoff;
pub mod binding;
mod capabilities;
mod change;
pub mod compare;
mod conflict;
pub mod copy;
pub mod database;
mod fault;
mod finding;
pub mod hold;
mod id;
mod json_schema;
mod memory;
mod name;
pub mod peer;
mod position;
pub mod report;
pub mod request;
pub mod rule;
pub mod schema;
mod secret;
pub mod settings;
mod signal;
pub mod site;
pub mod slice;
pub mod spelling;
pub mod switchover;
pub mod time;
mod trace_stamp;
mod url;
pub mod varint;

pub use backlog::Backlog;
pub use backoff::Backoff;
pub use capabilities::SourceCapabilities;
pub use change::{Change, ColumnSchema, Header, Omissions, Op, Row, RowSchema, RowWriter, Value};
pub use conflict::{Conflict, ConflictKind, ConflictRecord, Contest, Resolution, Uploading, key_text, shown};
pub use fault::{Fault, FaultCode, Result, Severity, Sqlstate, printable};
pub use finding::{Code, Finding, FindingSeverity};
pub use id::{Id, Installation};
pub use memory::{Budget, Reservation};
pub use name::{
    ColumnPattern, Pattern, Selection, TableName, TableRef, Target, Topic, quote_identifier, quote_literal, shell_word,
};
pub use position::{After, Cursor, Lsn, Position};
pub use secret::Secret;
pub use signal::{Passthrough, Route, RuleFailure, Signal};
pub use trace_stamp::{Latency, TraceContext, TraceStamp};
pub use url::{Secrets, Url, UrlKind, mask as mask_passwords, mask};
