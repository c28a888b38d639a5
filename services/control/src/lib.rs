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

pub use api::{Access, Mailboxes, guarded};
pub use commands::remove_subscription;
pub use define::inquiry;
pub use error::Error;
pub use log::OpenQueues;
use millrace_connector::Connectors;
use millrace_model::Fault;
use millrace_store::{Act, Edit, Store};
use monitor::run_monitor;
pub use monitor::{Monitoring, Thresholds, Webhook};
pub use preflight::preflights;
use switchover::drive_switchovers;

/// Runs the background tasks: the monitor and switchovers. [`Control::routes`] serves requests.
pub async fn serve(control: Control, monitoring: Monitoring) -> Infallible {
    let (never, ()) = tokio::join!(run_monitor(control.clone(), monitoring), drive_switchovers(control));
    never
}

#[derive(Clone)]
pub struct Control {
    store: Store,
    act: Act,
    /// The `If-Match` and `If-None-Match` conditions of the request being served.
    conditions: conditions::Conditions,
    connectors: Connectors,
}

impl Control {
    /// The audit log attributes this control's actions to `actor`.
    pub fn new(store: Store, actor: &str) -> Self {
        Self { store, act: Act::by(actor), conditions: Default::default(), connectors: Connectors::default() }
    }

    /// A switchover needs the connectors.
    pub fn with_connectors(self, connectors: Connectors) -> Self {
        Self { connectors, ..self }
    }

    async fn edit(&self) -> Result<Edit, Fault> {
        self.store.edit(self.act.clone()).await
    }
}
