//! The clock, and moments as operators read and write them: in microseconds since 1970.

use millrace_types::value::time::{DAY, days, parse_moment, show_moment};

pub fn now() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

/// The moment in RFC 3339 format.
pub fn rfc3339(moment: i64) -> String {
    show_moment(moment.into(), Some("Z")).replacen(' ', "T", 1)
}

/// A moment as operators give it: a time, which is in UTC unless it says otherwise, or how long ago it was.
pub fn parse_when(text: &str, now: i64) -> Option<i64> {
    let moment = match humantime::parse_duration(text.trim().trim_end_matches("ago")) {
        Ok(ago) => i128::from(now) - ago.as_micros() as i128,
        Err(_) => parse_moment(text.trim()).map(|(date, time, offset)| date + time - offset)?,
    };
    Some(moment.clamp(0, i128::from(days(9999, 1, 1)) * DAY) as i64)
}
