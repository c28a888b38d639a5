//! A process's one budget of memory.
//!
//! Part of it is kept for what each stream needs in any case. The rest is spent on larger batches and
//! more of them. Nobody waits for memory, so a stream that is stuck with its share holds up no other:
//! those go on with smaller batches, and what they cannot take yet stays in the queue or at the source.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The program itself, its connections to the store, and what the allocator has not given back yet.
const OWN_BYTES: usize = 40_000_000;

#[derive(Clone)]
pub struct Budget {
    bytes: usize,
    kept: Arc<AtomicUsize>,
    spent: Arc<AtomicUsize>,
}

/// Bytes of the budget, which are released on drop.
pub struct Reservation {
    account: Arc<AtomicUsize>,
    bytes: usize,
}

impl Budget {
    pub const SMALLEST: usize = 64_000_000;

    pub fn new(limit: usize) -> Self {
        Self { bytes: limit.saturating_sub(OWN_BYTES), kept: Arc::default(), spent: Arc::default() }
    }

    /// What all batches together may have. Idle streams do not use what is kept for them, so they cannot take it all.
    pub fn spendable(&self) -> usize {
        self.bytes.saturating_sub(self.kept.load(Relaxed)).max(self.bytes / 4)
    }

    /// By how much the limit would be passed if every stream were busy.
    pub fn shortfall(&self) -> usize {
        (self.kept.load(Relaxed) + self.spendable()).saturating_sub(self.bytes)
    }

    pub fn is_overdrawn(&self) -> bool {
        self.spent.load(Relaxed) > self.spendable()
    }

    pub fn keep(&self, bytes: usize) -> Reservation {
        Reservation::new(&self.kept, bytes)
    }

    /// Spends what work cannot do without, whether the budget has it or not.
    pub fn take(&self, bytes: usize) -> Reservation {
        Reservation::new(&self.spent, bytes)
    }

    /// Grows what was taken to at least `bytes`, unless the budget lacks them.
    pub fn try_grow(&self, taken: &mut Reservation, bytes: usize) -> bool {
        let more = bytes.saturating_sub(taken.bytes);
        let most = self.spendable();
        let add = |spent: usize| spent.checked_add(more).filter(|sum| *sum <= most);
        let granted = more == 0 || taken.account.fetch_update(Relaxed, Relaxed, add).is_ok();
        if granted {
            taken.bytes += more;
        }
        granted
    }
}

impl Reservation {
    fn new(account: &Arc<AtomicUsize>, bytes: usize) -> Self {
        account.fetch_add(bytes, Relaxed);
        Self { account: account.clone(), bytes }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.account.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_one_takes_another_lacks_until_it_is_given_back() {
        let budget = Budget::new(OWN_BYTES + 100);
        let mut first = budget.take(10);
        let mut second = budget.take(10);
        assert!(budget.try_grow(&mut first, 90) && !budget.try_grow(&mut second, 11));
        let kept = budget.keep(50);
        assert!(budget.is_overdrawn() && budget.try_grow(&mut second, 10));
        drop(first);
        assert!(budget.try_grow(&mut second, 50) && !budget.try_grow(&mut second, 51));
        drop(kept);
        assert!(budget.try_grow(&mut second, 100));
    }

    #[test]
    fn many_streams_leave_a_quarter_to_spend_and_show_the_shortfall() {
        let budget = Budget::new(OWN_BYTES + 100);
        let _kept = budget.keep(90);
        assert_eq!((budget.spendable(), budget.shortfall()), (25, 15));
    }
}
