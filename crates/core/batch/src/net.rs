//! Reduces a table's changes to what they come to.
//!
//! Written in the order deletes, updates, inserts, the result leaves the table as the changes
//! would one by one. It also keeps what they expected to find, so that a destination that differs
//! is noticed. Keys are compared as text: the source spells an existing row's key the same way
//! each time, and logs a new spelling as a key change.

use std::{
    collections::hash_map::Entry,
    hash::{Hash, Hasher},
};

use foldhash::{HashMap, HashMapExt};
use millrace_model::{Change, Op, Row, Value};

/// A row's values, one per column.
pub type Values<'n, 'a> = &'n [Value<'a>];

/// Rows lie side by side in one allocation.
struct Rows<'a> {
    width: usize,
    values: Vec<Value<'a>>,
}

impl<'a> Rows<'a> {
    fn push(&mut self, row: impl Iterator<Item = Value<'a>>) -> usize {
        let start = self.values.len();
        self.values.extend(row);
        start
    }

    fn get(&self, start: usize) -> &[Value<'a>] {
        &self.values[start..start + self.width]
    }
}

/// One row through all its changes, whatever keys it took.
struct Life {
    /// The row's identity before the first change; `None` if it was inserted.
    origin: Option<usize>,
    /// The row's latest values; `None` once it is deleted.
    now: Option<usize>,
}

pub struct Net<'a> {
    rows: Rows<'a>,
    lives: Vec<Life>,
    absent: Vec<usize>,
    /// Some update changes a key.
    pub moves_keys: bool,
}

impl<'a> Net<'a> {
    fn new(width: usize, changes: usize) -> Self {
        let rows = Rows { width, values: Vec::with_capacity(width * changes) };
        Self { rows, lives: Vec::with_capacity(changes), absent: Vec::new(), moves_keys: false }
    }

    /// The identities of the rows to delete, each of which must exist.
    pub fn deletes(&self) -> impl Iterator<Item = Values<'_, 'a>> {
        self.lives.iter().filter(|life| life.now.is_none()).filter_map(|life| Some(self.rows.get(life.origin?)))
    }

    /// The identity of each row to update, which must exist, and its new values.
    pub fn updates(&self) -> impl Iterator<Item = (Values<'_, 'a>, Values<'_, 'a>)> {
        self.lives.iter().filter_map(|life| Some((self.rows.get(life.origin?), self.rows.get(life.now?))))
    }

    pub fn inserts(&self) -> impl Iterator<Item = Values<'_, 'a>> {
        self.lives.iter().filter(|life| life.origin.is_none()).filter_map(|life| Some(self.rows.get(life.now?)))
    }

    /// Keys that came and went: no row may have them once the deletes are done.
    pub fn absent(&self) -> impl Iterator<Item = Values<'_, 'a>> {
        self.absent.iter().map(|start| self.rows.get(*start))
    }
}

#[derive(Clone, Copy)]
struct Key<'k, 'a> {
    /// Ascending.
    columns: &'k [usize],
    row: Row<'a>,
    /// Fills in key values that an update did not log again.
    old: Option<Row<'a>>,
}

impl<'a> Key<'_, 'a> {
    fn values(&self) -> impl Iterator<Item = Value<'a>> {
        let mut row = self.row.values();
        let mut next = 0;
        self.columns.iter().map(move |&column| {
            let value = row.nth(column - next).unwrap_or(Value::Null);
            next = column + 1;
            match (value, self.old) {
                (Value::Unchanged, Some(old)) => old.values().nth(column).unwrap_or(value),
                _ => value,
            }
        })
    }
}

impl Hash for Key<'_, '_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for value in self.values() {
            state.write(value.text().unwrap_or_default());
        }
    }
}

impl PartialEq for Key<'_, '_> {
    fn eq(&self, other: &Self) -> bool {
        self.values().eq(other.values())
    }
}

impl Eq for Key<'_, '_> {}

struct Place {
    /// The life that has this key now.
    holder: Option<usize>,
    /// If the first change expected no row here: values that spell the key.
    expected_free: Option<usize>,
}

/// For a table with a unique `key` (ascending column numbers). `None` if the changes contradict
/// each other, as they may after a skip.
pub fn by_key<'a>(changes: &[Change<'a>], width: usize, key: &[usize]) -> Option<Net<'a>> {
    let mut net = Net::new(width, changes.len());
    if changes.iter().all(|change| change.op == Op::Insert) {
        for change in changes {
            let now = Some(net.rows.push(change.new_values()));
            net.lives.push(Life { origin: None, now });
        }
        return Some(net);
    }
    let mut places: HashMap<Key<'_, 'a>, Place> = HashMap::with_capacity(changes.len());
    for change in changes {
        let from = Key { columns: key, row: change.identity(), old: None };
        let to = change.new.map(|row| Key { columns: key, row, old: change.old });
        let stays = change.op == Op::Update && (change.old.is_none() || to == Some(from));
        let life = if change.op == Op::Insert {
            net.lives.push(Life { origin: None, now: None });
            net.lives.len() - 1
        } else {
            let place = places.entry(from).or_insert_with(|| {
                let origin = net.rows.push(from.row.values());
                net.lives.push(Life { origin: Some(origin), now: None });
                Place { holder: Some(net.lives.len() - 1), expected_free: None }
            });
            if stays { place.holder? } else { place.holder.take()? }
        };
        let Some(to) = to else {
            net.lives[life].now = None;
            continue;
        };
        let now = net.merge(life, change, stays);
        if !stays {
            net.moves_keys |= change.op == Op::Update;
            match places.entry(to) {
                Entry::Occupied(place) if place.get().holder.is_some() => return None,
                Entry::Occupied(mut place) => place.get_mut().holder = Some(life),
                Entry::Vacant(place) => _ = place.insert(Place { holder: Some(life), expected_free: Some(now) }),
            }
        }
    }
    net.absent =
        places.values().filter(|place| place.holder.is_none()).filter_map(|place| place.expected_free).collect();
    Some(net)
}

impl<'a> Net<'a> {
    /// Lays a change's values over a life's, and returns where they are.
    fn merge(&mut self, life: usize, change: &Change<'a>, same_key: bool) -> usize {
        let now = match (self.lives[life].now, self.lives[life].origin) {
            (Some(now), _) if same_key => now,
            // The first update's own values named the row, so they are already there.
            (None, Some(origin)) if change.old.is_none() => return *self.lives[life].now.insert(origin),
            // The earlier values may spell a key that is still needed.
            (Some(now), _) => {
                self.rows.values.extend_from_within(now..now + self.rows.width);
                self.rows.values.len() - self.rows.width
            }
            (None, _) => return *self.lives[life].now.insert(self.rows.push(change.new_values())),
        };
        for (value, new) in self.rows.values[now..].iter_mut().zip(change.new_values()) {
            if new != Value::Unchanged {
                *value = new;
            }
        }
        *self.lives[life].now.insert(now)
    }
}

/// For a table without a key, whose old rows are logged whole. Equal rows are interchangeable, so
/// an update is a delete and an insert, and a delete cancels an earlier insert.
pub fn by_content<'a>(changes: &[Change<'a>], width: usize) -> Net<'a> {
    let mut net = Net::new(width, changes.len());
    let removes = changes.iter().any(|change| change.op != Op::Insert);
    let mut inserted: HashMap<Vec<Value<'a>>, Vec<usize>> = HashMap::new();
    for change in changes {
        if let Some(old) = change.old {
            match inserted.get_mut(&old.values().collect::<Vec<_>>()).and_then(Vec::pop) {
                Some(life) => net.lives[life].now = None,
                None => {
                    let origin = Some(net.rows.push(old.values()));
                    net.lives.push(Life { origin, now: None });
                }
            }
        }
        if change.new.is_some() {
            let now = net.rows.push(change.new_values());
            if removes {
                inserted.entry(net.rows.get(now).to_vec()).or_default().push(net.lives.len());
            }
            net.lives.push(Life { origin: None, now: Some(now) });
        }
    }
    net
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::Arc};

    use millrace_model::{RowSchema, RowWriter, TableName};

    use super::*;

    const DIGITS: &[u8] = b"0123456789";
    type Logged = (Op, Option<RowWriter>, Option<RowWriter>);
    type Contents = BTreeMap<u8, [u8; 2]>;

    fn text(digit: u8) -> Value<'static> {
        Value::Text(&DIGITS[digit as usize..][..1])
    }

    fn digit(value: Value<'_>) -> Option<u8> {
        value.text().map(|text| text[0] - b'0')
    }

    fn changes<'a>(schema: &'a Arc<RowSchema>, log: &'a [Logged]) -> Vec<Change<'a>> {
        let row = |row: &'a Option<RowWriter>| row.as_ref().map(RowWriter::row);
        log.iter()
            .map(|(op, old, new)| Change { lsn: Default::default(), schema, op: *op, old: row(old), new: row(new) })
            .collect()
    }

    fn row_schema() -> Arc<RowSchema> {
        Arc::new(RowSchema {
            table: 1,
            name: TableName::new("s", "t"),
            full_identity: false,
            omissions: Default::default(),
            columns: vec![],
        })
    }

    /// Changes `table` at random and logs it as the source would. The key is the middle column.
    fn step(rng: &mut fastrand::Rng, table: &mut Contents) -> Logged {
        let key = rng.u8(..6);
        let other = rng.u8(..6);
        let fresh = [rng.u8(..10), rng.u8(..10)];
        let identity = RowWriter::from_iter([Value::Null, text(key), Value::Null]);
        let Some(old) = table.remove(&key) else {
            table.insert(key, fresh);
            return (Op::Insert, None, Some(RowWriter::from_iter([text(fresh[0]), text(key), text(fresh[1])])));
        };
        if rng.u8(..4) == 0 {
            return (Op::Delete, Some(identity), None);
        }
        let to = if table.contains_key(&other) { key } else { other };
        let kept = rng.bool();
        let key_is_large = to == key && rng.u8(..4) == 0;
        table.insert(to, [fresh[0], if kept { old[1] } else { fresh[1] }]);
        let unless = |unchanged, value| if unchanged { Value::Unchanged } else { text(value) };
        let new = RowWriter::from_iter([text(fresh[0]), unless(key_is_large, to), unless(kept, fresh[1])]);
        (Op::Update, (to != key || key_is_large).then_some(identity), Some(new))
    }

    /// `None` if the table is not as the changes expected.
    fn apply(net: &Net<'_>, mut table: Contents) -> Option<Contents> {
        for row in net.deletes() {
            table.remove(&digit(row[1])?)?;
        }
        if net.absent().any(|row| table.contains_key(&digit(row[1]).unwrap())) {
            return None;
        }
        let mut written = Vec::new();
        for (origin, now) in net.updates() {
            let old = table.remove(&digit(origin[1])?)?;
            written.push((digit(now[1])?, [digit(now[0])?, digit(now[2]).unwrap_or(old[1])]));
        }
        written.extend(
            net.inserts().map(|row| (digit(row[1]).unwrap(), [digit(row[0]).unwrap(), digit(row[2]).unwrap()])),
        );
        written.into_iter().all(|(key, row)| table.insert(key, row).is_none()).then_some(table)
    }

    #[test]
    fn the_net_change_equals_the_changes_and_expects_what_they_expected() {
        for seed in 0..5000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let before: Contents = (0..6).filter(|_| rng.bool()).map(|key| (key, [key, key])).collect();
            let mut after = before.clone();
            let log: Vec<Logged> = (0..rng.usize(1..15)).map(|_| step(&mut rng, &mut after)).collect();
            let schema = row_schema();
            let changes = changes(&schema, &log);
            let net = by_key(&changes, 3, &[1]).unwrap();
            assert_eq!(apply(&net, before.clone()), Some(after), "seed {seed}");

            let touched = digit(changes[rng.usize(..changes.len())].identity().values().nth(1).unwrap()).unwrap();
            let mut tampered = before;
            if tampered.remove(&touched).is_none() {
                tampered.insert(touched, [9, 9]);
            }
            assert_eq!(apply(&net, tampered), None, "seed {seed}");
        }
    }

    #[test]
    fn contradicting_changes_have_no_net() {
        let row = || Some(RowWriter::from_iter([text(1)]));
        assert!(
            by_key(&changes(&row_schema(), &[(Op::Delete, row(), None), (Op::Update, None, row())]), 1, &[0]).is_none()
        );
    }

    #[test]
    fn equal_keyless_rows_are_counted() {
        let row = |digit| Some(RowWriter::from_iter([text(digit)]));
        let log = [
            (Op::Insert, None, row(1)),
            (Op::Insert, None, row(1)),
            (Op::Update, row(1), row(2)),
            (Op::Delete, row(3), None),
            (Op::Delete, row(3), None),
        ];
        let schema = row_schema();
        let net = by_content(&changes(&schema, &log), 1);
        assert_eq!(net.inserts().flatten().copied().collect::<Vec<_>>(), [text(1), text(2)]);
        assert_eq!(net.deletes().flatten().copied().collect::<Vec<_>>(), [text(3), text(3)]);
    }
}
