//! Answers the requests that consumers and operators make of a stream, and keeps up its heartbeat.

mod notices;
mod resend;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use millrace_checkpoint::{RequestOrigin, RequestedLoad, Stage};
use millrace_config::Format;
use millrace_connector::RequestReader;
use millrace_model::{
    Pattern, Result, TableRef,
    report::Phase,
    request::{Asking, Notice, Request},
};
use millrace_store::StreamPlan;
pub(crate) use notices::tell_news;
use serde_json::Value as Json;
use tokio::time::{Interval, MissedTickBehavior};

use crate::{committer::Committer, delivery::Stream};

#[derive(Default)]
pub(crate) struct Consumers {
    requests: Option<Box<dyn RequestReader>>,
    heartbeat: Option<Interval>,
    /// A request that has been read, and waits for its turn.
    deferred: Option<(RequestOrigin, Request)>,
}

pub(crate) enum ConsumerInput {
    /// A consumer's request, with its offset.
    Request(u64, Bytes),
    Heartbeat,
}

/// Whom a request is for.
enum Addressee {
    /// With a named load's tables and condition filled in.
    ThisStream(Request),
    /// Another stream on the same topic answers it.
    OtherStream,
    /// The request is refused, for this reason.
    Nobody(String),
}

fn tell(committer: &mut Committer<'_>, notice: &Notice) {
    if let Some(consumers) = committer.sink.consumers() {
        consumers.tell(notice);
    }
}

fn reply(committer: &mut Committer<'_>, id: &Json, request: Option<Asking>, refusal: Option<&String>) {
    tell(committer, &notices::reply(committer.stream, &committer.checkpoint, id, request, refusal));
}

impl Consumers {
    pub(crate) async fn open(committer: &mut Committer<'_>) -> Result<Self> {
        let Some(sink) = committer.sink.consumers() else { return Ok(Self::default()) };
        let mut consumers = Self::default();
        if let Some(every) = committer.stream.plan.settings.heartbeat {
            consumers
                .heartbeat
                .insert(tokio::time::interval(every.0))
                .set_missed_tick_behavior(MissedTickBehavior::Delay);
        }
        let requests = &mut committer.checkpoint.progress.requests;
        if let Some((reader, offset)) = sink.open_requests(requests.offset).await? {
            requests.offset = Some(offset);
            consumers.requests = Some(reader);
            committer.commit().await?;
        }
        Ok(consumers)
    }

    /// Cancelling it loses nothing.
    pub(crate) async fn next(&mut self) -> Result<ConsumerInput> {
        let requests = self.requests.as_mut().filter(|_| self.deferred.is_none());
        tokio::select! {
            biased;
            Some(_) = OptionFuture::from(self.heartbeat.as_mut().map(Interval::tick)) => Ok(ConsumerInput::Heartbeat),
            Some(request) = OptionFuture::from(requests.map(|reader| reader.next())) => {
                request.map(|(offset, message)| ConsumerInput::Request(offset, message))
            }
            else => std::future::pending().await,
        }
    }

    pub(crate) async fn take(&mut self, input: ConsumerInput, committer: &mut Committer<'_>) -> Result<()> {
        match input {
            ConsumerInput::Heartbeat => tell(committer, &notices::heartbeat(committer.stream, &committer.checkpoint)),
            ConsumerInput::Request(offset, message) => match Request::parse(&message) {
                Ok(request) => {
                    self.deferred = Some((RequestOrigin::Offset(offset), request));
                    return Ok(());
                }
                Err((id, why)) => {
                    reply(committer, &id, None, Some(&why));
                    committer.checkpoint.progress.requests.mark_taken(RequestOrigin::Offset(offset), None);
                }
            },
        }
        committer.commit().await
    }

    /// Answers the next request that can be answered now, and returns whether there was one. A load waits for the one
    /// before it.
    pub(crate) async fn answer_next(&mut self, committer: &mut Committer<'_>) -> Result<bool> {
        let checkpoint = &committer.checkpoint;
        let taken = &checkpoint.progress.requests;
        let order = || {
            let (number, request) =
                committer.stream.plan.orders.requests.iter().find(|(number, _)| !taken.has_taken_order(*number))?;
            Some((RequestOrigin::Order(*number), request.clone()))
        };
        let Some((origin, request)) = self.deferred.clone().or_else(order) else { return Ok(false) };
        let can_load = taken.load.is_none() && matches!(checkpoint.phase(), Phase::Live | Phase::Lost);
        if request.request == Asking::Load && !can_load {
            return Ok(false);
        }
        self.deferred = None;
        let refusal = match addressee(committer.stream, &request).await? {
            Addressee::ThisStream(request) => carry_out(committer, request).await?.err(),
            Addressee::OtherStream => None,
            Addressee::Nobody(why) => Some(why),
        };
        if refusal.is_some() {
            reply(committer, &request.id, Some(request.request), refusal.as_ref());
        }
        committer.checkpoint.progress.requests.mark_taken(origin, refusal);
        committer.commit().await.map(|()| true)
    }
}

async fn addressee(stream: &Stream, request: &Request) -> Result<Addressee> {
    let names = |plan: &StreamPlan, name: &str| name == plan.subscription || name == plan.name();
    if let Some(other) = request.stream.as_deref().filter(|name| !names(&stream.plan, name)) {
        let plan = stream.store.current_plan().await?;
        let mut neighbours =
            plan.streams.iter().filter(|plan| plan.destination == stream.plan.destination && !plan.ending);
        return Ok(if neighbours.any(|neighbour| names(neighbour, other)) {
            Addressee::OtherStream
        } else {
            Addressee::Nobody(format!("only {} can be asked about here", stream.name()))
        });
    }
    let Some(name) = &request.named else { return Ok(Addressee::ThisStream(request.clone())) };
    Ok(match stream.store.named_load(name).await?.filter(|load| names(&stream.plan, &load.stream)) {
        Some(load) => Addressee::ThisStream(Request { tables: load.tables, filter: load.filter, ..request.clone() }),
        None => Addressee::Nobody(format!(
            "{} has no load named {:?}",
            stream.name(),
            name.chars().take(100).collect::<String>()
        )),
    })
}

/// The inner error says why the request is refused.
async fn carry_out(committer: &mut Committer<'_>, request: Request) -> Result<Result<(), String>> {
    let done = match request.request {
        // A load's reply comes once the load has ended.
        Asking::Load => return Ok(start_load(committer, request)),
        Asking::Resend if committer.stream.plan.settings.format == Format::Debezium => {
            Err("Debezium's consumers would take it for new changes; load the rows instead".into())
        }
        Asking::Resend => resend::resend(committer, request.sequence.unwrap_or_default()).await?,
        Asking::Status => Ok(()),
    };
    if done.is_ok() {
        reply(committer, &request.id, Some(request.request), None);
    }
    Ok(done)
}

fn start_load(committer: &mut Committer<'_>, request: Request) -> Result<(), String> {
    let Committer { stream, checkpoint, sink, .. } = committer;
    if checkpoint.phase() == Phase::Lost {
        return Err(format!("the stream is lost; an operator must run `millrace load {}`", stream.name()));
    } else if request.is_partial() && !checkpoint.policy.loads_in_place() {
        return Err("its source takes no snapshots, and so loads only whole tables".into());
    }
    // Consumers know a table by its name at the destination.
    let matches = |pattern: &Pattern, table: &TableRef| pattern.matches(table) || pattern.matches_name(&table.target());
    let mut tables: Vec<_> =
        checkpoint.tables.iter().filter(|entry| entry.stage == Stage::Live).map(|entry| &entry.table).collect();
    if let Some(pattern) = request.tables.iter().find(|pattern| !tables.iter().any(|table| matches(pattern, table))) {
        return Err(format!("{} carries no table {pattern}", stream.name()));
    }
    tables.retain(|table| request.tables.is_empty() || request.tables.iter().any(|pattern| matches(pattern, table)));
    let consumers = sink.consumers().ok_or("this destination takes no requests")?;
    let with_keys = |table: &&TableRef| Ok((table.id, consumers.choose(table.id, &request)?));
    let chosen = tables.iter().map(with_keys).collect::<Result<Vec<_>, String>>()?;
    let tables = chosen.iter().map(|(id, _)| *id).collect();
    checkpoint.load().reload_for_request(chosen, request.is_partial());
    checkpoint.progress.requests.load = Some(RequestedLoad { request, tables, failure: None });
    Ok(())
}
