//! A site's status report.

use millrace_mailbox::Address;
use millrace_model::{Result, site::MailboxStatus};
use serde::Serialize;

use crate::{
    connection::SiteConnection,
    records::{Rejected, State},
};

/// What a run has done.
#[derive(Default, Serialize)]
pub struct Report {
    pub streams: Vec<StreamReport>,
    /// Messages that were not applied, and what the database had to say.
    pub notes: Vec<String>,
    /// Problems that need an operator.
    pub troubles: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct StreamReport {
    pub stream: String,
    /// The last of the source's transactions that the site has.
    pub sequence: u64,
    pub is_loading: bool,
    pub applied_messages: u64,
    pub posted_changes: u64,
    /// The site's own changes whose outcome is not known yet.
    pub unsettled_changes: u64,
    pub mailbox: MailboxStatus,
    pub rejected: Vec<Rejected>,
}

impl StreamReport {
    /// Reads the report. Nothing is written, so no run is disturbed.
    pub(crate) async fn read(connection: &mut SiteConnection, address: &Address) -> Result<Self> {
        let state = State::read(connection).await?;
        let mut rejected = connection.read::<Rejected>("rejected").await?;
        let recorded = format!(
            "SELECT count(*) FROM {} WHERE stream = '{}'",
            connection.engine.table("site_changes"),
            connection.stream
        );
        let unsealed: u64 = connection.sink.query(&recorded).await?.concat().concat().parse().unwrap_or_default();
        connection.sink.roll_back().await?;
        rejected.sort_by_key(|transaction| transaction.number);
        Ok(Self {
            stream: address.to_string(),
            sequence: state.sequence,
            is_loading: !state.is_live || !state.wanted.is_empty(),
            unsettled_changes: state.track.sent - state.settled + unsealed,
            mailbox: MailboxStatus { trouble: state.trouble, ..state.track.status() },
            rejected,
            ..Self::default()
        })
    }
}
