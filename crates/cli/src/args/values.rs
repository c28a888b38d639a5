//! Reads the values of flags.

use std::time::Duration;

use millrace_api::audit::AuditKind;
use millrace_model::{Budget, rule::Ddl};

/// A bare number is seconds. A duration is capped at a century, so that adding it to a time cannot overflow.
pub(super) fn duration(text: &str) -> Result<Duration, &'static str> {
    const A_CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    let seconds = text.parse::<f64>().ok().filter(|seconds| *seconds >= 0.0);
    let bare = seconds.map(|seconds| Duration::from_secs_f64(seconds.min(A_CENTURY.as_secs_f64())));
    let duration = bare.or_else(|| humantime::parse_duration(text).ok()).map(|duration| duration.min(A_CENTURY));
    duration.ok_or("write a number of seconds, or a duration such as 30s, 5m or 7d")
}

/// A key of one column may be just its value.
pub(super) fn key(text: &str) -> Result<serde_json::Value, &'static str> {
    let value = |text: &str| text.parse().map_or_else(|_| text.into(), serde_json::Value::Bool);
    if text.starts_with('{') {
        return serde_json::from_str(text).map_err(|_| r#"write a key as id=7, or as JSON such as {"id":7}"#);
    }
    let pairs = text
        .split(',')
        .map(|pair| pair.split_once('=').map(|(name, literal)| (name.trim().to_owned(), value(literal))));
    Ok(pairs.collect::<Option<serde_json::Map<_, _>>>().map_or_else(|| value(text), Into::into))
}

pub(super) fn ddl(text: &str) -> Result<Ddl, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "write apply, keep, ignore or stop")
}

pub(super) fn memory_limit(text: &str) -> Result<Budget, String> {
    let bytes = size(text).ok().and_then(|bytes| usize::try_from(bytes).ok());
    let wrong =
        || format!("write a size with its unit, such as 200MB or 1GiB, of at least {}MB", Budget::SMALLEST / 1_000_000);
    bytes.filter(|bytes| *bytes >= Budget::SMALLEST).map(Budget::new).ok_or_else(wrong)
}

pub(super) fn topic_prefix(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let valid = (1..=63).contains(&text.len()) && text.chars().all(allowed);
    valid.then(|| text.to_owned()).ok_or("a prefix has 1 to 63 of the characters a-z, A-Z, 0-9, ., _ and -")
}

pub(super) fn period(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|period| period.as_secs() >= 1).ok_or("write 1s or more")
}

pub(super) fn size(text: &str) -> Result<u64, &'static str> {
    text.trim().parse::<bytesize::ByteSize>().map(|size| size.0).map_err(|_| "write a size such as 500MB")
}

pub(super) fn kind(text: &str) -> Result<AuditKind, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "write state, definition, command, alert or transaction")
}

#[cfg(test)]
mod tests {
    use super::duration;

    #[test]
    fn seconds_and_units_give_the_same_duration() {
        for [bare, worded] in [["300", "5m"], ["0.5", "500ms"], ["63072000", "730d"], ["inf", "200y"]] {
            assert_eq!(duration(bare).unwrap(), duration(worded).unwrap());
        }
        assert!(["-1", "nan", "soon", ""].into_iter().all(|text| duration(text).is_err()));
    }
}
