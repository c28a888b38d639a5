//! What the parts of one source's worker share, and what they do for its connector.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_connector::{CaptureHost, Connectors, LogCheckpoint, ReportChange, SourceConnector, SourceContext};
use millrace_model::{FaultCode, Lsn, Position, Result, report::SourceReport, settings::Size};
use millrace_queue::Queues;
use millrace_store::{CapturePlan, Lease, MatchedRules, Node, Save};
use serde_json::Value as Json;
use tokio::sync::watch;

use crate::{pump::CheckpointStore, queue_tail::read_to_end};

/// How long the last fault stays reported while no frame has been queued.
const FIRST_FRAME_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Capture {
    pub node: Node,
    pub lease: Lease,
    pub plan: CapturePlan,
    pub connectors: Connectors,
    /// `None` in a process that only removes.
    queues: Option<Arc<dyn Queues>>,
    /// The log queue durably has everything up to here.
    pub queued: watch::Sender<Position>,
    report: watch::Sender<SourceReport>,
}

impl Capture {
    /// `None` if the capture has been removed meanwhile.
    pub(crate) fn new(
        node: Node,
        connectors: Connectors,
        queues: Option<Arc<dyn Queues>>,
        lease: Lease,
    ) -> Option<Arc<Self>> {
        let plan = node.plan().capture(&lease.work)?.clone();
        Some(Arc::new(Self {
            node,
            lease,
            plan,
            connectors,
            queues,
            queued: Default::default(),
            report: Default::default(),
        }))
    }

    pub(crate) fn objects(&self) -> String {
        self.node.store.installation.source_objects(&self.plan.id)
    }

    pub(crate) fn log_queue(&self) -> String {
        self.plan.log_queue(&self.node.store.installation)
    }

    pub(crate) fn connector(&self) -> Result<&dyn SourceConnector> {
        self.connectors.source(&self.plan.settings.url)
    }

    pub(crate) async fn open_source(self: &Arc<Self>) -> Result<Box<dyn millrace_connector::Source>> {
        let context = SourceContext {
            capture: self.plan.id.clone(),
            name: self.plan.source.clone(),
            objects: self.objects(),
            settings: self.plan.settings.clone(),
            epoch: self.lease.epoch,
            renewals: self.plan.renewals,
            host: self.clone(),
        };
        self.connector()?.open(context).await
    }

    /// The queues, after making sure that the log queue exists.
    pub(crate) async fn queues(&self) -> Result<&(dyn Queues + 'static)> {
        let queues =
            self.queues.as_deref().ok_or_else(|| FaultCode::QueueUnavailable.fault("this process has no queues"))?;
        queues.create(&self.log_queue()).await.map(|()| queues)
    }

    /// Of the last worker's report, only the schema's fingerprint outlasts it.
    pub(crate) async fn start_report(&self) -> Result<()> {
        let last: SourceReport = self.lease.report().await?.unwrap_or_default();
        self.report
            .send_replace(SourceReport { schema_fingerprint: last.schema_fingerprint, ..SourceReport::default() });
        self.lease.save(Save::default().report(&self.report())).await
    }

    pub(crate) async fn update(&self, change: impl FnOnce(&mut SourceReport) + Send) -> Result<()> {
        self.change_report(Box::new(change)).await
    }

    /// Lets apply tell consumers that the log can no longer be read, or that it can.
    pub(crate) async fn announce_loss(&self, why: Option<&str>) -> Result<()> {
        if self.node.plan().capture(&self.plan.id).is_some_and(|capture| capture.lost.as_deref() != why) {
            self.node.store.set_source_loss(&self.plan.id, why).await?;
        }
        Ok(())
    }

    /// The last fault may have been the queue's, so it stands until that has taken a frame, or none has been due.
    pub(crate) async fn mark_recovered(&self) -> Result<()> {
        if self.lease.is_faulted() {
            let _ = tokio::time::timeout(FIRST_FRAME_TIMEOUT, self.until_queued(Lsn(1))).await;
        }
        self.lease.recovered().await
    }
}

#[async_trait]
impl CaptureHost for Capture {
    fn report(&self) -> SourceReport {
        self.report.borrow().clone()
    }

    async fn change_report<'c>(&self, change: ReportChange<'c>) -> Result<()> {
        let before = self.report();
        self.report.send_modify(change);
        let report = self.report();
        if report == before {
            return Ok(());
        }
        for finding in report.findings.iter().filter(|finding| !before.findings.contains(finding)) {
            tracing::warn!("subscription {}: {}", finding.subscription, finding.finding);
        }
        if let (None, Some(what)) = (before.waiting_for(), report.waiting_for()) {
            tracing::info!("source {} is waiting for {what}", self.plan.source);
        }
        self.lease.save(Save::default().report(&report)).await
    }

    async fn catalog(&self) -> Result<Option<Json>> {
        self.lease.tables().await
    }

    async fn save(&self, checkpoint: Option<&LogCheckpoint>, catalog: Option<&Json>) -> Result<()> {
        let mut save = Save::default().tables(catalog);
        if let Some(checkpoint) = checkpoint {
            // Creating a slot comes next, and may take long.
            self.announce_loss(None).await?;
            save = save.checkpoint(checkpoint);
        }
        self.lease.save(save).await
    }

    async fn save_matched_rules(&self, matched: MatchedRules) -> Result<()> {
        if self.node.plan().capture(&self.plan.id).is_some_and(|capture| capture.matched_rules != matched) {
            self.node.store.set_matched_rules(&self.plan.id, &matched).await?;
        }
        Ok(())
    }

    async fn queue_end(&self) -> Result<u64> {
        Ok(self.queues().await?.offsets(&self.log_queue()).await?.end)
    }

    async fn read_queue_to_end(&self, checkpoint: &mut LogCheckpoint) -> Result<bool> {
        read_to_end(self, self.queues().await?, checkpoint).await
    }

    async fn until_queued(&self, lsn: Lsn) {
        // The sender is a field of this, and so cannot have gone.
        let _ = self.queued.subscribe().wait_for(|queued| queued.lsn >= lsn).await;
    }
}

#[async_trait]
impl CheckpointStore for Capture {
    async fn save_checkpoint(
        &self,
        checkpoint: &LogCheckpoint,
        catalog: Option<&Json>,
        behind: Duration,
    ) -> Result<()> {
        self.report.send_modify(|report| report.behind_seconds = behind.as_secs_f64());
        self.lease.save(Save::default().checkpoint(checkpoint).tables(catalog).report(&self.report())).await
    }

    fn outage_allowance(&self) -> Size {
        let plan = self.node.plan();
        Size(plan.streams_of(&self.plan.id).map(|stream| stream.settings.max_backlog.0.0).max().unwrap_or(0))
    }
}
