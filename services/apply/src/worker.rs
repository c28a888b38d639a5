//! The work for one stream.

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use millrace_model::{
    Fault, Result, Severity,
    definitions::{Ddl, DdlRules, LoadMode},
    report::StreamReport,
};
use millrace_queue::{Queues, complete};
use millrace_schedule::Terms;
use millrace_store::{Lease, Node};

use crate::{
    delivery::Delivery,
    mailbox::{MailboxSink, Office},
    reporter::Reporter,
    sinks::{connect, is_relayed},
};

pub(crate) async fn run(node: Node, queues: Arc<dyn Queues>, lease: Lease) -> Result<()> {
    let Some(stream) = node.plan().stream(&lease.work).cloned() else { return Ok(()) };
    if stream.ending {
        return clear(node, lease).await;
    }
    let last: StreamReport = lease.report().await?.unwrap_or_default();
    let (last_order, last_sequence) = (last.load_order, last.sequence);
    let reporter = Reporter::new(node.store.clone(), lease.clone(), &stream, last);
    // Claiming also settles a commit that the last worker left in flight, so that a pause is a pause.
    let office =
        (stream.settings.url.is_mailbox() && !stream.shaping.dry_run).then(|| Office::new(&node, &stream, &lease));
    let mut sink = match &office {
        Some(office) => Box::new(MailboxSink::new(office.clone(), stream.settings.upload.is_on())),
        None => connect(&node, &stream, &lease).await?,
    };
    let mut ledger = sink.claim().await?;
    if ledger.progress().sequence < last_sequence {
        let (name, sequence) = (stream.name(), ledger.progress().sequence);
        tracing::warn!(
            "{name}: the destination has gone back to transaction {sequence}; the later ones are sent again"
        );
    }
    let mends = node.plan().capture(&stream.capture).is_some_and(|source| stream.is_between_databases(source));
    ledger.terms = Terms {
        journal: sink.journal().is_some(),
        relayed: is_relayed(&node, &stream),
        unloaded: stream.members().map_or(stream.shaping.load == LoadMode::None, |(from, _)| !from.leads),
        first_load: match stream.shaping.load {
            _ if stream.orders.reverses || stream.members().is_some_and(|(_, to)| !to.is_seeded) => LoadMode::None,
            LoadMode::Manual if !mends => LoadMode::Auto,
            own => own,
        },
        mends,
        has_tables: stream.has_tables(),
        is_member: stream.members().is_some(),
        keeps: DdlRules::new(stream.settings.ddl, &stream.shaping.rules).any(Ddl::Keep),
    };
    ledger.take_up();
    ledger.disregard_orders(last_order);
    ledger.obey_after(stream.orders.after, stream.orders.after_incarnation);
    // Its signal may lie behind the very fault that leaving a table out is meant to mend.
    ledger.keep_tables(|table| stream.selection.selects(table));
    ledger.describe_if_never();
    let mut delivery = Delivery::new(&node, &queues, &stream, sink, ledger, &reporter).await?;
    if stream.orders.paused {
        return reporter.flush().await;
    }
    let installation = &node.store.installation;
    let (stream_queue, load_queue) = (stream.stream_queue(installation), stream.load_queue(installation));
    let needed = delivery.needed();
    let fault = tokio::select! {
        fault = delivery.run() => fault,
        Some(fault) = OptionFuture::from(office.as_ref().map(Office::attend)) => fault,
        never = reporter.run() => match never {},
        never = complete(&*queues, &stream_queue, stream.settings.resend_window.0, needed) => match never {},
        never = complete(&*queues, &load_queue, Duration::ZERO, reporter.load_offset()) => match never {},
    };
    // The fault matters more than a failure to report how far the stream came.
    let _ = reporter.flush().await;
    fault.map_err(|fault| if stream.members().is_some() { with_caution(fault) } else { fault })
}

/// What is harmless at a replica would reach every member of a peer group.
fn with_caution(mut fault: Fault) -> Fault {
    if fault.severity == Severity::Blocked {
        fault.remedy +=
            " If you change that member's schema, first run `SET millrace.only_here = on`, or the others follow.";
    }
    fault
}

/// A destination that is gone for good must not hold up a removal, so this gives up after a few tries.
pub(crate) async fn clear(node: Node, lease: Lease) -> Result<()> {
    let Some(stream) = node.plan().stream(&lease.work).cloned() else { return Ok(()) };
    let release = || async { connect(&node, &stream, &lease).await?.release().await };
    let mut released = release().await;
    for _ in 0..2 {
        if released.is_err() {
            tokio::time::sleep(Duration::from_millis(500)).await;
            released = release().await;
        }
    }
    let notes = released.unwrap_or_else(|fault| {
        vec![format!(
            "any record of its progress stays at the destination, and nothing is put back there ({}).",
            fault.cause
        )]
    });
    for note in notes {
        node.store.note_leftover(std::slice::from_ref(&stream.id), &format!("{}: {note}", stream.name())).await?;
    }
    node.store.mark_target_cleared(&stream.id).await
}
