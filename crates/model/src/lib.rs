//! The words that every other crate uses. No I/O.

pub mod api;
pub mod audit;
mod backlog;
pub mod binding;
mod change;
pub mod compare;
mod conflict;
pub mod copy;
pub mod database;
pub mod definitions;
mod fault;
mod finding;
pub mod hold;
mod id;
pub mod log;
mod memory;
pub mod money;
pub mod monitor;
mod name;
mod passage;
mod pause;
pub mod peer;
mod position;
pub mod report;
pub mod request;
pub mod schema;
mod signal;
pub mod site;
pub mod slice;
mod state;
pub mod switchover;
pub mod time;
mod url;
pub mod varint;

pub use backlog::Backlog;
pub use change::{Change, Header, Omissions, Op, Row, RowWriter, Shape, ShapeColumn, Value};
pub use conflict::{Conflict, ConflictKind, ConflictRecord, Contest, Resolution, Uploading, key_text, shown};
pub use fault::{Fault, Result, Severity, printable};
pub use finding::{Code, Finding, FindingSeverity};
pub use id::{Id, Installation};
pub use memory::{Budget, Reservation};
pub use name::{
    ColumnPattern, Pattern, Selection, TableName, TableRef, Target, quote_identifier, quote_literal, shell_word,
};
pub use passage::{Latency, Passage, TraceContext};
pub use pause::Pause;
pub use position::{After, Cursor, Lsn, Position};
pub use signal::{Passthrough, Route, RuleFailure, Signal};
pub use url::{Secrets, Url, UrlKind, mask as mask_passwords};
