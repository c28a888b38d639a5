//! What a site says of itself.

use millrace_mailbox::Address;
use millrace_model::{Result, site::MailboxStatus};
use serde::Serialize;

use crate::{
    desk::Desk,
    records::{Rejected, State},
};

/// What a run has done.
#[derive(Default, Serialize)]
pub struct Report {
    pub streams: Vec<StreamReport>,
    /// Messages that were not applied, and what the database had to say.
    pub notes: Vec<String>,
    /// What needs a person.
    pub troubles: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct StreamReport {
    pub stream: String,
    /// The last of the source's transactions that it has.
    pub sequence: u64,
    pub is_loading: bool,
    pub applied_messages: u64,
    pub posted_changes: u64,
    /// Its own changes whose fate is not known yet.
    pub unsettled_changes: u64,
    pub mailbox: MailboxStatus,
    pub rejected: Vec<Rejected>,
}

impl StreamReport {
    /// It writes nothing, and so disturbs no run.
    pub(crate) async fn read(desk: &mut Desk, address: &Address) -> Result<Self> {
        let (state, mut rejected) = (State::read(desk).await?, desk.read::<Rejected>("rejected").await?);
        let recorded =
            format!("SELECT count(*) FROM {} WHERE stream = '{}'", desk.engine.table("site_changes"), desk.stream);
        let unsealed: u64 = desk.sink.query(&recorded).await?.concat().concat().parse().unwrap_or_default();
        desk.sink.roll_back().await?;
        rejected.sort_by_key(|own| own.number);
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
