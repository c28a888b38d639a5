//! What control and the router decide about a peer group. No I/O: the members' databases are `millrace-peers`' part.

mod echoes;
mod membership;

pub use echoes::{Echoes, Seen};
pub use membership::{group_streams, leaving, member_streams};
