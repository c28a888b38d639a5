//! Gathers changes into messages of a limited size, whatever their syntax.

use std::{marker::PhantomData, sync::Arc};

use millrace_model::{
    Change, Op, Result,
    request::Notice,
    schema::{ColumnDefinition, TableSchema},
};
use millrace_types::value::time::show_moment;
use serde_json::{Map, Value as Json, json};

use super::value::timestamp;
use crate::{Alteration, Author, Encoder, Heading, LoadHeading, Record, Records, Table};

/// A message's fields, in their order.
pub(crate) type Fields<'a> = [(&'a str, Json)];

pub(crate) trait Syntax: Send {
    /// Writes what comes before the changes. `kind` is the message's type.
    fn open(kind: &str, fields: &Fields<'_>, has_changes: bool, out: &mut Vec<u8>);

    fn close(kind: &str, has_changes: bool, out: &mut Vec<u8>);

    /// The separator between two changes.
    const BETWEEN: &[u8];

    fn row(table: &Table, change: &Change<'_>, out: &mut Vec<u8>);

    /// Writes a change that is not a row's.
    fn other(fields: &Fields<'_>, out: &mut Vec<u8>);
}

pub(crate) struct Writer<S> {
    author: Author,
    topic: Arc<str>,
    heading: Option<Heading>,
    part: u64,
    /// The size of the part that is being gathered, without its changes.
    frame_bytes: usize,
    changes: Vec<u8>,
    scratch: Vec<u8>,
    syntax: PhantomData<S>,
}

fn moment(microseconds: i64) -> String {
    let text = show_moment(microseconds.into(), Some("+00"));
    timestamp(text.as_bytes()).map_or(text, |rfc3339| String::from_utf8_lossy(&rfc3339).into_owned())
}

fn described(table_schema: &TableSchema) -> Vec<(&'static str, Json)> {
    let column = |column: &ColumnDefinition| {
        let ColumnDefinition { name, number, kind, not_null, fill, .. } = column;
        let mut members = Map::from_iter(
            [
                ("name", json!(name)),
                ("number", json!(number)),
                ("type", json!(kind.sql())),
                ("nullable", json!(!not_null)),
            ]
            .map(|(key, value)| (key.into(), value)),
        );
        if !kind.is_built_in() {
            members.insert("source_type".into(), json!(kind.base.name));
        }
        members.extend(kind.labels.as_ref().map(|labels| ("labels".into(), json!(labels))));
        members.extend(kind.base.fraction_digits.map(|digits| ("fraction_digits".into(), json!(digits))));
        let fill = fill.as_ref().map(|fill| kind.shown(fill.as_bytes()));
        members.extend(fill.map(|fill| ("fill".into(), json!(String::from_utf8_lossy(&fill)))));
        members
    };
    let columns: Vec<_> = table_schema.columns.iter().filter(|column| !column.generated).map(column).collect();
    vec![
        ("table", json!(table_schema.table.name.to_string())),
        ("table_id", json!(table_schema.table.id)),
        ("columns", json!(columns)),
        ("primary_key", json!(table_schema.key)),
    ]
}

impl<S: Syntax> Writer<S> {
    /// What `last` and a longer number may add to a part.
    const SLACK: usize = 8;

    pub(crate) fn new(author: Author) -> Self {
        let topic = author.settings.topic.as_ref().map(ToString::to_string).unwrap_or_default().into();
        Self {
            author,
            topic,
            heading: None,
            part: 0,
            frame_bytes: 0,
            changes: Vec::new(),
            scratch: Vec::new(),
            syntax: PhantomData,
        }
    }

    /// A message's id. It is made of the stream's id and the numbers of what it names, so it is the same on every
    /// delivery.
    fn id(&self, table: u32, number: u64) -> Json {
        let stream = u128::from_str_radix(self.author.stream.as_str(), 16).unwrap_or_default();
        let bits = stream << 80
            | u128::from(table % 4096) << 64
            | u128::from(number ^ u64::from(table / 4096) << 42) & !(3 << 62);
        json!(uuid::Builder::from_custom_bytes(bits.to_be_bytes()).into_uuid())
    }

    fn author_fields(&self) -> Vec<(&'static str, Json)> {
        let Author { subscription, destination, stream, .. } = &self.author;
        vec![("subscription", json!(subscription)), ("destination", json!(destination)), ("stream_id", json!(stream))]
    }

    fn message(&self, changes: &[u8], is_last: bool, out: &mut Vec<u8>) {
        let mut fields = self.author_fields();
        let kind = match self.heading.as_ref().expect("changes follow a heading") {
            Heading::Transaction { header, resend, skipped } => {
                fields.extend([
                    ("sequence", json!(header.sequence)),
                    ("part", json!(self.part)),
                    ("last", json!(is_last)),
                    ("id", self.id(0, header.sequence)),
                ]);
                fields.extend([
                    ("position", json!(header.position.to_string())),
                    ("committed_at", json!(moment(header.committed_at))),
                    ("resend", json!(resend)),
                ]);
                if *skipped {
                    fields.push(("skipped", json!(true)));
                }
                "transaction"
            }
            Heading::Load(load) => {
                let LoadHeading { table_schema, snapshot, attempt, after_sequence, request, partial, of_table, .. } =
                    &**load;
                fields.extend([
                    ("after_sequence", json!(after_sequence)),
                    ("part", json!(self.part)),
                    ("last", json!(is_last && of_table.last)),
                ]);
                fields.extend([
                    ("id", self.id(table_schema.table.id, *attempt)),
                    ("position", json!(snapshot.to_string())),
                    ("partial", json!(partial)),
                ]);
                fields.extend(request.clone().map(|id| ("request", id)));
                fields.extend(if self.part == 1 {
                    described(table_schema)
                } else {
                    vec![("table", json!(table_schema.table.name.to_string()))]
                });
                "load"
            }
        };
        S::open(kind, &fields, true, out);
        out.extend_from_slice(changes);
        S::close(kind, true, out);
    }

    fn start_part(&mut self) {
        self.part += 1;
        self.changes.clear();
        self.changes.shrink_to(2 * crate::USUAL_MESSAGE_BYTES);
        self.frame_bytes = 0;
    }

    fn send(&self, message: &[u8], out: &mut Records) {
        out.push(Record { topic: &self.topic, key: None, value: Some(message), is_change: false, header: None });
    }

    fn send_part(&self, is_last: bool, out: &mut Records) {
        let mut message = Vec::with_capacity(self.changes.len() + 512);
        self.message(&self.changes, is_last, &mut message);
        self.send(&message, out);
    }

    /// The size of this part if `more` bytes of changes were added. A small transaction is spared the measuring.
    fn size_with(&mut self, more: usize) -> usize {
        const LARGEST_TRANSACTION_FRAME: usize = 500;
        let changes = self.changes.len() + S::BETWEEN.len() + more;
        let is_small = matches!(self.heading, Some(Heading::Transaction { .. }))
            && changes + LARGEST_TRANSACTION_FRAME <= self.author.message_bytes();
        if self.frame_bytes == 0 && !is_small {
            let mut frame = Vec::new();
            self.message(&[], false, &mut frame);
            self.frame_bytes = frame.len() + Self::SLACK;
        }
        self.frame_bytes + changes
    }

    /// Adds the change that `write` makes, in the next part if need be.
    fn add(
        &mut self,
        write: impl FnOnce(&mut Vec<u8>),
        describe: impl FnOnce() -> String,
        out: &mut Records,
    ) -> Result<()> {
        self.scratch.clear();
        self.scratch.shrink_to(crate::USUAL_MESSAGE_BYTES);
        write(&mut self.scratch);
        let limit = self.author.message_bytes();
        let bytes = self.scratch.len();
        let describes_table = matches!(self.heading, Some(Heading::Load(_))) && self.part == 1;
        if self.size_with(bytes) > limit && (!self.changes.is_empty() || describes_table && self.frame_bytes <= limit) {
            self.send_part(false, out);
            self.start_part();
        }
        // A file has no limit of its own.
        let is_limited = self.author.settings.url.is_kafka() || self.author.settings.max_message_bytes.is_some();
        let size = self.size_with(bytes);
        if size > limit && is_limited {
            return Err(self.author.too_large(&describe(), size));
        }
        if !self.changes.is_empty() {
            self.changes.extend_from_slice(S::BETWEEN);
        }
        self.changes.extend_from_slice(&self.scratch);
        Ok(())
    }
}

impl<S: Syntax> Encoder for Writer<S> {
    fn begin(&mut self, heading: Heading) {
        self.part = if let Heading::Load(load) = &heading { load.parts } else { 0 };
        self.heading = Some(heading);
        self.start_part();
    }

    fn change(&mut self, table: &Arc<Table>, change: &Change<'_>, out: &mut Records) -> Result<()> {
        let write = |out: &mut Vec<u8>| match change.message() {
            Some((prefix, content)) => {
                let mut fields = vec![
                    ("table", Json::Null),
                    ("op", json!("message")),
                    ("prefix", json!(String::from_utf8_lossy(prefix))),
                ];
                match str::from_utf8(content) {
                    Ok(text) => fields.push(("content", json!(text))),
                    Err(_) => fields.extend([
                        ("content", json!(base64::Engine::encode(&base64::prelude::BASE64_STANDARD, content))),
                        ("encoding", json!("base64")),
                    ]),
                }
                S::other(&fields, out)
            }
            None => S::row(table, change, out),
        };
        let is_description = change.op == Op::Truncate && matches!(self.heading, Some(Heading::Load(_)));
        self.add(
            write,
            || {
                if is_description {
                    format!("the description of {}", table.schema.name)
                } else {
                    table.describe(change)
                }
            },
            out,
        )
    }

    fn schema(&mut self, command: &str, alterations: &[Alteration], out: &mut Records) -> Result<()> {
        let command_fields = [("op", json!("schema")), ("command", json!(command))];
        if alterations.is_empty() {
            return self.add(
                |out| S::other(&[&[("table", Json::Null)], &command_fields[..]].concat(), out),
                || command.into(),
                out,
            );
        }
        for Alteration { table_schema, former_name, dropped, left, reload } in alterations {
            let mut fields = described(table_schema);
            fields.splice(1..1, command_fields.clone());
            fields.extend(former_name.as_ref().map(|name| ("former_name", json!(name.to_string()))));
            fields.extend(
                [("dropped", dropped), ("left", left), ("reload", reload)]
                    .into_iter()
                    .filter(|(_, is_set)| **is_set)
                    .map(|(name, _)| (name, json!(true))),
            );
            self.add(|out| S::other(&fields, out), || format!("the description of {}", table_schema.table.name), out)?;
        }
        Ok(())
    }

    fn end(&mut self, out: &mut Records) -> Result<()> {
        self.send_part(true, out);
        Ok(())
    }

    fn parts(&self) -> u64 {
        self.part
    }

    fn tell(&mut self, notice: &Notice, out: &mut Records) {
        let (kind, notice_fields) = match notice {
            Notice::Status(notice_fields) | Notice::Heartbeat(notice_fields) => ("status", notice_fields),
            Notice::Reply(notice_fields) => ("reply", notice_fields),
        };
        let mut fields: Vec<(&str, Json)> = self.author_fields();
        fields.extend(notice_fields.iter().map(|(name, value)| (name.as_str(), value.clone())));
        fields.push(("sent_at", json!(moment(millrace_model::time::now()))));
        let mut message = Vec::new();
        S::open(kind, &fields, false, &mut message);
        S::close(kind, false, &mut message);
        self.send(&message, out);
    }
}
