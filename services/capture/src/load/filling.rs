//! Fills the router's copy of the tables that a subscription joins. Until then it routes none of their changes, so
//! no load of that subscription may take its snapshot.

use millrace_connector::{Scan, Scanner, SnapshotRequest, SnapshotTable};
use millrace_model::{
    Fault, FaultCode, Result, Row, Signal,
    copy::LineReader,
    slice::{JoinState, Spot},
};
use millrace_rules::{
    Masker,
    slice::{conceal, is_masked_by, spots},
};
use millrace_store::StreamPlan;

use super::{
    SnapshotServer,
    reading::{Chunks, SCANNER_BYTES, open_scanners},
    unless_revoked,
};

const ROWS_AT_ONCE: usize = 5000;

pub(super) async fn fill_join_state(server: &SnapshotServer, stream: &StreamPlan) -> Result<()> {
    if !stream.row_rules.joins() {
        return Ok(());
    }
    let store = &server.capture.node.store;
    let _one_at_a_time = server.filling.lock().await;
    while let Some(join_state) = store.unsignalled_join_state(&stream.capture, &stream.subscription).await? {
        if !join_state.is_filled {
            let masker = Masker::open(&stream.row_rules, &*server.capture.node.secrets)?;
            if !is_masked_by(&join_state, masker.as_ref()) {
                return Err(Fault::new(
                    FaultCode::MaskKeyMismatch,
                    "capture and the router have different values for mask_key",
                    "Give both the same secret, and restart them.",
                ));
            }
            let request = SnapshotRequest { stream: &stream.id, purpose: millrace_connector::Purpose::JoinState };
            let mut snapshot =
                server.source()?.snapshot(request, server.capture.lease.begin_load_attempt(&stream.id).await?).await?;
            let mut tables = snapshot.tables(&join_state.tables.keys().copied().collect::<Vec<_>>()).await?;
            tables.retain(|table| table.loaded.columns.is_some());
            let scanners = open_scanners(&mut *snapshot, &tables, &server.capture.plan.settings).await?;
            unless_revoked(
                snapshot.until_revoked(),
                copy_joined_tables(server, &join_state, tables, scanners, masker.as_ref()),
            )
            .await?;
            store.advance_join_state(join_state.id, false).await?;
        }
        server.source.emit(&Signal::Filled(join_state.id)).await?;
        store.advance_join_state(join_state.id, true).await?;
    }
    Ok(())
}

async fn copy_joined_tables(
    server: &SnapshotServer,
    join_state: &JoinState,
    tables: Vec<SnapshotTable>,
    scanners: Vec<Box<dyn Scanner>>,
    masker: Option<&Masker>,
) -> Result<()> {
    let wanted = |mut table: SnapshotTable| {
        let columns = &join_state.tables[&table.loaded.id].columns;
        table.loaded.columns = Some(columns.iter().filter_map(|column| column.name.clone()).collect());
        (Scan::all(table), None)
    };
    let _memory = server.capture.node.memory.take(SCANNER_BYTES * scanners.len());
    let mut chunks = Chunks::start(scanners, tables.into_iter().map(wanted).collect(), &server.pacer);
    let mut lines = LineReader::default();
    while let Some(chunk) = chunks.next().await? {
        let joined_table = &join_state.tables[&chunk.table];
        let mut rows = Vec::<(Spot, _)>::new();
        for line in chunk.data.split_inclusive(|byte| *byte == b'\n') {
            let row = lines
                .read(line, joined_table.columns.len())
                .ok_or_else(|| FaultCode::RowMalformed.fault("a row lacks columns"))?;
            let stored = conceal(joined_table, row, masker);
            rows.extend(
                spots(join_state.id, chunk.table, joined_table, Row(&stored))
                    .into_iter()
                    .map(|spot| (spot, Some(stored.clone()))),
            );
        }
        rows.sort_unstable_by_key(|(spot, _)| *spot);
        for rows in rows.chunks(ROWS_AT_ONCE) {
            if !server.capture.node.store.fill_join_state(join_state.id, rows).await? {
                return Ok(());
            }
        }
    }
    Ok(())
}
