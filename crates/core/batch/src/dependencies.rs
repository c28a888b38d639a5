//! Which of a batch's changes can be written while earlier batches are still uncommitted.
//!
//! Each change leaves marks, and waits for some. It is held back if an earlier batch, or an earlier
//! change of its own batch that is held back, has left a mark that it waits for. The others commute
//! with all that they overtake. Marks are hashes of text, so a collision only holds back too much.
//!
//! Values that differ as text may be equal to an index, as 1.0 and 1.00 are. Such a dependency is
//! missed here, and then met at the destination as a clash or a lock, after which the whole batch is
//! written again in its turn.

use std::hash::{BuildHasher, Hasher};

use foldhash::{HashMap, HashSet, fast::FixedState};
use millrace_model::{Change, Op, Value};

/// What a table's changes must stay in order with at a destination.
#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    /// The changes of the same row, or with the same unique value. Columns are ascending.
    ByKey {
        key: Vec<usize>,
        /// The other unique indexes whose old and new values are both in the log.
        unique: Vec<Vec<usize>>,
        /// There are more: any update or delete may free a value that any insert or update takes.
        unique_unseen: bool,
    },
    /// All of the table's changes, as its rows cannot be told apart; but inserts not with each other.
    ByTable,
    /// The changes of every table that has this order, as foreign keys act on them.
    Tied,
    /// Every change, as a trigger may read or write anything.
    Total,
}

/// By table. One that is missing has [`Order::Total`].
pub type Orders = HashMap<u32, Order>;

const FREES: u64 = 0;
const TAKES: u64 = 1;
const FIRST_KEY: u64 = 2;
const TIED: u64 = 0;

fn hasher(table: u32, kind: u64) -> impl Hasher {
    let mut hasher = FixedState::default().build_hasher();
    hasher.write_u32(table);
    hasher.write_u64(kind);
    hasher
}

/// `None` if a value is null, since nulls do not clash.
fn value_mark<'a>(mut hasher: impl Hasher, mut row: impl Iterator<Item = Value<'a>>, columns: &[usize]) -> Option<u64> {
    let mut next = 0;
    for &column in columns {
        hasher.write(row.nth(column - next)?.text()?);
        next = column + 1;
    }
    Some(hasher.finish())
}

#[derive(Default)]
struct Marks {
    leaves: Vec<u64>,
    /// A change also waits for the marks of its own keys, which come first in `leaves`.
    keys: usize,
    waits_for: Vec<u64>,
}

impl Marks {
    /// False if the change must stay in order with everything.
    fn read(&mut self, change: &Change<'_>, orders: &Orders) -> bool {
        let table = change.schema.table;
        let frees = change.op != Op::Insert;
        let takes = change.op != Op::Delete;
        let mark = |kind| hasher(table, kind).finish();
        self.leaves.clear();
        self.waits_for.clear();
        match orders.get(&table).filter(|_| change.op != Op::Truncate) {
            None | Some(Order::Total) => return false,
            Some(Order::Tied) => {
                self.leaves.push(TIED);
                self.keys = 1;
            }
            Some(Order::ByTable) => {
                self.leaves.push(mark(if frees { FREES } else { TAKES }));
                self.keys = 0;
                self.waits_for.extend([mark(FREES)].into_iter().chain(frees.then(|| mark(TAKES))));
            }
            Some(Order::ByKey { key, unique, unique_unseen }) => {
                for (kind, columns) in (FIRST_KEY..).zip([key].into_iter().chain(unique)) {
                    self.leaves
                        .extend(change.old.and_then(|old| value_mark(hasher(table, kind), old.values(), columns)));
                    self.leaves.extend(value_mark(hasher(table, kind), change.new_values(), columns));
                }
                self.keys = self.leaves.len();
                if *unique_unseen {
                    self.leaves.extend(frees.then(|| mark(FREES)));
                    self.waits_for.extend(takes.then(|| mark(FREES)));
                }
            }
        }
        true
    }
}

/// The marks that some changes leave.
#[derive(Default)]
pub struct Footprint {
    marks: HashSet<u64>,
    total: bool,
    /// The orders by which the marks were made.
    orders: Orders,
}

impl Footprint {
    pub fn of(changes: &[Change<'_>], orders: &Orders) -> Self {
        let mut footprint = Self { orders: orders.clone(), ..Self::default() };
        footprint.marks.reserve(changes.len());
        let mut marks = Marks::default();
        for change in changes {
            if !marks.read(change, orders) {
                return Self { total: true, ..Self::default() };
            }
            footprint.marks.extend(&marks.leaves);
        }
        footprint
    }

    fn holds_back(&self, marks: &Marks) -> bool {
        self.total || marks.leaves[..marks.keys].iter().chain(&marks.waits_for).any(|mark| self.marks.contains(mark))
    }
}

/// For each change, whether it must wait until the `earlier` batches have committed.
pub fn held_back(changes: &[Change<'_>], orders: &Orders, earlier: &[&Footprint]) -> Vec<bool> {
    let mut held = Footprint::default();
    let mut marks = Marks::default();
    // A table has gained or lost a constraint in between, so the marks do not compare.
    let differs = |footprint: &&Footprint| {
        orders.iter().any(|(table, order)| footprint.orders.get(table).is_some_and(|had| had != order))
    };
    held.total = earlier.iter().any(differs);
    let is_held = |change| {
        held.total |= !marks.read(change, orders);
        let is_held = held.holds_back(&marks) || earlier.iter().any(|footprint| footprint.holds_back(&marks));
        if is_held {
            held.marks.extend(&marks.leaves);
        }
        is_held
    };
    changes.iter().map(is_held).collect()
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::Arc};

    use millrace_model::{RowSchema, RowWriter, TableName};

    use super::*;

    /// A row is a key and a unique value.
    type Pair = Option<[u8; 2]>;
    type Table = BTreeMap<u8, u8>;

    /// False if the table is not as the change expects.
    fn apply(table: &mut Table, (old, new): (Pair, Pair)) -> bool {
        old.is_none_or(|[key, value]| table.remove(&key) == Some(value))
            && new.is_none_or(|[key, value]| {
                table.values().all(|had| *had != value) && table.insert(key, value).is_none()
            })
    }

    fn logged((old, new): (Pair, Pair), full_identity: bool) -> (Op, Option<RowWriter>, Option<RowWriter>) {
        let row = |pair: [u8; 2]| RowWriter::from_iter(pair.chunks(1).map(Value::Text));
        let key = |[key, _]: [u8; 2]| RowWriter::from_iter([Value::Text(&[key]), Value::Null]);
        let moved = old.filter(|old| new.is_none_or(|new| new[0] != old[0]));
        let op = old.map_or(Op::Insert, |_| new.map_or(Op::Delete, |_| Op::Update));
        (op, if full_identity { old.map(row) } else { moved.map(key) }, new.map(row))
    }

    #[test]
    fn what_is_not_held_back_can_overtake_every_earlier_batch() {
        let schema = Arc::new(RowSchema {
            table: 1,
            name: TableName::new("s", "t"),
            full_identity: false,
            omissions: Default::default(),
            columns: vec![],
        });
        let mut overtook = 0;
        let mut held_count = 0;
        for seed in 0..4000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let full_identity = seed % 2 == 0;
            let unique = if full_identity { vec![vec![1]] } else { vec![] };
            let orders = Orders::from_iter([(1, Order::ByKey { key: vec![0], unique, unique_unseen: !full_identity })]);
            let before: Table = (0..12).filter(|_| rng.bool()).map(|key| (key, key)).collect();
            let mut after = before.clone();
            let mut steps = Vec::new();
            while steps.len() < 12 {
                let key = rng.u8(..12);
                let new = [rng.u8(..12), rng.u8(..12)];
                let mut tried = after.clone();
                let old = after.get(&key).map(|value| [key, *value]);
                let step = (old, [None, Some(new), Some([key, new[1]])][rng.usize(usize::from(old.is_none())..3)]);
                if apply(&mut tried, step) {
                    after = tried;
                    steps.push(step);
                }
            }
            let log: Vec<_> = steps.iter().map(|step| logged(*step, full_identity)).collect();
            let changes: Vec<_> = log
                .iter()
                .map(|(op, old, new)| Change {
                    lsn: Default::default(),
                    schema: &schema,
                    op: *op,
                    old: old.as_ref().map(RowWriter::row),
                    new: new.as_ref().map(RowWriter::row),
                })
                .collect();
            let footprints: Vec<_> = changes.chunks(4).map(|batch| Footprint::of(batch, &orders)).collect();
            let mut held = vec![true; 4];
            for number in 1..3 {
                held.extend(held_back(
                    &changes[4 * number..][..4],
                    &orders,
                    &footprints[..number].iter().collect::<Vec<_>>(),
                ));
            }
            // The worst order: the last batch's free changes first.
            let free = [8..12, 4..8].into_iter().flatten().filter(|at| !held[*at]);
            let mut table = before;
            assert!(free.chain((0..12).filter(|at| held[*at])).all(|at| apply(&mut table, steps[at])), "seed {seed}");
            assert_eq!(table, after, "seed {seed}");
            overtook += held[4..].iter().filter(|held| !**held).count();
            held_count += held[4..].iter().filter(|held| **held).count();
        }
        assert!(overtook > 1000 && held_count > 1000);
    }

    #[test]
    fn tables_are_ordered_as_their_destination_needs() {
        let schemas = [0, 1, 2, 3, 4, 5].map(|table| {
            Arc::new(RowSchema {
                table,
                name: TableName::new("s", "t"),
                full_identity: true,
                omissions: Default::default(),
                columns: vec![],
            })
        });
        let orders = Orders::from_iter([
            (0, Order::ByTable),
            (1, Order::ByTable),
            (2, Order::Tied),
            (3, Order::Tied),
            (4, Order::Total),
        ]);
        let change = |(table, op): (usize, Op)| Change {
            lsn: Default::default(),
            schema: &schemas[table],
            op,
            old: None,
            new: None,
        };
        let waits =
            |earlier, later| held_back(&[change(later)], &orders, &[&Footprint::of(&[change(earlier)], &orders)])[0];
        let insert = Op::Insert;
        let delete = Op::Delete;
        assert!(
            !waits((0, insert), (0, insert)) && !waits((0, delete), (1, delete)) && !waits((2, insert), (0, insert))
        );
        assert!(waits((0, insert), (0, delete)) && waits((0, delete), (0, insert)) && waits((2, insert), (3, insert)));
        let before_the_constraint = Footprint::of(&[change((2, insert))], &Orders::from_iter([(2, Order::ByTable)]));
        assert_eq!(held_back(&[change((2, delete))], &orders, &[&before_the_constraint]), [true]);
        for total in [(4, insert), (5, insert), (1, Op::Truncate)] {
            assert!(waits(total, (0, insert)) && waits((0, insert), total));
        }
    }
}
