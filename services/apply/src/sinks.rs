//! Chooses a stream's sink by the kind of its destination.

use std::{path::Path, sync::Arc};

use millrace_kafka::{Clients, Reading};
use millrace_model::{
    Fault, Id, Result, Secrets, UrlKind,
    definitions::{DdlRules, Destination, Mode},
    report::Preflight,
};
use millrace_postgres::{Endpoint, Server, Target};
use millrace_publish::Author;
use millrace_schedule::{Sink, TargetStream, peer::Link};
use millrace_store::{Lease, Node, StreamPlan, files_dir};
use millrace_tabular::Tabular;

use crate::null::Null;

pub(crate) fn is_relayed(node: &Node, stream: &StreamPlan) -> bool {
    node.plan().capture(&stream.capture).is_some_and(|source| source.settings.url.is_kafka())
}

fn link(node: &Node, stream: &StreamPlan) -> Option<Link> {
    let ((from, to), plan) = (stream.members()?, node.plan());
    // Only a stream that is ending may find none, and that writes no signal.
    let objects = plan.capture_of(&to.source).map(|capture| node.store.installation.source_objects(&capture.id));
    Some(Link { from: from.clone(), to: to.clone(), objects: objects.unwrap_or_default() })
}

fn identity(node: &Node, stream: &StreamPlan) -> TargetStream {
    // Whoever may write the signal table can describe any schema anyway.
    let own_role = node.plan().capture(&stream.capture).and_then(|source| source.settings.url.user());
    TargetStream {
        trusted_owners: stream.settings.trusted_owners.iter().cloned().chain(own_role).collect(),
        installation: node.store.installation.0.clone(),
        id: stream.id.clone(),
        name: stream.name(),
        selection: stream.selection.clone(),
        rules: DdlRules::new(stream.settings.ddl, &stream.shaping.rules),
        origin: stream.shaping.origin.clone(),
        relayed: is_relayed(node, stream),
        reverses: stream.orders.reverses,
        agents: stream.settings.agents.get(),
        fires_triggers: stream.settings.fire_triggers,
        calls_procedures: stream.shaping.has_mode(|mode| mode == Mode::Procedure),
        link: link(node, stream),
    }
}

fn author(stream: &StreamPlan) -> Author {
    let (subscription, destination) = (stream.subscription.clone(), stream.destination.clone());
    Author { subscription, destination, stream: stream.id.clone(), settings: stream.settings.clone() }
}

/// `None` for a destination that a sink does not write to by itself.
pub(crate) async fn open(node: &Node, stream: &StreamPlan, epoch: u64) -> Result<Option<Box<dyn Sink>>> {
    let (url, secrets) = (&stream.settings.url, &node.secrets);
    let path = || files_dir(&node.files).join(url.file_name().unwrap_or_default());
    let tabular = |driver| Box::new(Tabular::new(driver, identity(node, stream), epoch));
    Ok(Some(match url.kind() {
        Some(UrlKind::Postgres) => {
            let server = Server::reach(&Endpoint::new(url, secrets)?).await?;
            Box::new(Target::connect(server, identity(node, stream), epoch).await?)
        }
        Some(UrlKind::MySql) => tabular(millrace_mysql::connect(url, &**secrets).await?),
        Some(UrlKind::Sqlite) => tabular(millrace_sqlite::open(&path()).await?),
        Some(UrlKind::Kafka) => {
            millrace_publish::to_topics(author(stream), &node.store.installation.0, epoch, secrets)?
        }
        Some(UrlKind::File) => millrace_publish::to_files(author(stream), epoch, path()),
        Some(UrlKind::Mailbox | UrlKind::Null) => return Ok(None),
        None => {
            let cause = format!("this version does not know such a destination as {url}");
            return Err(Fault::setup(cause, "Run the version of Millrace that defined it."));
        }
    }))
}

/// A mailbox comes here only to be released.
pub(crate) async fn connect(node: &Node, stream: &StreamPlan, lease: &Lease) -> Result<Box<dyn Sink>> {
    let sink = if stream.shaping.dry_run { None } else { open(node, stream, lease.epoch).await? };
    Ok(sink.unwrap_or_else(|| Box::new(Null::new(lease.clone()))))
}

/// A sink that is only asked questions, if there is a database to ask. A file that does not exist yet is not made.
pub(crate) async fn open_to_try(
    planned: &Preflight,
    installation: Id,
    secrets: &Arc<dyn Secrets>,
    files: &Path,
) -> Result<Option<Box<dyn Sink>>> {
    let Destination { url, options, topic, .. } = &planned.settings;
    let stream = TargetStream {
        installation,
        id: planned.stream.clone().unwrap_or_else(Id::random),
        name: planned.name.clone(),
        selection: Default::default(),
        rules: DdlRules::new(planned.settings.ddl, &Default::default()),
        origin: planned.origin.clone(),
        relayed: false,
        reverses: false,
        trusted_owners: Vec::new(),
        agents: 1,
        fires_triggers: false,
        calls_procedures: false,
        link: None,
    };
    // No claim ends a session of the last epoch.
    let (epoch, path) = (u64::MAX, files.join(url.file_name().unwrap_or_default()));
    Ok(match url.kind() {
        Some(UrlKind::Postgres) => {
            Some(Box::new(Target::connect(Server::reach(&Endpoint::new(url, secrets)?).await?, stream, epoch).await?))
        }
        Some(UrlKind::MySql) => {
            Some(Box::new(Tabular::new(millrace_mysql::connect(url, &**secrets).await?, stream, epoch)))
        }
        Some(UrlKind::Sqlite) if path.exists() => {
            Some(Box::new(Tabular::new(millrace_sqlite::open_to_read(&path).await?, stream, epoch)))
        }
        Some(UrlKind::Kafka) => {
            let topic = topic.as_ref().map(ToString::to_string).unwrap_or_default();
            Reading::open(&Clients::of_definition(url, options, secrets)?, &topic, false).await?;
            None
        }
        Some(UrlKind::Sqlite | UrlKind::File | UrlKind::Mailbox | UrlKind::Null) | None => None,
    })
}
