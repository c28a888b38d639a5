//! A transaction may have to wait for a lock and, at a member of a peer group, for a load or another stream.

use std::time::Duration;

use millrace_model::{Fault, Result};

use super::Delivery;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A shorter wait is not worth showing.
const SHOWN_FROM: Duration = Duration::from_millis(300);

impl Delivery<'_> {
    pub(super) fn may_wait_out(&self, fault: &Fault) -> bool {
        fault.is_lock_wait || self.ledger.terms.is_member && fault.is_passing()
    }

    /// Rolls back, which fails if the fault was the connection's, and pauses for longer each time.
    pub(super) async fn wait_out(&mut self, fault: &Fault) -> Result<()> {
        self.start_over().await?;
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        if fault.is_lock_wait {
            // Each try keeps the table's readers waiting for a moment.
            self.pause = LONGEST_PAUSE;
        }
        if self.pause >= SHOWN_FROM {
            let is_error = fault.cause.starts_with("could not");
            self.reporter.awaits(&if is_error {
                format!("its member, where it {}", fault.cause)
            } else {
                fault.cause.clone()
            });
        }
        self.reporter.wrote_parts();
        tokio::time::sleep(self.pause).await;
        Ok(())
    }
}
