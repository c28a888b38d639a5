//! The head office's end of a mailbox.
//!
//! Invariant: a commit's calls are in the store together with the checkpoint before any is posted, and stay there
//! until the site has confirmed them. The folder holds nothing that could not be posted again.

mod post;
mod sink;
mod uploads;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use async_trait::async_trait;
use millrace_checkpoint::{DestinationKind, Progress, TableEntry};
use millrace_config::Destination;
use millrace_connector::{Sink, SinkConnector, SinkContext, SinkInspector, SwitchoverTask, files_dir, superseded};
use millrace_mailbox::{Address, Folder, Key, Part, SiteNews, SiteTerms, Track};
use millrace_model::{
    Fault, Id, Result,
    rule::DdlRules,
    site::{MailboxStatus, Rejection},
};
use millrace_store::{Lease, Mailbox, Node, Service, StreamPlan};
use serde::{Deserialize, Serialize};
pub(crate) use sink::MailboxSink;
use tokio::sync::Mutex;

const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct State {
    progress: Progress,
    generation: u64,
    /// The last order to reset that has been carried out.
    reset: Option<u64>,
    track: Track,
    /// The checksum that the next part follows.
    digest: u32,
    unconfirmed_bytes: u64,
    /// All before this marker has been posted.
    marker: u64,
    posted_at: i64,
    /// A fingerprint of the signing key, to detect that the key has changed.
    key_mark: Option<u16>,
    /// The site's database, and the generation that it was last heard in.
    copy: Option<(Id, u64)>,
    news: SiteNews,
    /// The rejections that the site may not know of.
    rejections: Vec<Rejection>,
    /// A load may have taken the place of verdicts.
    owes_verdict: bool,
    /// Why the site's last message, or its changes, could not be taken.
    trouble: Option<String>,
}

/// The state that the sink shares with the task that exchanges messages.
pub(crate) struct Outbox {
    node: Node,
    stream: StreamPlan,
    store: Mailbox,
    folder: Folder,
    address: Address,
    state: State,
    tables: BTreeMap<u32, TableEntry>,
    /// When the folder was last read, and when it had been touched then. `None` while something in it waits.
    looked: Option<(Instant, Option<SystemTime>)>,
    has_seen_gap: bool,
    /// How many of the outbox's files are still in the folder.
    files: usize,
    /// How many reminders the site has been sent since it was last heard from.
    reminders: u32,
    uploads_wait_until: Instant,
}

pub(crate) type Shared = Arc<Mutex<Outbox>>;

impl Outbox {
    pub(crate) fn new(node: &Node, stream: &StreamPlan, lease: &Lease) -> Shared {
        let installation = node.store.installation.0.clone();
        let destination = stream.destination.clone();
        let subscription = stream.subscription.clone();

        Arc::new(Mutex::new(Self {
            node: node.clone(),
            stream: stream.clone(),
            store: Mailbox(lease.clone()),
            folder: Folder(files_dir(&node.files).join(stream.settings.url.mailbox().unwrap_or_default())),
            address: Address { installation, destination, subscription },
            state: State::default(),
            tables: BTreeMap::new(),
            looked: None,
            has_seen_gap: false,
            files: 0,
            reminders: 0,
            uploads_wait_until: Instant::now(),
        }))
    }

    /// Takes in the site's messages and posts the head office's. Returns only with a fault.
    pub(crate) async fn attend(outbox: Shared) -> Fault {
        loop {
            if let Err(fault) = outbox.lock().await.round(false).await {
                return fault;
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// The signing key. It is read each time, so that a key can be revoked.
    fn key(&self) -> Result<Option<Key>> {
        self.stream.settings.key.as_ref().map(|key| Ok(Key::new(&key.resolve(&*self.node.secrets)?))).transpose()
    }

    fn terms(&self) -> SiteTerms {
        let StreamPlan { settings, selection, row_rules, capture, .. } = &self.stream;
        let plan = self.node.plan();
        let siblings =
            plan.streams.iter().filter(|stream| stream.destination == self.address.destination && !stream.ending);
        let own_role = plan.capture(capture).and_then(|source| source.settings.url.user());
        SiteTerms {
            mailbox: settings.url.mailbox().unwrap_or_default().into(),
            selection: selection.clone(),
            ddl: DdlRules::new(settings.ddl, &row_rules.rules),
            trusted_owners: settings.trusted_owners.iter().cloned().chain(own_role).collect(),
            upload: settings.upload.clone(),
            subscriptions: siblings.map(|stream| stream.subscription.clone()).collect(),
        }
    }

    /// The parts outside of `kept` are deleted.
    async fn save(&self, with_tables: bool, last: Option<&Part>, kept: Option<Range<u64>>) -> Result<()> {
        let State { track, unconfirmed_bytes, trouble, news, .. } = &self.state;
        let trouble = trouble.clone().or(news.trouble.as_ref().map(|said| format!("the site has stopped: {said}")));
        let status = MailboxStatus { unconfirmed_bytes: *unconfirmed_bytes, trouble, ..track.status() };
        let tables = with_tables.then(|| self.tables.values().collect::<Vec<_>>());
        self.store.save((&self.state, &status), tables.as_ref(), last, kept).await
    }
}

/// Opens destinations that are mailboxes.
pub struct MailboxSinks {
    pub node: Node,
}

#[async_trait]
impl SinkConnector for MailboxSinks {
    fn kind(&self) -> DestinationKind {
        DestinationKind::Tables
    }

    fn memory(&self, usual: usize) -> usize {
        // A head office may have thousands, and nearly all are idle.
        usual / 32
    }

    async fn open(&self, settings: &Destination, context: SinkContext, epoch: u64) -> Result<Box<dyn Sink>> {
        let plan = self.node.plan();
        let stream = plan.stream(&context.id).ok_or_else(superseded)?;
        let lease = Lease::of_worker(&self.node.store, Service::Apply, &context.id, epoch);
        Ok(Box::new(MailboxSink::new(Outbox::new(&self.node, stream, &lease), settings.upload.is_on())))
    }

    async fn inspect(&self, _: &Destination, _: SinkContext) -> Result<Option<Box<dyn SinkInspector>>> {
        Ok(None)
    }

    fn switchover_sql(&self, _: SwitchoverTask, _: &Id) -> Option<String> {
        None
    }
}
