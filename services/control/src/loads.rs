//! Orders about a stream's tables: loads, manual loads, and setting tables aside.

use std::collections::HashMap;

use millrace_model::{
    Id, Pattern, Severity,
    api::{Load, State},
    compare::Comparison,
    report::{ByHand, LoadAction, LoadOrder, Phase, TableReport},
};
use millrace_store::Edit;
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::{ask_marker, capture_of, finish, named, order},
    goal::Goal,
    peers,
    status::View,
};

/// Returns the order's number.
pub(crate) fn order_load(edit: &mut Edit, view: &View<'_>, tables: Option<Vec<u32>>, action: LoadAction) -> u64 {
    let number = edit.plan.revision;
    order(edit, view, |orders| {
        orders.after.take_if(|_| tables.is_none() && action != LoadAction::SetAside);
        orders.loads.push(LoadOrder { number, tables, action });
        orders.by_hand = (action == LoadAction::AwaitHand).then_some(ByHand { number, done: None }).or(orders.by_hand);
    });
    if action != LoadAction::SetAside {
        let capture = capture_of(&mut edit.plan, &view.source.id);
        capture.reroutes += u64::from(view.state() == State::Lost);
        if view.capture_fault().is_some_and(|fault| fault.severity == Severity::Lost) {
            capture.renewals = number;
        }
    }
    number
}

impl Control {
    /// For each of the named streams, the tables that match.
    pub(crate) async fn chosen_tables(
        &self,
        name: &str,
        patterns: &[Pattern],
    ) -> Result<HashMap<Id, Vec<TableReport>>, Error> {
        let mut chosen = HashMap::new();
        for id in named(&self.store.plan().await?, name)? {
            let mut tables = self.store.stream_tables(&id).await?;
            if let Some(pattern) =
                patterns.iter().find(|pattern| !tables.iter().any(|table| pattern.matches(&table.table)))
            {
                return Err(Error::NotFound(format!(
                    "{name} carries no table {pattern}; `millrace status --json` lists its tables"
                )));
            }
            tables.retain(|table| patterns.iter().any(|pattern| pattern.matches(&table.table)));
            chosen.insert(id, tables);
        }
        Ok(chosen)
    }

    pub async fn load(&self, request: Load) -> Result<Uuid, Error> {
        let is_partial = request.keys.is_some() || request.filter.is_some() || request.named.is_some();
        match (is_partial, request.begin, request.done) {
            (true, false, false) => self.load_some(request).await,
            (false, false, true) if request.tables.is_empty() => self.end_manual_load(&request.stream).await,
            (false, begin, false) => {
                let action = if begin { LoadAction::AwaitHand } else { LoadAction::Copy };
                self.order_tables(&request.stream, &request.tables, action, |_| true).await
            }
            _ => Err(Error::Malformed(
                "a manual load is of whole tables: give begin with any tables, and then done alone".into(),
            )),
        }
    }

    async fn load_some(&self, mut request: Load) -> Result<Uuid, Error> {
        let (definitions, plan) = (self.store.definitions().await?, self.store.plan().await?);
        // A named load may be for only one of the subscription's streams.
        let own = request.named.as_ref().and_then(|name| definitions.loads.get(name));
        let own = own.filter(|own| own.stream.split('/').next() == request.stream.split('/').next());
        if let Some(own) = own.filter(|_| !request.stream.contains('/')) {
            request.stream.clone_from(&own.stream);
        }
        let ids = named(&plan, &request.stream)?;
        let for_consumers =
            ids.iter().filter_map(|id| plan.stream(id)).filter(|stream| stream.settings.is_for_consumers()).count();
        if for_consumers == ids.len() {
            return self.ask_for_rows(request).await;
        } else if for_consumers > 0 {
            return Err(Error::Malformed(format!(
                "{} goes to databases and to consumers; name one stream",
                request.stream
            )));
        }
        let (tables, filter) =
            match (&request.named, own.filter(|own| !own.stream.contains('/') || own.stream == request.stream)) {
                (Some(name), None) => {
                    return Err(Error::NotFound(format!("{} has no load named {name:?}", request.stream)));
                }
                (_, Some(own)) if own.filter.is_none() => {
                    return self.order_tables(&request.stream, &own.tables, LoadAction::Copy, |_| true).await;
                }
                (_, Some(own)) => (own.tables.clone(), own.filter.clone()),
                (None, None) => (request.tables, request.filter),
            };
        self.compare(
            &request.stream,
            Comparison { tables, mends: true, keys: request.keys, filter, ..Comparison::default() },
        )
        .await
    }

    /// No patterns stand for all tables.
    pub(crate) async fn order_tables(
        &self,
        name: &str,
        patterns: &[Pattern],
        action: LoadAction,
        takes: fn(Phase) -> bool,
    ) -> Result<Uuid, Error> {
        let (mut chosen, mut numbers) = (self.chosen_tables(name, patterns).await?, Vec::new());
        let overview = self.store.overview().await?;
        let give = |edit: &mut Edit, view: &View<'_>| {
            match action {
                LoadAction::Copy if !peers::is_meant(name, view) => return Ok(()),
                LoadAction::Copy => peers::check_can_load(view, &overview)?,
                LoadAction::AwaitHand => {
                    peers::refuse_for_group(view, "a member cannot be copied by hand while others write")?
                }
                LoadAction::SetAside => peers::refuse_for_group(
                    view,
                    "members must have the same changes; pause all of it, or exclude the table",
                )?,
            }
            if action == LoadAction::AwaitHand && !(view.stream.is_between_databases(view.source) && numbers.is_empty())
            {
                return Err(Error::NotNow(
                    "a manual load is for one stream from a database to another; name it as SUBSCRIPTION/DESTINATION"
                        .into(),
                ));
            }
            if action == LoadAction::AwaitHand && view.stream.shaping.has_mode(|mode| !mode.is_copy()) {
                return Err(Error::NotNow(format!(
                    "{name} fills histories or calls procedures, which cannot be copied by hand; load it without --begin"
                )));
            }
            let own = chosen.remove(&view.stream.id).unwrap_or_default().into_iter().filter(|table| takes(table.phase));
            let tables = (!patterns.is_empty()).then(|| own.map(|table| table.table.id).collect());
            numbers.push((view.stream.id.clone(), order_load(edit, view, tables, action)));
            Ok(())
        };
        let (edit, ids) = self.command(name, give).await?;
        let goal = match action {
            LoadAction::Copy => Goal::Loading(numbers),
            LoadAction::AwaitHand => Goal::Exported(ids[0].clone(), numbers[0].1),
            LoadAction::SetAside => Goal::Obeyed(ids.clone()),
        };
        finish(edit, goal, &ids).await
    }

    async fn end_manual_load(&self, name: &str) -> Result<Uuid, Error> {
        let join = |edit: &mut Edit, view: &View<'_>| {
            let not_begun = || {
                Error::NotNow(format!(
                    "no manual load of {0} has begun; run `millrace load {0} --begin`",
                    view.stream.name()
                ))
            };
            let begun = view
                .stream
                .orders
                .by_hand
                .filter(|order| order.done.is_some() || view.exported(order.number).is_some())
                .ok_or_else(not_begun)?;
            let marker = ask_marker(&mut edit.plan, &view.source.id);
            let done = begun.done.or(Some(marker));
            order(edit, view, |orders| orders.by_hand = Some(ByHand { done, ..begun }));
            Ok(())
        };
        let (edit, ids) = self.command(name, join).await?;
        finish(edit, Goal::Obeyed(ids.clone()), &ids).await
    }
}
