//! The payload of load queues. An attempt's number serves as its epoch.

use bytes::Bytes;
use millrace_model::{
    Position,
    schema::{Description, LoadedTable},
    varint::{put, take},
};
use serde::{Deserialize, Serialize};

use crate::envelope::{self, Opener, Unreadable};

const START: u64 = 0;
const ROWS: u64 = 1;
const END: u64 = 2;

#[derive(Clone, Debug, PartialEq)]
pub enum LoadEntry {
    Start(LoadStart),
    /// Whole rows in COPY's text format. `before` counts the table's earlier rows, which shows
    /// repeats and holes.
    Rows {
        table: u32,
        before: u64,
        count: u64,
        last: bool,
        data: Bytes,
    },
    /// Nothing more will come for requests up to this one.
    End {
        request: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoadStart {
    /// The newest request that this attempt serves.
    pub request: u64,
    /// The rows hold every transaction up to here, and no other.
    pub snapshot: Position,
    /// The name of the source's slot, by which a destination that is the source is recognised.
    pub slot: String,
    /// The tables whose rows follow. An entry without these or a description is passed over, and its rows are asked for again.
    #[serde(default)]
    pub loaded: Vec<LoadedTable>,
    #[serde(default)]
    pub description: Description,
}

impl LoadEntry {
    pub fn seal(&self, attempt: u64) -> Vec<Vec<u8>> {
        let mut out = Vec::new();
        match self {
            LoadEntry::Start(start) => {
                put(&mut out, START);
                serde_json::to_writer(&mut out, start).expect("descriptions have only string keys");
            }
            LoadEntry::Rows { table, before, count, last, data } => {
                for number in [ROWS, (*table).into(), *before, *count, (*last).into()] {
                    put(&mut out, number);
                }
                out.extend_from_slice(data);
            }
            LoadEntry::End { request } => [END, *request].into_iter().for_each(|number| put(&mut out, number)),
        }
        envelope::seal(attempt, &out)
    }

    fn decode(payload: &Bytes) -> Option<Self> {
        let input = &mut &payload[..];
        match take(input)? {
            START => serde_json::from_slice(input).ok().map(LoadEntry::Start),
            ROWS => Some(LoadEntry::Rows {
                table: take(input)?.try_into().ok()?,
                before: take(input)?,
                count: take(input)?,
                last: take(input)? != 0,
                data: payload.slice_ref(input),
            }),
            END => Some(LoadEntry::End { request: take(input)? }),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct LoadReader(Opener);

impl LoadReader {
    /// The entry that this message completes, with its attempt.
    pub fn push(&mut self, message: &[u8]) -> Result<Option<(u64, LoadEntry)>, Unreadable> {
        let Some(opened) = self.0.push(0, message)? else { return Ok(None) };
        let entry = LoadEntry::decode(&opened.payload).ok_or(Unreadable::Damaged)?;
        Ok(Some((opened.epoch, entry)))
    }
}
