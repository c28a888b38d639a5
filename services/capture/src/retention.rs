//! Measures the log (WAL) that each source retains. That matters most while its worker fails, so it is no part of that.

use std::{convert::Infallible, time::Duration};

use futures_util::future::join_all;
use millrace_connector::Connectors;
use millrace_model::Result;
use millrace_store::{CapturePlan, Node};

const EVERY: Duration = Duration::from_secs(5);

async fn measure(node: &Node, connectors: &Connectors, capture: &CapturePlan) -> Result<()> {
    let objects = node.store.installation.source_objects(&capture.id);
    match connectors.source(&capture.settings.url)?.retained_log(&capture.settings, &objects).await? {
        Some(bytes) => node.store.record_retained_wal(&capture.id, bytes).await,
        None => Ok(()),
    }
}

pub(crate) async fn watch(node: &Node, connectors: &Connectors) -> Infallible {
    loop {
        tokio::time::sleep(EVERY).await;
        let plan = node.plan();
        let captures = plan.captures.iter().filter(|capture| node.scope.has_source(&capture.source));
        // The worker reports a source that cannot be reached.
        join_all(captures.map(|capture| tokio::time::timeout(2 * EVERY, measure(node, connectors, capture)))).await;
    }
}
