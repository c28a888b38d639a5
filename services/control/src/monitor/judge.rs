//! Turns one poll of the streams into samples, audit events and alerts. No I/O.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use millrace_api::{
    SourceStatus, State,
    audit::{AuditEvent, AuditKind},
    monitor::{Alert, Threshold},
};
use millrace_model::{Id, report::Totals, settings::Size, time::rfc3339};
use millrace_store::{NewSample, Round};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) const CONFLICT_WINDOW: Duration = Duration::from_secs(300);

/// `None` turns an alert off.
pub struct Thresholds {
    pub lag: Option<Duration>,
    pub retained_wal: Option<u64>,
    pub conflicts: Option<u64>,
}

pub(crate) struct ObservedStream {
    pub id: Id,
    pub name: String,
    pub source: String,
    pub state: State,
    pub apply_state: State,
    pub cause: Option<String>,
    pub lag_seconds: Option<f64>,
    pub backlog_bytes: u64,
    pub totals: Totals,
}

pub(crate) struct Observation {
    pub now: i64,
    pub streams: Vec<ObservedStream>,
    pub sources: Vec<SourceStatus>,
    /// Counted only when a sample is due.
    pub conflicts: Option<HashMap<Id, u64>>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Memory {
    sampled_at: i64,
    streams: BTreeMap<Id, Known>,
    pub alerts: Vec<Alert>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Known {
    /// The stream's totals at its last sample, or when it was first seen.
    totals: Totals,
    since: i64,
    /// The stream's state, if that is not what apply has recorded.
    outer_state: Option<State>,
    unread_since: Option<i64>,
}

enum Verdict {
    Fires(String),
    /// Unknown, or near its threshold, where it would otherwise flap.
    Stays,
    Clear,
}

fn against(value: Option<f64>, threshold: Option<f64>, message: impl FnOnce(f64) -> String) -> Verdict {
    match (value, threshold) {
        (Some(value), Some(threshold)) if value > threshold => Verdict::Fires(message(value)),
        (value, Some(threshold)) if value.is_none_or(|value| value > threshold / 2.0) => Verdict::Stays,
        _ => Verdict::Clear,
    }
}

fn seconds(from: i64, to: i64) -> f64 {
    (to - from) as f64 / 1e6
}

impl Memory {
    /// Polls are a second apart, so one that comes a little early counts.
    pub(crate) fn is_due(&self, now: i64, interval: Duration) -> bool {
        seconds(self.sampled_at, now).abs() >= interval.as_secs_f64() - 0.2
    }

    pub(crate) fn after(&self, observation: &Observation, is_due: bool, thresholds: &Thresholds) -> (Memory, Round) {
        let is_sampled = is_due && !observation.streams.is_empty();
        let mut next =
            Memory { sampled_at: if is_sampled { observation.now } else { self.sampled_at }, ..Memory::default() };
        let mut round = Round::default();
        for observed in &observation.streams {
            let first = || Known { totals: observed.totals, since: observation.now, ..Known::default() };
            let mut known = self.streams.get(&observed.id).cloned().unwrap_or_else(first);
            if is_sampled && observation.now > known.since {
                round.samples.push(sample(observed, &known, observation));
                known.totals = observed.totals;
                known.since = observation.now;
            }
            let outer = Some(observed.state).filter(|state| *state != observed.apply_state);
            if std::mem::replace(&mut known.outer_state, outer) != outer {
                let cause = observed.cause.clone().unwrap_or_default();
                let event = AuditEvent::new(AuditKind::State, "control", observed.state, &observed.name, cause);
                round.events.push((Some(observed.id.clone()), event));
            }
            known.unread_since = observed.lag_seconds.is_none().then(|| known.unread_since.unwrap_or(observation.now));
            next.streams.insert(observed.id.clone(), known);
        }
        for (threshold, subject, verdict) in next.verdicts(observation, thresholds) {
            let old = self.alert(threshold, &subject).cloned();
            next.alerts.extend(match verdict {
                Verdict::Fires(message) => {
                    let since = old.map_or_else(|| rfc3339(observation.now), |old| old.since);
                    Some(Alert { alert: threshold, subject, message, since })
                }
                Verdict::Stays => old,
                Verdict::Clear => None,
            });
        }
        for over in self.alerts.iter().filter(|old| next.alert(old.alert, &old.subject).is_none()) {
            announce("resolved", over, observation.now, &mut round);
        }
        // A figure changes all the time, but a new cause of a stop is announced again.
        let is_known = |new: &Alert| {
            self.alert(new.alert, &new.subject).is_some_and(|old| old == new || new.alert != Threshold::Stopped)
        };
        for new in &next.alerts {
            if !is_known(new) {
                announce("firing", new, observation.now, &mut round);
            }
        }
        (next, round)
    }

    fn alert(&self, threshold: Threshold, subject: &str) -> Option<&Alert> {
        self.alerts.iter().find(|alert| alert.alert == threshold && alert.subject == subject)
    }

    fn verdicts(&self, observation: &Observation, thresholds: &Thresholds) -> Vec<(Threshold, String, Verdict)> {
        let mut verdicts = Vec::new();
        for ObservedStream { id, name, state, cause, lag_seconds, .. } in &observation.streams {
            let cause = cause.as_deref().unwrap_or("see `millrace status`");
            let stopped = if state.needs_operator() {
                Verdict::Fires(format!("{name} is {state}: {cause}"))
            } else {
                Verdict::Clear
            };
            let longest = thresholds.lag.map(|lag| lag.as_secs_f64());
            let unread = self.streams[id].unread_since.map(|since| seconds(since, observation.now));
            let lag = match lag_seconds {
                Some(_) => {
                    against(*lag_seconds, longest, |lag| format!("{name} is {lag:.0} s behind, and {state}: {cause}"))
                }
                None => against(unread.filter(|unread| Some(*unread) > longest), longest, |unread| {
                    format!("the source of {name} has not been read for {unread:.0} s: {cause}")
                }),
            };
            let count = observation.conflicts.as_ref().map(|all| all.get(id).copied().unwrap_or(0) as f64);
            let conflicts = against(count, thresholds.conflicts.map(|least| least as f64 - 0.5), |count| {
                format!(
                    "{name} has met conflicts, {count} in the last 5 minutes. `millrace conflicts {name}` lists them."
                )
            });
            let stream_verdicts =
                [(Threshold::Stopped, stopped), (Threshold::Lag, lag), (Threshold::Conflicts, conflicts)];
            verdicts.extend(stream_verdicts.map(|(threshold, verdict)| (threshold, name.clone(), verdict)));
        }
        for SourceStatus { source, retained_wal_bytes } in &observation.sources {
            let [retained, most] =
                [*retained_wal_bytes, thresholds.retained_wal].map(|bytes| bytes.map(|bytes| bytes as f64));
            let verdict = against(retained, most, |bytes| {
                format!(
                    "source {source} retains {} of WAL for Millrace. `millrace check` tells why.",
                    Size(bytes as u64)
                )
            });
            verdicts.push((Threshold::HeldLog, format!("source {source}"), verdict));
        }
        verdicts
    }
}

fn sample(observed: &ObservedStream, known: &Known, observation: &Observation) -> NewSample {
    NewSample {
        stream: observed.id.clone(),
        seconds: seconds(known.since, observation.now),
        state: observed.state,
        lag_seconds: observed.lag_seconds,
        backlog_bytes: observed.backlog_bytes,
        retained_wal_bytes: observation
            .sources
            .iter()
            .find(|status| status.source == observed.source)
            .and_then(|status| status.retained_wal_bytes),
        totals: observed.totals.since(known.totals),
    }
}

fn announce(status: &str, alert: &Alert, now: i64, round: &mut Round) {
    let mut body = json!(alert);
    let words = if status == "firing" { alert.message.clone() } else { format!("No longer so: {}", alert.message) };
    let event = AuditEvent::new(AuditKind::Alert, "control", status, &alert.subject, &*words);
    round.events.push((None, AuditEvent { data: Some(body.clone()), ..event }));
    // Chat services show `text`, and take these three for markup.
    let text = words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    body["status"] = status.into();
    body["at"] = rfc3339(now).into();
    body["text"] = format!("Millrace: {text}").into();
    round.calls.push(body);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the webhook is told at each of these lags, which are 10 seconds apart.
    fn told(lags: &[Option<f64>]) -> Vec<String> {
        let thresholds = Thresholds { lag: Some(Duration::from_secs(15)), retained_wal: None, conflicts: None };
        let id = Id::random();
        let mut memory = Memory::default();
        let look = |(lag, step): (&Option<f64>, i64)| {
            let observed = ObservedStream {
                id: id.clone(),
                name: "a/b".into(),
                source: "s".into(),
                state: State::Live,
                apply_state: State::Live,
                cause: None,
                lag_seconds: *lag,
                backlog_bytes: 0,
                totals: Totals::default(),
            };
            let observation =
                Observation { now: step * 10_000_000, streams: vec![observed], sources: Vec::new(), conflicts: None };
            let round;
            (memory, round) = memory.after(&observation, true, &thresholds);
            round.calls.iter().filter_map(|call| call["status"].as_str()).collect()
        };
        lags.iter().zip(1..).map(look).collect()
    }

    #[test]
    fn a_lag_that_hovers_at_its_threshold_fires_once() {
        let lags = [1.0, 16.0, 14.0, 17.0, 7.0, 14.0].map(Some);
        assert_eq!(told(&lags), ["", "firing", "", "", "resolved", ""]);
    }

    #[test]
    fn a_source_that_is_not_read_counts_as_lag() {
        assert_eq!(told(&[None, None, None, None, Some(0.0)]), ["", "", "firing", "", "resolved"]);
        assert_eq!(told(&[Some(20.0), None, Some(0.0)]), ["firing", "", "resolved"]);
    }
}
