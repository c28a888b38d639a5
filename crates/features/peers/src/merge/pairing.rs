//! Joins rows to their versions.
//!
//! A trigger writes a statement's versions after all of its rows, one for each key that a change has touched.

use foldhash::HashMap;
use millrace_model::{Change, Fault, FaultCode, Op, Position, RowWriter, TableName, Value, peer::state};

use super::{Amounts, Birth, Version, Write};

/// A row of `millrace.peer_versions`, as text.
#[derive(Clone, Copy)]
pub struct Stamp<'a> {
    pub key: &'a [u8],
    pub stamp: &'a [u8],
    pub version: &'a [u8],
    pub is_removal: bool,
    /// The writer had no record of this key.
    pub is_fresh: bool,
    born: Option<&'a [u8]>,
    base: Option<&'a [u8]>,
}

impl<'a> Stamp<'a> {
    pub fn read(change: &Change<'a>) -> Option<Self> {
        let mut values = change.new_values().skip(1).map(Value::text);
        let (key, stamp, version) = (values.next()??, values.next()??, values.next()??);
        let is_removal = values.next()?? != state::WRITTEN.as_bytes();
        Some(Self {
            key,
            stamp,
            version,
            is_removal,
            is_fresh: change.op == Op::Insert,
            born: values.next()?,
            base: values.next()?,
        })
    }

    fn write(&self) -> Option<Write> {
        let born = self.born.map_or(Some(Version::default()), Version::parse)?;
        let birth = Birth { version: born, amounts: Amounts::parse(self.base) };
        Some(Write { version: Version::parse(self.version)?, is_removal: self.is_removal, birth, ..Write::default() })
    }
}

/// The columns of a primary key, in key order. A key is their texts, all but the last prefixed by length and a colon.
#[derive(Clone, Copy)]
pub struct Keying<'a>(pub &'a [usize]);

impl Keying<'_> {
    pub fn key<'v>(self, values: impl Iterator<Item = Value<'v>>) -> Vec<u8> {
        let values: Vec<_> = values.take(self.0.iter().max().map_or(0, |last| last + 1)).collect();
        let mut key = Vec::new();
        for (place, column) in self.0.iter().enumerate() {
            let text = values.get(*column).and_then(|value| value.text()).unwrap_or_default();
            if place + 1 < self.0.len() {
                key.extend(format!("{}:", text.len()).bytes());
            }
            key.extend(text);
        }
        key
    }

    pub fn values(self, key: &str) -> Option<Vec<&str>> {
        let mut rest = key;
        let mut values = Vec::new();
        for _ in 1..self.0.len() {
            let (length, behind) = rest.split_once(':')?;
            let (value, behind) = behind.split_at_checked(length.parse().ok()?)?;
            values.push(value);
            rest = behind;
        }
        values.push(rest);
        Some(values)
    }

    /// The key that a change takes away, and the one that it writes.
    pub fn touched(self, change: &Change<'_>) -> [Option<Vec<u8>>; 2] {
        let written = change.new.map(|_| self.key(change.new_values()));
        [change.old.map(|old| self.key(old.values())).filter(|old| Some(old) != written.as_ref()), written]
    }

    /// How many versions follow a change.
    pub fn versions_due(self, change: &Change<'_>) -> i64 {
        let (Some(old), Op::Update) = (change.old, change.op) else { return 1 };
        let pairs = old.values().zip(change.new_values()).take(self.0.iter().max().map_or(0, |last| last + 1));
        1 + i64::from(pairs.enumerate().any(|(column, (old, new))| self.0.contains(&column) && old != new))
    }
}

pub fn unversioned(table: &TableName) -> Fault {
    Fault::new(
        FaultCode::PeerDiverged,
        format!("{table} has been changed without its versions, so the members would differ"),
        "Its triggers were off, or its primary key or replica identity is not the same at both members. \
         Enable the triggers or make the tables match, and run `millrace load` for this table and stream.",
    )
}

/// What the changes so far have made of one key.
#[derive(Default)]
pub struct Image {
    pub row: Option<RowWriter>,
    /// The increments that are not yet part of a write.
    pub increments: Amounts,
    pub is_inserted: bool,
    /// The index of the key's last change. `write` locates the key's last write.
    change: Option<usize>,
    write: Option<(Position, usize)>,
}

impl Image {
    /// An image from an earlier part of the transaction.
    pub fn earlier(row: Option<RowWriter>, increments: Amounts, is_inserted: bool) -> Self {
        Self { row, increments, is_inserted, ..Self::default() }
    }
}

pub struct Paired {
    pub key: Vec<u8>,
    pub write: Write,
    pub op: Op,
    pub position: Position,
    /// The indexes of the version's change and, if available, of the row's change.
    pub changes: (usize, Option<usize>),
}

/// Pairs one table's rows with their versions.
pub struct Pairing<'a> {
    table: &'a TableName,
    keying: Keying<'a>,
    counters: &'a [(String, usize)],
    pub images: HashMap<Vec<u8>, Image>,
    pub writes: Vec<Paired>,
}

impl<'a> Pairing<'a> {
    pub fn new(table: &'a TableName, keying: Keying<'a>, counters: &'a [(String, usize)]) -> Self {
        Self { table, keying, counters, images: HashMap::default(), writes: Vec::new() }
    }

    fn amounts<'v>(&self, values: impl Iterator<Item = Value<'v>>) -> Result<Amounts, Fault> {
        Amounts::of(values, self.counters).ok_or_else(|| {
            Fault::new(
                FaultCode::PeerDiverged,
                format!("a counter of {} is null or no number, so increments cannot be added to it", self.table),
                "Give it a number and NOT NULL, and run `millrace load` for this table and stream.",
            )
        })
    }

    pub fn take_row(&mut self, index: usize, change: &Change<'_>) -> Result<(), Fault> {
        let [gone, written] = self.keying.touched(change);
        let is_inserted = gone.is_some() || change.op == Op::Insert;
        if let Some(key) = gone {
            let image = self.images.entry(key).or_default();
            image.row = None;
            image.change = Some(index);
        }
        let Some(key) = written else { return Ok(()) };
        let mut increments = self.amounts(change.new_values())?;
        match change.old.filter(|_| change.schema.full_identity) {
            _ if is_inserted && change.new_values().all(|value| value != Value::Unchanged) => {}
            Some(old) => increments.subtract(&self.amounts(old.values())?),
            None => return Err(unversioned(self.table)),
        }
        let image = self.images.entry(key).or_default();
        image.row = Some(change.new_values().collect());
        image.change = Some(index);
        if is_inserted {
            image.increments = Amounts::default();
            image.is_inserted = true;
        } else {
            image.increments.add(&increments);
        }
        Ok(())
    }

    /// Triggers that change rows can bring versions out of order, so a transaction's last one goes with its last row.
    pub fn take_version(&mut self, index: usize, position: Position, stamp: &Stamp<'_>) -> Result<(), Fault> {
        let write = stamp.write().ok_or_else(|| unversioned(self.table))?;
        let mut paired = Paired { key: stamp.key.to_vec(), write, op: Op::Delete, position, changes: (index, None) };
        if stamp.is_removal {
            self.writes.push(paired);
            return Ok(());
        }
        let image = self.images.get_mut(stamp.key).ok_or_else(|| unversioned(self.table))?;
        let is_inserted = std::mem::take(&mut image.is_inserted);
        paired.write.row = image.row.clone();
        paired.write.increments = std::mem::take(&mut image.increments);
        paired.changes.1 = image.change;
        if image.row.is_some() {
            paired.op = if is_inserted { Op::Insert } else { Op::Update };
        }
        match image.write.filter(|(written_at, _)| *written_at == position).map(|(_, at)| &mut self.writes[at]) {
            Some(earlier) => {
                if !is_inserted {
                    paired.write.increments.add(&earlier.write.increments);
                    paired.op =
                        if (earlier.op, paired.op) == (Op::Insert, Op::Update) { Op::Insert } else { paired.op };
                }
                *earlier = paired;
            }
            None => {
                image.write = Some((position, self.writes.len()));
                self.writes.push(paired);
            }
        }
        Ok(())
    }
}
