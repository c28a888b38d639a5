//! One stream at a site: its messages in, and the site's out.

mod intake;
mod post;

use millrace_mailbox::{Address, Aside, MailMessage};
use millrace_model::{Result, time};

use crate::{
    connection::{Database, SiteConnection},
    mail::Mail,
    records::{Rejected, State},
    replay::Replay,
    report::{Report, StreamReport},
};

pub(crate) struct SiteStream {
    address: Address,
    replay: Replay,
    /// The files that the next commit is done with, each with why it is set aside if it is.
    done: Vec<(String, Option<Aside>)>,
    applied: u64,
    posted: u64,
}

fn messages(mail: &Mail, address: &Address) -> Result<Vec<MailMessage>> {
    Ok(mail
        .scan()?
        .messages
        .into_iter()
        .filter(|message| message.header.address == *address && message.doubt.is_none())
        .collect())
}

impl SiteStream {
    pub(crate) async fn open(
        database: &Database,
        (address, name): (Address, String),
        epoch: u64,
        mail: Option<&Mail>,
    ) -> Result<Self> {
        let messages = mail.map_or(Ok(Vec::new()), |mail| messages(mail, &address))?;
        let newest = messages
            .into_iter()
            .filter_map(|message| message.header.terms.map(|terms| (message.header.written_at, terms)))
            .max_by_key(|(written_at, _)| *written_at);
        let mut terms = newest.clone().unwrap_or_default().1;
        let mut replay = loop {
            let replay =
                Replay::new(SiteConnection::open(database, &name, &address.installation, &terms, epoch).await?).await?;
            let state = &replay.records.state;
            if newest.as_ref().is_some_and(|(at, _)| *at > state.terms_at) || state.terms == terms {
                break replay;
            }
            terms = state.terms.clone();
        };
        if replay.records.state.terms != terms {
            replay.begin().await?;
            replay.lacks_triggers = true;
            replay.records.state.terms = terms;
            replay.records.state.terms_at = newest.map_or(0, |(written_at, _)| written_at);
            replay.commit().await?;
        }
        Ok(Self { address, replay, done: Vec::new(), applied: 0, posted: 0 })
    }

    fn state(&mut self) -> &mut State {
        &mut self.replay.records.state
    }

    pub(crate) async fn sync(&mut self, mail: &Mail, speaks: bool, report: &mut Report) -> Result<()> {
        let trouble = self.take_in(mail).await?.map(|fault| fault.to_string());
        report.troubles.extend(trouble.as_ref().map(|trouble| format!("{}: {trouble}", self.address)));
        if trouble.is_some() {
            self.replay.begin().await?;
            self.replay.commit().await?;
        }
        let is_due = self.reminder() <= time::now();
        let state = self.state();
        state.reminders += u32::from(is_due);
        state.track.owes_word |= speaks || is_due || state.trouble != trouble;
        state.trouble = trouble;
        // The site cannot post before a message has told it who it is.
        if !mail.is_extract && self.state().generation > 0 {
            self.post(mail)?;
        }
        self.replay.commit().await?;
        report.notes.append(&mut self.replay.notes);
        report.streams.push(self.report().await?);
        Ok(())
    }

    /// Sends the chosen rejected transactions again, or forgets them. Returns how many were chosen.
    pub(crate) async fn review(&mut self, chosen: impl Fn(u64) -> bool, is_for_good: bool) -> Result<usize> {
        self.replay.begin().await?;
        let Replay { connection, records, .. } = &mut self.replay;
        let mut all: Vec<Rejected> = connection.read("rejected").await?;
        all.retain(|rejected| chosen(rejected.number));
        all.sort_by_key(|rejected| rejected.number);
        connection.write("rejected", all.iter().map(|rejected| (rejected.number.to_string(), None::<()>))).await?;
        for Rejected { changes, .. } in all.iter_mut().filter(|_| !is_for_good) {
            records.number(changes);
            for change in changes.drain(..) {
                records.pending.add(change);
            }
        }
        self.replay.commit().await.map(|()| all.len())
    }

    pub(crate) async fn report(&mut self) -> Result<StreamReport> {
        let found = StreamReport::read(&mut self.replay.connection, &self.address).await?;
        Ok(StreamReport { applied_messages: self.applied, posted_changes: self.posted, ..found })
    }
}
