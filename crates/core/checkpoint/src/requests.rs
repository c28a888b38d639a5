//! What a stream's consumers have been told, and which of their requests it has taken up.

use millrace_model::{report::Phase, request::Request};
use serde::{Deserialize, Serialize};

use crate::{load::Stage, tables::Tables};

const ANSWERS_KEPT: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Requests {
    /// The phase that consumers were last told.
    told: Phase,
    /// The first of the consumers' requests that has not been taken up.
    pub offset: Option<u64>,
    /// The newest of the operators' requests, each with why it was refused if it was.
    pub answers: Vec<(u64, Option<String>)>,
    #[serde(rename = "asked")]
    pub load: Option<RequestedLoad>,
}

/// The request whose load is under way. One is served at a time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestedLoad {
    pub request: Request,
    pub tables: Vec<u32>,
    pub failure: Option<String>,
}

#[derive(Clone, Copy)]
pub enum RequestOrigin {
    /// A consumer's request, at this offset of the topic for requests.
    Offset(u64),
    /// An operator's request, with this number.
    Order(u64),
}

impl Requests {
    /// Notes that consumers are told this phase. False if they know it already.
    pub fn tell(&mut self, phase: Phase) -> bool {
        std::mem::replace(&mut self.told, phase) != phase
    }

    pub fn has_taken_order(&self, number: u64) -> bool {
        self.answers.last().is_some_and(|(last, _)| *last >= number)
    }

    pub fn mark_taken(&mut self, origin: RequestOrigin, refusal: Option<String>) {
        match origin {
            RequestOrigin::Offset(offset) => self.offset = Some(offset + 1),
            RequestOrigin::Order(number) => {
                self.answers.push((number, refusal));
                self.answers.drain(..self.answers.len().saturating_sub(ANSWERS_KEPT));
            }
        }
    }

    /// The request whose load has just ended, if any.
    pub fn take_served(&mut self, tables: &Tables) -> Option<RequestedLoad> {
        let is_done = |id: &u32| tables.get(*id).is_none_or(|entry| entry.stage == Stage::Live);
        self.load.take_if(|load| load.tables.iter().all(is_done))
    }
}
