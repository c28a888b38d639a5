//! Formats the API's responses as text.

use millrace_api::{
    Checked, ConflictEntry, Conflicts, Defined, PassthroughEntry, Passthroughs, State, Status, StreamStatus,
    audit::{Audit, AuditEntry, AuditEvent},
    monitor::{History, Threshold},
};
use millrace_model::{printable, settings::Size};

use crate::exit::{remark, say};

pub(crate) fn status(status: &Status) -> String {
    let mut lines: Vec<String> = Vec::new();
    let width = status.streams.iter().map(|stream| stream.name().len()).max().unwrap_or(0).max("STREAM".len());
    match status.streams.is_empty() {
        true => lines.push("There are no streams.".into()),
        false => lines.push(format!("{:width$}  {:8}  {:>10}  {:>9}", "STREAM", "STATE", "SEQUENCE", "LAG")),
    }
    for stream in &status.streams {
        let StreamStatus { state, sequence, error, waiting_for, load, .. } = stream;
        let lag = stream.lag_seconds.map_or("unknown".into(), |lag| format!("{lag:.1} s"));
        let waiting = waiting_for.as_ref().map(|what| format!("waiting for {what}"));
        let progress = load.as_ref().map(ToString::to_string).or(stream.dry_run.map(|counts| counts.to_string()));
        let detail = error
            .clone()
            .or(waiting)
            .or(progress)
            .or(stream.after.as_ref().map(|after| format!("drops all changes up to {after} (resume --after)")))
            .or((*state == State::Live && !stream.complete).then(|| "its copy is incomplete".into()))
            .or(stream.mailbox.as_ref().map(ToString::to_string))
            .unwrap_or_default();
        lines
            .push(format!("{:width$}  {state:8}  {sequence:>10}  {lag:>9}  {detail}", stream.name()).trim_end().into());
    }
    for stream in &status.streams {
        lines.extend(stream.findings.iter().map(|finding| finding.clone().about(stream.name()).line()));
    }
    for line in &status.removing {
        lines.push(format!("removing {line}"));
    }
    // A stopped stream already has a line above.
    let alerts = status.alerts.iter().filter(|alert| alert.alert != Threshold::Stopped);
    lines.extend(alerts.map(|alert| format!("alert: {}", alert.message)));
    lines.join("\n")
}

pub(crate) fn defined(defined: &Defined, dry_run: bool) {
    for change in &defined.changes {
        say(change);
    }
    if defined.changes.is_empty() {
        say("No definition changes.");
    }
    if !defined.source_changes.is_empty() {
        say(if dry_run { "Millrace would:" } else { "Millrace will:" });
        for change in &defined.source_changes {
            say(format!("  {change}"));
        }
    }
    if !defined.removals.is_empty() {
        say(if dry_run { "These would go:" } else { "These go:" });
        for removal in &defined.removals {
            say(format!("  {removal}"));
        }
    }
    for finding in &defined.findings {
        say(format!("finding: {finding}"));
    }
    for note in &defined.notes {
        say(format!("note: {note}"));
    }
    if dry_run {
        say("This was a dry run: nothing was stored or changed.");
    }
}

pub(crate) fn conflicts(listed: &Conflicts) {
    for ConflictEntry { subscription, destination, recorded_at, record } in &listed.conflicts {
        let what =
            record.conflict.as_ref().map_or("the whole transaction".into(), |conflict| printable(&conflict.describe()));
        let resolution = format!("{:?}", record.resolution).to_lowercase();
        let uploading = record.conflict.as_ref().and_then(|conflict| conflict.uploading.as_ref());
        let which =
            uploading.map_or(format!("transaction {}", record.sequence), |_| format!("change {}", record.change));
        say(format!("{recorded_at}  {subscription}/{destination}  {which}  {resolution}: {what}"));
    }
    match listed.total {
        0 => say("There are no conflicts."),
        total if total > listed.conflicts.len() as u64 => {
            say(format!("These are the newest {} of {total}.", listed.conflicts.len()))
        }
        _ => {}
    }
}

pub(crate) fn checked(checked: &Checked) {
    for finding in &checked.findings {
        say(finding.line());
    }
    if checked.findings.is_empty() {
        say("There are no findings.");
    }
}

pub(crate) fn passthroughs(listed: &Passthroughs) {
    for PassthroughEntry { subscription, destination, requested_at, sql, outcome } in &listed.passthroughs {
        let state = outcome.as_ref().map_or("on its way".into(), |outcome| {
            format!("{} as transaction {}", if outcome.skipped { "skipped" } else { "ran" }, outcome.sequence)
        });
        say(format!("{requested_at}  {subscription}/{destination}  {state}: {}", printable(sql)));
    }
    if listed.passthroughs.is_empty() {
        say("No SQL has been passed through.");
    }
}

pub(crate) fn audit(audit: &Audit) {
    for AuditEntry { id, at, event } in &audit.entries {
        let AuditEvent { actor, action, subject, detail, .. } = event;
        let sequence =
            event.sequence.filter(|_| event.position.is_some()).map(|sequence| format!("transaction {sequence} "));
        let position = event.position.as_ref().map(|position| format!("at {position}: "));
        let kind = format!("{:?}", event.kind).to_lowercase();
        let place = sequence.into_iter().chain(position).collect::<String>();
        say(printable(format!("{id:>6}  {at}  {kind:11}  {subject}  {action} ({actor})  {place}{detail}").trim_end()));
    }
    match audit.entries.first() {
        None => say("There are no such entries."),
        Some(first) if audit.more => remark(format!("There are older entries; --before {} shows them.", first.id)),
        Some(_) => {}
    }
}

pub(crate) fn history(history: &History) {
    let width = history.samples.iter().map(|sample| sample.stream.len()).max().unwrap_or(0).max("STREAM".len());
    let line = |stream: &str, at: &str, state: &str, figures: [String; 7]| {
        say(format!(
            "{stream:width$}  {at:19.19}  {state:8}{}",
            figures.map(|figure| format!("{figure:>12}")).concat()
        ));
    };
    if history.samples.is_empty() {
        return say("There are no samples of that time.");
    }
    let headings = ["TXNS/S", "CHANGES/S", "LAG S", "CAPTURE MS", "QUEUE MS", "APPLY MS", "WAL KEPT"];
    line("STREAM", "TIME (UTC)", "STATE", headings.map(String::from));
    for sample in &history.samples {
        let number = |value: Option<f64>, scale: f64| value.map_or("-".into(), |value| format!("{:.1}", value * scale));
        let figures = [
            number(Some(sample.transactions_per_second), 1.0),
            number(Some(sample.changes_per_second), 1.0),
            number(sample.lag_seconds, 1.0),
            number(sample.capture_seconds, 1000.0),
            number(sample.queue_seconds, 1000.0),
            number(sample.apply_seconds, 1000.0),
            sample.retained_wal_bytes.map_or("-".into(), |bytes| Size(bytes).to_string()),
        ];
        line(&sample.stream, &sample.at, &sample.state.to_string(), figures);
    }
}
