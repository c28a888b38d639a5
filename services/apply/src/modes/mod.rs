//! Tables that are more than a copy: histories, procedures and append-only tables. They work alike in every database.

mod append;
mod load;

use std::collections::BTreeMap;

use append::{check_appends, confirm_ends, reread_end};
pub(crate) use load::{clear_in_mode, rows_in_mode};
use millrace_batch::{HistoryEncoder, Stamp, append::End};
use millrace_connector::{ModeSink, ResolvedConflict, Sink, TableSink, WriteError, at_offset};
use millrace_model::{
    Change, Fault, FaultCode, Op, Result, RowWriter, TableRef,
    rule::{Mode, history},
    settings::OnConflict,
};

use crate::committer::Committer;

/// Where append-only tables end, as far as this worker knows. `None` for an empty one.
pub(crate) type AppendEnds = BTreeMap<u32, Option<End>>;

fn unsupported() -> Fault {
    Fault::new(FaultCode::Unsupported, "this destination's tables can only be plain copies", "Change the rule's mode.")
}

fn table_sink(sink: &mut dyn Sink) -> Result<&mut dyn TableSink> {
    sink.tables().ok_or_else(unsupported)
}

fn mode_sink(sink: &mut dyn Sink) -> Result<&mut dyn ModeSink> {
    table_sink(sink)?.modes().ok_or_else(unsupported)
}

/// What a change has become, with the number of its encoder. `None` if it is written as it is.
type Record = Option<(usize, (Op, RowWriter))>;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Write,
    Call,
    /// A condensed history has been truncated.
    Overwrite,
}

fn table_of<'c>(committer: &'c Committer<'_>, change: &Change<'_>) -> Option<&'c TableRef> {
    committer.checkpoint.tables.get(change.schema.table).map(|entry| &entry.table)
}

fn mode_of(committer: &Committer<'_>, change: &Change<'_>) -> Mode {
    table_of(committer, change).map(TableRef::mode).unwrap_or_default()
}

fn record(committer: &Committer<'_>, changes: &[Change<'_>], stamps: &[Stamp]) -> (Vec<HistoryEncoder>, Vec<Record>) {
    let mut encoders = Vec::<HistoryEncoder>::new();
    let mut latest = BTreeMap::new();
    let record = |(change, stamp): (&Change<'_>, &Stamp)| -> Record {
        let table = table_of(committer, change).filter(|table| !table.mode().is_copy())?;
        let known = latest.get(&table.id).copied().filter(|at: &usize| encoders[*at].input == *change.schema);
        let at = known.unwrap_or_else(|| {
            encoders.push(HistoryEncoder::new(table, change.schema));
            encoders.len() - 1
        });
        latest.insert(table.id, at);
        Some((at, encoders[at].record(change, *stamp)))
    };
    let records = changes.iter().zip(stamps).map(record).collect();
    (encoders, records)
}

/// The same as [`Sink::write`], with each table in its mode. The append-only tables among `unchecked` are being
/// repaired or refilled.
pub(crate) async fn write_in_modes(
    committer: &mut Committer<'_>,
    changes: &[Change<'_>],
    stamps: &[Stamp],
    on_conflict: OnConflict,
    unchecked: &[u32],
) -> Result<Vec<ResolvedConflict>, Box<WriteError>> {
    let appends = check_appends(committer, changes, unchecked).await?;
    let (encoders, records) = record(committer, changes, stamps);
    let recorded = changes.iter().zip(&records).map(|(change, record)| match record {
        Some((at, (op, row))) => Change::new(&encoders[*at].output, *op, None, Some(row.row())),
        None => *change,
    });
    let changes: Vec<_> = recorded.collect();
    let way = |change: &Change<'_>| match (mode_of(committer, change), change.op) {
        (Mode::Procedure, _) => Way::Call,
        (Mode::History, Op::Truncate) => Way::Overwrite,
        _ => Way::Write,
    };
    let ways: Vec<Way> = changes.iter().map(way).collect();

    let mut settled = Vec::new();
    let mut start = 0;
    while start < changes.len() {
        let goes_on = |at: &usize| ways[*at] == ways[start] && ways[start] != Way::Overwrite && !appends.rereads(*at);
        let run = &changes[start..=start + (start + 1..changes.len()).take_while(goes_on).count()];
        reread_end(committer, &appends, start).await?;
        let written = match ways[start] {
            Way::Write => committer.sink.write(run, on_conflict).await,
            Way::Call => mode_sink(&mut **committer.sink)?.call(run).await.map(|()| Vec::new()),
            Way::Overwrite => delete_condensed(committer, &run[0], stamps[start]).await.map(|()| Vec::new()),
        };
        settled.extend(appends.without_conflicts(at_offset(written, start))?);
        start += run.len();
    }
    confirm_ends(committer, appends).await?;
    Ok(settled)
}

async fn delete_condensed(
    committer: &mut Committer<'_>,
    truncate: &Change<'_>,
    stamp: Stamp,
) -> Result<(), Box<WriteError>> {
    let values = stamp.values(Op::Delete.name()).map(Option::unwrap_or_default);
    let names = history::COLUMNS.map(|(name, _)| name);
    let values: Vec<_> = names.into_iter().zip(values.iter().map(String::as_str)).collect();
    Ok(mode_sink(&mut **committer.sink)?.overwrite(truncate.schema, &values).await?)
}
