//! Capture's part in a peer group.

pub(crate) mod barrier;
pub(crate) mod settling;

use millrace_model::{
    Code, Result,
    report::{SubscriptionFinding, Wish},
};
use millrace_postgres::source::{Enlisting, Source};

use crate::publication::Wanted;

/// How far a member has been set up.
#[derive(Default)]
pub(crate) struct Setup {
    /// Until it has, its writes may lack their versions.
    pub is_pending: bool,
    pub is_unseeded: bool,
    pub awaited_lock: Option<String>,
    pub findings: Vec<SubscriptionFinding>,
}

pub(crate) async fn set_up(source: &mut Source, wanted: &Wanted) -> Result<Setup> {
    let Some((Wish { subscription, selection, .. }, membership)) = wanted.membership() else {
        return Ok(Setup::default());
    };
    let finding = |message: String, fatal: bool| {
        let code = if fatal { Code::SourceUnusable } else { Code::ColumnUnsuitable };
        SubscriptionFinding { subscription: subscription.clone(), finding: code.finding(message), fatal, table: None }
    };
    let unfinished = Setup { is_pending: true, is_unseeded: !membership.had_data, ..Setup::default() };
    // The source's subscriptions go on without its group.
    let enlisting = source.enlist(membership, selection).await.or_else(|fault| match fault.is_passing() {
        true => Err(fault),
        false => Ok(Enlisting::Refused(fault.to_string().trim_end_matches('.').into())),
    });
    Ok(match enlisting? {
        Enlisting::Done => {
            let findings = source.odd_counters().await?.into_iter().map(|odd| finding(odd, false)).collect();
            Setup { findings, is_unseeded: !source.is_seeded().await?, ..Setup::default() }
        }
        Enlisting::Busy(lock) => Setup { awaited_lock: Some(lock), ..unfinished },
        Enlisting::Refused(why) => Setup { findings: vec![finding(why + ".", true)], ..unfinished },
    })
}
