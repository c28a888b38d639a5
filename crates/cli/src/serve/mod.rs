//! Running services in this process.

pub(crate) mod backends;
mod front;
mod tls;
mod watching;

use std::sync::Arc;

use backends::{QueueChoice, RetryPolicy, open_store};
use clap::ValueEnum;
pub(crate) use front::{DEFAULT_LISTEN, Front};
use millrace_connector::Connectors;
use millrace_control::{Control, Mailboxes};
use millrace_model::Secrets;
use millrace_queue::Queues;
use millrace_store::{Node, Scope, Service, Store};
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
pub(crate) use watching::{exporting, monitoring};

use crate::{
    args::{RuntimeArgs, ServeArgs, ServiceName},
    connectors,
    exit::{Failure, Outcome},
    file::DefinitionsFile,
};

const SIGXFSZ: i32 = 25;

pub(crate) async fn run(args: ServeArgs, token: Option<String>) -> Outcome {
    let ServeArgs { services, file, sources, destinations, runtime } = args;
    let services = if services.is_empty() { ServiceName::value_variants().to_vec() } else { services };
    let file = file.map(|path| DefinitionsFile::read(&path)).transpose()?;
    let store_url = runtime
        .store
        .clone()
        .ok_or_else(|| Failure::usage("serve needs a store: give --store postgres://... or set MILLRACE_STORE"))?;
    let secrets = runtime.secrets.open();
    let queue = QueueChoice::new(&runtime.queue, &secrets)?;
    if services.contains(&ServiceName::Control) {
        monitoring(&runtime.monitor, &secrets)?;
    }
    let listen = runtime.listen.as_deref().or(services.contains(&ServiceName::Control).then_some(DEFAULT_LISTEN));
    let front = match listen {
        Some(address) => Some(Front::bind(address, token, &runtime.access).await?),
        None => None,
    };
    let data_services = data_services(&services);
    if queue.is_embedded() && (1..3).contains(&data_services.len()) {
        tracing::warn!(
            "the embedded queue serves one process: no data flows unless capture, router and apply run together"
        );
    }
    until_signal(async {
        let store = open_store(&store_url, "store", &secrets, RetryPolicy::Endless).await?;
        let queues = match data_services.is_empty() {
            true => None,
            false => Some(RetryPolicy::Endless.retry(async || queue.open(&store).await).await?),
        };
        if let Some(file) = file {
            let control = Control::new(store.clone(), "serve -f");
            // Only capture has the sources' secrets. Elsewhere, or while a source is down, it stops the streams later.
            if services.contains(&ServiceName::Capture) {
                refuse_unmatched_rules(&control, &file, &connectors::without_store(&secrets, &runtime.files.files_dir))
                    .await?;
            }
            let stored = control.store_definitions(file.definitions.clone(), false).await;
            let (changes, _) = stored.map_err(|error| file.blame(error.into()))?;
            for change in &changes {
                tracing::info!("defined: {change}");
            }
        }
        run_services(&services, store, queues, Scope { sources, destinations }, secrets, &runtime, front).await
    })
    .await
}

async fn refuse_unmatched_rules(control: &Control, file: &DefinitionsFile, connectors: &Connectors) -> Outcome {
    let blame = |error: millrace_control::Error| file.blame(error.into());
    for preflight in control.preflights_for_new_rules(file.definitions.clone()).await.map_err(blame)? {
        let mut unmatched = millrace_capture::inspect(&preflight, connectors).await.unmatched.into_iter();
        if let Some(rule) = unmatched.find(|rule| file.definitions.subscriptions.contains_key(&rule.name)) {
            return Err(blame(rule.into()));
        }
    }
    Ok(())
}

fn data_services(services: &[ServiceName]) -> Vec<Service> {
    let all = [
        (ServiceName::Capture, Service::Capture),
        (ServiceName::Router, Service::Router),
        (ServiceName::Apply, Service::Apply),
    ];
    all.into_iter().filter(|(name, _)| services.contains(name)).map(|(_, service)| service).collect()
}

/// Runs `work` until SIGINT or SIGTERM. Leases are free as soon as the process has gone.
pub(crate) async fn until_signal(work: impl Future<Output = Outcome>) -> Outcome {
    let listen = |kind| signal(kind).map_err(|error| Failure::could_not(format!("cannot listen for signals: {error}")));
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    // With SIGXFSZ handled, exceeding the file size limit is an I/O error, as a full disk is.
    let _too_large = listen(SignalKind::from_raw(SIGXFSZ))?;
    tokio::select! {
        outcome = work => outcome,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

/// Returns only on failure. `queues` may be absent if control is the only service.
pub(crate) async fn run_services(
    services: &[ServiceName],
    store: Store,
    queues: Option<Arc<dyn Queues>>,
    scope: Scope,
    secrets: Arc<dyn Secrets>,
    runtime: &RuntimeArgs,
    front: Option<Front>,
) -> Outcome {
    let mut tasks = JoinSet::new();
    if let Some(queues) = &queues {
        let names = data_services(services);
        let node = RetryPolicy::Endless
            .retry(async || {
                Node::join(
                    store.clone(),
                    &names,
                    scope.clone(),
                    secrets.clone(),
                    runtime.memory_limit.clone(),
                    runtime.files.files_dir.clone(),
                )
                .await
            })
            .await?;
        let connectors = connectors::of_node(&node);
        for service in names {
            let node = node.clone();
            let queues = queues.clone();
            match service {
                Service::Capture => tasks.spawn(millrace_capture::serve(node, queues, connectors.clone())),
                Service::Router => tasks.spawn(millrace_router::serve(node, queues)),
                Service::Apply => tasks.spawn(millrace_apply::serve(node, queues, connectors.clone())),
            };
        }
    }
    let mut api = None;
    if services.contains(&ServiceName::Control) {
        let control = Control::new(store.clone(), "control")
            .with_connectors(connectors::without_store(&secrets, &runtime.files.files_dir));
        tasks.spawn(millrace_control::serve(control.clone(), monitoring(&runtime.monitor, &secrets)?));
        let mailboxes = Mailboxes { files: runtime.files.files_dir.clone(), secrets: secrets.clone() };
        api = Some(
            control.routes(watching::queue_opener(queues, store.clone(), runtime.queue.clone(), secrets), mailboxes),
        );
    }
    tokio::select! {
        fault = store.until_replaced() => Err(fault.into()),
        Some(Err(error)) = tasks.join_next() => Err(Failure::could_not(format!("a service has died: {error}"))),
        Some(outcome) = futures_util::future::OptionFuture::from(front.map(|front| front.serve(api))) => outcome,
    }
}
