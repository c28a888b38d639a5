//! The messages that consumers get, and the reading of them. No I/O.

mod debezium;
mod records;
mod tables;
pub mod transaction;

use std::sync::Arc;

pub use debezium::left_out_columns;
use millrace_config::{Destination, Format};
use millrace_model::{Change, FaultCode, Header, Id, Position, Result, request::Notice, schema::TableSchema};
pub use records::{Record, Records};
use serde_json::Value as Json;
pub use tables::{Alteration, Table, TableSchemas};

/// The stream that writes the messages, with the settings of its destination.
#[derive(Clone)]
pub struct Author {
    pub subscription: String,
    pub destination: String,
    pub stream: Id,
    pub settings: Destination,
}

/// What the changes that follow belong to.
#[derive(Clone)]
pub enum Heading {
    Transaction { header: Header, resend: bool, skipped: bool },
    Load(Box<LoadHeading>),
}

/// The heading of one batch of a table's loaded rows.
#[derive(Clone)]
pub struct LoadHeading {
    pub table_schema: TableSchema,
    pub snapshot: Position,
    pub attempt: u64,
    /// The last transaction before the load.
    pub after_sequence: u64,
    /// The id of the request that the load serves.
    pub request: Option<Json>,
    /// Only the rows that were asked for come.
    pub partial: bool,
    /// How many messages the table has had.
    pub parts: u64,
    pub rows: usize,
    /// Whether the table's rows begin here and end here, and the same of the table among the load's.
    pub of_table: Ends,
    pub of_load: Ends,
}

#[derive(Clone, Copy, Debug)]
pub struct Ends {
    pub first: bool,
    pub last: bool,
}

/// The same calls give the same number of records, so that a transaction can be resumed in its middle.
pub trait Encoder: Send {
    fn begin(&mut self, heading: Heading);

    /// Fails if the change does not fit in a message. For an application's message, the transaction can then go on
    /// without it.
    fn change(&mut self, table: &Arc<Table>, change: &Change<'_>, out: &mut Records) -> Result<()>;

    fn schema(&mut self, command: &str, alterations: &[Alteration], out: &mut Records) -> Result<()>;

    fn end(&mut self, out: &mut Records) -> Result<()>;

    /// How many messages the table that is being loaded has had.
    fn parts(&self) -> u64 {
        0
    }

    fn tell(&mut self, notice: &Notice, out: &mut Records);
}

/// `last` is the position of the last transaction that has been published.
pub fn encoder(author: Author, last: Position) -> Box<dyn Encoder> {
    match author.settings.format {
        Format::Debezium => Box::new(debezium::Debezium::new(author, last)),
        Format::Transaction => Box::new(transaction::Writer::<transaction::JsonSyntax>::new(author)),
        Format::Xml => Box::new(transaction::Writer::<transaction::XmlSyntax>::new(author)),
    }
}

/// The message size that a broker accepts by default.
pub const USUAL_MESSAGE_BYTES: usize = 1_000_000;

impl Author {
    pub fn message_bytes(&self) -> usize {
        self.settings.max_message_bytes.map_or(USUAL_MESSAGE_BYTES, |size| size.0 as usize)
    }

    fn too_large(&self, what: &str, bytes: usize) -> millrace_model::Fault {
        millrace_model::Fault::new(
            FaultCode::MessageTooLarge,
            format!("{what} needs a message of {bytes} bytes, and max_message_bytes is {}", self.message_bytes()),
            "Raise that with `millrace define`, and the topic's max.message.bytes with it; or leave the large column out by a rule.",
        )
    }
}
