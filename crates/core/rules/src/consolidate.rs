//! Reduces a transaction's changes to one net change for each row.
//!
//! A net change takes the place of the first or of the last of its changes, whichever cannot meet another
//! row's key. A row that moves twice has no such place, so it stays two changes.

use std::sync::Arc;

use foldhash::HashMap;
use millrace_model::{Change, Lsn, Op, Row, RowSchema, RowWriter, Value, rule::Consolidate};

/// A transaction that is larger than this is consolidated stretch by stretch.
const MOST_BYTES: usize = 16 << 20;
const BYTES_PER_CHANGE: usize = 256;

struct Net {
    schema: Arc<RowSchema>,
    op: Op,
    lsn: Lsn,
    old: Option<Vec<u8>>,
    new: Option<Vec<u8>>,
}

impl Net {
    fn change(&self) -> Change<'_> {
        Change {
            lsn: self.lsn,
            schema: &self.schema,
            op: self.op,
            old: self.old.as_deref().map(Row),
            new: self.new.as_deref().map(Row),
        }
    }

    fn moves(&self) -> bool {
        let has_key = !self.schema.full_identity || self.schema.columns.iter().any(|column| !column.identifies);
        let change = self.change();
        has_key
            && self.op == Op::Update
            && key(&self.schema, change.identity()) != key(&self.schema, change.new.unwrap_or(Row(&[])))
    }
}

fn key(schema: &RowSchema, row: Row<'_>) -> (u32, Vec<u8>) {
    let values = row.values().zip(&schema.columns).filter(|(_, column)| column.identifies);
    (schema.table, values.map(|(value, _)| value).collect::<RowWriter>().row().0.to_vec())
}

/// Integers by their value, all else by its text.
fn sort_key(net: &Net) -> impl Ord + use<> {
    const INTEGERS: [u32; 3] = [20, 21, 23];
    let values = net.change().identity().values().zip(&net.schema.columns).filter(|(_, column)| column.identifies);
    let parts = values.map(|(value, column)| {
        let number = value
            .text()
            .filter(|_| INTEGERS.contains(&column.type_id))
            .and_then(|text| str::from_utf8(text).ok()?.parse::<i64>().ok());
        (number, value.text().map(<[u8]>::to_vec))
    });
    (net.schema.name.clone(), parts.collect::<Vec<_>>())
}

pub struct Consolidator {
    sorted: bool,
    nets: Vec<Option<Net>>,
    /// Where the row that now has each key got it.
    rows: HashMap<(u32, Vec<u8>), usize>,
    bytes: usize,
}

impl Consolidator {
    pub const MOST_BYTES: usize = MOST_BYTES;

    pub fn new(mode: Consolidate) -> Option<Self> {
        (mode != Consolidate::Off).then_some(Self {
            sorted: mode == Consolidate::Sorted,
            nets: Vec::new(),
            rows: HashMap::default(),
            bytes: 0,
        })
    }

    pub fn push(&mut self, change: &Change<'_>, emit: &mut impl FnMut(&Change<'_>)) {
        let new = change.new.map(|_| change.new_values().collect::<RowWriter>().row().0.to_vec());
        let net = Net {
            schema: change.schema.clone(),
            op: change.op,
            lsn: change.lsn,
            old: change.old.map(|old| old.0.to_vec()),
            new,
        };
        let earlier_key = key(&net.schema, change.identity());
        let earlier = self.rows.get(&earlier_key).copied().filter(|_| net.op != Op::Insert);
        let schema_changed =
            earlier.is_some_and(|index| self.nets[index].as_ref().is_some_and(|earlier| earlier.schema != net.schema));
        // Sorting must not carry anything across a change of key.
        if net.op == Op::Truncate || self.sorted && net.moves() || schema_changed {
            self.flush(emit);
            return emit(change);
        }
        self.bytes += BYTES_PER_CHANGE + 2 * [&net.old, &net.new].into_iter().flatten().map(Vec::len).sum::<usize>();
        if earlier.is_some() {
            self.rows.remove(&earlier_key);
        }
        let placed = match earlier.and_then(|index| Some((index, self.nets[index].take()?))) {
            None => Some((self.nets.len(), net)),
            Some((index, first)) => self.merge(index, first, net),
        };
        if let Some((index, net)) = placed {
            self.rows.extend(net.new.as_deref().map(|new| (key(&net.schema, Row(new)), index)));
            self.nets.resize_with(self.nets.len().max(index + 1), || None);
            self.nets[index] = Some(net);
        }
        if self.bytes > MOST_BYTES {
            self.flush(emit);
        }
    }

    /// What `first`, which stood at `index`, and `then` come to, and its place.
    fn merge(&mut self, index: usize, first: Net, then: Net) -> Option<(usize, Net)> {
        let end = self.nets.len();
        match (first.op, then.op) {
            (Op::Insert, Op::Delete) => None,
            (_, Op::Delete) if first.moves() => Some((index, Net { old: first.old, ..then })),
            (_, Op::Delete) => Some((end, Net { old: first.old.or(then.old.clone()), ..then })),
            _ if first.moves() && then.moves() => {
                self.nets[index] = Some(first);
                Some((end, then))
            }
            _ => {
                let pairs = first.change().new_values().zip(then.change().new_values());
                let new: RowWriter =
                    pairs.map(|(earlier, later)| if later == Value::Unchanged { earlier } else { later }).collect();
                let place = if first.moves() { index } else { end };
                let new = Some(new.row().0.to_vec());
                let old = first.old.or(then.old).filter(|_| first.op == Op::Update);
                Some((place, Net { schema: first.schema, op: first.op, lsn: then.lsn, old, new }))
            }
        }
    }

    pub fn flush(&mut self, emit: &mut impl FnMut(&Change<'_>)) {
        let mut nets: Vec<Net> = self.nets.drain(..).flatten().collect();
        if self.sorted {
            nets.sort_by_cached_key(sort_key);
        }
        for net in &nets {
            emit(&net.change());
        }
        self.abandon();
    }

    pub fn abandon(&mut self) {
        const KEPT: usize = 1024;
        self.nets.clear();
        self.nets.shrink_to(KEPT);
        self.rows.clear();
        self.rows.shrink_to(KEPT);
        self.bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use millrace_model::{ColumnSchema, TableName};

    use super::*;

    /// An operation, the key before, the key after and the value.
    type TestChange = (Op, u8, u8, u8);

    fn consolidated(mode: Consolidate, steps: &[TestChange]) -> Vec<TestChange> {
        let column =
            |name: &str, identifies| ColumnSchema { name: name.into(), type_id: 23, type_modifier: -1, identifies };
        let name = TableName::new("public", "t");
        let columns = vec![column("id", true), column("n", false)];
        let schema =
            Arc::new(RowSchema { table: 1, name, full_identity: false, omissions: Default::default(), columns });
        let row = |values: [u8; 2]| {
            values.map(|value| value.to_string()).iter().map(|text| Value::Text(text.as_bytes())).collect::<RowWriter>()
        };
        let mut consolidator = Consolidator::new(mode).unwrap();
        let mut found = Vec::new();
        let mut emit = |change: &Change<'_>| {
            let at = |row: Row<'_>, index| {
                str::from_utf8(row.values().nth(index).unwrap().text().unwrap()).unwrap().parse().unwrap()
            };
            let new = change.new.unwrap_or(change.identity());
            found.push((change.op, at(change.identity(), 0), at(new, 0), change.new.map_or(0, |new| at(new, 1))));
        };
        for &(op, from, to, value) in steps {
            let old = row([from, 0]);
            let new = row([to, value]);
            let has_old = op == Op::Delete || from != to;
            consolidator.push(
                &Change {
                    lsn: Default::default(),
                    schema: &schema,
                    op,
                    old: has_old.then(|| old.row()),
                    new: (op != Op::Delete).then(|| new.row()),
                },
                &mut emit,
            );
        }
        consolidator.flush(&mut emit);
        found
    }

    #[test]
    fn each_pair_of_changes_comes_to_its_net() {
        let [insert, update, again, delete] =
            [(Op::Insert, 1, 1, 5), (Op::Update, 1, 1, 6), (Op::Update, 1, 1, 7), (Op::Delete, 1, 1, 0)];
        for (steps, net) in [
            ([insert, update], &[(Op::Insert, 1, 1, 6)][..]),
            ([update, again], &[again]),
            ([update, delete], &[delete]),
            ([insert, delete], &[]),
            ([delete, insert], &[delete, insert]),
        ] {
            assert_eq!(consolidated(Consolidate::InOrder, &steps), net);
        }
        let unsorted = [10, 9, 100].map(|key| (Op::Insert, key, key, 1));
        assert_eq!(consolidated(Consolidate::Sorted, &unsorted), [unsorted[1], unsorted[0], unsorted[2]]);
    }

    #[test]
    fn net_changes_meet_no_conflict_and_leave_the_same_rows() {
        let apply = |rows: &mut BTreeMap<u8, u8>, (op, from, to, value): TestChange| {
            (op == Op::Insert || rows.remove(&from).is_some()) && (op == Op::Delete || rows.insert(to, value).is_none())
        };
        for seed in 0..3000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let start = BTreeMap::from([(0, 0), (1, 0)]);
            let mut end = start.clone();
            let mut steps = Vec::new();
            for value in 1..20 {
                let op = rng.choice([Op::Insert, Op::Update, Op::Update, Op::Delete]).unwrap();
                let from = rng.u8(..4);
                let mut tried = end.clone();
                let step = (op, from, if op == Op::Update && rng.bool() { rng.u8(..4) } else { from }, value);
                if apply(&mut tried, step) {
                    end = tried;
                    steps.push(step);
                }
            }
            for mode in [Consolidate::InOrder, Consolidate::Sorted] {
                let mut rows = start.clone();
                assert!(
                    consolidated(mode, &steps).into_iter().all(|step| apply(&mut rows, step)) && rows == end,
                    "seed {seed}"
                );
            }
        }
    }
}
