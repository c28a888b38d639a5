//! `accept`: lets go of the tables and columns that a subscription holds back.

use std::time::{Duration, Instant};

use millrace_model::{
    ColumnPattern, Id, Pattern,
    api::{Accept, State},
    hold::Held,
};
use millrace_store::Edit;
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::{finish, named},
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

/// Those that the request names, or all if it names none. Each of its patterns must match.
fn chosen<'h>(Accept { stream, tables, columns }: &Accept, held: &'h [Held]) -> Result<Vec<&'h Held>, Error> {
    let odd_table = tables.iter().find(|pattern| !held.iter().any(|held| is_table(pattern, held)));
    let odd_column = columns.iter().find(|pattern| !held.iter().any(|held| is_column(pattern, held)));
    if let Some(odd) = odd_table.map(|it| format!("table {it}")).or(odd_column.map(|it| format!("column {it}"))) {
        let names: Vec<String> = held.iter().take(MOST_SHOWN).map(Held::name).collect();
        let names = if names.is_empty() { "nothing".to_owned() } else { names.join(", ") };
        return Err(Error::NotFound(format!("{stream} holds back no {odd}; it holds back {names}")));
    }
    let is_chosen = |held: &&Held| {
        tables.is_empty() && columns.is_empty()
            || tables.iter().any(|pattern| is_table(pattern, held))
            || columns.iter().any(|pattern| is_column(pattern, held))
    };
    Ok(held.iter().filter(is_chosen).collect())
}

impl Control {
    /// Gives a migration that has just been committed a moment to reach the router.
    async fn await_recent_changes(&self, name: &str) -> Result<(), Error> {
        const PATIENCE: Duration = Duration::from_secs(5);
        let plan = self.store.plan().await?;
        let ids: Vec<Id> = named(&plan, name)?;
        let captures: Vec<&Id> = ids.iter().filter_map(|id| Some(&plan.stream(id)?.capture)).collect();
        let (marker, asked) = (self.store.ask_for_markers(&captures).await?, Instant::now());
        while asked.elapsed() < PATIENCE {
            let overview = self.store.overview().await?;
            let mut views = ids.iter().filter_map(|id| Some(View::new(&overview, overview.plan.stream(id)?)));
            if views
                .all(|view| view.apply.report.marker >= marker || !matches!(view.state(), State::Live | State::Loading))
            {
                break;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// It holds for all streams of the subscription, which share their rules.
    pub async fn accept(&self, request: Accept) -> Result<Uuid, Error> {
        self.await_recent_changes(&request.stream).await?;
        let mut accepted: Vec<Held> = Vec::new();
        let let_go = |edit: &mut Edit, view: &View<'_>| {
            accepted = chosen(&request, view.held())?.into_iter().cloned().collect();
            let is_held = |id: &_| view.held().iter().any(|held| held.ids.contains(id));
            for stream in edit.plan.streams.iter_mut().filter(|it| it.subscription == view.stream.subscription) {
                // The router remembers what it has let go.
                stream.orders.accepted.retain(is_held);
                stream.orders.accepted.extend(accepted.iter().flat_map(|held| &held.ids));
            }
            Ok(())
        };
        let (edit, ids) = self.command(&request.stream, let_go).await?;
        finish(edit, Goal::Accepted(ids[0].clone(), accepted), &ids).await
    }
}
