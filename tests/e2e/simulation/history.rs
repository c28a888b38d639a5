//! An application at the source, and every state that the source has had.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use millrace_model::{Position, Signal};

use super::luck::Luck;
use crate::conformance::{
    add_column,
    memory_source::{Item, MemorySource, Row, Tables},
    table, write,
};

#[derive(Clone, Default)]
pub(crate) struct History {
    pub source: MemorySource,
    states: Arc<Mutex<BTreeMap<Position, Arc<Tables>>>>,
}

fn write_at_random(tables: &mut Tables, luck: &Luck, width: usize) -> Item {
    let id = 1 + luck.below(tables.len() as u64) as u32;
    let (schema, rows) = &tables[&id];
    let [key, other] = [(); 2].map(|()| luck.below(8).to_string());
    let old = rows.contains_key(&key).then_some(key.as_str());
    let new_key = match luck.below(4) {
        0 if old.is_some() => None,
        1 if old.is_some() && !rows.contains_key(&other) => Some(other),
        _ => Some(key.clone()),
    };
    let values = (1..schema.columns.len()).map(|_| Some(format!("{:width$}", luck.below(1000))));
    let new: Option<Row> = new_key.map(|key| [Some(key)].into_iter().chain(values).collect());
    write(tables, id, old, new)
}

fn create_table(tables: &mut Tables) -> Item {
    let id = tables.len() as u32 + 1;
    let schema = table(id, &format!("t{id}"));
    let creation = schema.creation(true);
    tables.insert(id, (schema, BTreeMap::new()));
    Item::Signal(Signal::Schema(creation.into()))
}

impl History {
    /// Two tables with rows for the first load.
    pub(crate) fn new(luck: &Luck) -> Self {
        let history = Self::default();
        history.commit(|tables| vec![create_table(tables), create_table(tables)]);
        history.commit(|tables| (0..12).map(|_| write_at_random(tables, luck, 1)).collect());
        history
    }

    fn commit(&self, write: impl FnOnce(&mut Tables) -> Vec<Item>) {
        let position = self.source.commit(write);
        self.states.lock().unwrap().insert(position, self.source.log().tables.clone().into());
    }

    /// Some transactions, now and then so heavy that apply writes them side by side.
    pub(crate) fn step(&self, luck: &Luck) {
        let (count, width) = if luck.strikes(20) { (12, 2000) } else { (1, 1) };
        for _ in 0..count {
            self.commit(|tables| {
                let item = |_| match luck.below(150) {
                    0 => create_table(tables),
                    number @ (1 | 2) => {
                        let name = format!("c{}", tables[&(number as u32)].0.columns.len());
                        add_column(tables, number as u32, &name)
                    }
                    _ => write_at_random(tables, luck, width),
                };
                (0..=luck.below(6)).map(item).collect()
            });
        }
    }

    /// That of its last write.
    pub(crate) fn position(&self) -> Position {
        *self.states.lock().unwrap().last_key_value().unwrap().0
    }

    pub(crate) fn state_at(&self, position: Position) -> Arc<Tables> {
        self.states.lock().unwrap().range(..=position).next_back().map(|(_, tables)| tables.clone()).unwrap_or_default()
    }
}
