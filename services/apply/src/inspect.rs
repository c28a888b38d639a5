//! Looks at a stream's destination and queues without changing them.

use std::{convert::Infallible, sync::Arc};

use millrace_batch::HistoryEncoder;
use millrace_checkpoint::DestinationKind;
use millrace_connector::{About, Connectors, DestinationQuestion, Preflight, SinkContext};
use millrace_model::{
    Code, Finding, Id, Result, TableName, UrlKind,
    report::Phase,
    rule::{DdlRules, Mode},
};
use millrace_queue::Queues;
use millrace_rules::sent_schema;
use millrace_store::{Node, Plan};

use crate::worker::{is_discarded, sink_context};

async fn check_stream(node: &Node, queues: &dyn Queues, connectors: &Connectors, id: &Id) -> Result<Vec<Finding>> {
    let plan = node.plan();
    let Some(stream) = plan.stream(id) else { return Ok(Vec::new()) };
    let mut findings = queues.risks(&stream.stream_queue(&node.store.installation)).await?;
    if is_discarded(stream) {
        return Ok(findings);
    }
    let reports = node.store.stream_tables(id).await?.into_iter();
    let (called, others): (Vec<_>, Vec<_>) = reports.partition(|report| report.table.mode() == Mode::Procedure);
    let live: Vec<_> =
        others.into_iter().filter(|report| report.phase == Phase::Live).map(|report| report.table).collect();
    let connector = connectors.sink(&stream.settings.url)?;
    if connector.kind() != DestinationKind::Tables || called.is_empty() && live.is_empty() {
        return Ok(findings);
    }
    let Some(mut inspector) = connector.inspect(&stream.settings, sink_context(node, connectors, stream)).await? else {
        return Ok(findings);
    };
    findings.extend(inspector.check(&live).await?);

    // A partitioned table makes no calls; its partitions do.
    let is_parent = |name: &TableName| called.iter().any(|report| report.table.ancestors.contains(name));
    for table in called.iter().map(|report| &report.table).filter(|table| !is_parent(&table.name)) {
        // The source's check reports a rule that does not fit its table.
        let Ok(schema) = sent_schema(table) else { continue };
        if let Err(fault) = inspector.check_procedure(&HistoryEncoder::new(table, &Arc::new(schema)).output).await {
            findings.push(Code::ProcedureDiffers.finding(fault));
        }
    }
    Ok(findings)
}

fn or_unusable(findings: Result<Vec<Finding>>) -> Vec<Finding> {
    findings.unwrap_or_else(|fault| vec![Code::DestinationUnusable.finding(fault)])
}

/// What would keep a stream from starting at its destination.
pub async fn preflight(planned: &Preflight, installation: Id, connectors: &Connectors) -> Vec<Finding> {
    let settings = &planned.settings;
    if settings.url.kind() == Some(UrlKind::Null) {
        return Vec::new();
    }
    let context = SinkContext {
        rules: DdlRules::new(settings.ddl, &Default::default()),
        origin: planned.origin.clone(),
        ..SinkContext::new(installation, planned.stream.clone().unwrap_or_else(Id::random), &planned.name)
    };
    let findings = async {
        match connectors.sink(&settings.url)?.inspect(settings, context).await? {
            Some(mut inspector) => inspector.preflight(planned).await,
            None => Ok(Vec::new()),
        }
    };
    or_unusable(findings.await)
}

async fn answer(
    node: Node,
    queues: Arc<dyn Queues>,
    connectors: Connectors,
    question: DestinationQuestion,
) -> Vec<Finding> {
    match question.about {
        About::Stream(stream) => or_unusable(check_stream(&node, &*queues, &connectors, &stream).await),
        About::Planned(planned) => preflight(&planned, node.store.installation.0.clone(), &connectors).await,
    }
}

/// Answers control's questions about the destinations that this process serves.
pub(crate) async fn answer_questions(node: Node, queues: Arc<dyn Queues>, connectors: Connectors) -> Infallible {
    let in_scope = |plan: &Plan| {
        let questions = plan.stream_inquiries.iter();
        questions.filter(|(_, destination)| node.scope.has_destination(destination)).map(|(id, _)| *id).collect()
    };
    node.serve_preflights(in_scope, move |node, question| answer(node, queues.clone(), connectors.clone(), question))
        .await
}
