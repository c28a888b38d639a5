//! `log`: reads a queue page by page, and prints it.

use std::{cell::Cell, time::Duration};

use futures_util::future::try_join_all;
use millrace_api::{
    Status,
    log::{LogPage, LogQuery, LoggedChange, LoggedTransaction, Recipient},
};
use millrace_model::{key_text, printable, time};

use super::client::{CallError, Client};
use crate::{
    args::LogArgs,
    exit::{Failure, Outcome, remark, say, try_say},
};

const PAGE: u64 = 1000;
const WAIT_SECONDS: u64 = 20;

fn heading(transaction: &LoggedTransaction) -> String {
    let LoggedTransaction { queue, position, sequence, committed_at, xid, streams, unknown, .. } = transaction;
    let recipient = |Recipient { subscription, destination, sequence, outcome }: &Recipient| {
        format!("to {subscription}/{destination} as {sequence}, {}", format!("{outcome:?}").to_lowercase())
    };
    let mut parts = vec![match sequence {
        Some(sequence) => format!("{queue}: transaction {sequence} at {position}"),
        None => format!("{queue}: transaction at {position}"),
    }];
    parts.extend(committed_at.iter().map(|at| format!("committed {at}")).chain(xid.map(|xid| format!("xid {xid}"))));
    parts.extend(streams.iter().map(recipient).chain(unknown.iter().map(|stream| format!("not known for {stream}"))));
    if streams.is_empty() && unknown.is_empty() {
        parts.push("to no stream".into());
    }
    parts.join("; ")
}

fn describe_change(change: &LoggedChange) -> String {
    let key = change.key.as_ref().filter(|_| change.op != "insert").map(|key| format!("({})", key_text(key)));
    let unchanged = (!change.unchanged.is_empty()).then(|| format!("unchanged: {}", change.unchanged.join(", ")));
    let parts = [
        Some(change.op.clone()),
        change.table.clone(),
        key,
        change.after.as_ref().map(key_text),
        unchanged,
        change.text.clone(),
    ];
    printable(&parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
}

fn as_text(transaction: &LoggedTransaction, sql: bool) -> String {
    let note = |change: &LoggedChange| {
        let to = if change.to.is_empty() { "no stream".into() } else { change.to.join(", ") };
        // In a stream's own queue, every change goes to that stream.
        let to = (transaction.sequence.is_none() && !transaction.streams.is_empty()).then(|| format!("to {to}"));
        let notes: Vec<String> = change.position.iter().cloned().chain(to).collect();
        if notes.is_empty() { String::new() } else { format!("  -- {}", notes.join(", ")) }
    };
    let changes = transaction
        .changes
        .iter()
        .map(|change| change.sql.clone().unwrap_or_else(|| format!("  {}", describe_change(change))) + &note(change));
    let omitted = (transaction.omitted > 0).then(|| format!("-- and {} more changes", transaction.omitted));
    let body = changes.chain(omitted).collect::<Vec<_>>().join("\n");
    let is_whole = transaction.omitted == 0 && !body.lines().any(|line| line.starts_with("-- long values"));
    match sql {
        // Whoever runs this gets no part of a transaction.
        true => {
            format!("-- {}\nBEGIN;\n{body}\n{};\n", heading(transaction), if is_whole { "COMMIT" } else { "ROLLBACK" })
        }
        false => format!("{}\n{body}", heading(transaction)),
    }
}

/// The queues that `name` selects. A source takes precedence over a subscription, which stands for all its streams.
async fn queues(client: &Client, name: &str) -> Outcome<Vec<String>> {
    let Status { streams, .. } = client.call(client.get("status")).await?;
    let stream_names: Vec<String> =
        streams.iter().filter(|stream| stream.subscription == name).map(|stream| stream.name()).collect();
    Ok(if stream_names.is_empty() || streams.iter().any(|stream| stream.source == name) {
        vec![name.into()]
    } else {
        stream_names
    })
}

async fn read(client: &Client, queue: String, args: &LogArgs, print: &impl Fn(&LoggedTransaction) -> bool) -> Outcome {
    // "5m" must not move on from one page to the next.
    let fixed = |place: &Option<String>| {
        let ago = |text: &String| {
            humantime::parse_duration(text).ok().filter(|_| text != "0").and(time::parse_when(text, time::now()))
        };
        place.as_ref().map(|text| ago(text).map_or(text.clone(), time::rfc3339))
    };
    let from = fixed(&args.from);
    let to = fixed(&args.to);
    let tables = args.tables.clone();
    let mut query = LogQuery { queue, from, to, tables, sql: args.sql, ..LogQuery::default() };
    let mut left = args.limit.unwrap_or(u64::MAX);
    while left > 0 {
        query.limit = Some(left.min(PAGE));
        let route = format!("log?{}", serde_html_form::to_string(&query).map_err(Failure::usage)?);
        let page: LogPage = match client.call(client.get(&route)).await {
            Err(CallError::Unavailable(why)) if args.follow && query.after.is_some() => {
                remark(why);
                tokio::time::sleep(Duration::from_secs(2)).await;
                continue;
            }
            page => page?,
        };
        if !page.transactions.iter().all(print) || page.next.is_none() || page.at_end && !args.follow {
            break;
        }
        left -= page.transactions.len() as u64;
        query.after = page.next;
        query.wait = if args.follow { WAIT_SECONDS } else { 0 };
    }
    Ok(())
}

pub(crate) async fn run(client: &Client, args: LogArgs, json: bool) -> Outcome {
    const OPENING: &str = "{\"transactions\":[";
    let queues = queues(client, &args.queue).await?;
    let count = Cell::new(0_u64);
    let print = |transaction: &LoggedTransaction| {
        let before = if count.replace(count.get() + 1) == 0 { OPENING } else { "," };
        match json {
            true => try_say(format!("{}{}", if args.follow { "" } else { before }, serde_json::json!(transaction))),
            false => try_say(as_text(transaction, args.sql)),
        }
    };
    let readings = queues.into_iter().map(|queue| read(client, queue, &args, &print));
    if args.follow {
        return try_join_all(readings).await.map(drop);
    }
    for reading in readings {
        reading.await?;
    }
    match (json, count.get()) {
        (true, count) => say(format!("{}]}}", if count == 0 { OPENING } else { "" })),
        (false, 0) => remark("The queue has no such transaction. Delivered ones stay in it for resend_window."),
        (false, _) => {}
    }
    Ok(())
}
