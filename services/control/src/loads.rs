//! Orders about a stream's tables: loads, manual loads, and pausing tables (setting them aside).

use std::collections::HashMap;

use millrace_api::{Load, State};
use millrace_model::{
    Id, Pattern, Severity,
    compare::Comparison,
    report::{LoadAction, LoadOrder, ManualLoad, Phase, TableReport},
};
use millrace_store::Edit;
use uuid::Uuid;

use crate::{
    Control, Error,
    commands::{ask_marker, capture_of, finish, named, order, start_command},
    comparisons::start_comparison,
    goal::Goal,
    peers,
    requests::ask_for_rows,
    status::View,
};

/// Returns the order's number.
pub(crate) fn order_load(edit: &mut Edit, view: &View<'_>, tables: Option<Vec<u32>>, action: LoadAction) -> u64 {
    let number = edit.plan.revision;
    order(edit, view, |orders| {
        orders.after.take_if(|_| tables.is_none() && action != LoadAction::SetAside);
        orders.loads.push(LoadOrder { number, tables, action });
        orders.manual =
            (action == LoadAction::AwaitManualCopy).then_some(ManualLoad { number, done: None }).or(orders.manual);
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

/// For each of the named streams, the tables that match.
pub(crate) async fn chosen_tables(
    control: &Control,
    name: &str,
    patterns: &[Pattern],
) -> Result<HashMap<Id, Vec<TableReport>>, Error> {
    let mut chosen = HashMap::new();
    for id in named(&control.store.plan().await?, name)? {
        let mut tables = control.store.stream_tables(&id).await?;
        if let Some(pattern) = patterns.iter().find(|pattern| !tables.iter().any(|table| pattern.matches(&table.table)))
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

pub(crate) async fn start_load(control: &Control, request: Load) -> Result<Uuid, Error> {
    let is_partial = request.keys.is_some() || request.filter.is_some() || request.named.is_some();
    match (is_partial, request.begin, request.done) {
        (true, false, false) => load_some(control, request).await,
        (false, false, true) if request.tables.is_empty() => end_manual_load(control, &request.stream).await,
        (false, begin, false) => {
            let action = if begin { LoadAction::AwaitManualCopy } else { LoadAction::Copy };
            order_tables(control, &request.stream, &request.tables, action, |_| true).await
        }
        _ => Err(Error::Malformed(
            "a manual load is of whole tables: give begin with any tables, and then done alone".into(),
        )),
    }
}

async fn load_some(control: &Control, mut request: Load) -> Result<Uuid, Error> {
    let definitions = control.store.definitions().await?;
    let plan = control.store.plan().await?;
    // A named load may be for only one of the subscription's streams.
    let named_load = request.named.as_ref().and_then(|name| definitions.loads.get(name));
    let named_load =
        named_load.filter(|named_load| named_load.stream.split('/').next() == request.stream.split('/').next());
    if let Some(named_load) = named_load.filter(|_| !request.stream.contains('/')) {
        request.stream.clone_from(&named_load.stream);
    }
    let ids = named(&plan, &request.stream)?;
    let for_consumers =
        ids.iter().filter_map(|id| plan.stream(id)).filter(|stream| stream.settings.is_for_consumers()).count();
    if for_consumers == ids.len() {
        return ask_for_rows(control, request).await;
    } else if for_consumers > 0 {
        return Err(Error::Malformed(format!(
            "{} goes to databases and to consumers; name one stream",
            request.stream
        )));
    }
    let (tables, filter) = match (
        &request.named,
        named_load.filter(|named_load| !named_load.stream.contains('/') || named_load.stream == request.stream),
    ) {
        (Some(name), None) => {
            return Err(Error::NotFound(format!("{} has no load named {name:?}", request.stream)));
        }
        (_, Some(named_load)) if named_load.filter.is_none() => {
            return order_tables(control, &request.stream, &named_load.tables, LoadAction::Copy, |_| true).await;
        }
        (_, Some(named_load)) => (named_load.tables.clone(), named_load.filter.clone()),
        (None, None) => (request.tables, request.filter),
    };
    start_comparison(
        control,
        &request.stream,
        Comparison { tables, repairs: true, keys: request.keys, filter, ..Comparison::default() },
    )
    .await
}

/// An empty `patterns` means all tables.
pub(crate) async fn order_tables(
    control: &Control,
    name: &str,
    patterns: &[Pattern],
    action: LoadAction,
    takes: fn(Phase) -> bool,
) -> Result<Uuid, Error> {
    let mut chosen = chosen_tables(control, name, patterns).await?;
    let mut numbers = Vec::new();
    let overview = control.store.overview().await?;
    let order_stream = |edit: &mut Edit, view: &View<'_>| {
        match action {
            LoadAction::Copy if !peers::is_meant(name, view) => return Ok(()),
            LoadAction::Copy => peers::check_can_load(view, &overview)?,
            LoadAction::AwaitManualCopy => {
                peers::refuse_for_group(view, "a member cannot be loaded manually while others write")?
            }
            LoadAction::SetAside => peers::refuse_for_group(
                view,
                "members must have the same changes; pause all of it, or exclude the table",
            )?,
        }
        if action == LoadAction::AwaitManualCopy
            && !(view.stream.is_between_databases(view.source) && numbers.is_empty())
        {
            return Err(Error::NotNow(
                "a manual load is for one stream from a database to another; name it as SUBSCRIPTION/DESTINATION"
                    .into(),
            ));
        }
        if action == LoadAction::AwaitManualCopy && view.stream.row_rules.has_mode(|mode| !mode.is_copy()) {
            return Err(Error::NotNow(format!(
                "{name} fills histories or calls procedures, which cannot be loaded manually; load it without --begin"
            )));
        }
        let matching_tables =
            chosen.remove(&view.stream.id).unwrap_or_default().into_iter().filter(|table| takes(table.phase));
        let tables = (!patterns.is_empty()).then(|| matching_tables.map(|table| table.table.id).collect());
        numbers.push((view.stream.id.clone(), order_load(edit, view, tables, action)));
        Ok(())
    };
    let (edit, ids) = start_command(control, name, order_stream).await?;
    let goal = match action {
        LoadAction::Copy => Goal::Loading(numbers),
        LoadAction::AwaitManualCopy => Goal::Exported(ids[0].clone(), numbers[0].1),
        LoadAction::SetAside => Goal::Obeyed(ids.clone()),
    };
    finish(edit, goal, &ids).await
}

async fn end_manual_load(control: &Control, name: &str) -> Result<Uuid, Error> {
    let mark_done = |edit: &mut Edit, view: &View<'_>| {
        let not_begun = || {
            Error::NotNow(format!(
                "no manual load of {0} has begun; run `millrace load {0} --begin`",
                view.stream.name()
            ))
        };
        let begun = view
            .stream
            .orders
            .manual
            .filter(|order| order.done.is_some() || view.exported(order.number).is_some())
            .ok_or_else(not_begun)?;
        let marker = ask_marker(&mut edit.plan, &view.source.id);
        let done = begun.done.or(Some(marker));
        order(edit, view, |orders| orders.manual = Some(ManualLoad { done, ..begun }));
        Ok(())
    };
    let (edit, ids) = start_command(control, name, mark_done).await?;
    finish(edit, Goal::Obeyed(ids.clone()), &ids).await
}
