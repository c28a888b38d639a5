//! Which streams have received each change. The streams' own queues are asked, since rules may have changed meanwhile.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use millrace_api::log::{Outcome, Recipient};
use millrace_model::{Change, Header, Position, Result, Signal, rule::Consolidate, schema::SchemaChange};
use millrace_queue::Queues;
use millrace_store::{CapturePlan, Overview, StreamPlan};
use millrace_wire::{Item, Piece};

use super::{
    Shown,
    bound::Bound,
    matching::are_sent,
    scan::{Scan, Transaction},
};
use crate::{Control, status::View};

/// The router saves its position four times a second.
const ROUTER_TIMEOUT: Duration = Duration::from_secs(1);
/// Rules may make rows this many times as large, and they are still all matched.
const GROWTH: usize = 4;

fn recipient(view: &View<'_>, skipped: &[u64], Header { position, sequence, .. }: Header) -> Recipient {
    let stream = view.stream;
    let report = &view.apply.report;
    let is_dropped = stream.orders.after.is_some_and(|(_, after)| position.lsn <= after.commit);
    let outcome = match () {
        _ if position > report.position => Outcome::Waiting,
        _ if skipped.contains(&sequence) || is_dropped || stream.row_rules.dry_run => Outcome::Skipped,
        _ if report.lost.is_some() => Outcome::Uncertain,
        _ => Outcome::Delivered,
    };
    Recipient { subscription: stream.subscription.clone(), destination: stream.destination.clone(), sequence, outcome }
}

fn as_change<'a>(item: &Item<'a>) -> Option<Change<'a>> {
    if let Item::Change(change) = item { Some(*change) } else { None }
}

/// Rules change what a signal says, but not which objects it is about.
fn is_same_signal(original: &Signal, sent: &Signal) -> bool {
    let objects = |change: &SchemaChange| -> HashSet<u32> {
        change
            .objects
            .iter()
            .map(|object| object.key.1)
            .chain(change.dropped.iter().map(|dropped| dropped.key.1))
            .collect()
    };
    match (original, sent) {
        (Signal::Schema(original), Signal::Schema(sent)) => {
            original.command == sent.command && !objects(original).is_disjoint(&objects(sent))
        }
        _ => original == sent,
    }
}

/// Names the stream on those of the shown items that `sent` has.
fn mark(shown: &mut Shown<'_>, sent: &Transaction, stream: &StreamPlan) {
    let sent_items: Vec<Item<'_>> = sent.pieces.iter().flat_map(Piece::items).collect();
    let [source_rows, rows] =
        [&shown.items, &sent_items].map(|items| items.iter().filter_map(as_change).collect::<Vec<_>>());
    let mut are_sent = are_sent(&source_rows, &rows).into_iter();
    let tables = rows.iter().map(|row| row.schema.table).collect::<HashSet<_>>();
    for (item, logged) in shown.items.iter().zip(&mut shown.entry.changes) {
        let is_sent = match item {
            // A net change stands for several.
            Item::Change(change) if stream.row_rules.consolidate != Consolidate::Off => {
                tables.contains(&change.schema.table)
            }
            Item::Change(_) => are_sent.next() == Some(true),
            Item::Signal(original) => {
                sent_items.iter().any(|item| matches!(item, Item::Signal(sent) if is_same_signal(original, sent)))
            }
        };
        if is_sent {
            logged.to.push(stream.name());
        }
    }
}

pub(super) async fn name_own_stream(control: &Control, stream: &StreamPlan, all: &mut [Shown<'_>]) -> Result<()> {
    let overview = control.store.overview().await?;
    let skipped = control.store.skipped(&stream.id).await?;
    let Some(view) = overview.plan.stream(&stream.id).map(|stream| View::new(&overview, stream)) else {
        return Ok(());
    };
    for Shown { transaction, entry, .. } in all.iter_mut().filter(|shown| shown.transaction.header.sequence > 0) {
        entry.streams.push(recipient(&view, &skipped, transaction.header));
        for change in &mut entry.changes {
            change.to.push(stream.name());
        }
    }
    Ok(())
}

pub(super) async fn find_recipients(
    control: &Control,
    queues: &dyn Queues,
    source: &CapturePlan,
    all: &mut [Shown<'_>],
) -> Result<()> {
    let Some(last) = all.last().map(|shown| shown.transaction.header.position) else { return Ok(()) };
    let asked = Instant::now();
    let mut routed = control.store.routed_position(&source.id).await?;
    while routed < last && asked.elapsed() < ROUTER_TIMEOUT {
        tokio::time::sleep(ROUTER_TIMEOUT / 20).await;
        routed = control.store.routed_position(&source.id).await?;
    }
    let overview: Overview = control.store.overview().await?;
    for stream in overview.plan.streams_of(&source.id).filter(|stream| !stream.ending) {
        find_in_stream(control, queues, &View::new(&overview, stream), routed, all).await?;
    }
    Ok(())
}

async fn find_in_stream(
    control: &Control,
    queues: &dyn Queues,
    view: &View<'_>,
    routed: Position,
    all: &mut [Shown<'_>],
) -> Result<()> {
    let stream = view.stream;
    let first = Bound::Position(all[0].transaction.header.position);
    let queue = stream.stream_queue(&control.store.installation);
    let skipped = control.store.skipped(&stream.id).await?;
    let offsets = queues.offsets(&queue).await?;
    let mut scan = Scan::open(queues, &queue, Scan::seek(queues, &queue, first, &offsets).await?, &offsets).await?;
    scan.kept_bytes *= GROWTH;
    // A rule may rename a table, but it keeps its id.
    let tables: HashSet<u32> =
        all.iter().flat_map(|shown| &shown.items).filter_map(as_change).map(|change| change.schema.table).collect();
    let is_wanted = |item: &Item<'_>| as_change(item).is_none_or(|change| tables.contains(&change.schema.table));
    let mut sent: Option<Transaction> = None;
    let mut reaches_back = offsets.start == 0;
    let dropped = view.routed().backlog.dropped;
    for shown in all {
        let position = shown.transaction.header.position;
        while sent.as_ref().is_none_or(|sent| sent.header.position < position) {
            reaches_back |= sent.is_some();
            sent = scan.next(&is_wanted).await?;
            if sent.is_none() {
                break;
            }
        }
        let is_known = match &sent {
            Some(sent) if sent.header.position == position && sent.header.sequence > 0 => {
                shown.entry.streams.push(recipient(view, &skipped, sent.header));
                mark(shown, sent, stream);
                !sent.is_cut || shown.entry.omitted > 0
            }
            Some(sent) if sent.gap_after.is_some() || sent.header.position == position => false,
            None if dropped >= Some(position) => false,
            // What lay before the first entry that is left may have been this stream's, if it has been delivered.
            _ => position <= routed && (reaches_back || position > view.apply.report.position),
        };
        if !is_known {
            shown.entry.unknown.push(stream.name());
        }
    }
    Ok(())
}
