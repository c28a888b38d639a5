//! Sets a source up as a member of its group.

use millrace_connector::{Subscriptions, TableRequest};
use millrace_model::{Code, Result, peer::Membership, report::SubscriptionFinding};
use millrace_postgres_source::{Setup, SourceSession};

use super::enlist::{Enlisting, enlist, is_seeded, odd_counters};

pub(crate) async fn set_up(session: &mut SourceSession, subscriptions: &Subscriptions) -> Result<Setup> {
    let Some((TableRequest { subscription, selection, .. }, membership)) = membership_in(subscriptions) else {
        return Ok(Setup::default());
    };
    let finding = |message: String, fatal: bool| {
        let code = if fatal { Code::SourceUnusable } else { Code::ColumnUnsuitable };
        SubscriptionFinding { subscription: subscription.clone(), finding: code.finding(message), fatal, table: None }
    };
    let unfinished = Setup {
        pending: Some(subscription.clone()),
        unseeded: (!membership.had_data).then(|| subscription.clone()),
        ..Setup::default()
    };
    // The source's subscriptions go on without its group.
    let enlisting = enlist(session, membership, selection).await.or_else(|fault| match fault.is_transient() {
        true => Err(fault),
        false => Ok(Enlisting::Refused(fault.to_string().trim_end_matches('.').into())),
    });
    Ok(match enlisting? {
        Enlisting::Done => {
            let findings = odd_counters(session).await?.into_iter().map(|odd| finding(odd, false)).collect();
            Setup { findings, unseeded: (!is_seeded(session).await?).then(|| subscription.clone()), ..Setup::default() }
        }
        Enlisting::Busy(lock) => Setup { awaited_lock: Some(lock), ..unfinished },
        Enlisting::Refused(why) => Setup { findings: vec![finding(why + ".", true)], ..unfinished },
    })
}

/// A source is in at most one peer group.
pub(super) fn membership_in(subscriptions: &Subscriptions) -> Option<(&TableRequest, &Membership)> {
    subscriptions.requests.iter().find_map(|request| Some((request, request.row_rules.membership.as_ref()?)))
}
