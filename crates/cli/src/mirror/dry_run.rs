//! `millrace mirror --dry-run`: every check at both ends, with no store, queue or port of its own.

use millrace_api::Defined;
use millrace_config::{Definitions, Destination};
use millrace_connector::Preflight;
use millrace_model::{Code, Finding, Id, Installation};
use millrace_store::{Plan, Store};

use super::{SOURCE, Setup, definitions, read_setup, store_url};
use crate::{
    args::MirrorArgs,
    connectors,
    exit::{Failure, Outcome, say_json},
    operate::show_defined,
    serve::backends::endpoint,
};

pub(crate) async fn dry_run(args: MirrorArgs, json: bool) -> Outcome {
    let Setup { target, secrets, .. } = read_setup(&args)?;
    let (url, store_name) = store_url(&args);
    if !target.is_database() && target.kind() != Some(millrace_model::UrlKind::Null) {
        endpoint(&args.target_url, super::TARGET, &secrets)?;
    }
    let mut stored = Definitions::default();
    let mut plan = Plan::default();
    let mut installation = Installation(Id::random());
    // A store that cannot be reached is a finding below.
    let store = Store::peek(&endpoint(url, store_name, &secrets)?).await.unwrap_or_default();
    if let Some(store) = &store {
        stored = store.definitions().await?;
        plan = store.plan().await?;
        installation = store.installation.clone();
    }
    let merged = stored.merged(definitions(&args, &stored)?, false).map_err(millrace_control::Error::from)?;
    let connectors = connectors::without_store(&secrets, &args.runtime.files.files_dir);
    let mut findings: Vec<Finding> = Vec::new();
    if let Some((store, capture)) = store.as_ref().zip(plan.capture_of(SOURCE)) {
        let refusal = super::refuse_other_source(store, capture, &merged.sources[SOURCE], &connectors).await.err();
        findings
            .extend(refusal.map(|failure| Code::SourceUnusable.finding(failure.message.trim_start_matches("error: "))));
    }

    let source_preflight = millrace_control::inquiry(&merged, &plan, &installation, &SOURCE.to_owned())
        .expect("the mirror uses its source");
    let inspection = millrace_capture::inspect(&source_preflight, &connectors).await;
    findings.extend(inspection.fault.iter().map(|fault| Code::SourceUnusable.finding(fault).about(SOURCE)));
    findings.extend(inspection.findings.iter().map(|entry| entry.finding.clone().about(SOURCE)));
    let mut planned = millrace_control::preflights(&merged, &plan, SOURCE, &inspection);
    if args.runtime.store.is_some() && store.is_none() {
        let settings = Destination::new(super::parse_url(url, store_name)?);
        planned.push((store_name.into(), Preflight::of_connection(store_name, settings)));
    }
    for (name, preflight) in &planned {
        let found = millrace_apply::preflight(preflight, installation.0.clone(), &connectors).await;
        findings.extend(found.into_iter().map(|finding| finding.about(name)));
    }

    let (notes, findings): (Vec<_>, Vec<_>) = findings.into_iter().partition(Finding::is_note);
    // Risks do not block a first run, and `check` lists them afterwards.
    let notes = notes.into_iter().chain(inspection.risks.into_iter().map(|risk| risk.about(SOURCE)));
    let defined = Defined {
        changes: stored.differences(&merged),
        source_changes: inspection.changes.iter().map(|change| format!("{SOURCE}: {change}")).collect(),
        findings: findings.iter().map(ToString::to_string).collect(),
        notes: notes.map(|note| note.message).collect(),
        ..Defined::default()
    };
    if json {
        say_json(&defined)
    } else {
        show_defined(&defined, true)
    }
    if findings.is_empty() { Ok(()) } else { Err(Failure::no("")) }
}
