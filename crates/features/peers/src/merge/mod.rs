//! How the members of a peer group converge on the same rows.
//!
//! Invariant: what a member holds of a row is a function of the set of writes that it has had, whatever their order.
//! A clash on a unique index depends on that order, so the member that meets one makes the removal a write of its own.

mod amounts;
mod pairing;
mod rules;
#[cfg(test)]
mod tests;
mod version;

pub use amounts::Amounts;
pub use pairing::{Image, Keying, Paired, Pairing, Stamp, unversioned};
pub use rules::{Birth, ConflictRules, Held, Rival, Write};
pub use version::Version;
