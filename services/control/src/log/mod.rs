//! `log`: what is in a source's or a stream's queue, and which streams have received it.

mod bound;
mod matching;
mod recipients;
mod scan;
mod show;

use std::{
    cmp::Ordering,
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use bound::{Bound, bookmark, read_bookmark};
use futures_util::future::BoxFuture;
use millrace_api::log::{LogPage, LogQuery, LoggedTransaction};
use millrace_model::{Cursor, Fault, time::rfc3339};
use millrace_queue::Queues;
use millrace_store::{CapturePlan, Plan, StreamPlan};
use millrace_wire::{Item, Piece};
use recipients::{find_recipients, name_own_stream};
use scan::{Scan, Transaction};
use show::Style;

use crate::{Control, Error, commands::named, history::at_most};

/// A control that runs alone opens the queues only once they are asked for.
pub type OpenQueues = Arc<dyn Fn() -> BoxFuture<'static, Result<Arc<dyn Queues>, Fault>> + Send + Sync>;

const MOST_TRANSACTIONS: u64 = 1000;
/// A reply ends once it has this many changes or bytes, or has taken this long.
const FULL: (u64, usize, Duration) = (5000, 2 << 20, Duration::from_secs(5));
const MOST_CHANGES: usize = 20_000;
const LONGEST_VALUE: usize = 1 << 20;
const LONGEST_WAIT: u64 = 30;
/// The limits of a preview (`glance`): messages read, changes shown of a transaction, and bytes shown of a value.
const GLANCE: (u64, usize, usize) = (24, 8, 200);

/// The queue that is asked for: a stream's if there is one, or else its source's.
struct Chosen<'a> {
    source: &'a CapturePlan,
    stream: Option<&'a StreamPlan>,
}

fn choose<'a>(plan: &'a Plan, name: &str) -> Result<Chosen<'a>, Error> {
    if let Some(source) = plan.captures.iter().find(|capture| capture.source == name && !capture.ending) {
        return Ok(Chosen { source, stream: None });
    }
    let ids = named(plan, name).map_err(|error| match error {
        Error::NotFound(why) => Error::NotFound(format!("no source of that name is being read, and {why}")),
        other => other,
    })?;
    let stream = plan.stream(&ids[0]).filter(|_| ids.len() == 1);
    let chosen =
        stream.and_then(|stream| Some(Chosen { source: plan.capture(&stream.capture)?, stream: Some(stream) }));
    chosen
        .ok_or_else(|| Error::Malformed("each stream has its own queue: name one, as SUBSCRIPTION/DESTINATION".into()))
}

/// A transaction with the items of it that are shown.
struct Shown<'a> {
    transaction: &'a Transaction,
    items: Vec<Item<'a>>,
    entry: LoggedTransaction,
}

fn shown<'a>(transaction: &'a Transaction, query: &LogQuery, queue: &str) -> Shown<'a> {
    let (most, longest_value) = if query.glance { (GLANCE.1, GLANCE.2) } else { (MOST_CHANGES, LONGEST_VALUE) };
    let header = transaction.header;
    let style = Style { sql: query.sql, longest_value };
    let items = transaction.pieces.iter().flat_map(Piece::items).filter(|item| show::is_wanted(item, &query.tables));
    let items: Vec<Item<'_>> = items.take(most).collect();
    let gap =
        transaction.gap_after.map(|after| show::note("gap", format!("the queue lacks what lay after {after}"), style));
    let entry = LoggedTransaction {
        queue: queue.into(),
        position: header.position.to_string(),
        sequence: Some(header.sequence).filter(|sequence| *sequence > 0),
        committed_at: (header.committed_at > 0).then(|| rfc3339(header.committed_at)),
        xid: Some(header.xid).filter(|xid| *xid > 0),
        streams: Vec::new(),
        unknown: Vec::new(),
        changes: items.iter().map(|item| show::show(item, style)).chain(gap).collect(),
        omitted: transaction.wanted - items.len() as u64,
    };
    Shown { transaction, items, entry }
}

/// What one scan has found, and why it has ended.
#[derive(Default)]
struct Found {
    transactions: VecDeque<Transaction>,
    is_at_end: bool,
    is_past: bool,
    /// A preview has skipped older messages.
    is_cut: bool,
}

async fn gather(scan: &mut Scan, query: &LogQuery, (from, to): (Bound, Bound), limit: usize) -> Result<Found, Fault> {
    let mut found = Found::default();
    let mut changes = 0;
    let mut bytes = 0;
    let started = Instant::now();
    while query.glance || found.transactions.len() < limit && changes < FULL.0 && bytes < FULL.1 {
        let Some(transaction) = scan.next(&|item| show::is_wanted(item, &query.tables)).await? else {
            return Ok(Found { is_at_end: true, ..found });
        };
        if to.place(transaction.header) == Some(Ordering::Greater) {
            return Ok(Found { is_past: true, ..found });
        }
        let is_early = from.place(transaction.header).map_or(found.transactions.is_empty(), Ordering::is_lt);
        if !is_early && (transaction.wanted > 0 || transaction.gap_after.is_some()) {
            changes += transaction.wanted;
            bytes += transaction.bytes();
            found.transactions.push_back(transaction);
            found.transactions.drain(..found.transactions.len().saturating_sub(limit));
        }
        if started.elapsed() > FULL.2 {
            break;
        }
    }
    Ok(found)
}

pub(crate) async fn show_log(control: &Control, open: &OpenQueues, query: LogQuery) -> Result<LogPage, Error> {
    let plan = control.store.plan().await?;
    let Chosen { source, stream } = choose(&plan, &query.queue)?;
    let incarnation = control.store.routed_position(&source.id).await?.incarnation.max(1);
    let bound = |name, text: &Option<String>, usual| {
        text.as_ref().map_or(Ok(usual), |text| Bound::parse(name, text, incarnation, stream.is_some()))
    };
    let from = bound("from", &query.from, Bound::Start)?;
    let to = bound("to", &query.to, Bound::End)?;
    let limit = at_most(query.limit, "limit", MOST_TRANSACTIONS, MOST_TRANSACTIONS)? as usize;
    let after = query.after.as_deref().map(read_bookmark).transpose()?;
    let (name, queue) = match stream {
        Some(stream) => (stream.name(), stream.stream_queue(&control.store.installation)),
        None => (source.source.clone(), source.log_queue(&control.store.installation)),
    };

    let unreadable =
        |fault: Fault| Error::NotNow(fault.context(format!("the queue of {name} cannot be read")).to_string());
    let queues = open().await.map_err(unreadable)?;
    let read = async |after: Option<Cursor>, reach: u64| {
        let offsets = queues.offsets(&queue).await?;
        let mut cursor = match after {
            Some(cursor) => cursor,
            None => Scan::seek(&*queues, &queue, from, &offsets).await?,
        };
        let is_cut = query.glance && query.from.is_none() && cursor.offset.saturating_add(reach) < offsets.end;
        if is_cut {
            cursor = Cursor { offset: offsets.end - reach, ..Cursor::default() };
        }
        let mut scan = Scan::open(&*queues, &queue, cursor, &offsets).await?;
        // The end was where the first reply found it.
        let from = if from == Bound::End { Bound::Start } else { from };
        let found = gather(&mut scan, &query, (from, to), limit).await?;
        Ok::<_, Fault>((Found { is_cut, ..found }, scan.cursor, scan))
    };
    // A preview of some tables looks further and further back, until it has found a change to them.
    let glance = async |after| {
        let mut reach = GLANCE.0;
        let started = Instant::now();
        loop {
            let (found, cursor, scan) = read(after, reach).await.map_err(unreadable)?;
            let is_enough = query.tables.is_empty() || !found.transactions.is_empty() || started.elapsed() > FULL.2;
            if is_enough || !found.is_cut {
                return Ok::<_, Error>((found, cursor, scan));
            }
            reach = reach.saturating_mul(8);
        }
    };
    let (mut found, mut cursor, scan) = glance(after).await?;
    if found.is_at_end && found.transactions.is_empty() && query.wait > 0 {
        scan.wait(Duration::from_secs(query.wait.min(LONGEST_WAIT))).await;
        (found, cursor, _) = glance(Some(cursor)).await?;
    }

    let mut all: Vec<Shown<'_>> =
        found.transactions.iter().map(|transaction| shown(transaction, &query, &name)).collect();
    match stream {
        Some(stream) => name_own_stream(control, stream, &mut all).await?,
        None => find_recipients(control, &*queues, source, &mut all).await.map_err(unreadable)?,
    }
    Ok(LogPage {
        transactions: all.into_iter().map(|shown_transaction| shown_transaction.entry).collect(),
        next: (!found.is_past).then(|| bookmark(cursor)),
        at_end: found.is_at_end,
    })
}
