//! A site's changes on their way to the source. A fault there holds them back, and nothing that goes to the site.

use std::time::{Duration, Instant};

use millrace_mailbox::{Aside, Direction, Key, KeyRange, MailMessage};
use millrace_model::{Fault, FaultCode, Result, site::Verdict};
use millrace_postgres_client::{Endpoint, Server};

use super::Outbox;
use crate::{
    change::SiteChange,
    upload::{Upload, Uploader, Writable},
};

const RETRY: Duration = Duration::from_secs(2);

impl Outbox {
    async fn uploader(&self) -> Result<Uploader> {
        let plan = self.node.plan();
        let stream = &self.stream;
        let source =
            plan.capture(&stream.capture).ok_or_else(|| FaultCode::Cancelled.fault("its source has been removed"))?;
        let server = Server::reach(&Endpoint::new(&source.settings.url, &self.node.secrets)?).await?;
        let all: Vec<_> = self.tables.values().map(|entry| entry.table.clone()).collect();
        let tables = Writable::all(&all, &stream.settings.upload, stream.subscribers());
        Uploader::connect(
            server,
            self.node.store.installation.source_objects(&source.id),
            stream.id.clone(),
            tables,
            &all,
        )
        .await
    }

    pub(super) async fn key_ranges(&self) -> Result<Vec<KeyRange>> {
        let site = self.node.store.site_number(&self.stream.destination).await?;
        let mut uploader = self.uploader().await?;
        let ranges = uploader.key_ranges(site).await?;
        uploader.close().await;
        Ok(ranges)
    }

    fn hold_back(&mut self, fault: &Fault) {
        tracing::warn!("{}: the site's changes wait: {fault}", self.stream.name());
        self.state.trouble = Some(format!("the site's changes wait: {fault}"));
        self.uploads_wait_until = Instant::now() + RETRY;
    }

    /// Before the outbox knows its tables, it would reject every change.
    pub(super) fn can_upload(&self) -> bool {
        Instant::now() >= self.uploads_wait_until && self.state.track.sent > 0
    }

    async fn upload(&mut self, upload: &Upload<'_>) -> Result<()> {
        let mut uploader = self.uploader().await?;
        let earlier = self.node.store.last_verdict(upload.copy).await?;
        let (verdict, records) = uploader.make(upload, &earlier).await?;
        self.node.store.record_conflicts(&self.stream.id, &records).await?;
        uploader.end(verdict.clone()).await?;
        uploader.close().await;
        if let Some(first) = records.first().and_then(|record| record.conflict.as_ref()) {
            let name = self.stream.name();
            let first = millrace_model::printable(&first.describe());
            tracing::warn!("{name}: {} of the site's changes met conflicts; the first: {first}", records.len());
        }
        let mut rejections = [self.state.rejections.clone(), verdict.rejections].concat();
        rejections.sort_by_key(|rejection| rejection.changes);
        rejections.dedup();
        // The site may yet send again the changes that are behind this message's.
        let sent = upload.changes.last().map_or(0, |last| last.number);
        let ahead = earlier
            .rejections
            .into_iter()
            .filter(|rejection| rejection.changes.0 > sent && !rejections.contains(rejection));
        let kept: Vec<_> = rejections.iter().cloned().chain(ahead).collect();
        self.node.store.record_upload(upload.copy.as_str(), verdict.upto, Some(&kept)).await?;
        self.state.rejections = rejections;
        let last = upload.changes.last().filter(|last| last.number == verdict.upto);
        self.state.track.received = (verdict.upto, 0);
        self.state.track.received_digest = last.map(|change| change.digest);
        Ok(())
    }

    /// False if the upload has to wait.
    pub(super) async fn take_upload(&mut self, message: &MailMessage, key: Option<&Key>) -> Result<bool> {
        let header = &message.header;
        let received = self.state.track.received.0;
        let (Some(body), Some(copy)) = (self.folder.body(message, Direction::ToOffice, key)?, &header.copy) else {
            return Ok(false);
        };
        let is_whole =
            |all: &Vec<SiteChange>| all.iter().map(|change| change.number).eq(header.start.0 + 1..=header.end.0);
        let Some(mut changes) = serde_json::from_slice(&body).ok().filter(is_whole) else {
            tracing::warn!("{}: {}", self.stream.name(), self.folder.set_aside(&message.name, &Aside::Damaged)?);
            return Ok(true);
        };
        changes.retain(|change| change.number > received);
        if changes.first().zip(self.state.track.received_digest).is_some_and(|(first, due)| first.follows != due) {
            return self.set_aside(&message.name, &Aside::Diverged).map(|()| true);
        }
        let upload = Upload {
            copy,
            generation: header.generation,
            changes: &changes,
            on_conflict: self.stream.settings.on_conflict,
        };
        Ok(self.upload(&upload).await.map_err(|fault| self.hold_back(&fault)).is_ok())
    }

    pub(super) async fn repeat_verdict(&mut self) {
        let state = &self.state;
        let upto = self.state.track.received.0;
        if !(state.owes_verdict && self.can_upload()) {
            return;
        }
        if let Some((copy, _)) = state.copy.clone().filter(|_| state.news.settled < upto) {
            let verdict = Verdict { copy, upto, rejections: state.rejections.clone() };
            if let Err(fault) = async { self.uploader().await?.repeat(verdict).await }.await {
                return self.hold_back(&fault);
            }
        }
        self.state.owes_verdict = false;
    }
}
