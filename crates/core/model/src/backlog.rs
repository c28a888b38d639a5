//! How much of a stream awaits delivery, in a record of fixed size.

use serde::{Deserialize, Serialize};

use crate::{Position, settings::Size};

const MOST_STRETCHES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Backlog {
    /// The end of each stretch of the queue, and its bytes before compression. One counts until all of it is delivered.
    stretches: Vec<(Position, u64)>,
    /// The last transaction that was left out for want of room.
    pub dropped: Option<Position>,
}

impl Backlog {
    pub fn add(&mut self, upto: Position, bytes: u64) {
        let stretches = &mut self.stretches;
        stretches.push((upto, bytes));
        if stretches.len() > MOST_STRETCHES {
            let smallest = (1..stretches.len()).min_by_key(|at| stretches[at - 1].1 + stretches[*at].1).unwrap_or(1);
            let (_, bytes) = stretches.remove(smallest - 1);
            stretches[smallest - 1].1 += bytes;
        }
    }

    pub fn forget(&mut self, delivered: Position) {
        self.stretches.retain(|(end, _)| *end > delivered);
    }

    pub fn bytes_after(&self, delivered: Position) -> u64 {
        self.stretches.iter().filter(|(end, _)| *end > delivered).map(|(_, bytes)| bytes).sum()
    }

    /// The reason why a stream is lost when its backlog exceeds `cap`.
    pub fn overflow(cap: Size) -> String {
        format!("its backlog has passed max_backlog ({cap}), and later changes were dropped")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Lsn;

    #[test]
    fn the_estimate_is_never_too_small_and_little_too_large() {
        let mut backlog = Backlog::default();
        let at = |lsn| Position::new(1, Lsn(lsn));
        for lsn in 1..=10_000 {
            backlog.add(at(lsn), 1);
        }
        assert_eq!([0, 10_000].map(|lsn| backlog.bytes_after(at(lsn))), [10_000, 0]);
        for lsn in (0..10_000).step_by(97) {
            assert!((10_000 - lsn..10_000 - lsn + 10_000 / 8).contains(&backlog.bytes_after(at(lsn))), "{lsn}");
        }
    }
}
