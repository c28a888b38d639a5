//! Passes apply's requests for rows on to a source whose loads come in its log.

use std::convert::Infallible;

use millrace_connector::LoadRequester;
use millrace_model::{Result, TableName};
use millrace_store::{Node, StreamPlan};

use super::{RETRY, wants_rows};
use crate::host::Capture;

async fn pass_on(capture: &Capture, source: &dyn LoadRequester, stream: &StreamPlan) -> Result<()> {
    let reports = capture.node.store.stream_tables(&stream.id).await?.into_iter();
    let tables: Vec<TableName> =
        reports.filter(|report| report.awaits.is_some()).map(|report| report.table.name).collect();
    source.request_rows(&format!("{}-{}", stream.id, stream.load_request), &tables).await?;
    capture.lease.mark_load_served(&stream.id, stream.load_request).await
}

pub(super) async fn serve(capture: &Capture, source: &dyn LoadRequester) -> Infallible {
    let Node { store, plans, .. } = &capture.node;
    loop {
        let plan = plans.until(|plan| plan.streams_of(&capture.plan.id).any(wants_rows)).await;
        let mut has_failed = false;
        for stream in plan.streams_of(&capture.plan.id).filter(|stream| wants_rows(stream)) {
            if let Err(fault) = pass_on(capture, source, stream).await {
                // If the store fails too, the next attempt reports again.
                let _ = store.set_load_fault(&stream.id, Some(&fault)).await;
                has_failed = true;
            }
        }
        if has_failed {
            tokio::time::sleep(RETRY).await;
        } else {
            plans.after(&plan).await;
        }
    }
}
