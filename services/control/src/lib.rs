//! Owns definitions and operators' commands, and watches over the streams. Data flows without it, except to and from
//! the sites that sync through its API.

mod accept;
mod api;
mod check;
mod commands;
mod comparisons;
mod conditions;
mod define;
mod due;
mod error;
mod goal;
mod history;
mod jobs;
mod leaving;
mod loads;
mod log;
mod monitor;
mod peers;
mod preflight;
mod requests;
mod sites;
mod status;
mod switchover;
mod verdict;

use std::convert::Infallible;

use millrace_model::Fault;
use millrace_store::{Act, Edit, Store};

pub use api::{Access, Mailboxes, guarded};
pub use define::inquiry;
pub use error::Error;
pub use log::OpenQueues;
pub use monitor::{Monitoring, Thresholds, Webhook};
pub use preflight::preflights;

/// What control does unasked. [`Control::routes`] has the rest.
pub async fn serve(control: Control, monitoring: Monitoring) -> Infallible {
    let (never, ()) = tokio::join!(control.clone().monitor(monitoring), control.drive_switchovers());
    never
}

#[derive(Clone)]
pub struct Control {
    store: Store,
    act: Act,
    /// Those of the request that it serves.
    conditions: conditions::Conditions,
}

impl Control {
    /// The audit log puts what it does down to `actor`.
    pub fn new(store: Store, actor: &str) -> Self {
        Self { store, act: Act::by(actor), conditions: Default::default() }
    }

    async fn edit(&self) -> Result<Edit, Fault> {
        self.store.edit(self.act.clone()).await
    }
}
