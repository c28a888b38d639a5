//! A stream's state, in one word.

use std::fmt;

use millrace_model::{Severity, report::Phase};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Starting,
    Loading,
    Live,
    Retrying,
    Paused,
    Stopped,
    Lost,
}

impl State {
    pub const ALL: [State; 7] =
        [State::Starting, State::Loading, State::Live, State::Retrying, State::Paused, State::Stopped, State::Lost];

    pub fn needs_operator(self) -> bool {
        matches!(self, State::Stopped | State::Lost)
    }
}

impl From<Severity> for State {
    fn from(severity: Severity) -> State {
        match severity {
            Severity::Transient => State::Retrying,
            Severity::Setup | Severity::Blocked => State::Stopped,
            Severity::Lost => State::Lost,
        }
    }
}

impl From<Phase> for State {
    fn from(phase: Phase) -> State {
        match phase {
            Phase::Starting => State::Starting,
            Phase::Loading => State::Loading,
            Phase::Live => State::Live,
            Phase::Lost => State::Lost,
            Phase::Aside => State::Paused,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
