//! One stream at a site: its messages in, and the site's out.

mod intake;
mod post;

use millrace_mailbox::{Address, Aside, Letter};
use millrace_model::{Result, time};

use crate::{
    desk::{Database, Desk},
    mail::Mail,
    records::{Rejected, State},
    replay::Replay,
    report::{Report, StreamReport},
};

pub(crate) struct Line {
    address: Address,
    replay: Replay,
    /// The files that the next commit is done with, each with why it is set aside if it is.
    done: Vec<(String, Option<Aside>)>,
    applied: u64,
    posted: u64,
}

fn letters(mail: &Mail, address: &Address) -> Result<Vec<Letter>> {
    Ok(mail.scan()?.letters.into_iter().filter(|own| own.header.address == *address && own.doubt.is_none()).collect())
}

impl Line {
    pub(crate) async fn open(
        database: &Database,
        (address, name): (Address, String),
        epoch: u64,
        mail: Option<&Mail>,
    ) -> Result<Self> {
        let letters = mail.map_or(Ok(Vec::new()), |mail| letters(mail, &address))?;
        let newest = letters
            .into_iter()
            .filter_map(|own| own.header.terms.map(|terms| (own.header.written_at, terms)))
            .max_by_key(|own| own.0);
        let mut terms = newest.clone().unwrap_or_default().1;
        let mut replay = loop {
            let replay = Replay::new(Desk::open(database, &name, &address.installation, &terms, epoch).await?).await?;
            let state = &replay.records.state;
            if newest.as_ref().is_some_and(|(at, _)| *at > state.terms_at) || state.terms == terms {
                break replay;
            }
            terms = state.terms.clone();
        };
        if replay.records.state.terms != terms {
            replay.begin().await?;
            replay.lacks_triggers = true;
            (replay.records.state.terms, replay.records.state.terms_at) = (terms, newest.map_or(0, |own| own.0));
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
        let (is_due, state) = (self.reminder() <= time::now(), self.state());
        state.reminders += u32::from(is_due);
        state.track.owes_word |= speaks || is_due || state.trouble != trouble;
        state.trouble = trouble;
        // It cannot speak before it has heard who it is.
        if !mail.is_extract && self.state().generation > 0 {
            self.post(mail)?;
        }
        self.replay.commit().await?;
        report.notes.append(&mut self.replay.notes);
        report.streams.push(self.report().await?);
        Ok(())
    }

    /// Returns how many were chosen.
    pub(crate) async fn review(&mut self, chosen: impl Fn(u64) -> bool, is_for_good: bool) -> Result<usize> {
        self.replay.begin().await?;
        let Replay { desk, records, .. } = &mut self.replay;
        let mut all: Vec<Rejected> = desk.read("rejected").await?;
        all.retain(|own| chosen(own.number));
        all.sort_by_key(|own| own.number);
        desk.write("rejected", all.iter().map(|own| (own.number.to_string(), None::<()>))).await?;
        for Rejected { changes, .. } in all.iter_mut().filter(|_| !is_for_good) {
            records.number(changes);
            changes.drain(..).for_each(|change| records.pending.add(change));
        }
        self.replay.commit().await.map(|()| all.len())
    }

    pub(crate) async fn report(&mut self) -> Result<StreamReport> {
        let found = StreamReport::read(&mut self.replay.desk, &self.address).await?;
        Ok(StreamReport { applied_messages: self.applied, posted_changes: self.posted, ..found })
    }
}
