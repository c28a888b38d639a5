//! The further contract of a destination whose consumers see the stream itself: each transaction under its
//! number, and each load at its place among them.

use async_trait::async_trait;
use bytes::Bytes;
use millrace_checkpoint::{Copying, TableEntry};
use millrace_model::{
    Finding, Header, Result,
    request::{Keys, Notice, Request},
};

use super::schema::SchemaSink;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PublishAs {
    First,
    /// The transaction has been published before.
    Resend,
    /// The transaction keeps its number, and has no changes.
    Skipped,
}

/// Some of a table's rows, in COPY's text format.
pub struct LoadedRows<'a> {
    pub entry: &'a TableEntry,
    pub copying: &'a Copying,
    pub data: &'a [u8],
    /// Whether the table's rows begin and end with these, and the load with this table.
    pub first: bool,
    pub last: bool,
    pub first_table: bool,
    pub last_table: bool,
    pub after_sequence: u64,
    /// The request that they answer, if any.
    pub request: Option<&'a Request>,
}

/// All of these methods join the sink's open transaction.
#[async_trait]
pub trait ConsumerSink: SchemaSink {
    /// What the sink is given to write or alter until `end` is this transaction's.
    fn begin(&mut self, header: Header, publish_as: PublishAs);

    fn end(&mut self) -> Result<()>;

    /// Notes on the applications' messages that the sink has left out, since they were too large.
    fn take_notes(&mut self) -> Vec<Finding>;

    /// Returns why the request's condition could not judge a row, if so.
    async fn load(&mut self, rows: LoadedRows<'_>) -> Result<Option<String>>;

    /// The consumers' requests from `offset` on, or else those still to come, and the offset at which they begin.
    /// `None` if consumers have no way to ask.
    async fn open_requests(&mut self, offset: Option<u64>) -> Result<Option<(Box<dyn RequestReader>, u64)>>;

    fn tell(&mut self, notice: &Notice);

    /// Checks a request for some of a table's rows. Returns the keys that the source can look them up by, if any.
    fn choose(&self, table: u32, request: &Request) -> Result<Option<Keys>, String>;
}

#[async_trait]
pub trait RequestReader: Send {
    /// Waits for a request, and returns it with its offset. Cancelling it loses nothing.
    async fn next(&mut self) -> Result<(u64, Bytes)>;
}
