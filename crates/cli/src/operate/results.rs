//! The commands whose jobs have a result to show.

use millrace_api::{Diff, Job, JobState, Load, Repair, SwitchOver};
use millrace_model::{
    Finding,
    compare::{Compared, Difference},
    printable,
};
use serde_json::{Map, Value as Json};

use super::{client::Client, conclude, run_job};
use crate::exit::{Failure, Outcome, remark, say};

fn values(row: &Map<String, Json>, is_shown: impl Fn(&String) -> bool) -> String {
    row.iter()
        .filter(|(name, _)| is_shown(name))
        .map(|(name, value)| format!("{name}={value}"))
        .collect::<Vec<_>>()
        .join(", ")
}

fn line(Difference { stream, table, op, key, source, destination }: &Difference) -> String {
    let detail = match (source, destination) {
        (Some(source), Some(destination)) if source == destination => {
            "its values read the same, but the destination stores one as another type".into()
        }
        (Some(source), Some(destination)) => {
            let differs = |name: &String| source.get(name) != destination.get(name);
            format!("{}, and not {}", values(source, differs), values(destination, differs))
        }
        _ => source.iter().chain(destination).map(|row| values(row, |name| !key.contains_key(name))).collect(),
    };
    printable(format!("{stream}  {op}  {table}  ({})  {detail}", values(key, |_| true)).trim_end())
}

/// One line for each result that is not a row difference.
fn objects(compared: &Compared) -> Vec<String> {
    let repaired = compared.repaired.iter().map(|object| format!("{}  repaired  {object}", object.stream));
    let schema = compared.schema.iter().map(|object| format!("{}  schema  {object}", object.stream));
    let unrepaired = compared.unrepaired.iter().map(|counts| {
        format!("{}  generated  {}: {} rows still differ, since the destination computes other values. Make its functions and its locale as at the source, and repair again", counts.stream, counts.table, counts.total())
    });
    let not_compared = compared
        .not_compared
        .iter()
        .map(|skipped| format!("{}  not compared  {}: {}", skipped.stream, skipped.table, skipped.reason));
    let findings = compared.findings.iter().map(Finding::line);
    findings.chain(repaired).chain(schema).chain(unrepaired).chain(not_compared).map(|line| printable(&line)).collect()
}

fn summary(compared: &Compared, verb: &str) -> String {
    let mut lines = objects(compared);
    let is_equal = compared.is_equal(false) && compared.repaired.is_empty();
    if compared.total > 0 || is_equal {
        lines.push(rows_summary(compared, verb));
    } else {
        lines.push("No rows differ in the tables that were compared.".into());
    }
    let counts = [
        (compared.repaired.len(), "Objects repaired"),
        (compared.schema.len(), "Objects that differ"),
        (compared.not_compared.len(), "Not compared"),
    ];
    lines.extend(counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{what}: {count}.")));
    lines.join("\n")
}

fn rows_summary(compared: &Compared, verb: &str) -> String {
    let tables = compared.tables.iter().map(|counts| printable(&format!("{}  {counts}", counts.stream)) + "\n");
    let listed = compared.differences.len() as u64;
    tables.collect::<String>()
        + &match compared.total {
            0 => "There are no differences.".into(),
            total if total > listed && verb == "differ" => {
                format!("{total} rows {verb}; the first {listed} are listed.")
            }
            1 if verb == "differ" => "1 row differs.".into(),
            total => format!("{total} rows {verb}."),
        }
}

/// Exits with status 1 if the job has found differences and left them.
fn conclude_found(job: Job, json: bool, show: impl Fn(&Compared)) -> Outcome {
    let compared = job.result.compared.clone().unwrap_or_default();
    if job.state == JobState::Done && !json {
        show(&compared);
    }
    conclude(job, json, "")?;
    if compared.is_equal(false) { Ok(()) } else { Err(Failure::no("")) }
}

pub(crate) async fn diff(client: &Client, json: bool, request: Diff) -> Outcome {
    conclude_found(run_job(client, "diff", request).await?, json, |compared| {
        for difference in &compared.differences {
            say(line(difference));
        }
        say(summary(compared, "differ"));
    })
}

pub(crate) async fn repair(client: &Client, json: bool, request: Repair) -> Outcome {
    let dry_run = request.dry_run;
    let job = run_job(client, "repair", request).await?;
    let compared = job.result.compared.as_ref().filter(|_| !json);
    if let Some(compared) = compared.filter(|_| dry_run) {
        if let Some(sql) = &compared.sql {
            say(sql.trim_end());
        }
        remark(summary(compared, "differ"));
    }
    if let Some(spared @ 1..) = compared.map(|compared| compared.spared) {
        remark(format!(
            "{spared} rows were written meanwhile, and have been left alone. `millrace diff` shows whether they still differ."
        ));
    }
    let done =
        compared.filter(|_| !dry_run).map(|compared| summary(compared, "have been repaired")).unwrap_or_default();
    let is_repaired = dry_run || job.result.compared.as_ref().is_none_or(|compared| compared.is_equal(true));
    conclude(job, json, &done)?;
    if is_repaired { Ok(()) } else { Err(Failure::no("")) }
}

pub(crate) async fn load(client: &Client, json: bool, request: Load) -> Outcome {
    let stream = request.stream.clone();
    let job = run_job(client, "load", request).await?;
    let done = match (&job.result.snapshot, &job.result.compared) {
        (Some(snapshot), _) => {
            if !json {
                remark(format!(
                    "Copy the tables now, as with pg_dump --snapshot={snapshot} --table='public.*' --no-publications, \
                     and then run `millrace load {stream} --done`."
                ));
            }
            snapshot.clone()
        }
        (_, Some(compared)) => summary(compared, "have been loaded"),
        _ => format!("loading {stream}"),
    };
    conclude(job, json, &done)
}

pub(crate) async fn switch_over(client: &Client, json: bool, request: SwitchOver) -> Outcome {
    let stream = request.stream.clone();
    let dry_run = request.dry_run;
    let job = run_job(client, "switchover", request).await?;
    if dry_run {
        return conclude(
            job,
            json,
            &format!("Nothing stands in the way of switching {stream} over. This was a dry run."),
        );
    }
    let back = job
        .result
        .reverse
        .as_ref()
        .map(|back| format!("\n{back} keeps the old source up to date; switch that over to go back."));
    let seconds = job.result.blocked_seconds.unwrap_or_default();
    let done = format!(
        "switched over {stream}: write to its destination now. Writes were blocked for {seconds:.1} s.{}",
        back.unwrap_or_default()
    );
    conclude(job, json, &done)
}
