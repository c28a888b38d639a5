//! Takes in the head office's messages, in their order.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use millrace_mailbox::{Aside, CallReader, Direction, Fate, Header, MailMessage, Part, chained};
use millrace_model::{Fault, FaultCode, Id, Result, Severity};

use super::{SiteStream, messages};
use crate::{
    mail::Mail,
    replay::{ReplayError, garbled},
};

/// How long a transaction stays open, unless one message takes longer.
const LONGEST_TRANSACTION: Duration = Duration::from_millis(500);

/// What earlier tries have shown to be needed.
#[derive(Default)]
struct Remedies {
    yields: bool,
    wanted: BTreeSet<u32>,
}

impl SiteStream {
    fn reset(&self) -> String {
        format!("`millrace reset {}` at the head office; changes made here are kept.", self.address)
    }

    fn needs_reset(&self, cause: &str) -> Fault {
        Fault::new(FaultCode::SiteDiverged, cause, format!("Run {}", self.reset()))
    }

    /// Adds the remedy for a site, since the commands that a stream's operator would run do not apply here.
    fn for_site(&self, fault: Fault) -> Fault {
        let next_step = if fault.remedy.is_empty() { "Run" } else { "Then sync again, or run" };
        fault.with_next_step(format!("{next_step} {}", self.reset()))
    }

    async fn commit(&mut self, mail: &Mail) -> Result<()> {
        self.replay.commit().await?;
        for (name, why) in std::mem::take(&mut self.done) {
            match why {
                Some(why) => self.replay.notes.push(mail.folder.set_aside(&name, &why)?),
                None => mail.folder.remove(&name)?,
            }
        }
        Ok(())
    }

    async fn start_generation(&mut self, header: &Header) -> Result<()> {
        self.replay.connection.clear("part").await?;
        let earlier: Vec<_> = self
            .replay
            .connection
            .checkpoint
            .tables
            .iter()
            .filter(|entry| entry.replace || !entry.stage.awaits_rows())
            .map(|entry| entry.table.target())
            .collect();
        let state = self.state();
        if std::mem::take(&mut state.has_gone_back) {
            // The source has had other changes under this database's numbers.
            state.copy = Some(Id::random());
        }
        state.earlier.extend(earlier);
        state.generation = header.generation;
        state.digest = 0;
        state.track.received = (0, 0);
        state.track.asked = 0;
        state.track.confirmed = (state.settled, 0);
        state.track.posted = (state.settled, 0);
        Ok(())
    }

    async fn judge(&mut self, header: &Header, newest: u64) -> Result<Fate> {
        if header.generation < newest.max(self.state().generation) {
            self.state().track.owes_word = true;
            return Ok(Fate::Aside(Aside::BeforeReset));
        }
        let is_foreign = !self.replay.records.has_sent(header);
        let state = self.state();
        state.has_gone_back |= is_foreign && header.copy == state.copy;
        if header.generation > self.state().generation {
            self.start_generation(header).await?;
        }
        let state = self.state();
        if header.copy == state.copy && (is_foreign || state.track.hear(header).is_err()) {
            return Ok(Fate::Aside(Aside::NeverSent));
        }
        state.has_gone_back |= header.keeps_from > state.track.received.0;
        state.reminders = 0;
        Ok(state.track.judge(header))
    }

    /// Replays one of the head office's commits, whose earlier parts are stored in the database.
    async fn apply(&mut self, last: &Part, mail: &Mail, remedies: &Remedies) -> Result<(), ReplayError> {
        let mut reader = CallReader::default();
        let mut is_plain = last.point.1 == 0;
        for number in 0..=last.point.1 {
            let earlier: Option<String> = if number < last.point.1 {
                self.replay.connection.read_one("part", &number.to_string()).await?
            } else {
                None
            };
            let earlier =
                earlier.and_then(|text| hex::decode(text).ok()).map(|data| Part { data, is_last: false, ..*last });
            let calls = reader
                .push(if number < last.point.1 { earlier.as_ref().ok_or_else(garbled)? } else { last })
                .ok_or_else(garbled)?;
            is_plain &= calls.iter().all(|(call, _)| call.is_plain());
            // The sink may commit on its way through a schema, and is then safe to repeat only from there.
            if number == 0 && !is_plain {
                self.commit(mail).await?;
                self.begin(remedies).await?;
            }
            for (call, payload) in calls {
                self.replay.call(call, payload).await?;
            }
        }
        if last.point.1 > 0 {
            self.replay.connection.clear("part").await?;
        }
        self.pass(last);
        if !is_plain {
            self.commit(mail).await?;
            self.begin(remedies).await?;
        }
        Ok(())
    }

    fn pass(&mut self, part: &Part) {
        let state = self.state();
        state.track.received = part.end();
        state.digest = chained(part.follows, &part.data);
    }

    async fn begin(&mut self, remedies: &Remedies) -> Result<(), ReplayError> {
        self.replay.begin().await?;
        if remedies.yields { self.replay.yield_all().await } else { Ok(()) }
    }

    /// False if the message's file has changed meanwhile.
    async fn take_message(
        &mut self,
        message: &MailMessage,
        mail: &Mail,
        remedies: &Remedies,
    ) -> Result<bool, ReplayError> {
        let Some(body) = mail.folder.body(message, Direction::ToSite, mail.key.as_ref())? else { return Ok(false) };
        let mut rest = &body[..];
        while !rest.is_empty() {
            let part = Part::take(&mut rest).ok_or_else(garbled)?;
            if part.point < self.state().track.received {
                continue;
            } else if part.point > self.state().track.received || part.follows != self.state().digest {
                return Err(self
                    .needs_reset("the head office has gone back, and sends other changes than it did")
                    .into());
            } else if part.is_last {
                self.apply(&part, mail, remedies).await?;
            } else {
                self.replay
                    .connection
                    .write("part", [(part.point.1.to_string(), Some(hex::encode(&part.data)))])
                    .await?;
                self.pass(&part);
            }
        }
        Ok(true)
    }

    async fn try_take_in(&mut self, mail: &Mail, remedies: &Remedies) -> Result<(), ReplayError> {
        let messages = messages(mail, &self.address)?;
        let mut has_gap = false;
        let mut began = Instant::now();
        let newest = messages.iter().map(|message| message.header.generation).max().unwrap_or(0);
        self.begin(remedies).await?;
        self.state().wanted.extend(&remedies.wanted);
        for message in &messages {
            let fate = self.judge(&message.header, newest).await?;
            has_gap |= fate == Fate::Aside(Aside::AfterGap);
            if fate == Fate::Apply {
                if !self.take_message(message, mail, remedies).await? {
                    break;
                }
                self.applied += 1;
            }
            self.done.push((message.name.clone(), if let Fate::Aside(why) = fate { Some(why) } else { None }));
            // Applications wait meanwhile.
            if began.elapsed() > LONGEST_TRANSACTION {
                began = Instant::now();
                self.commit(mail).await?;
                self.begin(remedies).await?;
            }
        }
        let state = self.state();
        if has_gap && !state.has_gone_back {
            state.track.ask_again();
        }
        Ok(self.commit(mail).await?)
    }

    /// Applies the waiting messages. Returns the fault that has stopped that, if any.
    pub(super) async fn take_in(&mut self, mail: &Mail) -> Result<Option<Fault>> {
        let mut remedies = Remedies::default();
        loop {
            let (table, fault) = match self.try_take_in(mail, &remedies).await {
                Ok(()) if self.state().has_gone_back => {
                    return Ok(Some(self.needs_reset("this database lacks changes that the site has confirmed")));
                }
                Ok(()) => return Ok(None),
                Err(ReplayError::Table(table, fault)) => (Some(table), fault),
                Err(ReplayError::Fault(fault)) => (None, fault),
            };
            let can_yield = !self.replay.records.pending.held.is_empty();
            self.done.clear();
            if fault.is_transient() {
                return Err(fault);
            }
            self.replay.roll_back().await?;
            if fault.severity == Severity::Blocked && can_yield && !std::mem::replace(&mut remedies.yields, true) {
                continue;
            } else if !table.is_some_and(|table| remedies.wanted.insert(table)) {
                return Ok(Some(self.for_site(fault)));
            }
            self.replay.notes.push(format!("a load is asked for, since {}", fault.cause));
        }
    }
}
