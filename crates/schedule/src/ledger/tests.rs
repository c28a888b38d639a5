use millrace_model::{
    Lsn, TableName,
    report::LoadOrder,
    schema::{Description, Key, Kind, LoadedTable, Object},
};

use super::*;

fn at(lsn: u64) -> Position {
    Position::new(1, Lsn(lsn))
}

fn cursor(lsn: u64) -> Cursor {
    Cursor { offset: lsn, at: at(lsn), epoch: 1 }
}

fn name(id: u32) -> TableName {
    TableName::new("public", format!("t{id}"))
}

fn routed(ids: &[u32]) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.pass(cursor(0), 0, 0);
    ledger.signal(Signal::Tables(ids.iter().map(|&id| TableRef::named(id, name(id))).collect()));
    ledger
}

fn offer(id: u32, from_block: u32) -> [LoadedTable; 1] {
    [LoadedTable { id, name: name(id), columns: Some(vec![]), estimated_rows: 0, from_block }]
}

fn start(ledger: &mut Ledger, id: u32, attempt: u64, snapshot: u64) {
    ledger.described();
    ledger.start_copy(&offer(id, 0)[0], attempt, at(snapshot));
}

fn load(ledger: &mut Ledger, id: u32, snapshot: u64) {
    start(ledger, id, 1, snapshot);
    ledger.copied(id);
    ledger.built(id, at(snapshot));
}

fn order(ledger: &mut Ledger, tables: Option<Vec<u32>>) {
    ledger.obey(&[LoadOrder { number: ledger.progress.load_order + 1, tables, action: Default::default() }]);
}

/// Transaction n is at position n and changes every table; a table's content is how far it has come.
#[test]
fn each_table_gets_each_change_once_through_loads_at_any_moment() {
    const TABLES: [u32; 3] = [0, 1, 2];
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut ledger = routed(&TABLES);
        let (mut source, mut trimmed, mut content) = (0, 0, [0; 3]);
        let mut snapshots = [None; 3];
        for step in 0..600 {
            let (calm, id) = (step > 150, rng.u32(..3));
            let wanted = ledger.table(id).unwrap().stage == Stage::Wanted;
            match rng.u8(..10) {
                0..=1 if !calm => source += 1,
                2 if !calm && rng.u8(..4) == 0 => {
                    order(&mut ledger, Some(vec![id]));
                    snapshots[id as usize] = None;
                }
                2 if !calm && ledger.phase() == Phase::Live => ledger.hold_for_mending(&[id]),
                2 => ledger.release_mending(),
                3 if wanted => snapshots[id as usize] = Some(source),
                4 => {
                    if let Some(snapshot) = snapshots[id as usize].take() {
                        load(&mut ledger, id, snapshot);
                        content[id as usize] = snapshot;
                    }
                }
                5..=9 if ledger.cursor().offset < source => {
                    assert!(ledger.cursor().offset >= trimmed, "seed {seed}");
                    let next = ledger.cursor().offset + 1;
                    for id in TABLES.into_iter().filter(|id| ledger.admits(*id, at(next))) {
                        content[id as usize] += 1;
                        assert_eq!(content[id as usize], next, "seed {seed}");
                    }
                    ledger.pass(cursor(next), next, 0);
                }
                _ => {}
            }
            ledger.settle();
            if !calm && ledger.ready_to_finish() {
                ledger.finished();
            }
            trimmed = trimmed.max(ledger.needed_from());
            for entry in ledger.tables().filter(|entry| entry.stage == Stage::Live) {
                assert_eq!(content[entry.table.id as usize], ledger.progress.sequence, "seed {seed}");
            }
        }
        assert!((ledger.ready_to_finish() || ledger.phase() == Phase::Live) && content == [source; 3], "seed {seed}");
    }
}

#[test]
fn a_load_ordered_while_a_description_is_due_takes_none_from_before_the_order() {
    let mut ledger = routed(&[1]);
    load(&mut ledger, 1, 0);
    order(&mut ledger, None);
    let earlier = ledger.progress.request;
    order(&mut ledger, None);
    let table = Object::new(Key::relation(1), Kind::Table, None, "t1");
    let description = Description { objects: vec![table], exact: true, ..Description::default() };
    assert!(!ledger.can_use(&description, at(0), earlier));
    assert!(ledger.can_use(&description, at(0), ledger.progress.request));
}

#[test]
fn chunks_count_once_and_a_hole_asks_again() {
    let mut ledger = routed(&[1]);
    start(&mut ledger, 1, 5, 0);
    assert_eq!(ledger.chunk(1, 4, 0, 10, 0), Chunk::Drop);
    assert_eq!(ledger.chunk(1, 5, 0, 10, 0), Chunk::Take { clear: Some(false) });
    assert_eq!(ledger.chunk(1, 5, 0, 10, 0), Chunk::Drop);
    assert_eq!(ledger.chunk(1, 5, 10, 10, 0), Chunk::Take { clear: None });
    assert_eq!(ledger.chunk(1, 5, 30, 10, 0), Chunk::Drop);
    assert!(ledger.takers(6, ledger.progress().request - 1, at(0), &offer(1, 0)).is_empty());
    assert_eq!(ledger.takers(6, ledger.progress().request, at(0), &offer(1, 0)).len(), 1);
    start(&mut ledger, 1, 6, 0);
    assert_eq!(ledger.chunk(1, 6, 0, 10, 0), Chunk::Take { clear: Some(true) });
}

#[test]
fn a_gap_loses_live_tables_until_a_snapshot_beyond_it() {
    let mut ledger = routed(&[1]);
    load(&mut ledger, 1, 0);
    ledger.settle();
    ledger.finished();
    ledger.gap(cursor(9), "gone".into());
    assert_eq!(ledger.phase(), Phase::Lost);
    assert!(!ledger.admits(1, at(10)));

    order(&mut ledger, None);
    assert_eq!(ledger.phase(), Phase::Loading);
    assert!(ledger.takers(2, ledger.progress().request, at(8), &offer(1, 0)).is_empty());
    assert_eq!(ledger.takers(2, ledger.progress().request, at(9), &offer(1, 0)).len(), 1);
}

#[test]
fn a_load_goes_on_from_its_finished_blocks_and_is_then_mended() {
    let mut ledger = routed(&[1]);
    ledger.terms.mends = true;
    start(&mut ledger, 1, 5, 0);
    ledger.chunk(1, 5, 0, 10, 3);
    ledger.served(u64::MAX);
    let request = ledger.progress().request;
    assert_eq!([0, 2, 3].map(|block| ledger.takers(6, request, at(4), &offer(1, block)).len()), [1, 0, 1]);
    ledger.start_copy(&offer(1, 3)[0], 6, at(4));
    assert_eq!(ledger.chunk(1, 6, 0, 5, 4), Chunk::Take { clear: None });
    ledger.copied(1);
    assert_eq!((ledger.mixed(), ledger.table(1).unwrap().rows), (vec![1], 15));
    ledger.mended(&[1], at(7));
    assert_eq!(ledger.table(1).unwrap().stage, Stage::Building(at(7)));
}
