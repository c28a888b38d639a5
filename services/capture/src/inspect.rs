//! Looks at a source without changing it.

use std::{convert::Infallible, sync::Arc};

use millrace_model::{
    Code, Finding, Result, Secrets, TableRef, definitions, printable,
    report::{Inquiry, Inspection},
};
use millrace_postgres::source::Step;
use millrace_queue::Queues;
use millrace_store::{CapturePlan, Node, Plan, Store};

use crate::{connect, state::Checkpoint};

/// Stands in for the name of objects that do not exist yet.
pub(crate) const UNNAMED: &str = "millrace_inspection";

pub(crate) const NO_TRIGGERS: &str = "it has no event triggers, which only an administrator may create. So schema changes arrive up to \
    10 seconds late and apart from their transactions, a dropped constraint may come after the rows that break it, and new, renamed \
    or retyped tables are loaded. Until then a table whose key is dropped refuses updates. To cover these, have an administrator \
    run what `millrace triggers` prints.";

/// What capturing these subscriptions would change at the source, or why it cannot be done.
pub async fn inspect(inquiry: &Inquiry, secrets: &Arc<dyn Secrets>) -> Inspection {
    look(inquiry, secrets).await.unwrap_or_else(|fault| Inspection { fault: Some(fault), ..Inspection::default() })
}

async fn look(inquiry: &Inquiry, secrets: &Arc<dyn Secrets>) -> Result<Inspection> {
    if inquiry.settings.url.is_kafka() {
        return crate::topic::open(&inquiry.settings, secrets).await.map(|_| Inspection::default());
    }
    let mut source = connect(&inquiry.settings, secrets, inquiry.objects.as_deref().unwrap_or(UNNAMED), 0).await?;
    let mut changes = Vec::new();
    let is_installed = source.is_installed().await?;
    if is_installed {
        source.check().await?;
    } else {
        source.check_for_install(inquiry.settings.allow_all_tables_publication).await?;
        changes.push("create a replication slot, a publication, and a signal table in the schema millrace".to_owned());
        changes.push("create event triggers that record schema changes, if its role may".to_owned());
    }
    let layout = source.layout(&inquiry.subscriptions).await?;
    if inquiry.lists_tables {
        let tables = layout.tables.iter().flatten().filter(|table| table.ancestors.is_empty());
        return Ok(Inspection {
            tables: tables.map(|table| table.name.to_string()).collect(),
            ..Inspection::default()
        });
    }
    let added = layout.steps.iter().filter(|step| matches!(step, Step::Publish { add: true, .. })).count();
    changes.extend((added > 0).then(|| format!("publish {added} {}", if added == 1 { "table" } else { "tables" })));
    let notable = layout.steps.iter().filter(|step| !matches!(step, Step::Publish { identify: false, .. }));
    changes.extend(notable.map(|step| printable(&step.to_string())));
    let mut risks = if is_installed { source.risks(&inquiry.subscriptions, &layout).await? } else { Vec::new() };
    if is_installed && !source.has_triggers().await? {
        risks.push(Code::NoEventTriggers.finding(NO_TRIGGERS));
    }
    if source.has_outdated_triggers().await? {
        let message =
            "its event triggers are an earlier version's. Have an administrator run what `millrace triggers` prints.";
        risks.push(Code::OutdatedEventTriggers.finding(message));
    }
    risks.extend(source.unreadable_sequences().await?.map(|names| {
        Code::SequenceUnreadable.finding(format!(
            "the values of these sequences do not follow: {names}. Grant SELECT on them to Millrace's role."
        ))
    }));
    let cannot_follow = source.fires_for_applied_rows(&layout).await?;
    let ids: Vec<u32> = layout.tables.iter().flatten().map(|table| table.id).collect();
    let targets =
        |tables: &Vec<TableRef>| tables.iter().filter(|it| it.mode().has_table()).map(TableRef::target).collect();
    let names = inquiry.subscriptions.iter().map(|wish| wish.subscription.clone());
    Ok(Inspection {
        targets: names.zip(layout.tables.iter().map(targets)).collect(),
        database: Some(source.database_facts(&ids).await?),
        changes,
        findings: layout.findings,
        misfits: layout.misfits,
        unmatched: layout.unmatched,
        risks,
        cannot_follow,
        wal_end: Some(source.wal_end().await?),
        ..Inspection::default()
    })
}

/// Whether `settings` lead to another database than the one that `capture` has been reading.
pub async fn other_database(
    store: &Store,
    capture: &CapturePlan,
    settings: &definitions::Source,
    secrets: &Arc<dyn Secrets>,
) -> Result<bool> {
    let Some(saved) = store.capture_checkpoint::<Checkpoint>(&capture.id).await? else { return Ok(false) };
    let mut source = connect(settings, secrets, &store.installation.source_objects(&capture.id), 0).await?;
    // pg_upgrade gives a server another system id, and carries the publication over.
    if source.is_installed().await? {
        return Ok(false);
    }
    let mut replication = source.replication().await?;
    let (system, _) = replication.identify().await?;
    replication.close().await;
    Ok(!system.is_same_database(&saved.system))
}

async fn queue_risks(node: &Node, queues: &dyn Queues, source: &str) -> Vec<Finding> {
    let plan = node.plan();
    let Some(own) = plan.capture_of(source) else {
        return Vec::new();
    };
    queues
        .risks(&own.log_queue(&node.store.installation))
        .await
        .unwrap_or_else(|fault| vec![Code::QueueAtRisk.finding(fault)])
}

async fn answer(node: Node, queues: Arc<dyn Queues>, inquiry: Inquiry) -> Inspection {
    let mut inspection = inspect(&inquiry, &node.secrets).await;
    inspection.risks.extend(queue_risks(&node, &*queues, &inquiry.source).await);
    inspection
}

pub(crate) async fn answer_inquiries(node: Node, queues: Arc<dyn Queues>) -> Infallible {
    let own = |plan: &Plan| {
        plan.inquiries.iter().filter(|(_, source)| node.scope.has_source(source)).map(|(id, _)| *id).collect()
    };
    node.answer_inquiries(own, move |node, inquiry| answer(node, queues.clone(), inquiry)).await
}
