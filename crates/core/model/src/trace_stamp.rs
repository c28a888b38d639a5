//! How a transaction has travelled. One in each of capture's frames carries this, and stands for the others.

/// Names a span, as W3C's `traceparent` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceContext {
    pub trace: [u8; 16],
    pub span: [u8; 8],
    pub flags: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceStamp {
    /// When capture read the transaction, in microseconds since 1970.
    pub captured_at: i64,
    /// The last span that the transaction has passed.
    pub trace: Option<TraceContext>,
}

/// The time spent in each stage, in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Latency {
    pub capture: u64,
    pub queue: u64,
    pub apply: u64,
}

impl TraceStamp {
    /// The moments come from three clocks, so a step that seems to run backwards counts as none.
    pub fn latency(&self, committed_at: i64, begun_at: i64, delivered_at: i64) -> Latency {
        let between = |from: i64, to: i64| to.saturating_sub(from).max(0) as u64;
        Latency {
            capture: if committed_at == 0 { 0 } else { between(committed_at, self.captured_at) },
            queue: between(self.captured_at, begun_at),
            apply: between(begun_at, delivered_at),
        }
    }
}

impl Latency {
    pub fn stages(self) -> [(&'static str, u64); 3] {
        [("capture", self.capture), ("queue", self.queue), ("apply", self.apply)]
    }

    pub fn combined(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            capture: combine(self.capture, other.capture),
            queue: combine(self.queue, other.queue),
            apply: combine(self.apply, other.apply),
        }
    }
}
