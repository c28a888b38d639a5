//! Apply's decisions: which changes count, what they come to, and where a load stands. No I/O.

mod alteration;
pub mod append;
pub mod conflicts;
mod database;
pub mod dependencies;
mod examiner;
mod journal;
mod ledger;
pub mod net;
pub mod peer;
mod recorder;
pub mod runs;
mod sink;
mod stage;

pub use alteration::{Treatment, filled_twice, has_rows_fault, has_rows_finding, new_table_has_rows, would_lose_rows};
pub use database::{LastRow, TargetStream, superseded, wrong_signature};
pub use examiner::{Examined, Examiner, ObjectExaminer, Unfit};
pub use journal::{Journal, LoadedRows, Showing};
pub use ledger::{Chunk, Ledger, Membership, Progress, Terms, Ticket};
pub use recorder::{Recorder, Stamp};
pub use sink::{
    Altered, Build, Consent, Durability, Recruit, Refusal, Settled, Sink, TableRows, at_offset, nothing_to_build,
};
pub use stage::{Copying, Stage, TableEntry};
