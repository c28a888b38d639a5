//! Fills the router's copy of the tables that a subscription joins. Until then it routes none of their changes, so
//! no load of that subscription may take its snapshot.

use millrace_model::{
    Fault, Result, Row, Signal,
    copy::LineReader,
    slice::{Keeping, Spot},
};
use millrace_postgres::source::{Reader, SourceTable};
use millrace_rules::{
    Masker,
    slice::{conceal, is_masked_by, spots},
};
use millrace_store::StreamPlan;

use super::{
    Loads,
    attempt::give_way,
    reading::{Chunks, READER_BYTES, Wanted},
};

const ROWS_AT_ONCE: usize = 5000;

impl Loads {
    pub(super) async fn fill_keeping(&self, stream: &StreamPlan) -> Result<()> {
        if !stream.shaping.joins() {
            return Ok(());
        }
        let (store, _one_at_a_time) = (&self.capture.node.store, self.filling.lock().await);
        while let Some(keeping) = store.unsignalled_keeping(&stream.capture, &stream.subscription).await? {
            let mut source = self.source.connect().await?;
            if !keeping.is_filled {
                let masker = Masker::open(&stream.shaping, &*self.capture.node.secrets)?;
                if !is_masked_by(&keeping, masker.as_ref()) {
                    return Err(Fault::setup(
                        "capture and the router have different values for mask_key",
                        "Give both the same secret, and restart them.",
                    ));
                }
                let mut snapshot = self.snapshot(store.begin_load_attempt(&stream.id).await?).await?;
                let mut tables = snapshot.tables(&keeping.tables.keys().copied().collect::<Vec<_>>()).await?;
                tables.retain(|table| table.loaded.columns.is_some());
                let (readers, pids) = self.readers(&snapshot, &tables).await?;
                tokio::select! {
                    copied = self.copy_kept(&keeping, tables, readers, masker.as_ref()) => copied?,
                    fault = give_way(&mut source, &pids) => match fault? {},
                }
                store.advance_keeping(keeping.id, false).await?;
            }
            source.signal(&Signal::Filled(keeping.id)).await?;
            store.advance_keeping(keeping.id, true).await?;
        }
        Ok(())
    }

    async fn copy_kept(
        &self,
        keeping: &Keeping,
        tables: Vec<SourceTable>,
        readers: Vec<Reader>,
        masker: Option<&Masker>,
    ) -> Result<()> {
        let wanted = |mut table: SourceTable| {
            let columns = &keeping.tables[&table.loaded.id].columns;
            table.loaded.columns = Some(columns.iter().filter_map(|column| column.name.clone()).collect());
            (Wanted { table, condition: None, is_lookup: false, with_versions: false }, None)
        };
        let _memory = self.capture.node.memory.take(READER_BYTES * readers.len());
        let (mut chunks, mut lines) =
            (Chunks::start(readers, tables.into_iter().map(wanted).collect(), &self.pacer), LineReader::default());
        while let Some(chunk) = chunks.next().await? {
            let (kept, mut rows) = (&keeping.tables[&chunk.table], Vec::<(Spot, _)>::new());
            for line in chunk.data.split_inclusive(|byte| *byte == b'\n') {
                let row = lines.read(line, kept.columns.len()).ok_or_else(|| Fault::passing("a row lacks columns"))?;
                let stored = conceal(kept, row, masker);
                rows.extend(
                    spots(keeping.id, chunk.table, kept, Row(&stored))
                        .into_iter()
                        .map(|spot| (spot, Some(stored.clone()))),
                );
            }
            rows.sort_unstable_by_key(|(spot, _)| *spot);
            for rows in rows.chunks(ROWS_AT_ONCE) {
                if !self.capture.node.store.fill_keeping(keeping.id, rows).await? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
