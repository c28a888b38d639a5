//! A mailbox: a folder of messages that may be lost, repeated, late or cut short on their way.
//!
//! Towards a site go the calls that apply has made on its sink, a commit at a time; the site replays them locally.
//! Back come the site's changes. Each end keeps what it has sent until the other has confirmed it.

mod call;
mod folder;
mod key_range;
mod message;
mod track;

pub use call::{Call, CallReader, Part, chained};
pub use folder::{Exchanged, Folder, Found, Listed, MailMessage, PIECE_BYTES};
pub use key_range::KeyRange;
pub use message::{Address, Direction, Header, Key, LARGEST_MESSAGE, Point, SiteNews, SiteTerms};
pub use track::{Aside, Fate, Track};
