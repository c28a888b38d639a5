use std::time::Duration;

/// The delay between polls of something that is usually quick, and sometimes takes long.
#[derive(Clone, Copy)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub const fn from_millis(first: u64, longest: u64) -> Self {
        Self { next: Duration::from_millis(first), longest: Duration::from_millis(longest) }
    }

    /// Returns the next delay. Each is a quarter longer than the last.
    pub fn take(&mut self) -> Duration {
        let now = self.next;
        self.next = (now + now / 4).min(self.longest);
        now
    }
}
