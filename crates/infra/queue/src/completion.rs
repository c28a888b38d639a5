//! Deletes what every reader is done with.

use std::{convert::Infallible, time::Duration};

use tokio::sync::watch;

use crate::Queues;

/// Keeps deleting the messages before `needed` as they become older than `window`.
/// `needed` must only move once the reader's progress is durable.
pub async fn complete(queues: &dyn Queues, queue: &str, window: Duration, needed: watch::Receiver<u64>) -> Infallible {
    let period = (window / 4).clamp(Duration::from_secs(1), Duration::from_secs(30));
    let mut oldest = 0;
    loop {
        let before = *needed.borrow();
        if before != oldest {
            match queues.trim(queue, before, window).await {
                Ok(left) => oldest = left,
                Err(fault) => tracing::warn!("finished entries stay in the queue {queue} for now: {fault}"),
            }
        }
        // The sleep comes last, since each order to a stream starts this again.
        tokio::time::sleep(period).await;
    }
}
