//! Posts the site's own changes, and its news.

use millrace_mailbox::{Direction, Header, SiteNews};
use millrace_model::Result;

use super::Line;
use crate::{mail::Mail, replay::Replay};

/// Of its own changes. A larger transaction is not cut.
const MESSAGE_BYTES: usize = 16 << 20;
const SECOND: i64 = 1_000_000;

impl Line {
    fn news(&mut self) -> SiteNews {
        let Replay { desk, records, .. } = &mut self.replay;
        let state = &mut records.state;
        state.wanted.retain(|id| desk.ledger.table(*id).is_some());
        // One that awaits its rows at the head office is about to be emptied.
        let is_coming = |id: &u32| match desk.ledger.table(*id).map(|own| &own.stage) {
            Some(millrace_schedule::Stage::Copying(copying)) => !copying.cleared,
            stage => stage.is_some_and(millrace_schedule::Stage::awaits_rows),
        };
        let wanted: Vec<u32> = state.wanted.iter().copied().filter(|id| !is_coming(id)).collect();
        let has_more = wanted.iter().any(|id| !state.wants.1.contains(id));
        state.wants = (state.wants.0 + u64::from(has_more), wanted);
        SiteNews { settled: state.settled, wants: state.wants.clone(), trouble: state.trouble.clone() }
    }

    /// When it is to say again what the head office has not answered.
    pub(crate) fn reminder(&self) -> i64 {
        let state = &self.replay.records.state;
        let is_waiting = state.settled < state.track.sent
            || state.track.asked > 0
            || state.trouble.is_some()
            || !state.wanted.is_empty();
        state.posted_at + (SECOND << if is_waiting { state.reminders.min(8) + 1 } else { 9 })
    }

    /// Its changes are committed, so their numbers stand.
    pub(super) fn post(&mut self, mail: &Mail) -> Result<()> {
        let news = Some(self.news());
        let crate::records::Records { state, pending, .. } = &mut self.replay.records;
        let mut changes = pending
            .changes
            .range(state.track.posted.0 + 1..)
            .map(|(_, own)| own)
            .filter(|_| !state.has_gone_back)
            .peekable();
        while changes.peek().is_some() || state.track.owes_word {
            let (mut body, mut end, mut goes_on) = (Vec::new(), state.track.posted, false);
            while let Some(change) = changes.next_if(|_| goes_on || body.len() < MESSAGE_BYTES) {
                body.push(if body.is_empty() { b'[' } else { b',' });
                serde_json::to_writer(&mut body, change).expect("a change has only plain keys");
                (end, goes_on, self.posted) = ((change.number, 0), change.goes_on, self.posted + 1);
            }
            body.extend((!body.is_empty()).then_some(b']'));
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
