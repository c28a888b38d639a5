//! A process's one budget of memory.
//!
//! Each worker takes the little without which it cannot move, and asks for whatever would only make
//! it faster. Nobody waits for memory, so a stream that is stuck with its share holds up no other:
//! those go on with smaller batches, and what they cannot take yet stays in the queue or at the source.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The program itself, its connections to the store, and what the allocator has not given back yet.
const OWN_BYTES: usize = 40_000_000;

#[derive(Clone)]
pub struct Budget {
    limit: usize,
    taken: Arc<AtomicUsize>,
}

/// Given back when it is dropped.
pub struct Reservation {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub const SMALLEST: usize = 64_000_000;

    pub fn new(limit: usize) -> Self {
        Self { limit: limit.saturating_sub(OWN_BYTES), taken: Arc::default() }
    }

    /// What all workers together may have.
    pub fn bytes(&self) -> usize {
        self.limit
    }

    pub fn is_overdrawn(&self) -> bool {
        self.taken.load(Relaxed) > self.limit
    }

    /// Never refused.
    pub fn take(&self, bytes: usize) -> Reservation {
        self.taken.fetch_add(bytes, Relaxed);
        Reservation { budget: self.clone(), bytes }
    }
}

impl Reservation {
    /// Grows to at least `bytes`, unless the budget lacks them.
    pub fn try_grow_to(&mut self, bytes: usize) -> bool {
        let (Budget { limit, taken }, more) = (&self.budget, bytes.saturating_sub(self.bytes));
        let granted = more == 0
            || taken.fetch_update(Relaxed, Relaxed, |taken| taken.checked_add(more).filter(|sum| sum <= limit)).is_ok();
        if granted {
            self.bytes += more;
        }
        granted
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.taken.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_one_takes_another_lacks_until_it_is_given_back() {
        let budget = Budget::new(OWN_BYTES + 100);
        let (mut first, mut second) = (budget.take(10), budget.take(10));
        assert!(first.try_grow_to(90) && !second.try_grow_to(11));
        let needed = budget.take(50);
        assert!(second.try_grow_to(10));
        drop(first);
        assert!(second.try_grow_to(50) && !second.try_grow_to(51));
        drop(needed);
        assert!(second.try_grow_to(100));
    }
}
