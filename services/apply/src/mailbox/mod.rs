//! The head office's end of a mailbox.
//!
//! Invariant: a commit's calls are in the store together with the ledger before any is posted, and stay there until
//! the site has confirmed them. The folder holds nothing that could not be posted again.

mod post;
mod sink;
mod uploads;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use millrace_mailbox::{Address, Folder, Key, Part, SiteNews, SiteTerms, Track};
use millrace_model::{
    Id, Result,
    definitions::DdlRules,
    site::{MailboxStatus, Rejection},
};
use millrace_schedule::{Progress, TableEntry};
use millrace_store::{Lease, Mailbox, Node, StreamPlan, files_dir};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

pub(crate) use sink::MailboxSink;

const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct State {
    progress: Progress,
    generation: u64,
    /// The last order to reset that has been carried out.
    reset: Option<u64>,
    track: Track,
    /// What the next part follows.
    digest: u32,
    unconfirmed_bytes: u64,
    /// All before this marker has been posted.
    marker: u64,
    posted_at: i64,
    /// Tells the key that it has signed with from another.
    key_mark: Option<u16>,
    /// The site's database, and the generation that it was last heard in.
    copy: Option<(Id, u64)>,
    news: SiteNews,
    /// Those that the site may not know of.
    rejections: Vec<Rejection>,
    /// A load may have taken the place of verdicts.
    owes_verdict: bool,
    /// Why the site's last message, or its changes, could not be taken.
    trouble: Option<String>,
}

/// What the sink and the postman share.
pub(crate) struct Office {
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
    /// Its own that are still in the folder.
    files: usize,
    /// How often it has reminded the site since it last heard from it.
    reminders: u32,
    uploads_wait_until: Instant,
}

pub(crate) type Shared = Arc<Mutex<Office>>;

impl Office {
    pub(crate) fn new(node: &Node, stream: &StreamPlan, lease: &Lease) -> Shared {
        let (installation, destination, subscription) =
            (node.store.installation.0.clone(), stream.destination.clone(), stream.subscription.clone());
        let (state, tables, looked, has_seen_gap, files, reminders) = Default::default();
        Arc::new(Mutex::new(Self {
            node: node.clone(),
            stream: stream.clone(),
            store: Mailbox(lease.clone()),
            folder: Folder(files_dir(&node.files).join(stream.settings.url.mailbox().unwrap_or_default())),
            address: Address { installation, destination, subscription },
            state,
            tables,
            looked,
            has_seen_gap,
            files,
            reminders,
            uploads_wait_until: Instant::now(),
        }))
    }

    /// Takes in the site's messages and posts its own. Returns only with a fault.
    pub(crate) async fn attend(office: &Shared) -> Result<()> {
        loop {
            office.lock().await.round(false).await?;
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// It is read each time, so that a key can be revoked.
    fn key(&self) -> Result<Option<Key>> {
        self.stream.settings.key.as_ref().map(|key| Ok(Key::new(&key.resolve(&*self.node.secrets)?))).transpose()
    }

    fn terms(&self) -> SiteTerms {
        let StreamPlan { settings, selection, shaping, capture, .. } = &self.stream;
        let plan = self.node.plan();
        let siblings = plan.streams.iter().filter(|own| own.destination == self.address.destination && !own.ending);
        let own_role = plan.capture(capture).and_then(|source| source.settings.url.user());
        SiteTerms {
            mailbox: settings.url.mailbox().unwrap_or_default().into(),
            selection: selection.clone(),
            ddl: DdlRules::new(settings.ddl, &shaping.rules),
            trusted_owners: settings.trusted_owners.iter().cloned().chain(own_role).collect(),
            upload: settings.upload.clone(),
            subscriptions: siblings.map(|own| own.subscription.clone()).collect(),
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
