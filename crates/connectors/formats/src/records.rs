//! Outgoing messages, in one buffer.

use std::{ops::Range, sync::Arc};

pub struct Record<'a> {
    /// Empty for a file.
    pub topic: &'a Arc<str>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// Whether the record is a row's change, rather than a message about the stream.
    pub is_change: bool,
    pub header: Option<(&'static str, &'a [u8])>,
}

struct Entry {
    topic: Arc<str>,
    key: Option<Range<usize>>,
    value: Option<Range<usize>>,
    is_change: bool,
    header: Option<(&'static str, Range<usize>)>,
}

#[derive(Default)]
pub struct Records {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
}

impl Records {
    /// Memory beyond this was taken for a large row, and is given back.
    const KEPT_BYTES: usize = 2 << 20;

    pub fn push(&mut self, Record { topic, key, value, is_change, header }: Record<'_>) {
        let mut keep = |bytes: &[u8]| {
            self.bytes.extend_from_slice(bytes);
            self.bytes.len() - bytes.len()..self.bytes.len()
        };
        let key = key.map(&mut keep);
        let value = value.map(&mut keep);
        let header = header.map(|(name, bytes)| (name, keep(bytes)));
        self.entries.push(Entry { topic: topic.clone(), key, value, is_change, header });
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Record<'_>> {
        let slice = |range: &Range<usize>| &self.bytes[range.clone()];
        self.entries.iter().map(move |Entry { topic, key, value, is_change, header }| Record {
            topic,
            key: key.as_ref().map(slice),
            value: value.as_ref().map(slice),
            is_change: *is_change,
            header: header.as_ref().map(|(name, value)| (*name, slice(value))),
        })
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn remove(&mut self, range: Range<usize>) {
        self.entries.drain(range);
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.bytes.clear();
        self.bytes.shrink_to(Self::KEPT_BYTES);
    }
}
