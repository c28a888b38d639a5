//! Where `log` starts, ends and goes on. No I/O.

use std::cmp::Ordering;

use millrace_model::{Cursor, Header, Lsn, Position, time};

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Bound {
    Start,
    End,
    Position(Position),
    Sequence(u64),
    Time(i64),
}

impl Bound {
    /// A position is one of the source's present log, which is `incarnation`. Only a stream's queue `has_numbers`.
    pub(crate) fn parse(name: &str, text: &str, incarnation: u32, has_numbers: bool) -> Result<Self, Error> {
        let text = text.trim();
        let bound = match (text, text.parse::<Lsn>(), text.parse()) {
            ("start" | "beginning" | "earliest" | "0", ..) => Some(Bound::Start),
            ("end" | "now" | "latest", ..) => Some(Bound::End),
            (_, Ok(lsn), _) => Some(Bound::Position(Position::new(incarnation, lsn))),
            (_, _, Ok(sequence)) => has_numbers.then_some(Bound::Sequence(sequence)),
            _ => time::parse_when(text, time::now()).map(Bound::Time),
        };
        bound.ok_or_else(|| {
            Error::Malformed(format!(
                "{name}: write start, end, a position such as 0/16B3748, a time such as 2026-12-25T09:30:00Z, \
                 how long ago, such as 5m, or for a stream a sequence number"
            ))
        })
    }

    /// Where a transaction lies relative to this bound. `None` if the transaction has no number or no time.
    pub(crate) fn place(self, header: Header) -> Option<Ordering> {
        match self {
            Bound::Start => Some(Ordering::Greater),
            Bound::End => Some(Ordering::Less),
            Bound::Position(position) => Some(header.position.cmp(&position)),
            Bound::Sequence(sequence) => (header.sequence > 0).then(|| header.sequence.cmp(&sequence)),
            Bound::Time(moment) => (header.committed_at > 0).then(|| header.committed_at.cmp(&moment)),
        }
    }
}

pub(crate) fn bookmark(Cursor { offset, at, epoch }: Cursor) -> String {
    format!("{offset}-{}-{}-{epoch}", at.incarnation, at.lsn.0)
}

pub(crate) fn read_bookmark(text: &str) -> Result<Cursor, Error> {
    let read = || {
        let [offset, incarnation, lsn, epoch] =
            text.split('-').map(|part| part.parse().ok()).collect::<Option<Vec<u64>>>()?.try_into().ok()?;
        Some(Cursor { offset, at: Position::new(incarnation.try_into().ok()?, Lsn(lsn)), epoch })
    };
    read().ok_or_else(|| Error::Malformed("after: give the `next` of an earlier reply".into()))
}
