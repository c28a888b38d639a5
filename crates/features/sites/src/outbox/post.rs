//! One round at the mailbox: the site's messages in, and the head office's out.

use std::time::{Duration, Instant};

use millrace_mailbox::{Aside, Direction, Fate, Header, Key, MailMessage, Part};
use millrace_model::{Result, printable, schema::number_for, time};

use super::{Outbox, State};

/// A file that is overwritten in place does not touch its folder.
const READ_EVERY: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

impl Outbox {
    /// A forced round waits for no schedule, and for no late message.
    pub(super) async fn round(&mut self, is_forced: bool) -> Result<()> {
        let before = self.state.clone();
        let touched_at = self.folder.touched_at();
        let looks = is_forced || self.looked.is_none_or(|(at, then)| then != touched_at || at.elapsed() > READ_EVERY);
        if looks && self.can_upload() {
            self.looked = Some((Instant::now(), touched_at));
            self.take_in(is_forced).await?;
        }
        self.repeat_verdict().await;
        let has_posted = self.post(is_forced).await?;
        if looks || has_posted {
            self.files =
                self.folder.tidy(Direction::ToSite, &self.address, self.state.generation, &self.state.track)?;
        }
        let confirmed = before.track.confirmed.0..self.state.track.confirmed.0;
        if !confirmed.is_empty() {
            self.state.unconfirmed_bytes =
                self.state.unconfirmed_bytes.saturating_sub(self.store.bytes(confirmed.clone()).await?);
        }
        if self.state != before {
            self.save(false, None, (!confirmed.is_empty()).then_some(confirmed.end..u64::MAX)).await?;
        }
        Ok(())
    }

    pub(super) fn set_aside(&mut self, name: &str, why: &Aside) -> Result<()> {
        let said = self.folder.set_aside(name, why)?;
        let stream = self.stream.name();
        tracing::warn!("{stream}: {said}");
        let remedy = match why {
            Aside::NeverSent => format!("If the store has been restored, run `millrace reset {stream}`."),
            Aside::Diverged => format!("The site has been restored, so run `millrace reset {stream}`."),
            Aside::WrongSignature | Aside::NeedsKey => "Give the site the destination's key.".into(),
            Aside::NewerFormat(_) => "Upgrade the head office.".into(),
            _ => return Ok(()),
        };
        self.state.trouble = Some(format!("{said}. {remedy}"));
        Ok(())
    }

    /// Checks who the sender is, and records its positions.
    async fn hear(&mut self, MailMessage { header, doubt, .. }: &MailMessage) -> Result<Result<(), Aside>> {
        let state = &mut self.state;
        let Header { address, generation, .. } = header;
        let (Some(copy), Some(news), true) =
            (&header.copy, &header.news, address.installation == self.address.installation)
        else {
            return Ok(Err(Aside::UnknownSender));
        };
        if *address != self.address {
            return Ok(Err(if address.destination == self.address.destination {
                Aside::UnknownSender
            } else {
                Aside::OtherSite(address.destination.clone())
            }));
        } else if let Some(doubt) = doubt {
            return Ok(Err(doubt.clone()));
        } else if *generation > state.generation {
            return Ok(Err(Aside::NeverSent));
        }
        let is_current = *generation == state.generation;
        match &state.copy {
            Some((known_copy, _)) if known_copy == copy => {}
            Some((_, since)) if !is_current || *since == state.generation && state.track.confirmed.0 > 0 => {
                let remedy = format!("If that is to replace the first, run `millrace reset {}`.", self.stream.name());
                state.trouble = is_current
                    .then(|| format!("a second database uses its mailbox. {remedy}"))
                    .or(state.trouble.take());
                return Ok(Err(Aside::UnknownSender));
            }
            _ => {
                state.copy = None;
                state.news = Default::default();
                state.rejections = Vec::new();
                state.track.received = (news.settled, 0);
                state.track.received_digest = None;
                state.owes_verdict = false;
            }
        }
        match is_current.then(|| state.track.hear(header)) {
            Some(Err(why)) => return Ok(Err(why)),
            Some(Ok(())) => {}
            None => state.track.owes_word = true,
        }
        state.copy = Some((copy.clone(), state.copy.as_ref().map_or(0, |(_, heard_in)| *heard_in).max(*generation)));
        if state.track.received.0 < news.settled {
            state.track.received = (news.settled, 0);
            state.track.received_digest = None;
        }
        state.news.settled = state.news.settled.max(news.settled);
        state.rejections.retain(|rejection| rejection.changes.1 > news.settled);
        state.trouble = None;
        self.reminders = 0;
        if is_current && header.confirms >= state.track.confirmed {
            state.news.trouble =
                news.trouble.as_deref().map(|said| printable(&said.chars().take(2000).collect::<String>()));
        }
        let (number, tables) = &news.wants;
        if is_current
            && *number > 0
            && self.stream.orders.wanted.as_ref().is_none_or(|(ordered_copy, had)| ordered_copy != copy || had < number)
        {
            self.node.store.order_load(&self.stream.id, tables.clone(), (copy.clone(), *number)).await?;
        }
        Ok(Ok(()))
    }

    /// Reads the key. Messages that an earlier key has signed are posted again.
    fn refresh_key(&mut self) -> Result<Option<Key>> {
        let key = self.key()?;
        let State { key_mark, track, .. } = &mut self.state;
        let mark = key.as_ref().map(|key| number_for(&key.token()) as u16);
        if std::mem::replace(key_mark, mark) != mark && track.posted > (0, 0) {
            track.resend += 1;
            track.posted = track.confirmed;
            track.owes_word = true;
        }
        Ok(key)
    }

    async fn take_in(&mut self, is_forced: bool) -> Result<()> {
        let key = self.refresh_key()?;
        let plan = self.node.plan();
        let mut early = Vec::new();
        let mut found = self.folder.scan(Direction::ToOffice, key.as_ref())?;
        for (name, why, _) in found.unreadable.iter().filter(|(.., may_grow)| !may_grow) {
            self.set_aside(name, why)?;
        }
        let is_sibling = |MailMessage { header: Header { address, .. }, .. }: &MailMessage| {
            let is_addressed = |stream: &millrace_store::StreamPlan| {
                stream.subscription == address.subscription && stream.destination == address.destination
            };
            *address != self.address
                && address.destination == self.address.destination
                && plan.streams.iter().any(is_addressed)
        };
        found.messages.retain(|message| !is_sibling(message));
        found.messages.sort_by_key(|message| (message.header.start, message.header.end, message.header.written_at));
        for (at, message) in found.messages.iter().enumerate() {
            match self.hear(message).await?.map_or_else(Fate::Aside, |()| self.state.track.judge(&message.header)) {
                Fate::Apply if !self.take_upload(message, key.as_ref()).await? => {
                    // The later messages' changes wait too, but their confirmations count.
                    let why = self.state.trouble.clone();
                    for later in &found.messages[at + 1..] {
                        _ = self.hear(later).await?;
                    }
                    self.state.trouble = why;
                    self.looked = None;
                    return Ok(());
                }
                Fate::Apply | Fate::Noted => self.folder.remove(&message.name)?,
                Fate::Aside(Aside::AfterGap) => early.push(&message.name),
                Fate::Aside(why) => self.set_aside(&message.name, &why)?,
            }
        }
        // The missing message may be on its way in.
        let has_waited = std::mem::replace(&mut self.has_seen_gap, !early.is_empty());
        if !early.is_empty() && (has_waited || is_forced) {
            for name in early {
                self.set_aside(name, &Aside::AfterGap)?;
            }
            self.state.track.ask_again();
            self.has_seen_gap = false;
        }
        if self.has_seen_gap || !found.unreadable.is_empty() {
            self.looked = None;
        }
        Ok(())
    }

    /// Files that nobody fetches grow fewer and larger. The last one may be lost, so a silent site is reminded.
    fn is_due(&mut self) -> bool {
        let since = Duration::from_micros(time::now().abs_diff(self.state.posted_at));
        let track = &mut self.state.track;
        let patience =
            Duration::from_secs(if self.files > 0 { 60 } else { 1 } << self.reminders.min(10)).min(LONGEST_PAUSE);
        if since < self.stream.settings.send_every.map_or(Duration::ZERO, |every| every.0) {
            return false;
        } else if track.has_unposted() {
            return track.owes_word || since >= (Duration::from_millis(50) * self.files as u32).min(LONGEST_PAUSE);
        } else if !track.owes_word && track.awaits_confirmation() && since > patience {
            track.owes_word = true;
            self.reminders += 1;
        }
        track.owes_word
    }

    fn post_one(&mut self, parts: &[Part], key: Option<&Key>) -> Result<()> {
        let terms = Some(self.terms());
        let mut body = Vec::new();
        let state = &mut self.state;
        for part in parts {
            part.put(&mut body);
        }
        let copy = state.copy.as_ref().map(|(copy, _)| copy.clone());
        let end = parts.last().map_or(state.track.posted, Part::end);
        let header = Header { terms, ..state.track.header(self.address.clone(), state.generation, copy, end) };
        state.posted_at = header.written_at;
        self.folder.post(Direction::ToSite, &header, &body, key).map(drop)
    }

    async fn post(&mut self, is_forced: bool) -> Result<bool> {
        let track = &self.state.track;
        if !(is_forced && (track.has_unposted() || track.owes_word) || self.is_due()) {
            return Ok(false);
        }
        let key = self.refresh_key()?;
        loop {
            let track = &self.state.track;
            let parts = if track.has_unposted() {
                self.store.parts(track.posted, track.sent, Part::BYTES).await?
            } else {
                Vec::new()
            };
            self.post_one(&parts, key.as_ref())?;
            if parts.is_empty() || !self.state.track.has_unposted() {
                return Ok(true);
            }
        }
    }
}
