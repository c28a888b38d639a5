//! `remove --store`, `detach` and `drop-store`, which need no running service.

use std::{sync::Arc, time::Duration};

use millrace_api::{JobState, Remove};
use millrace_control::{Control, remove_subscription};
use millrace_model::{Budget, printable};
use millrace_peers::source::Discharge;
use millrace_postgres_client::Server;
use millrace_store::{Node, Scope};

use crate::{
    args::{DetachArgs, DropStoreArgs, RemoveArgs},
    connectors,
    exit::{Outcome, remark, say, say_json},
    operate::{Watcher, conclude},
    serve::backends::{QueueChoice, RetryPolicy, endpoint, open_store, parse_url},
};

/// Runs the services' removal steps here. Where a running instance holds the lease, that instance runs them.
pub(crate) async fn remove(args: RemoveArgs, json: bool) -> Outcome {
    let urls =
        args.urls.iter().map(|url| parse_url(url, "--url")).chain(args.store.iter().map(|url| parse_url(url, "store")));
    let secrets = args.secrets.open_with(urls.collect::<Outcome<_>>()?);
    let store = open_store(args.store.as_deref().unwrap_or_default(), "store", &secrets, RetryPolicy::Short).await?;
    // A queue that is in use or gone must not keep the source from being cleared.
    let queues = match store.bound_queue().await? {
        Some(bound) => QueueChoice::of_store(&args.queue, &bound, &secrets)?.open_bound(&bound).await.ok(),
        None => None,
    };
    let control = Control::new(store.clone(), &crate::operate::operator());
    let request = Remove { subscription: args.subscription.clone(), force: args.force };
    let id = control
        .audited("remove", request, async |control: Control, request| remove_subscription(&control, request).await)
        .await?;
    let node =
        Node::join(store, &[], Scope::default(), secrets, Budget::new(Budget::SMALLEST), args.files.files_dir.clone())
            .await?;
    let done = async {
        let mut watcher = Watcher::default();
        loop {
            let job = control.job(id, Duration::from_secs(1)).await?;
            if job.state != JobState::Running {
                return conclude(job, json, &format!("removed {}", args.subscription));
            }
            watcher.show(&job);
        }
    };
    tokio::select! {
        outcome = done => outcome,
        never = millrace_capture::serve_removals(node.clone(), connectors::of_node(&node)) => match never {},
        never = millrace_apply::serve_removals(node.clone(), connectors::of_node(&node)) => match never {},
        never = millrace_router::serve_removals(node.clone(), queues) => match never {},
    }
}

pub(crate) async fn detach(args: DetachArgs, json: bool) -> Outcome {
    let server = Server::reach(&endpoint(&args.source_url, "source", &args.secrets.open())?).await?;
    let mut last = String::new();
    let waiting = |lock: &str| {
        if std::mem::replace(&mut last, lock.to_owned()) != lock {
            remark(format!("waiting for {lock}"));
        }
    };
    let (removed, notes) = millrace_postgres_source::detach(&server, &[Arc::new(Discharge)], waiting).await?;
    if json {
        say_json(&serde_json::json!({ "removed": removed, "notes": notes }));
        return Ok(());
    }
    for name in &removed {
        say(format!("removed the slot, publication and signal table {name}"));
    }
    for note in &notes {
        say(printable(note));
    }
    say("Nothing of Millrace's capture is left at this source.");
    Ok(())
}

pub(crate) async fn drop_store(args: DropStoreArgs, json: bool) -> Outcome {
    open_store(&args.store, "store", &args.secrets.open(), RetryPolicy::Short).await?.drop_tables().await?;
    if json {
        say_json(&serde_json::json!({ "dropped": true }))
    } else {
        say("The store's tables are gone.")
    }
    Ok(())
}
