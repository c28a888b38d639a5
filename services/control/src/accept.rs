//! `accept`: releases the tables and columns that a subscription holds back.

use std::time::{Duration, Instant};

use millrace_api::{Accept, State};
use millrace_model::{ColumnPattern, Id, Pattern, hold::Held};
use millrace_store::Edit;
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::{finish, named, start_command},
    goal::Goal,
    status::View,
};

const MOST_SHOWN: usize = 10;

fn is_table(pattern: &Pattern, held: &Held) -> bool {
    held.column.is_none() && pattern.matches(&held.table)
}

fn is_column(pattern: &ColumnPattern, held: &Held) -> bool {
    held.column.as_ref().is_some_and(|column| pattern.matches(&held.table, column))
}

/// The held tables and columns that the request names, or all if it names none. Each of its patterns must match.
fn chosen<'h>(Accept { stream, tables, columns }: &Accept, held: &'h [Held]) -> Result<Vec<&'h Held>, Error> {
    let unmatched_table = tables.iter().find(|pattern| !held.iter().any(|held| is_table(pattern, held)));
    let unmatched_column = columns.iter().find(|pattern| !held.iter().any(|held| is_column(pattern, held)));
    if let Some(unmatched) = unmatched_table
        .map(|pattern| format!("table {pattern}"))
        .or(unmatched_column.map(|pattern| format!("column {pattern}")))
    {
        let names: Vec<String> = held.iter().take(MOST_SHOWN).map(Held::name).collect();
        let names = if names.is_empty() { "nothing".to_owned() } else { names.join(", ") };
        return Err(Error::NotFound(format!("{stream} holds back no {unmatched}; it holds back {names}")));
    }
    let is_chosen = |held: &&Held| {
        tables.is_empty() && columns.is_empty()
            || tables.iter().any(|pattern| is_table(pattern, held))
            || columns.iter().any(|pattern| is_column(pattern, held))
    };
    Ok(held.iter().filter(is_chosen).collect())
}

/// Gives a migration that has just been committed a moment to reach the router.
async fn await_recent_changes(control: &Control, name: &str) -> Result<(), Error> {
    const TIMEOUT: Duration = Duration::from_secs(5);
    let plan = control.store.plan().await?;
    let ids: Vec<Id> = named(&plan, name)?;
    let captures: Vec<&Id> = ids.iter().filter_map(|id| Some(&plan.stream(id)?.capture)).collect();
    let marker = control.store.ask_for_markers(&captures).await?;
    let asked = Instant::now();
    while asked.elapsed() < TIMEOUT {
        let overview = control.store.overview().await?;
        let mut views = ids.iter().filter_map(|id| Some(View::new(&overview, overview.plan.stream(id)?)));
        if views.all(|view| view.apply.report.marker >= marker || !matches!(view.state(), State::Live | State::Loading))
        {
            break;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

/// Applies to all streams of the subscription, which share their rules.
pub(crate) async fn accept_held(control: &Control, request: Accept) -> Result<Uuid, Error> {
    await_recent_changes(control, &request.stream).await?;
    let mut accepted: Vec<Held> = Vec::new();
    let release = |edit: &mut Edit, view: &View<'_>| {
        accepted = chosen(&request, view.held())?.into_iter().cloned().collect();
        let is_held = |id: &_| view.held().iter().any(|held| held.ids.contains(id));
        for stream in edit.plan.streams.iter_mut().filter(|stream| stream.subscription == view.stream.subscription) {
            // The router remembers what it has released.
            stream.orders.accepted.retain(is_held);
            stream.orders.accepted.extend(accepted.iter().flat_map(|held| &held.ids));
        }
        Ok(())
    };
    let (edit, ids) = start_command(control, &request.stream, release).await?;
    finish(edit, Goal::Accepted(ids[0].clone(), accepted), &ids).await
}
