//! `diff`, `repair`, and loads of some rows into a database.

use millrace_api::{Diff, Repair, State};
use millrace_model::{
    Code,
    compare::{Compared, Comparison, End, Scope},
};
use millrace_store::{Edit, Overview};
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::{ask_marker, finish, order, start_command},
    goal::Goal,
    peers,
    status::View,
    verdict::Verdict,
};

const MOST_WAITING: usize = 8;

fn check_can_compare(edit: &Edit, view: &View<'_>, asked: &Comparison) -> Result<(), Error> {
    let name = view.stream.name();
    Err(Error::NotNow(match view.state() {
        _ if edit.plan.comparisons_of(&view.stream.id).count() >= MOST_WAITING => {
            format!("{name} has {MOST_WAITING} comparisons waiting; try again once they have ended")
        }
        State::Lost if asked.repairs => format!("{name} is lost; run `millrace load {name}`"),
        _ => return Ok(()),
    }))
}

pub(crate) async fn start_diff(control: &Control, Diff { stream, tables }: Diff) -> Result<Uuid, Error> {
    start_comparison(control, &stream, Comparison { tables, scope: Scope::RowsAndObjects, ..Comparison::default() })
        .await
}

pub(crate) async fn start_repair(
    control: &Control,
    Repair { stream, tables, dry_run, source }: Repair,
) -> Result<Uuid, Error> {
    if source && !dry_run {
        return Err(Error::Malformed(
            "Millrace writes to no source; ask for a dry run, and run its SQL yourself".into(),
        ));
    }
    let script = dry_run.then_some(if source { End::Source } else { End::Destination });
    let scope = if dry_run { Scope::RowsAndObjects } else { Scope::Rows };
    start_comparison(control, &stream, Comparison { tables, scope, repairs: !dry_run, script, ..Comparison::default() })
        .await
}

/// Compares those of the named streams that run between databases.
pub(crate) async fn start_comparison(control: &Control, name: &str, asked: Comparison) -> Result<Uuid, Error> {
    if asked.keys.as_ref().is_some_and(|keys| !(1..=Comparison::MOST_KEYS).contains(&keys.len())) {
        return Err(Error::Malformed(format!(
            "list 1 to {} keys, or choose rows with a condition",
            Comparison::MOST_KEYS
        )));
    }
    asked
        .filter
        .iter()
        .try_for_each(|text| millrace_rules::check_syntax(text))
        .map_err(|why| Error::Malformed(format!("where: {why}")))?;
    let overview = control.store.overview().await?;
    for id in crate::commands::named(&overview.plan, name)? {
        let verdict = Verdict::of(&View::new(&overview, overview.plan.stream(&id).expect("it has just been found")));
        let mut tables = control.store.stream_tables(&id).await?;
        let known = || tables.iter().map(|report| &report.table).chain(verdict.about_tables().map(|(_, table)| table));
        if let Some(pattern) = asked.tables.iter().find(|pattern| !known().any(|table| pattern.matches(table))) {
            return Err(Error::NotFound(format!(
                "{name} carries no table {pattern}; `millrace status --json` lists its tables"
            )));
        }
        tables.retain(|report| asked.takes(&report.table));
        if let Some(first) = tables.first().filter(|_| tables.iter().all(|report| !report.table.mode().is_copy())) {
            return Err(Error::NotNow(format!(
                "{} has mode = \"{}\", so the destination has no copy of its rows to compare; `millrace load` sends them all again",
                first.table.name,
                first.table.mode().name()
            )));
        } else if let Some(lacking) =
            verdict.not_compared(&asked, &[]).first().filter(|_| asked.is_partial() && !asked.tables.is_empty())
        {
            return Err(Error::NotNow(lacking.reason.clone()));
        }
    }
    let mut ids = Vec::new();
    let mut passed_over = Vec::new();
    let each = |edit: &mut Edit, view: &View<'_>| {
        if view.stream.is_between_databases(view.source) && peers::is_meant(name, view) {
            check_can_compare(edit, view, &asked)?;
            if asked.repairs {
                peers::check_can_repair(view, &overview)?;
                // A conflict that stops the stream is skipped once the stream knows of the repair.
                order(edit, view, |_| {});
            }
            ids.push(view.stream.id.clone());
        } else if peers::is_meant(name, view) {
            passed_over.push(view.stream.name());
        }
        Ok(())
    };
    let (mut edit, _) = start_command(control, name, each).await?;
    if ids.is_empty() {
        return Err(Error::NotNow(format!(
            "only a stream from one database to another can be compared, and {name} is none"
        )));
    }
    let mut numbers = Vec::new();
    for id in &ids {
        let stream = edit.plan.stream(id).expect("the plan is locked");
        let capture = stream.capture.clone();
        let is_postgres = stream.settings.url.is_postgres();
        let marker = if asked.is_partial() { 0 } else { ask_marker(&mut edit.plan, &capture) };
        numbers.push((id.clone(), edit.add_comparison(id, &Comparison { marker, ..asked.clone() }).await?));
        // Rows come first, since they must satisfy any constraint that is restored.
        if asked.repairs && is_postgres && !asked.is_partial() {
            numbers.push((
                id.clone(),
                edit.add_comparison(id, &Comparison { scope: Scope::Objects, ..asked.clone() }).await?,
            ));
        }
    }
    let is_whole = !asked.is_partial();
    finish(edit, Goal::Compared { numbers, repairs: asked.repairs, tables: asked.tables, is_whole, passed_over }, &ids)
        .await
}

/// What these comparisons have found, with all that they could not reach. The inner error is a failed comparison's.
pub(crate) async fn comparison_outcome(
    control: &Control,
    goal: &Goal,
    overview: &Overview,
) -> Result<Result<Compared, String>, Error> {
    let Goal::Compared { numbers, tables, is_whole, passed_over, .. } = goal else {
        return Ok(Ok(Compared::default()));
    };
    let mut all = Compared::default();
    let asked = Comparison { tables: tables.clone(), ..Comparison::default() };
    for stream_numbers in numbers.chunk_by(|one, next| one.0 == next.0) {
        let Some(stream) = overview.plan.stream(&stream_numbers[0].0) else { continue };
        for (_, number) in stream_numbers {
            match control.store.comparison_outcome(*number).await? {
                Ok(found) => all.add(&stream.name(), found),
                Err(fault) => return Ok(Err(format!("{}: {fault}", stream.name()))),
            }
        }
        if *is_whole {
            let verdict = Verdict::of(&View::new(overview, stream));
            let not_compared = verdict.not_compared(&asked, &control.store.stream_tables(&stream.id).await?);
            let unlogged = verdict.unlogged().filter(|(_, table)| asked.takes(table)).map(|(finding, _)| finding);
            let unmatched =
                verdict.findings().filter(|finding| finding.code == Code::PatternUnmatched && tables.is_empty());
            all.add(
                &stream.name(),
                Compared {
                    not_compared,
                    findings: unlogged.chain(unmatched).cloned().collect(),
                    ..Compared::default()
                },
            );
        }
    }
    let note = |name: &String| {
        Code::LeftOutByRule.finding("it has no copy in a database, and so nothing to compare.").about(name)
    };
    all.findings.extend(passed_over.iter().map(note));
    Ok(Ok(all))
}
