//! Apply's decisions: which changes count, what they come to, and where a load stands. No I/O.

pub mod dependencies;
mod examiner;
mod journal;
mod ledger;
pub mod net;
mod sink;
mod stage;

pub use examiner::{Examined, Examiner};
pub use journal::{Journal, LoadedRows, Showing};
pub use ledger::{Chunk, Ledger, Membership, Progress, Terms, Ticket};
pub use sink::{Altered, Build, Consent, Durability, Recruit, Refusal, Settled, Sink, TableRows};
pub use stage::{Copying, Stage, TableEntry};
