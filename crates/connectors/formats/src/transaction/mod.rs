//! The formats `transaction` and `xml`: one message for each transaction, or for each part of a large one.

mod json;
mod read;
mod value;
mod write;
mod xml;

pub(crate) use json::JsonSyntax;
pub use read::{ColumnEntry, Entry, Fields, Message, MessageKind, Operation, TableHeader};
pub use value::{from_json, guess_type, reinterpret, to_json};
pub(crate) use write::Writer;
pub(crate) use xml::XmlSyntax;
