//! Looks at a source and its log queue without changing them.

use std::{convert::Infallible, sync::Arc};

use millrace_connector::{Connectors, Inspection, LogCheckpoint, SourcePreflight};
use millrace_model::{Code, Result};
use millrace_queue::Queues;
use millrace_store::{CapturePlan, Node, Plan, Store};

/// What capturing these subscriptions would change at the source, or why it cannot be done.
pub async fn inspect(preflight: &SourcePreflight, connectors: &Connectors) -> Inspection {
    let inspection = async { connectors.source(&preflight.settings.url)?.inspect(preflight).await };
    inspection.await.unwrap_or_else(|fault| Inspection { fault: Some(fault), ..Inspection::default() })
}

/// Whether `settings` lead to another source than the one that `capture` has been reading.
pub async fn is_another_source(
    store: &Store,
    capture: &CapturePlan,
    settings: &millrace_config::Source,
    connectors: &Connectors,
) -> Result<bool> {
    let Some(saved) = store.capture_checkpoint::<LogCheckpoint>(&capture.id).await? else { return Ok(false) };
    connectors
        .source(&settings.url)?
        .is_another(settings, &store.installation.source_objects(&capture.id), &saved)
        .await
}

async fn answer(node: Node, queues: Arc<dyn Queues>, connectors: Connectors, preflight: SourcePreflight) -> Inspection {
    let mut inspection = inspect(&preflight, &connectors).await;
    if let Some(capture) = node.plan().capture_of(&preflight.source) {
        let risks = queues.risks(&capture.log_queue(&node.store.installation)).await;
        inspection.risks.extend(risks.unwrap_or_else(|fault| vec![Code::QueueAtRisk.finding(fault)]));
    }
    inspection
}

/// Answers control's questions about the sources that this process serves.
pub(crate) async fn answer_preflights(node: Node, queues: Arc<dyn Queues>, connectors: Connectors) -> Infallible {
    let in_scope = |plan: &Plan| {
        plan.inquiries.iter().filter(|(_, source)| node.scope.has_source(source)).map(|(id, _)| *id).collect()
    };
    node.serve_preflights(in_scope, move |node, preflight| answer(node, queues.clone(), connectors.clone(), preflight))
        .await
}
