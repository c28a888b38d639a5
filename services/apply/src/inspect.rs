//! Looks at a stream's destination and queues without changing them.

use std::{convert::Infallible, sync::Arc};

use millrace_model::{
    Fault, Id, Result,
    report::{Phase, StreamInquiry},
};
use millrace_queue::Queues;
use millrace_schedule::Sink;
use millrace_store::Node;

use crate::worker::connect_database;

async fn look(node: &Node, queues: &dyn Queues, id: &Id) -> Result<Vec<String>> {
    let (plan, installation) = (node.plan(), &node.store.installation);
    let Some(stream) = plan.stream(id) else { return Ok(Vec::new()) };
    let mut findings = queues.risks(&stream.stream_queue(installation)).await?;
    let tables = node.store.stream_tables(id).await?.into_iter().filter(|table| table.phase == Phase::Live);
    let tables: Vec<_> = tables.map(|table| table.table).collect();
    if stream.settings.url.is_postgres() && !stream.shaping.dry_run && !tables.is_empty() {
        // No claim ends a session of the last epoch.
        findings.extend(connect_database(node, stream, u64::MAX).await?.check(&tables).await?);
    }
    Ok(findings)
}

pub async fn answer_inquiries(node: Node, queues: Arc<dyn Queues>) -> Infallible {
    let mut plan = node.plan();
    loop {
        for &(id, _) in plan.stream_inquiries.iter().filter(|(_, destination)| node.scope.has_destination(destination))
        {
            let (node, queues) = (node.clone(), queues.clone());
            // If the store fails meanwhile, control stops waiting by itself.
            tokio::spawn(async move {
                if let Some(StreamInquiry { stream, .. }) = node.store.take_inquiry(id).await? {
                    let findings = look(&node, &*queues, &stream).await.unwrap_or_else(|fault| vec![fault.to_string()]);
                    node.store.answer_inquiry(id, &findings).await?;
                }
                Ok::<(), Fault>(())
            });
        }
        plan = node.plan_after(&plan).await;
    }
}
