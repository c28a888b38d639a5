//! The last step of a removal: deleting the queues and forgetting the streams.

use millrace_model::{Id, Result};
use millrace_queue::Queues;
use millrace_store::{Plan, Store, StreamPlan};

/// The streams that capture and apply are done with.
pub(crate) fn cleared<'a>(plan: &'a Plan, capture: &'a Id) -> impl Iterator<Item = &'a StreamPlan> {
    plan.streams_of(capture).filter(|stream| stream.ending && stream.source_cleared && stream.target_cleared)
}

pub(crate) async fn finish(store: &Store, queues: Option<&dyn Queues>, plan: &Plan, capture: &Id) -> Result<()> {
    let installation = &store.installation;
    let mut ids: Vec<Id> = cleared(plan, capture).map(|stream| stream.id.clone()).collect();
    if ids.is_empty() {
        return Ok(());
    }
    let mut names: Vec<String> = cleared(plan, capture)
        .flat_map(|stream| {
            [stream.stream_queue(installation), stream.load_queue(installation), stream.comparison_queue(installation)]
        })
        .collect();
    if let Some(source) =
        plan.capture(capture).filter(|source| source.ending && ids.len() == plan.streams_of(capture).count())
    {
        names.push(source.log_queue(installation));
        ids.push(capture.clone());
    }
    match queues {
        Some(queues) => _ = futures_util::future::try_join_all(names.iter().map(|name| queues.delete(name))).await?,
        None => {
            let note = format!("The queue could not be opened; delete these from it manually: {}.", names.join(", "));
            store.note_leftover(&ids, &note).await?;
        }
    }
    store.sweep_join_states(&ids).await?;
    store.forget(&ids).await
}
