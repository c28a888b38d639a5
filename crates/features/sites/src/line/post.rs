//! Posts the site's own changes, and its news.

use millrace_mailbox::{Direction, Header, SiteNews};
use millrace_model::Result;

use super::SiteStream;
use crate::{mail::Mail, replay::Replay};

/// The size at which a message of the site's changes is full. A larger transaction is not split.
const MESSAGE_BYTES: usize = 16 << 20;
const SECOND: i64 = 1_000_000;

impl SiteStream {
    fn news(&mut self) -> SiteNews {
        let Replay { connection, records, .. } = &mut self.replay;
        let state = &mut records.state;
        state.wanted.retain(|id| connection.checkpoint.tables.get(*id).is_some());
        // A table that awaits its rows at the head office is about to be emptied.
        let is_coming = |id: &u32| match connection.checkpoint.tables.get(*id).map(|entry| &entry.stage) {
            Some(millrace_checkpoint::Stage::Copying(copying)) => !copying.cleared,
            stage => stage.is_some_and(millrace_checkpoint::Stage::awaits_rows),
        };
        let wanted: Vec<u32> = state.wanted.iter().copied().filter(|id| !is_coming(id)).collect();
        let has_more = wanted.iter().any(|id| !state.wants.1.contains(id));
        state.wants = (state.wants.0 + u64::from(has_more), wanted);
        SiteNews { settled: state.settled, wants: state.wants.clone(), trouble: state.trouble.clone() }
    }

    /// When the site is to repeat what the head office has not answered.
    pub(crate) fn reminder(&self) -> i64 {
        let state = &self.replay.records.state;
        let is_waiting = state.settled < state.track.sent
            || state.track.asked > 0
            || state.trouble.is_some()
            || !state.wanted.is_empty();
        state.posted_at + (SECOND << if is_waiting { state.reminders.min(8) + 1 } else { 9 })
    }

    /// Posts the site's changes. They are committed, so their numbers are final.
    pub(super) fn post(&mut self, mail: &Mail) -> Result<()> {
        let news = Some(self.news());
        let crate::records::Records { state, pending, .. } = &mut self.replay.records;
        let mut changes = pending
            .changes
            .range(state.track.posted.0 + 1..)
            .map(|(_, change)| change)
            .filter(|_| !state.has_gone_back)
            .peekable();
        while changes.peek().is_some() || state.track.owes_word {
            let mut body = Vec::new();
            let mut end = state.track.posted;
            let mut goes_on = false;
            while let Some(change) = changes.next_if(|_| goes_on || body.len() < MESSAGE_BYTES) {
                body.push(if body.is_empty() { b'[' } else { b',' });
                serde_json::to_writer(&mut body, change).expect("a change has only plain keys");
                end = (change.number, 0);
                goes_on = change.goes_on;
                self.posted += 1;
            }
            if !body.is_empty() {
                body.push(b']');
            }
            let header = Header {
                news: news.clone(),
                ..state.track.header(self.address.clone(), state.generation, state.copy.clone(), end)
            };
            state.posted_at = header.written_at;
            mail.folder.post(Direction::ToOffice, &header, &body, mail.key.as_ref())?;
        }
        mail.folder.tidy(Direction::ToOffice, &self.address, state.generation, &state.track).map(drop)
    }
}
