//! The sink calls that go to a site: each commit is a run of calls, cut into parts. No I/O.
//!
//! ```text
//! body  (position part is-last follows bytes(data))*
//! data  (bytes(json) bytes(payload))*, going on in the commit's next part
//! ```

use bytes::Bytes;
use millrace_checkpoint::{Progress, TableEntry};
use millrace_connector::DdlDecision;
use millrace_model::{
    Change, Cursor, Header, Lsn, Position, TableName, TableRef,
    schema::{Description, SchemaChange},
    site::Verdict,
    varint::{put, put_bytes, take, take_bytes},
};
use millrace_wire::{Event, Framer, Piece, Reader};
use serde::{Deserialize, Serialize};

use crate::{KeyRange, Point};

/// A call for the site to replay. Most are methods of [`millrace_batch::Sink`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Call {
    /// How the checkpoint has changed. With `is_whole`, the checkpoint has no other tables.
    #[serde(rename = "ledger")]
    Checkpoint {
        progress: Box<Progress>,
        tables: Vec<(u32, Option<TableEntry>)>,
        is_whole: bool,
    },
    /// The payload is frames.
    Write,
    /// In place of their echoes: the site's own changes, each with its table, as the source has made them.
    Own(Vec<(u32, u64)>),
    Verdict(Verdict),
    Keys(Vec<KeyRange>),
    Alter {
        change: Box<SchemaChange>,
        position: Position,
        arrived: Vec<u32>,
        #[serde(rename = "consent")]
        decision: DdlDecision,
    },
    #[serde(rename = "conform")]
    Reconcile(Description, Position),
    Prepare(Vec<TableEntry>, Description, Position),
    Run(String),
    Clear(TableName, bool),
    /// The payload is rows.
    Copy(TableName, Vec<String>),
    #[serde(rename = "untie")]
    DropForeignKeys(Vec<TableRef>, Position),
    Build(TableRef, Position),
    Finish,
}

impl Call {
    pub fn put(&self, payload: &[u8], out: &mut Vec<u8>) {
        put_bytes(out, &serde_json::to_vec(self).expect("calls have only string keys"));
        put_bytes(out, payload);
    }

    pub fn frames(changes: &[Change<'_>]) -> Vec<u8> {
        let mut framer = Framer::new(0, Position::default());
        let mut out = Vec::new();
        framer.begin(Header { position: Position::new(1, Lsn(1)), ..Header::default() });
        for change in changes {
            framer.change(change);
        }
        framer.commit();
        framer.flush();
        while let Some(sealed) = framer.take() {
            for message in sealed.messages {
                put_bytes(&mut out, &message);
            }
        }
        out
    }

    pub fn pieces(mut payload: &[u8]) -> Option<Vec<Piece>> {
        let mut reader = Reader::new(Cursor::default());
        while !payload.is_empty() {
            reader.push(0, take_bytes(&mut payload)?).ok()?;
        }
        std::iter::from_fn(|| reader.pop())
            .map(|event| if let Event::Piece(piece) = event { Some(piece) } else { None })
            .collect()
    }

    /// Whether the call touches only rows, and so can share a transaction with the commits around it.
    pub fn is_plain(&self) -> bool {
        matches!(self, Call::Write | Call::Own(_) | Call::Verdict(_) | Call::Checkpoint { .. })
    }
}

/// Joins a commit's parts.
#[derive(Default)]
pub struct CallReader(Vec<u8>);

impl CallReader {
    /// The calls that this part completes. `None` if they cannot be read.
    pub fn push(&mut self, part: &Part) -> Option<Vec<(Call, Bytes)>> {
        self.0.extend_from_slice(&part.data);
        let mut rest = &self.0[..];
        let mut calls = Vec::new();
        loop {
            let mut next = rest;
            let Some((json, payload)) = take_bytes(&mut next).and_then(|json| Some((json, take_bytes(&mut next)?)))
            else {
                break;
            };
            calls.push((serde_json::from_slice(json).ok()?, Bytes::copy_from_slice(payload)));
            rest = next;
        }
        self.0.drain(..self.0.len() - rest.len());
        (self.0.is_empty() || !part.is_last).then_some(calls)
    }
}

pub struct Part {
    pub point: Point,
    pub is_last: bool,
    /// The checksum of all earlier parts, which reveals that the two ends' histories have diverged.
    pub follows: u32,
    pub data: Vec<u8>,
}

/// The `follows` checksum of the next part.
pub fn chained(follows: u32, data: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(follows);
    hasher.update(data);
    hasher.finalize()
}

impl Part {
    pub const BYTES: usize = 1 << 20;

    pub fn end(&self) -> Point {
        if self.is_last { (self.point.0.saturating_add(1), 0) } else { (self.point.0, self.point.1.saturating_add(1)) }
    }

    pub fn put(&self, out: &mut Vec<u8>) {
        for number in [self.point.0, self.point.1, self.is_last.into(), self.follows.into()] {
            put(out, number);
        }
        put_bytes(out, &self.data);
    }

    pub fn take(input: &mut &[u8]) -> Option<Self> {
        let point = (take(input)?, take(input)?);
        let is_last = take(input)? != 0;
        Some(Self { point, is_last, follows: take(input)?.try_into().ok()?, data: take_bytes(input)?.to_vec() })
    }
}
