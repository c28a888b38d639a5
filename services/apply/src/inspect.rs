//! Looks at a stream's destination and queues without changing them.

use std::{convert::Infallible, path::Path, sync::Arc};

use millrace_model::{
    Code, Finding, Id, Result, Secrets, TableName,
    definitions::Mode,
    report::{About, DestinationInquiry, Phase, Preflight},
};
use millrace_queue::Queues;
use millrace_rules::sent_shape;
use millrace_schedule::Recorder;
use millrace_store::{Node, Plan};

use crate::sinks;

async fn look(node: &Node, queues: &dyn Queues, id: &Id) -> Result<Vec<Finding>> {
    let (plan, installation) = (node.plan(), &node.store.installation);
    let Some(stream) = plan.stream(id) else { return Ok(Vec::new()) };
    let mut findings = queues.risks(&stream.stream_queue(installation)).await?;
    let tables = node.store.stream_tables(id).await?.into_iter();
    let (called, mut tables): (Vec<_>, Vec<_>) = tables.partition(|own| own.table.mode() == Mode::Procedure);
    tables.retain(|own| own.phase == Phase::Live);
    if !stream.has_tables() || called.is_empty() && tables.is_empty() {
        return Ok(findings);
    }
    // No claim ends a session of the last epoch.
    let Some(mut sink) = sinks::open(node, stream, u64::MAX).await? else { return Ok(findings) };
    findings.extend(sink.check(&tables.into_iter().map(|own| own.table).collect::<Vec<_>>()).await?);
    // A partitioned table makes no calls; its partitions do.
    let is_parent = |name: &TableName| called.iter().any(|own| own.table.ancestors.contains(name));
    for table in called.iter().map(|own| &own.table).filter(|table| !is_parent(&table.name)) {
        // The source's check reports a rule that does not fit its table.
        let Ok(shape) = sent_shape(table) else { continue };
        let checked = sink.check_procedure(&Recorder::new(table, &Arc::new(shape)).output).await;
        findings.extend(checked.err().map(|fault| Code::ProcedureDiffers.finding(fault)));
    }
    Ok(findings)
}

fn or_unusable(findings: Result<Vec<Finding>>) -> Vec<Finding> {
    findings.unwrap_or_else(|fault| vec![Code::DestinationUnusable.finding(fault)])
}

/// What would keep a stream from starting at its destination. `files` is the folder for SQLite's files.
pub async fn preflight(
    planned: &Preflight,
    installation: Id,
    secrets: &Arc<dyn Secrets>,
    files: &Path,
) -> Vec<Finding> {
    let trying = async {
        match sinks::open_to_try(planned, installation, secrets, files).await? {
            Some(mut sink) => sink.preflight(planned).await,
            None => Ok(Vec::new()),
        }
    };
    or_unusable(trying.await)
}

async fn answer(node: Node, queues: Arc<dyn Queues>, inquiry: DestinationInquiry) -> Vec<Finding> {
    match inquiry.about {
        About::Stream(stream) => or_unusable(look(&node, &*queues, &stream).await),
        About::Planned(planned) => {
            preflight(&planned, node.store.installation.0.clone(), &node.secrets, &node.files).await
        }
    }
}

pub(crate) async fn answer_inquiries(node: Node, queues: Arc<dyn Queues>) -> Infallible {
    let own = |plan: &Plan| {
        let own = plan.stream_inquiries.iter().filter(|(_, destination)| node.scope.has_destination(destination));
        own.map(|(id, _)| *id).collect()
    };
    node.answer_inquiries(own, move |node, inquiry| answer(node, queues.clone(), inquiry)).await
}
