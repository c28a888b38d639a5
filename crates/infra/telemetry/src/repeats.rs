//! Keeps a warning that comes again and again from flooding the log.

use std::{
    collections::HashMap,
    fmt,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    registry::LookupSpan,
};

const WINDOW: Duration = Duration::from_secs(60);
const MOST_IN_WINDOW: u64 = 5;
const MOST_KINDS: usize = 2000;

#[derive(Default)]
struct Counts(HashMap<String, (Instant, u64)>);

impl Counts {
    /// `None` if the line is to be left out; otherwise how many like it have been.
    fn admit(&mut self, line: &str, now: Instant) -> Option<u64> {
        if self.0.len() >= MOST_KINDS {
            self.0.clear();
        }
        // Lines are alike if they differ only in numbers, positions and times.
        let words = line.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c));
        let kind = words.filter(|word| !word.starts_with(|c: char| c.is_ascii_digit()) && !is_position(word)).collect();
        let (since, count) = self.0.entry(kind).or_insert((now, 0));
        let mut left_out = 0;
        if now - *since >= WINDOW {
            left_out = count.saturating_sub(MOST_IN_WINDOW);
            *since = now;
            *count = 0;
        }
        *count += 1;
        (*count <= MOST_IN_WINDOW).then_some(left_out)
    }
}

fn is_position(word: &str) -> bool {
    word.len() > 2 && word.chars().all(|c| matches!(c, '0'..='9' | 'A'..='F'))
}

pub(crate) struct Limited<F> {
    format: F,
    /// Adds to a line how many like it were left out.
    note: fn(&str, u64) -> String,
    counts: Mutex<Counts>,
}

impl<F> Limited<F> {
    pub(crate) fn new(format: F, note: fn(&str, u64) -> String) -> Self {
        Self { format, note, counts: Mutex::default() }
    }
}

impl<S, N, F> FormatEvent<S, N> for Limited<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        if *event.metadata().level() > Level::WARN {
            return self.format.format_event(context, writer, event);
        }
        let mut line = String::new();
        self.format.format_event(context, Writer::new(&mut line), event)?;
        match self.counts.lock().unwrap_or_else(PoisonError::into_inner).admit(&line, Instant::now()) {
            None => Ok(()),
            Some(0) => self.format.format_event(context, writer, event),
            Some(left_out) => writeln!(writer, "{}", (self.note)(line.trim_end(), left_out)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_that_differ_in_numbers_alone_share_a_limit_and_are_counted() {
        let mut counts = Counts::default();
        let start = Instant::now();
        let mut admit = |line: String, seconds| counts.admit(&line, start + Duration::from_secs(seconds));
        let shown = (0..100).filter_map(|n| admit(format!("s1/to: transaction {n} at 0/A{n}FF failed"), 1)).count();
        assert_eq!((shown, admit("s2/to: transaction 1 at 0/A1FF failed".into(), 2)), (5, Some(0)));
        assert_eq!(admit("s1/to: transaction 7 at 0/16B3748 failed".into(), 61), Some(95));
    }
}
