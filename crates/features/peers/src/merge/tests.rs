use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use millrace_model::{RowWriter, Value, peer::Winner};

use super::*;

/// A row is a unique value, a note and a counter.
fn row(unique: u8, note: &str, count: i64) -> Option<RowWriter> {
    Some([&[b'a' + unique], note.as_bytes(), count.to_string().as_bytes()].into_iter().map(Value::Text).collect())
}

fn texts(row: &Option<RowWriter>) -> Option<Vec<String>> {
    let text = |value: Value<'_>| String::from_utf8(value.text().unwrap().to_vec()).unwrap();
    Some(row.as_ref()?.row().values().map(text).collect())
}

fn counters() -> Vec<(String, usize)> {
    vec![("count".into(), 2)]
}

fn amounts(row: &Option<RowWriter>) -> Amounts {
    row.as_ref().and_then(|row| Amounts::of(row.row().values(), &counters())).unwrap_or_default()
}

/// Does what the trigger does.
fn write_locally(held: &mut Held, member: usize, now: i64, new: Option<RowWriter>) -> Write {
    let stamp = now.max(held.version.stamp() + 1);
    held.version.0.resize(held.version.0.len().max(member + 1), 0);
    held.version.0[member] = stamp;
    let mut increments = Amounts::default();
    match (&held.row, &new) {
        (None, _) => held.birth = Birth { version: held.version.clone(), amounts: amounts(&new) },
        (_, None) => held.kept = amounts(&held.row),
        _ => {
            increments = amounts(&new);
            increments.subtract(&amounts(&held.row));
        }
    }
    (held.row, held.is_removed) = (new.clone(), false);
    Write { version: held.version.clone(), is_removal: false, row: new, birth: held.birth.clone(), increments }
}

#[derive(Default)]
struct Site {
    rows: BTreeMap<u8, Held>,
    floor: i64,
    /// The writes in flight from each other member.
    inbox: BTreeMap<usize, VecDeque<(u8, Write)>>,
}

struct World {
    rng: Rng,
    winner: Winner,
    sites: Vec<Site>,
    now: i64,
    /// The writes since the last settling.
    history: Vec<(u8, Write)>,
    clashes: usize,
}

impl World {
    fn new(seed: u64, winner: Winner) -> Self {
        let mut rng = Rng::with_seed(seed);
        let sites = (0..rng.usize(2..=4)).map(|_| Site::default()).collect();
        Self { rng, winner, sites, now: 1000, history: Vec::new(), clashes: 0 }
    }

    fn post(&mut self, from: usize, key: u8, write: Write) {
        for (_, site) in self.sites.iter_mut().enumerate().filter(|(to, _)| *to != from) {
            site.inbox.entry(from).or_default().push_back((key, write.clone()));
        }
        self.history.push((key, write));
    }

    fn holder(&self, member: usize, key: u8, of: &Option<RowWriter>) -> Option<u8> {
        let unique = |row: &Option<RowWriter>| Some(texts(row)?[0].clone());
        let mut others = self.sites[member].rows.iter().filter(|(other, _)| **other != key);
        others.find(|(_, held)| of.is_some() && unique(&held.row) == unique(of)).map(|(other, _)| *other)
    }

    fn write(&mut self) {
        let member = self.rng.usize(..self.sites.len());
        let key = self.rng.u8(..3);
        let count = self.sites[member]
            .rows
            .get(&key)
            .and_then(|held| texts(&held.row))
            .map(|values| values[2].parse().unwrap());
        let new = row(self.rng.u8(..5), &self.now.to_string(), count.unwrap_or(0) + self.rng.i64(0..9));
        let new = new.filter(|_| count.is_none() || self.rng.u8(..4) > 0);
        if self.holder(member, key, &new).is_none() {
            // Clocks differ, and often tie.
            self.now += self.rng.i64(0..2);
            let now = (self.now + 7 * (member as i64 % 3 - 1))
                .max(self.sites.iter().map(|site| site.floor).max().unwrap() + 1);
            let write = write_locally(self.sites[member].rows.entry(key).or_default(), member, now, new);
            self.post(member, key, write);
        }
    }

    fn deliver(&mut self) {
        let to = self.rng.usize(..self.sites.len());
        let from = self.rng.usize(..self.sites.len());
        let counters = counters();
        let Some((key, write)) = self.sites[to].inbox.entry(from).or_default().pop_front() else { return };
        let rules = ConflictRules { winner: self.winner, floor: self.sites[to].floor, counters: &counters };
        rules.merge(self.sites[to].rows.entry(key).or_default(), &write);
        if let Some(other) = self.holder(to, key, &self.sites[to].rows[&key].row) {
            let rows = &mut self.sites[to].rows;
            let loser = if rules.stays(&rows[&other].version, &rows[&key].version) { key } else { other };
            let removal = ConflictRules::removal(&rows[&loser]);
            rules.merge(rows.get_mut(&loser).unwrap(), &removal);
            self.post(to, loser, removal);
            self.clashes += 1;
        }
    }

    fn run(&mut self, steps: usize) {
        for _ in 0..steps {
            if self.rng.u8(..4) == 0 { self.write() } else { self.deliver() }
        }
        while self.sites.iter().flat_map(|site| site.inbox.values()).any(|inbox| !inbox.is_empty()) {
            self.deliver();
        }
    }

    /// Raises the floor, and prunes only some of the version records.
    fn settle(&mut self) {
        let floor = self.history.drain(..).map(|(_, write)| write.version.stamp()).fold(self.sites[0].floor, i64::max);
        for site in &mut self.sites {
            site.floor = floor;
            for held in site.rows.values_mut().filter(|_| self.rng.bool()) {
                *held = Held { row: held.row.take(), ..Held::default() };
            }
        }
    }
}

fn contents(rows: &BTreeMap<u8, Held>) -> Vec<(u8, Vec<String>)> {
    rows.iter().filter_map(|(key, held)| Some((*key, texts(&held.row)?))).collect()
}

#[test]
fn every_order_of_delivery_gives_the_same_rows() {
    let counters = counters();
    let mut clashes = 0;
    for (seed, winner) in (0..300).flat_map(|seed| [(seed, Winner::Latest), (seed, Winner::Primary)]) {
        let mut world = World::new(seed, winner);
        for _ in 0..3 {
            let before = world.sites[0].rows.clone();
            let floor = world.sites[0].floor;
            world.run(60);
            let wanted = contents(&world.sites[0].rows);
            assert!(world.sites.iter().all(|site| contents(&site.rows) == wanted), "seed {seed}, {winner:?}");
            for _ in 0..4 {
                world.rng.shuffle(&mut world.history);
                let mut rows = before.clone();
                let rules = ConflictRules { winner, floor, counters: &counters };
                for (key, write) in &world.history {
                    rules.merge(rows.entry(*key).or_default(), write);
                }
                assert_eq!(contents(&rows), wanted, "seed {seed}, {winner:?}");
            }
            world.settle();
        }
        clashes += world.clashes;
    }
    assert!(clashes > 100, "{clashes}");
}

/// Merges in every order, and returns what they all come to, with how many conflicts the first order met.
fn outcome(winner: Winner, start: &Held, writes: &[&Write]) -> (Option<Vec<String>>, usize) {
    let counters = counters();
    let rules = ConflictRules { winner, floor: 0, counters: &counters };
    let each = (0..writes.len()).map(|first| {
        let mut held = start.clone();
        let mut rest = writes.to_vec();
        let conflict = rules.merge(&mut held, rest.remove(first));
        let (row, later) = if rest.is_empty() { (texts(&held.row), 0) } else { outcome(winner, &held, &rest) };
        (row, later + usize::from(conflict.is_some()))
    });
    let all: Vec<_> = each.collect();
    assert!(all.iter().all(|(row, _)| *row == all[0].0), "{all:?}");
    all[0].clone()
}

#[test]
fn the_rule_names_the_winner_and_increments_add_up() {
    let start = Held { row: row(0, "old", 10), ..Held::default() };
    let at = |member, now, new| write_locally(&mut start.clone(), member, now, new);
    let first = at(0, 5, row(0, "first", 11));
    let second = at(1, 9, row(0, "second", 12));
    let third = at(2, 9, row(0, "third", 14));
    assert_eq!(outcome(Winner::Latest, &start, &[&first, &second, &third]), (texts(&row(0, "second", 17)), 2));
    assert_eq!(outcome(Winner::Primary, &start, &[&first, &second, &third]), (texts(&row(0, "first", 17)), 2));

    let deleted = at(0, 7, None);
    assert_eq!(outcome(Winner::Latest, &start, &[&deleted, &second]), (texts(&row(0, "second", 12)), 1));
    assert_eq!(outcome(Winner::Primary, &start, &[&deleted, &second]), (None, 1));
    let counted = [at(0, 5, row(0, "old", 11)), at(1, 5, row(0, "old", 13))];
    assert_eq!(outcome(Winner::Latest, &start, &[&counted[0], &counted[1]]), (texts(&row(0, "old", 14)), 0));
}

#[test]
fn a_write_beats_what_its_writer_had_seen_whatever_the_clocks_say() {
    for winner in [Winner::Latest, Winner::Primary] {
        let mut held = Held::default();
        let inserted = write_locally(&mut held, 0, 1_000_000, row(0, "early", 0));
        let updated = write_locally(&mut held, 2, 5, row(0, "late", 0));
        assert_eq!(outcome(winner, &Held::default(), &[&inserted, &updated]), (texts(&row(0, "late", 0)), 0));
        let deleted = write_locally(&mut held, 1, 1, None);
        assert_eq!(outcome(winner, &Held::default(), &[&inserted, &updated, &deleted]), (None, 0));
    }
}

#[test]
fn a_key_gives_its_values_back() {
    let values = ["2:x", "", "é:"];
    let key = Keying(&[2, 0, 1]).key(values.iter().map(|text| Value::Text(text.as_bytes())));
    assert_eq!(Keying(&[2, 0, 1]).values(str::from_utf8(&key).unwrap()), Some(vec!["é:", "2:x", ""]));
}
