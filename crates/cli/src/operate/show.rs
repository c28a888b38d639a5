//! Answers as text.

use millrace_model::{
    api::{Checked, ConflictEntry, Conflicts, Defined, PassthroughEntry, Passthroughs, Status, StreamStatus},
    printable,
};

use crate::exit::say;

pub fn status(status: &Status) {
    let width = status.streams.iter().map(|stream| stream.name().len()).max().unwrap_or(0).max("STREAM".len());
    match status.streams.is_empty() {
        true => say("There are no streams."),
        false => say(format!("{:width$}  {:8}  {:>10}  {:>9}", "STREAM", "STATE", "SEQUENCE", "LAG")),
    }
    for stream in &status.streams {
        let StreamStatus { state, sequence, error, waiting_for, load, .. } = stream;
        let lag = stream.lag_seconds.map_or("unknown".into(), |lag| format!("{lag:.1} s"));
        let waiting = waiting_for.as_ref().map(|what| format!("waiting for {what}"));
        let progress = load.as_ref().map(ToString::to_string).or(stream.dry_run.map(|counts| counts.to_string()));
        let detail = error.clone().or(waiting).or(progress).unwrap_or_default();
        say(format!("{:width$}  {state:8}  {sequence:>10}  {lag:>9}  {detail}", stream.name()).trim_end());
    }
    for stream in &status.streams {
        stream.warnings.iter().for_each(|warning| say(format!("warning: {}: {warning}", stream.name())));
    }
    status.removing.iter().for_each(|line| say(format!("removing {line}")));
}

pub fn defined(defined: &Defined, dry_run: bool) {
    defined.changes.iter().for_each(say);
    if defined.changes.is_empty() {
        say("No definition changes.");
    }
    if !defined.source_changes.is_empty() {
        say(if dry_run { "Millrace would:" } else { "Millrace will:" });
        defined.source_changes.iter().for_each(|change| say(format!("  {change}")));
    }
    defined.findings.iter().for_each(|finding| say(format!("finding: {finding}")));
    defined.notes.iter().for_each(|note| say(format!("note: {note}")));
    if dry_run {
        say("This was a dry run: nothing was stored or changed.");
    }
}

pub fn conflicts(listed: &Conflicts) {
    for ConflictEntry { subscription, destination, recorded_at, record } in &listed.conflicts {
        let what =
            record.conflict.as_ref().map_or("the whole transaction".into(), |conflict| printable(&conflict.describe()));
        let resolution = format!("{:?}", record.resolution).to_lowercase();
        say(format!(
            "{recorded_at}  {subscription}/{destination}  transaction {}  {resolution}: {what}",
            record.sequence
        ));
    }
    match listed.total {
        0 => say("There are no conflicts."),
        total if total > listed.conflicts.len() as u64 => {
            say(format!("These are the newest {} of {total}.", listed.conflicts.len()))
        }
        _ => {}
    }
}

pub fn checked(checked: &Checked) {
    checked.findings.iter().for_each(|finding| say(format!("finding: {finding}")));
    if checked.findings.is_empty() {
        say("There are no findings.");
    }
}

pub fn passthroughs(listed: &Passthroughs) {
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
