//! Sets up observability: telemetry export, the monitor, and the API's access to the queues.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use millrace_control::{Monitoring, OpenQueues, Thresholds, Webhook};
use millrace_model::{Fault, FaultCode, Result, Secrets};
use millrace_queue::Queues;
use millrace_store::Store;
use tokio::sync::Mutex;

use super::backends::QueueChoice;
use crate::{
    args::{MonitorArgs, QueueArgs},
    exit::{Failure, Outcome},
};

/// An unreachable collector delays the exit of the process by at most this long.
const FINAL_EXPORT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) async fn exporting<F: Future<Output = Outcome>>(work: impl FnOnce() -> F) -> Outcome {
    millrace_telemetry::start_export().map_err(Failure::usage)?;
    let outcome = work().await;
    let _ = tokio::time::timeout(FINAL_EXPORT_TIMEOUT, tokio::task::spawn_blocking(millrace_telemetry::finish_export))
        .await;
    outcome
}

pub(crate) fn monitoring(args: &MonitorArgs, secrets: &Arc<dyn Secrets>) -> Outcome<Monitoring> {
    let url = args.webhook.clone().filter(|url| !url.trim().is_empty());
    let webhook = url.map(|url| Webhook::new(url.into(), secrets.clone())).transpose();
    Ok(Monitoring {
        interval: args.monitor_interval,
        keep: args.keep_history,
        thresholds: Thresholds {
            lag: Some(args.alert_lag).filter(|lag| !lag.is_zero()),
            retained_wal: Some(args.alert_held_log).filter(|bytes| *bytes > 0),
            conflicts: Some(args.alert_conflicts).filter(|count| *count > 0),
        },
        webhook: webhook.map_err(|fault| Failure::usage(fault.context("--webhook")))?,
    })
}

/// The queue that the store has recorded, unless `args` name it otherwise.
async fn open_recorded(store: &Store, args: &QueueArgs, secrets: &Arc<dyn Secrets>) -> Result<Arc<dyn Queues>> {
    let bound = store
        .bound_queue()
        .await?
        .ok_or_else(|| Fault::new(FaultCode::QueueInUse, "no service has opened it yet", "Start capture."))?;
    let choice = QueueChoice::of_store(args, &bound, secrets).map_err(|failure| {
        Fault::new(FaultCode::InvalidRequest, failure.message, "Start control again with that flag corrected.")
    })?;
    if choice.is_embedded() {
        let cause = "it is embedded in another process";
        return Err(Fault::new(FaultCode::QueueInUse, cause, "Run control in that process too."));
    }
    choice.open_bound(&bound).await
}

/// `already_open` is set if this process runs other services.
pub(crate) fn queue_opener(
    already_open: Option<Arc<dyn Queues>>,
    store: Store,
    args: QueueArgs,
    secrets: Arc<dyn Secrets>,
) -> OpenQueues {
    let shared = Arc::new((Mutex::new(already_open), store, args, secrets));
    Arc::new(move || {
        let shared = shared.clone();
        async move {
            let (opened, store, args, secrets) = &*shared;
            let mut opened = opened.lock().await;
            match &*opened {
                Some(queues) => Ok(queues.clone()),
                None => Ok(opened.insert(open_recorded(store, args, secrets).await?).clone()),
            }
        }
        .boxed()
    })
}
