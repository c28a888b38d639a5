use std::time::Duration;

/// The time between looks at something that is usually quick, and sometimes takes long.
#[derive(Clone, Copy)]
pub struct Pause {
    next: Duration,
    longest: Duration,
}

impl Pause {
    pub const fn from_millis(first: u64, longest: u64) -> Self {
        Self { next: Duration::from_millis(first), longest: Duration::from_millis(longest) }
    }

    /// Each is a quarter longer than the last.
    pub fn take(&mut self) -> Duration {
        let now = self.next;
        self.next = (now + now / 4).min(self.longest);
        now
    }
}
