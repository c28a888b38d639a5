//! Pairs the rows of two ends through temporary files, in bounded memory.
//!
//! Each row's hash is summed in the range of its key. Only the rows of ranges whose sums differ are read
//! again, shared out among files that each fit in memory, and compared one by one.

use std::{
    collections::BTreeMap,
    fs::File,
    hash::{BuildHasher, RandomState},
    io::{
        BufRead, BufReader, BufWriter, Read, Seek, Write, {self},
    },
};

use millrace_model::{Row, RowWriter, Value};

use crate::{Cell, write::Cells};

const RANGES: usize = 1 << 16;
const PART_BYTES: u64 = 4 << 20;
const MOST_PARTS: u64 = 256;

/// Keys that are integers sort as their bytes do.
pub(crate) fn encode(cells: &Cells<'_>, columns: impl Iterator<Item = usize>) -> Vec<u8> {
    let mut row = RowWriter::default();
    for at in columns {
        let (tag, bytes): (u8, &[u8]) = match &cells[at] {
            None => (b'-', &[]),
            Some(Cell::Null) => (b'n', &[]),
            Some(Cell::Int(number)) => (b'i', &(number ^ i64::MIN).to_be_bytes()),
            Some(Cell::Float(number)) => (b'f', &number.to_be_bytes()),
            Some(Cell::Decimal(digits)) => (b'd', digits.as_bytes()),
            Some(Cell::Text(text)) => (b't', text.as_bytes()),
            Some(Cell::Bytes(bytes)) => (b'b', bytes),
        };
        row.push(Value::Text(&[&[tag], bytes].concat()));
    }
    row.row().0.to_vec()
}

pub(crate) fn decode(row: &[u8]) -> Cells<'_> {
    Row(row).values().map(cell).collect()
}

fn cell(value: Value<'_>) -> Option<Cell<'_>> {
    let (tag, bytes) = value.text()?.split_first()?;
    Some(match tag {
        b'n' => Cell::Null,
        b'i' => Cell::Int(i64::from_be_bytes(bytes.try_into().ok()?) ^ i64::MIN),
        b'f' => Cell::Float(f64::from_be_bytes(bytes.try_into().ok()?)),
        b'd' => Cell::Decimal(String::from_utf8_lossy(bytes).into()),
        b't' => Cell::Text(String::from_utf8_lossy(bytes)),
        b'b' => Cell::Bytes(bytes.into()),
        _ => return None,
    })
}

/// Pairs of byte strings in a file that has no name.
pub(crate) struct Pairs(BufWriter<File>);

impl Pairs {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(BufWriter::new(tempfile::tempfile()?)))
    }

    pub(crate) fn push(&mut self, pair: [&[u8]; 2]) -> io::Result<()> {
        pair.into_iter().try_for_each(|bytes| {
            self.0.write_all(&(bytes.len() as u64).to_le_bytes()).and_then(|()| self.0.write_all(bytes))
        })
    }

    /// Reads the pairs from the first on. Nothing can be added afterwards.
    pub(crate) fn read(&mut self) -> io::Result<impl Iterator<Item = io::Result<[Vec<u8>; 2]>> + Send + use<>> {
        self.0.rewind()?;
        let mut file = BufReader::new(self.0.get_ref().try_clone()?);
        let take = |file: &mut BufReader<File>| {
            let mut length = [0; 8];
            file.read_exact(&mut length)?;
            let mut bytes = vec![0; u64::from_le_bytes(length) as usize];
            file.read_exact(&mut bytes).map(|()| bytes)
        };
        Ok(std::iter::from_fn(move || match file.fill_buf() {
            Ok([]) => None,
            Ok(_) => Some(take(&mut file).and_then(|first| Ok([first, take(&mut file)?]))),
            Err(error) => Some(Err(error)),
        }))
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Source,
    Destination,
}

pub(crate) struct Spool {
    rows: [Pairs; 2],
    /// For each range, the source's sum less the destination's, and the bytes of both.
    ranges: Vec<(u64, u64)>,
    hasher: RandomState,
}

impl Spool {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { rows: [Pairs::new()?, Pairs::new()?], ranges: vec![(0, 0); RANGES], hasher: RandomState::new() })
    }

    fn range(&self, key: &[u8], row: &[u8]) -> usize {
        self.hasher.hash_one(if key.is_empty() { row } else { key }) as usize % RANGES
    }

    /// `key` is empty in a table without one.
    pub(crate) fn push(&mut self, side: Side, key: &[u8], row: &[u8]) -> io::Result<()> {
        let hash = self.hasher.hash_one(row);
        let range = self.range(key, row);
        let (sum, bytes) = &mut self.ranges[range];
        *sum = if let Side::Source = side { sum.wrapping_add(hash) } else { sum.wrapping_sub(hash) };
        // A row takes this much more in a map.
        *bytes += (key.len() + row.len() + 200) as u64;
        self.rows[side as usize].push([key, row])
    }

    /// The source's row and the destination's for each difference. A row that one side lacks is empty.
    pub(crate) fn differences(mut self) -> io::Result<Pairs> {
        let bytes: u64 = self.ranges.iter().filter(|(sum, _)| *sum != 0).map(|(_, bytes)| bytes).sum();
        let new_part = |_| Ok([Pairs::new()?, Pairs::new()?]);
        let mut parts =
            (0..bytes.div_ceil(PART_BYTES).min(MOST_PARTS)).map(new_part).collect::<io::Result<Vec<_>>>()?;
        for side in (0..2).filter(|_| bytes > 0) {
            for pair in self.rows[side].read()? {
                let [key, row] = pair?;
                let range = self.range(&key, &row);
                let count = parts.len();
                if self.ranges[range].0 != 0 {
                    parts[range % count][side].push([&key, &row])?;
                }
            }
        }
        let mut found = Pairs::new()?;
        for part in parts {
            let mut by_key: BTreeMap<Vec<u8>, [Vec<Vec<u8>>; 2]> = BTreeMap::new();
            for (side, mut rows) in part.into_iter().enumerate() {
                for pair in rows.read()? {
                    let [key, row] = pair?;
                    let sides = by_key.entry(if key.is_empty() { row.clone() } else { key }).or_default();
                    // Equal rows cancel out, as often as they occur.
                    match sides[1 - side].iter().rposition(|other| *other == row) {
                        Some(at) => _ = sides[1 - side].swap_remove(at),
                        None => sides[side].push(row),
                    }
                }
            }
            for sides in by_key.values() {
                for at in 0..sides[0].len().max(sides[1].len()) {
                    found.push(sides.each_ref().map(|rows| rows.get(at).map_or(&[][..], Vec::as_slice)))?;
                }
            }
        }
        Ok(found)
    }
}
