//! The commands that are clients of the REST API.

mod client;
mod jobs;
mod log;
mod results;
mod show;
mod watch;

use std::path::Path;

pub(crate) use client::{CallError, Client, operator};
pub(crate) use jobs::{Watcher, conclude, wait};
use millrace_api as api;
use millrace_api::{
    Checked, Conflicts, DefineOptions, Defined, Job, Passthroughs, Status, Streams, audit::AuditQuery,
    monitor::HistoryQuery,
};
use millrace_config::Definitions;
pub(crate) use show::defined as show_defined;

use crate::{
    args::{AuditArgs, ClientArgs, HistoryArgs, Operate, RemoveArgs},
    exit::{Failure, Outcome, say, say_json},
    file::DefinitionsFile,
};

pub(crate) async fn run(args: &ClientArgs, command: Operate) -> Outcome {
    let client = Client::new(args)?;
    let json = args.json;
    match command {
        Operate::Define { file, dry_run, prune } => {
            define(&client, &file, DefineOptions { dry_run, prune }, json).await
        }
        Operate::Export => {
            let definitions: Definitions = client.call(client.get("export")).await?;
            print_answer(&definitions, json, |definitions| say(definitions.to_toml().trim_end()));
            Ok(())
        }
        Operate::Log(args) => log::run(&client, args, json).await,
        Operate::Audit(AuditArgs { subject, kind, since, before, limit }) => {
            let query = AuditQuery { subject, kind, since, before, limit };
            print_answer(&client.call(client.get("audit").query(&query)).await?, json, show::audit);
            Ok(())
        }
        Operate::History(HistoryArgs { stream, since, points }) => {
            let query = HistoryQuery { stream, since, points };
            print_answer(&client.call(client.get("history").query(&query)).await?, json, show::history);
            Ok(())
        }
        Operate::Status { watch: Some(pause) } => watch::status(&client, pause, json).await,
        Operate::Status { watch: None } => {
            let status: Status = client.call(client.get("status")).await?;
            print_answer(&status, json, |status| say(show::status(status)));
            if status.streams.iter().any(|stream| stream.state.needs_operator()) {
                Err(Failure::no(""))
            } else {
                Ok(())
            }
        }
        Operate::Conflicts { stream } => {
            let conflicts: Conflicts = client.call(client.get("conflicts").query(&Streams { stream })).await?;
            print_answer(&conflicts, json, show::conflicts);
            Ok(())
        }
        Operate::Check { ignore } => {
            let ignore = ignore.iter().map(ToString::to_string).reduce(|one, other| format!("{one},{other}"));
            let checked: Checked = client.call(client.get("check").query(&api::CheckQuery { ignore })).await?;
            print_answer(&checked, json, show::checked);
            if checked.findings.iter().all(millrace_model::Finding::is_note) { Ok(()) } else { Err(Failure::no("")) }
        }
        Operate::Passthrough { stream, sql } => {
            run_and_report(
                &client,
                json,
                "passthrough",
                &format!("passed through {stream}"),
                api::PassThrough { stream, sql },
            )
            .await
        }
        Operate::Passthroughs { stream } => {
            let listed: Passthroughs = client.call(client.get("passthroughs").query(&Streams { stream })).await?;
            print_answer(&listed, json, show::passthroughs);
            Ok(())
        }
        Operate::Wait { stream, timeout } => {
            conclude(jobs::wait(&client, Streams { stream }, timeout).await?, json, "")
        }
        Operate::Pause { stream, tables } => {
            run_and_report(&client, json, "pause", &format!("paused {stream}"), api::Pause { stream, tables }).await
        }
        Operate::Resume { stream, force, after, tables } => {
            run_and_report(
                &client,
                json,
                "resume",
                &format!("resumed {stream}"),
                api::Resume { stream, force, sequence: None, after, tables },
            )
            .await
        }
        Operate::Skip { stream, sequence } => {
            run_and_report(
                &client,
                json,
                "skip",
                &format!("{stream} passes over transaction {sequence}"),
                api::Numbered { stream, sequence },
            )
            .await
        }
        Operate::Accept { stream, tables, columns } => {
            run_and_report(&client, json, "accept", "", api::Accept { stream, tables, columns }).await
        }
        Operate::Reset { stream } => {
            run_and_report(&client, json, "reset", &format!("reset {stream}"), api::Reset { stream }).await
        }
        Operate::Resend { stream, sequence } => {
            let done = format!("resent transaction {sequence} of {stream}");
            run_and_report(&client, json, "resend", &done, api::Numbered { stream, sequence }).await
        }
        Operate::Load { stream, tables, keys, filter, named, begin, done } => {
            let keys = Some(keys).filter(|keys| !keys.is_empty());
            results::load(&client, json, api::Load { stream, tables, keys, filter, named, begin, done }).await
        }
        Operate::Diff { stream, tables } => results::diff(&client, json, api::Diff { stream, tables }).await,
        Operate::Repair { stream, tables, dry_run, source } => {
            results::repair(&client, json, api::Repair { stream, tables, dry_run, source }).await
        }
        Operate::Switchover { stream, reverse, dry_run, force, timeout } => {
            let timeout = timeout.map(|timeout| timeout.as_secs_f64());
            results::switch_over(&client, json, api::SwitchOver { stream, reverse, dry_run, force, timeout }).await
        }
    }
}

pub(crate) async fn remove(args: &ClientArgs, remove: RemoveArgs) -> Outcome {
    let RemoveArgs { subscription, force, .. } = remove;
    run_and_report(
        &Client::new(args)?,
        args.json,
        "remove",
        &format!("removed {subscription}"),
        api::Remove { subscription, force },
    )
    .await
}

fn print_answer<T: serde::Serialize>(value: &T, json: bool, as_text: impl FnOnce(&T)) {
    if json { say_json(value) } else { as_text(value) }
}

async fn run_and_report(
    client: &Client,
    json: bool,
    route: &str,
    done: &str,
    request: impl serde::Serialize,
) -> Outcome {
    conclude(run_job(client, route, request).await?, json, done)
}

async fn run_job(client: &Client, route: &str, request: impl serde::Serialize) -> Outcome<Job> {
    let job: Job = client.call(client.post(route, &request)).await?;
    jobs::follow(client, job.id, None).await
}

async fn define(client: &Client, path: &Path, options: DefineOptions, json: bool) -> Outcome {
    let file = DefinitionsFile::read(path)?;
    let defined: Defined =
        client.call(client.post("define", &file.definitions).query(&options)).await.map_err(|error| match error {
            CallError::Refused(problem) => file.blame(*problem),
            unavailable => unavailable.into(),
        })?;
    print_answer(&defined, json, |defined| show::defined(defined, options.dry_run));
    if let Some(removal) = defined.job {
        conclude(jobs::follow(client, removal, None).await?, false, "")?;
    }
    if options.dry_run && !defined.findings.is_empty() { Err(Failure::no("")) } else { Ok(()) }
}
