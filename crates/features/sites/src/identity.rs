//! Which site a database is, and so which messages are for it.

use std::collections::{BTreeMap, BTreeSet};

use millrace_mailbox::{Address, Aside, MailMessage};
use millrace_model::{Fault, FaultCode, Id, Result};
use serde::{Deserialize, Serialize};

use crate::{mail::Mail, report::Report};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    owner: Option<(Id, String)>,
    /// Each subscription, with the name that its records are stored under.
    subscriptions: BTreeMap<String, String>,
    /// When the head office last listed this site's subscriptions, and that list.
    listed: (i64, Vec<String>),
    /// Rises with each run, and fences off a run that is still going on.
    pub epoch: u64,
}

/// Whom the messages are for, in a database that has had none.
fn addressee(messages: &[MailMessage], mail: &Mail) -> Result<Option<(Id, String)>> {
    let sound = || messages.iter().filter(|message| message.doubt.is_none()).map(|message| &message.header);
    let folder =
        std::fs::canonicalize(&mail.folder.0).ok().and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
    let is_named = |header: &&millrace_mailbox::Header| match &mail.site {
        Some(site) => header.address.destination == *site,
        None => header.terms.as_ref().map(|terms| &terms.mailbox) == folder.as_ref(),
    };
    let is_any_named = mail.site.is_some() || sound().any(|header| is_named(&header));
    let owners = sound().filter(|header| !is_any_named || is_named(header));
    let mut owners: BTreeSet<_> =
        owners.map(|header| (header.address.installation.clone(), header.address.destination.clone())).collect();
    if owners.len() > 1 {
        let names: Vec<_> =
            owners.iter().map(|(office, site)| format!("{site} of the installation {office}")).collect();
        let cause = format!("the mailbox has messages for {}", names.join(" and for "));
        return Err(Fault::new(
            FaultCode::WrongSite,
            cause,
            "Say which site this is with --site, or take the others' files away.",
        ));
    }
    Ok(owners.pop_first())
}

impl Identity {
    pub(crate) fn destination(&self) -> Option<&str> {
        self.owner.as_ref().map(|(_, destination)| destination.as_str())
    }

    /// Each stream's address, with the name that its records are stored under.
    pub(crate) fn streams(&self) -> Vec<(Address, String)> {
        let stream = |(subscription, name): (&String, &String)| {
            let (installation, destination) = self.owner.clone()?;
            Some((Address { installation, destination, subscription: subscription.clone() }, name.clone()))
        };
        self.subscriptions.iter().filter_map(stream).collect()
    }

    /// A new subscription takes the place of one that is gone, with its tables and its unsent changes.
    fn admit(&mut self, subscription: &str) {
        if !self.subscriptions.contains_key(subscription) {
            let gone = self.subscriptions.extract_if(.., |known, _| !self.listed.1.contains(known)).next();
            let mut name = format!("{subscription}/{}", self.destination().unwrap_or_default());
            while self.subscriptions.values().any(|taken| *taken == name) {
                name.push('+');
            }
            self.subscriptions.insert(subscription.into(), gone.map_or(name, |(_, name)| name));
        }
    }

    /// Sets aside the messages that are not for this site. Returns the updated identity.
    pub(crate) fn sort(&self, mail: &Mail, report: &mut Report) -> Result<Self> {
        let found = mail.scan()?;
        let mut identity = self.clone();
        for (name, why, may_grow) in &found.unreadable {
            if let Aside::NewerFormat(_) = why {
                report.troubles = vec![format!("{} is not applied: {why}.", millrace_model::printable(name))];
                continue;
            }
            let left = || {
                format!("{} is left for now, in case it is still being written: {why}", millrace_model::printable(name))
            };
            report.notes.push(if *may_grow { left() } else { mail.folder.set_aside(name, why)? });
        }
        if identity.owner.is_none() {
            identity.owner = addressee(&found.messages, mail)?;
        } else if let Some((wanted, actual)) = mail.site.as_deref().zip(self.destination()).filter(|(a, b)| a != b) {
            return Err(Fault::new(
                FaultCode::WrongSite,
                format!("this database is the site {actual}, and not {wanted}"),
                "Name another database.",
            ));
        }
        let stranger = |address: &Address| match &identity.owner {
            Some((installation, _)) if *installation != address.installation => Some(Aside::UnknownSender),
            Some((_, destination)) if *destination != address.destination => {
                Some(Aside::OtherSite(address.destination.clone()))
            }
            _ => None,
        };
        let sound = found
            .messages
            .iter()
            .filter(|message| message.doubt.is_none() && stranger(&message.header.address).is_none());
        let lists =
            sound.filter_map(|message| Some((message.header.written_at, message.header.terms.clone()?.subscriptions)));
        let listed = lists.fold(identity.listed.clone(), Ord::max);
        let stranger = |address: &Address| {
            stranger(address)
                .or((listed.0 > 0 && !listed.1.contains(&address.subscription)).then_some(Aside::UnknownSender))
        };
        let is_key_good =
            found.messages.iter().any(|message| message.doubt.is_none() && stranger(&message.header.address).is_none());
        let mut doubts = Vec::new();
        let mut heard = BTreeSet::new();
        for MailMessage { name, header, doubt } in &found.messages {
            match (stranger(&header.address), doubt) {
                (Some(why), _) => report.notes.push(mail.folder.set_aside(name, &why)?),
                (None, Some(why)) if is_key_good => report.notes.push(mail.folder.set_aside(name, why)?),
                // The key may be at fault, and the files are then needed.
                (None, Some(why)) => doubts.push(format!(
                    "{} is not applied: {why}. Give the site's key with --key.",
                    millrace_model::printable(name)
                )),
                (None, None) => heard.extend(identity.owner.as_ref().map(|_| &header.address.subscription)),
            }
        }
        report.troubles.extend(doubts.pop());
        identity.listed = listed;
        for subscription in heard {
            identity.admit(subscription);
        }
        Ok(identity)
    }
}
