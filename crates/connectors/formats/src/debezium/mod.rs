//! The format `debezium`: which events a change makes, and their envelopes. `coding` has the values.

mod coding;
mod schemas;
mod spatial;
mod table;

use std::{io::Write, sync::Arc};

use foldhash::HashMap;
use millrace_config::Decimals;
use millrace_model::{
    Change, Code, Finding, Header, Lsn, Op, Position, Result, Value,
    request::Notice,
    schema::{ColumnDefinition, TableSchema},
};
use millrace_types::value::json;
use table::Prepared;

use self::coding::Coding;
use crate::{Alteration, Author, Encoder, Heading, LoadHeading, Record, Records, Table};

const VERSION: &str = concat!("millrace-", env!("CARGO_PKG_VERSION"));
const MESSAGES: &str = "messages";

/// The finding for a table with columns that this format has no field for.
pub fn left_out_columns(table_schema: &TableSchema) -> Option<Finding> {
    let cause = |column: &ColumnDefinition| match Coding::of(&column.kind, Decimals::default()) {
        Some(_) => None,
        None if column.generated => None,
        None => Some(format!("{} ({})", column.name, column.kind.base.name)),
    };
    let columns: Vec<String> = table_schema.columns.iter().filter_map(cause).collect();
    (!columns.is_empty()).then(|| {
        Code::ColumnLeftOut.finding(format!(
            "the events of {} lack {}, since Debezium's format has no form for the type. Use the format `transaction`, or give a rule the `columns` that are wanted.",
            table_schema.table.name,
            columns.join(", ")
        ))
    })
}

/// A topic of Debezium's own, with the schemas of its keys and values.
struct Channel(Arc<str>, [String; 2]);

/// One change event of a table.
#[derive(Clone, Copy)]
struct Event<'a> {
    op: u8,
    key: &'a [u8],
    before: Option<&'a [Value<'a>]>,
    after: Option<&'a [Value<'a>]>,
    header: Option<(&'static str, &'a [u8])>,
}

pub(crate) struct Debezium {
    author: Author,
    prefix: String,
    tables: HashMap<u32, Arc<Prepared>>,
    messages: Channel,
    transactions: Channel,
    heartbeats: Channel,
    header: Header,
    load: Option<LoadHeading>,
    last_commit: Lsn,
    /// The transaction topic has had its BEGIN.
    is_announced: bool,
    /// The events so far, in all and by table.
    count: usize,
    counts: Vec<(String, u64)>,
    /// The parts of the source block that are the same throughout a transaction, for one database.
    source: Option<[Vec<u8>; 3]>,
    now: u128,
    key: Vec<u8>,
    value: Vec<u8>,
}

fn now() -> u128 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos()
}

impl Debezium {
    pub(crate) fn new(author: Author, last: Position) -> Self {
        let prefix = author.settings.topic.as_ref().map(ToString::to_string).unwrap_or_default();
        let messages = Channel(format!("{prefix}.message").into(), schemas::of_message());
        let transactions = Channel(format!("{prefix}.transaction").into(), schemas::of_transaction());
        let heartbeats = Channel(format!("__debezium-heartbeat.{prefix}").into(), schemas::of_heartbeat());
        Self {
            author,
            prefix,
            tables: HashMap::default(),
            messages,
            transactions,
            heartbeats,
            header: Header::default(),
            load: None,
            last_commit: last.lsn,
            count: 0,
            counts: Vec::new(),
            source: None,
            is_announced: false,
            now: 0,
            key: Vec::new(),
            value: Vec::new(),
        }
    }

    /// Starts a key or a value. Returns what ends it.
    fn wrap(&self, schema: &str, out: &mut Vec<u8>) -> &'static [u8] {
        out.clear();
        out.shrink_to(crate::USUAL_MESSAGE_BYTES);
        if self.author.settings.schemas == Some(false) {
            return b"";
        }
        for part in [b"{\"schema\":", schema.as_bytes(), b",\"payload\":"] {
            out.extend_from_slice(part);
        }
        b"}"
    }

    /// Returns the record's size.
    fn send(&self, Channel(topic, schemas): &Channel, payloads: [&[u8]; 2], out: &mut Records) -> usize {
        let [key, value] = [0, 1].map(|index| {
            let mut start = Vec::new();
            let end = self.wrap(&schemas[index], &mut start);
            [&start, payloads[index], end].concat()
        });
        out.push(Record { topic, key: Some(&key), value: Some(&value), is_change: false, header: None });
        key.len() + value.len()
    }

    fn has_metadata(&self) -> bool {
        self.author.settings.transaction_metadata && self.load.is_none() && self.header.xid > 0
    }

    /// `counted` are the members that count the transaction's events.
    fn send_boundary(&self, status: &str, lsn: Lsn, counted: &str, out: &mut Records) {
        let id = format!("\"id\":\"{}:{}\"", self.header.xid, lsn.0);
        let at = self.header.committed_at / 1000;
        let value = format!(r#"{{"status":"{status}",{id},{counted},"ts_ms":{at}}}"#);
        self.send(&self.transactions, [format!("{{{id}}}").as_bytes(), value.as_bytes()], out);
    }

    /// The source block's `snapshot`, as JSON. Outside a load it is null, which the converter replaces
    /// with the schema's default.
    fn snapshot_mark(&self) -> &'static str {
        let Some(LoadHeading { partial, rows, of_table, of_load, .. }) = &self.load else {
            return if self.author.settings.defaults_for_nulls == Some(false) { "null" } else { r#""false""# };
        };
        match (of_table.first && self.count == 1, of_table.last && self.count == *rows) {
            _ if *partial => r#""incremental""#,
            (_, true) if of_load.last => r#""last""#,
            (true, _) if of_load.first => r#""first""#,
            (_, true) => r#""last_in_data_collection""#,
            (true, _) => r#""first_in_data_collection""#,
            _ => r#""true""#,
        }
    }

    /// Counts an event, and writes its source block and its transaction block.
    fn write_blocks(&mut self, table: &Table, place: &str, collection: &str, lsn: Lsn) {
        self.count += 1;
        let mark = self.snapshot_mark();
        let has_metadata = self.has_metadata();
        let Header { committed_at: at, xid, .. } = self.header;
        let [start, middle, times] = self.source.get_or_insert_with(|| {
            let last = if self.load.is_some() || self.last_commit.0 == 0 {
                "null".into()
            } else {
                format!(r#"\"{}\""#, self.last_commit.0)
            };
            [
                format!(
                    r#""source":{{"version":"{VERSION}","connector":"postgresql","name":"{}","ts_ms":{},"snapshot":"#,
                    self.prefix,
                    at / 1000
                ),
                format!(r#","db":{},"sequence":"[{last},\""#, json::quoted(&table.table_schema.database)),
                format!(r#"\"]","ts_us":{at},"ts_ns":{},"#, at.saturating_mul(1000)),
            ]
            .map(String::into_bytes)
        });
        let value = &mut self.value;
        let mut digits = itoa::Buffer::new();
        let digits = digits.format(lsn.0).as_bytes();
        for part in [start, mark.as_bytes(), middle, digits, times, place.as_bytes(), b",\"txId\":"] {
            value.extend_from_slice(part);
        }
        if xid == 0 && self.load.is_none() {
            value.extend(b"null")
        } else {
            json::integer(xid, value)
        }
        for part in [b",\"lsn\":", digits, br#","xmin":null,"origin":null,"origin_lsn":null},"transaction":"#] {
            value.extend_from_slice(part);
        }
        if !has_metadata {
            return value.extend(b"null");
        }
        let index = self.counts.iter().position(|(name, _)| name == collection).unwrap_or_else(|| {
            self.counts.push((collection.into(), 0));
            self.counts.len() - 1
        });
        self.counts[index].1 += 1;
        _ = write!(
            value,
            r#"{{"id":"{xid}:{}","total_order":{},"data_collection_order":{}}}"#,
            lsn.0, self.count, self.counts[index].1
        );
    }

    /// Returns the record's size.
    fn send_event(&mut self, table: &Prepared, event: Event<'_>, lsn: Lsn, out: &mut Records) -> usize {
        let mut key = std::mem::take(&mut self.key);
        let mut value = std::mem::take(&mut self.value);
        let end = self.wrap(&table.key_schema, &mut key);
        for part in [event.key, end] {
            key.extend_from_slice(part);
        }
        self.wrap(if event.after.is_some() { &table.value_schema } else { &table.removal_schema }, &mut value);
        let row = |row: Option<&[Value<'_>]>, value: &mut Vec<u8>| match row {
            Some(row) => table.write_row(row, value),
            None => value.extend(b"null"),
        };
        let start = value.len();
        let is_flat = self.author.settings.flatten;
        if !is_flat {
            value.extend(b"{\"before\":");
            row(event.before, &mut value);
            value.extend(b",\"after\":");
            row(event.after, &mut value);
            value.push(b',');
        }
        self.value = value;
        self.write_blocks(&table.table, &table.place, &table.collection, lsn);
        let value = &mut self.value;
        if is_flat {
            value.truncate(start);
            row(event.after, value);
        } else {
            let mut digits = itoa::Buffer::new();
            let nanos = digits.format(self.now as u64).as_bytes();
            let unit = |fewer: usize| &nanos[..nanos.len().saturating_sub(fewer).max(1)];
            for part in [
                b",\"op\":\"",
                &[event.op][..],
                b"\",\"ts_ms\":",
                unit(6),
                b",\"ts_us\":",
                unit(3),
                b",\"ts_ns\":",
                nanos,
                b"}",
            ] {
                value.extend_from_slice(part);
            }
        }
        value.extend_from_slice(end);
        let record = |value| Record {
            topic: &table.topic,
            key: Some(&key[..]).filter(|_| !event.key.is_empty()),
            value,
            is_change: true,
            header: event.header,
        };
        out.push(record(Some(value)));
        if event.op == b'd' && !is_flat && self.author.settings.tombstones != Some(false) {
            out.push(record(None));
        }
        let size = key.len() + value.len();
        self.key = key;
        size
    }

    /// The most bytes that the record of an application's message can take. It is known before the message is counted
    /// among its transaction's events.
    fn most_bytes(&self, table: &Table, (prefix, content): (&[u8], &[u8])) -> usize {
        const BLOCKS: usize = 800;
        let Channel(_, schemas) = &self.messages;
        let mut wrapping = Vec::new();
        let ends: usize = schemas.iter().map(|schema| self.wrap(schema, &mut wrapping).len()).sum();
        let names = 2 * json::quoted(&String::from_utf8_lossy(prefix)).len()
            + self.prefix.len()
            + 6 * table.table_schema.database.len();
        BLOCKS + wrapping.len() + ends + names + content.len().div_ceil(3) * 4
    }

    fn send_message(&mut self, table: &Table, (prefix, content): (&[u8], &[u8]), lsn: Lsn, out: &mut Records) -> usize {
        let prefix = format!("{{\"prefix\":{}", json::quoted(&String::from_utf8_lossy(prefix)));
        self.value = format!(r#"{{"op":"m","ts_ms":{},"#, self.now / 1_000_000).into_bytes();
        self.write_blocks(table, r#""schema":"","table":"""#, MESSAGES, lsn);
        self.value.extend(format!(",\"message\":{prefix},\"content\":").bytes());
        json::base64(content, &mut self.value);
        self.value.extend(b"}}");
        self.send(&self.messages, [(prefix + "}").as_bytes(), &self.value], out)
    }

    /// Returns the size of the largest record.
    fn send_change(&mut self, table: &Arc<Table>, change: &Change<'_>, lsn: Lsn, out: &mut Records) -> usize {
        let known = self.tables.get(&change.schema.table).filter(|known| Arc::ptr_eq(&known.table, table)).cloned();
        let table = known.unwrap_or_else(|| {
            let prepared = Arc::new(Prepared::new(table, &self.prefix, &self.author.settings));
            self.tables.entry(change.schema.table).insert_entry(prepared).get().clone()
        });
        let old: Option<Vec<Value<'_>>> = change.old.map(|old| old.values().collect());
        let new: Option<Vec<Value<'_>>> = change.new.map(|_| change.new_values().collect());
        let mut old_key = Vec::new();
        let mut new_key = Vec::new();
        if let Some(old) = &old {
            table.write_key(old, &mut old_key);
        }
        if let Some(new) = &new {
            table.write_key(new, &mut new_key);
        }
        let before = old.as_deref();
        let after = new.as_deref();
        let created = Event {
            op: if self.load.is_some() { b'r' } else { b'c' },
            key: &new_key,
            before: None,
            after,
            header: None,
        };
        let deleted = Event { op: b'd', key: &old_key, before, after: None, header: None };
        let mut send = |event| self.send_event(&table, event, lsn, out);
        match change.op {
            Op::Insert => send(created),
            Op::Delete => send(deleted),
            Op::Update if old.is_some() && old_key != new_key && table.logs_key() => {
                let size = send(Event { header: Some(("__debezium.newkey", &new_key)), ..deleted });
                size.max(send(Event { header: Some(("__debezium.oldkey", &old_key)), ..created }))
            }
            Op::Update => send(Event { op: b'u', before, ..created }),
            Op::Truncate if table.wants_truncates => send(Event { op: b't', ..deleted }),
            Op::Truncate => 0,
        }
    }
}

impl Encoder for Debezium {
    fn begin(&mut self, heading: Heading) {
        self.count = 0;
        self.source = None;
        self.now = now();
        self.is_announced = false;
        self.counts.clear();
        (self.header, self.load) = match heading {
            Heading::Transaction { header, .. } => (header, None),
            Heading::Load(load) => (
                Header { position: load.snapshot, committed_at: (self.now / 1000) as i64, ..Header::default() },
                Some(*load),
            ),
        };
    }

    fn change(&mut self, table: &Arc<Table>, change: &Change<'_>, out: &mut Records) -> Result<()> {
        let lsn = if change.lsn.0 == 0 { self.header.position.lsn } else { change.lsn };
        if self.has_metadata() && !std::mem::replace(&mut self.is_announced, true) {
            self.send_boundary("BEGIN", lsn, r#""event_count":null,"data_collections":null"#, out);
        }
        let size = match change.message() {
            Some(message) if self.most_bytes(table, message) > self.author.message_bytes() => {
                self.most_bytes(table, message)
            }
            Some(message) => self.send_message(table, message, lsn, out),
            None if change.op == Op::Truncate && (self.load.is_some() || self.author.settings.flatten) => 0,
            None => self.send_change(table, change, lsn, out),
        };
        if size > self.author.message_bytes() {
            Err(self.author.too_large(&table.describe(change), size))
        } else {
            Ok(())
        }
    }

    fn schema(&mut self, _: &str, _: &[Alteration], _: &mut Records) -> Result<()> {
        Ok(())
    }

    fn end(&mut self, out: &mut Records) -> Result<()> {
        if self.is_announced {
            let each = |(name, count): &(String, u64)| {
                format!(r#"{{"data_collection":{},"event_count":{count}}}"#, json::quoted(name))
            };
            let collections = self.counts.iter().map(each).collect::<Vec<_>>().join(",");
            self.send_boundary(
                "END",
                self.header.position.lsn,
                &format!(r#""event_count":{},"data_collections":[{collections}]"#, self.count),
                out,
            );
        }
        if self.load.is_none() {
            self.last_commit = self.header.position.lsn;
        }
        Ok(())
    }

    fn tell(&mut self, notice: &Notice, out: &mut Records) {
        if let Notice::Heartbeat(_) = notice {
            let [key, value] =
                [format!(r#"{{"serverName":"{}"}}"#, self.prefix), format!(r#"{{"ts_ms":{}}}"#, now() / 1_000_000)];
            self.send(&self.heartbeats, [key.as_bytes(), value.as_bytes()], out);
        }
    }
}
