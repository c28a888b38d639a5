//! Reads tables in ranges of blocks, several at a time, and hands their rows out in order.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures_util::future::try_join_all;
use millrace_model::{Fault, Result, TableName, TableRef, definitions::Size, peer::VERSION_LINE};
use millrace_postgres::source::{Connector, Reader, SourceTable};
use millrace_rules::CopyShaper;
use millrace_wire::Rows;
use tokio::{sync::mpsc, task::JoinSet, time::Instant};

use super::rules::rule_fault;

/// A range usually makes one chunk, so a load that is interrupted knows exactly where to go on.
const RANGE_BYTES: u64 = 1 << 20;
const CHUNK_BYTES: usize = 768 << 10;
const LARGEST_PIECE: usize = 3 << 19;
/// What one reader has in its buffers.
pub(crate) const READER_BYTES: usize = 4 << 20;

/// Keeps all of a source's readers to one rate.
pub(crate) struct Pacer {
    rate: Option<Size>,
    free_at: Mutex<Instant>,
}

impl Pacer {
    pub(crate) fn new(rate: Option<Size>) -> Self {
        Self { rate, free_at: Mutex::new(Instant::now()) }
    }

    pub(crate) async fn spend(&self, bytes: u64) {
        let Some(Size(rate)) = self.rate else { return };
        let until = {
            let mut free_at = self.free_at.lock().unwrap_or_else(PoisonError::into_inner);
            *free_at = Instant::now().max(*free_at) + Duration::from_secs_f64(bytes as f64 / rate as f64);
            *free_at
        };
        tokio::time::sleep_until(until).await;
    }
}

pub(crate) type Shaper = Option<(TableRef, CopyShaper)>;

/// Which rows of a table to read.
pub(crate) struct Wanted {
    pub table: SourceTable,
    pub condition: Option<String>,
    /// One query finds them, by their keys.
    pub is_lookup: bool,
    /// It is for a member of a peer group.
    pub with_versions: bool,
}

impl Wanted {
    /// A slice is read by one query, so that its joins are made once and can start from its subscribers.
    pub(crate) fn within(self, slice: Option<String>) -> Self {
        let Some(slice) = slice else { return self };
        let condition = self.condition.map_or(slice.clone(), |own| format!("({own}) AND {slice}"));
        Self { condition: Some(condition), is_lookup: true, ..self }
    }

    fn ranges(&self) -> impl Iterator<Item = Range<u32>> + use<> {
        self.table.ranges(if self.is_lookup { u64::MAX } else { RANGE_BYTES })
    }
}

#[derive(Default)]
struct Piece {
    data: Vec<u8>,
    count: u64,
    ends_range: bool,
}

/// As many as these tables have use for.
pub(crate) async fn open_readers(
    source: &Connector,
    snapshot: &str,
    tables: &[SourceTable],
    most: usize,
) -> Result<Vec<Reader>> {
    const RANGES_WORTH_A_READER: usize = 8;
    let ranges = tables.iter().flat_map(|table| table.ranges(RANGE_BYTES)).take(most * RANGES_WORTH_A_READER).count();
    try_join_all((0..ranges.div_ceil(RANGES_WORTH_A_READER).max(1)).map(|_| source.reader(snapshot))).await
}

/// Leaves the last of them in `piece`.
async fn read_lines(
    reader: &mut Reader,
    table: &TableName,
    prefix: &[u8],
    piece: &mut Piece,
    out: &mpsc::Sender<Result<Piece>>,
) -> Result<()> {
    loop {
        let take = |row: &[u8]| {
            piece.data.extend_from_slice(prefix);
            piece.data.extend_from_slice(row);
            piece.count += 1;
        };
        if !reader.read(table, take).await? {
            return Ok(());
        } else if piece.data.len() >= LARGEST_PIECE {
            out.send(Ok(std::mem::take(piece))).await.map_err(Fault::passing)?;
        }
    }
}

/// Of `turns` readers, this one takes every range from the `first` on.
async fn read_share(
    mut reader: Reader,
    tables: &[Wanted],
    (first, turns): (usize, usize),
    out: &mpsc::Sender<Result<Piece>>,
) -> Result<()> {
    let mut number = 0;
    for own in tables {
        let table = &own.table.loaded;
        for blocks in own.ranges() {
            number += 1;
            if (number - 1) % turns != first {
                continue;
            }
            let mut piece = Piece::default();
            if table.columns.is_some() {
                if own.with_versions && blocks.start == 0 {
                    reader.start_versions(table).await?;
                    read_lines(&mut reader, &table.name, VERSION_LINE, &mut piece, out).await?;
                }
                let condition = own.condition.iter().map(|own| format!("({own})")).chain(own.table.users_rows());
                reader
                    .start(table, &blocks, condition.reduce(|one, other| format!("{one} AND {other}")).as_deref())
                    .await?;
                read_lines(&mut reader, &table.name, b"", &mut piece, out).await?;
            }
            out.send(Ok(Piece { ends_range: true, ..piece })).await.map_err(Fault::passing)?;
        }
    }
    Ok(())
}

/// The chunk that is being filled, and the table that it is of.
struct Filling {
    rows: Rows,
    data: Vec<u8>,
    ranges: Box<dyn Iterator<Item = Range<u32>> + Send>,
    /// `None` once the table has been read.
    range: Option<Range<u32>>,
}

pub(crate) struct Chunks<'a> {
    tables: Arc<[Wanted]>,
    shapers: Vec<Shaper>,
    pacer: &'a Pacer,
    pieces: Vec<mpsc::Receiver<Result<Piece>>>,
    _readers: JoinSet<()>,
    /// The numbers of the table and of the range that are next.
    next: (usize, usize),
    filling: Option<Filling>,
}

impl<'a> Chunks<'a> {
    pub(crate) fn start(readers: Vec<Reader>, tables: Vec<(Wanted, Shaper)>, pacer: &'a Pacer) -> Self {
        let (tables, shapers): (Vec<_>, _) = tables.into_iter().unzip();
        let (tables, turns, mut tasks): (Arc<[Wanted]>, _, _) = (tables.into(), readers.len(), JoinSet::new());
        let start = |(first, reader)| {
            let ((out, pieces), tables) = (mpsc::channel(1), tables.clone());
            tasks.spawn(async move {
                if let Err(fault) = super::without_panic(read_share(reader, &tables, (first, turns), &out)).await {
                    let _ = out.send(Err(fault)).await;
                }
            });
            pieces
        };
        let pieces = readers.into_iter().enumerate().map(start).collect();
        Self { tables, shapers, pacer, pieces, _readers: tasks, next: (0, 0), filling: None }
    }

    async fn shaped_piece(&mut self) -> Result<Piece> {
        let turn = self.next.1 % self.pieces.len();
        let piece =
            self.pieces[turn].recv().await.ok_or_else(|| Fault::passing("a load's reader has ended early"))??;
        self.pacer.spend(piece.data.len() as u64).await;
        self.next.1 += usize::from(piece.ends_range);
        let Some((table, shaper)) = &mut self.shapers[self.next.0] else { return Ok(piece) };
        let mut shaped = Piece { ends_range: piece.ends_range, ..Piece::default() };
        for line in piece.data.split_inclusive(|byte| *byte == b'\n') {
            shaped.count += u64::from(shaper.shape(line, &mut shaped.data).map_err(|why| rule_fault(table, why))?);
        }
        Ok(shaped)
    }

    /// A table's last chunk is empty only if it is its only one.
    pub(crate) async fn next(&mut self) -> Result<Option<Rows>> {
        let Some(own) = self.tables.get(self.next.0) else { return Ok(None) };
        let mut filling = self.filling.take().unwrap_or_else(|| {
            let (mut ranges, loaded) = (own.ranges(), &own.table.loaded);
            let rows = Rows { table: loaded.id, blocks_done: loaded.from_block, ..Rows::default() };
            Filling { rows, data: Vec::new(), range: ranges.next(), ranges: Box::new(ranges) }
        });
        while let Some(range) = filling.range.clone() {
            let Piece { data, count, ends_range } = self.shaped_piece().await?;
            let is_full = count > 0 && filling.rows.count > 0 && filling.data.len() + data.len() > CHUNK_BYTES;
            let full = is_full.then(|| Rows { data: std::mem::take(&mut filling.data).into(), ..filling.rows.clone() });
            if is_full {
                (filling.rows.before, filling.rows.count) = (filling.rows.before + filling.rows.count, 0);
            }
            if filling.data.is_empty() {
                filling.data = data
            } else {
                filling.data.extend_from_slice(&data)
            }
            filling.rows.count += count;
            if ends_range {
                (filling.rows.blocks_done, filling.range) = (range.end, filling.ranges.next());
            }
            if full.is_some() {
                self.filling = Some(filling);
                return Ok(full);
            }
        }
        self.next.0 += 1;
        Ok(Some(Rows { last: true, blocks_done: 0, data: filling.data.into(), ..filling.rows }))
    }
}
