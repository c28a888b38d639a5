//! Following a job to its end.

use std::{
    io::IsTerminal,
    time::{Duration, Instant},
};

use millrace_api::{Job, JobState, Streams};
use uuid::Uuid;

use super::client::{CallError, Client};
use crate::exit::{Failure, Outcome, remark, say, say_json};

/// How long a command retries while the API is unreachable, unless the command has its own timeout.
const API_RETRY_TIMEOUT: Duration = Duration::from_secs(60);

/// Prints what a long-running job is waiting for.
pub(crate) struct Watcher {
    shown_at: Instant,
    shown: Option<String>,
}

impl Default for Watcher {
    fn default() -> Self {
        Self { shown_at: Instant::now(), shown: None }
    }
}

impl Watcher {
    pub(crate) fn show(&mut self, job: &Job) {
        let every = Duration::from_secs(if std::io::stderr().is_terminal() { 2 } else { 10 });
        if let Some(detail) =
            job.detail.as_ref().filter(|_| job.detail != self.shown && self.shown_at.elapsed() >= every)
        {
            remark(detail);
            *self = Self { shown_at: Instant::now(), shown: job.detail.clone() };
        }
    }
}

/// Prints how a job ended. `done` is what to say if it went well.
pub(crate) fn conclude(job: Job, json: bool, done: &str) -> Outcome {
    if json {
        say_json(&job);
    }
    let detail = job.detail.unwrap_or_default();
    match job.state {
        JobState::Done if !json => {
            for line in detail.lines() {
                remark(line);
            }
            for line in done.lines() {
                say(line);
            }
            Ok(())
        }
        JobState::Done => Ok(()),
        JobState::Running => Err(Failure::no(format!("timed out: {detail}"))),
        JobState::Stopped => Err(Failure::no(detail)),
        JobState::Failed => Err(Failure::could_not(detail)),
    }
}

/// Retries an idempotent call while the API is unreachable.
async fn retry_while_unavailable(
    deadline: Option<Instant>,
    call: impl AsyncFn() -> Result<Job, CallError>,
) -> Outcome<Job> {
    let give_up = deadline.unwrap_or_else(|| Instant::now() + API_RETRY_TIMEOUT);
    // Even with no time to wait, the API is given a moment to answer.
    let cut_off = give_up + Duration::from_secs(2);
    loop {
        let late = |_| Err(CallError::Unavailable("the API does not answer".into()));
        match tokio::time::timeout_at(cut_off.into(), call()).await.unwrap_or_else(late) {
            Err(CallError::Unavailable(_)) if Instant::now() < give_up => {
                tokio::time::sleep(Duration::from_millis(50)).await
            }
            Err(CallError::Unavailable(why)) if deadline.is_some() => {
                return Err(Failure::no(format!("timed out: {why}")));
            }
            outcome => return Ok(outcome?),
        }
    }
}

/// Returns the job once it has ended, or its current state at the deadline.
pub(crate) async fn follow(client: &Client, id: Uuid, deadline: Option<Instant>) -> Outcome<Job> {
    let mut watcher = Watcher::default();
    loop {
        let left = || deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        let poll = async || {
            client
                .call(client.get(&format!("jobs/{id}?wait={}", left().min(Duration::from_secs(1)).as_secs_f64())))
                .await
        };
        let job = retry_while_unavailable(deadline, poll).await?;
        if job.state != JobState::Running || left().is_zero() {
            return Ok(job);
        }
        watcher.show(&job);
    }
}

pub(crate) async fn wait(client: &Client, streams: Streams, timeout: Option<Duration>) -> Outcome<Job> {
    let deadline = timeout.map(|timeout| Instant::now() + timeout);
    let job = retry_while_unavailable(deadline, async || client.call(client.post("wait", &streams)).await).await?;
    follow(client, job.id, deadline).await
}
